"""Moved to `loading.py`."""

from marl_llm.model.loading import Footprint as Footprint
from marl_llm.model.loading import Weights as Weights
