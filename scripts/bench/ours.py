"""A workload's config, which the real `trainer train` command then runs with its default hooks."""

from pathlib import Path
from typing import Any

from torch import Tensor

from scripts.bench.datasets import CROP_PADDING, PHOTO_SIZE, get_data_directory, write_data
from scripts.bench.measuring import LEARNING_RATE, WEIGHT_DECAY, TrainingTimer
from scripts.bench.workloads import WORKLOADS
from trainer_cli import Hook, Runner, Task
from trainer_cli.config.merging import apply_overrides
from trainer_cli.config.yaml_io import dump_yaml, infer_scalar_types


class TimerHook(Hook):
    observes_only = True

    def __init__(self, workload: str) -> None:
        self.timer = TrainingTimer(WORKLOADS[workload])

    def before_train_epoch(self, runner: Runner) -> None:
        self.timer.start_epoch()

    def after_train(self, runner: Runner) -> None:
        self.timer.report_result(runner.model)


class Adversarial(Task):
    def training_step(self, model: Any, batch: Any, optimizers: Any) -> Tensor:
        return model.run_step(batch["input"], lambda name, loss: optimizers[name].update(loss))


def build_config(workload_name: str, run_directory: str) -> dict[str, Any]:
    workload = WORKLOADS[workload_name]
    directory = get_data_directory(workload)
    source: dict[str, Any]
    if workload.data == "photos":
        source = {"type": "image_folder", "path": str(directory / "images"), "size": PHOTO_SIZE}
    else:
        source = {"type": "arrays", "input": str(directory / "input.npy"), "target": str(directory / "target.npy")}
    ops = []
    if workload.augments:
        crop_size = workload.model_options["image_size"]
        ops = [{"type": "random_crop", "size": crop_size, "padding": CROP_PADDING}, "random_flip"]
    config: dict[str, Any] = {
        "train": {
            "save_dir": run_directory,
            "num_passes": workload.epoch_count,
            "precision": workload.precision,
            "device": "cpu",
        },
        "model": {"type": f"scripts.bench.models.{workload.model}", **workload.model_options},
        "task": "language_model" if workload.model == "Gpt" else "classification",
        "optimizer": {"type": "adamw", "lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY},
        "data": {"train": source, "batch_size": workload.batch_size, "ops": ops},
        "hooks": {"timer": {"type": "scripts.bench.ours.TimerHook", "workload": workload_name}},
    }
    if workload.model == "Gan":
        optimizer = config.pop("optimizer")
        config["optimizers"] = {name: optimizer | {"match": name} for name in ("generator", "discriminator")}
        config["task"] = "scripts.bench.ours.Adversarial"
    return infer_scalar_types(apply_overrides(config, workload.overrides))


def write_config(workload_name: str, directory: str, **sections: Any) -> Path:
    """Write the workload's data and its config, with `sections` replaced. The run is `directory/workload_name`."""
    write_data(WORKLOADS[workload_name])
    path = Path(directory, f"{workload_name}.yaml")
    path.write_text(dump_yaml(build_config(workload_name, f"{directory}/{workload_name}") | sections))
    return path
