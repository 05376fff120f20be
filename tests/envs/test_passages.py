"""A prompt holds all that a row's question needs, or else the file is refused with a remedy that works."""

import json

import pytest

from marl_llm import InputError, make_env
from marl_llm.grading import grade_math
from marl_llm.types import Chat

STORY = (
    "The mill pond holds seven trout, says its keeper. It froze in 1921, and nobody has fished in it since."
)
WORDS = ["oak", "fern", "trout", "moss"]


@pytest.fixture
def load(tmp_path):
    def load(*rows, ignore=None, **args):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        source = {"path": path, "ignore": ignore} if ignore else path
        return make_env("workflow", problems={"test": source}, roles={"solver": ""}, **args)

    return load


def asked(env):
    env.reset(0, {"split": "test"})
    return Chat.of(env.observe("solver")["prompt"]).texts[-1]


def winners(env, *replies):
    def wins(reply):
        env.reset(0, {"split": "test"})
        env.step(reply)
        return env.infos["solver"]["success"]

    return list(filter(wins, replies))


@pytest.mark.parametrize(
    ("columns", "text"),
    [
        ({"passage": "It froze."}, "It froze.\n\nWhen?"),
        ({"context": None}, "When?"),
        ({"context": "When?"}, "When?"),
        (
            {"pre_text": ["One.", "Two."], "table": [["a", 1], ["b", 2]]},
            "One.\nTwo.\n\na | 1\nb | 2\n\nWhen?",
        ),
        ({"context": {"title": ["Mill"], "sentences": [["It froze."]]}}, "Mill | It froze.\n\nWhen?"),
        ({"paragraphs": [{"idx": 0, "text": "It froze.", "is_supporting": True}]}, "It froze.\n\nWhen?"),
        ({"hint": "It froze.", "lecture": "Water freezes."}, "It froze.\n\nWhen?"),
        ({"hint": STORY, "rationale": STORY}, "When?"),
        ({"Rechenweg": f"{STORY} So 1921."}, "When?"),
        ({"answer_type": "integer", "unit": "years"}, "When?\nGive the answer in this unit: years"),
    ],
)
def test_what_a_question_is_about_is_shown(load, columns, text):
    assert asked(load({"question": "When?", **columns, "answer": 1921})) == text


def test_an_instruction_is_followed_by_its_input(load):
    assert asked(load({"instruction": "Add.", "input": "3 4", "answer": 7})) == "Add.\n3 4"


@pytest.mark.parametrize(
    ("name", "cell", "text"),
    [("bericht", STORY, STORY), ("berichte", [STORY], STORY), ("text", "It holds 7.", "It holds 7.")],
)
def test_a_passage_of_an_unknown_name_is_refused_until_it_is_named_or_dropped(load, name, cell, text):
    row = {name: cell, "question": "How many?", "answer": 7}
    with pytest.raises(InputError, match=rf"fields: \{{passage: {name}\}}.*ignore: \[{name}\]"):
        load(row)
    assert asked(load(row, fields={"passage": name})) == f"{text}\n\nHow many?"
    assert asked(load(row, ignore=[name])) == "How many?"


def test_a_team_that_searches_finds_a_passage(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"passage": STORY, "question": "When?", "answer": "1921"}))
    question = make_env("retool", task="facts", problems=tmp_path / "a.jsonl").question(0, "train")
    assert question.text == "When?" and [text for _, text in question.documents] == [STORY]


def test_yes_answers_a_question_whose_answer_is_true(load):
    right = [
        "Yes",
        "True",
        "Yes, it froze in 1921.",
        "**Yes**, that is true.",
        "The answer is yes.",
        r"No, wait: \boxed{yes}",
    ]
    wrong = ["No", "No, it holds 7.", "Yes or no", "Yes, or rather no.", "Yes. The answer is no.", "1921"]
    assert winners(load({"question": "did it freeze", "answer": True}), *right, *wrong) == right


@pytest.mark.parametrize("form", ["%s", "The answer is %s.", "**%s**"])
@pytest.mark.parametrize(
    ("right", "wrong"), [("Denver Broncos", "Denver"), ("St. Louis", "St. Paul"), ("Apollo 11", "Gemini 11")]
)
def test_a_name_wins_in_a_plain_reply(form, right, wrong):
    assert grade_math(form % right, right)
    assert not any(grade_math(form % reply, right) for reply in (wrong, f"{right} or {wrong}"))


@pytest.mark.parametrize("grader", ["math", "exact"])
@pytest.mark.parametrize(
    "answers",
    [
        {"answer": {"number": "", "date": {"day": "", "month": "", "year": ""}, "spans": ["trout"]}},
        {"answers": [{"answer": "trout", "answer_id": 1}, {"answer": "fish", "answer_id": 2}]},
    ],
    ids=["DROP", "VQA"],
)
def test_an_answer_is_taken_out_of_its_object(load, answers, grader):
    assert winners(load({"question": "What?"} | answers, grader=grader), "trout", "oak") == ["trout"]


def test_a_bracketed_unit_may_have_a_flat_power():
    assert grade_math("12", "12 (cm2)") and not grade_math("12 cm", "12 (cm2)")


def test_numbers_of_classes_are_refused_until_they_are_explained(load):
    rows = [
        {"question": f"did pond {letter} freeze", "label": n % 2} for n, letter in enumerate("abcdefghij")
    ]
    with pytest.raises(InputError, match="number classes"):
        load(*rows, fields={"answer": "label"})
    assert "A) no\nB) yes" in asked(load(*(row | {"choices": ["no", "yes"]} for row in rows)))


def test_a_list_of_names_is_not_taken_for_the_parts_of_one_answer(load):
    names = ["trout", "brown fish"]
    assert winners(load({"question": "What?", "answers": names}), "trout", "oak") == ["trout"]
    with pytest.raises(InputError, match=r"fields: \{aliases: COLUMN\}"):
        load({"question": "What?", "answer": names})
    env = load({"question": "What?", "answer": names}, fields={"aliases": "answer"})
    assert winners(env, "trout", "oak") == ["trout"]


@pytest.mark.parametrize("answer", ["(C)", "trout"])
@pytest.mark.parametrize("listed", ["\n(A) oak\n(B) fern\n(C) trout", " A. oak, B. fern, C. trout"])
def test_options_that_the_question_lists_win_by_letter_and_by_text(load, listed, answer):
    env = load({"input": f"Which swims?{listed}", "target": answer})
    assert asked(env) == f"Which swims?{listed}"
    assert winners(env, "A", "C", "oak", "trout") == ["C", "trout"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "proof"}, "is no answer"),
        ({"target": 7, "nums": [3, 4]}, "by repeating the target"),
        ({"options": WORDS, "answer": "AC"}, "only one option"),
    ],
)
def test_rows_that_would_pay_the_wrong_reply_are_refused(load, row, message):
    with pytest.raises(InputError, match=message):
        load({"question": "Show it.", **row})
