"""KVCOMM against hand-computed values, and against stock Transformers on tiny models."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tiny_models import FAMILIES, ids_of, largest_gap, load_runtime, sample_all, scramble
from transformers import DynamicCache

from marl_llm import InputError
from marl_llm.config.schema import KvcommSettings
from marl_llm.rollout.runner import role_client
from marl_llm.sampling.kvcomm import pool
from marl_llm.sampling.kvcomm.engine import LongText, RequestWithTexts, Rope, find_ropes
from marl_llm.sampling.kvcomm.pool import Reader, Reading, TextPool
from marl_llm.types import Chat, Picture, Request, SamplingParams

pytestmark = pytest.mark.filterwarnings(
    "ignore:`past_key_values` is deprecated"
)  # older versions know no other


def near(expected):
    return pytest.approx(expected, abs=1e-3)


def column(*numbers):
    """One layer's keys and values of a text, with one number for each token."""
    return torch.tensor(numbers, dtype=torch.float32)[:, None, None, None].repeat(1, 2, 1, 1)


def test_a_key_is_moved_by_one_more_rotation():
    rope = Rope(torch.tensor([0.5]))
    assert rope.moved(torch.tensor([[0.5403, 0.8415]]), 3)[0].tolist() == near([-0.8011, 0.5985])
    rope, keys = Rope(torch.tensor([0.5, 0.01]), interleaved=True), torch.randn(7, 3, 6)
    assert torch.allclose(rope.moved(rope.moved(keys, 40), -13), rope.moved(keys, 27), atol=1e-5)


@pytest.mark.parametrize(
    ("distances", "bits", "shareable"),
    [
        ((1, 2, 3), 1.2009, False),
        ((1, 5, 6), 0.1862, True),
        ((101, 105, 106), 0.1862, True),
        ((0, 5), 0.0580, True),
        ((0, 1), 0.8399, False),
        ((0,), 0, False),
    ],
)
def test_the_entropy_test(distances, bits, shareable):
    weights = pool.anchor_weights(distances)
    assert pool.entropy(weights) == near(bits)
    assert pool.is_shareable(weights, 0.3) == shareable


def test_gamma_1_passes_even_equal_weights():
    assert all(pool.is_shareable(pool.anchor_weights([4] * count), 1) for count in range(2, 21))


def test_offsets_are_weighted():
    weights = pool.anchor_weights((1, 5, 6))
    assert weights.tolist() == near([0.9756, 0.0179, 0.0066])
    assert pool.heaviest(weights) == [0]
    assert pool.heaviest(pool.anchor_weights((3, 1, 2))) == [1, 2]
    shares = [torch.full((1, 2), share) for share in (0.75, 0.25)]
    assert pool.corrected(column(1), [column(0.2), column(0.6)], shares).flatten().tolist() == near([1.3] * 2)


def test_distances_keep_tokens_keys_and_values_apart():
    base = {0: torch.zeros(2, 2, 1, 2), 1: torch.zeros(2, 2, 1, 2)}
    anchor = {0: torch.zeros(3, 2, 1, 2), 1: torch.zeros(3, 2, 1, 2)}
    anchor[0][0, 1, 0, 0], anchor[1][1, 1, 0, 1], anchor[1][0, 0, 0, 0] = 3, -4, 8
    anchor[0][2] = 100  # past the text's end
    found = pool.distance(base, anchor)
    assert (found.total, found.by_token.tolist()) == (5, [[2, 0.75], [0, 1]])


FIRST, SECOND = Reader("v1", "a", (0, 0)), Reader("v1", "b", (0, 0))


def new_pool(max_bytes=10**6, **settings):
    return TextPool(KvcommSettings(**settings), max_bytes)


def add(pool, name, base, offset=None):
    """Has a text read by the first reader and, with an `offset`, by the second. Returns the latter."""
    tokens = (name,) * len(base)
    pool.record(Reading(tokens, FIRST, 1), {0: column(*base)})
    if offset is not None:
        pool.record(Reading(tokens, SECOND, 2), {0: column(*base) + offset})
    return Reading(tokens, SECOND, 2)


def test_the_worked_example_through_the_pool():
    pool = new_pool()
    for name, (base, offset) in enumerate([(3, 0.5), (7, -1), (-4, 2)]):
        add(pool, name, [base], offset)
    reading = add(pool, 9, [2])  # at distances 1, 5 and 6
    assert pool.estimate(reading).layer(0).flatten().tolist() == near([2.4831] * 2)
    for other in (SECOND._replace(version="v2"), SECOND._replace(role="c"), SECOND._replace(place=(0, 1))):
        assert pool.estimate(reading._replace(reader=other)) is None
    assert pool.estimate(add(pool, 10, [2, 2])) is None  # longer than every anchor
    assert pool.estimate(add(pool, 11, [5])) is None  # as near to one anchor as to another


def test_a_full_pool_drops_the_least_used_of_its_five_oldest():
    pool = new_pool(anchors=6)
    for name, uses in enumerate([3, 2, 1, 2, 3, 0]):
        add(pool, name, [name], 1)
        pool.anchors[-1].uses = uses
    add(pool, 6, [6], 1)
    assert [anchor.first.tokens[0] for anchor in pool.anchors] == [0, 1, 3, 4, 5, 6]
    assert (2,) not in pool


@pytest.mark.parametrize("max_bytes", [10, 100, 700, 3000])
def test_the_pool_stays_within_its_bytes(max_bytes, caplog):
    pool, rng, most = new_pool(max_bytes, gamma=1), random.Random(0), 0
    for name in [*range(80), 0, 1, 2]:
        base = [rng.random() for _ in range(1 + name * 4 % 9)]
        pool.estimate(add(pool, name, base, 1 if name > 2 and name % 2 else None))
        texts = pool._texts.values()
        tensors = [kv[0] for text in texts for kv in (text.base, *(own.kv for own in text.offsets.values()))]
        tensors += [own.by_token for text in texts for own in text.distances.values()]
        most = max(most, sum(tensor.untyped_storage().nbytes() for tensor in tensors))
    assert max_bytes / 2 < most <= max_bytes
    assert caplog.text.count("kvcomm.max_bytes") == 1


def tokens(seed, count):
    return tuple(random.Random(seed).choices(range(3, 260), k=count))


HEADS = {"a": tokens("a", 9), "b": tokens("b", 21), "c": tokens("c", 37)}


def asking(role, *texts, policy=None, head=None, new_tokens=4):
    """A request with the head of `role`, and with three more tokens after each of `texts`."""
    ids, slots = head or HEADS[role], []
    for number, text in enumerate(texts):
        slots.append(LongText((0, number), len(ids), len(ids) + len(text)))
        ids += text + tokens(number, 3)
    return RequestWithTexts(
        policy or role,
        ids,
        (0,),
        new_tokens,
        SamplingParams(0.0, ignore_eos=True),
        role=role,
        texts=(*slots,),
    )


def exact(request):
    return Request(
        request.policy,
        request.prompt_ids,
        request.seeds,
        request.max_new_tokens,
        SamplingParams(0.0, stop=(), ignore_eos=True),
    )


def gap(runtime, *requests):
    """Samples `requests` together, and returns how far their log-probs are from the learner's."""
    return largest_gap(runtime, requests, sample_all(runtime, requests))


def reuse_of(runtime):
    """The sampler's figures since the last call."""
    return SimpleNamespace(**runtime.sampler.metrics()["kvcomm"])


class Stock:
    """KVCOMM's steps for a text of one layout, on stock Transformers and PEFT."""

    def __init__(self, model):
        self.backbone = load_runtime(model, packed=False).pool.scorers["a"].backbone

    @torch.no_grad()
    def run(self, policy, ids, start=0, cache=None):
        self.backbone.activate(policy)
        cache = cache or DynamicCache()
        positions = start + torch.arange(len(ids))[None]
        logits = self.backbone.model(
            torch.tensor([ids]), position_ids=positions, past_key_values=cache
        ).logits
        return logits[0], torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])

    def kv(self, role, text, start):
        """[layers, 2, heads, tokens, dim], behind the head of `role`, with the text at position `start`."""
        return self.run(role, HEADS[role] + text, start - len(HEADS[role]))[1][..., -len(text) :, :]

    def estimated(self, text, anchors):
        base = self.kv("a", text, 0)
        bases = [self.kv("a", anchor, 0)[..., : len(text), :] for anchor in anchors]
        total = self.kv("a", text, len(HEADS["b"]))
        if anchors:
            weights = torch.stack([-(base - own).abs().mean((0, 2, 4)) for own in bases]).softmax(0)
            for weight, anchor in zip(weights, anchors, strict=True):
                offset = self.kv("b", anchor, len(HEADS["b"])) - self.kv("a", anchor, len(HEADS["b"]))
                total += weight[:, None, :, None] * offset[..., : len(text), :]
        return total

    def logprobs(self, request, kv, reply):
        """Those of `reply` to the role b, with `kv` in place of the text's own keys and values."""
        whole = torch.cat([self.run("b", HEADS["b"])[1], kv], dim=3)
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(whole):
            cache.update(keys[None], values[None], layer)
        end = request.texts[0].end
        logits, _ = self.run("b", request.prompt_ids[end:] + reply[:-1], end, cache)
        return logits[-len(reply) :].log_softmax(-1)[range(len(reply)), reply].tolist()


@pytest.mark.parametrize("offsets", [True, False])
def test_reuse_equals_the_method_on_stock_transformers(tiny, offsets):
    runtime = load_runtime(tiny(), kvcomm={"gamma": 1} if offsets else {"offsets": False})
    anchors, text = [tokens(1, 50), tokens(2, 44)] * offsets, tokens(3, 40)
    for anchor in anchors:
        assert gap(runtime, asking("a", anchor), asking("b", anchor)) < 1e-4
    runtime.sampler.release()
    runtime.sampler.counts()
    first, second = asking("a", text), asking("b", text)
    results = sample_all(runtime, [first, second])
    assert (
        largest_gap(runtime, [first], results[:1]) < 1e-4 < 0.01 < largest_gap(runtime, [second], results[1:])
    )
    stock, (reply,) = Stock(tiny()), results[1]
    expected = stock.logprobs(second, stock.estimated(text, anchors), reply.token_ids)
    assert list(reply.logprobs) == pytest.approx(expected, abs=1e-4)
    assert runtime.sampler.counts()["b"].computed == 21 + 3 + 3
    reuse = reuse_of(runtime)
    assert (reuse.calls, reuse.reused_calls, reuse.reused_tokens) == (2 + 2 * len(anchors), 1, 40)
    (engine,) = runtime.sampler.reusing.values()
    assert [anchor.uses for anchor in engine.texts.anchors] != [0, 0]
    assert gap(runtime, exact(second)) < 1e-4  # though the same tokens are cached with estimates


def test_a_text_that_is_its_own_anchor_gets_its_true_keys_and_values(tiny):
    runtime, text = load_runtime(tiny(), kvcomm=True), tokens(1, 40)
    requests = asking("a", text), asking("b", text)
    sample_all(runtime, requests)
    assert reuse_of(runtime).reused_tokens == 0
    runtime.sampler.release()
    assert gap(runtime, *requests) < 1e-4 and reuse_of(runtime).reused_tokens == 80
    scramble(runtime, seed=1, version=1)
    assert gap(runtime, *requests) < 1e-4 and reuse_of(runtime).reused_tokens == 0


@pytest.mark.parametrize("gamma", [0, 1])
def test_gamma_0_with_anchors_at_equal_distances_gives_the_exact_tokens(tiny, gamma):
    runtime = load_runtime(tiny(), kvcomm={"gamma": gamma})
    for ending in (1, 2):  # cut to the text's length, the two are equal
        anchor = tokens(1, 40) + tokens(ending, 5)
        sample_all(runtime, [asking("a", anchor), asking("b", anchor)])
    requests = [asking(role, tokens(7, 40), new_tokens=12) for role in "ab"]
    same = ids_of(sample_all(runtime, requests)) == ids_of(sample_all(runtime, list(map(exact, requests))))
    assert (same, reuse_of(runtime).reused_calls) == (gamma == 0, gamma)


def test_one_text_that_is_not_shareable_has_the_whole_prompt_computed(tiny):
    runtime = load_runtime(tiny(), kvcomm={"gamma": 1})
    for seed in (1, 2):
        texts = tokens(seed, 30), tokens(-seed - 10, 20)
        sample_all(runtime, [asking("a", *texts), asking("b", *texts)])
    texts = tokens(3, 30), tokens(4, 25)  # the second is longer than its anchors
    assert gap(runtime, asking("a", *texts), asking("b", *texts)) < 1e-4
    assert reuse_of(runtime).reused_tokens == 0
    sample_all(
        runtime, [asking("a", tokens(5, 30), tokens(6, 22)), asking("b", tokens(5, 30), tokens(8, 22))]
    )
    assert reuse_of(runtime).reused_tokens == 30  # a new text does not stand in the way


@pytest.mark.parametrize("cache_tokens", [10_000, 400])
def test_in_a_model_of_one_layer_moved_keys_are_the_true_ones(tiny, cache_tokens):
    """So any mix of prompts, with shared pages and preemption, must give the exact log-probs."""
    model = tiny(num_hidden_layers=1)
    settings = {"kvcomm": {"offsets": False}, "sampling__cache_tokens": cache_tokens}
    runtime, rng = load_runtime(model, policies="shared", **settings), random.Random(0)
    texts = [tokens(0, 30)[:shared] + tokens(shared, 30 - shared) for shared in (30, 7, 19)]
    requests = [
        asking(rng.choice("abc"), *rng.sample(texts, rng.randint(1, 3)), policy="shared", new_tokens=20)
        for _ in range(16)
    ]
    requests = [replace(each, seeds=(1, 2), params=SamplingParams(ignore_eos=True)) for each in requests] + [
        exact(requests[0])
    ]
    assert gap(runtime, *requests) < 1e-4
    assert reuse_of(runtime).reused_calls >= 8


def test_a_text_that_stands_first_is_left_to_the_prefix_cache(tiny):
    runtime = load_runtime(tiny(), policies="shared", kvcomm={"offsets": False})
    first, second = (asking(role, tokens(1, 40), policy="shared", head=HEADS["a"]) for role in "ab")
    assert gap(runtime, first, replace(second, prompt_ids=(*second.prompt_ids, 5))) < 1e-4
    assert reuse_of(runtime).reused_calls == 0


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
NOT_MOVABLE = {"gpt2": "no rotary positions", "qwen3_5_text": "recurrent", "lfm2": "recurrent"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES if family not in NOT_MOVABLE),
        ("llama", {"rope_parameters": YARN}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("cohere", {}),  # a pair's numbers are adjacent
    ],
)
def test_each_familys_keys_move_as_its_stock_model_moves_them(tiny, family, changes):
    """Positions count only by their differences, so a shift of all of them rotates every layer's keys."""
    model = tiny(family, **changes)
    ropes, stock = find_ropes(load_runtime(model).pool.sampling_models["a"]), Stock(model)
    caches = DynamicCache(), DynamicCache()
    for start, cache in zip((0, 77), caches, strict=True):
        positions = start + torch.arange(9)[None]
        with torch.no_grad():
            stock.backbone.model(torch.tensor([tokens(0, 9)]), position_ids=positions, past_key_values=cache)
    assert caches[0].layers
    for number, (before, after) in enumerate(zip(*(cache.layers for cache in caches), strict=True)):
        assert torch.allclose(ropes[number].moved(before.keys, 77), after.keys, atol=2e-3)
    runtime, requests = load_runtime(model, kvcomm=True), [asking(role, tokens(1, 40)) for role in "ab"]
    sample_all(runtime, requests)
    runtime.sampler.release()
    assert gap(runtime, *requests) < 1e-3 and reuse_of(runtime).reused_calls == 2


@pytest.mark.parametrize(
    ("family", "changes", "settings", "reason"),
    [
        *(pytest.param(name, {}, {}, why, marks=pytest.mark.slow) for name, why in NOT_MOVABLE.items()),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "length of the batch"),
        ("llama", {}, {"packed": False}, "model.packed=true"),
        ("llama", {}, {"sampling__backend": "vllm"}, "sampling.backend=torch"),
    ],
)
def test_it_is_refused_before_weights_load(tiny, monkeypatch, family, changes, settings, reason):
    monkeypatch.setattr("marl_llm.sampling.runtime.ModelPool", None)
    with pytest.raises(InputError, match=f"kvcomm: .*{reason}"):
        load_runtime(tiny(family, **changes), kvcomm=True, **settings)


def test_the_trial_finds_positions_that_are_no_rotation(tiny):
    assert "layer 0" in find_ropes(load_runtime(tiny("gpt2")).pool.sampling_models["a"])


@pytest.fixture
def texts_in(tiny):
    runtime = load_runtime(tiny(), kvcomm={"min_tokens": 20})
    client = role_client(runtime.team_spec, "a")

    def found(prompt, ids=None):
        chat = Chat.of(prompt)
        request = Request("a", ids or client.encode(chat).ids, (0,), 1, chat=chat)
        slots = getattr(runtime.sampler.with_texts(request), "texts", ())
        return {
            slot.place: client.tokenizer.decode(request.prompt_ids[slot.start : slot.end]) for slot in slots
        }

    found.client = client
    return found


def user(*texts):
    return {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}


def test_long_messages_and_parts_are_shared(texts_in):
    text, inner = "b123 the text that all read 321a", " the text that all read "
    assert texts_in(text) == {(0, 0): inner}
    # "ab" is one token, so these neighbours change the text's first and last ones.
    assert texts_in([user("a", text, "b", "short", f"\n{text} ")]) == {(0, 1): inner, (0, 4): inner}
    assert texts_in([{"role": "system", "content": "Read."}, {"role": "user", "content": text}]) == {
        (1, 0): inner
    }
    assert texts_in("short") == {}


def test_a_prompt_with_a_picture_shares_no_text(texts_in):
    message = user("the text that all of them read")
    ids = texts_in.client.encode(Chat.of([message])).ids
    assert len(texts_in([message], ids)) == 1
    assert texts_in([message], (-5, *ids)) == texts_in([message], (260, *ids)) == {}
    assert (
        texts_in(
            [
                {
                    **message,
                    "content": [*message["content"], {"type": "image", "image": Picture("0" * 16, b"")}],
                }
            ],
            ids,
        )
        == {}
    )
