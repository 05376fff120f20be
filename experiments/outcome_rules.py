"""Scores rules that read no prompt on the tasks of `outcome.yaml`, as baselines. It needs no model.

python experiments/outcome_rules.py

A blind rule gives a cycle of up to four replies over and over. The best on training problems is scored on
test problems.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from marl_llm import TextEnv, make_env

FOLDER = Path(__file__).parent
TASKS = {
    "signal": "outcome_tasks.py:Signal",
    "message": "outcome_tasks.py:Message",
    "usual": "outcome_tasks.py:Usual",
    "lock": "outcome_tasks.py:Lock",
    "lake": "outcome_libraries.py:Lake",
    "pole": "outcome_libraries.py:Pole",
    "sums": "outcome_libraries.py:Sums",
}
PROBLEMS = 500
NUMBERS = [str(number) for number in range(-99, 200)]


def succeeds(env: TextEnv, state: Any, cycle: Sequence[str]) -> bool:
    """Whether the replies of `cycle`, given in turn, win from `state`."""
    agents = env.possible_agents
    for count in range((env.max_turns or 100) * len(agents)):
        transition = env.advance(state, agents[count % len(agents)], cycle[count % len(cycle)])
        if transition.done:
            return transition.success
        state = transition.state
    return False


def cycles(env: TextEnv) -> Iterator[tuple[str, ...]]:
    """Yields every blind rule. An agent without choices says a number if it plays alone, else nothing."""
    state = env.start(0, "train")
    options = [env.choices(state, agent) for agent in env.possible_agents]
    if options == [None]:
        yield from product(NUMBERS)
        return
    one_round = [choices or [""] for choices in options]
    for rounds in range(1, 4 // len(one_round) + 1):
        yield from product(*one_round * rounds)


def main() -> None:
    for name, path in TASKS.items():
        env = make_env(f"{FOLDER}/{path}")
        train = [env.start(seed, "train") for seed in range(PROBLEMS)]
        test = [env.start(seed, "test") for seed in range(PROBLEMS)]
        wins = {cycle: sum(succeeds(env, state, cycle) for state in train) for cycle in cycles(env)}
        best = max(wins, key=wins.__getitem__)
        print(f"{name}: {fmean(succeeds(env, state, best) for state in test):.1%} with {best}")


if __name__ == "__main__":
    main()
