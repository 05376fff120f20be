"""Opens an environment by its registered name, `module:callable` or `file.py:callable`."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

from marl_llm.config.privacy import conceal_arguments
from marl_llm.env.game import Environment, Game
from marl_llm.env.replay import ReplayEnvironment
from marl_llm.env.text_env import TextEnv
from marl_llm.env.text_game import TextEnvironment
from marl_llm.errors import InputError, masked, suggest
from marl_llm.types import Split
from marl_llm.utils.importing import import_callable

Levels = Mapping[str, Mapping[str, Any]]  # by name, the arguments that differ
ENTRY_POINT_GROUP = "marl_llm.envs"
_SWITCH = "OPENAI_AGENTS_DISABLE_TRACING"


def keep_traces_private() -> None:
    """Turns off the Agents SDK's tracing, which by default sends every episode to OpenAI.

    The user's own choice stands, whether made with the variable or with `set_tracing_disabled`.
    """
    if _SWITCH in os.environ:
        return
    os.environ[_SWITCH] = "1"
    # The SDK reads the variable once, so that is too late if this process has used the SDK.
    if tracing := sys.modules.get("agents.tracing"):
        provider = tracing.get_trace_provider()
        if getattr(provider, "_manual_disabled", None) is None:
            provider.set_disabled(True)


def env_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def code_reference(id: str) -> str:
    """Returns the `module:name` that `id` is registered for, or else `id` itself."""
    registered = entry_points(group=ENTRY_POINT_GROUP, name=id)
    return next((entry.value for entry in registered), id)


def make_env(id: str, /, **args: Any) -> Any:
    """Builds an environment, and returns it as its author wrote it.

    Args:
        id: a registered name, `module:callable` or `path/to/file.py:callable`.
        **args: the environment's arguments, as in `env.args`.
    """
    return _factory(id, args)()


def open_environment(id: str, args: Mapping[str, Any], levels: Levels | None = None) -> Environment:
    """Builds an `Environment` in this process, with no time limit."""
    if levels:
        return LevelledEnvironment(id, args, levels)
    create = _factory(id, args)
    env = create()
    if isinstance(env, Environment):
        return env
    if not isinstance(env, TextEnv):
        return ReplayEnvironment(create, env)
    agents = getattr(env, "possible_agents", None)
    if not agents or isinstance(agents, str):
        raise InputError(f"Environment '{id}' must list its agents, as in possible_agents = ['solver'].")
    return TextEnvironment(env)


def _factory(id: str, args: Mapping[str, Any]) -> Callable[[], Any]:
    # Every process that runs an environment comes here before it imports the user's code.
    conceal_arguments(id, args)
    keep_traces_private()
    if ":" in id:
        factory = import_callable(id, "env.id")
    elif id in env_names():
        factory = entry_points(group=ENTRY_POINT_GROUP)[id].load()
    else:
        raise InputError(
            f"env.id: unknown environment '{id}'. {suggest(id, env_names())} "
            "Name your own as path/to/file.py:callable or module:callable."
        )
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    unknown = sorted(args.keys() - parameters.keys())
    if unknown and not takes_any:
        advice = suggest(unknown[0], parameters)
        raise InputError(f"env.args.{unknown[0]}: '{id}' has no such argument. {advice}")

    def create() -> Any:
        try:
            return factory(**args)
        except InputError:
            raise
        except Exception as error:
            quotes_a_secret = masked(str(error)) != str(error)
            if not (quotes_a_secret or isinstance(error, TypeError | ValueError | OSError)):
                raise
            reason = masked(_reason(error))
            message = f"env.args: cannot build '{id}' from these arguments: {reason}"
            raise InputError(message) from (None if quotes_a_secret else error)

    return create


def _reason(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return str(error)
    # From an environment that checks its arguments with pydantic.
    faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
    return "; ".join(faults)


# Levels: one environment at several difficulties. A training problem's seed says which.


def levelled_seed(seed: int, level: int, count: int) -> int:
    """Returns the seed that plays the problem `seed` at one of `count` levels."""
    return seed * count + level


def level_arguments(plain: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a level's arguments: the `plain` ones with its `changes`.

    A level with its own problem file gets the held-out files too, so the loader excludes them.
    """
    held_out, training = plain.get("problems"), changes.get("problems")
    if held_out is None or training is None:
        return {**plain, **changes}
    if not (isinstance(held_out, Mapping) and {"validation", "test"} <= held_out.keys()):
        raise InputError(
            "its problems might include those that are held out of env.args.problems. "
            "Give that key as {validation: FILE, test: FILE}."
        )
    if isinstance(training, Mapping) and "path" not in training:  # by split, not a file's options
        training = training.get("train")
    return {**plain, **changes, "problems": {**held_out, "train": training}}


class LevelledEnvironment(Environment):
    """One environment for each level. Validation and test problems come from the plain one."""

    def __init__(self, id: str, args: Mapping[str, Any], levels: Levels) -> None:
        self._plain = open_environment(id, args)
        super().__init__(self._plain.spec)
        self._levels = []
        for name, changes in levels.items():
            key = f"env.levels.{name}"
            try:
                level = open_environment(id, level_arguments(args, changes))
            except InputError as error:
                raise InputError(f"{key}: {error}") from error
            if (level.agents, level.rewards_each_reply) != (self.agents, self.rewards_each_reply):
                raise InputError(f"{key}: a level must keep the agents {self.agents}.")
            if level.problem_count("train") == 0:
                raise InputError(f"{key}: it has no training problems. Give it `problems`.")
            self._levels.append(level)

    async def begin(self, seed: int, split: Split) -> Game:
        if split != "train":
            return await self._plain.begin(seed, split)
        problem, level = divmod(seed, len(self._levels))
        return await self._levels[level].begin(problem, split)

    def close(self) -> None:
        for environment in (self._plain, *self._levels):
            environment.close()
