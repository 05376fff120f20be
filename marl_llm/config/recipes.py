"""The section `recipes`. A recipe declares its own keys, and `docs/recipes.md` explains them."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from pydantic import ConfigDict, Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from marl_llm.config.fields import UNPUBLISHED, Arguments, Code, Section, on_or_off
from marl_llm.errors import suggest

WARM_START = "supervised"  # a recipe too, whose keys are a section of their own
_BuiltIn = SerializeAsAny[Section] | None  # an instance of the recipe's own `Settings`


class OwnRecipe(Section):
    """`recipes.NAME` for a recipe in the user's file.

    Loading a configuration runs none of the user's code, so `args` is checked when a run starts.
    """

    section_tags = (UNPUBLISHED,)

    id: Code
    args: Arguments = {}


class RecipeSettings(Section):
    """`recipes`: a built-in one is off, unless it is given `true` or its own keys.

    Any other name holds an `OwnRecipe`.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OwnRecipe] = Field(init=False)

    # In the order in which they act. Each is a module of `marl_llm.recipes`.
    chain_of_agents: _BuiltIn = None
    sec: _BuiltIn = None
    dots: _BuiltIn = None
    progsearch: _BuiltIn = None
    uft: _BuiltIn = None
    self_play: _BuiltIn = None
    relift: _BuiltIn = None
    l2t: _BuiltIn = None
    sparse: _BuiltIn = None

    @staticmethod
    def section_of(name: str) -> type[Section]:
        """Returns the class of the section `recipes.NAME`."""
        return built_in_recipe(name).Settings if name in BUILT_IN else OwnRecipe

    def switched_on(self) -> dict[str, Section]:
        """Returns the sections that are on: the built-in ones, and then the user's by name."""
        built_in = {name: getattr(self, name) for name in BUILT_IN}
        sections = built_in | dict(sorted((self.model_extra or {}).items()))
        return {name: section for name, section in sections.items() if section is not None}

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        kept = {}
        for name, value in values.items():
            if name in BUILT_IN:
                kept[name] = value
            elif value is not None:
                _check_own_recipe(str(name), value)
                kept[name] = value
        return kept

    @field_validator("*", mode="before")
    @classmethod
    def _read_section(cls, value: Any, info: ValidationInfo) -> Section | None:
        value = on_or_off(value)
        if value is None:
            return None
        return cls.section_of(str(info.field_name)).model_validate(value)


BUILT_IN = tuple(RecipeSettings.model_fields)


def built_in_recipe(name: str) -> Any:
    """Imports the class of a built-in recipe: `SelfPlay` for `self_play`."""
    class_name = "".join(word.capitalize() for word in name.split("_"))
    return getattr(import_module(f"marl_llm.recipes.{name}"), class_name)


def _check_own_recipe(name: str, value: Any) -> None:
    has_id = isinstance(value, OwnRecipe) or (isinstance(value, Mapping) and "id" in value)
    if not has_id:
        raise ValueError(
            f"'{name}' is an unknown key. {suggest(name, BUILT_IN)} For a recipe of your own, "
            f"set recipes.{name}.id=file.py:Class, and recipes.{name}=null to switch it off"
        )
    if name == WARM_START or not re.fullmatch(r"[\w-]+", name):
        raise ValueError(
            f"'{name}' cannot name a recipe. Use letters, digits, '_' and '-', but not '{WARM_START}'"
        )
