"""Files that go into a program's folder, and come back from it."""

import random
import re
import socket
import sys
from pathlib import Path

import pytest
from restricted import run_restricted

from marl_llm import InputError
from marl_llm.grading import Limits, run_python

slow = pytest.mark.slow
every_tier = pytest.mark.parametrize("tier", ["namespaces", "landlock", "off"], indirect=True)
ONE_MB = Limits(disk_mb=1)


@slow
@every_tier
def test_the_manuals_picture_is_cropped(tier):
    pytest.importorskip("PIL")
    page = (Path(__file__).parents[2] / "docs/sandbox.md").read_text()
    names = {}
    exec(re.search(r"## Files in and out.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["cropped"].size == (8, 6) and names["cropped"].getpixel((0, 0)) == (255, 0, 0)
    source = "import numpy\nfrom PIL import Image\nprint(numpy.asarray(Image.open('a.png')).shape)"
    assert run_python(source, files={"a.png": names["run"].files["out.png"]}).stdout == "(6, 8, 3)\n"


@every_tier
def test_files_of_the_full_size_go_in_and_come_out(tier):
    data = random.Random(0).randbytes(2**20)
    source = "open('out', 'wb').write(open('input', 'rb').read()[::-1])\nprint(input())\n1 / 0"
    files, outputs = {"input": data, "empty": bytearray()}, ["empty", "missing", "out", "out"]
    run = run_python(source, "typed", limits=ONE_MB, files=files, outputs=outputs)
    assert (run.stdout, run.failure) == ("typed\n", "ZeroDivisionError: division by zero")
    assert run.files == {"empty": b"", "out": data[::-1]}


@every_tier
def test_only_regular_files_come_back(tier, tmp_path):
    (tmp_path / "gold").write_text("12")
    source = (
        f"import os\nos.symlink({str(tmp_path / 'gold')!r}, 'outside')\nos.symlink('plain', 'inside')\n"
        "os.symlink('/dev/zero', 'device')\nos.mkfifo('pipe')\nos.mkdir('folder')\nos.chdir('folder')"
    )
    run = run_python(
        source, files={"plain": b"x"}, outputs=["outside", "inside", "device", "pipe", "folder", "plain"]
    )
    assert run.ok and run.files == {"plain": b"x"}


@every_tier
def test_more_than_the_limit_does_not_come_back(tier):
    source = "import os\nopen('a', 'wb').write(bytes(600_000))\nos.link('a', 'b')"
    run = run_python(source, limits=ONE_MB, outputs=["a", "b"])
    assert (run.failure, run.files) == ("disk limit reached", {})


@slow
@every_tier
def test_nothing_comes_back_at_a_limit(tier):
    run = run_python(
        "import time\ntime.sleep(5)", limits=Limits(seconds=0.2), files={"a": b"x"}, outputs=["a"]
    )
    assert run.timed_out and run.files == {}


@slow
@every_tier
def test_a_child_that_is_left_does_not_change_what_comes_back(tier):
    source = (
        "import os, time\nif os.fork() == 0:\n"
        "    while time.process_time() < 5:\n"  # the two never differ by more than a byte
        "        for name in 'ab': open(name, 'ab').write(b'x')\n    os._exit(0)\n"
        "while not os.path.exists('b'): time.sleep(0.01)"
    )
    run = run_python(source, files={"large": bytes(2**23)}, outputs=["a", "large", "b"])
    assert len(run.files["a"]) - len(run.files["b"]) in (0, 1)


@slow
@every_tier
def test_a_default_timeout_for_sockets_does_no_harm(tier):
    socket.setdefaulttimeout(60)
    try:
        assert run_python("", files={"a": bytes(2**22)}, outputs=["a"]).files == {"a": bytes(2**22)}
    finally:
        socket.setdefaulttimeout(None)


@slow
@every_tier
def test_a_package_installed_for_the_user_can_be_imported(tier, tmp_path, monkeypatch):
    folder = tmp_path / "lib/python{}.{}/site-packages".format(*sys.version_info)
    folder.mkdir(parents=True)
    (folder / "own_package.py").write_text("print('found')")
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path))
    script = "print(run_python('import own_package').stdout, end='')"
    assert run_restricted("", script, sys._base_executable).stdout == "found\n"  # a venv has no such folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"files": {name: b""}}, "not a plain file name")
            for name in ("../a", "/a", "..", "", "main.py", 1)
        ),
        *(({"outputs": [name]}, "not a plain file name") for name in ("a/b", "a\0", "a\n", "a" * 101)),
        ({"files": {"a": "text"}}, "'a' must hold bytes, not a str"),
        ({"files": ["a"]}, "must map names to bytes"),
        ({"files": {"a": bytes(2**20), "b": b"x"}}, "1,048,577 bytes, and the limit 'disk_mb' allows"),
        ({"outputs": "out.png"}, "must be a list of file names"),
        ({"outputs": list(map(str, range(257)))}, "257 files. The limit is 256"),
    ],
)
def test_bad_files_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        run_python("", limits=ONE_MB, **arguments)
