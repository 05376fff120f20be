"""The base of the grid tasks: a tool agent's program proposes actions, and a planner decides."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, takewhile
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

from marl_llm import Prompt, Split, TextEnv, Transition
from marl_llm.grading import python_block, require_sandbox, run_python
from marl_llm.problems import LineError, Problems
from marl_llm_envs.common import after_echo

_WORDS = ("UP", "DOWN", "LEFT", "RIGHT")
_TOKEN = re.compile(r"""[^\s,;:.\[\]()'"`*>-]+""")


def parse_moves(text: str) -> str:
    """Returns the moves that `text` begins with. They run on over lines that hold nothing else."""
    moves: list[str] = []
    for line in text.upper().splitlines():
        tokens = _TOKEN.findall(line)
        run = [token[0] if token in _WORDS else token for token in takewhile(_is_move, tokens)]
        if len(run) < len(tokens):
            return "".join(moves or run)
        moves += run
    return "".join(moves)


def _is_move(token: str) -> bool:
    return token in _WORDS or not token.strip("UDLR")


Role = Literal["tool", "planner"]
_MARK = re.compile(r"(?<!#)####(?!#)")
# In characters, so that a tool cannot flood the planner's prompt.
_PROGRAM_SHOWN = 1500
_OUTPUT_SHOWN = 300


class Solvable(Protocol):
    """A board that can tell whether it is solved."""

    @property
    def solved(self) -> bool: ...


Board = TypeVar("Board", bound=Solvable)


class Outcome(NamedTuple, Generic[Board]):
    """The board after some actions, and whether all of them were legal."""

    board: Board
    legal: bool  # nothing was skipped or rejected


@dataclass(frozen=True)
class GridState(Generic[Board]):
    """The board, and the tool agent's report to the planner."""

    board: Board
    report: str = ""  # this turn's program, its output and its list


@dataclass(eq=False, repr=False)
class GridTeam(TextEnv[GridState[Board]]):
    """A tool agent and a planner who solve a board. Both see `str(board)`.

    A subclass sets `rules` and `answer`, and writes `act`, `distances` and `solution`.

    Args:
        generate: makes the board of a seed and a split, if there are no `problems`.
        problems: boards from files.
        examples: boards with lists of actions that solve them, shown as earlier messages. Told in
            words alone, a very small model writes no list.
        solo: the role that plays alone, if one does.
        outcome_only: give the team reward only.
        max_turns: the turns after which an episode is truncated.
    """

    rules: ClassVar[str]
    answer: ClassVar[str]  # what a list is made of

    generate: Callable[[int, Split], Board]
    problems: Problems[Board] | None
    examples: Sequence[tuple[Board, str]]
    solo: Role | None
    outcome_only: bool
    max_turns: int

    def __post_init__(self) -> None:
        self.possible_agents = [self.solo] if self.solo else ["tool", "planner"]
        if "tool" in self.possible_agents:
            require_sandbox()

    def parse(self, text: str) -> Sequence[Any]:
        """Returns the actions that `text` begins with, which may be none. By default, moves."""
        return parse_moves(text)

    def act(self, board: Board, action: Any) -> Outcome[Board]:
        """Applies one action. An illegal one is skipped."""
        raise NotImplementedError

    def apply(self, board: Board, actions: Sequence[Any]) -> Outcome[Board]:
        """Applies the actions in order, until the board is solved or out of moves."""
        all_legal = True
        for action in actions:
            if board.solved or self.out_of_moves(board):
                return Outcome(board, all_legal and board.solved)
            board, legal = self.act(board, action)
            all_legal = all_legal and legal
        return Outcome(board, all_legal)

    def distances(self, before: Board, after: Board) -> tuple[float, float]:
        """Returns how far each board is from solved. It is ground truth, for rewards only."""
        raise NotImplementedError

    def solution(self, board: Board) -> str:
        """Returns actions that solve the board. It is ground truth, for `scripted_reply` only."""
        raise NotImplementedError

    def out_of_moves(self, board: Board) -> bool:
        return False

    def start(self, seed: int, split: Split) -> GridState[Board]:
        pick = self.problems.pick if self.problems else self.generate
        return GridState(pick(seed, split))

    def problem_count(self, split: Split) -> int | None:
        return self.problems.count(split) if self.problems else None

    def prompt(self, state: GridState[Board], agent: str) -> Prompt:
        if agent == "tool":
            task = f"Write a Python program that prints {self.answer}. The board is on stdin."
        else:
            task = f"End your reply with #### and {self.answer}."
        texts: list[str] = []
        for board, actions in self.examples:
            texts += self._example(agent, board, actions)
        texts.append(_shown(state))
        texts[0] = f"{self.rules}\n{task}\n\n{texts[0]}"
        if not self.examples:
            return texts[0]
        speakers = cycle(("user", "assistant"))
        return [{"role": next(speakers), "content": text} for text in texts]

    def advance(self, state: GridState[Board], agent: str, reply: str) -> Transition[GridState[Board]]:
        """Each role is scored on its own list; only the last role's list changes the board."""
        if agent == "tool":
            actions, report = self._run_program(reply, state.board)
        else:
            if self.examples or state.report:  # an echo would hold their lists
                reply = after_echo(reply, _shown(state))
            actions = self._list_after_mark(reply)
            report = ""
        board, legal = self.apply(state.board, actions) if actions else (state.board, False)
        team = float(board.solved)
        local = 0.0
        if actions and not self.outcome_only:
            form = 0.2 if legal else 0.1
            local = form + 0.8 * self._progress(state.board, board)
        info = {f"{agent}_format": float(bool(actions)), f"{agent}_legal": float(legal)}
        if agent != self.possible_agents[-1]:
            return Transition(GridState(state.board, report), team, local, info=info)
        return Transition(
            GridState(board),
            team,
            local,
            done=board.solved,
            success=board.solved,
            truncated=self.out_of_moves(board),
            info=info,
        )

    def draw(self, state: GridState[Board]) -> str:
        return str(state.board)

    def scripted_reply(self, state: GridState[Board], agent: str) -> str:
        solution = self.solution(state.board)
        return f"```python\nprint({solution!r})\n```" if agent == "tool" else f"#### {solution}"

    def _example(self, agent: str, board: Board, actions: str) -> tuple[str, str]:
        """Returns an example's two messages: the board as the agent sees it, and the reply."""
        if agent == "tool":
            return _shown(GridState(board)), f'print("{actions}")'
        # The tool is right only at first: the replies of a planner that always copies it would tie.
        proposed = self.examples[0][1]
        report = _report(f'print("{proposed}")', proposed, self.parse(proposed))
        state = GridState(board, report if "tool" in self.possible_agents else "")
        return _shown(state), f"#### {actions}"

    def _progress(self, before: Board, after: Board) -> float:
        if after.solved or after == before:
            return float(after.solved)
        far, near = self.distances(before, after)
        return 0.0 if math.inf in (far, near) else max(0.0, (far - near) / far)

    def _list_after_mark(self, text: str) -> Sequence[Any]:
        """The last list after a mark. Walls look like the mark, but no list follows them."""
        for part in reversed(_MARK.split(text)[1:]):
            if actions := self.parse(part):
                return actions
        return ()

    def _run_program(self, reply: str, board: Board) -> tuple[Sequence[Any], str]:
        source = python_block(reply)
        if not source or not source.strip():
            return (), "\n\nThe tool agent wrote no program."
        result = run_python(source, f"{board}\n")
        output = result.stdout.strip()
        actions: Sequence[Any] = ()
        if result.ok:
            last_line = output.rpartition("\n")[2].rpartition(":")[2]  # as in "Moves: RRD"
            actions = self._list_after_mark(output) or self.parse(output) or self.parse(last_line)
        else:
            output = result.failure
        return actions, _report(source, output, actions)


def _report(source: str, output: str, actions: Sequence[Any]) -> str:
    listed = re.sub(r"[ ']", "", str(actions)) if actions else "none"
    return (
        f"\n\nProgram:\n{_cut(source.strip(), _PROGRAM_SHOWN)}"
        f"\nOutput: {_cut(output, _OUTPUT_SHOWN)}\nList: {_cut(listed, _OUTPUT_SHOWN * 2)}"
    )


def _shown(state: GridState[Any]) -> str:
    return f"Board:\n{state.board}{state.report}"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


MAX_LINE = 10_000  # characters


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Returns the numbered lines, without the no-break spaces and double spacing of pasting."""
    lines = list(enumerate(text.replace("\xa0", " ").split("\n"), 1))
    for number, line in lines:
        if len(line) > MAX_LINE:
            raise LineError(number, f"the line has {len(line):,} characters; the limit is {MAX_LINE:,}.")
    return lines if any(line.strip() for _, line in lines[1::2]) else lines[::2]
