from dataclasses import replace

import pytest
from tiny_models import BOS, tiny_tokenizer

from marl_llm import InputError
from marl_llm.env.game import visible_text
from marl_llm.rollout.role_client import RoleClient
from marl_llm.types import SamplingParams

SPEAKER = RoleClient("solver", "solver", tiny_tokenizer(), 100, SamplingParams(), 8)


def test_a_template_with_a_bos_gives_one():
    assert SPEAKER.encode("hi").ids.count(BOS) == 1


def test_a_model_without_a_template_reads_the_text_as_it_is():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    encoded = replace(SPEAKER, tokenizer=tokenizer, system="Be brief.").encode("hi")
    assert (encoded.text, encoded.ids.count(BOS)) == ("Be brief.\nhi\n", 1)


def test_role_settings_reach_the_template():
    client = replace(SPEAKER, system="Mine.", chat_template_args={"enable_thinking": True})
    messages = [
        {"role": "system", "content": "Theirs."},
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    ]
    assert client.encode(messages).text == "<s>s:Mine.\n\nTheirs.</s>u:hi</s>a:<think>"


def test_an_image_is_refused_not_dropped():
    with pytest.raises(InputError, match="'solver' is not text"):
        SPEAKER.encode([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])


@pytest.mark.parametrize(
    ("prompt", "reply", "seen"),
    [
        ("a:", "<think>x\ny</think>\n\nleft", "left"),
        ("a:", "<think>left, or maybe", ""),
        ("a:<think>\n", "up?</think>down", "down"),
        ("a:<think>\n\n</think>\n\n", " left ", " left "),
    ],
)
def test_thinking_is_hidden(prompt, reply, seen):
    assert visible_text(prompt, reply) == seen
