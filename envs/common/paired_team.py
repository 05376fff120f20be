"""The base class of the `code` and `math` environments."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field, PositiveInt

from marl_llm import Split, TextEnv
from marl_llm.grading import Limits
from marl_llm.problems import Fields, Problems, Source
from marl_llm_envs.common import with_arguments

State = TypeVar("State")
_SECONDS_IF_GENERATED = 2


@with_arguments
class PairedTeam(TextEnv[State]):
    """Two roles that reply independently in each turn, on generated problems or those of files.

    A subclass sets `roles` and `seconds_for_files`, writes `load`, and narrows `solo`.
    """

    roles: ClassVar[tuple[str, str]]
    seconds_for_files: ClassVar[float]  # the default time limit with `problems`
    simultaneous = True

    problems: Source | None = None
    fields: Fields | None = None
    max_turns: PositiveInt = 4
    solo: str | None = None
    outcome_only: bool = False
    time_limit: Annotated[float, Field(gt=0, le=3600)] | None = None

    def __post_init__(self) -> None:
        if self.fields and self.problems is None:
            raise ValueError("'fields' renames the fields of a file, so it needs 'problems'")
        self.possible_agents = [self.solo] if self.solo else list(self.roles)
        self.loaded = None if self.problems is None else self.load(self.problems)
        seconds = self.seconds_for_files if self.loaded else _SECONDS_IF_GENERATED
        self.limits = Limits(seconds=self.time_limit or seconds)

    def load(self, source: Source) -> Problems[Any]:
        """Reads the problems that `source` names."""
        raise NotImplementedError

    def problem_count(self, split: Split) -> int | None:
        return self.loaded.count(split) if self.loaded else None
