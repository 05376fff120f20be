"""Bounds what a YAML document grows to through its aliases, with which a few lines can mean gigabytes."""

import yaml

MOST_DEPTH = 100
MOST_REPEATED = 1_000_000  # characters that aliases may add
_VALUE_SIZE = 10  # what a value counts for, beside its text


class TooLarge(ValueError):
    """The document passes a limit. The message says which."""


def check_size(root: yaml.Node) -> None:
    """Raises TooLarge if `root` is nested too deeply, holds itself, or repeats too much through aliases."""
    seen: set[yaml.Node] = set()
    repeated = 0
    left = [(root, 0)]
    while left:
        node, depth = left.pop()
        if depth > MOST_DEPTH:
            raise TooLarge(f"it holds itself, or is nested deeper than the limit of {MOST_DEPTH} levels")
        if node in seen:
            repeated += _VALUE_SIZE + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if repeated > MOST_REPEATED or len(left) > MOST_REPEATED:
            raise TooLarge("its aliases repeat more than 1 MB, the limit for a configuration")
        seen.add(node)
        left += [(child, depth + 1) for child in _children(node)]


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []
