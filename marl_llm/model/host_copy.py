"""Moved to `tensors.py`."""

from marl_llm.model.tensors import Snapshot as Snapshot
