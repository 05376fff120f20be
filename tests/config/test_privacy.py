"""Keys, tokens and passwords stay in the run's own configuration. All of those below are made up."""

import json
import logging
import os
import subprocess
import sys
import traceback

import pytest

from marl_llm import InputError, errors, load_config, make_env
from marl_llm.config.privacy import describe_change, public_arguments, public_settings, public_url
from marl_llm.errors import WITHHELD, masked
from marl_llm.runs.team_folder import for_publishing, withheld_keys

KEY = "sk-made0up1key2"


@pytest.fixture(autouse=True)
def nothing_concealed(monkeypatch):
    monkeypatch.setattr(errors, "_concealed", {})


@pytest.mark.parametrize(
    "args",
    [
        {"api_key": KEY},
        {"backend": "hunter"},
        {"password": 12345678},
        {"dbPin": 1234},
        {"headers": {"X-Access": KEY}},
        {"accounts": [["ann", "hunter"]]},
        {"database": "postgresql://ann:hunter@db/x"},
        {"problems": "https://host/set.csv?signature=hunter"},
    ],
)
def test_text_under_any_name_is_withheld_from_your_own_environment(args):
    assert public_arguments("mine.py:Env", args) == dict.fromkeys(args, WITHHELD)


def test_numbers_switches_files_and_declared_arguments_are_shown():
    args = {"max_tokens": 9, "range": [1, 2.5], "hard": True, "rows": __file__, "mode": "easy", "hint": None}
    assert public_arguments("mine.py:Env", args, ["mode"]) == args


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://host:8000/v1", "http://host:8000/v1"),
        ("https://ann:hunter@host/api/v1/", "https://host/api/v1/"),
        ("https://ann:hun@ter@[::1]:80", "https://[::1]:80"),
        ("https://host/v1?key=hunter", "https://host/(withheld)"),
        ("https://host/hunter/v1", "https://host/(withheld)"),
        ("https://host#hunter", "https://host/(withheld)"),
        ("https://ann:hun/ter@host/v1", "https://(withheld)"),
        ("https://host?key=hun@ter", "https://(withheld)"),
    ],
)
def test_a_url_is_shown_as_far_as_it_is_known_to_be_safe(url, shown):
    assert public_url(url) == shown


@pytest.mark.parametrize(
    "settings",
    [
        {"env.id": "mine.py:Env", "env.levels.hard.access": "hunter"},
        {"env.id": "textarena", "env.args.options.access": "hunter"},
        {"env.id": "chain_of_agents", "env.args": {"team": "other", "args": {"task": "hunter"}}},
        {"env.id": "r_search", "env.args.judge": {"model": "m", "url": "http://ann:hunter@host"}},
        {"env.id": "math", "env.args.problems": "https://host/set.csv?signature=hunter"},
        {"roles.a.endpoint": {"model": "m", "url": "http://host/hunter/v1"}},
        {"sampling.server": "http://hunter@host", "sampling.engine_args.hf_token": "hunter"},
        {"trackers.mlflow.uri": "mysql+pymysql://ann:hunter@db/x", "ray.address": "ray://host?a=hunter"},
    ],
)
def test_no_section_shows_or_publishes_a_credential(settings):
    config = load_config({}, settings)
    assert "hunter" in config.model_dump_json()
    assert "hunter" not in json.dumps(public_settings(config)) + for_publishing(config).model_dump_json()


def test_a_team_keeps_what_is_safe_and_names_the_rest():
    args = {"access": KEY, "mode": "easy", "size": 3}
    team = for_publishing(load_config({"env": {"id": "installed", "args": args, "public_args": ["mode"]}}))
    assert team.env.args == {"access": WITHHELD, "mode": "easy", "size": 3}
    assert withheld_keys(team) == ["env.args.access"]


def test_a_change_shows_only_safe_values():
    assert describe_change("env.args.size", 4, 5) == "env.args.size was 4, now 5"
    assert describe_change("first: env.args.access", None, "hunter") == "first: env.args.access has changed"
    assert describe_change("sampling.server", "http://a:b@host", None).endswith("'http://host', now None")


@pytest.mark.parametrize(
    "override",
    [
        "env.args.password=*hunter2",
        "env.args.password=!hunter2",
        "env.args.password hunter2",
        "env.args=hunter2",
        "sampling.server=ann:hunter2@host",
        "roles.a.endpoint=http://host/hunter2",
    ],
)
def test_a_refused_setting_is_not_quoted(override):
    with pytest.raises(InputError) as refusal:
        load_config({}, [override])
    assert "hunter" not in str(refusal.value)


def test_others_messages_are_masked_and_stay_readable(caplog, monkeypatch):
    monkeypatch.setenv("MARL_LLM_API_KEY", "fromthevariable")
    args = {"headers": {"X": f"Bearer {KEY}"}, "password": "two words", "names": ["navigator", "player_1"]}
    load_config({"env": {"id": "mine.py:Env", "args": args}})
    said = f"navigator, player_1: {KEY}, two words, fromthevariable at http://a:b@host/x?sig=c."
    logging.getLogger("marl_llm").warning("It failed. %s", said)
    assert caplog.messages == [
        "It failed. navigator, player_1: <env.args.headers.X>, <env.args.password>, <MARL_LLM_API_KEY> "
        "at http://host/x?...."
    ]
    assert masked("See https://host:80/a@b. Why? x=1") == "See https://host:80/a@b. Why? x=1"


@pytest.mark.parametrize("kind", ["ValueError", "RuntimeError"])
def test_an_environment_that_quotes_its_key_as_it_fails_does_not_show_it(tmp_path, kind):
    (tmp_path / "env.py").write_text(f"def make(access):\n    raise {kind}(access + ' has expired')")
    with pytest.raises(InputError, match=r"<env\.args\.access> has expired") as refusal:
        make_env(f"{tmp_path}/env.py:make", access=KEY)
    assert KEY not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "earlier", "traced"),
    [
        (None, "", False),
        (None, "agents.trace('before the run')", False),
        (None, "agents.set_tracing_disabled(False)", True),
        ("0", "", True),
    ],
)
def test_the_agents_sdk_traces_only_if_the_user_asks(variable, earlier, traced):
    pytest.importorskip("agents")
    program = (
        f"import agents, marl_llm\nagents.set_trace_processors([])\n{earlier}\n"
        "marl_llm.make_env('plan_path')\nprint(agents.trace('episode').export() is not None)"
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI")}
    if variable:
        variables["OPENAI_AGENTS_DISABLE_TRACING"] = variable
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.stdout.strip() == str(traced), done.stderr
