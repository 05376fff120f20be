"""Plays an environment with stand-in replies before any weights load, to find faults early."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from marl_llm.config.schema import Config
from marl_llm.env.formats import example_of
from marl_llm.env.game import Environment, Game, due_choices, due_format, first_due
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.payoffs import are_own_payoffs
from marl_llm.errors import InputError, ScoringError, TrainingError
from marl_llm.monitoring.alerts import FEWEST
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.problems.loading import report_unusable
from marl_llm.rollout.endpoint_client import require_client
from marl_llm.rollout.players import EndpointClient
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.rollout.runner import role_clients
from marl_llm.types import Episode, Split
from marl_llm.utils.seeding import problem_seed

log = logging.getLogger("marl_llm")
MEASURED_PROBLEMS = 1000  # of a split; a longer file's other rows are measured when played
_AT_ONCE = 32
_PLACEHOLDER = "..."
_WITH_CHOICES = 8  # episodes, since random moves may end in a draw
# Agents who all say the same tend to draw, so a second episode has them say these in turn.
_UNEQUAL_REPLIES = ("1", "I would say 27, then.", "No")


class Probe(NamedTuple):
    """What the stand-in episodes showed."""

    agents: list[str]  # who replied in the longest of them, in order
    is_game: bool  # the agents have payoffs of their own


def _stand_in(game: Game, rng: random.Random, text: str = _PLACEHOLDER) -> str:
    """Returns a reply that needs no model: a random choice or example, or else `text`."""
    if format := due_format(game.view):
        with contextlib.suppress(ValueError):  # the role's client says why, if it must enforce it
            return example_of(format, rng)
    choices = due_choices(game.view)
    return rng.choice(choices) if choices else text


async def probe(config: Config, environment: Environment) -> Probe:
    """Plays the run's first training problem, and further ones while the agents may have drawn."""
    longest: list[str] = []
    for index in range(_WITH_CHOICES):
        played, has_choices = await _probe_episode(config, environment, index)
        longest = max(longest, played.agents, key=len)
        may_have_drawn = has_choices or (index == 0 and len(environment.agents) > 1)
        if played.is_game or not may_have_drawn:
            break
    return Probe(longest, played.is_game)


async def _probe_episode(config: Config, environment: Environment, index: int) -> tuple[Probe, bool]:
    """Plays the `index`-th training problem. Returns what it showed, and whether it had choices."""
    rng = random.Random(index)
    texts = cycle(_UNEQUAL_REPLIES if index else [_PLACEHOLDER])
    agents: list[str] = []
    payoffs = dict.fromkeys(environment.agents, 0.0)
    is_game = has_choices = False
    with contextlib.suppress(Failure, ScoringError):  # the run counts these
        game = await environment.begin(problem_seed("train", config.seed, index), "train")
        while game.view.prompts and game.view.turn < config.env.max_turns and game.view.splice is None:
            has_choices = has_choices or bool(game.view.choices or game.view.formats)
            agents.append(first_due(game.view))
            game = await game.step(_stand_in(game, rng, next(texts)))
            is_game = is_game or game.view.own_payoffs
            for agent in payoffs.keys() & game.view.rewards.keys():
                payoffs[agent] += game.view.rewards[agent].team
        is_game = is_game or are_own_payoffs(list(payoffs.values()), environment.rewards_each_reply)
    return Probe(agents, is_game), has_choices


async def check_first_prompts(team_spec: TeamSpec, environment: Environment, split: Split) -> None:
    """Raises for what would spoil a run. A few rows of a file may be too long, with a warning."""
    for role, client in role_clients(team_spec).items():
        if isinstance(client, EndpointClient):
            require_client()
        elif client.chat.leaks_thoughts:
            raise InputError(
                f"roles.{role}: the model's chat template marks thinking in a way that cannot be "
                "told from the reply. Give its tokenizer a response_template, or take another model."
            )
    # A program is told of a long prompt itself, and may be costly to start.
    if not environment.spec.is_program:
        await _check_lengths(team_spec, environment, split)
    await first_prompts(team_spec, environment, split)


def check_roles_called(team_spec: TeamSpec, environment: Environment, episodes: Sequence[Episode]) -> None:
    """Raises TrainingError if a program made no call in these `episodes`, and warns of idle roles."""
    plays = [play for episode in episodes for play in episode.trajectories]
    # A play that ended early does not show which roles the program would have gone on to call.
    all_ended = plays and all(play.ending == "terminated" for play in plays)
    if not (environment.spec.is_program and all_ended):
        return
    called = {decision.policy for episode in episodes for decision in episode.decisions}
    if not called:
        raise TrainingError(
            "The program made no call in the first step. It must use the base URL and the API key "
            "that it gets."
        )
    for role, policy in team_spec.policies.items():
        if policy.trained and policy.name not in called:
            log.warning(
                "The program made no call of '%s' in the first step, and that role learns only when "
                "it is called. If it should have been, check its name or pattern in env.args.roles.",
                role,
            )


async def first_prompts(
    team_spec: TeamSpec, environment: Environment, split: Split, turns: int = 1
) -> dict[str, Encoded]:
    """Plays one problem with placeholders for up to `turns`, and returns each role's first prompt.

    A problem that does not begin, or is too long, is the run's to count. It is an error only if
    the first few are all like that.
    """
    clients = role_clients(team_spec)
    errors: list[Exception] = []
    for index in range(FEWEST if team_spec.config.env.max_failures else 1):
        seed = problem_seed(split, team_spec.config.seed, index)
        try:
            game = await environment.begin(seed, split)
        except Failure as failure:
            log.warning("The %s problem with seed %s did not begin: %s", split, seed, failure)
            first = f"The first had seed {seed}: {failure}"
            errors.append(TrainingError(f"The environment could not begin a {split} problem. {first}"))
            continue
        prompts = await _play_placeholders(clients, environment, game, turns)
        fault = _too_long(clients, prompts)
        if fault is None:
            return prompts
        errors.append(InputError(fault))
    raise errors[0]


async def _play_placeholders(
    clients: Mapping[str, RoleClient], environment: Environment, game: Game, turns: int
) -> dict[str, Encoded]:
    prompts: dict[str, Encoded] = {}
    with contextlib.suppress(ScoringError, Failure):  # a placeholder may well crash a parser
        while game.view.prompts and game.view.turn < turns:
            for role, prompt in _due_prompts(clients, environment, game).items():
                prompts.setdefault(role, prompt)
            if len(prompts) == len(clients):
                break
            game = await game.step(_stand_in(game, random.Random(0)))
    return prompts


async def _check_lengths(team_spec: TeamSpec, environment: Environment, split: Split) -> None:
    clients = role_clients(team_spec)
    available = environment.problem_count(split) or 0
    seeds = [problem_seed(split, 0, index) for index in range(min(available, MEASURED_PROBLEMS))]

    async def measure(seed: int) -> tuple[str, str | None] | None:
        """The row's place and its fault, if the problem begins and comes from a file."""
        try:
            game = await environment.begin(seed, split)
        except Failure:
            return None  # the run counts it
        fault = _too_long(clients, _due_prompts(clients, environment, game))
        return (game.view.origin.place, fault) if game.view.origin else None

    if not seeds or not await measure(seeds[0]):
        return
    faults: set[tuple[str, str]] = set()
    for start in range(0, len(seeds), _AT_ONCE):
        measured = await asyncio.gather(*map(measure, seeds[start : start + _AT_ONCE]))
        faults.update((place, fault) for place, fault in filter(None, measured) if fault)
    by_line = sorted(faults, key=lambda fault: (len(fault[0]), fault[0]))
    if by_line and not team_spec.config.env.max_failures:
        place, fault = by_line[0]
        raise InputError(f"{place}: {fault} To leave it out, set env.max_failures above 0.")
    source = f"The {split} problems"
    if len(seeds) < available:
        source = f"A sample of the {split} problems"
    report_unusable(source, len(seeds), by_line)


def _due_prompts(
    clients: Mapping[str, RoleClient], environment: Environment, game: Game
) -> dict[str, Encoded]:
    """By role, the prompt of its first agent that is due."""
    prompts: dict[str, Encoded] = {}
    for agent, prompt in game.view.prompts.items():
        role = environment.role(agent)
        if role not in prompts:
            prompts[role] = clients[role].encode(prompt, game.view.formats.get(agent))
    return prompts


def _too_long(clients: Mapping[str, RoleClient], prompts: Mapping[str, Encoded]) -> str | None:
    """Why a role's prompt does not fit its model's context, if one does not."""
    for role, prompt in prompts.items():
        if not clients[role].fits(len(prompt.ids)):
            return clients[role].too_long(prompt)
    return None
