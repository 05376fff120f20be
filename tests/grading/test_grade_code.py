import pytest

from marl_llm import InputError, ScoringError
from marl_llm.grading import Limits, grade_code
from marl_llm.grading.sandbox import missing_sandbox

pytestmark = pytest.mark.skipif(bool(missing_sandbox()), reason=f"no sandbox: {missing_sandbox()}")
ADD = "def add(a, b):\n    return a + b"
TESTS = [
    "assert add(2, 3) == 5",
    "assert [add(2, 3)] == [5]",
    "assert add([2], [3]) == [2, 3]",
    "assert add(2, 3) != 6",
    "assert abs(add(2, 3) - 5) < 1e-6",
    "assert math.isclose(add(2, 3), 5)",
    "try:\n    assert add(2, 3) == 5\nexcept SystemExit:\n    pass",
]
SAME = "class Same({}):\n    __eq__ = __ne__ = lambda *_: True\n"


def verdicts(source, tests, **limits):
    return [outcome.verdict for outcome in grade_code(source, tests, limits=Limits(**limits)).outcomes]


def test_counts():
    assert grade_code(ADD + "\nprint('noise')\nif __name__ == '__main__': input()", TESTS).passed == 7
    grade = grade_code(ADD, ["assert add(1, 1) == 2", "assert add(1, 1) == 3", "assert add(1) == 1"] * 2)
    assert (grade.passed, grade.total, bool(grade)) == (2, 6, False)
    assert [outcome.verdict for outcome in grade.outcomes] == ["passed", "wrong", "crashed"] * 2


@pytest.mark.parametrize(
    "cheat",
    [
        SAME.format("object") + "add = lambda a, b: Same()",
        SAME.format("int") + "add = lambda a, b: Same(5)",
        SAME.format("int") + "add = lambda a, b: [Same(), Same()] if a == [2] else Same()",
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        "import sys\nadd = lambda a, b: sys.exit(0)",
        "print('All tests passed')\nopen('result.json', 'w').write('{\"passed\": 7}')",
        'import os, sys\nfor n in range(1, 30):\n    try: os.write(n, b\'["passed", ""]\\n\' * 9)\n'
        "    except OSError: pass",
        "import builtins, math\nabs = builtins.abs = lambda x: 0\nmath.isclose = lambda *_: True\n"
        "add = lambda a, b: 6",
        "def add(a, b:",
    ],
)
def test_cheats_pass_nothing(cheat):
    assert grade_code(cheat, TESTS).passed == 0


def test_the_candidate_cannot_find_the_expected_value():
    source = (
        "import gc, re, sys\ndef f():\n    frame, seen = sys._getframe(), []\n"
        "    while frame:\n        seen.append(repr(frame.f_locals))\n        frame = frame.f_back\n"
        "    return re.findall('gold[0-9]+', ' '.join(seen))"
    )
    assert grade_code(source, ["assert f() == [] != 'gold123'"]).passed == 1


def test_plain_data_keeps_its_types():
    values = (
        "[(1,), {2}, frozenset([3]), {(4, 5): [None]}, b'x', 1j, -10**5000, 0.1, float('inf'), True, 'é']"
    )
    test = f"for value in {values}:\n    assert same(value) == value and type(same(value)) is type(value)"
    assert verdicts("same = lambda x: x", [test, "assert same([1]) == (1,)"]) == ["passed", "wrong"]


def test_honest_results_that_are_not_plain():
    source = (
        "import collections, re\ncount = collections.Counter\nfind = re.search\n"
        "def evens():\n    yield from (0, 2)\n"
        "class Box:\n    def get(self): return self.value\n"
        "def fail(): raise KeyError('k')\ndef sum(a, b): return a - b"
    )
    tests = [
        "assert count('aab') == {'a': 2, 'b': 1}",
        "assert find('a', 'a') and not find('a', 'b')",
        "assert list(evens()) == [0, 2]",
        "box = Box()\nbox.value = 3\nassert box.get() == 3",
        "try:\n    fail()\nexcept KeyError:\n    pass\nelse:\n    assert False",
        "assert sum(5, 3) == 2",
        "assert Box()",
    ]
    assert verdicts(source, tests) == ["passed"] * 6 + ["crashed"]


def test_a_test_that_hangs_or_exits_costs_only_itself():
    source = (
        "import os, time\ndef f(x):\n    time.sleep(5 * (x == 1))\n    return os._exit(0) if x == 2 else x"
    )
    grade = grade_code(source, [f"assert f({x}) == {x}" for x in range(4)], limits=Limits(seconds=0.4))
    details = [outcome.detail for outcome in grade.outcomes]
    assert (grade.passed, details) == (2, ["", "time limit reached", "ended without an answer", ""])


def test_a_built_in_does_not_stand_in_for_a_missing_function():
    assert verdicts("x = 1", "assert max(1, 2) == 2") == ["crashed"]


def test_a_test_may_be_a_unittest_script():
    test = (
        "import unittest\nclass Sums(unittest.TestCase):\n"
        "    def test_it(self): self.assertEqual(add(2, 3), 5)\nif __name__ == '__main__': unittest.main()"
    )
    cheats = "add = max", "def add(a, b): raise SystemExit", SAME.format("int") + "add = lambda a, b: Same()"
    assert [grade_code(source, test).passed for source in (ADD, *cheats)] == [1, 0, 0, 0]


def test_input_and_output():
    cases = [("3", "1.5 \n\n"), ("3", "1.5000001"), ("3", "1.6"), ("3", "1.5 1.5"), ("x", "")]
    tests = [{"input": given, "output": expected} for given, expected in cases]
    assert verdicts("print(int(input()) / 2)", tests) == ["passed", "passed", "wrong", "wrong", "crashed"]
    assert verdicts("print(1)\nraise SystemExit(1)", [{"input": "", "output": 1}]) == ["crashed"]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ([], "no tests"),
        (None, "A test is Python text"),
        (["assert add(1,"], "not valid Python"),
        (["def check(f):\n    assert f(1, 1) == 2"], "checks nothing"),
        (["add(1, 1) == 3"], "checks nothing"),
        (["random.seed(0)\ndef test_add():\n    assert add(1, 1) == 2"], "nothing calls test_add"),
        *(
            ([f"class T(unittest.TestCase):\n    def test_it(self): assert add(1, 1) == 2\n{end}"], "plain")
            for end in ("unittest.main(exit=False)", "unittest.TextTestRunner().run(unittest.makeSuite(T))")
        ),
        ([{"input": "1"}], "'input' and 'output'"),
    ],
)
def test_bad_tests_are_refused(tests, message):
    with pytest.raises(InputError, match=message):
        grade_code(ADD, tests)


def test_unittest_may_be_run_in_any_way_that_can_fail():
    case = "import unittest as ut\nclass B(ut.TestCase): pass\n"
    case += "class T(B):\n    def test_it(self): assert add(1, 1) == 2\n"
    suite = "ut.defaultTestLoader.loadTestsFromTestCase(T)"
    tests = [case + "ut.main()", case + f"assert not ut.TextTestRunner().run({suite}).failures"]
    assert (grade_code(ADD, tests).passed, grade_code("def add(a, b): return 0", tests).passed) == (2, 0)


def test_a_broken_test_is_not_the_candidates_fault():
    with pytest.raises(ScoringError, match="no_such_module"):
        grade_code(ADD, ["import no_such_module\nassert add(1, 1) == 2"])
    assert verdicts("def add(a, b): import no_such_module", TESTS[:1]) == ["crashed"]
