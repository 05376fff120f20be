"""The phases of a training step. `loop.py` calls them in order."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from marl_llm.algorithms import choose_algorithm
from marl_llm.algorithms.dynamic_sampling import refill_size, with_signal
from marl_llm.algorithms.unfinished import cap_advantages, rank_unfinished
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.env.payoffs import show_a_game
from marl_llm.env.splits import problem_seed
from marl_llm.learning.group import LearnerGroup, LocalLearnerGroup
from marl_llm.monitoring.alerts import Alerts, check_called
from marl_llm.monitoring.logger import RunLogger
from marl_llm.monitoring.metrics import (
    outcome_metrics,
    reply_metrics,
    role_metrics,
    staleness_metrics,
    token_metrics,
)
from marl_llm.policies.policy import distinct
from marl_llm.recipes.base import RecipeResult, Step
from marl_llm.rollout.runner import RolloutRequest, RolloutRunner
from marl_llm.rollout.schedule import AsyncSchedule, SyncSchedule
from marl_llm.rollout.strategies import independent
from marl_llm.runs.checkpoints import Checkpoint, keep_if_best
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.trained import TrainingRecord
from marl_llm.training.local import LocalRuntime, launch_sharded
from marl_llm.training.preflight import RunSpec
from marl_llm.training.validation import evaluation_seeds, score_validation
from marl_llm.types import Episode, SftBatch, TrainBatch

log = logging.getLogger("marl_llm")
Metrics = dict[str, float]


class Trainer:
    """Loads the models and starts the samplers and learners, in this process or on Ray.

    Args:
        spec: the checked run.
        folder: where checkpoints go.
        resources: closing it stops all that the trainer started.
    """

    def __init__(self, spec: RunSpec, folder: RunFolder, resources: contextlib.ExitStack) -> None:
        self.spec = spec
        self.folder = folder
        self.config = config = spec.config
        self._algorithm = spec.algorithm
        self._trained = [policy.name for policy in distinct(spec.team_spec.policies) if policy.trained]
        self._recipes = list(spec.recipes.values())
        self._role_of = {agent: spec.environment.role(agent) for agent in spec.environment.agents}
        self._is_game = bool(spec.algorithm.settings.game)
        self._tokens = 0
        self._refilled = 0  # the problems that dynamic sampling has added so far
        self._resumed_at = 0
        self._imitated: list[RecipeResult] = []  # in this step
        self.runner, self.learners = self._start(resources)
        self._schedule = SyncSchedule(self.runner, self._request)
        if ahead := config.train.max_staleness:
            self._schedule = AsyncSchedule(self.runner, self._request, ahead, config.train.steps)
        resources.callback(self._schedule.close)
        trained_roles = [role for role, policy in spec.team_spec.policies.items() if policy.trained]
        self.alerts = Alerts(trained_roles, config.sampling.ignore_eos, config.env.max_failures)

    def roll_out(self, step: int) -> tuple[list[Episode], Metrics]:
        """Plays the problems of `step`, and returns their episodes with the sampler's metrics."""
        episodes, tokens = self._schedule.step(step)
        self.alerts.after_rollout(episodes)
        self.alerts.check_crash_streak(self._play_outside_steps)
        if step == 1 and self.spec.environment.is_program:
            check_called(episodes, self.spec.team_spec.policies)
        self._prepare(episodes)
        metrics = token_metrics(tokens)
        if episodes and self._algorithm.settings.dynamic_sampling:
            metrics = self._refill(step, episodes, metrics)
        return episodes, metrics | staleness_metrics(episodes, step, self._trained)

    def compute_advantages(self, episodes: list[Episode], step: int) -> Metrics:
        """Stores an advantage on each reply of `episodes` that is to be trained on."""
        metrics = self.learners.compute_advantages(episodes)
        for recipe in self._recipes:
            result = recipe.adjust_advantages(self._step(step), episodes)
            self._algorithm.assign(episodes, result.advantages)
            metrics |= self._collect([result])
        if self._algorithm.critic or self._algorithm.running_baseline:
            cap_advantages(episodes)
        return metrics

    def update(self, episodes: Sequence[Episode], step: int) -> Metrics:
        """Trains every policy on `episodes`, and publishes the new weights as version `step`."""
        now = self._step(step)
        kept = with_signal(episodes, self._trained) if self._algorithm.settings.dynamic_sampling else episodes
        additions = [recipe.extend_batch(now, kept) for recipe in self._recipes]
        replayed = [move for addition in additions for move in addition.replayed]
        sft = next((addition.sft for addition in additions if addition.sft), SftBatch())
        metrics = self._collect(additions) | self.learners.update(TrainBatch(kept, replayed, sft), step)
        metrics |= self._collect(recipe.after_update(now, episodes) for recipe in self._recipes)
        self.publish(step)
        metrics |= self._collect(recipe.after_publish(now, episodes) for recipe in self._recipes)
        self._tokens += sum(episode.sampled_tokens for episode in episodes)
        return metrics | {"train/tokens_so_far": self._tokens}

    def is_finished(self, step: int) -> bool:
        """Whether training ends after `step`, at `train.steps` or `train.max_tokens`."""
        train = self.config.train
        return step >= train.steps or (train.max_tokens is not None and self._tokens >= train.max_tokens)

    def publish(self, version: int) -> None:
        """Gives the samplers the trained policies' current weights, numbered `version`."""
        adapters = self.learners.adapters()
        for policy in self._trained:
            self.runner.sampler.publish(policy, adapters[policy], version)

    def record(self, logger: RunLogger, step: int, episodes: Sequence[Episode]) -> Metrics:
        """Writes the `episodes` of `step` to `logger`, and returns the metrics that describe them."""
        logger.episodes(step, episodes)
        self._record_trained(step, episodes)
        outcomes = outcome_metrics(episodes)
        if self._is_game:
            outcomes |= role_metrics(episodes, self._role_of, game=True)
        metrics = {f"train/{name}": value for name, value in outcomes.items()}
        metrics |= reply_metrics(episodes, self.config.algorithm.team_weight)
        self.alerts.after_training(episodes, metrics)
        return metrics

    def validate(self, logger: RunLogger, step: int) -> Metrics:
        """Scores the team on validation problems, and keeps the adapters of `step` if they are the best."""
        seeds = evaluation_seeds(self.spec.environment, self.config.eval, "validation")
        episodes = self._schedule.play(RolloutRequest.evaluation(seeds, "validation", self.config.eval))
        logger.validation(step, episodes)
        self.alerts.after_evaluation(episodes)
        is_listed = self.spec.environment.problem_count("validation") is not None
        held_out = self._trained_on.held_out(episodes, is_listed)
        metrics = score_validation(held_out.episodes, self.config.eval, self._role_of, self._is_game)
        metrics["eval/trained_problems"] = held_out.trained_problems
        metrics["eval/seen_prompts"] = held_out.seen_prompts
        keep_if_best(self.folder, step, metrics, self.learners.adapter_files, self.config.eval.best_by)
        return metrics

    def checkpoint(self, step: int) -> Checkpoint:
        """Returns the checkpoint of `step`. Its tensors are the live ones, which the next update changes."""
        notes = {
            "tokens": self._tokens,
            "refilled": self._refilled,
            "game": self._is_game,
            "recipes": {name: recipe.state for name, recipe in self.spec.recipes.items()},
        }
        state = self.learners.state()
        for name, recipe in self.spec.recipes.items():
            state |= {f"recipe/{name}/{key}": tensor for key, tensor in recipe.tensors().items()}
        return Checkpoint(step, self.learners.adapter_files(), state, notes=notes)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Puts the learners, the recipes and the samplers back to `checkpoint`."""
        self.learners.restore(checkpoint.state)
        for name, recipe in self.spec.recipes.items():
            recipe.state = checkpoint.notes["recipes"][name]
            prefix = f"recipe/{name}/"
            own = {
                key.removeprefix(prefix): each
                for key, each in checkpoint.state.items()
                if key.startswith(prefix)
            }
            recipe.restore(self._step(checkpoint.step), own)
        self._tokens = checkpoint.notes["tokens"]
        self._refilled = checkpoint.notes.get("refilled", 0)
        self._resumed_at = checkpoint.step

        if checkpoint.notes.get("game") and not self._is_game:
            self._train_as_game()
        self.publish(checkpoint.step)

    def finish(self, step: int) -> None:
        """Lets the recipes write their reports, once the last `step` is saved."""
        self.alerts.check_any_reply_works(self._play_outside_steps)
        for recipe in self._recipes:
            recipe.on_train_end(self._step(step), self.folder)

    def _start(self, resources: contextlib.ExitStack) -> tuple[RolloutRunner, LearnerGroup]:
        if self.config.ray.in_use:
            from marl_llm.cluster.launch import launch

            return launch(self.spec.team_spec, resources)
        if self.config.train.ranks > 1:
            return launch_sharded(self.spec.team_spec, self.spec.environment, resources)
        runtime = LocalRuntime(self.spec.team_spec, overlap=self.config.train.max_staleness > 0)
        resources.callback(runtime.sampler.close)
        return runtime.runner(self.spec.environment), LocalLearnerGroup(runtime.pool, self._trained)

    @cached_property
    def _trained_on(self) -> TrainingRecord:
        return TrainingRecord(self.folder, self.config, self._resumed_at)

    def _record_trained(self, step: int, episodes: Sequence[Episode]) -> None:
        prompts = [prompt for result in self._imitated for prompt in result.first_prompts]
        chats = [chat for result in self._imitated for chat in result.chats]
        self._trained_on.add_step(step, episodes, prompts, chats)
        self._imitated.clear()

    def _prepare(self, episodes: Sequence[Episode]) -> None:
        """Readies a step's `episodes` for the advantage function."""
        if self.config.algorithm.game is None and not self._is_game and show_a_game(episodes):
            log.info("The agents have payoffs of their own, so the run trains them as a game's from here.")
            self._train_as_game()
        for episode in episodes:
            episode.shows_game = self._is_game
        rank_unfinished(episodes, self._algorithm.settings.team_weight)

    def _train_as_game(self) -> None:
        """Catches up with a game that the stand-in replies before the run had only drawn."""
        self._is_game = True
        self._algorithm = choose_algorithm(self.config.algorithm.model_copy(update={"game": True}))

    def _step(self, number: int) -> Step:
        return Step(number, self.learners, self._schedule.play, self.runner.sampler)

    def _collect(self, results: Iterable[RecipeResult]) -> Metrics:
        """Counts the recipes' tokens and imitated prompts, and returns their metrics."""
        metrics: Metrics = {}
        for result in results:
            self._tokens += result.tokens
            self._imitated.append(result)
            metrics |= result.metrics
        return metrics

    def _request(self, step: int) -> RolloutRequest:
        """Returns the problems that `step` plays: the next of the run's stream, or a recipe's choice."""
        count = self.config.train.episodes_per_step
        request = self._request_at(step, {index: (step - 1) * count + index for index in range(count)})
        for recipe in self._recipes:
            request = recipe.select_problems(self._step(step), request)
        return request

    def _request_at(self, step: int, positions: Mapping[int, int]) -> RolloutRequest:
        """`positions` holds, by its index in the step, each problem's position in the run's stream."""
        seed = self.config.seed
        problems = [(index, problem_seed("train", seed, position)) for index, position in positions.items()]
        return RolloutRequest(
            problems, "train", (seed, step), self._algorithm.strategy, self._algorithm.settings
        )

    def _play_outside_steps(self, count: int) -> list[Episode]:
        """Plays the run's first `count` problems once more, outside any step."""
        request = self._request_at(0, {index: index for index in range(count)})
        once = AlgorithmSettings(group_size=1)
        return self._schedule.play(replace(request, strategy=independent, settings=once))

    def _refill(self, step: int, episodes: list[Episode], tokens: Metrics) -> Metrics:
        """Adds to `episodes` until a batch's worth has a signal. Returns the metrics of the whole step."""
        wanted = len(episodes)
        found = self._count_signals(episodes)
        metrics = Counter(tokens)
        for _ in range(self._algorithm.settings.max_refills):
            if not (size := refill_size(wanted, found, len(episodes))):
                break
            # Refills walk the stream backwards, so no problem comes twice before all have come once.
            first = wanted - self._refilled - 1
            indices = range(len(episodes), len(episodes) + size)
            more, counts = self._schedule.play_now(self._request_at(step, {n: first - n for n in indices}))
            self.alerts.after_rollout(more)
            episodes += more
            self._prepare(episodes)
            found += self._count_signals(more)
            metrics.update(token_metrics(counts))
        self._refilled += len(episodes) - wanted
        return {**metrics, "train/refilled": len(episodes) - wanted, "train/episodes_with_signal": found}

    def _count_signals(self, episodes: Sequence[Episode]) -> int:
        self._algorithm.assign(episodes, self._algorithm.advantages(episodes))
        return len(with_signal(episodes, self._trained))
