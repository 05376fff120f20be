"""Seconds and memory per training step, beside TRL, vLLM, an earlier release and our own plain path.

    python benchmarks/step.py --json results.json

Each measurement is a process of its own, and ours is `marl-llm train` with all its logging. A step is timed
from outside, between the lines that announce it, and the first step is left out. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import yaml
from machine import describe_machine, matrix_rate
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig
from workloads import RANDOM_MODELS, Shape, write_prompts, write_random_model

from marl_llm import load_run
from marl_llm.model.cpu import cpu_features
from marl_llm.model.loading import Weights
from marl_llm.policies.model_info import ModelInfo

HERE = Path(__file__).parent
SHAPES = {"short": Shape(256, 155, 16), "long": Shape(128, 25, 128), "8000": Shape(8000, 155, 16)}
CASES = ("team", "delegation", "short", "long", "episode", "episodes_x10", "roles_x8", "prompt_8000")
PEERS = ("trl", "trl_async", "vllm", "plain", "release")
PEER_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
}  # keep freed memory
PEER_VARIABLES |= dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"], "1")
PEER_VARIABLES |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}
Result = dict[str, float]


@dataclass
class Bench:
    model: str
    device: str
    dtype: str
    repeat: int
    scratch: Path
    vllm_python: str = sys.executable
    release: str = ""  # a folder in which another release is installed
    trl_dtypes: tuple[str, ...] = ()  # of which TRL gets the fastest; by default ours
    last_run: str = ""  # of ours

    def prompts(self, shape: str) -> str:
        path = self.scratch / f"{shape}.json"
        if not path.exists():
            write_prompts(self.model, SHAPES[shape], 4 if shape == "8000" else 128 * (self.repeat + 1), path)
        return str(path)

    def ours(self, shape: str, *overrides: str, steps: int = 1, prompts: int = 8, roles: int = 1) -> Result:
        """Replies of a fixed length to `prompts` of `shape`. 0 `steps` times the warm-up."""
        sampling = {"max_new_tokens": SHAPES[shape].reply, "ignore_eos": True}
        env = "FixedPrompts", {"prompts": self.prompts(shape), "roles": roles}
        result = self._train(env, sampling, [f"train.episodes_per_step={prompts}", *overrides], steps)
        if result.pop("tied"):
            raise SystemExit("A group was tied, so the learner skipped work.")
        config = AutoConfig.from_pretrained(self.model)
        width = config.num_attention_heads * config.head_dim * config.num_hidden_layers
        # Two products for each pair: to sample, to score, and twice over for the gradient.
        attention = 4 * 2 * 2 * width * roles * SHAPES[shape].attended_pairs(prompts)
        return result | {"attention_gflops": attention / result["step_s"] / 1e9}

    def dialogue(self, *overrides: str) -> Result:
        """Four decisions an episode, with uneven replies and growing prompts."""
        episodes, longest = (8, 16) if self.device == "cpu" else (64, 512)
        env = "Dialogue", {"prompts": self.prompts("long")}
        return self._train(
            env, {"max_new_tokens": longest}, [f"train.episodes_per_step={episodes}", *overrides], 1
        )

    def team(self, *overrides: str, by_release: bool = False) -> Result:
        """The whole quickstart. Its steps get shorter as the team learns, and its replies become alike."""
        preset = files("marl_llm") / "presets/quickstart.yaml"  # so that a release does the same work
        return self._run(yaml.safe_load(preset.read_text()), overrides, by_release)

    def delegation(self, *overrides: str, by_release: bool = False) -> Result:
        """A lead and two workers, with contexts that are new or rewritten at each decision."""
        env = "Delegation", {"prompts": self.prompts("long")}
        return self._train(env, {"max_new_tokens": 16, "ignore_eos": True}, overrides, 2, by_release)

    def peer(self, name: str, shape: str) -> Result:
        job = {"prompts": self.prompts(shape), "reply": SHAPES[shape].reply, "rounds": 1}
        job |= {"adapter": f"{self.last_run}/adapters/role0"}
        return self._peer(name, job | {"distinct_tokens": SHAPES[shape].distinct_tokens(8)})

    def trl_on_our_prompts(self) -> Result:
        """TRL samples and learns from as many of the last run's decisions as a mean step of it had.

        It has one adapter and no environment, and every one of its batches is full.
        """
        columns = ["step", "episode", "decision", "turn", "agent", "prompt", "reply_ids", "lookahead"]
        replies = load_run(self.last_run).rollouts(columns=columns).query("step > 1 and not lookahead")
        decisions = replies.drop_duplicates(["step", "episode", "decision"])
        per_step = len(decisions) / decisions["step"].nunique()
        rounds = max(1, round(per_step / 8))
        drawn = [decisions.sample(8 * rounds, random_state=step) for step in range(self._peers_steps)]
        prompts = [text for step in drawn for text in sorted(step["prompt"], key=len)]
        (path := self.scratch / "played.json").write_text(json.dumps(prompts))
        reply = round(replies["reply_ids"].map(len).mean())
        result = self._peer("trl", {"prompts": str(path), "reply": reply, "rounds": rounds})
        step_s = result["step_s"] * per_step / (8 * rounds)
        return {
            "step_s": step_s,
            "rollout_s": result["rollout_s"] * per_step / 8,
            "peak_gb": result["peak_gb"],
        }

    @property
    def _peers_steps(self) -> int:
        return 1 + self.repeat * (1 if self.device == "cpu" else 3)

    def _peer(self, name: str, work: dict[str, Any]) -> Result:
        job = work | {"model": self.model, "device": self.device, "out": str(self.scratch / name)}
        python = self.vllm_python if name == "vllm" else sys.executable
        results = []
        for dtype in (self.trl_dtypes if name == "trl" else ()) or [self.dtype]:
            arguments = json.dumps(job | {"dtype": dtype, "steps": self._peers_steps})
            results.append(measure([python, str(HERE / "contenders.py"), name, arguments], PEER_VARIABLES))
        return min(results, key=lambda result: result.get("step_s", 0))

    def _train(
        self,
        env: tuple[str, Any],
        sampling: Any,
        overrides: Sequence[str],
        steps: int,
        by_release: bool = False,
    ) -> Result:
        sections = {
            "env": {"id": f"{HERE / 'workloads.py'}:{env[0]}", "args": env[1]},
            "sampling": sampling,
            "train": {"steps": 1 + steps * self.repeat, "lr": 5e-4},
        }
        return self._run(sections, overrides, by_release)

    def _run(self, sections: dict[str, Any], overrides: Sequence[str], by_release: bool) -> Result:
        """Times `marl-llm train`. The figures are means over all steps but the first, unless it is alone."""
        out = tempfile.mkdtemp(dir=self.scratch)
        model = {"name": self.model, "device": self.device, "dtype": self.dtype}
        (path := self.scratch / "config.yaml").write_text(json.dumps(sections | {"model": model}))
        command = [
            sys.executable,
            str(HERE / "contenders.py"),
            "train",
            str(path),
            "eval.every=0",
            *overrides,
        ]
        result = measure([*command, "--out", out], {"PYTHONPATH": self.release} if by_release else {})
        if not by_release:
            self.last_run = out
        every_step = load_run(out).metrics
        metrics = every_step[min(len(every_step) - 1, 1) :].mean()
        result.setdefault("step_s", metrics["time/step"])

        def total(name: str) -> float:
            return metrics.filter(regex=f"^policy/.*/{name}$").sum()

        sampler, learner = total("sampler_tokens_computed"), total("learner_tokens_computed")
        info = ModelInfo.load(self.model)
        config = info.config
        head = config.vocab_size * config.hidden_size
        body = Weights.of(info, torch.float32).count - head * (1 if config.tie_word_embeddings else 2)
        if active := getattr(config, "num_experts_per_tok", None):
            expert = 3 * config.hidden_size * config.moe_intermediate_size
            body -= config.num_hidden_layers * (config.num_experts - active) * expert
        # Only products with the base weights that were carried out: to sample, and forward and back to learn.
        reused = total("learner_tokens_reused") * (1 - 1 / config.num_hidden_layers)
        to_sample = 2 * body * sampler + 2 * head * metrics["train/sampled_tokens"]
        to_learn = 2 * body * (2 * learner - reused) + 4 * head * metrics["train/sampled_tokens"]
        return result | {
            "rollout_s": metrics["time/rollout"],
            "update_s": metrics["time/update"],
            "tied": total("tied_groups"),
            "sampled_tokens": metrics["train/sampled_tokens"],
            "tokens_computed": sampler + learner,
            "tokens_represented": total("sampler_tokens_represented") + total("learner_tokens_represented"),
            "gflops": (to_sample + to_learn) / result["step_s"] / 1e9,
            "update_gflops": to_learn / metrics["time/update"] / 1e9,
        }


def measure(command: list[str], environment: dict[str, str]) -> Result:
    ends, lines = [], []
    paths = {name: value for name, value in environment.items() if name == "PYTHONPATH"}
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=environment | os.environ | paths,
    ) as process:
        for line in process.stderr or ():
            lines.append(line)
            if line.startswith("step "):
                ends.append(time.perf_counter())
    if process.returncode:
        raise SystemExit("".join(lines[-30:]))

    def reported(word: str) -> list[float]:
        return [float(line.split()[1]) for line in lines if line.startswith(f"{word} ")]

    result = {"peak_gb": max(reported("peak")) / 1e9}
    if seconds := [end - start for start, end in pairwise(ends)]:
        result |= {"step_s": fmean(seconds), "fastest_s": min(seconds), "slowest_s": max(seconds)}
    if rollouts := reported("sampled")[1:]:
        result["rollout_s"] = fmean(rollouts)
    return result


def run_cases(bench: Bench, cases: list[str], peers: list[str]) -> Iterator[tuple[str, str | None, Result]]:
    """Yields each measurement's name, the measurement that it is compared with, and its figures."""
    scaled = {"episodes_x10": {"prompts": 80}, "roles_x8": {"roles": 8}}
    for case, ours in (("team", bench.team), ("delegation", bench.delegation)):
        if case in cases:
            yield case, None, ours()
            if "trl" in peers:
                yield f"{case}, trl", case, bench.trl_on_our_prompts()
            if "release" in peers:
                yield f"{case}, release", case, ours(by_release=True)
    peers = [peer for peer in peers if peer != "release"]
    for shape, steps in (("short", 4), ("long", 2)):
        if shape not in cases and not (shape == "short" and scaled.keys() & cases):
            continue
        yield shape, None, bench.ours(shape, steps=steps)
        found = {}
        for peer in peers if shape in cases else ():
            found[peer] = (
                bench.ours(shape, "model.packed=false") if peer == "plain" else bench.peer(peer, shape)
            )
            if peer == "vllm":
                del found[peer]["peak_gb"]  # it reserves what it is told to, and in another process
            yield f"{shape}, {peer}", shape, found[peer]
        if found.keys() >= {"trl", "vllm"}:
            rollout, update = found["vllm"]["rollout_s"], found["trl"]["step_s"] - found["trl"]["rollout_s"]
            yield f"{shape}, trl + vllm", shape, {"step_s": rollout + update, "rollout_s": rollout}
    for case in (case for case in scaled if case in cases):
        yield case, "short", bench.ours("short", **scaled[case])
    if "episode" in cases:
        yield "episode", None, bench.dialogue()
        if "plain" in peers:
            yield "episode, plain", "episode", bench.dialogue("model.packed=false")
    if "prompt_8000" in cases:
        yield "prompt_8000", None, bench.ours("8000", steps=0, prompts=1)


def with_shares(result: Result, rate: float) -> Result:
    """Adds the shares of the matrix `rate` to one of our own results."""
    if "gflops" not in result:
        return result
    shares = {"share": result["gflops"], "update_share": result["update_gflops"]}
    if "attention_gflops" in result:
        shares["with_attention"] = result["gflops"] + result["attention_gflops"]
    return result | {name: gflops / rate for name, gflops in shares.items()}


def show(title: str, rows: dict[str, Result], columns: list[str]) -> None:
    table = Table(title, *columns)
    for name, row in rows.items():
        table.add_row(name, *(f"{row[column]:,.2f}" if column in row else "" for column in columns))
    Console(width=120).print(table)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, those that are installed")
    parser.add_argument(
        "--model",
        default="random-qwen3" if on_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a name or a folder, or random weights: {', '.join(RANDOM_MODELS)}",
    )
    parser.add_argument("--device", default="cuda" if on_gpu else "cpu")
    parser.add_argument("--dtype", default="bfloat16" if on_gpu else "float32")
    parser.add_argument("--repeat", type=int, default=1, help="times this many more steps of each case")
    parser.add_argument("--vllm-python", help="a Python that has vLLM, such as .venv-vllm/bin/python")
    parser.add_argument("--release", default="", help="a folder from `pip install --no-deps --target`")
    parser.add_argument("--json", type=Path, help="write all figures here too, after each measurement")
    args = parser.parse_args()
    has_trl, has_vllm = (find_spec(name) is not None for name in ("trl", "vllm"))
    installed = {
        "trl": has_trl,
        "trl_async": on_gpu and has_trl and has_vllm,
        "vllm": has_vllm or args.vllm_python,
        "release": args.release,
    }
    peers = [peer for peer in PEERS if installed.get(peer, not has_trl)] if args.peers is None else args.peers
    if "release" in peers and not Path(args.release, "marl_llm").is_dir():
        parser.error("the peer `release` needs --release, a folder that holds its marl_llm")
    # Without such instructions, bfloat16 is many times slower.
    has_bfloat16 = args.device == "cpu" and any(
        cpu_features().get(name) for name in ("avx512_bf16", "amx_bf16")
    )
    trl_dtypes = ("float32", "bfloat16") if has_bfloat16 else ()
    machine = describe_machine(args.device) | {"model": args.model, "dtype": args.dtype}
    results: dict[str, Result] = {}
    ratios: dict[str, Result] = {}
    rate = matrix_rate(args.device, args.dtype)

    with tempfile.TemporaryDirectory() as scratch:
        model = args.model
        if model in RANDOM_MODELS:
            model = write_random_model(Path(scratch, "model"), **RANDOM_MODELS[model])
        bench = Bench(
            model,
            args.device,
            args.dtype,
            args.repeat,
            Path(scratch),
            args.vllm_python or sys.executable,
            args.release,
            trl_dtypes,
        )
        for name, other, result in run_cases(bench, args.cases, sorted(peers, key=PEERS.index)):
            print(name, json.dumps({key: round(value, 2) for key, value in result.items()}), file=sys.stderr)
            rate = max(rate, matrix_rate(args.device, args.dtype))
            results = {case: with_shares(own, rate) for case, own in (results | {name: result}).items()}
            if other:
                keys = [key for key in ("step_s", "rollout_s", "peak_gb") if key in result]
                ratios[f"{name} / {other}"] = {key: result[key] / results[other][key] for key in keys}
            machine["matrix_gflops"] = round(rate)
            if args.json:
                figures = {"machine": machine, "results": results, "ratios": ratios}
                args.json.write_text(json.dumps(figures, indent=2) + "\n")
    print(json.dumps(machine))
    show(
        "case",
        results,
        ["step_s", "rollout_s", "update_s", "peak_gb", "share", "update_share", "with_attention"],
    )
    show("ratio", ratios, ["step_s", "rollout_s", "peak_gb"])


if __name__ == "__main__":
    main()
