"""Adds up the environment's rewards into the return of a reply or of a whole trajectory."""

from collections.abc import Iterable, Mapping, Sequence

from marl_llm.types import LIMITS, Ending, Move, Outcome, Reward, Shortfall


def reply_reward(moves: Sequence[Move], each_reply: bool) -> Reward:
    """The first move's reward when play is followed through `moves`.

    A local reward judges one reply, so it is counted only until the agent replies again. Otherwise a long
    episode would outscore a short one.
    """
    agent = moves[0].decision.agent
    again = next((i for i, move in enumerate(moves) if i and move.decision.agent == agent), len(moves))
    return Reward(path_reward(moves, agent, each_reply).team, path_reward(moves[:again], agent, False).local)


def path_reward(moves: Sequence[Move], agent: str, each_reply: bool) -> Reward:
    """Returns the reward of `agent` over `moves`.

    With `each_reply`, a team reward says how the team stands after a reply, so only the last one counts.
    What a crash is charged is not the environment's reward, and is left out.
    """
    rewards = [reply.rewards[agent] for _, reply in moves if agent in reply.rewards and not reply.crash]
    team = sum(reward.team for reward in (rewards[-1:] if each_reply else rewards))
    return Reward(float(team), float(sum(reward.local for reward in rewards)))


def sum_rewards(steps: Iterable[Mapping[str, Reward]]) -> dict[str, Reward]:
    """Returns each agent's total over `steps`, the environment steps for the pieces of one reply."""
    totals: dict[str, Reward] = {}
    for rewards in steps:
        for agent, reward in rewards.items():
            if before := totals.get(agent):
                reward = Reward(before.team + reward.team, before.local + reward.local)
            totals[agent] = reward
    return totals


def shortfall(ending: Ending | None, moves: Sequence[Move], agent: str, each_reply: bool) -> Shortfall | None:
    """Returns why the play through `moves` has no reward of its own for `agent`, if it has none.

    A play that reaches one of our limits keeps its reward if it has gained one on the way.
    """
    if ending == "crashed":
        return "crash"
    if ending in LIMITS and not each_reply and path_reward(moves, agent, each_reply).team <= 0:
        return "limit"
    return None


def expected_reward(outcomes: Sequence[Outcome]) -> Reward:
    """Returns the mean reward of `outcomes`, weighted by their shares."""
    total = sum(outcome.share for outcome in outcomes)
    return Reward(
        sum(outcome.share * outcome.reward.team for outcome in outcomes) / total,
        sum(outcome.share * outcome.reward.local for outcome in outcomes) / total,
    )
