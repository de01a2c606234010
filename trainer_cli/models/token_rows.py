"""The rows of a transformers model's embeddings and output head that belong to `model.special_tokens`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.randomness import fork_global_rngs
from trainer_cli.utils.tensors import materialize_tensor

ROWS_KEY = "lora_tokens.default"  # The name of the trained rows within their layer. It marks them as an adapter's.
# Row updates must be proportional to the weight's magnitude. Above this RMS, the learning rate is scaled up.
_MAX_UNSCALED_RMS = 2**-7
_SAMPLED_ROW_COUNT = 1024


def _append_mean_rows(weight: Tensor, row_count: int) -> Tensor:
    """Return `weight` with `row_count` rows. A new token's logit is then the mean logit, so the loss barely changes."""
    mean = weight.mean(dim=0, keepdim=True, dtype=torch.float32).to(weight.dtype)
    return torch.cat([weight, mean.expand(row_count - len(weight), *weight.shape[1:])])


def _find_token_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Return the parameters that have a row for each token, under each of their names."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    parameter_ids = {id(parameter) for layer in layers for parameter in layer.parameters()}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in parameters if id(parameter) in parameter_ids}


def grow_vocabulary(model: Any, token_ids: Sequence[int]) -> None:
    """Add rows to the embeddings and the head of `model` until they cover `token_ids`."""
    original_count = len(model.get_input_embeddings().weight)
    if max(token_ids) < original_count:
        return
    with fork_global_rngs(0, model.device):
        model.resize_token_embeddings(max(token_ids) + 1, mean_resizing=False)
    for parameter in set(_find_token_parameters(model).values()):
        parameter.data = _append_mean_rows(parameter.data[:original_count], len(parameter))


def match_token_rows(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return `weights` with each token parameter truncated or extended to its number of rows in `model`."""
    resized_weights = dict(weights)
    for name, parameter in _find_token_parameters(model).items():
        if name.endswith(ROWS_KEY):  # The previous model may have had no special tokens.
            resized_weights.setdefault(name, parameter.detach())
        if name not in weights or len(weights[name]) == len(parameter):
            continue
        weight = materialize_tensor(weights[name])[: len(parameter)]
        if name.endswith(ROWS_KEY):
            resized_weights[name] = torch.cat([weight, parameter.detach()[len(weight) :].to(weight)])
        else:
            resized_weights[name] = _append_mean_rows(weight, len(parameter))
    return resized_weights


class TokenRowAdapter(nn.Module):
    """Wraps a frozen layer, and replaces its rows at `token_ids` by trained ones.

    Attributes:
        learning_rate_scale: The default factor of the learning rate for those rows, a power of 2.
    """

    token_ids: Tensor

    def __init__(self, base_layer: Any, token_ids: Sequence[int], rows: nn.Parameter) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora_tokens = nn.ParameterDict({"default": rows})
        self.register_buffer("token_ids", torch.tensor(token_ids, device=rows.device), persistent=False)
        weight = base_layer.weight.detach()
        rms = weight[:: math.ceil(len(weight) / _SAMPLED_ROW_COUNT)].float().square().mean().sqrt().item()
        self.learning_rate_scale = 2 ** round(math.log2(max(1, rms / _MAX_UNSCALED_RMS)))

    @property
    def weight(self) -> Tensor:
        """A differentiable copy of the layer's weight that has the trained rows."""
        weight = self.base_layer.weight
        return weight.index_copy(0, self.token_ids, self.lora_tokens["default"].to(weight.dtype))


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class EmbeddingRowAdapter(TokenRowAdapter):
    def forward(self, tokens: Tensor) -> Tensor:
        embeddings = self.base_layer(tokens)
        is_trained, row_indices = (tokens.unsqueeze(-1) == self.token_ids).max(dim=-1)
        rows = nn.functional.embedding(row_indices, self.lora_tokens["default"]).to(embeddings.dtype)
        scale = getattr(self.base_layer, "embed_scale", 1)  # Gemma and BART scale their embeddings.
        scale = scale.to(rows.dtype) if isinstance(scale, Tensor) else scale
        return torch.where(is_trained.unsqueeze(-1), rows * scale, embeddings)


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class HeadRowAdapter(TokenRowAdapter):
    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    def forward(self, hidden_states: Tensor) -> Tensor:
        logits = self.base_layer(hidden_states)
        bias = None if self.bias is None else self.bias[self.token_ids]
        token_logits = nn.functional.linear(hidden_states, self.lora_tokens["default"].to(hidden_states.dtype), bias)
        return logits.index_copy(-1, self.token_ids, token_logits.to(logits.dtype))


def add_row_adapters(model: Any, token_ids: Sequence[int]) -> None:
    """Make the rows at `token_ids` trainable in the frozen embeddings and head. Tied layers share their rows."""
    parameters = _find_token_parameters(model)
    if any("lora_" in name for name in parameters):
        raise InputError(
            "model.special_tokens cannot be combined with train.lora.targets that include the embeddings or the "
            f"output head, such as {next(name for name in parameters if 'lora_' in name)}. Remove those from "
            "train.lora.targets, and list them in train.lora.also_train."
        )
    rows_by_weight: dict[Tensor, nn.Parameter] = {}
    for name, weight in parameters.items():
        layer_name, _, attribute = name.rpartition(".")
        if attribute != "weight" or weight.requires_grad:
            continue
        layer = model.get_submodule(layer_name)
        rows = rows_by_weight.setdefault(weight, nn.Parameter(weight.detach()[list(token_ids)].float()))
        adapter_class = EmbeddingRowAdapter if isinstance(layer, nn.Embedding) else HeadRowAdapter
        adapter = adapter_class(layer, token_ids, rows)
        if isinstance(layer, nn.Embedding) and not torch.equal(adapter(adapter.token_ids), layer(adapter.token_ids)):
            raise InputError(
                f"model.special_tokens cannot train single rows of {type(layer).__name__}. Add '{name}' to "
                "train.lora.also_train."
            )
        model.set_submodule(layer_name, adapter)


def find_row_adapters(model: nn.Module) -> dict[str, TokenRowAdapter]:
    return {name: module for name, module in model.named_modules() if isinstance(module, TokenRowAdapter)}


def find_learning_rate_scales(model: nn.Module) -> dict[int, float]:
    """Return the `learning_rate_scale` of the trained rows in `model`, by the `id` of their parameter."""
    adapters = find_row_adapters(model).values()
    return {id(adapter.lora_tokens["default"]): adapter.learning_rate_scale for adapter in adapters}


def merge_row_adapters(model: nn.Module) -> None:
    """Write the trained rows into their layers, and remove the adapters."""
    for name, adapter in find_row_adapters(model).items():
        adapter.base_layer.weight.data = adapter.weight.detach()
        model.set_submodule(name, adapter.base_layer)
