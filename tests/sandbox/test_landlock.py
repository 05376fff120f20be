"""Landlock alone, without the namespaces that would hide its work, and then as a part of their tier."""

import os
import socket
import subprocess
import sys

import pytest
from restricted import ordinary_user, run_restricted

from marl_llm.grading import run_python
from marl_llm.sandbox import inside
from marl_llm.sandbox.inside import landlock

if not landlock.version():
    pytest.skip("needs a kernel with Landlock", allow_module_level=True)
on_namespaces = pytest.mark.parametrize("tier", ["namespaces"], indirect=True)

TRY = """
def refused(action):
    try:
        action()
    except PermissionError:
        return True
    return False
"""
SINGLE_LEARNER = f"""{TRY}
import os, socket, sys
sys.path.append({os.path.dirname(inside.__path__[0])!r})
from inside import landlock, libc
folder, port, abi = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.chdir(folder)
libc.call("prctl", 38, 1, 0, 0, 0)
landlock.restrict(["library"], ["work"], abi)
actions = {{
    "read library": lambda: open("library/file").close(),
    "write work": lambda: open("work/file", "w").close(),
    "read gold": lambda: open("gold").close(),
    "write library": lambda: open("library/file", "a").close(),
    "connect": lambda: socket.socket().connect((b"127.0.0.1", port)),
    "signal": lambda: os.kill(os.getppid(), 0),
}}
print(*(name for name in actions if refused(actions[name])), sep=",")
"""


@pytest.mark.parametrize("abi", range(7))
def test_each_version_refuses_what_it_can(tmp_path, abi):
    if abi > landlock.version():
        pytest.skip("this kernel's Landlock is older")
    for name in "library/file", "work/file", "gold":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("12")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-Sc", SINGLE_LEARNER, tmp_path, str(listener.getsockname()[1]), str(abi)]
        refused = subprocess.check_output(command, text=True).strip()
    since = {"read gold": 1, "write library": 1, "connect": 4, "signal": 6}
    assert refused == ",".join(name for name in since if abi >= since[name])


# File modes allow all three, so only Landlock can refuse them.
ONLY_LANDLOCK = f"""{TRY}
import os, shutil, subprocess
shutil.copy("/bin/true", "copy")
actions = lambda: os.listdir("/"), lambda: subprocess.run("./copy"), lambda: os.kill(os.getppid(), 0)
print(*map(refused, actions), os.path.exists({__file__!r}))
"""
WITH_LANDLOCK = f"True True {landlock.version() >= 6} False\n"
PRINTS_IT = f"run = run_python({ONLY_LANDLOCK!r})\nprint(run.stdout + run.failure, end='')"


@on_namespaces
def test_it_binds_programs_in_the_sandbox(tier):
    assert run_python(ONLY_LANDLOCK).stdout == WITH_LANDLOCK


@on_namespaces
def test_without_it_the_other_layers_stand(tier):
    assert run_restricted("no-landlock", PRINTS_IT).stdout == "False False False False\n"


@on_namespaces
def test_it_binds_an_ordinary_users_programs(tier):
    assert run_restricted("", PRINTS_IT, **ordinary_user()).stdout == WITH_LANDLOCK
