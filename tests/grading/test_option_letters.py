"""The option that a reply picks, units in brackets, answers that are mere text, and cut-off replies."""

import pytest

from marl_llm.grading import chosen_option, final_answer, grade_math, is_understood
from marl_llm.types import CutOffText

TREES = ["oak", "a fern", "trout", "Both A and B"]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("C", "C"),
        ("c", "C"),
        ("(C)", "C"),
        ("**C.** Trout", "C"),
        ("C) trout\n\nIt swims, and has 2 eyes.", "C"),
        ("Plants do not swim.\nC", "C"),
        ("The correct answer is option C, because it swims.", "C"),
        ("Answer: C - it is a fish", "C"),
        (r"\boxed{\text{Answer: C}}", "C"),
        (r"So \boxed{\rho < 1}." + "\n**Answer: B**", "B"),
        (r"\boxed{\text{Trout}}", "C"),
        ("<answer>fern</answer>", "B"),
        ("D) Both A and B", "D"),
        ("Both A and B", "D"),
        ("A) trout", None),
        ("A or C", None),
        ("Answer: A, C", None),
        ("Answer: C. Or maybe A", None),
        (r"\boxed{C} or A", None),
        ("A) oak B) fern C) trout", None),
        ("A) oak\nB) a fern\nC) trout", None),
        ("A fish swims.", None),
        ("E", None),
        ("2", None),
        ("", None),
    ],
)
def test_the_option_that_a_reply_picks(reply, letter):
    assert chosen_option(reply, TREES) == letter


def test_a_value_picks_the_one_option_that_it_equals():
    assert chosen_option("Half, so 0.5", ["1/3", "1/2"]) == "B"
    assert chosen_option(r"\boxed{5}", ["5 m", "5 cm"]) is None
    assert [chosen_option(reply, ["B", "A", "O"]) for reply in "AO"] == ["A", "C"]


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        (r"\boxed{x > 1}" + "\nAnswer: B", "B", True),
        (r"\boxed{A}" + "\nAnswer: B", "B", False),
        ("Answer: D - granite", "D", True),
        ("Answer: D - granite", "A", False),
        (r"\boxed{B}", "B. A = salt, B = sand", True),
        (r"\boxed{A}", "B. A = salt, B = sand", False),
        (r"\boxed{A}", "(A) and (C)", False),
        ("He has 9.", "9 (apples)", True),
        (r"\boxed{9 \text{ red apples}}", "9 (apples)", True),
        (r"\boxed{9 (apples)}", "9", True),
        (r"\boxed{8}", "9 (apples)", False),
        (r"\boxed{0.5}", "1/2 (cups of milk)", True),
        ("It takes 3 hours.", "3 (hours)", True),
        ("It takes 3 minutes.", "3 (hours)", False),
        (r"\boxed{3, 2}", "3 (boxes); 2 (pens)", True),
        (r"\boxed{12}", "12 (cm^2)", True),
        (r"\boxed{12}", "12 ($)", True),
        (r"\boxed{2 (x)}", "2", False),
        (r"\boxed{2 (or three)}", "2", False),
    ],
)
def test_letters_and_units_in_brackets(reply, gold, right):
    assert grade_math(reply, gold) == right


def test_which_answers_are_more_than_text():
    read = [
        "12",
        "9 (apples)",
        r"\frac{\pi}{2}",
        "(1, 2]",
        "x = 3",
        "B. A = salt",
        "no real solution",
        "4:30",
    ]
    literal = ["The answer is 9", "Answer: 9", "['3']", "9 [apples]", "Since he runs twice a day it is even"]
    assert list(filter(is_understood, read + literal)) == read


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("He has 12 and then", None),
        ("The answer is 12 tho", None),
        ("The answer is 12. To check, 3 and", "12"),
        (r"\boxed{12}, since 3 and", "12"),
        ("<answer>12</answer> and", "12"),
    ],
)
def test_a_reply_that_was_cut_off_has_only_the_answer_that_it_stated(text, answer):
    reply = CutOffText(text)
    assert final_answer(reply) == answer
    assert chosen_option(reply, ["12", "3"]) == (answer and "A")
