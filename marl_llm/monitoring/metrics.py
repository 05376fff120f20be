"""Numbers that describe a batch of episodes. `docs/metrics.md` explains them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean, mean

from marl_llm.algorithms.groups import all_equal
from marl_llm.algorithms.unfinished import plays_for_figures, reply_worths
from marl_llm.types import Candidate, Completion, Decision, Episode, Reward, TokenCount, Trajectory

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
    """The figures of the policy's own plays, with a crash as a failure. The counts take in hinted plays."""
    played = [play for episode in episodes for play in episode.fair_plays()]
    scored = [play for plays in plays_for_figures(episodes) for play in plays]
    endings = Counter(play.ending for play in played)
    replies = {reply for play in played for _, reply in play.moves}
    metrics: dict[str, float] = {
        "context_overflows": endings["context"],
        "turn_limits": endings["turn_limit"],
        "token_limits": endings["token_limit"],
        "crashes": endings["crashed"],
        "unscored": endings["unscored"],
        "failures": sum(episode.failure is not None for episode in episodes),
        "cut_off_replies": sum(reply.completion.stop_reason == "length" for reply in replies),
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
        values = [trajectory.info[key] for trajectory in scored if key in trajectory.info]
        metrics[f"info/{key}"] = mean(values)  # unlike fmean, it takes numbers whose sum overflows
    return metrics


def reply_metrics(episodes: Sequence[Episode], team_weight: float) -> dict[str, float]:
    """The same measures for each role and for each policy: of its own play, and of its groups."""
    groups: dict[str, list[Group]] = defaultdict(list)
    moves: dict[str, list[tuple[Decision, Trajectory]]] = defaultdict(list)
    for episode in episodes:
        for group in _groups(episode):
            for scope in _scopes(group.decision):
                groups[scope].append(group)
        for play in episode.own_plays():
            for decision, _ in play.moves:
                for scope in _scopes(decision):
                    moves[scope].append((decision, play))

    # Where an opponent takes a trained role's seat at times, its replies are not the role's.
    worths = reply_worths(episodes)
    measures: dict[str, dict[str, float]] = defaultdict(dict)
    for scope, all_moves in moves.items():
        learners = [(decision, play) for decision, play in all_moves if not decision.frozen]
        measures[scope] |= _measure_play(learners or all_moves, worths)
    for scope, all_groups in groups.items():
        trained = [group for group in all_groups if not group.decision.frozen]
        measures[scope] |= _measure_groups(trained or all_groups, team_weight)
    return {f"{scope}/{name}": value for scope, named in measures.items() for name, value in named.items()}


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


def _scopes(decision: Decision) -> tuple[str, str]:
    return f"role/{decision.role}", f"policy/{decision.policy}"


def _measure_play(
    moves: list[tuple[Decision, Trajectory]], worths: Mapping[Candidate, Reward]
) -> dict[str, float]:
    """Averages over the decisions of own plays. Any candidate of such a decision is a fair sample."""
    shares: dict[Candidate, float] = defaultdict(float)
    for decision, _ in moves:
        for candidate in decision.candidates:
            shares[candidate] += 1 / len(decision.candidates)
    replies, weights = [candidate.completion for candidate in shares], list(shares.values())
    metrics = {
        "reply_length": fmean([sum(reply.loss_mask) for reply in replies], weights),
        "cut_off": fmean([reply.stop_reason == "length" for reply in replies], weights),
    }
    if plays := {play for _, play in moves if play.ending != "unscored"}:
        metrics["success_rate"] = fmean(play.success for play in plays)
    actions = [(p, weight) for reply, weight in zip(replies, weights, strict=True) for p in _actions(reply)]
    if actions:  # an endpoint gives none
        metrics["entropy"] = -fmean(*zip(*actions, strict=True))
    rewards = [(worths.get(reply, reply.reward), share) for reply, share in shares.items() if reply.reward]
    if rewards:
        weights = [share for _, share in rewards]
        metrics["team_reward"] = fmean([reward.team for reward, _ in rewards], weights)
        metrics["local_reward"] = fmean([reward.local for reward, _ in rewards], weights)
    return metrics


def _measure_groups(groups: list[Group], team_weight: float) -> dict[str, float]:
    """Describes what the learner is given."""
    ties = []  # for each tied group, whether its episode went on to succeed
    compared = [group for group in groups if group.candidates[1:]] or groups
    for group in compared:
        totals = [candidate.reward.total(team_weight) for candidate in group.candidates if candidate.reward]
        if totals and all_equal(totals):
            ties.append(all(trajectory.success for trajectory in group.trajectories))
    return {
        "tied_groups": len(ties) / len(compared),
        "tied_all_right": sum(ties) / len(compared),
        "tied_all_wrong": (len(ties) - sum(ties)) / len(compared),
        "distinct_replies": fmean(
            len({reply.completion.text for reply in group.candidates}) for group in groups
        ),
        "with_signal": fmean(_has_signal(reply) for group in groups for reply in group.candidates),
    }


def _actions(reply: Completion) -> list[float]:
    """The log-prob of each sampled token, or of a whole choice."""
    own = list(compress(reply.logprobs, reply.loss_mask))
    return [sum(own)] if reply.allowed and own else own


def _has_signal(candidate: Candidate) -> bool:
    return any(candidate.advantage) if isinstance(candidate.advantage, list) else bool(candidate.advantage)
