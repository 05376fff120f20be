"""L2T (Learning to Think): a dense reward for the information that each step of a reply gains.

Here a step is a piece of reasoning within one reply, and its gain is how much likelier the right
answer is after it than before it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from marl_llm.algorithms.groups import Advantages, normalize
from marl_llm.config.fields import Count, NonNegative, Weight
from marl_llm.errors import InputError
from marl_llm.recipes import SettingsWithRoles
from marl_llm.training.recipe import Recipe, RecipeContext, RecipeResult, Step
from marl_llm.types import Candidate, Episode, Move, Reward, SftExample

_ALGORITHMS = ("at_grpo", "grpo", "flow_grpo")
_Steps = list[list[int]]  # for each step of a reply, the places of its sampled tokens


class L2tSettings(SettingsWithRoles):
    """`recipes.l2t`."""

    weight: Weight = 0.8
    length_penalty: NonNegative = 0.001
    max_steps: Count = 8
    cue: str = "\nThe answer is"


class L2t(Recipe):
    """Rewards each step of a reply for its gain, and charges for the reply's length."""

    Settings = L2tSettings

    def __init__(self, context: RecipeContext, settings: L2tSettings) -> None:
        super().__init__(context, settings)
        self._algorithm = algorithm = context.config.algorithm
        self._roles = context.roles("recipes.l2t", settings.roles)
        if algorithm.name not in _ALGORITHMS or algorithm.advantage or algorithm.divide_by_mean:
            raise InputError(
                "recipes.l2t makes its own advantages within groups, so it needs "
                f"{', '.join(_ALGORITHMS)}, and no algorithm.advantage or divide_by_mean."
            )
        game = context.begin(0)
        if game and not game.view.answer:
            raise InputError("recipes.l2t needs the right answer. Give the environment a reference_answer.")

    def adjust_advantages(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        groups = [group for episode in episodes for group in self._groups(episode)]
        steps = {move: self._steps(move) for group in groups for move in group}
        chances = self._answer_chances(step, steps)
        divide_by_std = self._algorithm.divide_by_std is not False
        token_cost = self.settings.weight * self.settings.length_penalty
        adjusted: Advantages = {}
        for group in groups:
            # Outcomes are raised to 0 or more: spread over more tokens, a negative one would shrink.
            floor = min(0.0, *group.values())
            rewards = [
                self._token_rewards(move.candidate, outcome - floor, steps[move], chances[move])
                for move, outcome in group.items()
            ]
            advantages = token_advantages(rewards, divide_by_std, token_cost)
            adjusted.update(zip((move.candidate for move in group), advantages, strict=True))
        gains = [chances[move][-1] - chances[move][0] for move in steps]
        return RecipeResult({"l2t/gain": fmean(gains)} if gains else {}, adjusted)

    def _groups(self, episode: Episode) -> list[dict[Move, float]]:
        """Returns the trained replies of each agent and turn, with their outcomes."""
        outcomes = self._outcomes(episode)
        groups: dict[tuple[str, int], dict[Move, float]] = defaultdict(dict)
        for decision, reply in episode.moves():
            is_trained = reply.reward and reply.advantage is not None
            if is_trained and decision.role in self._roles and decision.answer:
                groups[decision.agent, decision.turn][Move(decision, reply)] = outcomes[reply]
        return list(groups.values())

    def _outcomes(self, episode: Episode) -> dict[Candidate, float]:
        """Returns the reward that the algorithm gives each reply."""
        weight = self._algorithm.team_weight
        if self._algorithm.name == "flow_grpo":
            return {
                reply: weight * play.rewards.get(decision.agent, Reward()).team
                for play in episode.trajectories
                for decision, reply in play.moves
            }
        return {reply: (reply.reward or Reward()).total(weight) for _, reply in episode.moves()}

    def _steps(self, move: Move) -> _Steps:
        """Cuts a reply into steps. One ends with a line, or with a block of thinking."""
        completion = move.candidate.completion
        tokenizer = self.context.clients[move.decision.role].tokenizer
        sampled = [place for place, is_sampled in enumerate(completion.loss_mask) if is_sampled]
        # The last step keeps a token of text, beside any that ends the turn.
        kept_for_last = 2 if completion.stop_reason == "eos" else 1
        ends = []
        text = ""
        for length, place in enumerate(sampled[:-kept_for_last], 1):
            text += tokenizer.decode(completion.token_ids[place : place + 1])
            if "\n" in text.lstrip() or "</think>" in text:
                ends.append(length)
                text = ""
        lines_per_step = math.ceil((len(ends) + 1) / self.settings.max_steps)
        cuts = [0, *ends[lines_per_step - 1 :: lines_per_step], len(sampled)]
        return [sampled[start:end] for start, end in pairwise(cuts)]

    def _answer_chances(self, step: Step, steps: dict[Move, _Steps]) -> dict[Move, list[float]]:
        """Returns the right answer's probability before each step of a reply, and after the last."""
        probes = {}
        for move, reply_steps in steps.items():
            completion = move.candidate.completion
            text_length = len(completion.token_ids)
            if completion.stop_reason == "eos":
                text_length -= 1
            ends = [*(places[0] for places in reply_steps), text_length]
            probes[move] = [self._probe(move, end) for end in ends]
        logprobs = iter(step.learners.logprobs([probe for move in steps for probe in probes[move]]))
        return {move: [math.exp(next(logprobs)) for _ in probes[move]] for move in steps}

    def _probe(self, move: Move, end: int) -> SftExample:
        """Returns an example that scores the right answer after `end` tokens and the cue."""
        client = self.context.clients[move.decision.role]
        cue = client.encode_span(self.settings.cue, "tool").token_ids
        answer = client.encode_span(f" {move.decision.answer}", "tool").token_ids
        written = move.candidate.completion.token_ids[:end]
        ids = (*move.decision.prompt_ids, *written, *cue, *answer)[-client.context :]
        answer_start = max(len(ids) - len(answer), 1)
        return SftExample(client.policy, ids, tuple(range(answer_start, len(ids))))

    def _token_rewards(
        self, reply: Candidate, outcome: float, steps: _Steps, chances: list[float]
    ) -> list[float]:
        rewards = []
        by_step = step_rewards(chances, outcome, self.settings.weight)
        for reward, places in zip(by_step, steps, strict=True):
            rewards += shared_out(reward, [-reply.completion.logprobs[place] for place in places])
        return rewards


def step_rewards(chances: Sequence[float], outcome: float, weight: float) -> list[float]:
    """Returns each step's reward: an equal share of `outcome`, plus `weight` times its gain.

    `chances` are the probabilities of the right answer, before the first step and after each.
    """
    steps = len(chances) - 1
    return [outcome / steps + weight * (after - before) for before, after in pairwise(chances)]


def shared_out(reward: float, surprisals: Sequence[float]) -> list[float]:
    """Divides a step's `reward` among its tokens, in proportion to their `surprisals`."""
    total = sum(surprisals)
    if total > 0:
        return [reward * (surprisal / total) for surprisal in surprisals]
    return [reward * (1 / len(surprisals)) for _ in surprisals]


def token_advantages(
    group: Sequence[list[float]], divide_by_std: bool, token_cost: float = 0.0
) -> list[float | list[float]]:
    """Returns each reply's advantages, from the token rewards of all replies in its `group`.

    The cost is spread over the group's mean length. Over a reply's own it would be equal for all.
    """
    from scipy.stats import trim_mean

    mean_length = fmean(map(len, group))
    means = [float(trim_mean(rewards, 0.025)) for rewards in group]
    costs = [token_cost * len(rewards) / mean_length for rewards in group]
    scores = [mean - cost for mean, cost in zip(means, costs, strict=True)]
    advantages: list[float | list[float]] = []
    for rewards, mean, relative in zip(group, means, normalize(scores, divide_by_std), strict=True):
        # A negative mean would flip the signs, and one of terms that nearly cancel would blow up.
        can_divide = mean >= max(1e-6, 0.1 * fmean(map(abs, rewards)))
        if can_divide:
            advantages.append([relative * reward / mean for reward in rewards])
        else:
            advantages.append(relative)
    return advantages
