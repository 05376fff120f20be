"""The baseline without a language model: RLlib's PPO on the quickstart's mazes, seen as numbers.

The roles, rewards, turn limit and test problems are the quickstart's. Prints one JSON object.
"""

import argparse
import json
import os
import sys
import time
from unittest.mock import patch

# Ray reads these as it is imported: start no cluster unasked, and do not look for this machine's address.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from marl_llm import load_config
from marl_llm.env.registry import open_environment
from marl_llm.monitoring.metrics import wilson_interval
from marl_llm.rllib import RLlibEnv
from marl_llm.teams.evaluation import evaluation_seeds
from marl_llm_envs.plan_path.navigation import WORDS

QUICKSTART = load_config("quickstart")
ENV_CONFIG = {"id": QUICKSTART.env.id, "args": QUICKSTART.env.args}


class Sides(RLlibEnv):
    """The navigator knows what its prompt says: the goal's bearing and the open sides."""

    features = 10

    def spaces(self, agent):
        size = self.features if agent == "navigator" else len(WORDS)
        return Box(0, 1, (size,), np.float32), Discrete(len(WORDS))

    def observe(self, agent):
        state = self.state()
        seen = self.look(state.maze) if agent == "navigator" else [word == state.message for word in WORDS]
        return np.array(seen, np.float32)

    def reply(self, agent, action):
        return list(WORDS)[action]

    def look(self, maze):
        bearing = np.sign(np.subtract(maze.goal, maze.position))
        return [leg == sign for leg in bearing for sign in (-1, 0, 1)] + [
            maze.moved(move) is not None for move in WORDS.values()
        ]


class Grid(Sides):
    """The navigator sees the whole maze, centred on itself: a plane of free cells and one with the goal."""

    side = QUICKSTART.env.args["size"]
    features = 2 * (2 * side - 1) ** 2

    def look(self, maze):
        planes = np.zeros((2, 2 * self.side - 1, 2 * self.side - 1))
        top, left = (self.side - 1 - place for place in maze.position)
        planes[0, top : top + self.side, left : left + self.side] = [
            [cell == "." for cell in row] for row in maze.rows
        ]
        planes[1, top + maze.goal[0], left + maze.goal[1]] = 1
        return planes.ravel()


STATES = {"sides": Sides, "grid": Grid}


def build(kind, seed, batch):
    return (
        PPOConfig()
        .environment(kind, env_config=ENV_CONFIG)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .multi_agent(policies={"navigator", "driver"}, policy_mapping_fn=lambda agent, *_, **__: agent)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64]))
        # A short horizon, since every step towards the goal is paid: with a long one, wandering earns more.
        .training(train_batch_size_per_learner=batch, minibatch_size=250, num_epochs=6, lr=3e-3, gamma=0.5)
        .debugging(seed=seed)
        .build_algo()
    )


@torch.no_grad()
def score(algorithm, kind, episodes, split):
    """One greedy action per decision, on the problems that `marl-llm eval` plays."""
    settings = QUICKSTART.eval.model_copy(update={"episodes": episodes})
    seeds = evaluation_seeds(open_environment(**ENV_CONFIG), settings, split)
    env, wins = kind(ENV_CONFIG | {"split": split}), 0
    for seed in seeds:
        (observations, infos), over = env.reset(seed=seed), False
        while not over:
            ((agent, seen),) = observations.items()
            outputs = algorithm.get_module(agent).forward_inference({"obs": torch.from_numpy(seen)[None]})
            action = int(outputs["action_dist_inputs"].argmax())
            observations, _, terminated, truncated, infos = env.step({agent: action})
            over = terminated["__all__"] or truncated["__all__"]
        wins += infos["driver"]["success"]
    return {
        "episodes": len(seeds),
        "success_rate": wins / len(seeds),
        "ci95": wilson_interval(wins, len(seeds)),
    }


# Everything runs in this process. RLlib would still start a cluster, only to store values for remote
# runners, and a cluster queries the clouds' metadata addresses even with usage statistics off.
@patch("ray.put", lambda value: value)
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--state", choices=STATES, default="sides", help="what the navigator sees")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=15)
    parser.add_argument("--batch", type=int, default=1000, help="decisions per iteration")
    parser.add_argument("--episodes", type=int, default=200, help="problems to score")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    options = parser.parse_args()
    kind = STATES[options.state]
    algorithm = build(kind, options.seed, options.batch)
    untrained, episodes = score(algorithm, kind, options.episodes, options.split), 0
    start = time.process_time()
    for iteration in range(1, options.iterations + 1):
        sampled = algorithm.train()["env_runners"]
        episodes = int(sampled["num_episodes_lifetime"])
        print(f"iteration {iteration}: return {sampled['episode_return_mean']:.2f}", file=sys.stderr)
    cost = {"training_episodes": episodes, "cpu_seconds": round(time.process_time() - start)}
    trained = score(algorithm, kind, options.episodes, options.split)
    print(json.dumps({"untrained": untrained, "trained": trained, **cost}))


if __name__ == "__main__":
    main()
