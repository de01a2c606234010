"""The typed, frozen config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from trainer_cli.config import yaml_io
from trainer_cli.storage.paths import to_path
from trainer_cli.utils.urls import is_url

PRIORITIES = {
    "HIGHEST": 0,
    "VERY_HIGH": 10,
    "HIGH": 30,
    "ABOVE_NORMAL": 40,
    "NORMAL": 50,
    "BELOW_NORMAL": 60,
    "LOW": 70,
    "VERY_LOW": 90,
    "LOWEST": 100,
}
DEFAULT_OPTIMIZER_NAME = "main"
DEFAULT_HOOKS = ("logger", "progress", "checkpoint")


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"Input should be a number, not the boolean {value}")
    return value


def parse_priority(priority: str | int) -> int:
    if isinstance(priority, int):
        return priority
    if priority.upper() not in PRIORITIES:
        raise ValueError(f"The priority '{priority}' must be a number or one of {', '.join(PRIORITIES)}")
    return PRIORITIES[priority.upper()]


_Number = BeforeValidator(_reject_boolean)
Count = Annotated[int, Field(ge=1), _Number]
NonNegativeInt = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
Probability = Annotated[float, Field(ge=0, le=1), _Number]
BelowOne = Annotated[float, Field(ge=0, lt=1), _Number]
Location = Annotated[Path, WrapValidator(lambda value, check: to_path(value) if is_url(value) else check(value))]
Direction = Literal["min", "max"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Component(Section):
    """A component to build: its `type`, and its constructor's arguments."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(description="A registered name or a dotted path.")

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


@dataclass(frozen=True)
class ComponentMarker:
    """Marks an option that is itself a component, so that it is checked, and trusted or rejected, like any other."""

    component_type: str
    type_of_paths: str | None = None  # If set, a bare path expands to `{type: type_of_paths, path: ...}`.


LossOption = Annotated[Component, ComponentMarker("loss")]
MetricOption = Annotated[Component, ComponentMarker("metric")]


class OpConfig(Component):
    training_only: bool = Field(False, description="Skip the op outside training, as random ops always are.")


class HookConfig(Component):
    priority: Annotated[int | str, AfterValidator(parse_priority)] | None = Field(
        None, description="A name or a number; lower runs first."
    )


class GroupConfig(Section):
    model_config = ConfigDict(extra="allow")

    match: str = Field(description="A pattern of parameter names, such as `head.*`. The first match applies.")


class OptimizerConfig(Component):
    type: str = Field("adamw", description="`sgd`, `adam`, `adamw`, `muon`, or any optimizer class.")
    lr: NonNegative | None = Field(None, description="The learning rate; if unset, the optimizer's default.")
    schedule: Component = Field({"type": "constant"}, validate_default=True, description="The learning rate schedule.")
    clip_norm: Positive | None = Field(None, description="The maximum total gradient norm.")
    groups: list[GroupConfig] = Field([], description="Per-group option overrides: `{match: head.*, lr: 0.1}`.")

    @property
    def options(self) -> dict[str, Any]:
        return super().options | ({} if self.lr is None else {"lr": self.lr})


class NamedOptimizerConfig(OptimizerConfig):
    match: str | list[str] = Field(description="Patterns of the names of the parameters that it trains.")


class GroupSplit(Section):
    group: str = Field(description="A table's column. Rows with the same value in it stay in one split.")


class TimeSplit(Section):
    time: str | Annotated[list[str], Field(min_length=1)] = Field(
        description="A table's column, or several such as year and month. The latest rows are held out."
    )

    @property
    def columns(self) -> list[str]:
        return [self.time] if isinstance(self.time, str) else self.time


SplitMethod = Literal["random", "stratified", "copies", "near_duplicates"] | GroupSplit | TimeSplit


@dataclass(frozen=True)
class SplitChoice:
    method: SplitMethod
    reason: str = ""  # Why it was chosen; empty for the default.
    stream_choice: "SplitChoice | None" = None  # It replaces a method that a stream does not support.

    @property
    def yaml_value(self) -> str:
        """The method as a YAML value."""
        if isinstance(self.method, str):
            return self.method
        ((key, columns),) = self.method.model_dump().items()
        return f"{{{key}: {yaml_io.format_inline_value(columns)}}}"


def _wrap_single_target(value: Any) -> Any:
    return [value] if isinstance(value, str) and value != "all-linear" else value


# Of peft's other options, some import code, and some modify the base, which checkpoints do not store.
_LORA_OPTION_TYPES: dict[str, Any] = {
    "use_dora": bool,
    "use_rslora": bool,
    "init_lora_weights": bool | Literal["gaussian", "orthogonal"],
    "rank_pattern": dict[str, Count],
    "alpha_pattern": dict[str, Positive],
    "exclude_modules": str | list[str],
    "layers_to_transform": NonNegativeInt | list[NonNegativeInt],
    "layers_pattern": str | list[str],
}


def _validate_lora_options(options: dict[str, Any]) -> dict[str, Any]:
    validated_options = {}
    for name, value in options.items():
        if name not in _LORA_OPTION_TYPES:
            raise ValueError(f"'{name}' is not supported. The options of peft are {', '.join(_LORA_OPTION_TYPES)}")
        try:
            validated_options[str(name)] = TypeAdapter(_LORA_OPTION_TYPES[name]).validate_python(
                yaml_io.infer_scalar_types(value)
            )
        except ValidationError as error:
            raise ValueError(f"{name}={value} is not supported. {error.errors()[-1]['msg']}") from None
    return validated_options


class LoraConfig(Section):
    rank: Count = Field(8, description="The rank of each adapter's matrices.")
    alpha: Positive = Field(16, description="An adapter's output is scaled by `alpha / rank`.")
    dropout: BelowOne = Field(0.0, description="Dropout on each adapter's input.")
    targets: Annotated[
        Literal["all-linear"] | Annotated[list[str], Field(min_length=1)], BeforeValidator(_wrap_single_target)
    ] = Field("all-linear", description="The layers to adapt, by name suffix: `[q_proj, v_proj]`.")
    also_train: list[str] = Field([], description="Patterns of parameter names to train fully, such as `head.*`.")
    options: Annotated[dict[str, Any], AfterValidator(_validate_lora_options)] = Field(
        {}, description="Keywords for peft's config, such as `use_dora: true`."
    )
    base: str | None = Field(None, description="The new path of the run's `init_model_path`, if it has moved.")

    @model_validator(mode="before")
    @classmethod
    def _expand_true(cls, value: Any) -> Any:
        return {} if value is True else value


class TrainConfig(Section):
    save_dir: Location | None = Field(
        None, description="The run directory, or a URL; by default `runs/<config name>-<hash>`."
    )
    init_model_path: str | None = Field(None, description="A checkpoint, run, bundle, weights file or `hf://` name.")
    missing_parameters: Literal["fail", "rand", "zero"] = Field(
        "fail", description="How to handle parameters that are missing from the initial weights."
    )
    data_is_unseen: bool = Field(
        False, description="States that `init_model_path` has not trained on `data.train`, if that cannot be checked."
    )
    allow: list[
        Literal[
            "evaluation_dropout",
            "batch_dependence",
            "unregistered_weights",
            "training_overlap",
            "local_loss",
            "unsaved_forward_hooks",
            "unsaved_data_state",
        ]
    ] = Field([], description="Conditions that are intended, and would otherwise stop the run.")
    start_pass: NonNegativeInt = Field(0, description="Resume from the checkpoint of the pass before this one.")
    num_passes: Count = Field(10, description="The total number of passes (epochs), not the number still to run.")
    num_steps: Count | None = Field(None, description="The run's length in steps. It replaces `num_passes`.")
    max_steps: Count | None = Field(None, description="Stop earlier, with a checkpoint. The schedule does not change.")
    refit: bool = Field(
        False, description="After validation has chosen the length, train again on all rows, and ship that model."
    )
    val_every_steps: Count | None = Field(None, description="The validation interval in steps, besides each epoch end.")
    seed: NonNegativeInt = Field(
        0, description="Seeds the initial weights, the split, the sample order and all other randomness."
    )
    micro_batch_size: Count | Literal["auto"] | None = Field(
        None, description="Samples per gradient accumulation step. `auto` halves it on out-of-memory."
    )
    freeze: list[str] = Field([], description="Patterns of parameter names that do not train, such as `backbone.*`.")
    lora: LoraConfig | None = Field(None, description="Freeze the model, and train low-rank adapters on it.")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="`auto`, `cpu`, `cuda` or `cuda:N`.")
    precision: Literal["fp32", "tf32", "bf16", "fp16", "auto"] = Field(
        "fp32", description="`auto` is bf16 if the hardware supports it. `tf32` speeds up fp32 matmuls on a GPU."
    )
    speedups: bool | dict[str, bool] = Field(
        True, description="`false` selects eager PyTorch. `{channels_last: false}` disables one."
    )
    compile: bool | Literal["auto"] = Field(
        "auto", description="Use torch.compile; `auto` does if its cost is amortized."
    )
    cuda_graph: bool | Literal["auto"] = Field(
        "auto", description="Replay the step as a CUDA graph; `auto` does if it is supported."
    )
    threads: Count | None = Field(None, description="CPU threads; by default 1 if overhead-bound, else torch's count.")
    deterministic: bool | Literal["auto"] = Field(
        "auto", description="Use deterministic kernels, for exact resume. `auto` does if every operation has one."
    )
    strategy: Literal["ddp", "fsdp"] = Field("ddp", description="The parallelism strategy across processes.")
    activation_checkpointing: bool | Literal["auto"] = Field(
        False, description="Recompute each block in the backward pass. `auto` does if the step does not fit otherwise."
    )
    sync_batch_norm: bool = Field(False, description="Synchronize batch-norm statistics across ranks (GPUs only).")
    on_nan: Literal["stop", "skip"] = Field("stop", description="How to handle a step whose loss is not finite.")


class DataConfig(Section):
    train: Component | None = Field(None, description="The source to train on.")
    val: Component | Annotated[dict[str, Component], Field(min_length=1)] | None = Field(
        None, union_mode="left_to_right", description="The source to validate on, or several by name."
    )
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None, description="The fraction of `train` to hold out for validation, by seed."
    )
    folds: Annotated[int, Field(ge=2, le=100), _Number] | None = Field(
        None, description="Cross-validate: the number of fold models, each of which holds out one fold of `train`."
    )
    split: Literal["auto", "random", "stratified", "copies", "near_duplicates"] | GroupSplit | TimeSplit = Field(
        "auto",
        description="How `val_fraction` or `folds` splits rows: also `{group: COLUMN}` or `{time: COLUMN}`.",
    )
    split_seed: NonNegativeInt | None = Field(None, description="Seeds the validation split; by default `train.seed`.")
    test: Component | None = Field(None, description="The source that `best` is evaluated on at the end.")
    batch_size: Count = Field(128, description="Samples per step, over all processes. Also used for evaluation.")
    shuffle: bool = Field(True, description="Shuffle the training samples each epoch.")
    repeat: Count = Field(1, description="Repetitions of each sample per epoch, for data whose epochs are too short.")
    sampler: Component | None = Field(None, description="Selects each epoch's samples, instead of `shuffle`.")
    collate: Component | None = Field(None, description="Collates samples into a batch: `pad`, or a custom function.")
    drop_last: bool = Field(False, description="Drop the last training batch if it is incomplete.")
    workers: NonNegativeInt | Literal["auto"] = Field("auto", description="The number of data loader worker processes.")
    ops: list[OpConfig] = Field([], description="Applied in order. Random ops apply in training only.")
    callbacks: dict[str, Component | None] = Field({}, description="Data callbacks, keyed by name.")

    @model_validator(mode="after")
    def _check_one_validation_split(self) -> Self:
        keys = [key for key in ("val", "val_fraction", "folds") if getattr(self, key)]
        if len(keys) > 1:
            values = self.model_dump(include=set(keys))
            settings = [f"data.{key}={values[key]}" for key in keys]
            raise ValueError(f"Set {settings[0]} or {settings[1]}, not both. Set the other to null")
        return self

    @property
    def holds_out(self) -> bool:
        """Whether validation takes its rows from the training source."""
        return bool(self.val_fraction or self.folds)

    def get_sources(self) -> dict[str, Component]:
        """Return each source by its split: `train`, `val` or `val/NAME`, and `test`."""
        validation_sources: dict[str, Any] = {"val": self.val}
        if isinstance(self.val, dict):
            validation_sources = {f"val/{name}": source for name, source in self.val.items()}
        sources = {"train": self.train, **validation_sources, "test": self.test}
        return {split: source for split, source in sources.items() if isinstance(source, Component)}


class Range(Section):
    low: int | float
    high: int | float
    log: bool = False
    step: int | float | None = None


class SweepConfig(Section):
    space: dict[str, Annotated[list[Any], Field(min_length=1)] | Range] = Field(
        min_length=1, description="For each config key, a list of values or `{low, high, log, step}`."
    )
    method: Literal["grid", "random", "tpe"] = Field("tpe", description="How trials are chosen.")
    trials: Count | None = Field(None, description="The trial count; by default the full grid, or else 20.")
    monitor: str = Field("val/loss", description="The metric to optimize.")
    mode: Direction | None = Field(None, description="The optimization direction; inferred for built-in metrics.")
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = Field(
        None, description="Run each trial with each of these seeds, on one split, and rank by the mean."
    )
    prune: bool = Field(False, description="Stop a trial whose metric is worse than the running median.")


class TrainerConfig(Section):
    imports: list[str] = Field([], description="Files (relative to this file) or modules to import first.")
    train: TrainConfig = Field({}, validate_default=True)
    model: Component = Field({"type": "mlp"}, validate_default=True, description="Any `nn.Module`.")
    task: Component = Field({"type": "classification"}, validate_default=True, description="The loss and metrics.")
    optimizer: OptimizerConfig = Field({}, validate_default=True)
    optimizers: Annotated[dict[str, NamedOptimizerConfig], Field(min_length=1)] | None = Field(
        None, description="Instead of `optimizer`: several by name, each with `match`."
    )
    data: DataConfig = Field({}, validate_default=True)
    hooks: dict[str, HookConfig | None] = Field({}, description="Keyed by name. `null` removes one.")
    sweep: SweepConfig | None = Field(None, description="The search space and method of `trainer sweep`.")

    _from_run: bool = PrivateAttr(False)  # Whether it was loaded from the run that it resumes.
    _untrusted_urls: frozenset[str] = PrivateAttr(frozenset())  # URLs from an untrusted stored config.

    def get_optimizer_configs(self) -> dict[str, OptimizerConfig]:
        return dict(self.optimizers) if self.optimizers else {DEFAULT_OPTIMIZER_NAME: self.optimizer}

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | ({"optimizer": None} if self.optimizers else {})
