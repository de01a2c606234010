"""Exporting an embedding model as a directory that sentence-transformers loads. Its root is a transformers model."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from trainer_cli.data.encoders.tokenizer_settings import apply_tokenizer_settings
from trainer_cli.data.encoders.tokens import build_transformers_tokenizer
from trainer_cli.domains.language.embedding import settings
from trainer_cli.domains.language.embedding.model import HEAD_CONFIG_KEY, WEIGHT_PREFIXES, TextEmbedder
from trainer_cli.domains.language.embedding.tokens import EmbeddingTokens


def write_sentence_transformer(module: TextEmbedder, encoder: EmbeddingTokens, directory: Path) -> None:
    """Write `module`, which this modifies, and the tokenizer and prompts of `encoder`.

    The files have the names and keys of early sentence-transformers releases, which later ones also read.
    """
    layers = vars(module.config).pop(HEAD_CONFIG_KEY)["layers"]
    module.encoder.save_pretrained(directory)
    assert encoder.definition
    tokenizer = build_transformers_tokenizer(encoder.definition)
    length_settings = {"model_max_length": encoder.max_length, "truncation_side": "right", "padding_side": "right"}
    apply_tokenizer_settings(tokenizer, encoder.tokenizer_settings | length_settings | {"chat_template": None})
    tokenizer.save_pretrained(directory)
    transformer_options = {"max_seq_length": encoder.max_length, "do_lower_case": encoder.lowercases}
    _write_json(directory / settings.TRANSFORMER_FILE, transformer_options)
    model_options = encoder.model_dump(include={"prompts", "default_prompt_name"}) | {"similarity_fn_name": "cosine"}
    _write_json(directory / settings.MODEL_FILE, model_options)
    module_types = ["Transformer", "Pooling", *(layer["type"] for layer in layers)]
    paths = [f"{index}_{module_type}" if index else "" for index, module_type in enumerate(module_types)]
    _write_json(directory / paths[1] / "config.json", _build_pooling_config(module, encoder))
    for index, (layer, path) in enumerate(zip(layers, paths[2:], strict=True)):
        _write_json(directory / path / "config.json", layer["options"])
        if prefix := WEIGHT_PREFIXES.get(layer["type"]):
            weights = module.head.get_submodule(str(index)).state_dict(prefix=prefix)
            save_file(weights, directory / path / "model.safetensors")
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{module_type}"}
        for index, (module_type, path) in enumerate(zip(module_types, paths, strict=True))
    ]
    _write_json(directory / settings.MODULES_FILE, modules)


def _build_pooling_config(module: TextEmbedder, encoder: EmbeddingTokens) -> dict[str, Any]:
    modes = list(module.pooling_modes)
    config = {"word_embedding_dimension": module.config.hidden_size, "include_prompt": encoder.pools_prompt}
    if modes != [mode for mode in settings.POOLING_FLAGS if mode in modes]:  # The flags cannot express this order.
        return config | {"pooling_mode": modes}
    return config | {flag: mode in modes for mode, flag in settings.POOLING_FLAGS.items()}


def _write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")
