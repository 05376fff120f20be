import asyncio
import json
import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny_models import FAMILIES, ids_of, largest_gap, load_runtime, mixed_requests, sample_all, scramble
from transformers import TopKLogitsWarper, TopPLogitsWarper

from marl_llm.errors import TrainingError
from marl_llm.model.packed import PackedModel
from marl_llm.model.trie import ScoredSequence
from marl_llm.policies.model_info import ModelInfo
from marl_llm.sampling.native.draw import TokenDraw
from marl_llm.sampling.native.sampler import PolicyVersion, SequenceState
from marl_llm.types import Request, SamplingParams, TokenCount

PROMPT = (1, 40, 41, 42)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tuned_sampler_writes_what_the_plain_one_does(tiny, family):
    requests, plain = mixed_requests(1), load_runtime(tiny(family), packed=False)
    expected, results = sample_all(plain, requests), sample_all(load_runtime(tiny(family)), requests)
    assert ids_of(results) == ids_of(expected)
    endings = (
        {"length"} if family in ("gemma3", "gpt_oss") else {"stop", "length"}
    )  # those write no stop string
    assert {c.stop_reason for completions in results for c in completions} >= endings
    assert largest_gap(plain, requests, results) < 1e-4
    assert largest_gap(plain, requests[:4], expected[:4]) < 1e-4


@pytest.mark.parametrize(
    "limits", [{"max_rows": 3}, {"max_rows": 16}, {"cache_tokens": 1}, {"cache_tokens": 700}]
)
def test_tight_budgets_change_no_reply(tiny, limits):
    requests = mixed_requests(1)
    tight = load_runtime(tiny(), sampling=limits, train__token_budget=32)
    assert ids_of(sample_all(tight, requests)) == ids_of(sample_all(load_runtime(tiny()), requests))


def test_requests_may_arrive_while_others_decode(tiny):
    requests, runtime = mixed_requests(2), load_runtime(tiny())

    async def late(number, request):
        for _ in range(2 * number):
            await asyncio.sleep(0)
        return await runtime.sampler.sample(request)

    async def staggered():
        return await asyncio.gather(*(late(*each) for each in enumerate(requests)))

    assert ids_of(asyncio.run(staggered())) == ids_of(sample_all(load_runtime(tiny()), requests))


@pytest.mark.parametrize("temperature", [0.05, 0.7, 5.0])
def test_the_learner_agrees_at_any_temperature(tiny, temperature):
    runtime = load_runtime(tiny())
    requests = [
        Request("a", tuple(range(3, 3 + size)), (1, 2, 3), 12, SamplingParams(temperature))
        for size in (3, 20)
    ]
    assert largest_gap(runtime, requests, sample_all(runtime, requests)) < 1e-3


def test_tokens_follow_the_models_distribution(tiny):
    draws, plain = 3000, load_runtime(tiny(), packed=False).pool.scorers["a"]
    (completions,) = sample_all(
        load_runtime(tiny()), [Request("a", PROMPT, tuple(range(draws)), 1, SamplingParams(0.5))]
    )
    counts = Counter(completion.token_ids[0] for completion in completions)
    with torch.no_grad():
        expected = (
            draws
            * plain.score("a", [ScoredSequence((*PROMPT, t), (4,), 0.5) for t in range(260)]).logprobs.exp()
        )
    common = [token for token in range(260) if expected[token] > 5]
    chi_square = sum((counts[token] - expected[token]) ** 2 / expected[token] for token in common)
    assert len(common) > 20
    assert chi_square < len(common) + 4 * (2 * len(common)) ** 0.5


def test_seeds_decide_the_replies(tiny):
    runtime, request = (
        load_runtime(tiny()),
        Request("a", PROMPT, tuple(range(8)), 32, SamplingParams(ignore_eos=True)),
    )
    first, again, other = ids_of(sample_all(runtime, [request, request, replace(request, seeds=(8,))]))
    assert len(set(first)) == 8
    assert first == again
    assert other[0] not in first


def test_a_new_version_never_reads_the_old_ones_cache(tiny):
    runtime, requests = load_runtime(tiny()), [Request("a", tuple(range(3, 80)), (1, 2), 4)]
    before = sample_all(runtime, requests)
    scramble(runtime, seed=1, version=7)
    after = sample_all(runtime, requests)
    assert (before[0][0].version, after[0][0].version) == (0, 7)
    assert largest_gap(runtime, requests, after) < 1e-4 < largest_gap(runtime, requests, before)


def test_prefixes_and_equal_replies_are_computed_once(tiny):
    runtime, stem = load_runtime(tiny()), tuple(range(3, 53))
    greedy = Request("a", (*stem, 60), (1, 2, 3, 4), 3, SamplingParams(temperature=0, ignore_eos=True))
    sample_all(runtime, [greedy, replace(greedy, prompt_ids=(*stem, 61)), replace(greedy, policy="b")])
    sample_all(runtime, [replace(greedy, prompt_ids=(*stem, 60, 62))])  # a later turn
    assert runtime.sampler.counts() == {
        "a": TokenCount(computed=50 + 3 + 3 * 2, represented=4 * (53 + 53 + 54)),
        "b": TokenCount(computed=51 + 2, represented=4 * 53),
    }


def with_generation_config(model, folder, **settings):
    shutil.copytree(model, folder)
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    return str(folder)


@pytest.mark.parametrize("packed", [True, False])
def test_a_checkpoints_sampling_defaults_do_not_leak_in(tiny, tmp_path, packed):
    opinionated = with_generation_config(
        tiny(), tmp_path / "m", do_sample=True, top_k=1, repetition_penalty=5.0
    )
    requests = [Request("a", tuple(range(3, 200)), (1, 2, 3), 10)]
    results = [sample_all(load_runtime(model, packed), requests) for model in (tiny(), opinionated)]
    assert ids_of(results[0]) == ids_of(results[1])


def test_every_way_to_stop(tiny, tmp_path):
    backbone = (
        load_runtime(with_generation_config(tiny(), tmp_path / "m", eos_token_id=[2, 7]))
        .pool.scorers["a"]
        .backbone
    )

    def write(tokens, **settings):
        reply = SequenceState(
            Request("a", PROMPT, (0,), 4, SamplingParams(**settings)),
            PolicyVersion("a", 0, {}),
            0,
            backbone.info,
        )
        for token in tokens:
            if not reply.stop_reason:
                reply.append(token, -1.0)
        done = reply.completion()
        return list(done.token_ids), done.stop_reason, done.text

    x, y, z = backbone.info.tokenizer.convert_tokens_to_ids(list("xyz"))
    assert write([x, 7, 2, 2]) == ([x, 7], "eos", "x")
    assert write([x, 2, 2, 2]) == ([x, 2], "eos", "x")
    assert write([x, y, x, y, x]) == ([x, y, x, y], "length", "xyxy")
    assert write([x, y, z, x], stop=("yz",)) == ([x, y, z], "stop", "x")
    assert write([x, 2, y, z], ignore_eos=True) == ([x, 2, y, z], "length", "xyz")


def test_out_of_memory_shrinks_the_batch_and_changes_no_reply(tiny, monkeypatch, caplog):
    requests, run = mixed_requests(3), PackedModel.run
    expected = sample_all(load_runtime(tiny()), requests)

    def cramped(self, tokens, positions, attend, *rest):
        if self.budget.rows > 32 and "Decoder" in repr(attend):
            raise torch.OutOfMemoryError
        return run(self, tokens, positions, attend, *rest)

    monkeypatch.setattr(PackedModel, "run", cramped)
    assert ids_of(sample_all(load_runtime(tiny()), requests)) == ids_of(expected)
    assert caplog.text.count("Out of memory") == 2


def test_publishing_leaves_a_bfloat16_base_as_it_was(tiny):
    runtime = load_runtime(tiny(), model__dtype="bfloat16")
    model = runtime.pool.scorers["a"].backbone.model
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for version in range(100):
        runtime.publish(version)
    requests = [Request("a", PROMPT, (1, 2), 6)]
    assert largest_gap(runtime, requests, sample_all(runtime, requests)) < 0.1
    for name, parameter in model.named_parameters():
        assert parameter.dtype == (torch.float32 if "lora" in name else torch.bfloat16)
        assert torch.equal(parameter, before[name])


@pytest.mark.parametrize("words", [256, 260])
def test_logits_that_are_not_finite_stop_the_run(words):
    draw = TokenDraw([[SequenceState(Request("a", (1,), (), 9), None, 0, SimpleNamespace(eos_ids=()))]])
    with pytest.raises(TrainingError, match="not finite"):
        draw.append_from(torch.full((1, words), torch.nan))


@pytest.mark.parametrize("settings", [{"temperature": 1e-40}, {"temperature": 1e-300}, {"top_p": 1e-60}])
def test_a_setting_below_the_range_of_float32_takes_the_likeliest_token(settings):
    reply = SequenceState(
        Request("a", (1,), (), 9, SamplingParams(**settings)), None, 0, SimpleNamespace(eos_ids=())
    )
    TokenDraw([[reply]]).append_from(torch.tensor([[-30.0, 29.0, 30.0, 0.0]]))
    assert (reply.token_ids, reply.logprobs) == ([2], [0.0])


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (None, 0.7), (9, 0.4), (10**6, 0.01)])
def test_top_k_and_top_p_leave_the_distribution_that_transformers_leaves(top_k, top_p):
    logits = 2 * torch.randn(2, 40, generator=torch.Generator().manual_seed(0))
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 40)(None, logits / 0.8))
    expected = [warped[0].log_softmax(-1), (logits[1] / 0.8).log_softmax(-1)]
    requests = [
        Request("a", (1,), (), 9, SamplingParams(0.8, top_p=top_p, top_k=top_k)),
        Request("a", (1,), (), 9, SamplingParams(0.8)),
    ]
    model = SimpleNamespace(eos_ids=())
    rows = [[SequenceState(request, None, seed, model) for seed in range(300)] for request in requests]
    TokenDraw(rows).append_from(logits)
    for row, logprobs in zip(rows, expected, strict=True):
        drawn = [reply.token_ids[0] for reply in row]
        assert [reply.logprobs[0] for reply in row] == pytest.approx(logprobs[drawn].tolist(), abs=1e-5)
    assert {reply.token_ids[0] for reply in rows[0]} == set(
        expected[0].isfinite().nonzero().flatten().tolist()
    )


@pytest.mark.parametrize("stop", ["ab", "b", "a ", "\n\n", "é", "é!", "日本"])
def test_a_reply_stops_at_the_first_token_that_completes_a_stop_string(tiny, stop):
    model, rng = ModelInfo.load(tiny()), random.Random(0)
    text = "".join(rng.choices(["a", "b", " ", "\n", "é", "!", "日", "本"], k=200)) + stop
    ids = model.tokenizer.encode(text, add_special_tokens=False)
    reply = SequenceState(Request("a", (1,), (), 9999, SamplingParams(stop=(stop,))), None, 0, model)
    while not reply.stop_reason:
        reply.append(ids[len(reply.token_ids)], 0.0)
    assert stop in model.tokenizer.decode(reply.token_ids)
    assert stop not in model.tokenizer.decode(reply.token_ids[:-1])
