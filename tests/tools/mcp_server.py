"""An MCP server for the tests, on the official SDK. With an argument, it also has a tool that writes."""

import asyncio
import os
import sys
import time

from mcp.server.mcpserver import Image, MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("tests", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two
    numbers."""
    return a + b


@server.tool(name="text.echo")
def echo(text: str) -> str:
    """Says it again."""
    return text


@server.tool()
def picture():
    return ["A dot:", Image(data=b"dot", format="png")]


@server.tool()
def about(variable: str = "") -> str:
    return os.environ.get(variable, "unset") if variable else str(os.getpid())


@server.tool()
async def misbehave(how: str) -> str:
    if how == "exit":
        os._exit(1)
    if how == "freeze":
        time.sleep(60)
    await asyncio.sleep(float(how))
    return "awake"


if sys.argv[1:]:

    @server.tool(annotations=ToolAnnotations(read_only_hint=False))
    def note(text: str) -> str:
        return "noted"


server.run()
