"""A plain install trains, and each feature that needs an extra names it before a model loads."""

import os
import subprocess
import sys

import pytest

HIDDEN = ("bm25s", "latex2sympy2_extended", "matplotlib", "openai", "starlette", "trueskill", "uvicorn")
PROGRAM = """
import sys

import pytest
import marl_llm
from marl_llm.cli import main

model, out = sys.argv[1:]
small = {"model.name": model, "train.steps": 1, "train.episodes_per_step": 2, "eval.episodes": 2}
run = marl_llm.train("quickstart", small | {"eval.every": 1}, out=out + "/run")
assert len(run.metrics) == 1 and marl_llm.evaluate(run)["episodes"] == 2

def no_model(*args, **kwargs):
    raise AssertionError("a model was loaded")

import marl_llm.model.pool
marl_llm.model.pool.ModelPool.__init__ = no_model
needs = [
    ("math", {"env.id": "math"}),
    ("search", {"env.id": "r_search"}),
    ("self-play", {"env.id": "kuhn_poker", "recipes.self_play": True}),
    ("serve", {"env.id": "program", "env.args": {"run": "programs:relay", "roles": ["first", "second"]}}),
]
for extra, overrides in needs:
    with pytest.raises(marl_llm.InputError, match=f"extra '{extra}'"):
        marl_llm.train({}, small | overrides, out=out + "/refused")
with pytest.raises(marl_llm.InputError, match="extra 'report'"):
    marl_llm.sweep({"seeds": [0], "variants": {"a": small}}, out=out + "/sweep")
for command in ["serve", out + "/run", "--port", "0"], ["crossplay", out + "/run", "--plot", out + "/a.png"]:
    with pytest.raises(SystemExit, match="2"):
        main(command)
"""


@pytest.mark.slow
def test_without_the_extras(tiny, tmp_path):
    # Python runs this file in every process, so an environment's own lacks the libraries too.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))")
    path = os.pathsep.join([str(tmp_path), os.path.dirname(__file__)])
    command = [sys.executable, "-c", PROGRAM, tiny(), tmp_path]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "extra 'serve'" in done.stderr and "extra 'report'" in done.stderr
