"""The environment `program`: a user's program plays an episode by calling our gateway."""

import asyncio
import contextlib
import inspect
import logging
import os
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

from pydantic import Field, validate_call

from marl_llm.config.fields import Count, Text
from marl_llm.env.game import (
    MAX_REWARD,
    Environment,
    EnvSpec,
    Reply,
    ReplyRequest,
    View,
    checked_reward,
    count_problems,
    no_script,
)
from marl_llm.env.isolation.guard import Failure, explain, is_second_try, users_traceback
from marl_llm.env.splits import with_origin
from marl_llm.errors import InputError, NotOnThisMachine, ScoringError
from marl_llm.gateway.command import Command
from marl_llm.gateway.execution import Ended, Execution, NotRepeated, Responses, Waiting
from marl_llm.gateway.requests import ApiError, ChatRequest
from marl_llm.gateway.roles import Roles
from marl_llm.gateway.server import ChatServer, ServerFault, Show
from marl_llm.problems import load_problems
from marl_llm.types import Reward, Split
from marl_llm.utils.aio import BackgroundLoop
from marl_llm.utils.importing import import_callable

log = logging.getLogger("marl_llm")
_HOST = "127.0.0.1"
_MAX_WARNINGS = 5
_COMMANDS_AT_ONCE = 32  # problems; each play holds a process, which may take 100 MB
_Word = Annotated[str, Field(coerce_numbers_to_str=True, pattern=r"^[^\x00]*$")]


class ProgramEnvironment(Environment):
    """An environment whose episodes are played by programs that call its gateway."""

    def __init__(self, spec: EnvSpec, roles: Roles, success_at: float) -> None:
        super().__init__(spec)
        self.gateway = Gateway(roles)
        self.success_at = success_at

    async def start(self, program: Callable[[str, str], Any]) -> "ProgramGame":
        """Runs `program(base_url, api_key)` to its first call."""
        try:
            return await self.gateway.loop.run(ProgramGame(self, program, View({})).advance(None))
        except ScoringError as error:  # there is no reply to leave out
            raise Failure(str(error)) from None

    def close(self) -> None:
        self.gateway.close()


class Program(ProgramEnvironment):
    """Runs a program once for each trajectory. Each reply that it asks for is a decision.

    Args:
        run: `file.py:function` or `module:function`, of `problem`, `base_url` and `api_key`.
        command: in place of `run`, a program and its arguments. It gets `OPENAI_BASE_URL`,
            `OPENAI_API_KEY` and the problem on standard input, and prints the reward last.
        roles: the names that it gives as `model`; or by name, a pattern on the system prompt.
        problems: a problem file, whose rows it gets. Without one, it gets a `seed` and a `split`.
        success_at: the reward, of every role, from which an episode is a success.
        at_once: the most problems that are played at the same time. For a `command`, 32.
    """

    @validate_call
    def __init__(
        self,
        *,
        run: Annotated[str, Field(pattern=r".:.")] | None = None,
        command: Annotated[list[_Word], Field(min_length=1)] | None = None,
        roles: Annotated[list[Text] | dict[Text, Text | None], Field(min_length=1)],
        problems: Any = None,
        success_at: Annotated[float, Field(allow_inf_nan=False)] = 1.0,
        at_once: Count | None = None,
    ) -> None:
        self._run: Callable[[Any, str, str], Any]
        if command and not run:
            self._run = Command(command)
            at_once = at_once or _COMMANDS_AT_ONCE
        elif run and not command:
            self._run = _function(run)
        else:
            raise InputError("env.args: give either `run`, a function, or `command`, a program.")
        self._problems = None if problems is None else load_problems(problems)
        counts = count_problems(self._problems.count) if self._problems else {}
        agents = {role: role for role in roles}
        spec = EnvSpec(agents, problem_counts=counts, is_program=True, at_once=at_once)
        super().__init__(spec, Roles(roles), success_at)

    async def begin(self, seed: int, split: Split) -> "ProgramGame":
        problem: dict[str, Any] = {"seed": seed, "split": split}
        origin = None
        if problems := self._problems:
            problem, origin = with_origin(lambda: problems.pick(seed, split).as_written())

        def program(base_url: str, api_key: str) -> Any:
            return self._run(deepcopy(problem), base_url, api_key)

        game = await self.start(program)
        return replace(game, view=replace(game.view, origin=origin))


def _function(reference: str) -> Callable[..., Any]:
    function = import_callable(reference, "env.args.run")
    try:
        inspect.signature(function).bind("problem", "base_url", "api_key")
    except TypeError as error:
        raise InputError(
            f"env.args.run: '{reference}' must take (problem, base_url, api_key): {error}"
        ) from None
    return function


class Gateway:
    """The `Backend` of a run's server. An API key names one execution, and expires with it."""

    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.loop = BackgroundLoop("gateway")
        self._blocked: list[BackgroundLoop] = []  # shared loops that a program held up
        self._executions: dict[str, Execution] = {}
        self._server: ChatServer | None = None
        self._warned: set[str] = set()

    def start(self, program: Callable[[str, str], Any], record: Mapping[str, Reply]) -> "Lease":
        """Starts `program(base_url, api_key)`. Call it on `loop`."""
        if self._server is None:
            self._server = ChatServer(self, _HOST, 0)
            self._serving = self.loop.submit(self._server.serve())
            _exempt_from_proxy()
        key = f"sk-{secrets.token_hex(16)}"
        loop = _shared_loop()
        if is_second_try.get():
            self._leave_blocked_loop()
            loop = _programs_loop()  # alone, so that it hangs only by its own fault
        self._executions[key] = Execution(partial(program, self._server.url, key), loop, record)
        lease = Lease(self._executions[key])
        if loop is not _shared_loop():
            weakref.finalize(lease, loop.close)
        weakref.finalize(lease, self.loop.call_soon, self._end, key)
        return lease

    def authorize(self, key: str, host: str) -> None:
        if key not in self._executions:
            message = "This is not the api_key of a running episode. Use the one that is given."
            raise ApiError(message, code="invalid_api_key", status=401)

    async def answer(self, key: str, request: ChatRequest, is_retry: bool, show: Show) -> Sequence[Reply]:
        self.authorize(key, _HOST)
        if names := request.run_settings:
            self._warn(f"The run's own settings are used in place of the program's {', '.join(names)}.")
        return await self._executions[key].ask(request, is_retry)

    def refused(self, error: ApiError) -> None:
        if isinstance(error, ServerFault) and (execution := self._executions.get(error.key)):
            # Whatever the program does next, the reply is not to blame.
            execution.end(Ended(crash=ScoringError(f"The gateway failed: {error}")))
        if error.code not in ("episode_over", "invalid_api_key"):  # normal once abandoned
            self._warn(f"A call of the program was refused: {error}")

    def close(self) -> None:
        if server := self._server:
            for key in list(self._executions):
                self.loop.call_soon(self._end, key)
            server.stop()
            with contextlib.suppress(TimeoutError):
                self._serving.result(1.5)
            self._server = None
        for loop in *self._blocked, self.loop:
            loop.close()

    def _leave_blocked_loop(self) -> None:
        if asyncio.current_task(_shared_loop().loop):
            self._blocked.append(_shared_loop())
            _shared_loop.cache_clear()

    def _end(self, key: str) -> None:
        if execution := self._executions.pop(key, None):
            execution.end()

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)


def _exempt_from_proxy() -> None:
    """Keeps a cluster's proxy from getting the program's calls."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*" and _HOST not in exempt:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{_HOST}".lstrip(",")


@cache
def _shared_loop() -> BackgroundLoop:
    """The loop of all async programs. It outlasts a run, as the clients that libraries keep on it do."""
    return _programs_loop()


def _programs_loop() -> BackgroundLoop:
    return BackgroundLoop("programs", threads=4096)  # so none waits for another's thread


@dataclass(eq=False)
class Lease:
    """Keeps an execution alive. It ends when no game holds this any more."""

    execution: Execution


@dataclass(frozen=True)
class ProgramGame:
    """A program that waits for a reply. The first fork takes its execution; others replay it."""

    environment: ProgramEnvironment
    program: Callable[[str, str], Any]  # takes the server's URL and a key
    view: View
    record: Mapping[str, Reply] = field(default_factory=dict)  # the replies so far, by their calls
    asked: frozenset[str] = frozenset()  # in this turn, which ends when one is called again
    opens_turn: bool = True  # no call of this turn has had its reply
    together: set[str] = field(default_factory=set)  # calls that waited for the turn's first reply
    slowest: float = 0.0  # seconds between two calls
    live: list[Lease] = field(default_factory=list)  # the running execution, until a fork takes it

    async def step(self, reply: Reply | str | None) -> "ProgramGame":
        if reply is None:
            raise no_script(self.view)
        return await self.environment.gateway.loop.run(self.advance(Reply.of(reply)))

    async def advance(self, reply: Reply | None) -> "ProgramGame":
        """Gives any `reply`, and runs to the next call. Await it on the gateway's loop."""
        record = dict(self.record)
        if reply and self.view.request:
            record[self.view.request.stream] = reply
        lease = self._resume(record)
        start = time.monotonic()
        try:
            event = await lease.execution.next(self.slowest)
        except BaseException as error:
            lease.execution.end()
            if isinstance(error, NotRepeated) and is_second_try.get():
                raise ScoringError("The program hung, and made other calls when it was run again.") from error
            raise
        if isinstance(event, Ended):
            played = [name for name, given in record.items() if not given.refusal]
            view = self._last_view(event, played, lease.execution.responses)
            return replace(self, view=view, record=record, live=[])
        slowest = max(self.slowest, time.monotonic() - start)
        return replace(self._waiting_for(event), record=record, slowest=slowest, live=[lease])

    def _resume(self, record: Mapping[str, Reply]) -> Lease:
        """Returns an execution that has been given all the replies in `record`."""
        if not (self.live and self.view.request):
            return self.environment.gateway.start(self.program, record)
        lease = self.live.pop()
        if self.opens_turn:
            self.together.update(lease.execution.waiting)
        name = self.view.request.stream
        lease.execution.give(name, record[name])
        return lease

    def _waiting_for(self, call: Waiting) -> "ProgramGame":
        """Returns the game in which `call` is due, in this turn or the next."""
        role = call.request.model
        request = ReplyRequest(call.name, tuple(call.request.stop), call.request.max_new_tokens)
        formats = {role: call.request.format} if call.request.format else {}
        view = View({role: call.request.chat}, turn=self.view.turn, request=request, formats=formats)
        is_first_call = self.view.request is None
        is_called_again = role in self.asked and call.number == 0 and call.name not in self.together
        if is_called_again:
            view = replace(view, turn=view.turn + 1)
        if is_first_call or is_called_again:
            return replace(self, view=view, asked=frozenset({role}), opens_turn=True, together=set())
        return replace(self, view=view, asked=self.asked | {role}, opens_turn=False)

    def _last_view(self, ended: Ended, played: Sequence[str], responses: Responses) -> View:
        """Returns the view with the rewards that the program returned, or raises for its crash.

        `played` names the play's replies in order, and `responses` those of each response id.
        """
        if isinstance(ended.crash, ScoringError | Failure | NotOnThisMachine):
            raise ended.crash
        if ended.crash:
            raise Failure(f"The program raised {explain(ended.crash)}", users_traceback(ended.crash))
        roles = self.environment.agents
        try:
            result = _Result.read(ended.result, roles)
        except ValueError:
            raise Failure(
                f"The program returned {ended.result!r:.80}. It must return a finite number, no "
                f"further from 0 than {MAX_REWARD:g}, a dict with one for each of {roles}, or "
                '{"team": number, "calls": {response id: number}}.'
            ) from None
        by_reply = _by_reply(result.calls, responses)
        success = result.success
        if success is None:
            success = min(result.payoffs.values()) >= self.environment.success_at
        return View(
            {},
            {role: Reward(payoff) for role, payoff in result.payoffs.items()},
            self.view.turn,
            success=bool(success),
            own_payoffs=result.own_payoffs,
            late_rewards=[by_reply.get(name, 0.0) for name in played] if by_reply else (),
        )


class _Result(NamedTuple):
    """What a program has returned."""

    payoffs: dict[str, float]  # by role
    own_payoffs: bool  # it named each role's
    calls: dict[Any, float]  # local rewards, by response id
    success: bool | None

    @classmethod
    def read(cls, result: Any, roles: Sequence[str]) -> "_Result":
        """Raises ValueError unless `result` has one of the forms of a reward, and nothing else."""
        if not isinstance(result, Mapping):
            return cls(dict.fromkeys(roles, _number(result)), False, {}, None)
        fields = dict(result)
        success = None if "success" in roles else fields.pop("success", None)
        calls = fields.pop("calls") if isinstance(fields.get("calls"), Mapping) else {}
        is_shared = fields.keys() == {"team"}
        payoffs = dict.fromkeys(roles, fields["team"]) if is_shared else fields
        if payoffs.keys() != set(roles) or success not in (None, True, False):
            raise ValueError
        by_role = {role: _number(payoffs[role]) for role in roles}
        by_id = {response: _number(reward) for response, reward in calls.items()}
        return cls(by_role, not is_shared, by_id, success)


def _number(reward: Any) -> float:
    if isinstance(reward, str):  # which `float` would read
        raise ValueError
    return checked_reward("the program", reward)


def _by_reply(calls: Mapping[Any, float], responses: Responses) -> dict[str, float]:
    """Returns the rewards of `calls` by the names of their replies."""
    rewards: dict[str, float] = {}
    for response, reward in calls.items():
        if response not in responses:
            raise Failure(
                f"The program rewarded the call {response!r:.80}, which is not the `id` of any "
                "response in this episode."
            )
        rewards |= dict.fromkeys(responses[response], reward)
    return rewards
