"""Rows in the layouts of published data sets, in each environment that reads questions."""

import json

import pandas as pd
import pytest

from marl_llm import InputError, make_env
from marl_llm.env.text_game import TextGame, scripted_reply
from marl_llm.tools import Document
from marl_llm.utils.aio import run_sync

QUESTION = "How many legs has a crab?"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
CONTEXT = {"context": "A crab walks sideways."}
MATH = ["math", "workflow", "retool"]
TEXT = ["exact", "facts"]


@pytest.fixture
def build(tmp_path):
    def build(kind, row, suffix=".jsonl", **args):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}{suffix}"
        if kind not in MATH:  # the others search it
            row = CONTEXT | row
        if suffix == ".jsonl":
            path.write_text(json.dumps(row))
        else:
            getattr(pd.DataFrame([row]), f"to_{suffix[1:]}")(path)
        name, own = {
            "math": ("math", {"solo": "reasoner"}),
            "workflow": ("workflow", {"roles": {"solver": ""}}),
            "exact": ("workflow", {"roles": {"solver": ""}, "grader": "exact"}),
            "retool": ("retool", {"tools": ["marl_llm.tools.builtin:title_of"]}),
            "facts": ("retool", {"task": "facts"}),
        }.get(kind, (kind, {}))
        return make_env(name, problems=path, **own, **args)

    return build


def prompt(env):
    return str(env.prompt(env.start(0, "train"), env.possible_agents[0]))


def last_step(env, answer):
    if env.metadata["name"] == "retool_v0":
        return run_sync(env.advance(env.start(0, "train"), "solver", f"<answer>{answer}</answer>"))
    return env.advance(env.start(0, "train"), env.possible_agents[0], answer)


def accepted(env, *answers):
    return [answer for answer in answers if last_step(env, answer).success]


@pytest.mark.parametrize("kind", MATH + TEXT)
@pytest.mark.parametrize("truth", ["10", ["10"], '["10"]', {"target": ["10"]}])
@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_verls_layout(build, kind, truth, suffix):
    row = {"prompt": CHAT, "reward_model": {"ground_truth": truth}, "extra_info": {"answer": "So #### 10"}}
    env = build(kind, row, suffix)
    assert "Be brief." in prompt(env) and QUESTION in prompt(env) and "10" not in prompt(env)
    assert accepted(env, "10", "8") == ["10"]


def test_a_chat_keeps_its_examples_and_loses_its_answer(build):
    said = [("user", "1 + 1?"), ("assistant", "2"), ("user", [{"text": "5 + 5?"}]), ("assistant", "10")]
    env = build("math", {"messages": [{"role": role, "content": text} for role, text in said], "answer": 10})
    assert env.start(0, "train").question.text == "User: 1 + 1?\n\nAssistant: 2\n\nUser: 5 + 5?"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": CHAT[:1], "answer": 1}, "without a question"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}, "marks 1 pictures"),
        ({"prompt": CHAT, "answer": {"target": 24, "numbers": [4, 6]}}, "answer must be"),
        ({"prompt": CHAT, "answer": {"target": []}}, "answer must be"),
        ({"prompt": CHAT, "answer": [""]}, "answer must be"),
    ],
)
@pytest.mark.parametrize("kind", ["math", "facts"])
def test_rows_that_cannot_be_graded(build, kind, row, message):
    with pytest.raises(InputError, match=message):
        build(kind, row)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (None, "Al has 5 figs How many?"),
        ({"question": ["Body", "Question"]}, "Al has 5 figs How many?"),
        ({"question": "Question"}, "How many?"),
        ({"answer": "Body"}, "How many?"),
    ],
)
def test_svamps_layout(build, fields, text):
    row = {"Body": "Al has 5 figs", "Question": "How many?", "Equation": "( 5.0 )", "Answer": 5.0}
    assert build("math", row, fields=fields).start(0, "train").question.text == text
    assert build("math", row).start(0, "train").question.answer == "5"


@pytest.mark.parametrize("kind", TEXT)
@pytest.mark.parametrize(
    "answers",
    [
        {"answer": ["Varn", "Varn City", ""]},
        {"answer": "Varn", "answer_aliases": ["Varn City"]},
        {"golden_answers": ["Varn", "Varn City"]},
        {"Answer": {"Value": "Varn", "Aliases": ["Varn City"], "Type": "City"}},
        {"answers": {"text": ["Varn", "Varn City"], "answer_start": [0, 9]}},
    ],
)
def test_any_listed_answer_wins(build, kind, answers):
    env = build(kind, {"question": "Capital?"} | answers)
    assert accepted(env, "Varn", "Varn City", "City", "", "0") == ["Varn", "Varn City"]


@pytest.mark.parametrize("kind", MATH)
@pytest.mark.parametrize(
    ("answers", "right"),
    [
        ({"answer": [2, 3]}, ["2, 3"]),
        ({"reward_model": {"ground_truth": ["2", "3"]}}, ["2, 3"]),
        ({"reward_model": {"ground_truth": ["2", "4/2"]}}, ["2"]),
        ({"reward_model": {"ground_truth": {"target": ["2", "3"]}}}, ["2", "3"]),
        ({"answer": 2, "answer_aliases": ["3"]}, ["2", "3"]),
    ],
)
def test_a_part_of_a_math_answer_is_not_an_alternative(build, kind, answers, right):
    assert accepted(build(kind, {"question": "Roots?"} | answers), "2", "3", "2, 3") == right


@pytest.mark.parametrize("answer", [[1, 2], "['1', '2']", {"value": 1, "unit": "m"}])
def test_the_exact_grader_wants_all_of_an_answer_that_is_data(build, answer):
    assert accepted(build("exact", {"question": "Sort.", "answer": answer}), "1", str(answer)) == [
        str(answer)
    ]


@pytest.mark.parametrize("fields", [None, {"context": "paragraphs"}])
def test_musiques_layout(build, fields):
    paragraphs = [
        {"idx": 0, "title": "Ostrel", "paragraph_text": "Its capital is Varn.", "is_supporting": True},
        {"idx": 1, "title": "Mox", "paragraph_text": "A river.", "is_supporting": False},
    ]
    row = {"question": "Capital?", "answer": "Varn", "answer_aliases": ["Old Varn Town"], "context": None}
    env = build("r_search", row | {"paragraphs": paragraphs}, fields=fields)
    question = env.question(0, "train")
    assert question.documents == (Document("Ostrel", "Its capital is Varn."), Document("Mox", "A river."))
    assert question.support == ("Ostrel",)
    plan = "<search>Nodes:\nA: Ostrel (General)</search>"
    searched = run_sync(env.advance(env.start(0, "train"), "searcher", plan)).state
    answered = run_sync(env.advance(searched, "searcher", "<answer>Old Town</answer>"))
    assert answered.info["answer_score"] == pytest.approx(0.8)  # 2 of the alias's 3 words
    with pytest.raises(InputError, match="not answerable"):
        build("r_search", row | {"paragraphs": paragraphs, "answerable": False})


@pytest.mark.parametrize(
    ("kind", "same"),
    [
        *((kind, ["\\boxed{0.5}", "So it is 1/2"]) for kind in MATH),
        *((kind, ["Varn.", "varn"]) for kind in TEXT),
    ],
)
def test_equal_answers_get_one_name_for_votes(build, kind, same):
    env = build(kind, {"question": "Which?", "answer": "9"})
    first, second, other, none = (last_step(env, answer).answer for answer in [*same, "7", ""])
    assert first == second and len({first, other, none}) == 3 and none is None


@pytest.mark.parametrize("name", ["agentflow", "memact", "r_search", "research_team"])
def test_every_tool_team_names_its_answer(name):
    env = make_env(name, task="facts")
    game = TextGame.begin(env, 0, "train")
    while game.view.prompts:
        game = run_sync(game.step(scripted_reply(game)))
    assert game.view.team_answer == env.question(0, "train").answer.lower()
