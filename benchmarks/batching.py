"""Decode steps of the sampler's scheduler, beside ideal continuous batching. It needs no model.

python benchmarks/batching.py
"""

import random
from collections import deque
from types import SimpleNamespace
from typing import Any

from marl_llm.sampling.native.sampler import PolicyVersion, SequenceState
from marl_llm.sampling.native.scheduler import PagePool, Scheduler
from marl_llm.types import Request

EPISODES, TURNS, GROUP, PAGE = 128, 4, 4, 64
Lengths = list[list[list[int]]]  # of each reply, by episode and turn


def reply_lengths(seed: int) -> Lengths:
    """Log-normal, with a median of 150 tokens and a limit of 2,048."""
    rng = random.Random(seed)

    def draw() -> int:
        return min(2048, 2 + int(rng.lognormvariate(5, 0.9)))

    return [[[draw() for _ in range(GROUP)] for _ in range(TURNS)] for _ in range(EPISODES)]


def prompt_length(episode: int) -> int:
    """Of the first turn. One episode in 32 has a long one."""
    return 4000 if episode % 32 == 5 else 300


def ideal_steps(lengths: Lengths, rows: int) -> int:
    """With no limit on memory: a waiting reply takes a row the moment that one is free."""
    waiting = deque((episode, 0, length) for episode, turns in enumerate(lengths) for length in turns[0])
    unfinished = [GROUP] * len(lengths)
    running: list[tuple[int, int, int]] = []
    steps = 0
    while waiting or running:
        running += [waiting.popleft() for _ in range(min(len(waiting), rows - len(running)))]
        steps += 1
        for episode, turn, left in running:
            unfinished[episode] -= left == 1
            if not unfinished[episode] and turn + 1 < TURNS:
                unfinished[episode] = GROUP
                waiting += [(episode, turn + 1, length) for length in lengths[episode][turn + 1]]
        running = [(episode, turn, left - 1) for episode, turn, left in running if left > 1]
    return steps


def scheduled_steps(lengths: Lengths, rows: int, cache_tokens: int) -> int:
    """Each turn's prompt is the last one, its first reply and 50 more tokens."""
    scheduler, version = Scheduler(), PolicyVersion("policy", 0, {})
    scheduler.use(PagePool(cache_tokens // PAGE, PAGE))
    model: Any = SimpleNamespace(eos_ids=())
    groups: dict[SequenceState, tuple[int, int, list[SequenceState]]] = {}

    def submit(episode: int, turn: int, prompt: tuple[int, ...]) -> None:
        requests = [Request("policy", prompt, (), length) for length in lengths[episode][turn]]
        group = [SequenceState(request, version, seed, model) for seed, request in enumerate(requests)]
        for reply in group:
            groups[reply] = episode, turn, group
            scheduler.submit(reply)

    for episode in range(len(lengths)):
        submit(episode, 0, (0,) * 100 + (episode + 1,) * (prompt_length(episode) - 100))
    steps = 0
    while groups:
        with scheduler.copying():
            scheduler.admit(rows)
        with scheduler.copying():
            batch = scheduler.next_batch(rows)
        steps += 1
        for row in batch:
            for reply in row.replies:
                reply.append(reply.seed, 0.0)  # a group's replies differ from their first token on
        for reply in scheduler.regroup(batch):
            episode, turn, group = groups.pop(reply)
            if turn + 1 < TURNS and not any(other in groups for other in group):
                submit(episode, turn + 1, reply.request.prompt_ids + tuple(group[0].token_ids) + (9,) * 50)
    return steps


def main() -> None:
    # The larger cache is what an 80 GB card gives Qwen3-1.7B.
    for rows, cache_tokens in ((1024, 400_000), (128, 400_000), (128, 80_000)):
        ratios = []
        for lengths in map(reply_lengths, range(3)):
            ratios.append(scheduled_steps(lengths, rows, cache_tokens) / ideal_steps(lengths, rows))
        print(
            f"{rows} rows, {cache_tokens:,} tokens of cache: {min(ratios):.3f} to {max(ratios):.3f} of ideal"
        )


if __name__ == "__main__":
    main()
