"""A digest of what a function or class does, as far as its own file says."""

import ast
import hashlib
from collections.abc import Iterator, Sequence

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def code_digest(source: bytes, name: str) -> str:
    """Returns a digest of the statements in `source` that define `name` and whatever it uses.

    Comments, docstrings, layout and the rest of the file make no difference. So a script that holds both an
    environment and the call that trains it may change that call.
    """
    module = ast.parse(source)
    _drop_docstrings(module)
    statements = list(_top_level(module.body))
    imported = {bound for statement in statements if _is_import(statement) for bound in _bound(statement)}
    changes = {statement: _bound(statement) | (_altered(statement) - imported) for statement in statements}
    needed = {name.partition(".")[0], "*"}
    used: set[ast.stmt] = set()
    while found := [one for one in statements if one not in used and changes[one] & needed]:
        used.update(found)
        needed.update(node.id for one in found for node in ast.walk(one) if isinstance(node, ast.Name))
    text = "\n".join(ast.unparse(statement) for statement in statements if statement in used)
    return hashlib.sha256(text.encode()).hexdigest()


def _drop_docstrings(module: ast.Module) -> None:
    for node in ast.walk(module):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]


def _top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields a module's statements, with those under `if __name__`, and an import for each imported name."""
    for statement in body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test).startswith("__name__ =="):
            yield from _top_level([*statement.body, *statement.orelse])
        elif isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (ast.ImportFrom(statement.module, [one], statement.level) for one in statement.names)
        else:
            yield statement


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _bound(statement: ast.stmt) -> set[str]:
    """The names that `statement` gives a value."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, _DEFINITIONS):
            names.add(node.name)
    return names


def _altered(statement: ast.stmt) -> set[str]:
    """The names whose value `statement` may change in place, as `WORDS.append(...)` and `@tool.add` do."""
    parts = statement.decorator_list if isinstance(statement, _DEFINITIONS) else [statement]
    return {
        node.value.id
        for part in parts
        for node in ast.walk(part)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name)
    }
