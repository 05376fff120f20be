"""Thoughts, calls and whole turns under each of the real chat templates in TRL's package."""

import json
import re
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from marl_llm import InputError, train
from marl_llm.env.game import visible_text
from marl_llm.rollout.role_client import RoleClient
from marl_llm.tools import Toolbox, ToolCall
from marl_llm.types import SamplingParams

TRL = find_spec("trl")
TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja") if TRL else ())
}
needs_trl = pytest.mark.skipif(not TRL, reason="needs TRL")
TOKEN = r"<\|[^<>\s]+\|?>|<[a-z_]+\|>|<\uff5c[^<>D]+\uff5c>|\[/?[A-Z_]{4,}\]"
TOKEN += r"|<\w+_of_\w+>|</?(?:think|tool_call|s)>"
STOPS = (
    "<|eot_id|>",
    "<|user|>",
    "<|observation|>",
    "<|call|>",
    "<|tool_response>",
)  # as these models declare
# These have no place for tools or for their output.
WITHOUT_TOOLS = (
    r"cohere.*|deepseek_r1.*|deepseekv3.*|gemma3?(_training)?|idefics.*|llama3(_1_v2)?(_training)?|llava.*|phi3.*"
    r"|phi4(_training)?|qwen2(_base|_5_vl)?(_training)?|smol(?!lm3).*|olmo3_think.*"
    r"|mistral(_v[23])?(_training)?|tinyllama.*"
)
OWN_TOKENS = {
    "lfm2": ("<|tool_call_start|>", "<|tool_call_end|>"),
    "phi4": ("<|tool_call|>", "<|/tool_call|>"),
}
ASKED = {"role": "user", "content": "Which way?"}
ARGUMENTS = {"way": "to the east, {then: on}", "steps": 2}


def walk(way: str, steps: int) -> str:
    """Walks."""
    return f"walked {steps}"


TOOLBOX = Toolbox([walk])
SYSTEM = {"role": "system", "content": "Find the way.", "tools": TOOLBOX.schemas}


def client_of(template, tokens=(), **arguments):
    """Every marker is a special token, which is the hardest case: decoding would drop them all."""
    inner = Tokenizer(
        models.BPE({b: n for n, b in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    inner.add_special_tokens(sorted({"<bos>", "<eos>", *tokens, *re.findall(TOKEN, template)}))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )
    stops = [s for s in STOPS if s in template and (s != "<|user|>" or "<|observation|>" in template)]
    eos_ids = frozenset(tokenizer.convert_tokens_to_ids(stops))
    return RoleClient(
        "a", "a", tokenizer, 99_999, SamplingParams(), 9, chat_template_args=arguments, eos_ids=eos_ids
    )


def heard(client, prompt, written):
    """What an environment gets of `written`, whose last token ends the reply."""
    encoded, ids = client.encode(prompt), client.encode_span(written, "hint").token_ids
    return visible_text(encoded.text, client.chat.read(ids[:-1], encoded.ids))


@needs_trl
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_thought_stays_hidden_and_a_call_runs_or_is_refused(name):
    client = client_of(TEMPLATES[name], OWN_TOKENS.get(name[:4], ()), enable_thinking=True, thinking=True)
    prompt = [{"role": "system", "content": "Find the way."}, ASKED]
    assert re.search("Find the way.*Which way", client.encode(prompt).text, re.DOTALL)
    assert not client.chat.leaks_thoughts
    for reply in (
        {"content": "north", "reasoning_content": "south?"},
        {"content": "<think>south?</think>north"},
    ):
        written = client.write([*prompt, {"role": "assistant", **reply}])
        assert written.count("south?") == 1 and written.endswith(client.chat.end_of_turn)
        assert heard(client, prompt, written).strip().removesuffix("</assistant>").strip() == "north"

    if re.fullmatch(WITHOUT_TOOLS, name):
        with pytest.raises(InputError, match=r"roles\.a: .*call_format=tags"):
            client.encode([SYSTEM, ASKED])
        return
    call = {"id": "call00000", "type": "function", "function": {"name": "walk", "arguments": ARGUMENTS}}
    try:
        written = client.write([SYSTEM, ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}])
    except ValueError:  # the template presents tools, but only the model knows how to call them
        written = f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call><eos>"
        if tags := next((form.calls for form in client.chat._forms if form.calls), None):
            written = f"{tags[0]}[walk(way={ARGUMENTS['way']!r}, steps=2)]{tags[1]}<eos>"
    reply = heard(client, [SYSTEM, ASKED], written)
    assert TOOLBOX.parse(reply) == [ToolCall("walk", ARGUMENTS)]
    for said in (reply, "<tool_call>{oops</tool_call>", "<walk>far</walk>"):
        chat = [
            SYSTEM,
            ASKED,
            {"role": "assistant", "content": said},
            {"role": "tool", "content": "walked 2"},
        ]
        text = client.encode(chat).text
        assert "walked 2" in text and (said != reply or written.partition("walk")[2][:12] in text)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


@needs_trl
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])
def test_every_instruction_speaker_and_argument_gets_through(name):
    client = client_of(TEMPLATES[name], OWN_TOKENS.get(name[:4], ()))
    chat = [
        said("system", "Rule1"),
        said("system", "Rule2"),
        said("user", "Tea.", name="Wilma"),
        said("user", "Milk.", name="Xavier"),
        said("assistant", "Both.", name="Yusuf"),
        said("system", "Rule3"),
        ASKED,
        said("system", "Rule4"),
    ]
    text = client.encode(chat).text
    assert all(f"Rule{number}" in text for number in range(1, 5))
    assert re.search("Wilma.*Tea.*Xavier.*Milk.*Yusuf.*Both.*Which way", text, re.DOTALL)
    assert "Yusuf" not in client.write([ASKED, chat[4]])

    if client.chat.runs_tools and client.chat._takes_arguments:
        for way in "  east", "\n12\n", "a <think>b</think> c", "d </tool_call> e":
            function = {"name": "walk", "arguments": {"way": way, "steps": 2}}
            call = {"id": "call00000", "type": "function", "function": function}
            written = client.write([SYSTEM, ASKED, said("assistant", "", tool_calls=[call])])
            assert TOOLBOX.parse(heard(client, [SYSTEM, ASKED], written)) == [ToolCall(**function)]


@needs_trl
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])
def test_a_stream_shows_nothing_that_the_whole_reply_lacks(name):
    client = client_of(TEMPLATES[name], OWN_TOKENS.get(name[:4], ()), enable_thinking=True, thinking=True)

    def shown(prompt, reply, stops=()):
        encoded = client.encode(prompt)
        ids = client.encode_span(client.write([*prompt, reply]), "hint").token_ids
        texts = (
            visible_text(encoded.text, client.chat.read(ids[:end], encoded.ids)) for end in range(len(ids))
        )
        return {client.chat.settled(text, stops, len(prompt) > 1).strip() for text in texts}

    texts = shown([ASKED], said("assistant", "n\u00f6rth END of it", thinking="south?"), ["END"])
    assert texts == {"n\u00f6rth"[:end] for end in range(6)} or (texts == {""} and "muse" in name)
    if client.chat.runs_tools and client.chat._takes_arguments:
        call = {"id": "call00000", "type": "function", "function": {"name": "walk", "arguments": ARGUMENTS}}
        assert shown([SYSTEM, ASKED], said("assistant", "", thinking="south?", tool_calls=[call])) == {""}


HARMONY = "<|channel|>analysis<|message|>south?<|end|><|start|>assistant<|channel|>"
DEEPSEEK = "</think><|tool calls begin|><|tool call begin|>{}<|tool sep|>{}<|tool call end|>"
DEEPSEEK = DEEPSEEK.replace("|", "\uff5c").replace(" ", "\u2581")
EAST = ToolCall("walk", {"way": 'it\'s "east"\n', "steps": 2})


@needs_trl
@pytest.mark.parametrize(
    ("name", "written", "text"),
    [
        ("gptoss", f"{HARMONY}final<|message|>north", "north"),
        ("gptoss", f"{HARMONY}fin", ""),
        ("gptoss", "<|channel|>analysis<|message|>south?", ""),
        ("gptoss", "<|channel|>anal", ""),
        ("gptoss", "north", "north"),
        ("gemma4", "<|channel>thought\nsouth?<channel|>north", "north"),
        ("gemma4", "<|channel>thought\nsouth?", ""),
        ("mistral_large_4", "[THINK]south?[/THINK]north", "north"),
        ("mistral_large_4", "[THINK]south?", ""),
        ("muse_spark", " to=self<|message|>south?<|eom|><|start|>assistant to=user<|message|>north", "north"),
        ("inkling", "<|content_thinking|>south?", ""),
    ],
)
def test_a_thought_as_models_write_it_is_hidden_even_if_cut_off(name, written, text):
    assert heard(client_of(TEMPLATES[name]), [ASKED], f"{written}<eos>") == text


@needs_trl
def test_a_thought_that_goes_on_after_a_pause_ends_with_its_channel():
    client = client_of(TEMPLATES["gptoss"])
    ids = client.encode_span(
        "so north<|end|><|start|>assistant<|channel|>final<|message|>north", "hint"
    ).token_ids
    assert client.chat.read(ids, ()) == "so north</think>north"


@needs_trl
@pytest.mark.parametrize(
    ("name", "written", "count"),
    [
        ("gptoss", HARMONY + "commentary to=functions.walk <|constrain|>json<|message|>JSON", 1),
        ("gemma4", 2 * '<|tool_call>call:walk{way:<|"|>it\'s "east"\n<|"|>,steps:2}<tool_call|>', 2),
        ("mistral_large_4", "I walk.[TOOL_CALLS]walk[ARGS]JSON[TOOL_CALLS]walk[ARGS]JSON", 2),
        ("mistral_nemo", "[TOOL_CALLS][" + ", ".join(2 * ['{"name": "walk", "arguments": JSON}']) + "]", 2),
        ("deepseekv3", DEEPSEEK.format("function", "walk\n```json\nJSON\n```"), 1),
        ("deepseekv3_v5", DEEPSEEK.format("walk", "JSON"), 1),
        ("olmo3_instruct", "<function_calls>PYTHON\nPYTHON</function_calls>", 2),
        ("lfm2_2_5", "<|tool_call_start|>[PYTHON, PYTHON]<|tool_call_end|>", 2),
    ],
)
def test_calls_as_models_write_them_are_read(name, written, count):
    written = written.replace("JSON", json.dumps(EAST.arguments))
    written = written.replace("PYTHON", f"walk(way={EAST.arguments['way']!r}, steps=2)")
    client = client_of(TEMPLATES[name], ["<|constrain|>"])
    assert TOOLBOX.parse(heard(client, [ASKED], f"{written}<eos>")) == [EAST] * count


@needs_trl
def test_an_argument_in_cdata_is_read_as_its_text():
    written = (
        '<function name="walk"><param name="way"><![CDATA[a < b\n& c]]></param>'
        '<param name="steps">2</param></function><eos>'
    )
    calls = TOOLBOX.parse(heard(client_of(TEMPLATES["minicpm5"]), [ASKED], written))
    assert calls == [ToolCall("walk", {"way": "a < b\n& c", "steps": 2})]


@pytest.mark.parametrize(
    "body", ["walk(way=open('x'))", "walk('east', 2)", "walk(**{})", "x = 1", "(" * 9999]
)
def test_a_call_in_python_is_never_evaluated(body):
    (call,) = TOOLBOX.parse(f"<tool_call>{body}</tool_call>")
    assert call.fault


UNKNOWN = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% if m.thinking %}<|muse|>{{ m.thinking }}<|speak|>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<|do|>now:{{ c.function | tojson }}<|done|>{% endfor %}<eos>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def test_an_unknown_form_is_refused_before_training(quick, tiny, tmp_path):
    with pytest.raises(InputError, match="calls tools cannot be read"):
        client_of(UNKNOWN).encode([SYSTEM, ASKED])
    shutil.copytree(tiny(), tmp_path / "model")
    client_of(UNKNOWN).tokenizer.save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"roles\.first: .*marks thinking"):
        train(quick, {"model.name": str(tmp_path / "model")}, out=tmp_path / "run")


def test_an_unknown_form_is_read_by_the_tokenizers_response_template():
    client = client_of(UNKNOWN)
    call = {"open": "<|do|>now:", "close": "<|done|>", "content": "json", "repeats": True}
    fields = {
        "thinking": {"open": "<|muse|>", "close": "<|speak|>"},
        "tool_calls": call,
        "content": {"close": "<eos>"},
    }
    client.tokenizer.response_template = {"start_anchor": "<|turn|>assistant:", "fields": fields}
    assert heard(client, [ASKED], "<|muse|>south?<|speak|>north<eos>") == "north"
    written = f"<|do|>now:{json.dumps({'name': 'walk', 'arguments': EAST.arguments})}<|done|><eos>"
    assert TOOLBOX.parse(heard(client, [SYSTEM, ASKED], written)) == [EAST]


@needs_trl
@pytest.mark.parametrize(
    ("name", "thought", "written"),
    [
        ("gemma3", "", "north<end_of_turn>"),
        ("phi3", "", "north<|end|>"),
        ("qwen3", "", "<think>\n\n</think>\n\nnorth<|im_end|>"),
        ("qwen3_5_think", "sun", "sun\n</think>\n\nnorth<|im_end|>"),
        ("olmo3_think", "", "</think>\n\nnorth<eos>"),
        ("glm4_7", "sun", "sun</think>north<|user|>"),
        ("gptoss", "south?", f"{HARMONY}final<|message|>north<|return|>"),
        ("gemma4", "sun", "<|channel>thought\nsun<channel|>north<turn|>"),
    ],
)
def test_a_reply_is_written_as_the_model_would_write_it(name, thought, written):
    client = client_of(TEMPLATES[name])
    if name == "phi3":  # its generation_config.json names this token
        client = replace(client, eos_ids=frozenset(client.tokenizer.convert_tokens_to_ids(["<|end|>"])))
    assert client.write([ASKED, {"role": "assistant", "content": "north", "thinking": thought}]) == written


@needs_trl
def test_a_thought_is_refused_where_the_prompt_turns_thinking_off():
    with pytest.raises(ValueError, match="enable_thinking"):
        client_of(TEMPLATES["qwen3_5_nothink"]).write(
            [ASKED, {"role": "assistant", "content": "a", "thinking": "b"}]
        )


def test_a_token_that_ends_thoughts_as_well_as_turns_does_not_end_the_reply():
    client = client_of(
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking %}<|channel|>analysis<|message|>"
        "{{ m.thinking }}<|end|><|start|>assistant{% endif %}<|message|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    written = client.write([ASKED, {"role": "assistant", "content": "north", "thinking": "south?"}])
    assert client.chat.end_of_turn == "<eos>" and written.endswith("<|message|>north<eos>")
    assert heard(client, [ASKED], written) == "north"
