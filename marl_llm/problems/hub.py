"""Has moved to `marl_llm.problems.sources`."""

from marl_llm.problems.sources import PREFIX, data_set_rows, local_path, own_splits

__all__ = ["PREFIX", "data_set_rows", "local_path", "own_splits"]
