"""Picks the solution from a reply that also holds examples, tests or drafts. It runs no code."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from marl_llm.grading import code_blocks, compiles, python_block

UNTRUSTED = "<untrusted>"  # the file name under which replies and problem files are parsed
# `catch_warnings` is not thread-safe, so the parser's remarks on such code are turned off by name.
warnings.filterwarnings("ignore", module=UNTRUSTED)

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Import = ast.Import | ast.ImportFrom
_READS = re.compile(r"\b(input\b *[(),]|stdin\b|fileinput\b|(open|read)\( *0\b)")
_WRITES = re.compile(r"\b(print\b *\(|stdout\b|(open|write)\( *1\b)")
_FEEDS_INPUT = re.compile(
    r"\bstdin *=.*\b(String|Bytes)IO\b|\bpatch\b[.(]|\bsubprocess\.|\bbuiltins\.input *="
)
_MOST_BLOCKS = 50  # the last ones are searched


class _Block(NamedTuple):
    """A piece of code in a reply."""

    code: str
    finished: bool  # false if the reply ends inside it


def parse(source: str) -> ast.Module:
    """Returns the syntax tree of `source`, as `ast.parse` does but without its warnings."""
    return ast.parse(source, UNTRUSTED)


def try_parse(source: str) -> ast.Module | None:
    """Returns the syntax tree of `source`, or None if it is not valid Python."""
    try:
        return parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def function_solution(reply: str, name: str, wanted: Collection[str] = ()) -> str | None:
    """Returns the last block that defines `name`, else the last that is a function's body.

    `wanted` are further names that the tests use, which other blocks may define.
    """
    blocks = _blocks(reply)
    if chosen := _last(blocks, lambda code: defines(code, name)):
        return _completed(chosen, blocks, wanted)
    body = _last(blocks, _is_body)
    return body.code if body else python_block(reply)


def stdin_solution(reply: str) -> str | None:
    """Returns the last block that reads input and prints, else the last that does either."""
    blocks = _blocks(reply)
    for patterns in ([_READS, _WRITES], [_READS], [_WRITES]):
        if chosen := _last(blocks, partial(_is_program, patterns=patterns)):
            return _completed(chosen, blocks, ())
    return python_block(reply)


def defines(code: str, name: str) -> bool:
    """Whether the code defines that function, method, class or variable, as more than a stub."""
    tree = try_parse(code) or try_parse(f"{code}\n        ...")  # a lone `def` line is a stub too
    if tree is None:  # a broken later version is still the reply's answer
        return bool(re.search(rf"^\s*(def|class) +{re.escape(name)}\b", code, re.MULTILINE))
    definitions = [node for node in ast.walk(tree) if isinstance(node, _Definition)]
    definitions = [definition for definition in definitions if definition.name == name]
    lambdas = [top for top in tree.body if isinstance(top, ast.Assign) and name in _bound(top)]
    return bool(lambdas) or not all(map(_is_stub, definitions))


def _blocks(reply: str) -> list[_Block]:
    """Returns the reply's leading code and its fenced blocks, without console sessions."""
    opening = _Block(_leading_code(reply.partition("```")[0]), finished=True)
    fenced = [_Block(block.code, block.finished) for block in code_blocks(reply)[-_MOST_BLOCKS:]]
    blocks = [opening, *fenced]
    return [block for block in blocks if block.code and not block.code.startswith((">>>", "$ "))]


def _leading_code(text: str) -> str:
    """The lines before the first one that is not Python, if that one is not indented."""
    lines = textwrap.dedent(text).strip().split("\n")
    try:
        parse("\n".join(lines))
    except SyntaxError as error:
        if not (error.text or "").startswith((" ", "\t")):
            lines = lines[: (error.lineno or 1) - 1]
    except (ValueError, RecursionError, MemoryError):
        return ""
    code = "\n".join(lines).strip()
    return code if compiles(code) else ""


def _last(blocks: Sequence[_Block], fits: Callable[[str], bool]) -> _Block | None:
    """Returns the last block that fits. One that was cut off counts only if no other does."""
    fitting = [block for block in reversed(blocks) if fits(block.code)]
    return max(fitting, key=lambda block: block.finished, default=None)


def _is_stub(definition: _Definition) -> bool:
    return all(map(_does_nothing, definition.body))


def _does_nothing(line: ast.stmt) -> bool:
    """Whether `line` is `pass`, `...` or a docstring."""
    is_constant = isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
    return is_constant or isinstance(line, ast.Pass)


def _is_body(code: str) -> bool:
    return not compiles(code) and compiles("def f():\n" + textwrap.indent(code, "    "))


def _is_program(code: str, patterns: Sequence[re.Pattern[str]]) -> bool:
    """Whether the code matches all `patterns`, and is neither mere definitions nor a test."""
    if tree := try_parse(code):
        if _only_defines(tree):
            return False
        code = re.sub(r"(?m)^\s*#.*", "", code)
    return all(pattern.search(code) for pattern in patterns) and not _FEEDS_INPUT.search(code)


def _completed(chosen: _Block, blocks: Sequence[_Block], wanted: Collection[str]) -> str:
    """Returns the block with its helpers corrected, after what it needs from other blocks."""
    program = chosen.code
    place = max(place for place, block in enumerate(blocks) if block is chosen)
    offered: list[tuple[set[str], ast.stmt, str]] = []
    for number, block in enumerate(blocks):
        tree = try_parse(block.code) if block.finished and number != place else None
        if not tree or (number > place and not _only_defines(tree)):
            continue
        for top in tree.body:
            if isinstance(top, _Definition) and _is_stub(top) and number > place:
                continue
            text = "\n".join(block.code.split("\n")[_lines(top)])
            offered.append((_bound(top), top, text))
            if number > place and isinstance(top, _Definition):
                program = _replaced(program, top.name, text)
    if not (offered and (tree := try_parse(program))):
        return program

    known = _assigned(tree) | vars(builtins).keys()  # a draft's `sum = 0` is not needed
    missing = (_used(tree) | set(wanted)) - known
    taken: set[int] = set()
    while True:
        providers = [index for index, (names, _, _) in enumerate(offered) if names & missing]
        if not providers:
            break
        names, top, _ = offered[providers[-1]]
        taken.add(providers[-1])
        known |= names
        missing = (missing | _used(top)) - known
    return "\n".join([*(offered[index][2] for index in sorted(taken)), program])


def _replaced(program: str, name: str, text: str) -> str:
    tree = try_parse(program)
    lines = program.split("\n")
    for top in reversed(tree.body if tree else []):
        if isinstance(top, _Definition) and top.name == name:
            lines[_lines(top)] = [text]
    return "\n".join(lines)


def _lines(statement: ast.stmt) -> slice:
    first = min(part.lineno for part in (statement, *getattr(statement, "decorator_list", ())))
    return slice(first - 1, statement.end_lineno)


def _only_defines(tree: ast.Module) -> bool:
    return all(isinstance(top, _Definition | _Import) for top in tree.body)


def _bound(node: ast.AST) -> set[str]:
    """The names that a definition, an import or an assignment binds."""
    if isinstance(node, _Definition):
        return {node.name}
    if isinstance(node, _Import):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign):
        return {target.id for target in node.targets if isinstance(target, ast.Name)}
    return set()


def _assigned(tree: ast.AST) -> set[str]:
    """Returns every name that is bound anywhere in `tree`."""
    names = set()
    for node in ast.walk(tree):
        names |= _bound(node)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


def _used(tree: ast.AST) -> set[str]:
    """Returns the names that `tree` reads and does not bind."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _assigned(tree)
