"""What a recipe is written with: the hooks of `Recipe`, its context, and demonstrations to imitate."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from marl_llm.config.fields import Section
from marl_llm.config.schema import Config
from marl_llm.env.game import Environment, Game, opens_thinking, visible_text
from marl_llm.env.isolation.environment import on_threads
from marl_llm.env.isolation.guard import Failure, explain
from marl_llm.env.text_game import scripted_reply
from marl_llm.errors import InputError, suggest
from marl_llm.policies.policy import Policy
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.rollout.runner import RolloutRequest, role_clients
from marl_llm.runs.folder import RunFolder
from marl_llm.types import Candidate, Completion, Episode, Move, SamplerControl, SftBatch, SftExample
from marl_llm.utils.aio import run_sync
from marl_llm.utils.seeding import derive_seed, problem_seed

if TYPE_CHECKING:  # loading a configuration imports its recipes, and must not import torch
    from torch import Tensor

    from marl_llm.learning.learner import LearnerGroup

log = logging.getLogger("marl_llm")
_SCRIPT_TRIES = 10
Script = Callable[[Game], str | None]  # gives the next piece of a reply, or None to give up


class ShownReply(NamedTuple):
    """One reply of a demonstration, with its tokens as a supervised example."""

    role: str
    turn: int
    prompt: Encoded
    pieces: Sequence[str]  # as the environment got them; it spliced text in between
    example: SftExample


Demonstration = list[ShownReply]


@dataclass(frozen=True)
class Step:
    """The training step that a hook is called in.

    Attributes:
        number: counted from 1.
        learners: they score text, and take supervised steps.
        play: plays problems that the step does not train on.
        sampler: takes new weights for a recipe's extra policies.
    """

    number: int
    learners: "LearnerGroup"
    play: Callable[[RolloutRequest], list[Episode]]
    sampler: SamplerControl


@dataclass(frozen=True)
class RecipeResult:
    """What a hook hands back to the trainer. A hook with nothing to say may return None.

    Attributes:
        metrics: logged with the step's, under these names.
        advantages: from `adjust_advantages`. They replace the algorithm's for these replies.
        replayed: from `extend_batch`: replies of earlier steps, to train on again.
        sft: from `extend_batch`: a supervised term for the same update.
        tokens: those that the recipe imitated or sampled. They count towards `train.max_tokens`.
        first_prompts: of imitated episodes, so that evaluation can leave them out.
        chats: the text of imitated chats, in which a test question may stand.
    """

    metrics: Mapping[str, float] = field(default_factory=dict)
    advantages: dict[Candidate, float | list[float]] = field(default_factory=dict)
    replayed: Sequence[Move] = ()
    sft: SftBatch | None = None
    tokens: int = 0
    first_prompts: Sequence[str] = ()
    chats: Sequence[str] = ()


class Recipe:
    """A change to the training step, which is added to any algorithm.

    A subclass overrides some hooks. The trainer calls them in the order in which they stand here,
    in the process that called `train`. A recipe is built before any weights load, so its
    `__init__` is the place to raise `InputError`.

    Attributes:
        Settings: the class of the recipe's keys, with their types and defaults. Derive it from
            `Recipe.Settings`, which is a pydantic model.
        state: what a checkpoint keeps of the recipe, made of JSON's types. Change it only in the
            `after_` hooks, since with overlap `select_problems` runs ahead of the checkpoint.
        chooses_problems: `select_problems` replaces the step's problems. Only one recipe may do
            that, and it acts before those that add to the problems.
        is_warm_start: it plays the steps of `supervised.steps`, in place of the built-in warm start.
    """

    Settings: ClassVar[type[Section]] = Section
    state: Any = None
    chooses_problems: bool = False
    is_warm_start: ClassVar[bool] = False

    def __init__(self, context: "RecipeContext", settings: Any) -> None:
        self.context = context
        self.settings = settings
        self.state = deepcopy(self.state)  # a first value may stand in the class, which runs share

    @classmethod
    def check(cls, config: Config, settings: Any) -> None:
        """Raises InputError for a fault that shows in the configuration alone.

        A sweep calls it even for a variant that waits for another's run, and cannot be built yet.
        """

    @classmethod
    def idle_settings(cls, settings: Any) -> Iterable[tuple[str, str, str]]:
        """Yields each key that is set but has no effect, the reason, and the key that decides it."""
        return ()

    @classmethod
    def extra_policies(cls, config: Config, settings: Any, roles: Mapping[str, Policy]) -> Iterable[Policy]:
        """Returns frozen policies to load beside those of the `roles`, such as opponents."""
        return ()

    @property
    def changes_problems(self) -> bool:
        """Whether problems must pass through `select_problems` to be played as the recipe means."""
        return type(self).select_problems is not Recipe.select_problems

    def gradient_mask(self, policy: Policy) -> "Mapping[str, Tensor] | None":
        """Returns which entries of a trained policy's weights may change; None for all.

        The mask has a boolean tensor for each parameter's name. A parameter without one is frozen.
        """
        return None

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        """Returns what to play in place of `request`. With overlap it is called some steps early."""
        return request

    def adjust_advantages(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult | None:
        """May return `advantages` that replace those on the replies of `episodes`."""
        return RecipeResult()

    def extend_batch(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult | None:
        """May return `replayed` replies or an `sft` term, to learn from beside `episodes`."""
        return RecipeResult()

    def after_update(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult | None:
        """Is called after the update, before the sampler gets its weights. It may train further."""
        return RecipeResult()

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult | None:
        """Is called once the sampler has the step's new weights."""
        return RecipeResult()

    def on_train_end(self, step: Step, folder: RunFolder) -> None:
        """Is called once the last step is saved. It may write a report under `folder.path`."""

    def tensors(self) -> "Mapping[str, Tensor]":
        """Returns the tensors that a checkpoint keeps beside `state`."""
        return {}

    def restore(self, step: Step, tensors: "Mapping[str, Tensor]") -> None:
        """Is called on a resume, once `state` is back, with what `tensors` returned at `step`."""


class RecipeContext:
    """The parts of a run that need no weights. Recipes read it, and never write to it.

    Attributes:
        config: the run's configuration.
        team_spec: each role's policy, and each model's tokenizer.
        clients: by role. A client encodes prompts and replies as that role's model reads them.
    """

    def __init__(self, team_spec: TeamSpec) -> None:
        self.team_spec = team_spec
        self.config = team_spec.config
        self.clients = role_clients(team_spec)

    @cached_property
    def environment(self) -> Environment:
        """A copy of the environment in this process, since scripted replies read its states."""
        return on_threads(self.config.env)

    def roles(self, key: str, named: Sequence[str] | None) -> set[str]:
        """Returns the `named` roles, by default all trained ones. Errors name the section `key`."""
        trained = [role for role, policy in self.team_spec.roles.items() if policy.trained]
        for role in named or ():
            if role not in trained:
                raise InputError(f"{key}.roles: '{role}' is no trained role. {suggest(role, trained)}")
        return set(named or trained)

    def levels(self, key: str) -> list[str]:
        """Returns the names in `env.levels`, of which the recipe `key` needs at least two."""
        if len(self.config.env.levels) < 2:
            raise InputError(f"{key} chooses among difficulties. Give two or more in env.levels.")
        return list(self.config.env.levels)

    def seeds(self, stream: str, positions: Iterable[int]) -> list[int]:
        """Returns the seeds of the training problems at `positions` in a `stream` of any name."""
        stream_seed = derive_seed(stream, self.config.seed)
        return [problem_seed("train", stream_seed, position) for position in positions]

    def begin(self, seed: int) -> Game | None:
        """Starts a training problem. If the environment fails, it warns and returns None."""
        try:
            return run_sync(self.environment.begin(seed, "train"))
        except Failure as failure:
            log.warning("The train problem with seed %d did not begin: %s", seed, failure)
            return None

    def demonstrate(self, seed: int, script: Script = scripted_reply) -> Demonstration | None:
        """Has `script` play a training problem. Returns None if it loses or raises."""
        try:
            return self._demonstrate(seed, script)
        except Exception as error:
            message = "The demonstration of the train problem with seed %d failed: %s"
            log.warning(message, seed, explain(error))
            return None

    def require_script(self, key: str) -> Demonstration:
        """Returns a successful scripted episode, or refuses the recipe `key` if there is none."""
        reason = f"The scripted team solved none of {_SCRIPT_TRIES} problems within the model's context."
        for seed in self.seeds(key, range(_SCRIPT_TRIES)):
            try:
                demonstration = self._demonstrate(seed, scripted_reply)
            except Exception as error:
                reason = str(error) if isinstance(error, InputError) else explain(error)
                continue
            if demonstration:
                return demonstration
        raise InputError(f"{key} needs demonstrations. {reason}")

    def close(self) -> None:
        if "environment" in vars(self):  # it was opened
            self.environment.close()

    def _demonstrate(self, seed: int, script: Script) -> Demonstration | None:
        game = self.begin(seed)
        if game is None:
            return None
        max_turns = self.config.env.max_turns
        return run_sync(demonstrate(self.environment, game, script, self.clients, max_turns))


async def demonstrate(
    environment: Environment, game: Game, script: Script, clients: Mapping[str, RoleClient], max_turns: int
) -> Demonstration | None:
    """Plays `game` with the replies of `script`, and returns them, encoded by each role's client.

    Returns None unless the episode succeeds within `max_turns`, and within the models' contexts.
    """
    replies = []
    while game.view.prompts and game.view.turn < max_turns:
        agent = next(iter(game.view.prompts))
        played = await _play_reply(game, agent, script, clients[environment.role(agent)])
        if played is None:
            return None
        game, reply = played
        replies.append(reply)
    return replies if game.view.success and not game.view.prompts else None


def example_of(
    client: RoleClient, prompt: Encoded, parts: Sequence[Completion], with_end: bool
) -> SftExample:
    """Joins `prompt` and `parts` into an example whose loss covers hints, but not tools' output.

    With `with_end`, the token that ends a turn is added and trained too.
    """
    ids = list(prompt.ids)
    loss_positions: list[int] = []
    for part in parts:
        if part.token_ids and part.spans[0].source == "hint":
            loss_positions += range(len(ids), len(ids) + len(part.token_ids))
        ids += part.token_ids
    if with_end and client.chat.end_of_turn:
        loss_positions.append(len(ids))
        ids.append(client.tokenizer.convert_tokens_to_ids(client.chat.end_of_turn))
    return SftExample(client.policy, tuple(ids), tuple(loss_positions))


def examples_in(replies: Sequence[ShownReply], roles: Collection[str]) -> list[SftExample]:
    """Returns the examples of those `replies` that belong to `roles` and have a token to train."""
    examples = [reply.example for reply in replies if reply.role in roles]
    return [example for example in examples if example.loss_positions]


async def _play_reply(
    game: Game, agent: str, script: Script, client: RoleClient
) -> tuple[Game, ShownReply] | None:
    """Plays one reply, piece by piece. Returns None if `script` gives up, or it does not fit."""
    turn = game.view.turn
    prompt = client.encode(game.view.prompts[agent])
    pieces: list[str] = []
    parts: list[Completion] = []
    while True:
        pauses = tuple(game.view.pauses.get(agent, ()))
        length = len(prompt.ids) + sum(len(part.token_ids) for part in parts)
        text = script(game)
        if text is None or not client.fits(length):
            return None
        if pieces:
            pieces.append(text)
            parts.append(client.encode_span(text, "hint"))
        else:
            text = _after_prompt(prompt.text, text)
            pieces.append(visible_text(prompt.text, text, pauses))
            parts.append(client.encode_span(client.chat.answer_opening + text, "hint"))
        game = await game.step(pieces[-1])
        if game.view.splice is None:
            break
        parts.append(client.encode_span(game.view.splice, "tool"))
    # A model that stops at a pause writes no token to end its turn.
    ends_at_pause = bool(text) and text.endswith(pauses)
    example = example_of(client, prompt, parts, with_end=not ends_at_pause)
    if not client.fits(len(example.ids) - 1):
        return None
    return game, ShownReply(client.role, turn, prompt, pieces, example)


def _after_prompt(prompt: str, reply: str) -> str:
    """Returns `reply` as a model writes it after a `prompt` that may open a block of thinking."""
    if not opens_thinking(prompt):
        return reply
    return reply.removeprefix("<think>") if "</think>" in reply else f"</think>\n{reply}"
