"""Shows PEFT one adapter at a time.

Whatever PEFT does for one adapter, it walks the modules of all. So a team's cost would grow with the square
of its roles.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


@contextlib.contextmanager
def only_adapter(layers: Iterable[Any], slot: str | None) -> Iterator[None]:
    """Hides every adapter but `slot` in PEFT's `layers`. One that is added within the block stays."""
    tables = [child for layer in layers for child in layer.children() if isinstance(child, nn.ModuleDict)]
    whole = [table._modules for table in tables]
    for table in tables:
        table._modules = {slot: table[slot]} if slot and slot in table else {}
    try:
        yield
    finally:
        for table, modules in zip(tables, whole, strict=True):
            modules.update(table._modules)
            table._modules = modules
