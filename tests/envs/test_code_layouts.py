"""Rows of LiveCodeBench, APPS and verl, judged as the source of each one's judge says."""

import base64
import json
import pickle
import zlib

import pytest
from paired_play import on_row

from marl_llm.problems import Row
from marl_llm.sandbox.run import missing_sandbox
from marl_llm_envs.code import rows
from marl_llm_envs.code.grading import grade_reply
from marl_llm_envs.code.rows import parse_task

pytestmark = pytest.mark.skipif(bool(missing_sandbox()), reason=f"no sandbox: {missing_sandbox()}")
STARTER = "class Solution:\n    def add(self, xs: List[int], word: str) -> List[int]:\n        "
RIGHT = STARTER + "return [x + len(word) for x in xs]"


def functional(given, result):
    return {"input": given, "output": result, "testtype": "functional"}


def packed(value, protocol=4):
    return base64.b64encode(zlib.compress(pickle.dumps(value, protocol))).decode()


def livecodebench(**changes):
    return {
        "question_title": "Add",
        "question_content": "Add the word's length to each item.",
        "starter_code": STARTER,
        "public_test_cases": json.dumps([functional('[1, 2]\n"ab"', "[3, 4]")]),
        "private_test_cases": packed(json.dumps([functional('[5]\n""', "[5]")])),
        "metadata": json.dumps({"func_name": "add"}),
    } | changes


def passed(folder, row, program, **args):
    env = on_row("code", folder, row, solo="coder", **args)
    env.step(f"```python\n{program}\n```\nExample:\n```python\nprint(Solution().add([1], 'a'))\n```")
    return env.infos["coder"]["hidden_passed"]


@pytest.mark.parametrize(
    ("program", "share"),
    [
        (RIGHT, 1),
        (f"from __future__ import annotations\n{RIGHT}", 1),
        (STARTER + "return tuple(map(partial(add, Counter(word).total()), deque(xs)))", 1),
        ("def add(xs, word): return [pow(x + len(word), 1, 99) for x in xs]", 1),
        (STARTER + "return xs", 0.5),
        (STARTER + "return xs[0] + len(word)", 0),
    ],
)
def test_livecodebench_functions(tmp_path, program, share):
    assert passed(tmp_path, livecodebench(), program) == share


def test_a_mapping_picks_the_tests(tmp_path):
    fields = {"question": "question_content", "tests": "private_test_cases"}
    assert passed(tmp_path, livecodebench(), STARTER + "return xs", fields=fields) == 1


def test_livecodebench_programs_have_its_imports():
    tests = json.dumps([{"input": "4 6\n", "output": "2\n", "testtype": "stdin"}])
    row = livecodebench(starter_code="", metadata="{}", public_test_cases=tests, private_test_cases="[]")
    assert grade_reply(parse_task(row), "print(gcd(*map(int, sys.stdin.read().split())))") == 1


def test_an_implicit_import_does_not_stand_in_for_the_function():
    row = livecodebench(public_test_cases=[functional("1\n2", "3")], private_test_cases="")
    assert grade_reply(parse_task(row), "print(0)") == 0


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_compressed_tests_in_any_protocol(protocol):
    assert rows.unpacked(packed('["é\\n"]', protocol)) == '["é\\n"]'


def test_pickled_objects_are_never_loaded(tmp_path):
    class Folder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    with pytest.raises(ValueError, match="never loaded"):
        parse_task(livecodebench(private_test_cases=packed(Folder())))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"private_test_cases": packed("[]" * 9)[:-12]}, "cannot read the compressed tests"),
        ({"private_test_cases": packed(" " * 2**21)}, "more than 1 MB"),
        ({"public_test_cases": [functional("x = 1", "1")]}, "not JSON"),
        ({"public_test_cases": [{"input": "", "output": "", "testtype": "file"}]}, "'testtype' must be"),
        ({"metadata": "{}", "starter_code": ""}, "name no function"),
    ],
)
def test_bad_rows_are_refused(changes, message, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_UNPACKED_BYTES", 2**20)
    with pytest.raises(ValueError, match=message):
        parse_task(livecodebench(**changes))


@pytest.mark.parametrize(
    ("arguments", "result", "expression", "share"),
    [
        ([2], [[[0, [0]], [1, [1]]]], "[(i, (i,)) for i in range(x)]", 1),
        ([2], {"0": 0, "1": 1}, "{i: i for i in range(x)}", 1),
        (["11"], [{"1": 2}], "Counter(x)", 1),
        ([{"1": 5}], [5], "x[1]", 1),
        ([{"a": 5}], [5], "x['a']", 1),
        ([9], [3], "np.int64(sqrt(x))", 1),
        ([1], [float("inf")], "math.inf", 1),
        ([1], [1, 2], "1", 0),
        ([1], ["1"], "1", 0),
        ([1], [{"1": 0}], "{1: 9, '1': 0}", 0),
        ([1], [[1]], "[__import__('unittest.mock').mock.ANY]", 0),
    ],
)
def test_apps_values(arguments, result, expression, share):
    tests = json.dumps({"fn_name": "f", "inputs": [arguments], "outputs": [result]})
    task = parse_task({"question": "Write f.", "input_output": tests})
    assert grade_reply(task, f"def f(x): return {expression}") == share


@pytest.mark.parametrize(
    "tests",
    [
        {"inputs": ["-2\n"], "outputs": ["2\n"]},
        {"fn_name": "size", "inputs": ["-2"], "outputs": ["[2]"]},
        {"fn_name": "size", "inputs": [[-2]], "outputs": [[2]]},
        {"fn_name": "size", "assert_case": ["assert size(-2) == 2"]},
        {"functional": "def check(f):\n    assert f(-2) == 2\ncheck(size)"},
        ["assert size(-2) == 2"],
        [functional("-2", "2") | {"metadata": {"func_name": "size"}}],
    ],
)
def test_verl_rows(tmp_path, tests):
    row = {
        "prompt": [{"role": "user", "content": "Give a number's size."}],
        "reward_model": {"style": "rule", "ground_truth": json.dumps(tests)},
    }
    program = "def size(x): return {}\nif __name__ == '__main__': print(size(int(input())))"
    assert [passed(tmp_path, row, program.format(result)) for result in ("abs(x)", "x")] == [1, 0]


def test_a_method_that_is_passed_to_a_check_is_the_function():
    test = "def check(f):\n    assert f(-2) == 2\ncheck(Solution().size)"
    assert parse_task({"question": "Size.", "tests": [test]}).function == "Solution().size"


def test_a_workflow_grades_the_solution_and_not_its_example(tmp_path):
    env = on_row("workflow", tmp_path, livecodebench(), grader="code", roles={"coder": ""})
    env.step(f"```python\n{RIGHT}\n```\nTry:\n```python\nprint(Solution().add([1], 'a'))\n```")
    assert env.rewards["coder"] == 1


@pytest.mark.parametrize(
    ("stored", "result", "share"),
    [
        ("0.7", "7 * 0.1", 1),
        ("[[0.3], 2.33333]", "[[3 * 0.1], 7 / 3]", 1),
        ("0.7", "0.701", 0),
        ("[0.7]", "[0.7, 0.7]", 0),
        ("3", "3.0000001", 0),
        ("9" * 4400, "10**4400 - 1", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_result_may_be_a_float_or_a_very_long_number(stored, result, share):
    row = {"question": "f(x)", "tests": [functional("1", stored)], "entry_point": "f"}
    assert grade_reply(parse_task(row), f"def f(x): return {result}") == share


def test_a_program_may_print_a_very_long_number():
    task = parse_task({"question": "Nines.", "input": "4400", "output": "9" * 4400})
    assert grade_reply(task, "print(10 ** int(input()) - 1)") == 1


def test_a_statement_gets_the_name_that_its_tests_call():
    tests = {"fn_name": "count", "inputs": [["otter"]], "outputs": [[2]]}
    row = {"question": "Please count vowels.", "input_output": tests, "solution": "def count(word): return 2"}
    assert parse_task(row).statement == "Please count vowels.\ndef count(word):"


def test_mbpp_plus_is_graded_by_its_added_tests_too():
    row = {"prompt": "Halve.", "test_list": ["assert half(2) == 1"], "test": "assert half(7) == 3.5"}
    task = parse_task(Row.of(row))
    assert grade_reply(task, "def half(x): return x / 2") == 1
    assert grade_reply(task, "def half(x): return x // 2") < 1


def test_a_test_may_name_its_own_function():
    tests = [{"type": "function_call", "fn_name": "half", "input": [2], "output": [1]}]
    task = parse_task(Row.of({"problem": "Halve.", "tests": tests}))
    assert "half(" in task.statement and grade_reply(task, "def half(x): return x // 2") == 1


def test_a_statement_in_several_columns_is_shown_whole():
    row = {"description": "Double.", "input_format": "A number.", "output_format": None}
    task = parse_task(Row.of(row | {"official_tests": [{"input": "1", "output": "2"}]}))
    assert task.statement == "Double.\n\nInput:\nA number."
    row = {"prompt": "import math\n", "problem_description": "Halve.", "starter_code": "def half(x):"}
    row |= {"entry_point": "half", "test": "def check(f):\n    assert f(2) == 1"}
    assert parse_task(Row.of(row)).statement == "Halve.\ndef half(x):"
