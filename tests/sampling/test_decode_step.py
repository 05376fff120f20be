"""The decode step as a GPU runs it. Here a traced graph stands in for CUDA's: neither runs Python again."""

import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from paged_reference import attend_densely
from tiny_models import ids_of, largest_gap, load_runtime, mixed_requests, sample_all, scramble
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from marl_llm.model.attention import AttentionOptions
from marl_llm.model.packed import PackedModel
from marl_llm.sampling.native import decode
from marl_llm.sampling.native.decode import Decoder
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.types import Request, SamplingParams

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


class Tracer(decode.Recorder):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.traced, self.replays = [], 0

    def new_pool(self):
        return None

    def _record(self, function, buffers, pool):
        self.traced.append(graph := make_fx(lambda *inputs: function(*inputs))(*buffers))

        def replay():
            self.replays += 1
            return graph(*buffers)

        return replay


class Direct(Tracer):
    def _record(self, function, buffers, pool):
        self.traced.append(function)
        return lambda: function(*buffers)


layers = {}  # of the newest cache, by address


@torch.library.custom_op("tests::attend", mutates_args=())
def opaque(
    address: Tensor,
    size: int,
    inputs: list[Tensor],
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """One operation in a trace, as the kernel is in a CUDA graph."""
    return attend_densely(
        layers[int(address)], size, *inputs, AttentionOptions(scale, window, softcap, sinks)
    )


def stand_in(address, size, *inputs):
    return opaque(address, size, list(inputs[:-1]), *inputs[-1])


@pytest.fixture
def graphed(tiny, monkeypatch):
    """Gives a runtime whose decode steps go to `recorder`, with a cache that grows like a GPU's."""
    allocate = KvCache._allocate

    def allocate_nans(cache, slots):  # the worst that unused memory can hold
        allocate(cache, slots if hasattr(cache, "addresses") else 0)
        for layer in cache.layers.values():
            layer[cache._cleared :] = torch.nan
        layers.clear()
        layers.update({layer.data_ptr(): layer for layer in cache.layers.values()})

    def load(recorder, kernel=stand_in, family="qwen3", **settings):
        monkeypatch.setattr(KvCache, "_allocate", allocate_nans)
        module = SimpleNamespace(attend_in_pages=kernel)
        monkeypatch.setitem(sys.modules, "marl_llm.sampling.native.paged_kernel", module)
        with monkeypatch.context() as patch:
            patch.setattr(decode, "recorder", lambda device: recorder)
            return load_runtime(tiny(family), sampling__cache_tokens=1024, **settings)

    return load


def uneven_requests():
    lengths = {"a": (5, 30), "b": (40, 24)}
    return [
        Request(policy, tuple(range(3, 3 + prompt)), (1, 2, 3), reply, SamplingParams(ignore_eos=True))
        for policy, (prompt, reply) in lengths.items()
    ]


def test_the_step_is_one_graph_with_no_sync_inside(tiny, graphed):
    tracer, requests = Tracer(), uneven_requests()
    results = sample_all(runtime := graphed(tracer), requests)
    assert ids_of(results) == ids_of(sample_all(load_runtime(tiny("qwen3")), requests))
    assert largest_gap(runtime, requests, results) < 1e-4
    (graph,) = tracer.traced
    # The prefill gives the first token, and replies lose a step where they part.
    assert tracer.works and tracer.replays == 29 + 1 - 2
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    assert len(calls) > 100
    assert [node for node in calls if any(f"aten.{name}" in str(node.target) for name in SYNCS)] == []


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_the_step_with_fixed_shapes_has_windows_caps_and_sinks(tiny, graphed, family):
    recorder, requests = Direct(), uneven_requests()
    results = sample_all(graphed(recorder, family=family), requests)
    assert recorder.works and recorder.traced
    assert largest_gap(load_runtime(tiny(family), packed=False), requests, results) < 1e-4


@pytest.mark.parametrize("rows", [3, 128])
def test_running_ahead_changes_no_reply(tiny, graphed, rows):
    """These replies share rows, part, stop at strings, and outgrow the cache."""
    requests = [*mixed_requests(), Request("a", (3, 4), (1, 2, 3), 1, allowed=(7, 9, 11))]
    runtime = graphed(recorder := Direct(), sampling__max_rows=rows)
    results = sample_all(runtime, requests)
    assert recorder.works and recorder.traced
    assert ids_of(results) == ids_of(sample_all(load_runtime(tiny("qwen3"), packed=False), requests))
    assert largest_gap(runtime, requests[:-1], results[:-1]) < 1e-4


def test_running_ahead_changes_no_reply_under_a_grammar(tiny, graphed):
    """These replies part where the grammar lets them, and then differ in what it allows."""
    grammar = "start: /x(a[0-9]{3}|b[^b]+b|c)/ <[2]>"
    ruled = Request("a", (3, 4), tuple(range(8)), 12, SamplingParams(5.0), grammar=grammar)
    requests = [ruled, *uneven_requests()]
    found = sample_all(graphed(Direct(), sampling__max_rows=5), requests)
    expected = sample_all(load_runtime(tiny("qwen3"), packed=False), requests)
    assert ids_of(found) == ids_of(expected)
    assert [reply.allowed for reply in found[0]] == [reply.allowed for reply in expected[0]]
    assert len({reply.token_ids[1] for reply in found[0]}) > 1


def test_a_graph_serves_later_rollouts_with_other_adapters_and_another_cache(graphed):
    tracer, captured = Tracer(), []
    runtime = graphed(tracer, roles__b__rank=3)
    for version, policies in enumerate(["b", "ba", "ab", "a", "b"]):
        scramble(runtime, version, version)
        requests = [
            Request(one, tuple(range(3, 15 + version)), (1, 2), 5, SamplingParams(ignore_eos=True))
            for one in policies
        ]
        assert largest_gap(runtime, requests, sample_all(runtime, requests)) < 1e-4
        runtime.sampler.release()
        captured.append(len(tracer.traced))
    assert captured == [1, 2, 2, 2, 2]  # once more when the adapters need more room
    assert tracer.works and tracer.replays == 2 * 3 + 3 * 5


def test_a_graph_never_reads_whole_weights_of_an_earlier_version(graphed):
    tracer, requests = Tracer(), [Request("a", (3, 4, 5), (1, 2), 5, SamplingParams(ignore_eos=True))]
    runtime = graphed(tracer, roles="a", train__full=True)
    for version in range(2):
        for parameter in runtime.pool.scorers["a"].backbone.parameters("a").values():
            parameter.data = 1.1 * parameter.data
        runtime.publish(version)
        assert largest_gap(runtime, requests, sample_all(runtime, requests)) < 1e-4
    assert tracer.works and len(tracer.traced) == 2


@pytest.mark.parametrize("fault", ["differs", "fails"])
def test_a_faulty_graph_gives_way_and_changes_no_reply(tiny, graphed, caplog, fault):
    def faulty(*arguments):
        if fault == "fails":
            raise RuntimeError("no kernel")
        return stand_in(*arguments).flip(1)

    tracer, requests = Tracer(), uneven_requests()
    results = sample_all(graphed(tracer, faulty), requests)
    assert not tracer.works and caplog.text.count("cannot run as a graph") == 1
    assert ids_of(results) == ids_of(sample_all(load_runtime(tiny("qwen3")), requests))


def test_a_capture_that_runs_out_of_memory_is_made_again(tiny, graphed, caplog):
    faults = [torch.OutOfMemoryError()]

    def cramped(*arguments):
        if faults:
            raise faults.pop()
        return stand_in(*arguments)

    recorder, requests = Tracer(), uneven_requests()
    results = sample_all(graphed(recorder, cramped), requests)
    assert recorder.works and recorder.replays and caplog.text.count("Out of memory") == 1
    assert ids_of(results) == ids_of(sample_all(load_runtime(tiny("qwen3")), requests))


def test_eight_policies_take_the_operations_of_two(tiny, monkeypatch):
    steps, step = [], Decoder.launch

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            steps[-1][str(operation)] += 1
            return operation(*args, **kwargs or {})

    def counted(*arguments):
        steps.append(Counter())
        with Count():
            return step(*arguments)

    monkeypatch.setattr(Decoder, "launch", counted)
    for roles in ("ab", "abcdefgh"):
        params = SamplingParams(ignore_eos=True)
        requests = [Request(roles[row % len(roles)], (3 + row, 4, 5), (1,), 2, params) for row in range(8)]
        sample_all(load_runtime(tiny(), roles=roles), requests)
    _, two, _, eight = steps  # the first tokens come from the prefill
    assert two == eight and two.total() > 50


def test_a_first_token_takes_one_pass_and_none_if_its_prompt_has_come_before(tiny, monkeypatch):
    runtime, passes, run = load_runtime(tiny()), [], PackedModel.run
    monkeypatch.setattr(PackedModel, "run", lambda *given: passes.append(len(given[1])) or run(*given))

    def sample(prompt, tokens=1):
        passes.clear()
        requests = [Request("a", prompt, (1,), tokens, SamplingParams(ignore_eos=True))]
        results = sample_all(runtime, requests)
        taken = list(passes)
        assert largest_gap(runtime, requests, results) < 1e-4
        return taken

    assert sample((3, 4, 5, 6)) == [4]
    assert sample((3, 4, 5, 6)) == []
    assert sample((3, 4, 5, 6), tokens=3) == [1, 1]
    assert sample((3, 4, 5)) == [1]  # its keys are stored, but not its hidden state
    scramble(runtime)
    assert sample((3, 4, 5, 6)) == [4]
