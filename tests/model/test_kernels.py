"""The Triton kernels against plain torch: on a GPU, and elsewhere in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from paged_reference import attend_densely
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from marl_llm.model.attention import LayerShape, Weighting

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_triton = pytest.mark.skipif(DEVICE == "cpu" and not INTERPRETED, reason="needs a CUDA GPU")
FORMATS = {torch.float32: 1e-5} | ({} if INTERPRETED else {torch.bfloat16: 1e-2})
in_each_format = pytest.mark.parametrize(("dtype", "tolerance"), FORMATS.items(), ids=str)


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
    [
        (LayerShape(16, 8, 128), 5),
        (LayerShape(4, 4, 8), 70),  # so many that no row is split
        (LayerShape(9, 3, 80, window=1), 5),
        (LayerShape(20, 1, 256, window=100, softcap=1.5), 5),
        (LayerShape(8, 2, 64, window=64, has_sinks=True), 5),
        (LayerShape(2, 1, 512), 5),
    ],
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
    sinks = torch.linspace(-1, 5, shape.heads, dtype=dtype, device=DEVICE) if shape.has_sinks else None
    weighting = Weighting(shape.window and 0.2, shape.window, shape.softcap, sinks)
    inputs = size, pages, torch.tensor(lengths, device=DEVICE), *heads.split(counts, 1), weighting
    expected = attend_densely(expected_cache := cache.clone(), *inputs)
    output = attend_in_pages(torch.tensor([cache.data_ptr()], device=DEVICE), *inputs)
    assert ((output - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all()
    torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)


def assert_same_with_gradient(ours, plain, shape, dtype, tolerance):
    x = torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)
    expected = plain(x.float())
    grad = torch.randn_like(expected, dtype=dtype)
    pairs = zip(ours(x, grad), (expected, *torch.autograd.grad(expected, x, grad.float())), strict=True)
    for got, wanted in pairs:
        assert got.dtype == dtype and (got - wanted).norm() < tolerance * wanted.norm()


@needs_triton
@in_each_format
@pytest.mark.parametrize("width", [7, 1024, 1500])
def test_swiglu_and_its_gradient(width, dtype, tolerance):
    from marl_llm.model.layer_kernels import swiglu

    def plain(both):
        return torch.nn.functional.silu(both[:, :width]) * both[:, width:]

    torch.manual_seed(0)
    assert_same_with_gradient(
        lambda x, grad: (swiglu(x), swiglu(x, grad)), plain, (3, 2 * width), dtype, tolerance
    )


@needs_triton
@in_each_format
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("shape", [LayerShape(16, 8, 128), LayerShape(9, 3, 80)], ids=str)
def test_norms_and_rotation_are_those_of_transformers(shape, normed, dtype, tolerance):
    from marl_llm.model.layer_kernels import NormAndRotate

    torch.manual_seed(0)
    counts = shape.heads, shape.key_heads, shape.key_heads
    norms = [Qwen3RMSNorm(shape.dim, eps=0.1).to(DEVICE).requires_grad_(False) for _ in range(2 * normed)]
    for norm in norms:
        norm.weight.uniform_(0.5, 2)
    angles = 6 * torch.rand(1, 5, shape.dim // 2, device=DEVICE).repeat(1, 1, 2)

    def ours(heads, grad):
        output = NormAndRotate.apply(heads, angles.cos(), angles.sin(), shape.key_heads, norms)
        return output, *torch.autograd.grad(output, heads, grad)

    def plain(heads):
        query, key, value = heads.split(counts, 2)
        query, key = (norms[0](query), norms[1](key)) if norms else (query, key)
        return torch.cat([*apply_rotary_pos_emb(query, key, angles.cos(), angles.sin(), 2), value], 2)

    assert_same_with_gradient(ours, plain, (1, 5, sum(counts), shape.dim), dtype, tolerance)
