"""What a user sets or defines for their own method is never ignored in silence."""

from pathlib import Path

import pytest

from marl_llm import InputError, Recipe, load_config, train
from marl_llm.methods import idle_keys
from marl_llm.training.idle_settings import refuse_idle_settings


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(body, setting, imports=""):
    """Returns what a run would warn of, and raises if it would be refused."""
    Path("method.py").write_text(f"{imports}\ndef part(episode, settings):\n    {body}\n")
    overrides = ["algorithm.advantage=method.py:part", setting]
    config = load_config({"env": {"id": "toy_envs:Relay"}}, overrides)
    refuse_idle_settings(config)
    return {idle.key: idle.reason for idle in idle_keys(config.algorithm)}


@pytest.mark.parametrize(
    "body",
    [
        "settings.args.get('width', 2)",
        'settings.args["width"]',
        "args = settings.args\n    args.get('width')",
    ],
)
def test_a_misspelt_key_is_warned_of(body):
    assert not check(body, "algorithm.args.width=3", "import torch")
    warned = check(body, "algorithm.args.widht=3", "import torch")
    assert "only width" in warned["algorithm.args.widht"]


@pytest.mark.parametrize(
    "body",
    [
        "dict(**settings.args)",
        "settings.args[episode.name]",
        "settings.args['wid' + 'th']",
        "settings.args.get(f'{episode}th')",
        "mine = settings.args\n    mine['width']",
    ],
)
def test_code_that_computes_its_keys_may_read_any(body):
    assert not check(body, "algorithm.args.width=3")


def test_an_imported_file_may_read_a_key():
    Path("width_helper.py").write_text("def width(settings):\n    return settings.args['width']")
    imports = "from width_helper import width"
    assert not check("width(settings)", "algorithm.args.width=3", imports)
    assert "algorithm.args.depth" in check("width(settings)", "algorithm.args.depth=3", imports)


def test_another_methods_key_needs_a_reader_too():
    assert not check("settings.max_refills", "algorithm.max_refills=2")
    assert not check("magrpo", "algorithm.max_trajectories=2", "from marl_llm.methods import magrpo")
    warned = check("settings.args.get('max_refills')", "algorithm.max_refills=2")
    assert list(warned) == ["algorithm.max_refills"]


def test_a_reader_that_the_search_misses_gets_its_keys(quick, caplog, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("late_helper.py").write_text(
        "def estimate(episode, settings):\n    raise ValueError(settings.args['width'], settings.gamma)"
    )
    Path("method.py").write_text(
        "def part(episode, settings):\n"
        "    from late_helper import estimate\n"
        "    return estimate(episode, settings)"
    )
    own = ["algorithm.advantage=method.py:part", "algorithm.args.width=3", "algorithm.gamma=0.5"]
    with pytest.raises(InputError, match=r"raised ValueError: \(3, 0\.5\)"):
        train(quick, own, out="run")
    assert "algorithm.args.width has no effect unless other code reads it" in caplog.text


class Plain(Recipe): ...


def test_a_recipe_may_read_the_algorithms_arguments():
    config = load_config("quickstart", ["algorithm.args.width=3"])
    with pytest.raises(InputError, match=r"algorithm\.args has no effect"):
        refuse_idle_settings(config)
    refuse_idle_settings(load_config(config, {"recipes.mine.id": Plain}))


class Misspelt(Recipe):
    def adjust_advantage(self, step, episodes): ...


def test_a_misspelt_hook_is_refused(quick):
    with pytest.raises(InputError, match=r"no hook\. Did you mean 'adjust_advantages'"):
        train(quick, {"recipes.mine.id": Misspelt}, out="run")
