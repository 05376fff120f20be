"""An agent's actions: their form in a reply, how a repair is run, and how accurate each was."""

import functools
import io
import re
import threading
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from marl_llm import InputError, is_cut_off, load_image, untimed, without_thinking
from marl_llm.grading import Limits, python_block, run_python
from marl_llm.tools import ToolError

KINDS = ("problem", "code", "search", "answer")
DAMAGE_NAMES = ("rotation90", "rotation180", "dark", "overexposure", "blur", "noise", "crop", "none")
_ACTION = re.compile(rf"<({'|'.join(KINDS)})>(.*?)</\1>", re.DOTALL)
_WHOLE = re.compile(rf"<think>.*?</think>\s*<({'|'.join(KINDS)})>.*?</\1>", re.DOTALL)
_SET = re.compile(r"\{\s*'[^']+'\s*(,\s*'[^']+'\s*)*\}")


class Action(NamedTuple):
    """What a reply does."""

    kind: str  # empty if it has no action in tags
    text: str  # within the tags, or else the whole reply
    well_formed: bool = False
    alone: bool = True  # no other action's tag appears

    @property
    def names(self) -> frozenset[str]:
        """The kinds of damage that a `<problem>` names."""
        return frozenset(re.findall(r"\w+", self.text))

    @property
    def program(self) -> str:
        """The Python of a `<code>`, with or without a fence."""
        return (python_block(self.text) if "```" in self.text else None) or self.text


def read_action(reply: str) -> Action:
    """Returns the first action of `reply` outside its thought."""
    said = without_thinking(reply)
    match = _ACTION.search(said)
    if not match:
        return Action("", "" if is_cut_off(reply) else said.strip())
    kind, text = match[1], match[2].strip()
    alone = not any(f"<{other}>" in reply for other in KINDS if other != kind)
    once = all(reply.count(f"<{tag}>") == 1 for tag in ("think", kind))
    fits = _WHOLE.fullmatch(reply.strip()) and (kind != "problem" or _SET.fullmatch(text))
    return Action(kind, text, bool(fits and once and alone), alone)


_COMPARED = (96, 96)  # pixels
_loading = threading.Lock()


def damage_accuracy(named: frozenset[str], true: frozenset[str]) -> float:
    """1 for the exact set, and 0.5 for only the rotation of a pair."""
    if named == true:
        return 1.0
    is_half = len(true) == 2 and len(named) == 1 and named < true
    return 0.5 if is_half and min(named).startswith("rotation") else 0.0


def repair_accuracy(result: Image.Image, before: Image.Image, clean: Image.Image) -> float:
    """Returns how far `result` has come towards `clean`. `before` and a blank picture earn 0."""
    wanted = _grey_levels(clean)

    def error(pixels: Any) -> float:
        return float(np.abs(pixels - wanted).mean())

    remaining = error(_grey_levels(result))
    baseline = min(error(_grey_levels(before)), error(np.median(wanted)))
    if baseline == 0:
        return float(remaining == 0)
    return max(0.0, 1 - remaining / baseline)


def _grey_levels(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("L").resize(_COMPARED), float)


def query_accuracy(query: str, written: str, embedder: str) -> float:
    """The cosine between two queries under the sentence model `embedder`; 0 if it is below 0.5."""
    import torch  # slow to import

    with untimed(), _loading, torch.no_grad():
        ours, theirs = _embedding(query, embedder), _embedding(written, embedder)
    cosine = round(torch.cosine_similarity(ours, theirs, dim=0).item(), 5)
    return cosine if cosine >= 0.5 else 0.0


def _embedding(text: str, embedder: str) -> Any:
    """Returns the mean of the model's last hidden states over `text`."""
    tokenizer, model = _embedder(embedder)
    inputs = tokenizer(text or " ", truncation=True, max_length=256, return_tensors="pt")
    hidden_states = model(**inputs)[0]
    return hidden_states[0].mean(0)


@functools.cache
def _embedder(name: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"env.args.embedder: cannot load '{name}': {reason}") from error


_NAMES = ("in.png", "out.png")
_MAT_NAMES = ("path_to_input_image.jpg", "path_to_output_image.jpg")
_LIMITS = Limits(seconds=10, disk_mb=128, memory_mb=2048)
_MOST_GROWTH = 16  # times the pixels; a model's cost may follow a picture's size


def repaired(picture: Image.Image, program: str) -> Image.Image:
    """Returns what `program` makes of `picture`, or raises ToolError with the reason."""
    given, wanted = _MAT_NAMES if _MAT_NAMES[0] in program else _NAMES
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    run = run_python(program, limits=_LIMITS, files={given: file.getvalue()}, outputs=[wanted])
    if not run.ok or wanted not in run.files:
        raise ToolError(run.failure or f"it saved no {wanted}")
    try:
        result = load_image(run.files[wanted])
    except InputError as error:
        raise ToolError(str(error)) from None
    too_large = result.width * result.height > _MOST_GROWTH * picture.width * picture.height
    if too_large or max(result.size) > 50 * min(result.size):
        raise ToolError(f"its picture of {result.width} x {result.height} pixels is too large or too thin")
    return result
