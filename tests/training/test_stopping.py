"""Signals, kills and damaged files: a run keeps every finished step, or says why it cannot go on."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml
from finished_runs import adapters, timeless
from toy_envs import Relay

from marl_llm import InputError, evaluate, load_run, report, sweep, train
from marl_llm.ablation import jobs, worker
from marl_llm.ablation.store import SweepFolder
from marl_llm.ablation.variants import read_sweep
from marl_llm.cli import main
from marl_llm.learning.optimizer import Optimizer
from marl_llm.runs.checkpoints import newest_sound
from marl_llm.runs.folder import RunFolder
from marl_llm.teams.export import export_team

trap = {}


class Stalling(Relay):
    """Once `trap` names a split, its next reply there sends a signal and waits."""

    def start(self, seed, split):
        if split == trap.get("split") and trap.pop("split", None):
            os.kill(os.getpid(), trap["signal"])
            if not trap["released"].wait(60):
                trap["waited_out"] = True
        return super().start(seed, split)


def contents(run):
    files = (path for path in Path(run).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(run)): path.read_bytes() for path in files}


@pytest.fixture
def four(quick):
    quick["env"] |= {"id": f"{__name__}:Stalling", "args": {"turns": 1}}
    quick["train"]["steps"], quick["eval"] = 4, {"every": 3, "episodes": 2}
    trap.clear()
    trap.update(released=threading.Event(), signal=signal.SIGTERM)
    yield quick
    trap["released"].set()


def assert_resumes_to(whole, config, out):
    run = train(config, out=out, resume=True)
    assert adapters(run) == adapters(whole) and timeless(run).equals(timeless(whole))
    assert newest_sound(RunFolder(out).best) == newest_sound(RunFolder(whole.path).best)


@pytest.mark.parametrize(
    ("split", "saved", "full"), [("train", 2, False), ("validation", 3, False), ("train", 2, True)]
)
def test_sigterm_saves_without_waiting_for_the_environment(four, tmp_path, split, saved, full):
    four["train"]["full"] = full
    whole = train(four, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt, match=f"Saved at step {saved}"):
        train(four, out=tmp_path / "run", on_step=lambda step, _: step == 2 and trap.update(split=split))
    assert "waited_out" not in trap and list(RunFolder(tmp_path / "run").checkpoints()) == [saved]
    assert_resumes_to(whole, four, tmp_path / "run")


@pytest.mark.parametrize(("full", "saved"), [(False, 2), (True, 3)])
@pytest.mark.slow
def test_sigterm_in_the_middle_of_an_update(four, tmp_path, monkeypatch, full, saved):
    four["algorithm"], four["train"]["full"] = {"name": "marft", "minibatches": 2}, full
    whole, step = train(four, out=tmp_path / "whole"), Optimizer.step

    def signal_after(self, lr):
        step(self, lr)
        os.kill(os.getpid(), signal.SIGTERM)  # again and again, which must not cut the saving short

    with pytest.raises(KeyboardInterrupt, match=f"Saved at step {saved}"):
        train(
            four,
            out=tmp_path / "run",
            on_step=lambda number, _: number == 2 and monkeypatch.setattr(Optimizer, "step", signal_after),
        )
    monkeypatch.undo()
    assert_resumes_to(whole, four, tmp_path / "run")


def test_ctrl_c_saves_at_once_and_then_finishes_the_step(four, tmp_path):
    def release_once_saved():
        while not (RunFolder(tmp_path).checkpoints() or trap["released"].is_set()):
            time.sleep(0.01)
        trap["released"].set()

    trap["signal"] = signal.SIGINT
    threading.Thread(target=release_once_saved).start()
    with pytest.raises(KeyboardInterrupt, match="Saved at step 2"):
        train(four, out=tmp_path, on_step=lambda step, _: step == 1 and trap.update(split="train"))
    assert list(RunFolder(tmp_path).checkpoints()) == [1, 2]


def test_checkpoints_come_by_elapsed_time(four, tmp_path, monkeypatch):
    clock = type("Clock", (), {"now": 0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr("marl_llm.training.saving.time", clock)
    four["train"] |= {"steps": 5, "checkpoint_minutes": 10, "keep_checkpoints": 9}
    train(four, out=tmp_path, on_step=lambda step, _: setattr(clock, "now", step * 360))
    assert list(RunFolder(tmp_path).checkpoints()) == [3, 5]


def test_no_resume_destroys_weights(four, tmp_path):
    four["train"]["checkpoint_every"], four["eval"]["every"] = 2, 1
    run, copy = train(four, out=tmp_path / "run").path, tmp_path / "copy"
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "metrics.jsonl"))
    before = contents(copy)
    with pytest.raises(InputError, match="trained adapters, but no sound checkpoint"):
        train(four, out=copy, resume=True)
    assert contents(copy) == before

    os.truncate(RunFolder(run).checkpoint(4), 100)
    weights = {content for name, content in contents(run).items() if name.endswith(".safetensors")}
    train(four, ["train.steps=2"], out=run, resume=True)
    assert weights <= set(contents(run).values()) and (run / "superseded/1/adapters/first").is_dir()


@pytest.mark.slow
def test_a_sweep_keeps_a_run_that_has_only_its_adapters_and_reports_no_cost_for_it(quick, tmp_path):
    design = {"base": quick, "seeds": [0], "variants": {"one": {}}}
    (job,), _ = jobs.plan_jobs(read_sweep(design, ()), tmp_path)
    SweepFolder(tmp_path).describe({"one": job.settings}, [0], "one")
    job.prepare()
    worker.work(job.slot)
    run = job.slot.run
    run.metrics.write_text(run.metrics.read_text().partition("\n")[0])
    assert report(tmp_path).variants["one"]["sampled_tokens"] is None
    run.metrics.unlink()
    for name in "checkpoints", "rollouts":
        shutil.rmtree(run.path / name)
    assert re.search(r"n/a \| +n/a \|\n.*metrics.jsonl is missing", str(report(tmp_path)), re.DOTALL)
    trained = adapters(run.path)
    with pytest.raises(InputError, match="has run with other settings"):
        sweep(design, ["train.lr=0.5"], out=tmp_path)
    assert adapters(run.path) == trained


def test_a_damaged_rollout_file_blocks_nothing_but_its_own_reading(quick, tmp_path):
    run = train(quick, out=tmp_path)
    expected, path = evaluate(run)["success_rate"], run.files()[1]
    sound = path.read_bytes()
    path.write_bytes(sound[: len(sound) // 2])
    assert evaluate(run)["success_rate"] == expected
    assert len(train(quick, ["train.steps=3"], out=tmp_path, resume=True).metrics) == 3
    path.write_bytes(sound)
    rows = run.rollouts(step=1).to_json()
    for place in random.Random(0).sample(range(len(sound) // 3), 30):  # among the pages
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        try:
            assert run.rollouts(step=1).to_json() == rows
        except InputError as error:
            assert f"{path} is damaged" in str(error)


def test_a_configuration_that_is_cut_off_anywhere_is_refused_or_whole(quick, tmp_path):
    run = train(quick, ["train.steps=0"], out=tmp_path / "run")
    whole, path = run.config, run.path / "config.yaml"
    text = path.read_text()
    for end in [*range(0, len(text), 41), text.index("wandb") + 5]:
        path.write_text(text[:end])
        try:
            assert run.config == whole
        except InputError as error:
            assert "config.yaml" in str(error)
    path.write_text("")
    with pytest.raises(InputError, match=r"config\.yaml is empty or cut off"):
        export_team(run, tmp_path / "team")


def forked(arguments, log, prepare=lambda: None):
    """Runs a command in a fork of this process, which has done the slow imports. Gives its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    code = 99  # a traceback
    try:
        # As in a new process, whatever an earlier test or the shell has set.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
        prepare()
        main(list(map(str, arguments)))
    except SystemExit as exit:
        code = exit.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def test_a_killed_export_leaves_nothing(quick, tmp_path):
    run, place = train(quick, ["train.steps=0"], out=tmp_path / "run").path, tmp_path / "teams"
    (place / ".team.4194305.exporting").mkdir(parents=True)  # above any process id

    def die_at_the_end():
        sys.addaudithook(lambda name, _: name == "os.rename" and os.kill(os.getpid(), signal.SIGKILL))

    assert forked(["export", run, "--out", place / "team"], tmp_path / "log", die_at_the_end) == -9
    for _ in range(3000):
        if os.listdir(place):
            time.sleep(0.01)
    assert os.listdir(place) == []


FILLING = """
import contextlib, itertools, os, shutil, sys, tempfile
from test_stopping import forked
import marl_llm

config, disk, log = sys.argv[1:]
marl_llm.train(config, out=f"{log}.whole")

def fill():
    with contextlib.suppress(OSError), open(f"{disk}/filler", "wb", buffering=0) as filler:
        while filler.write(bytes(2**16)):
            pass

def fill_before_write(number):
    writes = itertools.count()
    def hook(name, args):
        if name == "open" and str(args[0]).startswith(f"{disk}/run") and args[2] & (os.O_WRONLY | os.O_RDWR):
            if next(writes) == number:
                fill()
    sys.addaudithook(hook)

def check(arguments, prepare):
    code, said = forked(arguments, log, prepare), " ".join(open(log).read().split())
    assert "Traceback" not in said and (not code or "No space left" in said), (arguments, code, said)
    return code

def use_it_for_temporary_files():
    tempfile.tempdir = disk

train = ["train", config, "--out", f"{disk}/run"]
for number in itertools.count():
    shutil.rmtree(f"{disk}/run", ignore_errors=True)
    code = check(train, lambda: (use_it_for_temporary_files(), fill_before_write(number)))
    if not os.path.exists(f"{disk}/filler"):
        break
    os.remove(f"{disk}/filler")
    assert forked([*train, "--resume"], log) == 0, open(log).read()
assert number > 20
fill()
for arguments in ["list"], ["eval", f"{disk}/run", "--json"], ["show", f"{disk}/run"]:
    assert check(arguments, lambda: setattr(sys, "stdout", open(f"{disk}/output", "w", buffering=1)))
assert check(["eval", f"{disk}/run", "--step", "best"], use_it_for_temporary_files)
"""


@pytest.mark.slow
def test_a_disk_that_fills_up_at_any_point_gives_one_message(quick, tmp_path):
    quick["env"]["args"], quick["eval"] = {"turns": 1}, {"every": 1, "episodes": 2}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(quick))
    (disk := tmp_path / "disk").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m disk "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(disk)}
    script = [sys.executable, "-c", FILLING, tmp_path / "config.yaml", disk, tmp_path / "log"]
    done = subprocess.run([*mount, *script], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def on_calls(act):
    """Calls `act` with the name of each function of the package that the main thread enters."""

    def trace(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("marl_llm."):
            act(f"{frame.f_globals['__name__']}.{frame.f_code.co_name}")

    sys.settrace(trace)


def signal_at(function, call, number):
    calls = Counter()

    def act(name):
        calls[name] += 1
        if name == function and calls[name] == call:
            sys.settrace(None)
            os.kill(os.getpid(), number)

    return lambda: on_calls(act)


def damage(rng, run):
    """Cuts off, empties, removes or zeroes part of one file. Gives its name."""
    kinds = {}
    for name in sorted(contents(run)):
        kinds.setdefault(name.split("/")[0], []).append(run / name)
    path = rng.choice(kinds[rng.choice(sorted(kinds))])
    content = path.read_bytes()
    place = rng.randrange(len(content) + 1)
    after = rng.choice([None, b"", content[:place], content[:place] + bytes(64) + content[place + 64 :]])
    path.unlink() if after is None else path.write_bytes(after)
    return path, content


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
def test_any_sequence_of_faults_ends_like_an_unbroken_run_or_with_its_cause(quick, tmp_path, seed):
    rng, run, log, calls = random.Random(seed), tmp_path / "run", tmp_path / "log", Counter()
    quick["algorithm"] = {"name": ["marft", "at_grpo", "spiral"][seed % 3], "minibatches": 2}
    quick["env"]["args"], quick["eval"] = {"turns": 1}, {"every": 2, "episodes": 2}
    quick["train"] |= {"steps": 12, "episodes_per_step": 2, "checkpoint_every": 3, "schedule": "cosine"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(quick))
    command = ["train", tmp_path / "config.yaml", "--out", run, "--resume"]
    tracer = sys.gettrace()
    try:
        on_calls(lambda name: calls.update([name]))
        whole = train(quick, out=tmp_path / "whole")
    finally:
        sys.settrace(tracer)
    often = sorted(name for name, count in calls.items() if count >= 4 and ".config." not in name)
    writing = [name for name in often if re.search("saving|checkpoints|files|logger", name)]

    def attempt(prepare=lambda: None, broken=None):
        before = contents(run)
        code = forked(command, log, prepare)
        said = "".join(log.read_text().split())
        assert code in (0, 2, 130, -9, -15) and "Traceback" not in said, log.read_text()
        if code == 2:
            assert broken and contents(run) == before, log.read_text()
            path, content = broken
            assert path.name in said or "nosoundcheckpoint" in said or "isnotempty" in said, log.read_text()
            path.write_bytes(content)
            return attempt(prepare)
        if code == 130 and (recorded := list(RunFolder(run).rollouts())[-2:-1]):
            assert max(RunFolder(run).checkpoints(), default=0) >= recorded[0] or "Stopped." in said
        return code

    codes = []
    for _ in range(10 if seed else 4):
        broken = damage(rng, run) if contents(run) and rng.random() < 0.5 else None
        function = rng.choice(rng.choice([often, writing]))
        number = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        print(broken and broken[0], function, number)
        codes.append(attempt(signal_at(function, rng.randint(1, calls[function] // 4), number), broken))
        if broken and codes[-1]:  # it may have been stopped before it met the damage
            attempt(signal_at("marl_llm.training.loop.run_steps", 1, signal.SIGKILL), broken)
    assert attempt() == 0 and set(codes) != {0}
    assert adapters(run) == adapters(whole)
    assert json.loads((run / "run.json").read_bytes())["policies"] == RunFolder(whole.path).policies()
    assert load_run(run).config == whole.config
