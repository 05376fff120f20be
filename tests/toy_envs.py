"""Small environments whose rewards vary even under a random model."""

import zlib
from typing import ClassVar

from pettingzoo import AECEnv, ParallelEnv

from marl_llm import TextEnv, Transition, load_problems


def starts_low(reply):
    return float(bool(reply) and ord(reply[0]) < 64)


class Relay(TextEnv):
    """Each role is paid for a reply that starts with a low character, and hears the previous one."""

    metadata: ClassVar = {"rewards_each_reply": True}

    def __init__(self, roles=("first", "second"), turns=2, padding=0, flat=False, scale=1.0):
        self.possible_agents, self.max_turns = list(roles), turns
        self.padding, self.flat, self.scale = padding, flat, scale

    def start(self, seed, split):
        return f"{split[:2]}{seed % 1000}"

    def prompt(self, state, agent):
        return f"{agent}{'.' * self.padding} hears {state}"

    def advance(self, state, agent, reply):
        good = 1.0 if self.flat else starts_low(reply)
        local = self.scale * good + (0 if self.flat else 0.01 * len(reply.encode()))
        return Transition(state + reply[:1], good, local, success=bool(good), info={"heard": len(state)})


class LateReward(AECEnv):
    """Plain PettingZoo: a speaker, then a listener, and only then a team reward."""

    metadata: ClassVar = {}

    def __init__(self):
        self.possible_agents = ["speaker", "listener"]

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.said, self.seed = (
            list(self.possible_agents),
            "speaker",
            [],
            seed,
        )
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return f"{agent} {self.seed % 100} {self.said}"

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.said.append(action)
        self.agent_selection = "listener"
        if len(self.said) == 2:
            reward = sum(map(starts_low, self.said))
            self.rewards, self.terminations = (
                dict.fromkeys(self.agents, reward),
                dict.fromkeys(self.agents, True),
            )
            self.infos = {agent: {"success": reward == 2} for agent in self.agents}
            self._accumulate_rewards()


class AtOnce(ParallelEnv):
    """Plain PettingZoo: two agents answer together, twice, and share the reward."""

    metadata: ClassVar = {}

    def __init__(self):
        self.possible_agents = ["left", "right"]

    def reset(self, seed=None, options=None):
        self.agents, self.turn = list(self.possible_agents), 0
        return {agent: f"{agent} {seed % 100}" for agent in self.agents}, {}

    def step(self, actions):
        self.turn += 1
        reward, over = sum(map(starts_low, actions.values())), self.turn == 2
        each = [f"heard {sorted(actions.items())}", reward, over, False]
        infos = {agent: {"success": reward == 2, "said": said} for agent, said in actions.items()}
        self.agents = [] if over else self.agents
        return *(dict.fromkeys(self.possible_agents, value) for value in each), infos


class Foretold(TextEnv):
    """The prompt decides the reward, whatever the reply."""

    possible_agents: ClassVar = ["seer"]

    def start(self, seed, split):
        return seed % 2

    def prompt(self, state, agent):
        return "01"[state] * 20

    def advance(self, state, agent, reply):
        return Transition(state, team=state, done=True)


class Opposites(TextEnv):
    """One role must start with a low character and the other must not. Their prompts are alike."""

    metadata: ClassVar = {"rewards_each_reply": True}
    possible_agents: ClassVar = ["low", "high"]
    max_turns = 1

    def start(self, seed, split):
        return seed, True

    def prompt(self, state, agent):
        return str(state[0])

    def advance(self, state, agent, reply):
        right = bool(starts_low(reply)) if agent == "low" else reply.isascii() and reply.isalpha()
        return Transition((state[0], right), local=right, success=state[1] and right)


class Told(TextEnv):
    """A reply says what it earns: `team`, `team/local`, or `+` to go on without a reward."""

    def __init__(self, each_reply=False, agents="a", turns=None):
        self.possible_agents, self.max_turns = list(agents), turns
        self.metadata = {"rewards_each_reply": each_reply}

    def start(self, seed, split):
        return ""

    def prompt(self, state, agent):
        return state

    def advance(self, state, agent, reply):
        team, _, local = reply.strip("+").partition("/")
        return Transition(state + reply, float(team or 0), float(local or 0), done=not reply.startswith("+"))


class Interrupted(TextEnv):
    """Splices `output` into the reply after each of some characters, and pays for every piece's length."""

    possible_agents: ClassVar = ["a"]

    def __init__(self, output="[out]", pauses=";ABCDEFGHIJKLMNOPQRSTUVWXYZ"):
        self.output, self.pauses = output, pauses

    def start(self, seed, split):
        return str(seed % 100)

    def prompt(self, state, agent):
        return state

    def pause_at(self, state, agent):
        return list(self.pauses)

    def advance(self, state, agent, reply):
        paused = reply.endswith(tuple(self.pause_at(state, agent)))
        splice = self.output if paused else None
        return Transition(state, starts_low(reply), len(reply), done=not paused, splice=splice)


class Ladder(TextEnv):
    """Two roles must each start with a low character, `rungs` times over. Its script says two lines."""

    metadata: ClassVar = {"rewards_each_reply": True}
    possible_agents: ClassVar = ["first", "second"]

    def __init__(self, rungs=2):
        self.max_turns = self.rungs = rungs

    def start(self, seed, split):
        return seed % 1000, 0

    def prompt(self, state, agent):
        return f"{agent} {state[0]}, {state[1]} of {2 * self.rungs}"

    def advance(self, state, agent, reply):
        climbed = state[1] + int(starts_low(reply))
        top = climbed == 2 * self.rungs
        return Transition((state[0], climbed), top, starts_low(reply), done=top, success=top)

    def scripted_reply(self, state, agent):
        return "1\n2"

    def reference_answer(self, state):
        return "1"


class Quiz(TextEnv):
    """Asks a file's questions. A reply is right if it starts with a low character, which is its answer."""

    possible_agents: ClassVar = ["pupil"]

    def __init__(self, problems):
        self.problems = load_problems(problems)

    def problem_count(self, split):
        return self.problems.count(split)

    def start(self, seed, split):
        return self.problems.pick(seed, split)["question"]

    def prompt(self, state, agent):
        return state

    def advance(self, state, agent, reply):
        right = starts_low(reply)
        info = {"said": reply, "right": bool(right), "length": len(reply), "other": object()}
        return Transition(state, right, done=True, success=bool(right), info=info, answer=str(right))


class HalfTied(TextEnv):
    """On an even seed every reply earns the same. On an odd one, any two replies earn different rewards."""

    possible_agents: ClassVar = ["a"]

    def start(self, seed, split):
        return seed

    def prompt(self, state, agent):
        return str(state % 1000)

    def advance(self, state, agent, reply):
        return Transition(state, state % 2 * zlib.crc32(reply.encode()) / 2**32, done=True)


class Graded(TextEnv):
    """It names no success, and grades the two replies from 0 to 1 by their checksum."""

    possible_agents = ("first", "second")

    def __init__(self, measure=None):
        self.metadata = {"measure": measure} if measure else {}

    def start(self, seed, split):
        return (f"{split[:2]}{seed}",)

    def prompt(self, state, agent):
        return state[-1][-4:] + "?"

    def advance(self, state, agent, reply):
        state = (*state, reply)
        if agent == "first":
            return Transition(state)
        grade = zlib.crc32(repr(state).encode()) % 100 / 100
        return Transition(state, team=10 * grade, done=True, info={"grade": grade, "letters": len(reply)})
