"""Samples a reply from a list of allowed ones, with any sampler.

The choices form a prefix tree of tokens. Where it branches, the model draws among the tokens that go on, with
their probabilities scaled to add up to 1. All other tokens are given, and cost nothing.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from marl_llm.types import Completion, Request, Sampler
from marl_llm.utils.seeding import derive_seed

Ids = tuple[int, ...]
Choices = Mapping[Ids, str]  # each one's tokens, of which none begins another's


def allowed_after(choices: Choices, prefix: Ids) -> Ids:
    """Returns the tokens with which some choice goes on after `prefix`; none at the end of a choice."""
    place = len(prefix)
    return tuple(sorted({ids[place] for ids in choices if ids[:place] == prefix and len(ids) > place}))


async def sample_choices(sampler: Sampler, request: Request, choices: Choices) -> list[Completion]:
    """Returns one of `choices` for each seed of `request`."""
    replies: dict[int, Completion] = {}

    async def go_on(numbers: list[int], so_far: Completion) -> None:
        while len(allowed := allowed_after(choices, so_far.token_ids)) == 1:
            so_far = _with(so_far, allowed[0], 0.0, allowed)
        if not allowed:
            replies.update(dict.fromkeys(numbers, replace(so_far, text=choices[so_far.token_ids])))
            return
        seeds = tuple(derive_seed(request.seeds[number], len(so_far.token_ids)) for number in numbers)
        prompt = request.prompt_ids + so_far.token_ids
        one = replace(request, prompt_ids=prompt, seeds=seeds, max_new_tokens=1, stop=(), allowed=allowed)
        branches: dict[Completion, list[int]] = {}
        for number, piece in zip(numbers, await sampler.sample(one), strict=True):
            longer = _with(so_far, piece.token_ids[0], piece.logprobs[0], allowed)
            oldest = so_far.version if any(so_far.loss_mask) else piece.version
            branches.setdefault(replace(longer, version=oldest), []).append(number)
        await asyncio.gather(*(go_on(own, reply) for reply, own in branches.items()))

    await go_on(list(range(len(request.seeds))), Completion((), (), "", "eos", 0))
    return [replies[number] for number in range(len(request.seeds))]


def named_choice(text: str, choices: Sequence[str]) -> str | None:
    """Returns the one of `choices` that free `text` is, or else the only one that it names."""
    same = [choice for choice in choices if choice.strip().casefold() == text.strip().casefold()]
    named = [each for each in choices if re.search(rf"(?<!\w){re.escape(each)}(?!\w)", text, re.IGNORECASE)]
    return text if text in choices else next((own[0] for own in (same, named) if len(own) == 1), None)


def _with(reply: Completion, token: int, logprob: float, allowed: Ids) -> Completion:
    ids, logprobs = (*reply.token_ids, token), (*reply.logprobs, logprob)
    return replace(reply, token_ids=ids, logprobs=logprobs, allowed=(*reply.allowed, allowed))
