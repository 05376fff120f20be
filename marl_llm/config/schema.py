"""Every configuration key with its type, bounds and default. `docs/configuration.md` explains them."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.fields import (
    Count,
    Devices,
    NonNegative,
    Positive,
    RoleName,
    Section,
    Share,
    Text,
    Url,
    Whole,
    on_or_off,
)
from marl_llm.config.kvcomm import KvcommSettings
from marl_llm.config.recipes import RecipeSettings
from marl_llm.config.roles import RoleSettings


class WandbSettings(Section):
    """`trackers.wandb`. What is None is left to Weights & Biases' own settings."""

    project: Text | None = None
    entity: Text | None = None
    group: Text | None = None
    tags: list[Text] = []
    mode: Literal["online", "offline"] | None = None


class MlflowSettings(Section):
    """`trackers.mlflow`. What is None is left to MLflow's own settings."""

    uri: Text | None = None
    experiment: Text | None = None


class TrackerSettings(Section):
    """`trackers`: where metrics go besides TensorBoard. Each is off, unless it has `true` or its own keys."""

    wandb: WandbSettings | None = None
    mlflow: MlflowSettings | None = None
    own: list[Annotated[str, Field(pattern=r".:.")]] = []

    _on_or_off = field_validator("wandb", "mlflow", mode="before")(on_or_off)

    @field_validator("own", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []


class ModelSettings(Section):
    """`model`: the base model, and where and how it runs."""

    name: Text = "HuggingFaceTB/SmolLM2-135M-Instruct"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Literal["nf4", "int8"] | None = None
    packed: bool = True
    context: Count | None = None
    image_args: dict[str, Any] = {}


class LoraSettings(Section):
    """`lora`: the shape of new adapters."""

    rank: Count = 8
    alpha: Count = 16
    targets: Text | Annotated[list[Text], Field(min_length=1)] = "all-linear"


class EnvSettings(Section):
    """`env`: the environment, its arguments, and the limits on an episode."""

    id: Text = "plan_path"
    args: dict[str, Any] = {}
    public_args: list[Text] = []
    levels: dict[Text, dict[str, Any]] = {}
    read_as: Literal["0.2.0"] | None = None  # the release whose reading of problem files a stored run keeps
    check_problems: bool = True
    max_turns: Count = 100
    max_tokens: Count | None = None
    step_timeout: Positive = 600
    isolation: Literal["auto", "process", "thread"] = "auto"
    max_failures: Share = 0.5


class SamplingSettings(Section):
    """`sampling`: the sampler's back end, and how replies are sampled in training."""

    backend: Literal["torch", "vllm"] = "torch"
    temperature: Positive = 1.0
    max_new_tokens: Count | None = None
    ignore_eos: bool = False
    lockstep: bool | None = None
    max_episodes: Count = 256
    max_rows: Count | None = None
    cache_tokens: Count | None = None
    devices: Devices | None = None
    engine_args: dict[str, Any] = {}
    server: Url | None = None
    adapter_dir: Text | None = None


class TrainSettings(Section):
    """`train`: the length of the run, the optimizer and the checkpoints."""

    steps: Whole = 100
    episodes_per_step: Count = 8
    max_tokens: Count | None = None
    full: bool | list[Text] = False
    lr: NonNegative = 5e-4
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    weight_decay: NonNegative = 0.01
    adam_epsilon: Positive = 1e-8
    max_grad_norm: Positive = 1.0
    token_budget: Count | None = None
    checkpoint_every: Whole = 20
    checkpoint_minutes: Positive | None = 10.0
    keep_checkpoints: Count = 2
    max_staleness: Whole = 0
    devices: Devices | None = None
    shards: Count | None = None
    start_from: Text | None = None
    start_step: Whole | Literal["last", "best"] | None = None  # of each run that a `start_from` names

    @property
    def ranks(self) -> int:
        """The number of learners over which each model is sharded."""
        return self.shards or len(self.devices or [0])


class EvalSettings(Section):
    """`eval`: how often, on which problems and with which sampling the team is scored."""

    every: Whole = 25
    episodes: Count | Literal["all"] = 100
    samples: Annotated[Count, Field(le=1024)] = 1
    seed: Whole = 0
    temperature: NonNegative = 0.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    top_k: Count | None = None
    best_by: Text = "success_rate"
    problems: dict[str, Text | dict[str, Any]] = {}  # a file, or its `path` with options for reading it


class SupervisedSettings(Section):
    """`supervised`: a warm start of supervised fine-tuning before RL."""

    steps: Whole = 0
    source: Text = "scripted"
    batch: Count = 8
    lr: Positive | None = None
    roles: Annotated[list[Text], Field(min_length=1)] | None = None
    observation_tags: list[Text] = ["interpreter", "observation", "result", "tool_response"]


class RaySettings(Section):
    """`ray`: the cluster, and how many workers of each kind run on it."""

    address: Text | None = None
    rollout_workers: Whole = 0
    samplers: Count = 1
    sampler_gpus: NonNegative | None = None
    learners: Whole | None = None
    learner_gpus: Share | None = None
    data_parallel: Count = 1

    @property
    def in_use(self) -> bool:
        """Whether any setting asks for Ray."""
        replicated = self.samplers > 1 or self.data_parallel > 1
        return bool(self.address or self.rollout_workers or self.learners or replicated)


class Config(Section):
    """A run's whole configuration, validated and immutable. `load_config` makes one.

    Attributes are spelled like the keys: `train.steps` is `config.train.steps`.
    """

    seed: Whole = 0
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    env: EnvSettings = EnvSettings()
    policies: Literal["shared", "per_role"] | dict[RoleName, str] = "per_role"
    algorithm: AlgorithmSettings = AlgorithmSettings()
    sampling: SamplingSettings = SamplingSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    roles: dict[RoleName, RoleSettings] = {}
    supervised: SupervisedSettings = SupervisedSettings()
    recipes: RecipeSettings = RecipeSettings()
    ray: RaySettings = RaySettings()
    trackers: TrackerSettings = TrackerSettings()
    kvcomm: KvcommSettings | None = None
    accept_changed: list[Text] = []

    _on_or_off = field_validator("kvcomm", mode="before")(on_or_off)
