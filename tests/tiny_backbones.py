"""Tiny transformers models with random weights, saved in the directory `tiny`."""

import json
from pathlib import Path

import torch

POSITIVE_WORDS = ["great", "lovely", "superb", "fine"]
NEGATIVE_WORDS = ["awful", "dull", "boring", "poor"]
_IMAGE_MODEL_OPTIONS = {
    "vit": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "image_size": 12,
        "patch_size": 4,
    },
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
}


def write_tiny_text_model(model_type, **config_overrides):
    import tokenizers
    import transformers

    words = ["[PAD]", "[UNK]", "a", "film", "it", "was", *POSITIVE_WORDS, *NEGATIVE_WORDS]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]").save_pretrained("tiny")
    options = {"vocab_size": len(words), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    options |= {"hidden_dim": 16} if model_type == "distilbert" else {"bos_token_id": 0, "eos_token_id": 0}
    _save_model(model_type, options | config_overrides)


def write_tiny_image_model(model_type):
    """Write a model for images of 12x12 pixels, with a different mean and standard deviation for each channel."""
    _save_model(model_type, _IMAGE_MODEL_OPTIONS[model_type])
    processor = {"crop_size": {"height": 12, "width": 12}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    Path("tiny/preprocessor_config.json").write_text(json.dumps(processor))


def _save_model(model_type, options):
    import transformers

    torch.manual_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **options)).save_pretrained("tiny")
