"""The three kinds of test for a program. Reading one checks it, and finds the names that it needs.

It also decides which of a program's changes to its arguments a test gets to see.
`f(xs); assert xs == [1, 2]` must see them. `assert f(xs) == sorted(xs)` must not, or a program
would pass by emptying `xs`. The analysis goes by names, and in doubt it shows less.
"""

import ast
import builtins
import functools
import re
import symtable
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeGuard

from marl_llm.errors import InputError
from marl_llm.grading.code.extract import UNTRUSTED

# `order` shows only a list that was reordered by a call that returned None.
Changes = Literal["none", "order", "all"]


def visible_changes(test: ast.Module, wanted: Iterable[str]) -> Changes:
    """Returns `all` if the test checks its arguments, and only against fixed values."""
    nodes = list(ast.walk(test))
    results = _result_names(nodes, set(wanted))
    calls = [node for node in nodes if isinstance(node, ast.Call) and _names(node.func) & results]
    given = [argument for call in calls for argument in (*call.args, *call.keywords)]
    passed = [name for argument in given for name in _variables(argument)]
    if not passed:
        return "none"
    arguments = {name.id for name in passed}
    reads = {name for name in _variables(test) if name.id in arguments} - set(passed)

    checks = [node for node in nodes if _is_fair_check(node, reads, results)]
    messages = [node.msg for node in nodes if isinstance(node, ast.Assert) and node.msg]
    first_call = min(name.lineno for name in passed)
    setup = [node for node in nodes if _copies_or_prepares(node, first_call)]
    harmless = {name for node in (*checks, *messages, *setup) for name in _variables(node)}
    called_for_effect = any(isinstance(node, ast.Expr) and node.value in calls for node in nodes)
    return "all" if reads <= harmless and (checks or called_for_effect) else "order"


def _result_names(nodes: list[ast.AST], names: set[str]) -> set[str]:
    """The program's own names, and each name that may hold something that came from it."""
    flows = [flow for node in nodes for flow in _flows(node, nodes)]
    while True:
        reached = {name for sources, targets in flows if sources & names for name in targets}
        if reached <= names:
            return names
        names |= reached


def _flows(node: ast.AST, nodes: list[ast.AST]) -> Iterator[tuple[set[str], set[str]]]:
    """The names that a value is computed from, and the names that receive it."""
    match node:
        case ast.Assign(value=value, targets=targets):
            yield _names(value), _names(*targets)
        case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
            yield _names(node.value), _names(node.target)
        case ast.For() | ast.comprehension():
            yield _names(node.iter), _names(node.target)
        case ast.Call(func=ast.Attribute(value=owner, attr="append" | "extend" | "add"), args=given):
            yield _names(*given), _names(owner)
        case ast.FunctionDef(name=name, args=parameters):
            calls = [call for call in nodes if isinstance(call, ast.Call) and name in _names(call.func)]
            for place, parameter in enumerate(parameters.args):
                given = [argument for call in calls for argument in call.args[place : place + 1]]
                yield _names(*given), {parameter.arg}
            returns = [part for part in ast.walk(node) if isinstance(part, ast.Return)]
            yield _names(*returns), {name}


def _is_fair_check(node: ast.AST, reads: set[ast.Name], results: set[str]) -> bool:
    """Whether it compares an argument with a value that no argument or result affects."""
    match node:
        case ast.Compare(left=ast.Name() as left, ops=[ast.Is() | ast.IsNot()], comparators=[right]):
            return left in reads or right in reads
        case ast.Compare(left=ast.Call(), ops=[ast.Is() | ast.IsNot()], comparators=[right]):
            return right in reads
        case ast.Compare(ops=ops) if len(ops) == 1 or all(isinstance(op, ast.Eq) for op in ops):
            sides = [node.left, *node.comparators]
        case ast.Call(func=func) if ast.unparse(func).lower().endswith(("equal", "close")):
            sides = node.args[:2]
        case _:
            return False
    of_arguments = [side for side in sides if reads.intersection(_variables(side))]
    others = [side for side in sides if side not in of_arguments]
    if not of_arguments or any(_uses_result(side, results) for side in of_arguments):
        return False
    return any(not _uses_result(side, results) for side in others)


def _uses_result(node: ast.AST, results: set[str]) -> bool:
    """Whether it reads a result. A bound, as in `xs[:k]`, only says what part was kept."""
    if isinstance(node, ast.Name):
        return node.id in results
    parts = () if isinstance(node, ast.Slice) else ast.iter_child_nodes(node)
    return any(_uses_result(part, results) for part in parts)


def _copies_or_prepares(node: ast.AST, before_line: int) -> bool:
    """Whether `node` is like `want = sorted(xs)` or `shuffle(xs)`, before the first call."""
    if not (isinstance(node, ast.Assign | ast.Expr) and node.lineno < before_line):
        return False
    return isinstance(node.value, ast.Call | ast.Subscript | ast.ListComp | ast.BinOp)


def _variables(node: ast.AST) -> list[ast.Name]:
    """The names that are read, other than to be called."""
    parts = list(ast.walk(node))
    called = {part.func for part in parts if isinstance(part, ast.Call)}
    names = [part for part in parts if isinstance(part, ast.Name)]
    return [name for name in names if isinstance(name.ctx, ast.Load) and name not in called]


def _names(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


Test = str | Mapping[str, str]
_TEST_NAME = re.compile(r"test|check$")


class StdinTest(NamedTuple):
    """A test that runs a program on an input and compares what it prints.

    Args:
        input: the program's standard input.
        output: the words that it must print, on the same lines.
    """

    input: str
    output: str


class ScriptTest(NamedTuple):
    """A test in Python, which must run to its end. Make one with `read_test`.

    Attributes:
        text: the test's source.
        wanted: the only names that the program gets to define.
        modules: the standard modules that the test uses without an import.
        changes: which of the program's changes to its arguments the test sees.
    """

    text: str
    wanted: tuple[str, ...]
    modules: tuple[str, ...]
    changes: Changes


class CallTest(NamedTuple):
    """A test that calls a function, or a method of the class `Solution`, and compares the result.

    Args:
        function: the name of the function or method.
        arguments: the arguments, as a JSON list.
        result: the expected result, as JSON.
        rules: the benchmark whose way of comparing results is followed.
    """

    function: str
    arguments: str
    result: str
    rules: Literal["apps", "livecodebench"]


Case = StdinTest | ScriptTest | CallTest


def read_test(test: object) -> Case:
    """Returns a test in the form that `grade_code` runs.

    Args:
        test: Python text, a mapping with `input` and `output`, or a test that was read already.

    Raises:
        InputError: the test is malformed, or no program could fail it.
    """
    if isinstance(test, Case):
        return test
    if isinstance(test, str):
        return _script(test)
    if isinstance(test, Mapping) and {"input", "output"} <= test.keys():
        return StdinTest(_text(test["input"]), _text(test["output"]))
    raise InputError(f"A test is Python text or has the keys 'input' and 'output', not {test!r:.80}.")


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return "\n".join(map(_text, value))
    if not isinstance(value, str | int | float):
        raise InputError(f"A test's input and output are text or lists of lines, not {value!r:.80}.")
    return str(value)


@functools.lru_cache(maxsize=1024)
def _script(text: str) -> ScriptTest:
    try:
        compile(text, UNTRUSTED, "exec", dont_inherit=True)
        tree = ast.parse(text, UNTRUSTED)
        table = symtable.symtable(text, UNTRUSTED, "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"The test {text!r:.80} is not valid Python: {error}.") from error
    executed = [node for top in tree.body if not _is_inert(top) for node in ast.walk(top)]
    if not any(isinstance(node, ast.Assert | ast.Call | ast.Raise) for node in executed):
        raise InputError(
            f"The test {text!r:.80} checks nothing. Use `assert`, and call any function that it defines."
        )
    if fault := _ignored_failure(tree):
        raise InputError(f"The test {text!r:.80} would pass a wrong program: {fault}.")

    defined = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
    free = set(_globals_read(table)) - defined
    dotted = {_name(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    modules = free & dotted & sys.stdlib_module_names
    # A candidate must not redefine the `sorted` or `abs` of a test.
    wanted = free - modules - vars(builtins).keys()
    if not wanted:  # then the function under test itself has the name of a built-in
        wanted = (free - modules) & _innermost_calls(tree)
    return ScriptTest(text, tuple(sorted(wanted)), tuple(sorted(modules)), visible_changes(tree, wanted))


def _is_inert(statement: ast.stmt) -> bool:
    """Whether the statement is a definition, or a comparison whose result is thrown away."""
    unused = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare)
    return unused or isinstance(statement, ast.FunctionDef | ast.ClassDef)


def _ignored_failure(tree: ast.Module) -> str | None:
    """Why a failure in pytest's or unittest's style would not end the script, if it would not."""
    nodes = list(ast.walk(tree))
    used = {_name(node) for node in nodes}
    used |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if used & {"globals", "locals", "vars", "dir", "wasSuccessful", "failures"}:
        return None  # it has a runner of its own
    runs_cases = any(
        isinstance(node, ast.Call)
        and ast.unparse(node.func).rpartition(".")[2] == "main"
        and "exit=False" not in map(ast.unparse, node.keywords)
        for node in nodes
    )
    for top in tree.body:
        if isinstance(top, ast.ClassDef):
            has_uncalled = any(_is_test(node) and node.name not in used for node in top.body)
            if has_uncalled and not runs_cases:
                return "end it with a plain `unittest.main()`"
        elif _is_test(top) and top.name not in used:
            return f"nothing calls {top.name}"
    return None


def _is_test(node: ast.AST) -> TypeGuard[ast.FunctionDef]:
    """Whether it is a test function that needs a caller. A decorator, but pytest's, may call it."""
    if not (isinstance(node, ast.FunctionDef) and _TEST_NAME.match(node.name)):
        return False
    return all(ast.unparse(decorator).startswith("pytest.") for decorator in node.decorator_list)


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and symbol.is_referenced():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_read(child)


def _innermost_calls(tree: ast.AST) -> set[str]:
    """The names in the innermost calls, whether called or passed as an argument."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    inner = [call for call in calls if sum(isinstance(node, ast.Call) for node in ast.walk(call)) == 1]
    return {_name(node) for call in inner for node in (call.func, *call.args)}


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else ""
