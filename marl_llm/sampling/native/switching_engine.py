"""Samples a model whose text takes the packed path, and whose pictures do not."""

from marl_llm.model.packed import PackedModel
from marl_llm.sampling.native.plain_engine import PlainEngine
from marl_llm.sampling.native.sampler import Engine
from marl_llm.sampling.native.sequence import SequenceState


class SwitchingEngine:
    """Uses the `packed` engine until `model` meets a picture, and the plain one from then on."""

    def __init__(self, packed: Engine, model: PackedModel, live: bool) -> None:
        self.backbone, self.budget, self.computed = packed.backbone, packed.budget, packed.computed
        self._inner = packed
        self._model = model
        self._live = live
        self._open: dict[SequenceState, None] = {}  # in order

    def clear(self) -> None:
        self._inner.clear()
        self._open.clear()

    def submit(self, reply: SequenceState) -> None:
        self._model.plain_for([reply.request.prompt_ids])
        self._open[reply] = None
        self._inner.submit(reply)

    def step(self) -> list[SequenceState]:
        if self._model.plain and not isinstance(self._inner, PlainEngine):
            self._inner.clear()
            self._inner = PlainEngine(self._model.plain, self._live)
            self._inner.computed = self.computed
            for reply in self._open:
                reply.restart()
                self._inner.submit(reply)
        finished = self._inner.step()
        for reply in finished:
            del self._open[reply]
        return finished
