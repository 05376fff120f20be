"""What holds on both tiers.

Every hostile program here stops by itself, so that a broken guard fails a test and not the machine.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from marl_llm.grading import Limits, run_python

SHORT = Limits(seconds=0.2)
# Of a test that takes long, the quick suite runs only the first tier.
long = pytest.mark.parametrize(
    "tier", ["namespaces", pytest.param("landlock", marks=pytest.mark.slow)], indirect=True
)


def sandbox_processes(parent=None):
    def ours(child):
        return child.status() == psutil.STATUS_ZOMBIE or "math_worker" not in " ".join(child.cmdline())

    return set(filter(ours, psutil.Process(parent).children(recursive=True)))


@pytest.fixture(autouse=True)
def nothing_is_left_and_the_next_program_runs(tier, job_folders):
    before = sandbox_processes()
    descriptors = psutil.Process().num_fds()
    yield
    assert sandbox_processes() <= before
    assert psutil.Process().num_fds() <= descriptors
    assert not list(job_folders.iterdir())
    assert run_python("print(int(input()) + 1)", "41").stdout == "42\n"


@long
def test_streams_and_exit_status():
    run = run_python("import sys\nprint(input()[::-1])\nprint('note', file=sys.stderr)\nexit()", "añb\n")
    assert (run.stdout, run.stderr, run.ok, run.timed_out) == ("bña\n", "note\n", True, False)
    run = run_python("print('first')\n1 / 0")
    assert (run.stdout, run.ok, run.failure) == ("first\n", False, "ZeroDivisionError: division by zero")
    assert not run_python("raise SystemExit(3)").ok


@long
def test_ordinary_programs_work():
    source = (
        "import multiprocessing, numpy, sys, tempfile\n"
        "open('note', 'w').write('x')\n"
        "tempfile.TemporaryFile().write(b'x')\n"
        "open('/dev/null', 'w').write(open('/dev/stdin').read(1))\n"
        "with multiprocessing.Pool(2) as pool:\n"
        "    print(int(numpy.sum(pool.map(abs, [-1, -2]))), len(sys.stdin.read()))"
    )
    assert run_python(source, "x" * 3_000_000, limits=Limits(disk_mb=1)).stdout == "3 3000000\n"
    assert run_python("import os\nprint(os.listdir())").stdout == "['main.py']\n"


@pytest.mark.parametrize("source", ["while time.process_time() < 5: pass", "time.sleep(5)"])
@long
def test_loops_and_sleeps_time_out(source):
    run = run_python(f"import time\n{source}", limits=SHORT)
    assert run.timed_out and not run.ok


@long
def test_cpu_time_is_summed_over_children():
    source = (
        "import os, time\nfor _ in range(8):\n    if os.fork() == 0:\n"
        "        while time.process_time() < 0.15: pass\n        os._exit(0)\n    os.wait()"
    )
    assert run_python(source, limits=Limits(seconds=0.4)).timed_out


@pytest.mark.parametrize("count", [6, pytest.param(32, marks=pytest.mark.slow)])
@long
def test_a_busy_machine_fails_no_correct_program(count):
    source = "import time\nwhile time.process_time() < 0.2: pass"
    with ThreadPoolExecutor(count) as pool:
        runs = list(pool.map(lambda _: run_python(source, limits=Limits(seconds=1)), range(count)))
    assert [run.ok for run in runs] == [True] * count


@long
def test_memory_is_limited():
    run = run_python("kept = [b'x' * 2**24 for _ in range(32)]", limits=Limits(memory_mb=128))
    assert run.failure == "MemoryError"


def test_memory_is_summed_over_children():
    source = "import os, time\nos.fork()\nos.fork()\nkept = b'x' * 60 * 2**20\ntime.sleep(5)"
    assert run_python(source, limits=Limits(memory_mb=128)).ending == "memory"


def test_memory_cannot_be_held_outside_a_process():
    assert "PermissionError" in run_python("import os\nos.memfd_create('x')").failure
    assert run_python("import ctypes\nprint(ctypes.CDLL(None).shmget(0, 4096, 0o1600))").stdout == "-1\n"


def test_forking_stops_at_the_limit():
    source = (
        "import contextlib, os, time\nfor count in range(1, 100):\n    try:\n        child = os.fork()\n"
        "    except BlockingIOError:\n        break\n"
        "    if child == 0:\n        with contextlib.suppress(PermissionError): os.setsid()\n"
        "        time.sleep(5)\n        os._exit(0)\nprint(count)"
    )
    assert run_python(source, limits=Limits(processes=5)).stdout == "5\n"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@long
def test_output_is_limited(stream):
    source = f"import sys\nfor _ in range(10**5): sys.{stream}.write('x' * 100)"
    run = run_python(source, limits=Limits(output_bytes=1000))
    assert (run.ending, getattr(run, stream)) == ("output", "x" * 1000)


@pytest.mark.parametrize(("files", "size"), [(8, 2**19), (3000, 0)])
def test_disk_is_limited(files, size, tier):
    source = (
        "import pathlib, tempfile\n"
        f"for n in range({files}): pathlib.Path(tempfile.gettempdir(), str(n)).write_bytes(bytes({size}))"
    )
    expected = "No space left" if tier == "namespaces" else "disk limit reached"
    assert expected in run_python(source, limits=Limits(disk_mb=1)).failure


def test_files_and_variables_are_out_of_sight(tmp_path, monkeypatch, tier):
    (tmp_path / "gold").write_text("12")
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    error = "FileNotFoundError" if tier == "namespaces" else "PermissionError"
    for path in (tmp_path / "gold", __file__, f"/proc/{os.getpid()}/environ"):
        assert run_python(f"open({str(path)!r})").failure.startswith(error)
    run = run_python("import os\nprint(os.environ)")
    assert "PATH" in run.stdout and "hunter2" not in run.stdout


def test_libraries_are_read_only_and_privileges_are_gone():
    source = (
        "import ctypes, os, psutil\nlibc = ctypes.CDLL(None)\n"
        "print([libc.open(module.__file__.encode(), os.O_WRONLY) for module in (os, psutil)])\n"
        "print(libc.unshare(0x10000000), flush=True)\n"
        "open('locked', 'w', opener=lambda name, flags: os.open(name, flags, 0))\n"
        "os.execv('/bin/cat', ['cat', 'locked'])  # root would regain its capabilities here"
    )
    run = run_python(source)
    assert (run.stdout, run.failure) == ("[-1, -1]\n-1\n", "cat: locked: Permission denied")


def test_a_listener_on_loopback_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        run = run_python(f"import socket\nsocket.create_connection({listener.getsockname()}, 2)")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert run.failure.startswith("PermissionError")


def test_a_program_cannot_stop_its_supervisor():
    source = (
        "import contextlib, os, time\nfor number in (2, 9, 15, 19):\n"
        "    with contextlib.suppress(PermissionError): os.kill(os.getppid(), number)\ntime.sleep(5)"
    )
    assert run_python(source, limits=SHORT).timed_out


@long
def test_time_outs_leave_no_descendant():
    source = "import os, time\nif os.fork() == 0: os.execv('/bin/sleep', ['sleep', '7.531'])\ntime.sleep(5)"
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: run_python(source, limits=Limits(seconds=0.05)), range(20)))
    assert [run.timed_out for run in runs] == [True] * 20
    assert ["sleep", "7.531"] not in [one.info["cmdline"] for one in psutil.process_iter(["cmdline"])]


@long
def test_programs_end_when_their_caller_is_killed(tier):
    script = (
        "from marl_llm.grading import *\nrequire_sandbox()\nprint(flush=True)\n"
        "run_python('import os, time; os.fork(); time.sleep(30)', limits=Limits(seconds=30))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        count = 4 if tier == "namespaces" else 3  # which has a launcher beside the supervisor
        while len(started := psutil.Process(caller.pid).children(recursive=True)) < count:
            assert caller.poll() is None
            time.sleep(0.01)
        caller.send_signal(signal.SIGKILL)
    assert psutil.wait_procs(started, timeout=10)[1] == []
