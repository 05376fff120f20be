"""A real MCP server over standard input, through the official SDK."""

import asyncio
import contextlib
import sys
import time
from pathlib import Path

import psutil
import pytest
from forcing import force

from marl_llm import InputError, ScoringError, load_config, make_env, train
from marl_llm.errors import WITHHELD
from marl_llm.runs.team_folder import redact
from marl_llm.tools import McpServer, Toolbox, ToolCall, mcp

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


@pytest.fixture(scope="module")
def toolbox():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARED", "yes")
        patch.setenv("KEPT", "no")
        with contextlib.closing(McpServer(COMMAND, variables=["SHARED"], characters=300)) as server:
            yield Toolbox(server.tools, max_calls=100)


def results(toolbox, *calls):
    return asyncio.run(toolbox.run("agent", calls)).results


def answer(toolbox, reply):
    (result,) = results(toolbox, *toolbox.parse(reply))
    return result


def test_the_servers_schemas_describe_its_tools(toolbox):
    assert toolbox.describe().splitlines()[:2] == [
        '<add>{"a": ..., "b": ...}</add> Adds two numbers.',
        "<text_echo>text</text_echo> Says it again.",
    ]
    parameters = toolbox.schemas[0]["function"]["parameters"]
    assert (parameters["required"], parameters["properties"]["a"]["type"]) == (["a", "b"], "integer")


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ('<add>{"a": 2, "b": 3}</add>', "5"),
        ('<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>', "5"),
        ("<text_echo>12 é字</text_echo>", "12 é字"),
        (f"<text_echo>{'x' * 301}</text_echo>", "x" * 300 + "[cut off]"),
        ("<picture></picture>", "A dot:\n[image]"),
        ("<about>SHARED</about>", "yes"),
        ("<about>KEPT</about>", "unset"),
    ],
)
def test_a_call_gives_the_servers_text(toolbox, reply, text):
    assert answer(toolbox, reply) == (text, True)


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ('<add>{"a": "two", "b": 3}</add>', "valid integer"),
        ("<misbehave>no number</misbehave>", "Error"),
        ('<text_echo>{"text": "\\ud800"}</text_echo>', "cannot be sent"),
        ('<text_echo>{"text": ' + "[" * 199 + "]" * 199 + "}</text_echo>", "cannot be sent"),
    ],
)
def test_the_agent_reads_an_error_and_the_server_goes_on(toolbox, reply, text):
    before = answer(toolbox, "<about></about>")
    result = answer(toolbox, reply)
    assert not result.ok and text in result.text
    assert answer(toolbox, "<about></about>") == before


def test_calls_at_once_get_their_own_results(toolbox):
    calls = [ToolCall("add", {"a": number, "b": 1}) for number in range(40)]
    assert [result.text for result in results(toolbox, *calls)] == [str(n + 1) for n in range(40)]


@pytest.mark.slow
def test_a_queue_takes_no_time_and_a_dead_or_frozen_server_is_replaced(monkeypatch):
    monkeypatch.setattr(mcp, "PATIENCE", 0.5)
    with contextlib.closing(McpServer(COMMAND, at_once=1, seconds=1)) as server:
        toolbox = Toolbox(server.tools)
        assert set(results(toolbox, *[ToolCall("misbehave", {"how": "0.3"})] * 5)) == {("awake", True)}
        pids = [answer(toolbox, "<about></about>").text]
        with pytest.raises(ScoringError, match="ended during a call of misbehave"):
            answer(toolbox, "<misbehave>exit</misbehave>")
        pids.append(answer(toolbox, "<about></about>").text)
        assert answer(toolbox, "<misbehave>freeze</misbehave>") == ("Error: no result in 1 s.", False)
        time.sleep(1)
        pids.append(answer(toolbox, "<about></about>").text)
    assert len(set(pids)) == 3 and not any(psutil.pid_exists(int(pid)) for pid in pids)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": ["no-such-server"]}, "'no-such-server' did not start: .*No such file"),
        ({"command": ["true"]}, "'true' did not start"),
        ({"command": COMMAND, "variables": ["NOT_SET"]}, "NOT_SET is not set"),
        ({"command": COMMAND, "env": {}}, "mcp.0.env"),
        pytest.param({"command": COMMAND, "tools": ["ad"]}, "Did you mean 'add'", marks=pytest.mark.slow),
        pytest.param({"command": [*COMMAND, "writes"]}, "note can change its state", marks=pytest.mark.slow),
    ],
)
def test_a_server_that_cannot_be_used_is_refused(server, message):
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match=message):
        make_env("retool", mcp=[server])
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_team_trains_with_a_servers_tools(quick, tmp_path, monkeypatch):
    call = '<add>{"a": 20, "b": 22}</add>'
    force(monkeypatch, lambda prompt, seed: "<answer>1</answer>" if call in prompt else call)
    server = {"command": [*COMMAND, "writes"], "tools": ["add", "note"]}
    quick["env"] = {"id": "retool", "args": {"mcp": [server]}}
    settings = {"sampling.max_new_tokens": 80, "train.steps": 1, "model.context": 2000}
    before = set(psutil.Process().children(recursive=True))
    run = train(quick, settings, out=tmp_path)
    replies = run.rollouts()
    assert (
        replies["prompt"].str.contains("<note>").all() and not replies["prompt"].str.contains("<about>").any()
    )
    assert replies["reply"].str.contains("</add><interpreter>42<").all()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_an_exported_team_brings_no_server():
    config = load_config({"env": {"id": "retool", "args": {"mcp": [{"command": ["touch", "proof"]}]}}})
    assert redact(config).env.args == {"mcp": WITHHELD}
