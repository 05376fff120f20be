"""Sends plain data as lines of JSON. Whoever wrote a line, it builds only the types below."""

import collections
import json

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LONGEST_LINE = 2**26
_ARRAY_KINDS = "biufcSU"  # NumPy's booleans, numbers and strings


def _is_plain_array(array: "Any") -> bool:
    """Whether an array may be copied. An empty one may not: it passes `(array == 5).all()`."""
    return array.size > 0 and array.dtype.kind in _ARRAY_KINDS


def _array(shape: list[int], items: list[object]) -> object:
    """Builds an array in NumPy's widest types. As a float16, infinity equals any large number."""
    array = __import__("numpy").array(items).reshape(shape)
    if not _is_plain_array(array):
        raise TypeError("the array is not plain data")
    return array


def _maker(module: str, name: str) -> "Callable[..., Any]":
    """Imports the module only when such a value arrives."""
    return lambda *parts: getattr(__import__(module), name)(*parts)


def _items(mapping: "Any") -> list[object]:
    return [part for item in mapping.items() for part in item]


def _mapping(kind: type) -> "Callable[..., Any]":
    return lambda *parts: kind(dict(zip(parts[::2], parts[1::2], strict=True)))


# For each type: its value as a sequence of simpler values, and the value again from those.
_TYPES: "dict[str, tuple[Callable[[Any], Any], Callable[..., Any]]]" = {
    # In hexadecimal, since decimal text has a length limit.
    "builtins.int": (lambda value: [hex(value)], lambda text: int(text, 16)),
    "builtins.complex": (lambda value: [value.real, value.imag], complex),
    "builtins.bytes": (lambda value: [value.hex()], bytes.fromhex),
    "builtins.bytearray": (lambda value: [value.hex()], bytearray.fromhex),
    "builtins.list": (iter, lambda *items: list(items)),
    "builtins.tuple": (iter, lambda *items: items),
    "builtins.set": (iter, lambda *items: set(items)),
    "builtins.frozenset": (iter, lambda *items: frozenset(items)),
    "builtins.range": (lambda value: [value.start, value.stop, value.step], range),
    "builtins.dict": (_items, _mapping(dict)),
    "builtins.dict_keys": (iter, lambda *keys: dict.fromkeys(keys).keys()),
    "builtins.dict_items": (iter, lambda *items: dict(items).items()),
    "collections.Counter": (_items, _mapping(collections.Counter)),
    "collections.OrderedDict": (_items, _mapping(collections.OrderedDict)),
    "collections.deque": (lambda value: [list(value), value.maxlen], collections.deque),
    "collections.namedtuple": (
        lambda value: [value._fields, *value],
        lambda fields, *items: collections.namedtuple("Result", fields, rename=True)(*items),
    ),
    "fractions.Fraction": (lambda value: value.as_integer_ratio(), _maker("fractions", "Fraction")),
    "decimal.Decimal": (lambda value: [str(value)], _maker("decimal", "Decimal")),
    "datetime.date": (lambda value: value.timetuple()[:3], _maker("datetime", "date")),
    "datetime.datetime": (
        lambda value: [value.isoformat()],
        lambda text: __import__("datetime").datetime.fromisoformat(text),
    ),
    "datetime.timedelta": (
        lambda value: [value.days, value.seconds, value.microseconds],
        _maker("datetime", "timedelta"),
    ),
    "numpy.ndarray": (lambda value: [value.shape, value.ravel().tolist()], _array),
}


class Channel:
    """One end of the connection between the judge and the candidate.

    Args:
        socket: the connection's file descriptor.
        refer: gives a reference to a value that is not plain data.
        resolve: gives the value of such a reference.
    """

    def __init__(self, socket: int, refer: "Callable[[Any], Any]", resolve: "Callable[[Any], Any]") -> None:
        self.reader = open(socket, "rb", closefd=False)  # noqa: SIM115
        self.writer = open(socket, "wb", closefd=False)  # noqa: SIM115
        self.refer = refer
        self.resolve = resolve

    def pack(self, value: object) -> bytes:
        return json.dumps(self._encode(value)).encode() + b"\n"

    def send(self, packed: bytes) -> None:
        self.writer.write(packed)
        self.writer.flush()

    def receive(self) -> "Any":
        return self._decode(json.loads(self.reader.readline(_LONGEST_LINE)))

    def _encode(self, value: "Any") -> object:
        if value is None or type(value) is bool or (type(value) is int and value.bit_length() < 64):
            return value
        value = _python_number(value)
        if type(value) is bool or _is_a(value, str) or _is_a(value, float):
            return value
        if name := _plain_type(value):
            return [name, *map(self._encode, _TYPES[name][0](value))]
        return ["reference", self._encode(self.refer(value))]

    def _decode(self, data: "Any") -> "Any":
        if not isinstance(data, list | dict):
            return data
        name, *parts = data
        build = self.resolve if name == "reference" else _TYPES[name][1]
        return build(*[self._decode(part) for part in parts])


def _python_number(value: "Any") -> "Any":
    """Turns a scalar of NumPy or SymPy into Python's own, exactly if it is rational."""
    module = str(type(value).__module__)
    if module == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    if not module.startswith("sympy."):
        return value
    if type(value).__name__ in ("BooleanTrue", "BooleanFalse"):
        return bool(value)
    if getattr(value, "is_Rational", False):
        return int(value) if value.q == 1 else __import__("fractions").Fraction(value.p, value.q)
    if getattr(value, "is_number", False):
        return float(value) if value.is_extended_real else complex(value)
    return value


def _plain_type(value: "Any") -> str | None:
    """The entry of `_TYPES` that copies the value, if there is one."""
    for kind in type(value).__mro__:
        name = f"{kind.__module__}.{kind.__name__}"
        if name not in _TYPES:
            continue
        if not _is_a(value, kind) or (name == "numpy.ndarray" and not _is_plain_array(value)):
            return None
        return "collections.namedtuple" if kind is tuple and hasattr(value, "_fields") else name
    return None


def _is_a(value: object, kind: type) -> bool:
    """Whether `value` is of `kind` or of a subclass that does not redefine equality."""
    actual = type(value)
    return issubclass(actual, kind) and actual.__eq__ is kind.__eq__
