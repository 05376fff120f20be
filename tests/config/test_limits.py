"""Small inputs that would take memory without bound, and settings that would do nothing."""

import pytest

from marl_llm import InputError, load_config
from marl_llm.ablation.variants import read_sweep
from marl_llm.config.loading import preset_names
from marl_llm.config.privacy import grid_label
from marl_llm.config.tagged import check_limits
from marl_llm.policies.policy import assign_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.training.idle_settings import check_effects, refuse_idle_settings


def nested(first, repeated):
    lines = [f"a{level}: &a{level} {repeated(f'*a{level - 1}')}" for level in range(1, 12)]
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested("[x]", lambda alias: f"[{', '.join([alias] * 10)}]"), "aliases repeat more than 1 MB"),
        (nested("{x: 1}", lambda alias: f"{{<<: [{', '.join([alias] * 10)}]}}"), "aliases repeat"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 60}]", "aliases repeat"),
        ("env: {args: &a {x: *a}}", "holds itself"),
        (f"env: {{args: {{x: {'[' * 150}{']' * 150}}}}}", "limit of 100 levels"),
    ],
    ids=["lists", "merges", "text", "loop", "depth"],
)
def test_yaml_that_grows_without_bound_is_refused(tmp_path, text, message):
    (tmp_path / "large.yaml").write_text(text)
    with pytest.raises(InputError, match=f"large.yaml: .*{message}"):
        load_config(tmp_path / "large.yaml")


def test_aliases_as_people_use_them():
    config = load_config({}, ["roles={a: &same {lr: 0.1}, b: *same, c: {<<: *same, rank: 2}}"])
    assert [(role.lr, role.rank) for role in config.roles.values()] == [(0.1, None), (0.1, None), (0.1, 2)]


@pytest.mark.parametrize(
    ("key", "most"),
    [
        ("train.episodes_per_step", 100_000),
        ("lora.rank", 4096),
        ("roles.a.rank", 4096),
        ("train.shards", 1024),
        ("train.lr", 10),
        ("algorithm.critic.lr", 10),
        ("recipes.relift.lr", 10),
    ],
)
def test_a_value_above_its_limit_loads_and_is_refused_for_a_new_run(key, most):
    check_limits(load_config({}, {key: most, "env.args.lr": 1e39}))
    above = load_config({}, {key: most + 1})
    with pytest.raises(InputError, match=f"{key}: .* limit of {most:,}"):
        check_limits(above)


def test_the_plays_of_a_step_are_limited_together():
    with pytest.raises(InputError, match="1,024,000 plays"):
        check_limits(load_config({}, {"train.episodes_per_step": 1000, "algorithm.group_size": 1024}))


@pytest.mark.parametrize(
    ("idle", "switched_off", "switched_on"),
    [
        ("supervised.lr=0.1", "supervised.steps=0", "supervised.steps=1"),
        ("supervised.source=chats.jsonl", "supervised.steps=0", "supervised.steps=1"),
        ("ray.sampler_gpus=0.5", "ray.rollout_workers=0", "ray.samplers=2"),
        ("algorithm.gamma=0.5", "algorithm.name=grpo", "algorithm.name=marft"),
        ("algorithm.max_refills=9", "algorithm.dynamic_sampling=false", "algorithm.name=dapo"),
    ],
)
def test_an_idle_setting_is_refused_unless_its_feature_was_named(idle, switched_off, switched_on):
    with pytest.raises(InputError, match=f"{idle.partition('=')[0]} has no effect"):
        refuse_idle_settings(load_config(load_config({}), [idle]))
    for switch in switched_off, switched_on:
        refuse_idle_settings(load_config({}, [idle, switch]))


def test_every_preset_is_within_the_limits_and_has_no_idle_setting():
    for config in map(load_config, preset_names()):
        check_limits(config)
        refuse_idle_settings(config)


@pytest.fixture
def team(tiny):
    def team(*overrides):
        config = load_config({"model": {"name": tiny()}}, overrides)
        team_spec = TeamSpec.load(config, assign_policies(config, ["a"]))
        team_spec.models[tiny()].tokenizer.chat_template = "{% if be_brief %}Be brief.{% endif %} tone"
        return team_spec

    return team


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.context=1000001", "model.context: the model takes only"),
        ("roles.a.chat_template_args.be_breif=true", "Did you mean 'be_brief'"),
        ("roles.a.chat_template_args.enable_thinkng=false", "Did you mean 'enable_thinking'"),
        ("roles.a.chat_template_args.tone=dry", "tone: the model's chat template has no such argument"),
    ],
)
def test_what_the_model_cannot_take_is_refused_but_resumes(team, caplog, override, message):
    with pytest.raises(InputError, match=message):
        check_effects(team(override))
    check_effects(team(override), resumed=True)
    assert message in caplog.text


def test_a_setting_that_is_overruled_is_warned_of(team, caplog):
    arguments = "roles.a.chat_template_args={be_brief: true, enable_thinking: false}"
    check_effects(team(arguments, "train.lr=0.1", "roles.a.lr=0.2", "supervised.lr=0.3"))
    assert [message.split()[0] for message in caplog.messages] == [
        "supervised.lr",
        "train.lr",
        "roles.a.chat_template_args.enable_thinking",
    ]


def test_a_credential_names_no_variant_of_a_sweep():
    values = ["easy", 12, "sk-made0up1key2", {"url": "http://ann:longsecret@host"}]
    labels = [grid_label("env.args.x", value, place) for place, value in enumerate(values)]
    assert labels == ["easy", "12", "2", "3"]
    assert grid_label("env.args.password", "tiger", 0) == "0"


def test_a_stored_sweep_keeps_the_names_of_its_variants():
    file = {"seeds": [0], "grid": {"env.args.board": ["maze_10x10", "maze_20x20"]}}
    assert list(read_sweep(file, stored=["board=maze_10x10"]).variants) == ["board=maze_10x10", "board=1"]
