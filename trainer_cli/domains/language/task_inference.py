"""Recognizing a language-modelling run whose config leaves `task` at its default."""

from torch import nn

from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.chat.encoder import ChatTokens


def infer_task_type(data_spec: DataSpec, model: nn.Module | None) -> str | None:
    """Return `language_model` for conversations or for a causal language model from transformers, or else None."""
    if data_spec.get_target_encoder(ChatTokens) or (model is not None and _is_causal_language_model(model)):
        return "language_model"
    return None


def _is_causal_language_model(model: nn.Module) -> bool:
    return any(
        model_class.__module__.startswith("transformers.")
        and model_class.__name__.endswith(("ForCausalLM", "LMHeadModel"))
        for model_class in type(model).__mro__
    )
