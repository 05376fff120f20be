"""What namespaces would hide, and the Landlock tier must refuse.

Each program aims only at a file, a listener or a process that its test made, and stops by itself.
"""

import ctypes
import errno
import os
import resource
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from restricted import libseccomp

from marl_llm.grading import Limits, run_python
from marl_llm.sandbox import job
from marl_llm.sandbox.inside import landlock
from marl_llm.sandbox.inside.landlock_tier import LandlockTier

pytestmark = [pytest.mark.parametrize("tier", ["landlock"], indirect=True), pytest.mark.usefixtures("tier")]
slow = pytest.mark.slow

TRIES = """
import ctypes, errno, fcntl, os, resource, socket, struct
libc = ctypes.CDLL(None, use_errno=True)
def c(name, *arguments):
    if getattr(libc, name)(*arguments) == -1:
        raise OSError(ctypes.get_errno(), name)
for attempt in {attempts!r}:
    try:
        exec(attempt, globals() | {names!r})
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EXDEV, errno.ENOTTY):
            continue
    print(attempt)
"""


def not_refused(attempts, **names):
    """Tries each statement in one program, and returns those that did not fail for lack of permission."""
    run = run_python(TRIES.format(attempts=attempts, names=names))
    assert run.ok, run.stderr
    return run.stdout.splitlines()


def wait_for(running, found):
    """Returns what `found` gives, once that is true. It fails if the program ends first."""
    while not (result := found()):
        assert not running.done()
        time.sleep(0.01)
    return result


def number(call):
    return libseccomp().seccomp_syscall_resolve_name(call.encode())


@pytest.fixture(params=[1, *(pytest.param(abi, marks=slow) for abi in (2, 3, 4, 5, 6))])
def each_version(request, monkeypatch):
    """Applies only what that version of Landlock knows. The first leaves the most to seccomp."""
    if request.param > landlock.version():
        pytest.skip("this kernel's Landlock is older")
    monkeypatch.setattr(landlock, "version", lambda: request.param)


@pytest.fixture(autouse=True)
def no_folder_is_left(job_folders):
    yield
    assert not list(job_folders.iterdir())


@pytest.fixture
def bystander():
    """A process of the same user with no capabilities, which only the sandbox protects."""
    script = (
        "import ctypes, struct\nctypes.CDLL(None).capset(struct.pack('Ii', 0x20080522, 0), bytes(24))\n"
        "print(flush=True)\nprint(input())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Sc", script], start_new_session=True, **pipes) as process:
        process.stdout.readline()
        yield process.pid
        assert process.communicate(b"alive\n", timeout=60)[0] == b"alive\n"


@pytest.mark.parametrize("readable", [False, True])
def test_a_file_outside_cannot_be_changed(each_version, readable, tmp_path, monkeypatch):
    gold = tmp_path / "gold"
    gold.write_text("12")
    changes = [
        "open(path, 'a')",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.open(path, 3)",
        "os.open(path, 3 | os.O_TRUNC)",
        "c('syscall', 437, -100, path.encode(), struct.pack('3Q', os.O_TRUNC, 0, 0), 24)",  # openat2
        "c('syscall', 452, -100, path.encode(), 0o777, 0)",  # fchmodat2
        "os.chown(path, os.getuid(), os.getgid())",
        "os.utime(path)",
        "os.setxattr(path, 'user.note', b'x')",
        "os.getxattr(path, 'user.note')",
        "os.removexattr(path, 'user.note')",
        "fcntl.ioctl(os.open(path, os.O_RDONLY), 0x40086602, struct.pack('l', 0x80040))",  # chattr +d
        "fcntl.fcntl(os.open(path, os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_RDLCK)",
        "os.link(path, 'link')",
        "os.rename(path, 'moved')",
        "os.remove(path)",
        "os.mkdir(path + '2')",
        "os.symlink(path, 'symlink'); open('symlink', 'w')",
        "c('inotify_init')",
    ]
    reads = ["open(path)", "os.listdir(os.path.dirname(path))"]
    skipped = ["os.chmod(path, 0o777)", "os.utime(path, (0, 0))"]
    if readable:  # as the user's own packages are
        visible = [*job.visible(), str(tmp_path)]
        monkeypatch.setattr("marl_llm.sandbox.process.visible", lambda: visible)
    before = gold.stat()
    assert not_refused(changes + reads + skipped, path=str(gold)) == reads * readable + skipped
    after = gold.stat()
    assert (after.st_mode, after.st_mtime_ns, after.st_ctime_ns) == (
        before.st_mode,
        before.st_mtime_ns,
        before.st_ctime_ns,
    )
    assert list(tmp_path.iterdir()) == [gold] and gold.read_text() == "12"


def test_another_process_is_out_of_reach(each_version, bystander):
    queued = "struct.pack('3i116x', 15, 0, -1)"
    attempts = [
        "os.kill(pid, 15)",
        "os.killpg(pid, 15)",
        f"c('syscall', {number('kill')}, ctypes.c_long(pid + 2**32), 15)",
        f"c('syscall', {number('tkill')}, pid, 15)",
        f"c('syscall', {number('tgkill')}, pid, pid, 15)",
        f"c('syscall', {number('rt_sigqueueinfo')}, pid, 15, {queued})",
        f"c('syscall', {number('rt_tgsigqueueinfo')}, pid, pid, 15, {queued})",
        "os.pidfd_open(pid)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
        "fcntl.fcntl(os.pipe()[0], 15, struct.pack('2i', 1, pid))",  # F_SETOWN_EX
        "fcntl.ioctl(socket.socketpair()[0], 0x8901, struct.pack('i', pid))",  # FIOSETOWN
        "c('ptrace', 0x4206, pid, 0, 0)",  # PTRACE_SEIZE
        "c('process_vm_readv', pid, None, 0, None, 0, 0)",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "os.sched_setaffinity(pid, os.sched_getaffinity(0))",
        "os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))",
        *(f"open(f'/proc/{{pid}}/{name}')" for name in ("cmdline", "environ", "mem", "fd/0")),
        "open(f'/proc/{pid}/oom_score_adj', 'w')",
        "os.readlink(f'/proc/{pid}/cwd')",
        "os.listdir('/proc')",
        "os.kill(os.getppid(), 0)",
        "open(f'/proc/{os.getppid()}/fd/1', 'w')",
    ]
    assert not_refused(attempts, pid=bystander) == []
    assert resource.prlimit(bystander, resource.RLIMIT_NOFILE) == resource.getrlimit(resource.RLIMIT_NOFILE)


def test_a_signal_to_every_process_is_refused():
    """Only the supervisor's decision is asked for. No signal is sent."""
    supervisor = LandlockTier()
    supervisor.prepare()
    supervisor._group = 2**22  # above every process id
    decisions = [supervisor._decide(number("kill"), target) for target in (-1, -(2**22))]
    assert decisions == [errno.EPERM, 0]


def test_no_socket_is_in_reach(each_version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # since a socket's path must be short
    path, abstract = str(tmp_path / "datagrams"), f"\0marl-llm-test-{os.getpid()}"
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
        socket.create_server(abstract, family=socket.AF_UNIX),
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        datagrams.bind("datagrams")
        udp.bind(("127.0.0.1", 0))
        attempts = [
            "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', udp)",
            "socket.socket(socket.AF_UNIX).connect(abstract)",
            "socket.socketpair()[0].connect(abstract)",
            "socket.socketpair()[0].bind(abstract + '2')",
            "os.chdir(os.path.dirname(path))\n"
            "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', 'datagrams')",
            "socket.send_fds(socket.socketpair()[0], [b'x'], [0])",
            "c('syscall', 425, 1, ctypes.create_string_buffer(120))",  # io_uring makes sockets of its own
        ]
        assert not_refused(attempts, path=path, abstract=abstract, udp=udp.getsockname()) == []


def test_shared_memory_and_queues_are_out_of_reach():
    libc, name = ctypes.CDLL(None), f"/dev/shm/marl-llm-test-{os.getpid()}"
    private, remove = 0o600, 0
    memory, queue, lock = libc.shmget(0, 4096, private), libc.msgget(0, private), libc.semget(0, 1, private)
    try:
        open(name, "x").close()
        attempts = [
            f"c('shmat', {memory}, None, 0)",
            f"c('shmctl', {memory}, {remove}, None)",
            f"c('msgsnd', {queue}, struct.pack('lb', 1, 0), 1, 0)",
            f"c('semctl', {lock}, 0, {remove})",
            "c('mq_open', name.removeprefix('/dev/shm').encode(), os.O_RDONLY)",
            "open(name)",
            "os.remove(name)",
        ]
        assert not_refused(attempts, name=name) == []
    finally:
        libc.shmctl(memory, remove, None), libc.msgctl(queue, remove, None), libc.semctl(lock, 0, remove)
        os.remove(name)


def test_a_program_cannot_leave_its_supervisors_sight():
    def in_a_child(call):
        return f"if not os.fork(): os._exit(-libc.{call})\nif os.wait()[1]: raise OSError(errno.EPERM, '')"

    attempts = [
        in_a_child("setsid()"),
        in_a_child("setpgid(0, 0)"),
        "c('prctl', 4, 0, 0, 0, 0)",  # PR_SET_DUMPABLE
        "c('unshare', 0x400)",  # a table of open files of its own
        f"c('syscall', {number('clone')}, 0x10000, 0, 0, 0, 0)",  # the same, for a new thread
        f"c('syscall', {number('clone')}, 0x10000200, 0, 0, 0, 0)",  # a user namespace
        f"c('syscall', {number('seccomp')}, 1, 8, None)",  # a filter that would answer for the supervisor
        "c('fallocate', os.open('a', os.O_CREAT | os.O_WRONLY), 1, ctypes.c_long(0), ctypes.c_long(2**22))",
    ]
    assert not_refused(attempts) == []


@slow
def test_ordinary_uses_of_the_refused_calls_work(each_version):
    source = """
import asyncio, concurrent.futures, multiprocessing, os, pathlib, shutil, signal, subprocess, sys, threading
pathlib.Path("a").touch()
os.mkdir("folder")
shutil.copy2("a", "folder/b")
shutil.move("a", "folder/c")
shutil.copytree("folder", "copy")
print(sorted(os.listdir("copy")), asyncio.run(asyncio.sleep(0, 1)), file=open("/dev/stdout", "w"))
child = subprocess.Popen(["sleep", "5"])
child.terminate()
print(child.wait(), subprocess.check_output([sys.executable, "-c", "print(2)"]))
with concurrent.futures.ProcessPoolExecutor(2) as pool:
    print(*pool.map(abs, [-3, -4]))
lock = multiprocessing.Lock()
holder = multiprocessing.Process(target=lock.acquire)
holder.start(), holder.join()
print(lock.acquire(block=False))
signal.signal(signal.SIGUSR1, lambda *_: print("signal"))
signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
os.killpg(os.getpgrp(), signal.SIGUSR1)
"""
    run = run_python(source)
    assert (run.stdout, run.stderr) == ("['b', 'c'] 1\n-15 b'2\\n'\n3 4\nFalse\nsignal\nsignal\n", "")


@slow
def test_a_signal_does_not_fail_a_call_that_waits_for_the_supervisor():
    source = (
        "import os, signal\nsignal.signal(signal.SIGALRM, lambda *_: None)\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)\n"
        "for _ in range(100):\n    os.kill(os.getpid(), 0)\n    os.fork() or os._exit(0)\n    os.wait()\n"
        "signal.setitimer(signal.ITIMER_REAL, 0)"
    )
    assert run_python(source).failure == ""


def test_threads_count_as_processes():
    source = (
        "import threading, time\nfor count in range(1, 20):\n    try:\n"
        "        threading.Thread(target=time.sleep, args=[5], daemon=True).start()\n"
        "    except RuntimeError:\n        break\nprint(count)"
    )
    assert run_python(source, limits=Limits(processes=5)).stdout == "5\n"


@slow
def test_forks_at_the_same_moment_stay_below_twice_the_limit():
    source = (
        "import contextlib, os, time\nfor _ in range(6):\n"  # 64 processes if nothing stops them
        "    with contextlib.suppress(BlockingIOError): os.fork()\nos.write(1, b'x')\ntime.sleep(9)"
    )
    assert 5 <= len(run_python(source, limits=Limits(processes=5, seconds=1)).stdout) < 10


def test_an_orphan_ends_with_the_program():
    source = (
        "import os, time\nif os.fork() == 0:\n    if orphan := os.fork():\n        print(orphan)\n"
        "    else:\n        os.close(1), os.close(2), time.sleep(20)\nelse:\n    os.wait()"
    )
    assert not psutil.pid_exists(int(run_python(source).stdout))


def test_the_program_ends_when_its_supervisor_is_killed(job_folders):
    source = "import os, time\nos.fork()\nopen(f'{os.getpid()}.pid', 'w')\ntime.sleep(20)\nprint('survived')"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_python, source, limits=Limits(seconds=30))
        wait_for(running, lambda: len(list(job_folders.glob("*/work/*.pid"))) == 2)
        pids = {int(path.stem) for path in job_folders.glob("*/work/*.pid")}
        (supervisor,) = [one for one in psutil.Process().children() if {p.pid for p in one.children()} & pids]
        supervisor.kill()
        assert (running.result().ending, running.result().stdout) == ("error", "")


HIDDEN = {
    "deleted": "kept.append(file)",
    "mapped": "libc.mmap(None, 4096, 1, 1, file.fileno(), ctypes.c_long(0)); file.close()",
}


@pytest.mark.parametrize("how", HIDDEN)
def test_deleted_files_count_as_disk(how):
    source = (
        "import ctypes, tempfile, time\nlibc, kept = ctypes.CDLL(None), []\nfor _ in range(4):\n"
        f"    file = tempfile.TemporaryFile(buffering=0)\n    file.write(bytes(2**19))\n    {HIDDEN[how]}\n"
        "time.sleep(5)"
    )
    assert run_python(source, limits=Limits(disk_mb=1)).ending == "disk"


@slow
def test_nothing_moves_while_the_supervisor_measures(job_folders):
    """Or a program could hide a folder by renaming it faster than it is listed."""
    source = """
import os, threading, time
def after_go(action, *arguments):
    while not os.path.exists("go"): time.sleep(0.01)
    action(*arguments)
for move in "link", "rename":
    threading.Thread(target=after_go, args=[getattr(os, move), move, "moved-" + move]).start()
open(f"{os.getpid()}.pid", "w")
after_go(time.sleep, 0.2)
print([name for name in os.listdir() if name.startswith("moved")])
open("tried", "w")
"""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_python, source, files={"link": b"", "rename": b""})
        folder = wait_for(running, lambda: list(job_folders.glob("*/work/*.pid")))[0].parent
        supervisor = psutil.Process(int(next(folder.glob("*.pid")).stem)).parent()
        assert supervisor.ppid() == os.getpid()
        supervisor.suspend()  # as if it were busy measuring
        try:
            wait_for(running, lambda: supervisor.status() == psutil.STATUS_STOPPED)
            (folder / "go").touch()
            wait_for(running, (folder / "tried").exists)
        finally:
            supervisor.resume()
        assert (running.result().stdout, running.result().stderr) == ("[]\n", "")


@slow
def test_mapping_temporary_files_within_the_limit_is_no_fault():
    source = (
        "import mmap, tempfile, time\nwhile time.process_time() < 0.5:\n"
        "    with tempfile.TemporaryFile(buffering=0) as file:\n"
        "        file.write(b'x')\n        mmap.mmap(file.fileno(), 1).close()"
    )
    assert run_python(source).failure == ""


@slow
@pytest.mark.parametrize(
    "body", ["os.mkdir('a', 0o300)", "for _ in range(1100): os.mkdir('a' * 9), os.chdir('a' * 9)"]
)
def test_a_folder_that_cannot_be_measured_is_over_the_limit_and_is_removed(body):
    assert run_python(f"import os\n{body}").ending == "disk"


def test_removing_the_folder_follows_no_link(tmp_path):
    (tmp_path / "gold").write_text("12")
    assert run_python(f"import os\nos.symlink({str(tmp_path)!r}, 'link')\nos.mkfifo('pipe')").ok
    assert (tmp_path / "gold").read_text() == "12"
