"""The Triton kernels against plain torch: on a GPU, and elsewhere in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from paged_reference import attend_densely
from tiny_models import (
    flat_gradient,
    ids_of,
    largest_gap,
    load_runtime,
    random_tree,
    sample_all,
    tiny_tokenizer,
)
from transformers import AutoModelForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from marl_llm.model import hardware
from marl_llm.model.attention import AttentionOptions, LayerShape
from marl_llm.model.fused_layers import FusedDecoder
from marl_llm.model.trie import ScoredSequence
from marl_llm.sampling.backends import open_sampler
from marl_llm.sampling.native import decode, draw
from marl_llm.types import Request

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_triton = pytest.mark.skipif(DEVICE == "cpu" and not INTERPRETED, reason="needs a CUDA GPU")
FORMATS = {torch.float32: 1e-5} | ({} if INTERPRETED else {torch.bfloat16: 1e-2})
in_each_format = pytest.mark.parametrize(("dtype", "tolerance"), FORMATS.items(), ids=str)
SHAPES = [
    LayerShape(16, 8, 128),
    LayerShape(9, 3, 80, window=1),
    LayerShape(20, 1, 256, window=100, softcap=1.5),
    LayerShape(8, 2, 64, window=64, has_sinks=True),
    LayerShape(2, 1, 512),
]


def weighting_of(shape, dtype):
    sinks = torch.linspace(-1, 5, shape.heads, dtype=dtype, device=DEVICE) if shape.has_sinks else None
    return AttentionOptions(shape.window and 0.2, shape.window, shape.softcap, sinks)


def random_term(rows, rank, width, dtype):
    """An adapters' term as the kernels take it, and its value."""
    if not rank:
        return None, 0
    narrow, up = (torch.randn(size, dtype=dtype, device=DEVICE) / 2 for size in ((rows, rank), (rank, width)))
    mask = torch.randint_like(narrow, 2) if rank > 3 else None
    return (narrow, mask, up), (narrow if mask is None else narrow * mask).float() @ up.float()


def assert_close(got, wanted, dtype, tolerance):
    assert got.dtype == dtype and (got - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton, from the extra dev on Linux")
def test_the_kernels_pass_in_the_interpreter():
    """It must be chosen before Triton is imported, which torch may have done here."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


@needs_triton
@in_each_format
@pytest.mark.parametrize(
    ("shape", "rows"),
    [*((shape, 5) for shape in SHAPES), (LayerShape(4, 4, 8), 70)],  # so many that no row is split
    ids=str,
)
def test_paged_attention_reads_each_rows_pages_and_stores_its_token(shape, rows, dtype, tolerance):
    from marl_llm.sampling.native.paged_kernel import attend_in_pages

    torch.manual_seed(0)
    size, lengths = 64, [1300, 0, 63, 64, 129, *range(rows - 5)]
    pages = torch.randperm(rows * 21, dtype=torch.int32, device=DEVICE).view(rows, 21)
    cache = torch.full((pages.numel() * size, 2, *shape[1:3]), torch.nan, dtype=dtype, device=DEVICE)
    for own, length in zip(pages, lengths, strict=True):
        slots = (own[:, None] * size + torch.arange(size, device=DEVICE)).flatten()[:length]
        cache[slots] = torch.randn_like(cache[slots])
    counts = shape.heads, shape.key_heads, shape.key_heads
    heads = torch.randn(1, rows, sum(counts), shape.dim, dtype=dtype, device=DEVICE).transpose(1, 2)
    options = weighting_of(shape, dtype)
    inputs = size, pages, torch.tensor(lengths, device=DEVICE), *heads.split(counts, 1), options
    expected = attend_densely(expected_cache := cache.clone(), *inputs)
    output = attend_in_pages(torch.tensor([cache.data_ptr()], device=DEVICE), *inputs)
    assert ((output - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all()
    torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)


@needs_triton
@in_each_format
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_prefill_attends_to_each_runs_own_slots(shape, dtype, tolerance):
    from marl_llm.sampling.native.paged_kernel import attend_to_slots

    torch.manual_seed(0)
    cache = torch.randn(400, 2, *shape[1:3], dtype=dtype, device=DEVICE)
    cache[0] = torch.nan
    slots = 1 + torch.randperm(399, dtype=torch.int32, device=DEVICE)
    runs = [[0, 1, 0, 0], [1, 70, 0, 5], [71, 9, 150, 100]]
    query = torch.randn(1, 80, shape.heads, shape.dim, dtype=dtype, device=DEVICE).transpose(1, 2)
    options, expected = weighting_of(shape, dtype), []
    for first, length, position, offset in runs:
        positions = position + torch.arange(length, device=DEVICE)
        key, value = cache[slots[offset + positions]][None].permute(2, 0, 3, 1, 4)
        inputs = slots[offset:].expand(length, -1), positions, query[:, :, first : first + length], key, value
        expected.append(attend_densely(cache, 1, *inputs, options))
    output = attend_to_slots(cache, slots, slots.new_tensor(runs), 70, query, options)
    expected = torch.cat(expected, 1)
    assert ((output - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all()


@needs_triton
@in_each_format
@pytest.mark.parametrize(("rows", "width", "rank"), [(3, 7, 0), (600, 128, 3), (20, 1500, 100)])
def test_swiglu_and_its_gradient(rows, width, rank, dtype, tolerance):
    from marl_llm.model.layer_kernels import swiglu, swiglu_backward

    def plain(both):
        return torch.nn.functional.silu(both[:, :width]) * both[:, width:]

    torch.manual_seed(0)
    both = torch.randn(rows, 2 * width, dtype=dtype, device=DEVICE, requires_grad=True)
    term, added = random_term(rows, rank, 2 * width, dtype)
    assert_close(swiglu(both, term), plain(both.float() + added), dtype, tolerance)
    grad = torch.randn(rows, width, dtype=dtype, device=DEVICE)
    term, added = random_term(rows, rank, width, dtype)
    output, grad_both = swiglu_backward(both, grad, term)
    expected = plain(both.float())
    assert_close(output, expected, dtype, tolerance)
    assert_close(grad_both, *torch.autograd.grad(expected, both, grad.float() + added), dtype, tolerance)


@needs_triton
@in_each_format
@pytest.mark.parametrize(("width", "rank"), [(7, 0), (2048, 3), (576, 40)])
def test_a_norm_adds_to_the_residual_first(width, rank, dtype, tolerance):
    from marl_llm.model.layer_kernels import add_and_norm

    torch.manual_seed(0)
    norm = Qwen3RMSNorm(width, eps=0.1).to(DEVICE).requires_grad_(False)
    norm.weight.uniform_(0.5, 2)
    residual, x = torch.randn(2, 5, width, dtype=dtype, device=DEVICE)
    term, added = random_term(5, rank, width, dtype)
    total = residual.float() + x + added
    assert_close(add_and_norm(residual, x, term, norm), norm(total), dtype, tolerance)
    assert_close(residual, total, dtype, tolerance)


@needs_triton
@in_each_format
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("shape", [LayerShape(16, 8, 128), LayerShape(9, 3, 80)], ids=str)
def test_norms_and_rotation_are_those_of_transformers(shape, normed, dtype, tolerance):
    from marl_llm.model.layer_kernels import NormAndRotate, norm_and_rotate

    torch.manual_seed(0)
    counts = shape.heads, shape.key_heads, shape.key_heads
    norms = [Qwen3RMSNorm(shape.dim, eps=0.1).to(DEVICE).requires_grad_(False) for _ in range(2 * normed)]
    for norm in norms:
        norm.weight.uniform_(0.5, 2)
    angles = 6 * torch.rand(1, 19, shape.dim // 2, device=DEVICE).repeat(1, 1, 2)
    settings = angles.cos(), angles.sin(), shape.key_heads, norms

    def plain(heads):
        query, key, value = heads.split(counts, 2)
        query, key = (norms[0](query), norms[1](key)) if norms else (query, key)
        return torch.cat([*apply_rotary_pos_emb(query, key, angles.cos(), angles.sin(), 2), value], 2)

    heads = torch.randn(1, 19, sum(counts), shape.dim, dtype=dtype, device=DEVICE, requires_grad=True)
    output, expected, grad = (
        NormAndRotate.apply(heads, *settings),
        plain(heads.float()),
        torch.randn_like(heads),
    )
    assert_close(output, expected, dtype, tolerance)
    gradients = torch.autograd.grad(output, heads, grad) + torch.autograd.grad(expected, heads, grad.float())
    assert_close(*gradients, dtype, tolerance)
    term, added = random_term(19, 24, sum(counts) * shape.dim, dtype)
    expected = plain(heads.float() + added.view(heads.shape))
    assert_close(norm_and_rotate(heads, *settings, term), expected, dtype, tolerance)


@needs_triton
@in_each_format
@pytest.mark.parametrize("width", [7, 20_001])
def test_a_softmax_in_place(width, dtype, tolerance):
    from marl_llm.model.layer_kernels import softmax_in_place

    torch.manual_seed(0)
    x, factors = (
        5 * torch.randn(3, width, dtype=dtype, device=DEVICE),
        torch.tensor([1, 0.5, 9.0], device=DEVICE),
    )
    scores = x * factors[:, None]
    assert_close(softmax_in_place(x, factors), scores.logsumexp(-1), torch.float32, 1e-6)
    assert_close(x, scores.softmax(-1), dtype, 2 * tolerance)


@needs_triton
@pytest.mark.parametrize("size", [5, 7000])
def test_the_draw_inverts_the_cumulative_distribution(size):
    from marl_llm.sampling.native.draw_kernel import draw_tokens

    torch.manual_seed(0)
    logits = 4 * torch.randn(4, size, device=DEVICE)
    logits[1, : size // 2] = logits[1, -1] = -torch.inf
    logits[3, 2] = torch.nan
    temperatures = torch.tensor([[0.7], [1.5], [0], [1]], device=DEVICE)
    uniforms = torch.tensor([0, 1, *torch.rand(10)], device=DEVICE)
    draws = torch.cartesian_prod(torch.arange(4.0, device=DEVICE), uniforms)
    tokens, logprobs = draw_tokens(logits, temperatures, draws).view(2, 4, -1)
    tokens = tokens.long()
    expected = (logits.double() / temperatures.where(temperatures > 0, 1)).log_softmax(-1)
    torch.testing.assert_close(logprobs[:3].double(), expected.gather(1, tokens)[:3], rtol=0, atol=1e-4)
    assert logprobs[:3].isfinite().all() and logprobs[3].isnan().all() and tokens.max() < size
    assert (tokens[2] == logits[2].argmax()).all()
    ends = expected.exp().cumsum(-1).gather(1, tokens)[:2]
    assert ((ends - logprobs[:2].exp() < uniforms + 1e-5) & (uniforms < ends + 1e-5)).all()


@needs_triton
@pytest.mark.parametrize("broken", ["swiglu_backward", "_launch_rotate", "softmax_in_place"])
def test_the_check_at_first_use_finds_a_faulty_kernel(monkeypatch, broken):
    from marl_llm.model import layer_kernels

    monkeypatch.setattr(layer_kernels, "_ROWS", 20)
    layer_kernels.check_kernels(torch.device(DEVICE), torch.float32)
    kernel = getattr(layer_kernels, broken)
    monkeypatch.setattr(layer_kernels, broken, lambda x, *rest: kernel(x.flip(-1), *rest))
    with pytest.raises(ValueError, match="differs from torch's"):
        layer_kernels.check_kernels(torch.device(DEVICE), torch.float32)


@needs_triton
def test_a_gpu_gets_the_kernels_only_if_they_pass_that_check(monkeypatch, caplog):
    from marl_llm.model import layer_kernels

    check, kernels_of = layer_kernels.check_kernels, hardware.triton_kernels.__wrapped__
    monkeypatch.setattr(layer_kernels, "_ROWS", 20)
    monkeypatch.setattr(layer_kernels, "check_kernels", lambda _, dtype: check(torch.device(DEVICE), dtype))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))  # so, float32
    assert kernels_of(torch.device("cuda")) is layer_kernels
    monkeypatch.setattr(layer_kernels, "swiglu", lambda both: both.chunk(2, -1)[0])
    assert kernels_of(torch.device("cuda")) is None
    assert "Triton is unusable here" in caplog.text


class Rerun(decode.Recorder):
    """Stands in for a CUDA graph, in the interpreter."""

    def new_pool(self):
        return None

    def _record(self, function, buffers, pool):
        return lambda: function(*buffers)


def interpret_everywhere(patch):
    from marl_llm.model import layer_kernels

    patch.setattr(decode, "recorder", Rerun)
    patch.setattr(draw, "_draw_kernel", draw._draw_kernel.__wrapped__)
    in_model = [f"model.{name}" for name in ("fused_layers", "packed", "projection", "head")]
    for name in *in_model, "sampling.native.paged_engine", "sampling.native.draw":
        patch.setattr(f"marl_llm.{name}.triton_kernels", lambda device: layer_kernels)


@needs_triton
@pytest.mark.parametrize(
    "family", ["qwen3", "gemma2"] if INTERPRETED else ["llama", "qwen2", "qwen3", "mistral", "gemma2"]
)
def test_sampling_with_every_kernel_gives_the_plain_paths_replies(tiny, monkeypatch, caplog, family):
    requests = [
        Request(policy, tuple(range(3, size)), (1, 2), 5)
        for policy, size in zip("abc", (5, 30, 20), strict=True)
    ]
    settings = {"roles": "abc", "roles__b__rank": 3}
    plain = load_runtime(tiny(family), packed=False, **settings)
    expected = sample_all(plain, requests)
    with monkeypatch.context() as patch:
        if INTERPRETED:
            interpret_everywhere(patch)
        runtime = load_runtime(tiny(family), model__device=DEVICE, **settings)
        sample_all(runtime, requests)  # in which each kernel is compared with torch's, whose results count
        runtime.sampler.release()
        results = sample_all(runtime, requests)
    assert "slower" not in caplog.text
    assert ids_of(results) == ids_of(expected) and largest_gap(plain, requests, results) < 1e-3


@needs_triton
def test_learning_with_every_kernel_gives_the_plain_paths_gradient(tiny, monkeypatch):
    def learn(runtime):
        logprobs = runtime.pool.scorers["b"].score("b", random_tree(1, count=4)).logprobs
        logprobs.sum().backward()
        return logprobs.detach().cpu(), flat_gradient(runtime, "b").cpu()

    expected = learn(load_runtime(tiny("qwen3"), packed=False))
    if INTERPRETED:
        interpret_everywhere(monkeypatch)
    for got, wanted in zip(learn(load_runtime(tiny("qwen3"), model__device=DEVICE)), expected, strict=True):
        assert_close(got, wanted, torch.float32, 1e-4)


@torch.no_grad()
def save_middle_layers(folder):
    """Saves two layers of SmolLM2, and returns ids whose embeddings are what a chat brings to them."""
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    chat = torch.tensor([[1, 4093, 198, 1780, 314, 216]])
    arriving = model(chat, output_hidden_states=True).hidden_states[11][0]
    model.model.layers = model.model.layers[11:13]
    model.config.update({"num_hidden_layers": 2, "tie_word_embeddings": False, "vocab_size": 260})
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:260].clone())
    model.model.embed_tokens.weight = torch.nn.Parameter(arriving[(torch.arange(260) - 3) % len(arriving)])
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return tuple(range(3, 3 + len(arriving)))


@needs_triton
@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU check downloads nothing")
def test_the_kernels_take_a_pretrained_models_activations(tmp_path, monkeypatch, caplog):
    """A few of those are thousands of times the rest, and most attention goes to the first token."""
    name, ids = str(tmp_path), save_middle_layers(tmp_path)
    requests, sequence = [Request("a", ids, (1,), 4)], ScoredSequence(ids, (3, 4, 5))

    def gradient(runtime):
        runtime.pool.scorers["a"].score("a", [sequence]).logprobs.sum().backward()
        return flat_gradient(runtime, "a")

    plain = load_runtime(name, packed=False, roles="a")
    states = plain.pool.scorers["a"].backbone.model(torch.tensor([ids]), output_hidden_states=True)
    assert max(state.abs().max() for state in states.hidden_states) > 1000
    runtime = load_runtime(name, roles="a")
    interpret_everywhere(monkeypatch)
    runtime.sampler = open_sampler(runtime.team_spec, runtime.pool)
    runtime.publish(0)
    for scorer in runtime.pool.scorers.values():
        scorer._fused = FusedDecoder(scorer.backbone, scorer.projections)
    sample_all(runtime, requests)  # in which each kind of pass is compared, and torch's results count
    runtime.sampler.release()
    requests = [Request("a", ids, (2,), 2)]
    assert largest_gap(plain, requests, sample_all(runtime, requests)) < 1e-3 and "slower" not in caplog.text
    assert_close(gradient(runtime), gradient(plain), torch.float32, 1e-3)
