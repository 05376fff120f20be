"""Reads a programming task from a row of HumanEval, MBPP, APPS, LiveCodeBench and the like."""

import ast
import base64
import json
import pickletools
import re
import textwrap
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from marl_llm.grading import CallTest, ScriptTest, StdinTest, compiles, read_test
from marl_llm.problems import Row, tolerated
from marl_llm_envs.code.solution import defines, parse
from marl_llm_envs.common.question_rows import field_name, text_field

Judge = Literal["apps", "livecodebench"]

_MOST_UNPACKED_BYTES = 2**29
_COMPRESSED = re.compile(r"e[AFJN][A-Za-z0-9+/]{8,}=*")  # zlib's header in base64
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}

# Of equal names the last counts: `builtins` restores `pow`, and `random` ends as the module.
_SHARED_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random"),
    *("statistics", "itertools", "functools", "operator", "io", "sys", "json"),
)
_IMPORTS = {
    "livecodebench": (
        "".join(f"from {name} import *\n" for name in (*_SHARED_MODULES, "builtins", "typing"))
        + f"import {', '.join(_SHARED_MODULES)}\n"
        + "sys.setrecursionlimit(50_000)\n"
    ),
    "apps": (
        "from typing import *\n"
        "import collections, fractions, heapq, itertools, math, random, sys, time\n"
        "from collections import ChainMap, Counter, OrderedDict, defaultdict, deque\n"
        "from functools import lru_cache\n"
        "from heapq import *\n"
        "from itertools import accumulate, combinations, permutations, product\n"
        "from math import ceil, cos, exp, fabs, floor, gcd, log, log2, sin, sqrt, tan\n"
        "from sys import stdin, stdout\n"
    ),
}


def implicit_imports(judge: Judge, program: str) -> str:
    """Returns the imports that `judge` runs before a program."""
    if judge == "apps" and "np." in program:  # NumPy is slow to import, so only if it is used
        return _IMPORTS[judge] + "import numpy as np\n"
    return _IMPORTS[judge]


def read_call(test: Any, function: str, rules: Judge) -> CallTest:
    """Reads one stored call of `function`, with its expected result.

    APPS stores a list of arguments and a value. LiveCodeBench stores JSON, one argument a line.
    """
    if not (isinstance(test, Mapping) and {"input", "output"} <= test.keys()):
        raise ValueError(f"a test of {function} needs the keys 'input' and 'output', not {test!r:.60}.")
    given, result = test["input"], test["output"]
    if isinstance(given, list):
        return CallTest(function, json.dumps(given), json.dumps(result), "apps")
    lines = [line for line in str(given).split("\n") if line.strip()]
    result = result if isinstance(result, str) else json.dumps(result)
    for text in (*lines, result):
        try:
            json.loads(text, parse_int=str)  # Python would refuse a number of over 4,300 digits
        except json.JSONDecodeError as error:
            raise ValueError(
                f"a test of {function} holds {text!r:.60}, which is not JSON. Write each "
                "argument as JSON on a line of its own, and the result as JSON."
            ) from error
    return CallTest(function, f"[{','.join(lines)}]", result, rules)


def unpacked(text: str) -> str:
    """Returns the JSON that LiveCodeBench pickled and compressed. Other text is unchanged.

    The pickle is never loaded: its one string is read from its opcodes.
    """
    if not _COMPRESSED.fullmatch(text):
        return text
    try:
        stream = zlib.decompressobj()
        data = stream.decompress(base64.b64decode(text), _MOST_UNPACKED_BYTES)
        if stream.unconsumed_tail:
            raise ValueError(f"they unpack to more than {_MOST_UNPACKED_BYTES // 2**20} MB")
        parts = [(op.name, value) for op, value, _ in pickletools.genops(data)]
    except (ValueError, zlib.error) as error:
        raise ValueError(f"cannot read the compressed tests: {error}.") from error
    match [part for part in parts if part[0] not in _PICKLE_FRAMING]:
        case [(opcode, str(content))] if "UNICODE" in opcode:
            return content
    raise ValueError("the compressed tests hold pickled objects, which are never loaded. Store them as JSON.")


CodeTest = CallTest | ScriptTest | StdinTest
_STATEMENT = ("question", "prompt", "description", "problem", "text", "question_content")
_SECTIONS = {"input_format": "Input", "output_format": "Output", "constraints": "Constraints"}
_TESTS = (
    *("tests", "test_list", "test_cases", "input_output", "official_tests"),
    *("test", "inputs", "input"),
)
_VERL_TESTS = ("reward_model", "ground_truth")
_CONTEST_TESTS = ("public_tests", "private_tests", "generated_tests")
_LIVECODEBENCH_TESTS = ("public_test_cases", "private_test_cases")
_REFERENCE = ("solution", "reference", "code", "canonical_solution", "solutions")
_PYTHON_3 = (3, "PYTHON3")  # in CodeContests' list of languages
_FUTURE_IMPORT = re.compile(r"^from __future__ import .*\n", re.MULTILINE)


@dataclass(frozen=True)
class Task:
    """A programming task: its statement, its hidden tests and perhaps a reference solution."""

    statement: str
    tests: tuple[CodeTest, ...]
    reference: str | None
    function: str | None = None  # as a test calls it; None if the program reads standard input
    preamble: str = ""  # code that the statement shows, and that a reply need not repeat
    judge: Judge | None = None  # the benchmark whose imports a program may assume

    @property
    def name(self) -> str | None:
        """The function's name, without its class."""
        return self.function and self.function.rpartition(".")[2]

    def source(self, program: str) -> str:
        """Returns `program` after the preamble. One without the `def` is the function's body."""
        if f"def {self.function}(" in self.preamble and f"def {self.function}(" not in program:
            program = textwrap.indent(program, "    ")
        ahead = self.preamble
        # An imported `add` or `gcd` must not pass in place of a function that the program lacks.
        if self.judge and (self.name is None or defines(program, self.name)):
            ahead += implicit_imports(self.judge, program)
        future = "".join(_FUTURE_IMPORT.findall(program))  # these must come first
        return f"{future}{ahead}\n{_FUTURE_IMPORT.sub('', program)}".lstrip("\n")


def parse_task(row: Row) -> Task:
    """Reads a row of any known layout. Raises ValueError for a bad one."""
    if row.keys() >= {"prompt", "entry_point", "test"} and "def check(" in str(row["test"]):
        return _human_eval(row)
    statement = _statement(row)
    reference = _reference(row)
    if starter := row.get("starter_code"):
        statement += f"\n{str(starter).strip()}"
    stored = _stored_tests(row)
    given = _listed(stored)
    judge = _judge(row, stored, given)
    if judge and (name := _called_function(row, stored, given)):
        # verl's judge compares results as APPS's does.
        is_verl = isinstance(stored, Mapping) and any(key in row for key in _VERL_TESTS)
        rules = "apps" if is_verl else judge
        calls = _checked([read_call(test, name, rules) for test in given])
        function = f"Solution().{name}" if "class Solution" in statement else name
        return Task(_naming(name, statement, reference), calls, reference, function, judge=judge)
    imports = "".join(f"{line}\n" for line in _listed(_decoded(row.get("test_imports") or [])))
    setup = f"{imports}{row.get('test_setup_code') or ''}\n".lstrip()
    tests = _checked([setup + test if isinstance(test, str) else test for test in given])
    scripts = [test for test in tests if isinstance(test, ScriptTest)]
    if not scripts:
        return Task(statement, tests, reference, judge=judge)
    function = row.get("entry_point") or _function_under_test(scripts[0])
    return Task(_naming(function, statement, reference), tests, reference, function, judge=judge)


def parse_task_with_reference(row: Row) -> Task:
    """Like `parse_task`, but refuses a row without a reference solution."""
    task = parse_task(row)
    if not task.reference:
        raise ValueError(
            "no reference solution in Python 3, which the tester's reward needs. Add a field "
            "'solution', train with solo=coder or outcome_only=true, or only evaluate, with "
            "problems={test: PATH}."
        )
    return task


def task_statement(task: Task) -> str:
    """Returns the text that identifies a task, for `load_problems(content=...)`."""
    return task.statement


def _statement(row: Row) -> str:
    """The statement, with the sections that Codeforces' layout keeps in columns of their own."""
    statement = text_field(row, _STATEMENT)
    for name, title in _SECTIONS.items():
        section = row.get(name)
        is_apart = isinstance(section, str) and section.strip() not in statement
        if is_apart and not tolerated(f"no prompt shows '{name}'"):
            statement += f"\n\n{title}:\n{row[name].strip()}"
    return statement


def _human_eval(row: Row) -> Task:
    preamble = str(row["prompt"])
    function = text_field(row, ["entry_point"])
    if not compiles(preamble):
        raise ValueError("'prompt' must be valid Python: a function's first line and its docstring.")
    # Some tests call the prompt's helpers. They get their own copies, which no reply can change.
    helpers = [top for top in parse(preamble).body if getattr(top, "name", "") != function]
    test = "\n".join([*map(ast.unparse, helpers), row["test"], f"check({function})"])
    statement = preamble.strip()
    # In LeetCodeDataset, the prompt holds only imports.
    if "problem_description" in row and not tolerated("no prompt shows 'problem_description'"):
        description = text_field(row, ["problem_description"])
        statement = f"{description}\n{row.get('starter_code') or ''}".strip()
    task = Task(statement, _checked([test]), None, function, preamble)
    body = row.get("canonical_solution")
    return replace(task, reference=preamble + body) if body else task


def _stored_tests(row: Row) -> Any:
    """Returns the tests as the row has them: a list, inputs and outputs, or one test."""
    parts = [name for name in (*_CONTEST_TESTS, *_LIVECODEBENCH_TESTS) if name in row]
    if parts and "tests" not in row:
        return [test for name in parts for test in _listed(_decoded(row[name] or []))]
    name = field_name(row, (*_TESTS, *_VERL_TESTS))
    if name == "input":
        return {"inputs": [row[name]], "outputs": [row["output"]]}
    stored = _decoded(row if name == "inputs" else row[name])
    is_mbpp_plus = name == "test_list" and isinstance(row.get("test"), str)
    if is_mbpp_plus and not tolerated("the tests that MBPP+ adds are not run"):
        return _listed(stored) + _listed(row["test"])
    if name == "reward_model":
        stored = _decoded(stored["ground_truth"])
    if isinstance(stored, Mapping):  # verl's data sets keep assertions under these keys
        return stored.get("assert_case") or stored.get("functional") or stored
    return stored


def _judge(row: Row, stored: Any, tests: list[Any]) -> Judge | None:
    """The benchmark whose layout the tests have, if any."""
    typed = any(isinstance(test, Mapping) and test.get("testtype") for test in tests)
    if any(isinstance(test, Mapping) and test.get("fn_name") for test in tests):
        return "apps"
    # verl's judge has LiveCodeBench's imports.
    if typed or any(name in row for name in (*_LIVECODEBENCH_TESTS, *_VERL_TESTS)):
        return "livecodebench"
    if isinstance(stored, Mapping) and stored.get("fn_name"):
        inputs = [test.get("input") if isinstance(test, Mapping) else None for test in tests]
        as_text = all(isinstance(given, str) for given in inputs)
        return "livecodebench" if as_text else "apps"
    return "apps" if "input_output" in row else None


def _called_function(row: Row, stored: Any, tests: list[Any]) -> str | None:
    """The function's name, if the tests are its arguments and results."""
    if isinstance(stored, Mapping) and stored.get("fn_name"):
        return str(stored["fn_name"])
    pairs = [test for test in tests if isinstance(test, Mapping)]
    if pairs and pairs[0].get("fn_name"):
        return str(pairs[0]["fn_name"])
    kinds = {test.get("testtype") or None for test in pairs}
    if kinds not in (set(), {None}, {"stdin"}, {"functional"}):
        given = ", ".join(sorted(map(repr, kinds)))
        raise ValueError(f"the tests' 'testtype' must be all 'stdin' or all 'functional', not {given}.")
    if not pairs or kinds == {"stdin"}:
        return None
    for metadata in (row.get("metadata"), pairs[0].get("metadata")):
        if "func_name" in str(metadata) and (name := _decoded(metadata).get("func_name")):
            return str(name)
    if kinds != {"functional"}:
        return None
    shown = re.findall(r"^\s*def (\w+)", str(row.get("starter_code")), re.MULTILINE)
    if row.get("entry_point"):
        return str(row["entry_point"])
    if len(shown) == 1:
        return shown[0]
    raise ValueError("the tests are 'functional' but name no function. Add 'func_name' to 'metadata'.")


def _reference(row: Row) -> str | None:
    name = next((name for name in _REFERENCE if row.get(name)), None)
    value = row[name] if name else None
    if name == "solutions":
        value = _decoded(value)
        if isinstance(value, Mapping):
            pairs = zip(value["language"], value["solution"], strict=True)
            value = [source for language, source in pairs if language in _PYTHON_3]
        sources = [source for source in _listed(value) if isinstance(source, str)]
        return next(filter(compiles, sources), None)
    if value is not None and not (isinstance(value, str) and compiles(value)):
        raise ValueError(f"'{name}' must be a valid Python 3 program.")
    return value


def _decoded(value: Any) -> Any:
    """Decodes a list or object that is stored as JSON, which LiveCodeBench also compresses."""
    if isinstance(value, str):
        value = unpacked(value)
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f"{value!r:.60} is not valid JSON: {error}.") from error
    return value


def _listed(value: Any) -> list[Any]:
    """A list, from itself, from one item, or from a column of inputs and one of outputs."""
    if isinstance(value, Mapping):
        inputs = _decoded(value.get("inputs", value.get("input")))
        outputs = _decoded(value.get("outputs", value.get("output")))
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise ValueError(f"the tests have {len(inputs)} inputs but {len(outputs)} outputs.")
            pairs = zip(inputs, outputs, strict=True)
            return [{"input": given, "output": expected} for given, expected in pairs]
    if isinstance(value, list):
        return value
    return [value] if value else []


def _checked(tests: list[Any]) -> tuple[CodeTest, ...]:
    if not tests:
        raise ValueError("the task has no tests, so every program would pass.")
    return tuple(map(read_test, tests))


def _function_under_test(test: ScriptTest) -> str:
    """The outermost call, in the last assertion, of a name that the candidate defines.

    Failing that, such a name that is passed on, as in `check(size)`.
    """
    statements = reversed(parse(test.text).body)
    nodes = [node for statement in statements for node in ast.walk(statement)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    arguments = [argument for call in calls for argument in call.args]
    passed = [argument for argument in arguments if isinstance(argument, ast.Name | ast.Attribute)]
    for text in map(ast.unparse, [*(call.func for call in calls), *passed]):
        # In `check(Solution().size)`, the class is not what is tested.
        is_class = any(ast.unparse(part).startswith(f"{text}().") for part in passed)
        if text.partition("().")[0] in test.wanted and not is_class:
            return text
    raise ValueError("cannot tell which function the tests call. Name it in a field 'entry_point'.")


def _naming(function: str, statement: str, reference: str | None) -> str:
    """Returns the statement, and the function's first line unless the statement shows it."""
    if re.search(rf"\b{re.escape(function)}\(", statement):
        return statement
    return f"{statement}\n{_signature(function, reference)}"


def _signature(function: str, reference: str | None) -> str:
    """Returns the function's first line, which names it without showing a test."""
    for node in parse(reference or "").body:
        if isinstance(node, ast.FunctionDef) and node.name == function:
            return f"def {function}({ast.unparse(node.args)}):"
    return f"It is called as {function}(...)."
