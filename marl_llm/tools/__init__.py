"""Typed functions as tools for agents: their limits, and the parsing and recording of calls."""

from marl_llm.tools.builtin import Document, load_documents, paragraphs, python, search
from marl_llm.tools.calls import ToolCall, tagged
from marl_llm.tools.mcp import McpServer
from marl_llm.tools.tool import Tool, ToolError
from marl_llm.tools.toolbox import Toolbox
from marl_llm.types import Event

__all__ = [
    "Document",
    "Event",
    "McpServer",
    "Tool",
    "ToolCall",
    "ToolError",
    "Toolbox",
    "load_documents",
    "paragraphs",
    "python",
    "search",
    "tagged",
]
