"""A step's time for one team, written as a program and as a `TextEnv`.

python benchmarks/program.py [KEY=VALUE ...]
"""

import json
import logging
import os
import random
import ssl
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from openai import OpenAI

from marl_llm import TextEnv, Transition, import_callable, load_problems, train

EXAMPLES = Path(__file__).resolve().parents[1] / "experiments" / "programs"
STEPS, ROUNDS = 4, 2
BY_FOLDER = "with SSL_CERT_DIR"  # a client then reads a certificate only when it needs one
CLIENT = OpenAI(api_key="unset")
play = import_callable(f"{EXAMPLES}/plain.py:play", "play")


def with_one_client(problem, base_url, api_key):
    """The example makes a client for each episode, and each client reads the system's certificates."""
    return play(problem, CLIENT.with_options(base_url=base_url, api_key=api_key))


class Plain(TextEnv):
    """The team of `experiments/programs/plain.py`."""

    possible_agents, max_turns = ["scout", "chief"], 1

    def __init__(self, problems):
        self.problems = load_problems(problems)

    def start(self, seed, split):
        return self.problems.pick(seed, split), ""

    def prompt(self, state, agent):
        row, report = state
        if agent == "scout":
            return f"{' '.join(row['notes'])}\n{row['question']}"
        return f"{report}\nName the city, in one word."

    def advance(self, state, agent, reply):
        if agent == "scout":
            return Transition((state[0], reply))
        right = reply.strip(" .\n") == state[0]["answer"]
        return Transition(state, team=float(right), done=True, success=right)


def main(folder, overrides):
    question, rng = import_callable(f"{EXAMPLES}/questions.py:question", "questions"), random.Random(0)
    (problems := folder / "questions.jsonl").write_text(
        "\n".join(json.dumps(question(rng)) for _ in range(500))
    )
    runs = {"program": f"{EXAMPLES}/plain.py:run", "with one client": f"{__file__}:with_one_client"}
    runs[BY_FOLDER] = runs["program"]
    forms = {"TextEnv": {"id": f"{__file__}:Plain", "args": {}}} | {
        name: {"id": "program", "args": {"run": run, "roles": ["scout", "chief"]}}
        for name, run in runs.items()
    }
    shared = [
        f"env.args.problems={problems}",
        f"train.steps={STEPS}",
        "eval.every=0",
        "sampling.max_new_tokens=10",
        "algorithm.entropy_bonus=0.01",  # trains tied groups too, so luck does not set the learner's work
    ]
    for algorithm in "flow_grpo", "at_grpo":
        steps = {name: [] for name in forms}
        for number in range(ROUNDS):
            for name, env in forms.items():
                settings = [f"env={json.dumps(env)}", *shared, f"algorithm.name={algorithm}", *overrides]
                by_folder = {
                    "SSL_CERT_FILE": "",
                    "SSL_CERT_DIR": ssl.get_default_verify_paths().openssl_capath,
                }
                with patch.dict(os.environ, by_folder if name == BY_FOLDER else {}):
                    run = train(EXAMPLES / "team.yaml", settings, out=folder / f"{algorithm}{name}{number}")
                steps[name].append(run.metrics[["time/step", "time/rollout", "train/sampled_tokens"]][1:])
        medians = pd.DataFrame({name: pd.concat(own).median() for name, own in steps.items()}).T
        ratios = (medians / medians.loc["TextEnv"]).add_suffix(" ratio")
        print(algorithm, medians.join(ratios).round(2).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
