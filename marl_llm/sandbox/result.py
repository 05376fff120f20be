"""What a sandboxed program gives back."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ProgramResult:
    """The output of a sandboxed program, and how it ended."""

    stdout: str
    stderr: str
    ending: str  # ok, error, or the limit that it reached: time, memory, disk or output
    seconds: float = field(default=0.0, compare=False)  # on a core or asleep
    files: dict[str, bytes] = field(default_factory=dict, hash=False, repr=False)  # of those asked for

    @property
    def ok(self) -> bool:
        return self.ending == "ok"

    @property
    def timed_out(self) -> bool:
        return self.ending == "time"

    @property
    def reached_limit(self) -> bool:
        return self.ending in ("time", "memory", "disk", "output")

    @property
    def failure(self) -> str:
        """Why the program failed, in one line; empty if it did not."""
        if self.ending == "error":
            return self.stderr.strip().rpartition("\n")[2][:200] or "exited with an error"
        return "" if self.ok else f"{self.ending} limit reached"
