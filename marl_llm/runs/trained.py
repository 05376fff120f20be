"""What a run has trained on, so that none of it counts as a validation or test problem."""

import contextlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from marl_llm.config.schema import Config
from marl_llm.config.tagged import run_and_step
from marl_llm.runs import migrate
from marl_llm.runs.checkpoints import newest_notes
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.rollouts import read_first_prompts
from marl_llm.runs.team_folder import TeamFolder
from marl_llm.types import Episode
from marl_llm.utils.files import write_atomically, writing
from marl_llm.utils.seeding import derive_seed, normalized

log = logging.getLogger("marl_llm")

# A line of `trained.jsonl` has its `step`, which is 0 for what the run's start was trained on.
# What was new in that step stands under these names:
#   questions: hashes of the normalised questions of the rows that were played
#   prompts:   hashes of the prompts that episodes and demonstrations opened with
#   unnamed:   the same, normalised, of those whose question is not known
#   states:    digests of the first states of generated problems
#   chats:     the normalised text of the chats that were imitated
_KINDS = ("questions", "prompts", "unnamed", "states", "chats")
Entry = dict[str, Any]


class HeldOut(NamedTuple):
    """An evaluation's episodes without those of trained problems."""

    episodes: list[Episode]
    trained_problems: int  # that were left out
    seen_prompts: int  # episodes that count, though they open with a prompt that was trained on


class TrainedProblems:
    """The problems that one or more runs played in training or imitated."""

    def __init__(self) -> None:
        self._known: dict[str, set[Any]] = {kind: set() for kind in _KINDS}
        self._runs: set[Path] = set()
        self._in_chats: dict[str, bool] = {}  # by question, since a search reads all chats
        self._has_warned = False
        self._has_noted = False

    @property
    def states(self) -> Set[str]:
        """The digests of the first states of the generated problems."""
        return self._known["states"]

    def as_file(self, with_text: bool) -> bytes:
        """Returns all of it as the line of step 0 of a `trained.jsonl`. Only the chats are text."""
        kinds = [kind for kind in _KINDS if self._known[kind] and (with_text or kind != "chats")]
        return _line(0, {kind: sorted(self._known[kind]) for kind in kinds}).encode()

    def add_run(self, folder: RunFolder, until: int | None = None) -> None:
        """Adds what a run or a team and its starts have trained on, up to the step `until`."""
        if folder.path.resolve() in self._runs:
            return
        self._runs.add(folder.path.resolve())
        for entry in _entries(folder):
            if until is None or entry["step"] <= until:
                self._add(entry)
        self.add_starts(folder.config())

    def add_starts(self, config: Config) -> None:
        """Adds the runs and teams that a `start_from` or a `teacher` names, if they are still there."""
        starts = [config.train.start_from]
        for role in config.roles.values():
            starts += [role.start_from, role.teacher]
        for start in filter(None, starts):
            path = Path(run_and_step(start)[0]).expanduser()
            root = path.parent.parent if path.parent.name == "adapters" else path
            for folder in (RunFolder(root), TeamFolder(root)):
                if folder.is_set_up:
                    self.add_run(folder)

    def held_out(self, episodes: Sequence[Episode], is_listed: bool, game: bool = False) -> HeldOut:
        """Leaves the trained problems out of an evaluation's `episodes`, and says so once.

        `is_listed` says that the environment has a fixed list of problems, and does not generate them.
        A `game` always opens alike, so its prompts are counted without a word.
        """
        trained = self.seeds_among(episodes, is_listed)
        kept = [episode for episode in episodes if episode.seed not in trained]
        seen = list(filter(self._has_known_prompt, kept))
        may_be_trained = not game and not all(map(self._has_new_state, seen))
        if trained or may_be_trained:
            if not self._has_warned:
                self._has_warned = True
                _warn(episodes, len(trained), len(seen), len(kept))
        elif seen and not game and not self._has_noted:
            self._has_noted = True
            log.info(
                "%d of %d evaluation episodes open with a prompt that the run trained on. They "
                "count, since their states are new: the first role sees only part of a problem.",
                *(len(seen), len(kept)),
            )
        return HeldOut(kept, len(trained), len(seen))

    def _has_known_prompt(self, episode: Episode) -> bool:
        return any(derive_seed(prompt) in self._known["prompts"] for prompt in _first_prompts([episode]))

    def _has_new_state(self, episode: Episode) -> bool:
        """Whether the first state of a generated problem shows that it was not trained on."""
        return bool(self.states and episode.first_state) and episode.first_state not in self.states

    def seeds_among(self, episodes: Sequence[Episode], is_listed: bool) -> set[int]:
        """Returns the seeds of the `episodes` whose problem was trained on. See `held_out`."""
        everything = {episode.seed for episode in episodes}
        rows = [episode for episode in episodes if episode.origin]
        if not rows:
            if not is_listed:  # a game always opens alike, and a role may see little of its problem
                return set()
            by_prompt = self._seeds_by_prompt(episodes)
            # If every prompt was trained on, the problems may differ in what comes after it.
            return set() if by_prompt == everything else by_prompt
        questions = {episode.seed: _question(episode) for episode in rows}
        known = self._known["questions"]
        played = {seed for seed, text in questions.items() if derive_seed(text) in known}
        if played == everything and not is_listed:
            return set()  # it has no test set: like a game, it always plays the same
        imitated = {seed for seed, text in questions.items() if self._is_in_a_chat(text)}
        return played | imitated | self._seeds_by_prompt(rows)

    def _is_in_a_chat(self, question: str) -> bool:
        if question not in self._in_chats:
            words = _as_chat(question)
            self._in_chats[question] = any(words in chat for chat in self._known["chats"])
        return self._in_chats[question]

    def _seeds_by_prompt(self, episodes: Sequence[Episode]) -> set[int]:
        """Compares first prompts, unless different problems share one."""
        problems = defaultdict(set)
        seeds = set()
        for episode in episodes:
            for prompt in _first_prompts([episode]):
                problems[prompt].add(_question(episode) if episode.origin else episode.seed)
                # `migrate.imitated_entry` has only the hashes of prompts as they were written.
                hashes = {derive_seed(normalized(prompt)), derive_seed(prompt)}
                if hashes & self._known["unnamed"]:
                    seeds.add(episode.seed)
        return seeds if all(len(sharing) == 1 for sharing in problems.values()) else set()

    def _add(self, entry: Entry) -> Entry:
        """Returns the part of `entry` that was not known."""
        new = {kind: sorted(set(entry.get(kind, ())) - self._known[kind]) for kind in _KINDS}
        for kind, values in new.items():
            self._known[kind].update(values)
        if new["chats"]:
            self._in_chats.clear()
        return {kind: values for kind, values in new.items() if values}


class TrainingRecord(TrainedProblems):
    """Keeps the `trained.jsonl` of a run that goes on after step `done`."""

    def __init__(self, folder: RunFolder, config: Config, done: int) -> None:
        super().__init__()
        self._path = folder.trained
        self._runs.add(folder.path.resolve())
        entries = [entry for entry in _entries(folder) if entry["step"] <= done]
        lines = [_line(entry["step"], self._add(entry)) for entry in entries]
        write_atomically(self._path, "".join(lines).encode())
        self.add_starts(config)

    def add_step(
        self, step: int, episodes: Sequence[Episode], imitated: Sequence[str], chats: Sequence[str]
    ) -> None:
        """Records a step's `episodes`, the first prompts that it `imitated`, and its `chats`."""
        played = [episode for episode in episodes if episode.decisions]
        unnamed = [*imitated, *_first_prompts(episode for episode in played if not episode.origin)]
        entry = {
            "questions": [derive_seed(_question(episode)) for episode in played if episode.origin],
            "prompts": [derive_seed(prompt) for prompt in (*imitated, *_first_prompts(played))],
            "unnamed": [derive_seed(normalized(prompt)) for prompt in unnamed],
            "states": [episode.first_state for episode in played if episode.first_state],
            "chats": [_as_chat(chat) for chat in chats],
        }
        with writing(self._path), self._path.open("a") as file:
            file.write(_line(step, self._add(entry)))


def inherit_trained(folder: RunFolder, config: Config) -> None:
    """Begins `trained.jsonl` with what the run's start trained on, whose folder may not last."""
    inherited = TrainedProblems()
    inherited.add_starts(config)
    write_atomically(folder.trained, inherited.as_file(with_text=True))


def _line(step: int, entry: Entry) -> str:
    return json.dumps({"step": step, **entry}) + "\n"


def _entries(folder: RunFolder) -> Iterator[Entry]:
    """Yields the lines of `trained.jsonl`. The rollouts give those of the steps that it lacks."""
    recorded = set()
    lines = folder.trained.read_bytes().splitlines() if folder.trained.exists() else []
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # torn by a crash, or not ours
            entry = json.loads(line)
            recorded.add(entry["step"])
            yield entry
    if imitated := migrate.imitated_entry(newest_notes(folder), folder.config):
        yield imitated
    for step, path in folder.rollouts().items():
        if step not in recorded:
            prompts = list(read_first_prompts([path]))
            yield {
                "step": step,
                "prompts": [derive_seed(prompt) for prompt in prompts],
                "unnamed": [derive_seed(normalized(prompt)) for prompt in prompts],
            }


def _as_chat(text: str) -> str:
    """Spaces at both ends let a search match only whole words."""
    return f" {normalized(text)} "


def _question(episode: Episode) -> str:
    assert episode.origin
    return normalized(episode.origin.question or episode.origin.place)


def _first_prompts(episodes: Iterable[Episode]) -> list[str]:
    return [episode.decisions[0].prompt for episode in episodes if episode.decisions]


def _warn(episodes: Sequence[Episode], trained: int, seen: int, kept: int) -> None:
    if trained:
        problems = len({episode.seed for episode in episodes})
        log.warning(
            "%d of %d %s problems were trained on or imitated, and are left out.",
            *(trained, problems, episodes[0].split),
        )
    if seen:
        log.warning(
            "%d of %d evaluation episodes open with a prompt that the run trained on. They count, "
            "since different problems can look alike to the first role. If they are the same "
            "problems, have the environment take them from load_problems or generate_problem.",
            *(seen, kept),
        )
