"""A run or sweep that release 0.2.0 began keeps its problems, though a new one would read them otherwise."""

import json

import pandas as pd
import pytest
import yaml

from marl_llm import InputError, evaluate, load_config, make_env, train
from marl_llm.ablation.jobs import plan_jobs
from marl_llm.ablation.store import SweepFolder
from marl_llm.ablation.variants import read_sweep
from marl_llm.env.splits import SPLITS, reading_as


def lines(make_row):
    return "".join(json.dumps(make_row(number), ensure_ascii=False) + "\n" for number in range(20))


CHOICES = lines(lambda n: {"question": f"Pet {n}?", "choices": ["cat", "dog", "eel"], "answer": "B"})
FILES = {
    "Windows-1252": (lines(lambda n: {"question": f"Café {n}?", "answer": n}).encode("cp1252"), "Café", 20),
    "no answers": (
        lines(lambda n: {"question": f"Sum {n}?", "answer": n if n % 4 else "#N/A"}).encode(),
        "Sum",
        15,
    ),
    "literal answers": (
        lines(
            lambda n: {"question": f"Why {n}?", "answer": "Because the sky is blue by day, as we know"}
        ).encode(),
        "Why",
        20,
    ),
    "a picture that is gone": (
        lines(lambda n: {"question": f"Red {n}?", "image": "gone.png", "answer": n}).encode(),
        "Red",
        20,
    ),
}


@pytest.mark.parametrize(("content", "word", "count"), FILES.values(), ids=FILES)
def test_a_file_that_a_new_run_refuses_is_read_as_it_was(tmp_path, content, word, count):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with reading_as("0.2.0"):
        env = make_env("workflow", problems=str(tmp_path / "rows.jsonl"))
    env.reset(seed=0)
    assert word in str(env.observe(env.agent_selection))
    assert sum(map(env.problem_count, SPLITS)) == count
    with pytest.raises(InputError):
        make_env("workflow", problems=str(tmp_path / "rows.jsonl"))


def test_its_own_prompts_stay_and_other_files_are_read_as_today(quick, tmp_path):
    for name, text in {"own": CHOICES, "other": CHOICES.replace("Pet", "Animal")}.items():
        (tmp_path / f"{name}.jsonl").write_text(text)
    env = {"id": "workflow", "isolation": "thread", "args": {"problems": str(tmp_path / "own.jsonl")}}
    earlier = {"env": env, "env.read_as": "0.2.0", "env.check_problems": False, "train.steps": 0}
    run = train(quick, earlier, out=tmp_path / "run")
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    del stored["env"]["read_as"], stored["env"]["check_problems"]  # which that release did not have
    (run.path / "config.yaml").write_text(yaml.safe_dump(stored))

    def shows_options(result):
        return set(pd.read_parquet(result["saved"])["prompt"].str.contains("dog")) == {True}

    other = str(tmp_path / "other.jsonl")
    assert not shows_options(evaluate(run))
    assert shows_options(evaluate(run, {"env.args.problems": other}))
    assert shows_options(evaluate(run, {"eval.problems.other": other})["problems"]["other"])


def test_a_finished_variant_that_starts_from_another_stays_finished(quick, tmp_path):
    base = load_config(
        quick, {"sampling.max_new_tokens": 16, "algorithm.name": "at_grpo", "eval.best_by": "success_rate"}
    )
    variants = {"first": {}, "heir": {"train.start_from": "variant:first"}}
    sweep = read_sweep({"base": base, "seeds": [0], "variants": variants})
    jobs, _ = plan_jobs(sweep, tmp_path)
    SweepFolder(tmp_path).describe({job.slot.variant: job.settings for job in jobs}, [0], "first")
    unrecorded = ("env.read_as", "train.start_step", "first: sampling.max_new_tokens")
    for job in jobs:
        settings = {key: value for key, value in job.settings.items() if not key.endswith(unrecorded)}
        job.slot.write({"settings": settings, "result": {}})
        job.slot.run.path.mkdir()
        (job.slot.run.path / "run.json").write_text("{}")
        job.slot.run.metrics.write_text('{"step": 1}\n')
    assert plan_jobs(sweep, tmp_path)[1] == []
