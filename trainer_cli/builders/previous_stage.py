"""Starting a new run from a model that a previous run trained with LoRA or with special tokens."""

from dataclasses import replace

import torch
from torch import nn

from trainer_cli import registry
from trainer_cli.builders import components, lora
from trainer_cli.builders.base_changes import BaseChanges, get_transformers_option, is_transformers_factory
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.checkpoint.base_weights import BaseWeights, digest_weights, record_base_weights
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.checkpoint.weights import Weights, get_model_weights, load_weights, read_weights
from trainer_cli.config.schema import Component, LoraConfig, TrainerConfig
from trainer_cli.config.validation import replace_train_settings
from trainer_cli.config.yaml_io import format_inline_value
from trainer_cli.data.head_spec import NEXT_TOKEN_HEAD, PER_SAMPLE_HEAD
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.models.lora import merge_adapters
from trainer_cli.models.pretrained import is_body_weight, serialize_architecture
from trainer_cli.utils.log import log

_BASE_OPTION_NAMES = ("dtype", "quantization", "special_tokens")
_ADAPTER_SCALE_KEYS = ("rank", "alpha", "options")


def check_stage_settings(config: TrainerConfig, saved_model: SavedModel, previous_spec: DataSpec) -> None:
    """Raise `InputError` if the weights of `saved_model` would compute other outputs under `config`."""
    stored_config = saved_model.read_config_dict()
    previous_tokens = stored_config["model"].get("special_tokens") or []
    tokens = get_transformers_option(config, "special_tokens") or []
    if is_transformers_factory(config) and tokens[: len(previous_tokens)] != previous_tokens:
        raise InputError(
            f"model.special_tokens={tokens} must start with the tokens that {saved_model.name} was trained with. Set "
            f"model.special_tokens: {format_inline_value(previous_tokens)}, followed by any new ones."
        )
    if not (config.train.lora and stored_config["train"].get("lora")):
        return
    previous_head_type, head_type = _get_head_types(config, saved_model, previous_spec)
    if previous_head_type != head_type and not replaces_language_head(config, saved_model, previous_spec):
        raise _create_head_error(config, saved_model)
    previous_lora = LoraConfig.model_validate(stored_config["train"]["lora"])
    for key in _ADAPTER_SCALE_KEYS:
        if getattr(previous_lora, key) != getattr(config.train.lora, key):
            raise InputError(
                f"train.lora.{key}={getattr(config.train.lora, key)}, but this run continues the adapters of "
                f"{saved_model.name}. Set train.lora.{key}: {format_inline_value(getattr(previous_lora, key))}, or set "
                "train.lora: null to merge them and train all the weights."
            )


def replaces_language_head(config: TrainerConfig, saved_model: SavedModel, previous_spec: DataSpec) -> bool:
    """Return whether `config` replaces the next-token head of `saved_model` with a per-sample head, as for rewards."""
    is_language_model = previous_spec.vocab_size and is_transformers_factory(config)
    return bool(is_language_model) and _get_head_types(config, saved_model, previous_spec) == [
        NEXT_TOKEN_HEAD,
        PER_SAMPLE_HEAD,
    ]


def _get_head_types(config: TrainerConfig, saved_model: SavedModel, previous_spec: DataSpec) -> list[str | None]:
    """Return the head types of the task of `saved_model` and of the task of `config`, which are None without tokens."""
    return [
        components.resolve_task_class(stage_config).get_head_spec(previous_spec).type
        if previous_spec.vocab_size
        else None
        for stage_config in (_apply_stored_task(config, saved_model), config)
    ]


def _create_head_error(config: TrainerConfig, saved_model: SavedModel) -> InputError:
    return InputError(
        f"task.type={config.task.type} needs a head other than the one that the adapters of {saved_model.name} were "
        f"trained with. Run `trainer export --init-model-path {saved_model.name} --format huggingface --output "
        "DIRECTORY`, and use that directory as model.name, without train.init_model_path."
    )


def derive_base_for_new_head(
    model: nn.Module, config: TrainerConfig, saved_model: SavedModel, previous_preprocessing: Preprocessing
) -> BaseWeights:
    """Return the `BaseWeights` of the LoRA model `saved_model`, updated for `model`, which differs only in its head.

    The stored digest covers the previous head, so the previous base is loaded to verify it.
    """
    assert previous_preprocessing.base
    previous_config = _apply_stored_adapter_settings(config, saved_model)
    previous_model = _construct_previous_base(previous_config, saved_model, previous_preprocessing)
    lora.load_saved_base(previous_model, previous_config, previous_preprocessing.base, saved_model)
    previous_weights = dict(previous_model.named_parameters(remove_duplicate=False))
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    head_names = [name for name in names if not is_body_weight(model, name)]
    if not previous_weights.keys() >= set(names) - set(head_names):
        raise _create_head_error(config, saved_model)
    new_names = sorted({*previous_preprocessing.base.new_parameters, *head_names} & set(names))
    digest = digest_weights({name: previous_weights[name] for name in names if name not in new_names})
    return previous_preprocessing.base.model_copy(update={"digest": digest, "new_parameters": new_names})


def _construct_previous_base(
    config: TrainerConfig, saved_model: SavedModel, previous_preprocessing: Preprocessing
) -> nn.Module:
    """Construct the base of `saved_model` on the host. Raise `InputError` if its architecture has changed."""
    assert previous_preprocessing.base
    model_config = lora.resolve_base_dtype(config, previous_preprocessing.architecture, torch.device("cpu"))
    if not previous_preprocessing.base.is_from_constructor:
        return components.build_model(model_config, previous_preprocessing.spec, previous_preprocessing.architecture)
    model = lora.build_base_model(model_config, previous_preprocessing.spec, previous_preprocessing.base, saved_model)
    if is_transformers_factory(config):
        lora.validate_base_architecture(previous_preprocessing.architecture, serialize_architecture(model), saved_model)
    return model


def merge_previous_adapters(
    config: TrainerConfig, saved_model: SavedModel, previous_preprocessing: Preprocessing
) -> tuple[Weights, Preprocessing]:
    """Return the full fp32 weights of the LoRA `saved_model`, and `previous_preprocessing` without its `base`."""
    assert previous_preprocessing.base
    device = torch.device("cpu")
    config = _apply_stored_adapter_settings(config, saved_model)
    model = _construct_previous_base(config, saved_model, previous_preprocessing)
    lora.adapt_saved_base(
        model,
        config,
        previous_preprocessing.base,
        saved_model,
        BaseChanges.from_config(config, previous_preprocessing.spec, device),
    )
    record_base_weights(model)
    load_weights(model, read_weights(saved_model), saved_model.name)
    model = merge_adapters(model)
    log.info(f"Merged the adapters of {saved_model.name} into their base, since train.lora=null.")
    architecture = previous_preprocessing.architecture
    if architecture and architecture.get("tie_word_embeddings"):  # Merging an adapter of the head unties it.
        architecture = architecture | {"tie_word_embeddings": model.config.tie_word_embeddings}
    weights = {name: weight.detach() for name, weight in get_model_weights(model).items()}
    return weights, replace(previous_preprocessing, base=None, architecture=architecture)


def _apply_stored_adapter_settings(config: TrainerConfig, saved_model: SavedModel) -> TrainerConfig:
    """Return `config` with the settings that rebuild the adapted model `saved_model`. None of them can name code."""
    stored_config = saved_model.read_config_dict()
    lora_config = LoraConfig.model_validate(stored_config["train"]["lora"] | {"base": None})
    config = replace_train_settings(config, lora=lora_config, strategy="ddp", precision="auto")
    config = _apply_stored_task(config, saved_model)
    if not is_transformers_factory(config):
        return config
    return lora.override_model_options(config, {name: stored_config["model"].get(name) for name in _BASE_OPTION_NAMES})


def _apply_stored_task(config: TrainerConfig, saved_model: SavedModel) -> TrainerConfig:
    """Return `config` with the task type of `saved_model` if that is built in, since it determines the head."""
    task_type = saved_model.read_config_dict()["task"]["type"]
    return (
        config.model_copy(update={"task": Component(type=task_type)})
        if registry.is_built_in("task", task_type)
        else config
    )
