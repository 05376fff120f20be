"""Wraps a typed function as a tool: its schema, its limits, and its errors as text."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from marl_llm.errors import InputError, ScoringError
from marl_llm.utils.aio import finishes_within, in_thread


class Result(NamedTuple):
    """The text that a call gives the agent, and whether the call succeeded."""

    text: str
    ok: bool


class ToolError(Exception):
    """An error that a tool raises to show the agent a message, with nothing added to it."""


class Tool:
    """A typed function that an agent can call. Its errors come back to the agent as text.

    Args:
        function: blocking or `async`, with type annotations. The agent sees its docstring.
        name: the name by which the agent calls it; by default the function's.
        seconds: the time limit of a call, or None for no limit.
        characters: the length at which the output is cut off.
        context: defaults for parameters that the agent does not see. `Toolbox.run` may set them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        seconds: float | None = 30.0,
        characters: int = 2000,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        self.function = function
        self.seconds = seconds
        self.characters = characters
        self._context = context or {}
        self.name = name or getattr(function, "__name__", "")
        if not re.fullmatch(r"[A-Za-z_][\w-]*", self.name):
            raise InputError(f"A tool cannot be named {self.name!r}. Give it a `name` of letters and digits.")
        if characters < 1 or (seconds is not None and not seconds > 0):
            raise InputError(f"The limits of the tool '{self.name}' must be above 0.")
        self.description = " ".join((inspect.getdoc(function) or "").split())
        try:
            self._arguments = _arguments_of(function, self._context)
            self.parameters: dict[str, Any] = self._arguments.model_json_schema()
        except (TypeError, NameError, PydanticUserError) as error:
            raise InputError(f"'{self.name}' cannot be a tool: {str(error).splitlines()[0]}") from None
        for schema in (self.parameters, *self.parameters["properties"].values()):
            schema.pop("title", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def schema(self) -> dict[str, Any]:
        """The tool's JSON schema, in the form that chat templates take."""
        about = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": about}

    async def run(self, arguments: Mapping[str, Any], context: Mapping[str, Any]) -> Result:
        """Checks the arguments and calls the function.

        A blocking function that passes the time limit is given up on, but cannot be stopped.

        Args:
            arguments: the values that the agent gave, by parameter name.
            context: values for the parameters that the agent does not see.
        """
        try:
            given = self._checked(arguments)
        except ToolError as error:
            return self._cut(str(error), False)
        hidden = {name: context.get(name, default) for name, default in self._context.items()}
        task = asyncio.create_task(self._result(given | hidden))
        try:
            if self.seconds is None or await finishes_within(task, self.seconds):
                return await task
            return Result(f"Error: no result in {self.seconds:g} s.", False)
        finally:
            task.cancel()

    def _checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments as the function takes them, or raises ToolError."""
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ToolError(f"Error: {'; '.join(faults)}") from None
        return dict(zip(self.parameters["properties"], dict(checked).values(), strict=True))

    async def _result(self, arguments: Mapping[str, Any]) -> Result:
        try:
            value = await in_thread(lambda: self.function(**arguments))
            if inspect.isawaitable(value):
                value = await value
            if not isinstance(value, str):
                value = json.dumps(value, ensure_ascii=False, default=str)
        except (InputError, ScoringError):  # our fault or the user's, not the agent's
            raise
        except ToolError as error:
            return self._cut(str(error), False)
        except (Exception, SystemExit) as error:
            return self._cut(f"{type(error).__name__}: {error}", False)
        return self._cut(value, True)

    def _cut(self, text: str, ok: bool) -> Result:
        text = text if len(text) <= self.characters else f"{text[: self.characters]}[cut off]"
        return Result(text.encode(errors="replace").decode(), ok)


def _arguments_of(function: Callable[..., Any], context: Collection[str]) -> Any:
    """Returns a pydantic model of the parameters that the agent sees."""
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in context:
            continue
        takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if name not in hints or not takes_keyword:
            raise TypeError(f"its parameter '{name}' needs a type annotation, and must take a keyword.")
        default: Any = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, since pydantic reserves names such as `json` and `schema`.
        fields[f"argument{len(fields)}"] = (hints[name], Field(default, alias=name))
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return create_model("Arguments", __config__=config, **fields)
