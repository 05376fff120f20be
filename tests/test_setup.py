"""`scripts/setup`, with stand-ins for pip and the GPU, against the metadata that pip reads."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import pytest

from marl_llm import InputError
from marl_llm.utils.importing import require

ROOT = Path(__file__).parents[1]
EXTRAS = metadata("marl-llm").get_all("Provides-Extra")
INSTALL = "install -q -e .[math,report,search,self-play,serve,structured]"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="torch has several builds only on Linux")


@pytest.fixture
def setup(tmp_path):
    """Gives a function that runs the script in a copy, and returns its status, message and calls of pip."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    tools = tmp_path / ".venv" / "bin"
    tools.mkdir(parents=True)

    def setup(*extras, gpu=False, torch="", usable=True, build=""):
        python = f'case "$2" in *is_available*) exit {int(not usable)};; *) echo {torch};; esac'
        for name, body in {
            "pip": 'echo "$@"',
            "python": python,
            "nvidia-smi": f"exit {int(not gpu)}",
        }.items():
            (tools / name).write_text(f"#!/bin/sh\n{body}\n")
            (tools / name).chmod(0o755)
        variables = {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHON": sys.executable, "TORCH_BUILD": build}
        command = [tmp_path / "scripts" / "setup", *extras]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        return done.returncode, done.stderr, done.stdout.splitlines()

    return setup


def test_every_extra_reaches_pip_as_the_metadata_spell_it(setup):
    """Python 3.11's own pip compares the names as they are."""
    for given in EXTRAS, [",".join(EXTRAS).replace("-", "_").upper()]:
        (call,) = setup(*given, torch="2.13.0")[2]
        assert sorted(re.fullmatch(r"install -q -e \.\[(.*)]", call)[1].split(",")) == sorted(EXTRAS)


def test_an_unknown_extra_is_refused(setup):
    status, message, calls = setup("dev", "reasoning")
    assert (status, calls) == (2, []) and "no extra 'reasoning'" in message


def test_the_manual_and_the_messages_name_the_extras_that_exist():
    table = (ROOT / "docs" / "index.md").read_text().partition("| extra |")[2]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    assert set(re.findall(r"`(.+?)`", first_cells)) == set(EXTRAS)
    source = "".join(path.read_text() for top in ("marl_llm", "envs") for path in (ROOT / top).rglob("*.py"))
    for extra in set(re.findall(r'require\(f?"[^"]+", "([^"]+)"\)', source)):
        with pytest.raises(InputError, match=rf"marl-llm\[({'|'.join(EXTRAS)})\]"):
            require("no_such_library", extra)


@on_linux
@pytest.mark.parametrize(
    ("machine", "first_call"),
    [
        ({}, "install -q torch==2.13.0+cpu"),
        ({"build": "cuda"}, INSTALL),
        ({"torch": "2.13.0"}, INSTALL),
        ({"gpu": True, "torch": "2.13.0+cpu"}, "uninstall -q -y torch"),
        ({"gpu": True, "torch": "2.13.0+cpu", "build": "cpu"}, INSTALL),
        ({"gpu": True, "torch": "2.13.0+cu126"}, INSTALL),
        ({"torch": "2.13.0", "build": "cu126"}, "/whl/cu126"),
    ],
)
def test_the_build_of_torch_fits_the_machine_or_the_request(setup, machine, first_call):
    status, message, calls = setup(**machine)
    assert status == 0 and calls[0].endswith(first_call) and "Warning" not in message


@on_linux
def test_a_gpu_that_torch_cannot_use_is_warned_of(setup):
    assert "TORCH_BUILD=cu126" in setup(gpu=True, usable=False)[1]
