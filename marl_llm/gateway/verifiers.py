"""The environment `verifiers`: an environment of that library plays as a program.

`verifiers_host.py` has the parts that replace the library's hosted defaults.
"""

import asyncio
import copy
import itertools
import json
import logging
import threading
from collections import Counter
from collections.abc import Sequence
from statistics import mean
from typing import Annotated, Any

from pydantic import Field, validate_call

from marl_llm.config.fields import Count, Text
from marl_llm.env.game import EnvSpec
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.splits import SPLITS, split_of
from marl_llm.errors import InputError, ScoringError
from marl_llm.gateway.program import ProgramEnvironment, ProgramGame
from marl_llm.gateway.roles import Roles
from marl_llm.types import Split
from marl_llm.utils.seeding import derive_seed, normalized

log = logging.getLogger("marl_llm")
ENDLESS_TASKS = 2000  # that are taken of a taskset without an end
_OUTAGES = ("SandboxError", "ToolsetError", "InterceptionError", "TunnelError")
_LABELS = {"idx", "id", "name"}  # which tell equal tasks apart


class Verifiers(ProgramEnvironment):
    """An installed taskset of `verifiers`. Each agent of its environment is a role.

    Args:
        taskset: its package, such as `reverse-text`.
        options: the rest of the library's `env` configuration, such as `{id: best-of-n, n: 2}`.
        max_tasks: take only so many tasks. By default all, or 2,000 if they never end.
        success_at: the reward, of every trained role, from which an episode is a success.
    """

    @validate_call
    def __init__(
        self,
        *,
        taskset: Text,
        options: dict[str, Any] | None = None,
        max_tasks: Count | None = None,
        success_at: Annotated[float, Field(allow_inf_nan=False)] = 1.0,
    ) -> None:
        from marl_llm.gateway import verifiers_host as host  # which imports the library

        self._host = host
        self._env, frozen = host.load_environment(taskset, options or {})
        agents = host.agent_names(self._env)
        self._trained = [agent for agent in agents if agent not in frozen] or agents
        source = self._env.taskset
        most = max_tasks or (None if source.bounded else ENDLESS_TASKS)
        self._tasks = divide(list(itertools.islice(source, most)))
        counts = {split: len(tasks) for split, tasks in self._tasks.items()}
        roles = {agent: agent for agent in agents}
        spec = EnvSpec(roles, problem_counts=counts, is_program=True, frozen_roles=frozen)
        super().__init__(spec, Roles(agents), success_at)
        self._served: dict[asyncio.AbstractEventLoop, asyncio.Future[Any]] = {}
        self._serving: set[asyncio.Task[None]] = set()  # the loop does not keep them alive

    async def begin(self, seed: int, split: Split) -> ProgramGame:
        tasks = self._tasks[split]
        if not tasks:
            raise InputError(f"env.args.taskset has too few different tasks to leave any for {split}.")
        task = tasks[seed % len(tasks)]
        # Episodes run on the caller's loop, which in the environment's process has the main thread.
        loop = asyncio.get_running_loop()
        env = await asyncio.shield(self._served_on(loop))

        async def program(base_url: str, api_key: str) -> dict[str, Any]:
            playing = self._host.play(env, task, base_url, api_key)
            episode = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(playing, loop))
            _check_finished(episode, env.complete(episode))
            return result_of(episode.traces, self.agents, self._trained, self.success_at)

        return await self.start(program)

    def _served_on(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[Any]:
        """Returns the library's environment, whose servers run for as long as `loop` does."""
        if loop not in self._served:
            if threading.current_thread() is not threading.main_thread():
                log.warning("Off the main thread, a reward that uses Math-Verify is always 0.")
            self._served[loop] = loop.create_future()
            self._serving.add(task := loop.create_task(self._serve(loop)))
            task.add_done_callback(self._serving.discard)
        return self._served[loop]

    async def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        served = self._served[loop]
        try:
            async with self._host.serving(copy.copy(self._env)) as env:
                served.set_result(env)
                await asyncio.Event().wait()
        except Exception as error:
            if not served.done():
                served.set_exception(InputError(f"env.args.taskset did not start: {error}"))
        finally:
            served.cancel()
            del self._served[loop]


def divide(tasks: Sequence[Any]) -> dict[Split, list[Any]]:
    """Divides tasks by their prompts, so that no question is in two splits.

    Where most share a prompt, as the deals of a game do, they are divided by all their data.
    """
    contents = [normalized(f"{task.data.system_prompt or ''} {task.data.prompt_text}") for task in tasks]
    if len(set(contents)) * 10 <= len(tasks):
        data = (task.data.model_dump(mode="json", exclude=_LABELS) for task in tasks)
        contents = [json.dumps(fields, sort_keys=True) for fields in data]
    # Shuffled, since a step takes consecutive tasks, and a taskset may be sorted.
    shuffled = sorted(zip(contents, tasks, strict=True), key=lambda pair: derive_seed(pair[0]))
    homes = {content: split_of(content) for content, _ in shuffled}
    for split in SPLITS:  # of a few tasks, chance may have given it none
        counts = Counter(homes.values())
        spare = next((content for content, home in homes.items() if counts[home] > 1), None)
        if spare is not None and not counts[split]:
            homes[spare] = split
    return {split: [task for content, task in shuffled if homes[content] == split] for split in SPLITS}


def result_of(
    traces: Sequence[Any], agents: Sequence[str], trained: Sequence[str], success_at: float
) -> dict[str, Any]:
    """Returns an episode's rewards as a program would.

    An agent's payoff is the mean over its traces, and each call also gets what its own trace
    earned above that. It is a game only where the payoffs of trained agents differ.
    """
    payoffs: dict[str, float] = {}
    calls: dict[str, float] = {}
    for agent in agents:
        own = [trace for trace in traces if trace.agent.name == agent]
        if own:
            payoffs[agent] = mean(float(trace.reward) for trace in own)
        for trace in own:
            if excess := trace.reward - payoffs[agent]:
                calls |= dict.fromkeys(trace.info.get("response_ids", ()), excess)
    earned = [payoffs[agent] for agent in trained if agent in payoffs] or [0.0]
    result = {"calls": calls, "success": min(earned) >= success_at}
    if min(earned) == max(earned):
        return result | {"team": earned[0]}
    return result | dict.fromkeys(agents, 0.0) | payoffs


def _check_finished(episode: Any, is_complete: bool) -> None:
    """Raises ScoringError if a judge or a server broke, and Failure for any other error."""
    for trace in episode.traces:
        if trace.stop_condition in ("setup_timeout", "scoring_timeout"):
            raise ScoringError(f"verifiers stopped '{trace.agent.name}' with a {trace.stop_condition}.")
    if is_complete:
        return
    errors = [trace.errors[-1] for trace in episode.traces if trace.errors and not trace.ok]
    errors += episode.errors[-1:]
    for error in errors:
        if error.type in _OUTAGES or "verifiers/v1/judge" in (error.traceback or ""):
            raise ScoringError(f"{error.type}: {error.message:.500}")
    if not errors:
        raise Failure("The environment does not count the episode as complete.")
    raise Failure(f"{errors[0].type}: {errors[0].message:.500}", (errors[0].traceback or "")[-2000:])
