"""The module that maps a text's tokens to one vector: an encoder from transformers, its pooling, and later layers."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.domains.language.embedding.settings import MODULES_FILE, find_model_file, load_sentence_settings
from trainer_cli.errors import InputError
from trainer_cli.models import pretrained
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import log

EMBEDDING_HEAD = "embedding"  # Outputs have the shape (samples, embedding size).
HEAD_CONFIG_KEY = "embedding_head"  # The encoder's config has the pooling and the layers, so checkpoints store them.
WEIGHT_PREFIXES = {"Dense": "linear.", "LayerNorm": "norm."}  # In the weights file of a sentence-transformers module.
_ACTIVATIONS = {layer.__name__: layer for layer in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class UnitNormalization(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(embeddings.float(), dim=-1)


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class TextEmbedder(nn.Module):
    """Pools the hidden states of `encoder`, and applies the layers of `head`, as the encoder's config describes."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        head_config = getattr(encoder.config, HEAD_CONFIG_KEY)
        self.encoder = encoder
        self.pooling_modes = tuple(head_config["pooling_modes"])
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for index, layer in enumerate(head_config["layers"]):
            layers |= _build_layers(str(index), layer["type"], layer["options"])
        self.head = nn.Sequential(layers)

    @property
    def config(self) -> Any:
        return self.encoder.config

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.get_input_embeddings()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, pooling_mask: Tensor | None = None) -> Tensor:
        """Return each text's fp32 embedding. `pooling_mask` selects the pooled tokens (default: `attention_mask`)."""
        hidden_states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0].float()
        is_pooled = (attention_mask if pooling_mask is None else pooling_mask).float()
        with torch.autocast(hidden_states.device.type, enabled=False):
            pooled_states = [
                _pool_tokens(hidden_states, is_pooled, attention_mask, mode) for mode in self.pooling_modes
            ]
        return self.head(torch.cat(pooled_states, 1)).float()


def _pool_tokens(hidden_states: Tensor, is_pooled: Tensor, attention_mask: Tensor, mode: str) -> Tensor:
    if mode == "max":
        return hidden_states.masked_fill(is_pooled[..., None] == 0, torch.finfo(torch.float32).min).amax(1)
    token_counts = is_pooled.sum(1, keepdim=True).clamp(min=1)
    # The cumulative sums are of integers, since those of floats have no deterministic kernel on a GPU.
    if mode in ("cls", "lasttoken"):
        weights = is_pooled * (is_pooled.long().cumsum(1) == (1 if mode == "cls" else token_counts))
    elif mode == "weightedmean":
        positions = is_pooled * attention_mask.long().cumsum(1)
        weights = positions / positions.sum(1, keepdim=True).clamp(min=1)
    else:
        weights = is_pooled / (token_counts if mode == "mean" else token_counts.sqrt())
    return (weights[:, None] @ hidden_states)[:, 0]


def _build_layers(name: str, layer_type: str, options: dict[str, Any]) -> dict[str, nn.Module]:
    """Return the layers, by name, that compute one module of sentence-transformers."""
    if layer_type == "Normalize":
        return {name: UnitNormalization()}
    if layer_type == "Dropout":
        return {name: nn.Dropout(options["dropout"])}
    if layer_type == "LayerNorm":
        return {name: nn.LayerNorm(options["dimension"])}
    path = options.get("activation_function", "torch.nn.Tanh")
    activation = _ACTIVATIONS.get(path.rpartition(".")[2]) if path.startswith("torch.nn.") else None
    if activation is None:
        raise InputError(f"A Dense module has activation_function={path}. Supported: {', '.join(_ACTIVATIONS)}.")
    linear = nn.Linear(options["in_features"], options["out_features"], options.get("bias", True))
    return {name: linear, f"{name}_activation": activation()}


def select_encoder_class(config: Any) -> Any:
    """Return the transformers auto class that loads a model with `config` without a head or a decoder."""
    transformers = pretrained.import_transformers()
    has_encoder_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if has_encoder_class else transformers.AutoModel


def build_text_embedder(encoder: Any, name: str, revision: str | None, is_restored: bool) -> TextEmbedder:
    """Return the embedding model around `encoder`, which was loaded from `name`.

    With `is_restored` (from a checkpoint), no file of `name` is read, and the caller must load the weights.
    """
    if encoder.config.is_encoder_decoder or encoder.main_input_name != "input_ids":
        raise InputError(f"'{name}' is a {type(encoder).__name__}, but task.type=embedding requires a text encoder.")
    if hasattr(encoder.config, "use_cache"):
        encoder.config.use_cache = False
    if is_restored and hasattr(encoder.config, HEAD_CONFIG_KEY):
        return TextEmbedder(encoder)
    settings = load_sentence_settings(name, revision)
    pooling_modes = settings.pooling_modes
    if not pooling_modes:
        is_decoder = any(class_name.endswith("ForCausalLM") for class_name in encoder.config.architectures or ())
        pooling_modes = ["lasttoken" if is_decoder else "mean"]
        log.info(f"No {MODULES_FILE} was found for {name}, so its pooling is '{pooling_modes[0]}'.")
    layers = [{"type": layer["type"], "options": layer["options"]} for layer in settings.layers]
    setattr(encoder.config, HEAD_CONFIG_KEY, {"pooling_modes": pooling_modes, "layers": layers})
    model = TextEmbedder(encoder)
    for index, layer in enumerate(settings.layers):
        if prefix := WEIGHT_PREFIXES.get(layer["type"]):
            weights = _read_module_weights(name, revision, layer["path"])
            layer_weights = {key.removeprefix(prefix): weight for key, weight in weights.items()}
            model.head.get_submodule(str(index)).load_state_dict(layer_weights)
    report = pretrained.get_load_report(encoder)
    new_names = [f"encoder.{parameter_name}" for parameter_name in report.new_parameter_names]
    pretrained.set_load_report(model, replace(report, new_parameter_names=new_names))
    return model


def _read_module_weights(name: str, revision: str | None, directory: str) -> dict[str, Tensor]:
    if path := find_model_file(name, revision, f"{directory}/model.safetensors"):
        return load_file(path)
    if path := find_model_file(name, revision, f"{directory}/pytorch_model.bin"):
        return torch.load(path, "cpu", weights_only=True)
    raise InputError(f"'{name}' has no weights file in {directory}, which its {MODULES_FILE} requires.")
