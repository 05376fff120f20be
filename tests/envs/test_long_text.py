"""Five roles that read one text."""

import re
from collections import Counter

import pytest

from marl_llm import InputError, make_env
from marl_llm_envs.long_text import TOPICS


def begun(seed=0, split="test", **args):
    env = make_env("long_text", **args)
    env.reset(seed=seed, options={"split": split})
    return env


def stated_values(env, role):
    """By name, in the text's order, the values that the prompt of `role` states; and the name it asks for."""
    text, question = (part["text"] for part in env.observe(role)["prompt"][1]["content"])
    statement = TOPICS[role].statement.format(name=r"(\w+)", value=r"(\w+)")
    name = re.search(TOPICS[role].question.format(name=r"(\w+)").rstrip("?"), question)[1]
    return dict(re.findall(statement, text)), name


@pytest.mark.parametrize("text_first", [False, True])
def test_the_prompts_alone_give_the_answers(text_first):
    env = begun(people=3, text_first=text_first)
    systems = {env.observe(role)["prompt"][0]["content"] for role in TOPICS}
    assert len(systems) == (1 if text_first else 5)
    for values, name in [stated_values(env, role) for role in TOPICS]:
        assert len(set(values.values())) == 3
        env.step(f"It is {values[name].upper()}!")
    assert env.infos["job"]["success"] and env.terminations["job"]


def test_naming_every_value_earns_nothing():
    env = begun()
    replies = [env.scripted_reply(env.state(), role) for role in TOPICS]
    for reply in [" ".join(TOPICS["job"].values), *replies[1:]]:
        env.step(reply)
    assert env.infos["job"] == {"answers_correct": 0.8, "success": False}


def test_where_a_fact_stands_does_not_tell_whether_it_is_asked_for():
    env, right = begun(sentences=12), Counter()
    for seed in range(200):
        env.reset(seed=seed)
        found = [stated_values(env, role) for role in TOPICS]
        right[sum(next(iter(values)) == name for values, name in found)] += 1
    assert sum(count * times for count, times in right.items()) / 1000 == pytest.approx(0.5, abs=0.05)
    assert right[5] + right[0] < 25  # always the first, or always the last: 1 in 32 each


def test_only_training_texts_are_short():
    lengths = {
        split: begun(0, split, train_sentences=[11, 11]).state().reading.text.count(".")
        for split in ("train", "validation", "test")
    }
    assert lengths == {"train": 11, "validation": 120, "test": 120}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"sentences": 9}, "'sentences' must be at least 10"),
        ({"train_sentences": [9, 20]}, "'train_sentences' must be at least 10"),
        ({"train_sentences": [30, 20]}, "least, most"),
    ],
)
def test_bad_lengths_are_refused(args, message):
    with pytest.raises(InputError, match=message):
        make_env("long_text", **args)
