"""An episode as lines of text, each with a Rich style."""

import re
from collections.abc import Iterator, Mapping

from marl_llm.runs.rollouts import Row
from marl_llm.runs.viewer.selection import FAILURE, SUCCESS, tally
from marl_llm.runs.viewer.trees import EpisodeTree

Line = tuple[str, str]
_NUMBERS = {"team": "team_reward", "local": "local_reward", "advantage": "advantage"}


def outline(tree: EpisodeTree, role: str | None = None, prompts: bool = True) -> Iterator[Line]:
    """The branch taken runs down the margin, and every other one is indented under its reply."""

    def branch(index: int | None, indent: str, board: str | None) -> Iterator[Line]:
        while index is not None:
            node = tree["nodes"][index]
            index = None
            shown = role in (None, node["role"])
            faint = "dim" if node["lookahead"] else ""
            if shown:
                yield indent + _heading(node), faint or "bold cyan"
                if node["board"] != board:
                    yield from _block(indent, "board", board := node["board"], faint)
                elif board is not None:
                    yield f"{indent}   board unchanged", "dim"
                if prompts:
                    yield from _block(indent, "prompt", node["prompt"], "dim")
            taken = [reply for reply in node["replies"] if reply["chosen"]] or node["replies"]
            for number, reply in enumerate(node["replies"]):
                if shown:
                    mark = "->" if reply["chosen"] else "  "
                    yield f"{indent}{mark} reply {number}{_facts(reply, node)}", faint or "bold"
                    yield from _said(indent, reply, faint)
                if reply["last"]:
                    style = {SUCCESS: "green", FAILURE: "red"}.get(reply["outcome"], "")
                    yield f"{indent}   {reply['outcome']} ({reply['ending']})".replace("\n", "\\n"), style
                    if reply["payoffs"]:
                        yield f"{indent}   {reply['payoffs']}".replace("\n", "\\n"), "bold"
                    yield from _block(indent, "final board", reply["final_board"], "")
                if len(taken) == 1 and reply is taken[0]:
                    index = reply["next"]
                else:
                    yield from branch(reply["next"], indent + "      ", board)

    step = "" if tree["source"].startswith("test") else f", step {tree['step']}"
    title = f"{tree['source']}{step}, episode {tree['episode']}, seed {tree['seed']}"
    yield f"== {title}: {_outcomes(tree['outcomes'])} ==".replace("\n", "\\n"), "bold"
    yield from branch(0, "", None)


def _outcomes(counts: Mapping[str, int]) -> str:
    if (trajectories := sum(counts.values())) == 1:
        return next(iter(counts))
    if counts.keys() <= {SUCCESS, FAILURE}:
        return f"{counts.get(SUCCESS, 0)} of {trajectories} trajectories succeed"
    return tally(counts)


def _heading(node: Row) -> str:
    who = node["agent"] if node["agent"] == node["role"] else f"{node['agent']} ({node['role']})"
    return f"{'lookahead, ' if node['lookahead'] else ''}turn {node['turn']}: {who}".replace("\n", "\\n")


def _facts(reply: Row, node: Row) -> str:
    facts = [
        f"{label} {float(reply[name]):.3g}" for label, name in _NUMBERS.items() if reply[name] is not None
    ]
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
        label = f"{task['agent']} {verb} {task['executor']}: {task['state']}".replace("\n", "\\n")
        yield from _block(indent, label, "\n".join(filter(None, [task["asked"], task["output"]])), "dim")


def _block(indent: str, label: str, text: str | None, style: str) -> Iterator[Line]:
    if text is not None:
        yield f"{indent}   {label}", "dim"
        yield from _quoted(indent + "   ", text.removesuffix("\n"), style)


def _quoted(indent: str, text: str, style: str) -> Iterator[Line]:
    """Behind a bar, so that no text can pass for a line of ours."""
    return ((f"{indent}| {line}", style) for line in re.split("[\n\u2028\u2029]", text))
