"""One problem's tree of environment states. It grows on demand, and nothing is sampled or scored twice."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from marl_llm.config.schema import EnvSettings
from marl_llm.env.game import Environment, Game, View
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.pictures import BadPicture, pictures_in
from marl_llm.env.replies import FEW_TOKENS, cut_reply, is_cut_off
from marl_llm.errors import InputError, ScoringError
from marl_llm.rollout.credit import sum_rewards
from marl_llm.rollout.drafts import BLANK, Draft
from marl_llm.rollout.lockstep import Lockstep
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.types import (
    Candidate,
    Completion,
    Crash,
    Decision,
    Ending,
    Event,
    Move,
    Origin,
    Reply,
    Request,
    Sampler,
    Split,
)
from marl_llm.utils.seeding import derive_seed

_AFRESH = -1  # in a path, where a state is played a second time


@dataclass(frozen=True)
class RolloutContext:
    """What all episodes of a rollout share."""

    environment: Environment  # from `start_environment`, or else any fault of it ends the rollout
    clients: Mapping[str, RoleClient]
    sampler: Sampler
    limits: EnvSettings
    lockstep: bool = True
    max_episodes: int = 256
    seats: Mapping[str, RoleClient] = field(default_factory=dict)  # by agent, in place of its role's client

    def client(self, agent: str) -> RoleClient:
        """Returns the client that plays `agent`."""
        return self.seats.get(agent) or self.clients[self.environment.role(agent)]


@dataclass
class JointAction:
    """The prompts of the agents that act at once from one state, and their replies by candidate number."""

    path: tuple[int, ...]
    prompts: dict[str, Encoded] = field(default_factory=dict)
    replies: dict[tuple[str, int], Completion] = field(default_factory=dict)
    hint: str = ""  # the first agent's replies all begin with it
    allowance: int = sys.maxsize  # each reply's share of the tokens that the episode has left


@dataclass(frozen=True)
class ForcedPrefix:
    """Where play begins, if not at the start: after these replies, and with the next one begun."""

    replies: Sequence[str] = ()
    hint: str = ""


@dataclass(eq=False)
class Node:
    """One state of the environment, and the moves that led to it. Each candidate reply has a child."""

    game: Game
    path: tuple[int, ...]  # the candidate numbers that lead here
    action: JointAction
    history: tuple[Move, ...] = ()
    ending: Ending | None = None
    decision: Decision | None = None
    children: dict[int, "Node"] = field(default_factory=dict)
    twin: "Node | None" = None  # the same state with new replies; see `Tree.afresh`

    @property
    def view(self) -> View:
        return self.game.view


class Tree:
    """The rollouts of one problem. A strategy calls `begin`, and then `expand` on the nodes that it chooses.

    Args:
        context: the environment, the roles' clients and the sampler.
        barrier: orders the requests of all the batch's trees.
        key: names the random stream of the tree's replies.
        seed: picks the problem.
        split: the problem's split.
        prefix: replies to play before any is sampled.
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
        self.context = context
        self.barrier = barrier
        self.key = key
        self.seed = seed
        self.split = split
        self._prefix = prefix or ForcedPrefix()
        self._prefix_events: tuple[Event, ...] = ()
        self.roots: list[Node] = []
        self.unselected: list[Node] | None = None  # the ends of `Episode.unselected`
        self.sampled_tokens = 0
        self.scoring_errors: list[str] = []
        self.failure: str | None = None  # once set, the tree grows no more
        self.origin: Origin | None = None
        self.first_state: str | None = None

    @property
    def is_hinted(self) -> bool:
        """Whether play begins after forced replies, or with a hint."""
        return bool(self._prefix.replies or self._prefix.hint)

    async def begin(self, copies: int = 1) -> list[Node]:
        """Starts the problem, and returns `copies` roots, which are sampled independently."""
        if self.context.environment.is_program:
            games = await self.barrier.gather(self._first_game() for _ in range(copies))
        else:
            games = [await self._first_game()] * copies
        for copy, game in enumerate(games):
            action = self._joint_action((copy,), game, (), self._prefix.hint)
            self.roots.append(Node(game, (copy,), action, ending=self._ending(game, ())))
        return self.roots

    async def _first_game(self) -> Game:
        game = await self.context.environment.begin(self.seed, self.split)
        self.origin = Origin(*game.view.origin) if game.view.origin else None
        self.first_state = game.view.first_state
        try:
            for reply in self._prefix.replies:
                game = await game.step(reply)
                self._prefix_events += tuple(game.view.events)
            return await self._past_refusals(game)
        except ScoringError as error:
            raise Failure(
                f"A hint could not be scored: {error}" if self._prefix.replies else str(error)
            ) from error

    def decisions(self) -> list[Decision]:
        """Returns all the tree's decisions, breadth first."""
        nodes = list(self.roots)
        for node in nodes:  # grows as it is read
            nodes += [child.twin for child in node.children.values() if child.twin]
            nodes += node.children.values()
        return [node.decision for node in nodes if node.decision]

    async def expand(self, node: Node, numbers: Iterable[int]) -> list[Node]:
        """Returns the children with these candidate `numbers`, sampling any that are new; none at an end."""
        wanted = list(numbers)
        if node.ending is None and not self._encode(node):
            node.ending = "context"
        if node.ending is not None or self.failure:
            return []
        if missing := [number for number in wanted if number not in node.children]:
            # A frozen agent is asked when its turn comes, since it may need fewer replies.
            first, *others = node.view.prompts
            asked = [first, *(agent for agent in others if not self.context.client(agent).frozen)]
            await self.barrier.gather(self._ask(node, agent, missing) for agent in asked)
            if self.failure:
                return []
            await self._apply(node, missing)
        return [node.children[number] for number in wanted]

    def afresh(self, node: Node) -> Node:
        """Returns a second node for this state, where the replies that lookahead saw are sampled anew."""
        path = (*node.path, _AFRESH)
        unseen = {(agent, number): reply for (agent, number), reply in node.action.replies.items() if number}
        action = replace(node.action, path=path, replies=unseen)
        node.twin = Node(node.game, path, action, node.history)
        return node.twin

    def is_frozen(self, node: Node) -> bool:
        """Whether the reply that is due at `node` is that of a player who is not trained."""
        return any(self.context.client(agent).frozen for agent in list(node.view.prompts)[:1])

    def _encode(self, node: Node) -> bool:
        """Whether every prompt that is due fits its model's context."""
        for agent, prompt in node.view.prompts.items():
            client = self.context.client(agent)
            if agent not in node.action.prompts:
                try:
                    node.action.prompts[agent] = client.encode(prompt)
                except BadPicture as error:
                    self.failure = self.failure or str(error)
                    return False
            encoded = node.action.prompts[agent]
            choices = client.encode_choices(encoded.ids, own) if (own := node.view.choices.get(agent)) else ()
            if not client.fits(len(encoded.ids) + max(map(len, choices), default=1) - 1):
                # A first prompt that only others' replies or tools made too long is no fault of the input.
                said = sum(len(move.candidate.completion.token_ids) for move in node.history)
                called = any(move.candidate.events for move in node.history)
                if node.view.turn == 0 and not called and not client.fits(len(encoded.ids) - said):
                    self.failure = self.failure or client.too_long(encoded)
                return False
        return True

    async def _ask(self, node: Node, agent: str, numbers: list[int]) -> None:
        """Samples the replies of `agent` with these candidate `numbers`, unless they are there already."""
        action = node.action
        if numbers := [number for number in numbers if (agent, number) not in action.replies]:
            key = (*self.key, action.path, agent)
            # A program's calls may arrive in any order, so their place in the tree would not name them.
            restarts = [number for number in node.path if number == _AFRESH]
            stream = (*self.key, node.path[0], *restarts, call.name) if (call := node.view.call) else key
            seeds = tuple(derive_seed(stream, number) for number in numbers)
            completions = await self._sample(node, agent, self._hint_draft(node, agent), key, seeds)
            action.replies |= zip(((agent, number) for number in numbers), completions, strict=False)

    def _hint_draft(self, node: Node, agent: str) -> Draft:
        hint = node.action.hint if not node.history and agent == next(iter(node.view.prompts)) else ""
        hint = "" if agent in node.view.choices else hint
        draft = BLANK + self.context.client(agent).encode_span(hint, "hint") if hint else BLANK
        return draft if self._request(node, agent, draft, ()).max_new_tokens > 0 else BLANK

    def _users_limit(self, node: Node, agent: str) -> int | None:
        """Returns the most tokens that the configuration or the program's call allows, if either says."""
        client, call = self.context.client(agent), node.view.call
        configured = None if client.limit_is_default else client.max_new_tokens
        asked_for = call.max_new_tokens if call else None
        return min(filter(None, (configured, asked_for)), default=None)

    def _request(self, node: Node, agent: str, draft: Draft, seeds: tuple[int, ...]) -> Request:
        client, call = self.context.client(agent), node.view.call
        prompt, pauses = node.action.prompts[agent], node.view.pauses.get(agent, ())
        request = client.request(prompt, seeds, pauses, draft, self._users_limit(node, agent))
        limit = min(request.max_new_tokens, node.action.allowance - draft.sampled)
        stop = (*request.stop, *call.stop) if call else request.stop
        return replace(request, max_new_tokens=limit, stop=stop)

    async def _sample(
        self, node: Node, agent: str, draft: Draft, key: tuple[object, ...], seeds: tuple[int, ...]
    ) -> list[Completion]:
        """A piece for each seed, to follow `draft`; none if there is no room, or the episode has failed."""
        request = self._request(node, agent, draft, seeds)
        if request.max_new_tokens < 1:
            return []
        await self.barrier.wait(key)
        if self.failure:  # only here has every branch come to rest, so timing cannot change the batch
            return []
        try:
            pieces = await self.context.client(agent).reply(self.context.sampler, request, node.game, agent)
        except Failure as failure:
            self.failure = self.failure or str(failure)
            return []
        self.sampled_tokens += sum(len(piece.token_ids) for piece in pieces)
        return pieces

    async def _apply(self, node: Node, numbers: list[int]) -> None:
        """Steps the environment with each sampled reply, and adds the candidates and their child nodes."""
        agent, *others = node.view.prompts
        client = self.context.client(agent)
        prompt = node.action.prompts[agent]
        view = node.view
        if node.decision is None:
            parent = node.history[-1].candidate if node.history else None
            node.decision = Decision(
                agent, client.role, client.policy, view.turn, *prompt, client.temperature, parent
            )
            node.decision.board = view.board
            node.decision.answer = view.answer
            node.decision.choices = tuple(view.choices.get(agent, ())) or None
            node.decision.frozen = client.frozen
            node.decision.pictures = tuple(pictures_in(view.prompts[agent]))
        beginning = self._hint_draft(node, agent)
        drafts = [beginning + node.action.replies[agent, number] for number in numbers]
        replies = [self._as_received(node, agent, draft) for draft in drafts]
        # Equal replies share a step, unless only one of them was cut off.
        distinct = {(reply, is_cut_off(reply)): reply for reply in replies}
        steps = await self.barrier.gather(self._step(node, node.game, reply) for reply in distinct.values())
        results = dict(zip(distinct, steps, strict=True))
        finished = await self.barrier.gather(
            self._finish(node, number, draft, results[reply, is_cut_off(reply)])
            for number, draft, reply in zip(numbers, drafts, replies, strict=True)
        )
        for number, (candidate, game) in zip(numbers, finished, strict=True):
            node.decision.candidates.append(candidate)
            path = (*node.path, number)
            history = (*node.history, Move(node.decision, candidate))
            if game:
                action = node.action if others else self._joint_action(path, game, history)
                child = Node(game, path, action, history, self._ending(game, history, bool(others)))
            else:
                child = Node(
                    node.game, path, node.action, history, "crashed" if candidate.crash else "unscored"
                )
            node.children[number] = child

    def _as_received(self, node: Node, agent: str, draft: Draft) -> str:
        """Returns what the environment gets of the reply of `agent`."""
        view, prompt, completion = node.view, node.action.prompts[agent], draft.completion()
        text = draft.text
        if agent not in view.choices:
            text = self.context.client(agent).heard(prompt.text, text, view.pauses.get(agent, ()))
            text = self._marked_if_cut(node, agent, text, draft)
        return Reply.of(text, completion, prompt.ids) if view.call else text

    def _marked_if_cut(self, node: Node, agent: str, text: str, draft: Draft) -> str:
        """Returns `text`, which ends `draft`, as a cut-off reply if a limit stopped the last piece."""
        if draft.pieces[-1].stop_reason != "length":
            return text
        before = Draft(draft.pieces[:-1])
        limit = before.sampled + self._request(node, agent, before, ()).max_new_tokens
        on_purpose = limit <= FEW_TOKENS and limit == self._users_limit(node, agent)
        return cut_reply(text, keep_last_word=on_purpose)

    async def _finish(
        self, node: Node, number: int, draft: Draft, result: Game | Crash | None
    ) -> tuple[Candidate, Game | None]:
        """While the environment splices text into the reply, samples on from there."""
        agent = next(iter(node.view.prompts))
        views = []
        while (game := _game_in(result)) and game.view.splice is not None and not self.failure:
            views.append(game.view)
            if draft.cut_off:
                raise InputError(f"The environment spliced text into an empty piece of a reply of '{agent}'.")
            longer = draft + self.context.client(agent).encode_span(game.view.splice, "tool")
            key = (*self.key, node.path, agent, number, len(views))
            now = replace(node, game=game)  # where the reply pauses may change with each piece
            pieces = await self._sample(now, agent, longer, key, (derive_seed(key),))
            draft = longer + pieces[0] if pieces else replace(draft, cut_off=True)
            text = self._marked_if_cut(now, agent, pieces[0].text, draft) if pieces else Reply.cut("")
            result = await self._step(node, game, text)
        views += [game.view] if game else []
        events = (*(() if node.history else self._prefix_events), *(e for view in views for e in view.events))
        rewards = sum_rewards(view.rewards for view in views) if game else {}
        info = {key: value for view in views for key, value in view.reply_infos.get(agent, {}).items()}
        # The last reply of a joint action also brings the infos of the replies that waited for it.
        infos = game.view.reply_infos if game else {}
        for decision, earlier in node.history[::-1][: len(infos.keys() - {agent})]:
            earlier.info = earlier.info or infos.get(decision.agent, {})
        crash = result if isinstance(result, Crash) else None
        return Candidate(draft.completion(), rewards, None, events=events, info=info, crash=crash), game

    async def _step(self, node: Node, game: Game, reply: str) -> Game | Crash | None:
        """Returns the state after `reply`, or how it crashed the environment; None if it was not scored."""
        try:
            return await self._past_refusals(await game.step(reply))
        except ScoringError as error:
            self.scoring_errors.append(str(error))
            return None
        except Failure as failure:
            due = next(iter(game.view.prompts))
            # A joint action reaches the environment whole, so any of its replies may be the cause.
            agents = tuple(node.action.prompts) if game.view.pending else (due,)
            return Crash(agents, str(failure), failure.traceback)

    async def _past_refusals(self, game: Game) -> Game:
        """Tells a program of each call that its model cannot take, as a server would."""
        while game.view.call and game.view.turn < self.context.limits.max_turns:
            ((agent, prompt),) = game.view.prompts.items()
            if (refusal := self.context.client(agent).refusal(prompt)) is None:
                break
            try:
                game = await game.step(refusal)
            except (Failure, ScoringError):
                if not refusal.cut_off:
                    raise
                break  # it ends as any episode does that outgrows the context
        return game

    def _tokens_left(self, history: Sequence[Move]) -> int:
        if (limit := self.context.limits.max_tokens) is None:
            return sys.maxsize
        return limit - sum(sum(move.candidate.completion.loss_mask) for move in history)

    def _joint_action(
        self, path: tuple[int, ...], game: Game, history: Sequence[Move], hint: str = ""
    ) -> JointAction:
        allowance = self._tokens_left(history) // max(len(game.view.prompts), 1)
        return JointAction(path, hint=hint, allowance=allowance)

    def _ending(self, game: Game, history: Sequence[Move], already_asked: bool = False) -> Ending | None:
        if not game.view.prompts:
            return "truncated" if game.view.truncated else "terminated"
        if not already_asked and self._tokens_left(history) < len(game.view.prompts):
            return "token_limit"
        return "turn_limit" if game.view.turn >= self.context.limits.max_turns else None


def _game_in(result: Game | Crash | None) -> Game | None:
    return None if isinstance(result, Crash) else result
