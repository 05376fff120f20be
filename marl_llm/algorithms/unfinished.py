"""What a play is worth if it crashed, or if a limit ended it before it had a reward.

Such a play has earned little or nothing, which beats a finished one wherever rewards are negative. So it is
held under a ceiling that the batch's other plays set. Figures use that value. Training takes a margin off a
crash as well, so that it ranks last even where a wrong answer earns 0.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from marl_llm.algorithms.gae import as_list
from marl_llm.rollout.credit import expected_reward, path_reward, shortfall
from marl_llm.types import UNFINISHED, Candidate, Episode, Outcome, Reward, Trajectory

_NO_MARGIN = Reward()
_CRASH_GAP = 0.1  # by which a capped crash's advantage stays below the lowest finished one


@dataclass(frozen=True)
class Ceilings:
    """The most that a crashed play is worth, and the most for one that a limit ended."""

    crash: Reward
    limit: Reward | None  # None if no play finished

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], margin: Reward) -> "Ceilings":
        """Returns the ceilings that `outcomes` set. `margin` is in units of their largest reward."""
        rewards = [outcome.reward for outcome in outcomes]
        finished = [outcome.reward for outcome in outcomes if not outcome.shortfall]
        unit = max(abs(part) for reward in rewards for part in reward) or 1.0
        lowest = _lowest(rewards)
        crash = Reward(lowest.team - margin.team * unit, lowest.local - margin.local * unit)
        return cls(crash, _lowest(finished) if finished else None)

    def worth(self, outcome: Outcome) -> Reward:
        if outcome.shortfall == "crash":
            return self.crash
        if outcome.shortfall == "limit" and self.limit is not None:
            return _lowest([outcome.reward, self.limit])
        return outcome.reward


def reply_worths(episodes: Sequence[Episode], margin: Reward = _NO_MARGIN) -> dict[Candidate, Reward]:
    """Returns the reward of each reply whose credit comes from an unfinished play."""
    replies = [
        reply for episode in episodes for decision in episode.decisions for reply in decision.candidates
    ]
    affected = [reply for reply in replies if any(outcome.shortfall for outcome in reply.outcomes)]
    if not affected:
        return {}
    ceilings = Ceilings.of([outcome for reply in replies for outcome in reply.outcomes], margin)
    return {
        reply: expected_reward([each._replace(reward=ceilings.worth(each)) for each in reply.outcomes])
        for reply in affected
    }


def play_worths(
    episodes: Sequence[Episode], margin: Reward = _NO_MARGIN
) -> dict[Trajectory, dict[str, Reward]]:
    """Returns each agent's reward in each unfinished play."""
    outcomes = {
        play: _outcomes(play, episode.rewards_each_reply)
        for episode in episodes
        for play in (*episode.trajectories, *episode.fair_plays())
        if play.ending != "unscored"
    }
    affected = [play for play, by_agent in outcomes.items() if play.ending in UNFINISHED and by_agent]
    if not affected:
        return {}
    ceilings = Ceilings.of([each for by_agent in outcomes.values() for each in by_agent.values()], margin)
    return {
        play: {agent: ceilings.worth(outcome) for agent, outcome in outcomes[play].items()}
        for play in affected
    }


def plays_for_figures(episodes: Sequence[Episode], game: bool = False) -> list[list[Trajectory]]:
    """Returns each episode's own plays that count in a figure, with unfinished ones at their worth.

    In a `game` a crash is a forfeit, so the other players keep what they had earned.
    """
    worths = play_worths(episodes)
    lowest_info = _lowest_info(episodes) if worths else {}

    def valued(play: Trajectory, each_reply: bool) -> Trajectory:
        if play not in worths:
            return play
        rewards = dict(worths[play])
        if game and play.crash:
            for agent in rewards.keys() - set(play.crash.agents):
                rewards[agent] = path_reward(play.moves, agent, each_reply)
        return replace(play, rewards=rewards, info={**lowest_info, **play.info})

    return [
        [
            valued(play, episode.rewards_each_reply)
            for play in episode.own_plays()
            if play.ending != "unscored"
        ]
        for episode in episodes
    ]


def rank_unfinished(episodes: Sequence[Episode], team_weight: float) -> None:
    """Lowers the rewards of unfinished plays, and of their replies, for any advantage function to read."""
    margin = Reward(team=1.0, local=0.0 if team_weight else 1.0)
    for reply, reward in reply_worths(episodes, margin).items():
        reply.reward = reward
    for play, rewards in play_worths(episodes, margin).items():
        play.rewards = rewards
    for episode in episodes:
        for play in episode.trajectories:
            if play.crash:
                _charge_last_reply(play, episode.rewards_each_reply)


def _charge_last_reply(play: Trajectory, each_reply: bool) -> None:
    """Makes the rewards along a crashed `play` add up to its worth, for functions that sum them."""
    charges = {}
    for agent, worth in play.rewards.items():
        earned = path_reward(play.moves, agent, each_reply)
        team = worth.team if each_reply else worth.team - earned.team
        charges[agent] = Reward(team, worth.local - earned.local)
    play.moves[-1].candidate.rewards = charges


def cap_advantages(episodes: Sequence[Episode]) -> None:
    """Keeps the advantages of an unfinished play's replies from passing those of finished ones.

    A discount or a moving baseline can undo the order of the rewards, as for a long play that ends badly.
    A reply is compared with its agent's replies to the same problem, or else with those of the step.
    """
    in_step = _lowest_advantages(episodes)
    for episode in episodes:
        lowest = in_step | _lowest_advantages([episode])
        for play in episode.trajectories:
            outcomes = _outcomes(play, episode.rewards_each_reply)
            for decision, reply in play.moves:
                cause = outcomes[decision.agent].shortfall
                if cause == "crash":
                    _cap(reply, lowest[decision.agent] - _CRASH_GAP if decision.agent in lowest else 0.0)
                elif cause == "limit" and decision.agent in lowest:
                    _cap(reply, lowest[decision.agent])


def _outcomes(play: Trajectory, each_reply: bool) -> dict[str, Outcome]:
    """Returns what each agent earned in `play`, whatever `rank_unfinished` has made of its rewards."""
    if play.ending not in UNFINISHED:
        return {agent: Outcome(reward) for agent, reward in play.rewards.items()}
    return {
        agent: Outcome(
            path_reward(play.moves, agent, each_reply), shortfall(play.ending, play.moves, agent, each_reply)
        )
        for agent in play.rewards
    }


def _lowest(rewards: Iterable[Reward]) -> Reward:
    """Returns the lowest of each part, which is then no higher than any under any team weight."""
    teams, locals_ = zip(*rewards, strict=True)
    return Reward(min(teams), min(locals_))


def _lowest_info(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns what an unfinished play counts as for each number that it had no chance to report."""
    lowest: dict[str, float] = {}
    for episode in episodes:
        for play in episode.own_plays():
            for key, value in play.info.items():
                lowest[key] = min(value, lowest.get(key, 0.0))
    return lowest


def _lowest_advantages(episodes: Sequence[Episode]) -> dict[str, float]:
    advantages = defaultdict(list)
    finished = (
        play for episode in episodes for play in episode.trajectories if play.ending not in UNFINISHED
    )
    for play in finished:
        for decision, reply in play.moves:
            if reply.advantage is not None:
                advantages[decision.agent].append(fmean(as_list(reply.advantage)))
    return {agent: min(values) for agent, values in advantages.items()}


def _cap(reply: Candidate, most: float) -> None:
    if isinstance(reply.advantage, list):
        reply.advantage = [min(advantage, most) for advantage in reply.advantage]
    elif reply.advantage is not None:
        reply.advantage = min(reply.advantage, most)
