"""The parts of a training run, put together. `loop.py` calls them in order."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from marl_llm.env.splits import problem_seed
from marl_llm.evaluation import evaluation_seeds
from marl_llm.importing import import_callable
from marl_llm.learning.critic import Critic, GroupCredit
from marl_llm.learning.gradient import Objective
from marl_llm.learning.learner import Learner
from marl_llm.learning.losses import clipped_loss
from marl_llm.plan import Plan
from marl_llm.runs.alerts import Alerts
from marl_llm.runs.checkpoints import Checkpoint, keep_if_best, save_checkpoint
from marl_llm.runs.folder import Adapters, RunFolder
from marl_llm.runs.metrics import outcome_metrics, reply_metrics, token_metrics
from marl_llm.runs.writer import RunWriter
from marl_llm.runtime import Runtime, reference_of
from marl_llm.seeding import derive_seed
from marl_llm.types import Episode


class Trainer:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self.plan, self.folder = plan, folder
        self.config, algorithm = plan.config, plan.algorithm
        settings, train, seed = algorithm.settings, self.config.train, self.config.seed
        loss = import_callable(settings.loss, "algorithm.loss") if settings.loss else clipped_loss
        self.runtime = runtime = Runtime(plan.cast)
        objectives = [
            Objective(runtime.scorers[policy.name], policy.name, reference_of(policy), settings, loss)
            for policy in runtime.policies
            if policy.trained
        ]
        self.credit, idle_steps = GroupCredit(algorithm), 0
        if algorithm.critic:
            self.credit = Critic(algorithm, runtime.scorers, train, derive_seed(seed, "critic"))
            idle_steps = settings.critic.warmup_steps
        self.learner = Learner(objectives, settings, train, seed, idle_steps)
        trained_roles = [role for role, policy in plan.cast.policies.items() if policy.trained]
        self.alerts = Alerts(trained_roles, self.config.sampling.ignore_eos)

    def roll_out(self, step: int) -> tuple[list[Episode], dict[str, float]]:
        seed, count, algorithm = self.config.seed, self.config.train.episodes_per_step, self.plan.algorithm
        seeds = [problem_seed("train", seed, (step - 1) * count + index) for index in range(count)]
        episodes, tokens = self.runtime.roll_out(
            self.plan.environment, algorithm.shape, algorithm.settings, seeds, "train", key=(seed, step)
        )
        return episodes, token_metrics(tokens)

    def record(self, writer: RunWriter, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        writer.episodes(step, episodes)
        metrics = {f"train/{name}": value for name, value in outcome_metrics(episodes).items()}
        metrics |= reply_metrics(episodes, self.config.algorithm.team_weight)
        self.alerts.after_training(episodes, metrics)
        return metrics

    def validate(self, writer: RunWriter, step: int) -> dict[str, float]:
        environment, settings = self.plan.environment, self.config.eval
        seeds = evaluation_seeds(environment, settings, "validation")
        episodes = self.runtime.play(environment, seeds, "validation", settings.temperature)
        writer.validation(step, episodes)
        metrics = outcome_metrics(episodes) | {"seen_prompts": self.alerts.after_evaluation(episodes)}
        metrics = {f"eval/{name}": value for name, value in metrics.items()}
        keep_if_best(self.folder, step, metrics, self.adapters)
        return metrics

    def save(self, step: int) -> None:
        checkpoint = Checkpoint(step, self.adapters(), self.learner.state() | self.credit.state())
        save_checkpoint(self.folder, checkpoint, self.config.train.keep_checkpoints)

    @contextlib.contextmanager
    def saving_on_failure(self, done: int) -> Iterator[None]:
        """Around work that changes no weights, so that a failing environment costs no training."""
        try:
            yield
        except Exception:
            if done:
                self.save(done)
            raise

    def adapters(self) -> Adapters:
        names = [policy.name for policy in self.runtime.policies if policy.has_adapter]
        return {name: self.runtime.scorers[name].backbone.adapter_files(name) for name in names}

    def restore(self, checkpoint: Checkpoint) -> None:
        self.learner.restore(checkpoint.state)
        self.credit.restore(checkpoint.state)
        self.runtime.publish(checkpoint.step)


@contextlib.contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start
