"""Graders for math and code, the finders of answers and programs in replies, and the sandbox."""

from marl_llm.grading.code.cases import CallTest, ScriptTest, StdinTest, read_test
from marl_llm.grading.code.extract import code_blocks, compiles, python_block
from marl_llm.grading.code.grade import Grade, grade_code
from marl_llm.grading.math.answers import boxed, final_answer, numeric_value
from marl_llm.grading.math.grade import (
    canonical_answer,
    chosen_option,
    given_answer,
    gold_answer,
    grade_math,
    is_understood,
    same_answer,
)
from marl_llm.grading.math.worker import require_algebra
from marl_llm.sandbox.job import Limits
from marl_llm.sandbox.run import require_sandbox, run_python

__all__ = [
    "CallTest",
    "Grade",
    "Limits",
    "ScriptTest",
    "StdinTest",
    "boxed",
    "canonical_answer",
    "chosen_option",
    "code_blocks",
    "compiles",
    "final_answer",
    "given_answer",
    "gold_answer",
    "grade_code",
    "grade_math",
    "is_understood",
    "numeric_value",
    "python_block",
    "read_test",
    "require_algebra",
    "require_sandbox",
    "run_python",
    "same_answer",
]
