from pathlib import Path

import pytest

from marl_llm import Config, InputError, load_config
from marl_llm.config.loading import dump_config, flatten, preset_names
from marl_llm.config.recipes import RecipeSettings
from marl_llm.config.schema import RoleSettings
from marl_llm.config.tagged import with_absolute_paths

TEXT = "# é\n\ntrain:\n  lr: 1e-3\n\nroles:\n  driver: {stop: '1e5'}\neval:\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "config.YML"
    path.write_text(TEXT, encoding=encoding, newline=newline)
    config = load_config(path)
    assert (config.train.lr, config.roles["driver"].stop, config.eval) == (0.001, ["1e5"], Config().eval)
    path.write_text(dump_config(config))
    assert load_config(path) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrain:\n\tsteps: 3", "line 3"),
        ("seed: 1\nseed: 2", "line 2: not valid YAML: 'seed' is given twice"),
        ("- 1", "must hold keys"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
        ("#" * 1_000_001, "larger than 1 MB"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml.*{message}"):
        load_config(tmp_path / "bad.yaml")


def test_overrides_take_yaml_values_and_leave_the_source_alone():
    source = {"env": {"args": {"size": 4}}}
    config = load_config(source, ["env.args.distance=[1, 2]", "env.args.rate=5e-2", "policies={a: x}"])
    assert config.env.args == {"size": 4, "distance": [1, 2], "rate": 0.05}
    assert config.policies == {"a": "x"}
    assert source == {"env": {"args": {"size": 4}}}


def test_numbers_are_read_as_people_write_them(tmp_path):
    config = load_config(
        {}, ["seed=010", "env.args={at: 1:30, lap: 1:30.5, mask: 0x10, code: '010', n: -07}"]
    )
    assert config.seed == 10
    assert config.env.args == {"at": "1:30", "lap": "1:30.5", "mask": 16, "code": "010", "n": -7}
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "stored.yaml") == config


def test_an_unknown_preset_suggests_one():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_config("quikstart")


@pytest.mark.parametrize("name", preset_names())
def test_presets_are_valid_and_change_something(name):
    assert load_config(name) != Config()


def test_every_key_is_documented():
    docs = Path(__file__).parents[2] / "docs"
    names = "configuration", "recipes", "games", "metrics"
    page = "".join((docs / f"{name}.md").read_text() for name in names)
    recipes = dict.fromkeys(RecipeSettings.model_fields, True)
    every = load_config({"recipes": recipes, "trackers": {"wandb": True, "mlflow": True}}).model_dump()
    every["recipes"]["self_play"]["opponents"] = None  # its keys are the user's names
    keys = [*flatten(every), *(f"roles.ROLE.{key}" for key in RoleSettings.model_fields)]
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_arguments_are_stored_as_given_or_refused(tmp_path):
    config = load_config(
        {"env": {"args": {"weights": {1: 0.5}, "limit": float("inf"), "problems": ["q" * 300]}}}
    )
    (tmp_path / "stored.yaml").write_text(dump_config(with_absolute_paths(config)))
    assert load_config(tmp_path / "stored.yaml") == config
    with pytest.raises(InputError, match="only what YAML can store"):
        dump_config(load_config(config, {"env.args.judge": object()}))


def test_a_file_changes_its_base_as_overrides_would(tmp_path):
    (tmp_path / "first.yaml").write_text(
        "base: quickstart\nenv: {args: {a: 1, b: 2}}\ntrain: {steps: 7, lr: 0.5}\nroles: {x: {stop: a}}"
    )
    (tmp_path / "second.yaml").write_text(
        "base: first.yaml\nenv.args.b: 3\ntrain: {lr: 0.25, checkpoint_minutes: null}\nroles: {y: {}}"
    )
    changes = {"env.args": {"a": 1, "b": 3}, "roles": {"y": {}}}
    changes |= {"train.steps": 7, "train.lr": 0.25, "train.checkpoint_minutes": None}
    assert load_config(tmp_path / "second.yaml") == load_config("quickstart", changes)
    assert load_config({"base": "quickstart", "seed": 4}) == load_config("quickstart", {"seed": 4})


@pytest.mark.parametrize(
    ("base", "message"),
    [("own.yaml", "builds on itself"), ("quikstart", "Did you mean 'quickstart'"), ("[a]", "base: give a")],
)
def test_a_bad_base_is_refused(tmp_path, base, message):
    (tmp_path / "own.yaml").write_text(f"base: {base}")
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "own.yaml")


def test_a_file_in_the_working_folder_is_never_the_base_of_a_preset(tmp_path, monkeypatch):
    expected = {name: load_config(name) for name in preset_names()}
    monkeypatch.chdir(tmp_path)
    for name in preset_names():
        others = [tmp_path / other for other in preset_names() if other != name]
        (tmp_path / name).unlink(missing_ok=True)
        for path in others:
            path.write_text("seed: 99")
        assert load_config(name) == expected[name]
