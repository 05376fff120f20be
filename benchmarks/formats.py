"""The cost of a sampled token under a JSON schema, as a multiple of its cost in free text.

    python benchmarks/formats.py

Each free reply has as many tokens as the same prompt's reply under the schema, so both take the same
decode steps. The times are of the processor, without the prefill, and the best of some rounds.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import replace

from machine import describe_machine

from marl_llm import load_config
from marl_llm.policies.policy import assign_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import role_client
from marl_llm.sampling.runtime import LocalRuntime
from marl_llm.types import Completion, Format, Request

ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "count": {"type": "integer"}},
    "required": ["name", "count"],
}
SCHEMA = {
    "type": "object",
    "properties": {
        "reason": {"type": "string"},
        "urgency": {"enum": ["low", "normal", "high"]},
        "items": {"type": "array", "items": ITEM, "minItems": 1},
    },
    "required": ["reason", "urgency", "items"],
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64, help="the most of a reply")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    config = load_config({"model": {"name": args.model, "device": "cpu", "dtype": "float32"}})
    team_spec = TeamSpec.load(config, assign_policies(config, ["clerk"]))
    sampler, client = LocalRuntime(team_spec).sampler, role_client(team_spec, "clerk")
    texts = [f"Write order {row} for a kitchen, as JSON." for row in range(args.rows)]

    start = time.process_time()
    prompts = [client.encode(text, Format.of(SCHEMA)) for text in texts]
    first_use = time.process_time() - start

    def timed(requests: Sequence[Request]) -> tuple[float, list[Completion]]:
        async def sample() -> list[list[Completion]]:
            return await asyncio.gather(*(client.sample(sampler, request) for request in requests))

        start = time.process_time()
        replies = [reply for (reply,) in asyncio.run(sample())]
        sampler.release()
        return time.process_time() - start, replies

    formatted = [client.request(each, (row,), max_new_tokens=args.tokens) for row, each in enumerate(prompts)]
    replies = timed(formatted)[1]
    endless = replace(client.params, ignore_eos=True)
    free = [
        replace(request, format=None, params=endless, max_new_tokens=len(reply.token_ids))
        for request, reply in zip(formatted, replies, strict=True)
    ]
    cases = {"prefill": [replace(each, max_new_tokens=1) for each in free], "free": free, "schema": formatted}
    rounds = [{name: timed(requests)[0] for name, requests in cases.items()} for _ in range(args.rounds)]
    prefill, free_seconds, schema_seconds = (min(times[name] for times in rounds) for name in cases)

    tokens = sum(len(reply.token_ids) - 1 for reply in replies)
    figures = {
        "machine": describe_machine("cpu"),
        "tokens": tokens,
        "share_forced": 1 - sum(sum(reply.loss_mask) for reply in replies) / (tokens + len(replies)),
        "first_use_s": first_use,
        "free_ms_per_token": 1000 * (free_seconds - prefill) / tokens,
        "schema_ms_per_token": 1000 * (schema_seconds - prefill) / tokens,
        "ratio": (schema_seconds - prefill) / (free_seconds - prefill),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
