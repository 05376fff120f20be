import json
import math
from contextlib import closing

import pytest
import torch
from finished_runs import adapters, learned
from tiny_models import flat_gradient, load_runtime, tiny_tokenizer
from toy_envs import Ladder

from marl_llm import InputError, evaluate, load_config, train
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.learning.gradient import Objective
from marl_llm.model.plain import Scores
from marl_llm.recipes.chat_files import read_chats
from marl_llm.rollout.role_client import RoleClient
from marl_llm.training.preflight import preflight
from marl_llm.training.recipe import RecipeContext
from marl_llm.types import SamplingParams, SftBatch, SftExample
from marl_llm.utils.seeding import problem_seed

TOKENIZER = tiny_tokenizer()


def taught(example):
    return TOKENIZER.decode([example.ids[place] for place in example.loss_positions])


def chats(tmp_path, *rows):
    (tmp_path / "chats.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, rows)).encode())
    return read_chats(
        str(tmp_path / "chats.jsonl"),
        {"a": RoleClient("a", "a", TOKENIZER, 99, SamplingParams(), 9)},
        ["observation"],
    )


def chat(*texts):
    return {
        "Messages": [
            {"role": role, "content": text}
            for role, text in zip(["user", "Assistant", "tool", "assistant"], texts, strict=False)
        ]
    }


def test_tools_that_the_template_has_no_place_for_are_left_out_with_a_warning(tmp_path, caplog):
    ((reply,),) = chats(tmp_path, chat("ask", "one") | {"tools": [{"name": "walk"}]})
    assert taught(reply.example) == "one</s>" and "leaves the chats' tools out" in caplog.text


def test_only_the_assistants_own_text_is_taught(tmp_path):
    ((first, second),) = chats(
        tmp_path, chat("ask", "one<observation>seen</observation>two", "result", "three")
    )
    assert (taught(first.example), taught(second.example)) == ("onetwo</s>", "three</s>")
    assert "<observation>seen</observation>" in TOKENIZER.decode(first.example.ids)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("ask", "<observation>open"), "do not pair up"),
        (chat("ask"), "no reply of the assistant"),
        (chat("ask", "x" * 99), "do not fit a context of 99"),
        (chat("ask", "x") | {"role": "b"}, "'b' is no trained role"),
        ({"text": "x"}, "has no 'messages'"),
    ],
)
def test_a_bad_chat_is_named_by_its_line(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"supervised\.source: .*chats\.jsonl, line 3: .*{message}"):
        chats(tmp_path, chat("ask", "fine"), row)


@pytest.mark.parametrize(("chances", "expected"), [([0.5] * 7, 0.6931), ([0.5, 0.25], 1.0397)])
def test_the_loss_is_the_mean_over_taught_tokens(tiny, monkeypatch, chances, expected):
    scorer = load_runtime(tiny()).pool.scorers["a"]
    logprobs = torch.tensor(list(map(math.log, chances)), requires_grad=True)
    monkeypatch.setattr(scorer, "score", lambda *_: Scores(logprobs, None, 0))
    example = SftExample("a", tuple(range(3, 20)), (4, 5, 6, 7, 8, 15, 16)[: len(chances)])
    report = Objective(scorer, "a", None, AlgorithmSettings()).backward([], sft=SftBatch([example]))
    assert report.sft_loss == pytest.approx(expected, abs=1e-4)


def test_the_packed_gradient_is_that_of_transformers_own_loss(tiny):
    examples = [SftExample("a", (1, 9, 8, 7, 6, 5, 4), (2, 3, 6)), SftExample("a", (1, 9, 8, 30), (3,))]
    ours, plain = load_runtime(tiny(), train__token_budget=6), load_runtime(tiny(), packed=False)
    Objective(ours.pool.scorers["a"], "a", None, AlgorithmSettings()).backward([], sft=SftBatch(examples))
    for each in examples:
        labels = [token if place in each.loss_positions else -100 for place, token in enumerate(each.ids)]
        loss = (
            plain.pool.scorers["a"]
            .backbone.model(torch.tensor([each.ids]), labels=torch.tensor([labels]))
            .loss
        )
        (loss * len(each.loss_positions) / 4).backward()
    torch.testing.assert_close(flat_gradient(ours, "a"), flat_gradient(plain, "a"), atol=1e-5, rtol=1e-4)


def test_a_scripted_demonstration_masks_the_tools_output(tiny):
    settings = {"model.name": tiny(), "env.isolation": "thread", "env.args.hops": 1}
    with (
        preflight(load_config("r_search", settings)) as spec,
        closing(RecipeContext(spec.team_spec)) as context,
    ):
        (reply,) = context.demonstrate(0)
    assert taught(reply.example) == "".join(reply.pieces) and "<result>" not in taught(reply.example)
    assert "</search><result>A: [" in TOKENIZER.decode(reply.example.ids)


def test_a_warm_start_teaches_and_its_run_teaches_another(quick, tmp_path):
    quick["env"]["id"], quick["sampling"]["max_new_tokens"] = "toy_envs:Ladder", 4
    quick["train"]["lr"] = 1e-5
    teacher = train(
        quick, {"supervised": {"steps": 12, "batch": 2, "lr": 0.03}, "train.steps": 13}, out=tmp_path / "a"
    )
    assert set(teacher.rollouts()["step"]) == {13}
    source = {"steps": 12, "batch": 2, "lr": 0.03, "source": str(teacher.path)}
    pupil = train(quick, {"supervised": source, "train.steps": 12, "seed": 1}, out=tmp_path / "b")
    assert [
        evaluate(teacher, base=True)["success_rate"],
        evaluate(teacher)["success_rate"],
        evaluate(pupil)["success_rate"],
    ] == [0, 1, 1]
    with pytest.raises(InputError, match="do not succeed on the same seeds"):
        train(quick, {"supervised": source, "env.args.rungs": 5}, out=tmp_path / "c")


def test_a_file_teaches_the_role_that_it_names_and_resumes_exactly(quick, tmp_path):
    (tmp_path / "c.jsonl").write_text(
        "\n".join(json.dumps(chat(f"q{n}", "r") | {"role": "second"}) for n in range(5))
    )
    quick["supervised"] = {"steps": 3, "batch": 2, "source": str(tmp_path / "c.jsonl")}
    whole = train(quick, ["train.steps=4"], out=tmp_path / "whole")
    assert learned(train(quick, out=tmp_path / "parts")) == {"second"}
    assert adapters(train(quick, ["train.steps=4"], out=tmp_path / "parts", resume=True)) == adapters(whole)


def test_a_team_without_a_script_is_refused_before_weights_load(quick):
    with pytest.raises(InputError, match=r"supervised\.source needs demonstrations.*no scripted_reply"):
        preflight(load_config(quick, ["supervised.steps=1"])).__enter__()


def test_a_script_that_breaks_on_one_problem_costs_that_one(quick, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Ladder, "scripted_reply", lambda self, state, agent: str(1 // (state[0] % 2)))
    run = train(quick, {"env.id": "toy_envs:Ladder", "supervised": {"steps": 2, "batch": 4}}, out=tmp_path)
    assert list(run.metrics["supervised/demonstrations"]) == [2, 2] and "ZeroDivisionError" in caplog.text


def test_eval_counts_test_prompts_that_were_imitated(quick, tmp_path):
    quick["env"]["args"] = {"roles": ["first"], "turns": 1}
    asked = f"first hears te{problem_seed('test', 0, 0) % 1000}"
    chat = [{"role": "user", "content": asked}, {"role": "assistant", "content": "1"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    settings = {"supervised": {"steps": 1, "source": str(tmp_path / "chats.jsonl")}, "train.steps": 1}
    assert evaluate(train(quick, settings, out=tmp_path / "run"))["seen_prompts"] == 1
