"""The judge and frozen roles, against a real HTTP server."""

import asyncio
import json
import threading
import time

import pytest
from finished_runs import learned
from servers import chat_server, completion

from marl_llm import InputError, ScoringError, load_config, train
from marl_llm.config.schema import EndpointSettings
from marl_llm.rollout import endpoint_client
from marl_llm.rollout.judge import Judge
from marl_llm.runs.team_folder import redact


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(endpoint_client, "FIRST_WAIT", 0)


def judged(*answers, **settings):
    remaining = iter(answers)
    with chat_server(lambda request: next(remaining)) as (url, requests):
        return asyncio.run(Judge(model="m", url=url, **settings).score("abcde", {"report": "x"})), requests


def test_the_judge_outlasts_errors_time_outs_and_replies_without_scores(monkeypatch):
    monkeypatch.setenv("MARL_LLM_API_KEY", "secret")
    scores = json.dumps(dict(zip("Abcde", [1, 1, 0.5, 0.5, 0.5], strict=True)))
    score, requests = judged(503, None, "Fine work!", f"Here: {scores}", timeout=0.5)
    assert (score, len(requests)) == (pytest.approx(0.7), 4)
    assert (requests[0]["path"], requests[0]["key"]) == ("/v1/chat/completions", "Bearer secret")


@pytest.mark.parametrize(
    ("answers", "message"),
    [([500] * 3, "3 tries.*HTTP 500"), ([401], "1 tries.*HTTP 401"), (['{"a": 7}'] * 3, "no scores")],
)
def test_a_failed_judgement_is_an_error(answers, message):
    with pytest.raises(ScoringError, match=message):
        judged(*answers)


def asked(url, count=1, **settings):
    async def ask_all():
        server = EndpointSettings(url=url, model="m", **settings)
        messages = [{"role": "user", "content": "Hi"}]
        replies = (endpoint_client.chat(server, messages, max_tokens=5, temperature=0) for _ in range(count))
        return [text for text, _ in await asyncio.gather(*replies)]

    return asyncio.run(ask_all())


class Limited:
    """Takes `most` requests at once, and tells others to come back in `seconds`."""

    def __init__(self, most, seconds):
        self.most, self.seconds, self.lock = most, seconds, threading.Lock()
        self.running = self.peak = self.refused = 0

    def __call__(self, request):
        with self.lock:
            if self.running == self.most:
                self.refused += 1
                return 429, {"error": {"message": "Too many"}}, {"Retry-After": str(self.seconds)}
            self.running += 1
            self.peak = max(self.peak, self.running)
        time.sleep(0.1)
        with self.lock:
            self.running -= 1
        return "#"


def test_requests_at_once_are_capped():
    with chat_server(server := Limited(99, 1)) as (url, _):
        assert asked(url, 20, max_requests=4) == ["#"] * 20
    assert 1 < server.peak <= 4


def test_retry_after_is_waited_for_and_uses_up_no_try():
    times = []

    def answer(request):
        times.append(time.monotonic())
        return (429, {}, {"Retry-After": "0.3"}) if len(times) < 3 else "ok"

    with chat_server(answer) as (url, _):
        assert asked(url, retries=0) == ["ok"]
    assert times[2] - times[0] >= 0.6


@pytest.mark.parametrize(
    "given", [(429, {"error": {"code": "insufficient_quota"}}, {}), (429, {}, {"Retry-After": "86400"})]
)
def test_a_limit_that_will_not_lift_is_an_error_at_once(given):
    with (
        chat_server(lambda request: given) as (url, _),
        pytest.raises(endpoint_client.EndpointError, match="1 tries"),
    ):
        asked(url)


@pytest.mark.slow
def test_no_episode_is_lost_to_a_rate_limit(quick, tmp_path):
    with chat_server(server := Limited(8, 10)) as (url, _):
        settings = {"policies": {"first": "frozen", "second": "second"}}
        settings |= {"roles.first.endpoint": {"url": url, "model": "m"}, "algorithm.name": "grpo"}
        run = train(quick, settings | {"train.steps": 1, "train.episodes_per_step": 64}, out=tmp_path)
    assert server.refused and not run.metrics[["train/failures", "train/unscored"]].any(axis=None)
    assert run.rollouts()["episode"].nunique() == 64


def test_null_content_is_an_empty_reply():
    with chat_server(lambda request: (200, completion(None), {})) as (url, requests):
        assert (asked(url), len(requests)) == ([""], 1)


def test_options_that_a_reasoning_model_refuses_are_learned(caplog):
    def answer(request):
        for name, code in ("max_tokens", "unsupported_parameter"), ("temperature", "unsupported_value"):
            if name in request:
                return 400, {"error": {"message": "No.", "param": name, "code": code}}, {}
        return "ok"

    with chat_server(answer) as (url, requests):
        assert asked(url, retries=0) + asked(url, retries=0) == ["ok", "ok"]
    assert [each.get("max_completion_tokens") for each in requests] == [None, 5, 5, 5]
    assert "samples at its own" in caplog.text


def test_nothing_meant_for_openai_goes_to_another_server(monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID":
        monkeypatch.setenv(name, "private")
    with chat_server(lambda request: "ok") as (url, requests):
        asked(url)
    assert requests[0]["key"] is None and "private" not in requests[0]["headers"]


def test_a_local_model_is_asked_too(tiny):
    with pytest.raises(ScoringError, match="no scores in 2 tries"):
        asyncio.run(Judge(model=tiny(), retries=1, max_new_tokens=3).score("a", {}))


@pytest.mark.parametrize("algorithm", ["at_grpo", "marft_token"])
def test_a_server_plays_a_frozen_role(quick, tmp_path, algorithm):
    refused = []

    def answer(request):
        refused.append(not refused)
        return 400 if refused[-1] else "#served"

    with chat_server(answer) as (url, requests):
        served = {"endpoint": {"url": url, "model": "big"}, "system": "Be brief."}
        settings = {"policies": {"first": "frozen", "second": "second"}, "roles.first": served}
        run = train(quick, settings | {"algorithm.name": algorithm}, out=tmp_path)
    assert set(run.rollouts(role="first")["reply"]) == {"#served"}
    assert all("#" in prompt for prompt in run.rollouts(role="second")["prompt"])
    assert (requests[0]["model"], requests[0]["messages"][0]["content"]) == ("big", "Be brief.")
    assert list(run.metrics["train/failures"]) == [1, 0] and learned(run) == {"second"}


def test_a_served_role_cannot_be_trained(quick, tmp_path):
    with pytest.raises(InputError, match="first: frozen"):
        train(quick, {"roles.first.endpoint": {"url": "http://127.0.0.1:1", "model": "m"}}, out=tmp_path)


def test_a_published_team_names_no_server_tool_or_documents():
    served = {"url": "http://127.0.0.1:1", "model": "m"}
    args = {"judge": served, "tools": ["search", "mine.py:find"], "documents": "notes", "hits": 2}
    public = redact(
        load_config({"env": {"id": "research_team", "args": args}, "roles": {"citer": {"endpoint": served}}})
    )
    assert [name for name, value in public.env.args.items() if value != "(withheld)"] == ["hits"]
    assert public.roles["citer"].endpoint is None
