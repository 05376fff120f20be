"""A warm start: the first steps play nothing, and imitate demonstrations."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

from marl_llm.errors import InputError
from marl_llm.recipes.base import Recipe, RecipeResult, Step
from marl_llm.recipes.chat_files import read_chats
from marl_llm.recipes.context import RecipeContext
from marl_llm.recipes.demonstrations import Demonstration, Player, Transcript, examples_in, read_transcripts
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.runs.folder import RunFolder
from marl_llm.types import Episode, SftBatch
from marl_llm.utils.seeding import derive_seed

_PROBES = 20  # recorded episodes that are tried before a run is refused as a source


class Supervised(Recipe):
    """Supervised fine-tuning in the first steps: on scripted replies, another run's episodes, or chats."""

    def __init__(self, context: RecipeContext) -> None:
        self._context = context
        self._settings = context.config.supervised
        self._roles = context.roles("supervised", self._settings.roles)
        self._chats: list[Demonstration] = []
        self._transcripts: list[Transcript] = []
        source = self._settings.source
        if source == "scripted":
            context.require_script("supervised.source")
        elif RunFolder(Path(source)).exists:
            self._take_from_run(source)
        else:
            clients = {role: client for role, client in context.clients.items() if role in self._roles}
            self._chats = read_chats(source, clients, self._settings.observation_tags)

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        return replace(request, problems=[]) if step.number <= self._settings.steps else request

    def after_update(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        settings = self._settings
        if step.number > settings.steps:
            return RecipeResult()
        numbers = range((step.number - 1) * settings.batch, step.number * settings.batch)
        shown = [found for number in numbers if (found := self._demonstration(number))]
        sft = SftBatch([example for replies in shown for example in examples_in(replies, self._roles)])
        metrics = step.learners.sft_step(sft, settings.lr) | {"supervised/demonstrations": len(shown)}
        first_prompts = [replies[0].prompt.text for replies in shown]
        chats = [replies[-1].prompt.text for replies in shown] if self._chats else []
        return RecipeResult(metrics, tokens=sft.tokens, first_prompts=first_prompts, chats=chats)

    def select_transcripts(self, transcripts: Iterable[Transcript]) -> Iterator[Transcript]:
        """Yields those of another run's `transcripts` to imitate."""
        return (transcript for transcript in transcripts if transcript.success)

    def player(self, transcript: Transcript) -> Player:
        """Returns a player that repeats the replies of `transcript`."""
        pieces = (piece for reply in transcript.replies for piece in reply.pieces)
        return lambda game: next(pieces, None)

    def _take_from_run(self, source: str) -> None:
        wanted = self._settings.steps * self._settings.batch
        self._transcripts = list(islice(self.select_transcripts(read_transcripts(source)), wanted))
        if not self._transcripts:
            raise InputError(
                f"supervised.source: {source} has no successful training episode worth imitating."
            )
        if not any(map(self._replayed, self._transcripts[:_PROBES])):
            raise InputError(
                f"supervised.source: the replies in {source} do not succeed on the same seeds here. "
                "Give this run that one's environment and arguments."
            )

    def _replayed(self, transcript: Transcript) -> Demonstration | None:
        """Plays `transcript` again, which checks it and encodes it for this run's model."""
        return self._context.demonstrate(transcript.seed, self.player(transcript))

    def _demonstration(self, number: int) -> Demonstration | None:
        if not (count := len(self._chats or self._transcripts)):
            return self._context.demonstrate(self._context.seeds("supervised", [number])[0])
        epoch, place = divmod(number, count)
        index = _order(derive_seed(self._context.config.seed, "supervised", epoch), count)[place]
        return self._chats[index] if self._chats else self._replayed(self._transcripts[index])


@lru_cache(maxsize=1)
def _order(seed: int, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
