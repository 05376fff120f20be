import sys

import pytest

from marl_llm import InputError, Judge
from marl_llm.grading import canonical_answer, grade_math, require_algebra, same_answer
from marl_llm.tools import search


@pytest.mark.parametrize(
    ("library", "extra", "use"),
    [
        ("latex2sympy2_extended", "math", lambda: grade_math("no answer", 4)),
        ("latex2sympy2_extended", "math", lambda: same_answer("4", "4")),
        ("latex2sympy2_extended", "math", lambda: canonical_answer("4")),
        ("bm25s", "search", search),
        ("openai", "serve", lambda: Judge(model="m", url="http://127.0.0.1:1/v1")),
    ],
)
def test_a_missing_library_is_named_before_it_is_needed(monkeypatch, library, extra, use):
    monkeypatch.setitem(sys.modules, library, None)
    require_algebra.cache_clear()
    with pytest.raises(ValueError, match=f"needs the extra '{extra}'") as caught:
        use()
    assert extra == "serve" or isinstance(caught.value, InputError)  # pydantic wraps the judge's
