from dataclasses import replace

import pytest
import torch
from scripted import completion
from tiny_models import flat_gradient, load_runtime, scramble_weights

from marl_llm import TrainingError
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import TrainSettings
from marl_llm.learning.batch import TrainSample, minibatches, rows_by_policy
from marl_llm.learning.gradient import Objective
from marl_llm.learning.optimizer import Optimizer
from marl_llm.model.packed import PackedModel
from marl_llm.types import Candidate, Decision, Reward, Span


@pytest.fixture
def make_trainer(start_trainer):
    def make(config, **overrides):
        trainer = start_trainer(config, {key.replace("__", "."): value for key, value in overrides.items()})
        shake(trainer)
        return trainer

    return make


def shake(trainer, seed=0):
    scramble_weights(trainer.learners.pool, seed)
    trainer.publish(0)


def step(trainer, number=1, edit=lambda episodes: None):
    episodes, _ = trainer.roll_out(number)
    metrics = trainer.compute_advantages(episodes, number)
    edit(episodes)
    metrics |= trainer.update(episodes, number)
    return metrics


def snapshot(trainer):
    backbone = next(iter(trainer.learners.pool.scorers.values())).backbone
    parts = {policy: backbone.parameters(policy).values() for policy in trainer.learners.pool.scorers}
    parts["base"] = [parameter for name, parameter in backbone.model.named_parameters() if "lora" not in name]
    return {name: torch.cat([p.detach().flatten() for p in own]) for name, own in parts.items() if own}


def changed_by(trainer, *args, **kwargs):
    before = snapshot(trainer)
    step(trainer, *args, **kwargs)
    return {name for name, after in snapshot(trainer).items() if not torch.equal(after, before[name])}


def exact_row(scorer, text, advantage, spans=()):
    """A row whose old log-probs are the policy's own, so that every ratio is 1."""
    decision = Decision("a", "a", "a", 0, "", (1, 50, 60), 1.0, None)
    row = TrainSample.of(decision, Candidate(replace(completion(text), spans=spans), {}, Reward(), advantage))
    with torch.no_grad():
        own = scorer.score("a", [row.sequence]).logprobs.tolist()
    return replace(row, old_logprobs=own, sampled_logprobs=own)


@pytest.mark.parametrize("budget", [1, 1000])
@pytest.mark.parametrize(
    ("normalization", "advantages", "expected"),
    [("token", (1, -1), 0.5), ("sequence", (1, -1), 0), ("sequence_sum", (1, -1), 1), ("token", (-4, 0), 1)],
)
def test_loss_normalization_by_hand(tiny, budget, normalization, advantages, expected):
    scorer = load_runtime(tiny(), train__token_budget=budget).pool.scorers["a"]
    rows = [
        exact_row(scorer, text, advantage) for text, advantage in zip(["x", "xyz"], advantages, strict=True)
    ]
    report = Objective(scorer, "a", None, AlgorithmSettings(loss_normalization=normalization)).backward(rows)
    assert report.total("loss") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("normalization", ["token", "sequence", "sequence_sum"])
@pytest.mark.parametrize("extras", [{}, {"kl": 0.3, "entropy_bonus": 0.1, "ratio": "sequence_word_mean"}])
def test_the_gradient_depends_on_neither_micro_batches_nor_the_path(
    make_trainer, quick, normalization, extras
):
    trainer = make_trainer(quick, sampling__max_new_tokens=6, roles__first__stop=list("abcdefghijklmnopq"))
    episodes, _ = trainer.roll_out(1)
    trainer.compute_advantages(episodes, 1)
    rows, gradients = rows_by_policy(episodes)["first"], []
    assert len(set(map(len, rows))) > 1
    settings = AlgorithmSettings(loss_normalization=normalization, **extras)
    for packed, budget in [(True, 4096), (True, 40), (True, 1), (False, 4096), (False, 1)]:
        runtime = load_runtime(
            quick["model"]["name"], packed, ["first", "second"], train__token_budget=budget
        )
        Objective(runtime.pool.scorers["first"], "first", None, settings).backward(rows)
        gradients.append(flat_gradient(runtime, "first"))
    assert gradients[0].abs().max() > 1e-2
    for gradient in gradients[1:]:
        assert (gradient - gradients[0]).norm() < 1e-5 * gradients[0].norm()  # float32 rounding


def test_spliced_tokens_are_read_but_not_trained(tiny):
    spans = (Span("sampled", 2), Span("tool", 3), Span("sampled", 1))
    row = exact_row(load_runtime(tiny()).pool.scorers["a"], "xy123z", 1.0, spans)
    assert (len(row.sequence.ids), row.sequence.loss_positions) == (9, (3, 4, 8))


@pytest.mark.parametrize("packed", [True, False])
def test_a_step_changes_only_the_policies_with_a_signal(make_trainer, quick, packed):
    policies = {"a": "one", "b": "two", "c": "frozen"}
    trainer = make_trainer(quick, model__packed=packed, policies=policies, env__args__roles=list("abc"))

    def only(role):
        def edit(episodes):
            for decision, candidate in (move for episode in episodes for move in episode.moves()):
                candidate.advantage = (candidate.advantage or 0) * (decision.role == role)

        return edit

    changed = [changed_by(trainer, number, only(role)) for number, role in enumerate("abca", 1)]
    assert changed == [{"one"}, {"two"}, set(), {"one"}]


def test_an_update_makes_better_replies_likelier(make_trainer, quick):
    trainer = make_trainer(quick, train__lr=1e-3)
    episodes, _ = trainer.roll_out(1)
    trainer.compute_advantages(episodes, 1)
    trainer.update(episodes, 1)
    assert trainer.update(episodes, 2)["policy/first/loss"] < -0.01


def test_when_all_groups_tie_nothing_moves_and_the_gap_is_still_measured(make_trainer, quick):
    trainer = make_trainer(quick, env__args__flat=True)
    assert changed_by(trainer) == set()
    assert step(trainer)["logprob_gap"] < 1e-4
    shake(trainer, seed=5)
    stale = step(trainer, edit=lambda episodes: shake(trainer, seed=6))
    assert min(stale["role/first/logprob_gap"], stale["role/second/logprob_gap"]) > 1e-2


def test_a_loss_that_is_not_finite_touches_no_adapter(make_trainer, quick):
    def poison(episodes):
        episodes[0].played()[1].candidates[0].advantage = float("nan")

    trainer = make_trainer(quick)
    before = snapshot(trainer)
    with pytest.raises(TrainingError, match="loss of policy 'second' is not finite"):
        step(trainer, edit=poison)
    assert all(torch.equal(after, before[name]) for name, after in snapshot(trainer).items())


def test_the_gradient_is_clipped_to_the_set_norm(make_trainer, quick):
    trainer = make_trainer(quick, train__max_grad_norm=1e-3)
    assert step(trainer)["policy/first/grad_norm"] > 0.1
    moments = [
        v.flatten() for k, v in trainer.learners.state().items() if "/first/" in k and k.endswith("exp_avg")
    ]
    assert torch.cat(moments).norm() == pytest.approx(0.1 * 1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("method", "with_gradient", "overrides"),
    [
        ("score", True, {}),
        ("score", False, {"algorithm__minibatches": 2, "train__max_staleness": 1}),
        ("score", False, {"algorithm__kl": 0.1}),
        ("features", False, {"algorithm__name": "marft"}),
    ],
    ids=["gradient", "old log-probs", "reference", "critic"],
)
def test_out_of_memory_in_any_pass_halves_the_budget_and_gives_the_same_update(
    make_trainer, quick, monkeypatch, caplog, method, with_gradient, overrides
):
    roomy, cramped = (
        make_trainer(quick, **overrides),
        make_trainer(quick, train__token_budget=120, **overrides),
    )
    expected, calls, original = step(roomy), [], getattr(PackedModel, method)

    def fails_midway(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        if torch.is_grad_enabled() == with_gradient:
            calls.append(result)
            if self.budget.train_tokens > 30 and len(calls) > 1:
                raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(PackedModel, method, fails_midway)
    metrics = step(cramped)
    assert "train.token_budget=30" in caplog.text
    for tag in ("policy/first/grad_norm", "policy/second/grad_norm"):
        assert metrics[tag] == pytest.approx(expected[tag], rel=1e-3)


def updates(trainer, policy="first"):
    return next(
        v.item() for k, v in trainer.learners.state().items() if f"/{policy}/" in k and k.endswith("/step")
    )


def test_epochs_and_minibatches_update_several_times_and_clip(make_trainer, quick):
    trainer = make_trainer(quick, algorithm__epochs=3, algorithm__minibatches=2, train__lr=0.03)
    metrics = step(trainer)
    assert updates(trainer) == 6
    assert metrics["policy/first/clip_fraction"] > 0
    assert metrics["logprob_gap"] < 1e-4


def test_updates_stop_once_the_policy_has_moved_too_far(make_trainer, quick):
    trainer = make_trainer(quick, algorithm__epochs=4, algorithm__max_update_kl=1e-3, train__lr=0.03)
    step(trainer)
    assert updates(trainer) == 1


def test_minibatches_keep_a_group_together(make_trainer, quick):
    trainer = make_trainer(quick)
    episodes, _ = trainer.roll_out(1)
    trainer.compute_advantages(episodes, 1)
    batches = minibatches(rows_by_policy(episodes)["first"], 4, seed=0)
    assert [(len(batch), len({row.decision for row in batch})) for batch in batches] == [
        (8, 2),
        (8, 2),
        (4, 1),
        (4, 1),
    ]


def test_agent_by_agent_after_a_critic_warm_up(make_trainer, quick):
    trainer = make_trainer(
        quick, algorithm={"name": "marft", "update_interval": 2, "critic": {"warmup_steps": 1}}
    )
    changed = [changed_by(trainer, number) for number in range(1, 6)]
    assert changed == [set(), {"first"}, {"second"}, {"second"}, {"first"}]
    slow = make_trainer(quick, algorithm__update_interval=1000).learners
    assert [slow.learning(done + 1) for done in (999, 1000, 2000)] == [["first"], ["second"], ["first"]]


@pytest.mark.parametrize("name", ["marft", "marft_token"])
@pytest.mark.slow
def test_the_critic_learns_what_a_prompt_foretells(make_trainer, quick, name):
    settings = {"name": name, "gae_lambda": 1, "critic": {"warmup_steps": 99}}
    trainer = make_trainer(
        quick, algorithm=settings, env={"id": "toy_envs:Foretold"}, train__episodes_per_step=8
    )
    history = [step(trainer, number) for number in range(1, 13)]
    assert history[0]["critic/explained_variance"] == 0
    assert history[-1]["critic/explained_variance"] > 0.7
    assert history[-1]["critic/loss"] < history[0]["critic/loss"] / 3


def gated_in_bfloat16(make_trainer, quick, **overrides):
    """MARFT's gate on long replies."""
    settings = {"name": "marft", "max_update_kl": 1e-3, "minibatches": 3, "epochs": 2}
    sampling = {"max_new_tokens": 100, "temperature": 0.5, "ignore_eos": True}
    train = {"train__episodes_per_step": 6, "train__token_budget": 16_384} | overrides
    return make_trainer(quick, algorithm=settings, sampling=sampling, model__dtype="bfloat16", **train)


def with_advantages(episodes):
    for number, (_, candidate) in enumerate(move for episode in episodes for move in episode.moves()):
        candidate.advantage = number % 3 - 0.9


@pytest.mark.slow
def test_in_bfloat16_an_unmoved_policy_has_a_ratio_of_one(make_trainer, quick):
    metrics = step(gated_in_bfloat16(make_trainer, quick, train__lr=0), edit=with_advantages)
    assert metrics["logprob_gap"] > 1e-3
    assert (metrics["policy/first/updates"], metrics["policy/first/clip_fraction"]) == (6, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("lr", "updates"), [(1e-7, 6), (0.01, 1)])
def test_the_gate_tells_movement_from_rounding(make_trainer, quick, lr, updates):
    """The lower rate passes the gate in float32, but is enough to change how bfloat16 rounds."""
    metrics = step(gated_in_bfloat16(make_trainer, quick, train__lr=lr), edit=with_advantages)
    assert metrics["policy/first/updates"] == metrics["policy/second/updates"] == updates
    assert metrics["policy/first/skipped_updates"] == pytest.approx((6 - updates) / 6)


def test_adams_epsilon_is_applied():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = Optimizer({"weight": weight}, TrainSettings(adam_epsilon=3e-5))
    weight.grad += 1e-5
    optimizer.step(1.0)
    assert weight.item() == pytest.approx(-1e-5 / (1e-5 + 3e-5))
