"""An episode as lines of text, each with a Rich style."""

import re
from collections.abc import Iterator, Mapping

from marl_llm.runs.rollouts import Row
from marl_llm.runs.viewer.selection import FAILURE, SUCCESS, tally
from marl_llm.runs.viewer.trees import EpisodeTree

Line = tuple[str, str]
_NUMBERS = {"team": "team_reward", "local": "local_reward", "advantage": "advantage"}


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
    yield _one_line(f"== {title}: {_outcomes(tree['outcomes'])} =="), "bold"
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
    colour = {SUCCESS: "green", FAILURE: "red"}.get(reply["outcome"], "")
    yield _one_line(f"{indent}   {reply['outcome']} ({reply['ending']})"), colour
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
