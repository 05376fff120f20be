"""Keeps libraries that an environment uses from uploading its episodes."""

import os
import sys

_SWITCH = "OPENAI_AGENTS_DISABLE_TRACING"


def keep_traces_private() -> None:
    """Turns off the Agents SDK's tracing, which by default sends every episode to OpenAI.

    The user's own choice stands, whether it is made with the variable or with `set_tracing_disabled`.
    """
    if _SWITCH in os.environ:
        return
    os.environ[_SWITCH] = "1"
    # The SDK reads the variable once, so it is too late for one that this process has used already.
    if tracing := sys.modules.get("agents.tracing"):
        provider = tracing.get_trace_provider()
        if getattr(provider, "_manual_disabled", None) is None:
            provider.set_disabled(True)
