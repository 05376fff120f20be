"""Whole runs with pictures: across processes, in the records, through programs and servers, and in chats."""

import json
import os
from pathlib import Path

import pytest
from finished_runs import adapters, learned
from safetensors.torch import load_file
from toy_pictures import Looking, asking, noise

from marl_llm import InputError, evaluate, load_config, load_team, train
from marl_llm.env.game import checked_prompt
from marl_llm.env.pictures import picture_of
from marl_llm.gateway.requests import ApiError, ChatRequest
from marl_llm.gateway.roles import Roles
from marl_llm.policies.policy import assign_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.recipes.chat_files import read_chats
from marl_llm.rollout.players import _for_server
from marl_llm.rollout.runner import role_clients
from marl_llm.types import PictureToken

ENDPOINT = {"url": "http://127.0.0.1:1/v1", "model": "served"}
PROGRAM = """
from openai import OpenAI
from toy_pictures import noise
from marl_llm.env.pictures import picture_of

def run(problem, base_url, api_key):
    content = [{"type": "image_url", "image_url": {"url": picture_of(noise(problem["seed"])).url}}]
    reply = OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(
        model="first", messages=[{"role": "user", "content": [*content, {"type": "text", "text": "What?"}]}]
    )
    return float(len(reply.choices[0].message.content.encode()))
"""


@pytest.fixture
def looking(quick, seeing):
    quick["model"] |= {"name": seeing(), "image_args": {"do_image_splitting": False}}
    quick["env"] |= {"id": "toy_pictures:Looking", "args": {"turns": 1}}
    return quick


def test_a_run_stores_each_picture_once_and_is_the_same_in_a_child_process(looking, tmp_path):
    run = train(looking, ["env.isolation=process"], out=tmp_path / "run")
    assert learned(run) == {"first", "second"} and run.metrics["logprob_gap"].max() < 1e-4
    assert adapters(run) == adapters(train(looking, out=tmp_path / "threads"))
    rows = run.rollouts()
    assert len(os.listdir(run.path / "pictures")) == rows["seed"].nunique() == 6
    for row in rows.itertuples():
        (digest,) = row.pictures
        assert run.picture(digest).tobytes() == noise(Looking().start(row.seed, "train")[0]).tobytes()
        assert f"[picture {digest[:16]}]" in row.prompt and row.prompt_ids.min() >= 0
    assert run.show().html.count("data:image/jpeg") == 6
    assert evaluate(run)["seen_prompts"] == 0  # though all have the same text
    with pytest.raises(InputError, match="has no picture"):
        run.picture("../run")

    team = load_team(run)
    noise(0).save(tmp_path / "one.png")
    one, path, other = (
        team.probabilities("first", asking(own), ["x", "y"])
        for own in (noise(0), tmp_path / "one.png", noise(1))
    )
    assert one == path != other


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_5_vl", {"algorithm": {"name": "marft", "kl": 0.1}, "train.max_staleness": 1}),
        pytest.param("gemma3", {"train.token_budget": 8}, marks=pytest.mark.slow),
        pytest.param("idefics3", {"ray.rollout_workers": 1, "ray.learners": 1}, marks=pytest.mark.slow),
    ],
)
def test_other_models_and_placements_train_on_pictures(looking, seeing, tmp_path, family, settings):
    run = train(looking, {"model.name": seeing(family), "model.image_args": {}} | settings, out=tmp_path)
    assert learned(run) == {"first", "second"} and run.metrics["logprob_gap"][0] < 1e-4
    assert len(os.listdir(run.path / "pictures")) == 6


def test_training_all_weights_leaves_the_tower_as_it_is(looking, seeing, tmp_path):
    run = train(looking, {"train.full": True, "policies": "shared", "train.steps": 1}, out=tmp_path)
    before, after = (
        load_file(f"{folder}/model.safetensors") for folder in (seeing(), run.path / "adapters/shared")
    )
    changed = {name.split(".")[1] for name, weight in after.items() if not weight.equal(before[name])}
    assert changed == {"text_model", "weight"} and run.metrics["logprob_gap"].max() < 1e-4


class OneLost(Looking):
    def prompt(self, state, agent):
        return asking(Path("lost.png") if state[0] % 3 == 0 else noise(0))


def test_a_missing_picture_costs_its_episode(looking, tmp_path, caplog):
    run = train(looking, {"env.id": f"{__name__}:OneLost"}, out=tmp_path)
    assert list(run.metrics["train/failures"]) == [1, 1] and "lost.png': No such file" in caplog.text


def test_a_program_sends_pictures(looking, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    args = {"run": f"{tmp_path}/program.py:run", "roles": ["first"]}
    run = train(looking, {"env.id": "program", "env.args": args, "train.steps": 1}, out=tmp_path / "run")
    rows = run.rollouts()
    assert [list(own) for own in rows["pictures"]] == [
        [picture_of(noise(seed)).digest] for seed in rows["seed"]
    ]
    assert learned(run) == {"first"} and run.metrics["logprob_gap"].max() < 1e-4


@pytest.mark.parametrize(
    "url", ["/etc/hostname", "file:///etc/hostname", "http://127.0.0.1:1/a.png", "data:,AAAA"]
)
def test_a_client_can_only_send_a_picture(url):
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    with pytest.raises(ApiError, match=r"data: URL|it is no PNG"):
        ChatRequest.read({"model": "a", "messages": [message]}, Roles(["a"]))


def test_a_served_role_is_sent_the_picture(looking, tiny):
    config = load_config(
        {"model": {"name": tiny()}, "policies": {"a": "frozen"}}, {"roles.a.endpoint": ENDPOINT}
    )
    client = role_clients(TeamSpec.load(config, assign_policies(config, ["a"])))["a"]
    prompt, picture = checked_prompt("a", asking("See ", noise(0))), picture_of(noise(0))
    parts = [{"type": "text", "text": "See "}, {"type": "image_url", "image_url": {"url": picture.url}}]
    assert list(map(_for_server, prompt.messages)) == [{"role": "user", "content": parts}]
    assert client.encode(prompt).text == f"user: See {picture}\nassistant:"


def test_chats_with_pictures_are_imitated_in_both_common_layouts(looking, tmp_path):
    noise(0).save(tmp_path / "one.png")
    answer = {"role": "assistant", "content": "Noise."}
    layouts = {
        "parts": {
            "messages": [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]},
                answer,
            ]
        }
        | {"images": ["one.png"]},
        "llava": {"conversations": [{"from": "human", "value": "<image>What?"}, answer], "image": "one.png"},
    }
    config = load_config(looking)
    clients = role_clients(TeamSpec.load(config, assign_policies(config, ["a"])))
    expected = clients["a"].encode(checked_prompt("a", asking(noise(0), "What?")))
    for name, row in layouts.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
        (((reply,),)) = read_chats(str(tmp_path / f"{name}.jsonl"), clients, [])
        assert reply.prompt == expected and PictureToken.pictures(reply.example.ids) == [picture_of(noise(0))]
        assert clients["a"].tokenizer.decode(reply.example.ids[len(expected.ids) :]) == "Noise.</s>"
