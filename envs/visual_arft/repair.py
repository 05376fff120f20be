"""Runs an agent's program on a picture, in the sandbox."""

import io

from PIL import Image

from marl_llm import InputError, load_image
from marl_llm.grading import Limits, run_python
from marl_llm.tools import ToolError

_NAMES = ("in.png", "out.png")
_MAT_NAMES = ("path_to_input_image.jpg", "path_to_output_image.jpg")
_LIMITS = Limits(seconds=10, disk_mb=128, memory_mb=2048)
_MOST_GROWTH = 16  # times the pixels; a model's cost may follow a picture's size


def repaired(picture: Image.Image, program: str) -> Image.Image:
    """Returns the picture that `program` makes of `picture`, or raises ToolError with the reason."""
    given, wanted = _MAT_NAMES if _MAT_NAMES[0] in program else _NAMES
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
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
