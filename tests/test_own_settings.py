"""What a user sets or defines for their own method is applied or refused, never ignored."""

from pathlib import Path

import pytest

from marl_llm import InputError, Recipe, load_config, sweep, train
from marl_llm.training.idle_settings import refuse_idle_settings


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(body, setting, imports=""):
    Path("method.py").write_text(f"{imports}\ndef part(episode, settings):\n    {body}\n")
    overrides = ["algorithm.advantage=method.py:part", setting]
    refuse_idle_settings(load_config({"env": {"id": "toy_envs:Relay"}}, overrides))


@pytest.mark.parametrize(
    "body",
    [
        "settings.args.get('width', 2)",
        'settings.args["width"]',
        "args = settings.args\n    args.get('width')",
    ],
)
def test_a_misspelt_key_is_refused(body):
    check(body, "algorithm.args.width=3", "import torch")
    with pytest.raises(InputError, match=r"algorithm\.args\.widht has no effect.*reads only width"):
        check(body, "algorithm.args.widht=3", "import torch")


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
    check(body, "algorithm.args.width=3")


def test_an_imported_file_may_read_a_key():
    Path("width_helper.py").write_text("def width(settings):\n    return settings.args['width']")
    check("width(settings)", "algorithm.args.width=3", "from width_helper import width")
    with pytest.raises(InputError, match="reads only width"):
        check("width(settings)", "algorithm.args.depth=3", "from width_helper import width")


def test_another_methods_key_needs_a_reader_too():
    check("settings.max_refills", "algorithm.max_refills=2")
    check("magrpo", "algorithm.max_trajectories=2", "from marl_llm.methods import magrpo")
    with pytest.raises(InputError, match=r"algorithm\.max_refills has no effect"):
        check("settings.args.get('max_refills')", "algorithm.max_refills=2")


def test_a_sweep_over_a_misspelt_key_starts_no_run(quick):
    Path("method.py").write_text("def part(episode, settings):\n    settings.args.get('width')")
    variants = {"own": {"algorithm.advantage": "method.py:part", "algorithm.args.widht": 2}}
    with pytest.raises(InputError, match=r"algorithm\.args\.widht has no effect"):
        sweep({"base": quick, "seeds": [0], "variants": variants}, out="runs")


class Misspelt(Recipe):
    def adjust_advantage(self, step, episodes): ...


def test_a_misspelt_hook_is_refused(quick):
    with pytest.raises(InputError, match=r"no hook\. Did you mean 'adjust_advantages'"):
        train(quick, {"recipes.mine.id": Misspelt}, out="run")
