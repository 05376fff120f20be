"""Policies that train all of a model's weights, and what a run changed."""

import json

import pytest
import torch
from finished_runs import adapters
from safetensors.torch import load_file, save_file
from tiny_models import flat_gradient, load_runtime, random_tree
from transformers import AutoModelForCausalLM

from marl_llm import InputError, load_team, train
from marl_llm.export import export_team


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_the_packed_gradient_of_every_weight_is_the_plain_one(tiny, family):
    gradients = []
    for packed in True, False:
        runtime = load_runtime(tiny(family), packed, roles=["a"], train__full=True)
        scores = runtime.scorers["a"].score("a", random_tree(0), with_entropy=True)
        (scores.logprobs + 0.1 * scores.entropy).mean().backward()
        gradients.append(flat_gradient(runtime, "a"))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_a_full_policy_beside_lora_resumes_exports_and_loads_in_transformers(quick, tmp_path, command):
    settings = {"train.full": ["first"], "train.lr": 1e-3, "algorithm.kl": 0.1, "recipes.sparse": True}
    whole = train(quick, settings | {"train.steps": 3}, out=tmp_path / "whole")
    train(quick, settings, out=tmp_path / "parts")
    assert adapters(
        train(quick, settings | {"train.steps": 3}, out=tmp_path / "parts", resume=True)
    ) == adapters(whole)
    metrics = whole.metrics
    assert metrics["logprob_gap"].max() < 1e-4
    assert metrics["policy/first/kl"].iloc[0] < 1e-9 < metrics["policy/first/kl"].iloc[-1]

    exported = export_team(whole, tmp_path / "team")
    team, model = (
        load_team(exported, {"model.name": quick["model"]["name"]}),
        AutoModelForCausalLM.from_pretrained(exported / "adapters/first"),
    )
    speaker = team._runtime.cast.speakers()["first"]
    ids = torch.tensor([speaker.encode("hi").ids])
    written = model.generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :]
    assert team.reply("first", "hi") == speaker.tokenizer.decode(written, skip_special_tokens=True)

    report = json.loads((whole.path / "sparsity.json").read_text())
    before, after = (
        load_file(f"{folder}/model.safetensors")
        for folder in (quick["model"]["name"], exported / "adapters/first")
    )
    same = torch.cat([((after[name] - before[name]).abs() <= 1e-5).flatten() for name in after])
    assert report["policies"]["first"]["unchanged"] == pytest.approx(same.float().mean().item())
    assert set(report["policies"]["second"]["layers"]) == {"layers.0", "layers.1"}
    ranked = json.loads(command("sparsity", whole.path, "--ranks", "--json")[1])
    assert max(each["rank_share"] for each in ranked["policies"]["second"]["matrices"].values()) == 8 / 16
    assert "of the changes of second are in first too" in command("sparsity", whole.path)[1]
    with pytest.raises(InputError, match="starts from a whole model"):
        train(quick, {"train.start_from": str(whole.path)}, out=tmp_path / "lora")


def test_training_under_a_mask_from_a_file_and_from_a_run(quick, tmp_path):
    base, name = load_file(f"{quick['model']['name']}/model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    allowed = torch.rand(base[name].shape, generator=torch.Generator().manual_seed(0)) < 0.3
    save_file({name: allowed}, tmp_path / "mask.safetensors")
    settings = {"train.full": True, "train.weight_decay": 0.1, "policies": "shared"}
    for source, out in ("mask.safetensors", "first"), ("first", "second"):
        run = train(quick, settings | {"recipes.sparse.mask": str(tmp_path / source)}, out=tmp_path / out)
        trained = load_file(run.path / "adapters/shared/model.safetensors")
        assert [key for key in base if not torch.equal(trained[key], base[key])] == [name]
        assert torch.equal(trained[name] != base[name], allowed)
