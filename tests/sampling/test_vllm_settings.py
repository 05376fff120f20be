"""What the vLLM sampler does before it has an engine. These need no vLLM."""

import asyncio
import contextlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from marl_llm import InputError, TrainingError, load_config
from marl_llm.model.backbone import LoraWeights
from marl_llm.model.loading import Weights, skeleton
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import assign_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.vllm import server as vllm_server
from marl_llm.sampling.vllm import settings
from marl_llm.sampling.vllm.engine import write_adapter
from marl_llm.sampling.vllm.sampler import check_vllm
from marl_llm.sampling.vllm.settings import Placement, engine_arguments


@pytest.fixture
def team_spec(tiny):
    def load(*overrides):
        config = load_config({"model": {"name": tiny()}, "sampling": {"backend": "vllm"}}, list(overrides))
        return TeamSpec.load(config, assign_policies(config, ["a", "b"]))

    return load


@pytest.fixture
def four_gpus(monkeypatch, tiny):
    skeleton(ModelInfo.load(tiny()))  # its late imports would take these GPUs for real, and for good
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-f00,7")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (64, 80))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampling.engine_args={logprobs_mode: raw_logprobs}"], "engine_args.logprobs_mode: leave this out"),
        (["sampling.engine_args={max_model_len: 9}"], "set model.context"),
        (["sampling.engine_args={load_format: dummy}"], "learner's weights"),
        (["sampling.temperature=2.5"], "sampling.temperature: .* 0.01 to 2"),
        (["roles.a.temperature=0.001"], "roles.a.temperature"),
        (["lora.rank=513"], "at most 512"),
        (["sampling.server=URL", "sampling.devices=[0]"], "sampling.devices: .* running server"),
        (["sampling.server=URL", "roles.a.model=OTHER"], "one base model"),
        (["sampling.server=URL", "sampling.adapter_dir=/dev/null/x"], "sampling.adapter_dir: cannot write"),
        (["sampling.server=URL"], "sampling.server: .* does not answer"),
        ([], "the extra 'vllm'"),
    ],
)
def test_refusals(team_spec, tiny, closed_port, monkeypatch, overrides, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    overrides = [pair.replace("URL", closed_port).replace("OTHER", tiny("qwen3")) for pair in overrides]
    with pytest.raises(InputError, match=message):
        check_vllm(team_spec(*overrides))


@pytest.mark.parametrize(
    ("overrides", "shares_gpu", "visible", "sleeps", "memory"),
    [
        ([], None, "4", True, 0.6),
        (["model.device=cuda:1", "train.max_staleness=1"], None, "5", False, 0.28),
        (["train.devices=[0]", "sampling.devices=[1, 2]"], None, "5,GPU-f00", False, 0.9),
        (["train.devices=[3]", "sampling.devices=[3]"], None, "7", True, 0.6),
        (["model.device=cpu"], None, "4", False, 0.9),
        (["sampling.devices=[1]"], False, "4,5,GPU-f00,7", False, 0.9),
    ],
)
def test_placement(team_spec, four_gpus, overrides, shares_gpu, visible, sleeps, memory):
    team = team_spec(*overrides)
    placement = Placement.of(team.config, shares_gpu)
    (arguments,) = engine_arguments(team, torch.bfloat16, placement).values()
    assert placement.variables() == {"CUDA_VISIBLE_DEVICES": visible}
    assert arguments.get("tensor_parallel_size", 1) == len(visible.split(","))
    assert (arguments["enable_sleep_mode"], arguments["gpu_memory_utilization"]) == (sleeps, memory)


def test_engines_split_a_card_and_make_room_for_their_own_adapters(team_spec, tiny, four_gpus, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "rank_pattern": {"q_proj": 20}}))
    roles = {"a": {"start_from": str(tmp_path)}, "b": {"model": tiny("qwen3")}}
    team = team_spec(
        f"roles={json.dumps(roles)}", "policies={a: a, b: frozen}", "sampling.engine_args={seed: 7}"
    )
    adapted, bare = engine_arguments(team, torch.float32, Placement.of(team.config, None)).values()
    assert adapted["gpu_memory_utilization"] + bare["gpu_memory_utilization"] == pytest.approx(0.6, abs=0.002)
    assert (adapted["max_lora_rank"], adapted["dtype"], adapted["seed"]) == (32, "auto", 7)
    assert "enable_lora" not in bare


@pytest.mark.parametrize(("family", "kinds"), [("llama", None), ("mixtral", "k_proj o_proj q_proj v_proj")])
def test_experts_get_no_room_for_adapters(team_spec, tiny, family, kinds):
    team = team_spec(f"model.name={tiny(family)}", "model.device=cpu")
    (arguments,) = engine_arguments(team, torch.float32, Placement([], False, False)).values()
    assert arguments.get("lora_target_modules") == (kinds and kinds.split())


@pytest.mark.parametrize(
    "placed", [["sampling.devices=[1, 2]"], ["ray.sampler_gpus=2", "ray.rollout_workers=1"]]
)
def test_heads_that_cannot_be_split_are_refused(team_spec, tiny, placed):
    model = tiny(hidden_size=72, num_attention_heads=9, num_key_value_heads=3)
    with pytest.raises(InputError, match=r"the 9 attention heads .* over 2 GPUs.* numbers: 1, 3, 9\."):
        check_vllm(team_spec(f"model.name={model}", *placed))


def test_gpt2_is_refused(team_spec, tiny):
    with pytest.raises(InputError, match="no adapters for GPT-2"):
        check_vllm(team_spec(f"model.name={tiny('gpt2')}"))


@pytest.mark.parametrize(
    ("overrides", "share", "fits"),
    [
        ([], 0.42, True),
        ([], 0.44, False),
        (["train.max_staleness=1"], 0.25, True),
        (["train.max_staleness=1"], 0.27, False),
        (["sampling.devices=[1]"], 0.9, True),
    ],
)
def test_the_engines_copy_must_fit_beside_the_learners(
    team_spec, four_gpus, monkeypatch, overrides, share, fits
):
    team = team_spec("model.dtype=bfloat16", *overrides)
    (info,) = team.models.values()
    monkeypatch.setattr(settings, "gpu_memory", lambda _: Weights.of(info, torch.bfloat16).nbytes / share)
    with contextlib.nullcontext() if fits else pytest.raises(InputError, match="its own copy of the weights"):
        settings.check_memory(team)


def test_a_written_adapter_keeps_each_layers_rank_and_scale(tiny, tmp_path):
    weights = {
        f"model.layers.{layer}.self_attn.q_proj": LoraWeights(
            torch.randn(rank, 32), torch.randn(32, rank), scale
        )
        for layer, rank, scale in [(0, 2, 0.5), (1, 5, 3.0)]
    }
    write_adapter(tmp_path / "adapter", weights, torch.float32)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny()), tmp_path / "adapter")
    for layer, (down, up, scale) in weights.items():
        change = model.base_model.model.get_submodule(layer).get_delta_weight("default")
        torch.testing.assert_close(change, scale * up @ down)


@pytest.fixture
def scripted_server():
    """Answers with the statuses in a list; None hangs up."""
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if status := statuses.pop(0):
                self.send_response(status)
                self.end_headers()

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", statuses
        server.shutdown()


def test_a_server_that_is_not_vllm_is_refused(team_spec, scripted_server, tmp_path):
    url, statuses = scripted_server
    statuses.append(200)
    with pytest.raises(InputError, match="does not answer like vLLM"):
        check_vllm(team_spec(f"sampling.server={url}", f"sampling.adapter_dir={tmp_path}"))
    assert list(tmp_path.iterdir()) == []


def test_a_busy_server_is_asked_again_but_not_for_ever(scripted_server, tmp_path):
    url, statuses = scripted_server
    statuses += [503, None, 200, 503, 503, 503, 400, 200]

    async def load_three_times():
        engine = vllm_server.ServerEngine(url, tmp_path, 1)
        engine._pauses = (0, 0)
        await engine.load(tmp_path)
        for message in ("status 503", "answered 400"):
            with pytest.raises(TrainingError, match=message):
                await engine.load(tmp_path)
        await engine.close()

    asyncio.run(load_three_times())
    assert statuses == [200]
