"""One training process of the step benchmark. It prints `step N/` after each step, then its peak memory."""

import atexit
import json
import resource
import sys
from pathlib import Path
from typing import Any


def report_peak_memory() -> None:
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    print(f"peak {on_gpu or resident}", file=sys.stderr)


def run_trl(model: str, prompts: str, reply: int, steps: int, device: str, dtype: str, out: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer
    from workloads import reward

    class Announce(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            print(f"step {state.global_step}/{steps}", file=sys.stderr, flush=True)

    def rewards(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert [len(ids) for ids in completion_ids] == [reply] * 32
        return [reward(messages[0]["content"]) for messages in completions]

    settings = GRPOConfig(
        output_dir=out,
        max_steps=steps,
        num_generations=4,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,
        max_completion_length=reply,
        generation_kwargs={"min_new_tokens": reply},
        beta=0.0,
        learning_rate=5e-4,
        gradient_checkpointing=False,
        bf16=dtype == "bfloat16",
        use_cpu=device == "cpu",
        model_init_kwargs={"dtype": dtype},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model,
        reward_funcs=rewards,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": json.loads(Path(prompts).read_text())}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Announce()],
    ).train()


if __name__ == "__main__":
    atexit.register(report_peak_memory)
    if sys.argv[1] == "trl":
        run_trl(**json.loads(sys.argv[2]))
    else:
        from marl_llm.cli import main

        main(sys.argv[1:])
