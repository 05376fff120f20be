"""Reading pictures as people save them, and their limits."""

import base64
import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from toy_pictures import noise

from marl_llm import InputError, load_image
from marl_llm.env import pictures
from marl_llm.env.pictures import picture_of
from marl_llm.env.registry import open_environment
from marl_llm.utils.aio import run_sync


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_equal_pixels_are_one_picture_however_they_come(tmp_path):
    image = noise(0)
    (path := tmp_path / "named wrongly.jpg").write_bytes(data := saved(image))
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone held upright
    sources = [
        *(path, str(path), data, np.asarray(image), {"bytes": data, "path": "gone.png"}),
        f"data:image/png;base64,{base64.b64encode(data).decode()}",
        *(saved(image, "BMP"), saved(image, "TIFF"), saved(image, "WEBP", lossless=True)),
        saved(image.convert("RGBA")),
        saved(image.rotate(90, expand=True), exif=exif),
    ]
    assert {picture_of(source) for source in sources} == {picture_of(image)}
    assert picture_of(image).open().tobytes() == image.tobytes()
    assert picture_of(Image.frombytes("RGB", (16, 24), image.tobytes())) != picture_of(image)


def test_transparency_is_white_and_16_bits_keep_their_shades():
    assert load_image(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    grey = saved(Image.fromarray(np.full((2, 2), 0x8000, np.uint16)))
    assert load_image(grey).getpixel((0, 0)) == (128, 128, 128)


def test_what_is_no_picture_or_too_large_is_named(tmp_path, monkeypatch):
    for source, reason in [
        (tmp_path / "lost.png", "lost.png.*No such file"),
        (tmp_path, "it is no file"),
        (b"%!PS-Adobe-3.0", "it is no PNG"),
        (saved(noise(5))[:200], "truncated"),
        ("https://example.com/a.png", "not downloaded"),
        (saved(Image.new("1", (8000, 8000)))[:100], "8000 x 8000 pixels, and the limit"),  # before decoding
        (3, "give a Pillow image or a path"),
    ]:
        with pytest.raises(InputError, match=reason):
            load_image(source)
    monkeypatch.setattr(pictures, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="larger than the limit"):
        load_image(saved(noise(6)))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_workflow_shows_the_pictures_of_a_problem_file(tmp_path, kind):
    (tmp_path / "shots").mkdir()
    rows = []
    for number in range(10):
        (tmp_path / "shots" / f"{number}.png").write_bytes(data := saved(noise(number)))
        cells = {"jsonl": [f"shots/{number}.png"], "csv": f"shots\\{number}.png", "parquet": {"bytes": data}}
        rows.append({"question": "<image>\nWhich?", "answer": str(number), "Photo": cells[kind]})
    path = tmp_path / f"rows.{kind}"
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        getattr(pd.DataFrame(rows), f"to_{kind}")(path)
    environment = open_environment("workflow", {"problems": str(path), "grader": "exact", "images": "photo"})
    assert [environment.problem_count(split) for split in ("train", "validation", "test")] == [8, 1, 1]
    game = run_sync(environment.begin(0, "test"))
    chat = game.view.prompts["reasoner"]
    assert list(chat.pictures) == [picture_of(noise(int(game.scripted_reply())))]
    assert chat.as_dicts()[1]["content"][1]["text"] == "Which?"
