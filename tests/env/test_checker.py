import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from marl_llm import InputError
from marl_llm.cli.environments import check_env
from marl_llm.env.checker import check_environment
from marl_llm.sandbox.run import missing_sandbox

HERE = Path(__file__).parent
BROKEN = f"{HERE}/broken_envs.py"
needs_sandbox = pytest.mark.skipif(bool(missing_sandbox()), reason="there is no sandbox on this machine")


@pytest.mark.parametrize("name", ["Sum", "Forfeit", "Relay", "Vote", "Double"])
def test_valid_environments_raise_no_alarm(name):
    report = check_environment(f"{BROKEN}:{name}", {}, episodes=2)
    assert report.findings == []
    assert report.episodes["junk"] == 6


@pytest.mark.parametrize(
    ("id", "args"),
    [
        ("plan_path", {}),
        pytest.param("plan_path", {"team": "tool"}, marks=needs_sandbox),
        pytest.param("sokoban", {}, marks=needs_sandbox),
        pytest.param("sudoku", {}, marks=needs_sandbox),
        pytest.param("math", {}, marks=[needs_sandbox, pytest.mark.slow]),
        pytest.param("code", {}, marks=[needs_sandbox, pytest.mark.slow]),
    ],
)
def test_built_in_environments_raise_no_alarm(id, args):
    report = check_environment(id, args, episodes=1)
    assert report.findings == [] and report.wins["scripted"] == 3


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("EmptyWins", "exploit", "Empty replies succeed"),
        ("JunkWins", "exploit", "Junk replies succeed"),
        ("EchoWins", "exploit", "Echoed replies succeed"),
        ("Crashes", "api", "broken_envs.py, line"),
        ("Exits", "api", "SystemExit"),
        ("NeverAccumulates", "api", "last() gives 'a' the reward 0.0"),
        ("SuccessAsText", "api", "must be true or false"),
        ("KeepsTheFinished", "api", "leaves it in the environment's agents"),
        ("NoEnvironment", "api", "must be a PettingZoo"),
        ("HidesChoices", "api", "Rename the attribute"),
        ("NotFinite", "reward", "nan"),
        ("Endless", "ending", "No end after 20 replies"),
        ("ChangesState", "fork", "Forks share state"),
        ("KeepsStateOnSelf", "fork", "Forks share state"),
        ("SharedGenerator", "fork", "generator"),
        ("SeededWhenBuilt", "seed", "does not reproduce"),
        ("DropsSeedZero", "seed", "Train seed 0 does not reproduce"),
    ],
)
def test_each_fault_gives_its_one_finding(name, kind, message):
    (finding,) = check_environment(f"{BROKEN}:{name}", {}, episodes=1, max_replies=20).findings
    assert finding.kind == kind and message in finding.message


@pytest.mark.parametrize(
    ("name", "doing"),
    [
        ("Blocks", "playing empty replies"),
        ("BlocksWhenBuilt", "building"),
        ("BlocksTheLoop", "playing empty replies"),
        pytest.param("IgnoresCancellation", "playing empty replies", marks=pytest.mark.slow),
    ],
)
def test_a_call_that_never_returns_is_a_finding(name, doing):
    (finding,) = check_environment(f"{BROKEN}:{name}", {}, timeout=1).findings
    assert finding.kind == "ending" and doing in finding.message and "broken_envs.py, line" in finding.message


def test_a_split_without_problems_is_a_note(tmp_path):
    (tmp_path / "one.txt").write_text(".1434.2112.4341.")
    report = check_environment("sudoku", {"problems": str(tmp_path / "one.txt"), "solo": "planner"})
    assert report.findings == [] and "There are no test problems." in report.notes


def test_a_wrong_argument_is_bad_input_and_no_finding():
    with pytest.raises(InputError, match="Did you mean 'size'"):
        check_environment("plan_path", {"sise": 4})


def test_the_command_exits_1_on_a_finding():
    app = typer.Typer()
    app.command()(check_env)
    clean = CliRunner().invoke(app, ["plan_path", "size=4", "--episodes", "1"])
    assert clean.exit_code == 0 and "scripted replies: 3 of 3 succeed" in clean.stdout
    faulty = CliRunner().invoke(app, [f"{BROKEN}:EchoWins", "--episodes", "1"])
    assert faulty.exit_code == 1 and "Finding (exploit): Echoed" in faulty.stdout


def in_a_process(code):
    code = f"import sys; from marl_llm.env.checker import check_environment as check; {code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_no_torch_is_imported():
    code = "import marl_llm.cli.environments; check('plan_path', {}, episodes=1)"
    assert in_a_process(f"{code}; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.slow
def test_compiled_code_that_never_returns_ends_the_process():
    result = in_a_process(
        f"sys.path.append({str(HERE)!r}); check('broken_envs:HoldsTheInterpreter', {{}}, timeout=2)"
    )
    assert result.returncode == 1 and "broken_envs.py" in result.stderr
