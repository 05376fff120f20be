"""The oracle checks on a GPU. Each also runs on the CPU, so that the tests themselves are known to work."""

import pytest
import torch
from tiny_models import flat_gradient, largest_gap, load_runtime, random_tree, sample_all

from marl_llm import evaluate, load_config, train
from marl_llm.model import hardware
from marl_llm.model.attention import LayerShape, sparse_kernel_works
from marl_llm.model.footprint import Footprint
from marl_llm.model.trie import ScoredSequence
from marl_llm.sampling.native import graphs
from marl_llm.types import Request

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
in_each_format = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.08)])


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [LayerShape(16, 8, 128), LayerShape(8, 2, 64, 128, 50.0, True)])
def test_the_block_sparse_kernel_compiles_and_agrees(dtype, shape):
    assert sparse_kernel_works(torch.device("cuda"), dtype, shape)


@on_each_device
@in_each_format
@pytest.mark.parametrize("budget", [4096, 50])
def test_packed_equals_plain(tiny, device, dtype, tolerance, budget):
    sequences, results = random_tree(1, count=20), []
    for packed in (True, False):
        runtime = load_runtime(
            tiny("qwen3"), packed, model__device=device, model__dtype=dtype, train__token_budget=budget
        )
        logprobs = runtime.pool.scorers["b"].score("b", sequences).logprobs
        logprobs.sum().backward()
        results.append((logprobs, flat_gradient(runtime, "b")))
    for got, expected in zip(*results, strict=True):
        assert got.dtype == torch.float32
        assert (got - expected).norm() < tolerance * (expected - expected.mean()).norm()


@on_each_device
@in_each_format
def test_the_sampler_agrees_with_the_learner(tiny, device, dtype, tolerance):
    runtime = load_runtime(tiny("qwen3"), model__device=device, model__dtype=dtype)
    requests = [Request(policy, tuple(range(3, size)), (1, 2, 3), 9) for policy in "ab" for size in (9, 200)]
    for request, completions in zip(requests, sample_all(runtime, requests), strict=True):
        for completion in completions:
            ids = request.prompt_ids + completion.token_ids
            sequence = ScoredSequence(ids, tuple(range(len(request.prompt_ids), len(ids))))
            scored = runtime.pool.scorers[request.policy].score(request.policy, [sequence]).logprobs
            assert (scored.cpu() - torch.tensor(completion.logprobs)).abs().mean() < tolerance


@on_each_device
@pytest.mark.parametrize("name", ["at_grpo", "marft_token"])
def test_a_bfloat16_run_trains_resumes_and_evaluates(quick, tmp_path, device, name):
    overrides = {
        "model.device": device,
        "model.dtype": "bfloat16",
        "algorithm.name": name,
        "algorithm.kl": 0.1,
    }
    train(quick, overrides, out=tmp_path)
    run = train(quick, overrides | {"train.steps": 3}, out=tmp_path, resume=True)
    assert run.metrics["logprob_gap"].max() < 0.05
    assert run.metrics["policy/first/kl"].iloc[-1] > 0
    assert evaluate(run)["episodes"] == 6


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("bfloat16", 0.3)])
def test_decode_steps_are_replayed_as_cuda_graphs(tiny, monkeypatch, dtype, tolerance):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    graphs.recorder.cache_clear()
    runtime = load_runtime(tiny("qwen3", head_dim=64), model__device="cuda", model__dtype=dtype)
    requests = [
        Request(policy, tuple(range(3, size)), (1, 2, 3), size, ignore_eos=True)
        for policy in "ab"
        for size in (40, 150)
    ]
    results = sample_all(runtime, requests)
    assert graphs.recorder(runtime.pool.device).works and len(replays) > 130
    assert largest_gap(runtime, requests, results) < tolerance


@on_each_device
def test_whole_weights_stay_in_float32_and_multiply_in_bfloat16(tiny, device):
    sequences, results, formats = random_tree(1), [], set()
    for dtype in ("float32", "bfloat16"):
        runtime = load_runtime(tiny(), roles="a", train__full=True, model__device=device, model__dtype=dtype)
        scorer = runtime.pool.scorers["a"]
        layer = scorer.backbone.model.get_submodule("model.layers.0.mlp.up_proj")
        layer.register_forward_hook(lambda layer, _, output: formats.add((layer.weight.dtype, output.dtype)))
        scorer.score("a", sequences).logprobs.sum().backward()
        results.append(flat_gradient(runtime, "a"))
    assert formats == {(torch.float32, torch.float32), (torch.float32, torch.bfloat16)}
    assert (results[1] - results[0]).norm() < 0.08 * results[0].norm()


@needs_gpu
def test_real_out_of_memory_is_survived(quick, tiny, tmp_path, caplog):
    wide = tiny(hidden_size=256, intermediate_size=16_384, num_hidden_layers=4)
    settings = {"model.name": wide, "model.device": "cuda", "train.token_budget": 65_536, "train.steps": 1}
    work = {
        "sampling": {"max_new_tokens": 64, "ignore_eos": True, "cache_tokens": 20_000},
        "train.episodes_per_step": 16,
    }
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        run = train(quick, settings | work, out=tmp_path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "train.token_budget=" in caplog.text
    assert run.metrics["policy/first/grad_norm"][0] > 0


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_takes_bfloat16_only_where_it_is_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0) if native else (7, 5))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native})
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: True)
    assert [hardware.choose_dtype("auto", torch.device(name)) for name in ("cpu", "cuda")] == [expected] * 2


def test_a_gpu_budget_fits_the_free_memory():
    footprint = Footprint(cache_per_token=10**5, activations_per_token=10**6)
    budget = hardware.Budget.plan(load_config({}), footprint, torch.device("cuda"), free=10**10, models=2)
    assert (budget.train_tokens, budget.cache_tokens) == (6000, 30_000)
