"""Exports that bring their environment, as a colleague gets them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from marl_llm import InputError, evaluate, load_team, train
from marl_llm.teams.export import export_team

ENV = """
import os
from pathlib import Path
from marl_llm import TextEnv, Transition, load_problems
from scoring.lengths import score

if "RAN" in os.environ:
    Path(os.environ["RAN"]).touch()

class Riddles(TextEnv):
    possible_agents = ["first"]
    metadata = {"measure": "info/length"}

    def __init__(self, problems, intro, mode="easy", header=None, api_key=None):
        assert mode in ("easy", "hard")
        self.rows, self.intro = load_problems(problems), f"{intro} {mode}"

    def start(self, seed, split):
        return self.rows.pick(seed, split)["question"]

    def problem_count(self, split):
        return self.rows.count(split)

    def prompt(self, state, agent):
        return f"{self.intro} {state}"

    def advance(self, state, agent, reply):
        return Transition(state, team=score(reply), done=True, info={"length": score(reply) / 2})
"""
SECRETS = {"header": "Send Bearer sk4f9a77c1d2e3b4a5f6 with it", "api_key": "open the pod bay doors"}


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny):
    """A run's test result and its exports, once the author's own files are gone."""
    home, shared = tmp_path_factory.mktemp("author"), tmp_path_factory.mktemp("shared")
    (home / "scoring").mkdir()
    (home / "riddles.py").write_text(ENV)
    (home / "scoring/__init__.py").write_text("from . import units")
    (home / "scoring/units.py").write_text("")
    (home / "scoring/lengths.py").write_text("def score(reply):\n    return sum(reply.encode()) % 7")
    (home / "diary.py").write_text("")
    rows = (json.dumps({"question": f"riddle number {number}", "answer": "x"}) for number in range(60))
    (home / "rows.jsonl").write_text("\n".join(rows))
    args = {
        "problems": str(home / "rows.jsonl"),
        "intro": "Answer this in a word:",
        "mode": "hard",
        **SECRETS,
    }
    config = {
        "model": {"name": tiny(), "device": "cpu"},
        "env": {"id": f"{home}/riddles.py:Riddles", "args": args},
        "sampling": {"max_new_tokens": 3},
        "train": {"steps": 1, "episodes_per_step": 2, "lr": 0.01},
        "eval": {"episodes": 4},
    }
    run = train(config, out=home / "run")
    result = evaluate(run)
    export_team(run, shared / "bare")
    export_team(run, shared / "code", with_code=True)
    export_team(run, shared / "all", with_problems=True)
    shutil.move(home / "rows.jsonl", shared / "own.jsonl")
    shutil.rmtree(home)
    for name in [name for name in sys.modules if name.startswith("scoring")]:
        del sys.modules[name]
    return shared, result, {"model.name": tiny(), "env.args.header": None, "env.args.api_key": None}


def test_only_what_the_environment_needs_is_shipped(made):
    shared, _, _ = made
    code = ["riddles.py", "scoring/__init__.py", "scoring/lengths.py", "scoring/units.py"]
    for name, expected in {"bare": [], "code": code, "all": sorted([*code, "rows.jsonl"])}.items():
        files = shared / name / "environment/files"
        assert (
            sorted(str(file.relative_to(files)) for file in files.rglob("*.*") if file.suffix != ".pyc")
            == expected
        )
        everything = b"".join(file.read_bytes() for file in (shared / name).rglob("*") if file.is_file())
        assert not any(text.encode() in everything for text in ("sk4f9", "pod bay", str(shared.parent)))
        assert (b"riddle number" in everything, b"in a word" in everything) == (name == "all", name != "bare")
    assert "a mean length of" in (shared / "all/README.md").read_text()


def test_no_code_runs_without_consent(made, monkeypatch, tmp_path, command):
    shared, _, supplied = made
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    code, _, err = command("eval", shared / "all", f"model.name={supplied['model.name']}")
    assert code == 2 and "--trust-code" in err
    with pytest.raises(InputError, match="trust_code=True"):
        load_team(shared / "all", supplied).play()
    assert not (tmp_path / "ran").exists()
    assert load_team(shared / "all", supplied, trust_code=True).play().trajectories
    assert (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="no team that was exported with its code"):
        load_team(shared / "bare", supplied, trust_code=True)


def test_a_colleague_gets_the_authors_result(made):
    shared, result, supplied = made
    assert evaluate(shared / "all", supplied, trust_code=True)["by_problem"] == result["by_problem"]
    with pytest.raises(InputError, match=r"env\.args\.problems: withheld"):
        evaluate(shared / "code", supplied, trust_code=True)
    own = supplied | {"env.args.problems": str(shared / "own.jsonl")}
    assert evaluate(shared / "code", own, trust_code=True)["by_problem"] == result["by_problem"]
    assert not (shared / "all/evals").exists()


@pytest.mark.slow
def test_a_new_process_needs_only_the_export(made, tmp_path):
    shared, result, supplied = made
    overrides = [f"{key}={value or 'null'}" for key, value in supplied.items()]
    team = shutil.copytree(shared / "all", tmp_path / "moved")
    arguments = [sys.executable, "-m", "marl_llm", "eval", team.name, *overrides, "--trust-code", "--json"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(arguments, cwd=tmp_path, env=variables, capture_output=True, check=True)
    assert json.loads(done.stdout)["info/length"] == result["info/length"]
