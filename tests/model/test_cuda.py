"""The oracle checks on a GPU. Most also run on the CPU, so that the tests themselves are known to work."""

import gc
import weakref
from importlib.util import find_spec
from itertools import product

import pytest
import torch
from finished_runs import assert_same_gradients, learned
from tiny_models import flat_gradient, ids_of, largest_gap, load_runtime, random_tree, sample_all, scramble

from marl_llm import evaluate, load_config, train
from marl_llm.model import hardware
from marl_llm.model.attention import LayerShape, fitting_tiles
from marl_llm.model.loading import Footprint
from marl_llm.model.trie import ScoredSequence
from marl_llm.sampling.native import decode
from marl_llm.sampling.native.decode import Decoder
from marl_llm.types import Request, SamplingParams

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
slow_on_a_cpu = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_gpu)]
)
in_each_format = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.08)])

FAMILIES = "llama", "gpt2", "gemma2", "qwen3_moe", "gpt_oss", "qwen3_5_text", "lfm2"
WIDE = {"hidden_size": 64, "head_dim": 32}  # FlexAttention takes no head under 16


@pytest.fixture(autouse=True)
def no_fast_path_gives_way(caplog):
    """They would give the right results all the same, so no other assertion would notice."""
    decode.recorder.cache_clear()
    fitting_tiles.cache_clear()
    yield
    said = [record.getMessage() for record in caplog.get_records("call") if record.name == "marl_llm"]
    assert [line for line in said if "unusable here" in line or "slower" in line] == []


@pytest.fixture
def quick(quick, tiny):
    quick["model"]["name"] = tiny("qwen3", **WIDE)
    return quick


def uneven_requests():
    return [
        Request(policy, tuple(range(3, size)), (1, 2, 3), size, SamplingParams(ignore_eos=True))
        for policy in "ab"
        for size in (40, 150)
    ]


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [LayerShape(16, 8, 128), LayerShape(8, 2, 64, 128, 50.0, True)])
def test_the_block_sparse_kernel_compiles_and_agrees(dtype, shape):
    assert fitting_tiles(torch.device("cuda"), dtype, shape) is not None


@on_each_device
@in_each_format
@pytest.mark.parametrize("budget", [4096, 50])
def test_packed_equals_plain(tiny, device, dtype, tolerance, budget):
    sequences, results = random_tree(1, count=20), []
    for packed in (True, False):
        runtime = load_runtime(
            tiny("qwen3", **WIDE),
            packed,
            model__device=device,
            model__dtype=dtype,
            train__token_budget=budget,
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
    runtime = load_runtime(tiny("qwen3", **WIDE), model__device=device, model__dtype=dtype)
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
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.3)])
def test_decode_steps_are_replayed_as_cuda_graphs_that_outlast_a_rollout(tiny, monkeypatch, dtype, tolerance):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    runtime = load_runtime(tiny("qwen3", **WIDE), model__device="cuda", model__dtype=dtype)
    requests, used = uneven_requests(), []
    for version in range(4):
        scramble(runtime, version, version)
        replays.clear()
        assert largest_gap(runtime, requests, sample_all(runtime, requests)) < tolerance
        runtime.sampler.release()
        used.append(set(replays))
    assert len(replays) >= 150 and used[0] <= used[3]


@needs_gpu
def test_launching_a_decode_step_never_waits_for_the_device(tiny, monkeypatch):
    runtime, launch = load_runtime(tiny("qwen3", **WIDE), model__device="cuda"), Decoder.launch
    for _ in range(4):  # until every shape has a graph that was checked
        expected = sample_all(runtime, uneven_requests())
        runtime.sampler.release()

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Decoder, "launch", strict)
    assert ids_of(sample_all(runtime, uneven_requests())) == ids_of(expected)


@needs_gpu
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *product(FAMILIES, ["float32", "bfloat16"]),
        ("gemma4_text", "float32"),  # in bfloat16 this random one's stock gradient is off by 14% to 57%
    ],
)
def test_a_family_samples_and_learns_like_the_plain_path_on_a_cpu(tiny, family, dtype):
    sizes = {"hidden_size": 64, "initializer_range": 0.05}
    model = tiny(family, **sizes | ({"head_dim": 16, "global_head_dim": 32} if "gemma4" in family else {}))
    packed = load_runtime(model, model__device="cuda", model__dtype=dtype)
    plain, requests = load_runtime(model, packed=False), uneven_requests()
    in_logprobs, in_gradient = {"float32": (1e-3, 1e-4), "bfloat16": (0.3, 0.04)}[dtype]
    assert largest_gap(plain, requests, sample_all(packed, requests)) < in_logprobs
    gradients = []
    for runtime in packed, plain:
        runtime.pool.scorers["b"].score("b", random_tree(1, count=20)).logprobs.sum().backward()
        gradients.append(flat_gradient(runtime, "b").cpu())
    assert (gradients[0] - gradients[1]).norm() < in_gradient * gradients[1].norm()


@slow_on_a_cpu
@pytest.mark.parametrize(
    "settings",
    [
        {"train.max_staleness": 1},
        {"train.max_staleness": 1, "train.full": True, "train.lr": 1e-4},
        {"train.full": True, "train.lr": 1e-4},
        {"model.quantize": "nf4"},
        {"model.quantize": "int8"},
        {"eval.top_p": 0.9, "eval.temperature": 1.0, "eval.every": 2},
    ],
    ids=lambda settings: ",".join(f"{key}={value}" for key, value in settings.items()),
)
def test_a_run_learns_with(quick, tmp_path, device, settings):
    if "model.quantize" in settings and not find_spec("bitsandbytes"):
        pytest.skip("needs the extra quantize")
    common = {"model.device": device, "model.dtype": "bfloat16", "train.steps": 4, "train.lr": 1e-3}
    run = train(quick, common | {"sampling.max_new_tokens": 12} | settings, out=tmp_path)
    assert run.metrics["policy/first/grad_norm"].min() > 0 and run.metrics["logprob_gap"].max() < 0.1


@slow_on_a_cpu
def test_a_team_learns_from_pictures(quick, seeing, tmp_path, device):
    quick["model"] = {"name": seeing(), "device": device, "image_args": {"do_image_splitting": False}}
    quick["env"] |= {"id": "toy_pictures:Looking", "args": {"turns": 1}}
    run = train(quick, {"train.token_budget": 128}, out=tmp_path)  # its heads are too thin for FlexAttention
    assert learned(run) == {"first", "second"} and run.metrics["logprob_gap"].max() < 0.05


@slow_on_a_cpu
def test_a_resumed_run_has_the_gradients_of_an_unbroken_one_but_for_rounding(quick, tmp_path, device):
    quick["model"]["device"] = device
    whole = train(quick, out=tmp_path / "whole")
    train(quick, ["train.steps=1"], out=tmp_path / "run")
    assert_same_gradients(train(quick, out=tmp_path / "run", resume=True), whole, step=2, tolerance=1e-2)


@needs_gpu
def test_the_cache_takes_what_its_replies_need_and_not_its_budget(tiny):
    runtime = load_runtime(tiny("qwen3", **WIDE), model__device="cuda", sampling__cache_tokens=10**7)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sample_all(runtime, uneven_requests())
    assert torch.cuda.max_memory_allocated() - before < 2e8  # the budget is 10 GB


@on_each_device
def test_whole_weights_stay_in_float32_and_multiply_in_bfloat16(tiny, device):
    model, sequences, results, formats = tiny(**WIDE), random_tree(1), [], set()
    for dtype in ("float32", "bfloat16"):
        runtime = load_runtime(model, roles="a", train__full=True, model__device=device, model__dtype=dtype)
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


def test_an_earlier_model_is_freed_before_the_next_one_loads(tiny, monkeypatch):
    monkeypatch.setattr("marl_llm.model.pool._SHORT_OF_MEMORY", ("cpu",))
    gc.disable()
    try:
        earlier = weakref.ref(load_runtime(tiny()).pool.scorers["a"].backbone.model)
        load_runtime(tiny())
        assert earlier() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_takes_bfloat16_only_where_it_is_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0) if native else (7, 5))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native})
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: True)
    assert [hardware.choose_dtype("auto", torch.device(name)) for name in ("cpu", "cuda")] == [expected] * 2


@pytest.mark.parametrize(("status", "visible", "warns"), [(0, "0", True), (0, "", False), (9, "0", False)])
def test_a_gpu_that_torch_cannot_use_is_named(tmp_path, monkeypatch, caplog, status, visible, warns):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {status}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    hardware._warn_of_unused_gpu.cache_clear()
    assert hardware.choose_device("auto").type == "cpu"
    assert ("has an NVIDIA GPU" in caplog.text) == warns


def test_a_gpu_budget_fits_the_free_memory():
    footprint = Footprint(cache_per_token=10**5, activations_per_token=10**6)
    budget = hardware.Budget.plan(load_config({}), footprint, torch.device("cuda"), free=10**10, models=2)
    assert (budget.train_tokens, budget.cache_tokens) == (6000, 30_000)
