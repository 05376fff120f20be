"""Plays a sample of other people's problems without a model, to see that rewards would be right.

A file or another library's task may have a layout that its environment misreads without any error.
Then the gold answer loses, junk wins, or the model is asked without the options or the picture.
"""

import asyncio
import contextlib
import logging
import random
import re
import textwrap
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from marl_llm.config.schema import EnvSettings
from marl_llm.env.formats import example_of
from marl_llm.env.game import Environment, Game, NoScript, View, ask_script, due_choices, due_format
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.registry import code_reference
from marl_llm.errors import InputError, ScoringError
from marl_llm.types import Chat, Split
from marl_llm.utils.aio import run_sync
from marl_llm.utils.seeding import problem_seed

log = logging.getLogger("marl_llm")
Player = Callable[[Game], Awaitable[str]]

_JUNK = "banana"
_SAMPLE = 24  # problems of a split
_SMALL_SAMPLE = 6  # of a program's or another library's, which may be slow to begin
_FIRST_PLAYS = 3  # of them. The others are played only if one of these has a fault.
_MOST_REPLIES = 40
_SECONDS = 15  # for a round of plays. One that is not over by then shows nothing.
_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 800


class ProblemSample(NamedTuple):
    """What a sample of problems showed."""

    examples: list[str]  # a few problems as a model gets them, each with a reply that wins
    faults: list[str]


def check_problems(environment: Environment, settings: EnvSettings, splits: Iterable[Split]) -> None:
    """Logs a few problems of a file or another library. Raises InputError for a fault in them."""
    if not settings.check_problems:
        return
    examples, faults = run_sync(sample_problems(environment, settings.id, settings.args, splits))
    for example in examples:
        log.info("%s", example)
    if faults:
        raise InputError(f"{faults[0]} If that is meant, set env.check_problems=false.")


async def sample_problems(
    environment: Environment, id: str, args: Mapping[str, Any], splits: Iterable[Split]
) -> ProblemSample:
    """Plays some problems of each split with gold and with junk replies, unless generated."""
    sample = ProblemSample([], [])
    is_outside = _wraps_library(id)
    for split in splits:
        if is_outside and sample.examples:
            break  # a library's generator is the same for every split
        count = environment.problem_count(split)
        if count is None:
            count = _SAMPLE if is_outside or "problems" in args else 0
        most = _SMALL_SAMPLE if is_outside or environment.spec.is_program else _SAMPLE
        seeds = [problem_seed(split, 0, index) for index in range(min(count, most))]
        problems = await _begin_all(environment, seeds, split, is_outside)
        # Those whose first prompts lack something come first: a later prompt may still show it.
        problems.sort(key=lambda problem: not problem.missing_material())
        await _play_all(problems[:_FIRST_PLAYS])
        if any(problem.faults() for problem in problems[:_FIRST_PLAYS]):
            await _play_all(problems[_FIRST_PLAYS:])
        sample.faults.extend(_common_faults(problems))
        if not sample.examples:
            sample.examples.extend(problem.example() for problem in problems[:_EXAMPLES])
    return sample


@dataclass
class Playthrough:
    """One episode that is played without a model, as far as it got."""

    views: list[View]  # before the first reply, and after each
    replies: list[str] = field(default_factory=list)

    async def run(self, game: Game, player: Player, max_replies: int) -> None:
        while game.view.prompts and len(self.replies) < max_replies:
            reply = await player(game)
            game = await game.step(reply)
            self.replies.append(reply)
            self.views.append(game.view)

    @property
    def is_over(self) -> bool:
        return not self.views[-1].prompts

    @property
    def success(self) -> bool:
        return self.views[-1].success

    @property
    def is_restricted(self) -> bool:
        """Whether some reply had choices or a format, so that no junk could be played."""
        return any(view.choices or view.formats for view in self.views)

    @property
    def is_forfeit(self) -> bool:
        """Whether some agents lost and others did not, as when a bad reply hands a game over."""
        returns = self.returns().values()
        return min(returns, default=0) < 0 <= max(returns, default=0)

    def returns(self) -> dict[str, float]:
        """Returns the sum of each agent's team and local rewards."""
        returns: dict[str, float] = {}
        for view in self.views:
            for agent, reward in view.rewards.items():
                returns[agent] = returns.get(agent, 0.0) + reward.total()
        return returns

    @property
    def tests_the_grader(self) -> bool:
        """Whether its outcome says anything. In a game, or under a format, junk may fairly win."""
        is_game = self.is_forfeit or any(view.own_payoffs for view in self.views)
        return self.is_over and not (is_game or self.is_restricted)

    @property
    def reward(self) -> float:
        return sum(self.returns().values())

    def has_seen_all(self, agents: Sequence[str]) -> bool:
        """Whether a better play would see no more: all agents were asked, and none had tools."""
        asked = {agent for view in self.views for agent in view.prompts}
        has_tools = any(chat.tools for chat in self.chats())
        return self.is_over and asked >= set(agents) and not has_tools

    def chats(self) -> list[Chat]:
        return [Chat.of(prompt) for view in self.views for prompt in view.prompts.values()]


async def _junk(game: Game) -> str:
    if format := due_format(game.view):
        with contextlib.suppress(ValueError):  # the role's client says why, if it must enforce it
            return example_of(format, random.Random(0))
    choices = due_choices(game.view)
    return choices[0] if choices else _JUNK


class _Problem:
    """A sampled problem, with its play of gold replies and its play of junk."""

    def __init__(self, game: Game, name: str, environment: Environment) -> None:
        origin = game.view.origin
        self.game = game
        self.name = origin.place if origin else name
        self.material = origin.material if origin else None
        self.has_options = any(options for _, options in self.material or ())
        self.environment = environment
        self.gold = Playthrough([game.view])
        self.junk = Playthrough([game.view])

    def gold_wins(self) -> bool:
        # An environment need not set `success`.
        return self.gold.success or (self.junk.is_over and self.gold.reward > self.junk.reward)

    def faults(self) -> dict[str, str]:
        """By its kind, a description of each fault that the plays have shown."""
        gold, junk = self.gold, self.junk
        faults: dict[str, str] = {}
        if gold.is_over or junk.has_seen_all(self.environment.agents):
            faults |= self.missing_material()
        if self.environment.spec.is_program:  # which has no gold reply to compare junk with
            return faults
        if gold.tests_the_grader and junk.is_over and not self.gold_wins():
            faults["gold"] = (
                f"the gold answer loses in the reply {gold.replies[-1]!r:.120}, so right replies "
                "would too. Check that the answer or the reference is read from the right column, "
                "and suits this grader"
            )
        gold_earns_more = gold.is_over and gold.reward > junk.reward
        if junk.tests_the_grader and junk.success and not gold_earns_more:
            fault = f"the reply '{_JUNK}' succeeds, so any reply may"
            faults["junk"] = f"{fault}. Check the answers and the grader"
        return faults

    def missing_material(self) -> dict[str, str]:
        """By its kind, a description of the row's options or pictures that no prompt has held."""
        chats = self.gold.chats() + self.junk.chats()
        shown = [text for chat in chats for text in chat.texts]
        for view in self.gold.views + self.junk.views:
            shown += [choice for choices in view.choices.values() for choice in choices]
        text = "\n".join(shown)
        has_pictures = any(chat.pictures for chat in chats)
        drop = "or drop the column: {path: FILE, ignore: [COLUMN]}"
        missing = {}
        picture_columns = [column for column, options in self.material or () if options is None]
        if picture_columns and not has_pictures:
            missing["picture"] = (
                f"no prompt shows {picture_columns[0]}. In workflow and math, give "
                f"fields: {{images: COLUMN}}; {drop}"
            )
        # One set is enough: a row may also hold its options in another wording or language.
        sets = {column: options for column, options in self.material or () if options}
        if sets and not any(_shows(text, options, has_pictures) for options in sets.values()):
            missing["options"] = (
                f"no prompt shows {next(iter(sets))}. In a built-in environment, give fields: "
                f"{{choices: COLUMN}} or {{option_a: COLUMN, option_b: COLUMN, ...}}; {drop}"
            )
        return missing

    def example(self) -> str:
        agent, prompt = next(iter(self.game.view.prompts.items()))
        text = "\n".join(Chat.of(prompt).texts)
        lines = [f"{self.name}, as '{agent}' gets it:", _excerpt(text)]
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
    """Returns the problems that begin; none unless the first is a table's row or a library's."""

    async def begin(seed: int) -> _Problem | None:
        try:
            game = await environment.begin(seed, split)
        except Failure:
            return None  # the run counts it
        problem = _Problem(game, f"The {split} problem with seed {seed}", environment)
        if environment.spec.is_program:  # all that can be checked is that it shows the material
            is_checked = bool(problem.material)
        else:
            is_checked = is_outside or problem.material is not None
        return problem if game.view.prompts and is_checked else None

    if not seeds:
        return []
    first = await begin(seeds[0])
    if first is None:
        return []
    others = await asyncio.gather(*map(begin, seeds[1:]))
    return [first, *filter(None, others)]


async def _play_all(problems: Sequence[_Problem]) -> None:
    async def run(play: Playthrough, game: Game, player: Player) -> None:
        with contextlib.suppress(NoScript, Failure, ScoringError):  # the run counts the last two
            await play.run(game, player, _MOST_REPLIES)

    plays = [run(problem.gold, problem.game, ask_script) for problem in problems]
    plays += [run(problem.junk, problem.game, _junk) for problem in problems]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*plays), _SECONDS)


def _common_faults(problems: Sequence[_Problem]) -> list[str]:
    """Describes the faults that most played problems have. Every large file has a few bad rows."""
    played = [problem for problem in problems if problem.gold.is_over or problem.junk.is_over]
    faults_of = {problem: problem.faults() for problem in played}
    counts = Counter(kind for faults in faults_of.values() for kind in faults)
    # How many problems could have each fault: only some have options, or a reference.
    could_have = {
        "gold": len([problem for problem in played if problem.gold.is_over]),
        "junk": len(played),
        "options": len([problem for problem in played if problem.has_options]),
        "picture": 0,  # one is enough
    }
    messages = []
    for kind, count in counts.items():
        if 2 * count > could_have[kind]:
            first = next(problem for problem in played if kind in faults_of[problem])
            share = f"That holds for {count} of {len(played)} sampled problems."
            messages.append(f"{first.name}: {faults_of[first][kind]}. {share}")
    return messages


def _shows(prompt: str, options: Sequence[str], has_pictures: bool) -> bool:
    """Whether over half of the `options` are in `prompt`, however they are labelled or spaced."""
    if has_pictures and (_are_letters(options) or all("<image" in option for option in options)):
        return True  # they are printed in a picture, or are pictures
    if _are_letters(options):
        patterns = [rf"(?<![A-Za-z]){letter}(?![A-Za-z])" for letter in options]
        return all(re.search(pattern, prompt, re.IGNORECASE) for pattern in patterns)
    shown = _words(prompt)
    wanted = [words for words in map(_words, options) if words.strip()]
    # A number must stand alone, while Chinese and Japanese words have no spaces around them.
    wanted = [words if words.isascii() else words.strip() for words in wanted]
    missing = [words for words in wanted if words not in shown]
    return 2 * len(missing) < len(wanted) or not wanted


def _are_letters(options: Sequence[str]) -> bool:
    return all(re.fullmatch("[A-Za-z]", option) for option in options)


def _words(text: str) -> str:
    """Returns the words and numbers of `text` between spaces. Single letters only label options."""
    words = re.findall(r"\d+|[a-z]{2,}|[^\W\da-z_]+", text.casefold())
    return f" {' '.join(words)} "


def _excerpt(text: str) -> str:
    """`text` indented, and without its middle if it is long."""
    if len(text) > _EXAMPLE_CHARACTERS:
        half = _EXAMPLE_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return textwrap.indent(text, "    ")
