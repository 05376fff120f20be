"""What each key means to resumes, sweeps, exports and Ray. A changed tag changes what users may do."""

from pathlib import Path
from typing import Annotated

import pytest

from marl_llm import InputError, load_config
from marl_llm.cluster.file_bundle import FileBundle
from marl_llm.config import fields
from marl_llm.config.fields import Limit, Names, Section, setting_at, walk
from marl_llm.config.loading import dump_settings
from marl_llm.config.privacy import public_settings
from marl_llm.config.recipes import BUILT_IN
from marl_llm.config.tagged import portable, references, with_absolute_paths
from marl_llm.errors import WITHHELD
from marl_llm.runs.team_folder import TeamFolder, for_publishing
from marl_llm.teams.stored_team import overridden

OTHER = "recipes.self_play.others.x"
EVERYTHING = {
    "roles": {"a": {"endpoint": {"url": "http://127.0.0.1", "model": "m"}}},
    "recipes": dict.fromkeys(BUILT_IN, True)
    | {"self_play": {"opponents": {"x": 1}, "others": {"x": {}}}, "mine": {"id": "mine.py:Mine"}},
    "trackers": {"wandb": True, "mlflow": True},
    "kvcomm": True,
}


def of_roles(names, roles=("roles.a", OTHER)):
    return " ".join(f"{role}.{name}" for role in roles for name in names.split())


FLAGS = {
    fields.PLACEMENT: """ray trackers model.device env.public_args env.check_problems env.isolation
        env.max_failures sampling.devices sampling.server sampling.adapter_dir sampling.engine_args
        sampling.cache_tokens sampling.max_rows sampling.max_episodes train.devices train.shards
        train.token_budget""",
    fields.UPKEEP: """train.checkpoint_every train.checkpoint_minutes train.keep_checkpoints
        env.step_timeout accept_changed""",
    fields.MEASURE: "train.steps train.max_tokens train.max_computed_tokens eval",
    fields.MAY_CHANGE: f"""train.max_staleness train.start_step train.lr train.episodes_per_step algorithm.kl
        algorithm.entropy_bonus algorithm.group_size sampling.backend sampling.temperature
        sampling.max_new_tokens {of_roles("lr temperature max_new_tokens teacher_weight")}""",
    fields.PRIVATE: "env.args env.levels sampling.engine_args algorithm.args recipes.mine.args",
    fields.UNPUBLISHED: f"""env.levels eval.problems train.start_step sampling.backend kvcomm
        recipes.self_play recipes.mine {of_roles("teacher teacher_weight teacher_prompt", ["roles.a"])}""",
    fields.ON_WORKERS: "env algorithm",
}
KINDS = {
    "model": f"model.name roles.a.model {OTHER}.model",
    "start": f"train.start_from roles.a.start_from {OTHER}.start_from",
    "teacher": of_roles("teacher"),
    "data": "eval.problems supervised.source recipes.sparse.mask",
    "code": "env.id trackers.own algorithm.rollout algorithm.advantage algorithm.loss recipes.mine.id",
    "text": "env.args env.levels algorithm.args recipes.mine.args",
}
LIMITS = {
    10: f"train.lr supervised.lr roles.a.lr {OTHER}.lr algorithm.critic.lr recipes.relift.lr",
    1024: "train.shards train.max_staleness ray.samplers ray.learners ray.data_parallel",
    4096: f"lora.rank roles.a.rank {OTHER}.rank ray.rollout_workers",
    10_000: "algorithm.epochs algorithm.minibatches algorithm.critic.epochs algorithm.max_refills",
    100_000: "train.episodes_per_step supervised.batch recipes.relift.batch recipes.dots.reference",
    1_000_000: """lora.alpha train.weight_decay algorithm.max_trajectories sampling.max_rows algorithm.kl
        algorithm.early_penalty algorithm.rare_bonus
        algorithm.team_weight algorithm.entropy_bonus recipes.relift.entropy_bonus recipes.uft.weight
        recipes.l2t.weight""",
    1_000_000_000: "train.token_budget sampling.cache_tokens",
}


def outermost(holds):
    """The keys for which `holds` is true, without those in a section for which it is too."""
    keys = {setting.key for setting in walk(load_config(EVERYTHING)) if holds(setting)}
    return {key for key in keys if key.rpartition(".")[0] not in keys}


@pytest.mark.parametrize("flag", fields.Flag)
def test_the_keys_with_a_flag(flag):
    assert outermost(lambda setting: setting.has(flag)) == set(FLAGS[flag].split())


def test_the_keys_that_name_files():
    assert outermost(lambda setting: setting.tags_of(Names)) == set(" ".join(KINDS.values()).split())
    config = load_config(EVERYTHING)
    for kind, keys in KINDS.items():
        assert {setting_at(config, key).tags_of(Names)[0].kind for key in keys.split()} == {kind}
    may_name_runs = outermost(lambda setting: any(names.in_run for names in setting.tags_of(Names)))
    assert may_name_runs == {"supervised.source", "recipes.sparse.mask", *KINDS["teacher"].split()}


def test_the_limits():
    settings = walk(load_config(EVERYTHING))
    limits = {setting.key: limit.most for setting in settings for limit in setting.tags_of(Limit)}
    assert limits == {key: most for most, keys in LIMITS.items() for key in keys.split()}


@pytest.mark.parametrize(
    ("override", "in_evaluation", "in_team", "in_server"),
    [
        ("seed=1", "Set eval.seed", "to reply or play", "in a request"),
        ("eval.seed=1", None, "to reply or play", "in a request"),
        ("sampling.temperature=2", "Set eval.temperature", "to reply or play", "Set eval.temperature"),
        ("roles.a.temperature=2", "Set eval.temperature", "to reply or play", "Set eval.temperature"),
        ("eval.temperature=2", None, "to reply or play", None),
        ("eval.episodes=2", None, "marl-llm eval", "marl-llm eval"),
        ("eval.samples=2", None, "marl-llm eval", "marl-llm eval"),
        ("eval.problems.x=y.csv", None, "marl-llm eval", "marl-llm eval"),
        ("env.max_turns=2", None, None, "plays no environment"),
        ("env.levels.x.y=2", *["Levels are for training"] * 3),
        ("env.read_as=0.2.0", *["read as in its training"] * 3),
        ("policies=shared", *["fixed to its roles"] * 3),
        ("lora.alpha=2", *["keeps its own"] * 3),
        ("roles.a.rank=2", *["keeps its own"] * 3),
        ("ray.samplers=2", *["without Ray"] * 3),
        ("algorithm.name=dapo", *["algorithm.name would .* training only"] * 3),
        *[
            (override, *["training only"] * 3)
            for override in [
                "roles.a.lr=1",
                "trackers.own=a:B",
                "train.steps=2",
                "algorithm.args.x=1",
                "supervised.steps=2",
                "recipes.sec=true",
                "eval.every=2",
                "eval.best_by=reward",
            ]
        ],
        *[
            (override, None, None, None)
            for override in [
                "train.start_from=x",
                "train.devices=[0]",
                "train.token_budget=9",
                "eval.top_k=2",
                "roles.a.chat_template_args.lr=1",
                "model.dtype=float32",
                "kvcomm=true",
            ]
        ],
    ],
)
def test_the_overrides_that_a_stored_team_refuses(override, in_evaluation, in_team, in_server):
    for use, reason in {"evaluation": in_evaluation, "team": in_team, "server": in_server}.items():
        if reason:
            with pytest.raises(InputError, match=reason):
                overridden(load_config({}), [override], ["a", "b"], use)
        else:
            assert overridden(load_config({}), [override], ["a", "b"], use)[1]


def test_tags_are_found_in_a_section_that_the_schema_does_not_know():
    class Inner(Section):
        section_tags = (fields.PLACEMENT,)
        files: list[fields.Code] | None = None

    class Outer(Section):
        by_name: Annotated[dict[str, Section], fields.PRIVATE] = {}  # noqa: RUF012

    setting = setting_at(Outer(by_name={"x": Inner()}), "by_name.x.files")
    assert setting.tags == (fields.PRIVATE, fields.PLACEMENT, fields.NAMES_CODE)


def test_the_files_of_a_method_and_a_recipe_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").touch()
    keys = ["algorithm.rollout", "algorithm.args.score", "recipes.mine.id", "recipes.mine.args.score"]
    config = with_absolute_paths(load_config({}, dict.fromkeys(keys, "own.py:f")))
    code = {one.key: one.value for one in references(config) if one.key in keys}
    assert code == dict.fromkeys(keys, f"{tmp_path.resolve()}/own.py:f")


def test_the_arguments_of_a_method_and_a_recipe_are_private():
    args = {"width": 3, "service": "made-up-words"}
    config = load_config({"algorithm": {"args": args}, "recipes": {"mine": {"id": "a:B", "args": args}}})
    public = public_settings(config)
    shown = {"width": 3, "service": WITHHELD}
    assert public["algorithm"]["args"] == public["recipes"]["mine"]["args"] == shown
    published = for_publishing(config)
    assert published.algorithm.args == shown and not published.recipes.switched_on()


def test_an_export_withholds_the_files_among_a_methods_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clients.csv").touch()
    config = load_config({}, {"algorithm.args": {"table": "clients.csv", "more": ["clients.csv"]}})
    published = for_publishing(with_absolute_paths(config))
    assert published.algorithm.args == {"table": WITHHELD, "more": [WITHHELD]}


def test_an_exported_team_cannot_build_on_a_file_of_its_reader(tmp_path):
    (tmp_path / "mine.yaml").write_text("roles: {first: {system: My own notes.}}")
    values = load_config({}).model_dump(exclude={"roles"}) | {"base": str(tmp_path / "mine.yaml")}
    (tmp_path / "config.yaml").write_text(dump_settings(values))
    with pytest.raises(InputError, match="names a `base`"):
        TeamFolder(tmp_path).config()


def test_a_portable_configuration_keeps_what_is_learned():
    learned = {"train.lr": 0.5, "env.args.size": 3}
    local = {"ray.samplers": 2, "model.device": "cuda", "sampling.backend": "vllm", "trackers.wandb": True}
    assert portable(load_config({}, learned | local)) == load_config({}, learned)


def test_a_node_without_our_files_gets_those_of_the_method(tmp_path):
    files = {"method.py": "def strategy(): ...", "weights.csv": "1,2"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    algorithm = {"rollout": f"{tmp_path}/method.py:strategy", "args": {"table": f"{tmp_path}/weights.csv"}}
    packed = FileBundle.pack(load_config({"algorithm": algorithm}), {}, {})
    for name in files:
        (tmp_path / name).unlink()
    config, _, _, scratch = packed.unpack()
    with scratch:
        arrived = config.algorithm.rollout.removesuffix(":strategy"), config.algorithm.args["table"]
        assert [Path(path).read_text() for path in arrived] == list(files.values())
