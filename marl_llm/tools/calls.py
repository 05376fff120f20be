"""Finds tool calls in a reply: in simple tags, or as the common chat templates write them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from marl_llm.env.game import CALL_START
from marl_llm.tools.tool import Tool

Schemas = Mapping[str, Mapping[str, Any]]  # by tool, the JSON schema of its parameters
NATIVE_TAG = "tool_call"
MAX_CALLS = 64  # in one reply; the rest are not read
_MAX_PYTHON = 200_000  # characters of calls in that form
_ARGUMENT_KEYS = {"arguments", "parameters"}
_MARKER = re.compile(r"\s*(<\|python_tag\|>|\[TOOL_CALLS\])?\s*")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool, as `Toolbox.parse` finds it and `Toolbox.run` takes it.

    Args:
        name: the tool's name.
        arguments: the values, by parameter name.
        fault: why the call could not be read, if it could not.
        needs: the indices of the calls in the same batch that must complete first.
    """

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    fault: str = ""
    needs: tuple[int, ...] = ()


def tagged(text: str, *tags: str) -> Iterator[tuple[str, str]]:
    """Yields the name and the body of each `<tag>body</tag>`. A tag that is opened again starts afresh.

    Args:
        text: a reply.
        *tags: the names to look for.
    """
    body_starts: dict[str, int] = {}  # of the tags that are open
    for mark in re.finditer(f"{CALL_START}|<(/?)({'|'.join(map(re.escape, tags))})>", text):
        slash, tag = mark[1], mark[2] or NATIVE_TAG
        if not slash:
            body_starts[tag] = mark.start() + len(f"<{tag}>")
        elif tag in body_starts:
            yield tag, text[body_starts[tag] : mark.start()]
            body_starts.clear()


def parse_calls(reply: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
    """Returns the first `MAX_CALLS` calls in a reply, in any of the known formats."""
    return _calls(reply, {name: tool.parameters for name, tool in tools.items()}, *tools)


def native_calls(reply: str, schemas: Schemas) -> list[ToolCall]:
    """`parse_calls` without simple tags, for tools of which only the `schemas` are known."""
    return _calls(reply, schemas)


def text_beside_calls(reply: str) -> str:
    """Returns what a reply with calls says outside them. A bare JSON call says nothing."""
    if _bare_calls(reply):
        return ""
    rest, count = re.subn(rf"{CALL_START}.*?(?:</tool_call>|\Z)", "", reply, flags=re.DOTALL)
    return rest.strip() if count else ""


def _calls(reply: str, schemas: Schemas, *simple_tags: str) -> list[ToolCall]:
    calls = _bare_calls(reply)
    for tag, body in () if calls else tagged(reply, NATIVE_TAG, *simple_tags):
        if tag == NATIVE_TAG:
            calls += _native(body.strip(), schemas)
        else:
            calls.append(_simple(tag, schemas[tag], body))
        if len(calls) >= MAX_CALLS:
            break
    return [_with_types(call, schemas.get(call.name, {})) for call in calls[:MAX_CALLS]]


def _bare_calls(reply: str) -> list[ToolCall]:
    """Llama and Mistral write bare JSON after a special token, which decoding may have dropped."""
    return _from_json(_MARKER.sub("", reply, count=1))


def _simple(tool: str, schema: Mapping[str, Any], body: str) -> ToolCall:
    """Reads a simple tag's body: a JSON object of the arguments, or the text of the first one."""
    names = list(schema["properties"])
    value = _json(body)
    if isinstance(value, dict) and value.keys() <= set(names) and (value or not names):
        return ToolCall(tool, value)
    if len(schema.get("required", ())) > 1:
        return ToolCall(tool, fault=f"give a JSON object with {', '.join(names)}")
    text = body.strip("\n") if "\n" in body.strip() else body.strip()
    return ToolCall(tool, {name: _from_text(text, _types_of(schema, name)) for name in names[:1]})


def _native(body: str, schemas: Schemas) -> list[ToolCall]:
    """Reads a `<tool_call>` body: Qwen3-Coder's or GLM's XML, JSON, or calls as in Python."""
    if function := re.match(r"<function=([^<>\n]{1,100})>", body):
        texts = _xml_arguments(body, start="<parameter=", middle=">", end="</parameter>")
        # This form has each text on lines of its own.
        texts = {name: text.removeprefix("\n").removesuffix("\n") for name, text in texts.items()}
    elif function := re.match(r"([\w.-]{1,100})\s*(?:<arg_key>|\Z)", body):
        texts = _xml_arguments(body, start="<arg_key>", middle="<arg_value>", end="</arg_value>")
    else:
        calls = _from_json(body) or _from_python(body) or _from_python(body.replace("\n", "\\n"))
        return calls or [ToolCall(NATIVE_TAG, fault="give a JSON object with name and arguments")]
    schema = schemas.get(function[1], {})
    arguments = {name: _from_text(text, _types_of(schema, name)) for name, text in texts.items()}
    return [ToolCall(function[1], arguments)]


def _xml_arguments(body: str, start: str, middle: str, end: str) -> dict[str, str]:
    """The text of each argument that is written as `start`, name, `middle`, text, `end`."""
    texts = {}
    for part in body.split(start)[1:]:
        name, _, text = part.rsplit(end, 1)[0].partition(middle)
        texts[name.partition("</arg_key>")[0].strip()] = text
    return texts


class _JsonWords(ast.NodeTransformer):
    """Reads JSON's `true`, `false` and `null` in Python's syntax."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _from_python(text: str) -> list[ToolCall]:
    """Reads `walk(steps=2)`, several on their own lines, or a list of them. Nothing is run."""
    calls = []
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape in a string
            statements: list[Any] = ast.parse(text[:_MAX_PYTHON]).body
        for statement in statements:
            listed = getattr(statement.value, "elts", [statement.value])
            calls += [_python_call(node) for node in listed]
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        return []
    return calls


def _python_call(node: Any) -> ToolCall:
    values = {keyword.arg: ast.literal_eval(_JsonWords().visit(keyword.value)) for keyword in node.keywords}
    fault = "name each argument" if node.args or None in values else ""  # `**values` has no name either
    return ToolCall(ast.unparse(node.func)[:100], json.loads(json.dumps(values)), fault)


def _from_json(text: str) -> list[ToolCall]:
    value = _json(text)
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and isinstance(item.get("name"), str) and item.keys() & _ARGUMENT_KEYS:
            calls.append(_json_call(item))
    return calls


def _json_call(item: Mapping[str, Any]) -> ToolCall:
    name = item["name"][:100]
    arguments = item.get("arguments", item.get("parameters"))
    if isinstance(arguments, str):
        arguments = _json(arguments)
    if not isinstance(arguments, dict):
        return ToolCall(name, fault="the arguments must be a JSON object")
    return ToolCall(name, arguments)


def _with_types(call: ToolCall, parameters: Mapping[str, Any]) -> ToolCall:
    """Converts the values that have another type than their parameter, such as "2" for 2."""
    arguments = dict(call.arguments)
    for name, value in call.arguments.items():
        types = _types_of(parameters, name)
        if types and not _has_type(value, types) and type(value) in (str, int):
            arguments[name] = _from_text(str(value), types)
    return replace(call, arguments=arguments)


def _from_text(text: str, types: set[str]) -> Any:
    """Returns the value for which `text` stands, among `types`. With no types, any JSON will do."""
    if "null" in types and text.strip() in ("null", "None"):
        return None
    if "string" in types:
        return text
    value = _json(text)
    if value is None and types:  # some templates print values as Python does
        calls = _from_python(f"f(value={text.strip()})")
        value = calls[0].arguments.get("value") if calls else None
    return text if value is None else value


def _has_type(value: Any, types: set[str]) -> bool:
    return _TYPE_NAMES[type(value)] in types or (type(value) is int and "number" in types)


def _types_of(parameters: Mapping[str, Any], name: str) -> set[str]:
    """Returns the JSON types that a parameter takes; none if its schema does not say."""
    types: set[str] = set()
    followed = set()  # a reference may lead back to itself
    pending = [_at(parameters, ["properties", name])]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        types.update(map(str, _listed(schema, "type")))
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        types.update(_TYPE_NAMES.get(type(value), "string") for value in values)
        for key in ("anyOf", "oneOf", "allOf"):
            pending += _listed(schema, key)
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            pending.append(_at(parameters, reference.split("/")[1:]))
    return types


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def _at(schema: Any, path: list[str]) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def _json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
