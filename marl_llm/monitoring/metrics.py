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


Plays = Sequence[Trajectory]  # the scored ones of one problem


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
    problems = scored_plays(episodes, samples, game)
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
    return result | {name: value for name, value in outcome_metrics(episodes).items() if name not in result}


def validation_metrics(
    episodes: Sequence[Episode], samples: int, role_of: Mapping[str, str], game: bool = False
) -> dict[str, float]:
    """Those figures of `summarize` that are logged as scalars during training."""
    metrics = outcome_metrics(episodes) | role_metrics(episodes, role_of, game)
    if samples > 1 and (problems := scored_plays(episodes, samples)):
        metrics["success_rate"] = pass_at(problems, 1)
        metrics[f"pass_at_{samples}"] = pass_at(problems, samples)
        metrics |= majority_metrics(problems)
    return metrics


def role_metrics(
    episodes: Sequence[Episode], role_of: Mapping[str, str], game: bool = False
) -> dict[str, float]:
    """`role_results` as scalars, of all scored plays."""
    game = game or show_a_game(episodes)
    plays = [play for plays in scored_plays(episodes, 1, game) for play in plays]
    results = role_results(plays, role_of, game) if plays else {}
    return {f"role/{role}/{name}": value for role, own in results.items() for name, value in own.items()}


def scored_plays(episodes: Sequence[Episode], samples: int, game: bool = False) -> list[Plays]:
    """By problem. A problem of which no play was scored is left out."""
    return list(plays_by_problem(episodes, samples, game).values())


def plays_by_problem(
    episodes: Sequence[Episode], samples: int, game: bool = False
) -> dict[int, list[Trajectory]]:
    """`scored_plays`, by each problem's number."""
    problems: dict[int, list[Trajectory]] = defaultdict(list)
    for number, plays in enumerate(plays_for_figures(episodes, game or show_a_game(episodes))):
        if plays:
            problems[number // samples] += plays
    return dict(problems)


def pass_at(problems: Sequence[Plays], k: int) -> float:
    """The unbiased estimate of the chance that any of k plays succeeds.

    A problem with fewer than k scored plays counts with those that it has, which can only lower the figure.
    """

    def chance(plays: Plays) -> float:
        drawn = min(k, len(plays))
        return 1 - comb(sum(not play.success for play in plays), drawn) / comb(len(plays), drawn)

    return fmean(map(chance, problems))


def majority_metrics(problems: Sequence[Plays]) -> dict[str, float]:
    """The success of each problem's most frequent answer. Empty without several plays or named answers."""

    def success(plays: Plays) -> float:
        votes: dict[str, list[bool]] = defaultdict(list)
        for play in plays:
            if play.answer is not None:
                votes[play.answer].append(play.success)
        most = max(map(len, votes.values()), default=0)
        # A tie counts as a draw by lot.
        return fmean(fmean(own) for own in votes.values() if len(own) == most) if votes else 0.0

    named = any(play.answer is not None for plays in problems for play in plays)
    several = any(len(plays) > 1 for plays in problems)
    return {"majority_success_rate": fmean(map(success, problems))} if named and several else {}


def role_results(plays: Plays, role_of: Mapping[str, str], game: bool = False) -> dict[str, dict[str, float]]:
    """Each role's mean return. In a `game` also its wins and draws, and wherever there are any, forfeits."""
    sides: dict[str, list[str]] = defaultdict(list)
    for agent, role in role_of.items():
        sides[role].append(agent)
    has_opponents = game and len(sides) > 1
    has_forfeits = any(play.forfeits and not play.crash for play in plays)
    results = {}
    for role, side in sides.items():
        # Where an opponent takes a trained role's seat at times, its plays are not the role's.
        own = [play for play in plays if not play.stand_ins.issuperset(side)] or plays
        returns = (play.rewards.get(agent, Reward()).total() for play in own for agent in side)
        results[role] = {"reward": fmean(returns)}
        if has_opponents:
            ends = Counter(result_of(play, side, role_of) for play in own)
            results[role] |= {"win_rate": ends["win"] / len(own), "draw_rate": ends["draw"] / len(own)}
        if has_opponents or has_forfeits:
            results[role]["forfeit_rate"] = fmean(not play.forfeits.isdisjoint(side) for play in own)
    return results


def wilson_interval(successes: float, trials: int) -> list[float]:
    z = NormalDist().inv_cdf(0.975)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5 / (trials + z**2)
    return [centre - half if successes else 0.0, centre + half if successes < trials else 1.0]
