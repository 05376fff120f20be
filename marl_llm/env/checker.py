"""Finds faults in an environment by playing it without a model."""

import faulthandler
import math
import random
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple, TypeVar

import gymnasium
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from marl_llm.env.formats import example_of, misfit
from marl_llm.env.game import (
    BadReward,
    Environment,
    Game,
    NoScript,
    View,
    ask_script,
    checked_reward,
    due_choices,
    due_format,
    first_due,
)
from marl_llm.env.isolation.guard import Failure, GuardedEnvironment, Hang, guarded, too_slow, users_line
from marl_llm.env.problem_check import Playthrough, sample_problems
from marl_llm.env.registry import make_env, open_environment
from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError, ScoringError, masked
from marl_llm.types import Chat, Split
from marl_llm.utils.aio import BackgroundLoop, Worker, restart_clock
from marl_llm.utils.seeding import derive_seed, problem_seed

T = TypeVar("T")
Kind = Literal["api", "seed", "fork", "reward", "ending", "exploit", "problems"]
Disturbance = Callable[[Game, str], Awaitable[None]]  # gets a game and the reply that is next

# No digits or words that an environment could fairly take for an answer.
JUNK = ("banana", "\x00\x1b[m {} %s \\ ' \" ``` é字🙂\n\n####", "zzz qqq " * 500, " \n")
_PLAYERS = ("empty", "junk", "echoed", "scripted")
_FORKED_REPLIES = 6  # a fork may replay the whole episode, so only its opening is forked
_COMPARED = [part.name for part in fields(View) if part.name != "info"]  # which may hold timings
_STDERR = 2


class Finding(NamedTuple):
    """A fault in an environment."""

    kind: Kind
    message: str


@dataclass
class CheckReport:
    """The result of `check_environment`: faults, notes, and how each kind of reply scored."""

    findings: list[Finding] = field(default_factory=list)  # the first of each kind
    examples: list[str] = field(default_factory=list)  # of a file's or a library's problems
    notes: list[str] = field(default_factory=list)
    episodes: Counter[str] = field(default_factory=Counter)  # by player
    wins: Counter[str] = field(default_factory=Counter)
    returns: dict[str, float] = field(default_factory=dict)  # the agents' mean, over all episodes

    def add(self, kind: Kind, message: str) -> None:
        if not self.has(kind):
            self.findings.append(Finding(kind, message))

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def has(self, *kinds: Kind) -> bool:
        return any(finding.kind in kinds for finding in self.findings)


class _Record(NamedTuple):
    """One played episode, kept so that it can be replayed and compared."""

    seed: int
    split: Split
    play: Playthrough

    @property
    def problem(self) -> str:
        return f"{self.split} seed {self.seed}"


def check_environment(
    id: str, args: Mapping[str, Any], *, episodes: int = 3, timeout: float = 30.0, max_replies: int = 500
) -> CheckReport:
    """Plays `episodes` problems of each split. Raises InputError only for a wrong id or `args`."""
    checker = _Checker(id, args, episodes, max_replies, timeout)
    checker.run()
    return checker.report


@dataclass
class _Checker:
    """Runs the checks on one environment, and collects what they find in `report`."""

    id: str
    args: Mapping[str, Any]
    episodes: int
    max_replies: int
    timeout: float
    report: CheckReport = field(default_factory=CheckReport)
    _activity: str = "building the environment"  # for a finding's message
    _thread: Worker = field(default_factory=Worker)
    _loop_thread_id: int = 0

    def run(self) -> None:
        """Runs the checks on a loop of their own, since an async method may block it for good."""
        loop = BackgroundLoop("check-env")
        try:
            self._exit_if_frozen()
            check = loop.submit(self._check())
            while not wait([check], timeout=0.1).done:
                self._exit_if_frozen()
                self._check_not_blocked(loop)
            check.result()
        except Hang as hang:  # the call still runs, so nothing else can be trusted
            message = str(hang).replace("(env.step_timeout)", f"while {self._activity}")
            self.report.add("ending", message)
        finally:
            faulthandler.cancel_dump_traceback_later()
            loop.close()

    def _exit_if_frozen(self) -> None:
        """Has the process print all stacks and exit with 1, unless this is called again in time.

        No time limit in Python can end compiled code that holds the interpreter's lock.
        """
        faulthandler.dump_traceback_later(self.timeout + 10, exit=True, file=_STDERR)

    def _check_not_blocked(self, loop: BackgroundLoop) -> None:
        answered = threading.Event()
        loop.call_soon(answered.set)
        if not answered.wait(self.timeout):
            stack = traceback.extract_stack(sys._current_frames()[self._loop_thread_id])
            raise Hang(too_slow(self.timeout) + users_line(stack))

    async def _check(self) -> None:
        self._loop_thread_id = threading.get_ident()
        try:
            raw = await self._call(partial(make_env, self.id, **self.args))
        except Hang:
            raise
        except (Failure, ScoringError) as error:
            self.report.add("api", f"While {self._activity}: {_explain(error)}")
            return
        with self._catching("api"):
            # The second one shows randomness that is drawn when an environment is built.
            environment, second = await self._open(), await self._open()
            records = await self._play_all(environment)
            if environment.spec.is_program:
                await self._check_repeats(second, records)
                await self._call(environment.close)
                await self._call(second.close)
            else:
                await self._check_replays(environment, second, records)
                if records and not self.report.has("api", "reward", "ending"):
                    await self._check_problems(environment)
                    await self._check_own_interface(raw, records)
            await self._call(raw.close)

    async def _call(self, function: Callable[[], T]) -> T:
        """Calls the user's code within the time limit, and always on the same thread."""
        return await guarded(lambda: self._thread.run(function), self.timeout)

    async def _open(self) -> Environment:
        bare = await self._call(partial(open_environment, self.id, self.args))
        return GuardedEnvironment(bare, self.timeout)

    @contextmanager
    def _catching(self, kind: Kind) -> Iterator[None]:
        """Makes a finding of any error in its block, other than a hang."""
        try:
            yield
        except Hang:
            raise
        except Exception as error:
            kind = "reward" if isinstance(error, BadReward) else kind
            self.report.add(kind, f"While {self._activity}: {_explain(error)}")

    # Playing

    async def _play_all(self, environment: Environment) -> list[_Record]:
        """Plays every problem with every player. Returns one play of each, rotating the players."""
        records = []
        for index, (seed, split) in enumerate(self._problems(environment)):
            played = [await self._play(environment, seed, split, name, index) for name in _PLAYERS]
            if finished := [record for record in played if record]:
                records.append(finished[-1 - index % len(finished)])
        openings = {repr(record.play.views[0].prompts) for record in records}
        if len(records) > 1 and len(openings) == 1:
            self.report.note("Every seed and split opened with the same prompt.")
        if lost := self.report.episodes["scripted"] - self.report.wins["scripted"]:
            self.report.note(f"scripted_reply did not succeed in {lost} episodes.")
        return records

    def _problems(self, environment: Environment) -> Iterator[tuple[int, Split]]:
        for split in SPLITS:
            count = environment.problem_count(split)
            if count == 0:
                self.report.note(f"There are no {split} problems.")
            for index in range(self.episodes if count is None else min(count, self.episodes)):
                # Training seeds begin at 0, which is the one that `if seed:` drops.
                seed = index if split == "train" else problem_seed(split, 0, index)
                yield seed, split

    async def _play(
        self, environment: Environment, seed: int, split: Split, player: str, index: int
    ) -> _Record | None:
        """Plays the `index`-th problem with one of `_PLAYERS`. Returns None if that failed."""
        self._activity = f"playing {player} replies ({split} seed {seed})"
        # Once one episode was endless, the rest are only begun.
        limit = _FORKED_REPLIES if self.report.has("ending") else self.max_replies
        with self._catching("api"):
            game = await environment.begin(seed, split)
            play = Playthrough([game.view])
            try:
                await play.run(game, partial(_test_reply, player, index, seed), limit)
            except NoScript as reason:
                self.report.note(f"Perfect play is unchecked. {reason}")
                return None
            record = _Record(seed, split, play)
            if not play.is_over:
                fault = f"No end after {limit} replies while {self._activity}"
                self.report.add("ending", f"{fault}. Truncate long episodes.")
            elif not play.replies:
                self.report.add("api", f"Nobody is due after the reset ({record.problem}).")
            self._score(player, record)
            return record
        return None

    def _score(self, player: str, record: _Record) -> None:
        play, report = record.play, self.report
        may_be_luck = play.is_forfeit or play.is_restricted
        won = play.success and (player == "scripted" or not may_be_luck)
        returns = list(play.returns().values()) or [0.0]
        report.episodes[player] += 1
        report.returns[player] = report.returns.get(player, 0.0) + sum(returns) / len(returns)
        if won:
            report.wins[player] += 1
        if won and player != "scripted":
            last = f" The last was {play.replies[-1]!r:.100}." if play.replies else ""
            report.add("exploit", f"{player.title()} replies succeed ({record.problem}).{last}")

    # Playing again

    async def _check_replays(
        self, environment: Environment, second: Environment, records: list[_Record]
    ) -> None:
        for record in records:
            if difference := await self._replay(second, record, "seed"):
                self.report.add(
                    "seed",
                    f"{record.problem.capitalize()} does not reproduce: {difference}. "
                    "Draw all randomness from a generator made from the seed, which may be 0.",
                )
        if not self.report.has("seed"):  # or every fork would differ too
            for record in records:
                await self._check_forks(environment, record)

    async def _check_forks(self, environment: Environment, record: _Record) -> None:
        """Checks that neither other episodes nor other replies to a prompt change an episode."""

        async def another_episode(game: Game, reply: str) -> None:
            other = await environment.begin(record.seed + 1, record.split)
            await other.step(_allowed(other, "junk", JUNK[0]))

        async def other_replies(game: Game, reply: str) -> None:
            await game.step(reply)
            await game.step(_allowed(game, "junk", JUNK[0]))

        disturbances = {"another episode": another_episode, "other replies": other_replies}
        for name, disturb in disturbances.items():
            if self.report.has("api", "reward", "fork"):
                return
            if difference := await self._replay(environment, record, "fork", disturb):
                self.report.add(
                    "fork",
                    f"Forks share state ({record.problem}): with {name} played on the side, "
                    f"{difference}. Change no state in place, and keep none where forks share it: "
                    "in a class, a module, a global generator or a TextEnv's self.",
                )

    async def _replay(
        self, environment: Environment, record: _Record, kind: Kind, disturb: Disturbance | None = None
    ) -> str | None:
        """Plays `record` again, and describes the first difference, if any."""
        self._activity = f"forking ({record.problem})" if disturb else f"playing {record.problem} again"
        with self._catching(kind):
            game = await environment.begin(record.seed, record.split)
            for count, expected in enumerate(record.play.views):
                if count:
                    reply = record.play.replies[count - 1]
                    if disturb and count <= _FORKED_REPLIES:
                        await disturb(game, reply)
                    game = await game.step(reply)
                for part in _COMPARED:
                    first, second = getattr(expected, part), getattr(game.view, part)
                    if first != second:
                        return f"after {count} replies, {part} was {_contrast(first, second)}"
        return None

    async def _check_repeats(self, program: Environment, records: list[_Record]) -> None:
        """Notes whether a program can be forked. Most algorithms do not need that."""
        self._activity = "forking the program"
        try:
            for record in records:
                game = await program.begin(record.seed, record.split)
                for reply in record.play.replies[:_FORKED_REPLIES]:
                    if game.view.prompts:
                        await game.step(reply)  # takes the running program, so the next replays it
                        game = await game.step(reply)
        except InputError as error:
            self.report.note(str(error))

    # Other checks

    async def _check_problems(self, environment: Environment) -> None:
        """Runs the check that comes before every run."""
        self._activity = "sampling the problems"
        sample = await sample_problems(environment, self.id, self.args, SPLITS)
        self.report.examples = sample.examples
        for fault in sample.faults:
            self.report.add("problems", fault)

    async def _check_own_interface(self, raw: Any, records: list[_Record]) -> None:
        if any(record.play.is_restricted for record in records):
            self.report.note("Where there are choices or formats, fitting replies replaced the junk.")
            return
        self._activity = "playing through the environment's own reset and step"
        replies = islice(cycle(JUNK), self.max_replies)
        await self._call(partial(_check_api, raw, records[0].seed, records[0].split, replies))


async def _test_reply(player: str, index: int, seed: int, game: Game) -> str:
    """Returns the reply of one of `_PLAYERS` in the `index`-th problem."""
    view, reply = game.view, ""
    if player == "junk":
        reply = JUNK[(index + view.turn) % len(JUNK)]
    elif player == "echoed":
        reply = "\n".join(Chat.of(view.prompts[first_due(view)]).texts)
    elif player == "scripted":
        reply = await ask_script(game)
    return _allowed(game, player, reply, seed)


def _allowed(game: Game, player: str, reply: str, seed: int = 0) -> str:
    """Returns `reply`, or in its place one that fits where the environment has choices or a format."""
    if format := due_format(game.view):
        try:
            example = example_of(format, random.Random(derive_seed(player, reply, seed, game.view.turn)))
        except ValueError as error:
            raise InputError(f"The format of '{first_due(game.view)}' is refused: {error}") from None
        if player == "scripted" and (fault := misfit(reply, format)):
            raise InputError(f"scripted_reply gave {reply!r:.80}, which does not fit its format: {fault}.")
        return reply if player == "scripted" else example
    choices = due_choices(game.view)
    if not choices or reply in choices:
        return reply
    if player == "scripted":
        raise InputError(f"scripted_reply gave {reply!r:.80}, which is none of the choices.")
    return choices[derive_seed(player, reply, seed, game.view.turn) % len(choices)]


def _explain(error: Exception) -> str:
    if isinstance(error, Failure):  # which names its place itself
        return str(error)
    is_ours = isinstance(error, InputError | ScoringError)
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    place = users_line(traceback.extract_tb(error.__traceback__))
    return f"{masked(text)[:500].rstrip('.')}.{place}"


def _contrast(first: object, second: object) -> str:
    """Describes two values, cut to where they first differ."""
    one, other = repr(first), repr(second)
    pairs = enumerate(zip(one, other, strict=False))
    differs_at = next((place for place, (a, b) in pairs if a != b), 0)
    start = max(0, differs_at - 40)
    cut = "..." if start else ""
    return f"first {cut}{one[start : start + 80]} and then {cut}{other[start : start + 80]}"


# The rules of PettingZoo and Gymnasium that an environment can break without raising an error


def _check_api(env: Any, seed: int, split: Split, replies: Iterable[str]) -> None:
    """Plays one episode through the environment's own interface, and raises InputError for a fault.

    PettingZoo's `api_test` refuses string observations, so it is not used. Spaces go unchecked,
    as training never reads them.
    """
    start = env.reset(seed=seed, options={"split": split})
    if isinstance(env, AECEnv):
        _check_aec(env, replies)
    elif isinstance(env, ParallelEnv):
        _check_parallel(env, start[0], replies)
    elif isinstance(env, gymnasium.Env):
        for reply in replies:
            restart_clock()
            _, _, terminated, truncated, info = env.step(reply)
            _check_success(info)
            if terminated or truncated:
                break


def _check_aec(env: Any, replies: Iterable[str]) -> None:
    owed: dict[Any, float] = defaultdict(float)  # since each agent's last reply
    for reply in replies:
        if not env.agents:
            break
        restart_clock()
        _check_known(env, [*env.agents, *env.rewards])
        for name in ("rewards", "terminations", "truncations", "infos"):
            _check_covers(name, getattr(env, name), env.agents)
        agent = env.agent_selection
        if agent not in env.agents:
            raise InputError(f"agent_selection is {agent!r}, which is not among the agents {env.agents}.")
        _, reward, terminated, truncated, info = env.last(observe=False)
        _check_success(info)
        expected = owed.pop(agent, 0.0)
        if not math.isclose(checked_reward(agent, reward), expected, abs_tol=1e-5):
            raise InputError(
                f"last() gives '{agent}' the reward {reward}, but 'rewards' gave it {expected:g} "
                "since its last reply. In step(), zero the agent's _cumulative_rewards, set every "
                "entry of 'rewards', and end with _accumulate_rewards()."
            )
        env.step(None if terminated or truncated else reply)
        if not (terminated or truncated):
            for other, value in env.rewards.items():
                owed[other] += checked_reward(other, value)


def _check_parallel(env: Any, observations: Any, replies: Iterable[str]) -> None:
    for reply in replies:
        if not env.agents:
            break
        restart_clock()
        acting = [agent for agent in env.agents if agent in observations]
        actions = dict.fromkeys(acting, reply)
        observations, rewards, terminations, truncations, infos = env.step(actions)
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
    is_flag = isinstance(success, int | float | np.generic) and success in (0, 1)
    if success is not None and not is_flag:
        raise InputError(f"info['success'] must be true or false, not {success!r:.60}.")
