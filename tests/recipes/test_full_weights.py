"""Policies that train all of a model's weights, and what a run changed."""

import asyncio
import json

import pytest
import torch
from finished_runs import adapters
from safetensors.torch import load_file, save_file
from tiny_models import flat_gradient, load_runtime, random_tree
from transformers import AutoModelForCausalLM

from marl_llm import InputError, load_team, train
from marl_llm.model.trie import ScoredSequence
from marl_llm.rollout.runner import role_clients
from marl_llm.sampling.backends import open_sampler
from marl_llm.teams.export import export_team
from marl_llm.types import Request, SamplingParams


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_the_packed_gradient_of_every_weight_is_the_plain_one(tiny, family):
    gradients = []
    for packed in True, False:
        runtime = load_runtime(tiny(family), packed, roles=["a"], train__full=True)
        scores = runtime.pool.scorers["a"].score("a", random_tree(0), with_entropy=True)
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
    client = role_clients(team._runtime.team_spec)["first"]
    ids = torch.tensor([client.encode("hi").ids])
    written = model.generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :]
    assert team.reply("first", "hi") == client.tokenizer.decode(written, skip_special_tokens=True)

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


@pytest.mark.parametrize("packed", [True, False])
def test_a_sampler_apart_finishes_each_reply_on_the_version_that_it_began_with(tiny, packed):
    runtime = load_runtime(tiny(), packed, roles=["a"], train__full=True)
    sampler = open_sampler(runtime.team_spec)
    request, scorer = (
        Request("a", (1, 40, 41), (1, 2), 6, SamplingParams(ignore_eos=True)),
        runtime.pool.scorers["a"],
    )
    scales = {1: 1.5, 2: 0.5}

    def scale(by):
        for weight in scorer.backbone.parameters("a").values():
            weight.data.mul_(by)

    async def publish_while_sampling():
        calls = []
        for version, by in scales.items():
            scale(by)
            sampler.publish("a", runtime.pool.adapters()["a"], version)
            scale(1 / by)
            calls.append(asyncio.create_task(sampler.sample(request)))
            for _ in range(3):
                await asyncio.sleep(0)
        return [completion for call in calls for completion in await call]

    completions = asyncio.run(publish_while_sampling())
    assert [completion.version for completion in completions] == [1, 1, 2, 2]
    for completion in completions:
        scale(scales[completion.version])
        scored = scorer.score(
            "a", [ScoredSequence(request.prompt_ids + completion.token_ids, tuple(range(3, 9)))]
        )
        assert scored.logprobs.tolist() == pytest.approx(completion.logprobs, abs=1e-4)
        scale(1 / scales[completion.version])


def test_full_weights_train_while_rollouts_go_on(quick, tmp_path):
    settings = {"train.full": ["first"], "train.max_staleness": 1, "train.steps": 4, "eval.every": 4}
    run = train(quick, settings, out=tmp_path)
    gaps = run.metrics.groupby(run.metrics["train/max_staleness"] > 0)["policy/first/logprob_gap"].max()
    assert gaps[False] < 1e-4 < 1e-2 < gaps[True]
    validated = run.rollouts("validation").query("role == 'first' and turn == 0").iloc[0]
    ids, start = [*validated["prompt_ids"], *validated["reply_ids"]], len(validated["prompt_ids"])
    logits = AutoModelForCausalLM.from_pretrained(run.path / "adapters/first")(torch.tensor([ids])).logits
    expected = logits[0].log_softmax(-1)[range(start - 1, len(ids) - 1), ids[start:]]
    assert expected.tolist() == pytest.approx(list(validated["logprobs"]), abs=1e-4)


@pytest.mark.parametrize(("value", "message"), [(0.0, "lets no weight"), (0.5, "other than 0 and 1")])
def test_a_mask_that_masks_everything_or_is_no_mask_is_refused(quick, tmp_path, value, message):
    save_file({"model.norm.weight": torch.full((32,), value)}, tmp_path / "mask.safetensors")
    settings = {"train.full": ["first"], "recipes.sparse.mask": str(tmp_path / "mask.safetensors")}
    with pytest.raises(InputError, match=message):
        train(quick, settings, out=tmp_path / "run")
