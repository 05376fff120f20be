"""Rewrites a regular expression of Python in the syntax of Rust's `regex`, with the same meaning.

The two differ in flags, escapes and classes such as `\\w`. So the pattern is taken from Python's own
parser, and each class is spelled out as the characters that Python matches with it.
"""

import functools
import re
import sys
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

_LONGEST_EXAMPLE = 1000  # repeats
_MOST_CLASSES = 100  # each takes a pass over all of Unicode
_SURROGATES = range(0xD800, 0xE000)  # which UTF-8 cannot hold
_UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "AT": "a word boundary, or an anchor that is not at an end",
    "ATOMIC_GROUP": "an atomic group",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}
_STARTS = (_parser.AT_BEGINNING, _parser.AT_BEGINNING_STRING)
_ENDS = (_parser.AT_END, _parser.AT_END_STRING)
_DIGIT = (_parser.CATEGORY, _parser.CATEGORY_DIGIT)
_ASCII_DIGIT = (_parser.RANGE, (ord("0"), ord("9")))


class Rewritten(NamedTuple):
    """A pattern in Rust's syntax, and a short text that it matches."""

    regex: str
    example: str


@functools.lru_cache(256)
def rewritten(pattern: re.Pattern[str]) -> Rewritten:
    """Rewrites `pattern`, which is to match a whole text. In it, `\\d` becomes `[0-9]`.

    Raises ValueError that names a construct for which there is no finite automaton.
    """
    tree = _parser.parse(pattern.pattern, pattern.flags)
    return _Rewriter().sequence(tree, tree.state.flags, is_first=True, is_last=True)


class _Rewriter:
    """Walks the tree of one pattern. `is_first` and `is_last` say where an anchor is redundant."""

    def __init__(self) -> None:
        self._classes: set[object] = set()

    def sequence(self, nodes: Any, flags: int, is_first: bool = False, is_last: bool = False) -> Rewritten:
        last = len(nodes) - 1
        parts = [
            self._node(kind, value, flags, is_first and place == 0, is_last and place == last)
            for place, (kind, value) in enumerate(nodes)
        ]
        return Rewritten("".join(part.regex for part in parts), "".join(part.example for part in parts))

    def _node(self, kind: Any, value: Any, flags: int, is_first: bool, is_last: bool) -> Rewritten:
        match kind.name:
            case "LITERAL" if not flags & re.IGNORECASE:
                return Rewritten(_escaped(value), chr(value))
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                return self._class(kind, tuple(value) if kind is _parser.IN else value, flags)
            case "BRANCH":
                options = [self.sequence(nodes, flags, is_first, is_last) for nodes in value[1]]
                shortest = min((option.example for option in options), key=len)
                return Rewritten(f"(?:{'|'.join(option.regex for option in options)})", shortest)
            case "SUBPATTERN":
                _, added, removed, nodes = value
                return self.sequence(
                    nodes, _compiler._combine_flags(flags, added, removed), is_first, is_last
                )
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, nodes = value
                regex, example = self.sequence(nodes, flags)
                bounds = f"{least}," if most is _parser.MAXREPEAT else f"{least},{most}"
                repeated = example * min(least, _LONGEST_EXAMPLE)
                return Rewritten(f"(?:{regex}){{{bounds}}}", repeated[:_LONGEST_EXAMPLE])
            case "AT" if (is_first and value in _STARTS) or (is_last and value in _ENDS):
                return Rewritten("", "")
        raise ValueError(f"it has {_UNSUPPORTED.get(kind.name, 'a part that matches nothing')}")

    def _class(self, kind: Any, value: Any, flags: int) -> Rewritten:
        self._classes.add((kind, value, flags))
        if len(self._classes) > _MOST_CLASSES:
            raise ValueError(f"it has more than {_MOST_CLASSES} different classes of characters")
        return _spelled_out(kind, value, flags)


@functools.lru_cache(1024)
def _spelled_out(kind: Any, value: Any, flags: int) -> Rewritten:
    """Lists the ranges of characters that one node matches."""
    if kind is _parser.IN:
        is_negated = value[0][0] is _parser.NEGATE
        value = [_ASCII_DIGIT if item == _DIGIT and not is_negated else item for item in value]
    state = _parser.State()
    state.flags = flags
    one = _parser.SubPattern(state, [(kind, value)])
    run = _parser.SubPattern(state, [(_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, one))])
    runs = [match[0] for match in _compiler.compile(run).finditer(_all_characters())]
    if not runs:
        raise ValueError("it has a part that matches nothing")
    ranges = "".join(f"{_escaped(ord(run[0]))}-{_escaped(ord(run[-1]))}" for run in runs)
    plain = (character for character in "0aA " if any(character in run for run in runs))
    return Rewritten(f"[{ranges}]", next(plain, runs[0][0]))


@functools.cache
def _all_characters() -> str:
    codes = (*range(_SURROGATES.start), *range(_SURROGATES.stop, sys.maxunicode + 1))
    return "".join(map(chr, codes))


def _escaped(code: int) -> str:
    return rf"\x{{{code:x}}}"
