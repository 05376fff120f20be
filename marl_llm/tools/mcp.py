"""The tools of an MCP server, which runs as a child process behind the official SDK's client."""

import asyncio
import atexit
import contextlib
import json
import os
import re
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from marl_llm.errors import InputError, ScoringError, suggest
from marl_llm.tools.tool import Tool, ToolError
from marl_llm.utils.aio import BackgroundLoop, ResourcePool, untimed
from marl_llm.utils.importing import require

START_SECONDS = 120  # a launcher such as npx may first install the server
PATIENCE = 30  # seconds for a sign of life, after a call has passed its time limit


class McpServer:
    """Starts an MCP server over standard input. All episodes share it. Close it after use.

    Args:
        command: the server's program and its arguments.
        tools: the names of those to take. By default all, unless one says that it changes state.
        variables: the environment variables that it gets, besides a few such as `PATH`.
        at_once: the most calls in progress. Waiting for a turn counts against no time limit.
        seconds: the time limit of a call.
        characters: the length at which a call's output is cut off.

    Attributes:
        tools: its `Tool`s, for a `Toolbox`.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        tools: Sequence[str] | None = None,
        variables: Sequence[str] = (),
        at_once: int = 8,
        seconds: float | None = 30.0,
        characters: int = 2000,
    ) -> None:
        self._sdk = require("mcp", "mcp")
        if isinstance(command, str) or not command or at_once < 1:
            raise InputError("An MCP server needs a list as its command, and an at_once above 0.")
        if unset := [name for name in variables if name not in os.environ]:
            raise InputError(f"The MCP server's variable {unset[0]} is not set.")
        program, *arguments = map(str, command)
        self._name = f"The MCP server '{' '.join(map(os.path.basename, [program, *arguments[:1]]))}'"
        self._parameters = self._sdk.StdioServerParameters(
            command=program,
            args=arguments,
            env={name: os.environ[name] for name in variables},
            cwd=os.getcwd(),
        )
        self._turns = ResourcePool(range(at_once))
        self._loop = BackgroundLoop("mcp")
        self._connection: _Connection | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # the loop does not keep them alive
        atexit.register(self.close)
        try:
            offered = self._chosen(self._loop.wait(self._list_tools()), tools)
            self.tools: list[Tool] = [
                _ServedTool(tool, self._call, seconds=seconds, characters=characters) for tool in offered
            ]
        except BaseException as error:
            self.close()
            if isinstance(error, ScoringError):
                raise InputError(str(error)) from None
            raise

    def close(self) -> None:
        """Ends the server, and waits for that."""
        atexit.unregister(self.close)
        if self._connection:
            self._loop.wait(self._disconnect(self._connection))
        self._loop.close()

    def _chosen(self, offered: Sequence[Any], names: Sequence[str] | None) -> Sequence[Any]:
        by_name = {tool.name: tool for tool in offered}
        if names is None:
            writing = [tool.name for tool in offered if _changes_state(tool)]
            if writing:
                raise InputError(
                    f"{self._name} says that {', '.join(writing)} can change its state, which all "
                    f"episodes would share. Name the `tools` to take, from {', '.join(by_name)}."
                )
            names = list(by_name)
        if not names:
            raise InputError(f"{self._name} gives no tools.")
        for name in names:
            if name not in by_name:
                raise InputError(f"{self._name} has no tool '{name}'. {suggest(name, by_name)}")
        return [by_name[name] for name in names]

    async def _call(self, name: str, arguments: Mapping[str, Any]) -> str:
        async with self._turns.lend():
            with untimed():  # a restart is not the call's time
                connection = await self._loop.run(self._connected())
            return await self._loop.run(self._call_on(connection, name, arguments))

    # The rest runs on the server's own loop.

    async def _connected(self) -> "_Connection":
        """Returns the connection to the server, which is started if there is none."""
        if self._connection is None or self._connection.over.is_set():
            transport = self._sdk.stdio_client(self._parameters, errlog=sys.__stderr__)
            self._connection = _Connection(self._sdk.Client(transport))
            self._spawn(self._connection.hold())
        connection = self._connection
        await connection.settled.wait()
        if connection.fault:
            raise ScoringError(f"{self._name} did not start: {connection.fault}")
        return connection

    async def _list_tools(self) -> list[Any]:
        client = (await self._connected()).client
        try:
            async with asyncio.timeout(START_SECONDS):
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except (self._sdk.MCPError, TimeoutError, ValueError) as error:
            raise InputError(f"{self._name} did not list its tools: {_cause(error)}") from None
        return tools

    async def _call_on(self, connection: "_Connection", name: str, arguments: Mapping[str, Any]) -> str:
        try:
            result = await connection.client.call_tool(name, dict(arguments))
        except asyncio.CancelledError:
            self._spawn(connection.end_if_frozen())
            raise
        except Exception as error:
            if _is_closed(error) or connection.over.is_set():
                connection.over.set()
                raise ScoringError(f"{self._name} ended during a call of {name}.") from None
            raise ToolError(f"Error: {error}") from None
        if result.is_error:
            raise ToolError(_text_of(result))
        return _text_of(result)

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _disconnect(self, connection: "_Connection") -> None:
        self._connection = None
        connection.over.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=10)


class _Connection:
    """One run of a server's process."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.settled = asyncio.Event()  # it has started, or has failed to
        self.over = asyncio.Event()
        self.fault = ""  # why it did not start

    async def hold(self) -> None:
        """Keeps the client open until `over`, since the task that opens it must close it."""
        try:
            async with asyncio.timeout(START_SECONDS) as starting, self.client:
                starting.reschedule(None)
                self.settled.set()
                await self.over.wait()
        except Exception as error:
            if not self.settled.is_set():
                self.fault = _cause(error)
        finally:
            self.over.set()
            self.settled.set()

    async def end_if_frozen(self) -> None:
        """Ends a server that answers nothing, or every later call would pass its time limit too."""
        with contextlib.suppress(Exception):
            try:
                async with asyncio.timeout(PATIENCE):
                    await self.client.session.list_tools()
            except TimeoutError:
                self.over.set()


class _ServedTool(Tool):
    """A tool whose schema comes from a server, which also checks the arguments."""

    def __init__(self, tool: Any, call: Callable[..., Awaitable[str]], **limits: Any) -> None:
        # MCP's names may hold dots and begin with a digit, unlike a tag or a function.
        name = re.sub(r"[^\w-]|^(?=[^A-Za-z_])", "_", tool.name)
        super().__init__(lambda: None, name=name, **limits)
        self.function = lambda **arguments: call(tool.name, arguments)
        self.description = " ".join((tool.description or "").split())
        self.parameters = {"properties": {}, **tool.input_schema}
        self.parameters.pop("title", None)

    def _checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            # The SDK would lose its connection, as over half of a surrogate pair.
            from_json(to_json([[[[arguments]]]]))  # as deep as in a request
        except ValueError:
            raise ToolError("Error: the arguments cannot be sent as JSON.") from None
        return dict(arguments)


def _is_closed(error: Exception) -> bool:
    # Not by its code, which servers use for errors of their own too.
    is_named_so = type(error).__name__ == "ConnectionClosedError"  # which SDK 2.0 lacks
    return is_named_so or str(error) == "Connection closed"


def _changes_state(tool: Any) -> bool:
    hints = tool.annotations
    if hints is None or hints.read_only_hint:
        return False
    return hints.read_only_hint is False or bool(hints.destructive_hint)


def _text_of(result: Any) -> str:
    """Returns a call's result as text. A picture or a sound shows only as its type."""
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    texts = []
    for block in result.content:
        content = getattr(block, "resource", block)
        texts.append(content.text if hasattr(content, "text") else f"[{block.type}]")
    return "\n".join(texts)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"no answer in {START_SECONDS} s." if isinstance(error, TimeoutError) else str(error)
