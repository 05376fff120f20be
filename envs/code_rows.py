"""Reads a programming task from a row: HumanEval, MBPP, APPS, CodeContests, or a plain list of tests."""

import ast
import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from marl_llm.grading.cases import Exchange, Script, read_test
from marl_llm.grading.extract import UNTRUSTED, compiles
from marl_llm_envs.question_rows import field_name, text_field

Row = Mapping[str, Any]
_STATEMENT = ("question", "prompt", "description", "problem", "text")
_TESTS = ("tests", "test_list", "test_cases", "input_output", "test", "inputs", "input")
_CONTEST_TESTS = ("public_tests", "private_tests", "generated_tests")
_REFERENCE = ("solution", "reference", "code", "canonical_solution", "solutions")
_PYTHON_3 = (3, "PYTHON3")  # in CodeContests' list of languages


@dataclass(frozen=True)
class Task:
    statement: str
    tests: tuple[Exchange | Script, ...]
    reference: str | None
    function: str | None = None  # as a test calls it; None if the program reads standard input
    preamble: str = ""  # code that the statement shows, and that a reply need not repeat

    def source(self, program: str) -> str:
        """The program after the code that the task shows. Without a `def`, it is that function's body."""
        if f"def {self.function}(" in self.preamble and f"def {self.function}(" not in program:
            program = textwrap.indent(program, "    ")
        return f"{self.preamble}\n{program}".lstrip("\n")


def parse_task(row: Row) -> Task:
    if all(name in row for name in ("prompt", "entry_point", "test")) and "def check(" in str(row["test"]):
        return _human_eval(row)
    statement, reference = text_field(row, _STATEMENT), _reference(row)
    if starter := row.get("starter_code"):
        statement += f"\n{str(starter).strip()}"
    if any(name in row for name in _CONTEST_TESTS) and "tests" not in row:
        given = [test for name in _CONTEST_TESTS for test in _listed(_decoded(row.get(name) or []))]
    else:
        name = field_name(row, _TESTS)
        value = {"inputs": [row[name]], "outputs": [row["output"]]} if name == "input" else row[name]
        value = _decoded(row if name == "inputs" else value)
        if isinstance(value, Mapping) and value.get("fn_name"):
            return _call_based(statement, reference, value)
        given = _listed(value)
    imports = "".join(f"{line}\n" for line in _listed(_decoded(row.get("test_imports") or [])))
    setup = f"{imports}{row.get('test_setup_code') or ''}\n".lstrip()
    tests = _checked([setup + test if isinstance(test, str) else test for test in given])
    scripts = [test for test in tests if isinstance(test, Script)]
    if not scripts:
        return Task(statement, tests, reference)
    function = row.get("entry_point") or _function_under_test(scripts[0])
    if not re.search(rf"\b{re.escape(function)}\(", statement):
        statement += f"\n{_signature(function, reference)}"
    return Task(statement, tests, reference, function)


def parse_task_with_reference(row: Row) -> Task:
    task = parse_task(row)
    if not task.reference:
        raise ValueError(
            "no reference solution in Python 3, which the tester's reward needs. Add a field 'solution', "
            "train with solo=coder or outcome_only=true, or only evaluate, with problems={test: PATH}."
        )
    return task


def task_statement(task: Task) -> str:
    return task.statement


def _human_eval(row: Row) -> Task:
    preamble, function = str(row["prompt"]), text_field(row, ["entry_point"])
    if not compiles(preamble):
        raise ValueError("'prompt' must be valid Python: a function's first line and its docstring.")
    # Some tests call helpers from the prompt. They get their own copies, which no reply can change.
    helpers = [top for top in ast.parse(preamble, UNTRUSTED).body if getattr(top, "name", "") != function]
    test = "\n".join([*map(ast.unparse, helpers), row["test"], f"check({function})"])
    task = Task(preamble.strip(), _checked([test]), None, function, preamble)
    body = row.get("canonical_solution")
    return replace(task, reference=preamble + body) if body else task


def _call_based(statement: str, reference: str | None, tests: Row) -> Task:
    """APPS lists a call's arguments, and wraps some of the results in a list."""
    function = f"Solution().{tests['fn_name']}" if "class Solution" in statement else tests["fn_name"]
    texts = [
        f"got = {function}(*{test['input']!r})\n"
        "got = list(got) if isinstance(got, tuple) else got\n"
        f"assert {test['output']!r} in (got, [got])"
        for test in _listed(tests)
    ]
    return Task(statement, _checked(texts), reference, function, "from typing import *\n")


def _reference(row: Row) -> str | None:
    name = next((name for name in _REFERENCE if row.get(name)), None)
    value = row[name] if name else None
    if name == "solutions":
        value = _decoded(value)
        if isinstance(value, Mapping):
            pairs = zip(value["language"], value["solution"], strict=True)
            value = [source for language, source in pairs if language in _PYTHON_3]
        return next((one for one in _listed(value) if isinstance(one, str) and compiles(one)), None)
    if value is not None and not (isinstance(value, str) and compiles(value)):
        raise ValueError(f"'{name}' must be a valid Python 3 program.")
    return value


def _decoded(value: Any) -> Any:
    """Tables hold lists as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f"{value!r:.60} is not valid JSON: {error}.") from error
    return value


def _listed(value: Any) -> list[Any]:
    """A list, from itself, from one item, or from a column of inputs and one of outputs."""
    if isinstance(value, Mapping):
        inputs, outputs = (_decoded(value.get(f"{key}s", value.get(key))) for key in ("input", "output"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise ValueError(f"the tests have {len(inputs)} inputs but {len(outputs)} outputs.")
            return [{"input": one, "output": other} for one, other in zip(inputs, outputs, strict=True)]
    return value if isinstance(value, list) else [value] if value else []


def _checked(tests: list[Any]) -> tuple[Exchange | Script, ...]:
    if not tests:
        raise ValueError("the task has no tests, so every program would pass.")
    return tuple(map(read_test, tests))


def _function_under_test(test: Script) -> str:
    """The outermost call, in the last assertion, of a name that the candidate defines."""
    for statement in reversed(ast.parse(test.text, UNTRUSTED).body):
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and ast.unparse(node.func).partition("().")[0] in test.wanted:
                return ast.unparse(node.func)
    raise ValueError("cannot tell which function the tests call. Name it in a field 'entry_point'.")


def _signature(function: str, reference: str | None) -> str:
    """MBPP's statements do not name the function. Its first line tells that without showing a test."""
    for node in ast.parse(reference or "", UNTRUSTED).body:
        if isinstance(node, ast.FunctionDef) and node.name == function:
            return f"def {function}({ast.unparse(node.args)}):"
    return f"It is called as {function}(...)."
