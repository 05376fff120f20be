import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("tree", reason="needs the extra 'rllib'")
pytest.importorskip("ray.rllib")

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils.pre_checks.env import check_multiagent_environments

from marl_llm import InputError, make_env
from marl_llm.env.registry import env_names
from marl_llm.rllib import RLlibEnv
from marl_llm.sandbox.run import missing_sandbox

TOYS = [f"toy_envs:{name}" for name in ("Relay", "LateReward", "AtOnce")]
TOYS += [f"plain_envs:{name}" for name in ("Relay", "Vote", "Double")]


def recorded(env, seed, reply):
    """One episode, kept by the class that RLlib's runners keep them in, which checks every step."""
    episode = MultiAgentEpisode()
    observations, infos = env.reset(seed=seed)
    episode.add_env_reset(observations=observations, infos=infos)
    while not episode.is_done:
        actions = {agent: reply(agent) for agent in observations}
        observations, rewards, terminateds, truncateds, infos = env.step(actions)
        episode.add_env_step(
            observations, actions, rewards, infos, terminateds=terminateds, truncateds=truncateds
        )
    return episode


@pytest.mark.parametrize("id", [*(name for name in env_names() if name != "verifiers"), *TOYS])
def test_rllib_accepts_it(id):
    if id in ("code", "math") and missing_sandbox():
        pytest.skip("needs the sandbox")
    args = {"run": "programs:relay", "roles": ["first", "second"]} if id == "program" else {}
    env = RLlibEnv({"id": id, "args": args})
    check_multiagent_environments(env)
    assert len(recorded(env, 0, lambda agent: "1")) > 0


@pytest.mark.parametrize("id", ["plan_path", "toy_envs:Relay", "toy_envs:LateReward"])
def test_returns_are_those_of_pettingzoos_interface(id):
    plain, returns = make_env(id), {}
    plain.reset(seed=3, options={"split": "train"})
    for agent in plain.agent_iter():
        _, reward, terminated, truncated, _ = plain.last()
        returns[agent] = returns.get(agent, 0) + reward
        plain.step(None if terminated or truncated else "1 up")
    episode = recorded(RLlibEnv({"id": id}), 3, lambda agent: "1 up")
    assert episode.get_return(include_hanging_rewards=True) > 0
    assert (episode.is_terminated, episode.is_truncated) == (terminated, truncated)
    env, ours = RLlibEnv({"id": id}), dict.fromkeys(returns, 0.0)
    env.reset(seed=3)
    while env._game.view.prompts:
        for agent, reward in env.step(dict.fromkeys(env._game.view.prompts, "1 up"))[1].items():
            ours[agent] += reward
    assert ours == pytest.approx(returns)


def test_resets_without_a_seed_go_on_within_the_split():
    def openings(seed):
        env = RLlibEnv({"id": "toy_envs:Relay", "split": "test"})
        return [env.reset(seed=each)[0]["first"] for each in (seed, None, None)]

    assert openings(0) == openings(0) != openings(1)
    assert openings(0)[0] == "first hears te0"
    assert len(set(openings(0))) == 3


@pytest.mark.parametrize(
    ("config", "message"), [({}, "'id'"), ({"id": "plan_path", "arg": {}}, "Did you mean 'args'")]
)
def test_a_wrong_configuration_is_named(config, message):
    with pytest.raises(InputError, match=message):
        RLlibEnv(config)


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_ppo_learns_the_mazes():
    script = Path(__file__).parents[1] / "experiments" / "rllib_ppo.py"
    command = [
        sys.executable,
        script,
        "--iterations=4",
        "--batch=1000",
        "--episodes=50",
        "--split=validation",
    ]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    assert result["trained"]["ci95"][0] > result["untrained"]["ci95"][1]
