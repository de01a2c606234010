"""Low-rank adapters, through peft. The model keeps its class, and each adapted layer wraps the original one."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import LoraConfig
from trainer_cli.errors import InputError
from trainer_cli.models.lora_targets import BASE_LAYER, get_original_name, select_targets
from trainer_cli.models.quantization import dequantize_layers, restore_transposed_layers
from trainer_cli.models.token_rows import merge_row_adapters
from trainer_cli.utils.extras import import_optional

_LAYER_FILTER_OPTIONS = frozenset({"exclude_modules", "layers_to_transform", "layers_pattern"})


def add_adapters(
    model: nn.Module,
    lora_config: LoraConfig,
    trained_names: Collection[str],
    read_saved_names: Callable[[], Iterable[str]] | None = None,
) -> None:
    """Add adapters in place, and freeze all other parameters except `trained_names`. Trained ones become fp32.

    `read_saved_names` returns the weight names of a model that was saved with the same `targets`, to adapt the same
    layers as it did.
    """
    peft = import_optional("peft", "train.lora")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    trained_parameters = [parameters[name] for name in trained_names]
    targets = select_targets(model, lora_config.targets, set(map(id, trained_parameters)), read_saved_names)
    if targets.expert_parameters and (names := lora_config.options.keys() & _LAYER_FILTER_OPTIONS):
        raise InputError(
            f"train.lora.options.{min(names)} does not apply to the fused weights of experts, such as "
            f"{targets.expert_parameters[0]}. Select them with patterns in train.lora.targets."
        )
    if targets.expert_parameters and lora_config.dropout:
        raise InputError(
            f"train.lora.dropout={lora_config.dropout} is not supported for the fused weights of experts, such as "
            f"{targets.expert_parameters[0]}. Set train.lora.dropout=0, or list other layers in train.lora.targets."
        )
    layer_names = _filter_layers(peft, targets.layers, lora_config.options)
    peft_config = peft.LoraConfig(
        r=lora_config.rank,
        lora_alpha=lora_config.alpha,
        lora_dropout=lora_config.dropout,
        target_modules=layer_names,
        target_parameters=targets.expert_parameters or None,
        **{name: value for name, value in lora_config.options.items() if name not in _LAYER_FILTER_OPTIONS},
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # peft warns about GPT-2's transposed layers, but handles them.
            peft.inject_adapter_in_model(peft_config, model)
    except ValueError as error:
        raise InputError(f"train.lora: {error}") from None
    # peft shortens a long list to suffixes, which would also match experts' parameters when it loads an export.
    peft_config.target_modules = set(layer_names)
    if targets.expert_parameters:
        from trainer_cli.models.expert_adapter import replace_expert_adapters

        replace_expert_adapters(model)
    for parameter in trained_parameters:
        parameter.requires_grad = True
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()  # In 16 bits, most updates would be lost to rounding.
    _disable_encoder_fast_paths(model)


def _filter_layers(peft: Any, layer_names: list[str], options: Mapping[str, Any]) -> list[str]:
    """Return the `layer_names` that peft's `options` keep. It would not filter a list of full names itself."""
    filters = {name: value for name, value in options.items() if name in _LAYER_FILTER_OPTIONS}
    if not filters:
        return layer_names
    try:
        filter_config = peft.LoraConfig(target_modules=[name.rpartition(".")[2] for name in layer_names], **filters)
    except ValueError as error:
        raise InputError(f"train.lora.options: {error}") from None
    is_selected = peft.tuners.tuners_utils.check_target_module_exists
    selected_names = [name for name in layer_names if is_selected(filter_config, name)]
    if len(selected_names) in (0, len(layer_names)):
        raise InputError(
            f"train.lora.options={filters} excludes {'none' if selected_names else 'all'} of the layers in "
            f"train.lora.targets, such as {layer_names[0]}."
        )
    return selected_names


def _disable_encoder_fast_paths(model: nn.Module) -> None:
    """Disable the fused inference path of the transformer encoders in `model`.

    In evaluation mode, torch's encoder layers pass their weights to a fused kernel, which skips the adapters.
    """
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def strip_adapter_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the base weights of an adapted model, under the names that they had before it was adapted."""
    return {get_original_name(name): weight for name, weight in weights.items() if not is_adapter_weight(name)}


def is_adapter_weight(name: str) -> bool:
    return any(component.startswith("lora_") for component in name.split(".")[1:-1])


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def create_adapter_error(name: str) -> InputError:
    """Return the error for a pretrained model `name` that is only a peft adapter."""
    return InputError(
        f"'{name}' is a peft adapter, not a complete model. Merge it with peft's `merge_and_unload`, save the result "
        "with its tokenizer, and use that directory. If a run exported it, use `trainer init --model RUN`."
    )


def merge_adapters(model: nn.Module) -> Any:
    """Return an fp32 copy of `model` on the CPU, dequantized, with any adapters merged into their base layers."""
    if getattr(model, "is_quantized", False):
        raise InputError(
            f"model.name={getattr(model, 'name_or_path', '')} was published with quantized weights, into which "
            "adapters cannot be merged. Use --format adapter, or train on the original weights with "
            "model.quantization."
        )
    merged_model: Any = copy.deepcopy(model).to("cpu", torch.float32)
    transposed_layers = dequantize_layers(merged_model)
    merge_row_adapters(merged_model)
    use_counts = Counter(id(parameter) for _, parameter in merged_model.named_parameters(remove_duplicate=False))
    for name, layer in list(merged_model.named_modules()):
        if not _is_adapted(layer) or BASE_LAYER in name.split("."):
            continue
        base_layer = layer.get_base_layer()
        if hasattr(base_layer, "weight") and use_counts[id(base_layer.weight)] > 1:
            _untie_weight(merged_model, base_layer)
        wrapper = layer
        while _is_adapted(wrapper):  # Experts have one nested wrapper for each parameter.
            wrapper.merge()
            wrapper = getattr(wrapper, BASE_LAYER)
        merged_model.set_submodule(name, base_layer)
    restore_transposed_layers(merged_model, transposed_layers)
    vars(merged_model).pop("peft_config", None)
    return merged_model


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(layer, BASE_LAYER) and hasattr(layer, "merge")


def _untie_weight(model: Any, layer: Any) -> None:
    """Replace the tied weight of `layer` with a copy, since an adapter changes only one use of it."""
    layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
    if hasattr(getattr(model, "config", None), "tie_word_embeddings"):
        model.config.tie_word_embeddings = False
