"""Builders for the op pipeline, the splitter, the sampler and the collator."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainer_cli import registry
from trainer_cli.builders.components import prefix_errors, requires_data_spec
from trainer_cli.builders.data.sources import find_source_class
from trainer_cli.config.options import build_component, resolve_constructor
from trainer_cli.config.schema import DataConfig, GroupSplit, OpConfig, SplitMethod, TimeSplit, TrainerConfig
from trainer_cli.data import samplers, splits
from trainer_cli.data.batch import TARGET_KEYS, Batch
from trainer_cli.data.collate import Collator, FunctionCollator
from trainer_cli.data.fields import resolve_field_spec
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.ops.base import FunctionOp, ImageOp
from trainer_cli.data.ops.mixup import Mixup
from trainer_cli.data.ops.normalize import Normalize
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs

_DEFAULT_NORMALIZE_OPTIONS = {"mean": None, "std": None, "key": "input"}
_SPLITTER_CLASSES: dict[str, Callable[[int], splits.Splitter]] = {
    "random": splits.RandomSplitter,
    "stratified": splits.StratifiedSplitter,
    "copies": splits.DuplicateSplitter,
    "near_duplicates": splits.NearDuplicateSplitter,
}


def build_pipeline(data: DataConfig) -> Pipeline:
    """Build `data.ops`. A default normalization is omitted if the training source normalizes its inputs itself."""
    pipeline = Pipeline.from_ops(_build_op(op_config, index) for index, op_config in enumerate(data.ops))
    other_stages = [stage for stage in pipeline.ops if stage.configured_options != _DEFAULT_NORMALIZE_OPTIONS]
    # An untrusted saved model's source may be user code that must not be imported, so only a built-in one is used.
    if len(other_stages) < len(pipeline.ops) and data.train and registry.is_built_in("source", data.train.type):
        source_class = find_source_class(data.train)
        if source_class and source_class.normalizes_inputs(data.train.options):
            pipeline.ops = other_stages
    return pipeline


def _build_op(op_config: OpConfig, index: int) -> tuple[str, Any, bool]:
    config_path = f"data.ops.{index}"
    name = op_config.type.rpartition(".")[2]
    factory, options = resolve_constructor("op", op_config, config_path)
    if inspect.isclass(factory):
        return name, build_component("op", op_config, config_path), op_config.training_only
    parameters = inspect.signature(factory).parameters.values()
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
    }
    return name, FunctionOp(factory, defaults | options), op_config.training_only


def check_category_codes_preserved(pipeline: Pipeline, spec: DataSpec) -> None:
    """Raise `InputError` if an op would rescale or blend the category codes in a table's `input`."""
    for stage in pipeline.ops:
        if isinstance(stage.op, Normalize | Mixup) and stage.op.key == "input" and spec.category_sizes:
            raise InputError(
                f"data.ops: {stage.name} would modify the codes of the table's category columns in `input`. Remove it."
            )


def check_paired_ops(loader: Loader) -> None:
    """Raise `InputError` if a random geometric op applies to an image or its mask alone, which would misalign them."""
    for stage in loader.pipeline.ops:
        op = stage.op
        if not (isinstance(op, ImageOp) and op.random and op.moves_pixels and not op.keys):
            continue
        mask_key = None
        if resolve_field_spec(op.key, {}).role in ("mask", "target"):
            mask_key = op.key
        elif op.key == "input":
            mask_key = _find_mask_key(loader.get_first_batch(1))
        if mask_key:
            raise InputError(
                f"data.ops: {stage.name} would transform `{mask_key}` differently from the image. "
                f"Use one op for both, with `keys: [input, {mask_key}]`."
            )


def _find_mask_key(batch: Batch) -> str | None:
    """Return the key of a target that has a value for each pixel of the input."""
    image = batch.get("input")
    if not isinstance(image, Tensor):
        return None
    for key in TARGET_KEYS:
        target = batch.get(key)
        if isinstance(target, Tensor) and target.ndim > 2 and target.shape[-2:] == image.shape[-2:]:
            return key
    return None


def get_split_seed(config: TrainerConfig) -> int:
    return config.train.seed if config.data.split_seed is None else config.data.split_seed


def build_splitter(method: SplitMethod, seed: int) -> splits.Splitter:
    if isinstance(method, GroupSplit):
        return splits.GroupSplitter(seed, method.group)
    if isinstance(method, TimeSplit):
        return splits.TimeSplitter(seed, method.columns)
    return _SPLITTER_CLASSES[method](seed)


def build_sampler(config: TrainerConfig, rows: Rows) -> samplers.Sampler:
    """Build `data.sampler` over `rows`. Without one, the order follows `data.shuffle`."""
    sampler_config = config.data.sampler
    if source_sampler := rows.build_sampler():
        if sampler_config or not config.data.shuffle:
            setting = f"data.sampler={sampler_config.type}" if sampler_config else "data.shuffle=false"
            raise InputError(f"{setting} cannot be used, since the weights of data.train determine the sample order.")
        return source_sampler
    if sampler_config is None:
        return samplers.ShuffleSampler() if config.data.shuffle else samplers.Sampler()
    with fork_global_rngs(derive_seed(config.train.seed, "sampler")):
        sampler = build_component(
            "sampler", sampler_config, "data.sampler", data_source=rows.dataset, dataset=rows.dataset
        )
    with prefix_errors("data.sampler"):
        return sampler if isinstance(sampler, samplers.Sampler) else samplers.TorchSampler(sampler)


def build_collator(config: TrainerConfig, pipeline: Pipeline) -> Collator:
    """Build `data.collate`, or the default collator, which stacks samples."""
    if config.data.collate is None:
        # A user-defined model, such as a detector, may accept a list of images of different sizes.
        return Collator(allows_ragged_input=not requires_data_spec(config))
    collator = build_component("collate", config.data.collate, "data.collate")
    if isinstance(collator, Collator):
        return collator
    return FunctionCollator(collator, bool(pipeline.drop_debug_ops().ops))


def check_stream_options(data: DataConfig) -> None:
    """Raise `InputError` if `data` sets an option that needs random access, which a stream does not have."""
    is_set_by_key = {"folds": data.folds, "sampler": data.sampler, "repeat": data.repeat > 1}
    for key, is_set in is_set_by_key.items():
        if is_set:
            raise InputError(
                f"data.{key}={getattr(data, key)} cannot be used with a stream, because it requires random access. "
                "Remove it."
            )
