"""The solver and the reviser, and their calculator."""

import json
import random
from fractions import Fraction

import pytest

from marl_llm import InputError, evaluate, make_env, train
from marl_llm_envs.word_problems import calculate, doubt_about, is_right

QUESTION = "Kim has 12 plums and 5 pears. How many more plums than pears?"


@pytest.fixture
def plums(tmp_path):
    (path := tmp_path / "plums.jsonl").write_text(json.dumps({"question": QUESTION, "answer": 7}))

    def start(**args):
        env = make_env("word_problems", problems={"test": path}, **args)
        env.reset(seed=0, options={"split": "test"})
        return env

    return start


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("0.1+0.2", Fraction(3, 10)),
        (" $1,200 - $ 007 = 5\nand more", 1193),
        ("2 x (3 \u2212 -4) \u00f7 7.", 2),
        ("1/3", Fraction(1, 3)),
        *(
            (text, None)
            for text in ("", "1/0", "9**9**9", "7//2", "1 2", "1,2", "(1", "2(3)", "1.2.3", "...")
        ),
        *((text, None) for text in ("__import__('os')", "12 plums", "1+" * 200 + "1", "(" * 199 + "1")),
    ],
)
def test_the_calculator(reply, value):
    found = calculate(reply)
    assert (found and found.value) == value


def test_the_calculator_agrees_with_python():
    rng = random.Random(0)
    for _ in range(200):
        a, b, c, d = (rng.randint(1, 99) for _ in range(4))
        formula = "{}{}({}{}{}){}{}".format(
            a, rng.choice("+-*/"), b, rng.choice("+*"), c, rng.choice("+-*/"), d
        )
        assert float(calculate(formula).value) == pytest.approx(eval(formula))


@pytest.mark.parametrize(
    ("value", "answer", "right"),
    [
        ("5/6", "0.8333333333333334", True),
        ("17/3", "5.666666666666668", True),
        ("10/3", "3.333", True),
        ("10/3", "3.3", False),
        ("3.334", "3.333", False),
        ("51.0001", "51.000", False),
        ("1200", "1,200", True),
        ("1/2000", "0.001", False),
        ("1/999", "0.001", False),
        ("0.1245", "0.125", False),
        ("100/801", "0.125", False),
        ("1/8", "0.125 kg", True),
        ("1/16", "0.063", True),
        ("0.3", "0.30000000000000004", True),
    ],
)
def test_only_an_answer_with_many_decimals_counts_as_rounded(value, answer, right):
    assert is_right(Fraction(value), answer) == right


@pytest.mark.parametrize(
    ("reply", "doubt"),
    [
        *((reply, "") for reply in ("12-5", "12+5", "12*5")),  # right or wrong: the answer has no say
        *((reply, "no formula") for reply in ("7", "seven")),
        *((reply, "other numbers") for reply in ("14-7", "12+12")),
        ("5-12", "not positive"),
        ("12/5", "not whole"),
    ],
)
def test_doubts(reply, doubt):
    assert doubt_about(calculate(reply), QUESTION) == doubt


def test_a_doubtful_draft_goes_to_the_reviser(plums):
    env = plums()
    env.step("5-12")
    assert env.observe("reviser")["prompt"][-1]["content"] == f"{QUESTION}\nNot 5-12=-7"
    env.step("12-5")
    assert env.rewards == {"solver": 1, "reviser": 1} and all(env.terminations.values())
    assert env.infos["reviser"] == {"success": True, "correct": 1, "draft_correct": 0, "revised": 1}


def test_a_plausible_draft_stands_and_revisions_end(plums):
    env = plums()
    env.step("12+5")
    assert env.terminations["solver"] and env.rewards["solver"] == 0
    env = plums(solo=True, revisions=1)
    for _ in range(2):
        assert (env.agent_selection, env.terminations["solver"]) == ("solver", False)
        env.step("5-12")
    assert env.terminations["solver"]


def test_an_answer_that_is_no_number_is_refused(tmp_path):
    (path := tmp_path / "words.jsonl").write_text(json.dumps({"question": QUESTION, "answer": "\\sqrt{2}"}))
    with pytest.raises(InputError, match="line 1: the answer must be a number"):
        make_env("word_problems", problems={"test": path})


def test_the_preset_runs_on_generated_problems(tiny, tmp_path, command):
    assert command("check-env", "word_problems")[0] == 0
    small = {"train.steps": 1, "train.episodes_per_step": 1, "algorithm.group_size": 2, "eval.episodes": 2}
    run = train("word_problems", small | {"model.name": tiny(), "env.isolation": "thread"}, out=tmp_path)
    assert set(evaluate(run)["roles"]) == set(run.rollouts()["role"]) == {"solver", "reviser"}
