"""The example programs train unchanged, and then run against `marl-llm serve`."""

import asyncio
import inspect
import json
import random
import re
import runpy
from pathlib import Path

import pytest
from finished_runs import learned
from forcing import force
from servers import served

from marl_llm import import_callable, train

FOLDER = Path(__file__).parents[2] / "experiments" / "programs"
CALL = '<tool_call>{"name": "look_up", "arguments": {"person": "Ana"}}</tool_call>'


def scripted(prompt, seed):
    """Either role names one of the cities that it has read, and a chief with a tool may use it first."""
    rng = random.Random(seed)
    if "look_up" in prompt and "<tool_response>" not in prompt and rng.random() < 0.3:
        return CALL
    return rng.choice(re.findall(r"(?:in |u:|\n)(Oslo|Rome)", prompt) or ["Lima"])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["flow_grpo", "at_grpo"])
@pytest.mark.parametrize("name", ["plain", "graph", "agents_sdk"])
def test_an_example(name, algorithm, tiny, tmp_path, monkeypatch):
    notes = ["Ana lives in Oslo.", "Ben lives in Rome.", "Ida lives in Rome.", "Jon lives in Oslo."]
    rows = [{"notes": notes, "question": f"{n}. Where does Ana live?", "answer": "Oslo"} for n in range(30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    force(monkeypatch, scripted)
    program = f"{FOLDER / name}.py:run"
    settings = {"env.args.run": program, "env.args.problems": str(tmp_path / "rows.jsonl")}
    settings |= {"model.name": tiny(), "algorithm.name": algorithm, "sampling.max_new_tokens": 99}
    settings |= {"train.steps": 2, "train.episodes_per_step": 2, "eval.episodes": 2}
    run = train(FOLDER / "team.yaml", settings, out=tmp_path / "run")
    assert not run.metrics[["train/failures", "train/unscored"]].any(axis=None)
    assert "scout" in learned(run) and run.metrics["logprob_gap"].max() < 1e-3
    assert run.rollouts()["prompt"].str.contains("<tool_response>Ana lives").any() == (name == "agents_sdk")
    if algorithm == "flow_grpo":
        assert "chief" in learned(run)
        with served(run.path) as url:
            result = import_callable(program, "run")(rows[0], url, "none")
            assert (asyncio.run(result) if inspect.isawaitable(result) else result) == 0  # of random weights


def test_a_question_has_its_answer_in_one_note():
    question = runpy.run_path(FOLDER / "questions.py")["question"]
    for seed in range(50):
        row = question(random.Random(seed))
        person = row["question"].split()[2]
        assert [note for note in row["notes"] if person in note] == [f"{person} lives in {row['answer']}."]
