"""Reads the rows of a JSON Lines, JSON, CSV or Parquet file, each with its place in the file."""

import contextlib
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from marl_llm.errors import InputError
from marl_llm.problems.fields import fold
from marl_llm.problems.sources import Place, ReadOptions
from marl_llm.problems.tables import table_rows
from marl_llm.problems.text import MAX_ROWS, LineError, decode, read_bytes, too_large, too_many_rows

Placed = tuple[Place, Any]
_WRAPPERS = ("data", "problems", "rows", "examples", "items", "questions")
_WRAPPED_ARRAY = re.compile(rf'"(?:{"|".join(_WRAPPERS)})"\s*:\s*(?=\[\s*\{{)', re.IGNORECASE)
_LARGEST_OBJECT = 16 * 2**20  # characters of a JSON file's first object, unless it wraps the rows
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def file_rows(path: Path, max_bytes: int, options: ReadOptions) -> Iterator[Placed]:
    """Returns a file's rows with their places. Its content and its suffix decide the format."""
    data = read_bytes(path, max_bytes)
    if data.startswith(b"PAR1"):
        options.require_only(("ignore",), path, "Parquet")
        return _parquet_rows(data, path, max_bytes)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        raise InputError(f"{path} is not a Parquet file. If it is a Git LFS pointer, run 'git lfs pull'.")
    text = decode(data, path, options.encoding)
    del data  # as large as the text
    is_lines = suffix in (".jsonl", ".ndjson")
    is_table = suffix in (".csv", ".tsv") or options.delimiter
    looks_like_json = text.startswith(("{", "["), _skip_space(text, 0)) and not is_table
    if is_lines or suffix == ".json" or looks_like_json:
        options.require_only(("encoding", "ignore"), path, "JSON")
        if _has_too_many_rows(text, is_lines):
            raise too_many_rows(path)
        # In JSON Lines a lone line is a row, even with a list under 'examples'.
        return _json_values(text) if is_lines else _json_rows(text, path, max_bytes)
    if is_table or suffix in (".tab", ".txt"):
        return table_rows(text, path, options)
    raise InputError(f"Cannot tell the format of {path}. Name it .jsonl, .json, .csv, .tsv or .parquet.")


def _has_too_many_rows(text: str, is_lines: bool) -> bool:
    """Counts rows without keeping them, since as objects they take ten times the memory."""
    if text.count("{") + text.count("[") <= MAX_ROWS:
        return False
    if is_lines and text.count("\n{") > MAX_ROWS:
        return True
    wrapped = None if is_lines else _wrapped_array(text)
    # A wrapper goes on after its array, and real damage is reported when the rows are read.
    with contextlib.suppress(LineError):
        if is_lines or wrapped or not _begins_with_large_object(text):
            return any(islice(_json_values(text, wrapped or 0), MAX_ROWS, None))
    return False


def _wrapped_array(text: str) -> int | None:
    """Where the rows begin in a text such as `{"data": [{...}]}`."""
    is_object = text.startswith("{", _skip_space(text, 0))
    match = _WRAPPED_ARRAY.search(text) if is_object else None
    return match.end() if match else None


def _begins_with_large_object(text: str) -> bool:
    start = _skip_space(text, 0)
    if len(text) <= _LARGEST_OBJECT or not text.startswith("{", start):
        return False
    try:
        _DECODER.raw_decode(text[:_LARGEST_OBJECT], start)
    except (ValueError, RecursionError):
        return True
    return False


def _json_rows(text: str, path: Path, max_bytes: int) -> Iterator[Placed]:
    if not _wrapped_array(text) and _begins_with_large_object(text):
        raise InputError(
            f"{path}: its first JSON object does not end within {_LARGEST_OBJECT >> 20} MiB, and has no "
            "list of rows under 'data'. Save the rows as an array, or as JSON Lines named .jsonl."
        )
    values = _json_values(text)
    first = list(islice(values, 2))
    if len(first) == 1:
        _, only_value = first[0]
        if rows := _wrapped_rows(only_value):
            rows = _squad_questions(rows, path, max_bytes) or rows
            return ((Place("item", number), row) for number, row in enumerate(rows, 1))
    return chain(first, values)


def _squad_questions(articles: list[Any], path: Path, max_bytes: int) -> list[dict[str, Any]]:
    """A row for each question in SQuAD's layout, with its paragraph. Empty for any other layout."""
    try:
        rows = [
            {"title": article.get("title"), "context": paragraph["context"], **asked}
            for article in articles
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
        size = sum(len(row["context"]) for row in rows)
    except (KeyError, TypeError, AttributeError):
        return []
    if size > max_bytes:  # each question repeats its paragraph
        raise too_large(path, max_bytes)
    return rows


def _wrapped_rows(value: object) -> list[Any]:
    """The rows of an object such as `{"data": [{...}]}`. Empty for any other value."""
    if isinstance(value, dict):
        for key, rows in value.items():
            holds_rows = isinstance(rows, list) and rows and isinstance(rows[0], dict)
            if holds_rows and fold(key) in _WRAPPERS:
                return rows
    return []


def _json_values(text: str, start: int = 0) -> Iterator[Placed]:
    """Walks values that follow each other, or the items of an array, so that each has a line."""
    at = _skip_space(text, start)
    in_array = text.startswith("[", at)
    if in_array:
        at = _skip_space(text, at + 1)
    line = 1
    counted = number = 0
    while at < len(text) and not (in_array and text[at] == "]"):
        line += text.count("\n", counted, at)
        counted = at
        number += 1
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            reason = f"{error.msg}: line {error.lineno}, column {error.colno}"
            raise LineError(line, f"not valid JSON ({reason}).") from error
        except (RecursionError, ValueError) as error:
            raise LineError(line, "this JSON is nested too deeply or holds too long a number.") from error
        yield Place("item", number, line) if in_array else Place("line", line), value
        at = _skip_space(text, at)
        if text.startswith(",", at):
            at = _skip_space(text, at + 1)
    if in_array and text[at:].strip() != "]":
        raise LineError(text.count("\n", 0, at) + 1, "the JSON array must end with ']', and end the file.")


def _skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _parquet_rows(data: bytes, path: Path, max_bytes: int) -> Iterator[Placed]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = size = 0
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if file.metadata.num_rows > MAX_ROWS:
            raise too_many_rows(path)
        for batch in file.iter_batches(batch_size=64):
            size += batch.nbytes
            if size > max_bytes:
                raise too_large(path, max_bytes)
            for row in batch.to_pylist():
                number += 1
                yield Place("row", number), row
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error
