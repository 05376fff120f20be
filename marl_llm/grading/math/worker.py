"""A process that compares and evaluates answers with SymPy, one JSON line each.

A signal handler needs the main thread and cannot interrupt a huge power. Here the kernel
ends the whole process instead, when a comparison has used up its CPU time.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable


def equal(given: str, gold: str, as_text: bool = True) -> bool:
    """Returns whether two tidied answers are equal, with SymPy for their formulas."""
    # Imported late, since `main` first sets the path.
    from marl_llm.grading.math.algebra import same_formula
    from marl_llm.grading.math.compare import Comparison

    return Comparison(same_formula, as_text).equal(given, gold)


def value(formula: str) -> str | None:
    """Returns a text that equal formulas share, or None if `formula` cannot be read."""
    from marl_llm.grading.math.algebra import value_key

    return value_key(formula)


def main() -> None:
    """Answers each line of standard input with a verdict, until the input ends."""
    sys.path[:] = sys.argv[1:]
    verdicts, sys.stdout = sys.stdout, sys.stderr
    try:
        # Loads the grammar and the simplifier before any clock runs.
        if not equal(r"\frac{1}{2}(x+1)^{2}", "0.5x^{2}+x+0.5"):
            raise RuntimeError(
                "the installed LaTeX parser misreads a formula; install latex2sympy2_extended 1.11.0"
            )
    except Exception as error:
        print(repr(error), file=verdicts)
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    tasks: dict[str, Callable[..., object]] = {"equal": equal, "value": value}
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        seconds, task, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = tasks[task](*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    main()
