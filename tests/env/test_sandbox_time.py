"""A slow program is a scored failure, and waiting for a sandbox fails no episode."""

import contextlib
import json

import pytest
from scripted import play

from marl_llm.config.schema import EnvSettings
from marl_llm.env.isolation.environment import start_environment
from marl_llm.monitoring.metrics import outcome_metrics
from marl_llm.sandbox.process import CORES
from marl_llm.sandbox.run import missing_sandbox

pytestmark = pytest.mark.skipif(bool(missing_sandbox()), reason=f"no sandbox: {missing_sandbox()}")
each_isolation = pytest.mark.parametrize("isolation", ["thread", "process"])


def episodes_of(settings, script, **options):
    with contextlib.closing(start_environment(settings)) as environment:
        return play(environment, script, name="grpo", group_size=2, max_new_tokens=99, **options)


@each_isolation
@pytest.mark.parametrize(
    ("test", "right", "endless"),
    [
        (lambda x: f"assert f({x}) == {x}", "def f(x): return x", "def f(x):\n  while True: pass"),
        (lambda x: {"input": x, "output": x}, "print(input())", "import time\ntime.sleep(999)"),
    ],
    ids=["loop", "sleep"],
)
@pytest.mark.slow
def test_an_endless_program_is_scored_as_a_failure(tmp_path, isolation, test, right, endless):
    (path := tmp_path / "task.jsonl").write_text(
        json.dumps({"question": f"Write f(x), {isolation}.", "tests": list(map(test, range(20)))})
    )
    args = {"problems": {"train": str(path)}, "solo": "coder", "outcome_only": True, "time_limit": 0.5}
    settings = EnvSettings(id="code", args=args, isolation=isolation, step_timeout=1)
    replies = iter([endless, right])
    (episode,) = episodes_of(settings, lambda prompt, place: f"```\n{next(replies)}\n```")
    candidates = [candidate for decision in episode.decisions for candidate in decision.candidates]
    assert [candidate.reward.total() for candidate in candidates] == [0, 1]
    assert candidates[0].advantage < 0 < candidates[1].advantage
    metrics = outcome_metrics([episode])
    assert (metrics["success_rate"], metrics["failures"], metrics["unscored"]) == (0.5, 0, 0)


@each_isolation
@pytest.mark.slow
def test_waiting_for_a_sandbox_counts_against_neither_the_step_nor_a_tool(isolation):
    settings = EnvSettings(id="napping_env:Napping", isolation=isolation, step_timeout=2)
    # Ten naps for each sandbox take longer than either limit.
    metrics = outcome_metrics(episodes_of(settings, lambda prompt, place: "a", seeds=range(5 * CORES)))
    assert (metrics["success_rate"], metrics["failures"]) == (1, 0)


def test_a_step_that_runs_programs_for_ever_still_times_out():
    settings = EnvSettings(id="napping_env:Napping", args={"hangs": True}, isolation="thread", step_timeout=1)
    (episode,) = episodes_of(settings, lambda prompt, place: "a")
    assert {play.ending for play in episode.trajectories} == {"crashed"}
    assert "No answer in 1 s" in str(episode.trajectories[0].crash)
