"""The end of training: the `after_train` stage, the weights that it writes, the test, and the final metrics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from trainer_cli.checkpoint.attributes import load_attributes
from trainer_cli.checkpoint.run_directory import RunResult
from trainer_cli.checkpoint.weights import get_model_weights, read_weights
from trainer_cli.engine.dispatch import is_built_in_hook
from trainer_cli.engine.evaluation_result import EvaluationResult, extract_scalar_metrics
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.utils.digests import digest_bytes
from trainer_cli.utils.log import log
from trainer_cli.utils.tensors import get_local_shard, view_as_bytes

if TYPE_CHECKING:
    from trainer_cli.engine.runner import Runner


def end_training(runner: Runner) -> None:
    """Call `after_train`. Unless the run is paused, save the weights that it wrote, test, and finish the run."""
    for wrapper in runner.step.optimizer_wrappers.values():
        wrapper.set_training_mode(False)
    with runner.state.state_map.record_inference_edits() as replay_edits:
        runner.has_final_weights = _call_after_train(runner)
    runner.flush_log()
    if runner.status != "running":
        return
    for check in runner.final_checks:
        check(runner)
    if runner.has_final_weights:
        _validate_and_save_final_weights(runner)
    run_result = RunResult(step=runner.iter, stopped_early=runner.stopped_early)
    if runner.test_dataloader:
        run_result.test = _evaluate_test_split(runner, replay_edits).to_dict()
    if runner.saver:
        runner.saver.record_run_result(run_result)
    runner.mark_finished(run_result)


def store_final_metrics(runner: Runner, run_result: RunResult) -> None:
    """Store the best checkpoint's results in the runner's `final_metrics` and `metrics`."""
    runner.final_metrics = {"val": {}, "test": run_result.test or {}}
    best_checkpoint = runner.saver.open_best_checkpoint() if runner.saver else None
    if best_checkpoint:
        runner.final_metrics["val"] = best_checkpoint.read_metrics()
        for name in [name for name in runner.metrics if name.startswith("val/")]:
            del runner.metrics[name]
    elif "val" in runner.evaluation_results:
        runner.final_metrics["val"] = runner.evaluation_results["val"].to_summary_dict()
    for split, results in runner.final_metrics.items():
        runner.metrics.update({f"{split}/{name}": value for name, value in extract_scalar_metrics(results).items()})


def _call_after_train(runner: Runner) -> bool:
    """Call the stage, and return whether it has changed the model's weights or `weights_to_score` on any rank."""
    may_write = runner.status == "running" and any(
        "after_train" in hook.get_triggered_stages() and not (is_built_in_hook(hook) or hook.observes_only)
        for hook in runner.hooks.by_name.values()
    )

    def compute_digests() -> list[dict[str, str]]:
        weight_sets = (get_model_weights(runner.model), runner.weights_to_score or {})
        return [_digest_weights(weights) if may_write else {} for weights in weight_sets]

    initial_digests = compute_digests()
    runner.hooks.call_stage("after_train", runner)
    changes = [int(initial != final) for initial, final in zip(initial_digests, compute_digests(), strict=True)]
    has_model_changed, have_replacements_changed = runner.group.all_reduce_max(changes)
    if has_model_changed and not have_replacements_changed:
        runner.weights_to_score = None  # An average such as the `ema` hook's would hide the change.
    return bool(has_model_changed or have_replacements_changed)


def _digest_weights(weights: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: digest_bytes(view_as_bytes(get_local_shard(weight).detach())) for name, weight in weights.items()}


def _validate_and_save_final_weights(runner: Runner) -> None:
    log.info("A hook's `after_train` changed the weights. They replace the best ones as the result of the run.")
    if runner.val_dataloader:
        runner.is_provisional = True
        with runner.journal.suspend_listeners():  # The log has this step's row for the training weights.
            runner.run_validation(runner.hooks)
    if runner.saver and runner.saver.last:
        runner.saver.save_checkpoint(runner, is_final=True)
        runner.saver.wait_for_saves()


def _evaluate_test_split(runner: Runner, replay_edits: Callable[[], None]) -> EvaluationResult:
    best_checkpoint = runner.saver.open_best_checkpoint() if runner.saver else None
    if best_checkpoint is None or runner.has_final_weights:
        with runner.use_evaluation_weights():
            return runner.evaluate_split("test", runner.hooks, runner.postprocessing)
    weights = read_weights(best_checkpoint, lazy=True)
    attributes = load_attributes(best_checkpoint, runner.group.device)
    with runner.state.use_checkpoint_state(weights, attributes, best_checkpoint.name):
        replay_edits()  # An edit such as removing a torch hook also applies to the test.
        return runner.evaluate_split("test", runner.hooks, PostprocessingParameters.from_saved(best_checkpoint))
