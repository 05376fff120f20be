"""Plays the code and math environments through their PettingZoo interface."""

import json

import pytest

from marl_llm import make_env


def on_row(name, folder, row, split="test", **args):
    """The environment, reset to the only problem of a new file."""
    path = folder / f"{len(list(folder.iterdir()))}.jsonl"
    path.write_text(json.dumps(row))
    env = make_env(name, problems={split: path}, **args)
    env.reset(seed=0, options={"split": split})
    return env


def over(env):
    return any(env.last()[2:4])


def reward(env, reply):
    agent = env.agent_selection
    env.step(reply)
    return pytest.approx(env.rewards[agent])


def scripted(env):
    return env.scripted_reply(env.state(), env.agent_selection)
