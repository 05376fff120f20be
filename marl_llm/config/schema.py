"""Every configuration key with its type, bounds, tags and default.

`fields.py` explains the tags, and `docs/configuration.md` the keys.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.fields import (
    FIXED_BY_ADAPTER,
    LR_LIMIT,
    MAY_CHANGE,
    MAY_NAME_FILES,
    MEASURE,
    NAMES_DATA,
    NAMES_MODEL,
    NAMES_START,
    NAMES_TEACHER,
    NEEDS_AN_EVALUATION,
    ON_WORKERS,
    PLACEMENT,
    PRIVATE,
    TRAINING_ONLY,
    TRAINING_TEMPERATURE,
    UNPUBLISHED,
    UPKEEP,
    USED_IN_PLAY,
    Arguments,
    BatchSize,
    Code,
    Count,
    Devices,
    Limit,
    Names,
    NonNegative,
    Positive,
    Rank,
    RoleName,
    Section,
    Share,
    Text,
    Unused,
    Url,
    Weight,
    Whole,
    on_or_off,
)
from marl_llm.config.recipes import RecipeSettings

_SEED_IN_TEAM = Unused("Give `seed` to reply or play.", ("team",))
_SEED_IN_SERVER = Unused("Give `seed` in a request.", ("server",))
_TokenCount = Annotated[Count, Limit(1_000_000_000)]
_MOST_PROCESSES = Limit(1024)
_TEACHING = (TRAINING_ONLY, UNPUBLISHED)
_VALIDATIONS = 5  # in a run, under `eval.every: auto`
_ROUNDING = 1e-9
# The keys of `train` that end a run at so many tokens, each with the metric that counts those.
TOKEN_BUDGETS = {"max_tokens": "train/tokens_so_far", "max_computed_tokens": "train/computed_tokens_so_far"}
LENGTH_KEYS = tuple(f"train.{key}" for key in ("steps", *TOKEN_BUDGETS))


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
    """`trackers`: where metrics go besides TensorBoard. `true` or its own keys turn one on."""

    section_tags = (PLACEMENT, TRAINING_ONLY)

    wandb: WandbSettings | None = None
    mlflow: MlflowSettings | None = None
    own: list[Annotated[Code, Field(pattern=r".:.")]] = []

    _on_or_off = field_validator("wandb", "mlflow", mode="before")(on_or_off)

    @field_validator("own", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        is_one = isinstance(value, str) or callable(value)
        return [value] if is_one else value or []


class ModelSettings(Section):
    """`model`: the base model, and where and how it runs."""

    name: Annotated[Text, NAMES_MODEL] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), PLACEMENT] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Literal["nf4", "int8"] | None = None
    packed: bool = True
    context: Count | None = None
    image_args: dict[str, Any] = {}


class LoraSettings(Section):
    """`lora`: the shape of new adapters."""

    section_tags = (FIXED_BY_ADAPTER,)

    rank: Rank = 8
    alpha: Annotated[Count, Limit(1_000_000)] = 16
    targets: Text | Annotated[list[Text], Field(min_length=1)] = "all-linear"


class EnvSettings(Section):
    """`env`: the environment, its arguments, and the limits on an episode."""

    section_tags = (ON_WORKERS, Unused("A server plays no environment.", ("server",)))

    id: Code = "plan_path"
    args: Arguments = {}
    public_args: Annotated[list[Text], PLACEMENT] = []
    levels: Annotated[
        dict[Text, dict[str, Any]],
        PRIVATE,
        MAY_NAME_FILES,
        UNPUBLISHED,
        Unused("Levels are for training. Give the arguments in env.args."),
    ] = {}
    # The release whose reading of problem files a stored run keeps.
    read_as: Annotated[
        Literal["0.2.0"] | None,
        Unused("A run's own files are read as in its training, and all others as today."),
    ] = None
    check_problems: Annotated[bool, PLACEMENT] = True
    max_turns: Count = 100
    max_tokens: Count | None = None
    step_timeout: Annotated[Positive, UPKEEP] = 600
    isolation: Annotated[Literal["auto", "process", "thread"], PLACEMENT] = "auto"
    max_failures: Annotated[Share, PLACEMENT] = 0.5


class SamplingSettings(Section):
    """`sampling`: the sampler's back end, and how replies are sampled in training."""

    backend: Annotated[Literal["torch", "vllm"], MAY_CHANGE, UNPUBLISHED] = "torch"
    temperature: Annotated[Positive, *TRAINING_TEMPERATURE, MAY_CHANGE] = 1.0
    max_new_tokens: Annotated[Count | None, MAY_CHANGE] = None
    ignore_eos: bool = False
    lockstep: bool | None = None
    max_episodes: Annotated[Count, PLACEMENT] = 256
    max_rows: Annotated[Count | None, Limit(1_000_000), PLACEMENT] = None
    cache_tokens: Annotated[_TokenCount | None, PLACEMENT] = None
    devices: Annotated[Devices | None, PLACEMENT] = None
    engine_args: Annotated[dict[str, Any], PRIVATE, PLACEMENT] = {}
    server: Annotated[Url | None, PLACEMENT] = None
    adapter_dir: Annotated[Text | None, PLACEMENT] = None


def _default_steps(train: dict[str, Any]) -> int | None:
    return None if any(map(train.get, TOKEN_BUDGETS)) else 100


class TrainSettings(Section):
    """`train`: the length of the run, the optimizer and the checkpoints."""

    section_tags = (TRAINING_ONLY,)

    max_tokens: Annotated[Count | None, MEASURE] = None
    max_computed_tokens: Annotated[Count | None, MEASURE] = None
    steps: Annotated[Whole | None, MEASURE] = Field(default_factory=_default_steps)
    episodes_per_step: Annotated[BatchSize, MAY_CHANGE] = 8
    full: bool | list[Text] = False
    lr: Annotated[NonNegative, LR_LIMIT, MAY_CHANGE] = 5e-4
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    weight_decay: Weight = 0.01
    adam_epsilon: Positive = 1e-8
    max_grad_norm: Positive = 1.0
    token_budget: Annotated[_TokenCount | None, PLACEMENT, USED_IN_PLAY] = None
    checkpoint_every: Annotated[Whole, UPKEEP] = 20
    checkpoint_minutes: Annotated[Positive | None, UPKEEP] = 10.0
    keep_checkpoints: Annotated[Count, UPKEEP] = 2
    max_staleness: Annotated[Whole, Limit(1024), MAY_CHANGE] = 0
    devices: Annotated[Devices | None, PLACEMENT, USED_IN_PLAY] = None
    shards: Annotated[Count | None, _MOST_PROCESSES, PLACEMENT] = None
    start_from: Annotated[Text | None, NAMES_START, USED_IN_PLAY] = None
    # Of each run that a `start_from` names. A resume compares the weights of that step instead.
    start_step: Annotated[Whole | Literal["last", "best"] | None, MAY_CHANGE, UNPUBLISHED, USED_IN_PLAY] = (
        None
    )

    @field_validator("steps")
    @classmethod
    def _has_an_end(cls, steps: int | None, info: ValidationInfo) -> int | None:
        if steps is None and _default_steps(info.data):
            raise ValueError("should be a number, unless train.max_tokens ends the run")
        return steps

    @property
    def trains(self) -> bool:
        """Whether the run has any step."""
        return self.steps != 0

    def share_of_tokens(self, metrics: Mapping[str, float]) -> float:
        """Returns how much of its budgets of tokens a run has spent, by its latest `metrics`."""
        budgets = {tag: getattr(self, key) for key, tag in TOKEN_BUDGETS.items()}
        return max((metrics.get(tag, 0) / budget for tag, budget in budgets.items() if budget), default=0.0)

    def share_done(self, step: int, metrics: Mapping[str, float]) -> float:
        """Returns how far a run is after `step`, by whichever limit is nearest. It ends at 1."""
        by_steps = step / self.steps if self.steps else float(not self.trains)
        return max(by_steps, self.share_of_tokens(metrics))

    def length(self) -> str:
        """Says how long the run is, as in "40 steps or 60,000 sampled tokens"."""
        limits = {"steps": self.steps, "sampled tokens": self.max_tokens}
        limits["computed tokens"] = self.max_computed_tokens
        given = {unit: limit for unit, limit in limits.items() if limit is not None}
        return " or ".join(f"{limit:,} {unit[:-1] if limit == 1 else unit}" for unit, limit in given.items())

    @property
    def ranks(self) -> int:
        """The number of learners over which each model is sharded."""
        return self.shards or len(self.devices or [0])


class EvalSettings(Section):
    """`eval`: how often, on which problems and with which sampling the team is scored."""

    section_tags = (MEASURE,)

    every: Annotated[Whole | Literal["auto"], TRAINING_ONLY] = "auto"
    episodes: Annotated[Count | Literal["all"], NEEDS_AN_EVALUATION] = 100
    samples: Annotated[Count, Field(le=1024), NEEDS_AN_EVALUATION] = 1
    seed: Annotated[Whole, _SEED_IN_TEAM, _SEED_IN_SERVER] = 0
    temperature: Annotated[NonNegative, Unused("Give `temperature` to reply or play.", ("team",))] = 0.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    top_k: Count | None = None
    best_by: Annotated[Text, TRAINING_ONLY] = "auto"  # the environment's own measure
    # By name, a file or its `path` with options for reading it.
    problems: Annotated[dict[str, Text | dict[str, Any]], NAMES_DATA, UNPUBLISHED, NEEDS_AN_EVALUATION] = {}

    def is_due(self, step: int, share_before: float, share_after: float) -> bool:
        """Whether a validation follows `step`, which took the run between these shares of its length."""
        if self.every == "auto":
            return int(_VALIDATIONS * share_after + _ROUNDING) > int(_VALIDATIONS * share_before + _ROUNDING)
        return self.every > 0 and (share_after >= 1 or step % self.every == 0)


class SupervisedSettings(Section):
    """`supervised`: a warm start of supervised fine-tuning before RL."""

    section_tags = (TRAINING_ONLY,)

    steps: Whole = 0
    source: Annotated[Text, Names("data", "rollouts/step-*", except_for="scripted")] = "scripted"
    batch: BatchSize = 8
    lr: Annotated[Positive | None, LR_LIMIT] = None
    roles: Annotated[list[Text], Field(min_length=1)] | None = None
    observation_tags: list[Text] = ["interpreter", "observation", "result", "tool_response"]


class RaySettings(Section):
    """`ray`: the cluster, and how many workers of each kind run on it."""

    section_tags = (PLACEMENT, Unused("The team plays in this process, without Ray."))

    address: Text | None = None
    rollout_workers: Annotated[Whole, Limit(4096)] = 0
    samplers: Annotated[Count, _MOST_PROCESSES] = 1
    sampler_gpus: NonNegative | None = None
    learners: Annotated[Whole | None, _MOST_PROCESSES] = None
    learner_gpus: Share | None = None
    data_parallel: Annotated[Count, _MOST_PROCESSES] = 1

    @property
    def in_use(self) -> bool:
        """Whether any setting asks for Ray."""
        replicated = self.samplers > 1 or self.data_parallel > 1
        return bool(self.address or self.rollout_workers or self.learners or replicated)


class EndpointSettings(Section):
    """`roles.ROLE.endpoint`: an OpenAI-compatible server that plays the role."""

    url: Url
    model: Text
    timeout: Positive = 120
    retries: Annotated[Whole, Field(le=20)] = 3
    max_requests: Count = 32


class RoleSettings(Section):
    """`roles.ROLE`: what differs for one role or opponent. None stands for the run's own setting."""

    system: str | None = None
    chat_template_args: dict[str, Any] = {}
    stop: list[Text] = []
    temperature: Annotated[NonNegative | None, *TRAINING_TEMPERATURE, MAY_CHANGE] = None
    max_new_tokens: Annotated[Count | None, MAY_CHANGE] = None
    lr: Annotated[NonNegative | None, LR_LIMIT, TRAINING_ONLY, MAY_CHANGE] = None
    rank: Rank | None = None
    model: Annotated[Text | None, NAMES_MODEL] = None
    start_from: Annotated[Text | None, NAMES_START] = None
    endpoint: EndpointSettings | None = None
    teacher: Annotated[Text | None, NAMES_TEACHER, *_TEACHING] = None
    teacher_weight: Annotated[Annotated[Share, Field(gt=0)] | None, MAY_CHANGE, *_TEACHING] = None
    teacher_prompt: Annotated[Text | None, *_TEACHING] = None

    @property
    def teachers_share(self) -> float:
        """The teacher's share of each token's advantage. The reward has the rest."""
        return self.teacher_weight or (0.5 if self.teacher else 0.0)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class KvcommSettings(Section):
    """`kvcomm`: roles reuse the keys and values of a text that another has read. For inference only."""

    min_tokens: Annotated[Count, Field(ge=16)] = 128
    max_bytes: Count = 2**31
    offsets: bool = True
    gamma: Share = 0.3
    anchors: Annotated[Count, Field(ge=2)] = 20

    @field_validator("gamma", "anchors")
    @classmethod
    def _needs_offsets(cls, value: Any, info: ValidationInfo) -> Any:
        default = cls.model_fields[str(info.field_name)].default
        if value != default and info.data.get("offsets") is False:
            raise ValueError(f"has no effect with kvcomm.offsets=false, so it should be {default}")
        return value


class Config(Section):
    """A run's whole configuration, validated and immutable. `load_config` makes one.

    Attributes are spelled like the keys: `train.steps` is `config.train.steps`.
    """

    seed: Annotated[Whole, Unused("Set eval.seed.", ("evaluation",)), _SEED_IN_TEAM, _SEED_IN_SERVER] = 0
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    env: EnvSettings = EnvSettings()
    policies: Annotated[
        Literal["shared", "per_role"] | dict[RoleName, str],
        Unused("A run's adapters are fixed to its roles."),
    ] = "per_role"
    algorithm: Annotated[AlgorithmSettings, TRAINING_ONLY, ON_WORKERS] = AlgorithmSettings()
    sampling: SamplingSettings = SamplingSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    roles: dict[RoleName, RoleSettings] = {}
    supervised: SupervisedSettings = SupervisedSettings()
    recipes: Annotated[RecipeSettings, TRAINING_ONLY] = RecipeSettings()
    ray: RaySettings = RaySettings()
    trackers: TrackerSettings = TrackerSettings()
    kvcomm: Annotated[KvcommSettings | None, UNPUBLISHED] = None
    accept_changed: Annotated[list[Text], UPKEEP] = []

    _on_or_off = field_validator("kvcomm", mode="before")(on_or_off)
