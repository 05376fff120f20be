"""A central critic: a small value head on the frozen base model's last hidden state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl_llm.algorithms import Algorithm
from marl_llm.config.schema import Config
from marl_llm.errors import TrainingError
from marl_llm.learning.batch import SINGLE_LEARNER, DataParallelGroup, forward_each, scored_sequence
from marl_llm.learning.optimizer import Optimizer
from marl_llm.model.plain import Scorer
from marl_llm.model.trie import ScoredSequence
from marl_llm.types import Move
from marl_llm.utils.seeding import derive_seed


class _Valued(NamedTuple):
    """A reply that the critic has valued, and may then be trained on."""

    head: nn.Module
    hidden: Tensor  # [positions, size]
    output: int  # which of the head's outputs is its value
    values: list[float]


class Critic:
    """Values a step's replies, and is then trained on their advantages.

    Hidden states of two models do not mix, so each model has a head. In a game each role has a value
    of its own. The learners of a `group` share the forward passes, and each trains an equal critic.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        scorers: Mapping[str, Scorer],
        config: Config,
        roles: Sequence[str] = (),
        group: DataParallelGroup = SINGLE_LEARNER,
    ) -> None:
        self._settings = algorithm.settings.critic
        self._values_each_token = algorithm.critic == "token"
        self._group = group
        self._scorer_of = scorers
        self._scorers = list({id(scorer): scorer for scorer in scorers.values()}.values())
        valued_roles = roles if algorithm.settings.game else ()
        self._output_of = {role: number for number, role in enumerate(valued_roles)}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(config.seed, "critic"))
            outputs = len(valued_roles) or 1
            self._heads = nn.ModuleList(_new_head(scorer, outputs) for scorer in self._scorers)
        self._optimizer = Optimizer(dict(self._heads.named_parameters()), config.train)
        self._valued: dict[int, _Valued] = {}  # by place in the last call of `values`

    @torch.no_grad()
    def values(self, moves: Sequence[Move]) -> list[list[float]]:
        """Returns the value before each reply of `moves`, or before each of its sampled tokens."""
        self._valued = {}
        for scorer, head in zip(self._scorers, self._heads, strict=True):
            for place, hidden in self._hidden_states(scorer, moves).items():
                output = self._output_of.get(moves[place].decision.role, 0)
                values = head(hidden)[:, output].tolist()
                self._valued[place] = _Valued(head, hidden, output, values)
        return [self._valued[place].values for place in range(len(moves))]

    def fit(self, advantages: Sequence[list[float] | None]) -> dict[str, float]:
        """Trains the heads towards the returns: the last `values` plus their `advantages`."""
        valued, self._valued = self._valued, {}
        trained = {place: valued[place] for place in valued if advantages[place] is not None}
        if not trained:
            return {}
        replies = list(trained.values())  # head by head, as `values` went through them
        inputs = []
        for head in self._heads:
            hidden = [reply.hidden for reply in replies if reply.head is head]
            if hidden:
                inputs.append((head, torch.cat(hidden)))
        tensor = replies[0].hidden.new_tensor
        old = torch.cat([tensor(reply.values) for reply in replies])
        returns = torch.cat(
            [tensor(reply.values) + tensor(advantages[place]) for place, reply in trained.items()]
        )
        columns = tensor([[reply.output] for reply in replies for _ in reply.values]).long()

        losses = []
        for _ in range(self._settings.epochs):
            values = torch.cat([head(hidden) for head, hidden in inputs]).gather(1, columns)[:, 0]
            loss = value_loss(values, old, returns, self._settings.clip).mean()
            loss.backward()
            losses.append(loss.item())
            gradient_norm = self._optimizer.clip()
            if not math.isfinite(losses[-1] + gradient_norm):
                raise TrainingError("The critic's loss is not finite. Check the rewards' size.")
            self._optimizer.step(self._settings.lr)

        variance = returns.var(correction=0).item()
        residual = (returns - old).var(correction=0).item()
        return {
            "critic/loss": sum(losses) / len(losses),
            "critic/explained_variance": 1 - residual / variance if variance else 0.0,
            "critic/value": old.mean().item(),
        }

    def state(self) -> dict[str, Tensor]:
        """Returns the heads and their optimizer's moments, for a checkpoint."""
        return self._optimizer.state("critic")

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Loads what `state` returned."""
        self._optimizer.restore("critic", state)

    def _hidden_states(self, scorer: Scorer, moves: Sequence[Move]) -> dict[int, Tensor]:
        """Returns the states to value for those of `moves` that `scorer` holds, by their place."""
        sequences = {
            place: self._valued_sequence(move)
            for place, move in enumerate(moves)
            if self._scorer_of[move.decision.policy] is scorer
        }
        states = forward_each(scorer, sequences, scorer.features, self._group)
        return {place: hidden.float() for place, hidden in states.items()}

    def _valued_sequence(self, move: Move) -> ScoredSequence:
        sequence = scored_sequence(*move)
        # A reply from an endpoint has no sampled tokens, and is valued at its start.
        positions = sequence.loss_positions or (len(move.decision.prompt_ids),)
        if not self._values_each_token:
            positions = positions[:1]
        return replace(sequence, loss_positions=positions)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """PPO's clipped value loss, with a Huber loss in place of the square."""

    def huber(predicted: Tensor) -> Tensor:
        return nn.functional.huber_loss(predicted, returns, reduction="none", delta=10.0)

    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(huber(values), huber(clipped))


def _new_head(scorer: Scorer, outputs: int) -> nn.Module:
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
