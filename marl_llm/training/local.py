"""Moved to `sampling/runtime.py` and `cluster/start.py`."""

from marl_llm.sampling import runtime
from marl_llm.sampling.kvcomm.reuse import Reuse


class LocalRuntime(runtime.LocalRuntime):
    def reuse(self) -> Reuse | None:
        figures = self.sampler.metrics().get("kvcomm")
        return Reuse(*map(int, list(figures.values())[:4])) if figures else None
