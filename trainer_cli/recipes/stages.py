"""`init --model RUN`: a recipe whose run starts from a model that an earlier run trained."""

import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainer_cli import registry
from trainer_cli.checkpoint.lookup import contains_config, open_saved_model
from trainer_cli.config import yaml_io
from trainer_cli.config.migrations import remove_neutral_keys
from trainer_cli.config.options import get_signature
from trainer_cli.config.trust import iterate_trust_reasons
from trainer_cli.errors import InputError
from trainer_cli.models.lora import create_adapter_error
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.urls import is_url

_MODEL_SECTION_PATTERN = re.compile(r"^model:.*\n(?: .*\n)*", re.MULTILINE)
_SAVE_DIRECTORY_PATTERN = re.compile(r"^  save_dir:.*\n", re.MULTILINE)
_LORA_PATTERN = re.compile(r"^  lora:.*\n", re.MULTILINE)
_TEMPLATED_SOURCE_PATTERN = re.compile(r"^    max_length:.*\n", re.MULTILINE)


@dataclass(frozen=True)
class PreviousStage:
    """The settings of a saved model that a run must repeat to start from it."""

    location: str
    model: dict[str, Any]
    lora: dict[str, Any] | None
    source_options: dict[str, Any]  # Those of `template`, `tokenizer` and `revision` that the stage set.

    @classmethod
    def from_argument(cls, location: str | None) -> Self | None:
        """Return the stage at `--model location`, or None if that names a pretrained model.

        Raises `InputError` for a peft adapter, or if the saved model is not from transformers or could run code.
        """
        if location and Path(location, "adapter_config.json").is_file():
            raise create_adapter_error(location)
        if not location or not (is_url(location) or _is_saved_model(Path(location))):
            return None
        stored_config = remove_neutral_keys(open_saved_model(location).read_config_dict())
        model_type = stored_config["model"]["type"]
        is_built_in = registry.is_built_in("model", model_type)
        if not (
            is_built_in
            and has_capability(registry.resolve_component("model", model_type), Capability.TRANSFORMERS_MODEL)
        ):
            raise InputError(
                f"--model {location} has model.type={model_type}, which is not a pretrained model. To start from it, "
                f"copy its config and set train.init_model_path: {location}."
            )
        model_config = {key: value for key, value in stored_config["model"].items() if value is not False}
        lora_config = {
            key: value for key, value in (stored_config["train"].get("lora") or {}).items() if value and key != "base"
        }
        source_config = stored_config["data"].get("train") or {}
        source_options = {
            name: value
            for entry in reversed(source_config.get("sources") or [source_config])
            for name, value in _select_tokenizer_options(entry).items()
        }
        stage = cls(location, model_config, lora_config or None, source_options)
        copied_settings = {"model": model_config, "train": {"lora": lora_config}, **source_options}
        if reasons := list(iterate_trust_reasons(copied_settings, location, for_training=True)):
            raise InputError(
                f"--model {location} is untrusted, and has {reasons[0]}. If you trust its origin, copy its `model` and "
                f"`train.lora` into a config, and set train.init_model_path: {location}."
            )
        return stage

    def get_source_defaults(self, user_options: Collection[str]) -> dict[str, Any]:
        """Return the `source_options` that `user_options` do not replace. A `revision` belongs to its `tokenizer`."""
        replaced_names = {*user_options, "revision"} if "tokenizer" in user_options else user_options
        return {name: value for name, value in self.source_options.items() if name not in replaced_names}

    def apply_to_config(self, config_text: str) -> str:
        """Return a recipe's YAML for this stage's base model, changed to start from this stage."""
        config = yaml_io.parse_mapping(config_text, "the recipe")
        if config["model"].get("name") != self.model["name"]:
            raise InputError(f"--model {self.location} is a trained model, which this recipe cannot start from.")
        model_lines = textwrap.indent(yaml_io.dump_yaml(self.model), "  ")
        config_text = _MODEL_SECTION_PATTERN.sub(
            lambda _: f"model:  # as in the previous stage\n{model_lines}", config_text
        )
        train_lines = f"  init_model_path: {yaml_io.format_inline_value(self.location)}  # the previous stage\n"
        if self.lora:
            config_text = _LORA_PATTERN.sub("", config_text)
            train_lines += f"  lora: {yaml_io.format_inline_value(self.lora)}  # continues its adapters\n"
        config_text = _SAVE_DIRECTORY_PATTERN.sub(lambda match: match[0] + train_lines, config_text)
        source_lines = "".join(
            f"    {name}: {yaml_io.format_inline_value(value)}\n"
            for name, value in self.get_source_defaults(config["data"]["train"]).items()
        )
        return _TEMPLATED_SOURCE_PATTERN.sub(lambda match: match[0] + source_lines, config_text)


def _select_tokenizer_options(source_config: dict[str, Any]) -> dict[str, Any]:
    """Return the `template`, `tokenizer` and `revision` of a built-in source that differ from its defaults."""
    source_type = source_config.get("type", "")
    if not registry.is_built_in("source", source_type):
        return {}
    options = get_signature("source", registry.resolve_component("source", source_type)).options
    return {
        name: source_config[name]
        for name in ("template", "tokenizer", "revision")
        if name in options and source_config.get(name) not in (None, options[name].default)
    }


def _is_saved_model(path: Path) -> bool:
    if path.is_dir():
        return not (path / "config.json").exists() and (path / "config.yaml").exists()
    return path.is_file() and contains_config(str(path))
