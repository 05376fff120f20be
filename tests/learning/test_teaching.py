"""On-policy distillation, against stock Transformers and PEFT."""

import shutil

import pytest
import torch
from finished_runs import assert_same_gradients, learned
from peft import PeftModel
from tiny_models import tiny_tokenizer
from toy_envs import Relay
from transformers import AutoModelForCausalLM

from marl_llm import InputError, evaluate, load_team, train
from marl_llm.runs.folder import RunFolder
from marl_llm.teams.export import export_team


class Knowing(Relay):
    def reference_answer(self, state):
        return f"<{state[:2]}>"


class Choosing(Knowing):
    def choices(self, state, agent):
        return ("!", "x", "y")


@pytest.fixture
def larger(tiny):
    return tiny("qwen3", hidden_size=48, num_hidden_layers=3)


def logprobs_of(model, prompt_ids, completion, temperature):
    """Of the reply's sampled tokens, among those that were allowed."""
    ids = torch.tensor([*prompt_ids, *completion.token_ids])
    logits = model(ids[None]).logits[0, len(prompt_ids) - 1 : -1] / temperature
    found = []
    for row, token, allowed in zip(logits, completion.token_ids, completion.allowed_tokens, strict=True):
        found.append(row[token] - row[list(allowed) or slice(None)].logsumexp(0))
    return torch.stack(found)[torch.tensor(completion.loss_mask, dtype=torch.bool)]


@pytest.mark.parametrize(
    ("env", "weight", "shown", "packed"),
    [("Knowing", 1, False, True), ("Knowing", 0.25, True, True), ("Choosing", None, True, False)],
)
def test_the_loss_and_gradient_are_the_plain_ones(
    quick, start_trainer, larger, tmp_path, env, weight, shown, packed
):
    first = {"teacher": larger, "teacher_weight": weight, "temperature": 0.7}
    first["teacher_prompt"] = "Say {answer}, {not this}." if shown else None
    settings = {"env.id": f"test_teaching:{env}", "roles.first": first, "model.packed": packed}
    trainer = start_trainer(quick, settings | {"train.max_grad_norm": 1e9})
    for step in 1, 2:  # after the first, the adapter is not zero
        episodes, _ = trainer.roll_out(step)
        trainer.compute_advantages(episodes, step)
        before = trainer.learners.adapter_files()
        moments = {key: value.clone() for key, value in trainer.learners.state().items()}
        metrics = trainer.update(episodes, step)

    RunFolder(tmp_path).write_adapters(before)
    base = AutoModelForCausalLM.from_pretrained(quick["model"]["name"])
    student = PeftModel.from_pretrained(base, tmp_path / "adapters/first", is_trainable=True).eval()
    teacher = AutoModelForCausalLM.from_pretrained(larger).eval()
    share = weight or 0.5
    surrogates, losses, kls = [], [], []
    for decision, reply in (move for episode in episodes for move in episode.moves()):
        if decision.role == "first" and reply.advantage is not None:
            text = decision.prompt
            if shown:
                text = text.replace("</s>a:", "\n\nSay <tr>, {not this}.</s>a:")
            teachers_prompt = tiny_tokenizer()(text, add_special_tokens=False)["input_ids"]
            own = logprobs_of(student, decision.prompt_ids, reply.completion, 0.7)
            kl = (own - logprobs_of(teacher, teachers_prompt, reply.completion, 0.7)).detach()
            advantages = (1 - share) * reply.advantage - share * kl
            surrogates.append(-advantages * own)
            losses.append(-advantages)
            kls.append(kl)
    torch.cat(surrogates).mean().backward()
    assert metrics["policy/first/loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)
    assert metrics["policy/first/teacher_kl"] == pytest.approx(torch.cat(kls).mean().item(), abs=1e-5)
    assert metrics["policy/first/teacher_tokens_computed"] > 0 and "policy/second/teacher_kl" not in metrics

    # Adam's first moment moves a tenth of the way to the gradient.
    after = trainer.learners.state()
    keys = sorted(key for key in after if key.startswith("policy/first/") and key.endswith("exp_avg"))
    gradient = torch.cat([((after[key] - 0.9 * moments[key]) / 0.1).flatten() for key in keys])
    trained = sorted((name, weight) for name, weight in student.named_parameters() if weight.requires_grad)
    expected = torch.cat([weight.grad.flatten() for _, weight in trained])
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


def test_a_student_nears_another_run_with_no_reward_and_one_reply(quick, tmp_path):
    small = {"env.args": {"roles": ["first"], "turns": 1}, "sampling.max_new_tokens": 1, "train.lr": 0.02}
    expert = train(quick, small | {"train.steps": 10}, out=tmp_path / "expert")
    taught = {"roles.first": {"teacher": f"{expert.path}@last", "teacher_weight": 1}, "env.args.flat": True}
    length = {"algorithm.group_size": 1, "train.episodes_per_step": 32, "train.steps": 20, "train.lr": 0.005}
    run = train(quick, small | taught | length, out=tmp_path / "student")
    kl = run.metrics["policy/first/teacher_kl"]
    assert kl[-5:].mean() < kl[:3].mean() / 2

    # Neither a test nor an export needs the teacher.
    shutil.rmtree(expert.path)
    assert evaluate(run)["episodes"]
    team = export_team(run, tmp_path / "team")
    assert "expert" not in (team / "config.yaml").read_text()
    assert load_team(run).reply("first", "Hello") is not None


def test_a_resume_refuses_a_teacher_that_has_trained_on(quick, tmp_path):
    expert = train(quick, out=tmp_path / "expert")
    taught = {"roles.first.teacher": str(expert.path)}
    train(quick, taught, out=tmp_path / "student")
    train(quick, {"train.steps": 3}, out=expert.path, resume=True)
    with pytest.raises(InputError, match=r"roles\.first\.teacher"):
        train(quick, taught | {"train.steps": 3}, out=tmp_path / "student", resume=True)


def test_it_works_with_overlap(quick, larger, tmp_path):
    settings = {"roles.first.teacher": larger, "env.args.flat": True, "train.max_staleness": 1}
    run = train(quick, settings | {"train.steps": 3}, out=tmp_path)
    assert learned(run) == {"first"} and run.metrics["policy/first/teacher_kl"].notna().all()


def test_replies_beyond_the_teachers_context_learn_from_the_reward(quick, tiny, tmp_path, caplog):
    run = train(quick, {"roles.first.teacher": tiny("gpt2", max_position_embeddings=16)}, out=tmp_path)
    assert "policy/first/teacher_kl" not in run.metrics and learned(run) == {"first", "second"}
    assert caplog.text.count("teacher's context of 16 tokens") == 1


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize(
    "placement",
    [{"ray.learners": 2}, {"ray.learners": 1, "ray.data_parallel": 2}, {"train.shards": 2}],
    ids=["two learners", "data parallel", "sharded"],
)
def test_learners_in_other_processes_have_the_same_gradient(quick, larger, tmp_path, placement):
    pytest.importorskip("ray")
    taught = {f"roles.{role}.teacher": larger for role in ("first", "second")}
    settings = taught | {"roles.first.teacher_prompt": "Be brief.", "train.steps": 1}
    here = train(quick, settings, out=tmp_path / "here")
    there = train(quick, settings | placement, out=tmp_path / "there")
    assert_same_gradients(there, here, tolerance=1e-4)
    assert there.metrics["role/first/teacher_kl"][0] == pytest.approx(
        here.metrics["role/first/teacher_kl"][0], 1e-4
    )


def test_what_is_refused(quick, larger, tmp_path):
    other = shutil.copytree(larger, tmp_path / "other")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(other)
    frozen = {"policies": {"first": "frozen", "second": "second"}}
    refusals = {
        "another tokenizer": {"roles.first.teacher": str(other)},
        "roles.first.teacher: cannot load": {"roles.first.teacher": str(tmp_path / "none")},
        "is frozen": {"roles.first.teacher": larger, **frozen},
        "without a teacher": {"roles.first.teacher_weight": 1},
        "group_size": {"roles.first": {"teacher": larger, "teacher_weight": 1}, "algorithm.group_size": 1},
        "Write its method reference_answer": {
            "roles.first": {"teacher": larger, "teacher_prompt": "{answer}"}
        },
    }
    for number, (message, settings) in enumerate(refusals.items()):
        with pytest.raises(InputError, match=message):
            train(quick, settings, out=tmp_path / str(number))
