"""Real Ray clusters on this machine, on loopback."""

import os
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
import torch
import yaml
from finished_runs import assert_same_gradients, learned
from safetensors.torch import load_file

from marl_llm import TrainingError, train

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

DYING = """
import os, psutil
from marl_llm import TextEnv, Transition

class Dying(TextEnv):
    '''The first reply after `trigger` appears kills the actor that it names, in the middle of a batch.'''
    metadata = {"rewards_each_reply": True}
    possible_agents, max_turns = ["first", "second"], 2

    def __init__(self, trigger):
        self.trigger = trigger

    def start(self, seed, split):
        return str(seed % 1000)

    def prompt(self, state, agent):
        return state

    def advance(self, state, agent, reply):
        for name in os.listdir(self.trigger):
            try:
                os.unlink(os.path.join(self.trigger, name))
            except FileNotFoundError:
                continue
            psutil.Process(int(name) or os.getpid()).kill()
        return Transition(state + reply[:1], local=len(reply.encode()))
"""


@pytest.fixture(scope="module")
def two_nodes():
    """Each has two GPUs as Ray counts them, and like a Mac none that CUDA knows."""
    from ray.cluster_utils import Cluster

    from marl_llm.cluster.session import keeping_to_this_machine

    handler = signal.getsignal(signal.SIGTERM)
    with keeping_to_this_machine():
        node = {"num_cpus": 1, "num_gpus": 2, "object_store_memory": 2**27}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
        yield cluster.address
        cluster.shutdown()
    signal.signal(signal.SIGTERM, handler)  # Ray would keep it for the tests that follow


def actors(kind, root=None):
    """Of the clusters that this test started."""
    found = []
    for process in psutil.Process(root).children(recursive=True):
        try:
            found += [process] if " ".join(process.cmdline()).startswith(f"ray::{kind}") else []
        except psutil.NoSuchProcess:
            continue
    return found


def alive(processes):
    psutil.wait_procs(processes, timeout=30)
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_dead_actors_are_replaced_and_each_episode_counts_once(quick, tmp_path, two_nodes, caplog):
    (tmp_path / "dying.py").write_text(DYING)
    (trigger := tmp_path / "trigger").mkdir()
    quick["env"] = {"id": f"{tmp_path}/dying.py:Dying", "args": {"trigger": str(trigger)}}
    quick["env"]["isolation"], quick["train"]["steps"], seen = "thread", 4, []

    def sabotage(step, metrics):
        seen.extend(actors("RolloutWorker") + actors("SamplerActor"))
        if step < 3:
            (trigger / ("0" if step == 1 else str(actors("SamplerActor")[0].pid))).touch()

    settings = {"ray": {"address": two_nodes, "rollout_workers": 2}}
    run = train(quick, settings, out=tmp_path / "ray", on_step=sabotage)
    assert caplog.text.count("It is replaced") >= 2
    assert run.metrics["logprob_gap"].max() < 1e-4
    columns = ["step", "episode", "seed", "decision", "candidate", "policy_version", "reply", "local_reward"]
    alone = train(quick, out=tmp_path / "alone")
    assert run.rollouts(columns=columns).equals(alone.rollouts(columns=columns))
    assert seen and alive(seen) == []


@pytest.mark.parametrize(
    ("placement", "algorithm"), [({"data_parallel": 2}, "at_grpo"), ({"learners": 2}, "marft")]
)
def test_several_learners_give_the_gradient_of_one(quick, tmp_path, two_nodes, placement, algorithm):
    """After one update, Adam's first moment is a tenth of the gradient."""
    quick["env"]["id"] = f"{os.path.dirname(__file__)}/../toy_envs.py:Relay"
    settings = {"train.steps": 1, "train.max_grad_norm": 1e6, "algorithm.name": algorithm}
    runs = [
        train(quick, settings | where, out=tmp_path / str(len(where)))
        for where in ({}, {"ray": placement | {"address": two_nodes}})
    ]
    one, several = (load_file(run.path / "checkpoints/step-000001.safetensors") for run in runs)
    assert one.keys() == several.keys()
    for policy in "first", "second":
        names = [name for name in one if name.startswith(f"policy/{policy}/") and name.endswith("exp_avg")]
        expected, got = (torch.cat([state[name].flatten() for name in names]) for state in (one, several))
        print(policy, "relative difference", error := ((got - expected).norm() / expected.norm()).item())
        assert error < 1e-4
    if "learners" in placement:  # and goes on from there, with rollouts during updates
        more = settings | {"train.steps": 3, "ray": placement | {"address": two_nodes}}
        resumed = train(quick, more, out=runs[0].path, resume=True)
        assert resumed.metrics["logprob_gap"].max() < 1e-4 and learned(resumed) == {"first", "second"}


def test_groups_of_sharded_actors_give_the_gradient_of_one_learner(quick, tmp_path, two_nodes):
    quick["env"]["id"] = f"{os.path.dirname(__file__)}/../toy_envs.py:Relay"
    settings = {"train.steps": 1, "train.full": ["first"], "train.token_budget": 16}
    one = train(quick, settings, out=tmp_path / "one")
    placement = {"train.shards": 2, "ray": {"address": two_nodes, "learners": 2}}
    assert_same_gradients(train(quick, settings | placement, out=tmp_path / "sharded"), one)


def test_supervised_steps_and_recipes_work_as_in_one_process(quick, tmp_path, two_nodes):
    quick["env"]["id"] = f"{os.path.dirname(__file__)}/../toy_envs.py:Ladder"
    recipes = {"l2t": True, "dots": {"pool": 4}, "uft": {"p_high": 0.4}}
    settings = {"supervised.steps": 1, "recipes": recipes, "train.steps": 4, "train.lr": 1e-4}
    alone, spread = (
        train(quick, settings | where, out=tmp_path / str(len(where))).metrics.filter(regex="_loss|l2t|dots")
        for where in ({}, {"ray": {"address": two_nodes, "data_parallel": 2}})
    )
    pd.testing.assert_frame_equal(spread, alone, check_like=True, rtol=1e-2, atol=1e-6)
    assert {"policy/first/supervised_loss", "l2t/gain", "dots/replayed"} <= set(alone)


def test_full_weights_reach_the_samplers(quick, tmp_path, two_nodes):
    quick["env"]["id"] = f"{os.path.dirname(__file__)}/../toy_envs.py:Relay"
    settings = {"train.full": ["first"], "train.steps": 3, "ray": {"address": two_nodes, "data_parallel": 2}}
    run = train(quick, settings, out=tmp_path)
    assert run.metrics["logprob_gap"].max() < 1e-4
    before, after = (
        load_file(f"{folder}/model.safetensors")
        for folder in (quick["model"]["name"], run.path / "adapters/first")
    )
    assert all((after[name] - before[name]).abs().max() > 1e-3 for name in after)


SEEING = """
import os
from marl_llm import TextEnv, Transition

class Seeing(TextEnv):
    possible_agents, max_turns = ["first"], 1
    start, prompt = lambda *_: "", lambda *_: "go"

    def advance(self, state, agent, reply):
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        return Transition(state, team=len(reply.encode()), info={"hidden": hidden})
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="the cluster's GPUs are made up")
@pytest.mark.parametrize(
    ("placement", "bundles"),
    [
        ({"data_parallel": 2, "samplers": 2}, [("GPU", 2), ("GPU", 1), ("GPU", 1), ("CPU", 1)]),
        ({"learners": 0, "learner_gpus": 0.5, "sampler_gpus": 0.5}, [("GPU", 0.5), ("GPU", 0.5), ("CPU", 1)]),
        (
            {"learners": 1, "learner_gpus": 1, "samplers": 4, "sampler_gpus": 1},
            [("GPU", 1), ("GPU", 1), ("CPU", 1)],
        ),
    ],
    ids=["ranks in one bundle", "learning in this process", "too small a cluster"],
)
def test_a_run_reserves_its_gpus_and_hides_them_from_environments(
    quick, tmp_path, two_nodes, placement, bundles
):
    (tmp_path / "seeing.py").write_text(SEEING)
    quick["env"], quick["model"]["device"], held = {"id": f"{tmp_path}/seeing.py:Seeing"}, "auto", []

    def look(step, metrics):
        held[:] = [each for each in ray.util.placement_group_table().values() if each["state"] == "CREATED"]

    run = train(quick, {"ray": placement | {"address": two_nodes}}, out=tmp_path / "run", on_step=look)
    (group,) = held
    assert [min(bundle.items()) for bundle in group["bundles"].values()] == bundles
    assert run.metrics["train/info/hidden"].min() == 1 and learned(run) == {"first"}


def test_a_dead_learner_is_an_error_that_says_to_resume(quick, tmp_path, two_nodes):
    quick["env"]["id"] = f"{os.path.dirname(__file__)}/../toy_envs.py:Relay"
    settings = {"ray": {"address": two_nodes, "learners": 1}, "train.max_staleness": 1, "train.steps": 3}
    with pytest.raises(TrainingError, match=r"A learner died.*--resume"):
        train(quick, settings, out=tmp_path, on_step=lambda *_: actors("LearnerActor")[0].kill())


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_local_cluster_keeps_to_loopback_and_ends_with_the_run(quick, tmp_path, ending):
    quick["env"] = {"id": f"{os.path.dirname(__file__)}/../toy_envs.py:Relay"}
    quick["train"]["steps"], quick["ray"] = 10_000 if ending else 30, {"rollout_workers": 1}
    (tmp_path / "config.yaml").write_text(yaml.dump(quick))
    command = [sys.executable, "-m", "marl_llm", "train", "config.yaml", "--out", "run"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as run:
        try:
            while not list(tmp_path.glob("run/rollouts/step-*")):
                assert run.poll() is None
                time.sleep(0.05)
            started = psutil.Process(run.pid).children(recursive=True)
            assert actors("RolloutWorker", run.pid)
            assert len([process for process in started if "Agent" in process.name()]) == 2
            sockets = [found for process in started for found in process.net_connections()]
            hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
            assert hosts <= {"127.0.0.1", "::1"} and hosts
            if ending == signal.SIGINT:
                os.killpg(run.pid, ending)  # as a terminal does
            elif ending:
                run.send_signal(ending)
            assert run.wait(120) == {None: 0, signal.SIGKILL: -9}.get(ending, 130)
        finally:
            run.kill()
    assert alive(started) == []
    assert ending == signal.SIGKILL or list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.parametrize(
    "program",
    [
        {"run": f"{os.path.dirname(__file__)}/../programs.py:relay"},
        {"command": ["bash", f"{os.path.dirname(__file__)}/../gateway/relay.sh"]},
    ],
)
def test_a_program_plays_on_rollout_workers(quick, tmp_path, two_nodes, program):
    args = program | {"roles": ["first", "second"]}
    quick["env"], columns = (
        {"id": "program", "args": args},
        ["step", "seed", "decision", "reply", "team_reward"],
    )
    run = train(quick, {"ray": {"address": two_nodes, "rollout_workers": 1}}, out=tmp_path / "ray")
    assert learned(run) == {"first", "second"} and run.metrics["logprob_gap"].max() < 1e-4
    assert run.rollouts(columns=columns).equals(
        train(quick, out=tmp_path / "alone").rollouts(columns=columns)
    )
