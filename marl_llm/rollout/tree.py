"""The tree of one problem's plays, which a rollout strategy grows."""

import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TypeVar

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.env.formats import misfit
from marl_llm.env.game import Game, View, due_choices, due_format, first_due
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.payoffs import expected_reward, path_reward, reply_reward, shortfall
from marl_llm.errors import InputError, ScoringError
from marl_llm.rollout.expansion import Expander, Position, ReplyId, RolloutContext
from marl_llm.types import Candidate, Decision, Ending, Event, Move, Outcome, Prompt, Split, as_given
from marl_llm.utils.aio import Lockstep
from marl_llm.utils.seeding import derive_seed

T = TypeVar("T")
RolloutStrategy = Callable[["Tree", AlgorithmSettings], Awaitable[list["Node"]]]

# In a path, sampled replies have numbers from 0 up, and given ones from -2 down.
_AFRESH = -1  # the same state once more
_FIRST_GIVEN = -2


@dataclass(frozen=True)
class ForcedPrefix:
    """Where play begins, if not at the start: after these replies, with the next one begun."""

    replies: Sequence[str] = ()
    hint: str = ""


class Node:
    """One state of an episode, and the replies that led to it. Only a `Tree` makes nodes.

    Attributes:
        ending: why the episode ended here, such as `terminated` or `crashed`; None if it goes on.
        decision: the prompt at this node with its candidate replies, once it has been expanded.
        children: the node after each sampled reply, by the reply's number.
    """

    def __init__(
        self, position: Position, parent: "Node | None", each_reply: bool, ending: Ending | None
    ) -> None:
        self.ending = ending
        self.decision: Decision | None = None
        self.children: dict[int, Node] = {}
        self._position = position
        # Weak, so that the games of a finished tree are freed at once.
        self._parent = weakref.ref(parent) if parent else None
        self._rewards_each_reply = each_reply
        self._next_number = 0
        self._substitutes: list[Node] = []  # after given replies
        self._next_given = _FIRST_GIVEN
        self._twin: Node | None = None  # see `Tree.afresh`
        self._credited = False

    @property
    def parent(self) -> "Node | None":
        """The node before the last reply; None at a root."""
        return self._parent() if self._parent else None

    @property
    def path(self) -> tuple[int, ...]:
        """The numbers of the root and of each reply that led here. It names the node."""
        return self._position.path

    @property
    def history(self) -> tuple[Move, ...]:
        """Each decision so far, with the candidate that was played."""
        return self._position.history

    @property
    def view(self) -> View:
        """All that the environment shows at this node."""
        return self._position.game.view

    @property
    def done(self) -> bool:
        """Whether the episode has ended. A prompt that is too long shows only when expanded."""
        return self.ending is not None

    @property
    def success(self) -> bool:
        """Whether the environment says that the problem is solved."""
        return self.view.success and self.ending not in ("crashed", "unscored")

    @property
    def turn(self) -> int:
        """The turn of the reply that is due, counted from 0."""
        return self.view.turn

    @property
    def agent(self) -> str | None:
        """The agent that is due; None at an end."""
        return None if self.done else first_due(self.view)

    @property
    def prompt(self) -> Prompt | None:
        """What that agent reads, as the environment gave it; None at an end."""
        return None if self.agent is None else as_given(self.view.prompts[self.agent])

    @property
    def candidate(self) -> Candidate | None:
        """The record of the reply that led here; None at a root."""
        return self.history[-1].candidate if self.history else None

    @property
    def reply(self) -> str | None:
        """The text of the reply that led here, with any thinking; None at a root."""
        return self.candidate.completion.text if self.candidate else None

    def reward(self, agent: str | None = None) -> float:
        """Returns the team and local reward that an agent has earned from the root to here.

        Args:
            agent: by default the one that replied last.
        """
        if not self.history:
            return 0.0
        agent = agent or self.history[-1].decision.agent
        return path_reward(self.history, agent, self._rewards_each_reply).total()


class Tree:
    """The plays of one problem. A strategy calls `begin`, and grows the nodes that it chooses.

    Attributes:
        seed: picks the problem.
        split: the problem's split.
        roots: all that `begin` has returned.
        unselected: the last nodes of plays in which no reply was selected from several, for the
            training metrics. If a strategy leaves it None, each root's first replies are followed.
    """

    def __init__(
        self,
        context: RolloutContext,
        barrier: Lockstep,
        key: tuple[object, ...],
        seed: int,
        split: Split,
        prefix: ForcedPrefix | None = None,
    ) -> None:
        self.seed = seed
        self.split = split
        self.roots: list[Node] = []
        self.unselected: list[Node] | None = None
        self.context = context
        self._barrier = barrier
        self.key = key  # names the tree's random streams
        self.prefix = prefix or ForcedPrefix()
        self.expander = Expander(context, barrier, key)
        self.first_view: View | None = None  # before any forced reply
        self._root_count = 0

    @property
    def agents(self) -> list[str]:
        """The names of the environment's agents."""
        return self.context.environment.agents

    @property
    def rewards_each_reply(self) -> bool:
        """Whether the environment rewards each reply, and not only the episode."""
        return self.context.environment.rewards_each_reply

    @property
    def failure(self) -> str | None:
        """A fault that no reply caused. After one, the tree grows no more and is thrown away."""
        return self.expander.failure

    # Growing

    async def begin(self, copies: int = 1) -> list[Node]:
        """Starts the problem, and returns `copies` new roots, which are sampled independently."""
        self._check_task()
        _check_count("begin", copies)
        await self._barrier.take_turn()
        numbers = range(self._root_count, self._root_count + copies)
        self._root_count += copies
        games = await self.context.environment.begin_copies(self.seed, self.split, copies)
        self.first_view = games[0].view
        # Copies that share a game share its forced replies too.
        distinct = {id(game): game for game in games}
        forced = await self._barrier.gather(map(self._play_prefix, distinct.values()))
        starts = dict(zip(distinct, forced, strict=True))

        roots = []
        for number, first_game in zip(numbers, games, strict=True):
            game, events = starts[id(first_game)]
            path = (number,)
            action = self.expander.joint_action(path, game.view, ())
            position = Position(game, path, path, action, hint=self.prefix.hint, events=events)
            roots.append(Node(position, None, self.rewards_each_reply, self.expander.ending(position)))
        self.roots = sorted([*self.roots, *roots], key=lambda root: root.path)
        return roots

    async def expand(self, node: Node, count: int = 1) -> list[Node]:
        """Samples `count` new replies at `node`, and returns a child for each; none at an end.

        Every call samples anew, so a second one adds further children.
        """
        self._check_node(node)
        _check_count("expand", count)
        await self._barrier.take_turn()  # or timing would decide which task gets which numbers
        numbers = range(node._next_number, node._next_number + count)
        children = await self._grow(node, numbers, independent=True)
        await self._barrier.take_turn()  # and which sees the other's children first
        return children

    async def play_out(self, node: Node) -> Node:
        """Plays to the episode's end with one new reply for each decision. Returns the last node.

        Args:
            node: where to start. Several calls from one node give independent plays.
        """
        while children := await self.expand(node):
            node = children[0]
        return node

    async def substitute(self, node: Node, text: str) -> Node:
        """Goes on with a given text in place of the reply that is due, and returns the next node.

        That reply is in no group and is never trained on. At an episode's end it returns `node`.

        Args:
            node: where the reply is due.
            text: what the environment gets. It must fit any choices or format.
        """
        self._check_node(node)
        if not isinstance(text, str):
            raise InputError(f"tree.substitute needs a string as the reply, not {text!r:.80}.")
        if not self._can_grow(node):
            return node
        choices = due_choices(node.view)
        if choices and text not in choices:
            raise InputError(f"tree.substitute: {text!r:.80} is not among {list(choices)!r:.200}.")
        format = due_format(node.view)
        if format and (fault := misfit(text, format)):
            raise InputError(f"tree.substitute: {text!r:.80} does not fit the format: {fault}.")

        await self._barrier.take_turn()
        number = node._next_given
        node._next_given -= 1
        candidate, game = await self.expander.apply_text(node._position, number, text)
        decision = self.expander.decision(node._position)
        decision.frozen = decision.substitute = True
        decision.candidates.append(candidate)
        child = self._child(node, number, Move(decision, candidate), game, independent=True)
        node._substitutes.append(child)
        node._substitutes.sort(key=lambda substitute: substitute.path, reverse=True)
        return child

    async def gather(self, awaitables: Iterable[Awaitable[T]]) -> list[T]:
        """Plays side by side, so that replies share batches. Returns the results in order.

        Args:
            awaitables: calls of this tree's methods, or of async functions that use them.
        """
        self._check_task()
        return await self._barrier.gather(awaitables)

    async def children(self, node: Node, numbers: Iterable[int]) -> list[Node]:
        """Returns the children with given numbers, and samples only those that are new.

        Unlike in `expand`, siblings share the replies of agents that act at the same time: each
        gets the same reply for the same number. At an episode's end the list is empty.

        Args:
            node: where the replies are due.
            numbers: from 0 up.
        """
        self._check_node(node)
        wanted = list(numbers)
        if not all(isinstance(number, int) and number >= 0 for number in wanted):
            raise InputError(f"tree.children needs whole numbers from 0 up, not {wanted!r:.80}.")
        return await self._grow(node, wanted, independent=False)

    def afresh(self, node: Node) -> Node:
        """Returns a second node for the same state, whose reply 0 is sampled anew.

        Args:
            node: one that was selected for how its play went on, which is then no fair sample.
        """
        if node._twin is None:
            old = node._position
            path = (*old.path, _AFRESH)
            unseen = {key: reply for key, reply in old.action.replies.items() if key[1] != (0,)}
            action = replace(old.action, path=path, replies=unseen)
            position = replace(old, path=path, branch=(*old.branch, _AFRESH), action=action)
            node._twin = Node(position, node.parent, self.rewards_each_reply, node.ending)
        return node._twin

    # Looking

    def is_frozen(self, node: Node) -> bool:
        """Whether the reply that is due at `node` is that of a player who is not trained."""
        return bool(node.view.prompts) and self.context.client(first_due(node.view)).frozen

    def random(self, node: Node, name: str = "") -> Random:
        """Returns a random generator that depends only on the run's seed, the node and a name.

        Args:
            node: where a strategy makes a random choice.
            name: tells several choices at one node apart.
        """
        return Random(derive_seed(self.key, node.path, name))

    def nodes(self) -> list[Node]:
        """Returns all nodes, breadth first."""
        nodes = _with_twins(self.roots)
        for node in nodes:  # grows as it is read
            nodes += _with_twins([*node.children.values(), *node._substitutes])
        return nodes

    def decisions(self) -> list[Decision]:
        """Returns all decisions, parents first."""
        decisions = []
        for node in self.nodes():
            if node.decision:
                decisions.append(node.decision)
            decisions += [substitute.history[-1].decision for substitute in node._substitutes]
        return decisions

    # Rewards

    def credit(self, child: Node, ends: Sequence[Node]) -> None:
        """Sets the reward of a reply to the mean of what it earned in some plays.

        Args:
            child: the node that the reply led to.
            ends: where each play stops: `child`, or a node below it.
        """
        self._credit(child, [(1.0, end) for end in ends])

    def credit_expected(self, child: Node, to_the_end: bool = False) -> None:
        """Sets the reward of a reply to its mean over the finished plays below it.

        Siblings count equally. If no play was finished, the reward is None.

        Args:
            child: the node that the reply led to.
            to_the_end: count later rewards even if the environment rewards each reply.
        """
        own_step_only = self.rewards_each_reply and not to_the_end

        def stops(node: Node) -> bool:
            return node.done or (own_step_only and not node.view.pending)

        self._credit(child, _stops_below(child, stops))

    def credit_remaining(self, ends: Iterable[Node]) -> None:
        """Calls `credit_expected` for the candidates on the way to `ends` that have no reward."""
        played = {move.decision for end in ends for move in end.history}
        for node in self.nodes():
            for child in [*node.children.values(), *node._substitutes]:
                decision, candidate = child.history[-1]
                if decision in played and candidate.reward is None and not child._credited:
                    self.credit_expected(child)

    def _credit(self, child: Node, ends: Sequence[tuple[float, Node]]) -> None:
        """Credits the reply that led to `child` from `ends`, each of which has a share."""
        if not child.history:
            raise InputError("No reply led to a root, so the tree cannot credit it.")
        decision, candidate = child.history[-1]
        place = len(child.history) - 1
        outcomes = []
        for share, end in ends:
            if end.history[place : place + 1] != child.history[place:]:
                raise InputError("tree.credit: each end must be the child or lie below it.")
            if end.ending != "unscored":
                reward = reply_reward(end.history[place:], self.rewards_each_reply)
                lack = shortfall(end.ending, end.history, decision.agent, self.rewards_each_reply)
                outcomes.append(Outcome(reward, lack, share))
        candidate.outcomes = tuple(outcomes)
        candidate.reward = expected_reward(outcomes) if outcomes else None
        child._credited = True

    # Helpers

    async def _play_prefix(self, game: Game) -> tuple[Game, tuple[Event, ...]]:
        """Plays the forced replies. Returns the game after them, and their events."""
        events: tuple[Event, ...] = ()
        try:
            for reply in self.prefix.replies:
                game = await game.step(reply)
                events += tuple(game.view.events)
            return await self.expander.skip_refused(game), events
        except ScoringError as error:
            message = f"A hint could not be scored: {error}" if self.prefix.replies else str(error)
            raise Failure(message) from error

    def _can_grow(self, node: Node) -> bool:
        """Tokenizes the prompts at `node`, which ends the episode there if one is too long."""
        if not node.done and not self.expander.encode_prompts(node._position):
            node.ending = "context"
        return not node.done and not self.failure

    async def _grow(self, node: Node, numbers: Sequence[int], independent: bool) -> list[Node]:
        """Returns the children with these `numbers`, after making those that are missing."""
        if not self._can_grow(node):
            return []
        missing = [number for number in dict.fromkeys(numbers) if number not in node.children]
        if missing:
            node._next_number = max(node._next_number, max(missing) + 1)
            position = node._position
            reply_ids = [_reply_id(position, number, independent) for number in missing]
            drafts = await self.expander.sample(position, reply_ids)
            if not drafts:
                return []
            results = await self.expander.apply(position, dict(zip(missing, drafts, strict=True)))

            decision = node.decision = node.decision or self.expander.decision(position)
            for number, (candidate, game) in zip(missing, results, strict=True):
                child = self._child(node, number, Move(decision, candidate), game, independent)
                node.children.setdefault(number, child)
            # By number, since calls that grow one node side by side may end in any order.
            node.children = dict(sorted(node.children.items()))
            decision.candidates = [child.history[-1].candidate for child in node.children.values()]
        return [node.children[number] for number in numbers]

    def _child(self, node: Node, number: int, move: Move, game: Game | None, independent: bool) -> Node:
        """Returns the node after `move`, which led to `game` unless it crashed or was unscored."""
        before = node._position
        path, history, branch = (*before.path, number), (*before.history, move), before.branch
        if independent and number and node.view.request:
            # Or siblings that meet the same request later would get the same reply to it.
            branch = (*branch, node.view.request.stream, number)
        position = Position(game or before.game, path, branch, before.action, history)
        if game is None:
            ending: Ending = "crashed" if move.candidate.crash else "unscored"
            return Node(position, node, self.rewards_each_reply, ending)
        completes_action = len(node.view.prompts) == 1
        if completes_action:
            action = self.expander.joint_action(path, game.view, history)
            position = replace(position, action=action)
        return Node(position, node, self.rewards_each_reply, self.expander.ending(position))

    def _check_task(self) -> None:
        if not self._barrier.counts_this_task():
            raise InputError(
                "A rollout strategy used the tree from a task of its own, as asyncio.gather and "
                "create_task make. Use `await tree.gather(...)`, which keeps batches repeatable."
            )

    def _check_node(self, node: Node) -> None:
        self._check_task()
        if not isinstance(node, Node):
            raise InputError(
                f"A rollout strategy gave the tree {node!r:.80} in place of one node. "
                "`await tree.begin(...)` and `await tree.expand(...)` return lists of nodes."
            )


def _check_count(method: str, count: int) -> None:
    if not isinstance(count, int) or count < 1:
        raise InputError(f"tree.{method} needs a whole number above 0, not {count!r:.80}.")


def _reply_id(position: Position, number: int, independent: bool) -> ReplyId:
    """Names a reply among those of its agent in the joint action.

    An independent one is named by the numbers of all replies since the action began, less final
    zeros. So after the first agent's reply n, the others' first replies are their replies n,
    which were sampled in the same batch.
    """
    if not independent:
        return (number,)
    numbers = [*position.path[len(position.action.path) :], number]
    while len(numbers) > 1 and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)


def _with_twins(nodes: Sequence[Node]) -> list[Node]:
    twins = [node._twin for node in nodes if node._twin]
    return [*_with_twins(twins), *nodes] if twins else list(nodes)


def _stops_below(node: Node, stops: Callable[[Node], bool]) -> list[tuple[float, Node]]:
    """Returns the nearest nodes from `node` on that `stops` accepts, each with its probability.

    Plays through a given reply count only if there are no others.
    """
    while not stops(node) and len(node.children) == 1 and not (node._twin or node._substitutes):
        (node,) = node.children.values()  # no recursion along a long episode
    if stops(node):
        return [(1.0, node)]
    same_state = _with_twins([node])
    sampled = [child for twin in same_state for child in twin.children.values()]
    given = [child for twin in same_state for child in twin._substitutes]
    for children in sampled, given:
        by_child = [_stops_below(child, stops) for child in reversed(children)]
        finished = [ends for ends in by_child if ends]
        if finished:
            return [(share / len(finished), end) for ends in finished for share, end in ends]
    return []
