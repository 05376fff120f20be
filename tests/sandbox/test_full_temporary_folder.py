"""A program's verdict does not depend on the room in the temporary folder."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("tier", ["landlock", "off"], indirect=True)]

START = """
import contextlib, os, tempfile, threading, time
from marl_llm import ScoringError
from marl_llm.grading import grade_code, require_sandbox
from marl_llm.sandbox import job

def fill():
    with contextlib.suppress(OSError), open(os.environ["TMPDIR"] + "/filler", "wb", buffering=0) as filler:
        while filler.write(bytes(2**16)):
            pass

def verdict(program, test):
    try:
        return grade_code(program, test).outcomes[0].verdict
    except ScoringError:
        return "unscored"

def verdicts():
    print(verdict("print(input())", {"input": "7", "output": "7"}))
    print(verdict("def f(): return 1", "assert f() == 1"))
    print(verdict("def f(): return 2", "assert f() == 1"))

tempfile.gettempdir()  # which is chosen once, while there is room
require_sandbox()
"""
FILLS_MEANWHILE = """
def fill_once_it_runs():
    while not any("main.py" in names for _, _, names in os.walk(os.environ["TMPDIR"])):
        time.sleep(0.01)
    fill()

threading.Thread(target=fill_once_it_runs).start()
writes = "import time\\nwhile True: open('log', 'ab', 0).write(bytes(9999)); time.sleep(0.01)"
print(verdict(writes, {"input": "", "output": ""}))
"""


def on_a_small_disk(script, folder):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=80m disk "$0" && exec "$@"', folder]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    variables = os.environ | {"TMPDIR": str(folder)}
    command = [*mount, sys.executable, "-c", START + script]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_programs_run_in_another_folder_or_stay_unscored(tier, tmp_path):
    script = "fill()\nverdicts()\njob.SPARE_FOLDERS = ()\nverdicts()"
    assert on_a_small_disk(script, tmp_path) == ["passed", "passed", "wrong", *["unscored"] * 3]


def test_a_folder_that_fills_while_a_program_runs_leaves_it_unscored(tier, tmp_path):
    assert on_a_small_disk(FILLS_MEANWHILE, tmp_path) == ["unscored"]
