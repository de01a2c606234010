"""Finding the text encoder below a model's head, and reading the arguments of its calls."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainer_cli.data.host_copies import read_on_host
from trainer_cli.domains.language.embedding.model import TextEmbedder
from trainer_cli.domains.language.models import families

_HEAD_SUFFIXES = ("ForSequenceClassification", "ForTokenClassification")
_TOKEN_INPUT_NAMES = {"input_ids", "attention_mask", "token_type_ids"}


def find_text_encoder(model: Any) -> nn.Module | None:
    """Return the transformers model whose hidden states the head of `model` reads, or None for another model."""
    if type(model) is TextEmbedder:
        return model.encoder
    if families.is_transformers_model(model) and type(model).__name__.endswith(_HEAD_SUFFIXES):
        return None if model.config.is_encoder_decoder else model.base_model
    return None


def parse_encoder_call(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """Return a call's token tensors on the host, or None unless it only passes non-empty, right-padded sequences."""
    arguments = {name: value for name, value in kwargs.items() if value is not None and name != "return_dict"}
    if args:
        arguments["input_ids"] = args[0]
    if len(args) > 1 or arguments.keys() | {"token_type_ids"} != _TOKEN_INPUT_NAMES:
        return None
    host_inputs = {name: read_on_host(tensor) for name, tensor in arguments.items()}
    is_kept = host_inputs["attention_mask"] != 0
    is_right_padded = is_kept.ndim == 2 and is_kept[:, 0].all() and (is_kept[:, :-1] >= is_kept[:, 1:]).all()
    return host_inputs if is_right_padded else None
