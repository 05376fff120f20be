"""Moved to `backends.py`."""

from marl_llm.sampling.backends import check_sampler as check_sampler
from marl_llm.sampling.backends import open_sampler as open_sampler
