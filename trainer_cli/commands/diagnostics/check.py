"""`trainer check`: the resolved setup of a run, and the result of one step."""

import re
from collections import Counter

import torch
from torch import nn

from trainer_cli.builders.dry_run import copy_and_prepare_batch
from trainer_cli.builders.planning import estimate_runner_memory
from trainer_cli.builders.runner import build_unsaved_runner
from trainer_cli.commands.diagnostics.gradient_check import compare_gradients
from trainer_cli.config import yaml_io
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.batch import flatten_fields
from trainer_cli.engine.plan import Plan
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError, RunError
from trainer_cli.execution.trial_step import discard_side_effects
from trainer_cli.models.quantization import count_parameters
from trainer_cli.tasks.base import has_surrogate_loss
from trainer_cli.utils.log import format_count, log
from trainer_cli.utils.terminal_format import format_table

_GRADIENT_CHECK_BATCH_SIZE = 4
_MAX_LISTED_LAYERS = 40  # Above it, the layers of repeated blocks share a row.


def check_run_setup(config: TrainerConfig, key: bytes | None, check_gradients: bool) -> None:
    """Print the config, hooks, model, data, execution plan and memory estimate, and run one step. Write nothing.

    Raise `RunError` if the loss is not finite or, with `check_gradients`, if a gradient is incorrect.
    """
    runner = build_unsaved_runner(config, key)
    batch, batch_size, _ = next(runner.train_dataloader.read_epoch())
    estimate = estimate_runner_memory(runner)
    sections = {
        "Config": yaml_io.dump_yaml(config.to_dict()).rstrip(),
        "Hooks": _format_hooks(runner),
        "Model": _format_model(runner.model),
        "Data": _format_splits(runner, config),
        "Execution plan": _format_plan(runner.plan),
        "Memory": estimate.format_summary() if estimate else "The peak memory cannot be estimated for this step.",
    }
    for heading, text in sections.items():
        print(f"# {heading}\n{text}\n")
    if estimate and runner.plan.device == "cuda":
        _warn_if_memory_is_exceeded(estimate.total)
    if check_gradients:
        _check_gradients(runner)
    runner.forward_pass.train()
    loss = runner.step(batch, batch_size)["loss"]
    shapes = [
        f"{name} {tuple(value.shape)}" for name, value in flatten_fields(batch).items() if hasattr(value, "shape")
    ]
    print(f"# One batch\n{', '.join(shapes)}\nloss {loss.item():.4f}")
    if not loss.isfinite():
        raise RunError(f"The loss on the first batch is not finite ({loss.item()}). Check the data and its scale.")


def _warn_if_memory_is_exceeded(estimated_bytes: int) -> None:
    _, device_bytes = torch.cuda.mem_get_info()
    if estimated_bytes > device_bytes:
        log.warning(
            f"The estimated peak of {estimated_bytes / 2**30:.1f} GiB exceeds the GPU's "
            f"{device_bytes / 2**30:.1f} GiB. Set train.micro_batch_size=auto or train.activation_checkpointing=auto."
        )


def _format_hooks(runner: Runner) -> str:
    rows = [["stage", "hooks, in order"]]
    for stage in runner.hooks.by_stage:
        names = [name for name, hook in runner.hooks.by_name.items() if stage in hook.get_triggered_stages()]
        if names:
            rows.append([stage, ", ".join(names)])
    return format_table(rows)


def _format_splits(runner: Runner, config: TrainerConfig) -> str:
    repeats_samples = config.data.folds or config.data.repeat > 1
    header = ["split", "samples per epoch" if repeats_samples else "samples", "batches"]
    rows = [
        [split, loader.sample_count or "a stream", loader.steps_per_epoch or ""]
        for split, loader in runner.loaders.items()
    ]
    return format_table([header, *rows])


def _format_plan(plan: Plan) -> str:
    enabled_lines = [f"{name}: yes" for name in plan.speedups]
    disabled_lines = [f"{name}: no, because {reason}" for name, reason in plan.disabled_reasons.items()]
    return "\n".join([plan.format_summary(), *enabled_lines, *disabled_lines])


def _format_model(model: nn.Module) -> str:
    layers = {name: module for name, module in model.named_modules() if list(module.parameters(recurse=False))}
    parameter_counts: Counter[tuple[str, str, str]] = Counter()
    for name, layer in layers.items():
        pattern = re.sub(r"\b\d+\b", "*", name) if len(layers) > _MAX_LISTED_LAYERS else name
        status = "" if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)) else "frozen"
        parameter_counts[pattern or "(root)", type(layer).__name__, status] += count_parameters(layer, recurse=False)
    rows: list[list[object]] = [["layer", "type", "parameters", ""]]
    rows += [[pattern, type_name, count, status] for (pattern, type_name, status), count in parameter_counts.items()]
    total_count = count_parameters(model)
    trainable_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return f"{format_table(rows)}\n{format_count(total_count, 'parameter')}, of which {trainable_count:,} are trainable"


def _check_gradients(runner: Runner) -> None:
    if has_surrogate_loss(runner.task):
        raise InputError(
            f"--grad does not apply to task.type={runner.config.task.type}, whose loss is only a surrogate."
        )
    with discard_side_effects(runner.forward_pass):
        batch = runner.train_dataloader.get_first_batch(_GRADIENT_CHECK_BATCH_SIZE)
        batch = copy_and_prepare_batch(runner.forward_pass, batch)
    results = compare_gradients(runner.forward_pass, batch)
    rows = [[name, f"{error:.1e}", "ok" if is_correct else "WRONG"] for name, (error, is_correct) in results.items()]
    print("# Gradients, against finite differences in float64")
    print(format_table([["parameter", "relative error", ""], *rows]), end="\n\n")
    incorrect_names = [name for name, (_, is_correct) in results.items() if not is_correct]
    if incorrect_names:
        raise RunError(f"--grad found an incorrect gradient for these parameters: {', '.join(incorrect_names)}.")
