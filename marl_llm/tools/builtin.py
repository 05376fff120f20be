"""The tools that come with marl-llm: Python in the sandbox, and BM25 search."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from marl_llm.env.splits import SPLITS
from marl_llm.grading.code.extract import python_block
from marl_llm.problems import load_problems, load_text_problems
from marl_llm.sandbox.run import Limits, run_python
from marl_llm.tools.tool import Tool, ToolError
from marl_llm.utils.importing import require

_TEXT_SUFFIXES = (".txt", ".md")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


class Document(NamedTuple):
    """A text that the search tool can find.

    Args:
        title: shown with each hit. A query that equals it finds this document first.
        text: the content.
    """

    title: str
    text: str


def python(name: str = "python", seconds: float = 5.0, characters: int = 2000) -> Tool:
    """Returns a tool that runs a whole Python program in the sandbox, and gives what it prints.

    Args:
        name: the tool's name, which is also its tag.
        seconds: the CPU time limit of a program. Waiting for a free core does not count.
        characters: the length at which the output is cut off.
    """
    limits = Limits(seconds=seconds)

    def run(code: str) -> str:
        """Runs Python and gives what it prints."""
        if "```" in code:
            code = python_block(code) or code
        result = run_python(code, limits=limits)
        if not result.ok:
            raise ToolError(f"{result.stdout[-characters // 2 :]}{result.failure}")
        return result.stdout.strip()

    return Tool(run, name=name, seconds=None, characters=characters)


def search(documents: Sequence[Document] | None = None, hits: int = 3, snippet: int = 300) -> Tool:
    """Returns a tool named `search` that ranks documents with BM25.

    Args:
        documents: the collection. Without one, each `Toolbox.run` brings its own, as `documents=`.
        hits: the most documents that a search returns.
        snippet: the characters that it returns of each.

    Raises:
        InputError: the extra `search` is not installed.
    """
    require("bm25s", "search")
    shared = SearchIndex(documents) if documents else None

    def search(query: str, documents: Sequence[Document]) -> str:
        """Finds documents."""
        if shared is None and not documents:
            return "Nothing."
        best = (shared or _small_index(tuple(documents))).best(query, hits)
        lines = [f"[{title}] {' '.join(text.split())[:snippet]}" for title, text in best]
        return "\n".join(lines) or "Nothing."

    return Tool(search, characters=hits * (snippet + 300), context={"documents": ()})


class SearchIndex:
    """A BM25 index over the titles and texts of some documents."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self._documents = documents
        self._bm25 = require("bm25s", "search").BM25()
        self._titled = {_words(title): number for number, (title, _) in enumerate(documents)}
        # The "?" is a word that no query has, so that no document is empty.
        corpus = [[*_words(f"{title} {text}"), "?"] for title, text in documents]
        self._bm25.index(corpus, show_progress=False)

    def best(self, query: str, count: int) -> list[Document]:
        """Returns the best matches, ties in order. A title that equals the query comes first."""
        words = _words(query)
        if not words:
            return []
        scores = self._bm25.get_scores(list(words))
        if words in self._titled:
            scores[self._titled[words]] = scores.max() + 1
        ranked = (-scores).argsort(kind="stable")[:count]
        return [self._documents[number] for number in ranked if scores[number] > 0]


_small_index = functools.lru_cache(maxsize=512)(SearchIndex)


def load_documents(source: str | Path | Mapping[str, Any]) -> list[Document]:
    """Reads a collection of documents for `search`.

    Args:
        source: a table with `text` and perhaps `title`, or a `.txt` or `.md` file or a folder of
            them, in which each paragraph is a document.
    """
    path = Path(str(source.get("path", "")) if isinstance(source, Mapping) else source).expanduser()
    if path.is_dir() or path.suffix.lower() in _TEXT_SUFFIXES:
        documents = load_text_problems(source, paragraphs, suffixes=_TEXT_SUFFIXES)
    else:
        documents = load_problems(source, parse=_document)
    return sorted({document for split in SPLITS for document in documents.split(split)})


def paragraphs(text: str) -> list[Document]:
    """Returns each paragraph as a document, with its first six words as the title.

    Args:
        text: paragraphs with blank lines between them.
    """
    parts = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text)]
    return [Document(_first_words(part), part) for part in parts if part]


def _document(row: Mapping[str, Any]) -> Document:
    text = row.get("contents", row.get("content")) or row["text"]
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"'text' must be text that is not empty, not {text!r:.60}.")
    return Document(title_of(row.get("title") or _first_words(text)), text.strip())


def title_of(text: object) -> str:
    """Returns `text` as a title: on one line, and at most 200 characters long."""
    return " ".join(str(text).split())[:200]


def _first_words(text: str) -> str:
    return " ".join(text.split()[:6])


def _words(text: str) -> tuple[str, ...]:
    """Splits text into words. In Chinese and Japanese, each character counts as one."""
    return tuple(_WORD.findall(text.casefold()))
