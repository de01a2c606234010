"""Evaluating every source of a split, inside the hook stages of that split."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from trainer_cli.engine.dispatch import HookDispatcher
from trainer_cli.engine.evaluation import Evaluator
from trainer_cli.engine.evaluation_result import EvaluationResult
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.time_split import describe_time_split
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs

if TYPE_CHECKING:
    from trainer_cli.engine.runner import Runner

_RELATIVE_TOLERANCE = 1e-4


def run_evaluation_stages(
    runner: Runner, split: str, hooks: HookDispatcher, postprocessing: PostprocessingParameters | None
) -> EvaluationResult:
    """Evaluate `split`, log its metrics, store the result in `runner.evaluation_results`, and return it.

    If the split is held out, postprocessing is fitted on its first source and applied to the others. The global
    random generators are forked, so evaluation does not affect training.
    """
    with fork_global_rngs(derive_seed(runner.config.train.seed, split), runner.group.device):
        hooks.call_stage(f"before_{split}", runner)
        hooks.call_stage(f"before_{split}_epoch", runner)
        result = evaluate_sources(runner, split, hooks, postprocessing)
        runner.evaluation_results[split] = result
        runner.log(result.metrics)
        hooks.call_stage(f"after_{split}_epoch", runner, result.metrics)
        runner.log(result.metrics)  # A hook may have added metrics.
        hooks.call_stage(f"after_{split}", runner)
    _synchronize_provided_metrics(runner, split)
    return result


def evaluate_sources(
    runner: Runner, split: str, hooks: HookDispatcher, postprocessing: PostprocessingParameters | None
) -> EvaluationResult:
    """Return the merged result of the sources of `split`. Only the hooks' iteration stages are called."""
    micro_batch_size = runner.micro_batch_size
    is_held_out = split == "val" and runner.val_is_held_out
    evaluator = Evaluator(
        runner.forward_pass,
        optimizer_names=list(runner.config.get_optimizer_configs()),
        micro_batch_size=micro_batch_size if isinstance(micro_batch_size, int) else None,
        needs_outputs=bool(hooks.by_stage[f"after_{split}_iter"]) or runner.task.metrics_need_full_outputs,
    )
    before_batch = partial(hooks.call_stage, f"before_{split}_iter", runner)
    after_batch = partial(hooks.call_stage, f"after_{split}_iter", runner)
    results_by_source: dict[str, EvaluationResult] = {}
    for name, loader in runner.get_loaders(split).items():
        should_fit = is_held_out and not results_by_source
        results_by_source[name] = evaluator.evaluate(loader, before_batch, after_batch, postprocessing, should_fit)
        if time_split := getattr(loader, "time_split", None):
            metrics = results_by_source[name].metrics
            results_by_source[name].details |= describe_time_split(time_split, metrics, runner.config.train.refit)
        postprocessing = results_by_source[name].postprocessing
    return EvaluationResult.merge(results_by_source)


def _synchronize_provided_metrics(runner: Runner, split: str) -> None:
    """Give every rank rank 0's values of the metrics that hooks provide, since a schedule may monitor them."""
    if runner.group.size == 1:
        return
    names = [name for hook in runner.hooks.by_name.values() for name in hook.provides if name.startswith(f"{split}/")]
    local_metrics = {name: runner.metrics[name] for name in names if name in runner.metrics}
    main_metrics, *other_metrics = runner.group.all_gather_object(local_metrics)
    runner.metrics.update(main_metrics)
    for name, value in main_metrics.items():
        if any(abs(metrics.get(name, value) - value) > _RELATIVE_TOLERANCE * abs(value) for metrics in other_metrics):
            log.warning(
                f"{name} differs between the ranks, and rank 0's value is used. A hook sees only its rank's rows, so "
                "combine the ranks' counts with `runner.group.all_gather_object`."
            )
