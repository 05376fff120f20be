"""TRL samples a batch and takes its loss; we take ours on the same tokens and rewards."""

import pytest
import torch
from peft import PeftModel
from tiny_models import flat_gradient, load_runtime
from transformers import AutoModelForCausalLM

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.learning.batch import rows_by_policy
from marl_llm.learning.gradient import Objective
from marl_llm.methods import choose_algorithm
from marl_llm.types import Candidate, Completion, Decision, Episode, Move, Reward, Trajectory

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def reward(ids):
    return 100.0 * (sum(ids) % 7)  # large, since TRL adds 1e-4 to the deviation and we add 1e-6


def as_episode(batch, rows):
    trajectories = []
    for row in rows:
        prompt, kept = (
            batch["prompt_ids"][row][batch["prompt_mask"][row] > 0],
            batch["completion_mask"][row] > 0,
        )
        ids, old = (
            batch["completion_ids"][row][kept].tolist(),
            batch["old_per_token_logps"][row][kept].tolist(),
        )
        earned = Reward(reward(ids))
        candidate = Candidate(Completion(tuple(ids), tuple(old), "", "eos", 0), {"a": earned}, earned)
        decision = Decision("a", "a", "a", 0, "", tuple(prompt.tolist()), 0.8, None, [candidate])
        trajectories.append(Trajectory([Move(decision, candidate)], "terminated", False, {}, {"a": earned}))
    return Episode(0, "train", [trajectory.moves[0].decision for trajectory in trajectories], trajectories)


@pytest.mark.parametrize(
    ("ours", "trls"),
    [
        ({"name": "grpo", "clip_high": 0.3}, {"loss_type": "dapo", "epsilon_high": 0.3}),
        (
            {"name": "grpo", "clip_high": 0.3, "loss_normalization": "sequence", "kl": 0.2},
            {"loss_type": "grpo", "epsilon_high": 0.3, "beta": 0.2},
        ),
        ({"name": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"name": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        (
            {"name": "gspo"},
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
        ({"name": "cispo", "clip_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
    ],
    ids=["grpo", "grpo with kl", "dapo", "dr_grpo", "gspo", "cispo"],
)
def test_loss_and_gradient_equal_trls(tiny, tmp_path, ours, trls):
    runtime = load_runtime(tiny(), roles="a")
    scorer = runtime.pool.scorers["a"]
    for name, content in scorer.backbone.adapter_files("a").items():
        (tmp_path / name).write_bytes(content)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny(), attention_dropout=0.0), tmp_path, is_trainable=True
    )
    prompts = [{"prompt": text} for text in ("one", "a longer prompt") for _ in range(4)]
    theirs = trl.GRPOTrainer(
        model,
        reward_funcs=lambda completion_ids, **_: list(map(reward, completion_ids)),
        train_dataset=datasets.Dataset.from_list(prompts),
        args=trl.GRPOConfig(
            output_dir=tmp_path / "trl",
            use_cpu=True,
            bf16=False,
            report_to="none",
            gradient_checkpointing=False,
            per_device_train_batch_size=8,
            num_generations=4,
            num_iterations=2,  # so that it records old log-probs
            max_completion_length=9,
            temperature=0.8,
            use_bias_correction_kl=False,
            **trls,
        ),
    )
    theirs.eos_token_ids = theirs.eos_token_id = list(range(2, 40))
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    batch = theirs._generate_and_score_completions(prompts)
    batch["old_per_token_logps"] += 0.3 * torch.randn_like(batch["old_per_token_logps"])  # so that some clip
    if "kl" in ours:  # TRL's reference would be the loaded adapter; ours, for a new policy, is the base model
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(tiny())(ids, mask).logits[:, :-1]
        logprobs = (logits / 0.8).log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        batch["ref_per_token_logps"] = logprobs[:, -batch["completion_ids"].shape[1] :]
    expected = theirs.compute_loss(theirs.model, batch)
    expected.backward()
    expected_gradient = torch.cat([p.grad.flatten() for p in theirs.model.parameters() if p.grad is not None])

    algorithm = choose_algorithm(AlgorithmSettings(**ours))
    episodes = [as_episode(batch, range(first, first + 4)) for first in (0, 4)]
    for candidate, advantage in algorithm.advantages(episodes).items():
        # TRL's Dr. GRPO also divides by the longest length that is allowed.
        candidate.advantage = advantage / 9 if ours["name"] == "dr_grpo" else advantage
    rows = rows_by_policy(episodes)["a"]
    report = Objective(scorer, "a", None, algorithm.settings, algorithm.loss).backward(rows)
    assert len(set(map(len, rows))) > 1 and report.total("clipped") > 0
    scale = 200 if ours["name"] == "dr_grpo" else 1  # of the advantages
    assert report.total("loss") == pytest.approx(expected.item(), abs=1e-5 * scale)
    assert expected_gradient.abs().max() > 1e-2
    torch.testing.assert_close(flat_gradient(runtime, "a"), expected_gradient, atol=1e-5 * scale, rtol=0)
