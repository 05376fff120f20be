"""What a sandboxed program may use."""

from dataclasses import dataclass

from marl_llm.errors import InputError

MB = 2**20


@dataclass(frozen=True)
class Limits:
    """The resources that a sandboxed program and all its children may use together.

    Args:
        seconds: CPU time, and as much again asleep. Waiting for a core does not count.
        memory_mb: each process's address space, and the resident memory of all together.
        processes: the processes and threads that are alive at once.
        disk_mb: the size of all files that it writes, together.
        output_bytes: standard output and standard error together.
    """

    seconds: float = 10.0
    memory_mb: int = 1024
    processes: int = 16
    disk_mb: int = 16
    output_bytes: int = 4 * MB

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds = (int, float) if name == "seconds" else (int,)
            if not isinstance(value, kinds) or not 0 < value < 2**31:
                kind = "number" if name == "seconds" else "whole number"
                raise InputError(f"The limit '{name}' must be a positive {kind}, not {value!r}.")

    @property
    def wall_seconds(self) -> float:
        """The wall time after which a program is ended, however busy the machine is."""
        return 10 * self.seconds + 10


DEFAULT_LIMITS = Limits()
