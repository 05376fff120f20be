"""The methods that the author of a `TextEnv` writes, and the `Transition` of `advance`."""

import re
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from marl_llm.types import Event, Prompt, Split

State = TypeVar("State")


@dataclass(frozen=True)
class Transition(Generic[State]):
    """The result of one reply, which `TextEnv.advance` returns.

    Args:
        state: the next state.
        team: a reward for every agent, or a mapping from agents to their own payoffs.
            Either counts for all of an agent's earlier replies.
        local: a reward for the agent that replied, or a mapping from agents to their rewards.
        done: the episode has ended by its rules.
        success: the episode is solved. The last transition's value counts.
        truncated: the episode has ended at a limit, and not by its rules.
        info: stored with the reply. Its numbers are logged too, and `forfeit` counts as one.
        splice: text that joins the reply, untrained. The same agent writes on; see `pause_at`.
        events: the tool calls and delegations to record.
        answer: the team's answer, for majority votes. The last one given counts.
    """

    state: State
    team: float | Mapping[str, float] = 0.0
    local: float | Mapping[str, float] = 0.0
    done: bool = False
    success: bool = False
    truncated: bool = False
    info: Mapping[str, float | str] = field(default_factory=dict)
    splice: str | None = None
    events: Sequence[Event] = ()
    answer: str | None = None


class TextRules(Generic[State]):
    """An environment's rules, as functions of an immutable state. `TextEnv` adds PettingZoo."""

    possible_agents: list[str]
    metadata: dict[str, Any]
    max_turns: int | None = None  # episodes are truncated after this many turns
    simultaneous: bool = False  # all agents that are due are prompted before any replies

    def start(self, seed: int, split: Split) -> State:
        """Returns the first state of a problem.

        Args:
            seed: picks the problem. The same seed must give the same state.
            split: "train", "validation" or "test".
        """
        raise NotImplementedError

    def prompt(self, state: State, agent: str) -> Prompt:
        """Returns what an agent reads, as a string or a list of chat messages."""
        raise NotImplementedError

    def advance(
        self, state: State, agent: str, reply: str
    ) -> Transition[State] | Awaitable[Transition[State]]:
        """Applies a reply, and returns a `Transition`. It may block, or be `async`.

        Args:
            state: the state before the reply. Do not change it.
            agent: the agent that replied.
            reply: its text, without thinking unless `pause_at` names strings.
        """
        raise NotImplementedError

    def due(self, state: State) -> Sequence[str]:
        """Returns the agents that reply next, in order. It is called again when all of them have."""
        return self.possible_agents

    def choices(self, state: State, agent: str) -> Sequence[str] | None:
        """Returns the only replies that an agent may give, or None for free text."""
        return None

    def reply_format(self, state: State, agent: str) -> Mapping[str, Any] | re.Pattern[str] | None:
        """Returns a JSON schema or a compiled regular expression that a reply must fit, or None."""
        return None

    def role(self, agent: str) -> str:
        """Returns an agent's role. Agents of one role share its settings and its policy."""
        return agent

    def pause_at(self, state: State, agent: str) -> Sequence[str]:
        """Returns strings after which a reply goes to `advance`, which may `splice` text in.

        `advance` gets each piece on its own, with the string and with any thinking.
        """
        return ()

    def draw(self, state: State) -> str:
        """Returns the state as text for a person. If overridden, it is stored with each decision."""
        return str(state)

    def scripted_reply(self, state: State, agent: str) -> str:
        """Optional: returns a perfect reply. It may read ground truth, and never reaches a prompt."""
        raise NotImplementedError

    def reference_answer(self, state: State) -> str | None:
        """Optional: returns the right answer in a few words, for a teacher or the recipe `l2t`."""
        return None

    def problem_row(self, state: State) -> Mapping[str, Any] | None:
        """Optional, for `progsearch`: returns a first `state` as a file's row; None if ambiguous."""
        raise NotImplementedError

    def problem_count(self, split: Split) -> int | None:
        """Returns how many problems consecutive seeds go through; None without a fixed list."""
        return None

    def close(self) -> None:
        """Frees whatever the environment holds."""
