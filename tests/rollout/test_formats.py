"""Replies under a schema or a pattern: that they fit, and their distribution in sampler and learner."""

import asyncio
import itertools
import json
import pickle
import re
from dataclasses import replace
from typing import ClassVar

import jsonschema
import numpy as np
import pytest
import torch
from forcing import force
from servers import chat_server
from test_chat_templates import OWN_TOKENS, TEMPLATES, client_of, needs_trl
from tiny_models import EOS, load_runtime, tiny_tokenizer

from marl_llm import InputError, TextEnv, Transition, is_cut_off, load_team, train
from marl_llm.learning.batch import scored_sequence
from marl_llm.model.packed import PackedModel
from marl_llm.policies import grammar
from marl_llm.recipes import dots
from marl_llm.rollout.runner import role_client
from marl_llm.tools.calls import native_calls
from marl_llm.types import Candidate, Decision, Format
from marl_llm.utils.aio import run_sync

TOKENIZER = tiny_tokenizer()
NOTE = {
    "type": "object",
    "properties": {
        "why": {"type": "string"},
        "way": {"enum": ["up", "down"]},
        "steps": {"type": "array", "items": {"type": "number"}},
    },
    "required": ["why", "way", "steps"],
}
SHORT = NOTE | {"properties": NOTE["properties"] | {"why": {"type": "string", "maxLength": 6}}}
THINKING = {"roles__a__chat_template_args": {"enable_thinking": True}}


def request_for(client, format, count, limit, temperature=1.0, **changes):
    encoded = client.encode("Which way?", format and Format.of(format))
    request = client.request(encoded, tuple(range(count)), max_new_tokens=limit)
    return replace(request, params=replace(request.params, temperature=temperature), **changes)


def sample(runtime, *asked, **options):
    """The first request and its replies."""
    client = role_client(runtime.team_spec, "a")
    request = request_for(client, *asked, **options)
    return request, run_sync(client.sample(runtime.sampler, request))


def decision_of(request, replies):
    temperature = request.params.temperature
    candidates = [Candidate(reply, {}, None, 1.0) for reply in replies]
    return Decision("a", "a", "a", 0, "", request.prompt_ids, temperature, None, candidates)


def ids_in(allowed):
    if isinstance(allowed, bytes):
        return np.flatnonzero(np.unpackbits(np.frombuffer(allowed, np.uint8), bitorder="little")).tolist()
    return list(allowed) or list(range(len(TOKENIZER)))


def oracle(runtime, policy, request, replies):
    """Log-probs and entropies of all the replies' tokens: stock Transformers, with masked logits."""
    backbone = runtime.pool.scorers["a"].backbone
    backbone.activate(policy)
    logprobs, entropies = [], []
    for reply in replies:
        logits = backbone.model(torch.tensor([request.prompt_ids + reply.token_ids])).logits[0]
        rows = logits[len(request.prompt_ids) - 1 : -1] / request.params.temperature
        for row, token, allowed in zip(rows, reply.token_ids, reply.allowed, strict=True):
            kept = ids_in(allowed)
            distribution = torch.distributions.Categorical(logits=row[kept])
            logprobs.append(distribution.logits[kept.index(token)])
            entropies.append(distribution.entropy())
    return torch.stack(logprobs), torch.stack(entropies)


@pytest.mark.parametrize(
    ("packed", "settings"),
    [(True, {}), (False, {}), (True, THINKING), (True, {"train__full": True}), (True, {"family": "gemma2"})],
)
def test_sampler_and_learner_equal_stock_logits_under_a_mask(tiny, packed, settings):
    settings = dict(settings)
    model = tiny(settings.pop("family", "llama"))
    runtime, plain = load_runtime(model, packed, **settings), load_runtime(model, False, **settings)
    request, replies = sample(runtime, SHORT, 3, 160 if settings == THINKING else 60, temperature=0.7)
    is_chosen = torch.tensor([chosen for reply in replies for chosen in reply.loss_mask])
    kinds = {(type(tokens), min(len(tokens), 2)) for reply in replies for tokens in reply.allowed}
    assert kinds >= {(bytes, 2), (tuple, 2), (tuple, 1)} and ((tuple, 0) in kinds) == (settings == THINKING)

    def with_gradient(runtime, logprobs, entropies):
        weights = runtime.pool.scorers["a"].backbone.parameters("a").values()
        return [logprobs, entropies, *torch.autograd.grad((logprobs + entropies / 2).sum(), list(weights))]

    expected = with_gradient(plain, *oracle(plain, "a", request, replies))  # of forced tokens too
    sampled = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
    torch.testing.assert_close(sampled, expected[0].detach(), atol=1e-4, rtol=0)
    assert not sampled[~is_chosen].any()

    decision, scorer = decision_of(request, replies), runtime.pool.scorers["a"]
    sequences = [scored_sequence(decision, candidate) for candidate in decision.candidates]
    found = with_gradient(runtime, *scorer.score("a", sequences, with_entropy=True)[:2])
    expected[:2] = expected[0][is_chosen], expected[1][is_chosen]
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=2e-3)
    if "train__full" not in settings:
        with torch.no_grad():  # the reference of the KL term
            base = oracle(plain, None, request, replies)[0][is_chosen]
            torch.testing.assert_close(scorer.score(None, sequences).logprobs, base, atol=1e-4, rtol=0)


@pytest.mark.parametrize("limit", [60, 20])
def test_forced_tokens_take_no_pass_of_their_own(tiny, monkeypatch, limit):
    pattern = re.compile(r"The way is [xy], and then it is [xy]\. That is all\.")
    _, expected = sample(load_runtime(tiny(), False), pattern, 6, limit)
    passes, run = [], PackedModel.run
    runtime = load_runtime(tiny())
    monkeypatch.setattr(PackedModel, "run", lambda *arguments: passes.append(1) or run(*arguments))
    _, replies = sample(runtime, pattern, 6, limit)
    for reply, plain in zip(replies, expected, strict=True):
        assert replace(reply, logprobs=()) == replace(plain, logprobs=())
        assert reply.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert len(passes) == 1 + sum(replies[0].loss_mask)  # the prompt's, and one before each choice


def test_the_allowed_tokens_are_those_that_lead_to_a_match(tiny):
    pattern = re.compile(r"[xy]{1,2}-(?:7|89)")
    texts = ("".join(letters) for size in range(6) for letters in itertools.product("xy-789", repeat=size))
    matches = [
        [*TOKENIZER.encode(text, add_special_tokens=False), EOS] for text in filter(pattern.fullmatch, texts)
    ]
    _, replies = sample(load_runtime(tiny()), pattern, 300, 9, temperature=5.0)
    for reply in replies:
        for place, allowed in enumerate(reply.allowed):
            begun = list(reply.token_ids[:place])
            assert set(allowed) == {ids[place] for ids in matches if ids[:place] == begun}
    chances = {reply.text: np.exp(sum(reply.logprobs)) for reply in replies}
    assert len(chances) == len(matches) == 12 and sum(chances.values()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("settings", [{}, THINKING])
def test_a_random_model_always_fits_whatever_its_limit(tiny, settings):
    runtime = load_runtime(tiny(), roles__a__stop=['"', " "], sampling__ignore_eos=True, **settings)
    reasons = set()
    for schema, limit in (NOTE, 1), (NOTE, 9), (NOTE, 30), (SHORT, 45), ({"enum": [1, "a"]}, 60):
        for reply in sample(runtime, schema, 6, limit)[1]:
            jsonschema.validate(json.loads(reply.answer), schema)
            assert len(reply.token_ids) <= limit and reply.text.endswith(reply.answer)
            assert ("</think>" in reply.text) == bool(settings)
            reasons.add((schema == NOTE, reply.stop_reason))
    assert reasons >= {(True, "length"), (False, "eos")} and (True, "eos") not in reasons


def test_a_reply_stays_cut_if_its_format_says_so(tiny):
    runtime = load_runtime(tiny())
    client = role_client(runtime.team_spec, "a")
    request = client.request(client.encode("Go", Format.of(NOTE, close=False)), (1,), max_new_tokens=5)
    (reply,) = run_sync(client.sample(runtime.sampler, request))
    assert (reply.answer, reply.stop_reason) == ('{"why', "length")


@pytest.mark.parametrize(("family", "packed"), [("llama", True), ("llama", False), ("lfm2", True)])
def test_no_request_in_a_batch_changes_another(tiny, family, packed):
    runtime = load_runtime(tiny(family), packed)
    client = role_client(runtime.team_spec, "a")
    asked = [(SHORT, 1.0), (None, 1.0), (re.compile(r"\d+"), 1e-40), (None, 1e300), (None, 0.0)]
    requests = [request_for(client, format, 2, 14, temperature) for format, temperature in asked]
    bad = replace(requests[1], grammar="start: nothing")

    async def together():
        work = (client.sample(runtime.sampler, request) for request in [*requests[:2], bad, *requests[2:]])
        return await asyncio.gather(*work, return_exceptions=True)

    results = run_sync(together())
    assert isinstance(results.pop(2), ValueError)
    for request, replies in zip(requests, results, strict=True):
        alone = run_sync(client.sample(runtime.sampler, request))
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in alone]


@pytest.mark.parametrize(("format", "settings"), [(None, {}), (SHORT, {}), (SHORT, THINKING)])
def test_a_listener_gets_each_token_once_as_it_comes(tiny, format, settings):
    runtime, heard = load_runtime(tiny(), **settings), []
    _, replies = sample(runtime, format, 3, 50, listener=lambda *token: heard.append(token))
    for number, reply in enumerate(replies):
        assert tuple(token for whose, token in heard if whose == number) == reply.token_ids
    assert [whose for whose, _ in heard[:3]] == [0, 1, 2]


def test_a_grammar_is_compiled_once_and_a_mask_stored_once(tiny):
    runtime = load_runtime(tiny())
    sample(runtime, NOTE, 1, 2)
    compiled = grammar._matcher.cache_info().misses
    request, replies = sample(runtime, dict(NOTE), 4, 40)
    assert grammar._matcher.cache_info().misses == compiled
    sent = pickle.loads(pickle.dumps(replies))
    masks = [mask for reply in sent for mask in reply.allowed if isinstance(mask, bytes)]
    assert len(set(map(id, masks))) == len(set(masks)) < len(masks) / 4

    stored = json.loads(json.dumps(dots._stored(decision_of(request, replies))))
    assert [move.candidate.completion for move in dots._moves(stored)] == replies


# Thinking, and the templates' own syntax


@pytest.mark.parametrize(
    ("written", "text", "reason"),
    [
        ("No END yet.</think>\nnorthEND 3", "No END yet.</think>\nnorth", "stop"),
        ("a\nb\n</think>\n\nnorth\nsouth", "a\nb\n</think>\n\nnorth", "stop"),
        ("END END</think>north", "END END</think>north", "eos"),
        ("END " * 20, "END " * 10, "length"),
    ],
)
def test_a_stop_string_ends_only_the_answer(tiny, monkeypatch, written, text, reason):
    force(monkeypatch, lambda read, seed: written.removeprefix(read.partition("<think>")[2]))
    runtime = load_runtime(tiny(), roles__a__stop=["END", "\n"], **THINKING)
    _, (reply,) = sample(runtime, None, 1, 40)
    assert (reply.text, reply.stop_reason) == (text, reason)
    assert written.startswith(TOKENIZER.decode(reply.token_ids, skip_special_tokens=True))
    assert all(reply.loss_mask) and len(reply.logprobs) == len(reply.token_ids)


class Copier:
    """A sampler that writes `text` on from the end of `prompt`, and checks it against each grammar."""

    def __init__(self, client, prompt, text):
        self.client, self.ids = client, prompt.ids + client.encode_span(text, "hint").token_ids
        self.ends = {*client.eos_ids, self.ids[-1]}

    async def sample(self, request):
        tokenizer, start = self.client.tokenizer, len(request.prompt_ids)
        assert self.ids[:start] == request.prompt_ids
        guide = grammar.Guide(tokenizer, request.grammar) if request.grammar else None
        ids, reason = [], None
        while reason is None:
            token = self.ids[start + len(ids)]
            if guide:
                allowed = ids_in(guide.allowed_after(ids))
                token = allowed[0] if len(allowed) == 1 else token
                assert token in allowed
            ids.append(token)
            if token in self.ends or tokenizer.decode([token]) == self.client.chat.end_of_turn:
                reason = "eos"
            elif tokenizer.decode(ids).endswith(request.params.stop):
                reason = "stop"
        return [self.client.chat.completion(request, ids, [0.0] * len(ids), reason, 0)]


FAMILIES = ["qwen2_5", "qwen3", "gptoss", "llama3_1", "glm4moe", "deepseekv3", "gemma3"]


@needs_trl
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in FAMILIES else [pytest.mark.slow]) for name in TEMPLATES]
)
def test_a_model_can_think_answer_and_call_in_its_own_syntax(name):
    client = client_of(TEMPLATES[name], OWN_TOKENS.get(name[:4], ()), enable_thinking=True, thinking=True)
    value = {"why": "a < b", "way": "up", "steps": [1.5]}
    format = Format.of(NOTE, calls={"walk": NOTE, "wait": {}})
    asked = {"role": "user", "content": "Which way?"}
    prompt = client.encode([asked], format)
    client = replace(client, max_new_tokens=500)

    def heard(written):
        copier = Copier(client, prompt, written)
        (reply,) = run_sync(client.sample(copier, client.request(prompt, (0,))))
        assert reply.stop_reason == "eos" and prompt.ids + reply.token_ids == copier.ids
        return reply.answer

    layout, thought = client._layout, ""
    if layout.thought.opening or client._pieces(None, client.request(prompt, ())).is_opened:
        thought = f"{layout.thought.opening}hm{layout.thought.closing}{layout.thought.gap}"
    if re.match("qwen3(_training)?$|gptoss|glm4moe|deepseek_r1", name):
        written = client.write([asked, {"role": "assistant", "content": "SAID", "thinking": "hm"}])
        assert re.sub(r"\s", "", written).startswith(re.sub(r"\s", "", thought + layout.answer[0]) + "SAID")
        assert thought
    assert json.loads(heard(thought + json.dumps(value).join(layout.answer))) == value

    before, after = client._grammar(format)._call
    called = heard(thought + before.replace("walk_to", "walk") + json.dumps(value) + after)
    assert [(call.name, call.arguments) for call in native_calls(called, {})] == [("walk", value)]
    if name in ("qwen2_5", "qwen3", "gptoss", "llama3_1"):
        call = {"type": "function", "function": {"name": "walk_to", "arguments": value}}
        written = client.write([asked, {"role": "assistant", "content": "", "tool_calls": [call]}])
        assert written.endswith(json.dumps(value).join(layout.call))


def test_a_format_that_spells_a_marker_is_refused():
    client = client_of("{{ messages[0].content }}<think></think>")
    with pytest.raises(InputError, match="format of 'a' is refused: it holds '<think>'"):
        client.encode("Go", Format.of(re.compile(r"<think>\w+")))
    client.encode("Go", Format.of({"type": "string", "description": "Not in <think>."}))


# In a run


class Notes(TextEnv):
    possible_agents: ClassVar = ["noter", "counter", "writer"]
    max_turns = 1
    simultaneous = True

    def __init__(self, schema=SHORT):
        self.formats = {"noter": schema, "counter": re.compile(r"n=\d")}

    def start(self, seed, split):
        return seed % 10

    def prompt(self, state, agent):
        return str(state)

    def reply_format(self, state, agent):
        return self.formats.get(agent)

    def advance(self, state, agent, reply):
        if agent == "noter":
            return Transition(state, float(json.loads(reply)["way"] == "up"))
        return Transition(state, local=float(agent == "counter" and int(reply[2:]) == 7))


IN_A_RUN = {
    "env.id": f"{__file__}:Notes",
    "policies": "shared",
    "algorithm": {"name": "grpo", "group_size": 8, "kl": 0.01, "entropy_bonus": 0.001},
    "sampling.max_new_tokens": 32,
}


def test_a_run_learns_under_formats_and_its_team_keeps_to_them(quick, tmp_path):
    longer = {"train.steps": 8, "policies": "per_role", "sampling.max_new_tokens": 12}
    run = train(quick, IN_A_RUN | longer, out=tmp_path)
    assert run.metrics["logprob_gap"].max() < 1e-4
    rows = run.rollouts(role="counter")
    assert rows["reply"].str.fullmatch(r"n=\d").all() and set(rows["format"]) == {r"/n=\d/"}
    assert set(rows["ending"]) == {"truncated"} and run.rollouts(role="writer")["format"].isna().all()

    team = load_team(run)
    assert (rows["reply"] == "n=7").groupby(rows["step"]).mean().iloc[[0, -1]].diff().iloc[1] > 0.3
    assert team.reply("counter", "3", format=re.compile(r"n=\d")) == "n=7"
    env = Notes()
    env.reset(seed=3)
    assert env.observe("noter") == {"prompt": "3", "format": SHORT}
    jsonschema.validate(json.loads(team.reply("noter", env.observe("noter"), temperature=1)), SHORT)
    cut = team.reply("noter", "3", format=NOTE, max_new_tokens=9)
    assert json.loads(cut) == {"why": "", "way": "down", "steps": []} and is_cut_off(cut)
    spelled = {"const": "<think> 12"}
    assert team.reply("writer", "3", format=spelled) == '"<think> 12"'
    for bad, message in (r"\d", "re.compile"), ({"not": {}}, '"not"'):
        with pytest.raises(InputError, match=f"format of 'noter' is refused.*{message}"):
            team.reply("noter", "3", format=bad)
    with pytest.raises(InputError, match="both choices and a format"):
        team.reply("noter", "3", format=NOTE, choices=["a"])


def test_a_schema_is_refused_before_a_model_loads(quick, tmp_path, monkeypatch):
    monkeypatch.delattr("marl_llm.model.pool.ModelPool.__init__")
    with pytest.raises(InputError, match=r"format of 'noter' is refused.*uniqueItems"):
        train(quick, IN_A_RUN | {"env.args.schema": {"uniqueItems": True}}, out=tmp_path)


def test_a_served_role_is_sent_the_schema_and_held_to_the_pattern(start_trainer, quick):
    def answer(request):
        return '{"way": "up"}' if "response_format" in request else "I say n=7."

    with chat_server(answer) as (url, requests):
        served = {f"roles.{role}.endpoint": {"url": url, "model": "m"} for role in ("noter", "counter")}
        served["policies"] = {"noter": "frozen", "counter": "frozen", "writer": "writer"}
        small = {"algorithm.group_size": 2, "sampling.max_new_tokens": 3}
        episodes, _ = start_trainer(quick, IN_A_RUN | served | small).roll_out(1)
    sent = [request["response_format"] for request in requests if "response_format" in request]
    assert sent and all(each["json_schema"]["schema"] == SHORT for each in sent)
    assert {play.rewards["counter"] for episode in episodes for play in episode.trajectories} == {(1, 1)}


@pytest.mark.slow
def test_a_resumed_run_in_another_process_equals_an_unbroken_one(quick, tmp_path):
    settings = IN_A_RUN | {"env.isolation": "process", "algorithm.group_size": 3}
    whole = train(quick, settings, out=tmp_path / "whole")
    train(quick, settings | {"train.steps": 1}, out=tmp_path / "parts")
    parts = train(quick, settings, out=tmp_path / "parts", resume=True)
    assert list(parts.rollouts()["reply"]) == list(whole.rollouts()["reply"])
    assert list(parts.metrics["policy/shared/loss"]) == list(whole.metrics["policy/shared/loss"])


@pytest.mark.slow
def test_with_overlap_the_stale_replies_are_scored_under_their_masks(quick, tmp_path):
    run = train(
        quick, IN_A_RUN | {"train.max_staleness": 1, "train.lr": 1e-9, "train.steps": 3}, out=tmp_path
    )
    assert run.metrics["logprob_gap"].max() < 1e-4
