"""Numbers that describe a batch of episodes, in training and in an evaluation."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from math import comb
from statistics import NormalDist, fmean, mean
from typing import Any

from marl_llm.algorithms.groups import all_equal
from marl_llm.algorithms.unfinished import plays_for_figures, reply_worths
from marl_llm.env.payoffs import result_of, show_a_game
from marl_llm.errors import TrainingError
from marl_llm.types import Candidate, Completion, Decision, Episode, Reward, TokenCount, Trajectory

_TASK_COUNTS = {
    "tool_calls": ("call", "created"),
    "tool_errors": ("call", "error"),
    "tool_refusals": ("call", "canceled"),
    "delegations": ("delegation", "created"),
}

Plays = Sequence[Trajectory]  # the scored plays of one problem
Turn = tuple[Decision, Trajectory]  # a decision, and a play that passed through it


@dataclass
class _Group:
    """The replies that one agent gave in one turn of one problem."""

    decision: Decision  # the first of them
    candidates: list[Candidate] = field(default_factory=list)
    trajectories: set[Trajectory] = field(default_factory=set)


def outcome_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns the figures of the policy's own plays; a crash is a failure. Counts include hinted plays."""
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
        metrics["success_rate"] = fmean(play.success for play in scored)
        metrics["mean_turns"] = fmean(play.turns for play in scored)
        metrics["tokens_per_problem"] = fmean(map(_tokens, scored))
    event_counts = [_count_events(play) for play in scored]
    if any(event_counts):
        for name, event in _TASK_COUNTS.items():
            metrics[name] = fmean(counts[event] for counts in event_counts)
    for key in sorted({key for play in scored for key in play.info}):
        values = [play.info[key] for play in scored if key in play.info]
        metrics[f"info/{key}"] = mean(values)  # unlike fmean, it takes numbers whose sum overflows
    return metrics


def reply_metrics(episodes: Sequence[Episode], team_weight: float) -> dict[str, float]:
    """Returns, for each role and each policy, the measures of its own play and of its groups."""
    groups: dict[str, list[_Group]] = defaultdict(list)
    turns: dict[str, list[Turn]] = defaultdict(list)
    for episode in episodes:
        for group in _groups(episode):
            for scope in _scopes(group.decision):
                groups[scope].append(group)
        for play in episode.own_plays():
            for decision, _ in play.moves:
                for scope in _scopes(decision):
                    turns[scope].append((decision, play))

    # Where an opponent takes a trained role's seat at times, its replies are not the role's.
    worths = reply_worths(episodes)
    measures: dict[str, dict[str, float]] = defaultdict(dict)
    for scope, all_turns in turns.items():
        trained_turns = [(decision, play) for decision, play in all_turns if not decision.frozen]
        measures[scope] |= _measure_play(trained_turns or all_turns, worths)
    for scope, all_groups in groups.items():
        trained_groups = [group for group in all_groups if not group.decision.frozen]
        measures[scope] |= _measure_groups(trained_groups or all_groups, team_weight)
    return _flat(measures)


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


def _flat(by_scope: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {f"{scope}/{name}": value for scope, named in by_scope.items() for name, value in named.items()}


def _tokens(play: Trajectory) -> int:
    """The length of all the prompts and replies of a play."""
    return sum(len(decision.prompt_ids) + len(reply.completion.token_ids) for decision, reply in play.moves)


def _count_events(play: Trajectory) -> Counter[tuple[str, str]]:
    """How often a play had each kind and state of event."""
    return Counter((event.kind, event.state) for _, reply in play.moves for event in reply.events)


def _groups(episode: Episode) -> list[_Group]:
    groups: dict[tuple[str, int], _Group] = {}
    for decision, candidate in episode.moves():
        group = groups.setdefault((decision.agent, decision.turn), _Group(decision))
        group.candidates.append(candidate)
    for trajectory in episode.trajectories:
        for decision, _ in trajectory.moves:
            groups[decision.agent, decision.turn].trajectories.add(trajectory)
    return list(groups.values())


def _scopes(decision: Decision) -> tuple[str, str]:
    return f"role/{decision.role}", f"policy/{decision.policy}"


def _measure_play(turns: list[Turn], worths: Mapping[Candidate, Reward]) -> dict[str, float]:
    """Averages over the decisions of own plays. Every candidate of such a decision is a fair sample."""
    weight_of: dict[Candidate, float] = defaultdict(float)
    for decision, _ in turns:
        for candidate in decision.candidates:
            weight_of[candidate] += 1 / len(decision.candidates)
    replies = [candidate.completion for candidate in weight_of]
    weights = list(weight_of.values())
    metrics = {
        "reply_length": fmean([sum(reply.loss_mask) for reply in replies], weights),
        "cut_off": fmean([reply.stop_reason == "length" for reply in replies], weights),
    }

    if scored_plays := {play for _, play in turns if play.ending != "unscored"}:
        metrics["success_rate"] = fmean(play.success for play in scored_plays)

    logprobs: list[float] = []
    logprob_weights: list[float] = []
    for reply, weight in zip(replies, weights, strict=True):
        actions = _action_logprobs(reply)
        logprobs += actions
        logprob_weights += [weight] * len(actions)
    if logprobs:  # an endpoint gives none
        metrics["entropy"] = -fmean(logprobs, logprob_weights)

    rewards = {reply: worths.get(reply, reply.reward) for reply in weight_of if reply.reward}
    if rewards:
        weights = [weight_of[reply] for reply in rewards]
        metrics["team_reward"] = fmean([reward.team for reward in rewards.values()], weights)
        metrics["local_reward"] = fmean([reward.local for reward in rewards.values()], weights)
    return metrics


def _measure_groups(groups: list[_Group], team_weight: float) -> dict[str, float]:
    """Describes what the learner is given: how many groups are tied, and how varied they are."""
    compared = [group for group in groups if len(group.candidates) > 1] or groups
    tied = [group for group in compared if _is_tied(group, team_weight)]
    all_right = [group for group in tied if all(play.success for play in group.trajectories)]
    texts = [{reply.completion.text for reply in group.candidates} for group in groups]
    return {
        "group_size": fmean(len(group.candidates) for group in compared),
        "tied_groups": len(tied) / len(compared),
        "tied_all_right": len(all_right) / len(compared),
        "tied_all_wrong": (len(tied) - len(all_right)) / len(compared),
        "distinct_replies": fmean(map(len, texts)),
        "with_signal": fmean(_has_signal(reply) for group in groups for reply in group.candidates),
    }


def _is_tied(group: _Group, team_weight: float) -> bool:
    totals = [reply.reward.total(team_weight) for reply in group.candidates if reply.reward]
    return bool(totals) and all_equal(totals)


def _action_logprobs(reply: Completion) -> list[float]:
    """The log-prob of each sampled token, or of a whole choice."""
    sampled = list(compress(reply.logprobs, reply.loss_mask))
    is_choice = reply.allowed and reply.answer is None
    return [sum(sampled)] if is_choice and sampled else sampled


def _has_signal(candidate: Candidate) -> bool:
    return any(candidate.advantage) if isinstance(candidate.advantage, list) else bool(candidate.advantage)


def summarize(
    episodes: Sequence[Episode], samples: int, role_of: Mapping[str, str], game: bool = False
) -> dict[str, Any]:
    """The result of an evaluation.

    Args:
        episodes: `samples` consecutive episodes for each problem.
        samples: how often each problem was played.
        role_of: the role of each agent.
        game: the agents are known to be opponents, even if all these plays are draws.
    """
    game = game or show_a_game(episodes)
    problems = list(plays_by_problem(episodes, samples, game).values())
    if not problems:
        raise TrainingError(
            "No evaluation episode could be scored: the environment or its grader failed in each."
        )
    rate = pass_at(problems, 1)
    result = {
        "episodes": sum(map(len, problems)),
        "problems_scored": len(problems),
        "samples": samples,
        "success_rate": rate,
        # Plays of one problem are not independent, so each problem counts as one trial.
        "ci95": wilson_interval(rate * len(problems), len(problems)),
        "pass_at": {str(k): pass_at(problems, k) for k in (1, samples)},
        **majority_metrics(problems),
        "roles": role_results([play for plays in problems for play in plays], role_of, game),
        "game": game,
    }
    for name, value in outcome_metrics(episodes).items():
        result.setdefault(name, value)
    return result


def validation_metrics(
    episodes: Sequence[Episode], samples: int, role_of: Mapping[str, str], game: bool = False
) -> dict[str, float]:
    """Those figures of `summarize` that are logged as scalars during training."""
    metrics = outcome_metrics(episodes) | role_metrics(episodes, role_of, game)
    if samples > 1 and (problems := list(plays_by_problem(episodes, samples).values())):
        metrics["success_rate"] = pass_at(problems, 1)
        metrics[f"pass_at_{samples}"] = pass_at(problems, samples)
        metrics |= majority_metrics(problems)
    return metrics


def role_metrics(
    episodes: Sequence[Episode], role_of: Mapping[str, str], game: bool = False
) -> dict[str, float]:
    """`role_results` as scalars, of all scored plays."""
    game = game or show_a_game(episodes)
    plays = [play for plays in plays_for_figures(episodes, game) for play in plays]
    results = role_results(plays, role_of, game) if plays else {}
    return _flat({f"role/{role}": figures for role, figures in results.items()})


def plays_by_problem(
    episodes: Sequence[Episode], samples: int, game: bool = False
) -> dict[int, list[Trajectory]]:
    """Returns the scored plays of each problem that has any, by the problem's number."""
    problems: dict[int, list[Trajectory]] = defaultdict(list)
    for number, plays in enumerate(plays_for_figures(episodes, game or show_a_game(episodes))):
        if plays:
            problems[number // samples] += plays
    return dict(problems)


def pass_at(problems: Sequence[Plays], k: int) -> float:
    """Returns the unbiased estimate of the chance that any of k plays succeeds.

    A problem with fewer than k scored plays counts with those that it has, which can only lower the figure.
    """

    def chance(plays: Plays) -> float:
        drawn = min(k, len(plays))
        failures = sum(not play.success for play in plays)
        return 1 - comb(failures, drawn) / comb(len(plays), drawn)

    return fmean(map(chance, problems))


def majority_metrics(problems: Sequence[Plays]) -> dict[str, float]:
    """Returns the success of a majority vote, if there are several plays and they name answers."""
    has_answers = any(play.answer is not None for plays in problems for play in plays)
    has_several_plays = any(len(plays) > 1 for plays in problems)
    if not (has_answers and has_several_plays):
        return {}
    return {"majority_success_rate": fmean(map(_majority_success, problems))}


def _majority_success(plays: Plays) -> float:
    """The success of the most frequent answer. Of several, each is picked equally often."""
    successes: dict[str, list[bool]] = defaultdict(list)  # of the plays that gave each answer
    for play in plays:
        if play.answer is not None:
            successes[play.answer].append(play.success)
    if not successes:
        return 0.0
    most_votes = max(map(len, successes.values()))
    return fmean(fmean(votes) for votes in successes.values() if len(votes) == most_votes)


def role_results(plays: Plays, role_of: Mapping[str, str], game: bool = False) -> dict[str, dict[str, float]]:
    """Returns each role's mean return and any forfeits, and in a `game` its wins and draws."""
    sides: dict[str, list[str]] = defaultdict(list)
    for agent, role in role_of.items():
        sides[role].append(agent)
    has_opponents = game and len(sides) > 1
    has_forfeits = any(play.forfeits and not play.crash for play in plays)
    results = {}
    for role, side in sides.items():
        # Where an opponent takes a trained role's seat at times, its plays are not the role's.
        played = [play for play in plays if not play.stand_ins.issuperset(side)] or plays
        returns = (play.rewards.get(agent, Reward()).total() for play in played for agent in side)
        figures = {"reward": fmean(returns)}
        if has_opponents:
            ends = Counter(result_of(play, side, role_of) for play in played)
            figures["win_rate"] = ends["win"] / len(played)
            figures["draw_rate"] = ends["draw"] / len(played)
        if has_opponents or has_forfeits:
            figures["forfeit_rate"] = fmean(not play.forfeits.isdisjoint(side) for play in played)
        results[role] = figures
    return results


def wilson_interval(successes: float, trials: int) -> list[float]:
    """Returns Wilson's 95% interval for a rate of success."""
    z = NormalDist().inv_cdf(0.975)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5 / (trials + z**2)
    return [centre - half if successes else 0.0, centre + half if successes < trials else 1.0]
