"""`trainer train`."""

from contextlib import ExitStack

from trainer_cli.builders.runner import build_runner
from trainer_cli.checkpoint.lookup import find_refit_checkpoint
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import Paused
from trainer_cli.hooks.tracker import send_tracker_backlogs
from trainer_cli.reports.metric_format import format_metric_notes, group_metrics_by_source
from trainer_cli.state.user_globals import isolate_user_globals
from trainer_cli.utils.log import format_metrics, log
from trainer_cli.utils.terminal_format import format_path


def train_model(config: TrainerConfig, allow_changes: bool, key: bytes | None, restart: bool) -> None:
    """Start or resume the run, and print its final metrics. Raise `Paused` if a hook pauses it."""
    with ExitStack() as first_phase:
        if config.train.refit:
            first_phase.enter_context(isolate_user_globals())
        runner = build_runner(config, allow_changes, key, restart=restart)
        send_tracker_backlogs(runner)
        metrics = runner.train(between_phases=first_phase.close)
    if runner.status == "paused":
        log.info(f"Paused. Saved a checkpoint at step {runner.iter:,}; run the same command to resume.")
        raise Paused
    if runner.group.is_main:
        _print_final_metrics(runner, metrics)
        _print_model_path(runner)


def _print_final_metrics(runner: Runner, metrics: dict[str, float]) -> None:
    for split in ("val", "test"):
        split_metrics = get_split_metrics(metrics, split)
        if not split_metrics:
            continue
        print(f"{split:5} {format_metrics(split_metrics)}")
        source_names = list(runner.get_loaders(split)) or [""]  # A refit has no validation loader.
        details_by_source = group_metrics_by_source(runner.final_metrics[split], source_names)
        for source_name, details in details_by_source.items():
            for line in format_metric_notes(details, source_name):
                print(f"{'':6}{line}")


def _print_model_path(runner: Runner) -> None:
    best_checkpoint = runner.saver and runner.saver.open_best_checkpoint()
    if not best_checkpoint:
        print("No model was saved, because the checkpoint hook is disabled.")
        return
    link = best_checkpoint.path.with_name("best")
    print(f"model {format_path(link if link.exists() else best_checkpoint.path)} ({best_checkpoint.path.name})")
    if best_checkpoint.manifest.refit_source:
        print(f"{'':6}It was refitted on all rows. The `val` metrics are those of the validated model.")
    elif refitted_checkpoint := find_refit_checkpoint(best_checkpoint):
        log.warning(
            f"train.refit=false, but the run's directory still resolves to its refitted model, "
            f"{format_path(refitted_checkpoint.name)}. Specify the path above for the validated one."
        )


def get_split_metrics(metrics: dict[str, float], split: str) -> dict[str, float]:
    """Return the metrics whose names start with `split/`, without that prefix."""
    return {name.removeprefix(f"{split}/"): value for name, value in metrics.items() if name.startswith(f"{split}/")}
