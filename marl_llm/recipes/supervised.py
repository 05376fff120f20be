"""A warm start: the first steps play nothing, and imitate demonstrations."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from marl_llm.config.schema import SupervisedSettings
from marl_llm.env.game import opens_thinking
from marl_llm.errors import InputError
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.runs.folder import RunFolder
from marl_llm.training.recipe import (
    Demonstration,
    Recipe,
    RecipeContext,
    RecipeResult,
    Script,
    Step,
    examples_in,
)
from marl_llm.types import Episode, SftBatch
from marl_llm.utils.seeding import derive_seed

_REPLAY_TRIES = 20  # recorded episodes that are tried before a run is refused as a source
_TOKEN_COLUMNS = ("prompt_ids", "reply_ids", "logprobs")


class Said(NamedTuple):
    """The text of one reply in a run's rollouts.

    Chain-of-Agents seeds a draw with its `repr`, so renaming it or a field changes a run's result.
    """

    role: str
    pieces: tuple[str, ...]  # between which the environment spliced text in
    calls: tuple[tuple[str, str], ...] = ()  # tools and their arguments


class Transcript(NamedTuple):
    """The replies of one trajectory, with its problem's seed and its outcome."""

    seed: int
    success: bool
    replies: tuple[Said, ...]


class Supervised(Recipe):
    """Supervised fine-tuning in the first steps: on a script, another run's episodes, or chats."""

    is_warm_start = True
    changes_problems = False  # a step has either none of its problems, or all as they are

    def __init__(self, context: RecipeContext, settings: SupervisedSettings) -> None:
        super().__init__(context, settings)
        self._roles = context.roles("supervised", settings.roles)
        self._chats: list[Demonstration] = []
        self._transcripts: list[Transcript] = []
        if settings.source == "scripted":
            context.require_script("supervised.source")
        elif RunFolder(Path(settings.source)).exists:
            self._transcripts = self._read_run(settings.source)
        else:
            from marl_llm.recipes.chat_files import read_chats

            clients = {role: context.clients[role] for role in sorted(self._roles)}
            self._chats = read_chats(settings.source, clients, settings.observation_tags)

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        return replace(request, problems=[]) if step.number <= self.settings.steps else request

    def after_update(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        settings = self.settings
        if step.number > settings.steps:
            return RecipeResult()
        numbers = range((step.number - 1) * settings.batch, step.number * settings.batch)
        shown = [replies for replies in map(self._demonstration, numbers) if replies]
        examples = [example for replies in shown for example in examples_in(replies, self._roles)]
        sft = SftBatch(examples)
        metrics = step.learners.sft_step(sft, settings.lr)
        return RecipeResult(
            metrics | {"supervised/demonstrations": len(shown)},
            tokens=sft.tokens,
            first_prompts=[replies[0].prompt.text for replies in shown],
            chats=[replies[-1].prompt.text for replies in shown] if self._chats else [],
        )

    def select_transcripts(self, transcripts: Iterable[Transcript]) -> Iterator[Transcript]:
        """Yields those of another run's `transcripts` to imitate."""
        return (transcript for transcript in transcripts if transcript.success)

    def script(self, transcript: Transcript) -> Script:
        """Returns a script that repeats the replies of `transcript`."""
        pieces = (piece for reply in transcript.replies for piece in reply.pieces)
        return lambda game: next(pieces, None)

    def _read_run(self, source: str) -> list[Transcript]:
        wanted = self.settings.steps * self.settings.batch
        transcripts = list(islice(self.select_transcripts(read_transcripts(source)), wanted))
        if not transcripts:
            raise InputError(
                f"supervised.source: {source} has no successful training episode worth imitating."
            )
        if not any(map(self._replayed, transcripts[:_REPLAY_TRIES])):
            raise InputError(
                f"supervised.source: the replies in {source} do not succeed on the same seeds "
                "here. Give this run that one's environment and arguments."
            )
        return transcripts

    def _replayed(self, transcript: Transcript) -> Demonstration | None:
        """Plays `transcript` again, which checks it and encodes it for this run's model."""
        return self.context.demonstrate(transcript.seed, self.script(transcript))

    def _demonstration(self, number: int) -> Demonstration | None:
        """Returns the demonstration with this `number` in the warm start; None if it fails."""
        if self._chats:
            return self._chats[self._shuffled_index(number, len(self._chats))]
        if self._transcripts:
            index = self._shuffled_index(number, len(self._transcripts))
            return self._replayed(self._transcripts[index])
        (seed,) = self.context.seeds("supervised", [number])
        return self.context.demonstrate(seed)

    def _shuffled_index(self, number: int, count: int) -> int:
        """Goes through `count` indices again and again, each time in a new order."""
        epoch, place = divmod(number, count)
        return _order(derive_seed(self.context.config.seed, "supervised", epoch), count)[place]


@lru_cache(maxsize=1)
def _order(seed: int, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def read_transcripts(run: str) -> Iterator[Transcript]:
    """Yields the distinct trajectories of a run, the newest step first."""
    from marl_llm.runs.rollouts import SCHEMA, paths_through, read_rows
    from marl_llm.runs.run import load_run

    columns = [name for name in SCHEMA.names if name not in _TOKEN_COLUMNS]
    for file in reversed(load_run(run).files().values()):
        episodes = defaultdict(list)
        for row in read_rows([file], columns, {"chosen": [True]}).to_pylist():
            episodes[row["episode"]].append(row)
        paths = [path for rows in episodes.values() for path in paths_through(rows)]
        transcripts = [
            Transcript(path[0]["seed"], path[-1]["success"], tuple(map(_said, path)))
            for path in paths
            if path[0]["turn"] == 0  # the others began after a hint, which is not recorded
        ]
        yield from dict.fromkeys(transcripts)


def _said(row: Mapping[str, Any]) -> Said:
    spans = row["spans"] or [{"source": "sampled", "text": row["reply"]}]
    pieces = ["<think>" if opens_thinking(row["prompt"]) else ""]
    for span in spans:
        if span["source"] == "tool" and len(spans) > 1:  # alone, it is an endpoint's reply
            pieces.append("")
        else:
            pieces[-1] += span["text"]
    calls = [
        (event["executor"], event["text"])
        for event in row["events"] or ()
        if event["kind"] == "call" and event["state"] == "created"
    ]
    return Said(row["role"], tuple(pieces), tuple(calls))
