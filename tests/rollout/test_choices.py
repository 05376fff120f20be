"""Replies from a list: their distribution in the samplers and in the learner."""

from collections import Counter
from typing import ClassVar

import pytest
import torch
from servers import chat_server
from tiny_models import load_runtime

from marl_llm import InputError, TextEnv, Transition, load_team, train
from marl_llm.env.registry import open_environment
from marl_llm.model.trie import ScoredSequence
from marl_llm.rollout.choices import named_choice, sample_choices
from marl_llm.types import Request, SamplingParams
from marl_llm.utils.aio import run_sync

PROMPT = (1, 40, 41)
CHOICES = {(50, 2): "a", (50, 60, 2): "ab", (50, 61, 62, 2): "acd", (51, 2): "e"}
WORDS = ["up", "up left", "upper", "down", "é"]


def by_hand(runtime, temperature):
    """Each choice's probability, from the whole vocabulary's log-probs in stock Transformers."""

    def among(prefix, *tokens):
        ids = PROMPT + prefix
        rows = [ScoredSequence((*ids, token), (len(ids),), temperature) for token in tokens]
        with torch.no_grad():
            return runtime.pool.scorers["a"].score("a", rows).logprobs.softmax(0).tolist()

    (first, other), after = among((), 50, 51), among((50,), 2, 60, 61)
    return dict(zip(CHOICES.values(), [*(first * each for each in after), other], strict=True))


@pytest.mark.parametrize("packed", [True, False])
def test_choices_of_several_tokens_are_drawn_as_the_model_weighs_them(tiny, packed):
    expected = by_hand(load_runtime(tiny(), packed=False), 1.5)
    request = Request("a", PROMPT, tuple(range(600)), 1, SamplingParams(1.5))
    replies = run_sync(sample_choices(load_runtime(tiny(), packed).sampler, request, CHOICES))
    assert all(CHOICES[reply.token_ids] == reply.text for reply in replies)
    found = {reply.text: torch.tensor(reply.logprobs).sum().exp().item() for reply in replies}
    assert found == pytest.approx(expected, abs=1e-5)
    shares = {text: count / 600 for text, count in Counter(reply.text for reply in replies).items()}
    assert shares == pytest.approx(expected, abs=0.06)


def test_the_packed_learner_has_the_plain_ones_logprobs_entropy_and_gradient(tiny):
    listed = ScoredSequence((*PROMPT, 50, 60, 2), (3, 4), 0.7, ((50, 51), (2, 60, 61)))
    rows, found = [listed, ScoredSequence((*PROMPT, 70, 71), (3, 4), 1.0)], []
    for packed in True, False:
        pool = load_runtime(tiny(), packed).pool
        scores = pool.scorers["a"].score("a", rows, with_entropy=True)
        weights = [weight for pair in pool.adapters()["a"].values() for weight in (pair.down, pair.up)]
        gradients = torch.autograd.grad((scores.logprobs + scores.entropy).sum(), weights)
        found.append([scores.logprobs, scores.entropy, *gradients])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
    assert (found[0][1] <= torch.tensor([2.0, 3, 999, 999]).log()).all() and found[0][1][2] > 2


class Words(TextEnv):
    possible_agents: ClassVar = ["lister", "writer", "forced"]
    max_turns = 1

    def start(self, seed, split):
        return seed % 10

    def prompt(self, state, agent):
        return str(state)

    def choices(self, state, agent):
        return {"lister": WORDS, "forced": ["only"]}.get(agent)

    def advance(self, state, agent, reply):
        return Transition(state, float(reply == "up left"))


def test_a_run_learns_a_choice_that_another_begins(quick, tmp_path):
    settings = {"env.id": f"{__file__}:Words", "policies": "shared", "algorithm.name": "grpo"}
    run = train(quick, settings | {"train.steps": 8, "algorithm.group_size": 12}, out=tmp_path)
    assert run.metrics["logprob_gap"].max() < 1e-4
    rows = run.rollouts(role="lister")
    assert set(rows["reply"]) == set(WORDS) and list(rows["choices"].iloc[0]) == WORDS
    team = load_team(run)
    chances = team.probabilities("lister", "3", WORDS)
    assert sum(chances.values()) == pytest.approx(1) and chances["up left"] > 0.6
    assert team.reply("lister", "3", choices=WORDS) == "up left"
    assert team.reply("writer", {"prompt": "3", "choices": ["only"]}) == "only"
    for bad in "up", [], [1]:
        with pytest.raises(InputError, match="list of one or more strings"):
            team.reply("lister", "3", choices=bad)


@pytest.mark.parametrize(("names", "choices"), [(None, ("5", "7")), (["a", "b", "c"], ("a", "c"))])
def test_an_action_mask_becomes_choices_and_a_reply_its_action(names, choices):
    game = run_sync(open_environment("toy_games:Masked", {"names": names}).begin(0, "train"))
    assert list(game.view.choices.values()) == [choices]
    assert [reward.team for reward in run_sync(game.step(choices[1])).view.rewards.values()] == [7]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("up left", "up left"),
        (" Down\n", "down"),
        ("I go down.", "down"),
        ("up or down", None),
        ("cup", None),
    ],
)
def test_free_text_names_a_choice(text, named):
    assert named_choice(text, WORDS) == named


def test_a_served_opponent_is_asked_once_and_held_to_the_choices(start_trainer, quick):
    with chat_server(lambda request: "I play 1.") as (url, requests):
        served = {"roles.o.endpoint": {"url": url, "model": "m"}, "algorithm.name": "grpo"}
        served |= {"policies": {"x": "x", "o": "frozen"}}
        episodes, _ = start_trainer(quick, served | {"env.id": "toy_games:FirstMove"}).roll_out(1)
    said = [reply.completion.text for e in episodes for decision, reply in e.moves() if decision.role == "o"]
    assert said == ["1"] * len(requests) and len(requests) == 3 * 4 * 2
