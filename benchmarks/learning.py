"""Trains a small model from random weights, with adapters and whole, and fails unless both learn.

python benchmarks/learning.py --json learning.json
"""

import argparse
import json
import tempfile
from pathlib import Path

from workloads import SMALL, write_random_model

from marl_llm import evaluate, train

NEEDED = 0.8  # on unseen problems, where the best blind rule has 0.25
VARIANTS = {"lora": {"train.lr": 5e-3}, "full": {"train.lr": 1e-3, "train.full": True}}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="write the figures here too")
    args = parser.parse_args()
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        shape = SMALL | {"vocab_size": 32, "initializer_range": 0.1}
        config = {
            "model": {"name": write_random_model(Path(scratch, "model"), **shape)},
            "env": {"id": f"{Path(__file__).with_name('workloads.py')}:Cipher"},
            "algorithm": {"group_size": 16, "divide_by_mean": True, "entropy_bonus": 0.05},
            "sampling": {"max_new_tokens": 4, "ignore_eos": True},
            "train": {"steps": 45, "episodes_per_step": 8},
            "eval": {"every": 0, "episodes": 200},
        }
        for name, overrides in VARIANTS.items():
            run = train(config, overrides, out=Path(scratch, name))
            figures[name] = {
                "untrained": evaluate(run, base=True)["success_rate"],
                "trained": evaluate(run)["success_rate"],
                "logprob_gap": run.metrics["logprob_gap"].max(),
            }
            print(name, json.dumps(figures[name]), flush=True)
            if args.json:
                args.json.write_text(json.dumps(figures, indent=2) + "\n")
    if failed := [name for name, own in figures.items() if own["trained"] < NEEDED]:
        raise SystemExit(f"Under {NEEDED:.0%} on unseen problems: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
