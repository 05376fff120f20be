"""The conventions of the APPS and LiveCodeBench judges: implicit imports, and the formats of their tests."""

import base64
import json
import pickletools
import re
import zlib
from collections.abc import Mapping
from typing import Any, Literal

from marl_llm.grading import CallTest

Judge = Literal["apps", "livecodebench"]

_MOST_UNPACKED_BYTES = 2**29
_COMPRESSED = re.compile(r"e[AFJN][A-Za-z0-9+/]{8,}=*")  # zlib's header in base64
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}

# The order decides between equal names: `builtins` restores `pow`, and `random` ends as the module.
_SHARED_MODULES = "string re datetime collections heapq bisect copy math random statistics itertools "
_SHARED_MODULES += "functools operator io sys json"
_IMPORTS = {
    "livecodebench": (
        "".join(f"from {name} import *\n" for name in [*_SHARED_MODULES.split(), "builtins", "typing"])
        + f"import {', '.join(_SHARED_MODULES.split())}\n"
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
    """Returns the imports that `judge` runs before a program. NumPy is slow, so it comes only if used."""
    return _IMPORTS[judge] + "import numpy as np\n" * (judge == "apps" and "np." in program)


def read_call(test: Any, function: str, rules: Judge) -> CallTest:
    """Reads one stored call of `function`, with its expected result.

    APPS stores a list of arguments and a value. LiveCodeBench stores JSON text, one argument a line.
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
                f"a test of {function} holds {text!r:.60}, which is not JSON. Write each argument as JSON "
                "on a line of its own, and the result as JSON."
            ) from error
    return CallTest(function, f"[{','.join(lines)}]", result, rules)


def unpacked(text: str) -> str:
    """Returns the JSON that LiveCodeBench pickled, compressed and wrote in base64. Other text is unchanged.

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
