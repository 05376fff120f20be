"""Valid environments written against PettingZoo and Gymnasium alone, with strings as observations."""

import random

import gymnasium
from pettingzoo import AECEnv, ParallelEnv


class Relay(AECEnv):
    """a replies twice and leaves, b once, then c, who wins by naming the number that a saw, plus one."""

    metadata = {"name": "relay_v0"}  # noqa: RUF012
    possible_agents = ("a", "b", "c")
    order = "aabc"

    def reset(self, seed=None, options=None):
        self.seen = seed, options
        self.number = self.draw(seed)
        self.said = []
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = "a"

    def draw(self, seed):
        return random.Random(seed).randrange(10**6)

    def observe(self, agent):
        return f"{self.number} {'|'.join(self.said)}"

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self.said.append(action)
        self._cumulative_rewards[agent] = 0.0
        self.rewards = {other: 0.25 * (other == agent) for other in self.agents}
        if len(self.said) == len(self.order):
            won = action == str(self.number + 1)
            self.rewards = dict.fromkeys(self.agents, float(won))
            self.terminations = dict.fromkeys(self.agents, True)
            self.infos[agent] = {"success": won, "length": len(action), "note": "text"}
        else:
            self.agent_selection = self.order[len(self.said)]
            self.truncations["a"] = len(self.said) == 2
            self.truncations = {other: self.truncations[other] for other in self.agents}
        self._accumulate_rewards()
        self._deads_step_first()


class Vote(ParallelEnv):
    """Three rounds. 0 leaves after the first, and 1 skips the second. A reply earns its length."""

    metadata = {"name": "vote_v0"}  # noqa: RUF012
    possible_agents = (0, 1, 2)

    def reset(self, seed=None, options=None):
        self.agents, self.round = list(self.possible_agents), 0
        return {agent: f"seed {seed}" for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.round += 1
        agents = self.agents
        terminations = {agent: agent == 0 for agent in agents}
        truncations = dict.fromkeys(agents, self.round == 3)
        self.agents = [agent for agent in agents if not (terminations[agent] or truncations[agent])]
        prompt = {"prompt": [{"role": "user", "content": " ".join(actions.values())}]}
        observations = {agent: prompt for agent in agents if (agent, self.round) != (1, 1)}
        rewards = {agent: len(actions.get(agent, "")) for agent in agents}
        return observations, rewards, terminations, truncations, {agent: {} for agent in agents}


class Double(gymnasium.Env):
    """Two tries to double a number."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.tries = int(self.np_random.integers(1, 10**6)), 0
        return f"Double {self.number}", {}

    def step(self, action):
        self.tries += 1
        won = action == str(2 * self.number)
        return "Again", float(won), won, self.tries == 2, {"success": won}
