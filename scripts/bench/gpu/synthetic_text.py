"""Transformers with random weights, and text whose tokens have a natural distribution."""

from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from scripts.bench.gpu.timing import DEVICE

_SPECIAL_TOKENS = ["<pad>", "<unk>", "<start>", "<end>"]
_ROLES = ["system", "user", "assistant"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<start> {{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)
_SMOKE_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_tokenizer(directory: Path, vocabulary_size: int, adds_special_tokens: bool = False) -> None:
    """Write a tokenizer in which each word `wN` is one token."""
    words = [*_SPECIAL_TOKENS, *_ROLES]
    words += [f"w{index}" for index in range(vocabulary_size - len(words))]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if adds_special_tokens:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<start> $A <end>", special_tokens=[("<start>", 2), ("<end>", 3)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        unk_token="<unk>",
        eos_token="<end>",
        additional_special_tokens=["<start>"],
        chat_template=_CHAT_TEMPLATE,
    ).save_pretrained(directory)


def write_model(directory: Path, auto_class: Any, dtype: torch.dtype, is_smoke_test: bool, **config: Any) -> None:
    """Write a model with random weights and its tokenizer, unless they exist."""
    if directory.exists():
        return
    if is_smoke_test:
        config |= _SMOKE_SHAPE | {"vocab_size": 512}
        if "num_key_value_heads" in config:
            config["num_key_value_heads"] = 1
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model_config = transformers.AutoConfig.for_model(pad_token_id=0, bos_token_id=2, eos_token_id=3, **config)
        model = auto_class.from_config(model_config, dtype=dtype)
    model.save_pretrained(directory)
    del model
    torch.cuda.empty_cache()
    write_tokenizer(directory, config["vocab_size"], adds_special_tokens=config["model_type"] == "bert")


def generate_texts(text_count: int, mean_length: float, relative_deviation: float, seed: int) -> list[str]:
    """Return texts of log-normal length, whose words follow Zipf's law over the first 500 of the vocabulary."""
    generator = np.random.default_rng(seed)
    variance = np.log1p(relative_deviation**2)
    lengths = generator.lognormal(np.log(mean_length) - variance / 2, np.sqrt(variance), text_count).round().clip(2)
    return [" ".join(f"w{index % 500}" for index in generator.zipf(1.2, int(length))) for length in lengths]
