"""A config-driven trainer for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from trainer_cli.api.model import Model as Model
    from trainer_cli.builders.config_helper import TrainerConfigHelper as TrainerConfigHelper
    from trainer_cli.builders.runner import build_runner as build_runner
    from trainer_cli.data.callbacks import DataCallback as DataCallback
    from trainer_cli.data.encoders.targets import ClassLabels as ClassLabels
    from trainer_cli.data.encoders.targets import NumberTarget as NumberTarget
    from trainer_cli.data.head_spec import HeadSpec as HeadSpec
    from trainer_cli.data.ops.base import BatchOp as BatchOp
    from trainer_cli.data.ops.debug import DebugOp as DebugOp
    from trainer_cli.data.rows import ArrayRows as ArrayRows
    from trainer_cli.data.rows import Rows as Rows
    from trainer_cli.data.schema import DataSpec as DataSpec
    from trainer_cli.data.sources.base import Source as Source
    from trainer_cli.data.splits import Population as Population
    from trainer_cli.domains.tabular.encoders.numbers import ScaledEncoder as ScaledEncoder
    from trainer_cli.engine.hook import Hook as Hook
    from trainer_cli.engine.runner import Runner as Runner
    from trainer_cli.engine.step import Step as Step
    from trainer_cli.errors import InputError as InputError
    from trainer_cli.errors import RunError as RunError
    from trainer_cli.execution.speedup import Speedup as Speedup
    from trainer_cli.registry import register as register
    from trainer_cli.tasks.base import Task as Task
    from trainer_cli.tasks.metrics.base import Metric as Metric

# Each name is imported on first use, so that `trainer --help` does not wait for torch.
_MODULES_BY_NAME = {
    "ArrayRows": "data.rows",
    "BatchOp": "data.ops.base",
    "ClassLabels": "data.encoders.targets",
    "DataCallback": "data.callbacks",
    "DataSpec": "data.schema",
    "DebugOp": "data.ops.debug",
    "HeadSpec": "data.head_spec",
    "Hook": "engine.hook",
    "InputError": "errors",
    "Metric": "tasks.metrics.base",
    "Model": "api.model",
    "NumberTarget": "data.encoders.targets",
    "Population": "data.splits",
    "Rows": "data.rows",
    "RunError": "errors",
    "Runner": "engine.runner",
    "ScaledEncoder": "domains.tabular.encoders.numbers",
    "Source": "data.sources.base",
    "Speedup": "execution.speedup",
    "Step": "engine.step",
    "Task": "tasks.base",
    "TrainerConfigHelper": "builders.config_helper",
    "build_runner": "builders.runner",
    "register": "registry",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
