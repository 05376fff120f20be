"""The data types that the packages exchange: rewards, completions, episodes, batches and requests.

An `Episode` holds `Decision`s (a prompt each), a decision holds `Candidate`s (a sampled reply each), and a
`Trajectory` is one path through them. This module imports nothing else of the package.
"""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

Split = Literal["train", "validation", "test"]
Message = Mapping[str, Any]  # role and content; the content is text or a list of parts
Prompt = str | list[Message]
Info = Mapping[str, float | bool | str]
StopReason = Literal["eos", "stop", "length"]
Ending = Literal["terminated", "truncated", "context", "turn_limit", "token_limit", "crashed", "unscored"]
Shortfall = Literal["crash", "limit"]  # why a play has no reward of its own

LIMITS: tuple[Ending, ...] = ("context", "turn_limit", "token_limit")  # ours, and not the environment's
UNFINISHED: tuple[Ending, ...] = (*LIMITS, "crashed")
MAX_CHARACTERS = 4_000_000  # of an observation or a reply; about a million tokens
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
FULL_FILES = ("config.json", "model.safetensors")  # in an adapter's place, for a policy with its own weights


@dataclass(frozen=True, repr=False)
class Picture:
    """A picture in a chat message. Equal pixels make equal pictures."""

    digest: str  # of the pixels
    data: bytes = field(compare=False)  # a PNG or JPEG file, in RGB

    @property
    def format(self) -> str:
        return "png" if self.data.startswith(b"\x89PNG") else "jpeg"

    @property
    def url(self) -> str:
        """The file as a `data:` URL."""
        return f"data:image/{self.format};base64,{base64.b64encode(self.data).decode()}"

    def open(self) -> "Image":
        """Returns it as a Pillow image."""
        from PIL import Image

        return Image.open(io.BytesIO(self.data)).convert("RGB")

    def __repr__(self) -> str:
        return f"[picture {self.digest[:16]}]"


class PictureToken(int):
    """A token of a picture in a prompt, in place of the `placeholder` id that all pictures share.

    Its value is negative, and follows from the picture's pixels and the token's `index` in it. So whatever
    compares ids, such as a trie or a prefix cache, tells pictures apart, and ids carry their pictures along.
    """

    picture: Picture
    index: int
    placeholder: int

    def __new__(cls, picture: Picture, index: int, placeholder: int) -> "PictureToken":
        token = super().__new__(cls, -1 - (int(picture.digest[:16], 16) >> 2) - index)
        token.picture, token.index, token.placeholder = picture, index, placeholder
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureToken, (self.picture, self.index, self.placeholder)

    @staticmethod
    def among(ids: Iterable[int]) -> list["PictureToken"]:
        """Returns those of `ids` that belong to a picture."""
        return [token for token in ids if isinstance(token, PictureToken)]

    @staticmethod
    def pictures(ids: Iterable[int]) -> list[Picture]:
        """Returns the pictures in `ids`, in order."""
        return [token.picture for token in PictureToken.among(ids) if not token.index]

    @staticmethod
    def plain(ids: Iterable[int]) -> list[int]:
        """Returns `ids` as the tokenizer knows them."""
        return [token.placeholder if isinstance(token, PictureToken) else token for token in ids]


class Reward(NamedTuple):
    """An agent's reward: the `team` part for the joint outcome, and the `local` part for its own reply."""

    team: float = 0.0
    local: float = 0.0

    def total(self, team_weight: float = 1.0) -> float:
        """Returns the reward as one number.

        Args:
            team_weight: the factor on the team part.
        """
        return team_weight * self.team + self.local


class Origin(NamedTuple):
    """The row of a file that a problem came from."""

    id: str  # the row's own id, or else its file's name and its line, as in `sums.jsonl:12`
    place: str  # for messages, as in `/data/sums.jsonl, line 12`
    question: str = ""  # the text that identifies the problem, whatever file or row it is in
    # The row's options and pictures, which some prompt must show: each a column's name and its texts, or
    # None for pictures. None if the problem is no row of a table.
    material: Sequence[tuple[str, Sequence[str] | None]] | None = None


class Outcome(NamedTuple):
    """What a reply or an agent earned in one play."""

    reward: Reward
    shortfall: Shortfall | None = None
    share: float = 1.0  # the play's weight among those that went on from the reply


class Crash(NamedTuple):
    """How the environment or the program broke on a reply."""

    agents: tuple[str, ...]  # whose replies it was taking; several for a joint action
    message: str
    traceback: str = ""


class Span(NamedTuple):
    """A run of a completion's tokens, by who wrote them."""

    source: Literal["sampled", "tool", "hint"]
    length: int
    text: str = ""


class Event(NamedTuple):
    """An entry in the record of an episode's tool calls and delegations. `docs/audit.md` gives the rules."""

    kind: Literal["grant", "call", "delegation", "response"]
    agent: str  # who may call, calls or responds
    task: str = ""  # names a call or delegation within its episode
    executor: str = ""  # the tool, or the agent that is delegated to
    state: str = ""  # that the task enters
    names: tuple[str, ...] = ()  # the tasks that a new one needs, or the executors that a grant allows
    text: str = ""  # the arguments, or the output
    limit: int | None = None  # of a grant: how many tasks the agent may start


@dataclass(frozen=True)
class Completion:
    """The tokens and text of one reply, as the sampler returned them."""

    token_ids: tuple[int, ...]  # as sampled, with the stop token; never re-encoded from the text
    logprobs: tuple[float, ...]  # at the sampling temperature
    text: str
    stop_reason: StopReason
    version: int  # of the policy that wrote it
    spans: tuple[Span, ...] = ()  # empty: every token was sampled
    allowed: tuple[
        tuple[int, ...], ...
    ] = ()  # of a reply among choices: the tokens that could stand at each place

    @property
    def loss_mask(self) -> list[bool]:
        """For each token, whether the policy sampled it. Tool output, hints and a sole option are false."""
        if self.allowed:
            return [len(tokens) > 1 for tokens in self.allowed]
        spans = self.spans or (Span("sampled", len(self.token_ids)),)
        return [span.source == "sampled" for span in spans for _ in range(span.length)]


class Call(NamedTuple):
    """What a program's call asks of a reply, beside its prompt."""

    name: str  # of the reply's random stream, within its trajectory
    stop: Sequence[str] = ()
    max_new_tokens: int | None = None


class Reply(str):
    """The text of a reply, with what OpenAI's API says beside it. Programs get it, as do cut-off replies."""

    prompt_tokens = 0
    tokens = 0
    cut_off = False  # by the length limit, or with a `refusal` by the context
    refusal = ""  # why there is no reply

    @classmethod
    def of(cls, text: str, completion: Completion, prompt_ids: Sequence[int]) -> "Reply":
        reply = cls(text)
        reply.prompt_tokens, reply.tokens = len(prompt_ids), len(completion.token_ids)
        reply.cut_off = completion.stop_reason == "length"
        return reply

    @classmethod
    def cut(cls, text: str) -> "Reply":
        reply = cls(text)
        reply.cut_off = True
        return reply

    @classmethod
    def refusing(cls, reason: str, too_long: bool) -> "Reply":
        reply = cls()
        reply.refusal, reply.cut_off = reason, too_long
        return reply


@dataclass(eq=False)
class Candidate:
    """One sampled reply to a decision's prompt, with its rewards and its advantage."""

    completion: Completion
    rewards: Mapping[str, Reward]  # what each agent received at once for this reply
    reward: Reward | None  # what the reply is credited with; None if scoring failed
    advantage: float | list[float] | None = None  # per reply or per token; None is not trained
    weight: float = 1.0  # its share of a loss that averages over replies
    values: list[float] = field(default_factory=list)  # a critic's, before the reply or each sampled token
    events: tuple[Event, ...] = ()  # what the environment did while it took this reply
    info: Info = field(default_factory=dict)  # what the environment reported for this reply
    outcomes: tuple[Outcome, ...] = ()  # of the plays from which its `reward` comes
    crash: Crash | None = None


@dataclass(eq=False)
class Decision:
    """One agent's prompt at one point of an episode, and the candidate replies sampled from it."""

    agent: str
    role: str
    policy: str
    turn: int
    prompt: str  # as the chat template rendered it
    prompt_ids: tuple[int, ...]
    temperature: float
    parent: Candidate | None  # the reply that led here
    candidates: list[Candidate] = field(default_factory=list)
    board: str | None = None  # the state before it, drawn for a person; no model sees it
    answer: str | None = None  # the right one, for rewards that need it; never in a prompt that is sampled
    choices: tuple[str, ...] | None = None  # the only replies allowed
    frozen: bool = False  # by a player that is not trained
    pictures: tuple[Picture, ...] = ()  # in the prompt, in order


class Move(NamedTuple):
    """A decision with one of its candidates."""

    decision: Decision
    candidate: Candidate


@dataclass(eq=False)
class Trajectory:
    """A path that was played from the start of an episode to an end."""

    moves: list[Move]
    ending: Ending
    success: bool
    info: Mapping[str, float]
    rewards: Mapping[str, Reward]  # each agent's, for the whole path
    board: str | None = None  # the last state
    answer: str | None = None  # the team's, if the environment names it
    forfeits: frozenset[str] = frozenset()  # the agents that gave the play up, or crashed it
    stand_ins: frozenset[str] = frozenset()  # the agents whose seat an opponent took, as in self-play

    @property
    def crash(self) -> Crash | None:
        """How the last reply crashed the environment, if it did."""
        return self.moves[-1].candidate.crash if self.moves else None

    @property
    def turns(self) -> int:
        """The number of the last turn that was played, counted from 1."""
        return self.moves[-1].decision.turn + 1 if self.moves else 0


@dataclass(eq=False)
class Episode:
    """All that was played on one problem: a tree of decisions, and the trajectories through it.

    Attributes:
        seed: picks the problem.
        split: `train`, `validation` or `test`.
        decisions: parents first. Those on no trajectory are lookahead, played only to score a candidate.
        trajectories: the paths that were played to an end.
        sampled_tokens: all that were sampled, in lookahead too.
        rewards_each_reply: the environment's metadata of that name.
        failure: a fault that no reply caused, such as a failed reset. Then nothing else is kept.
        origin: the row of a file that the problem came from, if any.
        scoring_error: why a reply could not be scored, if one could not.
        unselected: a fair sample of the policy's plays, where the trajectories are not one.
        shows_game: the run has found by now that its agents are opponents.
        hinted: play began after forced replies or with a hint, so it counts in no rate or mean.
        first_state: a digest of the problem, if a `TextEnv` generated it.
    """

    seed: int
    split: Split
    decisions: list[Decision]
    trajectories: list[Trajectory]
    sampled_tokens: int = 0
    rewards_each_reply: bool = False
    failure: str | None = None
    origin: Origin | None = None
    scoring_error: str | None = None
    unselected: list[Trajectory] | None = None
    shows_game: bool = False
    hinted: bool = False
    first_state: str | None = None

    def fair_plays(self) -> list[Trajectory]:
        """Returns a sample of the policy's plays from this episode's start, with no choice among replies."""
        return self.trajectories if self.unselected is None else self.unselected

    def own_plays(self) -> list[Trajectory]:
        """Returns plays as the policy makes them on its own, with no choice among replies and no hint."""
        return [] if self.hinted else self.fair_plays()

    def played(self) -> list[Decision]:
        """Returns the decisions that lie on a trajectory."""
        on_path = {move.decision for trajectory in self.trajectories for move in trajectory.moves}
        return [decision for decision in self.decisions if decision in on_path]

    def moves(self) -> Iterator[Move]:
        """Yields every candidate of the played decisions, also those that play did not go on from."""
        return (Move(decision, candidate) for decision in self.played() for candidate in decision.candidates)


@dataclass(frozen=True)
class SftExample:
    """A token sequence for a policy to score or imitate. Only those at `loss_positions` count."""

    policy: str
    ids: tuple[int, ...]
    loss_positions: tuple[int, ...]


@dataclass(frozen=True)
class SftBatch:
    """A batch for supervised fine-tuning (SFT).

    Each policy's loss is `weight * (mean negative log-prob - entropy_bonus * mean entropy)`.
    """

    examples: Sequence[SftExample] = ()
    weight: float = 1.0
    entropy_bonus: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(len(example.loss_positions) for example in self.examples)


@dataclass(frozen=True)
class TrainBatch:
    """What one step's update learns from."""

    episodes: Sequence[Episode]
    replayed: Sequence[Move] = ()  # replies of earlier steps, to train on again
    sft: SftBatch = SftBatch()


@dataclass(frozen=True)
class Request:
    """A request to a sampler: one prompt, and how to sample its replies."""

    policy: str
    prompt_ids: tuple[int, ...]
    seeds: tuple[int, ...]  # one reply is sampled for each
    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_p: float = 1.0  # these two are for evaluation only
    top_k: int | None = None
    allowed: tuple[int, ...] = ()  # the only tokens that may be drawn; empty for all


@dataclass
class TokenCount:
    """How many tokens a sampler computed, and how many it would have without shared prefixes."""

    computed: int = 0  # went through the model
    represented: int = 0  # would have, with every sequence on its own


class SamplerControl(Protocol):
    """What the trainer needs of a sampler, or of all samplers of a cluster."""

    def publish(self, policy: str, weights: Mapping[str, Any], version: int) -> None:
        """Use these adapter weights for later requests. Running ones finish on their own version."""

    def counts(self) -> dict[str, TokenCount]:
        """The tokens per policy since the last call."""

    def release(self) -> None:
        """No rollout is going on: drop unfinished work, and give the memory of caches to the learner."""


class Sampler(SamplerControl, Protocol):
    """Turns requests into completions."""

    async def sample(self, request: Request) -> list[Completion]:
        """One completion for each of the request's seeds, from the policy's newest version."""

    def close(self) -> None:
        """Ends whatever it started."""
