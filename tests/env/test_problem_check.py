"""The check that comes before a run finds layouts that no reader knows, and lets good files pass."""

import contextlib
import json
import logging
from urllib.request import Request, urlopen

import pytest

from marl_llm import InputError, TextEnv, Transition, load_problems
from marl_llm.config.loading import load_config
from marl_llm.config.schema import EnvSettings
from marl_llm.env.checker import check_environment
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.problem_check import check_problems
from marl_llm.env.splits import SPLITS
from marl_llm.training.preflight import preflight

WORDS = ["oak", "fern", "trout", "moss"]


class Quiz(TextEnv):
    """A user's environment, which asks the question alone. A reply wins if it begins with the answer."""

    possible_agents = ("solver",)

    def __init__(self, problems):
        self.problems = load_problems(problems)

    def start(self, seed, split):
        return self.problems.pick(seed, split)

    def problem_count(self, split):
        return self.problems.count(split)

    def prompt(self, state, agent):
        return state["question"]

    def advance(self, state, agent, reply):
        right = reply.lower().startswith(str(state["answer"]))
        return Transition(state, float(right), done=True, success=right)

    def scripted_reply(self, state, agent):
        return str(state["answer"])


QUIZ = f"{__file__}:Quiz"


@pytest.fixture
def save(tmp_path):
    def save(row):
        rows = [{"question": f"Which swims, in case {n}?", **row} for n in range(12)]
        if "question" in row:
            rows = [each | {"question": f"{n}. {row['question']}"} for n, each in enumerate(rows)]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return str(tmp_path / "rows.jsonl")

    return save


def check(id, problems, isolation="thread", **settings):
    env = EnvSettings(id=id, args={"problems": problems}, isolation=isolation, **settings)
    with contextlib.closing(start_environment(env)) as environment:
        check_problems(environment, env, SPLITS)


@pytest.mark.parametrize(
    ("id", "row", "message"),
    [
        ("workflow", {"alternatives": WORDS, "answer": "C"}, "no prompt shows the options in 'alternatives'"),
        ("workflow", {"Auswahl": WORDS, "answer": 2}, "the options in 'auswahl'"),
        ("workflow", {"pool": ["120", "140", "160"], "answer": 1}, "the options in 'pool'"),
        ("workflow", {"pool": WORDS, "answer": "trout"}, "the options in 'pool'"),
        ("workflow", {"v1": "oak", "v2": "fern", "v3": "trout", "answer": 3}, "in 'v1', 'v2', 'v3'"),
        ("workflow", {"v1": "oak", "v2": "trout", "answer": 1}, "in 'v1', 'v2'"),
        ("workflow", {"options": "oak|fern|trout", "answer": "trout"}, "the options in 'options'"),
        ("workflow", {"extra": {"options": WORDS}, "answer": "trout"}, "the options in 'extra.options'"),
        ("workflow", {"answer": "C"}, "options for the letter in 'answer'"),
        ("workflow", {"scan": "pond.JPG", "answer": 2}, "no prompt shows the picture in 'scan'"),
        (QUIZ, {"choices": WORDS, "answer": "trout"}, "the options in 'choices'"),
        (QUIZ, {"answer": "Trout"}, "the gold answer loses in the reply 'Trout'"),
        (QUIZ, {"answer": ""}, "the reply 'banana' succeeds"),
    ],
)
def test_a_misread_file_is_refused(save, id, row, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line \d+: .*{message}"):
        check(id, save(row))
    check(id, save(row), check_problems=False)


@pytest.mark.parametrize(
    "row",
    [
        {"choices": WORDS, "answer": 2},
        {"choices": WORDS, "pre-revision choices": ["elm", "ash", "carp", "yew"], "answer": 2},
        {"question": "Which? A. oak B. fern C. trout", "answer": "C", "tags": ["easy", "fish", "trees"]},
        {"question": "Oak, fern, trout or moss?", "alternatives": WORDS, "answer": "trout"},
        {"answer": "trout", "aliases": ["trout", "a fish", "salmo"]},
        {"answer": 17, "tags": ["easy", "fish", "trees"], "options": {"seed": 1, "level": 2}},
        {"question": "How large is the file that we call fish.png", "answer": 3},
    ],
)
def test_a_good_file_passes_and_is_shown(save, caplog, row):
    caplog.set_level(logging.INFO, "marl_llm")
    check("workflow", save(row))
    assert caplog.text.count("A reply that wins:\n    \\boxed{") == 3


def test_an_ignored_column_is_no_fault(save):
    check("workflow", {"path": save({"scan": "pond.jpg", "answer": 2}), "ignore": ["scan"]})


def asks_the_question_alone(problem, base_url, api_key):
    request = {"model": "solver", "messages": [{"role": "user", "content": problem["question"]}]}
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    urlopen(Request(f"{base_url}/chat/completions", json.dumps(request).encode(), headers)).close()
    return 1.0


def test_a_program_must_show_the_options_too(save):
    def check_program(row):
        args = {"run": f"{__file__}:asks_the_question_alone", "roles": ["solver"], "problems": save(row)}
        env = EnvSettings(id="program", args=args)
        with contextlib.closing(start_environment(env)) as environment:
            check_problems(environment, env, ["train"])

    check_program({"question": "Oak, fern, trout or moss?", "choices": WORDS, "answer": 2})
    with pytest.raises(InputError, match="no prompt shows the options in 'choices'"):
        check_program({"choices": WORDS, "answer": 2})


def test_check_env_reports_the_same(save):
    report = check_environment("workflow", {"problems": save({"pool": WORDS, "answer": 2})}, episodes=1)
    assert [kind for kind, _ in report.findings] == ["problems"] and len(report.examples) == 3


@pytest.mark.slow
def test_a_run_is_refused_before_its_model_is_looked_for(save):
    env = {"id": "workflow", "args": {"problems": save({"pool": WORDS, "answer": 2})}, "isolation": "process"}
    config = load_config({"env": env, "model": {"name": "/no/such/model"}})
    with pytest.raises(InputError, match="the options in 'pool'"), preflight(config):
        pass
