"""Numbers that describe a batch of episodes. `docs/metrics.md` explains them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean

from marl_llm.algorithms.groups import all_equal
from marl_llm.types import Candidate, Completion, Decision, Episode, TokenCount, Trajectory

_TASK_COUNTS = {
    "tool_calls": ("call", "created"),
    "tool_errors": ("call", "error"),
    "tool_refusals": ("call", "canceled"),
    "delegations": ("delegation", "created"),
}


@dataclass
class Group:
    """The replies that one agent gave in one turn of one problem."""

    decision: Decision  # the first of them
    candidates: list[Candidate] = field(default_factory=list)
    trajectories: set[Trajectory] = field(default_factory=set)


def outcome_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    played = [trajectory for episode in episodes for trajectory in episode.trajectories]
    scored = [trajectory for trajectory in played if trajectory.ending != "unscored"]
    metrics: dict[str, float] = {
        "context_overflows": sum(trajectory.ending == "context" for trajectory in played),
        "turn_limits": sum(trajectory.ending == "turn_limit" for trajectory in played),
        "token_limits": sum(trajectory.ending == "token_limit" for trajectory in played),
        "unscored": sum(candidate.reward is None for episode in episodes for _, candidate in episode.moves()),
        "failures": sum(episode.failure is not None for episode in episodes),
        "sampled_tokens": sum(episode.sampled_tokens for episode in episodes),
    }
    if scored:
        metrics["success_rate"] = fmean(trajectory.success for trajectory in scored)
        metrics["mean_turns"] = fmean(trajectory.turns for trajectory in scored)
        metrics["tokens_per_problem"] = fmean(map(_tokens, scored))
    if any(candidate.events for trajectory in scored for _, candidate in trajectory.moves):
        for name, (kind, state) in _TASK_COUNTS.items():
            metrics[name] = fmean(
                sum((e.kind, e.state) == (kind, state) for _, reply in path.moves for e in reply.events)
                for path in scored
            )
    for key in sorted({key for trajectory in scored for key in trajectory.info}):
        metrics[f"info/{key}"] = fmean(
            trajectory.info[key] for trajectory in scored if key in trajectory.info
        )
    return metrics


def reply_metrics(episodes: Sequence[Episode], team_weight: float) -> dict[str, float]:
    """The same measures for each role and for each policy."""
    scopes: dict[str, list[Group]] = defaultdict(list)
    for episode in episodes:
        for group in _groups(episode):
            scopes[f"role/{group.decision.role}"].append(group)
            scopes[f"policy/{group.decision.policy}"].append(group)
    return {
        f"{scope}/{name}": value
        for scope, groups in scopes.items()
        # Where an opponent takes a trained role's seat at times, its replies are not the role's.
        for name, value in _measure(
            [g for g in groups if not g.decision.frozen] or groups, team_weight
        ).items()
    }


def token_metrics(counts: Mapping[str, TokenCount]) -> dict[str, float]:
    return {
        f"policy/{policy}/sampler_tokens_{kind}": value
        for policy, count in counts.items()
        for kind, value in vars(count).items()
    }


def staleness_metrics(episodes: Sequence[Episode], step: int, trained: Collection[str]) -> dict[str, float]:
    """How many updates the trained policies' replies lag behind, when `step` learns from them."""
    lags = [
        step - 1 - candidate.completion.version
        for episode in episodes
        for decision, candidate in episode.moves()
        if decision.policy in trained and any(candidate.completion.loss_mask)
    ]
    return {"train/staleness": fmean(lags), "train/max_staleness": max(lags)} if lags else {}


def _tokens(trajectory: Trajectory) -> int:
    return sum(len(asked.prompt_ids) + len(reply.completion.token_ids) for asked, reply in trajectory.moves)


def _groups(episode: Episode) -> list[Group]:
    groups: dict[tuple[str, int], Group] = {}
    for decision, candidate in episode.moves():
        groups.setdefault((decision.agent, decision.turn), Group(decision)).candidates.append(candidate)
    for trajectory in episode.trajectories:
        for decision, _ in trajectory.moves:
            groups[decision.agent, decision.turn].trajectories.add(trajectory)
    return list(groups.values())


def _measure(groups: list[Group], team_weight: float) -> dict[str, float]:
    candidates = [candidate for group in groups for candidate in group.candidates]
    completions = [candidate.completion for candidate in candidates]
    rewards = [candidate.reward for candidate in candidates if candidate.reward]
    trajectories = {trajectory for group in groups for trajectory in group.trajectories}
    ties = []  # for each tied group, whether its episode went on to succeed
    compared = [group for group in groups if group.candidates[1:]] or groups
    for group in compared:
        totals = [candidate.reward.total(team_weight) for candidate in group.candidates if candidate.reward]
        if totals and all_equal(totals):
            ties.append(all(trajectory.success for trajectory in group.trajectories))
    logprobs = [p for reply in completions for p in _actions(reply)]
    metrics = {
        "success_rate": fmean(trajectory.success for trajectory in trajectories),
        "tied_groups": len(ties) / len(compared),
        "tied_all_right": sum(ties) / len(compared),
        "tied_all_wrong": (len(ties) - sum(ties)) / len(compared),
        "distinct_replies": fmean(
            len({reply.completion.text for reply in group.candidates}) for group in groups
        ),
        "reply_length": fmean(sum(reply.loss_mask) for reply in completions),
        "cut_off": fmean(reply.stop_reason == "length" for reply in completions),
        "with_signal": fmean(map(_has_signal, candidates)),
    }
    if logprobs:  # an endpoint gives none
        metrics["entropy"] = -fmean(logprobs)
    if rewards:
        metrics["team_reward"] = fmean(reward.team for reward in rewards)
        metrics["local_reward"] = fmean(reward.local for reward in rewards)
    return metrics


def _actions(reply: Completion) -> list[float]:
    """The log-prob of each sampled token, or of a whole choice."""
    own = list(compress(reply.logprobs, reply.loss_mask))
    return [sum(own)] if reply.allowed and own else own


def _has_signal(candidate: Candidate) -> bool:
    return any(candidate.advantage) if isinstance(candidate.advantage, list) else bool(candidate.advantage)
