"""The earlier module of `DataParallelGroup`, until its importers have moved."""

from marl_llm.learning.passes import SINGLE_LEARNER, DataParallelGroup

__all__ = ["SINGLE_LEARNER", "DataParallelGroup"]
