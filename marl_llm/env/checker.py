"""Finds faults in an environment by playing it without a model."""

import asyncio
import math
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from marl_llm.env.game import Environment, Game, NoScript, View, checked_reward
from marl_llm.env.isolation.guard import Failure, GuardedEnvironment, Stuck, Watchdog, users_line
from marl_llm.env.problem_check import Findings, sample_problems
from marl_llm.env.registry import make_env, open_environment
from marl_llm.env.splits import SPLITS, problem_seed
from marl_llm.env.text_game import scripted_reply
from marl_llm.errors import InputError, ScoringError, masked
from marl_llm.types import Chat, Split
from marl_llm.utils.aio import run_sync
from marl_llm.utils.seeding import derive_seed

Kind = Literal["api", "seed", "fork", "reward", "ending", "exploit", "problems"]
Player = Callable[[Game], str]

# No digits or words that an environment could fairly take for an answer.
JUNK = ("banana", "\x00\x1b[m {} %s \\ ' \" ``` é字🙂\n\n####", "zzz qqq " * 500, " \n")
_FORKED_REPLIES = 6  # a fork may replay the whole episode, so only its opening is forked
_COMPARED = [part.name for part in fields(View) if part.name != "info"]  # which may hold timings


class Finding(NamedTuple):
    """A fault in an environment."""

    kind: Kind
    message: str


@dataclass
class Report:
    """The result of `check_environment`: faults, notes, and how each kind of test reply scored."""

    findings: list[Finding] = field(default_factory=list)  # the first of each kind
    examples: list[str] = field(default_factory=list)  # of the problems of a file or another library
    notes: list[str] = field(default_factory=list)
    episodes: Counter[str] = field(default_factory=Counter)  # by player
    wins: Counter[str] = field(default_factory=Counter)
    returns: dict[str, float] = field(default_factory=dict)  # summed over episodes, the agents' mean

    def add(self, kind: Kind, message: str) -> None:
        if not self.has(kind):
            self.findings.append(Finding(kind, message))

    def has(self, *kinds: Kind) -> bool:
        return any(finding.kind in kinds for finding in self.findings)


class Record(NamedTuple):
    """One played episode, kept so that it can be replayed and compared."""

    seed: int
    split: Split
    replies: list[str]
    views: list[View]  # before the first reply and after each


def check_environment(
    id: str, args: Mapping[str, Any], *, episodes: int = 3, timeout: float = 30.0, max_replies: int = 500
) -> Report:
    """Plays `episodes` problems of each split. Raises InputError only if `id` or `args` is wrong."""
    checker = _Checker(id, args, episodes, max_replies, Watchdog(timeout))
    try:
        checker.watchdog.run(checker.run)
    except Stuck as stuck:
        checker.report.add("ending", str(stuck))
    return checker.report


def _allowed(game: Game, player: str, reply: str, seed: int = 0) -> str:
    """`reply`, or in its place some choice where the environment lists those."""
    choices = game.view.choices.get(next(iter(game.view.prompts)))
    if not choices or reply in choices:
        return reply
    if player == "scripted":
        raise InputError(f"scripted_reply gave {reply!r:.80}, which is none of the choices.")
    return choices[derive_seed(player, reply, seed, game.view.turn) % len(choices)]


def _echo(game: Game) -> str:
    prompt = next(iter(game.view.prompts.values()))
    return "\n".join(Chat.of(prompt).texts)


@dataclass
class _Checker:
    """Runs the checks on one environment, and collects what they find in `report`."""

    id: str
    args: Mapping[str, Any]
    episodes: int
    max_replies: int
    watchdog: Watchdog
    report: Report = field(default_factory=Report)

    def run(self) -> None:
        self.watchdog.doing("building the environment")
        try:
            raw = make_env(self.id, **self.args)
        except InputError:
            raise
        except Exception as error:
            self.report.add("api", f"While building the environment: {_explain(error)}")
            return
        with self._catching("api"):
            # The second one shows randomness that is drawn when an environment is built.
            environment, twin = (open_environment(self.id, self.args) for _ in range(2))
            records = self._play_all(environment)
            if environment.spec.is_program:
                self._check_repeats(twin, records)
                for program in raw, environment, twin:
                    program.close()
                return
            for record in records:
                self._check_seed(twin, record)
            if not self.report.has("seed"):  # or every fork would differ too
                for record in records:
                    self._check_forks(environment, record)
            if records and not self.report.has("api", "reward", "ending"):
                self._check_problems(environment)
                self.watchdog.doing("playing through the environment's own reset and step")
                replies = islice(cycle(JUNK), self.max_replies)
                if any(view.choices for record in records for view in record.views):
                    self.report.notes.append("Where there are choices, those were played in place of junk.")
                else:
                    check_api(raw, records[0].seed, records[0].split, replies, self.watchdog.doing)
            raw.close()

    def _play_all(self, environment: Environment) -> list[Record]:
        """Plays every problem with every player, and returns one episode of each, rotating the players."""
        records = []
        for index, (seed, split) in enumerate(self._problems(environment)):
            players: dict[str, Player] = {
                "empty": lambda game: "",
                "junk": lambda game, index=index: JUNK[(index + game.view.turn) % len(JUNK)],  # type: ignore[misc]
                "echoed": _echo,
                "scripted": scripted_reply,
            }
            played = [self._play(environment, seed, split, *named) for named in players.items()]
            if finished := [record for record in played if record]:
                records.append(finished[-1 - index % len(finished)])
        openings = {repr(record.views[0].prompts) for record in records}
        if len(records) > 1 and len(openings) == 1:
            self.report.notes.append("Every seed and split opened with the same prompt.")
        if lost := self.report.episodes["scripted"] - self.report.wins["scripted"]:
            self.report.notes.append(f"scripted_reply did not succeed in {lost} episodes.")
        return records

    def _problems(self, environment: Environment) -> Iterator[tuple[int, Split]]:
        for split in SPLITS:
            count = environment.problem_count(split)
            if count == 0:
                self.report.notes.append(f"There are no {split} problems.")
            for index in range(self.episodes if count is None else min(count, self.episodes)):
                # Seed 0 is the one that `if seed:` drops.
                yield (index if split == "train" else problem_seed(split, 0, index)), split

    def _play(
        self, environment: Environment, seed: int, split: Split, name: str, player: Player
    ) -> Record | None:
        what = f"playing {name} replies ({split} seed {seed})"
        with self._catching("api"):
            game = self._begin(environment, seed, split, what)
            record = Record(seed, split, [], [game.view])
            # Once one episode was endless, the rest are only begun.
            limit = _FORKED_REPLIES if self.report.has("ending") else self.max_replies
            while game.view.prompts and len(record.replies) < limit:
                try:
                    record.replies.append(_allowed(game, name, player(game), seed))
                except NoScript as reason:
                    if (note := f"Perfect play is unchecked. {reason}") not in self.report.notes:
                        self.report.notes.append(note)
                    return None
                game = self._step(game, record.replies[-1], what)
                record.views.append(game.view)
            if game.view.prompts:
                self.report.add(
                    "ending", f"No end after {limit} replies while {what}. Truncate long episodes."
                )
            elif not record.replies:
                self.report.add("api", f"Nobody is due after the reset ({split} seed {seed}).")
            self._score(name, record)
            return record
        return None

    def _score(self, name: str, record: Record) -> None:
        returns: dict[str, float] = {}
        for view in record.views:
            for agent, reward in view.rewards.items():
                returns[agent] = returns.get(agent, 0.0) + reward.total()
        totals = list(returns.values()) or [0.0]
        forfeit = min(totals) < 0 <= max(totals)  # one player's junk hands the game to another
        # Among choices any player may be right by luck.
        lucky = forfeit or any(view.choices for view in record.views)
        won = record.views[-1].success and (name == "scripted" or not lucky)
        self.report.episodes[name] += 1
        self.report.wins[name] += won
        self.report.returns[name] = self.report.returns.get(name, 0.0) + sum(totals) / len(totals)
        if won and name != "scripted":
            last = f" The last was {record.replies[-1]!r:.100}." if record.replies else ""
            self.report.add(
                "exploit", f"{name.title()} replies succeed ({record.split} seed {record.seed}).{last}"
            )

    def _check_problems(self, environment: Environment) -> None:
        """Runs the check that comes before every run."""
        guarded = GuardedEnvironment(environment, self.watchdog.timeout)

        async def sample() -> Findings:
            task = asyncio.create_task(sample_problems(guarded, self.id, self.args, SPLITS))
            while not task.done():  # the guard limits each step, so the watchdog need not
                self.watchdog.doing("sampling the problems")
                await asyncio.wait([task], timeout=self.watchdog.timeout / 4)
            return task.result()

        self.report.examples, faults = run_sync(sample())
        for fault in faults:
            self.report.add("problems", fault)

    def _check_seed(self, environment: Environment, record: Record) -> None:
        if difference := self._replay(environment, record, "seed", lambda game, reply: None):
            self.report.add(
                "seed",
                f"{record.split.title()} seed {record.seed} does not reproduce: {difference}. Draw all "
                "randomness from a generator made from the seed, which may be 0.",
            )

    def _check_repeats(self, program: Environment, records: list[Record]) -> None:
        """Notes whether a program can be forked. Most algorithms do not need that."""
        what = "forking the program"
        try:
            for record in records:
                game = self._begin(program, record.seed, record.split, what)
                for reply in record.replies[:_FORKED_REPLIES]:
                    if game.view.prompts:
                        self._step(game, reply, what)
                        game = self._step(game, reply, what)
        except InputError as error:
            self.report.notes.append(str(error))

    def _check_forks(self, environment: Environment, record: Record) -> None:
        """Checks that neither other episodes nor other replies to a prompt change an episode."""
        what = f"forking ({record.split} seed {record.seed})"

        def another_episode(game: Game, reply: str) -> None:
            other = self._begin(environment, record.seed + 1, record.split, what)
            self._step(other, _allowed(other, "junk", JUNK[0]), what)

        def other_replies(game: Game, reply: str) -> None:
            self._step(game, reply, what)
            self._step(game, _allowed(game, "junk", JUNK[0]), what)

        for beside, disturb in ("another episode", another_episode), ("other replies", other_replies):
            if self.report.has("api", "reward", "fork"):
                return
            if difference := self._replay(environment, record, "fork", disturb):
                self.report.add(
                    "fork",
                    f"Forks share state ({record.split} seed {record.seed}): with {beside} played on the "
                    f"side, {difference}. Change no state in place, and keep none where forks share it: "
                    "in a class, a module, a global generator or a TextEnv's self.",
                )

    def _replay(
        self, environment: Environment, record: Record, kind: Kind, before: Callable[[Game, str], None]
    ) -> str | None:
        """Plays `record` again, and describes the first difference, if any."""
        what = f"playing {record.split} seed {record.seed} again"
        with self._catching(kind):
            game = self._begin(environment, record.seed, record.split, what)
            for count, expected in enumerate(record.views):
                if 0 < count <= _FORKED_REPLIES:
                    before(game, record.replies[count - 1])
                if count:
                    game = self._step(game, record.replies[count - 1], what)
                for part in _COMPARED:
                    first, second = getattr(expected, part), getattr(game.view, part)
                    if first != second:
                        return f"after {count} replies, {part} was {_contrast(first, second)}"
        return None

    def _begin(self, environment: Environment, seed: int, split: Split, what: str) -> Game:
        self.watchdog.doing(what)
        return run_sync(environment.begin(seed, split))

    def _step(self, game: Game, reply: str, what: str) -> Game:
        self.watchdog.doing(what)
        return run_sync(game.step(reply))

    @contextmanager
    def _catching(self, kind: Kind) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.watchdog.doing()  # ends an abandoned check
            frames = traceback.extract_tb(error.__traceback__)
            kind = "reward" if frames[-1].name == "checked_reward" else kind
            self.report.add(kind, f"While {self.watchdog.activity}: {_explain(error)}")


def _explain(error: BaseException) -> str:
    text = (
        str(error)
        if isinstance(error, InputError | ScoringError | Failure)
        else f"{type(error).__name__}: {error}"
    )
    return f"{masked(text)[:500].rstrip('.')}.{users_line(traceback.extract_tb(error.__traceback__))}"


def _contrast(first: object, second: object) -> str:
    """Describes two values, cut to where they first differ."""
    one, other = repr(first), repr(second)
    same = next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), 0)
    start = max(0, same - 40)
    cut = "..." if start else ""
    return f"first {cut}{one[start : start + 80]} and then {cut}{other[start : start + 80]}"


def check_api(env: Any, seed: int, split: Split, replies: Iterable[str], tick: Callable[[], None]) -> None:
    """Plays one episode through the environment's own interface. `tick` is called before each step."""
    start = env.reset(seed=seed, options={"split": split})
    if isinstance(env, AECEnv):
        _check_aec(env, replies, tick)
    elif isinstance(env, ParallelEnv):
        _check_parallel(env, start[0], replies, tick)
    elif isinstance(env, gymnasium.Env):
        for reply in replies:
            tick()
            _, _, terminated, truncated, info = env.step(reply)
            _check_success(info)
            if terminated or truncated:
                break


def _check_aec(env: Any, replies: Iterable[str], tick: Callable[[], None]) -> None:
    owed: dict[Any, float] = defaultdict(float)  # since each agent's last reply
    for reply in replies:
        if not env.agents:
            break
        tick()
        _check_known(env, [*env.agents, *env.rewards])
        for name in ("rewards", "terminations", "truncations", "infos"):
            _check_covers(name, getattr(env, name), env.agents)
        agent = env.agent_selection
        if agent not in env.agents:
            raise InputError(f"agent_selection is {agent!r}, which is not among the agents {env.agents}.")
        _, reward, terminated, truncated, info = env.last(observe=False)
        _check_success(info)
        if not math.isclose(checked_reward(agent, reward), expected := owed.pop(agent, 0.0), abs_tol=1e-5):
            raise InputError(
                f"last() gives '{agent}' the reward {reward}, but 'rewards' gave it {expected:g} since its "
                "last reply. In step(), zero the agent's _cumulative_rewards, set every entry of 'rewards', "
                "and end with _accumulate_rewards()."
            )
        env.step(None if terminated or truncated else reply)
        if not (terminated or truncated):
            for other, value in env.rewards.items():
                owed[other] += checked_reward(other, value)


def _check_parallel(env: Any, observations: Any, replies: Iterable[str], tick: Callable[[], None]) -> None:
    for reply in replies:
        if not env.agents:
            break
        tick()
        acting = [agent for agent in env.agents if agent in observations]
        observations, rewards, terminations, truncations, infos = env.step(dict.fromkeys(acting, reply))
        _check_known(env, [*env.agents, *rewards])
        _check_covers("rewards", rewards, acting)
        _check_covers("terminations", terminations, acting)
        _check_covers("truncations", truncations, acting)
        for info in infos.values():
            _check_success(info)
        for agent in env.agents:
            if terminations.get(agent) or truncations.get(agent):
                raise InputError(f"'{agent}' is finished, but step() leaves it in the environment's agents.")


def _check_known(env: Any, agents: list[Any]) -> None:
    for agent in agents:
        if agent not in env.possible_agents:
            raise InputError(f"{agent!r} plays or is rewarded, but is not in possible_agents.")


def _check_covers(name: str, values: Mapping[Any, Any], agents: list[Any]) -> None:
    for agent in agents:
        if agent not in values:
            raise InputError(f"'{name}' has no entry for {agent!r}.")


def _check_success(info: Any) -> None:
    if not isinstance(info, Mapping):
        raise InputError(f"An agent's info must be a dict, not {info!r:.60}.")
    success = info.get("success")
    if success is not None and not (isinstance(success, int | float | np.generic) and success in (0, 1)):
        raise InputError(f"info['success'] must be true or false, not {success!r:.60}.")
