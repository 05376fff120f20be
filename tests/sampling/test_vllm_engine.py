"""Against real vLLM: an engine that the sampler starts, and a `vllm serve`. Run by scripts/test-vllm."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from tiny_models import ids_of, largest_gap, load_runtime, sample_all, save_tiny_model, scramble

from marl_llm import InputError, TrainingError, load_config, train
from marl_llm.config.schema import EnvSettings, EvalSettings
from marl_llm.env.isolation.environment import on_threads
from marl_llm.learning.batch import TrainSample
from marl_llm.model.backbone import LoraWeights
from marl_llm.model.trie import ScoredSequence
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.choices import sample_choices
from marl_llm.rollout.runner import role_clients
from marl_llm.sampling.native.sampler import PolicyVersion, SequenceState
from marl_llm.sampling.vllm.sampler import check_vllm, start_vllm
from marl_llm.types import Candidate, Decision, Format, Request, SamplingParams
from marl_llm.utils.aio import run_sync

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="see scripts/test-vllm")]

SHORT, LONG = (1, 40, 41), tuple(3 + 7 * place % 250 for place in range(300))  # LONG fills cache blocks
EOS_IDS = list(range(200, 215))  # besides the tokenizer's
SMALL = {"enforce_eager": True, "max_num_seqs": 32}
SHAPE = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.08}  # heads of 32 at least


@pytest.fixture(scope="module", autouse=True)
def variables():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # one process less to start
        patch.setenv("TORCHDYNAMO_DISABLE", "1")  # needs no compiler
        patch.setenv("VLLM_API_KEY", "a-key-for-tests")
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", head_dim=32, **SHAPE)
    defaults = {"do_sample": True, "top_k": 1, "top_p": 0.5, "repetition_penalty": 1.5, "max_new_tokens": 2}
    Path(folder, "generation_config.json").write_text(json.dumps(defaults | {"eos_token_id": EOS_IDS}))
    return folder


@contextlib.contextmanager
def serving(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}"]
    command += ["--dtype=float32", "--enforce-eager", "--max-num-seqs=32", *flags]
    extra = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    extra["VLLM_LOGGING_LEVEL"] = "WARNING"
    process = subprocess.Popen(command, env=os.environ | extra, start_new_session=True)
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    try:
        wait_until(is_up, 900)
        yield url
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def server(model, variables):
    # So many slots that the last stays empty: the CPU kernels of vLLM 0.32 apply it to the base model.
    flags = ["--enable-lora", "--max-loras=256", "--logprobs-mode=processed_logprobs"]
    with serving(model, *flags, "--enable-prompt-tokens-details") as url:
        yield url


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def with_sampling(team_spec, **sampling):
    values = team_spec.config.model_dump() | {"sampling": {"backend": "vllm", **sampling}}
    return TeamSpec(load_config(values), team_spec.policies, team_spec.models)


@pytest.fixture(scope="module", params=["local", "server"])
def opened(request, model):
    """The learner is plain Transformers and PEFT. The local engine goes through its sleep and wake calls."""
    policies = {"a": "a", "b": "b", "c": "frozen"}
    runtime = load_runtime(model, packed=False, roles="abc", policies=policies)
    where = (
        {"engine_args": SMALL} if request.param == "local" else {"server": request.getfixturevalue("server")}
    )
    runtime.team_spec = with_sampling(runtime.team_spec, **where)
    check_vllm(runtime.team_spec)
    runtime.sampler = start_vllm(runtime.team_spec, torch.float32, shares_gpu=True)
    yield runtime
    runtime.sampler.close()


@pytest.fixture
def team(opened):
    scramble(opened)
    opened.sampler.release()
    opened.sampler.counts()
    return opened


def engine_of(team):
    (adapters,) = team.sampler.adapters.values()
    return adapters.engine


def held(team):
    """How many adapters the engine has, and the names of those on disk."""
    engine, url = engine_of(team), team.team_spec.config.sampling.server
    if url:
        headers = {"Authorization": f"Bearer {os.environ['VLLM_API_KEY']}"}
        loaded = len(httpx.get(f"{url}/v1/models", headers=headers).json()["data"]) - 1
    else:
        loaded = len(team.sampler.run(engine.call("list_loras")))
    return loaded, {path.name for path in engine.folder.iterdir()}


def test_the_engine_takes_the_batch_sizes_for_throughput(team):
    if not team.team_spec.config.sampling.server:  # a server has its own
        assert team.sampler.run(engine_of(team).call("batch_tokens")) > 2048  # vLLM's fallback


def test_two_adapters_and_the_base_in_one_batch_match_the_learner(team):
    requests = [
        Request(policy, prompt, (1, 2, 2**63 - 1), 8, SamplingParams(temperature, ignore_eos=True))
        for policy in ("a", "b", "frozen")
        for prompt in (SHORT, LONG)
        for temperature in (0, 0.5, 1.0, 1.6)
    ]
    results = sample_all(team, requests)
    print(f"largest gap: {(gap := largest_gap(team, requests, results)):.1e}")
    assert gap < 1e-3
    for other in ("b", "frozen"):
        assert (
            largest_gap(team, [replace(request, policy=other) for request in requests[:8]], results[:8]) > 0.1
        )
    assert (
        largest_gap(team, [replace(request, policy="frozen") for request in requests[8:16]], results[8:16])
        > 0.1
    )
    assert "vllm" not in sys.modules


def test_choices_have_the_learners_probabilities(team):
    choices = {(50, 2): "a", (50, 60, 2): "ab", (51, 2): "c"}
    replies = run_sync(
        sample_choices(team.sampler, Request("a", SHORT, tuple(range(60)), 1, SamplingParams(1.6)), choices)
    )
    assert {reply.text for reply in replies} == set(choices.values())
    for reply in set(replies):
        allowed = tuple(own for own in reply.allowed if len(own) > 1)
        row = ScoredSequence(SHORT + reply.token_ids, (3, 4)[: len(allowed)], 1.6, allowed)
        expected = team.pool.scorers["a"].score("a", [row]).logprobs.tolist()
        assert reply.logprobs[: len(allowed)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("thinks", [False, True])
def test_replies_fit_their_format_and_have_the_learners_probabilities(team, thinks):
    properties = {"why": {"type": "string", "maxLength": 5}, "steps": {"type": "integer", "maximum": 99}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    client = role_clients(team.team_spec)["a"]
    client = replace(client, params=SamplingParams(1.3), chat_template_args={"enable_thinking": thinks})
    formats = [Format.of(schema), Format.of(re.compile(r"[ab]{2,4}-\d")), None]
    requests = [client.request(client.encode("Go", each), (1, 2, 3), max_new_tokens=80) for each in formats]
    others = [replace(requests[2], grammar="start: lost"), replace(requests[0], params=SamplingParams(1e-40))]

    async def together():
        work = (client.sample(team.sampler, request) for request in requests + others)
        return await asyncio.gather(*work, return_exceptions=True)

    *results, refused, cold = run_sync(together())
    assert isinstance(refused, TrainingError)
    assert all(json.loads(reply.answer).keys() == properties.keys() for reply in results[0] + cold)
    assert all(formats[1].pattern.fullmatch(reply.answer) for reply in results[1])
    assert any(reply.stop_reason == "eos" for reply in results[0])
    for request, replies in zip(requests, results, strict=True):
        decision = Decision("a", "a", "a", 0, "", request.prompt_ids, 1.3, None)
        rows = [TrainSample.of(decision, Candidate(reply, {}, None)) for reply in replies]
        expected = team.pool.scorers["a"].score("a", [row.sequence for row in rows]).logprobs.tolist()
        assert [p for row in rows for p in row.sampled_logprobs] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("sleep", [False, True])
def test_an_update_is_followed_though_the_prefix_is_cached(team, sleep):
    requests = [Request("a", LONG, (1,), 4, SamplingParams(ignore_eos=True))]
    old = sample_all(team, requests)
    assert (count := team.sampler.counts()["a"]).computed == count.represented == len(LONG) + 3
    sample_all(team, requests)
    assert team.sampler.counts()["a"].computed < len(LONG) / 2
    if sleep:
        team.sampler.release()
    scramble(team, seed=1, version=0)  # the number repeats, as after a resume
    assert largest_gap(team, requests, sample_all(team, requests)) < 1e-3
    assert largest_gap(team, requests, old) > 0.05


def test_only_an_engine_of_ours_sleeps_and_it_keeps_its_adapters(team):
    requests = [Request("a", LONG, (1,), 4, SamplingParams(ignore_eos=True))]
    sample_all(team, requests)
    team.sampler.release()
    team.sampler.counts()
    assert largest_gap(team, requests, sample_all(team, requests)) < 1e-3
    cache_was_dropped = team.sampler.counts()["a"].computed > len(LONG)
    assert cache_was_dropped == (team.team_spec.config.sampling.server is None)


def test_old_versions_are_released_and_no_name_comes_back(team):
    seen = set()
    for version in range(4):
        scramble(team, seed=version, version=version)
        results = sample_all(team, [Request(policy, SHORT, (0,), 1) for policy in "ab"])
        team.sampler.release()
        loaded, names = held(team)
        assert [reply.version for (reply,) in results] == [version] * 2
        assert loaded == len(names) == 2
        assert not names & seen
        seen |= names


def test_a_running_request_finishes_on_its_own_version(team):
    request = Request("a", SHORT, (1, 2), 200, SamplingParams(ignore_eos=True))

    async def overlap():
        running = asyncio.create_task(team.sampler.sample(request))
        await asyncio.sleep(0)
        await asyncio.to_thread(scramble, team, 1, 1)
        assert not running.done()
        return await asyncio.gather(running, team.sampler.sample(replace(request, max_new_tokens=4)))

    old, new = asyncio.run(overlap())
    assert [reply.version for reply in old + new] == [0, 0, 1, 1]
    assert largest_gap(team, [request], [new]) < 1e-3
    scramble(team)
    assert largest_gap(team, [request], [old]) < 1e-3


def test_seeds_decide_and_the_models_defaults_do_not(team):
    request = Request("a", SHORT, tuple(range(8)), 16, SamplingParams(ignore_eos=True))
    others = replace(request, seeds=tuple(range(8, 16)))
    (first,) = ids_of(sample_all(team, [request]))
    different, backwards = ids_of(sample_all(team, [others, replace(request, seeds=request.seeds[::-1])]))
    assert backwards[::-1] == first
    assert len({*first, *different}) == 16
    assert {len(ids) for ids in first} == {16}


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_replies_end_as_the_torch_samplers_do(team, ignore_eos):
    request = Request(
        "a",
        SHORT,
        tuple(range(300)),
        10,
        SamplingParams(2.0, stop=("a", "e", "<s>", "</s>"), ignore_eos=ignore_eos),
    )
    (completions,) = sample_all(team, [request])
    for completion in completions:
        oracle = SequenceState(request, PolicyVersion("a", 0, {}), 0, team.pool.scorers["a"].backbone.info)
        for token, logprob in zip(completion.token_ids, completion.logprobs, strict=True):
            assert oracle.stop_reason is None
            oracle.append(token, logprob)
        assert oracle.completion() == completion
    endings = {(completion.stop_reason, completion.token_ids[-1]) for completion in completions}
    assert {reason for reason, _ in endings} == {"stop", "length"} | (set() if ignore_eos else {"eos"})
    assert ("stop", 1) in endings  # a special token as a stop string
    assert ignore_eos or {("eos", 2), ("eos", 200)} <= endings


def test_a_reply_goes_on_after_a_tools_output(team):
    environment = on_threads(EnvSettings(id="toy_envs:Interrupted", args={"pauses": "ABCD"}))
    episodes = team.play(environment, range(40), "train", EvalSettings(temperature=1.0))
    moves = [move for episode in episodes for move in episode.moves()]
    rows = [TrainSample.of(*move) for move in moves if len(move.candidate.completion.spans) > 2]
    with torch.no_grad():
        scored = team.pool.scorers["a"].score("a", [row.sequence for row in rows]).logprobs.tolist()
    assert rows and scored == pytest.approx([p for row in rows for p in row.sampled_logprobs], abs=1e-3)


def test_cancelled_requests_leave_nothing(team):
    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(
                team.sampler.sample(Request("a", SHORT, (1, 2), 2000, SamplingParams(ignore_eos=True))), 0.5
            )

    asyncio.run(give_up())
    scramble(team, seed=1, version=1)
    requests = [Request(policy, SHORT, (1,), 2) for policy in "ab"]
    assert largest_gap(team, requests, sample_all(team, requests)) < 1e-3
    team.sampler.release()
    loaded, names = held(team)
    assert loaded == len(names) == 2


@pytest.mark.parametrize(("old", "new"), [("model.", "model.language_model."), ("v_proj", "value")])
def test_layers_that_the_engine_would_ignore_raise(team, old, new):
    weights = team.pool.scorers["a"].backbone.adapter("a")
    zero = {
        layer.replace(old, new): LoraWeights(down, 0 * up, scale)
        for layer, (down, up, scale) in weights.items()
    }
    with pytest.raises(InputError, match=f"lora.targets: .*{new}"):
        team.sampler.publish("a", zero, 9)
    assert sample_all(team, [Request("a", SHORT, (1,), 1)])[0][0].version == 0


def test_a_request_that_the_engine_refuses_is_an_error_and_harms_no_other(team):
    with pytest.raises(TrainingError, match="vocab"):
        sample_all(team, [Request("a", (1, 100_000), (1, 2), 2)])
    assert len(sample_all(team, [Request("a", SHORT, (1, 2), 2)])[0]) == 2


def check_training(quick, folder, model, sampling, **roles):
    quick["model"]["name"], quick["roles"] = model, roles
    quick["sampling"] |= {"backend": "vllm", "adapter_dir": str(folder / "adapters"), **sampling}
    before = set(psutil.Process().children(recursive=True))
    metrics = train(quick, ["train.steps=4", "eval.every=2"], out=folder / "run").metrics
    assert len(metrics) == 4
    assert metrics["policy/first/grad_norm"].iloc[0] > 0
    assert metrics["logprob_gap"].max() < 1e-3
    assert list((folder / "adapters").iterdir()) == []
    left = set(psutil.Process().children(recursive=True)) - before
    assert not [process for process in left if is_alive(process) and "vllm.worker" in str(process.cmdline())]


def test_training_with_an_engine_for_each_of_two_models(quick, tmp_path, model, tiny):
    check_training(quick, tmp_path, model, {"engine_args": SMALL}, second={"model": tiny(**SHAPE)})


def test_training_against_a_server(quick, tmp_path, model, server):
    check_training(quick, tmp_path, model, {"server": server})


def test_training_a_program(quick, tmp_path, model, server):
    quick["env"] = {"id": "program", "args": {"run": "programs:relay", "roles": ["first", "second"]}}
    check_training(quick, tmp_path, model, {"server": server})


def test_two_runs_share_a_server_and_load_again_what_it_forgot(model, server):
    requests = [Request("a", LONG, (1,), 4, SamplingParams(ignore_eos=True))]
    runs = [load_runtime(model, sampling={"backend": "vllm", "server": f"{server}/v1/"}) for _ in range(2)]
    scramble(runs[1], seed=5)
    for run in runs:
        assert largest_gap(run, requests, sample_all(run, requests)) < 1e-3
    runs[0].sampler.close()
    engine = engine_of(runs[1])
    for adapter in engine.folder.iterdir():
        runs[1].sampler.run(engine.unload(adapter))
    assert largest_gap(runs[1], requests, sample_all(runs[1], requests)) < 1e-3
    runs[1].sampler.close()


def test_a_server_that_does_not_suit_is_refused(model, server, tiny, monkeypatch):
    def check(name=model, **overrides):
        check_vllm(with_sampling(load_runtime(name, **overrides).team_spec, server=server))

    with pytest.raises(InputError, match="--served-model-name"):
        check(tiny())
    with pytest.raises(InputError, match="--max-lora-rank of at least 32"):
        check(lora__rank=32)
    monkeypatch.setenv("VLLM_API_KEY", "another")
    with pytest.raises(InputError, match="VLLM_API_KEY"):
        check()


def test_a_server_with_default_settings_is_refused(model):
    with serving(model, "--max-model-len=512") as url:
        with pytest.raises(InputError, match=r"model\.context=512"):
            check_vllm(with_sampling(load_runtime(model).team_spec, server=url))
        with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
            check_vllm(with_sampling(load_runtime(model, model__context=512).team_spec, server=url))


def test_an_engine_that_cannot_start_says_why(model, tmp_path):
    arguments = SMALL | {"max_loras": 4, "max_cpu_loras": 1}
    team_spec = with_sampling(load_runtime(model).team_spec, engine_args=arguments, adapter_dir=str(tmp_path))
    with pytest.raises(InputError, match=r"sampling\.engine_args: .*max_cpu_loras \(1\) must be"):
        start_vllm(team_spec, torch.float32)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(InputError, match="Did you mean 'enforce_eager'"):
        check_vllm(with_sampling(team_spec, engine_args={"enforce-eager": True}))


def test_an_engine_that_dies_is_an_error_not_a_hang(model):
    team = load_runtime(model, sampling={"backend": "vllm", "engine_args": SMALL})
    worker = psutil.Process(engine_of(team).process.pid)
    processes = [psutil.Process(os.getpgid(worker.pid)), *worker.children(recursive=True)]
    threading.Timer(0.3, worker.kill).start()
    with pytest.raises(TrainingError, match="its process has ended"):
        sample_all(team, [Request("a", SHORT, (1, 2), 2000, SamplingParams(ignore_eos=True))])
    wait_until(lambda: not any(map(is_alive, processes)), 30)
    team.sampler.close()


@pytest.mark.parametrize("ending", ["no close", "SIGKILL"])
def test_nothing_outlives_a_script(model, tmp_path_factory, ending):
    temporary, script = tmp_path_factory.mktemp("t"), tmp_path_factory.mktemp("script") / "unguarded.py"
    sampling = {"backend": "vllm", "engine_args": SMALL}
    script.write_text(
        f"from tiny_models import *\nteam = load_runtime({model!r}, sampling={sampling})\ninput('.')"
    )
    variables = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": str(Path(__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=variables, **pipes) as trainer:
        assert trainer.stdout.read(1) == b"."  # and vLLM has printed nothing among the results
        processes = psutil.Process(trainer.pid).children(recursive=True)
        assert len(processes) >= 2
        assert list(temporary.glob("marl-llm-*/v0-*"))
        trainer.kill() if ending == "SIGKILL" else trainer.communicate(b"\n")
    wait_until(lambda: not any(map(is_alive, processes)), 30)
    assert [path.name for path in temporary.iterdir() if not path.name.startswith("torchinductor")] == []


def test_a_real_model():
    team = load_runtime("HuggingFaceTB/SmolLM2-135M-Instruct", packed=False, model__context=1024)
    team.sampler = start_vllm(with_sampling(team.team_spec, engine_args=SMALL), torch.float32)
    prompt = (
        role_clients(team.team_spec)["a"]
        .encode("The goal is north-east, and the north side is open. " * 12)
        .ids
    )
    requests = [
        Request(p, prompt, (1, 2), 12, SamplingParams(t, ignore_eos=True)) for p in "ab" for t in (0.7, 1.0)
    ]
    with contextlib.closing(team.sampler):
        for version in (1, 2):
            scramble(team, seed=version, version=version)
            results = sample_all(team, requests)
            gap = largest_gap(team, requests, results)
            swapped = largest_gap(team, requests[::-1][:1], results[1:2])
            print(f"version {version}: largest gap {gap:.1e}; to the other role's adapter {swapped:.2f}")
            assert gap < 1e-3
            assert swapped > 0.1
