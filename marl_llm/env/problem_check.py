"""Plays a sample of other people's problems without a model, to see that their rewards would be right.

A file or another library's task may have a layout that its environment misreads without any error. Then the
gold answer loses, junk wins, or the model is asked without the options or the picture.
"""

import asyncio
import contextlib
import logging
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from marl_llm.config.schema import EnvSettings
from marl_llm.env.game import Environment, Game, NoScript, View
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.registry import code_reference
from marl_llm.env.splits import problem_seed
from marl_llm.errors import InputError, ScoringError
from marl_llm.types import Chat, Split
from marl_llm.utils.aio import run_sync

log = logging.getLogger("marl_llm")

_JUNK = "banana"
_SAMPLE = 24  # problems of a split
_SMALL_SAMPLE = 6  # of a program's or another library's, which may be slow to begin
_FIRST_PLAYS = 3  # of them. The others are played only if one of these has a fault.
_MOST_REPLIES = 40
_SECONDS = 15  # for a round of plays. One that is not over by then shows nothing.
_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 800


class Findings(NamedTuple):
    """What a sample of problems showed."""

    examples: list[str]  # a few problems as a model gets them, each with a reply that wins
    faults: list[str]


def check_problems(environment: Environment, settings: EnvSettings, splits: Iterable[Split]) -> None:
    """Logs a few of the problems of a file or another library. Raises InputError if they have a fault."""
    if not settings.check_problems:
        return
    examples, faults = run_sync(sample_problems(environment, settings.id, settings.args, splits))
    for example in examples:
        log.info("%s", example)
    if faults:
        raise InputError(f"{faults[0]} If that is meant, set env.check_problems=false.")


async def sample_problems(
    environment: Environment, id: str, args: Mapping[str, Any], splits: Iterable[Split]
) -> Findings:
    """Plays some problems of each split with gold and with junk replies. Generated ones are not checked."""
    findings = Findings([], [])
    is_outside = _wraps_library(id)
    for split in splits:
        if is_outside and findings.examples:
            break  # a library's generator is the same for every split
        count = environment.problem_count(split)
        if count is None:
            count = _SAMPLE if is_outside or "problems" in args else 0
        most = _SMALL_SAMPLE if is_outside or environment.spec.is_program else _SAMPLE
        seeds = [problem_seed(split, 0, index) for index in range(min(count, most))]
        problems = await _begin_all(environment, seeds, split, is_outside)
        # Those whose first prompts lack something come first: a later prompt may still show it.
        problems.sort(key=lambda problem: not problem.unshown())
        await _play_all(problems[:_FIRST_PLAYS])
        if any(problem.faults() for problem in problems[:_FIRST_PLAYS]):
            await _play_all(problems[_FIRST_PLAYS:])
        findings.faults.extend(_common_faults(problems))
        if not findings.examples:
            findings.examples.extend(problem.example() for problem in problems[:_EXAMPLES])
    return findings


@dataclass
class _Play:
    """One episode, as far as it got."""

    views: list[View]
    replies: list[str] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        return not self.views[-1].prompts

    @property
    def is_telling(self) -> bool:
        """Whether its outcome says anything of the grader. In a game, or among choices, junk may win."""
        is_open = not any(view.choices or view.own_payoffs for view in self.views)
        returns = self.returns().values()
        is_forfeit = min(returns, default=0) < 0 <= max(returns, default=0)
        return self.is_over and is_open and not is_forfeit

    @property
    def success(self) -> bool:
        return self.views[-1].success

    @property
    def reward(self) -> float:
        return sum(self.returns().values())

    def has_seen_all(self, agents: Sequence[str]) -> bool:
        """Whether a better play would be shown no more: every agent was asked, and none was offered tools."""
        asked = {agent for view in self.views for agent in view.prompts}
        prompts = [prompt for view in self.views for prompt in view.prompts.values()]
        has_tools = any(Chat.of(prompt).tools for prompt in prompts)
        return self.is_over and asked >= set(agents) and not has_tools

    def returns(self) -> dict[str, float]:
        returns: dict[str, float] = {}
        for view in self.views:
            for agent, reward in view.rewards.items():
                returns[agent] = returns.get(agent, 0.0) + reward.total()
        return returns

    async def run(self, game: Game, reply: str | None) -> None:
        """Gives `reply` until the episode ends, or for None the environment's scripted replies."""
        try:
            while game.view.prompts and len(self.replies) < _MOST_REPLIES:
                choices = game.view.choices.get(next(iter(game.view.prompts)))
                if reply is None:
                    self.replies.append((await game.step(None)).view.scripted or "")
                else:
                    self.replies.append(choices[0] if choices else reply)
                game = await game.step(self.replies[-1])
                self.views.append(game.view)
        except (NoScript, Failure, ScoringError):  # the run counts the last two
            return


class _Problem:
    """A sampled problem, with its play of gold replies and its play of junk."""

    def __init__(self, game: Game, name: str, environment: Environment) -> None:
        origin = game.view.origin
        self.game = game
        self.name = origin.place if origin else name
        self.material = origin and origin.material
        self.environment = environment
        self.gold = _Play([game.view])
        self.junk = _Play([game.view])

    def gold_wins(self) -> bool:
        # An environment need not set `success`.
        return self.gold.success or (self.junk.is_over and self.gold.reward > self.junk.reward)

    def faults(self) -> dict[str, str]:
        """By its kind, a description of each fault that the plays have shown."""
        gold, junk = self.gold, self.junk
        faults: dict[str, str] = {}
        if gold.is_over or junk.has_seen_all(self.environment.agents):
            faults |= self.unshown()
        if self.environment.spec.is_program:  # which has no gold reply to compare junk with
            return faults
        if gold.is_telling and junk.is_over and not self.gold_wins():
            faults["gold"] = (
                f"the gold answer loses in the reply {gold.replies[-1]!r:.120}, so right replies would too. "
                "Check that the answer or the reference is read from the right column, and suits this grader"
            )
        if junk.is_telling and junk.success and not (gold.is_over and gold.reward > junk.reward):
            faults["junk"] = (
                f"the reply '{_JUNK}' succeeds, so any reply may. Check the answers and the grader"
            )
        return faults

    def unshown(self) -> dict[str, str]:
        """By its kind, a description of the row's options or pictures that no prompt so far holds."""
        views = self.gold.views + self.junk.views
        prompts = [prompt for view in views for prompt in view.prompts.values()]
        choices = [choice for view in views for listed in view.choices.values() for choice in listed]
        text = "\n".join([*(text for prompt in prompts for text in Chat.of(prompt).texts), *choices])
        has_pictures = any(Chat.of(prompt).pictures for prompt in prompts)
        drop = "or drop the column: {path: FILE, ignore: [COLUMN]}"
        found = {}
        pictures = [what for what, options in self.material or () if options is None]
        if pictures and not has_pictures:
            found["picture"] = (
                f"no prompt shows {pictures[0]}. In workflow and math, give "
                f"fields: {{images: COLUMN}}; {drop}"
            )
        # One set is enough: a row may also hold its options in an earlier wording or another language.
        sets = {what: options for what, options in self.material or () if options}
        if sets and not any(_shows(text, options, has_pictures) for options in sets.values()):
            found["options"] = (
                f"no prompt shows {next(iter(sets))}. In a built-in environment, give "
                f"fields: {{choices: COLUMN}} or {{option_a: COLUMN, option_b: COLUMN, ...}}; {drop}"
            )
        return found

    def example(self) -> str:
        agent, prompt = next(iter(self.game.view.prompts.items()))
        lines = [f"{self.name}, as '{agent}' gets it:", _excerpt("\n".join(Chat.of(prompt).texts))]
        if self.gold.is_over and self.gold_wins():
            replies = dict.fromkeys([self.gold.replies[0], self.gold.replies[-1]])
            lines += ["A reply that wins:", _excerpt("\n...\n".join(replies))]
        return "\n".join(lines)


def _wraps_library(id: str) -> bool:
    """Whether `id` names one of our adapters of another library's tasks."""
    return code_reference(id).startswith("marl_llm_envs.outside.")


async def _begin_all(
    environment: Environment, seeds: Sequence[int], split: Split, is_outside: bool
) -> list[_Problem]:
    """The problems that begin. Empty if the first is neither a table's row nor another library's."""

    async def begin(seed: int) -> _Problem | None:
        try:
            game = await environment.begin(seed, split)
        except Failure:
            return None  # the run counts it
        problem = _Problem(game, f"The {split} problem with seed {seed}", environment)
        # All that can be checked of a program is that it shows options and pictures.
        is_checked = (
            problem.material if environment.spec.is_program else is_outside or problem.material is not None
        )
        return problem if game.view.prompts and is_checked else None

    if not seeds:
        return []
    first = await begin(seeds[0])
    return [first, *filter(None, await asyncio.gather(*map(begin, seeds[1:])))] if first else []


async def _play_all(problems: Sequence[_Problem]) -> None:
    plays = [problem.gold.run(problem.game, None) for problem in problems]
    plays += [problem.junk.run(problem.game, _JUNK) for problem in problems]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*plays), _SECONDS)


def _common_faults(problems: Sequence[_Problem]) -> list[str]:
    """Describes the faults that most played problems have. A few wrong rows are in every large file."""
    played = [problem for problem in problems if problem.gold.is_over or problem.junk.is_over]
    found = [(problem, problem.faults()) for problem in played]
    counts = Counter(kind for _, faults in found for kind in faults)
    # Only some rows may have options, and only some a reference.
    among = {
        "gold": sum(problem.gold.is_over for problem in played),
        "junk": len(played),
        "options": sum(any(options for _, options in problem.material or ()) for problem in played),
        "picture": 0,  # one is enough
    }
    messages = []
    for kind, count in counts.items():
        if 2 * count > among[kind]:
            problem, faults = next(pair for pair in found if kind in pair[1])
            messages.append(
                f"{problem.name}: {faults[kind]}. That holds for {count} of {len(played)} sampled problems."
            )
    return messages


def _shows(prompt: str, options: Sequence[str], has_pictures: bool) -> bool:
    """Whether over half of the `options` are in `prompt`, however they are labelled or spaced."""
    if has_pictures and (_are_letters(options) or all("<image" in option for option in options)):
        return True  # they are printed in a picture, or are pictures
    if _are_letters(options):
        return all(
            re.search(rf"(?<![A-Za-z]){letter}(?![A-Za-z])", prompt, re.IGNORECASE) for letter in options
        )
    shown = _words(prompt)
    wanted = [words for words in map(_words, options) if words.strip()]
    # A number must stand alone, while Chinese and Japanese words have no spaces around them.
    missing = [words for words in wanted if (words if words.isascii() else words.strip()) not in shown]
    return 2 * len(missing) < len(wanted) or not wanted


def _are_letters(options: Sequence[str]) -> bool:
    return all(re.fullmatch("[A-Za-z]", option) for option in options)


def _words(text: str) -> str:
    """The words and numbers of `text` with a space on each side, less single letters, which label options."""
    words = re.findall(r"\d+|[a-z]{2,}|[^\W\da-z_]+", text.casefold())
    return f" {' '.join(words)} "


def _excerpt(text: str) -> str:
    """`text` indented, and without its middle if it is long."""
    if len(text) > _EXAMPLE_CHARACTERS:
        half = _EXAMPLE_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return textwrap.indent(text, "    ")
