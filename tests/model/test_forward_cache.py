"""The learner's reuse of the sampler's forward pass, against computing it again."""

import pytest
import torch
from tiny_models import flat_gradient, load_runtime, mixed_requests, sample_all, scramble_weights

from marl_llm import train
from marl_llm.model.trie import ScoredSequence


def sampled(runtime, tokens):
    runtime.pool.scorers["a"].keep_forward_passes({"a", "b"}, tokens)
    requests = mixed_requests(4)
    return [
        ScoredSequence(ids, tuple(range(len(request.prompt_ids), len(ids))))
        for request, completions in zip(requests, sample_all(runtime, requests), strict=True)
        for ids in (request.prompt_ids + completion.token_ids for completion in completions)
        if request.policy == "a"
    ]


def scored(runtime, sequences):
    scores = runtime.pool.scorers["a"].score("a", sequences)
    scores.logprobs.sum().backward()
    return scores, flat_gradient(runtime, "a")


@pytest.mark.parametrize(
    ("family", "capacity"),
    [*((family, 4096) for family in ("gpt2", "qwen2", "gemma2", "gpt_oss")), ("llama", 300)],
)
def test_reuse_gives_the_plain_paths_logprobs_and_gradient(tiny, family, capacity):
    runtime = load_runtime(tiny(family))
    sequences = sampled(runtime, capacity)
    (scores, gradient), (expected, wanted) = (
        scored(each, sequences) for each in (runtime, load_runtime(tiny(family), packed=False))
    )
    assert scores.reused > 0 and (scores.reused == scores.computed) == (capacity == 4096)
    torch.testing.assert_close(scores.logprobs, expected.logprobs, atol=1e-4, rtol=0)
    assert (gradient - wanted).norm() < 1e-4 * wanted.norm()


def test_nothing_is_reused_under_other_weights(tiny):
    runtime = load_runtime(tiny())
    sequences = sampled(runtime, 4096)
    assert runtime.pool.scorers["a"].score(None, sequences).reused == 0
    scramble_weights(runtime.pool, seed=1)
    assert scored(runtime, sequences)[0].reused == 0


@pytest.mark.parametrize(("staleness", "share"), [(0, 1), (1, 0)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_reuses_only_what_it_sampled_with_the_same_weights(quick, tmp_path, dtype, staleness, share):
    metrics = train(quick, {"train.max_staleness": staleness, "model.dtype": dtype}, out=tmp_path).metrics
    reused, computed = (
        metrics[f"policy/first/learner_tokens_{kind}"].sum() for kind in ("reused", "computed")
    )
    assert computed > 0 and reused == share * computed
