"""The learners' earlier module, until its importers have moved."""

from marl_llm.learning.learner import LearnerGroup, LocalLearnerGroup

__all__ = ["LearnerGroup", "LocalLearnerGroup"]
