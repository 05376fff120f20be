"""Seconds that a user waits at each interface, on a small input and on one ten times as large.

    python benchmarks/interfaces.py [--release FOLDER]

Each measurement is a new process, imports included. `--release` is as for step.py, and adds that
release's times. The team is that of `math`, which no other benchmark uses. Run nothing else meanwhile.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import openai
from machine import describe_machine

SIZES = {"small": 1, "large": 10}


class Interfaces:
    """Times the commands of the marl-llm that `variables` select, on `model`."""

    def __init__(self, model: str, scratch: Path, variables: dict[str, str]) -> None:
        self._settings = [f"model.name={model}", "eval.every=0"]
        self._scratch = scratch
        self._variables = os.environ | variables
        self._run = str(scratch / "run")

    def measurements(self) -> Iterator[tuple[str, float]]:
        yield "train --dry-run", self._command("train", "math", *self._settings, "--dry-run")
        yield (
            "start of train",
            self._command("train", "math", *self._settings, "train.steps=0", "--out", self._run),
        )
        yield "load_team", self._python("-c", f"import marl_llm; marl_llm.load_team({self._run!r})")
        for size, factor in SIZES.items():
            yield f"eval, {size}", self._command("eval", self._run, f"eval.episodes={4 * factor}")
        yield from self._serve()
        for size, factor in SIZES.items():
            yield f"sweep, {size}", self._sweep(size, runs=factor)

    def _python(self, *arguments: str) -> float:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments],
            env=self._variables,
            cwd=self._scratch,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        return time.perf_counter() - start

    def _command(self, *arguments: str) -> float:
        return self._python("-m", "marl_llm", *arguments)

    def _sweep(self, name: str, runs: int) -> float:
        short = {
            "train.steps": 1,
            "train.episodes_per_step": 1,
            "sampling.max_new_tokens": 2,
            "eval.episodes": 1,
        }
        plan = {"base": "math", "seeds": list(range(runs)), "variants": {"short": short}}
        (file := self._scratch / f"{name}.yaml").write_text(json.dumps(plan))
        return self._command("sweep", str(file), *self._settings, "--out", str(self._scratch / name))

    def _serve(self) -> Iterator[tuple[str, float]]:
        command = [sys.executable, "-m", "marl_llm", "serve", self._run, "--port", "0"]
        options = {"env": self._variables, "cwd": self._scratch, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
            try:
                url = server.stdout.readline().strip()
                asyncio.run(replies(url, clients=1, tokens=2, first=0))  # warms up
                yield "serve, first token", asyncio.run(replies(url, clients=1, tokens=1, first=100))
                for size, factor in SIZES.items():
                    yield (
                        f"serve, {size}",
                        asyncio.run(replies(url, 2 * factor, tokens=32, first=1000 * factor)),
                    )
            finally:
                server.terminate()


async def replies(url: str, clients: int, tokens: int, first: int) -> float:
    """Returns the seconds until so many `clients` each have a reply of up to so many `tokens`."""
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        role = (await client.models.list()).data[0].id
        asked = [f"Tell a long story about the number {first + number}." for number in range(clients)]
        start = time.perf_counter()
        await asyncio.gather(
            *(
                client.chat.completions.create(
                    model=role, messages=[{"role": "user", "content": text}], max_tokens=tokens
                )
                for text in asked
            )
        )
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--release", help="a folder from `pip install --no-deps --target`")
    args = parser.parse_args()
    print(json.dumps(describe_machine("cpu")))
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        contenders = [Interfaces(args.model, Path(ours), {})]
        if args.release:
            contenders.append(Interfaces(args.model, Path(theirs), {"PYTHONPATH": args.release}))
        for (name, seconds), *others in zip(*(one.measurements() for one in contenders), strict=True):
            ratios = [f"release {other:.2f} s, {other / seconds:.2f}x" for _, other in others]
            print(f"{name:20} {seconds:7.2f} s", *ratios, sep="   ", flush=True)


if __name__ == "__main__":
    main()
