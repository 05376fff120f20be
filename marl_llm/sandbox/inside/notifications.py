"""The supervisor's side of seccomp's user notifications; see seccomp_unotify(2)."""

import fcntl
import select
import struct

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Callable

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_REQUEST = struct.Struct("=Q8xi12xi44x")  # its id, the call's number, and the first argument as an int
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = 1


def answer(listener: int, decide: "Callable[[int, int], int]") -> None:
    """Answers one waiting call, if there is one. `decide` gives its errno, or 0 to let it through.

    It sees only the call's number and first argument, which the job cannot change while it waits.
    """
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    if not any(events & select.POLLIN for _, events in waiting.poll(0)):  # receiving would block
        return
    request = bytearray(_REQUEST.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, request)
        id_, number, argument = _REQUEST.unpack(request)
        error = decide(number, argument)
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(id_, 0, -error, 0 if error else _CONTINUE))
    except (FileNotFoundError, InterruptedError):  # a signal ended the caller's wait, or ours
        return
