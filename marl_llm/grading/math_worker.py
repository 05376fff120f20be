"""A process that compares formulas with Math-Verify, one JSON line each.

Math-Verify's own time-out needs the main thread and cannot interrupt a huge power. Here the kernel
ends the whole process instead, when a comparison has used up its CPU time.
"""

import json
import resource
import signal
import sys


def equal(given: str, gold: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    ours, theirs = (parse(text, [LatexExtractionConfig()], parsing_timeout=None) for text in (given, gold))
    return verify(theirs, ours, timeout_seconds=None) and not _tiny_and_different(ours[0], theirs[0])


def _tiny_and_different(ours: object, theirs: object) -> bool:
    """Math-Verify rounds, so that all values near zero are equal to it."""
    from sympy import Expr

    if not all(isinstance(value, Expr) and value.is_number for value in (ours, theirs)):
        return False
    try:
        a, b = (value.evalf(30) for value in (ours, theirs) if isinstance(value, Expr))
        size = max(abs(a), abs(b))
        return bool(1e-100 < size < 1e-3 and abs(a - b) > size * 1e-4)
    except (TypeError, ValueError, ArithmeticError):
        return False


def main() -> None:
    sys.path[:] = sys.argv[1:]
    verdicts, sys.stdout = sys.stdout, sys.stderr
    try:
        equal(r"$\frac{1}{2}+x$", "$x+0.5$")  # loads the grammar before any clock runs
    except Exception as error:
        print(repr(error), file=verdicts)
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        given, gold, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = equal(given, gold)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, file=verdicts, flush=True)


if __name__ == "__main__":
    main()
