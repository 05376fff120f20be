"""Pictures in the sampler and the learner, against Transformers' own processor and model."""

import pickle

import pytest
import torch
from tiny_models import flat_gradient, ids_of, largest_gap, load_runtime, sample_all
from tiny_vision import SEEING
from toy_pictures import asking, noise

from marl_llm import InputError
from marl_llm.env.game import checked_prompt
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel
from marl_llm.model.trie import ScoredSequence
from marl_llm.rollout.runner import role_clients
from marl_llm.types import PictureToken, Request

CHATS = [
    ("What is ", noise(0), "?"),
    ("What is ", noise(1), "?"),  # the same ids, but for the picture
    ("What is ", noise(0), " beside\n", noise(2, (16, 40)), "\n?"),
    ("No picture.",),
]
REPLY = (40, 41, 42)


def encoded(runtime, parts):
    return role_clients(runtime.team_spec)["a"].encode(checked_prompt("a", asking(*parts))).ids


def by_transformers(runtime, parts):
    """The prompt's ids and the reply's log-probs, from pixels, with nothing cached or batched."""
    backbone = runtime.pool.scorers["a"].backbone
    processor = backbone.info.pictures._processor
    text = processor.apply_chat_template(asking(*parts), add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)] or None
    reply = processor.tokenizer.decode(REPLY)
    inputs = processor(text=text + reply, images=images, add_special_tokens=False, return_tensors="pt")
    backbone.activate("a")
    logprobs = backbone.model(**inputs).logits[0, -4:-1].log_softmax(-1)
    return inputs["input_ids"][0, :-3].tolist(), logprobs[range(3), REPLY]


@pytest.mark.parametrize("family", SEEING)
def test_equal_text_over_different_pictures_matches_transformers_in_logprobs_and_gradients(seeing, family):
    plain, tuned = (load_runtime(seeing(family), packed) for packed in (False, True))
    expected_ids, expected = zip(*(by_transformers(plain, parts) for parts in CHATS), strict=True)
    weights = torch.linspace(-1, 2, 12)
    (torch.cat(expected) @ weights).backward()
    expected_gradient = flat_gradient(plain, "a")
    assert expected_ids[0] == expected_ids[1] and (expected[0] - expected[1]).abs().max() > 1e-2
    for runtime in tuned, plain:
        prompts = pickle.loads(pickle.dumps([encoded(runtime, parts) for parts in CHATS]))
        assert tuple(map(PictureToken.plain, prompts)) == expected_ids
        batch = [ScoredSequence(ids + REPLY, tuple(range(len(ids), len(ids) + 3))) for ids in prompts]
        scores = runtime.pool.scorers["a"].score("a", batch)
        torch.testing.assert_close(scores.logprobs, torch.cat(expected), atol=1e-4, rtol=0)
        (scores.logprobs @ weights).backward()
        assert (flat_gradient(runtime, "a") - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
    assert (tuned.pool.scorers["a"].plain is None) == (family == "idefics3")


@pytest.mark.parametrize("family", SEEING)
def test_the_sampler_tells_pictures_apart_and_encodes_each_once(seeing, family):
    tuned, plain = (load_runtime(seeing(family), packed, train__token_budget=7) for packed in (True, False))
    requests = [
        Request(policy, encoded(tuned, parts), (1, 2, 3), 5) for parts in CHATS[::-1] for policy in "ab"
    ]
    results = sample_all(tuned, requests)
    assert ids_of(results) == ids_of(sample_all(plain, requests))
    assert largest_gap(plain, requests, results) < 1e-4 and largest_gap(tuned, requests, results) < 1e-4
    assert tuned.pool.scorers["a"].backbone.vision.encoded == 3


@pytest.mark.parametrize("packed", [True, False])
def test_neither_a_reply_nor_text_makes_a_placeholder(seeing, packed):
    runtime = load_runtime(seeing(), packed)
    placeholder = runtime.pool.scorers["a"].backbone.info.pictures.placeholder
    ids = encoded(runtime, ("<image> is text, and this is not: ", noise(0), "<image>"))
    assert placeholder not in ids + encoded(runtime, ("<image>",)) and len(PictureToken.pictures(ids)) == 1
    (replies,) = sample_all(runtime, [Request("a", ids, tuple(range(20)), 2, allowed=(50, placeholder))])
    assert {(reply.token_ids, reply.logprobs) for reply in replies} == {((50, 50), (0.0, 0.0))}


def test_encoded_pictures_are_bounded_in_bytes(seeing, monkeypatch):
    monkeypatch.setattr("marl_llm.model.vision.CACHE_BYTES", 3000)
    runtime = load_runtime(seeing(), model__image_args={"do_image_splitting": False})
    vision = runtime.pool.scorers["a"].backbone.vision
    for seed in 0, 1, 0, 2, 0, 1:  # room for two, of 4 tokens with 32 numbers
        ids = encoded(runtime, (noise(seed),))
        runtime.pool.scorers["a"].features([ScoredSequence((*ids, 5), (len(ids),))])
    assert len(PictureToken.among(ids)) == 4 and vision.encoded == 4


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_prompt_for_vllm_has_one_marker_for_each_picture_and_the_sampled_ids(seeing, family):
    runtime = load_runtime(seeing(family), scrambled=False)
    client = role_clients(runtime.team_spec)["a"]
    written = tuple(client.tokenizer.convert_tokens_to_ids(["a", "b"]))  # which would be one token
    text = client.render(checked_prompt("a", asking(*CHATS[2])))
    expected = [*client.tokenizer.encode(text, add_special_tokens=False), *written]
    assert client.pictures.unexpanded(encoded(runtime, CHATS[2]) + written) == expected


def test_settings_and_models_that_cannot_apply_are_refused(seeing, tiny):
    with pytest.raises(InputError, match=r"model\.image_args\.splitting: .*do_image_splitting"):
        load_runtime(seeing(), model__image_args={"splitting": False})
    with pytest.raises(InputError, match="no model of the team takes pictures"):
        load_runtime(tiny(), model__image_args={"size": 3})
    with pytest.raises(InputError, match="holds a picture, which its model does not take"):
        encoded(load_runtime(tiny()), CHATS[0])


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_the_trial_of_the_packed_path_sees_wrong_logits_beside_the_barred_placeholder(
    seeing, monkeypatch, caplog, error
):
    logits = PackedModel.logits
    monkeypatch.setattr(PackedModel, "logits", lambda model, hidden: logits(model, hidden + error))
    assert isinstance(load_runtime(seeing()).pool.scorers["a"], PlainModel)
    assert "its logits differed" in caplog.text
