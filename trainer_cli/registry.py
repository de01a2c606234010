"""Maps the `type` names in a config to classes and functions. A built-in one is imported only when it is resolved."""

import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, overload

from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.manifest import Manifest
from trainer_cli.utils import user_code

Factory = Callable[..., Any]
FactoryT = TypeVar("FactoryT", bound=Factory)

# The optimizers whose typical learning rate is too high for the others, by lowercase name or class name.
HIGH_LEARNING_RATE_OPTIMIZERS = ("muon",)
BUILT_IN_COMPONENTS: dict[str, dict[str, str]] = {
    "model": {
        "mlp": "models.mlp:Mlp",
    },
    "task": {
        "classification": "tasks.classification:Classification",
        "regression": "tasks.regression:Regression",
        "multi_label": "tasks.multi_label:MultiLabel",
    },
    "loss": {
        "cross_entropy": "tasks.losses:build_cross_entropy_loss",
        "binary_cross_entropy": "tasks.losses:build_binary_cross_entropy_loss",
        "mse": "tasks.losses:build_mse_loss",
        "l1": "tasks.losses:build_l1_loss",
        "huber": "tasks.losses:build_huber_loss",
    },
    "reward": {},
    "optimizer": {
        "sgd": "optim.sgd:Sgd",
        "adam": "optim.adam:Adam",
        "adamw": "optim.adam:AdamW",
        "muon": "optim.muon:Muon",
    },
    "schedule": {
        "constant": "optim.schedules:constant",
        "cosine": "optim.schedules:cosine",
        "linear": "optim.schedules:linear",
        "step": "optim.schedules:step",
        "one_cycle": "optim.schedules:one_cycle",
    },
    "source": {
        "arrays": "data.sources.arrays:ArraySource",
        "shards": "data.sources.shards:ShardSource",
    },
    "sampler": {
        "balanced": "data.samplers:BalancedSampler",
        "weighted": "data.samplers:WeightedSampler",
        "undersample": "data.samplers:UndersamplingSampler",
        "by_length": "data.samplers:LengthGroupedSampler",
    },
    "collate": {
        "pad": "data.collate:PaddingCollator",
    },
    "op": {
        "normalize": "data.ops.normalize:Normalize",
        "mixup": "data.ops.mixup:Mixup",
        "print_keys": "data.ops.debug:PrintKeys",
        "print_shapes": "data.ops.debug:PrintShapes",
        "print_types": "data.ops.debug:PrintTypes",
        "print_content": "data.ops.debug:PrintContent",
    },
    "hook": {
        "logger": "hooks.logger:Logger",
        "progress": "hooks.progress:Progress",
        "checkpoint": "hooks.checkpoint:CheckpointHook",
        "early_stopping": "hooks.early_stopping:EarlyStopping",
        "reduce_on_plateau": "hooks.reduce_on_plateau:ReduceOnPlateau",
        "ema": "hooks.ema:Ema",
        "time_limit": "hooks.time_limit:TimeLimit",
        "parameter_stats": "hooks.parameter_stats:ParameterStats",
        "profiler": "hooks.profiler:Profiler",
        "tensorboard": "hooks.tensorboard:TensorBoard",
        "mlflow": "hooks.mlflow:Mlflow",
        "wandb": "hooks.wandb:Wandb",
    },
    "callback": {
        "op_schedule": "data.callbacks:OpSchedule",
    },
}

# Components of these types are selected by name only: they take no options and no dotted paths.
BUILT_IN_PLUGINS: dict[str, dict[str, str]] = {
    "encoder": {
        "array": "data.encoders.base:IdentityEncoder",
        "tokens": "data.encoders.tokens:Tokens",
        "class_labels": "data.encoders.targets:ClassLabels",
        "tags": "data.encoders.multi_label:MultiLabelEncoder",
        "number_target": "data.encoders.targets:NumberTarget",
    },
    "shard_reader": {},
    "speedup": {
        "fused_optimizer": "execution.fused_optimizer:FusedOptimizerSpeedup",
        "single_thread": "execution.cpu.process_settings:SingleThread",
        "native_kernels": "execution.cpu.process_settings:NativeKernels",
        "share_cores": "execution.cpu.cpu_contention:CpuContentionMonitor",
        "keep_memory": "execution.cpu.process_settings:KeepMemory",
        "feature_cache": "execution.cpu.feature_cache:FeatureCache",
        "backbone_cache": "execution.cpu.backbone_cache:BackboneCache",
        "onednn_linear": "execution.cpu.onednn_linear:OneDnnLinear",
        "compile": "execution.compile.speedup:Compile",
        "cuda_graph": "execution.cuda_graph.speedup:CudaGraph",
        "channels_last": "execution.channels_last:ChannelsLast",
        "pooling_first": "execution.cpu.pooling_first:PoolingFirst",
    },
}
REMOVED_SPEEDUPS = ("cpu_graph",)  # These names stay valid in configs and stored plans, and have no effect.

DOMAINS = ("tabular", "vision", "language", "timeseries")
MANIFESTS: list[Manifest] = [import_module(f"trainer_cli.domains.{domain}.manifest").MANIFEST for domain in DOMAINS]
_BUILT_IN_PATHS = BUILT_IN_COMPONENTS | BUILT_IN_PLUGINS
for _manifest in MANIFESTS:
    for _component_type, _paths in _manifest.components.items():
        _BUILT_IN_PATHS[_component_type].update(_paths)

# The builders pass these constructor arguments. All other parameters are config options.
INJECTED_ARGUMENTS = {
    "model": {"data_spec", "head_spec", "saved_architecture"},
    "task": {"data_spec"},
    "loss": {"data_spec"},
    "optimizer": {"params"},
    "schedule": {"total_steps", "steps_per_pass", "optimizer"},
    "sampler": {"data_source", "dataset"},
}
# Any class of these torch modules may be named without its module, in any letter case.
_TORCH_MODULES = {
    "optimizer": "torch.optim",
    "schedule": "torch.optim.lr_scheduler",
    "sampler": "torch.utils.data.sampler",
}

_ANY_TYPE = "*"
_registered_factories: dict[tuple[str, str], Factory] = {}  # By component type and name.


@overload
def register(component_type: FactoryT) -> FactoryT: ...
@overload
def register(component_type: str = _ANY_TYPE, name: str | None = None) -> Callable[[FactoryT], FactoryT]: ...
def register(component_type: Any = _ANY_TYPE, name: str | None = None) -> Any:
    """Register a class or function under a name that configs can use: `@register("model", "my_net")`.

    Without `name`, `MyNet` is registered as `MyNet` and `my_net`. A bare `@register` applies to every component type.
    Raise `InputError` if `component_type` is unknown or the name belongs to a built-in component.
    """
    if callable(component_type):
        return register()(component_type)
    if component_type == _ANY_TYPE:
        reserved_names = {reserved_name for paths in BUILT_IN_COMPONENTS.values() for reserved_name in paths}
    elif component_type in _BUILT_IN_PATHS:
        reserved_names = set(_BUILT_IN_PATHS[component_type])
    else:
        suggestion = format_suggestion(component_type, _BUILT_IN_PATHS)
        raise InputError(f"@register: '{component_type}' is not a component type. {suggestion}")

    def register_factory(factory: FactoryT) -> FactoryT:
        config_names = {name} if name else {factory.__name__, to_snake_case(factory.__name__)}
        for config_name in config_names:
            if config_name in reserved_names:
                raise InputError(
                    f"@register: '{config_name}' is a built-in name. Pass a different one as name=\"...\"."
                )
            _registered_factories[component_type, config_name] = factory
        return factory

    return register_factory


def list_names(component_type: str) -> list[str]:
    """Return the built-in and the registered names for `component_type`."""
    matching_types = (component_type,) if component_type in BUILT_IN_PLUGINS else (component_type, _ANY_TYPE)
    registered_names = [name for registered_type, name in _registered_factories if registered_type in matching_types]
    return [*_BUILT_IN_PATHS.get(component_type, ()), *registered_names]


def is_built_in(component_type: str, name: str) -> bool:
    return name in _BUILT_IN_PATHS.get(component_type, ())


def load_attribute(path: str) -> Any:
    """Import and return the object at `module:attribute`, where the module is relative to this package."""
    module_name, _, attribute = path.partition(":")
    return getattr(import_module(f"trainer_cli.{module_name}"), attribute)


def resolve_component(component_type: str, name: str) -> Factory:
    """Return the class or function for a registered name or a dotted path. Raise `InputError` if there is none."""
    if is_built_in(component_type, name):
        return load_attribute(_BUILT_IN_PATHS[component_type][name])
    if name in list_names(component_type):
        return _registered_factories.get((component_type, name)) or _registered_factories[_ANY_TYPE, name]
    if "." in name.strip(".") and component_type not in BUILT_IN_PLUGINS:
        return resolve_dotted_path(name)
    if torch_class := find_torch_class(component_type, name):
        return torch_class
    raise InputError(f"unknown {component_type} '{name}'. {format_suggestion(name, list_names(component_type))}")


def get_registered_name(component_type: str, factory: Factory) -> str:
    """Return the name under which `factory` is registered. Raise `InputError` if it has none."""
    for name, path in _BUILT_IN_PATHS[component_type].items():
        is_candidate = path.endswith(f":{factory.__name__}")  # Importing every built-in would be slow.
        if is_candidate and load_attribute(path) is factory:
            return name
    for (registered_type, name), registered_factory in _registered_factories.items():
        if registered_type == component_type and registered_factory is factory:
            return name
    raise InputError(
        f'{factory.__name__} has no registered name, so it cannot be saved. Add @register("{component_type}").'
    )


def resolve_dotted_path(path: str) -> Factory:
    """Import and return the callable at `module.attribute`. Raise `InputError` if there is none."""
    module_name, _, attribute = path.strip(".").rpartition(".")
    module = user_code.import_module(module_name)
    factory = getattr(module, attribute, None)
    if not callable(factory):
        suggestion = format_suggestion(attribute, [name for name in dir(module) if not name.startswith("_")])
        raise InputError(f"'{module_name}' has no class or function '{attribute}'. {suggestion}")
    return factory


def to_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def find_torch_class(component_type: str, name: str) -> Factory | None:
    """Return torch's optimizer, scheduler or sampler class called `name`, ignoring case."""
    module_name = _TORCH_MODULES.get(component_type)
    if module_name is None:
        return None
    for candidate in vars(import_module(module_name)).values():
        is_defined_in_module = isinstance(candidate, type) and candidate.__module__.startswith(module_name)
        if is_defined_in_module and candidate.__name__ != "Optimizer" and candidate.__name__.lower() == name.lower():
            return candidate
    return None


def is_module_loaded(dotted_path: str) -> bool:
    """Return whether the module of `module.attribute` is already imported."""
    return dotted_path.rpartition(".")[0] in sys.modules
