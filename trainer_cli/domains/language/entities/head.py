"""The head of a token classifier from transformers."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainer_cli.data.pretrained import load_model_config
from trainer_cli.domains.language.entities.tags import list_published_classes
from trainer_cli.errors import InputError
from trainer_cli.models import pretrained
from trainer_cli.models.output_layer import find_output_layer
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import log

PER_TOKEN_HEAD = "per_token"  # Outputs have the shape (samples, tokens, classes).


def _get_output_layer(model: nn.Module) -> tuple[str, nn.Linear]:
    output_layer = find_output_layer(model)
    assert output_layer
    return output_layer


def find_layer_names(model_name: str) -> tuple[str, str]:
    """Return the names of the token embeddings and the output layer of a token classifier built on `model_name`.

    No weights are loaded. Raise `InputError` if transformers has no token classifier for that model.
    """
    transformers = import_optional("transformers", "Token classification")
    config = load_model_config(model_name)
    if type(config) not in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise InputError(f"transformers has no token classifier for --model {model_name}. Specify a text encoder.")
    with torch.device("meta"):
        model = transformers.AutoModelForTokenClassification.from_config(config)
    embedding_name = next(name for name, layer in model.named_modules() if layer is model.get_input_embeddings())
    return embedding_name, _get_output_layer(model)[0]


def reset_stale_head(model: Any, published_config: Any) -> None:
    """Reinitialize a loaded output layer if the classes in `published_config` differ from those in `model.config`."""
    published_classes = list_published_classes(published_config)
    name, head = _get_output_layer(model)
    report = pretrained.get_load_report(model)
    if published_classes == list_published_classes(model.config) or f"{name}.weight" in report.new_parameter_names:
        return
    head.reset_parameters()
    new_names = [*report.new_parameter_names, *dict(head.named_parameters(name))]
    pretrained.set_load_report(model, replace(report, new_parameter_names=new_names))
    log.info(f"Randomly initialized {name}, which was published for other labels: {', '.join(published_classes)}.")
