"""A question about a picture, and its two sources: drawn words, and rows in the layouts of MAT."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from marl_llm import Split, derive_seed, generate_problem
from marl_llm.problems import Row, decode_cell, image_key
from marl_llm.tools import Document
from marl_llm_envs.common.answer_rows import text_answers
from marl_llm_envs.common.question_rows import text_field
from marl_llm_envs.tool_use.questions import generate_fact_question
from marl_llm_envs.visual_arft.actions import DAMAGE_NAMES, Action, read_action


class Damage(NamedTuple):
    """A kind of generated damage."""

    apply: Callable[[Image.Image], Image.Image]
    repair: str  # Python that undoes it on the picture `i`
    looks: str  # for a scripted thought


DAMAGES = {
    "rotation90": Damage(lambda image: image.rotate(90), "i.rotate(270)", "vertical"),
    "rotation180": Damage(lambda image: image.rotate(180), "i.rotate(180)", "upside down"),
    "dark": Damage(lambda image: image.point(lambda v: v // 255), "ImageOps.autocontrast(i)", "black"),
    "overexposure": Damage(
        lambda image: image.point(lambda v: 254 + v // 255), "ImageOps.autocontrast(i)", "blank"
    ),
}
_BOX = re.compile(r"\[(\d+), *(\d+), *(\d+), *(\d+)\]")
_SIDE = 256


@dataclass(frozen=True)
class Task:
    """A question about a picture. Pictures are anything that `load_image` takes."""

    picture: Any
    question: str
    answers: tuple[str, ...] = ()
    damage: frozenset[str] | None = None  # None in a search task
    clean: Any = None  # what a repair should give
    box: tuple[int, ...] = ()  # the part of `clean` that counts, in thousandths
    queries: tuple[str, ...] = ()  # the searches that lead to the answer, if they are known
    documents: tuple[Document, ...] = ()
    step: Action | None = None  # what was written, if the row is one step of a solution


def coding_task(seed: int, split: Split, damages: Sequence[frozenset[str]]) -> Task:
    """Returns a made-up word, drawn and then damaged in one of the ways of `damages`."""

    def word(rng: random.Random) -> str:
        return "".join(rng.choice("bdfghklmnprst") + rng.choice("aeiou") for _ in range(3))

    answer = generate_problem(word, seed, split, advice="")
    damage = damages[seed % len(damages)]
    picture = clean = _drawn(answer, random.Random(derive_seed("drawing", answer)))
    for name in sorted(damage - {"none"}):
        picture = DAMAGES[name].apply(picture)
    return Task(picture, "What word is written?", (answer,), damage, clean)


def search_task(seed: int, split: Split, hops: int) -> Task:
    """Returns a question that is `hops` searches away from the name in its picture."""
    question = generate_fact_question(seed, split, hops, paths=1, distractors=2)
    start, _, name = question.text.removesuffix("?").rpartition(" ")
    return Task(
        _drawn(name, random.Random(derive_seed("drawing", split, seed))),
        f"{start} the person who is named in the picture?",
        (question.answer,),
        queries=question.support,
        documents=question.documents,
    )


def read_damage(names: Any) -> frozenset[str]:
    """Reads a list of kinds of damage, or one text such as `rotation90+dark`."""
    names = decode_cell(names)
    damage = frozenset(names.split("+") if isinstance(names, str) else names)
    if not damage or not damage <= set(DAMAGE_NAMES):
        raise ValueError(f"the damage {names!r:.80} must be among {', '.join(DAMAGE_NAMES)}.")
    return damage


def parse_task(row: Row) -> Task:
    """Reads a training or test row of MAT-Coding or MAT-Search, for `load_problems(parse=...)`."""
    question = text_field(row, ("question", "problem"))
    if row.get("solution"):
        step = read_action(str(row["solution"]))
        if not step.kind:
            raise ValueError("'solution' must hold a <problem>, <code>, <search> or <answer>.")
        asked = f"{question}\n{row.get('context') or ''}".strip()
        damage = frozenset[str]() if row.get("type") else None
        return Task(_picture(row, "image_path"), asked, (step.text,), damage, step=step)
    answers = tuple(text_answers(row, literal=True))
    if not row.get("ori_image_path"):
        return Task(_picture(row, "image_path"), question, answers)
    damage, clean = read_damage(row["type"]), _picture(row, "ori_image_path")
    if "crop" not in damage:
        return Task(_picture(row, "processed_image_path"), question, answers, damage, clean)
    box = _BOX.search(question)
    if not box:
        raise ValueError("the question of a 'crop' row must give a box, as in [366, 723, 506, 851].")
    return Task(clean, question, answers, damage, clean, tuple(map(int, box.groups())))


def task_content(task: Task) -> str:
    """Returns what decides a row's split: its picture, so that no picture is in two of them."""
    return image_key(task.clean or task.picture)


def _picture(row: Row, name: str) -> Any:
    pictures = row.images(name)
    if len(pictures) != 1:
        raise ValueError(f"'{name}' must name one picture.")
    return pictures[0]


def _drawn(text: str, rng: random.Random) -> Image.Image:
    """Black on white with no grey, so that a repair can give back the very same pixels."""
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen = ImageDraw.Draw(image)
    pen.fontmode = "1"
    place = _SIDE // 2 + rng.randint(-10, 10), _SIDE // 2 + rng.randint(-50, 50)
    pen.text(place, text, "black", ImageFont.load_default(rng.randint(40, 50)), anchor="mm")
    return image
