"""A row's pictures are found without a key, and each stands at its mark."""

import base64
import json

import pytest
from toy_pictures import noise

from marl_llm import InputError, make_env
from marl_llm.env.pictures import picture_of


@pytest.fixture
def shown(tmp_path):
    """The parts of the user's message for a row, with each picture's number in its place."""
    for number in 1, 2:
        noise(number).save(tmp_path / f"{number}.png")
    numbers = {picture_of(noise(number)): number for number in (1, 2)}

    def shown(row, env="workflow", **args):
        (tmp_path / "rows.jsonl").write_text(json.dumps({"answer": 1, **row}))
        built = make_env(env, problems={"test": tmp_path / "rows.jsonl"}, **args)
        built.reset(0, {"split": "test"})
        parts = built.observe(built.agent_selection)["prompt"][-1]["content"]
        return [part["text"] if "text" in part else numbers[part["image"]] for part in parts]

    return shown


def chat(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"question": "Which?", "image": "1.png"}, [1, "Which?"]),
        ({"question": "Which?", "image_path": "1.png", "solution_image": "2.png"}, [1, "Which?"]),
        ({"question": "<image>Which?", "images": [{"image": "1.png"}]}, [1, "Which?"]),
        ({"question": "Then <image> now <image>?", "images": ["1.png", "2.png"]}, ["Then", 1, "now", 2, "?"]),
        ({"question": "<image 2> or <image 1>", "image_1": "1.png", "image_2": "2.png"}, [2, "or", 1]),
        ({"prompt": chat("See", {"type": "image"}), "images": ["2.png"]}, ["See", 2]),
        ({"prompt": chat({"type": "image_url", "image_url": {"url": "1.png"}}, "Which?")}, [1, "Which?"]),
    ],
)
def test_layouts(shown, row, parts):
    assert shown(row) == parts


def test_a_file_address_and_bare_base64(shown, tmp_path):
    for cell in (tmp_path / "1.png").as_uri(), base64.b64encode((tmp_path / "1.png").read_bytes()).decode():
        assert shown({"question": "Which?", "image": cell}) == [1, "Which?"]


def test_math_shows_pictures_and_word_problems_refuses_them(shown):
    row = {"question": "Which?", "image": "1.png"}
    assert shown(row, "math", solo="reasoner")[1:] == [1, "Which?"]
    with pytest.raises(InputError, match="this environment shows none"):
        shown(row, "word_problems")


def test_a_mark_without_its_picture_is_refused(shown):
    with pytest.raises(InputError, match="marks 1 pictures, and the row has 0"):
        shown({"question": "<image>Which?", "scan": "1.png"})
    assert shown({"question": "<image>Which?", "scan": "1.png"}, images="scan") == [1, "Which?"]
