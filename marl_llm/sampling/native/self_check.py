"""Compares the packed path with the plain one, on a device that the tests cannot count on."""

from dataclasses import replace

import torch
from torch import Tensor

from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import Scorer
from marl_llm.model.trie import ScoredSequence
from marl_llm.sampling.native.paged_engine import packed_engine
from marl_llm.sampling.native.sequence import SequenceState, Version
from marl_llm.types import Request

_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.25}  # of a mean log-prob, and of the gradient's norm


def disagreement(model: PackedModel, policy: str) -> str | None:
    """Samples and scores a few replies of `policy` on both paths, and says how they differ, if they do."""
    try:
        sequences, sampled = _sample(model, policy)
        scored, gradient = _score(model, policy, sequences)
    except Exception as error:
        return f"{error!s:.200}"
    with model.unpacked() as plain:
        expected, expected_gradient = _score(plain, policy, sequences)
    errors = {
        "the sampler's log-probs": (sampled - expected).abs().mean(),
        "the learner's log-probs": (scored - expected).abs().mean(),
        "the gradients": (gradient - expected_gradient).norm() / expected_gradient.norm().clamp(min=1e-9),
    }
    limit = _TOLERANCE[model.backbone.compute_dtype]
    return next((f"{what} differ by {size:.2g}" for what, size in errors.items() if not size < limit), None)


def _sample(model: PackedModel, policy: str) -> tuple[list[ScoredSequence], Tensor]:
    engine = packed_engine(model)
    engine.budget = replace(model.budget, cache_tokens=1024)
    version = Version(policy, 0, model.backbone.adapter(policy))
    # They share more than a page, and end within one.
    requests = [Request(policy, (*range(3, 24), *range(end, 50)), (), 6, ignore_eos=True) for end in (30, 45)]
    replies = [
        SequenceState(one, version, seed, model.backbone.info) for one in requests for seed in range(3)
    ]
    for reply in replies:
        engine.submit(reply)
    while not all(reply.stop_reason for reply in replies):
        engine.step()
    sequences = []
    for reply in replies:
        ids = reply.request.prompt_ids + tuple(reply.token_ids)
        sequences.append(ScoredSequence(ids, tuple(range(len(reply.request.prompt_ids), len(ids)))))
    return sequences, torch.tensor([reply.logprobs for reply in replies]).flatten()


@torch.enable_grad()
def _score(scorer: Scorer, policy: str, sequences: list[ScoredSequence]) -> tuple[Tensor, Tensor]:
    logprobs = scorer.score(policy, sequences).logprobs
    trained = [own for own in scorer.backbone.parameters(policy).values() if own.requires_grad][:8]
    gradients = torch.autograd.grad(logprobs.sum(), trained) if trained else [logprobs.new_zeros(1)]
    return logprobs.detach().cpu(), torch.cat([own.flatten().cpu() for own in gradients])
