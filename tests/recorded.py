"""Run folders whose episodes come from a script instead of a model."""

from dataclasses import replace

from scripted import play

from marl_llm import TextEnv, Transition, load_config, load_run
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.rollouts import write_episodes


def record(path, train=(), validation=None, tests=None, env="toy_envs:Told"):
    """`train` lists each step's episodes; `validation` maps steps to theirs, and `tests` names."""
    folder = RunFolder(path)
    files = [(folder.rollout(step), step, "train", own) for step, own in enumerate(train, 1)]
    for step, own in (validation or {}).items():
        files.append((folder.evaluation(f"step-{step:06d}-validation"), step, "validation", own))
    files += [(folder.evaluation(name), 0, "test", own) for name, own in (tests or {}).items()]
    roles = {}
    for file, step, split, episodes in files:
        write_episodes(file, [replace(episode, split=split) for episode in episodes], step)
        roles |= {decision.role: decision.policy for episode in episodes for decision in episode.decisions}
    folder.write_config(load_config({"env": {"id": env}, "algorithm": {"name": "at_grpo"}}), {})
    folder.describe(roles, {}, {})
    return load_run(path)


def once(env, script, seeds=(0,)):
    """As evaluation plays: one reply per decision, and no advantages."""
    episodes = play(env, script, seeds=seeds, name="marft", group_size=1)
    assert all(len(episode.trajectories) == 1 for episode in episodes)
    return episodes


class Echo(TextEnv):
    """A sender, then a receiver. The team wins if the receiver's reply ends with `yes`."""

    possible_agents = ("sender", "receiver")

    def start(self, seed, split):
        return f"problem {seed}"

    def prompt(self, state, agent):
        return f"{agent} reads {state}"

    def advance(self, state, agent, reply):
        won = agent == "receiver" and reply.endswith("yes")
        return Transition(f"{state} {reply}", float(won), done=agent == "receiver", success=won)

    def draw(self, state):
        return f"[{state}]"


def forked(prompt, place):
    """For Echo with two candidates: the sender says `a` or `b`, and only `b` makes the receiver say yes."""
    if "sender reads" in prompt:
        return "ab"[place]
    return "yes" if " b<" in prompt else "no"


def saying(text):
    return lambda prompt, place: text
