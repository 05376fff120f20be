"""KVCOMM, and moving the keys alone, against the exact prefix cache, on a run of the preset `kvcomm`.

    python benchmarks/kvcomm.py RUN [KEY=VALUE ...] [--episodes 10] [--json kvcomm.json]

The methods play each problem in turn, from empty pools, and are timed by the CPU time of one thread. The
first reader's prefill and the prefills that make anchors are counted. Keys override the run's, as in `eval`.
"""

import argparse
import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from machine import describe_machine

from marl_llm import make_env
from marl_llm.monitoring.metrics import wilson_interval
from marl_llm.rollout.runner import role_clients
from marl_llm.teams.stored_team import load_runtime
from marl_llm.training.validation import mean_with_interval
from marl_llm.types import Completion, Prompt, Request
from marl_llm.utils.seeding import problem_seed

METHODS = {"exact": "kvcomm=false", "moved": "kvcomm={offsets: false}", "kvcomm": "kvcomm=true"}


@dataclass
class Play:
    """What one method did on one problem. Lists have an entry for each role."""

    first_token_s: list[float]
    episode_s: float
    reuse: list[Counter[str]]
    replies: list[Completion]
    correct: list[bool]
    kl: float = 0.0


class Method:
    """A loaded team, whose caches and pools last from one problem to the next."""

    def __init__(self, run: str, overrides: list[str]) -> None:
        self.runtime, _ = load_runtime(run, ["model.device=cpu", *overrides], "evaluation")
        self.config = self.runtime.team_spec.config
        self.clients = role_clients(self.runtime.team_spec, self.config.eval)
        self.env = make_env(self.config.env.id, **self.config.env.args)
        self.plays: list[Play] = []

    async def play(self, seed: int, split: str) -> None:
        """Asks the roles one by one for a first token, and then all together for their whole replies."""
        self.env.reset(seed, {"split": split})
        self.prompts: dict[str, Prompt] = {role: self.env.observe(role)["prompt"] for role in self.env.agents}
        self.requests: dict[str, Request] = {}
        self.runtime.sampler.metrics()
        seconds, reuse, begun = [], [], time.process_time()
        for role, prompt in self.prompts.items():
            start, client = time.process_time(), self.clients[role]
            request = self.requests[role] = client.request(client.encode(prompt), (seed,))
            await self.sample(role, replace(request, max_new_tokens=1))
            seconds.append(time.process_time() - start)
            asked = {"calls": 1, "prompt_tokens": len(request.prompt_ids)}
            reuse.append(Counter(self.runtime.sampler.metrics().get("kvcomm", asked)))
        replies = await asyncio.gather(*(self.sample(*each) for each in self.requests.items()))
        total = time.process_time() - begun
        for reply in replies:
            self.env.step(reply.text)
        self.plays.append(Play(seconds, total, reuse, replies, list(self.env.state().correct)))

    async def sample(self, role: str, request: Request) -> Completion:
        return (await self.clients[role].sample(self.runtime.sampler, request))[0]

    async def logprobs(self, replies: list[Completion]) -> torch.Tensor:
        """The distribution of each token of `replies`, on the last problem: [tokens, vocabulary]."""
        asked = [
            (role, replace(own, prompt_ids=own.prompt_ids + reply.token_ids[:length], max_new_tokens=1))
            for (role, own), reply in zip(self.requests.items(), replies, strict=True)
            for length in range(len(reply.token_ids))
        ]
        (model,) = set(self.runtime.pool.sampling_models.values())
        head, logits = model.logits, []

        def recording(hidden: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
            logits.append(head(hidden, tokens))
            return logits[-1]

        with patch.object(model, "logits", recording):
            drawn = await asyncio.gather(*(self.sample(*each) for each in asked))
        found = torch.cat(logits).float().log_softmax(-1)
        if not self.config.eval.temperature:
            assert found.argmax(-1).tolist() == [own.token_ids[0] for own in drawn], "rows are out of order"
        return found


async def measure(methods: dict[str, Method], episodes: int, split: str) -> None:
    exact, *others = order = list(methods.values())
    for number in range(episodes):
        order = order[1:] + order[:1]
        for method in order:
            await method.play(problem_seed(split, exact.config.eval.seed, number), split)
        replies = exact.plays[-1].replies
        expected = await exact.logprobs(replies) if others else None
        for method in others:
            got = await method.logprobs(replies)
            method.plays[-1].kl = (expected.exp() * (expected - got)).sum(-1).mean().item()
        progress = (
            f"{name} {sum(own.plays[-1].first_token_s):.2f} s, {sum(own.plays[-1].correct)} right"
            for name, own in methods.items()
        )
        print(f"{number + 1}: {'; '.join(progress)}", file=sys.stderr)


def summarize(plays: list[Play], exact: list[Play]) -> dict[str, Any]:
    """A method's figures. Ratios and differences compare it with `exact` on the same problems."""
    pairs = list(zip(plays, exact, strict=True))
    reusing = [(own, other) for own, other in pairs if all(each["reused_calls"] for each in own.reuse[1:])]

    def sooner(among: list[tuple[Play, Play]], roles: slice = slice(None)) -> float | None:
        ours, theirs = (sum(sum(pair[side].first_token_s[roles]) for pair in among) for side in (0, 1))
        return theirs / ours if among else None

    reuse = sum((counts for play in plays for counts in play.reuse), Counter())
    successes = [all(own.correct) for own in plays]
    changes = [all(own.correct) - all(other.correct) for own, other in pairs]
    answers = [
        (a.token_ids, b.token_ids)
        for own, other in pairs
        for a, b in zip(own.replies, other.replies, strict=True)
    ]
    return {
        "first_token_s": fmean(fmean(own.first_token_s) for own in plays),
        "sooner": sooner(pairs),
        "sooner_in_second_half": sooner(pairs[len(pairs) // 2 :]),
        "episodes_with_full_reuse": len(reusing),
        "sooner_in_those": sooner(reusing),
        "sooner_for_their_later_readers": sooner(reusing, slice(1, None)),
        "episode_s": fmean(own.episode_s for own in plays),
        **{name: reuse[name] for name in ("calls", "reused_calls", "prompt_tokens", "reused_tokens")},
        "share_of_calls": reuse["reused_calls"] / reuse["calls"],
        "share_of_tokens": reuse["reused_tokens"] / reuse["prompt_tokens"],
        "kl_per_token": fmean(own.kl for own in plays),
        "same_replies": fmean(a == b for a, b in answers),
        "answers_right": mean_with_interval([fmean(own.correct) for own in plays]),
        "answers_minus_exact": mean_with_interval([fmean(a.correct) - fmean(b.correct) for a, b in pairs]),
        "success": (fmean(successes), wilson_interval(sum(successes), len(plays))),
        "success_minus_exact": mean_with_interval(changes),
        "episodes_gained_and_lost": (changes.count(1), changes.count(-1)),
    }


def benchmark(run: str, overrides: list[str], episodes: int, split: str, names: list[str]) -> dict[str, Any]:
    """Returns the figures of the exact path, and of the methods in `names`."""
    shared = [pair for pair in overrides if not pair.startswith("kvcomm")]
    methods = {
        name: Method(run, [METHODS[name], *(overrides if name == "kvcomm" else shared)])
        for name in dict.fromkeys(["exact", *names])
    }
    asyncio.run(measure(methods, episodes, split))
    return {name: summarize(method.plays, methods["exact"].plays) for name, method in methods.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    figures = benchmark(args.run, args.overrides, args.episodes, args.split, args.methods)
    text = json.dumps({"machine": describe_machine("cpu"), "episodes": args.episodes, **figures}, indent=2)
    print(text)
    if args.json:
        args.json.write_text(text)
