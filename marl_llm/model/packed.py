"""The packed path: a stock model run on one row of tokens, with tree attention and per-token adapters."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from marl_llm.model.attention import Attend, BlockAttention, SparseAttention, sparse_kernel_works
from marl_llm.model.backbone import Backbone
from marl_llm.model.forward_cache import ForwardCache
from marl_llm.model.fused_layers import Linear, fuse_layers
from marl_llm.model.hardware import Budget, release_freed_memory, to_device
from marl_llm.model.head import token_logprobs
from marl_llm.model.linear import Apply, Projection, project_thin, swiglu, with_gradient
from marl_llm.model.plain import PlainModel
from marl_llm.model.scorer import Scores
from marl_llm.model.trie import ScoredSequence, Trie, cut_into_packs


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query, key, value, kwargs.get("scaling")), None


AttentionInterface.register("marl_llm_tree", _attention)


class PackedModel:
    """The `Scorer` that computes each shared prefix once. Add all adapters to the backbone before it."""

    def __init__(self, backbone: Backbone, budget: Budget) -> None:
        self.backbone = backbone
        self.budget = budget
        model, config = backbone.model, backbone.model.config
        self.head: Tensor = model.get_output_embeddings().weight
        self.layers: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.key_heads: int = getattr(config, "num_key_value_heads", None) or self.heads
        self.head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self.projections: list[Projection] = []
        self.forward_cache = ForwardCache((), (), 0)
        self._apply: Apply | None = None
        self._stock_attention = config._attn_implementation
        model.set_attn_implementation("marl_llm_tree")
        fuse_layers(model, self._join)
        joined = {name for projection in self.projections for name in projection.sizes}
        for name, layer in backbone.lora_layers().items():
            if name not in joined:
                layer.forward = self._join(name)
        release_freed_memory()  # the weights as they were before they were joined

    def unpack(self) -> PlainModel:
        """Gives the backbone its stock layers back, and returns the plain path on it."""
        for module in self.backbone.model.modules():
            vars(module).pop("forward", None)
        self.backbone.model.set_attn_implementation(self._stock_attention)
        return PlainModel(self.backbone, self.budget)

    @contextmanager
    def unpacked(self) -> Iterator[PlainModel]:
        """Lends the plain path on the same weights."""
        modules = self.backbone.model.modules()
        replaced = [(module, module.forward) for module in modules if "forward" in vars(module)]
        try:
            yield self.unpack()
        finally:
            self.backbone.model.set_attn_implementation("marl_llm_tree")
            for module, forward in replaced:
                module.forward = forward

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits of a few `hidden` states, with no gradient."""
        with self.backbone.autocast():
            return project_thin(hidden, self.head)

    def keep_forward_passes(self, policies: Collection[str], tokens: int) -> None:
        """Lets the learner reuse up to so many `tokens` of what the sampler computes for `policies`."""
        # The last layer is always computed again, so that `logprob_gap` still compares two computations.
        kept = self.projections[: len(self.projections) // self.layers * (self.layers - 1)]
        self.forward_cache = ForwardCache(kept, policies, tokens)

    def run(
        self, tokens: Tensor, positions: Tensor, attend: Attend, apply: Apply, checkpointed: bool = False
    ) -> Tensor:
        """Runs the decoder, and returns each token's last hidden state: [tokens, hidden].

        Args:
            tokens: their ids.
            positions: each token's position in its own sequence.
            attend: computes each layer's attention.
            apply: computes each linear layer, with the tokens' adapters.
            checkpointed: recompute each layer in the backward pass, to save memory.
        """
        restore = partial(setattr, self, "_apply", apply)
        restore()
        with self.backbone.autocast(), self.backbone.checkpointing(checkpointed, restore):
            output = self.backbone.model.base_model(
                tokens[None], position_ids=positions[None], use_cache=False, attend=attend
            )
        return output.last_hidden_state[0]

    def split(self, sequences: Sequence[ScoredSequence]) -> list[list[int]]:
        return cut_into_packs(sequences, self.budget.train_tokens)

    def score(
        self, adapter: str | None, sequences: Sequence[ScoredSequence], with_entropy: bool = False
    ) -> Scores:
        hidden, nodes, reused = self._hidden(adapter, sequences)
        # Candidates of one prompt predict their first token from one node, which needs the head only once.
        distinct: dict[tuple[int, float], int] = {}
        temperatures = (sequence.temperature for sequence in sequences for _ in sequence.loss_positions)
        rows = [distinct.setdefault(key, len(distinct)) for key in zip(nodes, temperatures, strict=True)]
        targets = [sequence.ids[place] for sequence in sequences for place in sequence.loss_positions]

        def tensor(values: Sequence[float], dtype: type = np.int64) -> Tensor:
            return to_device(np.array(values, dtype=dtype), hidden.device)

        with self.backbone.autocast():
            logprobs, entropy = token_logprobs(
                hidden.index_select(0, tensor([node for node, _ in distinct])),
                self.head,
                tensor([temperature for _, temperature in distinct], np.float32),
                tensor(rows),
                tensor(targets),
                with_entropy,
            )
        return Scores(logprobs, entropy, len(hidden), reused)

    def features(self, sequences: Sequence[ScoredSequence]) -> Tensor:
        hidden, nodes, _ = self._hidden(None, sequences)
        return hidden[nodes]

    def _hidden(
        self, policy: str | None, sequences: Sequence[ScoredSequence]
    ) -> tuple[Tensor, list[int], int]:
        """The trie's hidden states, the node that predicts each scored token, and the tokens reused."""
        trie = Trie()
        paths = {inputs: trie.add(inputs) for inputs in sorted({sequence.inputs for sequence in sequences})}
        nodes: list[int] = []
        for sequence in sequences:
            path = paths[sequence.inputs]
            nodes += [path[place - 1] for place in sequence.loss_positions]
        device, dtype = self.backbone.device, self.backbone.compute_dtype
        attend: Attend
        if len(trie) > 128 and sparse_kernel_works(device, dtype, self.heads, self.key_heads, self.head_dim):
            attend = SparseAttention(trie, device)
        else:
            attend = BlockAttention(trie.visible, len(trie), device, dtype)
        adapter = self.backbone.adapter(policy)
        project, reused = self.forward_cache.recall(policy, adapter, trie)

        def apply(projection: Projection, x: Tensor) -> Tensor:
            return with_gradient(projection, x, projection.factors(adapter), partial(project, projection))

        tokens, positions = to_device(np.array([trie.tokens, trie.depths]), device)
        return self.run(tokens, positions, attend, apply, len(trie) > self.budget.train_tokens), nodes, reused

    def _join(self, *names: str, gated: bool = False) -> Linear:
        layers = {name: self.backbone.model.get_submodule(name) for name in names}
        if self.backbone.owner:  # its weights are trained, swapped and saved one by one
            parts = list(layers.values())
            if gated:
                return lambda x: parts[0](swiglu(x))
            return parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], -1)
        self.projections.append(Projection(layers, gated))
        return partial(self._linear, self.projections[-1])

    def _linear(self, projection: Projection, x: Tensor) -> Tensor:
        assert self._apply is not None
        return self._apply(projection, x.flatten(0, -2)).view(*x.shape[:-1], -1)
