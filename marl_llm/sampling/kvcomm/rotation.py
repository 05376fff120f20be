"""Moves keys to other positions, by the rotation that RoPE gives those positions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from marl_llm.model.attention import BlockAttention, Weighting
from marl_llm.model.packed import PackedModel
from marl_llm.model.trie import Trie

_TRIAL_TOKENS = (5, 9, 14, 7, 21, 11, 6, 18, 8, 23, 12)
_TRIAL_SHIFT = 1000
_EXACT, _ROUNDED = 2e-3, 0.1  # the error of a moved key, relative to its norm


@dataclass(frozen=True, eq=False)
class Rope:
    """How a layer rotates its keys: pair j of their first numbers, by `position * frequencies[j]`."""

    frequencies: Tensor  # empty in a layer without positions
    interleaved: bool = False  # a pair's numbers are adjacent, and not one in each half

    def moved(self, keys: Tensor, shift: int) -> Tensor:
        """Returns `keys` [..., dim] as they would be `shift` positions later, in float32."""
        count = len(self.frequencies)
        first = torch.arange(count) * (2 if self.interleaved else 1)
        second = first + (1 if self.interleaved else count)
        angles = self.frequencies.double() * shift
        # All keys turn by the same angles, so one product moves them.
        matrix = torch.eye(keys.shape[-1])
        matrix[first, first] = matrix[second, second] = angles.cos().float()
        matrix[first, second] = angles.sin().float()
        matrix[second, first] = -matrix[first, second]
        return (keys.flatten(0, -2).float() @ matrix.to(keys.device)).view(keys.shape)


@torch.no_grad()
def find_ropes(model: PackedModel) -> dict[int, Rope] | str:
    """Returns the rotation of each attention layer; or else the reason why the keys cannot be moved.

    It runs a few tokens at two positions, and takes the rotation that turns the first keys into the second.
    """
    buffers = model.backbone.decoder.named_buffers()
    frequencies = [buffer.float().cpu() for name, buffer in buffers if name.endswith("inv_freq")]
    ropes = [Rope(torch.empty(0)), *(Rope(own, pairs) for own in frequencies for pairs in (False, True))]
    shift = min(_TRIAL_SHIFT, model.backbone.info.context - len(_TRIAL_TOKENS))
    before, after = _keys_and_values(model, 0), _keys_and_values(model, shift)
    limit = _EXACT if model.backbone.is_exact else _ROUNDED
    found = {}
    for layer, (keys, values) in before.items():
        later_keys, later_values = after[layer]
        fitting = [rope for rope in ropes if 2 * len(rope.frequencies) <= keys.shape[-1]]
        errors = {rope: _error(rope.moved(keys, shift), later_keys) for rope in fitting}
        found[layer] = min(errors, key=errors.__getitem__)
        if not max(errors[found[layer]], _error(values, later_values)) < limit:
            return f"in layer {layer}, a move does more than rotate the keys"
    return found


def _keys_and_values(model: PackedModel, start: int) -> dict[int, tuple[Tensor, Tensor]]:
    trie, found = Trie(), {}
    trie.add(_TRIAL_TOKENS)
    blocks = BlockAttention(trie.visible, len(trie))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
        found[layer] = key.float(), value.float()
        return blocks(layer, query, key, value, weighting)

    tokens, depths = torch.tensor([trie.tokens, trie.depths], device=model.backbone.device)
    model.run(tokens, depths + start, attend, lambda projection, x: projection(x, None))
    return found


def _error(got: Tensor, expected: Tensor) -> float:
    # The median, since rounding can send a token to other experts.
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).median().item()
