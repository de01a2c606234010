"""Selecting a run's speed-ups."""

from typing import Any

from trainer_cli import registry
from trainer_cli.config.schema import TrainConfig
from trainer_cli.errors import InputError
from trainer_cli.execution.speedup import Speedup, Workload
from trainer_cli.utils.log import log


def select_speedups(workload: Workload, may_change_process: bool = True) -> list[Speedup]:
    """Return the speed-ups that apply, and record in the plan why each other one does not.

    Raises `InputError` if `train.cuda_graph` is true and cannot be used.
    """
    train = workload.train
    plan = workload.plan
    configured_values: dict[str, Any] = {"compile": train.compile, "cuda_graph": train.cuda_graph}
    if isinstance(train.speedups, dict):
        configured_values |= train.speedups
    speedups = []
    for name in _list_speedup_names():
        is_requested = configured_values.get(name) is True
        if not (is_requested or registry.is_built_in("speedup", name)):
            continue
        speedup = _build_speedup(name, workload)
        reason = _find_disabled_reason(speedup, may_change_process)
        if reason is None:
            plan.speedups[name] = speedup.state
            speedup.prepare()
            speedups.append(speedup)
            continue
        plan.disabled_reasons[name] = reason
        if is_requested and workload.step:
            if name == "cuda_graph":
                raise InputError(f"train.cuda_graph=true cannot be used: {reason}. Set it to auto or false.")
            log.warning(f"Disabled {name}, although the config requests it: {reason}.")
    workload.forward_pass.packer = None  # It was set only for the selection above. `around_run` sets it again.
    return [speedup for speedup in speedups if speedup.is_enabled]


def is_disabled_by_config(train: TrainConfig, name: str) -> bool:
    """Return whether `train.speedups` turns the speed-up `name` off."""
    if isinstance(train.speedups, dict):
        return not train.speedups.get(name, True)
    return not train.speedups


def restore_speedups(workload: Workload) -> list[Speedup]:
    """Return the speed-ups that a stored plan has enabled."""
    for name in registry.REMOVED_SPEEDUPS:
        workload.plan.speedups.pop(name, None)
    return [_build_speedup(name, workload) for name in workload.plan.speedups]


def _list_speedup_names() -> list[str]:
    """Return all speed-up names, with those of the domains first.

    Compilation and CUDA graphs apply to the step that these produce.
    """
    domain_names = [name for manifest in registry.MANIFESTS for name in manifest.components.get("speedup", ())]
    return list(dict.fromkeys([*domain_names, *registry.list_names("speedup")]))


def _find_disabled_reason(speedup: Speedup, may_change_process: bool) -> str | None:
    if is_disabled_by_config(speedup.workload.train, speedup.name):
        return "train.speedups disables it"
    if speedup.changes_process and not may_change_process:
        return "prediction changes no process-wide setting"
    return speedup.plan.disabled_reasons.get(speedup.name) or speedup.why_not() or None


def _build_speedup(name: str, workload: Workload) -> Speedup:
    return registry.resolve_component("speedup", name)(name, workload)
