"""The keys under `recipes`. `docs/recipes.md` explains them."""

from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from marl_llm.config.fields import (
    LR_LIMIT,
    UNPUBLISHED,
    BatchSize,
    Count,
    Names,
    NonNegative,
    Positive,
    Section,
    Share,
    Text,
    Weight,
    Whole,
    on_or_off,
)
from marl_llm.config.roles import RoleSettings

_OPPONENTS = ("current", "past", "base", "scripted", "random")
_Temperature = Annotated[Positive, Field(ge=1e-9)]


class _ForRoles(Section):
    """The settings of a recipe that can be limited to some roles."""

    roles: Annotated[list[Text], Field(min_length=1)] | None = None  # all trained ones


class ChainSettings(Section):
    """`recipes.chain_of_agents`: which of a team's episodes one model imitates."""

    min_steps: Count = 5
    reflection_roles: list[Text] = []
    keep_unreflective: Share = 0.5
    repeat_corrected: Count = 2


class UftSettings(_ForRoles):
    """`recipes.uft`: unified fine-tuning, which begins episodes with a shrinking hint."""

    steps: Count = 60
    p_high: Share = 0.95
    p_low: Share = 0.05
    cuts: Count = 5
    unit: Literal["turn", "line"] = "turn"
    weight: Weight = 0.001


class ReliftSettings(_ForRoles):
    """`recipes.relift`: supervised updates on the problems that no rollout solved."""

    batch: BatchSize | None = None
    lr: Annotated[Positive | None, LR_LIMIT] = None
    entropy_bonus: Weight = 0.001


class SecSettings(_ForRoles):
    """`recipes.sec`: a self-evolving curriculum over difficulty levels."""

    rate: Annotated[Share, Field(gt=0)] = 0.5
    temperature: _Temperature = 0.4
    keep_absent: bool = True


class DotsSettings(_ForRoles):
    """`recipes.dots`: difficulty-targeted online data selection, with rollout replay."""

    target: Share = 0.5
    temperature: _Temperature = 0.001
    pool: Annotated[Count, Field(le=100_000)] = 64
    reference: BatchSize = 32
    every: Annotated[Count, Field(ge=2)] = 2
    fresh: Annotated[Share, Field(gt=0)] = 0.5
    capacity: Count = 32


class L2tSettings(_ForRoles):
    """`recipes.l2t`: Learning to Think, a dense reward for each step of a reply."""

    weight: Weight = 0.8
    length_penalty: NonNegative = 0.001
    max_steps: Count = 8
    cue: str = "\nThe answer is"


class ProgsearchSettings(Section):
    """`recipes.progsearch`: raises each problem's level until the team fails it."""

    problems: Annotated[Count, Field(le=100_000)] = 64
    every: Whole = 0


class SparseSettings(Section):
    """`recipes.sparse`: a report of which weights changed, and a mask of which may."""

    tolerance: NonNegative = 1e-5
    mask: Annotated[Text | None, Names("data", in_run="adapters/*/*.safetensors")] = None


class SelfPlaySettings(Section):
    """`recipes.self_play`: the pool of opponents."""

    section_tags = (UNPUBLISHED,)  # its opponents may be local runs and servers

    opponents: Annotated[dict[Text, Positive], Field(min_length=1)] = {"current": 1, "past": 1}  # weights
    others: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], RoleSettings] = {}
    every: Count = 10
    keep: Annotated[Count, Field(le=64)] = 4
    draw: Literal["uniform", "matched"] = "uniform"

    @model_validator(mode="after")
    def _named_once(self) -> "SelfPlaySettings":
        for name in self.opponents.keys() - {*_OPPONENTS, *self.others}:
            raise ValueError(f"the opponent '{name}' is none of {', '.join(_OPPONENTS)}, and not in `others`")
        for name, other in self.others.items():
            if name.rstrip("0123456789") in _OPPONENTS or name not in self.opponents:
                raise ValueError(f"'{name}' needs a name of its own, and a weight in `opponents`")
            if other.lr is not None or other.rank:
                raise ValueError(f"'{name}' is not trained, so it has no lr or rank")
        return self


class RecipeSettings(Section):
    """`recipes`: each is off, unless it is given `true` or its own keys."""

    chain_of_agents: ChainSettings | None = None
    uft: UftSettings | None = None
    relift: ReliftSettings | None = None
    sec: SecSettings | None = None
    dots: DotsSettings | None = None
    l2t: L2tSettings | None = None
    progsearch: ProgsearchSettings | None = None
    sparse: SparseSettings | None = None
    self_play: SelfPlaySettings | None = None

    _on_or_off = field_validator("*", mode="before")(on_or_off)
