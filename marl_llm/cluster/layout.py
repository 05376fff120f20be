"""How many actors of each kind a run has, and their shares of the GPUs. It needs no Ray."""

import math
from dataclasses import dataclass

from marl_llm.config.schema import Config
from marl_llm.errors import InputError


@dataclass(frozen=True)
class Layout:
    """The number of actors of each kind, and the GPUs that each one gets."""

    workers: int
    samplers: int
    learners: int  # groups, each with its own policies; 0 learns in the process that was started
    data_parallel: int  # ranks in each group, sharded or not
    sampler_gpus: float
    learner_gpus: float
    own_gpus: float  # of the process that was started, if that learns

    @classmethod
    def of(cls, config: Config, gpus: float, gpus_here: float = 0) -> "Layout":
        """Lays `config` out on a cluster with `gpus`, of which this node has `gpus_here`."""
        ray = config.ray
        gpus = 0 if config.model.device == "cpu" else gpus
        # GPUs that are asked for by name are waited for, if the cluster has none yet.
        on_gpus = gpus > 0 or config.model.device.startswith("cuda")
        ranks = max(ray.data_parallel, config.train.ranks)
        learners = ray.learners
        if learners is None:
            learners = 1 if on_gpus or ranks > 1 else 0
        learner_gpus = ray.learner_gpus
        if learner_gpus is None and on_gpus and ranks > 1:
            learner_gpus = 1.0  # NCCL cannot share a card
        # A GPU that is named by its number is not Ray's to give.
        learns_here = not learners and gpus_here > 0 and config.model.device in ("auto", "cuda")
        sampler_gpus, learner_gpus = _shares(
            gpus if on_gpus else None,
            (ray.samplers, 0.0 if config.sampling.server else ray.sampler_gpus),
            (1 if learns_here else learners * ranks, learner_gpus),
        )
        return cls(
            workers=max(ray.rollout_workers, 1),
            samplers=ray.samplers,
            learners=learners,
            data_parallel=ranks,
            sampler_gpus=sampler_gpus,
            learner_gpus=learner_gpus,
            own_gpus=learner_gpus if learns_here else 0.0,
        )

    @property
    def gpus(self) -> float:
        learners = self.learners * self.data_parallel * self.learner_gpus + self.own_gpus
        return self.samplers * self.sampler_gpus + learners

    def __str__(self) -> str:
        learners = f"{self.learners} x {self.data_parallel} on {self.learner_gpus:g} GPUs each"
        if not self.learners:
            learners = "this process" + (f" on {self.own_gpus:g} GPUs" if self.own_gpus else "")
        samplers = f"{self.samplers} on {self.sampler_gpus:g} GPUs each"
        return f"rollout workers: {self.workers}; samplers: {samplers}; learners: {learners}"


def _shares(gpus: float | None, *requests: tuple[int, float | None]) -> list[float]:
    """The GPUs of one actor, for each request of so many actors with so many GPUs each.

    The actors that ask for None split evenly what the others leave of `gpus`. If that is nothing,
    each needs a further GPU. Only where `gpus` is None do they take the CPU.
    """
    left = (gpus or 0) - sum(count * share for count, share in requests if share)
    undecided = sum(count for count, share in requests if share is None)
    even = 0.0 if gpus is None else 1.0
    if undecided and left > 0:
        # Ray puts a fraction on one card, so only 1/2, 1/3, ... fill the cards. It keeps 4 digits.
        even = math.floor(1e4 / math.ceil(undecided / left)) / 1e4
    return [even if share is None else share for _, share in requests]


def check_placement(config: Config, trained_policies: int) -> None:
    """Refuses placements that cannot work, whatever the hardware."""
    ray, sampling = config.ray, config.sampling
    sampler_gpus = ray.sampler_gpus or 0
    named = {"train.devices": config.train.devices, "sampling.devices": sampling.devices}
    for key, devices in named.items():
        if devices and ray.in_use:
            raise InputError(f"{key}: Ray chooses the GPUs. Use ray.sampler_gpus and ray.learner_gpus.")
        if devices and config.model.device == "cpu":
            raise InputError(f"{key} names GPUs, but model.device is 'cpu'. Leave one of them out.")
    _check_shards(config)
    if sampling.backend == "torch":
        if len(sampling.devices or ()) > 1 or sampler_gpus > 1:
            raise InputError("sampling.backend: torch samples on one GPU. Use vllm, or more ray.samplers.")
        for key in ("server", "engine_args", "adapter_dir"):
            if getattr(sampling, key):
                raise InputError(f"sampling.{key} is for vLLM. Set sampling.backend=vllm, or leave it out.")
    if sampler_gpus > 1 and sampler_gpus % 1:
        raise InputError("ray.sampler_gpus: give a fraction of one GPU, or a whole number.")
    if ray.learners == 0 and ray.data_parallel > 1:
        raise InputError("ray.data_parallel needs learners as actors. Set ray.learners to 1 or more.")
    if (ray.learners or 0) > trained_policies:
        raise InputError(
            f"ray.learners: there are only {trained_policies} trained policies to spread. "
            "To put several GPUs on one policy, set ray.data_parallel."
        )


def _check_shards(config: Config) -> None:
    train, sampling = config.train, config.sampling
    if train.devices and train.ranks != len(train.devices):
        raise InputError(f"train.shards: train.devices names {len(train.devices)} GPUs. Leave this key out.")
    if train.ranks == 1:
        return
    key = "train.devices" if train.devices else "train.shards"
    if config.ray.data_parallel > 1:
        raise InputError(
            "ray.data_parallel: the ranks of train.shards share each batch already. Leave it out."
        )
    if config.ray.learners == 0:
        raise InputError("train.shards needs learners as actors. Set ray.learners to 1 or more.")
    if 0 < (config.ray.learner_gpus or 0) < 1:
        raise InputError("ray.learner_gpus: each of train.shards needs a whole GPU. Leave this key out.")
    if config.model.device == "mps":
        raise InputError(f"{key}: Apple's GPUs cannot shard a model.")
    if train.devices and not sampling.server and set(sampling.devices or train.devices) & set(train.devices):
        raise InputError(
            "sampling.devices: a sharded learner has its GPUs to itself. "
            "Name others here, or set sampling.server."
        )
