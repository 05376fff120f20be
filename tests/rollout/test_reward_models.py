"""Local reward models and judges, against one stock pass for each reply."""

import asyncio

import pytest
import torch
from tiny_models import tiny_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from marl_llm import InputError, Judge, RewardModel, ScoringError
from marl_llm.rollout import judge, reward_model
from marl_llm.utils.batching import Batcher

REPLIES = ["x" * length for length in (9, 1, 30, 4, 17)]


def classifier(folder, family):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        family, **sizes, vocab_size=260, max_position_embeddings=64, num_labels=1, pad_token_id=0
    )
    config.initializer_range = 0.5
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    if family == "bert":
        tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return model, AutoTokenizer.from_pretrained(folder)


def all_of(calls):
    async def gather():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_batch_gives_each_replys_own_score(tmp_path, monkeypatch, family):
    model, tokenizer = classifier(tmp_path, family)
    loads = []
    load = AutoModelForSequenceClassification.from_pretrained
    monkeypatch.setattr(
        AutoModelForSequenceClassification,
        "from_pretrained",
        lambda *a, **k: loads.append(a) or load(*a, **k),
    )
    scorers = [RewardModel(model=str(tmp_path), device="cpu", batch_size=3) for _ in range(6)]
    *scores, too_long = all_of(
        one.score("Hi", reply) for one, reply in zip(scorers, [*REPLIES, "y" * 64], strict=True)
    )

    def plain(reply):
        inputs = tokenizer("Hi", reply) if family == "bert" else tokenizer(f"u:Hi</s>a:{reply}</s>")
        return model(**{key: torch.tensor([ids]) for key, ids in inputs.items()}).logits.item()

    assert scores == pytest.approx(list(map(plain, REPLIES)), abs=1e-5) and len(set(scores)) == 5
    assert isinstance(too_long, ScoringError) and len(loads) == 1


def test_a_decoder_with_no_padding_token_scores_one_at_a_time(tmp_path):
    model, _ = classifier(tmp_path, "llama")
    inputs = [{"input_ids": [5, 6, 7]}, {"input_ids": [8]}]
    batched = reward_model._scores(model, inputs, 2)
    model.config.pad_token_id = None
    assert reward_model._scores(model, inputs, 2) == pytest.approx(batched, abs=1e-5)


def test_a_language_model_is_no_reward_model(tiny):
    with pytest.raises((InputError, ValueError), match="no sequence classifier"):
        RewardModel(model=tiny())


def test_a_local_judge_replies_in_a_batch_as_it_does_alone(tiny):
    local = Judge(model=tiny(), max_new_tokens=5, max_requests=3)
    chats = [[{"role": "user", "content": text}] for text in [*REPLIES, "y" * 3000]]
    alone = [judge._generate(local, 0.0, [chat])[0] for chat in chats]
    assert judge._generate(local, 0.0, chats) == alone and alone[-1] is None and len(set(alone)) > 2


def test_calls_that_wait_together_are_one_batch_and_share_its_error():
    batches = []

    def work(items):
        batches.append(items)
        return [1 / item for item in items]

    batcher = Batcher(work)
    assert all_of(map(batcher, [1, 2, 4])) == [1, 0.5, 0.25] and len(batches) < 3
    assert isinstance(all_of([batcher(0)])[0], ZeroDivisionError)
    assert all_of([batcher(5)]) == [0.2]
