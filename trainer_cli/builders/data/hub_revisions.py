"""Pinning the revisions of the hub datasets that a run reads."""

from trainer_cli.checkpoint.run_directory import RunDirectory
from trainer_cli.config.schema import DataConfig, TrainerConfig
from trainer_cli.storage.hub import is_dataset_url, pin_revisions
from trainer_cli.utils.urls import find_urls


def pin_dataset_revisions(config: TrainerConfig, run_directory: RunDirectory, restart: bool) -> TrainerConfig:
    """Return `config` with a commit in each hf://datasets URL. Unless `restart` is set, a run keeps its commits."""
    data_tree = config.data.model_dump(mode="json")
    # An untrusted config must not cause requests. Building its sources raises the error.
    if config._untrusted_urls or not any(map(is_dataset_url, find_urls(data_tree))):
        return config
    record = None if restart else run_directory.read_record()
    pinned_tree = pin_revisions(data_tree, record.config["data"] if record else None)
    return config.model_copy(update={"data": DataConfig.model_validate(pinned_tree)})
