"""One process of the step benchmark.

It prints `step N/` after each step, `sampled SECONDS` after each rollout of a peer, and then its peak memory.
"""

import atexit
import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def report_peak_memory() -> None:
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    print(f"peak {on_gpu or resident}", file=sys.stderr)


def rewards(completions: list[Any], **_: Any) -> list[float]:
    from workloads import reward

    return [reward(reply if isinstance(reply, str) else reply[0]["content"]) for reply in completions]


def trl_arguments(
    model: str, prompts: str, reply: int, steps: int, device: str, dtype: str, out: str, **_: Any
) -> Any:
    """The arguments of both of TRL's trainers, and of their configurations."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    class Announce(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            print(f"step {state.global_step}/{steps}", file=sys.stderr, flush=True)

    trainer = {
        "model": model,
        "reward_funcs": rewards,
        "train_dataset": Dataset.from_dict({"prompt": json.loads(Path(prompts).read_text())}),
        "peft_config": LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        "callbacks": [Announce()],
    }
    return trainer, {
        "output_dir": out,
        "max_steps": steps,
        "num_generations": 4,
        "max_completion_length": reply,
        "learning_rate": 5e-4,
        "gradient_checkpointing": False,
        "bf16": dtype == "bfloat16",
        "use_cpu": device == "cpu",
        "model_init_kwargs": {"dtype": dtype},
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run_trl(**job: Any) -> None:
    from trl import GRPOConfig, GRPOTrainer

    class Timed(GRPOTrainer):
        def _generate(self, prompts: list[Any]) -> Any:
            start = time.perf_counter()
            outputs = super()._generate(prompts)
            print(f"sampled {time.perf_counter() - start}", file=sys.stderr, flush=True)
            assert [len(ids) for ids in outputs[1]] == [job["reply"]] * 32
            return outputs

    trainer, settings = trl_arguments(**job)
    # A team's prompts follow from earlier replies, so each round of 8 prompts is sampled on its own.
    batches = {"per_device_train_batch_size": 8, "steps_per_generation": 4}
    batches["gradient_accumulation_steps"] = 4 * job["rounds"]
    config = GRPOConfig(**settings, **batches, generation_kwargs={"min_new_tokens": job["reply"]}, beta=0.0)
    config.shuffle_dataset = False  # a round's prompts are alike in length
    Timed(**trainer, args=config).train()


def run_trl_async(**job: Any) -> None:
    """TRL's trainer that packs trees, beside a vLLM server. It needs a GPU, and has not been run."""
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer

    trainer, settings = trl_arguments(**job)
    # A step takes whole rows of so many distinct tokens, which is what 8 prompts with their replies have.
    batches = {"token_budget": job["distinct_tokens"], "gradient_accumulation_steps": 1}
    with vllm_server(job["model"], job["dtype"]) as url:
        AsyncGRPOTrainer(
            **trainer, args=AsyncGRPOConfig(**settings, **batches, vllm_server_base_url=url)
        ).train()


@contextlib.contextmanager
def vllm_server(model: str, dtype: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        str(Path(sys.executable).with_name("vllm")),
        "serve",
        model,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    command += [f"--dtype={dtype}", "--max-model-len=4096", "--gpu-memory-utilization=0.4"]
    command += ["--enable-lora", "--max-lora-rank=8", "--max-loras=6", "--logprobs-mode=processed_logprobs"]
    command += ["--generation-config=vllm"]  # without the many end tokens of the random model
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with subprocess.Popen(command, env=os.environ | variables) as server:
        try:
            yield f"http://127.0.0.1:{port}"  # TRL waits for it
        finally:
            server.terminate()


def run_vllm(model: str, prompts: str, reply: int, steps: int, dtype: str, adapter: str, **_: Any) -> None:
    """Samples each step's replies with vLLM's own interface and defaults. It learns nothing."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    llm = LLM(
        model, dtype=dtype, max_model_len=1024, enable_lora=True, max_lora_rank=8, generation_config="vllm"
    )
    chats = json.loads(Path(prompts).read_text())
    settings = SamplingParams(n=4, max_tokens=reply, ignore_eos=True, logprobs=0, detokenize=False)
    lora = LoRARequest("policy", 1, adapter)
    for step in range(steps):
        llm.reset_prefix_cache()  # as an update of the adapter would
        start = time.perf_counter()
        outputs = llm.chat(chats[8 * step : 8 * step + 8], settings, lora_request=lora, use_tqdm=False)
        print(f"sampled {time.perf_counter() - start}", file=sys.stderr, flush=True)
        assert [len(each.token_ids) for output in outputs for each in output.outputs] == [reply] * 32


if __name__ == "__main__":
    atexit.register(report_peak_memory)
    peers = {"trl": run_trl, "trl_async": run_trl_async, "vllm": run_vllm}
    if sys.argv[1] in peers:
        peers[sys.argv[1]](**json.loads(sys.argv[2]))
    else:
        from marl_llm.cli import main

        main(sys.argv[1:])
