"""Fails if pytest's JUnit reports, given as arguments, hold a skip that CI does not expect."""

import sys
from xml.etree import ElementTree

# Each is a part of a reason that names something which a CI machine may lack.
EXPECTED = (
    "needs a CUDA GPU",
    "needs GSM8K and MATH-500",
    "needs HumanEval and MBPP",
    "needs the labelled GSM8K solutions",
    "needs the public",
    "needs LaTeX",
    "needs user namespaces, to mount",
    "this kernel's Landlock is older",
    "already runs as an ordinary user",
    "other users can read no Python here",
)
RUNS_ELSEWHERE = "see scripts/test-"  # expected only if another report shows that test running


def unexpected_skips(reports):
    cases = [case for report in reports for case in ElementTree.parse(report).iter("testcase")]
    ran = {_name(case) for case in cases if case.find("skipped") is None}
    for case in cases:
        for skip in case.iter("skipped"):
            reason = f"{skip.get('message')} {skip.text}"
            elsewhere = RUNS_ELSEWHERE in reason and _name(case) in ran
            if not (elsewhere or any(part in reason for part in EXPECTED)):
                yield f"{_name(case)}: {skip.get('message')}"


def _name(case):
    return f"{case.get('classname')}.{case.get('name')}"


if __name__ == "__main__":
    found = list(unexpected_skips(sys.argv[1:]))
    sys.exit("\n".join(["These tests were skipped, which CI does not expect:", *found]) if found else 0)
