"""Warnings about what quietly spoils a run: no learning signal, and cut-off replies."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from marl_llm.config.schema import EnvSettings
from marl_llm.monitoring.failures import CrashWatch, FailureLimit, PlayMore
from marl_llm.types import Episode

log = logging.getLogger("marl_llm")
SILENT_STEPS = 10
_TRUNCATIONS = {
    "context": "A prompt outgrew the model's context, which truncated its episode.",
    "token_limit": "An episode reached env.max_tokens without ending, and was truncated.",
    "turn_limit": "An episode reached env.max_turns without ending, and was truncated.",
}


class Alerts:
    """Watches a run's episodes, logs each kind of warning once, and stops the run if too many fail.

    Args:
        trained_roles: the roles that should get a learning signal.
        fixed_length: replies always run to the length limit, so that needs no warning.
        max_failures: the share of plays that may be left out. At 1 nothing stops a run.
    """

    def __init__(
        self,
        trained_roles: Iterable[str] = (),
        fixed_length: bool = False,
        max_failures: float = EnvSettings().max_failures,
    ) -> None:
        self._trained_roles = set(trained_roles)
        self._fixed_length = fixed_length
        self._training = FailureLimit(max_failures)
        self._evaluation = FailureLimit(max_failures)
        self._training_crashes = CrashWatch()
        self._evaluation_crashes = CrashWatch()
        self._stops_on_crashes = max_failures < 1
        self._silent: Counter[str] = Counter()
        self._said: set[tuple[str, str]] = set()

    def after_rollout(self, episodes: Sequence[Episode]) -> None:
        """Raises TrainingError if too many plays were left out."""
        self._training.check(episodes)
        self._training_crashes.note(episodes)

    def after_training(self, episodes: Sequence[Episode], metrics: Mapping[str, float]) -> None:
        self._check_limits(episodes)
        for role in sorted(self._trained_roles) if any(episode.decisions for episode in episodes) else ():
            self._silent[role] = 0 if metrics.get(f"role/{role}/with_signal") else self._silent[role] + 1
            if self._silent[role] >= SILENT_STEPS:
                self._once(
                    ("silent", role),
                    f"'{role}' has had no learning signal for {SILENT_STEPS} steps: its replies all earn the "
                    "same. If its reward comes later, set algorithm.lookahead=episode; if the problems are "
                    "always or never solved, change their difficulty.",
                )

    def check_crash_streak(self, play: PlayMore) -> None:
        """Raises TrainingError if training has long had only crashes, and `play` gives nothing else."""
        if self._stops_on_crashes and self._training_crashes.has_long_streak:
            self._training_crashes.check_with(play)

    def check_any_reply_works(self, play: PlayMore) -> None:
        """Raises TrainingError if a whole run or test had only crashes, and `play` gives nothing else."""
        watches = self._training_crashes, self._evaluation_crashes
        if not self._stops_on_crashes or any(watch.any_got_through for watch in watches):
            return
        if watch := next((watch for watch in watches if watch.only_crashes), None):
            watch.check_with(play)

    def after_evaluation(self, episodes: Sequence[Episode]) -> None:
        self._evaluation.check(episodes)
        self._evaluation_crashes.note(episodes)
        self._check_limits(episodes)

    def _check_limits(self, episodes: Sequence[Episode]) -> None:
        moves = [move for episode in episodes for move in episode.moves()]
        replies = Counter(decision.role for decision, _ in moves)
        cut = Counter(decision.role for decision, reply in moves if reply.completion.stop_reason == "length")
        for role in replies:
            if cut[role] > replies[role] / 2 and not self._fixed_length:
                self._once(
                    ("cut", role),
                    f"{cut[role] / replies[role]:.0%} of the replies of '{role}' were cut off at the length "
                    f"limit. If that lasts, raise roles.{role}.max_new_tokens or a program's max_tokens, "
                    f"or turn thinking off with roles.{role}.chat_template_args.enable_thinking=false.",
                )
        endings = {trajectory.ending for episode in episodes for trajectory in episode.trajectories}
        for ending, message in _TRUNCATIONS.items():
            if ending in endings:
                self._once((ending, ""), message)

    def _once(self, topic: tuple[str, str], message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning(message)
