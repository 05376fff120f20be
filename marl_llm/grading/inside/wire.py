"""Plain data as lines of JSON. Reading one builds only built-in values, whoever wrote it."""

import json

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LONGEST_LINE = 2**26
_COLLECTIONS = (list, tuple, set, frozenset)
_BUILDERS: "dict[str, Callable[[Any], Any]]" = {
    "int": lambda text: int(text, 16),  # decimal text has a length limit
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "complex": lambda parts: complex(*parts),
}


class Channel:
    """`refer` gives a reference to a value that is not plain, and `resolve` reads such a reference."""

    def __init__(self, socket: int, refer: "Callable[[Any], Any]", resolve: "Callable[[Any], Any]") -> None:
        self.reader = open(socket, "rb", closefd=False)  # noqa: SIM115
        self.writer = open(socket, "wb", closefd=False)  # noqa: SIM115
        self.refer, self.resolve = refer, resolve

    def pack(self, value: object) -> bytes:
        return json.dumps(self._encode(value)).encode() + b"\n"

    def send(self, packed: bytes) -> None:
        self.writer.write(packed)
        self.writer.flush()

    def receive(self) -> "Any":
        return self._decode(json.loads(self.reader.readline(_LONGEST_LINE)))

    def _encode(self, value: "Any") -> object:
        if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            value = value.item()
        if value is None or type(value) is bool or _is_a(value, str) or _is_a(value, float):
            return value
        if _is_a(value, int):
            return ["int", hex(value)]
        if type(value) in (bytes, bytearray):
            return [type(value).__name__, value.hex()]
        if type(value) is complex:
            return ["complex", [value.real, value.imag]]
        if _is_a(value, dict):
            return ["dict", [self._encode(item) for item in value.items()]]
        for kind in _COLLECTIONS:
            if _is_a(value, kind):
                return [kind.__name__, [self._encode(item) for item in value]]
        return ["reference", self._encode(self.refer(value))]

    def _decode(self, data: "Any") -> "Any":
        if not isinstance(data, list | dict):
            return data
        tag, content = data
        if tag == "reference":
            return self.resolve(self._decode(content))
        for kind in (*_COLLECTIONS, dict):
            if tag == kind.__name__:
                return kind(map(self._decode, content))
        return _BUILDERS[tag](content)


def _is_a(value: object, kind: type) -> bool:
    """A subclass with its own idea of equality is not plain, unless it is a Counter or the like."""
    own = type(value)
    return issubclass(own, kind) and (own.__eq__ is kind.__eq__ or own.__module__ == "collections")
