"""Scores rules that read no question on the task of `xquad.yaml`, as baselines. It needs no model.

python experiments/xquad_rules.py xquad.en.json

The best rule on training problems is scored on test problems.
"""

import re
import sys
from collections.abc import Callable
from statistics import fmean

from marl_llm import Split, make_env

PATTERNS = {
    "the paragraph's first three words": r"(?:\S+\s){3}",
    "its first ten words": r"(?:\S+\s){10}",
    "its first number": r"\d[\d,.]*",
    "its first name": r"(?<=[a-z,] )(?:[A-Z]\w+ ?)+",
}
CONSTANTS = ("of", "and", "two", "of and")


def first_match(pattern: str) -> Callable[[str], str]:
    return lambda text: match[0] if (match := re.search(pattern, text)) else ""


def constant(reply: str) -> Callable[[str], str]:
    return lambda text: reply


def main(path: str) -> None:
    env = make_env("workflow", grader="f1", problems=path)
    rules = {name: first_match(pattern) for name, pattern in PATTERNS.items()}
    rules |= {f"always '{reply}'": constant(reply) for reply in CONSTANTS}

    def f1(name: str, split: Split) -> float:
        problems = [env.start(seed, split).problem for seed in range(env.problem_count(split))]
        return fmean(problem.grade(rules[name](problem.question)) for problem in problems)

    best = max(rules, key=lambda name: f1(name, "train"))
    print(f"{best}: F1 {f1(best, 'test'):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
