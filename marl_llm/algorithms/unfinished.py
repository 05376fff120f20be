"""What a play is worth if it crashed, or if a limit ended it before it had a reward.

Such a play has earned little or nothing, which beats a finished one wherever rewards are negative.
So it is held under a ceiling that the batch's other plays set. Figures use that value. Training
also takes a margin off a crash, so that it ranks last even where a wrong answer earns 0.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from marl_llm.algorithms.groups import Advantages, as_list
from marl_llm.env.payoffs import expected_reward, path_reward, shortfall
from marl_llm.types import UNFINISHED, Candidate, Episode, Outcome, Reward, Shortfall, Trajectory

_NO_MARGIN = Reward()
_CRASH_GAP = 0.1  # by which a crash's advantage stays below the lowest finished one


@dataclass(frozen=True)
class Ceilings:
    """The most that a crashed play is worth, and the most for one that a limit ended."""

    crash: Reward
    limit: Reward | None  # None if no play finished

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], margin: Reward) -> "Ceilings":
        """Returns the ceilings that `outcomes` set. `margin` is in units of the largest reward."""
        rewards = [outcome.reward for outcome in outcomes]
        finished = [outcome.reward for outcome in outcomes if not outcome.shortfall]
        unit = max(abs(part) for reward in rewards for part in reward) or 1.0
        lowest = _lowest(rewards)
        crash = Reward(lowest.team - margin.team * unit, lowest.local - margin.local * unit)
        return cls(crash, _lowest(finished) if finished else None)

    def worth(self, outcome: Outcome) -> Reward:
        """Returns the reward of `outcome`, held under the ceiling that applies to it."""
        if outcome.shortfall == "crash":
            return self.crash
        if outcome.shortfall == "limit" and self.limit is not None:
            return _lowest([outcome.reward, self.limit])
        return outcome.reward


def reply_worths(episodes: Sequence[Episode], margin: Reward = _NO_MARGIN) -> dict[Candidate, Reward]:
    """Returns the reward of each reply whose credit comes from an unfinished play."""
    decisions = [decision for episode in episodes for decision in episode.decisions]
    replies = [reply for decision in decisions for reply in decision.candidates]
    affected = [reply for reply in replies if any(outcome.shortfall for outcome in reply.outcomes)]
    if not affected:
        return {}
    ceilings = Ceilings.of([outcome for reply in replies for outcome in reply.outcomes], margin)
    worths = {}
    for reply in affected:
        held = [outcome._replace(reward=ceilings.worth(outcome)) for outcome in reply.outcomes]
        worths[reply] = expected_reward(held)
    return worths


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
    affected = [play for play in outcomes if play.ending in UNFINISHED and outcomes[play]]
    if not affected:
        return {}
    all_outcomes = [outcome for by_agent in outcomes.values() for outcome in by_agent.values()]
    ceilings = Ceilings.of(all_outcomes, margin)
    return {
        play: {agent: ceilings.worth(outcome) for agent, outcome in outcomes[play].items()}
        for play in affected
    }


def plays_for_figures(episodes: Sequence[Episode], game: bool = False) -> list[list[Trajectory]]:
    """Returns each episode's own plays that count in a figure, unfinished ones at their worth.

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

    by_episode = []
    for episode in episodes:
        scored = [play for play in episode.own_plays() if play.ending != "unscored"]
        by_episode.append([valued(play, episode.rewards_each_reply) for play in scored])
    return by_episode


def rank_unfinished(episodes: Sequence[Episode], team_weight: float) -> None:
    """Lowers the rewards of unfinished plays and of their replies, for any estimator to read."""
    margin = Reward(team=1.0, local=0.0 if team_weight else 1.0)
    for reply, reward in reply_worths(episodes, margin).items():
        reply.reward = reward
    for play, rewards in play_worths(episodes, margin).items():
        play.rewards = rewards
    for episode in episodes:
        for play in episode.trajectories:
            if play.crash:
                _charge_last_reply(play, episode.rewards_each_reply)


def cap_advantages(episodes: Sequence[Episode], advantages: Advantages) -> Advantages:
    """Returns `advantages`, with no reply of an unfinished play above those of finished plays.

    A discount or a moving baseline can undo the order of the rewards, as for a long play that ends
    badly. A reply is compared with its agent's replies to the same problem, or else in the step.

    Args:
        episodes: the whole step.
        advantages: what an estimator has computed for them.
    """
    capped = dict(advantages)
    lowest_in_step = _lowest_advantages(episodes, advantages)
    for episode in episodes:
        lowest = lowest_in_step | _lowest_advantages([episode], advantages)
        finished = {reply for play in _finished_plays([episode]) for _, reply in play.moves}
        for play in episode.trajectories:
            outcomes = _outcomes(play, episode.rewards_each_reply)
            for decision, reply in play.moves:
                most = _cap(outcomes[decision.agent].shortfall, lowest.get(decision.agent))
                # In a tree, a reply may also lie on a play that finished.
                if most is not None and reply in capped and reply not in finished:
                    capped[reply] = np.minimum(capped[reply], most).tolist()
    return capped


def _cap(cause: Shortfall | None, lowest_finished: float | None) -> float | None:
    """Returns the highest advantage for a reply of a play with this shortfall; None for any."""
    if cause == "crash":
        return 0.0 if lowest_finished is None else lowest_finished - _CRASH_GAP
    return lowest_finished if cause == "limit" else None


def _charge_last_reply(play: Trajectory, each_reply: bool) -> None:
    """Makes the rewards along a crashed `play` add up to its worth, for estimators that sum."""
    charges = {}
    for agent, worth in play.rewards.items():
        earned = path_reward(play.moves, agent, each_reply)
        team = worth.team if each_reply else worth.team - earned.team
        charges[agent] = Reward(team, worth.local - earned.local)
    play.moves[-1].candidate.rewards = charges


def _outcomes(play: Trajectory, each_reply: bool) -> dict[str, Outcome]:
    """Returns what each agent earned in `play`, before `rank_unfinished` lowered it."""
    if play.ending not in UNFINISHED:
        return {agent: Outcome(reward) for agent, reward in play.rewards.items()}
    outcomes = {}
    for agent in play.rewards:
        earned = path_reward(play.moves, agent, each_reply)
        outcomes[agent] = Outcome(earned, shortfall(play.ending, play.moves, agent, each_reply))
    return outcomes


def _lowest(rewards: Iterable[Reward]) -> Reward:
    """Returns the lowest of each part, which is then no higher than any under any team weight."""
    teams, locals_ = zip(*rewards, strict=True)
    return Reward(min(teams), min(locals_))


def _lowest_info(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns what an unfinished play counts as, for each number that it could not report."""
    lowest: dict[str, float] = {}
    for episode in episodes:
        for play in episode.own_plays():
            for key, value in play.info.items():
                lowest[key] = min(value, lowest.get(key, 0.0))
    return lowest


def _finished_plays(episodes: Sequence[Episode]) -> list[Trajectory]:
    plays = (play for episode in episodes for play in episode.trajectories)
    return [play for play in plays if play.ending not in UNFINISHED]


def _lowest_advantages(episodes: Sequence[Episode], advantages: Advantages) -> dict[str, float]:
    """Returns each agent's lowest advantage in the finished plays of `episodes`."""
    by_agent = defaultdict(list)
    for play in _finished_plays(episodes):
        for decision, reply in play.moves:
            if reply in advantages:
                by_agent[decision.agent].append(fmean(as_list(advantages[reply])))
    return {agent: min(values) for agent, values in by_agent.items()}
