"""Loads a user's strategy, estimator and loss, and reports their mistakes by file and line."""

import contextlib
import inspect
import json
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.env.payoffs import reply_reward, shortfall
from marl_llm.errors import InputError, MaskedError
from marl_llm.rollout.tree import Node, Tree
from marl_llm.types import Episode, Move, Outcome, Trajectory
from marl_llm.utils.importing import import_callable

_PACKAGE = Path(__file__).parents[1]
_NAMED_ARG = re.compile(r"""\bargs(?:\[|\.get\()\s*["']([^"']+)["']\s*[,)\]]""")
_HARMLESS_ARGS = re.compile(r"\bargs = \w+\.args$|(?<!\*)\*args\b", re.MULTILINE)


class OwnStrategy:
    """The strategy that `algorithm.rollout` names. It crosses Ray as that name."""

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._name = f"algorithm.rollout: {reference}"

    @classmethod
    def load(cls, reference: str) -> "OwnStrategy":
        """Imports the strategy at once, so that a mistake shows before a model loads."""
        strategy = cls(reference)
        _ = strategy.function
        return strategy

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnStrategy, (self._reference,)

    @cached_property
    def function(self) -> Callable[..., Any]:
        function = import_callable(self._reference, "algorithm.rollout")
        if not inspect.iscoroutinefunction(function):
            raise InputError(f"{self._name} must be defined with `async def`.")
        _check_parameters(function, self._name, "tree", "settings")
        return function

    async def __call__(self, tree: Tree, settings: AlgorithmSettings) -> list[Node]:
        try:
            with blaming(self._name):
                return await self.function(tree, settings)
        except InputError:
            # A failed tree gives no more children, which a strategy need not expect.
            if tree.failure:
                return []
            raise


def own_estimator(reference: str) -> Callable[..., Any]:
    """Returns the function or class that `algorithm.advantage` names, after checking its form."""
    name = f"algorithm.advantage: {reference}"
    declared = import_callable(reference, "algorithm.advantage")
    if not inspect.isclass(declared):
        _check_parameters(declared, name, "episode", "settings")
        return declared

    _check_parameters(declared, name)
    defined = [key for key in ("state", "restore") if hasattr(declared, key)]
    if len(defined) == 1:
        raise InputError(f"{name} needs both state() and restore(state) to resume.")
    if not any("__call__" in vars(base) for base in declared.__mro__):
        raise InputError(f"{name} needs a method __call__(self, episodes, settings).")
    return declared


def own_loss(reference: str) -> Callable[..., Any]:
    """Returns the function that `algorithm.loss` names, with its errors and its result checked."""
    name = f"algorithm.loss: {reference}"
    function = import_callable(reference, "algorithm.loss")
    _check_parameters(function, name, "tokens", "settings")

    def checked_loss(tokens: Any, settings: AlgorithmSettings) -> Any:
        with blaming(name):
            losses = function(tokens, settings)
        if not isinstance(losses, type(tokens.logprobs)) or losses.shape != tokens.logprobs.shape:
            raise InputError(f"{name} must return a tensor with one value for each token.")
        if tokens.logprobs.requires_grad and not losses.requires_grad:
            raise InputError(f"{name} has no gradient. Compute it from tokens.logprobs.")
        return losses

    return checked_loss


def own_source(settings: AlgorithmSettings) -> str | None:
    """Returns the text of the files of a user's parts, and of those that they import.

    Libraries are left out. It is None if some text cannot be had, as in a notebook.
    """
    parts = [import_callable(name, f"algorithm.{key}") for key, name in settings.own_code().items()]
    modules: list[Any] = list(dict.fromkeys(inspect.getmodule(part) for part in parts))
    try:
        for module in modules:  # grows as it is read
            imported = dict.fromkeys(map(inspect.getmodule, list(vars(module).values())))
            modules += [other for other in imported if other not in modules and _may_read(other)]
        return "\n".join(Path(module.__file__).read_text("utf-8") for module in modules)
    except (AttributeError, OSError, TypeError, ValueError):
        return None


def _may_read(module: ModuleType | None) -> bool:
    """Whether `module` is a user's or a built-in method's, and so may read a method's settings."""
    path = Path(getattr(module, "__file__", None) or __file__)  # a built-in module has none
    roots = (_PACKAGE, Path(sysconfig.get_path("stdlib")))
    is_library = "site-packages" in path.parts or any(root in path.parents for root in roots)
    return not is_library or path.parent == _PACKAGE / "methods"


def unread_args(settings: AlgorithmSettings, source: str) -> Iterator[tuple[str, str]]:
    """Yields each key of `algorithm.args` that `source` seems not to read, with the reason.

    It judges only code that names every key that it reads, as in `settings.args.get("width")`.
    """
    other_uses = _HARMLESS_ARGS.sub("", _NAMED_ARG.sub("", source))
    if re.search(r"\bargs\b", other_uses):
        return
    read = sorted(set(_NAMED_ARG.findall(source)))
    known = f"only {', '.join(read)}" if read else "no key"
    reason = f"unless other code reads it: your method's files name {known} in settings.args"
    for key in settings.args:
        if key not in read:
            yield f"algorithm.args.{key}", reason


def json_copy(value: Any, what: str) -> Any:
    """Returns `value` as a checkpoint would give it back. An error calls it `what`."""
    try:
        restored = json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{what} must hold only JSON values: dicts, lists, text, numbers and None. {error}."
        ) from None
    _check_keys_are_text(value, what)
    return restored


def _check_keys_are_text(value: Any, what: str) -> None:
    """JSON turns the key 1 into "1" without a word, and a resumed run would not find it."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise InputError(f"{what} has the key {key!r}, but JSON's keys must be text.")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys_are_text(item, what)


def with_own_replies_only(episode: Episode) -> Episode:
    """Returns `episode` with each own play's decisions cut down to that play's replies.

    A role's figures average over all candidates of such a decision. But a user's strategy may have
    chosen by their rewards how many to sample, or which to play on from.
    """
    plays = [
        replace(play, moves=[_alone(episode, play, index) for index in range(len(play.moves))])
        for play in episode.fair_plays()
    ]
    decisions = [move.decision for play in plays for move in play.moves]
    return replace(episode, unselected=plays, decisions=episode.decisions + decisions)


def _alone(episode: Episode, play: Trajectory, index: int) -> Move:
    """Returns a copy of a move of `play` with no siblings, and with its reward in that play."""
    decision, candidate = play.moves[index]
    each_reply = episode.rewards_each_reply
    end = len(play.moves)
    if each_reply:  # its reward comes at once, or with the last reply of a joint action
        for place in range(index, end):
            if decision.agent in play.moves[place].candidate.rewards:
                end = place + 1
                break
    ending = play.ending if end == len(play.moves) else None
    candidate = replace(candidate, reward=None, outcomes=())
    if ending != "unscored":
        candidate.reward = reply_reward(play.moves[index:end], each_reply)
        lacking = shortfall(ending, play.moves[:end], decision.agent, each_reply)
        candidate.outcomes = (Outcome(candidate.reward, lacking),)
    return Move(replace(decision, candidates=[candidate]), candidate)


def _check_parameters(function: Callable[..., Any], name: str, *parameters: str) -> None:
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        wanted = f"the arguments ({', '.join(parameters)})" if parameters else "no arguments"
        raise InputError(f"{name} must take {wanted}. Settings go in algorithm.args.") from None


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns an exception in a user's code into an InputError with `name`, the file and the line.

    One that our own code raised, such as a sampler's fault, passes as it is.
    """
    try:
        yield
    except Exception as error:
        kind = type(error).__name__
        frames = traceback.extract_tb(error.__traceback__)[2:]  # those below the `with` block
        # The learner answers torch's OutOfMemoryError with smaller micro-batches.
        if isinstance(error, MaskedError) or kind == "OutOfMemoryError" or _is_ours(frames):
            raise
        theirs = [frame for frame in frames if not _in_package(frame)]
        where = "".join(traceback.format_list(theirs)).rstrip()
        raise InputError(f"{name} raised {kind}: {error}\n{where}") from error


def _is_ours(frames: list[traceback.FrameSummary]) -> bool:
    """Whether our code ran after the last line of the user's file, where `frames` begin."""
    for frame in reversed(frames):
        if _in_package(frame):
            return True
        if frame.filename == frames[0].filename:
            break
    return False


def _in_package(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(_PACKAGE)
