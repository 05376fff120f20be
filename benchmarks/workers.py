"""An episode of research_team with four workers against one, where each worker's tool waits.

python benchmarks/workers.py
"""

import asyncio
import time

from marl_llm.config.schema import EnvSettings
from marl_llm.env.isolation.environment import start_environment

WAIT = 0.5  # seconds a call


def search(query: str) -> str:
    time.sleep(WAIT)
    return "nothing"


async def seconds(environment, workers: int) -> float:
    """Each worker makes two calls, one after the other. No model is involved."""
    start, game = time.perf_counter(), await environment.begin(0, "train")
    calls = ["<search>x</search>"] * 2 * workers
    for reply in ["<delegate>x</delegate>" * workers, *calls, *["done"] * workers, "<answer>x</answer>", "x"]:
        game = await game.step(reply)
    assert not game.view.prompts
    return time.perf_counter() - start


if __name__ == "__main__":
    team = start_environment(EnvSettings(id="research_team", args={"tools": [f"{__file__}:search"]}))
    one, four = (asyncio.run(seconds(team, workers)) for workers in (1, 4))
    team.close()
    print(f"one worker {one:.2f} s, four workers {four:.2f} s: {four / one:.2f}x")
