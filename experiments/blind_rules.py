"""Scores rules that read only a word problem's numbers, as baselines for the preset `word_problems`.

python experiments/blind_rules.py train.jsonl SVAMP.json

A rule takes two of the numbers, the larger first, and one operation. A checked rule may also do what the
reviser does: where the environment doubts its result, it goes on to another operation.
"""

import sys
from itertools import permutations, product
from statistics import fmean

from marl_llm import make_env
from marl_llm_envs.word_problems import calculate, doubt_about, is_right, numbers_in

PAIRS = {
    "first two": lambda numbers: numbers[:2],
    "last two": lambda numbers: numbers[-2:],
    "first and last": lambda numbers: numbers[:1] + numbers[-1:],
    "largest two": lambda numbers: sorted(numbers)[-2:],
    "smallest two": lambda numbers: sorted(numbers)[:2],
}


def solves(question, pair, operations):
    numbers = sorted(PAIRS[pair](numbers_in(question.text)), reverse=True)
    for operation in operations:
        found = calculate(operation.join(f"{float(number):f}" for number in numbers))
        if not doubt_about(found, question.text):
            break
    return found is not None and is_right(found.value, question.answer)


def main(train, test):
    problems = make_env("word_problems", problems={"train": train, "test": test}).loaded
    splits = {split: problems.split(split) for split in ("validation", "test")}
    for kind, tries in (("plain", 1), ("checked", 3)):
        rates = {
            (pair, " then ".join(operations)): {
                split: fmean(solves(question, pair, operations) for question in own)
                for split, own in splits.items()
            }
            for pair, operations in product(PAIRS, permutations("+-*/", tries))
        }
        for split in splits:
            rule = max(rates, key=lambda rule: rates[rule][split])
            print(
                f"{kind}, best on {split}: {rule}",
                {name: f"{rate:.1%}" for name, rate in rates[rule].items()},
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
