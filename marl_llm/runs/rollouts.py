"""Stores episodes as tables, with a row for each reply. `docs/rollouts.md` explains the columns."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from marl_llm.env.payoffs import payoffs_of
from marl_llm.env.pictures import picture_of
from marl_llm.errors import InputError, suggest
from marl_llm.runs import migrate
from marl_llm.runs.folder import RunFolder
from marl_llm.types import Episode, Event, Picture, PictureToken, Span, Trajectory
from marl_llm.utils.files import write_atomically

log = logging.getLogger("marl_llm")
Row = dict[str, Any]
_PARQUET = ds.ParquetFileFormat(page_checksum_verification=True)
_PICTURE_FORMATS = ("png", "jpeg")
_COPY_OF = "copy_of"  # in the record of a test's name without a step
_SPAN = pa.struct({"source": pa.string(), "length": pa.int32(), "text": pa.string()})
_EVENT = pa.struct(
    {**dict.fromkeys(Event._fields, pa.string()), "names": pa.list_(pa.string()), "limit": pa.int32()}
)
SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        "split": pa.string(),
        "episode": pa.int32(),
        "seed": pa.int64(),
        "problem_id": pa.string(),
        "decision": pa.int32(),
        "candidate": pa.int32(),
        "parent_decision": pa.int32(),
        "parent_candidate": pa.int32(),
        "turn": pa.int32(),
        "agent": pa.string(),
        "role": pa.string(),
        "policy": pa.string(),
        "policy_version": pa.int32(),
        "prompt": pa.string(),
        "pictures": pa.list_(pa.string()),  # digests
        "choices": pa.list_(pa.string()),
        "format": pa.string(),
        "reply": pa.string(),
        "stop_reason": pa.string(),
        "team_reward": pa.float64(),
        "local_reward": pa.float64(),
        "advantage": pa.float64(),
        "chosen": pa.bool_(),
        "lookahead": pa.bool_(),
        "last": pa.bool_(),
        "own_last": pa.bool_(),  # null in a file that lacks the column
        "success": pa.bool_(),
        "ending": pa.string(),
        "payoffs": pa.string(),  # JSON
        "measures": pa.string(),  # JSON; null in a file that lacks the column
        "board": pa.string(),
        "final_board": pa.string(),
        "spans": pa.list_(_SPAN),
        "events": pa.list_(_EVENT),
        "info": pa.string(),  # JSON, since its keys and their types are the environment's
        "prompt_ids": pa.list_(pa.int32()),
        "reply_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
    }
)


def write_episodes(path: Path, episodes: Sequence[Episode], step: int) -> None:
    """Writes `episodes` to `path`, in a folder of a run, and their pictures to that run's own."""
    decisions = [decision for episode in episodes for decision in episode.decisions]
    run = path.parent.parent
    for picture in {picture for decision in decisions for picture in decision.pictures}:
        if not _picture_file(run, picture.digest):
            write_atomically(run / "pictures" / f"{picture.digest}.{picture.format}", picture.data)
    rows = [
        {"step": step, "episode": number, **row}
        for number, episode in enumerate(episodes)
        for row in _rows(episode)
    ]
    table = pa.Table.from_pylist(rows, SCHEMA)
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, compression="zstd", write_page_checksum=True)
    write_atomically(path, buffer.getvalue().to_pybytes())


def read_rows(
    paths: Iterable[Path], columns: Sequence[str] | None, wanted: Mapping[str, list[Any] | None]
) -> pa.Table:
    """Returns the rows whose value in each column of `wanted` is listed there. None admits any."""
    if isinstance(columns, str):
        columns = [columns]
    names = SCHEMA.names if columns is None else list(columns)
    for name in names:
        if name not in SCHEMA.names:
            raise InputError(f"Rollouts have no column '{name}'. {suggest(name, SCHEMA.names)}")
    matches = ds.scalar(True)
    for column, values in wanted.items():
        if values is not None:
            matches &= ds.field(column).isin(values) if values else ds.scalar(False)
    tables = [SCHEMA.empty_table().select(names)]
    for path in paths:
        try:
            tables.append(ds.dataset(str(path), SCHEMA, _PARQUET).to_table(names, matches))
            tables[-1].validate(full=True)
        except FileNotFoundError:
            pass  # a resume has just dropped this step
        except (OSError, ValueError, pa.ArrowException) as error:
            reason = " ".join(str(error).rpartition("': ")[2].split()).rstrip(".")
            raise InputError(f"{path} is damaged or not ours ({reason}). Restore or remove it.") from None
    return pa.concat_tables(tables)


def paths_through(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Yields one episode's rows from its start to each reply that nothing follows."""
    by_place = {(row["decision"], row["candidate"]): row for row in rows}
    parents = {(row["parent_decision"], row["parent_candidate"]) for row in rows}
    for place, row in by_place.items():
        if place in parents:
            continue
        path = [row]
        # The length bounds the walk through a damaged file, whose parents may form a circle.
        while len(path) < len(rows) and path[-1]["parent_decision"] is not None:
            path.append(by_place[path[-1]["parent_decision"], path[-1]["parent_candidate"]])
        yield path[::-1]


def read_first_prompts(paths: Iterable[Path]) -> Iterator[str]:
    """Yields the prompts that episodes began with. A damaged file is passed over."""
    for path in paths:
        try:
            yield from read_rows([path], ["prompt"], {"decision": [0]})["prompt"].to_pylist()
        except InputError as error:
            log.warning("%s Meanwhile its prompts do not count as trained on.", error)


def _rows(episode: Episode) -> Iterator[dict[str, Any]]:
    places = {
        candidate: (number, index)
        for number, decision in enumerate(episode.decisions)
        for index, candidate in enumerate(decision.candidates)
    }
    # By decision and by candidate, the first trajectory that goes through it.
    through: dict[object, Trajectory] = {
        part: trajectory
        for trajectory in reversed(episode.trajectories)
        for move in trajectory.moves
        for part in move
    }
    own_ends = {play.moves[-1].candidate: play for play in episode.own_plays() if play.moves}
    for number, decision in enumerate(episode.decisions):
        parent = places[decision.parent] if decision.parent else (None, None)
        prompt_ids: Sequence[int] = decision.prompt_ids
        if decision.pictures:
            prompt_ids = PictureToken.plain(prompt_ids)
        for index, candidate in enumerate(decision.candidates):
            completion = candidate.completion
            reward = candidate.reward if decision in through else None  # lookahead has none
            advantage = candidate.advantage
            trajectory = own_ends.get(candidate) or through.get(candidate, episode.trajectories[0])
            last = candidate in through and trajectory.moves[-1].candidate is candidate
            ends_a_play = last or candidate in own_ends
            yield {
                "split": episode.split,
                "seed": episode.seed,
                "problem_id": episode.origin and _storable(episode.origin.id),
                "decision": number,
                "candidate": index,
                "parent_decision": parent[0],
                "parent_candidate": parent[1],
                "turn": decision.turn,
                "agent": decision.agent,
                "role": decision.role,
                "policy": decision.policy,
                "policy_version": completion.version,
                "prompt": decision.prompt,
                "pictures": [picture.digest for picture in decision.pictures] or None,
                "choices": decision.choices and list(map(_storable, decision.choices)),
                "format": decision.format and _storable(str(decision.format)),
                "reply": _storable(completion.text),
                "stop_reason": completion.stop_reason,
                "team_reward": reward and reward.team,
                "local_reward": reward and reward.local,
                "advantage": fmean(advantage) if isinstance(advantage, list) else advantage,
                "chosen": candidate in through,
                "lookahead": decision not in through,
                "last": last,
                "own_last": candidate in own_ends,
                "success": trajectory.success,
                "ending": trajectory.ending,
                "payoffs": _payoffs(trajectory) if ends_a_play else None,
                "measures": json.dumps(trajectory.measures(trajectory.rewards)) if ends_a_play else None,
                "board": _storable(decision.board),
                "final_board": _storable(trajectory.board) if last else None,
                "spans": list(map(_record, completion.spans)) or None,
                "events": list(map(_record, candidate.events)) or None,
                "info": json.dumps(candidate.info),
                "prompt_ids": prompt_ids,
                "reply_ids": completion.token_ids,
                "logprobs": completion.logprobs,
            }


def _payoffs(trajectory: Trajectory) -> str | None:
    """Returns each agent's team reward for the episode as JSON, unless all are the same."""
    payoffs = payoffs_of(trajectory)
    return json.dumps(payoffs) if len(set(payoffs.values())) > 1 else None


def _record(parts: Span | Event) -> dict[str, Any]:
    record = parts._asdict()
    texts = {name: _storable(part) for name, part in record.items() if isinstance(part, str)}
    return record | texts


def _storable(text: str | None) -> str | None:
    """Escapes the lone surrogates that an environment's text may hold, which Parquet refuses."""
    return text and text.encode(errors="backslashreplace").decode()


def read_picture(run: Path, digest: str) -> Picture:
    """Returns a stored picture. Raises InputError if it is missing or damaged."""
    path = _picture_file(run, digest)
    if not path:
        raise InputError(f"{run / 'pictures'} has no picture {digest!r:.60}.")
    return picture_of(path)


def _picture_file(run: Path, digest: str) -> Path | None:
    if not re.fullmatch("[0-9a-f]{32}", str(digest)):
        return None
    paths = (run / "pictures" / f"{digest}.{suffix}" for suffix in _PICTURE_FORMATS)
    return next(filter(Path.is_file, paths), None)


def save_test(folder: RunFolder, name: str, episodes: Sequence[Episode], record: Row) -> Path:
    """Writes a test's `episodes`, and its `record` as JSON beside them. Returns the first path."""
    path = folder.evaluation(name)
    write_episodes(path, episodes, step=0)
    _write_record(path, record)
    return path


def copy_as_latest(folder: RunFolder, name: str, name_at: Callable[[int | None], str]) -> None:
    """Copies the saved test `name` to its name without a step. `name_at` gives its name for any step."""
    saved, latest = folder.evaluation(name), folder.evaluation(name_at(None))
    replaced = _read_record(latest)
    step = migrate.step_of_only_copy(replaced)
    if step is not None and latest.exists() and not folder.evaluation(name_at(step)).exists():
        _copy_test(latest, folder.evaluation(name_at(step)), replaced)
    _copy_test(saved, latest, _read_record(saved) | {_COPY_OF: name})


def read_test(folder: RunFolder, name: str) -> Row:
    """Returns the record of the saved test `name`; nothing if there is none."""
    return _read_record(folder.evaluation(name))


def saved_tests(folder: RunFolder, distinct: bool) -> list[str]:
    """Returns the names of a run's saved tests. If `distinct`, each has only its shortest name."""
    paths = sorted((folder.path / "evals").glob("test-*.parquet"))
    copied = {_read_record(path).get(_COPY_OF) for path in paths} if distinct else set()
    return sorted(path.stem for path in paths if path.stem not in copied)


def _copy_test(source: Path, target: Path, record: Row) -> None:
    write_atomically(target, source.read_bytes())
    _write_record(target, record)


def _write_record(path: Path, record: Row) -> None:
    write_atomically(path.with_suffix(".json"), json.dumps(record, indent=2, default=str).encode())


def _read_record(path: Path) -> Row:
    """Returns a test's record, or none if it is damaged: the episodes can be read without it."""
    try:
        return dict(json.loads(path.with_suffix(".json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
