"""Makes the moves at one state of an episode: samples the replies, and steps the game with each.

`tree.py` decides where that happens. A reply may be written in pieces, between which the
environment splices text in, and several agents may reply to one state at once.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from marl_llm.config.schema import EnvSettings
from marl_llm.env.game import Environment, Game, Refusal, Reply, View, first_due
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.payoffs import sum_rewards
from marl_llm.env.pictures import BadPicture
from marl_llm.errors import InputError, ScoringError
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.types import Candidate, Completion, Crash, Decision, Ending, Event, Move, Request, Sampler, Span
from marl_llm.utils.aio import Lockstep
from marl_llm.utils.seeding import derive_seed

ReplyId = tuple[int, ...]  # tells apart the replies of one agent in one `JointAction`
Stepped = Game | Crash | None  # the next game, or how the step crashed; None if it was not scored
FEW_TOKENS = 16  # a task that sets so low a limit means to read what fits in it
_WORD = re.compile(r"[\w'\u2019-]*")
_ARITHMETIC = re.compile(r"[\d \t.,:/*^+=\-\u00d7\u00f7\u2212]*")
_NUMBER_START = re.compile(r"[-+.\u2212]?\d")


@dataclass(frozen=True)
class RolloutContext:
    """What all episodes of a rollout share."""

    environment: Environment  # from `start_environment`, or else any fault of it ends the rollout
    clients: Mapping[str, RoleClient]  # by role
    sampler: Sampler
    limits: EnvSettings
    lockstep: bool = True
    max_episodes: int = 256
    seats: Mapping[str, RoleClient] = field(default_factory=dict)  # by agent, before `clients`

    def client(self, agent: str) -> RoleClient:
        """Returns the client that plays `agent`."""
        return self.seats.get(agent) or self.clients[self.environment.role(agent)]


@dataclass
class JointAction:
    """The prompts and sampled replies of the agents that are due at once, who may be just one."""

    path: tuple[int, ...]  # of the state in which they were prompted
    allowance: int  # each reply's share of the tokens that the episode has left
    prompts: dict[str, Encoded] = field(default_factory=dict)
    replies: dict[tuple[str, ReplyId], Completion] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Position:
    """A game, and how play reached it."""

    game: Game
    path: tuple[int, ...]  # the number of the root, and of each reply since
    branch: tuple[object, ...]  # with a `ReplyRequest.stream`, names a reply's random stream
    action: JointAction
    history: tuple[Move, ...] = ()
    hint: str = ""  # the replies of the first agent that is due begin with it
    events: tuple[Event, ...] = ()  # of forced replies before it, recorded with the next reply


@dataclass(frozen=True)
class Draft:
    """The pieces of a reply so far: a hint, sampled tokens, a tool's output, and so on."""

    pieces: tuple[Completion, ...] = ()
    cut_off: bool = False  # there was no room to go on

    def __add__(self, piece: Completion) -> "Draft":
        return Draft((*self.pieces, piece))

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(token for piece in self.pieces for token in piece.token_ids)

    @property
    def sampled(self) -> int:
        """How many of its tokens the policy sampled."""
        return sum(sum(piece.loss_mask) for piece in self.pieces)

    def completion(self) -> Completion:
        """Joins the pieces. The version is that of the first sampled one, which is the oldest."""
        if len(self.pieces) == 1 and not self.cut_off:
            return self.pieces[0]
        spans: list[Span] = []
        for piece in self.pieces:
            spans += piece.spans or [Span("sampled", len(piece.token_ids), piece.text)]
        allowed = tuple(tokens for piece in self.pieces for tokens in piece.allowed_tokens)
        return Completion(
            self.ids,
            tuple(logprob for piece in self.pieces for logprob in piece.logprobs),
            "".join(piece.text for piece in self.pieces),
            "length" if self.cut_off else self.pieces[-1].stop_reason,
            next((piece.version for piece in self.pieces if not piece.spans), 0),
            tuple(spans),
            allowed if any(piece.allowed for piece in self.pieces) else (),
        )


class Expander:
    """Samples and applies the replies of one problem, whose random streams `key` names."""

    def __init__(self, context: RolloutContext, barrier: Lockstep, key: tuple[object, ...]) -> None:
        self._context = context
        self._barrier = barrier
        self._key = key
        self.sampled_tokens = 0
        self.scoring_errors: list[str] = []
        self.failure: str | None = None  # a fault that no reply caused; then nothing is sampled

    def fail(self, message: str) -> None:
        """Gives the problem up. The first message stands."""
        self.failure = self.failure or message

    # Limits

    def joint_action(self, path: tuple[int, ...], view: View, history: Sequence[Move]) -> JointAction:
        """Returns the empty joint action of the agents that are due in `view`."""
        return JointAction(path, self._tokens_left(history) // max(len(view.prompts), 1))

    def ending(self, position: Position) -> Ending | None:
        """Returns why play ends at `position`, if it does. Only the context is not checked yet."""
        view = position.game.view
        if not view.prompts:
            return "truncated" if view.truncated else "terminated"
        if position.action.allowance < 1:
            return "token_limit"
        if view.turn >= self._context.limits.max_turns:
            return "turn_limit"
        return None

    def _tokens_left(self, history: Sequence[Move]) -> int:
        limit = self._context.limits.max_tokens
        if limit is None:
            return sys.maxsize
        return limit - sum(sum(move.candidate.completion.loss_mask) for move in history)

    # Prompts

    def encode_prompts(self, position: Position) -> bool:
        """Tokenizes the prompts that are due, and returns whether all leave room for a reply.

        The problem fails if a picture is bad, or if it was too long from the start.
        """
        view, encoded = position.game.view, position.action.prompts
        for agent, prompt in view.prompts.items():
            client = self._context.client(agent)
            try:
                if agent not in encoded:
                    encoded[agent] = client.encode(prompt, view.formats.get(agent))
            except BadPicture as error:
                self.fail(str(error))
                return False
            if not client.has_room(encoded[agent], view.choices.get(agent)):
                if _is_too_long_by_itself(position, client, encoded[agent]):
                    self.fail(client.too_long(encoded[agent]))
                return False
        return True

    def decision(self, position: Position) -> Decision:
        """Returns the record of the first prompt that is due, with no candidates yet."""
        view = position.game.view
        agent = first_due(view)
        client = self._context.client(agent)
        prompt = position.action.prompts[agent]
        return Decision(
            agent=agent,
            role=client.role,
            policy=client.policy,
            turn=view.turn,
            prompt=prompt.text,
            prompt_ids=prompt.ids,
            temperature=client.params.temperature,
            parent=position.history[-1].candidate if position.history else None,
            board=view.board,
            answer=view.answer,
            choices=tuple(view.choices.get(agent, ())) or None,
            format=prompt.format,
            frozen=client.frozen,
            pictures=prompt.chat.pictures,
            teacher_prompt_ids=client.encode_for_teacher(prompt, view),
        )

    async def skip_refused(self, game: Game) -> Game:
        """Refuses each request whose prompt its model cannot take, and returns the game after."""
        while game.view.request and game.view.turn < self._context.limits.max_turns:
            ((agent, prompt),) = game.view.prompts.items()
            refusal = self._context.client(agent).encode_or_refuse(prompt, game.view.formats.get(agent))
            if not isinstance(refusal, Refusal):
                break
            try:
                game = await game.step(Reply("", refusal=refusal))
            except (Failure, ScoringError):
                if not refusal.too_long:
                    raise
                break  # it ends as any episode does that outgrows the context
        return game

    # Sampling

    async def sample(self, position: Position, reply_ids: Sequence[ReplyId]) -> list[Draft]:
        """Returns these replies of the first agent that is due; none if the problem has failed.

        Agents that act at once with it are sampled in the same batch. A frozen one is asked only
        when its turn comes, since it may need fewer replies.
        """
        first, *others = position.game.view.prompts
        agents = [first, *(agent for agent in others if not self._context.client(agent).frozen)]
        await self._barrier.gather(self._sample_missing(position, agent, reply_ids) for agent in agents)
        if self.failure:
            return []
        beginning = self._beginning(position, first)
        return [beginning + position.action.replies[first, reply_id] for reply_id in reply_ids]

    async def _sample_missing(self, position: Position, agent: str, reply_ids: Sequence[ReplyId]) -> None:
        """Adds the replies of `agent` that the joint action lacks."""
        action, request = position.action, position.game.view.request
        missing = [reply_id for reply_id in reply_ids if (agent, reply_id) not in action.replies]
        if not missing:
            return
        place = (*self._key, action.path, agent)
        stream = (*self._key, *position.branch, request.stream) if request else place
        seeds = tuple(derive_seed(stream, *reply_id) for reply_id in missing)
        beginning = self._beginning(position, agent)
        pieces = await self._sample_pieces(position, agent, beginning, (*place, *missing[0]), seeds)
        for reply_id, piece in zip(missing, pieces, strict=False):
            action.replies[agent, reply_id] = piece

    async def _sample_pieces(
        self, position: Position, agent: str, draft: Draft, order: tuple[object, ...], seeds: tuple[int, ...]
    ) -> list[Completion]:
        """Samples a continuation of `draft` for each seed. `order` is its place in the batch.

        Returns an empty list if no token may be added, or if the problem has failed.
        """
        request = self._request(position, agent, draft, seeds)
        if request.max_new_tokens < 1:
            return []
        await self._barrier.wait(order)
        # Checked only now, when every branch has come to rest, so timing cannot change the batch.
        if self.failure:
            return []
        client = self._context.client(agent)
        try:
            pieces = await client.reply(self._context.sampler, request, position.game, agent)
        except Failure as failure:
            self.fail(str(failure))
            return []
        self.sampled_tokens += sum(len(piece.token_ids) for piece in pieces)
        return pieces

    def _beginning(self, position: Position, agent: str) -> Draft:
        """Returns the hint with which the replies of `agent` begin, or else an empty draft."""
        view = position.game.view
        is_free = agent not in view.choices and agent not in view.formats
        if not position.hint or agent != first_due(view) or not is_free:
            return Draft()
        hinted = Draft() + self._context.client(agent).encode_span(position.hint, "hint")
        has_room = self._request(position, agent, hinted, ()).max_new_tokens > 0
        return hinted if has_room else Draft()

    def _request(self, position: Position, agent: str, draft: Draft, seeds: tuple[int, ...]) -> Request:
        view, client = position.game.view, self._context.client(agent)
        limit = self._chosen_limit(view, agent) or client.max_new_tokens
        request = client.request(
            position.action.prompts[agent],
            seeds,
            pauses=view.pauses.get(agent, ()),
            begun=draft.ids,
            max_new_tokens=min(limit, position.action.allowance) - draft.sampled,
        )
        if view.request:
            return replace(request, params=request.params.with_stops(view.request.stop))
        return request

    def _chosen_limit(self, view: View, agent: str) -> int | None:
        """Returns the lower of the reply limits that the user and the environment set, if any."""
        client = self._context.client(agent)
        configured = None if client.limit_is_default else client.max_new_tokens
        requested = view.request.max_new_tokens if view.request else None
        return min(filter(None, (configured, requested)), default=None)

    # Stepping

    async def apply(
        self, position: Position, drafts: Mapping[int, Draft]
    ) -> list[tuple[Candidate, Game | None]]:
        """Steps the game with each of the `drafts`, which are keyed by their numbers.

        Returns each one's candidate and next game. That is None after a crash or a scoring error.
        """
        replies = [self._first_reply(position, draft) for draft in drafts.values()]
        # Equal replies share a step.
        distinct = {(reply.text, reply.cut_off): reply for reply in replies}
        steps = [self._step(position, reply) for reply in distinct.values()]
        stepped = dict(zip(distinct, await self._barrier.gather(steps), strict=True))
        return await self._barrier.gather(
            self._finish(position, number, draft, stepped[reply.text, reply.cut_off])
            for (number, draft), reply in zip(drafts.items(), replies, strict=True)
        )

    async def apply_text(self, position: Position, number: int, text: str) -> tuple[Candidate, Game | None]:
        """`apply` for a given `text`, which reaches the environment unchanged."""
        agent = first_due(position.game.view)
        completion = self._context.client(agent).given_reply(text)
        reply = Reply.sampled(text, completion, position.action.prompts[agent].ids)
        stepped = await self._step(position, reply)
        return await self._finish(position, number, Draft() + completion, stepped)

    def _first_reply(self, position: Position, draft: Draft) -> Reply:
        """Returns what the environment gets of a reply up to its first pause."""
        view = position.game.view
        agent = first_due(view)
        prompt, completion = position.action.prompts[agent], draft.completion()
        if agent in view.choices:
            return replace(Reply.sampled(completion.text, completion, prompt.ids), cut_off=False)
        pauses = view.pauses.get(agent, ())
        text = self._context.client(agent).visible_text(prompt.text, completion.text, pauses)
        return self._reply(position, draft, text)

    def _reply(self, position: Position, draft: Draft, text: str) -> Reply:
        """Makes a reply of `text`, the end of `draft`. One that was cut off loses its last word."""
        view = position.game.view
        agent = first_due(view)
        if draft.pieces[-1].answer is not None:  # its format says where it begins and ends
            text = draft.pieces[-1].answer
        elif draft.pieces[-1].stop_reason == "length":
            before = Draft(draft.pieces[:-1])
            limit = before.sampled + self._request(position, agent, before, ()).max_new_tokens
            is_short_on_purpose = limit <= FEW_TOKENS and limit == self._chosen_limit(view, agent)
            text = without_unfinished_number(text if is_short_on_purpose else without_unfinished_word(text))
        return Reply.sampled(text, draft.completion(), position.action.prompts[agent].ids)

    async def _step(self, position: Position, reply: Reply) -> Stepped:
        view = position.game.view
        try:
            return await self.skip_refused(await position.game.step(reply))
        except ScoringError as error:
            self.scoring_errors.append(str(error))
            return None
        except Failure as failure:
            # A joint action reaches the environment whole, so any of its replies may be the cause.
            agents = tuple(position.action.prompts) if view.pending else (first_due(view),)
            return Crash(agents, str(failure), failure.traceback)

    async def _finish(
        self, position: Position, number: int, draft: Draft, stepped: Stepped
    ) -> tuple[Candidate, Game | None]:
        """Samples on for as long as the environment splices text into a reply, and records it."""
        agent = first_due(position.game.view)
        views: list[View] = []  # after each piece of the reply
        game = _game_in(stepped)
        while game:
            views.append(game.view)
            if game.view.splice is None or self.failure:
                break
            stream = (*self._key, position.path, agent, number, len(views))
            paused = replace(position, game=game)
            draft, reply = await self._after_splice(paused, draft, stream)
            stepped = await self._step(paused, reply)
            game = _game_in(stepped)

        candidate = Candidate(draft.completion(), rewards={}, reward=None, events=position.events)
        for view in views:
            candidate.events += tuple(view.events)
            candidate.info = {**candidate.info, **view.reply_infos.get(agent, {})}
        if isinstance(stepped, Crash):
            candidate.crash = stepped
        if game:
            candidate.rewards = sum_rewards(view.rewards for view in views)
            candidate.late_rewards = tuple(game.view.late_rewards)
            _record_late_infos(position.history, game.view, agent)
        return candidate, game

    async def _after_splice(
        self, paused: Position, draft: Draft, stream: tuple[object, ...]
    ) -> tuple[Draft, Reply]:
        """Adds the spliced text and the next sampled piece to `draft`. That piece is the reply."""
        view = paused.game.view
        agent = first_due(view)
        if draft.cut_off:
            raise InputError(f"The environment spliced text into an empty piece of a reply of '{agent}'.")
        spliced = draft + self._context.client(agent).encode_span(view.splice or "", "tool")
        pieces = await self._sample_pieces(paused, agent, spliced, stream, (derive_seed(stream),))
        if not pieces:
            return replace(draft, cut_off=True), Reply("", cut_off=True)
        longer = spliced + pieces[0]
        return longer, self._reply(paused, longer, pieces[0].text)


def _game_in(stepped: Stepped) -> Game | None:
    return None if isinstance(stepped, Crash) else stepped


def _is_too_long_by_itself(position: Position, client: RoleClient, prompt: Encoded) -> bool:
    """Whether `prompt` is of the first turn, and too long even without replies or tool output."""
    replies = [move.candidate for move in position.history]
    if position.game.view.turn > 0 or any(reply.events for reply in replies):
        return False
    reply_tokens = sum(len(reply.completion.token_ids) for reply in replies)
    return not client.fits(len(prompt.ids) - reply_tokens)


def _record_late_infos(history: Sequence[Move], view: View, last_agent: str) -> None:
    """Gives a joint action's earlier replies their infos, which come only with its last reply."""
    earlier_agents = view.reply_infos.keys() - {last_agent}
    if earlier_agents:
        for decision, candidate in history[-len(earlier_agents) :]:
            candidate.info = candidate.info or view.reply_infos.get(decision.agent, {})


def without_unfinished_word(text: str) -> str:
    """Removes the word in which `text` stops: "cat" may be the start of "catalog"."""
    return text[: _start_of_tail(_WORD, text)]


def without_unfinished_number(text: str) -> str:
    """Removes the number or calculation in which `text` stops: "12" may be the start of "12.5"."""
    number = _NUMBER_START.search(text, _start_of_tail(_ARITHMETIC, text))
    return text[: number.start()] if number else text


def _start_of_tail(characters: re.Pattern[str], text: str) -> int:
    # Matched backwards, since a search for a pattern at the end takes quadratic time.
    tail = characters.match(text[::-1])
    return len(text) - (tail.end() if tail else 0)
