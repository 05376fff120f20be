"""The texts that roles have read, and the anchors among them, within a limit of bytes."""

import logging
import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from marl_llm.config.schema import KvcommSettings

log = logging.getLogger("marl_llm")
Kv = Mapping[int, Tensor]  # by layer, [tokens, 2, key heads, dim]: a token's keys, then its values
_COUNTED_WEIGHT = 0.9
_OLDEST = 5  # of so many anchors, the least used is dropped
_REMEMBERED_DROPS = 4096


class Distance(NamedTuple):
    """How far the base of a text is from that of an anchor, cut to the text's length."""

    total: float  # the L2 norm of the values' difference, over all layers, heads and tokens
    by_token: Tensor  # [tokens, 2], the mean absolute difference of the keys and of the values


def distance(base: Kv, anchor: Kv) -> Distance:
    """Compares `base` with the first tokens of `anchor`."""
    norms, means = [], []
    for layer, kv in base.items():
        difference = (kv - anchor[layer][: len(kv)]).flatten(2).float()
        norms.append(torch.linalg.vector_norm(difference[:, 1]))
        means.append(difference.abs_().mean(-1))
    return Distance(torch.stack(norms).norm().item(), torch.stack(means).mean(0))


def anchor_weights(totals: Sequence[float]) -> Tensor:
    """Returns the softmax of the negated distances `totals`."""
    return torch.tensor(totals, dtype=torch.float64).neg().softmax(0)


def entropy(weights: Tensor) -> float:
    """Returns the entropy of `weights`, in bits."""
    return torch.special.entr(weights).sum().item() / math.log(2)


def is_shareable(weights: Tensor, gamma: float) -> bool:
    """The entropy test: whether there are several anchors, and a few hold most of the `weights`."""
    if len(weights) < 2:
        return False
    # Rounding must not fail equal weights at gamma 1, which turns the test off.
    return gamma == 1 or entropy(weights) <= gamma * math.log2(len(weights))


def heaviest(weights: Tensor) -> list[int]:
    """Returns the fewest anchors that hold 0.9 of the `weights`. These count as used."""
    ordered, numbers = weights.sort(descending=True, stable=True)
    return numbers[ordered.cumsum(0) - ordered < _COUNTED_WEIGHT].tolist()


def token_weights(distances: Sequence[Distance]) -> Tensor:
    """Returns each anchor's weight for each token's keys and values: [anchors, tokens, 2]."""
    return torch.stack([gap.by_token for gap in distances]).neg().softmax(0)


def corrected(base: Tensor, offsets: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Returns one layer's `base` plus the anchors' weighted `offsets`, in float32."""
    total = base.to(torch.float32, copy=True)
    for offset, weight in zip(offsets, weights, strict=True):
        total.addcmul_(offset[: len(base)], weight[:, :, None, None])
    return total


class Reader(NamedTuple):
    """Who reads a text, and where in its prompt."""

    version: Hashable  # of its policy
    role: str
    place: tuple[int, int]


class Reading(NamedTuple):
    """One text in one prompt."""

    tokens: tuple[int, ...]
    reader: Reader
    context: int  # a hash of the reader's version and of all the tokens before the text


class Offset(NamedTuple):
    """A reader's keys and values of a text, minus the text's base."""

    kv: Kv
    context: int


@dataclass(eq=False)
class StoredText:
    """A text with its base, which is what its first reader computed. With offsets it is an anchor."""

    first: Reading
    base: Kv  # like the offsets, as if the text began at position 0
    offsets: dict[Reader, Offset] = field(default_factory=dict)
    uses: int = 0  # as an anchor
    distances: "WeakKeyDictionary[StoredText, Distance]" = field(default_factory=WeakKeyDictionary)

    def __post_init__(self) -> None:
        self._base_bytes = sum(layer.nbytes for layer in self.base.values())

    @property
    def nbytes(self) -> int:
        compared = sum(gap.by_token.nbytes for gap in self.distances.values())
        return self._base_bytes * (1 + len(self.offsets)) + compared


class Estimate(NamedTuple):
    """What a reader's keys and values of a text are made from."""

    base: Kv
    offsets: Sequence[Kv] = ()
    weights: Sequence[Tensor] = ()  # of each offset, [tokens, 2]
    used: Sequence[StoredText] = ()  # the anchors that count as used if it is taken

    def layer(self, number: int) -> Tensor:
        """Returns the keys and values of a layer, as if the text began at position 0."""
        return corrected(self.base[number], [offset[number] for offset in self.offsets], self.weights)


class TextPool:
    """Keeps bases and anchors. Anchors may take half of `max_bytes`, so new texts always have room.

    An offset is a difference between two readers, so an anchor serves only texts with the same
    first reader.
    """

    def __init__(self, settings: KvcommSettings, max_bytes: int) -> None:
        self._settings = settings
        self._max_bytes = max_bytes
        # By their tokens, least recently read first.
        self._texts: OrderedDict[tuple[int, ...], StoredText] = OrderedDict()
        self.anchors: list[StoredText] = []  # oldest first
        self._dropped: deque[int] = deque(maxlen=_REMEMBERED_DROPS)  # hashes of texts
        self._warned = False

    @property
    def nbytes(self) -> int:
        """The size of all its tensors."""
        return sum(text.nbytes for text in self._texts.values())

    def __contains__(self, tokens: tuple[int, ...]) -> bool:
        return tokens in self._texts

    def estimate(self, reading: Reading) -> Estimate | None:
        """Returns the estimate for `reading`; None if its text is new, or fails the entropy test."""
        text = self._texts.get(reading.tokens)
        if text is None:
            return None
        self._texts.move_to_end(reading.tokens)
        if reading.context == text.first.context or not self._settings.offsets:
            return Estimate(text.base)
        offset = text.offsets.get(reading.reader)
        if offset and offset.context == reading.context:
            whole = next(iter(text.base.values())).new_ones(len(reading.tokens), 2)
            return Estimate(text.base, [offset.kv], [whole])
        return self._from_anchors(text, reading.reader)

    def record(self, reading: Reading, kv: Kv) -> None:
        """Keeps the computed `kv` of `reading`: as the base of a new text, or else as an offset."""
        text = self._texts.get(reading.tokens)
        if text is None:
            if hash(reading.tokens) in self._dropped:
                self._warn("a text was dropped before it was read again")
            text = self._texts[reading.tokens] = StoredText(reading, kv)
        elif self._settings.offsets:
            if not text.offsets:
                self.anchors.append(text)
            offset = {layer: kv[layer] - text.base[layer] for layer in kv}
            text.offsets[reading.reader] = Offset(offset, reading.context)
            self._trim_anchors(text)
        self._trim_texts()

    def _from_anchors(self, text: StoredText, reader: Reader) -> Estimate | None:
        anchors = [
            anchor
            for anchor in self._pool_of(text)
            if reader in anchor.offsets and len(anchor.first.tokens) >= len(text.first.tokens)
        ]
        if len(anchors) < 2:
            return None
        for anchor in anchors:
            if anchor not in text.distances:  # they are the same for all readers
                text.distances[anchor] = distance(text.base, anchor.base)
        distances = [text.distances[anchor] for anchor in anchors]
        self._trim_texts()
        weights = anchor_weights([gap.total for gap in distances])
        if not is_shareable(weights, self._settings.gamma):
            return None
        offsets = [anchor.offsets[reader].kv for anchor in anchors]
        used = [anchors[number] for number in heaviest(weights)]
        return Estimate(text.base, offsets, token_weights(distances).unbind(), used)

    def _pool_of(self, text: StoredText) -> list[StoredText]:
        return [anchor for anchor in self.anchors if anchor.first.reader == text.first.reader]

    def _trim_anchors(self, newest: StoredText) -> None:
        """Drops anchors down to their limits. The `newest` goes last: it had no time to be used."""
        pool = self._pool_of(newest)
        if len(pool) > self._settings.anchors:
            self._drop(_least_used(pool, newest))
        while sum(anchor.nbytes for anchor in self.anchors) > self._max_bytes // 2:
            if len(self.anchors) <= 2:
                self._warn("half of it holds fewer than two anchors")
            if len(self.anchors) == 1:
                self.anchors.pop().offsets.clear()
            else:
                self._drop(_least_used(self.anchors, newest))

    def _trim_texts(self) -> None:
        excess = self.nbytes - self._max_bytes
        anchors_last = sorted(self._texts.values(), key=lambda text: bool(text.offsets))
        for text in anchors_last:
            if excess <= 0:
                return
            excess -= text.nbytes
            self._dropped.append(hash(text.first.tokens))
            self._drop(text)

    def _drop(self, text: StoredText) -> None:
        del self._texts[text.first.tokens]
        if text.offsets:
            self.anchors.remove(text)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            log.warning(
                "kvcomm.max_bytes: %s, so less is reused. Raise it, or play fewer episodes at a "
                "time with sampling.max_episodes.",
                reason,
            )
        self._warned = True


def _least_used(anchors: Sequence[StoredText], spared: StoredText) -> StoredText:
    others = [anchor for anchor in anchors if anchor is not spared]
    return min(others[:_OLDEST], key=lambda anchor: anchor.uses)
