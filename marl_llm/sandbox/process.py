"""Starts one sandboxed process, sends it its job, and collects its output."""

import contextlib
import io
import marshal
import mmap
import os
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from marl_llm.errors import ScoringError
from marl_llm.sandbox.job import MB, JobFolder, Limits, ProgramResult, packages, visible
from marl_llm.utils.aio import Slots
from marl_llm.utils.process import usable_cores

CORES = usable_cores()
SLOTS = Slots(CORES)  # held while a program is graded

_NOBODY = 65534
_START_SECONDS = 60
_ERROR_BYTES = 4096
_BOOT = "import sys; sys.path.append({!r}); from inside import launch; launch.main({!r}, {}, {!r})"
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "PYTHONHASHSEED": "0",  # sets print in the same order every time
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",  # each further arena reserves 64 MB of the memory limit
    "OMP_NUM_THREADS": "1",
}


class Process:
    """One sandboxed interpreter. Creating it starts it, so two can start side by side.

    Args:
        entry: the module of `inside` whose `main` is the job.
        limits: what the job may use.
        tier: `namespaces`, `landlock` or `off`.
        channel: a file descriptor that the job inherits.
    """

    def __init__(self, entry: str, limits: Limits, tier: str, channel: int | None = None) -> None:
        self.limits = limits
        self._tier = tier
        with contextlib.ExitStack() as stack, _as_scoring_error():
            self._folder = None
            if tier != "namespaces":
                room = 2 * limits.disk_mb * MB  # for its own files, and for those that it is given
                self._folder = stack.enter_context(contextlib.closing(JobFolder(room)))
            self.control, theirs = socket.socketpair()
            stack.enter_context(self.control).settimeout(_START_SECONDS)
            # Unbuffered, since `finish` reads what follows these lines from the socket itself.
            self.lines = stack.enter_context(self.control.makefile("rb", buffering=0))
            with theirs:
                theirs.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                boot = _BOOT.format(str(Path(__file__).parent), entry, theirs.fileno(), tier)
                loader = {key: os.environ[key] for key in ["LD_LIBRARY_PATH"] if key in os.environ}
                self.child = subprocess.Popen(
                    [os.path.realpath(sys.executable), "-sSP", "-c", boot],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()] + ([] if channel is None else [channel]),
                    cwd="/",
                    env=_ENVIRONMENT | loader,
                    start_new_session=True,
                )
            stack.enter_context(self.child)
            stack.callback(self._stop)
            assert self.child.stdout and self.child.stderr
            self._stdout = self.child.stdout.fileno()
            self._stderr = self.child.stderr.fileno()
            if tier == "namespaces":  # the job may be another user, and /dev/stdout opens anew
                os.fchmod(self._stdout, 0o622)
                os.fchmod(self._stderr, 0o622)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(
        self, *arguments: Any, extra_disk: int = 0, may_idle: bool = False, outputs: Sequence[str] = ()
    ) -> None:
        """Starts the job with `arguments`.

        If it `may_idle`, its time asleep is not charged. `finish` reads back the `outputs`.
        """
        limits = self.limits
        self._outputs = list(outputs)
        with _as_scoring_error():
            self._expect(b"ready\n")
            user, group = _map_users(self.child.pid) if self._tier == "namespaces" else (0, 0)
            job = {
                "arguments": arguments,
                "folder": self._folder and self._folder.path,
                "visible": visible(),
                "packages": packages(),
                "landlock": 0 if self._tier == "off" else _landlock_version(),
                "user": user,
                "group": group,
                "cpu_seconds": limits.seconds,
                "may_idle": may_idle,
                "wall_seconds": limits.wall_seconds,
                "memory_bytes": limits.memory_mb * MB,
                "disk_bytes": limits.disk_mb * MB + extra_disk,
                "processes": limits.processes,
                "outputs": self._outputs,
                "outputs_bytes": limits.disk_mb * MB,
            }
            data = marshal.dumps(job)
            self.control.sendall(b"%d\n%b" % (len(data), data))
            self._expect(b"started\n")

    def finish(self, whole_stderr: bool = True) -> ProgramResult:
        """Collects the output until the job ends or reaches a limit.

        Without `whole_stderr`, only the end of standard error is kept, and it is not counted.

        Raises:
            ScoringError: the temporary folder filled up, which may have failed a right program.
        """
        stdout, stderr, report = bytearray(), bytearray(), bytearray()
        most = self.limits.output_bytes
        deadline = time.monotonic() + self.limits.wall_seconds + 5
        ending = ""
        with selectors.DefaultSelector() as selector:
            selector.register(self._stdout, selectors.EVENT_READ, stdout)
            selector.register(self._stderr, selectors.EVENT_READ, stderr)
            selector.register(self.control, selectors.EVENT_READ, report)
            while selector.get_map() and not ending:
                for key, _ in selector.select(deadline - time.monotonic()):
                    if chunk := os.read(key.fd, 65536):
                        key.data.extend(chunk)
                    else:
                        selector.unregister(key.fd)
                if not whole_stderr:
                    del stderr[:-_ERROR_BYTES]
                written = len(stdout) + len(stderr) if whole_stderr else len(stdout)
                if written > most:
                    ending = "output"
                elif time.monotonic() > deadline:
                    ending = "time"
        out, err = (stream[:most].decode(errors="replace") for stream in (stdout, stderr))
        if ending:
            return ProgramResult(out, err, ending, self.limits.seconds)
        if self._folder:
            self._folder.check_room()
        return ProgramResult(out, err, *self._read_report(io.BytesIO(report)))

    def hang_up(self) -> None:
        """Tells the supervisor to end the job."""
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_WR)

    def _read_report(self, report: io.BytesIO) -> tuple[str, float, dict[str, bytes]]:
        """Returns the ending, the seconds and the files. A report cut short means an error."""
        line = report.readline()
        if line.endswith(b"\n"):
            ending, seconds, *words = line.decode().split()
            named = zip(self._outputs, words, strict=False)
            sizes = {name: int(word) for name, word in named if word != "-1"}
            files = {name: report.read(size) for name, size in sizes.items()}
            if sum(map(len, files.values())) == sum(sizes.values()):
                return ending, float(seconds), files
        return "error", self.limits.seconds, {}

    def _expect(self, line: bytes) -> None:
        if self.lines.readline() != line:
            said = self.child.communicate()[1].decode(errors="replace").strip()
            reason = said.rpartition("\n")[2].removeprefix("OSError: ")
            raise OSError(reason or "its process was killed")

    def _stop(self) -> None:
        self.hang_up()
        try:
            while self.control.recv(4096):  # ends when the launcher does
                pass
        except TimeoutError:
            os.killpg(self.child.pid, 9)
        except ConnectionError:
            pass


@contextlib.contextmanager
def _as_scoring_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ScoringError(f"The sandbox did not start ({error}).") from error


def _landlock_version() -> int:
    from marl_llm.sandbox.inside import landlock  # it loads the C library, which Windows lacks

    return landlock.version()


def _map_users(pid: int) -> tuple[int, int]:
    """Gives the new user namespace its ids, and returns those that the job runs under."""
    proc = Path(f"/proc/{pid}")
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        # Root is exempt from the process limit, so its jobs run as nobody where that user exists.
        with contextlib.suppress(PermissionError):
            for name, our_id in (("uid_map", user), ("gid_map", group)):
                (proc / name).write_text("".join(f"{id_} {id_} 1\n" for id_ in {our_id, _NOBODY}))
            return _NOBODY, _NOBODY
    try:
        (proc / "setgroups").write_text("deny")
        (proc / "uid_map").write_text(f"{user} {user} 1")
        (proc / "gid_map").write_text(f"{group} {group} 1")
    except OSError as error:
        raise OSError(f"uid_map: {error.strerror}") from error
    return user, group


def run_script(
    source: str,
    stdin: str,
    limits: Limits,
    tier: str,
    whole_stderr: bool = True,
    files: Mapping[str, bytes] | None = None,
    outputs: Sequence[str] = (),
) -> ProgramResult:
    """Runs a program in a new sandbox. The caller holds one of the `SLOTS`."""
    program, data = source.encode(errors="replace"), stdin.encode(errors="replace")
    given = dict(files or {})
    # What the program is given takes none of its own room, though a file fills whole pages.
    taken = sum(len(content) + mmap.PAGESIZE for content in (program, data, *given.values()))
    with Process("script", limits, tier) as process:
        process.start(program, data, given, extra_disk=taken, outputs=outputs)
        return process.finish(whole_stderr)
