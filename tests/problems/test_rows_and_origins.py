"""Fields by name, unusable rows, and the id of each row."""

import json

import pytest

from marl_llm import InputError, load_problems
from marl_llm.config.schema import EnvSettings
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.splits import SPLITS, with_origin
from marl_llm.problems import load_text_problems
from marl_llm.problems.loading import report_unusable
from marl_llm_envs.common.question_rows import parse_question


@pytest.fixture
def save(tmp_path):
    def save(name, rows):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows)))
        return path

    return save


def sums(count, empty=()):
    return [{"question": f"{n} + 1?", "answer": "" if n in empty else n + 1} for n in range(1, count + 1)]


def picked(problems):
    """Each problem with its origin."""
    seeds = [(seed, split) for split in SPLITS for seed in range(problems.count(split))]
    return [with_origin(lambda each=each: problems.pick(*each)) for each in seeds]


def ids(source):
    return {row["q"]: origin.id for row, origin in picked(load_problems(source))}


def test_dotted_names_and_joined_columns(save):
    row = {"Meta": {"Golds": ["7", "8"]}, "a.b": "flat", "cell": '{"x": 1}', "one": "A.", "two": None, "n": 3}
    fields = {"gold": "meta.golds.1", "flat": "a.b", "x": "cell.x", "text": ["one", "two", "n", "a.b"]}
    found = load_problems(save("a.jsonl", [row]), fields=fields).pick(0)
    assert [found[name] for name in fields] == ["8", "flat", 1, "A. 3 flat"]
    for wrong, message in [
        ("meta.gold", "no field 'meta.gold'"),
        (["one", "meta"], "joined"),
        ([], "a list"),
    ]:
        with pytest.raises(InputError, match=message):
            load_problems(save("a.jsonl", [row]), fields={"gold": wrong})


def test_a_few_unusable_rows_are_left_out_with_one_warning(save, caplog):
    rows = sums(30, empty=[12])
    rows[19]["question"] = " "
    del rows[24]["answer"]
    path = save("a.jsonl", rows)
    for _ in range(2):
        problems = load_problems({"test": path}, parse=lambda row: parse_question(row))
    assert (problems.count("test"), problems.left_out) == (27, 3)
    (record,) = caplog.records
    assert "a.jsonl: left out 3 of 30 rows as unusable (line 12; line 20; line 25)" in record.message


def test_many_unusable_rows_of_one_file_are_an_error(save):
    source = {"train": save("a.jsonl", sums(500)), "test": save("b.jsonl", sums(19, empty=[3, 5]))}
    with pytest.raises(InputError, match=r"b\.jsonl, line 3: .*2 of 19 rows .*line 3; line 5"):
        load_problems(source, parse=parse_question)


def test_one_row_of_twelve_is_a_few(caplog):
    report_unusable("long.jsonl", 12, [("long.jsonl, line 8", "it is too long.")])
    assert caplog.messages == [
        "long.jsonl: left out 1 of 12 rows as unusable (line 8). At line 8: it is too long."
    ]


@pytest.mark.slow
def test_the_warning_leaves_the_environments_process_once(save, caplog):
    args = {"problems": str(save("a.jsonl", sums(20, empty=[12])))}
    start_environment(EnvSettings(id="workflow", args=args, isolation="process")).close()
    assert caplog.text.count("(line 12)") == 1


@pytest.mark.parametrize(
    ("name", "first", "second", "expected"),
    [
        ("a.jsonl", {"ID": "x"}, {"ID": "y"}, ["x", "y"]),
        ("a.jsonl", {"id": 1, "task_id": "x"}, {"id": 1, "task_id": "y"}, ["x", "y"]),
        ("a.jsonl", {"extra_info": {"index": 0}}, {"extra_info": {"index": 7}}, ["0", "7"]),
        ("a.jsonl", {"id": 1}, {"id": "1"}, ["a.jsonl:1", "a.jsonl:2"]),
        ("a.jsonl", {"id": 1}, {}, ["a.jsonl:1", "a.jsonl:2"]),
        ("a.json", {}, {}, ["a.json:1", "a.json:2"]),
    ],
)
def test_a_row_has_its_own_id_or_its_place(save, name, first, second, expected):
    found = ids(save(name, [first | {"q": "a"}, second | {"q": "b"}]))
    assert [found["a"], found["b"]] == expected


def test_files_never_share_an_id(save):
    source = {
        "train": save("x/a.jsonl", [{"id": 0, "q": "a"}]),
        "test": save("y/a.jsonl", [{"id": 0, "q": "b"}]),
    }
    assert ids(source) == {"a": "x/a.jsonl:1", "b": "y/a.jsonl:1"}


def test_text_formats_have_origins(tmp_path):
    (tmp_path / "a.txt").write_text("one two")
    found = dict(picked(load_text_problems(tmp_path, str.split, suffixes=[".txt"])))
    assert found["two"][:2] == ("a.txt:2", f"{tmp_path / 'a.txt'}, problem 2")
