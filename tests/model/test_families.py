"""Each family from training to export, the trial that chooses its path, and the layers that are adapted."""

import json
import re
from pathlib import Path

import pytest
import torch
from finished_runs import adapters
from peft import PeftModel
from tiny_models import FAMILIES, VISION, load_runtime, random_tree, sample_all, tiny_tokenizer
from transformers import AutoConfig

from marl_llm import evaluate, load_team, train
from marl_llm.errors import InputError
from marl_llm.model.loading import Weights
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel
from marl_llm.model.trie import ScoredSequence
from marl_llm.policies.model_info import ModelInfo
from marl_llm.types import Request, SamplingParams

QUICK = ("qwen3_moe", "lfm2", "mistral3")
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


def assert_same_logprobs(first, second):
    sequences = random_tree(0)
    with torch.no_grad():
        scores = [runtime.pool.scorers["a"].score("a", sequences).logprobs for runtime in (first, second)]
    torch.testing.assert_close(*scores, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
@pytest.mark.slow
def test_a_run_shares_tokens_resumes_evaluates_and_exports_what_peft_loads(
    command, quick, tiny, tmp_path, family
):
    settings = {"model.name": tiny(family), "train.episodes_per_step": 4, "algorithm.group_size": 8}
    whole = train(quick, settings, out=tmp_path / "whole")
    train(quick, settings | {"train.steps": 1}, out=tmp_path / "run")
    run = train(quick, settings, out=tmp_path / "run", resume=True)
    assert adapters(run) == adapters(whole)
    totals = run.metrics.sum()
    for part in ("sampler", "learner"):
        computed, represented = (
            totals[f"policy/first/{part}_tokens_{k}"] for k in ("computed", "represented")
        )
        assert 0 < computed < represented / 2
    assert run.metrics["logprob_gap"].max() < 1e-4
    assert evaluate(run)["episodes"] == 6

    assert command("export", run.path, "--out", tmp_path / "team")[0] == 0
    team = load_team(tmp_path / "team", {"model.name": tiny(family), "env.id": "toy_envs:Relay"})
    assert team.reply("first", "hi") == load_team(run.path).reply("first", "hi")
    base = ModelInfo.load(tiny(family)).auto_class.from_pretrained(tiny(family))
    ids = (5, 9, 200, 17, 4)
    ours = load_runtime(tiny(family), roles=["first"], train__start_from=str(run.path), scrambled=False)
    with torch.no_grad():
        before = base(torch.tensor([ids])).logits[0, 3].log_softmax(-1)[4]
        adapted = PeftModel.from_pretrained(base, tmp_path / "team/adapters/first")
        after = adapted(torch.tensor([ids])).logits[0, 3].log_softmax(-1)[4]
        scored = ours.pool.scorers["first"].score("first", [ScoredSequence(ids, (4,))]).logprobs
    assert abs(scored - after) < 2e-5 < abs(before - after) / 10


def test_no_layer_is_replaced_by_a_kernel_from_the_hub(tiny, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert not load_runtime(tiny()).pool.scorers["a"].backbone.model.use_kernels


@pytest.mark.parametrize("family", ["cohere", "phi", "gpt_neox", "starcoder2", "glm4"])
def test_a_family_that_nothing_names_is_packed_if_the_trial_agrees(tiny, family):
    packed = load_runtime(tiny(family))
    assert isinstance(packed.pool.scorers["a"], PackedModel)
    assert_same_logprobs(packed, load_runtime(tiny(family), packed=False))


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bloom", {}, "on a trial"),  # its positions are in the mask
        ("diffllama", {"attention_dropout": 0.0}, "on a trial"),
        (
            "gemma3_text",
            {"use_bidirectional_attention": True, "layer_types": 2 * ["full_attention"]},
            "its logits differed",
        ),
        ("olmo2", {"sliding_window": 500}, "another window than its configuration gives"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 16}, "'chunked_attention'"),
        ("phi3", {"rope_parameters": LONGROPE}, "depends on the length of the batch"),
    ],
)
def test_other_models_take_the_plain_path_unharmed_and_say_why(tiny, caplog, family, changes, reason):
    runtime = load_runtime(tiny(family, **changes))
    assert isinstance(runtime.pool.scorers["a"], PlainModel)
    assert re.search(f"takes the slower plain path: .*{reason}", caplog.text)
    assert_same_logprobs(runtime, load_runtime(tiny(family, **changes), packed=False))


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_hybrid_reads_each_prompt_once_and_all_policies_in_one_batch(tiny, monkeypatch, family):
    runtime, batches, call = load_runtime(tiny(family)), [], PackedModel.call

    def noted(self, apply, ids, **arguments):
        batches.append(tuple(ids.shape))
        return call(self, apply, ids, **arguments)

    monkeypatch.setattr(PackedModel, "call", noted)
    prompts = {"a": tuple(range(3, 33)), "b": tuple(range(50, 70))}
    sample_all(
        runtime,
        [Request(name, ids, (1, 2, 3), 2, SamplingParams(ignore_eos=True)) for name, ids in prompts.items()],
    )
    assert batches == [(2, 30), (6, 1)]


@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
def test_a_vision_tower_gets_no_adapter(tiny, family, targets):
    adapter = load_runtime(tiny(family), lora__targets=targets).pool.scorers["b"].backbone.adapter("b")
    assert len(adapter) == (14 if targets == "all-linear" else 2)
    assert all(".language_model." in name for name in adapter)


def test_beside_experts_only_attention_is_adapted_and_the_log_says_so(tiny, caplog):
    caplog.set_level("INFO", "marl_llm")
    model = tiny("qwen3_moe", mlp_only_layers=[0])
    assert len(load_runtime(model).pool.scorers["a"].backbone.adapter("a")) == 2 * 4
    assert "a: Adapted in the text decoder: q_proj, k_proj, v_proj, o_proj." in caplog.text


def test_experts_that_are_named_train_and_reload_on_the_plain_path(quick, tiny, tmp_path, caplog):
    settings = {"model.name": tiny("qwen3_moe"), "lora.targets": ["q_proj", "down_proj"]}
    run = train(quick, settings, out=tmp_path)
    assert "an adapter changes its experts" in caplog.text
    assert json.loads((tmp_path / "adapters/first/adapter_config.json").read_text())["target_parameters"]
    assert evaluate(run)["episodes"] == 6
    with pytest.raises(InputError, match=r"lora\.targets"):
        load_runtime(tiny("qwen3_moe"), lora__targets=["nothing", "down_proj"])


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "lfm2", "gemma3"])
def test_the_estimate_counts_the_real_weights(tiny, family):
    backbone = load_runtime(tiny(family), roles="a").pool.scorers["a"].backbone
    weights = Weights.of(backbone.info, torch.float32)
    adapter = sum(parameter.numel() for parameter in backbone.parameters("a").values())
    assert 8 * weights.adapter_per_rank == adapter
    assert weights.nbytes == 4 * (
        sum(parameter.numel() for parameter in backbone.model.parameters()) - adapter
    )


def test_a_dry_run_plans_a_large_mixture_for_machines_that_are_not_here(command, quick, tmp_path):
    sizes = {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "head_dim": 128}
    sizes |= {"num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768}
    AutoConfig.for_model("qwen3_moe", vocab_size=151_936, **sizes).save_pretrained(tmp_path)  # Qwen3-30B-A3B
    tiny_tokenizer().save_pretrained(tmp_path)
    (config := tmp_path / "config.yaml").write_text(json.dumps(quick | {"model": {"name": str(tmp_path)}}))
    placement = "sampling.backend=vllm", "sampling.devices=[62]", "train.devices=[63]"
    code, out, _ = command("train", config, "--dry-run", *placement)
    assert code == 0 and "weights 61.06" in out and "lacks the learner's GPU" in out
    assert command("train", config, *placement, "--out", tmp_path / "run")[0] == 2


def test_the_docs_list_each_tested_family_with_its_path(tiny):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = re.findall(r"^\|[^|]+\| (`[^|]+`) \| (packed|hybrid) \|", page, re.MULTILINE)
    listed = {name: path for names, path in rows for name in re.findall(r"`(\w+)`", names)}
    infos = {name: ModelInfo.load(tiny(name)) for name in FAMILIES}
    assert listed == {name: "hybrid" if info.recurrent_layers else "packed" for name, info in infos.items()}
