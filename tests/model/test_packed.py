"""The packed path against the plain one, and the plain one against Transformers alone."""

import random
import shutil
import weakref

import pytest
import torch
from tiny_models import (
    FAMILIES,
    flat_gradient,
    largest_gap,
    load_runtime,
    mixed_requests,
    random_tree,
    sample_all,
)
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from marl_llm.model import attention, cpu, hardware, head
from marl_llm.model.attention import AttentionOptions, BlockAttention, SparseAttention
from marl_llm.model.cpu import project_thin
from marl_llm.model.plain import PlainModel
from marl_llm.model.trie import ScoredSequence, Trie, cut_into_packs


def scores_and_gradient(runtime, policy, sequences):
    scorer, results = runtime.pool.scorers[policy], {}
    for indices in scorer.micro_batches(sequences):
        scores = scorer.score(policy, [sequences[index] for index in indices], with_entropy=True)
        factors = [
            (index * 7 + place) % 5 - 2.0 for index in indices for place in sequences[index].loss_positions
        ]
        (scores.logprobs @ scores.logprobs.new_tensor(factors) + 0.3 * scores.entropy.sum()).backward()
        both = torch.stack([scores.logprobs, scores.entropy], dim=1).detach()
        results |= dict(
            zip(indices, both.split([len(sequences[i].loss_positions) for i in indices]), strict=True)
        )
    return torch.cat([results[index] for index in range(len(sequences))]), flat_gradient(runtime, policy)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_equals_plain_on_random_trees(tiny, family):
    packed, plain = load_runtime(tiny(family)), load_runtime(tiny(family), packed=False)
    assert not isinstance(packed.pool.scorers["a"], PlainModel)
    for seed, (policy, budget) in enumerate([("a", 4096), ("b", 90), ("b", 10)]):
        sequences = random_tree(seed)
        packed.pool.scorers[policy].budget.train_tokens = budget  # 10 turns checkpointing on
        scores, gradient = scores_and_gradient(packed, policy, sequences)
        expected_scores, expected_gradient = scores_and_gradient(plain, policy, sequences)
        torch.testing.assert_close(scores, expected_scores, atol=5e-5, rtol=0)
        assert expected_gradient.norm() > 1
        assert (gradient - expected_gradient).norm() < 2e-5 * expected_gradient.norm()


def test_a_torch_without_the_private_attention_kernel_gives_the_same(tiny, monkeypatch):
    runtime = load_runtime(tiny())
    expected = scores_and_gradient(runtime, "a", random_tree(0))
    monkeypatch.setattr(cpu, "flash_forward", None)
    torch.testing.assert_close(
        scores_and_gradient(runtime, "a", random_tree(0)), expected, atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize("missing", ["_init_amx", "get_capabilities"])
def test_a_torch_that_cannot_tell_of_amx_takes_float32(monkeypatch, missing):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: True)
    assert hardware.choose_dtype("auto", torch.device("cpu")) == torch.bfloat16
    monkeypatch.delattr(torch.cpu, missing)
    assert hardware.choose_dtype("auto", torch.device("cpu")) == torch.float32


@pytest.mark.parametrize("packed", [True, False])
def test_without_an_adapter_it_is_the_stock_model(tiny, packed):
    scorer = load_runtime(tiny(), packed).pool.scorers["a"]
    sequence = ScoredSequence((5, 9, 200, 17, 4), (2, 4), temperature=0.5)
    with torch.no_grad():
        stock = AutoModelForCausalLM.from_pretrained(tiny())(
            torch.tensor([sequence.ids]), output_hidden_states=True
        )
        expected = (stock.logits[0] / 0.5).log_softmax(-1)[[1, 3], [200, 4]]
        first, second = (scorer.score(policy, [sequence]).logprobs for policy in "ab")
        torch.testing.assert_close(scorer.score(None, [sequence]).logprobs, expected)
        torch.testing.assert_close(scorer.features([sequence]), stock.hidden_states[-1][0, [1, 3]])
    assert min((first - expected).norm(), (second - expected).norm(), (first - second).norm()) > 1e-2


@pytest.mark.parametrize("packed", [True, False])
def test_checkpointing_recomputes_with_its_own_adapter(tiny, packed):
    runtime, sequences = load_runtime(tiny(), packed), random_tree(0, count=3)
    scorer, gradients = runtime.pool.scorers["a"], []
    for budget in (4096, 4):
        scorer.budget.train_tokens = budget
        total = scorer.score("a", sequences).logprobs.sum()
        with torch.no_grad():
            scorer.score("b", sequences)
            scorer.score(None, sequences)
        total.backward()
        gradients.append(flat_gradient(runtime, "a"))
    assert gradients[0].norm() > 1
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)


def saved_bytes(function):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        function()
    return sizes


def test_a_path_past_the_budget_switches_checkpointing_on(tiny):
    scorer, sequence = load_runtime(tiny()).pool.scorers["a"], ScoredSequence(tuple(range(3, 203)), (199,))
    kept = []
    for budget in (199, 198):
        scorer.budget.train_tokens = budget
        kept.append(sum(saved_bytes(lambda: scorer.score("a", [sequence]))))
    assert kept[1] < kept[0] / 4


def test_shared_tokens_are_computed_once(tiny):
    prompt = tuple(range(10, 60))
    sequences = [ScoredSequence((*prompt, first, 7, 8), (50, 51, 52)) for first in (3, 4, 5, 5)]
    assert load_runtime(tiny()).pool.scorers["a"].score("a", sequences).computed == 50 + 3 * 2


def test_temperature_shapes_the_logprob():
    one = torch.tensor([0])
    logprobs, _ = head.token_logprobs(
        torch.tensor([[2.0, 1, 0]]), head.Head(torch.eye(3)), torch.tensor([0.5]), one, one, False
    )
    assert logprobs.item() == pytest.approx(-0.1429, abs=1e-4)


@pytest.mark.parametrize(("scale", "softcap"), [(1, None), (0.6, None), (0.6, 3.0)])
def test_the_chunked_head_equals_autograd_and_keeps_no_logits(monkeypatch, scale, softcap):
    monkeypatch.setattr(head, "_CPU_CHUNK_LOGITS", 3 * 500)
    torch.manual_seed(0)
    hidden, weight = torch.randn(10, 8, requires_grad=True), torch.randn(500, 8)
    layer = head.Head(weight, torch.randn(500), scale, softcap)
    arguments = layer, torch.rand(10) + 0.5, torch.randint(10, (25,)), torch.randint(500, (25,))
    _, temperatures, rows, targets = arguments
    logits = scale * (hidden @ weight.T + layer.bias)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    full = (logits / temperatures[:, None]).log_softmax(-1)[rows]
    expected = full[range(25), targets], -(full.exp() * full).sum(-1)
    for got, wanted in zip(head.token_logprobs(hidden, *arguments, True), expected, strict=True):
        torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)
        gradients = [torch.autograd.grad(x.square().sum(), hidden, retain_graph=True) for x in (got, wanted)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    assert max(saved_bytes(lambda: head.token_logprobs(hidden, *arguments, True))) < 500 * 4


@pytest.mark.parametrize("rows", [1, 17, 128, 129])
@pytest.mark.parametrize("change", [("_ON_INTEL", True), ("_ON_INTEL", False), ("_ONEDNN_LINEAR", None)])
def test_a_thin_product_is_the_product_by_each_kernel(monkeypatch, rows, change):
    monkeypatch.setattr(cpu, *change)
    x, weight, bias = torch.randn(rows, 7), torch.randn(3000, 7), torch.randn(3000)
    torch.testing.assert_close(project_thin(x, weight, bias), x @ weight.T + bias)


@pytest.mark.parametrize("seed", range(4))
def test_the_blocks_from_intervals_are_those_of_the_dense_square(seed):
    trie = Trie()
    for ids in sorted(sequence.ids for sequence in random_tree(seed, count=12, longest_edge=400)):
        trie.add(ids)
    mask = attention.block_mask(trie, None, torch.device("cpu"))
    _, dense = trie.visible(0, len(trie))
    dense = torch.from_numpy(dense)
    expected = create_block_mask(lambda b, h, q, k: dense[q, k], None, None, len(trie), len(trie), "cpu")

    def blocks(counts, numbers):
        return [sorted(row[:count]) for count, row in zip(counts[0, 0], numbers[0, 0].tolist(), strict=True)]

    for counts, numbers in (("kv_num_blocks", "kv_indices"), ("full_kv_num_blocks", "full_kv_indices")):
        got, wanted = (blocks(getattr(each, counts), getattr(each, numbers)) for each in (mask, expected))
        assert got == wanted and any(got)


def test_the_plain_paths_budget_counts_its_logits(tiny):
    sequences = [ScoredSequence((first, *range(3, 23)), tuple(range(1, 21))) for first in range(40)]
    small, large = (
        load_runtime(tiny(vocab_size=size), packed=False, train__token_budget=2000).pool.scorers["a"]
        for size in (260, 20_000)
    )
    assert (len(small.micro_batches(sequences)), len(large.micro_batches(sequences))) == (1, 40)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "options",
    [
        AttentionOptions(0.2),
        AttentionOptions(0.2, window=150),
        AttentionOptions(0.2, 9, 0.5, torch.arange(4.0)),
    ],
)
def test_the_block_sparse_mask_is_the_tree(options):
    trie = Trie()
    for ids in sorted(sequence.ids for sequence in random_tree(1, count=6, longest_edge=300)):
        trie.add(ids)
    query, key, value = (torch.randn(1, heads, len(trie), 16) for heads in (4, 2, 2))
    dense = BlockAttention(trie.visible, len(trie))(0, query, key, value, options)
    assert len(trie) > 256
    torch.testing.assert_close(SparseAttention(trie, {0: {}})(0, query, key, value, options), dense)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["mistral", "lfm2"])
@torch.no_grad()
def test_padding_for_the_block_sparse_kernel_changes_and_counts_nothing(tiny, monkeypatch, family):
    scorer, sequences = load_runtime(tiny(family)).pool.scorers["a"], random_tree(1, count=20)
    expected = scorer.score("a", sequences)
    monkeypatch.setattr("marl_llm.model.packed.fitting_tiles", lambda *_: {})
    padded = scorer.score("a", sequences)
    assert padded.computed == expected.computed > 128 and expected.computed % 128
    torch.testing.assert_close(padded.logprobs, expected.logprobs, atol=5e-5, rtol=0)


@pytest.mark.parametrize(("fits", "taken"), [(128, 128), (32, 32), (16, 16), (8, None)])
def test_the_block_sparse_kernel_takes_the_largest_tiles_that_fit(monkeypatch, caplog, fits, taken):
    def check(device, dtype, shape, tiles):
        if tiles.get("BLOCK_M", 128) > fits:
            raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(attention, "_check_sparse_kernel", check)
    tiles = attention.fitting_tiles.__wrapped__(torch.device("cuda"), torch.float32, None)
    assert (None if tiles is None else tiles.get("BLOCK_M", 128)) == taken
    assert ("shared memory" in caplog.text) == (taken is None)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_repeating_a_short_root_changes_no_result(tiny, monkeypatch):
    runtime, rng = load_runtime(tiny()), random.Random(0)
    sequences = [ScoredSequence((5, 6, *rng.sample(range(7, 200), 40)), (1, 20, 41)) for _ in range(6)]
    scorer, expected = runtime.pool.scorers["a"], scores_and_gradient(runtime, "a", sequences)
    computed = scorer.score("a", sequences).computed
    monkeypatch.setattr("marl_llm.model.packed._TREE_SIZES", {"cpu": 10})
    torch.testing.assert_close(scores_and_gradient(runtime, "a", sequences), expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        dense = scorer.score("a", sequences)
        monkeypatch.setattr("marl_llm.model.packed.fitting_tiles", lambda *_: {})
        torch.testing.assert_close(scorer.score("a", sequences).logprobs, dense.logprobs, atol=5e-5, rtol=0)
    assert dense.computed == computed + 2 * 2  # the root pays only for trees of two sequences


@pytest.mark.parametrize("seed", range(20))
def test_packs_hold_everything_once_at_a_linear_cost(seed):
    sequences, budget = random_tree(seed, count=40), random.Random(seed).choice([20, 100, 400])

    def nodes(indices):
        return len({sequences[i].inputs[: n + 1] for i in indices for n in range(len(sequences[i].inputs))})

    packs, longest = cut_into_packs(sequences, budget), max(len(sequence.inputs) for sequence in sequences)
    assert sorted(index for pack in packs for index in pack) == list(range(len(sequences)))
    assert all(nodes(pack) <= max(budget, 2 * longest) for pack in packs)
    assert sum(map(nodes, packs)) <= 3 * nodes(range(len(sequences)))


def test_a_long_prompt_is_not_repeated_for_each_reply():
    sequences = [ScoredSequence((*range(1000), reply, 1, 2), (1000, 1002)) for reply in range(4)]
    assert cut_into_packs(sequences, budget=100) == [[0, 1, 2, 3]]


class LiveBytes(TorchDispatchMode):
    """The most that tensors which were made under it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("trained", [False, True])
def test_a_large_vocabulary_never_has_all_its_logits_at_once(trained):
    tokens, words = 512, 150_000
    hidden, weight = torch.randn(tokens, 4, requires_grad=True), torch.randn(words, 4, requires_grad=trained)
    arguments = torch.ones(tokens), torch.arange(tokens), torch.randint(words, (tokens,))
    with LiveBytes() as memory:
        head.token_logprobs(hidden, head.Head(weight), *arguments, False)[0].sum().backward()
    assert 4 * words < memory.peak < 4 * words * tokens * 0.7


needs_fbgemm = pytest.mark.skipif(not cpu._PACK_HALF, reason="needs an x86 processor")


@needs_fbgemm
@pytest.mark.parametrize(
    ("scale", "stored", "is_copied"),
    [
        (0.1, torch.bfloat16, True),
        (0.1, torch.float32, False),
        (1e-5, torch.bfloat16, False),
        (1e5, torch.bfloat16, False),
    ],
)
def test_a_weight_is_read_in_16_bits_only_if_that_changes_nothing(scale, stored, is_copied):
    torch.manual_seed(0)
    weight, bias = (scale * torch.randn(200, 130)).to(stored).float(), scale * torch.randn(200)
    matrix = cpu.FrozenMatrix.of(weight, bias)
    for rows in 1, 7, 128, 129:
        x = torch.randn(130, rows).T  # not contiguous
        exact = x.double() @ weight.double().T + bias
        assert (matrix(x) - exact).norm() < 1e-6 * exact.norm()
    assert (matrix._in_half is not None) == is_copied and cpu.FrozenMatrix.of(weight.data, bias) is matrix
    matrix(x[:2].requires_grad_()).sum().backward()


@needs_fbgemm
def test_a_model_that_is_stored_in_16_bits_samples_and_learns_as_the_plain_path(tiny, tmp_path):
    wide = shutil.copytree(tiny("qwen2", hidden_size=192, intermediate_size=128), tmp_path / "wide")
    AutoModelForCausalLM.from_pretrained(wide, dtype=torch.bfloat16).save_pretrained(wide)
    packed, plain = load_runtime(str(wide)), load_runtime(str(wide), packed=False)
    requests = mixed_requests()
    assert largest_gap(plain, requests, sample_all(packed, requests)) < 1e-3
    model = packed.pool.scorers["a"]
    matrices = [model._frozen_head, *(projection._matrix for projection in model.projections)]
    assert all(matrix._in_half is not None for matrix in matrices)
    sequences = random_tree(0, count=3, longest_edge=9)
    (scores, gradient), (expected, wanted) = (
        scores_and_gradient(one, "a", sequences) for one in (packed, plain)
    )
    assert (scores - expected).abs().max() < 1e-3 and (gradient - wanted).norm() < 1e-3 * wanted.norm()
