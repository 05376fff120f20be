"""Finds out why a run does not learn, and says so once, with the key to change.

`reply_patterns` measures one step's replies. `Diagnosis` judges the metrics of the last steps, so
`metrics.jsonl` is all the state that a resume needs. `docs/metrics.md` lists the findings.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from marl_llm.config.schema import Config
from marl_llm.types import Candidate, Completion, Decision, Episode

log = logging.getLogger("marl_llm")
PREFIX = "diagnosis/"
SUCCESS = "train/success_rate"
WINDOW = 10  # the steps on which a finding rests
FEW_STEPS = 3  # are enough for what is no matter of chance
FEWEST_PROBLEMS = 30  # in a window, which is longer if the steps are small
SOLVED = 0.75  # a team that succeeds this often may well tie, or give one reply to all prompts
SHORT_REPLY = 16  # tokens; a task may cut replies this short on purpose
_MEASURED_REPLIES = 512  # about as many of a step are measured, which bounds the time
_MOST_QUOTES = 8  # places in a prompt at which a message is looked for
_KEPT_WINDOWS = 10  # of metrics, besides the first few steps
_ROUNDING = 1e-6

Row = Mapping[str, float]  # one step's metrics
Replies = dict[Hashable, list[str]]  # texts, by the prompt or message that they answer


def reply_patterns(episodes: Sequence[Episode]) -> dict[str, float]:
    """Measures how each role's replies vary with its prompt and with its partners' messages."""
    by_role: dict[str, list[Decision]] = defaultdict(list)
    by_partners: dict[tuple[str, str], list[tuple[str, Decision]]] = defaultdict(list)
    for decision, messages in _with_messages(episodes):
        if not decision.candidates or len(decision.choices or ()) == 1:
            continue
        if not decision.frozen:
            by_role[decision.role].append(decision)
        for sender, message in messages.items():
            by_partners[sender, decision.role].append((message, decision))

    metrics = {}
    for role, decisions in by_role.items():
        by_prompt: Replies = defaultdict(list)
        for decision in decisions:
            by_prompt[decision.prompt, decision.pictures] += _texts(decision)
        if likeness := _likeness([by_prompt]):
            metrics[f"role/{role}/sameness"] = likeness.across
            metrics[f"role/{role}/prompt_dependence"] = likeness.dependence
        free = [reply for decision in decisions if not decision.choices for reply in decision.candidates]
        if free:
            metrics[f"role/{role}/degenerate"] = fmean(_is_degenerate(reply.completion) for reply in free)
    for (sender, listener), heard in by_partners.items():
        if likeness := _likeness(_by_context(heard)):
            metrics[f"pair/{sender}/{listener}/influence"] = likeness.dependence
    return metrics


def _with_messages(episodes: Sequence[Episode]) -> Iterator[tuple[Decision, dict[str, str]]]:
    """Yields the first episodes' decisions, each with the latest reply of every other role."""
    replies = 0
    for number, episode in enumerate(episodes):
        if replies >= _MEASURED_REPLIES and number >= 2:
            return
        latest: dict[Candidate | None, dict[str, str]] = {}  # by role, once a reply is given
        for decision in episode.decisions:
            before = latest.get(decision.parent, {})
            for reply in decision.candidates:
                latest[reply] = before | {decision.role: reply.completion.text.strip()}
            replies += len(decision.candidates)
            yield decision, {role: text for role, text in before.items() if text and role != decision.role}


def _by_context(heard: Sequence[tuple[str, Decision]]) -> list[Replies]:
    """Sorts a listener's replies into sets whose prompts differ in nothing but the message."""
    if fmean(message in decision.prompt for message, decision in heard) < 0.8:
        return []  # it is not shown the messages, and its prompts hold some by chance
    contexts: dict[int, Replies] = defaultdict(lambda: defaultdict(list))
    for message, decision in heard:
        prompt = decision.prompt
        start = len(prompt)
        for _ in range(_MOST_QUOTES):  # the rules may use the same word
            start = prompt.rfind(message, 0, start)
            if start < 0:
                break
            context = hash((prompt[:start], prompt[start + len(message) :], decision.pictures))
            contexts[context][message] += _texts(decision)
    return list(contexts.values())


def _texts(decision: Decision) -> list[str]:
    return [reply.completion.text for reply in decision.candidates]


def _is_degenerate(reply: Completion) -> bool:
    """Whether a reply is empty, or ends by saying the same few tokens over and over."""
    tail = reply.token_ids[-128:]
    phrases = [tail[start : start + 4] for start in range(len(tail) - 3)]
    is_a_loop = len(tail) > SHORT_REPLY and len(set(phrases)) < len(phrases) / 4
    return is_a_loop or not reply.text.strip()


class _Likeness(NamedTuple):
    """The mean cosine of two replies' sets of words, `within` one prompt and `across` two."""

    within: float
    across: float

    @property
    def dependence(self) -> float:
        """About 0 if the prompt makes no difference, and 1 if each has replies of its own."""
        return (self.within - self.across) / max(self)


def _likeness(contexts: Iterable[Replies]) -> _Likeness | None:
    """Compares replies within each of `contexts`. None if there is nothing to compare."""
    repeated, unrepeated = [], []
    for replies in contexts:
        if len(replies) < 2:
            continue
        all_sum, all_pairs = _cosines([text for texts in replies.values() for text in texts])
        within_sum, within_pairs = map(sum, zip(*map(_cosines, replies.values()), strict=True))
        across = (all_sum - within_sum) / (all_pairs - within_pairs)
        if within_pairs:
            repeated.append((within_sum / within_pairs, across))
        else:  # replies to one prompt might be all alike, so this cannot understate the dependence
            unrepeated.append((1.0, across))
    if not (repeated or unrepeated):
        return None
    likeness = _Likeness(*map(fmean, zip(*(repeated or unrepeated), strict=True)))
    # Replies that hardly share a word give a ratio of noise.
    return likeness if max(likeness) > 0.05 else None


def _cosines(texts: Sequence[str]) -> tuple[float, int]:
    """Returns the sum of the cosines of all ordered pairs of `texts`, and the number of pairs."""
    total: dict[str, float] = defaultdict(float)  # the sum of their unit vectors
    for text, count in Counter(texts).items():
        words = dict.fromkeys(text.split() or [""])
        weight = count / math.sqrt(len(words))
        for word in words:
            total[word] += weight
    with_itself = len(texts)
    return sum(weight**2 for weight in total.values()) - with_itself, len(texts) * (len(texts) - 1)


class _Estimate(NamedTuple):
    """A metric's mean over some steps, and the bounds within which noise leaves it."""

    mean: float = math.nan  # with too few steps, so that every comparison is false
    low: float = math.nan
    high: float = math.nan


def _values(rows: Iterable[Row], tag: str) -> list[float]:
    return [row[tag] for row in rows if math.isfinite(row.get(tag, math.nan))]


def _estimate(values: Sequence[float], standard_errors: float = 3) -> _Estimate:
    """Steps play different problems, so each is one sample. Of 10, 3 errors are a 99% bound."""
    if len(values) < WINDOW // 2:
        return _Estimate()
    mean = fmean(values)
    margin = standard_errors * stdev(values) / math.sqrt(len(values))
    return _Estimate(mean, mean - margin, mean + margin)


class Diagnosis:
    """Judges a run after each step. A finding is a metric of 0 or 1, and a warning the first time.

    Args:
        config: the run's.
        trained_roles: the roles that should learn.
        earlier: the metrics of the steps before a resume.
    """

    def __init__(self, config: Config, trained_roles: Collection[str], earlier: Iterable[Row]) -> None:
        self._config = config
        self._roles = sorted(trained_roles)
        self._window = max(WINDOW, math.ceil(FEWEST_PROBLEMS / config.train.episodes_per_step))
        self._rows: list[Row] = []  # of the steps that played
        self._said: set[str] = set()
        self._has_succeeded = False
        self._is_game = False
        for row in earlier:
            self._add(row)

    def after_step(self, metrics: Row, is_game: bool) -> dict[str, float]:
        """Takes a step's `metrics`, and returns the findings."""
        self._is_game = is_game
        if not self._add(metrics):
            return {}
        findings = {
            "ties": self._ties(),
            "no_advantage": self._no_advantage(),
            "skipped_updates": self._skipped_updates(),
        }
        for role in self._roles:
            findings[f"{role}/degenerate"] = self._degenerate(role)
            findings[f"{role}/cut_off"] = self._cut_off(role)
            if not is_game:  # there one move may always be best, and an opponent need not listen
                findings[f"{role}/collapsed"] = self._collapsed(role)
                findings[f"{role}/ignored"] = self._ignored(role)
        return self.report(findings)

    def report(self, findings: Mapping[str, str | None]) -> dict[str, float]:
        """Warns of those `findings` that have a message for the first time. Returns all as metrics."""
        for name, message in findings.items():
            if message and PREFIX + name not in self._said:
                self._said.add(PREFIX + name)
                log.warning("%s", message)
        return {PREFIX + name: 1 if message else 0 for name, message in findings.items()}

    def _add(self, row: Row) -> bool:
        """Notes a step's metrics, and returns whether it played. A supervised step does not."""
        self._said |= {tag for tag, value in row.items() if tag.startswith(PREFIX) and value}
        if not any(tag.endswith("/with_signal") for tag in row):
            return False
        self._rows.append(dict(row))
        del self._rows[FEW_STEPS : -_KEPT_WINDOWS * self._window]
        self._has_succeeded |= bool(row.get(SUCCESS))
        return True

    # The findings. Each returns its message, or None.

    def _collapsed(self, role: str) -> str | None:
        tag = f"role/{role}/prompt_dependence"
        if not (self._is_absent(tag) and self._is_stuck(role)):
            return None
        if self._has_one_reply(role):
            what = f"'{role}' gives nearly the same reply whatever its prompt"
        elif self._was_present(tag) or self._has_never_learned(role):
            what = f"The replies of '{role}' do not depend on its prompt"
        else:
            return None
        cure = "Try algorithm.name=graph_grpo"
        if self._config.algorithm.name == "graph_grpo":
            cure = "Raise algorithm.rare_bonus"
        return (
            f"{what}, and {self._standstill()}. {cure}, lower train.lr, or set algorithm.kl. "
            "Check too that its prompt shows what it needs."
        )

    def _ignored(self, role: str) -> str | None:
        start = f"pair/{role}/"
        for tag in self._rows[-1]:
            if not (tag.startswith(start) and self._is_absent(tag) and self._is_stuck(role)):
                continue
            listener = tag.removeprefix(start).removesuffix("/influence")
            if self._has_one_reply(listener) or self._was_present(tag) or self._has_never_learned(role):
                return (
                    f"'{listener}' ignores '{role}': it replies alike whatever "
                    f"'{role}' says, and {self._standstill()}. Show them how to work together "
                    "with supervised.steps, or raise algorithm.group_size."
                )
        return None

    def _ties(self) -> str | None:
        def ties(role: str) -> bool:
            # A few untied groups may be enough to start on, so a run gets time to use them.
            tag = f"role/{role}/tied_groups"
            is_tied = self._recent(tag).low > 0.98 or self._recent(tag, windows=3).low > 0.9
            if not (is_tied and self._recent(f"role/{role}/group_size").mean > 1):
                return False
            # A team that has learned to solve most problems may have reached the task's limit.
            has_converged = self._has_gained(role) and self._recent(SUCCESS).high > 0.5
            return self._is_stuck(role) and not has_converged

        roles = list(filter(ties, self._roles))
        if not roles:
            return None
        share = fmean(self._recent(f"role/{role}/tied_groups").mean for role in roles)
        advice = (
            "Raise algorithm.group_size, begin with supervised.steps, or change the problems' difficulty."
        )
        if self._config.algorithm.lookahead in ("none", "round"):
            advice = f"If the reward comes later, set algorithm.lookahead=episode. {advice}"
        return (
            f"In {share:.0%} of the groups of {_names(roles)} all replies earn the same, which "
            f"teaches nothing, and {self._standstill()}. {advice}"
        )

    def _no_advantage(self) -> str | None:
        def gets_none(role: str) -> bool:
            rows = self._rows[-self._window :]
            if any(_values(rows, f"role/{role}/with_signal")):
                return False
            untied = [share for share in _values(rows, f"role/{role}/tied_groups") if share < 1]
            if len(untied) >= FEW_STEPS:
                return fmean(_values(rows, SUCCESS) or [0]) < SOLVED
            return self._recent(f"role/{role}/group_size").mean == 1 and self._is_stuck(role)

        roles = list(filter(gets_none, self._roles))
        if not roles:
            return None
        settings = self._config.algorithm
        advice = "Choose an algorithm.name that uses these rewards, or raise algorithm.group_size."
        if settings.advantage:
            advice = f"Check what algorithm.advantage={settings.advantage} returns."
        return (
            f"The estimator gives no reply of {_names(roles)} an advantage, so nothing is "
            f"learned from them, and tied groups are not the cause. {advice}"
        )

    def _skipped_updates(self) -> str | None:
        tags = [tag for tag in self._rows[-1] if tag.endswith("/skipped_updates")]
        policies = [tag.split("/")[1] for tag in tags if self._recent(tag).low > 0.5]
        if not policies:
            return None
        return (
            f"algorithm.max_update_kl skipped most updates of {_names(policies)} in the last "
            f"{self._window} steps. Lower train.lr, or raise the limit."
        )

    def _degenerate(self, role: str) -> str | None:
        share = self._recent(f"role/{role}/degenerate")
        entropy = f"role/{role}/entropy"
        if share.low > 0.5:
            what = f"{share.mean:.0%} are empty or repeat themselves"
        elif self._recent(entropy).low > self._at_first(entropy) + 2:
            before, now = self._at_first(entropy), self._recent(entropy).mean
            what = f"their entropy has risen from {before:.1f} to {now:.1f}, as in gibberish"
        else:
            return None
        if not (self._is_game or self._is_stuck(role)):
            return None
        return (
            f"The replies of '{role}' have degenerated: {what}. Lower train.lr, "
            "sampling.temperature or any algorithm.entropy_bonus, or set algorithm.kl."
        )

    def _cut_off(self, role: str) -> str | None:
        if self._config.sampling.ignore_eos:
            return None
        tag, rows = f"role/{role}/cut_off", self._rows[-FEW_STEPS:]
        is_long = fmean(_values(rows, f"role/{role}/reply_length") or [0]) > SHORT_REPLY
        may_matter = is_long or not self._has_succeeded
        if may_matter and self._recent(tag).low > 0.5 and self._is_stuck(role):
            return cut_off_warning(role, self._recent(tag).mean)
        # Long replies that never end and earn nothing are costly, and need no window to tell.
        shares = [share for share in _values(rows, tag) if share > 0.9]
        earns = any(_values(rows, SUCCESS) + _values(rows, f"role/{role}/team_reward"))
        if len(shares) == FEW_STEPS and is_long and not earns:
            return cut_off_warning(role, fmean(shares))
        return None

    # What the findings rest on

    def _recent(self, tag: str, windows: int = 1) -> _Estimate:
        steps = windows * self._window
        if len(self._rows) < steps:
            return _Estimate()
        return _estimate(_values(self._rows[-steps:], tag))

    def _has_one_reply(self, role: str) -> bool:
        return self._recent(f"role/{role}/sameness").low > 0.8

    def _at_first(self, tag: str) -> float:
        return fmean(_values(self._rows[:FEW_STEPS], tag) or [math.nan])

    def _is_absent(self, dependence: str) -> bool:
        """Whether a dependence is surely small, and may well be 0."""
        recent = self._recent(dependence)
        return recent.low <= _ROUNDING and recent.high < 0.15

    def _was_present(self, dependence: str) -> bool:
        """Whether a dependence was surely large in some earlier steps."""
        values = _values(self._rows, dependence)
        size = WINDOW // 2
        stretches = (values[start : start + size] for start in range(0, len(values), size))
        return any(_estimate(stretch).low > 0.3 for stretch in stretches)

    def _is_stuck(self, role: str) -> bool:
        """Whether the team does badly, and is not on its way up."""
        if len(self._rows) < self._window:
            return False
        if self._is_game:  # neither draws nor losses are a fault
            forfeits = [tag for tag in self._rows[-1] if tag.endswith("/forfeit_rate")]
            return any(self._recent(tag).low > 0.5 for tag in forfeits)
        rows = self._rows[-2 * self._window :]
        half = len(rows) // 2
        if _is_better(role, rows[half:], rows[:half]):
            return False
        if self._has_succeeded:
            return self._recent(SUCCESS).high < SOLVED
        return not self._has_gained(role)  # some environments only pay rewards

    def _has_gained(self, role: str) -> bool:
        return _is_better(role, self._rows[-self._window :], self._rows[:FEW_STEPS])

    def _has_never_learned(self, role: str) -> bool:
        """Whether two windows' worth of steps with something to learn from have brought nothing."""
        tied, size = f"role/{role}/tied_groups", f"role/{role}/group_size"
        lessons = [row for row in self._rows if row.get(tied, 1) < 1 or row.get(size) == 1]
        return len(lessons) >= 2 * self._window and not self._has_gained(role)

    def _standstill(self) -> str:
        if self._is_game:
            return "most plays are forfeited"
        if self._has_succeeded:
            return f"success has stayed near {self._recent(SUCCESS).mean:.0%} for {self._window} steps"
        return "the reward is no higher than at the start"


def _is_better(role: str, later: Sequence[Row], earlier: Sequence[Row]) -> bool:
    """Whether success or a reward of `role` seems to have risen. In doubt a run is not warned."""
    for tag in (SUCCESS, f"role/{role}/team_reward", f"role/{role}/local_reward"):
        before = fmean(_values(earlier, tag) or [math.nan])
        if _estimate(_values(later, tag), standard_errors=2).low > before + _ROUNDING:
            return True
    return False


def cut_off_warning(role: str, share: float) -> str:
    return (
        f"{share:.0%} of the replies of '{role}' were cut off at the length limit. "
        f"Raise roles.{role}.max_new_tokens or a program's max_tokens, "
        f"or turn thinking off with roles.{role}.chat_template_args.enable_thinking=false."
    )


def _names(names: Iterable[str]) -> str:
    return " and ".join(f"'{name}'" for name in names)
