"""Multiple-choice rows in the layouts of public data sets are shown with their options, and graded."""

import json
import re

import pandas as pd
import pytest

from marl_llm import InputError, make_env
from marl_llm.types import Chat

WORDS = ["oak", "fern", "trout", "moss"]
LETTERED = dict(zip("ABCD", WORDS, strict=True))
LAYOUTS = {
    "MMLU": {"choices": WORDS, "answer": 2},
    "MMLU-Pro": {"options": WORDS, "answer": "C", "answer_index": 2},
    "MedQA": {"options": LETTERED, "answer": "trout", "answer_idx": "C"},
    "BigBIO": {"options": [{"key": k, "value": v} for k, v in LETTERED.items()], "answer_idx": "C"},
    "ARC": {"choices": {"text": WORDS, "label": list("1234")}, "answerKey": "3"},
    "AQuA": {"options": [f"{k}){v}" for k, v in LETTERED.items()], "correct": "C"},
    "MathQA": {"options": "a ) oak , b ) fern , c ) trout , d ) moss", "correct": "c"},
    "worked": {"choices": WORDS, "solution": r"It swims, so \boxed{C}."},
    "columns": {**LETTERED, "answer": "C"},
    "numbered": {**{f"option{n}": word for n, word in enumerate(WORDS, 1)}, "answer": "3"},
    "NumPy": {"choices": "['oak' 'fern' 'trout' 'moss']", "answer": "2"},
    "GPQA": {"Correct Answer": "trout", **{f"Incorrect Answer {n}": WORDS[n - 2] for n in (1, 2, 3)}},
    "ReClor": {"answers": WORDS, "label": 2},
    "Belebele": {**{f"mc_answer{n}": word for n, word in enumerate(WORDS, 1)}, "correct_answer_num": "3"},
    "TruthfulQA": {"mc1_targets": {"choices": WORDS, "labels": [0, 0, 1, 0]}},
    "BIG-bench": {"target_scores": {word: int(word == "trout") for word in WORDS}},
    "SciQ": {"correct_answer": "trout", "distractor1": "oak", "distractor2": "fern", "distractor3": "moss"},
}
TEAMS = [
    ("math", {"solo": "reasoner"}, r"\boxed{%s}"),
    ("workflow", {"roles": {"solver": ""}}, "The answer is (%s)."),
    ("workflow", {"roles": {"solver": ""}, "grader": "exact"}, "%s"),
]


@pytest.fixture
def load(tmp_path):
    def load(rows, env="workflow", **args):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        numbered = [{"question": f"Which swims? #{number}", **row} for number, row in enumerate(rows)]
        path.write_text("\n".join(map(json.dumps, numbered)))
        return make_env(env, problems={"test": path}, **args)

    return load


def asked(env, seed=0):
    env.reset(seed, {"split": "test"})
    return Chat.of(env.observe(env.agent_selection)["prompt"]).texts[-1]


def wins(env, reply, seed=0):
    env.reset(seed, {"split": "test"})
    env.step(reply)
    return env.infos[env.possible_agents[0]]["success"]


def right_options(env):
    """For each problem, the text of the options whose letter wins."""
    return sorted(
        text
        for seed in range(env.problem_count("test"))
        for letter, text in re.findall(r"(?m)^([A-Z])\) (.*)", asked(env, seed))
        if wins(env, letter, seed)
    )


@pytest.mark.parametrize(("name", "args", "form"), TEAMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_options_are_shown_and_the_right_one_wins(load, layout, name, args, form):
    env = load([LAYOUTS[layout]], name, **args)
    options = dict(re.findall(r"(?m)^([A-D])\) (\w+)$", asked(env)))
    assert sorted(options.values()) == sorted(WORDS)
    assert [word for letter, word in options.items() if wins(env, form % letter)] == ["trout"]
    assert [word for word in (*WORDS, "2") if wins(env, form % word)] == ["trout"]


def test_the_place_of_gpqas_right_answer_gives_nothing_away(load):
    env = load([LAYOUTS["GPQA"]] * 40, roles={"solver": ""})
    assert {re.search(r"(.)\) trout", asked(env, seed))[1] for seed in range(40)} == set("ABCD")


@pytest.mark.parametrize("answers", [[0, 2, 3], [1, 3, 4]])
def test_the_whole_file_shows_how_options_are_counted(load, answers):
    env = load([{"choices": WORDS, "answer": answer} for answer in answers], roles={"solver": ""})
    assert right_options(env) == ["moss", "oak", "trout"]


def test_an_index_is_not_taken_for_an_option_that_is_a_number(tmp_path):
    rows = {"question": ["x", "y"], "choices": [["3", "2", "1", "0"], WORDS], "answer": [3, 0]}
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    env = make_env("workflow", problems={"test": tmp_path / "a.csv"}, roles={"solver": ""})
    assert right_options(env) == ["0", "oak"]


def test_an_answer_with_two_readings_is_refused_until_one_is_named(load):
    rows = [{"opa": "oak", "opb": "fern", "opc": "trout", "cop": 2}]
    with pytest.raises(InputError, match=r"\{answer_index: cop\} for 'trout' or \{answer_number: cop\}"):
        load(rows)
    assert right_options(load(rows, roles={"solver": ""}, fields={"answer_number": "cop"})) == ["fern"]


def test_an_answer_that_names_no_option_is_refused(load):
    with pytest.raises(InputError, match="'birch', which names none of the 4 options"):
        load([{"choices": WORDS, "answer": "birch"}])


def test_the_numbers_of_a_sum_are_no_options(load):
    env = load([{"a": 1, "b": 1, "answer": 2}], roles={"solver": ""})
    assert asked(env) == "Which swims? #0" and wins(env, "2")


def test_a_passage_comes_first_and_listed_options_come_once(load):
    row = {"article": "Fish swim.", "question": "Which? (A) oak (B) trout", "options": ["oak", "trout"]}
    assert asked(load([row | {"answer": "B"}])) == "Fish swim.\n\nWhich? (A) oak (B) trout"


def test_a_formula_gives_the_value_of_an_option(load):
    env = load([{"options": ["A)7", "B)9"], "correct": "B"}], "word_problems", solo=True)
    assert asked(env).endswith("A) 7\nB) 9") and wins(env, "4+5") and not wins(env, "3+4")


def test_a_team_with_tools_answers_by_letter(load):
    env = load([LAYOUTS["MMLU"] | {"context": "Trout swim."}], "retool", task="facts")
    assert "C) trout" in asked(env)
    assert [letter for letter in "ABCD" if wins(env, f"<answer>{letter}</answer>")] == ["C"]


def test_answers_that_match_only_as_literal_text_are_refused(load):
    rows = [{"answer": f"It takes {number} of them in all", "context": "x"} for number in range(5)]
    with pytest.raises(InputError, match=r"5 of 5 sampled answers .* literal text.*grader=exact"):
        load(rows)
    assert load(rows, grader="exact").problem_count("test") == 5
    assert load(rows[:1] + [{"answer": number} for number in range(4)]).problem_count("test") == 5
    with pytest.raises(InputError, match="literal text"):
        load([{"answer": "He adds them up. " * 5 + "#### 4", "context": "x"}], "retool", task="facts")
