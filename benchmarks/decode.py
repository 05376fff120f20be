"""Milliseconds for each decode step of some rows, in this process.

    python benchmarks/decode.py --json decode.json

On a thin model it compares one policy, eight policies and stock `generate` with no adapter. On a whole one
it sets the bytes that a step must read against the rate of a large copy. Run nothing else meanwhile.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from machine import describe_machine, memory_rate
from transformers import AutoModelForCausalLM
from workloads import RANDOM_MODELS, THIN, write_random_model

from marl_llm import load_config
from marl_llm.model.loading import Footprint, Weights
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import assign_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.native import decode
from marl_llm.sampling.runtime import LocalRuntime
from marl_llm.types import Request, SamplingParams

PROMPT, FEW = 16, 8
Generate = Callable[[int], object]  # adds so many tokens to each row


def prompts(rows: int) -> list[tuple[int, ...]]:
    return [tuple(range(4 + row, 4 + row + PROMPT)) for row in range(rows)]


def ours(model: str, policies: int, device: str, dtype: str, rows: int) -> Generate:
    config = load_config({"model": {"name": model, "device": device, "dtype": dtype}})
    roles = [f"role{number}" for number in range(policies)]
    sampler = LocalRuntime(TeamSpec.load(config, assign_policies(config, roles))).sampler

    async def sample(tokens: int) -> None:
        requests = (
            Request(roles[row % policies], prompt, (row,), tokens, SamplingParams(ignore_eos=True))
            for row, prompt in enumerate(prompts(rows))
        )
        await asyncio.gather(*map(sampler.sample, requests))
        sampler.release()

    return lambda tokens: asyncio.run(sample(tokens))


def stock(model: str, device: str, dtype: str, rows: int) -> Generate:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    loaded.generation_config.eos_token_id = None
    ids = torch.tensor(prompts(rows), device=device)
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": True, "top_k": 0}
    return lambda tokens: loaded.generate(ids, max_new_tokens=tokens, **settings).tolist()


def step_milliseconds(contenders: dict[str, Generate], tokens: int, rounds: int) -> dict[str, float]:
    """The best time for `tokens` more tokens, less that for a few, which has the prefill and the capture."""
    best: dict[tuple[str, int], float] = {}
    for _ in range(rounds):
        for name, generate in contenders.items():
            for count in (FEW, FEW + tokens):
                start = time.perf_counter()
                generate(count)
                best[name, count] = min(time.perf_counter() - start, best.get((name, count), float("inf")))
    return {name: 1000 * (best[name, FEW + tokens] - best[name, FEW]) / tokens for name in contenders}


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="random-qwen3" if on_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.add_argument("--device", default="cuda" if on_gpu else "cpu")
    parser.add_argument("--dtype", default="bfloat16" if on_gpu else "float32")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256 if on_gpu else 64)
    parser.add_argument("--json", type=Path, help="write the figures here too")
    args = parser.parse_args()
    figures: dict[str, Any] = {
        "machine": describe_machine(args.device),
        "model": args.model,
        "dtype": args.dtype,
    }

    def record(**more: Any) -> None:
        figures.update(more)
        print(json.dumps(more), flush=True)
        if args.json:
            args.json.write_text(json.dumps(figures, indent=2) + "\n")

    with tempfile.TemporaryDirectory() as scratch:
        where = args.device, args.dtype, args.rows
        model = args.model
        if model in RANDOM_MODELS:
            model = write_random_model(Path(scratch, "model"), **RANDOM_MODELS[model])
        (step,) = step_milliseconds({"ours": ours(model, 2, *where)}, args.tokens, 3).values()
        loaded = ModelInfo.load(model), getattr(torch, args.dtype)
        cached = args.rows * (PROMPT + FEW + args.tokens / 2) * Footprint.of(*loaded).cache_per_token
        read = Weights.of(*loaded).nbytes + cached
        rate = memory_rate(args.device)
        record(step_ms=step, memory_gb_s=rate, share_of_bandwidth=read / step / 1e6 / rate)

        thin = write_random_model(Path(scratch, "thin"), **THIN)
        contenders = {
            "one": ours(thin, 1, *where),
            "eight": ours(thin, 8, *where),
            "stock": stock(thin, *where),
        }
        steps = step_milliseconds(contenders, args.tokens, 5)
        record(
            thin_ms=steps, **{f"eight / {other}": steps["eight"] / steps[other] for other in ("one", "stock")}
        )
    if args.device.startswith("cuda") and not getattr(
        decode.recorder(torch.device("cuda", 0)), "works", False
    ):
        raise SystemExit("The decode step did not run as a CUDA graph.")


if __name__ == "__main__":
    main()
