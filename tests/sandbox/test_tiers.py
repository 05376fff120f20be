"""Which tier a machine gets, what it is told, and that the graders and environments work there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from restricted import command, ordinary_user, run_restricted

from marl_llm import InputError
from marl_llm.grading import Limits, require_sandbox, run_python

ROOT = Path(__file__).parents[2]
on_landlock = pytest.mark.parametrize("tier", ["landlock"], indirect=True)
on_namespaces = pytest.mark.parametrize("tier", ["namespaces"], indirect=True)
GRADES = f"""
print(require_sandbox().name, grade_code("x = 1", ["assert x == 1", "assert x == 2"]).passed)
print(run_python("open({__file__!r})").failure.partition(":")[0])
"""
REFUSES = """
try:
    grade_code("x = 1", ["assert x == 1"])
except ValueError as error:
    print(type(error).__name__, error)
"""


@pytest.fixture
def automatic(tier, monkeypatch):
    """Leaves the choice to the machine, once `tier` is known to work on it."""
    monkeypatch.delenv("MARL_LLM_SANDBOX", raising=False)


@on_namespaces
def test_namespaces_come_first_and_need_no_warning(automatic):
    done = run_restricted("", GRADES)
    assert (done.stdout, done.stderr) == ("namespaces 1\nFileNotFoundError\n", "")


@on_namespaces
@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ("docker", "unshare: Operation not permitted"),
        ("ubuntu", "mount: Permission denied"),
        pytest.param("no-capabilities", "uid_map: Operation not permitted", marks=pytest.mark.slow),
    ],
)
def test_without_namespaces_landlock_is_chosen_and_named_once(automatic, machine, cause):
    if machine == "no-capabilities" and os.geteuid() != 0:
        pytest.skip("this already runs as an ordinary user")
    done = run_restricted(machine, GRADES)
    assert done.stdout == "landlock 1\nPermissionError\n"
    (warning,) = done.stderr.splitlines()
    assert "tier 'landlock'" in warning and cause in warning and "whether a path exists" in warning


@pytest.mark.slow
@on_landlock
@pytest.mark.parametrize("machine", ["docker", "ubuntu"])
def test_an_ordinary_user_gets_it_too(automatic, machine):
    assert run_restricted(machine, GRADES, **ordinary_user()).stdout == "landlock 1\nPermissionError\n"


@on_landlock
@pytest.mark.parametrize(
    ("lack", "cause"),
    [
        ("no-landlock", "the kernel has no Landlock"),
        pytest.param("idle-landlock", "does not keep files out of reach", marks=pytest.mark.slow),
        pytest.param("no-seccomp", "seccomp: Function not implemented", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_names_each_cause_and_the_setting_overrides_it(automatic, lack, cause, job_folders):
    override = "import os\nos.environ['MARL_LLM_SANDBOX'] = 'off'\n"
    override += "print(grade_code('x = 1', 'assert x == 1').passed)"
    refusal, passed = run_restricted(f"docker,{lack}", REFUSES + override).stdout.splitlines()
    assert refusal.startswith("InputError") and "unshare: Operation not permitted" in refusal
    assert cause in refusal and "user namespaces" in refusal and "MARL_LLM_SANDBOX=off" in refusal
    assert passed == "1" and not list(job_folders.iterdir())


@on_landlock
def test_a_tier_that_is_asked_for_has_no_fallback(tier, monkeypatch):
    monkeypatch.setenv("MARL_LLM_SANDBOX", "namespaces")
    refusal = run_restricted("docker", REFUSES).stdout
    assert "tier 'namespaces' did not start" in refusal and "landlock" not in refusal


def test_the_sandbox_being_off_is_warned_of(monkeypatch):
    monkeypatch.setenv("MARL_LLM_SANDBOX", "off")
    script = "from marl_llm.grading import run_python\nrun_python('')\nrun_python('')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    (warning,) = done.stderr.splitlines()
    assert "The sandbox is off" in warning and require_sandbox().lacks[0] in warning


def test_unprotected_programs_still_time_out(monkeypatch, job_folders):
    monkeypatch.setenv("MARL_LLM_SANDBOX", "off")
    assert run_python("import time\ntime.sleep(5)", limits=Limits(seconds=0.2)).timed_out
    assert not list(job_folders.iterdir())


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(InputError, match="'seconds' must be a positive number"):
        Limits(seconds=0)
    monkeypatch.setenv("MARL_LLM_SANDBOX", "no")
    with pytest.raises(InputError, match="'landlock' or 'off', not 'no'"):
        run_python("")


@pytest.mark.slow
@on_landlock
@pytest.mark.parametrize(
    ("machine", "tests"),
    [
        ("docker", "sandbox/test_sandbox.py sandbox/test_landlock_tier.py sandbox/test_files.py"),
        ("ubuntu", "sandbox/test_sandbox.py"),
        ("docker", "grading/test_grade_code.py envs/test_code_env.py env/test_sandbox_time.py"),
    ],
)
def test_other_tests_pass_where_namespaces_are_denied(automatic, machine, tests, tmp_path):
    paths = [f"tests/{name}" for name in tests.split()]
    marks = "" if tests.startswith("sandbox/") else "not slow"  # the others' slow tests take minutes
    options = [
        "-q",
        "-rs",
        "-m",
        marks,
        "-k",
        "not namespaces",
        "-pno:cacheprovider",
        f"--basetemp={tmp_path}",
    ]
    pytest_there = [*command(machine), "-m", "pytest", *options, *paths]
    done = subprocess.run(pytest_there, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "no sandbox" not in done.stdout, done.stdout[-5000:]


ENVIRONMENT = """
from marl_llm import TextEnv, Transition
from marl_llm.grading import require_sandbox
from marl_llm.tools import python

class Runs(TextEnv):
    possible_agents, max_turns = ["coder"], 1

    def __init__(self):
        require_sandbox()

    def start(self, seed, split):
        return ""

    def prompt(self, state, agent):
        return "Go."

    def advance(self, state, agent, reply):
        folder = python().function("import os; print(os.getcwd())")
        return Transition(state, team=1.0, done=True, success="marl-llm-sandbox-" in folder)
"""


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
@on_landlock
@pytest.mark.parametrize("where", ["env.isolation=process", "ray.rollout_workers=1"])
def test_a_run_trains_where_namespaces_are_denied(automatic, where, tiny, tmp_path):
    if where.startswith("ray"):
        pytest.importorskip("ray")
    (tmp_path / "runs_code.py").write_text(ENVIRONMENT)
    script = (
        "import sys\nfrom marl_llm import train\n"
        "run = train({'env': {'id': 'runs_code.py:Runs'}}, sys.argv[1:], out='run')\n"
        "print(*run.metrics['train/success_rate'])"
    )
    settings = [f"model.name={tiny()}", "sampling.max_new_tokens=2", "eval.every=0", where]
    settings += ["train.steps=1", "train.episodes_per_step=1"]
    training = [*command("docker"), "-c", script, *settings]
    quiet = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(training, cwd=tmp_path, env=quiet, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["1.0"], done.stderr
    assert "tier 'landlock'" in done.stderr
