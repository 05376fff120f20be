"""Reports crashes and limits, and stops a run or an evaluation that cannot go on."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from marl_llm.config.schema import EnvSettings
from marl_llm.errors import TrainingError
from marl_llm.monitoring.diagnosis import cut_off_warning
from marl_llm.types import Crash, Episode

log = logging.getLogger("marl_llm")
WINDOW = 100  # the recent episodes over which failures are counted
FEWEST = 10  # failures are a share of at least this many episodes, so that early bad luck ends no run
HOPELESS = 3  # a run ends sooner if it has played this many episodes, and all of them failed
CRASHES_IN_A_ROW = 128  # after this many, further plays show whether any reply works
FURTHER_PLAYS = 256  # a model that gets through 1 play in 30 crashes in all of these once in about 6,000
_CRASH_WARNINGS = 3
_TRUNCATIONS = {
    "context": "A prompt outgrew the model's context, which truncated its episode.",
    "token_limit": "An episode reached env.max_tokens without ending, and was truncated.",
    "turn_limit": "An episode reached env.max_turns without ending, and was truncated.",
}

PlayMore = Callable[[int], Sequence[Episode]]  # plays that many episodes with sampled replies


class _Omission(NamedTuple):
    """The share of one episode's plays that were left out, and why."""

    share: float
    cause: str = ""


class FailureLimit:
    """Raises TrainingError when more than `max_share` of the recent plays were left out."""

    def __init__(self, max_share: float) -> None:
        self._max_share = max_share
        self._recent: list[_Omission] = []

    def check(self, episodes: Sequence[Episode]) -> None:
        """Judges the last `WINDOW` episodes, or all of these if they are more."""
        omissions = [_omission(episode) for episode in episodes]
        for episode, omission in zip(episodes, omissions, strict=True):
            if episode.failure:
                log.warning("An episode is left out, since the environment failed on %s", omission.cause)
        self._recent = (self._recent + omissions)[-max(WINDOW, len(omissions)) :]
        played = len(self._recent)
        lost = sum(omission.share for omission in self._recent)
        is_hopeless = lost == played and played >= HOPELESS
        lost_share = 1.0 if is_hopeless else lost / max(played, FEWEST)
        if lost_share > self._max_share:
            first = next(omission.cause for omission in self._recent if omission.share)
            raise TrainingError(
                f"The plays of {round(lost, 2):g} of the last {played} episodes were left out, "
                f"more than env.max_failures={self._max_share:g} allows. The first was {first}"
            )


class CrashWatch:
    """Warns of the first crashes, and tells when every reply seems to crash the environment."""

    def __init__(self) -> None:
        self._in_a_row = 0  # replies that crashed it since a play last got through
        self._first = ""  # describes the first of those
        self._warnings = 0
        self.any_got_through = False

    def note(self, episodes: Sequence[Episode]) -> None:
        if crashes := _crashes(episodes):
            self._warn(len(crashes), *crashes[0])
        self._count(episodes)

    def _count(self, episodes: Sequence[Episode]) -> None:
        if any(_got_through(episode) for episode in episodes):
            self.any_got_through = True
            self._in_a_row = 0
            return
        crashes = _crashes(episodes)
        if crashes and self._in_a_row == 0:
            episode, crash = crashes[0]
            self._first = f"{_name(episode)}: {crash.message}\n{crash.traceback}".rstrip()
        self._in_a_row += len(crashes)

    @property
    def only_crashes(self) -> bool:
        """Whether some play has crashed, and none has got through."""
        return self._in_a_row > 0 and not self.any_got_through

    @property
    def has_long_streak(self) -> bool:
        return self._in_a_row >= CRASHES_IN_A_ROW

    def check_with(self, play: PlayMore) -> None:
        """Plays more, to tell a weak model from a broken environment. Raises TrainingError if all crash."""
        log.info("%d plays in a row crashed, so %d more are tried.", self._in_a_row, FURTHER_PLAYS)
        self._count(play(FURTHER_PLAYS))
        if self._in_a_row:
            raise TrainingError(
                f"The environment seems to crash whatever the reply: {self._in_a_row} plays in a row "
                "crashed. Fix the error, or pay a low reward for a reply that cannot be read. "
                f"The first was on {self._first}"
            )

    def _warn(self, count: int, episode: Episode, crash: Crash) -> None:
        if self._warnings < _CRASH_WARNINGS:
            self._warnings += 1
            log.warning(
                "%d replies crashed the environment, and count as failures. The first was on %s: %s",
                *(count, _name(episode), crash.message),
            )


def left_out(metrics: Mapping[str, float], prefix: str = "") -> str:
    """Describes what a success rate leaves out, and the crashes and cut-off replies within it."""
    parts = [f"{metrics[prefix + 'failures']:g} failed", f"{metrics[prefix + 'unscored']:g} unscored"]
    if crashes := metrics.get(prefix + "crashes"):
        parts.append(f"{crashes:g} crashed")
    if cut_off := metrics.get(prefix + "cut_off_replies"):
        parts.append(f"{cut_off:g} replies cut off")
    return ", ".join(parts)


def _omission(episode: Episode) -> _Omission:
    if episode.failure:
        return _Omission(1.0, f"{_name(episode)}: {episode.failure}")
    plays = episode.fair_plays()
    unscored = sum(play.ending == "unscored" for play in plays)
    if not unscored:
        return _Omission(0.0)
    return _Omission(unscored / len(plays), f"{_name(episode)}: {episode.scoring_error}")


def _got_through(episode: Episode) -> bool:
    """Whether any play of the episode had a reply, and was scored without a crash."""
    plays = [*episode.trajectories, *episode.fair_plays()]
    return any(play.moves and play.ending not in ("crashed", "unscored") for play in plays)


def _crashes(episodes: Sequence[Episode]) -> list[tuple[Episode, Crash]]:
    return [
        (episode, reply.crash)
        for episode in episodes
        for decision in episode.decisions
        for reply in decision.candidates
        if reply.crash
    ]


def _name(episode: Episode) -> str:
    place = f" ({episode.origin.place})" if episode.origin else ""
    return f"the {episode.split} problem with seed {episode.seed}{place}"


class Alerts:
    """Watches a run's episodes, gives each warning once, and stops the run if too many fail.

    Args:
        fixed_length: replies always run to the length limit, so that needs no warning.
        max_failures: the share of plays that may be left out. At 1 nothing stops a run.
    """

    def __init__(self, fixed_length: bool = False, max_failures: float = EnvSettings().max_failures) -> None:
        self._fixed_length = fixed_length
        self._training = FailureLimit(max_failures)
        self._evaluation = FailureLimit(max_failures)
        self._training_crashes = CrashWatch()
        self._evaluation_crashes = CrashWatch()
        self._stops_on_crashes = max_failures < 1
        self._said: set[tuple[str, str]] = set()

    def after_rollout(self, episodes: Sequence[Episode]) -> None:
        """Raises TrainingError if too many plays were left out."""
        self._training.check(episodes)
        self._training_crashes.note(episodes)

    def check_crash_streak(self, play: PlayMore) -> None:
        """Raises TrainingError if training has long had only crashes, and so has `play`."""
        if self._stops_on_crashes and self._training_crashes.has_long_streak:
            self._training_crashes.check_with(play)

    def check_any_reply_works(self, play: PlayMore) -> None:
        """Raises TrainingError if a whole run or test had only crashes, and so has `play`."""
        watches = self._training_crashes, self._evaluation_crashes
        if not self._stops_on_crashes or any(watch.any_got_through for watch in watches):
            return
        for watch in watches:
            if watch.only_crashes:
                watch.check_with(play)
                return

    def after_evaluation(self, episodes: Sequence[Episode]) -> None:
        """Checks a test. Unlike in training, one batch is all that shows cut-off replies there."""
        self.after_validation(episodes)
        if not self._fixed_length:
            self._check_reply_lengths(episodes)

    def after_validation(self, episodes: Sequence[Episode]) -> None:
        self._evaluation.check(episodes)
        self._evaluation_crashes.note(episodes)
        self.check_limits(episodes)

    def check_limits(self, episodes: Sequence[Episode]) -> None:
        """Warns of each limit that truncates an episode, the first time."""
        endings = {play.ending for episode in episodes for play in episode.trajectories}
        for ending, message in _TRUNCATIONS.items():
            if ending in endings:
                self._once((ending, ""), message)

    def _check_reply_lengths(self, episodes: Sequence[Episode]) -> None:
        moves = [(decision.role, reply) for episode in episodes for decision, reply in episode.moves()]
        replies = Counter(role for role, _ in moves)
        cut_off = Counter(role for role, reply in moves if reply.completion.stop_reason == "length")
        for role, count in replies.items():
            share = cut_off[role] / count
            if share > 0.5:
                self._once(("cut", role), cut_off_warning(role, share))

    def _once(self, topic: tuple[str, str], message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning(message)
