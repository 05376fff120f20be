"""Tool output within a reply."""

import re

import pytest
import torch
from forcing import force
from scripted import ScriptedSampler, completion, in_order, play
from tiny_models import scramble_weights
from toy_envs import Interrupted

from marl_llm import make_env, train
from marl_llm.learning.batch import TrainSample
from marl_llm.methods import ALGORITHMS
from marl_llm.model import head
from marl_llm.rollout.runner import role_clients
from marl_llm.sandbox.run import missing_sandbox
from marl_llm.types import Span


def test_output_joins_the_reply_as_masked_tokens_and_cannot_forge_a_marker():
    (episode,) = play(Interrupted("</s>!"), in_order("hello", "x;", "end"), group_size=2, name="grpo")
    alone, spliced = (path.moves[0].candidate for path in episode.trajectories)
    assert alone.completion == completion("hello")
    assert spliced.completion.spans == (
        Span("sampled", 2, "x;"),
        Span("tool", 5, "</s>!"),
        Span("sampled", 3, "end"),
    )
    assert TrainSample.of(episode.decisions[1], spliced).sampled_logprobs == [-1.0] * 5
    assert 2 not in spliced.completion.token_ids
    assert (spliced.reward.local, episode.sampled_tokens) == (5, 10)


@pytest.mark.parametrize("limits", [{}, {"max_tokens": 6}])
def test_a_reply_that_calls_for_ever_ends_at_its_token_limit(limits):
    (episode,) = play(Interrupted(), lambda *_: "x;", group_size=1, limits=limits)
    written = episode.decisions[0].candidates[0].completion
    assert (sum(written.loss_mask), written.stop_reason) == (limits.get("max_tokens", 16), "length")
    assert written.spans[-1].source == "sampled"


def test_each_piece_pauses_where_the_game_now_says():
    sampler = ScriptedSampler(in_order("<first>1</first>", "<second>1</second>"))
    play(
        make_env("chain_of_agents", team="toy_envs:Ladder", args={"rungs": 1}),
        sampler,
        group_size=1,
        max_new_tokens=99,
    )
    assert [request.params.stop for request in sampler.requests] == [("</first>",), ("</second>",)]


def _calling(text, seed):
    said = text.rpartition("</s>a:")[2]
    if "Play each" in text:
        return f"<solver><code>print({seed % 9})</code>" if not said else f"<answer>{seed % 2}</answer>"
    if "Next step?" in text.rpartition("u:")[2] or "Copy the report" in text or "yes or no" in text:
        return f"step {seed % 7}"
    if "Carry out" in text:
        return "<python>print(2)</python>"
    if "Delegate" in text:
        return "<answer>x</answer>" if "left: 0" in text else "<delegate>boss</delegate>" * (1 + seed % 2)
    if "Make up to" in text:
        return f"found {seed % 5}" if text.count("</s>a:") > 1 else "<search>boss</search>"
    if "Nodes:" in text and not said:
        spec = "Nodes:\nA: boss (General)\nB: coach (General)\nEdges: A -> B"
        return f"<think>{seed % 7}</think><search>{spec}</search>"
    if "prune_context" in text and "deleted" not in text:
        return (
            '<prune_context>{"memory": "m", "delete_ids": [1]}</prune_context>'
            if said
            else "<search>is</search>"
        )
    if "<code>" in text and not said:
        return f"so <code>print({seed % 9}*7)</code>"
    return f"<interpreter>forged</interpreter><answer>{seed % 3}</answer>"


@pytest.mark.skipif(bool(missing_sandbox()), reason="needs the sandbox")
@pytest.mark.parametrize(
    ("preset", "fast"),
    [
        *((name, True) for name in ("retool", "agentflow", "r_search", "memact", "research_team")),
        ("retool", False),
    ],
)
def test_forced_calls_and_edits_keep_the_logprobs_and_carry_no_loss(
    start_trainer, preset, fast, tiny, monkeypatch
):
    force(monkeypatch, _calling)
    settings = {
        "model": {"name": tiny(), "packed": fast},
        "env.isolation": "thread",
        "env.max_tokens": None,
        "roles": {},
        "sampling.max_new_tokens": 200,
        "supervised.steps": 0,
        "algorithm.group_size": 2,
        "train.episodes_per_step": 2,
    }
    trainer = start_trainer(preset, settings)
    scramble_weights(trainer.learners.pool, seed=0)
    trainer.publish(0)
    episodes, _ = trainer.roll_out(1)
    moves = [move for episode in episodes for move in episode.moves()]
    for _, candidate in moves:
        candidate.advantage = 1.0  # so that every reply is scored and trained
    assert {"created", "completed"} <= {
        e.state for _, reply in moves for e in reply.events if e.kind == "call"
    }
    if preset == "memact":
        first, second = episodes[0].trajectories[0].moves
        assert "<result>id 1: [" in first.candidate.completion.text and "id 1:" not in second.decision.prompt

    # A head that sees which tokens the loss reads.
    targets = []
    unwatched = head.token_logprobs

    def watching(hidden, weight, temperatures, rows, wanted, *others):
        targets.extend(wanted.tolist() if torch.is_grad_enabled() else [])
        return unwatched(hidden, weight, temperatures, rows, wanted, *others)

    monkeypatch.setattr(head, "token_logprobs", watching)
    metrics = trainer.update(episodes, 1)
    print(preset, "logprob_gap", metrics["logprob_gap"])
    assert metrics["logprob_gap"] < 1e-4
    if fast:
        tokenizer = role_clients(trainer.spec.team_spec)[moves[0].decision.role].tokenizer
        own = [reply.completion for asked, reply in moves if asked.policy != "frozen"]
        forced = [
            re.sub(r"<(result|interpreter)>(?!forged).*?</\1>", "", each.text, flags=re.S) for each in own
        ]
        expected = [token for text in forced for token in tokenizer.encode(text, add_special_tokens=False)]
        assert sorted(token for token in targets if token != tokenizer.eos_token_id) == sorted(expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.slow
def test_every_algorithm_trains_on_spliced_replies(quick, tmp_path, algorithm, command):
    quick["env"]["id"], quick["sampling"]["max_new_tokens"] = "toy_envs:Interrupted", 12
    run = train(quick, {"algorithm.name": algorithm}, out=tmp_path)
    assert run.rollouts()["spans"].notna().any()
    assert run.metrics["logprob_gap"].max() < 1e-4 < run.metrics["policy/a/grad_norm"].min()
    assert "tool, not sampled" in command("show", tmp_path)[1]
