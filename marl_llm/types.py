"""The values that the packages exchange: chats, requests, completions, episodes and batches.

An `Episode` holds `Decision`s (a prompt each), a decision holds `Candidate`s (a sampled reply
each), and a `Trajectory` is one path through them. This module imports nothing else of the package.
"""

import base64
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

Split = Literal["train", "validation", "test"]
# The forms in which users give a prompt. `Chat.of` reads them.
Message = Mapping[str, Any]  # role and content; the content is text or a list of parts
Prompt = str | list[Message]
Info = Mapping[str, float | bool | str]
StopReason = Literal["eos", "stop", "length"]
Ending = Literal["terminated", "truncated", "context", "turn_limit", "token_limit", "crashed", "unscored"]
Shortfall = Literal["crash", "limit"]  # why a play has no reward of its own
# The tokens that may stand at one place of a reply: their ids, or else a bit for each token of the
# vocabulary, lowest first. Empty for all.
Allowed = tuple[int, ...] | bytes

LIMITS: tuple[Ending, ...] = ("context", "turn_limit", "token_limit")  # not the environment's
UNFINISHED: tuple[Ending, ...] = (*LIMITS, "crashed")
MAX_CHARACTERS = 4_000_000  # of an observation or a reply; about a million tokens
MAX_FORMAT = 100_000  # characters of a format's schemas or pattern
MAX_NESTING = 64  # of the objects and lists in a schema
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
FULL_FILES = ("config.json", "model.safetensors")  # of a policy that has weights of its own
PARTS_ADVICE = 'Give parts as {"type": "text", "text": ...} or {"type": "image", "image": ...}.'


# Chats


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

    Its value is negative, and follows from the picture's pixels and the token's `index` in it.
    So whatever compares ids, such as a trie or a prefix cache, tells pictures apart.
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


Part = str | Picture
PictureLoader = Callable[[Any], Picture]


@dataclass(frozen=True)
class ChatMessage:
    """One message of a `Chat`."""

    role: str
    content: str | tuple[Part, ...]
    extras: Mapping[str, Any] = field(default_factory=dict)  # such as `tool_calls`, for templates

    @classmethod
    def of(cls, message: Message, load_picture: PictureLoader | None = None) -> "ChatMessage":
        content = message["content"]
        if isinstance(content, list | tuple):
            content = tuple(_read_part(part, load_picture) for part in content)
        elif content is None and message.get("tool_calls"):
            content = ""
        elif not isinstance(content, str):
            raise NotText(content)
        extras = {key: value for key, value in message.items() if key not in _READ_KEYS}
        return cls(message["role"], content, extras)

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        """The content as one string, with a label in each picture's place."""
        return "".join(map(str, self.parts))

    def as_dict(self) -> dict[str, Any]:
        content: Any = self.content
        if not isinstance(content, str):
            content = [_part_as_dict(part) for part in content]
        return {"role": self.role, "content": content, **self.extras}


@dataclass(frozen=True)
class Chat:
    """A prompt as messages, and the tools that the reply may call."""

    messages: tuple[ChatMessage, ...]
    tools: tuple[Mapping[str, Any], ...] = ()  # JSON schemas, in OpenAI's form
    tools_may_be_text: bool = False  # describe them in words if the template cannot present them

    @classmethod
    def of(cls, prompt: "Prompt | Chat", load_picture: PictureLoader | None = None) -> "Chat":
        """Reads a string, or message dicts of which one may list `tools`. Raises `NotText`.

        `load_picture` reads what an image part names. Without it, parts must hold `Picture`s.
        """
        if isinstance(prompt, Chat):
            return prompt
        if isinstance(prompt, str):
            return cls((ChatMessage("user", prompt),))
        messages = tuple(ChatMessage.of(message, load_picture) for message in prompt)
        tools = next((message["tools"] for message in prompt if message.get("tools")), ())
        may_be_text = any(message.get("tools_may_be_text") for message in prompt)
        return cls(messages, tuple(tools), may_be_text)

    @property
    def texts(self) -> list[str]:
        return [message.text for message in self.messages]

    @property
    def pictures(self) -> tuple[Picture, ...]:
        parts = (part for message in self.messages for part in message.parts)
        return tuple(part for part in parts if isinstance(part, Picture))

    def with_system(self, text: str) -> "Chat":
        """Returns the chat with `text` at the start of its system message, which may be new."""
        first, *rest = self.messages
        if first.role != "system":
            return replace(self, messages=(ChatMessage("system", text), *self.messages))
        system = ChatMessage("system", (f"{text}\n\n", *first.parts))
        return replace(self, messages=(system, *rest))

    def with_postscript(self, text: str) -> "Chat":
        """Returns the chat with `text` at the end of its last message."""
        *earlier, last = self.messages
        return replace(self, messages=(*earlier, replace(last, content=(*last.parts, f"\n\n{text}"))))

    def as_dicts(self) -> list[Message]:
        """Returns the chat in the form that `of` reads."""
        first, *rest = (message.as_dict() for message in self.messages)
        if self.tools or self.tools_may_be_text:
            first["tools"] = list(self.tools)
        if self.tools_may_be_text:
            first["tools_may_be_text"] = True
        return [first, *rest]


CheckedPrompt = str | Chat


class NotText(ValueError):
    """Content of a message that is neither text nor a picture."""

    def __str__(self) -> str:
        return f"{self.args[0]!r:.80}. {PARTS_ADVICE}"


def as_given(prompt: CheckedPrompt) -> Prompt:
    """Returns a prompt in the form in which users write it."""
    return prompt if isinstance(prompt, str) else prompt.as_dicts()


_READ_KEYS = ("role", "content", "tools", "tools_may_be_text")
_PICTURE_KEYS = ("image", "image_url", "path", "url")


def _read_part(part: Any, load_picture: PictureLoader | None) -> Part:
    if not isinstance(part, Mapping):
        raise NotText(part)
    if isinstance(part.get("image"), Picture):
        return part["image"]
    if load_picture and part.get("type") in ("image", "image_url"):
        sources = (part[key] for key in _PICTURE_KEYS if part.get(key) is not None)
        return load_picture(next(sources, None))
    if isinstance(part.get("text"), str):
        return part["text"]
    raise NotText(part)


def _part_as_dict(part: Part) -> dict[str, Any]:
    if isinstance(part, Picture):
        return {"type": "image", "image": part}
    return {"type": "text", "text": part}


class CutOffText(str):
    """The text of a reply that a length limit ended."""


def is_cut_off(reply: str) -> bool:
    """Whether the length limit ended `reply`, so that the model had more to say.

    Args:
        reply: as the environment got it, and not a string made from it, as by `strip`.
    """
    return isinstance(reply, CutOffText)


# Formats


@dataclass(frozen=True)
class Format:
    """What a reply must look like: a JSON schema or a regular expression, or else a tool's call."""

    schema: str | None = None  # as JSON
    pattern: re.Pattern[str] | None = None
    calls: tuple[tuple[str, str], ...] = ()  # each tool's name, and its arguments' schema as JSON
    close: bool = True  # a reply that the length limit cuts off gets an end with which it fits

    @classmethod
    def of(cls, value: Any = None, calls: Mapping[str, Any] | None = None, close: bool = True) -> "Format":
        """Reads a schema or a compiled pattern, and any `calls` by name. Raises ValueError."""
        is_pattern = isinstance(value, re.Pattern) and isinstance(value.pattern, str)
        if not (is_pattern or isinstance(value, Mapping) or (value is None and calls)):
            raise ValueError(
                "it must be a JSON schema as a dict, a regular expression from re.compile, "
                f"or None for free text, not {value!r:.80}"
            )
        schema = _as_json(value) if isinstance(value, Mapping) else None
        tools = tuple((name, _as_json({"type": "object", **tool})) for name, tool in (calls or {}).items())
        texts = [value.pattern if is_pattern else schema or "", *map("".join, tools)]
        if (size := sum(map(len, texts))) > MAX_FORMAT:
            raise ValueError(f"it has {size:,} characters, and the limit is {MAX_FORMAT:,}")
        return cls(schema, value if is_pattern else None, tools, close)

    def __str__(self) -> str:
        """The schema, the pattern between slashes, and each call as `name(schema)`, with ` | ` between."""
        body = f"/{self.pattern.pattern}/" if self.pattern else self.schema
        return " | ".join(filter(None, [body, *(f"{name}({schema})" for name, schema in self.calls)]))

    def as_given(self) -> dict[str, Any] | re.Pattern[str] | None:
        """Returns the schema or the pattern, in the form in which users write it."""
        return self.pattern if self.schema is None else json.loads(self.schema)


def _as_json(schema: Mapping[str, Any]) -> str:
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
        text.encode()  # fails for a lone surrogate
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its schema is not JSON ({error})") from None
    level: list[Any] = [schema]
    for _ in range(MAX_NESTING):
        values = (item.values() if isinstance(item, Mapping) else item for item in level)
        level = [item for items in values for item in items if isinstance(item, dict | list | tuple)]
        if not level:
            return text
    raise ValueError(f"its schema nests more than {MAX_NESTING} levels deep")


# Episodes


class Reward(NamedTuple):
    """An agent's reward: `team` for the joint outcome, and `local` for its own reply."""

    team: float = 0.0
    local: float = 0.0

    def total(self, team_weight: float = 1.0) -> float:
        """Returns the reward as one number: `team_weight * team + local`."""
        return team_weight * self.team + self.local


class Origin(NamedTuple):
    """The row of a file that a problem came from."""

    id: str  # the row's own id, or else its file's name and its line, as in `sums.jsonl:12`
    place: str  # for messages, as in `/data/sums.jsonl, line 12`
    question: str = ""  # the text that identifies the problem, whatever file or row it is in
    # The row's options and pictures, which some prompt must show. Each is a column's name with its
    # texts, or with None for pictures. It is None if the problem is no row of a table.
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
    """An entry in the record of an episode's tool calls and delegations. See `docs/tools.md`."""

    kind: Literal["grant", "call", "delegation", "response"]
    agent: str  # who may call, calls or responds
    task: str = ""  # names a call or delegation within its episode
    executor: str = ""  # the tool, or the agent that is delegated to
    state: str = ""  # that the task enters
    names: tuple[str, ...] = ()  # the tasks that a new one needs, or a grant's executors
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
    allowed: tuple[Allowed, ...] = ()  # at each place, under choices or a format
    answer: str | None = None  # under a format: the text without the thinking

    @property
    def loss_mask(self) -> list[bool]:
        """For each token, whether the policy chose it, unlike tool output or a sole option."""
        if self.allowed:
            return [len(tokens) != 1 for tokens in self.allowed]
        spans = self.spans or (Span("sampled", len(self.token_ids)),)
        return [span.source == "sampled" for span in spans for _ in range(span.length)]

    @property
    def allowed_tokens(self) -> tuple[Allowed, ...]:
        """`allowed`, also for a free reply. A token that was given is the only one at its place."""
        places = zip(self.token_ids, self.loss_mask, strict=True)
        return self.allowed or tuple(() if is_sampled else (token,) for token, is_sampled in places)


@dataclass(eq=False)
class Candidate:
    """One sampled reply to a decision's prompt, with its rewards and its advantage."""

    completion: Completion
    rewards: Mapping[str, Reward]  # what each agent received at once for this reply
    reward: Reward | None  # what the reply is credited with; None if scoring failed
    advantage: float | list[float] | None = None  # per reply or per token; None is not trained
    weight: float = 1.0  # its share of a loss that averages over replies
    values: list[float] = field(default_factory=list)  # a critic's, per reply or per token
    events: tuple[Event, ...] = ()  # what the environment did while it took this reply
    info: Info = field(default_factory=dict)  # what the environment reported for this reply
    outcomes: tuple[Outcome, ...] = ()  # of the plays from which its `reward` comes
    crash: Crash | None = None
    # Of a play's last reply: a local reward for each reply of that play, if they came only then.
    # They are kept here since plays that share an earlier reply may judge it differently.
    late_rewards: tuple[float, ...] = ()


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
    board: str | None = None  # the state before it, drawn for a person; no player sees it
    answer: str | None = None  # the right one, for rewards that need it; never in a prompt
    choices: tuple[str, ...] | None = None  # the only replies allowed
    frozen: bool = False  # its replies are never trained on
    pictures: tuple[Picture, ...] = ()  # in the prompt, in order
    substitute: bool = False  # its one reply was given, by `Tree.substitute`; then it is frozen too
    format: Format | None = None  # that its replies fit
    teacher_prompt_ids: tuple[int, ...] | None = None  # if the role's teacher is shown more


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
    stand_ins: frozenset[str] = frozenset()  # the agents whose seat an opponent took

    @property
    def crash(self) -> Crash | None:
        """How the last reply crashed the environment, if it did."""
        return self.moves[-1].candidate.crash if self.moves else None

    @property
    def turns(self) -> int:
        """The number of the last turn that was played, counted from 1."""
        return self.moves[-1].decision.turn + 1 if self.moves else 0

    def measures(self, team: Collection[str]) -> dict[str, float]:
        """Returns its value of each of `MEASURES`. The reward is the mean return of the agents in `team`."""
        returns = [self.rewards.get(agent, Reward()).total() for agent in team]
        values = {"success_rate": float(self.success), "reward": fmean(returns or [0])}
        return values | {f"info/{key}": float(value) for key, value in self.info.items()}


@dataclass(eq=False)
class Episode:
    """All that was played on one problem: a tree of decisions, and the trajectories through it.

    Attributes:
        seed: picks the problem.
        split: `train`, `validation` or `test`.
        decisions: parents first. Those on no trajectory were played only to score a candidate.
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
        """Returns plays from this episode's start in which no reply was selected from several."""
        return self.trajectories if self.unselected is None else self.unselected

    def own_plays(self) -> list[Trajectory]:
        """Returns plays as the policy makes them on its own, with no selection and no hint."""
        return [] if self.hinted else self.fair_plays()

    def played(self) -> list[Decision]:
        """Returns the decisions that lie on a trajectory."""
        on_path = {move.decision for trajectory in self.trajectories for move in trajectory.moves}
        return [decision for decision in self.decisions if decision in on_path]

    def moves(self) -> Iterator[Move]:
        """Yields every candidate of the played decisions, also those that were not continued."""
        for decision in self.played():
            for candidate in decision.candidates:
                yield Move(decision, candidate)


# Batches


@dataclass(frozen=True)
class SftExample:
    """Tokens for a policy to score or imitate. Only those at `loss_positions` count."""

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


MEASURES = "success_rate, reward or info/KEY"


def is_measure(name: str) -> bool:
    """Whether `name` is one of `MEASURES`: the metrics that have a value for each problem."""
    return name in ("success_rate", "reward") or name.startswith("info/")


# Sampling


@dataclass(frozen=True)
class SamplingParams:
    """How the tokens of a reply are drawn, and what ends it.

    A key of `eval` or a field of a served request sets the option of the same name.
    """

    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False

    @cached_property
    def distribution(self) -> "SamplingParams":
        """The options that shape a token's distribution, without those that end a reply."""
        return replace(self, stop=(), ignore_eos=False)

    @cached_property
    def filters(self) -> dict[str, Any]:
        """By name, the options that are set and cut tokens off. Training uses none of them."""
        unfiltered = SamplingParams(self.temperature)
        return {
            name: getattr(self, name)
            for name in self.__dataclass_fields__
            if getattr(self.distribution, name) != getattr(unfiltered, name)
        }

    def with_options(self, options: Mapping[str, Any]) -> "SamplingParams":
        """Returns a copy with those entries of `options` that name a sampling option."""
        names = options.keys() & self.__dataclass_fields__.keys()
        return replace(self, **{name: options[name] for name in names})

    def with_stops(self, stops: Sequence[str]) -> "SamplingParams":
        """Returns a copy that also stops at these strings."""
        return replace(self, stop=(*self.stop, *stops)) if stops else self


@dataclass(frozen=True)
class Request:
    """A request to a sampler: one prompt, and how to sample its replies."""

    policy: str
    prompt_ids: tuple[int, ...]
    seeds: tuple[int, ...]  # one reply is sampled for each
    max_new_tokens: int
    params: SamplingParams = SamplingParams()
    allowed: tuple[int, ...] = ()  # the only tokens that may be drawn; empty for all
    role: str = ""
    # The prompt before its template and the role's system text, for back ends that read text.
    chat: Chat | None = field(default=None, compare=False, repr=False)
    begun: int = 0  # how many of the last `prompt_ids` are earlier pieces of the reply
    format: Format | None = None  # for the `RoleClient`, which gives the sampler a `grammar`
    grammar: str = ""  # in llguidance's Lark syntax; it decides which tokens may be drawn
    # Gets the number of the seed and each token as it is drawn, if the sampler can tell it.
    listener: Callable[[int, int], None] | None = field(default=None, compare=False, repr=False)


@dataclass
class TokenCount:
    """The tokens that a sampler computed, and those that it would have without sharing."""

    computed: int = 0  # went through the model
    represented: int = 0  # would have, with every sequence on its own


class SamplerControl(Protocol):
    """What the trainer needs of a sampler, or of all samplers of a cluster."""

    def publish(self, policy: str, weights: Mapping[str, Any], version: int) -> None:
        """Uses these weights for later requests. Running ones finish on their own version."""

    def counts(self) -> dict[str, TokenCount]:
        """The tokens per policy since the last call."""

    def release(self) -> None:
        """Drops unfinished work and frees the caches for the learner, between rollouts."""


class Sampler(SamplerControl, Protocol):
    """Turns requests into completions."""

    def metrics(self, since_start: bool = False) -> dict[str, dict[str, float]]:
        """Figures of the back end's own, by its name, since the last call."""

    async def sample(self, request: Request) -> list[Completion]:
        """One completion for each of the request's seeds, from the policy's newest version."""

    def close(self) -> None:
        """Ends whatever it started."""
