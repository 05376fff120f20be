"""The decode step as a GPU runs it. Here a traced graph stands in for CUDA's: neither runs Python again."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from tiny_models import ids_of, largest_gap, load_runtime, mixed_requests, sample_all
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from marl_llm.model.packed import PackedModel
from marl_llm.sampling import factory
from marl_llm.sampling.native import graphs, paged_attention
from marl_llm.sampling.native.decode import Decoder
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.types import Request

# They wait for the device, have a shape that depends on the data, or copy from the host.
SYNCS = (
    "_local_scalar_dense",
    "item",
    "nonzero",
    "masked_select",
    "unique",
    "is_nonzero",
    "equal",
    "lift_fresh",
)


class Tracer(graphs.Recorder):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.traced, self.replays = [], 0

    def _record(self, function, buffers):
        self.traced.append(graph := make_fx(lambda *inputs: function(*inputs))(*buffers))

        def replay():
            self.replays += 1
            return graph(*buffers)

        return replay


class Direct(Tracer):
    def _record(self, function, buffers):
        self.traced.append(function)
        return lambda: function(*buffers)


def attend_by_block_mask(query, keys, values, block_mask, scale, score_mod=None, return_aux=None):
    """What FlexAttention's documentation says that a block mask means, with a dense mask."""
    slots = torch.arange(keys.shape[2])
    table, counts = block_mask.kv_indices[:, 0, 0], block_mask.kv_num_blocks[:, 0]
    listed = table.masked_fill(torch.arange(table.shape[1]) >= counts, -1)
    in_block = (listed[:, :, None] == slots // block_mask.BLOCK_SIZE[1]).any(1)
    mask = in_block & block_mask.mask_mod(torch.arange(len(query))[:, None], 0, 0, slots)
    scores = query @ keys.mT * scale
    scores = (score_mod(scores, 0, 0, 0, 0) if score_mod else scores).masked_fill(
        ~mask[:, None, None], -torch.inf
    )
    output = scores.softmax(-1) @ values.where(in_block[:, None, :, None], 0)  # other blocks are never read
    return (output, SimpleNamespace(lse=scores.logsumexp(-1))) if return_aux else output


@pytest.fixture
def sample_graphed(tiny, monkeypatch):
    allocate = KvCache.__init__

    def allocate_nans(cache, *arguments):  # the worst that unused memory can hold
        allocate(cache, *arguments)
        for layer in cache.layers.values():
            layer.fill_(torch.nan)

    def sample(recorder, requests, kernel=attend_by_block_mask, family="qwen3"):
        with monkeypatch.context() as patch:
            patch.setattr(KvCache, "__init__", allocate_nans)
            patch.setattr(graphs, "recorder", lambda device: recorder)
            if kernel:
                patch.setattr(paged_attention, "flex_kernel", lambda: kernel)
            runtime = load_runtime(tiny(family), sampling__cache_tokens=1024)
            return runtime, sample_all(runtime, requests)

    return sample


def uneven_requests():
    lengths = {"a": (5, 30), "b": (40, 24)}
    return [
        Request(policy, tuple(range(3, 3 + prompt)), (1, 2, 3), reply, ignore_eos=True)
        for policy, (prompt, reply) in lengths.items()
    ]


def test_the_step_is_one_graph_with_no_sync_inside(tiny, sample_graphed):
    tracer, requests = Tracer(), uneven_requests()
    runtime, results = sample_graphed(tracer, requests)
    assert ids_of(results) == ids_of(sample_all(load_runtime(tiny("qwen3")), requests))
    assert largest_gap(runtime, requests, results) < 1e-4
    (graph,) = tracer.traced
    assert tracer.works and tracer.replays == 30 - 2
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    assert len(calls) > 100
    assert [node for node in calls if any(f"aten.{name}" in str(node.target) for name in SYNCS)] == []
    indices = [
        index for node in calls if "aten.index.T" in str(node.target) for index in node.args[1] if index
    ]
    assert indices and all(index.meta["val"].dtype != torch.bool for index in indices)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_the_step_with_fixed_shapes_has_windows_caps_and_sinks(tiny, sample_graphed, family):
    recorder, requests = Direct(), uneven_requests()
    _, results = sample_graphed(recorder, requests, family=family)
    assert recorder.works and recorder.traced
    assert largest_gap(load_runtime(tiny(family), packed=False), requests, results) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_the_compiled_kernel_reads_the_page_table(tiny, sample_graphed, family):
    recorder, requests = Direct(), uneven_requests()
    _, results = sample_graphed(recorder, requests, kernel=None, family=family)
    assert recorder.works and recorder.traced
    assert ids_of(results) == ids_of(sample_all(load_runtime(tiny(family)), requests))


@pytest.mark.parametrize("fault", ["differs", "fails"])
def test_a_faulty_graph_gives_way_and_changes_no_reply(tiny, sample_graphed, caplog, fault):
    def faulty(query, *rest, **options):
        if fault == "fails":
            raise RuntimeError("no kernel")
        return attend_by_block_mask(query, *rest, **options).flip(0)

    tracer, requests = Tracer(), uneven_requests()
    _, results = sample_graphed(tracer, requests, faulty)
    assert not tracer.works and caplog.text.count("cannot run as a graph") == 1
    assert ids_of(results) == ids_of(sample_all(load_runtime(tiny("qwen3")), requests))


def test_eight_policies_take_the_operations_of_one(tiny, monkeypatch):
    steps, step = [], Decoder.step

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            steps[-1][str(operation)] += 1
            return operation(*args, **kwargs or {})

    def counted(self, rows):
        steps.append(Counter())
        with Count():
            step(self, rows)

    monkeypatch.setattr(Decoder, "step", counted)
    for roles in ("a", "abcdefgh"):
        requests = [Request(roles[row % len(roles)], (3 + row, 4, 5), (1,), 1) for row in range(8)]
        sample_all(load_runtime(tiny(), roles=roles), requests)
    one, eight = steps
    assert one == eight and one.total() > 50


@pytest.mark.parametrize("faulty", [False, True])
def test_a_self_checked_device_takes_the_plain_path_if_they_differ(tiny, monkeypatch, caplog, faulty):
    requests, write = mixed_requests(), KvCache.write
    expected = sample_all(load_runtime(tiny()), requests)
    monkeypatch.setattr(factory, "_SELF_CHECKED", ("cpu",))
    if faulty:
        monkeypatch.setattr(KvCache, "write", lambda *arguments: write(*arguments[:-1], 2 * arguments[-1]))
    runtime = load_runtime(tiny())
    assert isinstance(runtime.pool.scorers["a"], PackedModel) != faulty
    assert ("the sampler's log-probs differ" in caplog.text) == faulty
    assert ids_of(sample_all(runtime, requests)) == ids_of(expected)
