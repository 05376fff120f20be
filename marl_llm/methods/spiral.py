"""SPIRAL (arXiv 2506.24119): a reply's advantage is its agent's return, less a running mean.

It needs no group, so a problem may be played once. The baseline is kept for each agent, since a
game's seats can be worth different amounts.
"""

from collections.abc import Sequence
from statistics import mean

from marl_llm.algorithms import Advantages, Method, averaged, cap_advantages
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.env.payoffs import own_returns
from marl_llm.errors import InputError
from marl_llm.methods.grpo import independent, independent_replies
from marl_llm.types import Episode


class RoleBaseline:
    """The estimator. Each trajectory moves the baselines, in the order of the step's problems."""

    def __init__(self) -> None:
        self.baselines: dict[str, float] = {}

    def __call__(self, episodes: Sequence[Episode], settings: AlgorithmSettings) -> Advantages:
        decay = settings.baseline_decay
        estimates = []
        for trajectory in (play for episode in episodes for play in episode.trajectories):
            if trajectory.ending == "unscored":
                continue
            moves = [move for move in trajectory.moves if not move.decision.frozen]
            for agent in dict.fromkeys(move.decision.agent for move in moves):
                returns = own_returns(trajectory, agent).by_reply
                baseline = self.baselines.get(agent, 0.0)
                replies = [reply for decision, reply in moves if decision.agent == agent]
                earned = {reply: returns[reply].total(settings.team_weight) for reply in replies}
                estimates += [(reply, earned[reply] - baseline) for reply in replies]
                self.baselines[agent] = decay * baseline + (1 - decay) * mean(earned.values())
        # The baseline moves between two plays, which could lift a crash above a finished play.
        return cap_advantages(episodes, averaged(estimates))

    @property
    def metrics(self) -> dict[str, float]:
        return self.baselines

    def state(self) -> dict[str, float]:
        return self.baselines

    def restore(self, state: dict[str, float]) -> None:
        self.baselines = state


def _check(settings: AlgorithmSettings) -> None:
    for key in ("divide_by_std", "divide_by_mean", "dynamic_sampling"):
        if getattr(settings, key):
            raise InputError(f"algorithm.{key} is for groups of replies, and spiral has none.")


SPIRAL = Method(
    independent,
    RoleBaseline,
    defaults={"divide_by_std": False},
    keys=("baseline_decay",),
    check=_check,
    needs_group=False,
    metric_prefix="baseline",
    replies=independent_replies,
)
