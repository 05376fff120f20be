"""`marl-llm serve` under load, on a small model with random weights: errors, requests a second and memory.

python benchmarks/serve.py [CLIENTS] [REQUESTS]
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil
from workloads import SMALL, write_random_model

from marl_llm import train

PARTS = 10


async def load(url, server, clients, requests):
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)
    errors = []

    async def ask(numbers):
        for number in numbers:
            messages = [{"role": "user", "content": f"Request {number}. " * (1 + number % 7)}]
            try:
                await client.chat.completions.create(
                    model=("navigator", "driver")[number % 2], messages=messages, max_tokens=1 + number % 16
                )
            except openai.OpenAIError as error:
                errors.append(error)

    for part in range(PARTS):
        start, size = time.perf_counter(), requests // PARTS
        numbers = iter(range(part * size, (part + 1) * size))
        await asyncio.gather(*(ask(numbers) for _ in range(clients)))
        rate, memory = size / (time.perf_counter() - start), server.memory_info().rss / 1e6
        print(f"{(part + 1) * size} requests: {len(errors)} errors, {rate:.0f} a second, {memory:.0f} MB")


def main(folder, clients=64, requests=10_000):
    model = write_random_model(folder / "model", 8, **SMALL)
    run = train("plan_path", {"model.name": str(model), "train.steps": 0}, out=folder / "run")
    command = [sys.executable, "-m", "marl_llm", "serve", run.path, "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            asyncio.run(load(server.stdout.readline().strip(), server, clients, requests))
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
