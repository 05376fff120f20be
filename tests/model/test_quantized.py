"""Quantised base models, against bitsandbytes' layers under PEFT and the weights that they stand for."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from tiny_models import flat_gradient, largest_gap, load_runtime, mixed_requests, random_tree, sample_all

from marl_llm import evaluate, load_team, train
from marl_llm.errors import InputError
from marl_llm.model.loading import Weights, load_model
from marl_llm.model.packed import PackedModel
from marl_llm.policies.model_info import ModelInfo

pytestmark = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the extra quantize")
SIZES = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}


def scored(runtime):
    logprobs = runtime.pool.scorers["a"].score("a", random_tree(0)).logprobs
    logprobs.sum().backward()
    return logprobs.detach(), flat_gradient(runtime, "a")


@pytest.mark.parametrize(("form", "tolerance"), [("nf4", 1e-4), ("int8", 0.05)])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_sampler_and_learner_use_the_same_quantised_weights(tiny, family, form, tolerance):
    model = tiny(family, **SIZES)
    packed, plain = (load_runtime(model, path, model__quantize=form) for path in (True, False))
    assert isinstance(packed.pool.scorers["a"], PackedModel)
    requests = mixed_requests()[:3]
    assert largest_gap(plain, requests, sample_all(packed, requests)) < 10 * tolerance
    results = [scored(runtime) for runtime in (packed, plain, load_runtime(model))]
    for got, expected, unquantised in zip(*results, strict=True):
        error, rounding = (got - expected).norm(), (expected - unquantised).norm()
        assert error < tolerance * expected.norm() and error < rounding < 0.7 * expected.norm()


@pytest.mark.parametrize("form", ["nf4", "int8"])
@pytest.mark.slow
def test_a_quantised_checkpoint_needs_no_key_and_gives_the_same_run(quick, tiny, tmp_path, form):
    info, stored = ModelInfo.load(tiny(**SIZES), quantize=form), tmp_path / "stored"
    model = load_model(info, torch.device("cpu"), torch.float32)
    model.generation_config.eos_token_id = info.tokenizer.eos_token_id
    model.save_pretrained(stored)
    info.tokenizer.save_pretrained(stored)
    size = (stored / "model.safetensors").stat().st_size
    assert Weights.of(ModelInfo.load(str(stored)), torch.float32).nbytes == pytest.approx(size, rel=0.1)

    at_load = train(quick, {"model.name": info.name, "model.quantize": form}, out=tmp_path / "at-load")
    run = train(quick, {"model.name": str(stored), "train.max_staleness": 0}, out=tmp_path / "run")
    assert list(run.rollouts()["reply"]) == list(at_load.rollouts()["reply"])
    assert run.metrics["policy/first/grad_norm"].max() > 0
    assert evaluate(run)["episodes"] == 6
    assert load_team(run.path).reply("first", "hi") == load_team(at_load.path).reply("first", "hi")

    other = {"nf4": "int8", "int8": "nf4"}[form]
    for key, value in (("model.quantize", other), ("train.full", True)):
        with pytest.raises(InputError, match=f"{key}: .*quantised.* to {form}"):
            train(quick, {"model.name": str(stored), key: value}, out=tmp_path / "refused")


@pytest.mark.parametrize("form", ["nf4", "int8"])
def test_a_quantised_run_overlaps_sampling_and_learning(quick, tiny, tmp_path, form):
    settings = {"model.name": tiny(**SIZES), "model.quantize": form, "train.max_staleness": 1}
    assert train(quick, settings, out=tmp_path).metrics["logprob_gap"][0] < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("form", [None, "nf4"])
def test_training_a_local_model_opens_no_connection(quick, tmp_path, form):
    quick["model"]["quantize"], quick["env"]["id"] = form, "plan_path"
    script = f"""
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.getaddrinfo", "socket.connect") and os._exit(9))
import marl_llm
marl_llm.train({quick!r}, ["train.steps=1"], out={str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
