"""How a trajectory ended, in the words that the viewer counts, filters and prints."""

import json
import logging
from collections.abc import Mapping

from marl_llm.env.payoffs import leaders
from marl_llm.errors import InputError
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.reading import RunRecords, read_metrics

log = logging.getLogger("marl_llm")
SUCCESS, FAILURE, UNSCORED = "success", "failure", "not scored"


def is_game(run: RunRecords) -> bool:
    """Whether the run trained as a game. One that found this out by itself shows it only in its metrics."""
    if (given := run.config.algorithm.game) is not None:
        return given
    try:
        rows = read_metrics(RunFolder(run.path))
    except InputError as error:
        log.warning("%s Meanwhile, a game's episodes show as successes and failures.", error)
        return False
    return any(name.startswith("train/role/") and name.endswith("/win_rate") for row in rows for name in row)


def outcome_of(success: bool, ending: str, payoffs: str | None, game: bool) -> str:
    """A game has a winner or a draw, since its `success` says little and is often never set."""
    if ending == "unscored":
        return UNSCORED
    if not game or ending == "crashed":
        return SUCCESS if success else FAILURE
    best = leaders(json.loads(payoffs or "{}"))
    return f"{best[0]} wins" if len(best) == 1 else "draw"


def in_order(counts: Mapping[str, int]) -> dict[str, int]:
    """Success or wins first, then failure or draws, and what was not scored last."""
    ranks = {FAILURE: 1, "draw": 1, UNSCORED: 2}
    return {name: counts[name] for name in sorted(counts, key=lambda name: (ranks.get(name, 0), name))}


def tally(counts: Mapping[str, int], unit: str = "trajectories") -> str:
    """Such as `success in 94, failure in 6 of 100 trajectories`."""
    each = ", ".join(f"{name} in {count:,}" for name, count in in_order(counts).items())
    return f"{each} of {sum(counts.values()):,} {unit}"


def total_tally(trajectories: Mapping[str, int], own_plays: Mapping[str, int]) -> str:
    """`tally` for a run. Trajectories that were selected or hinted are not passed off as the policy's."""
    if trajectories == own_plays:
        return tally(trajectories)
    if own_plays:
        return tally(own_plays, "plays of the policy on its own")
    return tally(trajectories, "trajectories that were selected or hinted")
