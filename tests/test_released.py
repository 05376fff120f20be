"""What each release promised, as `released/record.py` recorded it, still holds."""

import json
from pathlib import Path
from zipfile import ZipFile

import pytest
from finished_runs import adapters
from released import record
from safetensors.torch import load

from marl_llm import evaluate, load_run, load_team, report, sweep, train
from marl_llm.sandbox.run import missing_sandbox

RELEASED = Path(__file__).parent / "released"
NAMES = [path.stem for path in sorted(RELEASED.glob("*.zip"))]
each_release = pytest.mark.parametrize("name", NAMES)


@each_release
def test_no_environment_has_other_arguments_or_problems(name):
    if missing_sandbox():
        pytest.skip(f"no sandbox: {missing_sandbox()}")
    released = json.loads((RELEASED / f"{name}.json").read_text())["environments"]
    now = record.environments()
    released["env program(run)"] = [None, None]  # `command` may take its place
    assert {key: now.get(key, "gone") for key in released} == released


def unzip(name, folder):
    with ZipFile(RELEASED / name) as archive:
        archive.extractall(folder)
    for path in (path for suffix in record.TEXT for path in folder.rglob(f"*{suffix}")):
        path.write_text(path.read_text().replace(record.ROOT, str(folder)))


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3"])
def test_a_run_whose_experts_or_vision_tower_were_adapted_opens_and_trains_on(family, tmp_path):
    unzip("other_targets/0.1.0.zip", tmp_path)  # one step with the default lora.targets
    run = load_run(tmp_path / family / "run")
    assert evaluate(run)["episodes"] == 2 and isinstance(load_team(run.path).reply("driver", "hi"), str)
    weights = run.path / "adapters/driver/adapter_model.safetensors"
    before = load(weights.read_bytes())
    train(run.config, ["train.steps=2"], out=run.path, resume=True)
    after = load(weights.read_bytes())
    assert after.keys() == before.keys() and any("experts" in key or "vision" in key for key in after)
    assert any(not after[key].equal(before[key]) for key in after)


@each_release
def test_stored_files_open_and_train_on(name, tmp_path):
    unzip(f"{name}.zip", tmp_path)
    run = load_run(tmp_path / "sweep/one/seed-0")
    assert list(run.metrics["step"]) == [1, 2] and set(run.rollouts()["role"]) == {"navigator", "driver"}
    team = load_team(tmp_path / "team", {"model.name": str(tmp_path / "model")})
    tested = run.rollouts("test-trained")
    played = team.play(int(tested["seed"][0])).trajectories[0].moves
    assert [move.candidate.completion.text for move in played] == list(tested.query("episode == 0")["reply"])
    assert evaluate(run)["success_rate"] == report(tmp_path / "sweep").variants["one"]["success_rate"]

    before = adapters(run)
    assert not sweep(tmp_path / "sweep.yaml", out=tmp_path / "sweep").problems
    assert not (tmp_path / "sweep/one/seed-0.log").exists()  # so nothing was run again
    steps = []
    train(
        run.config, ["train.steps=3"], out=run.path, resume=True, on_step=lambda step, _: steps.append(step)
    )
    assert steps == [3] and all(now != before[policy] for policy, now in adapters(run).items())


@pytest.mark.parametrize("kind", ["game", "pictures"])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "0.1.0"])
def test_runs_with_opponents_or_pictures_open_and_train_on(name, kind, tmp_path):
    unzip(f"{name}.zip", tmp_path)
    run = load_run(tmp_path / "runs" / kind)
    columns = ["seed", "role", "prompt", "reply", "pictures"]
    recorded = run.rollouts("test-trained", columns=columns).astype(str)
    evaluate(run)
    assert len(recorded) and run.rollouts("test-trained", columns=columns).astype(str).equals(recorded)
    digests = {digest for own in run.rollouts()["pictures"].dropna() for digest in own}
    assert bool(digests) == (kind == "pictures") and all(run.picture(digest).width for digest in digests)

    unbroken = train(run.config, ["train.steps=3"], out=tmp_path / "unbroken")
    train(run.config, ["train.steps=3"], out=run.path, resume=True)
    last = [each.rollouts(step=3, columns=columns).astype(str) for each in (run, unbroken)]
    assert len(last[0]) and last[0].equals(last[1])
