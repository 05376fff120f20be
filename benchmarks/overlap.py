"""Steps per minute with and without overlap, and memory over a long run.

    python benchmarks/overlap.py [speed] [memory]

In `speed`, each episode waits in its environment for as long as an update was measured to take.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil
from workloads import Shape, write_prompts, write_random_model

import marl_llm

SHAPE = Shape(prompt=64, common=25, reply=4)
TINY = {"vocab_size": 9000, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


def run(scratch: Path, model: str, steps: int, staleness: int, wait: float = 0.0) -> list[dict[str, float]]:
    """Each step's metrics, with the time and the memory of this process and its children at its end."""
    prompts, rows, me = scratch / "prompts.json", [], psutil.Process()
    write_prompts(model, SHAPE, 400, prompts)

    def note(step: int, metrics: dict[str, float]) -> None:
        memory = sum(process.memory_info().rss for process in (me, *me.children()))
        rows.append({"at": time.perf_counter(), "memory": memory, "update": metrics["time/update"]})

    environment = f"{Path(__file__).with_name('workloads.py')}:FixedPrompts"
    settings = {
        "model": {"name": model},
        "env": {"id": environment, "args": {"prompts": str(prompts), "wait": wait}},
        "sampling": {"max_new_tokens": SHAPE.reply, "ignore_eos": True},
        "train": {"steps": steps, "max_staleness": staleness},
        "eval": {"every": 0},
    }
    marl_llm.train(settings, out=tempfile.mkdtemp(dir=scratch), on_step=note)
    return rows


def speed(scratch: Path, model: str) -> None:
    wait = fmean(row["update"] for row in run(scratch, model, 4, 0)[1:])
    print(f"an update takes {wait:.2f} s, and so does each environment step")
    rates = {}
    for staleness in 0, 1, 2:
        # Not the first steps, which warm up, nor the last, which start no rollout.
        rows = run(scratch, model, 10 + 2 * staleness, staleness, wait)[1 + staleness :][:9]
        rates[staleness] = 60 * (len(rows) - 1) / (rows[-1]["at"] - rows[0]["at"])
        gain = rates[staleness] / rates[0]
        print(f"staleness {staleness}: {rates[staleness]:.1f} steps a minute, {gain:.2f}x")


def memory(scratch: Path) -> None:
    model = write_random_model(scratch / "tiny", **TINY)
    for staleness in 0, 1:
        rows = run(scratch, model, 1000, staleness)
        sizes = (f"{rows[step - 1]['memory'] / 1e6:.0f} MB at step {step}" for step in (100, 250, 500, 990))
        print(f"staleness {staleness}: {', '.join(sizes)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["memory", "speed"], metavar="speed|memory")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for speed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for case in args.cases:
            {"speed": lambda path: speed(path, args.model), "memory": memory}[case](Path(folder))
