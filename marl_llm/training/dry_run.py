"""What a run would do, without loading weights or writing anything."""

from collections import Counter

import torch

from marl_llm.algorithms import EpisodeShape
from marl_llm.cluster.layout import Layout
from marl_llm.config.loading import dump_settings
from marl_llm.config.privacy import public_settings, public_url
from marl_llm.config.schema import Config
from marl_llm.errors import NotOnThisMachine
from marl_llm.model import hardware
from marl_llm.model.footprint import Footprint, Weights
from marl_llm.policies.policy import distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import role_clients
from marl_llm.training.first_prompts import first_prompts, probe
from marl_llm.training.preflight import RunSpec
from marl_llm.utils.aio import run_sync

_TURNS_TO_SEARCH = 10
_ABSENT_GPU = 80 * 10**9
_LIBRARIES = 0.6e9  # the process with torch and Transformers imported


def describe(spec: RunSpec) -> str:
    """Returns the text of a dry run: settings, first prompts, placement and estimated memory."""
    config = spec.config
    team_spec = spec.team_spec
    settings = dump_settings(public_settings(config))
    lines = ["# Settings", settings, "# Method", spec.summary(), _cost(spec), ""]
    prompts = run_sync(first_prompts(team_spec, spec.environment, "train", _TURNS_TO_SEARCH))
    for role in team_spec.roles:
        if role in prompts:
            lines += [f"# First prompt of {role} ({len(prompts[role].ids)} tokens)", prompts[role].text, ""]
        else:
            lines += [f"# {role} was not asked while the others gave stand-in replies", ""]

    return "\n".join([*lines, *_placement_and_memory(team_spec)])


def _cost(spec: RunSpec) -> str:
    """Estimates what a step samples, from the length of an episode of stand-in replies."""
    config, environment, algorithm = spec.config, spec.environment, spec.algorithm
    speakers = run_sync(probe(config, environment)).agents
    length = f"An episode of stand-in replies had {len(speakers):,} decisions."
    if algorithm.method.replies is None:
        return f"{length} How many replies a step samples is up to algorithm.rollout."
    shape = EpisodeShape(len(speakers), len(set(speakers)) or 1, environment.rewards_each_reply)
    replies = algorithm.method.replies(algorithm.settings, shape) * config.train.episodes_per_step
    longest = max(client.max_new_tokens for client in role_clients(spec.team_spec).values())
    return (
        f"{length} At that length a step samples about {replies:,} replies, "
        f"and at most {replies * longest:,} tokens."
    )


def _placement_and_memory(team_spec: TeamSpec) -> list[str]:
    config = team_spec.config
    lines = ["# Placement", _sampler(config)]
    try:
        device = hardware.learner_device(config)
        dtype, memory = hardware.choose_dtype(config.model.dtype, device), hardware.gpu_memory(device)
    except NotOnThisMachine:
        lines.append(
            f"This machine lacks the learner's GPU. The plan is for one of {_ABSENT_GPU / 1e9:.0f} GB."
        )
        device = torch.device("mps" if config.model.device == "mps" else "cuda")
        dtype, memory = getattr(torch, config.model.dtype.replace("auto", "bfloat16")), _ABSENT_GPU
    counted = {name: Weights.of(info, dtype) for name, info in team_spec.models.items()}
    if (ranks := config.train.ranks) > 1:
        lines.append(f"The learner is sharded over {ranks} ranks. The memory below is each one's.")
    parts = Counter({"weights": sum(weights.nbytes for weights in counted.values()) // ranks})
    free = max(0, memory - parts["weights"])
    for name, info in team_spec.models.items():
        footprint, weights = Footprint.of(info, dtype), counted[name]
        budget = hardware.Budget.plan(config, footprint, device, free, len(counted))
        policies = [policy for policy in distinct(team_spec.policies) if policy.model == name]
        trained = [policy for policy in policies if policy.trained]
        packed = config.model.packed and not info.why_not_packed
        form = str(dtype).removeprefix("torch.") + (f" ({info.quantized})" if info.quantized else "")
        lines.append(
            f"{name} on {device} in {form}, {'packed' if packed else 'plain'} path, "
            f"token budget {budget.train_tokens}: {', '.join(policy.name for policy in policies)}"
        )
        if weights.remark and config.lora.targets == "all-linear" and not all(p.full for p in trained):
            lines.append(f"{weights.remark}.")
        # Weights, gradient, two moments and the sampler's copies, in float32.
        versions = config.train.max_staleness and config.train.max_staleness + 1
        parts["adapters"] += sum(
            (16 + 4 * versions * (ranks == 1)) * weights.count // ranks
            if policy.full
            else 20 * weights.adapter_per_rank * (policy.rank or config.lora.rank)
            for policy in trained
        )
        parts["sampler cache"] += budget.cache_tokens * footprint.cache_per_token * (ranks == 1)
        parts["activations"] = max(
            parts["activations"], budget.train_tokens * footprint.activations_per_token
        )
        is_plain = not (info.quantized or info.recurrent_layers)
        if (
            packed
            and is_plain
            and hardware.keeps_forward_passes(config, device)
            and not all(p.full for p in trained)
        ):
            parts["the sampler's forward pass"] += budget.train_tokens * footprint.products_per_token
    # The cache is freed before an update.
    peak = _LIBRARIES + parts.total() - min(parts["sampler cache"], parts["activations"])
    listed = ", ".join(f"{part} {size / 1e9:.2f}" for part, size in parts.items())
    return [*lines, "", "# Estimated memory", f"{peak / 1e9:.1f} GB with full budgets ({listed})"]


def _sampler(config: Config) -> str:
    """Describes where and when the sampler runs."""
    sampling = config.sampling
    staleness = config.train.max_staleness
    when = f"up to {staleness} steps ahead of the learner" if staleness else "in turn with the learner"
    if config.ray.in_use:
        layout = Layout.of(config, torch.cuda.device_count(), torch.cuda.device_count())
        return f"{sampling.backend} samples {when}. On Ray, if all its GPUs are this machine's: {layout}"
    where = f"GPUs {sampling.devices}" if sampling.devices else "the learner's device"
    if sampling.server:
        where = public_url(sampling.server)
    return f"{sampling.backend} samples on {where}, {when}"
