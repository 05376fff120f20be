"""Several adapters side by side, so that one product serves rows of any of them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.backbone import Adapter
from marl_llm.model.hardware import to_device
from marl_llm.model.projection import Factors, LowRank, Projection

Joined = dict[Projection, Factors]  # one adapter, in the form in which projections take it


def joined(projections: Sequence[Projection], adapter: Adapter) -> Joined:
    """Returns the factors of `adapter` for each of `projections` that it adapts."""
    factors = {projection: projection.factors(adapter) for projection in projections}
    return {projection: pair for projection, pair in factors.items() if pair}


class AdapterStack:
    """A copy of `adapters`, side by side along their rank.

    The adapters may differ in rank and in the layers that they adapt. An empty one is the base model.
    """

    def __init__(self, adapters: Sequence[Joined]) -> None:
        self._factors: dict[Projection, Factors] = {}
        self._ranks: dict[Projection, tuple[int, ...]] = {}
        self._owners: dict[tuple[int, ...], Tensor] = {}  # the adapter that each stacked rank belongs to
        for projection in dict.fromkeys(projection for adapter in adapters for projection in adapter):
            parts = [adapter.get(projection) for adapter in adapters]
            present = [part for part in parts if part]
            self._factors[projection] = Factors(*map(torch.cat, zip(*present, strict=True)))
            ranks = self._ranks[projection] = tuple(len(part.down) if part else 0 for part in parts)
            if ranks not in self._owners:
                self._owners[ranks] = to_device(np.repeat(np.arange(len(ranks)), ranks), present[0].up.device)

    def adapters(self, count: int) -> list[Joined]:
        """Returns the `count` adapters that it was made of, as views."""
        adapters: list[Joined] = [{} for _ in range(count)]
        for projection, (down, up) in self._factors.items():
            ranks = self._ranks[projection]
            for adapter, own_down, own_up in zip(adapters, down.split(ranks), up.split(ranks), strict=True):
                if len(own_down):
                    adapter[projection] = Factors(own_down, own_up)
        return adapters

    def refill(self, other: "AdapterStack") -> bool:
        """Makes what `by_row` has returned apply the adapters of `other`. False if they do not fit."""
        projections = self._factors.keys() | other._factors.keys()
        pairs = {(self._ranks.get(each, ()), other._ranks.get(each, ())) for each in projections}
        # Projections that share their owners here must do so there.
        if len(dict(pairs)) < len(pairs) or any(sum(new) > sum(own) for own, new in pairs):
            return False
        for own, new in pairs:
            self._owners[own].fill_(-1)
            if new:
                self._owners[own][: sum(new)] = other._owners[new]
        for projection, factors in other._factors.items():
            for target, source in zip(self._factors[projection], factors, strict=True):
                target[: len(source)] = source
        return True

    def by_row(
        self, numbers: Tensor, among: range | None = None, beside: torch.cuda.Stream | None = None
    ) -> "RowAdapters":
        """Gives each row the adapter that `numbers` [rows] names, in as many operations for any of them.

        Args:
            numbers: on the device.
            among: holds all of `numbers`, so that no arithmetic is spent on other adapters.
            beside: a stream for the adapters' first product.
        """
        masks: dict[tuple[int, ...], Tensor | None] = {}
        chosen = {}
        for projection, factors in self._factors.items():
            ranks = self._ranks[projection]
            span = slice(None)
            if among is not None and len(among) < len(ranks):
                span = slice(sum(ranks[: among.start]), sum(ranks[: among.stop]))
                factors = Factors(factors.down[span], factors.up[span])
            if ranks not in masks:
                is_alone = among is not None and len(among) == 1
                owners = self._owners[ranks][span]
                masks[ranks] = None if is_alone else (owners == numbers[:, None]).to(projection.dtype)
            if len(factors.down):
                chosen[projection] = factors, masks[ranks]
        return RowAdapters(chosen, beside)


class RowAdapters:
    """The `Apply` that gives each row its own adapter, from each projection's factors and mask."""

    def __init__(
        self, chosen: Mapping[Projection, tuple[Factors, Tensor | None]], beside: torch.cuda.Stream | None
    ) -> None:
        self._chosen = chosen
        self._beside = beside

    def __call__(self, projection: Projection, x: Tensor) -> Tensor:
        factors, mask = self._chosen.get(projection, (None, None))
        return projection(x, factors, mask, self._beside)

    def in_parts(self, projection: Projection, x: Tensor) -> tuple[Tensor, LowRank | None]:
        """Returns `Projection.in_parts`, with the rows' adapters."""
        factors, mask = self._chosen.get(projection, (None, None))
        return projection.in_parts(x, factors, mask, self._beside)
