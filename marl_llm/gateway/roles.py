"""Tells which role a call is for: by its `model`, or by a pattern on its system prompt."""

import re
from collections.abc import Iterable, Iterator, Mapping

from marl_llm.config.schema import EnvSettings
from marl_llm.errors import InputError
from marl_llm.types import Chat

ALL_OTHERS = "*"  # which is no regular expression


class Roles:
    """The names of a team's roles. As a mapping, `roles` gives each a pattern or None."""

    def __init__(self, roles: Iterable[str] | Mapping[str, str | None] = ()) -> None:
        self._names = list(roles)
        if len(set(self._names)) < len(self._names):
            raise InputError(f"env.args.roles names a role twice: {self._names}.")
        patterns = roles if isinstance(roles, Mapping) else {}
        self._fallbacks = [role for role, text in patterns.items() if text == ALL_OTHERS]
        if len(self._fallbacks) > 1:
            raise InputError(f"env.args.roles: only one of {self._fallbacks} can have '*'.")
        self._patterns = {
            role: _compiled(role, text)
            for role, text in patterns.items()
            if text is not None and text != ALL_OTHERS
        }

    @classmethod
    def of_team(cls, names: Iterable[str], env: EnvSettings) -> "Roles":
        """Returns a stored team's roles, with any patterns that its program was trained with."""
        patterns = env.args.get("roles")
        if env.id == "program" and isinstance(patterns, Mapping):
            return cls({name: patterns.get(name) for name in names})
        return cls(list(names))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def of(self, model: str, chat: Chat) -> str:
        """Returns the role of a call. Raises LookupError, with a message for the client."""
        is_named = model in self._names
        is_named_only = is_named and model not in (*self._patterns, *self._fallbacks)
        if is_named_only:
            return model
        system = "\n".join(message.text for message in chat.messages if message.role == "system")
        matching = [role for role, pattern in self._patterns.items() if pattern.search(system)]
        if len(matching) == 1:
            return matching[0]
        if matching:
            raise LookupError(
                f"The system prompt {system!r:.200} matches the patterns of {' and '.join(matching)}. "
                "Narrow them in env.args.roles."
            )
        if is_named:
            return model
        if self._fallbacks:
            return self._fallbacks[0]
        message = f"There is no role '{model:.80}'. Give one as `model`: {', '.join(self)}."
        if self._patterns:
            message += f" No pattern in env.args.roles matches the system prompt {system!r:.200}."
        raise LookupError(message)


def _compiled(role: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"env.args.roles.{role} is no regular expression: {error}") from None
