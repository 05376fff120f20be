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
from marl_llm.model.loading import Footprint, Weights
from marl_llm.policies.policy import Policy, distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import role_clients
from marl_llm.sampling.backends import backend_of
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
            prompt = prompts[role]
            lines += [f"# First prompt of {role} ({len(prompt.ids)} tokens)", prompt.text, ""]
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
    config, ranks = team_spec.config, team_spec.config.train.ranks
    lines = ["# Placement", _sampler(config)]
    try:
        device = hardware.learner_device(config)
        dtype = hardware.choose_dtype(config.model.dtype, device)
        memory = hardware.gpu_memory(device)
    except NotOnThisMachine:
        device = torch.device("mps" if config.model.device == "mps" else "cuda")
        dtype = getattr(torch, config.model.dtype.replace("auto", "bfloat16"))
        memory = _ABSENT_GPU
        size = f"{memory / 1e9:.0f} GB"
        lines.append(f"This machine lacks the learner's GPU. The plan is for one of {size}.")
    if ranks > 1:
        lines.append(f"The learner is sharded over {ranks} ranks. The memory below is each one's.")

    weights = {name: Weights.of(info, dtype) for name, info in team_spec.learners_models.items()}
    parts = Counter({"weights": sum(model.nbytes for model in weights.values()) // ranks})
    free = max(0, memory - parts["weights"])
    for name, info in team_spec.models.items():
        footprint = Footprint.of(info, dtype)
        budget = hardware.Budget.plan(config, footprint, device, free, len(weights))
        policies = [policy for policy in distinct(team_spec.policies) if policy.model == name]
        trained = [policy for policy in policies if policy.trained]
        trains_adapters = any(not policy.full for policy in trained)
        packed = config.model.packed and not info.why_not_packed

        precision = str(dtype).removeprefix("torch.")
        if info.quantized:
            precision += f" ({info.quantized})"
        lines.append(
            f"{name} on {device} in {precision}, {'packed' if packed else 'plain'} path, "
            f"token budget {budget.train_tokens}: {', '.join(policy.name for policy in policies)}"
        )
        if weights[name].remark and config.lora.targets == "all-linear" and trains_adapters:
            lines.append(f"{weights[name].remark}.")

        parts["adapters"] += sum(_trained_bytes(config, weights[name], one) for one in trained)
        # A sharded learner's ranks hold no sampler.
        cache_tokens = budget.cache_tokens if ranks == 1 else 0
        parts["sampler cache"] += cache_tokens * footprint.cache_per_token
        activations = budget.train_tokens * footprint.activations_per_token
        parts["activations"] = max(parts["activations"], activations)
        can_reuse = packed and trains_adapters and not (info.quantized or info.recurrent_layers)
        if can_reuse and hardware.keeps_forward_passes(config, device):
            products = budget.train_tokens * footprint.products_per_token
            parts["the sampler's forward pass"] += products

    for role, teacher in team_spec.teachers.items():
        lines.append(f"{teacher.model} on {device}: the teacher of {role}")

    # The cache is freed before an update, so only the larger of the two counts.
    freed = parts["sampler cache"]
    if device.type == "cuda" and (own_memory := backend_of(config).own_memory):
        sampler = own_memory(team_spec, free)
        parts["the sampler's weights"] = sampler.weights
        parts["sampler cache"] = max(sampler.cache, 0)
        freed = sampler.weights + parts["sampler cache"] if sampler.sleeps else 0
    peak = _LIBRARIES + parts.total() - min(freed, parts["activations"])
    listed = ", ".join(f"{part} {size / 1e9:.2f}" for part, size in parts.items())
    return [*lines, "", "# Estimated memory", f"{peak / 1e9:.1f} GB with full budgets ({listed})"]


def _trained_bytes(config: Config, weights: Weights, policy: Policy) -> int:
    """Returns the memory of a policy's trained weights, with all their copies in float32."""
    train = config.train
    copies = 4  # the weights, the gradient and Adam's two moments
    if not policy.full:
        count = weights.adapter_per_rank * (policy.rank or config.lora.rank)
        return 4 * (copies + 1) * count  # and one for the sampler
    if train.max_staleness and train.ranks == 1:
        copies += train.max_staleness + 1  # the versions that the sampler may be using
    return 4 * copies * weights.count // train.ranks


def _sampler(config: Config) -> str:
    """Describes where and when the sampler runs."""
    sampling = config.sampling
    staleness = config.train.max_staleness
    when = "in turn with the learner"
    if staleness:
        when = f"up to {staleness} steps ahead of the learner"
    if config.ray.in_use:
        layout = Layout.of(config, torch.cuda.device_count(), torch.cuda.device_count())
        on_ray = f"On Ray, if all its GPUs are this machine's: {layout}"
        return f"{sampling.backend} samples {when}. {on_ray}"
    where = f"GPUs {sampling.devices}" if sampling.devices else "the learner's device"
    if sampling.server:
        where = public_url(sampling.server)
    return f"{sampling.backend} samples on {where}, {when}"
