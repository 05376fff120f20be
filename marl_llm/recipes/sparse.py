"""Update sparsity: a report of which weights a run changed, and a mask of which may change."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from marl_llm.config.fields import Names, NonNegative, Section, Text
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import Policy, assign_policies, distinct
from marl_llm.runs.folder import RunFolder
from marl_llm.training.recipe import Recipe, RecipeContext, Step
from marl_llm.training.recipe_set import check_unsharded
from marl_llm.utils.files import write_atomically

if TYPE_CHECKING:
    from torch import Tensor

FILE = "sparsity.json"
_KEY = "recipes.sparse.mask"
Mask = Mapping[str, "Tensor"]  # by parameter name: which entries changed, or may


class SparseSettings(Section):
    """`recipes.sparse`."""

    tolerance: NonNegative = 1e-5
    mask: Annotated[Text | None, Names("data", in_run="adapters/*/*.safetensors")] = None


class Sparse(Recipe):
    """Limits training to the weights in a mask, if there is one, and reports which changed."""

    Settings = SparseSettings

    @classmethod
    def check(cls, config: Config, settings: SparseSettings) -> None:
        if settings.mask:
            if not config.train.full:
                raise InputError(f"{_KEY} picks among a model's own weights, so it needs train.full=true.")
            check_unsharded(config, _KEY)

    def __init__(self, context: RecipeContext, settings: SparseSettings) -> None:
        super().__init__(context, settings)
        source = settings.mask
        if source and not (RunFolder(Path(source)).exists or Path(source).is_file()):
            raise InputError(f"{_KEY}: {source} is neither a run nor a safetensors file.")

    def gradient_mask(self, policy: Policy) -> Mask | None:
        source = self.settings.mask
        if not (source and policy.full):
            return None
        folder = RunFolder(Path(source))
        if folder.exists:
            mask = _mask_of_run(folder, policy.name, self.settings.tolerance)
        else:
            mask = _mask_in_file(source)
        if not any(entries.any() for entries in mask.values()):
            raise InputError(f"{_KEY}: {source} lets no weight of '{policy.name}' change.")
        return mask

    def on_train_end(self, step: Step, folder: RunFolder) -> None:
        report = sparsity_report(folder, self.settings.tolerance)
        write_atomically(folder.path / FILE, json.dumps(report, indent=2).encode())


def sparsity_report(folder: RunFolder, tolerance: float, ranks: bool = False) -> dict[str, Any]:
    """Returns each policy's share of unchanged weights, and how the policies' changes overlap.

    Args:
        folder: the run.
        tolerance: a change up to this size counts as none.
        ranks: also compute the rank of each matrix's change.
    """
    masks = {}
    policies = {}
    for policy in _trained(folder):
        masks[policy.name], policies[policy.name] = _policy_report(folder, policy, tolerance, ranks)
    overlaps = [
        {"of": first, "with": second, **overlap(masks[first], masks[second])}
        for first, second in permutations(masks, 2)
    ]
    return {"tolerance": tolerance, "dtype": "float32", "policies": policies, "overlaps": overlaps}


def changed(change: "Tensor", tolerance: float) -> "Tensor":
    """Returns which entries of `change` exceed `tolerance` in size."""
    return change.abs() > tolerance


def overlap(first: Mask, second: Mask) -> dict[str, float | None]:
    """Returns the share of the changes in `first` that `second` has too, and that share by chance."""
    in_first = in_second = in_both = size = 0
    for name, entries in first.items():
        if name in second and entries.shape == second[name].shape:
            in_first += int(entries.sum())
            in_second += int(second[name].sum())
            in_both += int((entries & second[name]).sum())
            size += entries.numel()
    return {"overlap": in_both / in_first if in_first else None, "chance": in_second / size if size else None}


def _policy_report(
    folder: RunFolder, policy: Policy, tolerance: float, ranks: bool
) -> tuple[Mask, dict[str, Any]]:
    """Returns which weights of `policy` changed, and its part of the report."""
    from torch.linalg import matrix_rank

    mask = {}
    matrices = {}
    layers = defaultdict(list)
    for name, change in _changes(folder, policy):
        mask[name] = changed(change, tolerance)
        numbered = re.search(r"\w+\.\d+", name)  # such as `layers.3`
        layers[numbered[0] if numbered else "other"].append(mask[name])
        matrices[name] = {"unchanged": _unchanged([mask[name]])}
        if ranks and change.ndim == 2:
            matrices[name]["rank_share"] = int(matrix_rank(change)) / min(change.shape)
    return mask, {
        "roles": [role for role, name in folder.policies().items() if name == policy.name],
        "weights": "all" if policy.full else "adapted matrices, with LoRA merged",
        "unchanged": _unchanged(list(mask.values())),
        "layers": {layer: _unchanged(masks) for layer, masks in layers.items()},
        "matrices": matrices,
    }


def _mask_of_run(folder: RunFolder, policy: str, tolerance: float) -> Mask:
    """Returns the weights that a run changed: those of `policy`, or of its only full policy."""
    candidates = [trained for trained in _trained(folder) if trained.full]
    if len(candidates) > 1:
        candidates = [trained for trained in candidates if trained.name == policy]
    if not candidates:
        raise InputError(f"{_KEY}: {folder.path} did not train all the weights of '{policy}'.")
    return {name: changed(change, tolerance) for name, change in _changes(folder, candidates[0])}


def _mask_in_file(source: str) -> Mask:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        stored = load_file(source)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{_KEY}: cannot read {source}: {error}") from None
    mask = {name: tensor.bool() for name, tensor in stored.items()}
    if any((mask[name] != tensor).any() for name, tensor in stored.items()):
        raise InputError(f"{_KEY}: {source} holds values other than 0 and 1.")
    return mask


def _unchanged(masks: "list[Tensor]") -> float:
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def _trained(folder: RunFolder) -> list[Policy]:
    policies = assign_policies(folder.config(), list(folder.policies()))
    return [policy for policy in distinct(policies) if policy.trained]


def _changes(folder: RunFolder, policy: Policy) -> "Iterator[tuple[str, Tensor]]":
    """Yields each weight's name and its change since the run began."""
    import torch
    from transformers.utils.logging import disable_progress_bar

    from marl_llm.model.backbone import Backbone

    disable_progress_bar()
    backbone = Backbone(ModelInfo.load(policy.model), torch.device("cpu"), torch.float32)
    saved = folder.saved_adapter(policy.name)
    assert saved is not None
    if policy.full:
        backbone.give_weights_to(policy.name, policy.start, trained=False)
        before = {name: weight.detach().clone() for name, weight in backbone.model.named_parameters()}
        backbone.give_weights_to(policy.name, saved, trained=False)
        for name, weight in backbone.model.named_parameters():
            yield name, weight.detach() - before.pop(name)
        return
    backbone.load_adapter("now", saved, trained=False)
    if policy.start:
        backbone.load_adapter("before", policy.start, trained=False)
    for layer, now in backbone.adapter("now").items():
        start = backbone.adapter("before").get(layer)
        at_start = start.scale * start.up @ start.down if start else 0
        yield f"{layer}.weight", (now.scale * now.up @ now.down - at_start).detach()
