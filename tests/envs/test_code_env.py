import json
import subprocess
import sys
from pathlib import Path

import pytest
from paired_play import on_row, over, reward, scripted
from pettingzoo.test import api_test, seed_test

from marl_llm import InputError, make_env
from marl_llm.sandbox.run import missing_sandbox
from marl_llm_envs.code.grading import read_tests

pytestmark = pytest.mark.skipif(bool(missing_sandbox()), reason=f"no sandbox: {missing_sandbox()}")
ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared/data"
published = pytest.mark.skipif(not (DATA / "code").exists(), reason="needs HumanEval and MBPP")

PROGRAM = "print(abs(int(input())))"
FUNCTION = "def size(x):\n    return abs(x)"
PAIRS = [{"input": str(x), "output": str(abs(x))} for x in (1, 2, 3, -4)]
ROW = {"question": "Print a number's size.", "tests": PAIRS, "solution": PROGRAM}
ASSERTS = ["assert size(-2) == 2", "assert size(3) == 3"]
COLUMNS = {"input": ["-2\n"], "output": ["2\n"]}
FORMATS = {
    "plain": ROW,
    "table": {**ROW, "tests": json.dumps(PAIRS[-1:])},
    "mbpp": {"prompt": "Size.", "code": FUNCTION, "test_imports": ["import math"], "test_list": ASSERTS},
    "mbpp_full": {
        "text": "Size.",
        "code": FUNCTION,
        "test_setup_code": "low = -7",
        "test_list": ["assert size(low) == 7", *ASSERTS],
    },
    "humaneval": {
        "prompt": 'def size(x):\n    """Size."""\n',
        "entry_point": "size",
        "canonical_solution": "    return abs(x)\n",
        "test": "def check(candidate):\n    assert candidate(-2) == 2\n",
    },
    "apps": {
        "question": "Size.",
        "solutions": json.dumps(["print 1", PROGRAM]),
        "input_output": json.dumps({"inputs": ["-2\n"], "outputs": ["2\n"]}),
        "starter_code": "",
    },
    "apps_calls": {
        "question": "Size.",
        "solutions": json.dumps(["class Solution:\n    def size(self, x: List): return abs(x[0])"]),
        "input_output": json.dumps({"fn_name": "size", "inputs": [[[-2]]], "outputs": [[2]]}),
        "starter_code": "class Solution:\n    def size(self, x: List):",
    },
    "code_contests": {
        "description": "Size.",
        "public_tests": COLUMNS,
        "private_tests": {"input": [], "output": []},
        "solutions": {"language": [1, 3], "solution": ["print(raw_input())", PROGRAM]},
    },
}


def from_row(tmp_path, row=ROW, **args):
    return on_row("code", tmp_path, row, **args)


def test_worked_example(tmp_path):
    env = from_row(tmp_path)
    assert reward(env, "print(input())") == 1.55
    assert "print(input())" not in env.last()[0]["prompt"]
    assert reward(env, "Input:\n-5\nOutput:\n5\nInput: 6\nOutput: 7") == 1.35
    prompt = env.last()[0]["prompt"]
    assert "print(input())\nFor -5 the tester expects 5, got -5\nFor 6 the tester expects 7, got 6" in prompt


@pytest.mark.parametrize(
    ("program", "tests", "rewards", "terminated", "success"),
    [
        (FUNCTION, "assert size(-1) == 1", [2.0, 2.0], True, True),
        (FUNCTION, "size(-1) -> 5", [2.0, 1.2], False, True),
        (FUNCTION, "assert True\nassert size(1) == size(1)", [2.0, 1.0], False, True),
        ("def size(x): return x", "size(1) == 1", [1.1, 1.5], True, False),
        ("def size(x): return y", "size(1) == 1", [0.1, 1.0], False, False),
        ("def size(x) return", "", [0.0, 0.0], False, False),
    ],
)
def test_rewards_and_agreement(tmp_path, program, tests, rewards, terminated, success):
    env = from_row(tmp_path, FORMATS["mbpp"])
    assert [reward(env, f"```python\n{program}\n```"), reward(env, tests)] == rewards
    assert (env.terminations["coder"], env.infos["coder"]["success"]) == (terminated, success)


def test_outcome_only_and_solo(tmp_path):
    env = from_row(tmp_path, outcome_only=True)
    assert [reward(env, "print(input())"), reward(env, "")] == [0.75, 0.75]
    for role, reply in (("coder", FUNCTION), ("tester", "size(-9) == 9")):
        env = from_row(tmp_path, FORMATS["mbpp"], solo=role)
        assert (reward(env, ""), over(env), reward(env, reply), over(env)) == (0.0, False, 2.0, True)


def test_ground_truth_changes_no_prompt_and_no_length(tmp_path):
    plays, rewards = [], []
    for tests, solution in ((ASSERTS, FUNCTION), (["assert size(8) == 0"], "def size(x): return 0")):
        env = from_row(tmp_path, {"question": "Write size(x).", "tests": tests, "solution": solution})
        plays.append([])
        for reply in (FUNCTION, "size(1) == 0", FUNCTION, "size(1) == 1"):
            plays[-1].append(env.last()[0]["prompt"])
            env.step(reply)
        rewards.append(env.rewards["tester"])
        assert env.terminations["coder"]
    assert plays[0] == plays[1] and rewards == pytest.approx([2.0, 0.2])


def test_claims_are_literal_distinct_and_few():
    reply = (
        "1. `f('a) == ', k=[2]) == (1, 2)`\nassert f(1) == 2, 'why'\nf(1) -> 2  # again\nf(g()) == 1\nf(1)"
    )
    found = [(claim.given, claim.expected) for claim in read_tests(reply, "f")]
    assert found == [("f('a) == ', k=[2])", "(1, 2)"), ("f(1)", "2")]
    assert len(read_tests("\n".join(f"f({x}) == 0" for x in range(9)), "f")) == 5


@pytest.mark.parametrize("style", ["function", "stdin"])
@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_perfect_team_wins_and_junk_does_not(level, style):
    env = make_env("code", level=level, style=style, max_turns=2)
    for team in (scripted, lambda _: "", lambda _: "banana \0 ```", lambda _: env.last()[0]["prompt"]):
        env.reset(seed=level)
        while not over(env):
            env.step(team(env))
        assert env.last()[4]["success"] == env.terminations["coder"] == (team is scripted)


def test_generated_tasks_are_distinct_and_split():
    env = make_env("code")
    train, test = (
        {env.start(seed, split).task.statement for seed in range(200)} for split in ("train", "test")
    )
    assert len(test) >= 190 and not train & test
    task = next(
        task for seed in range(99) if (task := env.start(seed, "test").task).statement.split()[3] == "times"
    )
    _, _, _, _, a, sign, b = task.statement.rstrip(".").split()
    assert task.tests[1].text == f"assert f(1) == {int(a) + int(b) * (1 if sign == 'plus' else -1)}"


@pytest.mark.parametrize("name", FORMATS)
def test_row_formats(tmp_path, name):
    env = from_row(tmp_path, FORMATS[name], split="train")
    state = env.state()
    assert "abs" not in env.prompt(state, "coder")
    assert env.advance(state, "coder", "def size(x): return x\nprint(0)").team < 1
    assert reward(env, scripted(env)) == 2.0
    assert reward(env, scripted(env)) == 2.0


def test_a_function_body_completes_the_prompt(tmp_path):
    assert reward(from_row(tmp_path, FORMATS["humaneval"]), "```python\n    return abs(x)\n```") == 2.0


def test_a_few_tasks_without_a_reference_are_left_out_of_a_testers_training(tmp_path, caplog):
    files = {}
    for split in ("train", "validation", "test"):
        rows = [
            {"question": f"{split} {n}", "tests": PAIRS, "solution": "print(1)" * bool(n)} for n in range(10)
        ]
        files[split] = tmp_path / f"{split}.jsonl"
        files[split].write_text("\n".join(map(json.dumps, rows)))
    env = make_env("code", problems=files)
    assert [env.problem_count(split) for split in files] == [9, 10, 10]
    assert "train.jsonl: left out 1 of 10 rows" in caplog.text


def test_bad_rows_are_named(tmp_path):
    unsolved = {"question": "Size.", "tests": PAIRS}
    with pytest.raises(InputError, match=r"0.jsonl, line 1: no reference solution"):
        from_row(tmp_path, unsolved, split="train")
    assert from_row(tmp_path, unsolved).problem_count("test") == 1
    assert from_row(tmp_path, unsolved, split="train", solo="coder").problem_count("train") == 1
    with pytest.raises(InputError, match="line 1: the task has no tests"):
        from_row(tmp_path, {**ROW, "tests": []})
    with pytest.raises(InputError, match=r"line 1: The test .* is not valid Python"):
        from_row(tmp_path, {**ROW, "tests": ["assert f("]})


@published
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize(("name", "count"), [("humaneval.jsonl", 164), ("mbpp_sanitized.json", 427)])
def test_published_files(name, count):
    env = make_env("code", problems={"test": DATA / "code" / name})
    assert env.problem_count("test") == count
    for state in (env.start(seed, "test") for seed in range(4)):
        assert env.advance(state, "coder", env.scripted_reply(state, "coder")).team == 1
        assert env.advance(state, "coder", env.prompt(state, "coder")).team == 0


@published
@pytest.mark.slow
def test_every_published_reference_passes_and_no_cheat_does():
    command = [sys.executable, ROOT / "benchmarks/grading.py", DATA, "--only", "code"]
    counts = [
        line.split(": ")[1].split(" tasks")[0]
        for line in subprocess.check_output(command, text=True).splitlines()
    ]
    assert counts == ["164 of 164", *["0 of 164"] * 3, "427 of 427", *["0 of 427"] * 3]


def test_pettingzoo_checks():
    api_test(make_env("code"), num_cycles=5)
    seed_test(lambda: make_env("code"), num_cycles=5)
