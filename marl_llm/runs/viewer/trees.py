"""Puts rollout rows back together as trees, which the page draws and `outline` prints.

A reply carries every column of its row that does not belong to its prompt, so a new column reaches both.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, TypedDict

from marl_llm.env.payoffs import leaders
from marl_llm.runs.best import measure_text
from marl_llm.runs.reading import RunRecords
from marl_llm.runs.rollouts import SCHEMA, Row, read_rows
from marl_llm.runs.viewer.selection import (
    FAILURE,
    SUCCESS,
    Key,
    Selection,
    in_order,
    outcome_of,
    score_in,
    tally,
)

_UNREAD = ("split", "problem_id", "choices", "format", "prompt_ids", "reply_ids", "logprobs", "own_last")
_OF_PROMPT = ("turn", "agent", "role", "policy", "prompt", "pictures", "board", "lookahead")
_OF_PLACE = ("step", "episode", "seed", "parent_decision", "parent_candidate")
_NUMBERS = {"team": "team_reward", "local": "local_reward", "advantage": "advantage"}
Line = tuple[str, str]  # a text, and its Rich style


class EpisodeTree(TypedDict):
    """One episode as plain data: its address, its outcome, and its prompts with their replies."""

    source: str
    step: int
    episode: int
    seed: str  # JavaScript would round a number above 2**53
    outcomes: dict[str, int]  # how many trajectories had each
    score: str | None  # their mean of the run's measure, as in "f1 0.431", unless that is success
    nodes: list[Row]  # prompts with their `replies`, the root first; `next` is an index in this


def read_trees(run: RunRecords, selection: Selection) -> Iterator[EpisodeTree]:
    """Yields the selected episodes in order. A file is read once, when it is first needed."""
    columns = [name for name in SCHEMA.names if name not in _UNREAD]
    keys = selection.keys
    files = {source: run.files(source) for source in {key.source for key in keys}}
    unread: dict[tuple[str, int], list[int]] = {}
    for source, step, episode in keys:
        unread.setdefault((source, step), []).append(episode)
    rows: dict[Key, list[Row]] = {}
    for key in keys:
        episodes = unread.pop((key.source, key.step), None)
        path = files[key.source].get(key.step)
        if episodes and path:
            for row in read_rows([path], columns, {"episode": episodes}).to_pylist():
                rows.setdefault(key._replace(episode=row["episode"]), []).append(row)
        if key in rows:
            yield _tree(key, rows.pop(key), selection)


def in_run_order(tree: EpisodeTree) -> tuple[bool, str, int, int]:
    return tree["source"].startswith("test"), tree["source"], tree["step"], tree["episode"]


def _tree(key: Key, rows: list[Row], selection: Selection) -> EpisodeTree:
    # Keyed by parent, so that the openings of K independent trajectories become one prompt.
    nodes: dict[tuple[int | None, int | None], Row] = {}
    for row in _without_replaced_lookahead(rows):
        parent = _parent(row)
        if parent not in nodes:
            nodes[parent] = {name: row[name] for name in _OF_PROMPT} | {"replies": []}
        nodes[parent]["replies"].append(_reply(row, selection))

    index_after = {parent: index for index, parent in enumerate(nodes)}
    replies = [reply for node in nodes.values() for reply in node["replies"]]
    for reply in replies:
        reply["next"] = index_after.get((reply["decision"], reply["candidate"]))
    outcomes = Counter(reply["outcome"] for reply in replies if reply["last"])
    scores = [score for row in rows if (score := _score(row, selection)) is not None]
    return EpisodeTree(
        source=key.source,
        step=key.step,
        episode=key.episode,
        seed=str(rows[0]["seed"]),
        outcomes=in_order(outcomes),
        score=measure_text(selection.measure, fmean(scores)) if selection.measure and scores else None,
        nodes=list(nodes.values()),
    )


def _parent(row: Row) -> tuple[int | None, int | None]:
    return row["parent_decision"], row["parent_candidate"]


def _score(row: Row, selection: Selection) -> float | None:
    """Returns the score of the trajectory that ends at `row`, if one does."""
    is_scored = row["last"] and row["ending"] != "unscored"
    return score_in(row["measures"], selection.measure) if is_scored else None


def _reply(row: Row, selection: Selection) -> Row:
    """The part of a row that describes its reply, with its events and its ending in words."""
    reply = {name: value for name, value in row.items() if name not in _OF_PROMPT + _OF_PLACE}
    info = reply.pop("info")
    del reply["measures"]
    score = _score(row, selection)
    reply["score"] = None if score is None else measure_text(str(selection.measure), score)
    reply["outcome"] = reply["payoffs"] = None
    if row["last"]:
        reply["outcome"] = outcome_of(row["success"], row["ending"], row["payoffs"], selection.game)
        reply["payoffs"] = _payoffs(row["payoffs"], info, row["agent"])
    reply["tasks"] = _tasks(reply.pop("events") or ())
    return {name: _finite(value) for name, value in reply.items()}


def _without_replaced_lookahead(rows: list[Row]) -> Iterator[Row]:
    """Leaves out the lookahead after a reply from which play then went on with new replies."""
    continued = {_parent(row) for row in rows if not row["lookahead"]}
    dropped = set()
    for row in rows:  # parents come first
        parent = _parent(row)
        if row["lookahead"] and (parent in continued or parent in dropped):
            dropped.add((row["decision"], row["candidate"]))
        else:
            yield row


def _tasks(events: Sequence[Row]) -> list[Row]:
    """Each call or delegation that a reply's events touch, as they leave it."""
    tasks: dict[str, Row] = {}
    for event in events:
        if not event["task"]:
            continue
        task = tasks.setdefault(event["task"], {"asked": "", "output": ""})
        task |= {name: event[name] for name in ("kind", "agent", "executor", "state")}
        task["asked" if event["state"] == "created" else "output"] += event["text"]
    return list(tasks.values())


def _payoffs(payoffs: str | None, info: str | None, agent: str) -> str | None:
    """Describes the end of a game, after a last reply of `agent` with this `info`."""
    if not payoffs:
        return None
    by_agent = json.loads(payoffs)
    best = leaders(by_agent)
    result = f"{best[0]} wins" if len(best) == 1 else f"{' and '.join(best)} draw"
    forfeit = f", {agent} forfeits" if json.loads(info or "{}").get("forfeit") else ""
    listed = ", ".join(f"{name} {payoff:+g}" for name, payoff in by_agent.items())
    return f"{result}{forfeit}: {listed}"


def _finite(value: Any) -> Any:
    """Turns infinity and NaN into text, since JSON has no such numbers."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def outline(tree: EpisodeTree, role: str | None = None, prompts: bool = True) -> Iterator[Line]:
    """Yields an episode's lines. The branch taken runs down the margin, and the others are indented."""

    def branch(index: int | None, indent: str, last_board: str | None) -> Iterator[Line]:
        while index is not None:
            node = tree["nodes"][index]
            is_shown = role in (None, node["role"])
            if is_shown:
                yield from _prompt_lines(node, indent, last_board, prompts)
                last_board = node["board"]
            continued = [reply for reply in node["replies"] if reply["chosen"]] or node["replies"]
            taken = continued[0] if len(continued) == 1 else None
            for number, reply in enumerate(node["replies"]):
                if is_shown:
                    yield from _reply_lines(number, reply, node, indent)
                if reply["last"]:
                    yield from _ending_lines(reply, indent)
                if reply is not taken:
                    yield from branch(reply["next"], indent + "      ", last_board)
            index = taken["next"] if taken else None

    step = "" if tree["source"].startswith("test") else f", step {tree['step']}"
    title = f"{tree['source']}{step}, episode {tree['episode']}, seed {tree['seed']}"
    yield _one_line(f"== {title}: {tree['score'] or _outcomes(tree['outcomes'])} =="), "bold"
    yield from branch(0, "", None)


def _prompt_lines(node: Row, indent: str, last_board: str | None, prompts: bool) -> Iterator[Line]:
    faint = "dim" if node["lookahead"] else ""
    yield indent + _heading(node), faint or "bold cyan"
    if node["board"] != last_board:
        yield from _block(indent, "board", node["board"], faint)
    elif last_board is not None:
        yield f"{indent}   board unchanged", "dim"
    if prompts:
        yield from _block(indent, "prompt", node["prompt"], "dim")


def _reply_lines(number: int, reply: Row, node: Row, indent: str) -> Iterator[Line]:
    faint = "dim" if node["lookahead"] else ""
    mark = "->" if reply["chosen"] else "  "
    yield f"{indent}{mark} reply {number}{_facts(reply, node)}", faint or "bold"
    yield from _said(indent, reply, faint)


def _ending_lines(reply: Row, indent: str) -> Iterator[Line]:
    colour = {SUCCESS: "green", FAILURE: "red"}.get(reply["score"] or reply["outcome"], "")
    yield _one_line(f"{indent}   {reply['score'] or reply['outcome']} ({reply['ending']})"), colour
    if reply["payoffs"]:
        yield _one_line(f"{indent}   {reply['payoffs']}"), "bold"
    yield from _block(indent, "final board", reply["final_board"], "")


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _outcomes(counts: Mapping[str, int]) -> str:
    if (trajectories := sum(counts.values())) == 1:
        return next(iter(counts))
    if counts.keys() <= {SUCCESS, FAILURE}:
        return f"{counts.get(SUCCESS, 0)} of {trajectories} trajectories succeed"
    return tally(counts)


def _heading(node: Row) -> str:
    who = node["agent"] if node["agent"] == node["role"] else f"{node['agent']} ({node['role']})"
    prefix = "lookahead, " if node["lookahead"] else ""
    return _one_line(f"{prefix}turn {node['turn']}: {who}")


def _facts(reply: Row, node: Row) -> str:
    facts = []
    for label, column in _NUMBERS.items():
        if reply[column] is not None:
            facts.append(f"{label} {float(reply[column]):.3g}")
    if reply["team_reward"] is None and not node["lookahead"]:
        facts.append("not scored")
    if reply["stop_reason"] == "length":
        facts.append("cut off")
    return f": {', '.join(facts)}" if facts else ""


def _said(indent: str, reply: Row, style: str) -> Iterator[Line]:
    for span in reply["spans"] or [{"source": "sampled", "text": reply["reply"]}]:
        if span["source"] == "sampled":
            yield from _quoted(indent + "   ", span["text"], style)
        elif span["text"]:
            yield from _block(indent + "   ", f"{span['source']}, not sampled", span["text"], "dim")
    for task in reply["tasks"]:
        verb = "calls" if task["kind"] == "call" else "delegates to"
        label = _one_line(f"{task['agent']} {verb} {task['executor']}: {task['state']}")
        exchange = "\n".join(text for text in (task["asked"], task["output"]) if text)
        yield from _block(indent, label, exchange, "dim")


def _block(indent: str, label: str, text: str | None, style: str) -> Iterator[Line]:
    if text is not None:
        yield f"{indent}   {label}", "dim"
        yield from _quoted(indent + "   ", text.removesuffix("\n"), style)


def _quoted(indent: str, text: str, style: str) -> Iterator[Line]:
    """Puts each line behind a bar, so that no text can pass for a line of ours."""
    return ((f"{indent}| {line}", style) for line in re.split("[\n\u2028\u2029]", text))
