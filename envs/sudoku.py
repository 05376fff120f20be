"""The `sudoku` environment: fill a 4x4 or 9x9 grid."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any, Literal

from pydantic import PositiveInt, validate_call

from marl_llm import InputError, Split, TextEnv, generate_problem
from marl_llm.problems import LineError, Source, load_text_problems
from marl_llm_envs.common.grid_team import GridTeam, Outcome, Role, numbered_lines

Cells = tuple[int, ...]  # row by row; 0 is empty
SEARCH_BUDGET = 20_000  # guesses


class OverBudget(Exception):
    """Raised when the solver has made `SEARCH_BUDGET` guesses."""


@dataclass(frozen=True)
class Grid:
    """A Sudoku puzzle's givens, and its cells as they are filled so far."""

    givens: Cells
    cells: Cells

    @property
    def size(self) -> int:
        return math.isqrt(len(self.cells))

    @property
    def solved(self) -> bool:
        return 0 not in self.cells  # no rule is ever broken

    def filled(self, row: int, column: int, value: int) -> "Grid | None":
        """Returns the grid with one more cell; None if it is outside, taken or breaks a rule."""
        index = row * self.size + column
        if not (0 <= row < self.size and 0 <= column < self.size and 1 <= value <= self.size):
            return None
        cells = (*self.cells[:index], value, *self.cells[index + 1 :])
        if self.cells[index] or first_conflict(cells) is not None:
            return None
        return replace(self, cells=cells)

    def completed(self, cells: Cells) -> "Grid | None":
        """Returns the grid filled with `cells`; None if they alter a given or break a rule."""
        kept = all(given in (0, cell) for given, cell in zip(self.givens, cells, strict=True))
        in_range = all(1 <= cell <= self.size for cell in cells)
        is_valid = kept and in_range and first_conflict(cells) is None
        return replace(self, cells=cells) if is_valid else None

    def __str__(self) -> str:
        text = "".join(str(cell or ".") for cell in self.cells)
        return "\n".join(text[at : at + self.size] for at in range(0, len(text), self.size))


def first_conflict(cells: Cells) -> int | None:
    """Returns the index of the first cell whose value came earlier in its row, column or box."""
    seen: set[tuple[int, int]] = set()
    for index, (value, units) in enumerate(zip(cells, _units(len(cells)), strict=True)):
        if value == 0:
            continue
        for unit in units:
            if (unit, value) in seen:
                return index
            seen.add((unit, value))
    return None


@lru_cache(maxsize=4096)
def solve(cells: Cells) -> Cells | None:
    """Returns a solution or None, or raises OverBudget. Ground truth: never put it in a prompt."""
    return next(solutions(cells), None)


def solutions(cells: Cells, rng: random.Random | None = None) -> Iterator[Cells]:
    """Backtracks on the cell with the fewest values, or the value with the fewest places."""
    size = math.isqrt(len(cells))
    units = _units(len(cells))
    grid = list(cells)
    missing = [set(range(1, size + 1)) for _ in range(3 * size)]
    for value, cell_units in zip(cells, units, strict=True):
        for unit in cell_units:
            missing[unit].discard(value)
    guesses = 0

    def fill() -> Iterator[Cells]:
        nonlocal guesses
        if 0 not in grid:
            yield tuple(grid)
            return
        choices = _fewest_choices(grid, missing)
        if len(choices) > 1:
            guesses += 1
        if guesses > SEARCH_BUDGET:
            raise OverBudget
        for index, value in rng.sample(choices, len(choices)) if rng else choices:
            grid[index] = value
            for unit in units[index]:
                missing[unit].remove(value)
            yield from fill()
            grid[index] = 0
            for unit in units[index]:
                missing[unit].add(value)

    return fill()


def _fewest_choices(grid: list[int], missing: list[set[int]]) -> list[tuple[int, int]]:
    """Returns the shortest list of fills, as index and value, of which a solution has just one."""
    units = _units(len(grid))
    by_cell = []
    for index, (row, column, box) in enumerate(units):
        if not grid[index]:
            allowed = missing[row] & missing[column] & missing[box]
            by_cell.append([(index, value) for value in sorted(allowed)])
            if len(by_cell[-1]) < 2:
                return by_cell[-1]
    by_value: dict[tuple[int, int], list[tuple[int, int]]] = {
        (unit, value): [] for unit, values in enumerate(missing) for value in sorted(values)
    }
    for index, value in (fill for fills in by_cell for fill in fills):
        for unit in units[index]:
            by_value[unit, value].append((index, value))
    return min([*by_cell, *by_value.values()], key=len)


def generate_grid(seed: int, split: Split, size: int, blanks: int) -> Grid:
    """Returns a puzzle with `blanks` empty cells and one solution."""

    def draw(rng: random.Random) -> Grid | None:
        cells = next(solutions((0,) * size**2, rng))
        for index in rng.sample(range(size**2), size**2):
            fewer = (*cells[:index], 0, *cells[index + 1 :])
            if len(list(islice(solutions(fewer), 2))) == 1:
                cells = fewer
            if cells.count(0) == blanks:
                return Grid(cells, cells)
        return None

    return generate_problem(draw, seed, split, advice="Lower blanks.", content=str)


@cache
def _units(cell_count: int) -> list[tuple[int, int, int]]:
    """Each cell's row, column and box, numbered apart."""
    size = math.isqrt(cell_count)
    box = math.isqrt(size)
    cells = [divmod(index, size) for index in range(cell_count)]
    return [(r, size + c, 2 * size + r // box * box + c // box) for r, c in cells]


_CELLS = re.compile(r"[0-9._*xX?]*")
_WHOLE = (16, 81)  # cells in a puzzle
_ROW = (4, 9)  # cells in a row
_SEPARATORS = re.compile(r"""[\s,;:|"'\[\]]+""")
_RULE = re.compile(r"[-=+|\s]+|[*.:+'][-=]{3}[-=+|*.:'\s]*")  # between bands or puzzles
_TITLE = re.compile(r"\W*(?![xX]+(\b|[\d_]))[^\W\d_]{2}")  # begins with a word, as in "Grid 01"


def read_grids(text: str) -> Iterator[Grid]:
    """Yields a file's puzzles. Raises LineError for a malformed one."""
    rows: list[str] = []
    first = 0
    for number, line in numbered_lines(text):
        if _RULE.fullmatch(line) and line.strip():
            continue
        on_line = _cells(number, line, inside_grid=bool(rows))
        if rows and not (on_line and len(on_line[0]) == len(rows[0])):
            if not line.strip() and len(rows) % math.isqrt(len(rows[0])) == 0:
                continue  # a gap between bands
            raise _unfinished(first, rows)
        for cells in on_line:
            first = first if rows else number
            rows.append(cells)
            if len(cells) in _WHOLE or len(rows) == len(cells):
                yield _grid(first, "".join(rows))
                rows = []
    if rows:
        raise _unfinished(first, rows)


def _cells(number: int, line: str, inside_grid: bool) -> list[str]:
    """The puzzles or the one row on a line. Nothing for a title, a comment or a blank line."""
    line = re.split(r"#|//|^\s*;(?![;\d])", line)[0]
    fields = [field.strip(' "') for field in re.split(r"[,;\t]", line)]
    if len(fields) in _ROW and max(map(len, fields)) <= 1 and (inside_grid or any(fields)):
        line = "".join(field or "." for field in fields)  # a spreadsheet leaves blanks empty
    words = [word for word in _SEPARATORS.split(line) if word]
    if puzzles := [word for word in words if len(word) in _WHOLE and _CELLS.fullmatch(word)]:
        # Beside a puzzle may stand its name, its rating and its solution.
        return [puzzle for puzzle in puzzles if puzzle.strip("123456789")] or puzzles
    holds_puzzle = any(len(re.findall(r"[0-9.]", word)) > 12 for word in words)
    if not words or (_TITLE.match(line) and not holds_puzzle):
        return []
    cells = "".join(words)
    if unknown := _CELLS.sub("", cells):
        raise LineError(number, f"{unknown[0]!r} is no cell. Write 1 to 9, and . or 0 for a blank.")
    if len(cells) not in _WHOLE + _ROW:
        raise LineError(number, f"found {len(cells)} cells. A puzzle has 16 or 81, and a row 4 or 9.")
    return [cells]


def _unfinished(line: int, rows: list[str]) -> LineError:
    size = len(rows[0])
    return LineError(
        line, f"the grid that starts here has {len(rows)} rows of {size} cells; it needs {size}."
    )


def _grid(line: int, text: str) -> Grid:
    cells = tuple(int(cell) if cell.isdigit() else 0 for cell in text)
    size = math.isqrt(len(cells))
    if max(cells) > size:
        raise LineError(line, f"a {size}x{size} puzzle cannot hold {max(cells)}.")
    if (index := first_conflict(cells)) is not None:
        place = f"row {index // size + 1}, column {index % size + 1}"
        raise LineError(line, f"the puzzle's {cells[index]} in {place} repeats in its row, column or box.")
    if all(cells):
        raise LineError(line, "the puzzle has no blank cell.")
    return Grid(cells, cells)


_BLANKS = {4: (6, 12), 9: (40, 55)}  # the default, and the most that blanking at random reaches
# Fills, since a full grid would solve every puzzle that was made from it.
_EXAMPLES = {"2.43431212.43421": "[0,1,1] [2,2,3]", "1342421.3124.431": "[1,3,3] [3,0,2]"}
_LIST = re.compile(r"""(?:```\w*|[-+|\s0-9,;:/\[\]()'"`*])*""")
_FILL = re.compile(r"[\[(]\s*(-?\d{1,9})[,\s]+(-?\d{1,9})[,\s]+(-?\d{1,9})\s*[\])]")


class Sudoku(GridTeam[Grid]):
    """Sudoku for a tool agent and a planner.

    Args:
        size: the side of a generated grid.
        blanks: the empty cells of a generated grid; by default 6, or 40 at size 9.
        problems: puzzle files, in place of generated grids.
        max_turns: the turns after which an episode is truncated.
        solo: the role that plays alone, if one does.
        outcome_only: give the team reward only.
        examples: show worked examples before the board.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "sudoku_v0", "rewards_each_reply": True}  # noqa: RUF012
    rules = "Sudoku: fill each . so that no digit repeats in a row, column or box."
    answer = "the full grid, or a list of [row, column, value] counted from zero"

    @validate_call
    def __init__(
        self,
        *,
        size: Literal[4, 9] = 4,
        blanks: PositiveInt | None = None,
        problems: Source | None = None,
        max_turns: PositiveInt = 4,
        solo: Role | None = None,
        outcome_only: bool = False,
        examples: bool = False,
    ) -> None:
        default, most = _BLANKS[size]
        if blanks and blanks > most:
            raise ValueError(f"blanks must be at most {most} for size {size}, to keep the solution unique")
        suffixes = [".txt", ".sdk", ".sdm", ".ss", ".csv"]
        grids = None
        if problems is not None:
            grids = load_text_problems(problems, read_grids, suffixes=suffixes)
        generate = partial(generate_grid, size=size, blanks=blanks or default)
        shown = [(next(read_grids(text)), fills) for text, fills in _EXAMPLES.items() if examples]
        super().__init__(generate, grids, shown, solo, outcome_only, max_turns)

    def parse(self, text: str) -> str | list[list[int]]:
        """Returns a full grid's digits, or fills as `[row, column, value]`."""
        match = _LIST.match(text)
        listed = match[0] if match else ""
        if fills := _FILL.findall(listed):
            return [[int(number) for number in fill] for fill in fills]
        digits = re.sub(r"\D", "", listed)
        return digits if len(digits) in (16, 81) else ""

    def act(self, board: Grid, action: list[int]) -> Outcome[Grid]:
        filled = board.filled(*action)
        return Outcome(filled or board, filled is not None)

    def apply(self, board: Grid, actions: Sequence[Any]) -> Outcome[Grid]:
        if not isinstance(actions, str):
            return super().apply(board, actions)
        has_size = len(actions) == len(board.cells)
        full = board.completed(tuple(map(int, actions))) if has_size else None
        return Outcome(full or board, full is not None)

    def distances(self, before: Grid, after: Grid) -> tuple[float, float]:
        return _empty_cells(before), _empty_cells(after)

    def solution(self, board: Grid) -> str:
        try:
            cells = solve(board.givens)
        except OverBudget:
            cells = None
        if cells is None:
            raise InputError("Found no solution of this Sudoku, so there is no scripted reply.")
        return " ".join(str(Grid(cells, cells)).split())


def _empty_cells(grid: Grid) -> float:
    """Returns the number of empty cells, or infinity if the grid provably has no solution."""
    try:
        return math.inf if solve(grid.cells) is None else grid.cells.count(0)
    except OverBudget:
        return grid.cells.count(0)
