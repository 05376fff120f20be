"""Graders for math and code, and the sandbox. No torch."""

from marl_llm.grading.maths import grade_math
from marl_llm.grading.programs import Grade, grade_code
from marl_llm.grading.sandbox import Limits, require_sandbox, run_python

__all__ = ["Grade", "Limits", "grade_code", "grade_math", "require_sandbox", "run_python"]
