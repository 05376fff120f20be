"""On-policy distillation: a frozen teacher scores each token that its student has sampled.

The student's log-prob of a token less the teacher's is an unbiased estimate of the reverse KL at
that place. Its negative is the token's advantage (arXiv 2306.13649 has the idea).
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from marl_llm.learning.batch import DataParallelGroup, TrainSample, forward_each, tensor_like
from marl_llm.learning.losses import Tokens
from marl_llm.model.plain import Scorer
from marl_llm.model.trie import ScoredSequence

log = logging.getLogger("marl_llm")


@dataclass
class Teacher:
    """The teacher of one role.

    Attributes:
        scorer: its model.
        policy: the name of its weights there.
        weight: its share of each token's advantage. The reward has the rest.
    """

    scorer: Scorer
    policy: str
    weight: float
    _has_warned: bool = False

    def score(
        self, rows: Sequence[TrainSample], group: DataParallelGroup
    ) -> tuple[dict[TrainSample, TrainSample], int]:
        """Returns each of `rows` with the teacher's log-probs, and the tokens that this computed."""
        computed = 0

        def logprobs(batch: list[ScoredSequence]) -> Tensor:
            nonlocal computed
            scores = self.scorer.score(self.policy, batch)
            computed += scores.computed
            return scores.logprobs

        scored = forward_each(self.scorer, self._sequences(rows), logprobs, group)
        taught = {}
        for row in rows:
            of_teacher = scored[row].tolist() if row in scored else None
            advantages = [(1 - self.weight) * advantage for advantage in row.advantages]
            taught[row] = replace(
                row, advantages=advantages, teacher_logprobs=of_teacher, teacher_weight=self.weight
            )
        return taught, sum(group.all_gather(computed))

    def _sequences(self, rows: Sequence[TrainSample]) -> dict[TrainSample, ScoredSequence]:
        """Returns what the teacher reads for each row that was sampled in this step, and fits."""
        context = self.scorer.backbone.info.context
        sequences = {row: _as_the_teacher_reads(row) for row in rows if not row.replayed}
        fitting = {row: sequence for row, sequence in sequences.items() if len(sequence.ids) <= context}
        if len(fitting) < len(sequences) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Replies of '%s' that pass its teacher's context of %d tokens learn from the reward alone.",
                rows[0].decision.role,
                context,
            )
        return fitting


def _as_the_teacher_reads(row: TrainSample) -> ScoredSequence:
    """Returns the row's reply after the teacher's prompt, with the same temperature and allowed tokens."""
    own, shown = row.decision.prompt_ids, row.decision.teacher_prompt_ids
    if shown is None:
        return row.sequence
    positions = tuple(place - len(own) + len(shown) for place in row.sequence.loss_positions)
    return replace(row.sequence, ids=shown + row.sequence.ids[len(own) :], loss_positions=positions)


def with_teaching(tokens: Tokens, rows: Sequence[TrainSample]) -> tuple[Tokens, dict[str, Tensor]]:
    """Takes each token's reverse KL from its advantage. Also returns that KL, and where it was taken."""
    if all(row.teacher_logprobs is None for row in rows):
        return tokens, {}
    like = tokens.logprobs
    of_teacher = tensor_like(like, [p for row in rows for p in row.teacher_logprobs or [0.0] * len(row)])
    is_taught = tensor_like(like, [row.teacher_logprobs is not None for row in rows])[tokens.reply]
    weight = tensor_like(like, [row.teacher_weight for row in rows])[tokens.reply]
    kl = (tokens.old_logprobs - of_teacher) * is_taught
    return replace(tokens, advantages=tokens.advantages - weight * kl), {
        "teacher_kl": kl,
        "taught": is_taught,
    }
