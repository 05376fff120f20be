"""What validations and tests share: their problems, checks and figures. Also a run's trend."""

import logging
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, mean
from typing import Any

from marl_llm.config.schema import Config, EvalSettings
from marl_llm.config.tagged import check_plays
from marl_llm.env.game import Environment
from marl_llm.errors import InputError, suggest
from marl_llm.monitoring.diagnosis import Diagnosis
from marl_llm.monitoring.metrics import plays_by_problem, validation_metrics
from marl_llm.runs.best import (
    PROBLEMS,
    REWARD,
    SCORE,
    Change,
    Row,
    change,
    decline,
    error_tag,
    mean_with_interval,
    measure_of,
    ranked_by,
    ranking,
    read_untrained,
    standard_error,
)
from marl_llm.runs.folder import RunFolder, read_metrics
from marl_llm.types import Episode, Split, Trajectory
from marl_llm.utils.seeding import problem_seed

log = logging.getLogger("marl_llm")
# Reported only where tools are called.
_TOOL_METRICS = ("tool_calls", "tool_errors", "tool_refusals", "delegations")


def check_sampling(settings: EvalSettings) -> None:
    """Refuses several samples at temperature 0, and warns of keys that mean nothing there."""
    if settings.temperature:
        return
    if settings.samples > 1:
        raise InputError(
            f"eval.samples: at eval.temperature=0 all {settings.samples} plays of a problem "
            "are the same. Set eval.temperature above 0, such as 0.7."
        )
    if settings.top_p < 1 or settings.top_k:
        log.warning("At eval.temperature=0 every reply is the likeliest one, whatever top_p and top_k say.")


def evaluation_seeds(environment: Environment, settings: EvalSettings, split: Split) -> list[int]:
    """Returns the seeds of the problems that an evaluation on `split` plays.

    No problem of a fixed list comes twice, which would make the interval look tighter than it is.
    """
    available = environment.problem_count(split)
    if available == 0:
        is_optional = split == "validation"
        advice = "Give more problems, or set eval.every=0." if is_optional else "Give some."
        raise InputError(f"env.args: the environment has no {split} problems. {advice}")
    wanted = settings.episodes
    count = available if wanted == "all" else min(wanted, available or wanted)
    if count is None:
        raise InputError(
            f"eval.episodes: the environment generates its {split} problems or has no "
            "problem_count, so 'all' has no end. Give a number, or a file of problems."
        )
    check_plays("eval.episodes times eval.samples", count * settings.samples)
    return [problem_seed(split, settings.seed, index) for index in range(count)]


def team_reward(
    episodes: Sequence[Episode], samples: int, agents: Collection[str], game: bool
) -> dict[str, Any]:
    """Returns `reward`, the team's mean return, and `reward_ci95`, its interval over problems.

    In a `game`, frozen agents are opponents, and so no part of the team.
    """
    returns = [values["reward"] for values in measures_by_problem(episodes, samples, agents, game).values()]
    if not returns:
        return {"reward": None, "reward_ci95": None}
    reward, interval = mean_with_interval(returns)
    return {"reward": reward, "reward_ci95": interval}


def measures_by_problem(
    episodes: Sequence[Episode], samples: int, agents: Collection[str], game: bool
) -> dict[int, dict[str, float]]:
    """Returns the mean of each measure over the plays of each scored problem, by its number."""
    team = _without_frozen(episodes, agents) if game else agents
    problems = plays_by_problem(episodes, samples, game)
    return {number: mean_measures(plays, team) for number, plays in problems.items()}


def mean_measures(plays: Sequence[Trajectory], team: Collection[str]) -> dict[str, float]:
    """Returns the mean of each measure, over those of `plays` that have it."""
    by_play = [play.measures(team) for play in plays]
    names = dict.fromkeys(name for values in by_play for name in values)
    return {name: mean(values[name] for values in by_play if name in values) for name in names}


def _without_frozen(episodes: Sequence[Episode], agents: Collection[str]) -> Collection[str]:
    decisions = (decision for episode in episodes for decision in episode.decisions)
    frozen = {decision.agent for decision in decisions if decision.frozen}
    return [agent for agent in agents if agent not in frozen] or agents


def score_validation(
    episodes: Sequence[Episode], settings: EvalSettings, role_of: Mapping[str, str], game: bool
) -> dict[str, float]:
    """Returns the `eval/` metrics. Each `settings.samples` episodes in a row share a problem."""
    samples = settings.samples
    metrics = _metrics(episodes, samples, role_of, game)
    metrics[PROBLEMS] = len(plays_by_problem(episodes, samples))
    by_problem = [
        _metrics(episodes[start : start + samples], samples, role_of, game)
        for start in range(0, len(episodes), samples)
    ]
    for tag in dict.fromkeys((SCORE, REWARD, ranking(settings.best_by)[0])):
        values = [problem[tag] for problem in by_problem if tag in problem]
        if len(values) > 1:
            # A count, such as `failures`, is the sum over problems and not their mean.
            is_sum = metrics[tag] == sum(values) != fmean(values)
            metrics[error_tag(tag)] = standard_error(values) * (len(values) if is_sum else 1)
    return metrics


def check_best_by(settings: EvalSettings, role_of: Mapping[str, str]) -> None:
    """Refuses an `eval.best_by` that no validation reports. Only play tells the keys of `info`."""
    play = Trajectory([], "terminated", success=True, info={}, rewards={}, answer="")
    episodes = [Episode(0, "validation", [], [play])] * settings.samples
    tags = _metrics(episodes, settings.samples, role_of, game=True)
    names = [*(tag.removeprefix("eval/") for tag in tags), *_TOOL_METRICS]
    name = ranking(settings.best_by)[0].removeprefix("eval/")
    if name not in names and not name.startswith("info/"):
        raise InputError(f"eval.best_by: validation gives no metric '{name}'. {suggest(name, names)}")


def _metrics(
    episodes: Sequence[Episode], samples: int, role_of: Mapping[str, str], game: bool
) -> dict[str, float]:
    metrics = validation_metrics(episodes, samples, role_of, game)
    reward = team_reward(episodes, samples, role_of, game)["reward"]
    if reward is not None:
        metrics["reward"] = reward
    return {f"eval/{name}": value for name, value in metrics.items()}


class Trend:
    """Compares each of a run's validations with its best one, and with the untrained team's."""

    def __init__(self, folder: RunFolder, config: Config, diagnosis: Diagnosis, all_learn: bool) -> None:
        self._folder = folder
        self._best_by = config.eval.best_by
        self._diagnosis = diagnosis
        self._all_learn = all_learn  # no role is frozen
        self._untrained = read_untrained(folder, measure_of(config))
        self._verdict: tuple[int, str] | None = None  # a level of logging, and a message

    def after_validation(self, step: int, metrics: Mapping[str, float], game: bool) -> dict[str, float]:
        """Takes the `metrics` of the validation at `step`, and returns the findings."""
        if SCORE not in metrics:
            return {}
        if game and self._all_learn and ranking(self._best_by)[0] == SCORE:
            message = (
                "A game's score against itself says nothing of its strength. To meet the untrained "
                f"players, run: marl-llm crossplay {self._folder.path} base"
            )
            self._verdict = logging.INFO, message
            return {}
        rows = [*read_metrics(self._folder), {"step": step, **metrics}]
        findings = self._diagnosis.report({"fallen": self._fall(rows, step, game)})
        # Two tries, since the team may be better or worse.
        if gain := self._against_untrained(rows, game, tries=2):
            findings["diagnosis/beats_untrained"] = gain.direction
            self._verdict = _verdict(gain, step)
        elif self._folder.untrained.exists():
            self._verdict = (
                logging.INFO,
                "The untrained team's stored score does not compare with this one. "
                f"To score it anew, run: marl-llm eval {self._folder.path} --base",
            )
        return findings

    def conclude(self) -> None:
        """Says whether the team beat its untrained self at the last validation."""
        if self._verdict:
            level, message = self._verdict
            log.log(level, "%s", message)

    def _fall(self, rows: Sequence[Row], step: int, game: bool) -> str | None:
        advice = "Lower train.lr, or let it decay with train.schedule=cosine."
        best_step = max(self._folder.best(), default=step)
        if fall := decline(self._folder, rows, best_step, step):
            return (
                f"Validation has fallen from its best at step {best_step}: {fall}. "
                f"The adapters of step {best_step} are kept. {advice}"
            )
        validations = [row for row in rows if SCORE in row]
        gain = self._against_untrained(rows, game, tries=len(validations) + 1)
        if gain and gain.direction < 0:
            return f"Validation has fallen below the untrained team's: {_went(gain, step)}. {advice}"
        return None

    def _against_untrained(self, rows: Sequence[Row], game: bool, tries: int) -> Change | None:
        if not self._untrained:
            return None
        best_by = ranked_by(self._best_by, [self._untrained, *rows])
        if game and ranking(best_by)[0] == SCORE:
            best_by = REWARD  # against the frozen opponents
        return change(self._folder, best_by, self._untrained, rows[-1], tries)


def _verdict(gain: Change, step: int) -> tuple[int, str]:
    went = _went(gain, step)
    if gain.direction > 0:
        return logging.INFO, f"The team beat its untrained self beyond noise: {went}."
    if gain.direction < 0:
        return logging.WARNING, f"The team is worse than its untrained self beyond noise: {went}."
    advice = "More eval.episodes would show a smaller gain."
    return logging.INFO, f"The team did not beat its untrained self beyond noise: {went}. {advice}"


def _went(gain: Change, step: int) -> str:
    return f"{gain.tag} went from {gain.before:.3g} to {gain.after:.3g} at step {step}"
