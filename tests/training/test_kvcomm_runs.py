"""KVCOMM as users turn it on: in `eval`, `load_team`, `serve` and sweeps, and never in training."""

import json
from pathlib import Path

import pytest
import yaml
from programs import connect
from servers import served

from marl_llm import InputError, contributions, evaluate, load_config, load_team, sweep, train
from marl_llm.config.schema import KvcommSettings
from marl_llm_envs.long_text import TOPICS

ROOT = Path(__file__).parents[2]
MOVED = {"kvcomm": {"offsets": False}}
TEXT = "A text that is long enough to be worth sharing. " * 4


@pytest.fixture(scope="module")
def small(tiny):
    return {
        "model": {"name": tiny(), "device": "cpu", "dtype": "float32"},
        "env.isolation": "thread",
        "env.args": {"people": 1, "sentences": 8},
        "sampling": {"max_new_tokens": 4, "ignore_eos": True},
        "supervised": {"steps": 1, "batch": 1, "lr": 0.01},
        "train.steps": 1,
        "eval.episodes": 2,
    }


@pytest.fixture(scope="module")
def run(small, tmp_path_factory):
    return train("kvcomm", small, out=tmp_path_factory.mktemp("run")).path


def asking(role):
    parts = [{"type": "text", "text": text} for text in (TEXT, "What is it?")]
    return [{"role": "system", "content": f"You are {role}."}, {"role": "user", "content": parts}]


def test_training_refuses_it(small, tmp_path):
    with pytest.raises(InputError, match="kvcomm: it is approximate"):
        train("kvcomm", small | {"kvcomm": True}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_its_keys():
    assert load_config({}).kvcomm is load_config({"kvcomm": True}, ["kvcomm=false"]).kvcomm is None
    assert load_config({}, ["kvcomm.gamma=1", "kvcomm=true"]).kvcomm.gamma == 1
    with pytest.raises(InputError, match=r"kvcomm\.gamma: has no effect with kvcomm\.offsets=false"):
        load_config({}, ["kvcomm.gamma=1", "kvcomm.offsets=false"])
    with pytest.raises(InputError, match=r"kvcomm\.gama: unknown key.*'gamma'"):
        load_config({}, ["kvcomm.gama=1"])
    page = (ROOT / "docs/kvcomm.md").read_text()
    assert [key for key in KvcommSettings.model_fields if f"`kvcomm.{key}`" not in page] == []


def test_eval_reports_the_share_that_was_reused(run, command):
    status, printed, _ = command("eval", run, "kvcomm.offsets=false")
    assert status == 0 and "in 8 of 10 calls" in printed
    (saved,) = (run / "evals").glob("test-trained-*.json")
    reuse = json.loads(saved.read_text())["kvcomm"]
    assert 0.4 < reuse["share_of_tokens"] == reuse["reused_tokens"] / reuse["prompt_tokens"] < 0.8


@pytest.mark.slow
def test_eval_is_exact_while_nothing_is_reused_and_says_so(run, caplog):
    from pandas import read_parquet

    off, on = evaluate(run), evaluate(run, ["kvcomm=true"])  # two episodes only make the anchors
    assert "kvcomm" not in off and on["kvcomm"]["reused_calls"] == 0
    assert list(read_parquet(on["saved"])["reply"]) == list(read_parquet(off["saved"])["reply"])
    assert "kvcomm reused nothing" in caplog.text
    assert evaluate(run, ["kvcomm=true", "eval.episodes=10"])["kvcomm"]["reused_calls"] > 0


def test_a_loaded_team_keeps_its_texts_from_one_reply_to_the_next(run):
    team = load_team(run, MOVED)
    team.reply("job", asking("job"))
    team.reply("city", asking("city"))
    assert team.reply("pet", asking("pet"), choices=["cat", "dog"]) in ("cat", "dog")
    assert team._runtime.sampler.metrics()["kvcomm"]["reused_tokens"] == 2 * (
        len(TEXT.strip()) - 8
    )  # a token is a byte
    with pytest.raises(InputError, match="probabilities are exact"):
        team.probabilities("job", "Which?", ["cat", "dog"])


@pytest.mark.slow
def test_a_stored_configuration_cannot_turn_it_on(small, tmp_path):
    path = train("kvcomm", small, out=tmp_path / "run").path
    (path / "config.yaml").write_text(
        yaml.safe_dump(yaml.safe_load((path / "config.yaml").read_text()) | MOVED)
    )
    assert load_team(path)._runtime.sampler.metrics() == {}


def test_a_team_of_endpoints_refuses_it(run):
    endpoint = {"url": "http://127.0.0.1:1/v1", "model": "never asked"}
    with pytest.raises(InputError, match="kvcomm: a server plays every role"):
        load_team(run, MOVED | {f"roles.{role}.endpoint": endpoint for role in TOPICS})


@pytest.mark.slow
def test_a_shared_policy_with_all_its_weights_reuses_texts(small, tmp_path):
    run = train("kvcomm", small | {"policies": "shared", "train.full": True}, out=tmp_path / "run")
    assert evaluate(run, MOVED)["kvcomm"]["reused_calls"] == 8


def test_line_ups_refuse_it(run):
    with pytest.raises(InputError, match=r"kvcomm: it is approximate\. Line-ups"):
        contributions(run, ["kvcomm=true"])


@pytest.mark.slow
def test_a_server_replies_as_a_loaded_team_does(run):
    def messages(role):
        return [
            {"role": "system", "content": role * 9},
            *({"role": "user", "content": own} for own in (TEXT, "?")),
        ]

    roles = ["job", "city", "pet"]
    exact, approximate = (
        [team.reply(role, messages(role), max_new_tokens=24) for role in roles]
        for team in (load_team(run), load_team(run, MOVED))
    )
    with served(run, "kvcomm.offsets=false") as url:
        create = connect(url, "none").chat.completions.create
        got = [create(model=role, messages=messages(role), max_tokens=24) for role in roles]
    assert [each.choices[0].message.content for each in got] == approximate != exact


@pytest.mark.slow
def test_a_sweep_takes_it_for_the_test_only(small, tmp_path):
    def swept(name, test):
        (tmp_path / "base.yaml").write_text(yaml.safe_dump(load_config("kvcomm", small).model_dump()))
        file = {"base": str(tmp_path / "base.yaml"), "seeds": [0], "variants": {"one": {}}, "test": test}
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(file))
        return sweep(tmp_path / "sweep.yaml", out=tmp_path / name)

    with pytest.raises(InputError, match="for the test, kvcomm: it needs the packed path"):
        swept("refused", {"kvcomm": True, "model.packed": False})
    assert not swept("done", {"kvcomm.offsets": False}).problems
    assert (
        json.loads((tmp_path / "done/one/seed-0.json").read_text())["result"]["kvcomm"]["reused_calls"] == 8
    )


@pytest.mark.slow
def test_the_benchmark_counts_what_each_method_does(run, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from kvcomm import METHODS, benchmark

    found = benchmark(str(run), [], 2, "test", list(METHODS))
    assert {name: own["reused_calls"] for name, own in found.items()} == {"exact": 0, "moved": 8, "kvcomm": 0}
    assert found["kvcomm"]["kl_per_token"] < 1e-6 < 1e-3 < found["moved"]["kl_per_token"]
    assert found["kvcomm"]["same_replies"] == 1
