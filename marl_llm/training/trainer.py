"""The phases of a training step. `loop.py` calls them in order."""

import contextlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from marl_llm.algorithms import Metrics
from marl_llm.algorithms.groups import assigned_advantages, refill_size, with_signal
from marl_llm.algorithms.own_code import with_own_replies_only
from marl_llm.algorithms.unfinished import rank_unfinished
from marl_llm.cluster.start import start_workers
from marl_llm.config.schema import TOKEN_BUDGETS
from marl_llm.env.payoffs import show_a_game
from marl_llm.monitoring.alerts import Alerts
from marl_llm.monitoring.diagnosis import Diagnosis, reply_patterns
from marl_llm.monitoring.logger import RunLogger
from marl_llm.monitoring.metrics import (
    outcome_metrics,
    reply_metrics,
    role_metrics,
    staleness_metrics,
    token_metrics,
)
from marl_llm.policies.policy import distinct
from marl_llm.rollout.runner import RolloutRequest, play_once
from marl_llm.rollout.schedule import Overlap, Played
from marl_llm.runs.best import leading_measure, measure_of, measure_text, reports_success, write_untrained
from marl_llm.runs.checkpoints import Checkpoint, keep_if_best
from marl_llm.runs.folder import RunFolder, computed_tokens, read_metrics
from marl_llm.runs.trained import TrainingRecord
from marl_llm.training.first_prompts import check_roles_called
from marl_llm.training.preflight import RunSpec
from marl_llm.training.recipe import Step
from marl_llm.training.recipe_set import Results, extended_batch
from marl_llm.training.validation import Trend, evaluation_seeds, score_validation, team_reward
from marl_llm.types import Episode, TrainBatch
from marl_llm.utils.aio import run_sync
from marl_llm.utils.files import Harmless
from marl_llm.utils.seeding import problem_seed

log = logging.getLogger("marl_llm")


class Trainer:
    """Loads the models and starts the samplers and learners, and then does each phase of a step.

    Closing `resources` stops all that it started.
    """

    def __init__(self, spec: RunSpec, folder: RunFolder, resources: contextlib.ExitStack) -> None:
        config, policies, environment = spec.config, spec.team_spec.policies, spec.environment
        self.spec = spec
        self.folder = folder
        self.config = config
        self.algorithm = spec.algorithm
        self._recipes = spec.recipes
        self._trained = [policy.name for policy in distinct(policies) if policy.trained]
        self._role_of = {agent: environment.role(agent) for agent in environment.agents}
        self._tokens = 0  # sampled or imitated so far
        self._computed = 0  # the tokens that have gone through a model so far
        self._share_before = 0.0  # of the run's length, before the latest step
        self._unbooked = 0  # those of the step under way's rollout
        self._refilled = 0  # the problems that dynamic sampling has added so far
        self._resumed_at = 0
        self._recipe_results: Results = []  # of this step

        self.runner, self.learners = start_workers(spec.team_spec, environment, resources)
        self._recipes.mask_gradients(spec.team_spec, self.learners)
        self._overlap = None
        if config.train.max_staleness:
            ahead, last = config.train.max_staleness, config.train.steps
            self._overlap = Overlap(self.runner, self._request, ahead, last)
            resources.callback(self._overlap.close)
        self._trained_roles = [role for role, policy in policies.items() if policy.trained]
        self.alerts = Alerts(max_failures=config.env.max_failures)
        self._diagnosing = Harmless("The diagnosis")

    @property
    def is_game(self) -> bool:
        """Whether the agents are opponents, as far as the run knows by now."""
        return bool(self.algorithm.settings.game)

    def roll_out(self, step: int) -> tuple[list[Episode], Metrics]:
        """Plays the problems of `step`, and returns their episodes with the sampler's metrics."""
        self._share_before = self._share_done(step - 1)
        if self._overlap:
            episodes, token_counts = self._overlap.step(step)
        else:
            episodes, token_counts = self._play_and_count(self._request(step))
        self.alerts.after_rollout(episodes)
        self.alerts.check_crash_streak(self._play_outside_steps)
        if step == 1:
            check_roles_called(self.spec.team_spec, self.spec.environment, episodes)
        self._prepare(episodes)
        metrics = token_metrics(token_counts)
        if episodes and self.algorithm.settings.dynamic_sampling:
            metrics = self._refill(step, episodes, metrics)
        self._unbooked = computed_tokens(metrics)
        return episodes, metrics | staleness_metrics(episodes, step, self._trained)

    def compute_advantages(self, episodes: list[Episode], step: int) -> Metrics:
        """Stores an advantage on each reply of `episodes` that is to be trained on."""
        metrics = self.algorithm.assign_advantages(episodes, self.learners)
        return metrics | self._call_recipes("adjust_advantages", step, episodes)

    def update(self, episodes: Sequence[Episode], step: int) -> Metrics:
        """Trains every policy on `episodes`, and publishes the new weights as version `step`."""
        kept = episodes
        if self.algorithm.settings.dynamic_sampling:
            kept = with_signal(episodes, assigned_advantages(episodes), self._trained)
        metrics = self._call_recipes("extend_batch", step, kept)
        batch = extended_batch(kept, self._recipe_results) if self._recipes else TrainBatch(kept)
        metrics |= self.learners.update(batch, step, self.config.train.share_of_tokens(self._spent))
        metrics |= self._call_recipes("after_update", step, episodes)
        self.publish(step)
        metrics |= self._call_recipes("after_publish", step, episodes)
        self._tokens += sum(episode.sampled_tokens for episode in episodes)
        self._computed += self._unbooked + computed_tokens(metrics)
        return metrics | self._spent

    def publish(self, version: int) -> None:
        """Gives the samplers the trained policies' current weights, numbered `version`."""
        adapters = self.learners.adapters()
        for policy in self._trained:
            self.runner.sampler.publish(policy, adapters[policy], version)

    def record(self, logger: RunLogger, step: int, episodes: Sequence[Episode]) -> Metrics:
        """Writes the `episodes` of `step` to `logger`, and returns their metrics."""
        logger.episodes(step, episodes)
        results, self._recipe_results = self._recipe_results, []
        imitated = [prompt for _, result in results for prompt in result.first_prompts]
        chats = [chat for _, result in results for chat in result.chats]
        self._trained_on.add_step(step, episodes, imitated, chats)

        outcomes = outcome_metrics(episodes)
        if (reward := team_reward(episodes, 1, self._role_of, self.is_game)["reward"]) is not None:
            outcomes["reward"] = reward
        if self.is_game:
            self.folder.note_game(True)  # this step may have shown it
            outcomes |= role_metrics(episodes, self._role_of, game=True)
        metrics = {f"train/{name}": value for name, value in outcomes.items()}
        measured = episodes
        if self.algorithm.settings.rollout:
            measured = [with_own_replies_only(episode) for episode in episodes]
        metrics |= reply_metrics(measured, self.algorithm.settings.team_weight)
        self.alerts.check_limits(episodes)
        with self._diagnosing.attempt():
            metrics |= reply_patterns(episodes)
        return metrics

    def diagnose(self, metrics: Metrics) -> Metrics:
        """Warns of what a step's `metrics` and those before show to be wrong. Returns the findings."""
        with self._diagnosing.attempt():
            return self._diagnosis.after_step(metrics, self.is_game)
        return {}

    def validate_untrained(self, logger: RunLogger) -> None:
        """Scores the team before its first step, if the run validates, and stores the metrics."""
        self.folder.untrained.unlink(missing_ok=True)  # of an earlier start that saved no step
        if self.config.eval.every:
            log.info("Validating the untrained team.")
            metrics = self._score(self._play_validation())
            measure = leading_measure(self.config.eval.best_by, reports_success([metrics]))
            if (value := metrics.get(f"eval/{measure}")) is not None:
                log.info("Untrained: validation %s", measure_text(measure, value))
            write_untrained(self.folder, metrics, measure_of(self.config))
            logger.untrained(metrics)

    def validate(self, logger: RunLogger, step: int) -> Metrics:
        """Scores the team on validation problems, and keeps its adapters if they are the best."""
        episodes = self._play_validation()
        logger.validation(step, episodes)
        self.alerts.after_validation(episodes)
        metrics = self._score(episodes)
        keep_if_best(self.folder, step, metrics, self.learners.adapter_files, self.config.eval.best_by)
        with self._diagnosing.attempt():
            metrics |= self._trend.after_validation(step, metrics, self.is_game)
        return metrics

    def is_finished(self, step: int) -> bool:
        """Whether training ends after `step`, at `train.steps` or at a budget of tokens."""
        return self._share_done(step) >= 1

    def validates(self, step: int) -> bool:
        """Whether a validation follows `step`, the latest."""
        return self.config.eval.is_due(step, self._share_before, self._share_done(step))

    def checkpoint(self, step: int) -> Checkpoint:
        """Returns the checkpoint of `step`. Its tensors are live: the next update changes them."""
        notes = {
            "tokens": self._tokens,
            "computed": self._computed,
            "share_before": self._share_before,
            "refilled": self._refilled,
            "game": self.is_game,
            "estimator": self.algorithm.state,
            "recipes": {name: recipe.state for name, recipe in self._recipes.items()},
        }
        tensors = dict(self.learners.state())
        for name in self._recipes:
            tensors |= self._recipes.tensors_of(name)
        return Checkpoint(step, self.learners.adapter_files(), tensors, notes=notes)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Puts the learners, the algorithm, the recipes and the samplers back to `checkpoint`."""
        notes = checkpoint.notes
        self.learners.restore(checkpoint.state)
        self.algorithm.restore(notes["estimator"])
        if notes["game"]:
            self.algorithm.treat_as_game()
        self._recipes.restore(self._step(checkpoint.step), notes["recipes"], checkpoint.state)
        self._tokens = notes["tokens"]
        self._computed = notes.get("computed") or self._logged_computed(checkpoint.step)
        self._share_before = notes["share_before"]
        self._refilled = notes["refilled"]
        self._resumed_at = checkpoint.step
        self.publish(checkpoint.step)

    def finish(self, step: int) -> None:
        """Has the recipes write their reports and gives the verdict, once the last `step` is saved."""
        self.alerts.check_any_reply_works(self._play_outside_steps)
        self._recipes.on_train_end(self._step(step), self.folder)
        self._trend.conclude()
        train = self.config.train
        if 0 < (spent := train.share_of_tokens(self._spent)) < 1:
            advice = "Set train.steps=null to spend them all."
            log.warning(
                "train.steps ended the run with %.0f%% of its tokens left. %s", 100 * (1 - spent), advice
            )

    @property
    def _spent(self) -> Metrics:
        return {
            TOKEN_BUDGETS["max_tokens"]: self._tokens,
            TOKEN_BUDGETS["max_computed_tokens"]: self._computed,
        }

    def _logged_computed(self, step: int) -> int:
        return sum(computed_tokens(row) for row in read_metrics(self.folder) if row["step"] <= step)

    def _share_done(self, step: int) -> float:
        return self.config.train.share_done(step, self._spent)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self.config, self._trained_roles, read_metrics(self.folder))

    @cached_property
    def _trend(self) -> Trend:
        all_learn = set(self._role_of.values()) <= set(self._trained_roles)
        return Trend(self.folder, self.config, self._diagnosis, all_learn)

    @cached_property
    def _shift(self) -> int:
        """How much further the stream of problems is than if the batch had always had today's size."""
        changes = self.folder.changes() if self._resumed_at else []
        resized = [change for change in changes if change.key == "train.episodes_per_step"]
        return sum(change.step * (change.old - change.new) for change in resized)

    @cached_property
    def _trained_on(self) -> TrainingRecord:
        return TrainingRecord(self.folder, self.config, self._resumed_at)

    def _step(self, number: int) -> Step:
        """Returns what a recipe's hook is told of the step with this `number`."""
        return Step(number, self.learners, self._play, self.runner.sampler)

    def _call_recipes(self, hook: str, step: int, episodes: Sequence[Episode]) -> Metrics:
        """Calls a `hook` of each recipe, takes what it hands back, and returns the metrics."""
        metrics: Metrics = {}
        for name in self._recipes:
            result = self._recipes.call(name, hook, self._step(step), episodes)
            if result.advantages:  # before the next recipe sees the episodes
                self.algorithm.assign(episodes, dict(result.advantages))
            self._tokens += result.tokens
            self._recipe_results.append((name, result))
            metrics |= result.metrics
        return metrics

    def _prepare(self, episodes: Sequence[Episode]) -> None:
        """Readies a step's `episodes` for the estimator."""
        # The stand-in replies of preflight may have played a game only to draws.
        if self.algorithm.settings.game is None and show_a_game(episodes):
            log.info("The agents have payoffs of their own, so the run trains a game from here.")
            self.algorithm.treat_as_game()
        rank_unfinished(episodes, self.algorithm.settings.team_weight)

    def _request(self, step: int) -> RolloutRequest:
        """Returns what `step` plays: the run's next problems, or a recipe's choice."""
        count = self.config.train.episodes_per_step
        first = (step - 1) * count + self._shift
        request = self._request_for(step, {index: first + index for index in range(count)})
        for name in self._recipes:
            request = self._recipes.problems_of(name, self._step(step), request)
        return request

    def _request_for(self, step: int, positions: Mapping[int, int]) -> RolloutRequest:
        """Returns a request for the problems at these `positions` of the run's stream.

        The keys of `positions` number the problems within `step`.
        """
        seed, algorithm = self.config.seed, self.algorithm
        problems = [(index, problem_seed("train", seed, positions[index])) for index in positions]
        key = (seed, step)
        return RolloutRequest(problems, "train", key, algorithm.strategy, algorithm.settings)

    def _play(self, request: RolloutRequest) -> list[Episode]:
        return self._play_and_count(request)[0]

    def _play_and_count(self, request: RolloutRequest) -> Played:
        """Plays `request` now, and returns its episodes with the sampler's token counts."""
        if self._overlap:
            return self._overlap.play(request)
        try:
            episodes = run_sync(self.runner.play(request))
        finally:
            # This also keeps a step's rounding from depending on what was cached before it.
            self.runner.sampler.release()
        return episodes, self.runner.sampler.counts()

    def _play_validation(self) -> list[Episode]:
        settings = self.config.eval
        seeds = evaluation_seeds(self.spec.environment, settings, "validation")
        return self._play(RolloutRequest.evaluation(seeds, "validation", settings))

    def _score(self, episodes: Sequence[Episode]) -> Metrics:
        """Returns the metrics of a validation's `episodes`, without the trained problems."""
        is_listed = self.spec.environment.problem_count("validation") is not None
        held_out = self._trained_on.held_out(episodes, is_listed, self.is_game)
        metrics = score_validation(held_out.episodes, self.config.eval, self._role_of, self.is_game)
        metrics["eval/trained_problems"] = held_out.trained_problems
        metrics["eval/seen_prompts"] = held_out.seen_prompts
        return metrics

    def _play_outside_steps(self, count: int) -> list[Episode]:
        """Plays the run's first `count` problems once each, for no step to train on."""
        request = self._request_for(0, {index: index for index in range(count)})
        return self._play(replace(request, strategy=play_once))

    def _refill(self, step: int, episodes: list[Episode], so_far: Metrics) -> Metrics:
        """Adds to `episodes` until a batch's worth has a signal. Adds to the metrics `so_far`."""
        wanted = len(episodes)
        useful = self._count_with_signal(episodes)
        metrics = Counter(so_far)
        for _ in range(self.algorithm.settings.max_refills):
            size = refill_size(wanted, useful, len(episodes))
            if not size:
                break
            # Refills walk the stream backwards, so no problem comes twice before all have come.
            positions = {len(episodes) + n: -1 - self._refilled - n for n in range(size)}
            more, token_counts = self._play_and_count(self._request_for(step, positions))
            self._refilled += size
            self.alerts.after_rollout(more)
            episodes += more
            self._prepare(episodes)
            useful = self._count_with_signal(episodes)
            metrics.update(token_metrics(token_counts))
        return {**metrics, "train/refilled": len(episodes) - wanted, "train/episodes_with_signal": useful}

    def _count_with_signal(self, episodes: Sequence[Episode]) -> int:
        return len(with_signal(episodes, self.algorithm.preview(episodes), self._trained))
