"""Turns a `Format` into the rules of a grammar for llguidance, and ends a text by such a grammar.

Nothing here needs a tokenizer. `policies/grammar.py` puts the rules into a model's own tokens.
"""

import contextlib
import functools
import json
import random
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from marl_llm.types import Format
from marl_llm.utils.importing import require
from marl_llm.utils.patterns import rewritten

# The library follows a schema by recursion, and a stack that overflows there ends the process.
MAX_DEPTH = 300  # levels of nesting, summed over all the definitions that are referred to
MAX_PROPERTIES = 500  # of one object
_LONGEST_ENDING = 4000  # bytes
_MOST_SUFFIXES = 200  # that are tried as the end of a pattern's match
_RANDOM_BYTES = 24  # with which an example begins
# One layout, so that keys and punctuation are forced, and no model can loop on whitespace.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NOTES = ("title", "description", "default", "examples", "$comment", "x-guidance")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LISTED_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_PRINTABLE = (",0n@.: " + string.ascii_letters + string.digits + string.punctuation).encode()
_BYTES = bytes(dict.fromkeys(_PRINTABLE + bytes(range(255))))  # in the order in which they fill gaps
_QUOTE, _BRACKETS = ord('"'), b"}]"


def check_format(format: Format) -> None:
    """Raises ValueError, which names the keyword or construct, unless `format` can be enforced."""
    require("llguidance", "structured")
    body_rule(format)
    for name, schema in format.calls:
        try:
            schema_rule(schema)
        except ValueError as error:
            raise ValueError(f"in the tool '{name:.80}', {error}") from None


def misfit(text: str, format: Format) -> str | None:
    """Says how a `text` that no model wrote fails the schema or the pattern of `format`, if it does."""
    if format.calls:
        return None
    if format.pattern is not None:
        return (
            None if format.pattern.fullmatch(text) else f"it does not match {format.pattern.pattern!r:.200}"
        )
    check_format(format)  # which refuses a `$ref` that would be fetched
    jsonschema = require("jsonschema", "structured")
    try:
        jsonschema.validate(json.loads(text), format.as_given())
    except (jsonschema.ValidationError, jsonschema.SchemaError) as error:
        return f"{error.message:.200}"
    except ValueError:
        return "it is not JSON"
    return None


def body_rule(format: Format) -> str | None:
    """Returns the schema or the pattern of `format` in Lark's syntax; None if it has only calls."""
    if format.pattern is not None:
        return _pattern_rule(format.pattern)
    return None if format.schema is None else schema_rule(format.schema)


@functools.lru_cache(256)
def schema_rule(text: str) -> str:
    """Returns the JSON schema `text` in Lark's syntax, or raises ValueError."""
    schema = json.loads(text)
    _check_size(schema)
    parts = list(_parts_of(schema))
    for part in parts:
        for key in _NOTES:
            part.pop(key, None)
    # Checked as it was given: with fewer properties, a `oneOf` could wrongly seem unambiguous.
    rule = _checked(_json_rule(schema), "JSON schema")
    if any(map(_is_intersection, parts)):
        return rule
    for part in parts:
        if _lists_its_properties(part):
            part["additionalProperties"] = False  # or a model could add keys without end
    return _json_rule(schema)


@functools.lru_cache(256)
def _pattern_rule(pattern: re.Pattern[str]) -> str:
    try:
        regex = rewritten(pattern).regex
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the regular expression cannot be enforced: {error}") from None
    return _checked(f"/(?:{regex})/", "regular expression")


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT}, ensure_ascii=False)}"


def _checked(rule: str, kind: str) -> str:
    try:
        _byte_matcher(f"start: {rule}")
    except ValueError as error:
        raise ValueError(f"the {kind} cannot be enforced: {error}") from None
    return rule


def _parts_of(schema: Any) -> Iterator[dict[str, Any]]:
    """Yields `schema` and all schemas within it."""
    if isinstance(schema, list):
        for item in schema:
            yield from _parts_of(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from _parts_of(list(value.values()))
            elif key in _LISTED_SCHEMAS:
                yield from _parts_of(value)


def _check_size(schema: dict[str, Any]) -> None:
    deepest: dict[str, int] = {}  # where each definition is referred to
    for part, depth in _objects_in(schema):
        reference, properties = part.get("$ref"), part.get("properties")
        if isinstance(reference, str):
            deepest[reference] = max(depth, deepest.get(reference, 0))
        if isinstance(properties, dict) and len(properties) > MAX_PROPERTIES:
            raise ValueError(f"the JSON schema has an object with more than {MAX_PROPERTIES} properties")
    if sum(deepest.values()) > MAX_DEPTH:
        raise ValueError(f"the JSON schema may nest more than {MAX_DEPTH} levels deep through its $ref")


def _objects_in(value: Any, depth: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields every object with its depth, whatever its key, since a `$ref` may point at any."""
    if isinstance(value, dict):
        yield value, depth
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects_in(item, depth + 1)


def _is_intersection(part: dict[str, Any]) -> bool:
    """Whether several schemas may each list some properties of one object."""
    sources = part.keys() & {"properties", "required", "$ref", "allOf", "anyOf", "oneOf"}
    is_plain = len(sources) < 2 or sources == {"properties", "required"}
    return not is_plain or len(part.get("allOf", ())) > 1


def _lists_its_properties(part: dict[str, Any]) -> bool:
    if "properties" not in part or part.keys() & {"additionalProperties", "patternProperties"}:
        return False
    return "minProperties" not in part and set(part.get("required", ())) <= set(part["properties"])


def compile_grammar(vocabulary: Any, grammar: str) -> Any:
    """Returns llguidance's matcher for the Lark `grammar`, or raises ValueError with the reason."""
    llguidance = require("llguidance", "structured")
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults show only now
    faults = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
    if not faults:
        return matcher
    reason = re.split(r"\n +\d+ \||\n<", faults[0])[0]  # without the excerpt of the grammar
    reason = re.sub(r"^at [\d()]+: |failed to compile JSON schema: |\. Enable '.*", "", reason)
    raise ValueError(" ".join(reason.replace("NoExtensionBias", "no text fits it").split())[:300])


@functools.cache
def _byte_vocabulary() -> Any:
    return require("llguidance", "structured").LLTokenizer("byte")


@functools.lru_cache(64)
def _byte_matcher(grammar: str) -> Any:
    return compile_grammar(_byte_vocabulary(), grammar)


# Ending a text


def ending_of(text: str, grammar: str, format: Format) -> str | None:
    """Returns a short text after which `text` fits the `grammar` of `format`; None if it finds none.

    In JSON it closes whatever is open, and gives a value that must follow its simplest form.
    """
    matcher = _byte_matcher(grammar).deep_copy()
    if not matcher.consume_tokens(list(text.encode())):
        return None
    if matcher.is_accepting():
        return ""
    ending = _walk(matcher, format)
    return None if ending is None else ending.decode()


def example_of(format: Format, rng: random.Random) -> str:
    """Returns a random reply that fits `format`, to stand in for a model. Raises ValueError."""
    check_format(format)
    if body_rule(format) is None:
        name, schema = rng.choice(format.calls)
        arguments = example_of(Format(schema), rng)
        return f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {arguments}}}</tool_call>'
    grammar = f"start: {body_rule(format)}"
    matcher = _byte_matcher(grammar).deep_copy()
    text = ""
    for _ in range(rng.randrange(_RANDOM_BYTES)):
        allowed = matcher.compute_logit_bias()
        options = [byte for byte in _PRINTABLE if allowed[byte]]
        if not options:
            break
        text += chr(rng.choice(options))
        matcher.consume_token(ord(text[-1]))
    return text + (ending_of(text, grammar, format) or "")


def _walk(matcher: Any, format: Format) -> bytes | None:
    """Adds bytes until `matcher` accepts. It fills a gap with the byte least used, to leave loops."""
    suffixes = _suffixes(format)
    written: list[int] = []
    used: Counter[int] = Counter()
    while not matcher.is_accepting():
        allowed = matcher.compute_logit_bias()
        options = [byte for byte in _BYTES if allowed[byte]]
        if not options or len(written) > _LONGEST_ENDING:
            return None
        if len(options) == 1:
            step = options
        elif format.pattern is None and (step := _closer(options)):
            used.clear()
        else:
            fitting = (suffix for suffix in suffixes if matcher.validate_tokens(suffix) == len(suffix))
            printable = [byte for byte in options if byte in _PRINTABLE]
            step = next(fitting, []) or [min(printable or options, key=used.__getitem__)]
            used.update(step)
        step = [byte for byte in step if byte != _byte_vocabulary().eos_token]
        matcher.consume_tokens(step)
        written += step
    return bytes(written)


def _closer(options: Sequence[int]) -> list[int]:
    """The byte that closes what is open in JSON, if it may come now."""
    brackets = [byte for byte in options if byte in _BRACKETS]
    is_in_string = len(brackets) > 1 or ord("x") in options
    if brackets and not is_in_string:
        return brackets
    return [_QUOTE] if _QUOTE in options else []


@functools.lru_cache(64)
def _suffixes(format: Format) -> list[list[int]]:
    """The ends of a match of each pattern in `format`, shortest first, each with what follows it.

    Only these can end a pattern such as `.*</answer>`, which takes any other byte too.
    """
    if format.pattern is not None:
        examples, following = [rewritten(format.pattern).example], _byte_vocabulary().eos_token
    else:
        examples, following = list(_examples_in_schemas(format)), _QUOTE
    suffixes = {example[-length:] for example in examples for length in range(1, _MOST_SUFFIXES)}
    shortest = sorted(filter(None, suffixes), key=lambda suffix: (len(suffix), suffix))
    return [[*suffix.encode(), following] for suffix in shortest[:_MOST_SUFFIXES]]


def _examples_in_schemas(format: Format) -> Iterator[str]:
    """Yields a match of each `pattern` in the schemas of `format`, as it stands in a JSON string."""
    texts = [format.schema or "{}", *(schema for _, schema in format.calls)]
    for part in _parts_of([json.loads(text) for text in texts]):
        with contextlib.suppress(KeyError, TypeError, ValueError, re.error):
            yield json.dumps(rewritten(re.compile(part["pattern"])).example, ensure_ascii=False)[1:-1]
