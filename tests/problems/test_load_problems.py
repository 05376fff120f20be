import csv
import gzip
import io
import json
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from marl_llm import InputError
from marl_llm.env.splits import SPLITS
from marl_llm.problems import load_problems, loading

DATA = Path(__file__).parents[2].parent / "shared" / "data"
ROWS = [
    {"question": 'Zoë says "one, two"; then?', "answer": "three"},
    {"question": "First line\nsecond line", "answer": "007"},
    {"question": "What is 2 + 2?", "answer": "4"},
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(
        [ROWS[0], *(r.values() for r in ROWS)]
    )
    return text.getvalue()


def numbered(first, last):
    return [{"question": f"q{number}", "answer": number} for number in range(first, last)]


def questions(problems, split):
    return [row["question"] for row in problems.split(split)]


def counts(problems):
    return [problems.count(split) for split in SPLITS]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


SAVED = {
    "plain.jsonl": jsonl(ROWS),
    "no_suffix": jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "zipped.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "bom_crlf_blank.jsonl": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "utf16.jsonl": jsonl(ROWS).encode("utf-16"),
    "utf16_unmarked.jsonl": jsonl(ROWS).encode("utf-16-be"),
    "upper.JSONL": jsonl(ROWS).replace("question", "Question").replace("answer", "ANSWER "),
    "plain.csv": table(),
    "tabs.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "hint.csv": "sep=;\n" + table(";"),
    "windows.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": "My problems,\n,\n" + table() + ",\n\n",
    "spaced.csv": table().replace("?,4", "? , 4 "),
    "zipped.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_alike(save, name):
    rows = load_problems({"test": save(name, SAVED[name])}).split("test")
    assert sorted(rows, key=str) == sorted(ROWS, key=str)
    assert rows == load_problems({"test": save("clean.jsonl", jsonl(ROWS))}).split("test")


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert sorted(load_problems({"test": tmp_path / "a.parquet"}).split("test"), key=str) == sorted(
        ROWS, key=str
    )


def test_a_row_of_totals_is_no_problem(save, caplog):
    assert load_problems({"test": save("a.csv", "q,a\nx,1\nTotal,1\n")}).count("test") == 1
    assert "a.csv, line 3: skipped a row of totals" in caplog.text


def test_a_lone_column_keeps_its_punctuation(save):
    problems = load_problems({"test": save("a.csv", 'question\n"a, b"\nc; d\ne\n')})
    assert sorted(questions(problems, "test")) == ["a, b", "c; d", "e"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": \n{"a": 3}\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"a": 1}\n5\n', "a.jsonl, line 2: expected an object"),
        ("a.json", '[\n{"a": 1},\nnull\n]', "a.json, line 3, item 2: expected an object"),
        ("a.json", '[\n{"a": 1},\n{"a": 2}', "must end with ']'"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        (
            "a.csv",
            'q,a\n"two\nlines",1\nx,1,2\ny,2\n',
            "a.csv, line 4: the header has 2 columns and this row 3",
        ),
        ("a.csv", "q,a\nx\n", "a.csv, line 2: the header has 2 columns and this row 1"),
        ("a.csv", 'q,a\nx,1\n"open,2\ny,3\n', "a.csv, line 3: not valid CSV"),
        ("a.csv", "q,q\nx,1\n", "names 'q' 2 times"),
        ("a.csv", "q,a\n", "holds no problems"),
        ("a.jsonl", "", "holds no problems"),
        ("a.jsonl", '{"a": "é"}\n'.encode() + b'{"a": "\x81"}', "line 2: not valid utf-8"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}', mtime=0)[:-6], "Cannot read"),
        ("a.parquet", "version https://git-lfs", "not a Parquet file"),
        ("a.parquet", b"PAR1 cut short", "as Parquet"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.yaml", "a: 1", "Cannot tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_place(save, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_problems(save(name, content))


def test_bad_sources(save, tmp_path):
    path = save("train.jsonl", jsonl(ROWS))
    for source, message in [
        (tmp_path / "trian.jsonl", "Did you mean 'train.jsonl'"),
        ({"tset": path}, "Did you mean 'test'"),
        ({}, "at least one"),
        (3, "expected the path"),
        ("someone/sums", "hf:someone/sums"),
    ]:
        with pytest.raises(InputError, match=message):
            load_problems(source)


def test_the_size_limit_counts_unpacked_bytes(save, tmp_path):
    rows = [{"question": "x" * 1000}] * 1000
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (
        save("a.jsonl", jsonl(rows)),
        save("a.gz", gzip.compress(jsonl(rows).encode())),
        tmp_path / "a.parquet",
    ):
        with pytest.raises(InputError, match=r"more than 0\.5 MiB"):
            load_problems(path, max_bytes=2**19)


def test_too_many_rows_are_refused_before_any_is_examined(save, tmp_path, monkeypatch):
    pq.write_table(pa.table({"q": pa.nulls(1_000_001)}), tmp_path / "a.parquet")
    for path in tmp_path / "a.parquet", save("a.jsonl", "{\n" * 1_000_002):
        with pytest.raises(InputError, match="more than 1,000,000 rows"):
            load_problems(path)
    monkeypatch.setattr(loading, "MAX_ROWS", 3)
    assert sum(counts(load_problems(save("three.csv", "q\na\nb\nc")))) == 3
    for path in save("a.csv", "q\na\nb\nc\nd"), save("a.json", "[1, 2, 3, 4]"):
        with pytest.raises(InputError, match="rows, the limit"):
            load_problems(path, fields={"question": "missing"})


def test_a_lone_line_is_a_row_whatever_its_fields(save):
    row = {"question": "Double it.", "examples": [{"input": 1}, {"input": 2}]}
    assert load_problems({"test": save("a.jsonl", jsonl([row]))}).split("test") == [row]


def test_fields_and_parse(save):
    path = save("a.csv", "Task,Gold\none,1\ntwo,2\nthree,III\n")
    row = load_problems(path, fields={"question": "Task"}).pick(0, "train")
    assert row["question"] == row["task"] == row["Task"] == row.get("TASK")
    with pytest.raises(InputError, match=r"a\.csv, line 4: invalid literal"):
        load_problems(path, fields={"answer": "gold"}, parse=lambda row: int(row["answer"]))
    with pytest.raises(InputError, match="line 2: no field 'prompt'; the row has task, gold"):
        load_problems(path, fields={"question": "prompt"})
    with pytest.raises(InputError, match="line 2: no field 'answer'"):
        load_problems(path, parse=lambda row: row["answer"])
    with pytest.raises(InputError, match="line 2: IndexError"):
        load_problems(path, parse=lambda row: row["gold"].split("####")[1])


def test_one_file_is_split_by_content_and_not_by_order(save):
    rows = numbered(0, 50)
    problems = load_problems(save("a.jsonl", jsonl(rows)))
    backwards = load_problems(save("b.jsonl", jsonl(rows[::-1])))
    assert counts(problems) == [40, 5, 5]
    assert len({question for split in SPLITS for question in questions(problems, split)}) == 50
    assert all(problems.split(split) == backwards.split(split) for split in SPLITS)
    assert [problems.pick(seed, "test") for seed in range(10)] == problems.split("test") * 2


def test_duplicates_are_kept_in_one_split(save):
    rows = [{"id": number, "question": f"q{number % 10}"} for number in range(30)]
    problems = load_problems(save("a.jsonl", jsonl(rows)))
    assert counts(problems) == [24, 3, 3]
    assert [len(set(questions(problems, split))) for split in SPLITS] == [8, 1, 1]


def test_content_decides_what_a_duplicate_is(save):
    rows = [{"question": f"q{number % 3}", "answer": number} for number in range(30)]
    problems = load_problems(save("a.jsonl", jsonl(rows)), content=lambda row: row["question"])
    assert [len(set(questions(problems, split))) for split in SPLITS] == [1, 1, 1]


def test_tiny_files(save):
    assert counts(load_problems(save("three.jsonl", jsonl(ROWS)))) == [1, 1, 1]
    one = load_problems(save("one.jsonl", jsonl(ROWS[:1])))
    assert one.pick(7, "train") == ROWS[0]
    with pytest.raises(InputError, match="leaves no test problems"):
        one.pick(0, "test")


def test_overlap_is_kept_out_of_training(save, caplog):
    source = {
        "train": save("a.jsonl", jsonl(numbered(0, 23))),
        "test": save("b.jsonl", jsonl(numbered(20, 30))),
    }
    problems = load_problems(source)
    assert counts(problems) == [18, 2, 10]
    assert set(questions(problems, "train") + questions(problems, "validation")) == {
        f"q{n}" for n in range(20)
    }
    assert "3 of the 23 train problems" in caplog.text


def test_a_test_file_alone_and_several_files(save):
    first, second = save("a.jsonl", jsonl(numbered(0, 4))), save("b.jsonl", jsonl(numbered(4, 10)))
    assert counts(load_problems({"test": first})) == [0, 0, 4]
    assert counts(load_problems([first, second])) == [8, 1, 1]


def test_a_file_is_read_again_only_once_it_changes(save):
    path = save("a.jsonl", '{"answer": 1}')
    before = path.stat()
    assert load_problems(path).pick(0) == {"answer": 1}
    path.write_text('{"answer": 2}')
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_problems(path, parse=lambda row: row["answer"]).pick(0) == 1
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))
    assert load_problems(path).pick(0) == {"answer": 2}


def test_changing_a_problem_does_not_reach_the_cache(save):
    path = save("a.jsonl", '{"hints": [1, 2]}')
    load_problems(path).pick(0)["hints"].pop()
    load_problems(path, parse=lambda row: row["hints"].pop())
    assert load_problems(path).pick(0) == {"hints": [1, 2]}


@pytest.mark.slow
def test_data_sets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "sums"
    folder.mkdir()
    (folder / "train.jsonl").write_text(jsonl(numbered(0, 20)))
    (folder / "test.jsonl").write_text(jsonl(numbered(20, 25)))
    assert counts(load_problems(folder)) == counts(load_problems(f"hf:{folder}:default")) == [18, 2, 5]
    assert counts(load_problems({"test": folder})) == [0, 0, 5]
    assert counts(load_problems({"test": f"hf:{folder}@train"})) == [0, 0, 20]
    with pytest.raises(InputError, match="no split 'tset'"):
        load_problems(f"hf:{folder}@tset")
    with pytest.raises(InputError, match="Cannot load the data set"):
        load_problems(f"hf:{folder}:unknown")
    datasets.Dataset.from_list(numbered(0, 10)).save_to_disk(tmp_path / "saved")
    assert counts(load_problems(tmp_path / "saved")) == [8, 1, 1]


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data in ../shared/data")
@pytest.mark.parametrize(
    ("name", "rows"),
    [("math/gsm8k_test.jsonl", 1319), ("code/humaneval.jsonl", 164), ("code/mbpp_sanitized.json", 427)],
)
def test_published_files_load_whole(name, rows):
    assert sum(counts(load_problems(DATA / name))) == rows


def test_a_tsv_cell_may_begin_with_a_quoted_word(save):
    unquoted = save("a.tsv", 'q\ta\n"Hamlet" has how many acts?\t5\n')
    quoted = save("b.tsv", 'q\ta\n"""Hamlet"" has how many acts?"\t5\n')
    for path in unquoted, quoted:
        assert load_problems(path).split("train") == [{"q": '"Hamlet" has how many acts?', "a": "5"}]


def test_a_column_of_row_numbers_does_not_tell_duplicates_apart(save):
    rows = "".join(f"{number},{number},q{number % 10}\n" for number in range(100))
    problems = load_problems(save("a.csv", "Unnamed: 0,Nr.,question\n" + rows))
    assert not set(questions(problems, "test")) & set(questions(problems, "train"))


def test_tabs_within_the_quoted_cells_of_a_csv_do_not_part_them(save):
    row = '"Add, then print","def f():\n\ta = 1\n\tb = 2\n\treturn a + b"\n'
    assert load_problems(save("a.csv", "q,a\n" + 20 * row)).pick(0)["q"] == "Add, then print"


def test_a_row_that_is_nested_too_deeply_is_named(save):
    with pytest.raises(InputError, match="line 1: its lists and objects are nested more than 100 deep"):
        load_problems(save("a.jsonl", '{"q": ' + "[" * 700 + "]" * 700 + "}"))


@pytest.mark.parametrize("layout", ["[%s]", '{"version": 1, "data": [%s], "end": true}'])
def test_the_rows_of_a_json_file_are_counted_before_they_are_kept(save, monkeypatch, layout):
    monkeypatch.setattr("marl_llm.problems.rows.MAX_ROWS", 3)
    nested = '{"q": {"a": %d}}'
    assert (
        load_problems({"test": save("a.json", layout % ",".join(nested % n for n in range(3)))}).count("test")
        == 3
    )
    with pytest.raises(InputError, match="rows, the limit"):
        load_problems(save("b.json", layout % ",".join(nested % n for n in range(4))))


def test_one_huge_object_is_refused_unread(save, monkeypatch):
    monkeypatch.setattr("marl_llm.problems.rows._LARGEST_OBJECT", 100)
    with pytest.raises(InputError, match="no list of rows under 'data'"):
        load_problems(save("a.json", json.dumps({str(n): {"q": n} for n in range(50)})))


def test_a_column_can_be_ignored(save):
    path = save("a.jsonl", '{"q": 1, "Scan": "a.png"}')
    assert load_problems({"test": {"path": path, "ignore": ["scan"]}}).split("test") == [{"q": 1}]
    with pytest.raises(InputError, match=r"no column 'scans' to ignore\. Did you mean 'scan'"):
        load_problems({"path": path, "ignore": ["scans"]})
