"""A model's frozen vision tower, which encodes each picture once for all policies."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from marl_llm.model.head import NEVER
from marl_llm.policies.picture_processor import PictureProcessor
from marl_llm.types import Picture, PictureToken

CACHE_BYTES = 2**30


def has_pictures(sequences: Iterable[Sequence[int]]) -> bool:
    """Whether any of the `sequences` of ids holds a picture."""
    return any(min(ids) < 0 for ids in sequences)


class _Encoded(NamedTuple):
    """What the decoder needs of one picture."""

    kind: type[ModelOutput]
    features: Any  # the tower's `pooler_output`: one tensor, or one for each tile
    deepstack: Sequence[Sequence[Tensor]] | None  # what Qwen3-VL adds to its first layers
    grid: Tensor | None  # from which Qwen-VL's positions follow
    rows: Tensor  # `features` as [tokens, hidden]

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes * (2 + len(self.deepstack or ()))


class Vision:
    """Encodes pictures with the tower of `model`, and keeps the most recently used results.

    It also makes the model give the placeholder no probability: a reply cannot hold a picture.
    """

    def __init__(self, model: Any, processor: PictureProcessor) -> None:
        self.processor = processor
        self.encoded = 0  # pictures that went through the tower
        self._model = model.base_model
        self._cache: OrderedDict[str, _Encoded] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        head = model.get_output_embeddings()
        if processor.placeholder < len(head.weight):
            bias = torch.zeros(len(head.weight), dtype=head.weight.dtype, device=head.weight.device)
            bias[processor.placeholder] = NEVER
            del head.bias
            head.register_buffer("bias", bias, persistent=False)

    def embeddings(self, decoder: Any, ids: Tensor, tokens: Sequence[PictureToken]) -> Tensor:
        """Returns what `decoder` reads for `ids`, of which the negative ones are these `tokens`."""
        pictures = {token.picture for token in tokens}
        encoded = {picture: self._encode(picture).rows for picture in pictures}
        rows = torch.stack([encoded[token.picture][token.index] for token in tokens])
        embedded = decoder.get_input_embeddings()(ids.clamp(min=0))
        return embedded.masked_scatter((ids < 0)[..., None], rows.to(embedded.dtype))

    def arguments(self, sequences: Sequence[Sequence[int]], ids: Tensor) -> dict[str, Any]:
        """Returns the stock model's arguments for `sequences`, which `ids` holds padded."""
        pictures = [picture for sequence in sequences for picture in PictureToken.pictures(sequence)]
        encoded = [self._encode(picture) for picture in pictures]
        is_picture = ids < 0
        arguments: dict[str, Any] = {
            "input_ids": ids.masked_fill(is_picture, self.processor.placeholder),
            "mm_encoder_outputs": {"image": _as_one_output(encoded)},
        }
        parameters = inspect.signature(self._model.forward).parameters
        for name in ("token_type_ids", "mm_token_type_ids"):
            if name in parameters:
                arguments[name] = is_picture.long()
        if grids := [picture.grid for picture in encoded if picture.grid is not None]:
            arguments["image_grid_thw"] = torch.cat(grids)
        return arguments

    def _encode(self, picture: Picture) -> _Encoded:
        with self._lock:
            if picture.digest not in self._cache:
                self._cache[picture.digest] = new = self._through_tower(picture)
                self._bytes += new.nbytes
                self.encoded += 1
                while self._bytes > CACHE_BYTES and len(self._cache) > 1:
                    self._bytes -= self._cache.popitem(last=False)[1].nbytes
            self._cache.move_to_end(picture.digest)
            return self._cache[picture.digest]

    def _through_tower(self, picture: Picture) -> _Encoded:
        """Encodes `picture` alone and without autocast, so the result depends on nothing else."""
        device = self._model.device
        parameters = inspect.signature(self._model.get_image_features).parameters
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            given = self.processor.inputs(picture)
            inputs = {name: tensor.to(device) for name, tensor in given.items() if name in parameters}
            inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
            output = self._model.get_image_features(**inputs, return_dict=True)
            rows = torch.cat([part.flatten(0, -2) for part in output.pooler_output])
        deepstack = getattr(output, "deepstack_features", None)
        return _Encoded(type(output), output.pooler_output, deepstack, inputs.get("image_grid_thw"), rows)


def _as_one_output(encoded: Sequence[_Encoded]) -> ModelOutput:
    """What the tower would have returned for all the pictures at once."""
    first = encoded[0]
    tiles = [tile for picture in encoded for tile in picture.features]
    fields = {"pooler_output": torch.stack(tiles) if isinstance(first.features, Tensor) else tiles}
    if first.deepstack is not None:
        layers = zip(*(picture.deepstack or () for picture in encoded), strict=True)
        fields["deepstack_features"] = [list(chain.from_iterable(layer)) for layer in layers]
    return first.kind(**fields)
