"""The settings of a transformers tokenizer, such as special tokens, that its serialized definition omits."""

from typing import Any

_SETTING_NAMES = (
    "chat_template",
    "model_max_length",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "model_input_names",
)


def get_tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """Return the named special tokens, such as `eos_token`, and the other settings that are set, as JSON values."""
    special_tokens = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    settings = {name: getattr(tokenizer, name, None) for name in _SETTING_NAMES}
    return special_tokens | {name: value for name, value in settings.items() if value is not None}


def apply_tokenizer_settings(tokenizer: Any, settings: dict[str, Any]) -> None:
    """Set the result of `get_tokenizer_settings` on `tokenizer`, so that its `save_pretrained` writes them.

    Other keys are not applied, since `settings` may come from an untrusted checkpoint.
    """
    for name, value in settings.items():
        if name in _SETTING_NAMES:
            setattr(tokenizer, name, value)
            tokenizer.init_kwargs[name] = value
        elif name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
            setattr(tokenizer, name, value)
        elif name.endswith("_token"):
            tokenizer.init_kwargs[name] = value
