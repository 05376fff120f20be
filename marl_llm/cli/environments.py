"""The commands that try an environment without a model: `play` and `check-env`."""

import io
import sys
from collections import defaultdict
from itertools import takewhile
from typing import Annotated

from typer import Exit, Option

from marl_llm.cli.terminal import EnvArguments, EnvName, err, out, printable
from marl_llm.config.loading import parse_overrides
from marl_llm.env.formats import misfit
from marl_llm.env.game import Game, NoScript, View, visible_text
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import check_split
from marl_llm.env.text_game import TextGame, scripted_reply
from marl_llm.errors import InputError, ScoringError, suggest
from marl_llm.rollout.choices import named_choice
from marl_llm.types import CheckedPrompt
from marl_llm.utils.aio import run_sync

_QUOTES, _FENCE = '"""', "```"
_MAX_SCRIPTED = 500  # in a row: the person's role may never be due


def play(
    env: EnvName,
    pairs: EnvArguments = None,
    role: Annotated[str | None, Option(help="Play only this role; others are scripted.")] = None,
    seed: Annotated[int, Option(min=0, help="Picks the problem.")] = 0,
    split: Annotated[str, Option(help="train, validation or test.")] = "train",
    draw: Annotated[bool, Option(help="Draw the state, which may show the answer.")] = False,
) -> None:
    """Play an episode yourself, with the prompts and rewards that a model gets."""
    environment = open_environment(env, parse_overrides(pairs or []))
    if role is not None and role not in environment.roles:
        advice = suggest(role, environment.roles)
        raise InputError(f"--role: '{env}' has no role '{role}'. {advice}")
    game = run_sync(environment.begin(seed, check_split(split)))
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    forms = f"one line, a {_FENCE} block, or the lines between two lines of {_QUOTES}"
    err.print(f"A reply is {forms}. Ctrl-D quits.")

    # Not async: within an event loop, Ctrl-C would not end the wait for a person's reply.
    returns: dict[str, float] = defaultdict(float)
    scripted = 0  # replies in a row
    while game.view.prompts:
        agent, prompt = next(iter(game.view.prompts.items()))
        _draw(game, draw)
        _show(f"--- Turn {game.view.turn + 1}: prompt of {agent} ---", _as_text(prompt))
        scripted = 0 if role in (None, environment.role(agent)) else scripted + 1
        if scripted > _MAX_SCRIPTED:
            raise InputError(f"--role: '{role}' was not due in {_MAX_SCRIPTED} replies.")
        reply = _script(game) if scripted else _read_allowed(agent, game.view)
        if reply is None:
            out.print("Input ended before the episode did.")
            return
        if scripted or not sys.stdin.isatty():
            _show(f"--- {'Scripted reply' if scripted else 'Reply'} of {agent} ---", reply)
        try:
            game = run_sync(game.step(visible_text("", reply, game.view.pauses.get(agent, ()))))
        except ScoringError as error:
            _say(f"Episode unscored, so training would leave this reply out: {error}")
            return
        except Failure as failure:
            _say(f"Episode crashed, so training would count it as a failure: {failure}")
            return
        for name, reward in game.view.rewards.items():
            returns[name] += reward.total()
            _say(f"Reward of {name}: {reward.total():g} (team {reward.team:g}, local {reward.local:g})")

    _draw(game, draw)
    view = game.view
    ending = "truncated" if view.truncated else "over"
    _say(f"Episode {ending}: {'success' if view.success else 'failure'}.")
    for title, numbers in ("Returns", returns), ("Info", view.info):
        if numbers:
            _say(f"{title}: " + ", ".join(f"{name} {value:g}" for name, value in numbers.items()))


def _script(game: Game) -> str:
    try:
        return scripted_reply(game)
    except NoScript as reason:
        raise InputError(f"{reason} Leave out --role to play every role.") from reason


def _read_allowed(agent: str, view: View) -> str | None:
    """`_read_reply`, again and again until it names one of any choices or fits any format."""
    choices, format = view.choices.get(agent), view.formats.get(agent)
    while format:
        _say(f"Format: {format}")
        reply = _read_reply(agent)
        fault = None if reply is None else misfit(reply, format)
        if fault is None:
            return reply
        _say(f"That does not fit: {fault}.")
    while choices:
        _say(f"Choices: {', '.join(choices)}")
        reply = _read_reply(agent)
        if reply is None:
            return None
        choice = named_choice(reply, choices)
        if choice is not None:
            return choice
    return _read_reply(agent)


def _read_reply(agent: str) -> str | None:
    """Reads a reply from standard input. The end of input closes an open block, or gives None."""
    if sys.stdin is None:
        return None
    if sys.stdin.isatty():
        err.print(printable(f"{agent}> "), end="")
    lines = (line.rstrip("\r\n") for line in iter(sys.stdin.readline, ""))
    first = next(lines, None)
    if first is not None and first.strip() == _QUOTES:
        return "\n".join(takewhile(lambda line: line.strip() != _QUOTES, lines))
    if first is not None and first.count(_FENCE) == 1:
        return "\n".join([first, *takewhile(lambda line: line.strip() != _FENCE, lines), _FENCE])
    return first


def _as_text(prompt: CheckedPrompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"[{message.role}]\n{message.text}" for message in prompt.messages)


def _draw(game: Game, wanted: bool) -> None:
    if wanted and isinstance(game, TextGame):
        _show("--- State ---", game.env.draw(game.state))


def _show(title: str, text: str) -> None:
    out.print(printable(title), style="bold")
    _say(text)


def _say(text: str) -> None:
    print(printable(text), flush=True)  # rich would turn tabs into spaces


def check_env(
    env: EnvName,
    pairs: EnvArguments = None,
    episodes: Annotated[int, Option(min=1, help="Problems to play from each split.")] = 3,
    timeout: Annotated[float, Option(min=0.01, max=86_400, help="Seconds that one step may take.")] = 30,
    max_replies: Annotated[int, Option(min=1, help="An episode longer than this never ends.")] = 500,
) -> None:
    """Check an environment without a model. Exits 1 on a finding."""
    from marl_llm.env.checker import check_environment

    args = parse_overrides(pairs or [])
    report = check_environment(env, args, episodes=episodes, timeout=timeout, max_replies=max_replies)
    for example in report.examples:
        out.print(printable(example))
    for player, count in report.episodes.items():
        mean = report.returns[player] / count
        out.print(f"{player:<8} replies: {report.wins[player]} of {count} succeed, mean return {mean:.2f}")
    for note in report.notes:
        out.print(printable(f"Note: {note}"))
    for kind, message in report.findings:
        out.print(printable(f"Finding ({kind}): {message}"), style="red")
    if report.findings:
        raise Exit(1)
    out.print("No findings.")
