"""Names, values, sizes and leaks that an environment's author did not mean."""

import math

import pytest
from finished_runs import adapters, learned
from toy_envs import LateReward, Relay

from marl_llm import InputError, TrainingError, Transition, evaluate, load_config, load_team, train
from marl_llm.env.registry import open_environment
from marl_llm.monitoring.trackers import _mlflow_name
from marl_llm.policies import chat_template, policy
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import assign_policies
from marl_llm.runs.folder import RunFolder
from marl_llm.utils.aio import run_sync

ALIKE = [("team:red", "team/red"), ("किला", "केला"), ("Red", "red"), ("名" * 100 + "a", "名" * 100 + "b")]


@pytest.mark.parametrize("roles", ALIKE, ids=["punctuation", "vowels", "case", "long"])
def test_roles_with_similar_names_get_policies_of_their_own(roles):
    names = [own.name for own in assign_policies(load_config({}), [*roles, "a:b"]).values()]
    assert len({name.lower() for name in names}) == 3 and names[2] == "a_b"
    assert max(len(name.encode()) for name in names) < 255
    assert len({_mlflow_name(f"role/{role}/loss") for role in roles}) == 2


def test_such_roles_train_apart_and_an_older_run_goes_on_as_it_began(quick, tmp_path, monkeypatch):
    quick["env"]["args"] = {"roles": ["किला" * 9, "केला" * 9], "turns": 1}
    run = train(quick, out=tmp_path / "new")
    assert len(learned(run)) == len(set(adapters(run).values())) == 2 and evaluate(run)["episodes"] == 6
    with monkeypatch.context() as older:
        older.setattr(policy, "_folder_names", lambda roles: {r: policy.folder_name(r) for r in roles})
        whole = train(quick, ["train.steps=3"], out=tmp_path / "whole")
        train(quick, ["train.steps=1"], out=tmp_path / "old")
    for steps in 2, 3:
        run = train(quick, {"train.steps": steps}, out=tmp_path / "old", resume=True)
    assert adapters(run) == adapters(whole) and len(set(RunFolder(run.path).policies().values())) == 1


class Flagged(Relay):
    def __init__(self, **flags):
        super().__init__()
        self.flags = flags

    def advance(self, state, agent, reply):
        return Transition(state, **self.flags)


class PlainlyFlagged(LateReward):
    def __init__(self, success):
        super().__init__()
        self.success = success

    def step(self, action):
        super().step(action)
        self.infos = {agent: {"success": self.success} for agent in self.agents}


def step(name, replies=1, **args):
    game = run_sync(open_environment(f"{__name__}:{name}", args).begin(0, "train"))
    for _ in range(replies):
        game = run_sync(game.step("a"))
    return game.view


def test_nan_is_not_true():
    for name in "success", "done", "truncated":
        with pytest.raises(InputError, match=f"`{name}` as nan"):
            step("Flagged", **{name: math.nan})
    assert not step("PlainlyFlagged", success=math.nan).success  # the outcome is still open
    for value in math.nan, "False":
        with pytest.raises(InputError, match="`success` as"):
            step("PlainlyFlagged", 2, success=value)
    assert [step("PlainlyFlagged", 2, success=value).success for value in (1.0, 0, None)] == [1, 0, 0]


@pytest.mark.parametrize(("roles", "message"), [([0, 1], "strings, such as '0'"), (["a", "a"], "'a' twice")])
def test_a_text_environment_needs_distinct_names(quick, tmp_path, roles, message):
    with pytest.raises(InputError, match=message):
        train(quick, {"env.args.roles": roles, "env.isolation": "auto"}, out=tmp_path)


class Numbered(LateReward):
    def __init__(self):
        self.possible_agents = [0, 1]

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agent_selection = 0

    def step(self, action):
        playing = not self.terminations[self.agent_selection]
        super().step(action)
        self.agent_selection = 1 if playing else self.agent_selection


def test_a_plain_environment_may_number_its_agents(quick, tmp_path):
    settings = {"env.id": f"{__name__}:Numbered", "roles": {0: {"max_new_tokens": 1}}}
    run = train(quick, settings | {"policies": {0: "both", 1: "both"}}, out=tmp_path)
    lengths = run.rollouts(role="0")["reply_ids"].map(len)
    assert learned(run) == {"both"} and set(lengths) == {1}


LEAKY = """
import os, resource
from toy_envs import Relay

class Leaky(Relay):
    def __init__(self):
        super().__init__(turns=1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))

    def advance(self, state, agent, reply):
        os.open(os.devnull, os.O_RDONLY)
        return super().advance(state, agent, reply)
"""


@pytest.mark.slow
def test_a_process_that_leaks_file_handles_is_replaced(quick, tmp_path, caplog):
    (tmp_path / "leaky.py").write_text(LEAKY)
    env = {"id": f"{tmp_path}/leaky.py:Leaky", "isolation": "process", "max_failures": 0}
    run = train(quick, {"env": env}, out=tmp_path / "leaky")
    assert "seems to leak" in caplog.text and "Too many open files" in caplog.text
    assert adapters(run) == adapters(train(quick, ["env.args.turns=1"], out=tmp_path / "sound"))


def test_oversized_text_is_refused_before_it_is_tokenized_whole(quick, tmp_path, monkeypatch):
    team, sizes, encode = (
        load_team(train(quick, ["train.steps=0"], out=tmp_path / "run")),
        [0],
        chat_template.encode,
    )
    monkeypatch.setattr(
        chat_template, "encode", lambda *args, **more: sizes.append(len(args[1])) or encode(*args, **more)
    )
    with pytest.raises(
        TrainingError, match=r"observation of 'first' has 10,000,\d+ characters, and the limit"
    ):
        train(quick, {"env.args.padding": 10**7}, out=tmp_path / "huge")
    with pytest.raises(InputError, match=r"has at least \d+ tokens"):
        train(quick, {"env.args.padding": 3 * 10**6, "env.max_failures": 0}, out=tmp_path / "long")
    with pytest.raises(InputError, match="10,000,000 characters"):
        team.reply("first", "a" * 10**7)
    assert max(sizes) == chat_template.PIECE


def test_a_long_text_that_fits_is_tokenized_whole(tiny, monkeypatch):
    monkeypatch.setattr(chat_template, "PIECE", 50)
    tokenizer, text = ModelInfo.load(tiny(), "model").tokenizer, "é<|im_end|>" * 40
    ids = tokenizer.encode(text)
    assert chat_template.encode_within(tokenizer, text, len(ids)) == ids
    assert 20 < len(chat_template.encode_within(tokenizer, text * 100, 20)) < 100 * len(ids)
