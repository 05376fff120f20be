"""AT-GRPO (arXiv 2510.11062): K candidates at each decision form a group, and one of them goes on.

A candidate is scored by lookahead: play goes on from it with reply 0 of each later decision. Where
that runs to the episode's end, only `max_branches` decisions get K candidates: the first, and a
random sample of the others.
"""

from collections.abc import Iterator

from marl_llm.algorithms import Advantages, EpisodeShape, IdleKey, Method
from marl_llm.algorithms.groups import compare_replies
from marl_llm.config.algorithm import AlgorithmSettings, Horizon
from marl_llm.rollout.tree import Node, Tree
from marl_llm.types import Episode

_STANDING = {"crash": 1, "limit": 2, None: 3}  # by a candidate's shortfall; unscored is 0


def at_grpo(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """A group is the candidates of one decision, so of one problem, agent and turn."""
    members = [
        (decision, reply)
        for decision, reply in episode.moves()
        if len(decision.candidates) > 1 or settings.group_size == 1
    ]
    return compare_replies(members, settings)


def lookahead(settings: AlgorithmSettings, rewards_each_reply: bool) -> Horizon:
    """Returns how far a candidate is played on to score it, with `auto` resolved."""
    if settings.lookahead != "auto":
        return settings.lookahead
    return "none" if rewards_each_reply else "episode"


async def branching(tree: Tree, settings: AlgorithmSettings) -> list[Node]:
    """Walks one path through the tree, with K candidates at each decision of a trained agent.

    A path of the best candidates overstates the policy, so `tree.unselected` gets fair plays.
    """
    search = _Search(tree, settings)
    (root,) = await tree.begin()
    if search.horizon == "episode":
        end = await search.finish(root)
        # Lookahead has played each first reply to the end, before anything was selected.
        openings = list(root.children.values()) or [root]
        tree.unselected = [await _play_on(tree, opening) for opening in openings]
    elif search.selects:
        # Reply 0 of every decision makes a fair play. It costs nothing until the search leaves it,
        # and from there the two go on side by side.
        fork = root
        chosen = await search.step(fork)
        while chosen and chosen is fork.children[0]:
            fork = chosen
            chosen = await search.step(fork)
        end, fair_end = await tree.gather([search.finish(chosen or fork), _play_on(tree, fork)])
        tree.unselected = [fair_end]
    else:
        tree.unselected = [await search.finish(root)]
        return tree.unselected
    for fair_end in tree.unselected:
        await search.credit_path(root, fair_end)
    return [end]


class _Search:
    """The walk through one problem's tree."""

    def __init__(self, tree: Tree, settings: AlgorithmSettings) -> None:
        self.horizon = lookahead(settings, tree.rewards_each_reply)
        # In a game, going on from the best would train each side against a stronger opponent.
        self.selects = settings.branch == "best" and not settings.game
        self._tree = tree
        self._settings = settings
        self._branched = 0  # the decisions that have had K candidates
        self._decisions_ahead = 0  # of trained agents, as lookahead found after the last step

    async def finish(self, node: Node) -> Node:
        """Steps from `node` to the end of the episode, and returns the last node."""
        while chosen := await self.step(node):
            node = chosen
        return node

    async def step(self, node: Node) -> Node | None:
        """Samples and scores the candidates at `node`. Returns where play goes on, if it does."""
        tree = self._tree
        branches = self._branches_at(node)
        children = await tree.children(node, range(self._settings.group_size if branches else 1))
        if not children:
            return None
        if branches:
            self._branched += 1
        await tree.gather(self._score(child) for child in children)
        if self.selects:
            chosen = max(children, key=self._rank)  # a tie goes to the lowest number
        else:
            chosen = tree.random(node, "branch").choice(children)
        self._decisions_ahead = self._count_decisions(chosen)
        # The winner's lookahead helped it to win, so it is no fair sample for the next group.
        won_by_lookahead = self.selects and len(children) > 1 and chosen.children
        return tree.afresh(chosen) if won_by_lookahead else chosen

    async def credit_path(self, root: Node, end: Node) -> None:
        """Scores the replies between `root` and `end` that were sampled only as lookahead."""
        node = root
        for number in end.path[1:]:
            node = node.children[number]
            if node.history[-1].candidate.outcomes:
                continue
            if self.horizon == "episode":
                self._tree.credit(node, [end])
            else:
                await self._score(node)

    def _branches_at(self, node: Node) -> bool:
        """Whether the decision at `node` gets K candidates, and not one."""
        if self._tree.is_frozen(node):
            return False
        max_branches = self._settings.max_branches
        if self.horizon != "episode" or max_branches is None or self._branched == 0:
            return True
        # Each decision ahead has the same chance of getting one of the branches that are left.
        branches_left = max_branches - self._branched
        draw = self._tree.random(node, "sample").random()
        return draw * self._decisions_ahead < branches_left

    async def _score(self, child: Node) -> None:
        turn = child.history[-1].decision.turn
        self._tree.credit(child, [await _play_on(self._tree, child, self.horizon, turn)])

    def _rank(self, child: Node) -> tuple[int, float]:
        """Orders candidates: unscored, then crashed, then cut short, then finished, by reward."""
        candidate = child.history[-1].candidate
        if candidate.reward is None:
            return 0, 0.0
        standing = _STANDING[candidate.outcomes[0].shortfall]
        return standing, candidate.reward.total(self._settings.team_weight)

    def _count_decisions(self, node: Node) -> int:
        """Counts the decisions of trained agents from `node` on, as lookahead has played them."""
        count = 0
        while 0 in node.children:
            if not self._tree.is_frozen(node):
                count += 1
            node = node.children[0]
        return count


async def _play_on(tree: Tree, node: Node, horizon: Horizon = "episode", turn: int = 0) -> Node:
    """Follows reply 0 of each decision from `node`, up to the `horizon` of a reply in `turn`."""
    while not _has_reached(node, horizon, turn):
        children = await tree.children(node, [0])
        if not children:
            break
        (node,) = children
    return node


def _has_reached(node: Node, horizon: Horizon, turn: int) -> bool:
    if horizon == "none":
        return not node.view.pending  # a joint action takes effect with its last reply
    return horizon == "round" and node.turn > turn


def _describe(settings: AlgorithmSettings, rewards_each_reply: bool) -> str:
    return f"lookahead: {lookahead(settings, rewards_each_reply)}"


def _replies(settings: AlgorithmSettings, episode: EpisodeShape) -> int:
    horizon = lookahead(settings, episode.rewards_each_reply)
    if horizon == "none":
        return settings.group_size * episode.decisions
    branched, longest_lookahead = episode.decisions, episode.agents
    if horizon == "episode":
        branched = min(episode.decisions, settings.max_branches or episode.decisions)
        longest_lookahead = episode.decisions
    replies_per_candidate = (longest_lookahead + 1) / 2
    unbranched = episode.decisions - branched
    return round(unbranched + branched * settings.group_size * replies_per_candidate)


def _idle_keys(settings: AlgorithmSettings) -> Iterator[IdleKey]:
    if settings.differs("max_branches") and settings.lookahead in ("none", "round"):
        reason = "without lookahead to the end"
        yield IdleKey("algorithm.max_branches", reason, ("algorithm.lookahead",))


AT_GRPO = Method(
    branching,
    at_grpo,
    keys=("lookahead", "branch", "max_branches"),
    idle_keys=_idle_keys,
    describe=_describe,
    in_a_game="play goes on from a random reply and not the best",
    replies=_replies,
)
