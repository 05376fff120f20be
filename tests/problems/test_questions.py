"""Rows that ask one question share a split."""

import json
import unicodedata

import pytest

from marl_llm import load_problems
from marl_llm.env.splits import SPLITS, reading_as
from marl_llm.problems.splitting import row_questions
from marl_llm.utils.seeding import normalized


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbers(problems):
    return {split: [row["number"] for row in problems.split(split)] for split in SPLITS}


@pytest.mark.parametrize(
    "spelling",
    [
        str.upper,
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: text.replace(" + ", "+"),
        lambda text: text.replace("'", "\u2019").replace(" ", "\u00a0"),
        lambda text: text.removesuffix("?"),
    ],
)
@pytest.mark.parametrize("content", [None, lambda row: row["question"]])
def test_spellings_of_a_question_share_a_split(tmp_path, spelling, content):
    rows = [
        {"question": spell(f"What is Zoë's {number} + 1?"), "number": number, "set": name}
        for number in range(30)
        for name, spell in (("a", str), ("b", spelling))
    ]
    found = numbers(load_problems(write(tmp_path / "rows.jsonl", rows), content=content))
    assert [len(set(found[split])) for split in SPLITS] == [24, 3, 3]
    assert [len(found[split]) for split in SPLITS] == [48, 6, 6]


def test_different_questions_stay_apart():
    questions = ["1 2", "12", "1.2", "1-2", "5!", "5", "é", "e"]
    assert len(set(map(normalized, questions))) == len(questions)


def test_a_question_is_its_text_with_its_passage_and_not_its_labels():
    rows = [{"question": f"Who is {n}?", "context": f"About {n}.", "source": "x", "answer": n} for n in "abc"]
    assert row_questions(rows)[0] == "About a. Who is a?"
    chats = [
        {"messages": [{"role": "user", "content": n}, {"role": "assistant", "content": "!"}]} for n in "abc"
    ]
    assert row_questions(chats) == ["a", "b", "c"]
    fixed = [{"prompt": "Sort it.", "words": n, "source": "x"} for n in "abc"]
    assert row_questions(fixed) == [f"Sort it. | {n}" for n in "abc"]


def test_a_file_without_repeats_is_split_as_stored_runs_split_it(tmp_path):
    rows = [{"question": f"Question {number}", "number": number} for number in range(30)]
    plain = write(tmp_path / "plain.jsonl", rows)
    twice = write(tmp_path / "twice.jsonl", [row | {"source": name} for row in rows for name in "ab"])
    now = numbers(load_problems(plain))
    with reading_as("0.2.0"):
        assert numbers(load_problems(plain)) == now
        stored = numbers(load_problems(twice))
    assert set(stored["train"]) & set(stored["test"])
    regrouped = numbers(load_problems(twice))
    assert not set(regrouped["train"]) & set(regrouped["test"])


def test_a_test_question_is_left_out_of_the_training_file(tmp_path):
    train = write(tmp_path / "train.jsonl", [{"question": f"SUM {n}", "number": n} for n in range(12)])
    test = write(tmp_path / "test.jsonl", [{"question": f"sum {n}", "number": n, "x": 1} for n in range(3)])
    found = numbers(load_problems({"train": train, "test": test}))
    assert sorted(found["test"]) == [0, 1, 2]
    assert sorted(found["train"] + found["validation"]) == list(range(3, 12))
