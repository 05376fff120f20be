"""Computes a step's advantages, against a group's baseline or a learned critic.

The formulas are in `marl_llm/algorithms/`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from marl_llm.algorithms import Algorithm
from marl_llm.algorithms.gae import as_list, standardize
from marl_llm.algorithms.groups import Advantages
from marl_llm.config.schema import Config
from marl_llm.errors import TrainingError
from marl_llm.learning.batch import scored_sequence
from marl_llm.learning.data_parallel import SINGLE_LEARNER, DataParallelGroup
from marl_llm.learning.losses import value_loss
from marl_llm.learning.optimizer import Optimizer
from marl_llm.learning.passes import forward_each
from marl_llm.model.plain import Scorer
from marl_llm.types import Candidate, Episode, Move
from marl_llm.utils.seeding import derive_seed


class GroupBaseline:
    """Computes the advantages of an algorithm that has no critic, such as GRPO."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    def compute_advantages(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Stores an advantage on the candidates of `episodes`, and returns metrics."""
        self._algorithm.assign(episodes, self._algorithm.advantages(episodes))
        return {}

    def state(self) -> dict[str, Tensor]:
        """Returns the tensors to checkpoint."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Loads what `state` returned."""


class RoleBaseline(GroupBaseline):
    """SPIRAL's role-conditioned advantage: a return, less the running mean of that agent's earlier ones."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__(algorithm)
        self._means: dict[str, float] = {}

    def compute_advantages(self, episodes: Sequence[Episode]) -> dict[str, float]:
        returns, decay = self._algorithm.advantages(episodes), self._algorithm.settings.baseline_decay
        for trajectory in (trajectory for episode in episodes for trajectory in episode.trajectories):
            before = dict(self._means)
            for decision, reply in trajectory.moves:
                if reply in returns:
                    mean, (own,) = before.get(decision.agent, 0.0), as_list(returns[reply])
                    reply.advantage = own - mean
                    self._means[decision.agent] = decay * mean + (1 - decay) * own
        return {f"baseline/{agent}": mean for agent, mean in self._means.items()}

    def state(self) -> dict[str, Tensor]:
        return {
            f"baseline/{agent}": torch.tensor(mean, dtype=torch.float64)
            for agent, mean in self._means.items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        own = {
            key.removeprefix("baseline/"): mean for key, mean in state.items() if key.startswith("baseline/")
        }
        self._means = {agent: mean.item() for agent, mean in own.items()}


class Critic(GroupBaseline):
    """MARFT's central critic: a small value head on the frozen base model's last hidden state.

    Args:
        algorithm: says which positions are valued, and turns the values into advantages.
        scorers: each policy's model. Hidden states of different models do not mix, so each has its own head.
        config: gives the seed of the heads and their optimizer's settings.
        roles: the team's. In a game each has a value of its own.
        group: the learners that share the forward passes. Each trains an equal critic.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        scorers: Mapping[str, Scorer],
        config: Config,
        roles: Sequence[str] = (),
        group: DataParallelGroup = SINGLE_LEARNER,
    ) -> None:
        super().__init__(algorithm)
        self._group = group
        self._outputs = {role: number for number, role in enumerate(roles)} if algorithm.settings.game else {}
        self._settings = algorithm.settings.critic
        self._scorers = list({id(scorer): scorer for scorer in scorers.values()}.values())
        self._policies = [{policy for policy in scorers if scorers[policy] is one} for one in self._scorers]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(config.seed, "critic"))
            self._heads = nn.ModuleList(_head(scorer, len(self._outputs) or 1) for scorer in self._scorers)
        self._optimizer = Optimizer(dict(self._heads.named_parameters()), config.train)

    def compute_advantages(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Values the replies of `episodes`, stores their advantages, and then trains the critic on them."""
        moves = [move for episode in episodes for move in episode.moves()]
        moves = [move for move in moves if not (self._algorithm.settings.game and move.decision.frozen)]
        features = [
            self._features(scorer, [move for move in moves if move.decision.policy in policies])
            for scorer, policies in zip(self._scorers, self._policies, strict=True)
        ]
        outputs = {reply: self._outputs.get(decision.role, 0) for decision, reply in moves}
        with torch.no_grad():
            for head, own in zip(self._heads, features, strict=True):
                for candidate, hidden in own.items():
                    candidate.values = head(hidden)[:, outputs[candidate]].tolist()
        raw = self._algorithm.advantages(episodes)
        self._algorithm.assign(episodes, standardize(raw, self._algorithm.settings.divide_by_std))
        trained = [{reply: own[reply] for reply in own if reply in raw} for own in features]
        return self._fit(trained, raw, outputs) if raw else {}

    def state(self) -> dict[str, Tensor]:
        return self._optimizer.state("critic")

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._optimizer.restore("critic", state)

    def _features(self, scorer: Scorer, moves: list[Move]) -> dict[Candidate, Tensor]:
        """Returns the hidden states to value: the one before each reply, or before each sampled token."""
        sequences = {}
        for decision, candidate in moves:
            sequence = scored_sequence(decision, candidate)
            # A reply from an endpoint has no sampled tokens, and is valued at its start.
            positions = sequence.loss_positions or (len(decision.prompt_ids),)
            valued = positions[:1] if self._algorithm.critic == "reply" else positions
            sequences[candidate] = replace(sequence, loss_positions=valued)
        return forward_each(scorer, sequences, lambda batch: scorer.features(batch).float(), self._group)

    def _fit(
        self, features: list[dict[Candidate, Tensor]], raw: Advantages, outputs: Mapping[Candidate, int]
    ) -> dict[str, float]:
        """Trains the heads towards the returns: the old values plus the `raw` advantages."""
        by_head = zip(self._heads, features, strict=True)
        inputs = [(head, torch.cat(list(own.values()))) for head, own in by_head if own]
        replies = [reply for own in features for reply in own]
        tensor = inputs[0][1].new_tensor
        old = torch.cat([tensor(reply.values) for reply in replies])
        returns = torch.cat([tensor(reply.values) + tensor(as_list(raw[reply])) for reply in replies])
        columns = tensor([[outputs[reply]] for reply in replies for _ in reply.values]).long()
        losses = []
        for _ in range(self._settings.epochs):
            values = torch.cat([head(hidden) for head, hidden in inputs]).gather(1, columns)[:, 0]
            loss = value_loss(values, old, returns, self._settings.clip).mean()
            loss.backward()
            losses.append(loss.item())
            if not math.isfinite(losses[-1] + self._optimizer.clip()):
                raise TrainingError("The critic's loss is not finite. Check the size of the rewards.")
            self._optimizer.step(self._settings.lr)
        variance = returns.var(correction=0).item()
        residual = (returns - old).var(correction=0).item()
        return {
            "critic/loss": sum(losses) / len(losses),
            "critic/explained_variance": 1 - residual / variance if variance else 0.0,
            "critic/value": old.mean().item(),
        }


def _head(scorer: Scorer, outputs: int) -> nn.Module:
    size = scorer.backbone.model.get_output_embeddings().weight.shape[1]
    last = nn.Linear(512, outputs, bias=False)
    nn.init.zeros_(last.weight)  # random values would be noise in the first advantages
    return nn.Sequential(
        nn.LayerNorm(size, elementwise_affine=False),  # models differ a hundredfold in scale
        nn.Linear(size, 1024, bias=False),
        nn.ReLU(),
        nn.Linear(1024, 512, bias=False),
        nn.ReLU(),
        last,
    ).to(scorer.backbone.device)
