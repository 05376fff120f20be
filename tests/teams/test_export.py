"""Exported teams, opened by `load_team` and by plain PEFT."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoModelForCausalLM

from marl_llm import InputError, TrainingError, load_config, load_team, train
from marl_llm.errors import WITHHELD
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.team_folder import redact, withheld_keys
from marl_llm.teams.export import export_team, model_card

ENV = """
from toy_envs import Relay

def make(problems=None, riddles=(), turns=1, broken=False):
    env = Relay(turns=turns)
    if broken:
        env.advance = lambda *_: 1 / 0
    return env
"""


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """A run, whose steps were each exported while it trained."""
    home = tmp_path_factory.mktemp("private")
    (home / "env.py").write_text(ENV)
    (home / "problems.jsonl").write_text('{"question": "a secret"}\n')
    arguments = {"problems": f"{home}/problems.jsonl", "riddles": ["a secret"], "turns": 1}
    config = {
        "model": {"name": tiny(), "device": "cpu", "dtype": "float32"},
        "env": {"id": f"{home}/env.py:make", "args": arguments},
        "sampling": {"max_new_tokens": 3},
        "train": {"steps": 3, "episodes_per_step": 3, "lr": 0.01, "checkpoint_every": 1},
        "eval": {"every": 1, "episodes": 6, "problems": {"own": f"{home}/problems.jsonl"}},
    }
    train(config, ["train.steps=0"], out=home / "start")
    train(
        config,
        {"roles.first.start_from": f"{home}/start"},
        out=home / "run",
        on_step=lambda step, _: export_team(home / "run", home / f"team{step}"),
    )
    return home


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replies(episode):
    return [(move.candidate.completion.text, move.candidate.completion.logprobs) for move in episode.moves()]


def test_plain_peft_gives_each_roles_logits(home, tiny):
    runtime, ids = load_team(home / "run", ["model.packed=false"])._runtime, torch.arange(3, 40)[None]
    untrained = AutoModelForCausalLM.from_pretrained(tiny())(ids).logits
    rollouts = train(home / "run" / "config.yaml", ["train.steps=4"], out=home / "longer").rollouts(step=4)
    for role, policy in json.loads((home / "team3" / "team.json").read_text())["policies"].items():
        base = AutoModelForCausalLM.from_pretrained(tiny())
        model = PeftModel.from_pretrained(base, home / "team3" / "adapters" / policy)
        assert (model.peft_config["default"].r, model.peft_config["default"].lora_alpha) == (8, 16)
        backbone = runtime.pool.scorers[policy].backbone
        backbone.activate(policy)
        assert (model(ids).logits - backbone.model(ids).logits).abs().max() < 1e-5
        assert (model(ids).logits - untrained).abs().max() > 1e-2
        row = rollouts[rollouts["role"] == role].iloc[0]  # sampled from the weights in training
        sampled = torch.tensor([*row.prompt_ids, *row.reply_ids])
        logprobs = model(sampled[None]).logits[0, :-1].log_softmax(-1).gather(1, sampled[1:, None])
        assert logprobs[-len(row.reply_ids) :, 0].tolist() == pytest.approx(list(row.logprobs), abs=1e-5)


def test_no_path_or_problem_is_published(home):
    files = contents(home / "team3")
    assert len(files) == 8
    for private in (str(home.parent), home.name, "secret", "problems.jsonl"):
        assert [name for name, content in files.items() if private.encode() in content] == []
    assert ModelCard.load(home / "team3" / "README.md").data.library_name == "peft"


def test_the_user_supplies_what_was_withheld(home, tiny, quick, tmp_path):
    with pytest.raises(InputError, match=r"model.name: .* Supply your own"):
        load_team(home / "team3")
    model = {"model.name": tiny(), "model.device": "cpu"}
    with pytest.raises(InputError, match=r"env.id, env.args.problems, env.args.riddles: "):
        load_team(home / "team3", model).play()
    env = {"env.id": f"{home}/env.py:make", "env.args.problems": None, "env.args.riddles": []}
    assert replies(load_team(home / "team3", model | env).play(5)) == replies(load_team(home / "run").play(5))
    with pytest.raises((TrainingError, ZeroDivisionError), match="division by zero"):
        load_team(home / "team3", model | env | {"env.args.broken": True}).play()
    again = train(quick, {"train.start_from": str(home / "team3"), "train.steps": 0}, out=tmp_path)
    weights = "adapters/first/adapter_model.safetensors"
    assert contents(again.path)[weights] == contents(home / "run")[weights]


def test_steps(home, command, tmp_path):
    scores = [json.loads((home / f"team{step}/team.json").read_text()) for step in (1, 2, 3)]
    best = max(scores, key=lambda team: (team["validation_success_rate"], team["step"]))["step"]
    for step, expected in (("Best", best), ("2", 2)):
        assert command("export", home / "run", "--out", tmp_path / step, "--step", step)[:2] == (
            0,
            f"{tmp_path / step}\n",
        )
        assert contents(tmp_path / step) == contents(home / f"team{expected}")
    assert contents(home / "team2") != contents(home / "team3")
    for run, step, message in (
        ("run", 9, "2, 3."),
        ("run", "final", "'best' or"),
        ("start", "best", "eval.every"),
    ):
        code, _, error = command("export", home / run, "--out", tmp_path / "none", "--step", step)
        assert (code, message in error) == (2, True)
    assert command("export", home / "start", "--out", tmp_path / "Best")[0] == 2
    assert contents(tmp_path / "Best") == contents(home / f"team{best}")
    assert "no checkpoint" in command("export", home / "start", "--out", tmp_path / "untrained")[2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "Best", "untrained"]


def test_a_folder_that_fills_meanwhile_is_not_overwritten(home, tmp_path, monkeypatch):
    policies = RunFolder.policies

    def another_writer(folder):
        (tmp_path / "team").mkdir(exist_ok=True)
        (tmp_path / "team" / "README.md").write_text("Theirs.")
        return policies(folder)

    monkeypatch.setattr(RunFolder, "policies", another_writer)
    with pytest.raises(TrainingError, match="Nothing was exported"):
        export_team(home / "run", tmp_path / "team")
    assert contents(tmp_path) == {"team/README.md": b"Theirs."}


@pytest.mark.parametrize("key", ["env.id", "env.args.grader"])
def test_a_teams_own_settings_import_nothing(home, tiny, tmp_path, key):
    team = Path(shutil.copytree(home / "team3", tmp_path / "team"))
    (team / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    env = (
        {"id": f"{team}/code.py:f"}
        if key == "env.id"
        else {"id": "workflow", "args": {"grader": f"{team}/code.py:f"}}
    )
    placed = {"backend": "vllm", "engine_args": {"trust_remote_code": True}}
    (team / "config.yaml").write_text(
        yaml.safe_dump(load_config({"env": env, "sampling": placed}).model_dump())
    )
    loaded = load_team(team, {"model.name": tiny()})
    assert loaded._runtime.team_spec.config.sampling == load_config({}).sampling
    with pytest.raises(InputError, match=f"{key}: withheld from this exported team"):
        loaded.play()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("team.json", {"adapters": ["../first"]}, "cannot name a policy"),
        ("team.json", {"policies": None}, "damaged"),
        ("team.json", {"format_version": 99}, "newer marl-llm"),
        ("adapters/first/adapter_config.json", {"megatron_config": {"a": 1}}, "code to import"),
    ],
)
def test_a_damaged_team_is_refused(home, tmp_path, name, change, message):
    path = shutil.copytree(home / "team3", tmp_path / "team") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_team(tmp_path / "team")


@pytest.mark.parametrize("preset", ["quickstart", "workflow", "math"])
def test_a_built_in_environment_and_a_hub_model_are_published_whole(preset):
    config = load_config(preset)
    assert redact(load_config(config, ["ray.address=auto", "train.devices=[1]"])) == config
    assert withheld_keys(redact(load_config(config, ["env.args.problems=a.csv"]))) == ["env.args.problems"]


@pytest.mark.parametrize("part", ["rollout", "advantage", "loss"])
def test_the_card_does_not_credit_a_users_method_to_a_built_in_one(part):
    description = {"policies": {}, "adapters": [], "full": [], "step": None}
    card = model_card(load_config({"algorithm": {"name": "grpo", part: WITHHELD}}), description)
    assert "with its author's own method on" in card


def test_names_stay_text_in_the_card():
    role = "<b>|[a](b)\n"
    description = {"policies": {role: "p"}, "adapters": [], "full": [], "step": None}
    card = model_card(load_config({"model": {"name": WITHHELD}}), description)
    assert "| &#60;b&#62;&#124;&#91;a&#93;(b)&#10; | (withheld) | none |" in card


@pytest.mark.slow
def test_a_team_opens_from_the_hub(home, tiny, tmp_path, monkeypatch):
    """The real client, against a server on loopback that speaks the Hub's protocol for files."""
    files, commit = contents(home / "team3"), "c" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repo, _, rest = self.path.partition("/resolve/")
            revision, _, name = rest.partition("/")
            known = repo == "/someone/team" and revision in ("v1", commit) and name in files
            self.content = files[name] if known else b""
            self.send_response(200 if known else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(self.content).hexdigest()}"')
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            team = load_team("someone/team@v1", {"model.name": tiny(), "model.device": "cpu"})
            with pytest.raises(InputError, match="is no folder here"):
                load_team("someone/other")
        finally:
            server.shutdown()
    for role in team.roles:
        assert team.reply(role, "hello") == load_team(home / "run").reply(role, "hello")
