"""Every family sharded over two processes, against the same model whole."""

import pytest
import torch
import torch.distributed as dist
from tiny_models import FAMILIES, random_tree, scramble_weights

from marl_llm import load_config
from marl_llm.learning.batch import SINGLE_LEARNER, DataParallelGroup
from marl_llm.learning.gradient import Objective
from marl_llm.model.pool import ModelPool
from marl_llm.model.tensors import is_sharded, local, rows_of
from marl_llm.policies.policy import assign_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.types import SftBatch, SftExample


@pytest.mark.parametrize(("rows", "ranks"), [(8, 2), (7, 3), (2, 4), (5, 4)])
def test_a_ranks_rows_are_those_of_torchs_chunk(rows, ranks):
    chunks = [chunk.tolist() for chunk in torch.arange(rows).chunk(ranks)] + [[]] * ranks
    assert [list(range(rows))[rows_of(rank, ranks, [rows])] for rank in range(ranks)] == chunks[:ranks]


def gradient(config, group):
    """Rank 0 gets several packs, one of them past the budget, and rank 1 a single short one."""
    team_spec = TeamSpec.load(config, assign_policies(config, ["a"]))
    pool = ModelPool(team_spec, torch.device("cpu"), sharded=group.sharded)
    scorer, short = pool.scorers["a"], SftExample("a", (4, 5, 6), (2,))
    if not config.train.full:
        scramble_weights(pool, 0)
    examples = [each for s in random_tree(0, 3) for each in (SftExample("a", s.ids, s.loss_positions), short)]
    parameters = scorer.backbone.parameters("a").values()
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    objective = Objective(scorer, "a", None, config.algorithm, data_parallel=group)
    objective.backward([], sft=SftBatch(examples))
    grads = [p.grad.full_tensor() if is_sharded(p.grad) else p.grad for p in parameters]
    base = [weight for name, weight in scorer.backbone.model.named_parameters() if "lora_" not in name]
    path = type(getattr(scorer, "inner", scorer))
    return torch.cat([grad.flatten() for grad in grads]), sum(local(weight).numel() for weight in base), path


def compare(rank, store, cases):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for family, folder, full, packed in cases:
        model = {"name": folder, "device": "cpu", "dtype": "float32", "packed": packed}
        config = load_config({"model": model, "train": {"full": full, "token_budget": 32}})
        got, held, path = gradient(config, DataParallelGroup(rank, 2, sharded=True))
        expected, whole, expected_path = gradient(config, SINGLE_LEARNER)
        error = (got - expected).norm() / expected.norm()
        assert error < 1e-5 and 0.49 < held / whole < 0.51, (family, full, error, held / whole)
        assert path is expected_path, family


@pytest.mark.slow
def test_each_family_gives_the_same_gradient_from_half_of_its_weights(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cases = [(family, tiny(family), full, True) for family in FAMILIES for full in (False, True)]
    cases += [("untied", tiny(tie_word_embeddings=False), True, True), ("plain", tiny(), False, False)]
    cases += [("tied", tiny(tie_word_embeddings=True), True, False)]
    torch.multiprocessing.spawn(compare, (str(tmp_path / "store"), cases), nprocs=2)
