"""Rollout strategies: where a problem's play branches, and so which replies form a group.

Each grows a tree, sets each candidate's `reward`, and returns the last node of each trajectory.
If those are no fair sample of the policy's plays, it sets `tree.unselected`. K is `algorithm.group_size`.
"""

import random
from collections.abc import Awaitable, Callable, Sequence

from marl_llm.config.algorithm import AlgorithmSettings, Horizon
from marl_llm.rollout.credit import expected_reward, reply_reward, shortfall
from marl_llm.rollout.tree import Node, Tree
from marl_llm.types import Outcome
from marl_llm.utils.seeding import derive_seed

RolloutStrategy = Callable[[Tree, AlgorithmSettings], Awaitable[list[Node]]]


def lookahead(settings: AlgorithmSettings, rewards_each_reply: bool) -> Horizon:
    """Returns how far a candidate is played on to score it, with `auto` resolved."""
    if settings.lookahead != "auto":
        return settings.lookahead
    return "none" if rewards_each_reply else "episode"


async def branching(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """K candidates at each decision of a trained agent, and play goes on from one of them.

    A candidate is scored by lookahead, which follows candidate 0 of each later decision. Where that runs to
    the episode's end, only `max_branches` decisions get K candidates: the first, and a random sample of the
    others.
    """
    search = _Search(tree, settings)
    (root,) = await tree.begin()
    if search.horizon == "episode":
        end = await search.finish(root)
        # Lookahead has played each first reply to the end, before anything was selected.
        starts = list(root.children.values()) or [root]
        tree.unselected = [await _play_out(tree, start) for start in starts]
    elif search.selects:
        # Candidate 0 of every decision makes a play with no selection. It costs nothing until the search
        # leaves it, and from there the two go on side by side.
        fork = root
        while (chosen := await search.step(fork)) and chosen is fork.children[0]:
            fork = chosen
        both = search.finish(chosen or fork), _play_out(tree, fork)
        end, unselected = await tree.barrier.gather(both)
        tree.unselected = [unselected]
    else:
        return [await search.finish(root)]
    for last in tree.unselected:
        await search.credit_path(root, last)
    return [end]


class _Search:
    """AT-GRPO's walk through one problem's tree."""

    def __init__(self, tree: Tree, settings: AlgorithmSettings) -> None:
        self.horizon = lookahead(settings, tree.context.environment.rewards_each_reply)
        self.selects = settings.branch == "best" and not settings.game
        self._tree = tree
        self._settings = settings
        self._branched = 0  # decisions so far
        self._remaining = 0  # the trained agents' decisions that lookahead found after the last step

    async def finish(self, node: Node) -> Node:
        """Steps from `node` to the end of the episode, and returns the last node."""
        while chosen := await self.step(node):
            node = chosen
        return node

    async def step(self, node: Node) -> Node | None:
        """Samples and scores the candidates at `node`. Returns where play goes on; None at an end."""
        tree = self._tree
        branches = self._branches_at(node)
        children = await tree.expand(node, range(self._settings.group_size if branches else 1))
        if not children:
            return None
        self._branched += branches
        await tree.barrier.gather(map(self._score, children))
        if self.selects:
            chosen = max(children, key=self._rank)  # ties go to the lowest number
        else:
            chosen = random.Random(derive_seed(tree.key, node.path, "branch")).choice(children)
        self._remaining = _ahead(tree, chosen)
        # The winner's lookahead helped it to win, so it is better than a fair sample.
        won_by_lookahead = self.selects and len(children) > 1 and chosen.children
        return tree.afresh(chosen) if won_by_lookahead else chosen

    async def credit_path(self, root: Node, last: Node) -> None:
        """Scores the replies between `root` and `last` that were sampled only as lookahead."""
        node = root
        for number in last.path[1:]:
            node = node.children[number]
            if node.history[-1].candidate.outcomes:
                continue
            if self.horizon == "episode":
                _credit(self._tree, node, [(1.0, last)])
            else:
                await self._score(node)

    def _branches_at(self, node: Node) -> bool:
        if self._tree.is_frozen(node):
            return False
        most = self._settings.max_branches
        if self.horizon != "episode" or most is None or not self._branched:
            return True
        # Each remaining decision has the same chance of getting one of the branches that are left.
        lot = random.Random(derive_seed(self._tree.key, node.path, "sample")).random()
        return lot * self._remaining < most - self._branched

    async def _score(self, child: Node) -> None:
        end = await _play_on(self._tree, child, self.horizon, child.history[-1].decision.turn)
        _credit(self._tree, child, [(1.0, end)])

    def _rank(self, child: Node) -> tuple[int, float]:
        """Orders candidates from the unscored over the crashed and the cut short to the finished."""
        candidate = child.history[-1].candidate
        if candidate.reward is None:
            return 0, 0.0
        standing = {"crash": 1, "limit": 2, None: 3}[candidate.outcomes[0].shortfall]
        return standing, candidate.reward.total(self._settings.team_weight)


async def independent(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """K trajectories with one reply per decision and no selection. With K = 1 it is evaluation."""
    roots = await tree.begin(settings.group_size)
    ends = await tree.barrier.gather(_play_out(tree, root) for root in roots)
    for root in roots:
        _credit_subtree(tree, root, "none" if tree.context.environment.rewards_each_reply else "episode")
    return ends


async def joint(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """K joint actions in every turn, each of them continued, while `max_trajectories` allows."""

    async def finish_turn(node: Node, number: int, turn: int, room: int) -> list[Node]:
        while node.view.turn == turn and (children := await tree.expand(node, [number])):
            node = children[0]
        return await branch(node, room)

    async def branch(node: Node, room: int) -> list[Node]:
        width = settings.group_size
        if not 1 < width <= room:
            return [await _play_out(tree, node)]
        children = await tree.expand(node, range(width))
        ends = await tree.barrier.gather(
            finish_turn(child, number, node.view.turn, room // width) for number, child in enumerate(children)
        )
        return [end for some in ends for end in some] or [node]

    (root,) = await tree.begin()
    ends = await branch(root, max(settings.max_trajectories, settings.group_size))
    _credit_subtree(tree, root, "episode")
    # A play that lasts longer branches into more trajectories, so only one of each opening is a fair sample.
    tree.unselected = [_first_end(opening) for opening in root.children.values()] or [root]
    return ends


def branched_turns(settings: AlgorithmSettings) -> int:
    """Returns in how many turns `joint` branches. A later reply has no sibling to be compared with."""
    most = settings.max_trajectories
    fitting = [turns for turns in range(1, most.bit_length()) if settings.group_size**turns <= most]
    return max(fitting, default=1)


def replies_per_problem(
    strategy: RolloutStrategy, settings: AlgorithmSettings, each_reply: bool, decisions: int, agents: int
) -> int:
    """Estimates how many replies a problem samples, if it has so many `decisions` of so many `agents`."""
    size, horizon = settings.group_size, lookahead(settings, each_reply)
    if strategy is joint:
        widths = (size ** min(place // agents + 1, branched_turns(settings)) for place in range(decisions))
        return sum(widths)
    if strategy is not branching or horizon == "none":
        return size * decisions
    branched = min(decisions, settings.max_branches or decisions) if horizon == "episode" else decisions
    replies_per_candidate = ((decisions if horizon == "episode" else agents) + 1) / 2
    return round(decisions + branched * size * replies_per_candidate - branched)


def _ahead(tree: Tree, node: Node) -> int:
    """The decisions of trained agents from `node` on, as lookahead has played them."""
    count = 0
    while 0 in node.children:
        count += not tree.is_frozen(node)
        node = node.children[0]
    return count


def _first_end(node: Node) -> Node:
    while node.children:
        node = node.children[min(node.children)]
    return node


def _reached(node: Node, horizon: Horizon, turn: int) -> bool:
    if horizon == "none":
        return not node.view.pending
    return horizon == "round" and node.view.turn > turn


async def _play_on(tree: Tree, node: Node, horizon: Horizon, turn: int) -> Node:
    """Plays on from `node` with one reply per decision, up to the `horizon` of a reply in `turn`."""
    while not _reached(node, horizon, turn) and (children := await tree.expand(node, [0])):
        node = children[0]
    return node


async def _play_out(tree: Tree, node: Node) -> Node:
    """Plays on from `node` with one reply per decision, to the episode's end."""
    return await _play_on(tree, node, "episode", 0)


def _credit_subtree(tree: Tree, root: Node, horizon: Horizon) -> None:
    """Credits each reply with its expected reward up to the horizon, siblings being equally likely."""
    unvisited = list(root.children.values())
    while unvisited:
        start = unvisited.pop()
        unvisited += start.children.values()
        turn = start.history[-1].decision.turn
        ends = []
        frontier = [(1.0, start)]
        while frontier:
            share, node = frontier.pop()
            if node.children and not _reached(node, horizon, turn):
                frontier += [(share / len(node.children), child) for child in node.children.values()]
            else:
                ends.append((share, node))
        _credit(tree, start, ends)


def _credit(tree: Tree, start: Node, ends: Sequence[tuple[float, Node]]) -> None:
    """Credits the reply that led to `start` with what it earned up to `ends`, each of which has a share."""
    each_reply = tree.context.environment.rewards_each_reply
    decision, candidate = start.history[-1]
    candidate.outcomes = tuple(
        Outcome(
            reply_reward(end.history[len(start.history) - 1 :], each_reply),
            shortfall(end.ending, end.history, decision.agent, each_reply),
            share,
        )
        for share, end in ends
        if end.ending != "unscored"
    )
    candidate.reward = expected_reward(candidate.outcomes) if candidate.outcomes else None
