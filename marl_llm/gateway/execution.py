"""One execution of a user's program: its calls so far, those that wait, and its result."""

import asyncio
import inspect
import json
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from marl_llm.env.game import Reply
from marl_llm.errors import InputError, ScoringError
from marl_llm.gateway.requests import ApiError, ChatRequest
from marl_llm.utils.aio import BackgroundLoop, in_thread
from marl_llm.utils.seeding import derive_seed

PATIENCE = 5.0  # seconds, before a blocked loop or a call that is not repeated counts as a fault
Responses = dict[str, list[str]]  # by a response's id, the names of its replies


class NotRepeated(InputError):
    """A program that was given its earlier replies made other calls than before."""


class Waiting(NamedTuple):
    """One reply that a call waits for."""

    name: str  # by the call's content and occurrence, and not by the order of arrival
    request: ChatRequest
    number: int  # among the call's `n` replies


class Ended(NamedTuple):
    """What the program returned, or how it crashed."""

    result: Any = None
    crash: BaseException | None = None


class Execution:
    """Runs `program`, and holds its calls until they are answered. Use it on the server's loop.

    An async program runs on `loop`. `record` has an earlier execution's replies by name, which
    answer the same calls at once.
    """

    def __init__(self, program: Callable[[], Any], loop: BackgroundLoop, record: Mapping[str, Reply]) -> None:
        self.responses: Responses = {}
        self._loop = loop
        self._replies = dict(record)
        self._unasked = set(record)  # recorded calls that have not come again yet
        self._waiting: dict[str, Waiting] = {}
        self._occurrences: Counter[int] = Counter()
        self._abandoned: dict[int, list[int]] = defaultdict(list)  # occurrences whose client left
        self._changed = asyncio.Event()
        self._ended: Ended | None = None
        self._fault: InputError | None = None
        self._coroutine: asyncio.Task[Any] | None = None
        self._task = asyncio.create_task(self._run(program))

    async def ask(self, request: ChatRequest, is_retry: bool) -> list[Reply]:
        """Returns the replies to one of the program's calls, once `give` has had them all."""
        await self._check_not_blocking()
        content: list[Any] = [request.model, request.chat.as_dicts(), request.stop, request.max_new_tokens]
        content += [request.format] if request.format else []
        digest = derive_seed(json.dumps(content, default=repr))
        if self._abandoned[digest]:
            occurrence = self._abandoned[digest].pop(0)
        else:
            repeats_last_call = is_retry and self._occurrences[digest] > 0
            if not repeats_last_call:
                self._occurrences[digest] += 1
            occurrence = self._occurrences[digest]
        names = [f"{digest:x}-{occurrence}-{index}" for index in range(request.n)]
        self.responses[request.id] = names
        self._unasked.difference_update(names)
        for index, name in enumerate(names):
            if name not in self._replies:
                self._waiting.setdefault(name, Waiting(name, request, index))
        self._notify()
        try:
            while not all(name in self._replies for name in names):
                if self._ended:
                    raise ApiError("The episode is over.", code="episode_over")
                await self._changed.wait()
        except asyncio.CancelledError:
            self._abandoned[digest].append(occurrence)
            raise
        replies = [self._replies[name] for name in names]
        for reply in replies:
            if reply.refusal:
                raise ApiError.of_refusal(reply.refusal)
        return replies

    @property
    def waiting(self) -> list[str]:
        """The names of the replies that calls are waiting for."""
        return list(self._waiting)

    def give(self, name: str, reply: Reply) -> None:
        self._replies[name] = reply
        del self._waiting[name]
        self._notify()

    async def next(self, slowest: float) -> Waiting | Ended:
        """Waits until the record is used up, and the program has ended or waits for another reply.

        `slowest` is the most seconds that the recorded execution worked between two calls.
        """
        while not (self._ended or (self._waiting and not self._unasked)):
            try:
                # A new call may have overtaken a recorded one that was made at the same time.
                async with asyncio.timeout(PATIENCE + 3 * slowest if self._waiting else None):
                    await self._changed.wait()
            except TimeoutError:
                break
        if self._fault:
            raise self._fault
        if self._unasked and not (self._ended and self._ended.crash):
            instead = "ended"
            if other := next(iter(self._waiting.values()), None):
                instead = f"called '{other.request.model}' with {other.request.chat.texts!r:.300}"
            raise NotRepeated(
                "The program does not repeat itself: given the same problem and replies, "
                f"it {instead} in place of a call that it made before. Keep clocks and unseeded "
                "random numbers out of its prompts, or take an algorithm that forks no episode, "
                "such as algorithm.name=grpo."
            )
        return self._ended or next(iter(self._waiting.values()))

    def end(self, ended: Ended | None = None) -> None:
        """Refuses the program's calls from now on, and cancels it if it is a coroutine."""
        if self._ended is None:
            self._ended = ended or Ended(crash=ScoringError("The episode was abandoned."))
        self._task.cancel()
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _run(self, program: Callable[[], Any]) -> None:
        try:
            result = await in_thread(program)
            if inspect.isawaitable(result):
                self.end(await self._loop.run(self._awaited(result)))
            else:
                self.end(Ended(result))
        except BaseException as error:
            self.end(Ended(crash=error))

    async def _awaited(self, result: Awaitable[Any]) -> Ended:
        self._coroutine = asyncio.current_task()
        try:
            return Ended(await result)
        except BaseException as error:  # SystemExit would end the loop
            return Ended(crash=error)

    async def _check_not_blocking(self) -> None:
        """Ends an async program that waits in a blocking client, since it holds up all others."""

        def is_running() -> bool:
            running = asyncio.current_task(self._loop.loop)
            return running is not None and running is self._coroutine

        deadline = time.monotonic() + PATIENCE
        while is_running() and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        if is_running():
            self._fault = InputError(
                "The program is async, but waits for a reply in a blocking client, which stops "
                "all other episodes. Use an async client, or make the program a plain function."
            )
            self.end()
