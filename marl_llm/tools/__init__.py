"""Typed functions as tools: their limits, the parsing of calls, and the record of them. No torch."""

from marl_llm.tools.builtin import Document, load_documents, python, search
from marl_llm.tools.tool import Tool, ToolError
from marl_llm.tools.toolbox import Toolbox
from marl_llm.types import Event

__all__ = ["Document", "Event", "Tool", "ToolError", "Toolbox", "load_documents", "python", "search"]
