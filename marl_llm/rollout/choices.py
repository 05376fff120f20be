"""Samples a reply from a list of allowed ones, with any sampler.

The choices form a prefix tree of tokens. Where it branches, the model draws among the tokens that
go on, with their probabilities scaled to add up to 1. All other tokens are given, and cost nothing.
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
    """Returns the tokens with which some choice goes on after `prefix`; none after a whole one."""
    place = len(prefix)
    longer = (ids for ids in choices if ids[:place] == prefix and len(ids) > place)
    return tuple(sorted({ids[place] for ids in longer}))


async def sample_choices(sampler: Sampler, request: Request, choices: Choices) -> list[Completion]:
    """Returns one of `choices` for each seed of `request`."""
    replies: dict[int, Completion] = {}  # by the number of the seed
    params = replace(request.params, stop=())

    async def finish(numbers: list[int], so_far: Completion) -> None:
        """Completes the replies with these `numbers`, which all begin with `so_far`."""
        allowed = allowed_after(choices, so_far.token_ids)
        while len(allowed) == 1:
            so_far = _with_token(so_far, allowed[0], 0.0, allowed)
            allowed = allowed_after(choices, so_far.token_ids)
        if not allowed:
            replies.update(dict.fromkeys(numbers, replace(so_far, text=choices[so_far.token_ids])))
            return

        place = len(so_far.token_ids)
        one_token = replace(
            request,
            prompt_ids=request.prompt_ids + so_far.token_ids,
            seeds=tuple(derive_seed(request.seeds[number], place) for number in numbers),
            max_new_tokens=1,
            params=params,
            allowed=allowed,
        )
        branches: dict[Completion, list[int]] = {}
        for number, piece in zip(numbers, await sampler.sample(one_token), strict=True):
            longer = _with_token(so_far, piece.token_ids[0], piece.logprobs[0], allowed)
            oldest = so_far.version if any(so_far.loss_mask) else piece.version
            branches.setdefault(replace(longer, version=oldest), []).append(number)
        await asyncio.gather(*(finish(sharing, reply) for reply, sharing in branches.items()))

    numbers = list(range(len(request.seeds)))
    await finish(numbers, Completion((), (), "", "eos", 0))
    return [replies[number] for number in numbers]


def named_choice(text: str, choices: Sequence[str]) -> str | None:
    """Returns the one of `choices` that free `text` is, or else the only one that it names."""
    if text in choices:
        return text
    folded = text.strip().casefold()
    equal = [choice for choice in choices if choice.strip().casefold() == folded]
    if len(equal) == 1:
        return equal[0]
    named = [choice for choice in choices if _has_word(text, choice)]
    return named[0] if len(named) == 1 else None


def _has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE))


def _with_token(reply: Completion, token: int, logprob: float, allowed: Ids) -> Completion:
    ids, logprobs = (*reply.token_ids, token), (*reply.logprobs, logprob)
    return replace(reply, token_ids=ids, logprobs=logprobs, allowed=(*reply.allowed, allowed))
