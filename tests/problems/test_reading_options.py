"""Encodings, dialects and decimal marks: what is detected, and the options for the rest."""

import re

import pytest

from marl_llm import InputError, load_problems, make_env
from marl_llm.tools import load_documents
from marl_llm_envs.common.question_rows import parse_exact_question, parse_question


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", parse=None, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = {"test": {"path": tmp_path / name, **options}}
        return sorted(load_problems(source, parse=parse).split("test"), key=str)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_unicode_needs_no_option(read, caplog, encoding):
    rows = read("question,answer\nZoë paid £5 for “tea”?,½\n".encode(encoding))
    assert rows == [{"question": "Zoë paid £5 for “tea”?", "answer": "½"}]
    assert not caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Сколько будет дважды два?"),
        ("cp1253", "Πόσο κάνει δύο και δύο"),
        ("gbk", "二加二等于多少"),
        ("shift_jis", "二たす二はいくつですか"),
        ("iso2022_jp", "二たす二はいくつですか"),
        ("cp1252", "Zoë paid £5"),
    ],
)
def test_another_encoding_is_never_guessed(read, encoding, text):
    content = ("q\n" + "plain words\n" * 1000 + f"{text}\n").encode(encoding)
    with pytest.raises(InputError, match=r"\{path: \S+a\.csv, encoding: cp1252\}"):
        read(content)
    assert {"q": text} in read(content, encoding=encoding)


def test_one_line_in_another_encoding_is_named(read):
    with pytest.raises(InputError, match="line 4: not valid utf-8"):
        read("q\ncafé\nthé\n".encode() + "où\n".encode("cp1252"))


@pytest.mark.parametrize(
    ("content", "options", "row"),
    [
        ("q,a\n Бди,1\n".encode("cp1251"), {"encoding": "cp1251"}, {"q": "Бди", "a": "1"}),
        ("q,a\n多少,1\n".encode("gb18030"), {"encoding": "gb18030"}, {"q": "多少", "a": "1"}),
        ("q:a\nx, y:1\n", {"delimiter": ":"}, {"q": "x, y", "a": "1"}),
        ("q;r\ta\nx\t1\n", {"delimiter": "tab"}, {"q;r": "x", "a": "1"}),
        ("q;a (net, EUR)\nx, y;1\n", {}, {"q": "x, y", "a (net, eur)": "1"}),
        ('q,a\n"x,1"\n', {"quoting": "none"}, {"q": '"x', "a": '1"'}),
        ("q,a\n'x, y',1\n", {"quoting": "single"}, {"q": "x, y", "a": "1"}),
        ('Sums, "week 3\nby;Ann\nq;a\nx;1\n', {"header_line": 3}, {"q": "x", "a": "1"}),
        ("x,1\n", {"columns": ["q", "a"]}, {"q": "x", "a": "1"}),
        ("n,n\nx,1\n", {"columns": ["q", "a"], "header_line": 1}, {"q": "x", "a": "1"}),
        ('q,a\n"1, 2","-1.234,5"\n', {"decimal": "comma"}, {"q": "1, 2", "a": "-1234.5"}),
    ],
)
def test_options(read, caplog, content, options, row):
    assert read(content, **options) == [row]
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.csv", {"delimter": ";"}, "Did you mean 'delimiter'"),
        ("a.csv", {"delimiter": ";;"}, "'delimiter' cannot be ';;'"),
        ("a.csv", {"encoding": "hex"}, "expected a text encoding"),
        ("a.csv", {"encoding": "ascii"}, "line 1: not valid ascii"),
        ("a.csv", {"decimal": "."}, "'point' or 'comma'"),
        ("a.csv", {"header_line": 9}, "holds no problems"),
        ("a.jsonl", {"decimal": "comma"}, "'decimal' does not apply to JSON"),
    ],
)
def test_an_option_is_applied_or_refused(read, name, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read('{"q": "é"}\n', name, **options)


def test_lines_count_from_the_top_of_the_file(read):
    with pytest.raises(InputError, match="line 5: the header has 2 columns"):
        read("Title\n\nq,a\nx,1\ny\n", header_line=3)


def test_a_quoted_word_leaves_the_other_cells_of_a_tsv_quoted(read):
    text = 'q\ta\n"Hamlet" has how many acts?\t5\n"Two\tcells\n""and"" lines"\t"2"\nIs it 12" long?\tno\n'
    assert {row["q"]: row["a"] for row in read(text, "a.tsv")} == {
        '"Hamlet" has how many acts?': "5",
        'Two\tcells\n"and" lines': "2",
        'Is it 12" long?': "no",
    }


def sums(*answers):
    return "question;answer\n" + "".join(f"q{n:02};{answer}\n" for n, answer in enumerate(answers))


@pytest.mark.parametrize(
    ("value", "other"), [("1.200", "7"), ("1.200", "2,5"), ("1,200", "7"), ("-12.500 €", "x^2")]
)
def test_an_ambiguous_answer_stops_the_load_even_among_many_rows(read, value, other):
    with pytest.raises(InputError, match=rf"a\.csv, line 22: '{value}' is ambiguous.*decimal: comma"):
        read(sums(*[other] * 20, value), parse=parse_question)


@pytest.mark.parametrize(
    ("written", "options", "answers"),
    [
        (["1.200", "2,5"], {"decimal": "comma"}, ["1200", "2.5"]),
        (["1.200", "1,200"], {"decimal": "point"}, ["1.200", "1200"]),
        (["3.142", "2.5"], {}, ["3.142", "2.5"]),
        (["1.234,5", "1.000.000", "1 200,5"], {}, ["1234.5", "1000000", "1200.5"]),
    ],
)
def test_a_decimal_mark_is_named_or_shown_by_the_column(read, written, options, answers):
    assert [each.answer for each in read(sums(*written), parse=parse_question, **options)] == answers


@pytest.mark.parametrize("table", [sums("-2,1", "x^2"), sums("-2,1", "7").replace(";", "\t")])
def test_a_comma_that_may_be_a_list_needs_the_option(read, table):
    with pytest.raises(InputError, match=r"line 2: '-2,1' is ambiguous: it may be -2\.1 or a list"):
        read(table, parse=parse_question)
    assert read(table, parse=parse_question, decimal="point")[0].answer == "-2,1"
    assert read(table, parse=parse_question, decimal="comma")[0].answer == "-2.1"


@pytest.mark.parametrize("cell", ["(5)", "5-"])
def test_an_accountants_sign_needs_the_option(read, cell):
    with pytest.raises(InputError, match=r"may be -5 or stand as written.*accounting: true"):
        read(sums(cell, "7"), parse=parse_question)
    assert read(sums(cell, "7"), parse=parse_question, accounting=True)[0].answer == "-5"
    assert read(sums(cell, "7", "8"), parse=parse_question, accounting=False)[0].answer == cell


def test_a_pair_is_no_negative_number(read):
    assert read(sums("(1,2)", "7"), parse=parse_question)[0].answer == "(1,2)"


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!", "#NV", "Err:502", "NaN", "NULL"])
@pytest.mark.parametrize("parse", [parse_question, parse_exact_question])
def test_a_spreadsheets_error_is_no_answer(read, caplog, cell, parse):
    found = read(sums(cell, "2,5", *range(10)), parse=parse)
    assert [each.text for each in found] == [f"q{n:02}" for n in range(1, 12)]
    assert "left out 1 of 12" in caplog.text


def test_latex_with_single_backslashes_in_json_is_refused(read):
    for row in r'{"question": "2 \times 3?", "answer": 6}', r'{"question": "Half?", "answer": "\frac12"}':
        with pytest.raises(InputError, match="write each backslash twice"):
            read(row, "a.jsonl", parse_question)


def test_decimal_commas_in_a_tsv_are_not_taken_for_thousands(read):
    with pytest.raises(InputError, match="line 2: '1,125' is ambiguous"):
        read(sums("1,125", "2,5").replace(";", "\t"), "a.tsv", parse_question)
    assert read(sums("1,125").replace(";", "\t"), "b.tsv", parse_question)[0].answer == "1,125"


def test_an_ambiguous_cell_that_is_no_answer_is_plain_text(read):
    assert read("question;answer;section\nq;7;1.200\n", parse=parse_question)[0].answer == "7"


def test_environments_take_a_file_with_options(tmp_path):
    (tmp_path / "a.csv").write_bytes("question;answer\n Бди;1.200\n".encode("cp1251"))
    source = {"path": str(tmp_path / "a.csv"), "encoding": "cp1251", "decimal": "comma"}
    for problems in source, [source], {"train": [source]}:
        env = make_env("math", problems=problems, solo="reasoner")
        assert env.start(0, "train").question.answers == ("1200",)

    (tmp_path / "a.txt").write_bytes("; Уровень\n#####\n#@$.#\n#####\n".encode("cp1251"))
    level = {"path": str(tmp_path / "a.txt"), "encoding": "cp1251"}
    assert make_env("sokoban", problems=level, solo="planner").problem_count("train") == 1
    with pytest.raises(InputError, match="'delimiter' does not apply"):
        make_env("sokoban", problems=level | {"delimiter": ";"}, solo="planner")


def test_documents_take_options(tmp_path):
    (tmp_path / "a.txt").write_bytes("多少".encode("gb18030"))
    assert [each.text for each in load_documents({"path": tmp_path / "a.txt", "encoding": "gb18030"})] == [
        "多少"
    ]
