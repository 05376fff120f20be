"""Several adapters side by side, so that one product serves rows of any of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from marl_llm.model.backbone import Adapter
from marl_llm.model.projection import Apply, Factors, Projection


class AdapterStack:
    """A copy of `adapters`, joined along their rank, for each of `projections`.

    The adapters may differ in rank and in the layers that they adapt. An empty one is the base model.
    """

    def __init__(self, projections: Sequence[Projection], adapters: Sequence[Adapter]) -> None:
        self._factors: dict[Projection, Factors] = {}
        self._ranks: dict[Projection, tuple[int, ...]] = {}
        self._owners: dict[tuple[int, ...], Tensor] = {}  # the adapter that each stacked rank belongs to
        for projection in projections:
            parts = [projection.factors(adapter) for adapter in adapters]
            if present := [part for part in parts if part]:
                self._factors[projection] = Factors(*map(torch.cat, zip(*present, strict=True)))
                ranks = self._ranks[projection] = tuple(len(part.down) if part else 0 for part in parts)
                if ranks not in self._owners:
                    self._owners[ranks] = torch.repeat_interleave(torch.tensor(ranks)).to(
                        present[0].up.device
                    )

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

    def by_row(self, numbers: Tensor, dtype: torch.dtype, beside: torch.cuda.Stream | None = None) -> Apply:
        """Gives each row the adapter that `numbers` [rows] names, in as many operations for any of them."""
        masks = {ranks: (owners == numbers[:, None]).to(dtype) for ranks, owners in self._owners.items()}

        def apply(projection: Projection, x: Tensor) -> Tensor:
            factors = self._factors.get(projection)
            return projection(x, factors, masks[self._ranks[projection]] if factors else None, beside)

        return apply

    def only(self, number: int) -> Apply:
        """Gives all rows the adapter `number`, and spends no arithmetic on the others."""

        def apply(projection: Projection, x: Tensor) -> Tensor:
            ranks = self._ranks.get(projection)
            if not ranks or not ranks[number]:
                return projection(x, None)
            own = slice(sum(ranks[:number]), sum(ranks[: number + 1]))
            down, up = self._factors[projection]
            return projection(x, Factors(down[own], up[own]))

        return apply
