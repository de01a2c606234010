"""Locating and loading the trained model that a command's flags select."""

from dataclasses import dataclass, field
from pathlib import Path

from trainer_cli import registry
from trainer_cli.builders.config_helper import TrainerConfigHelper
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.model import build_initial_model
from trainer_cli.builders.resume.code_digests import (
    compute_code_digests,
    describe_code_changes,
    migrate_code_digests,
)
from trainer_cli.builders.resume.start_point import StartPoint
from trainer_cli.checkpoint import lookup, reader
from trainer_cli.checkpoint.names import format_epoch_checkpoint_name
from trainer_cli.config.diff import diff_configs
from trainer_cli.config.merging import apply_overrides, get_node
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.config.validation import replace_train_settings
from trainer_cli.distributed.rendezvous import join_process_group
from trainer_cli.errors import InputError, format_indented_list
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.storage.paths import to_path
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.log import log

_INFERENCE_CHANGE_PREFIXES = ("model.", "model:", "data.ops.", "task.type", "task:")


@dataclass
class ModelFlags:
    """The flags of a command that uses a saved model."""

    config_paths: list[Path] = field(default_factory=list)
    init_model_path: str | None = None
    save_dir: Path | None = None
    start_pass: int | None = None
    overrides: list[str] = field(default_factory=list)
    trust_code: bool = False
    key: bytes | None = None
    default_config_paths: list[Path] = field(default_factory=list)
    """Configs that only locate the run. The model is built from the config that was saved with it."""

    def resolve_location(self) -> str:
        """Return `--init-model-path`, else the checkpoint before `--start-pass`, else the run directory."""
        override_tree = apply_overrides({}, [override for override in self.overrides if override.startswith("train.")])
        model_path = self.init_model_path or get_node(override_tree, ("train", "init_model_path"))
        if model_path:
            return str(model_path)
        save_dir = self.save_dir or get_node(override_tree, ("train", "save_dir"))
        if not (save_dir or self.config_paths or self.default_config_paths):
            raise InputError("No model is specified. Pass --init-model-path, --save-dir or --config.")
        run_directory = to_path(save_dir or self._load_user_config().train.save_dir or "")
        if self.start_pass:
            return str(run_directory / format_epoch_checkpoint_name(self.start_pass - 1))
        return str(run_directory)

    def load_model(self, location: str | None = None) -> LoadedModel:
        """Load the model at `location`, by default `resolve_location()`. Warn if its config or code has changed."""
        location = location or self.resolve_location()
        config = self._load_user_config() if self.config_paths else None
        if config and _is_pretrained_model_name(location, config):
            return _build_unsaved_model(config, None, location)
        if config and not lookup.contains_config(location):
            return _build_unsaved_model(config, location, location)
        saved_model = lookup.open_saved_model(location, self.key)
        trust_code = self.trust_code or bool(self.config_paths or self.default_config_paths)
        if config is None:
            overrides = ["train.device=auto", *self.overrides]  # The training device may not exist on this machine.
            config = TrainerConfigHelper.from_saved(saved_model, overrides, trust_code).config
        _warn_about_changes(saved_model, config, is_user_config=bool(self.config_paths))
        return LoadedModel.from_saved(saved_model, config, join_process_group(config.train.device), trust_code)

    def _load_user_config(self) -> TrainerConfig:
        paths = self.config_paths or self.default_config_paths
        return TrainerConfigHelper.from_flags(paths, overrides=self.overrides).config


def _is_pretrained_model_name(location: str, config: TrainerConfig) -> bool:
    if not has_capability(registry.resolve_component("model", config.model.type), Capability.TRANSFORMERS_MODEL):
        return False
    return Path(location.removeprefix("hf://")).resolve() == Path(config.model.options["name"]).resolve()


def _build_unsaved_model(config: TrainerConfig, weights_path: str | None, name: str) -> LoadedModel:
    """Return the model of `config` with the weights file at `weights_path`, or else as its constructor builds it."""
    config = replace_train_settings(config, init_model_path=weights_path, missing_parameters="fail")
    context = build_initial_model(DataModule(config, join_process_group(config.train.device)), StartPoint())
    context.data.config = replace_train_settings(config, init_model_path=name)  # `LoadedModel.name` reads it.
    return LoadedModel(context, context.track_inference_state())


def _warn_about_changes(saved_model: reader.SavedModel, config: TrainerConfig, is_user_config: bool) -> None:
    changes = diff_configs(saved_model.read_config_dict(), config.to_dict()) if is_user_config else []
    saved_digests = migrate_code_digests(saved_model.manifest.code, saved_model.manifest.format_version, config)
    changes += describe_code_changes(saved_digests, compute_code_digests(config))
    relevant_changes = [change for change in changes if change.startswith(_INFERENCE_CHANGE_PREFIXES)]
    if relevant_changes:
        heading = f"{saved_model.name} was trained with a different config or code:"
        log.warning(format_indented_list(heading, relevant_changes))
