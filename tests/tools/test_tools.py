import asyncio
import json
import threading
from typing import Literal

import pytest
from tiny_models import tiny_tokenizer

from marl_llm import InputError
from marl_llm.grading import require_sandbox
from marl_llm.rollout.role_client import RoleClient
from marl_llm.runs.audit import violations
from marl_llm.sandbox.run import missing_sandbox
from marl_llm.tools import Document, Tool, Toolbox, load_documents, python, search, tagged
from marl_llm.types import Chat, SamplingParams


def convert(amount: float, unit: Literal["km", "mi"], json: bool = False) -> dict:
    """Converts a length."""
    return {"half": 1 / amount, "unit": unit}


def shout(text: str) -> str:
    return text.upper()


def outputs(toolbox, reply, used=0):
    done = asyncio.run(toolbox.run("a", toolbox.parse(reply), used))
    assert used or not list(violations(done.events, finished=False))
    return [result.text for result in done.results]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("so <shout> 12 a </shout> and <shout>b</shout>", ["12 A", "B"]),
        ('<shout>{"text": "a"}</shout><shout>{"other": 1}</shout>', ["A", '{"OTHER": 1}']),
        ("<shout>never closed <shout>b</shout></shout>", ["B"]),
        ('<convert>{"amount": "2", "unit": "km"}</convert>', ['{"half": 0.5, "unit": "km"}']),
        ('<convert>{"amount": 0, "unit": "km"}</convert>', ["ZeroDivisionError: float division by zero"]),
        ('<convert>{"amount": 1, "unit": "m"}</convert>', ["Error: unit: Input should be 'km' or 'mi'"]),
        ("<convert>2 km</convert>", ["Error: give a JSON object with amount, unit, json."]),
        (
            '<tool_call>{"name": "rm", "arguments": {}}</tool_call>',
            ["Error: there is no tool 'rm'; use convert or shout."],
        ),
        ("<tool_call>{oops</tool_call>", ["Error: give a JSON object with name and arguments."]),
        ('[TOOL_CALLS][{"name": "shout", "arguments": "{\\"text\\": \\"a\\"}"}]', ["A"]),
        ('{"name": "Ann"}', []),
        ("[" * 100_000 + "<shout>" * 100_000, []),
    ],
    ids=range(12),
)
def test_calls_and_their_errors_come_back_as_text(reply, expected):
    assert outputs(Toolbox([convert, shout]), reply) == expected


def test_a_template_without_tools_is_refused():
    with pytest.raises(InputError, match="cannot present tools"):
        RoleClient("a", "a", tiny_tokenizer(), 99, SamplingParams(), 9).encode(
            Chat.of([{"role": "user", "content": "", "tools": [{}]}])
        )


def test_limits_on_time_output_and_calls():
    release = threading.Event()

    def stuck() -> None:
        release.wait()

    toolbox = Toolbox([Tool(stuck, seconds=0.05), Tool(shout, characters=3)], max_calls=10)
    assert outputs(toolbox, "<stuck></stuck><shout>abcd</shout>") == [
        "Error: no result in 0.05 s.",
        "ABC[cut off]",
    ]
    release.set()
    assert outputs(toolbox, "<shout>a</shout>" * 11)[9:] == ["A", "Error: all 10 calls are used up."]


def test_a_function_without_types_is_refused():
    with pytest.raises(InputError, match="'text' needs a type"):
        Tool(lambda text: text, name="bare")


@pytest.mark.skipif(bool(missing_sandbox()), reason="needs the sandbox")
def test_python_runs_in_the_sandbox(tmp_path):
    (tmp_path / "secret").write_text("x")
    programs = ["```python\nprint(6*7)\n```", "1/0", f"open({str(tmp_path / 'secret')!r})", "while 1: pass"]
    found = outputs(Toolbox([python(seconds=0.3)]), "".join(f"<python>{code}</python>" for code in programs))
    assert [text.partition(":")[0] for text in found] == [
        "42",
        "ZeroDivisionError",
        "FileNotFoundError" if require_sandbox().name == "namespaces" else "PermissionError",
        "time limit reached",
    ]


def test_search_ranks_by_bm25_and_puts_an_exact_title_first():
    documents = [
        Document("Oak", "A tree."),
        Document("Wood", "Oak oak oak, and ash."),
        Document("京都", "古い都"),
    ]
    toolbox = Toolbox([search(documents, hits=2, snippet=7)])
    queries = ["oak?", "oak ash", "zebra", "", "都"]
    assert outputs(toolbox, "".join(f"<search>{query}</search>" for query in queries)) == [
        "[Oak] A tree.\n[Wood] Oak oak",
        "[Wood] Oak oak\n[Oak] A tree.",
        "Nothing.",
        "Nothing.",
        "[京都] 古い都",
    ]


def test_documents_as_people_save_them(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"Title": "One two", "Text": "One two"}))
    (tmp_path / "b.csv").write_bytes(b"\xef\xbb\xbfTEXT\r\nOne two\r\n\r\n")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "c.TXT").write_bytes(b"\xef\xbb\xbfOne\r\ntwo\r\n \r\n")
    for name in "a.jsonl", "b.csv", "notes", "notes/c.TXT":
        assert load_documents(tmp_path / name) == [("One two", "One two")]
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": 3}')
    with pytest.raises(InputError, match=r"bad\.jsonl, line 2"):
        load_documents(tmp_path / "bad.jsonl")


def test_a_tag_that_is_opened_again_starts_afresh():
    text = "</a><a>1<a>2</a> <c>3</c> <b>\n4</b> <a>5"
    assert list(tagged(text, "a", "b")) == [("a", "2"), ("b", "\n4")]
