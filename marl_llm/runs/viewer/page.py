"""The viewer as one HTML file that needs no other."""

import base64
import hashlib
import html
import io
import json
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from os import PathLike
from pathlib import Path
from string import Template
from typing import Any

from marl_llm.errors import InputError, TrainingError
from marl_llm.runs.best import measure_label
from marl_llm.runs.reading import RunRecords
from marl_llm.runs.viewer.selection import Selection, in_order
from marl_llm.runs.viewer.trees import EpisodeTree, in_run_order, read_trees
from marl_llm.types import Picture
from marl_llm.utils.files import write_atomically

Thumbnails = dict[str, str | None]  # data URLs by digest; None if the file is lost
_THUMBNAIL = 512  # pixels
_ASSETS = files("marl_llm.runs.viewer")
# The names of the `.js` files, in the order in which they run.
_SCRIPTS = "dom scrolling run outcomes boards map episode search filters totals list address view actions app"


@dataclass(frozen=True, repr=False)
class Page:
    """The episode viewer as a self-contained HTML page, which a notebook displays."""

    html: str
    summary: str  # what it holds, and what was left out

    @classmethod
    def of(
        cls, run: RunRecords, selection: Selection, role: str | None, megabytes: float, prompts: bool
    ) -> "Page":
        if not megabytes > 0:
            raise InputError(f"megabytes must be more than 0, not {megabytes}.")
        trees, pictures, size = _fitting(run, selection, megabytes * 1e6, prompts)
        summary = f"{len(trees):,} of {selection.matching:,} matching episodes."
        if len(trees) < selection.matching:
            bound = "limit" if len(trees) == len(selection.keys) else "megabytes"
            summary += f" For the others, choose steps or raise {bound}."
        config = run.config
        data = {
            "name": run.path.resolve().name,
            "about": [config.env.id, config.algorithm.name, config.model.name],
            "path": _as_argument(run.path),
            "scope": {name: list(map(str, values)) for name, values in selection.scope.items()},
            "success": selection.success,
            "measure": selection.measure and measure_label(selection.measure),
            "reports_success": selection.reports_success,
            "totals": selection.totals,
            "outcomes": list(in_order(selection.outcomes + selection.own_outcomes)),
            "episode_bytes": size // max(len(trees), 1),
            "role": role,
            "pictures": pictures,
            "episodes": sorted(trees, key=in_run_order),
        }
        script = "".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
        style = _asset("page.css")
        policy = (
            f"default-src 'none'; img-src data:; script-src '{_digest(script)}'; style-src '{_digest(style)}'"
        )
        template = Template(_asset("page.html"))
        page = template.substitute(policy=policy, style=style, data=_embedded(data), script=script)
        return cls(page, summary)

    def save(self, path: str | PathLike[str]) -> Path:
        """Writes the page, and returns its path.

        Args:
            path: the file to write, such as `episodes.html`.
        """
        target = Path(path).expanduser()
        try:
            if target.is_dir():
                raise InputError(f"{target} is a folder. Name a file, such as {target / 'episodes.html'}.")
            write_atomically(target, self.html.encode())
        except (OSError, TrainingError) as error:
            raise InputError(f"Cannot write {target}: {error.__cause__ or error}. Choose another.") from None
        return target

    def __repr__(self) -> str:
        return f"<episode viewer: {self.summary}>"

    def _repr_html_(self) -> str:
        """Puts the page in a frame, so that a notebook shares no styles, keys or rights with it."""
        return (
            '<iframe title="Episodes" sandbox="allow-scripts" style="width:100%;height:720px;border:0" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )


def _fitting(
    run: RunRecords, selection: Selection, budget: float, prompts: bool
) -> tuple[list[EpisodeTree], Thumbnails, int]:
    """Returns the first episodes that fit in `budget` bytes, their pictures, and their size."""
    trees = []
    pictures: Thumbnails = {}
    used = 0
    for tree in read_trees(run, selection):
        if not prompts:
            for node in tree["nodes"]:
                node |= {"prompt": "", "pictures": None}
        digests = {digest for node in tree["nodes"] for digest in node["pictures"] or ()}
        new = {digest: _thumbnail(run, digest) for digest in sorted(digests - pictures.keys())}
        size = len(_embedded(tree)) + sum(len(url or "") for url in new.values())
        if size > budget:
            continue
        if used + size > budget:
            break  # to go on and fill the room that is left would favour short episodes
        used += size
        trees.append(tree)
        pictures |= new
    return trees, pictures, used


def _thumbnail(run: RunRecords, digest: str) -> str | None:
    try:
        image = run.picture(digest)
    except InputError:
        return None
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return Picture(digest, buffer.getvalue()).url


def _as_argument(path: Path) -> str:
    """The path for a command line. It is relative if possible, since others may get the page."""
    with suppress(ValueError):
        path = path.relative_to(Path.cwd())
    return f"./{path}" if str(path).startswith("-") else str(path)


def _embedded(data: Any) -> str:
    """ASCII JSON without a `<`, so that no text can close the script element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
