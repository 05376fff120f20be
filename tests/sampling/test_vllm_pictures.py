"""Pictures through real vLLM, against the learner. Run by scripts/test-vllm."""

import contextlib
import json

import pytest
import torch
from test_vllm_engine import SMALL, pytestmark, serving, variables, with_sampling  # noqa: F401
from tiny_models import largest_gap, load_runtime, sample_all, scramble
from tiny_vision import save_seeing_model
from toy_pictures import asking, noise

from marl_llm.env.game import checked_prompt
from marl_llm.rollout.runner import role_clients
from marl_llm.sampling.vllm.sampler import start_vllm
from marl_llm.types import Request

WIDE = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.08}  # heads of 32 at least
TOWER = {"hidden_size": 64, "intermediate_size": 64}


@pytest.mark.parametrize("where", ["local", "server"])
def test_vllm_sees_the_pictures_that_the_learner_does(tmp_path, where):
    model, arguments = save_seeing_model(tmp_path, "idefics3", WIDE, TOWER), {"do_image_splitting": False}
    runtime = load_runtime(model, packed=False, model__image_args=arguments)
    client = role_clients(runtime.team_spec)["a"]
    chats = [
        ("See ", noise(0), "?" * 200),
        ("See ", noise(1), "?" * 200),
        (noise(2), "and", noise(0)),
        ("Text.",),
    ]
    prompts = [client.encode(checked_prompt("a", asking(*parts))).ids for parts in chats]
    requests = [Request(policy, ids, (1, 2), 4) for ids in prompts for policy in "ab"]
    with contextlib.ExitStack() as stack:
        placed = {"engine_args": SMALL}
        if where == "server":
            flags = [
                "--enable-lora",
                "--max-loras=8",
                "--logprobs-mode=processed_logprobs",
                "--enable-scale-out",
            ]
            flags.append(f"--mm-processor-kwargs={json.dumps(arguments)}")
            placed = {"server": stack.enter_context(serving(model, *flags))}
        runtime.team_spec = with_sampling(runtime.team_spec, **placed)
        runtime.sampler = start_vllm(runtime.team_spec, torch.float32, shares_gpu=True)
        stack.callback(runtime.sampler.close)
        scramble(runtime)
        results = sample_all(runtime, requests)
    assert largest_gap(runtime, requests, results) < 1e-3
    assert largest_gap(runtime, requests[:2], results[2:4]) > 1e-2  # the other picture's replies
