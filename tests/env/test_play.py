import random
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from marl_llm import InputError
from marl_llm.cli.environments import play

ENVS = Path(__file__).parent / "broken_envs.py"
NUMBER = random.Random(0).randrange(10, 10**6)


def run(name, typed, *options):
    app = typer.Typer()
    app.command()(play)
    result = CliRunner().invoke(app, [f"{ENVS}:{name}", *options], input=typed, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_a_person_plays_every_role_and_sees_text_as_text():
    shown = run("Sum", f"hello\r\n{NUMBER + 1}\n")
    assert f"prompt of speaker ---\n[bold]Add\t1 to {NUMBER}.\\x1b[2J\n" in shown
    assert "prompt of listener ---\nHeard: hello\n" in shown
    assert "Reward of listener: 1.25 (team 1, local 0.25)" in shown
    assert shown.endswith("Episode over: success.\nReturns: speaker 1.25, listener 1.25\n")


def test_the_script_plays_the_other_roles():
    shown = run("Sum", "no\nno\n", "--role", "listener")
    assert shown.count(f"Scripted reply of speaker ---\n{NUMBER + 1}\n") == 2
    assert "Episode truncated: failure." in shown


@pytest.mark.parametrize(
    ("typed", "heard"),
    [
        ('"""\none\n\n  two\n"""\n', "one\n\n  two"),
        ("```python\nprint(1)\n```\n", "```python\nprint(1)\n```"),
        ('"""\nnever closed', "never closed"),
        ("\n", ""),
        (b"\xff\n", "\ufffd"),
    ],
)
def test_replies_of_any_shape_and_the_end_of_input(typed, heard):
    assert run("Sum", typed).endswith(f"Heard: {heard}\nInput ended before the episode did.\n")


def test_plain_environments_can_be_played():
    assert "[user]\na bb ccc\n" in run("Vote", "a\nbb\nccc\n")
    assert "Episode truncated: failure." in run("Double", "1\n2\n", "--seed", "3", "--split", "test")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Relay", ["--role", "b"], "Nobody plays 'a'.*Leave out --role"),
        ("Sum", ["--role", "speakr"], "Did you mean 'speaker'"),
        ("Sum", ["--split", "dev"], "Unknown split"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(InputError, match=message):
        run(name, "", *options)


def test_thinking_is_hidden_as_in_training():
    assert "Heard: hello\n" in run("Sum", "<think>secret</think>hello\nno\n")
