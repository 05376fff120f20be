"""The example programs train unchanged in their real frameworks, and then run against `serve`."""

import asyncio
import json
import random
import runpy
from pathlib import Path

import pytest
import torch
from finished_runs import learned
from servers import served
from tiny_models import tiny_tokenizer
from transformers import AutoModelForCausalLM

from marl_llm import evaluate, import_callable, train

FOLDER = Path(__file__).parents[2] / "experiments" / "programs"
question = runpy.run_path(FOLDER / "questions.py")["question"]
# A random model is never right, so this adds a reward to learn from. It also fails the play if
# the program looks up or connects to any host but the run's own server.
WRAPPER = """
import asyncio, inspect, random, sys
from marl_llm import import_callable

program = import_callable({program!r}, "run")
hosts, watched = set(), []

def watch(event, arguments):
    if watched and event == "socket.getaddrinfo":
        hosts.add(arguments[0])
    if watched and event == "socket.connect" and isinstance(arguments[1], tuple):
        hosts.add(arguments[1][0])

sys.addaudithook(watch)

async def run(problem, base_url, api_key):
    watched.append(api_key)
    try:
        if inspect.iscoroutinefunction(program):
            reward = await program(problem, base_url, api_key)
        else:
            reward = await asyncio.to_thread(program, problem, base_url, api_key)
    finally:
        watched.remove(api_key)
    assert hosts <= {{"127.0.0.1", b"127.0.0.1"}}, hosts
    return reward + random.random() / 10
"""


@pytest.fixture(scope="module")
def terse(tiny, tmp_path_factory):
    """A random model that soon closes a string, an object or its reply."""
    model = AutoModelForCausalLM.from_pretrained(tiny("gpt2", max_position_embeddings=8192))
    tokenizer, folder = tiny_tokenizer(), tmp_path_factory.mktemp("terse")
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 4
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(['"', "}", "</s>"]), 0] = 1.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm", "roles", "read"),
    [
        ("plain", "at_grpo", ["scout", "chief"], "Name the city"),
        ("graph", "at_grpo", ["scout", "chief"], "<tool_response>There is none."),
        ("typed", "grpo", ["scout", "chief"], "final_result"),
        ("smol", "flow_grpo", ["chief"], "final_answer"),
        ("agents_sdk", "flow_grpo", ["triage", "desk"], '<tool_response>{"assistant": '),
    ],
)
def test_an_example(name, algorithm, roles, read, terse, tmp_path):
    is_support = name == "agents_sdk"
    make = runpy.run_path(FOLDER / "tickets.py")["ticket"] if is_support else question
    rows = [make(random.Random(seed)) for seed in range(30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / f"around_{name}.py").write_text(WRAPPER.format(program=f"{FOLDER / name}.py:run"))
    program = f"{tmp_path}/around_{name}.py:run"
    settings = {"env.args.run": program, "env.args.problems": str(tmp_path / "rows.jsonl")}
    settings |= {} if is_support else {"env.args.roles": roles}
    settings |= {"model.name": terse, "model.dtype": "float32", "sampling.max_new_tokens": 200}
    settings |= {"algorithm.name": algorithm, "algorithm.group_size": 3, "env.isolation": "thread"}
    settings |= {"train.steps": 2, "train.episodes_per_step": 1, "eval.every": 0}
    settings |= {"train.lr": 1e-6}  # so that the random rewards change no later reply
    run = train(FOLDER / ("support.yaml" if is_support else "team.yaml"), settings, out=tmp_path / "run")
    assert not run.metrics[["train/failures", "train/unscored"]].any(axis=None)
    assert learned(run) == set(roles) and run.metrics["logprob_gap"].max() < 1e-3
    assert run.rollouts()["prompt"].str.contains(read, regex=False).any()
    tested = evaluate(run, {"eval.episodes": 2, "eval.temperature": 1})  # a second server in this process
    assert tested["episodes"] == 2 and not tested["failures"]
    with served(run.path, "eval.temperature=1", seeded=True) as url:
        assert 0 <= asyncio.run(import_callable(program, "run")(rows[0], url, "none")) < 1.1


def test_a_question_has_its_answer_in_one_note():
    for seed in range(50):
        row = question(random.Random(seed))
        person = row["question"].split()[2]
        assert [note for note in row["notes"] if person in note] == [f"{person} lives in {row['answer']}."]
