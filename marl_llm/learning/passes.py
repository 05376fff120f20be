from marl_llm.learning.batch import SINGLE_LEARNER, DataParallelGroup, forward_each  # noqa: F401
