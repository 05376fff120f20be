"""Times reading a run of a million rows: python benchmarks/reading.py [--steps 100]"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from marl_llm import load_config, load_run
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.rollouts import write_episodes
from marl_llm.types import Candidate, Completion, Decision, Episode, Move, Reward, Trajectory

ROWS, PROMPT_TOKENS, REPLY_TOKENS, GROUP, DECISIONS = 1_000_000, 256, 32, 4, 5
ROLES = ("navigator", "driver")


def random_episode(rng: np.random.Generator, seed: int) -> Episode:
    """Random tokens, which compress far less than real ones."""

    def tokens(count: int) -> tuple[tuple[int, ...], str]:
        ids = rng.integers(50_000, size=count).tolist()
        return tuple(ids), " ".join(f"{token:x}" for token in ids)

    moves: list[Move] = []
    for number in range(DECISIONS):
        role, (ids, prompt) = ROLES[number % 2], tokens(PROMPT_TOKENS)
        decision = Decision(
            role, role, role, number // 2, prompt, ids, 1.0, moves[-1].candidate if moves else None
        )
        for _ in range(GROUP):
            ids, reply = tokens(REPLY_TOKENS)
            completion = Completion(ids, tuple(-rng.random(REPLY_TOKENS)), reply, "eos", 0)
            decision.candidates.append(Candidate(completion, {}, Reward(rng.random()), rng.normal()))
        moves.append(Move(decision, decision.candidates[0]))
    trajectory = Trajectory(moves, "terminated", seed % 2 == 0, {}, {})
    return Episode(seed, "train", [move.decision for move in moves], [trajectory])


def write_run(path: Path, steps: int) -> None:
    folder, rng = RunFolder(path), np.random.default_rng(0)
    folder.write_config(load_config("quickstart"), {})
    folder.describe({role: role for role in ROLES}, {}, {})
    episodes = [random_episode(rng, seed) for seed in range(ROWS // (steps * DECISIONS * GROUP))]
    for step in range(1, steps + 1):
        write_episodes(folder.rollout(step), episodes, step)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="how many steps share the million rows")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as path:
        write_run(Path(path), steps)
        rows = len(load_run(path).rollouts(columns=["step"]))
        size = sum(file.stat().st_size for file in load_run(path).files().values())
        print(f"{rows:,} rows in {steps} steps, {size / 1e6:.0f} MB")
        readings = {
            "one step, every column": lambda: load_run(path).rollouts(step=steps),
            "one role's rewards, every step": lambda: load_run(path).rollouts(
                role="driver", columns=["step", "team_reward"]
            ),
            "every outcome": lambda: load_run(path).outcomes(),
            "the viewer's page": lambda: load_run(path).show(),
        }
        for name, work in readings.items():
            times = [seconds(work) for _ in range(3)]
            print(f"{name}: {statistics.median(times):.2f} s (slowest of 3: {max(times):.2f} s)")


if __name__ == "__main__":
    main()
