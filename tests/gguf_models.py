"""Tiny models of each family that GGUF export supports, with that family's type of tokenizer and its chat template."""

import json
import re
from functools import cache
from typing import NamedTuple

import tokenizers
import torch
import transformers
from tiny_language import COLOURS, build_messages, write_chat_config
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_REGEX
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_REGEX
from transformers.tokenization_utils_base import generate_merges
from vendor_templates import read_vendor_template

SAMPLE_TEXTS = [
    "Hello, world! It's 12345 o'clock, and we'LL see CamelCase/paths.",
    "  two leading spaces,   three inside\n\nand two newlines\t\ttabs ",
    "Grüße aus Köln: naïve café, 你好，世界 🦙",  # noqa: RUF001
    "def f(x):\n    return x**2  # 1,000.50\r\n",
]
_LLAMA3_REGEX = QWEN2_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN_REGEX = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLIT_REGEXES = {"llama3": _LLAMA3_REGEX, "tekken": _TEKKEN_REGEX, "qwen2": QWEN2_REGEX, "qwen35": QWEN35_REGEX}
_TEMPLATE_TOKEN_PATTERN = re.compile(r"<\|\w+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")

_BASE_CONFIG = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 96,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
_YARN_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
_LOCAL_ATTENTION = {
    "num_hidden_layers": 3,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}
_GEMMA3 = _LOCAL_ATTENTION | {
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        "full_attention": _LINEAR_ROPE,
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 64,
    "final_logit_softcapping": 5.0,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Family(NamedTuple):
    model_type: str
    tokenizer_type: str
    template_name: str
    config: dict = {}
    composite_config: dict | None = None


FAMILIES = {
    "llama2": Family("llama", "sentencepiece", "tinyllama", {"rope_parameters": _LINEAR_ROPE}),
    "llama3": Family("llama", "llama3", "llama3", {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama_with_biases": Family("llama", "gpt2", "smollm2", {"attention_bias": True, "mlp_bias": True}),
    "mistral": Family("mistral", "sentencepiece", "mistral_7b_v0_3", {"sliding_window": 256}),
    "mixtral": Family("mixtral", "legacy_sentencepiece", "mistral", {"num_local_experts": 4}),
    "ministral": Family("ministral", "tekken", "mistral_nemo", {"sliding_window": 256}),
    "mistral3": Family(
        "ministral3",
        "tekken",
        "mistral_nemo",
        {"rope_parameters": _YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
        {"model_type": "mistral3", "vision_config": _VISION | {"model_type": "pixtral"}},
    ),
    "qwen2": Family("qwen2", "qwen2", "qwen2_5", {"rope_parameters": _YARN_ROPE, "head_dim": 16}),
    "qwen2_moe": Family("qwen2_moe", "qwen2", "qwen2", _SHARED_EXPERT | {"head_dim": 16}),
    "qwen3": Family("qwen3", "qwen2", "qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": Family("qwen3_moe", "qwen2", "qwen3", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": Family("qwen3_5_text", "qwen35", "qwen3_5_nothink", _LINEAR_ATTENTION),
    "qwen3_5_moe": Family("qwen3_5_moe_text", "qwen35", "qwen3_5_think", _LINEAR_ATTENTION | _SHARED_EXPERT),
    "gemma": Family("gemma", "gemma", "gemma"),
    "gemma2": Family(
        "gemma2",
        "gemma",
        "gemma",
        {
            "sliding_window": 8,
            "query_pre_attn_scalar": 20,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 5.0,
        },
    ),
    "gemma3": Family(
        "gemma3_text",
        "gemma",
        "gemma3",
        _GEMMA3,
        {
            "model_type": "gemma3",
            "vision_config": _VISION | {"image_size": 28, "patch_size": 14},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": Family(
        "gemma4_text",
        "gemma",
        "gemma4",
        _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": Family(
        "gemma4_text",
        "gemma",
        "gemma4",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
}


def build_chats():
    return [build_messages(f"what colour is {noun}?", f"it is {colour}.") for noun, colour in COLOURS.items()]


@cache
def _train_bpe(is_byte_level):
    """Return a vocabulary and its merges. Merges cross word boundaries, to detect incorrect pre-tokenization."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if is_byte_level:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
        alphabet = []
    texts = [*SAMPLE_TEXTS[:2], *(message["content"] for chat in build_chats() for message in chat)]
    texts += SAMPLE_TEXTS[2:] if is_byte_level else []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1000, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def _build_byte_level_tokenizer(tokenizer_type):
    pre_tokenizers = tokenizers.pre_tokenizers
    ignores_merges = tokenizer_type in ("llama3", "tekken")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(*_train_bpe(True), ignore_merges=ignores_merges))
    regex = _SPLIT_REGEXES.get(tokenizer_type)
    steps = [pre_tokenizers.Split(tokenizers.Regex(regex), "isolated")] if regex else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not regex))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = tokenizers.decoders.ByteLevel()
    bos_options = {} if tokenizer_type.startswith("qwen") else {"bos_token": "<s>", "add_bos_token": ignores_merges}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **bos_options)


def _build_sentencepiece_tokenizer(tokenizer_type):
    is_gemma = tokenizer_type == "gemma"
    special_tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"] if is_gemma else ["<unk>", "<s>", "</s>"]
    text_tokens = sorted(dict.fromkeys([*_train_bpe(False)[0], "▁▁"]), key=len)
    tokens = [*special_tokens, *(f"<0x{value:02X}>" for value in range(256)), *text_tokens]
    vocab = {token: index for index, token in enumerate(tokens)}
    options = {"vocab": vocab, "merges": generate_merges(vocab), "add_bos_token": True}
    if not is_gemma:
        return transformers.LlamaTokenizer(**options, legacy=tokenizer_type == "legacy_sentencepiece")
    tokenizer = transformers.GemmaTokenizer(**options)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁")])
    return tokenizer


def write_family_tokenizer(family):
    is_sentencepiece = "sentencepiece" in family.tokenizer_type or family.tokenizer_type == "gemma"
    build_tokenizer = _build_sentencepiece_tokenizer if is_sentencepiece else _build_byte_level_tokenizer
    tokenizer = build_tokenizer(family.tokenizer_type)
    tokenizer.chat_template = read_vendor_template(family.template_name)
    if family.template_name not in ("tinyllama", "mistral"):  # Their role markers are ordinary text.
        texts = sorted(set(_TEMPLATE_TOKEN_PATTERN.findall(tokenizer.chat_template)))
        tokenizer.add_tokens([tokenizers.AddedToken(text, special=True) for text in texts], special_tokens=True)
    tokenizer.save_pretrained("tiny")
    return tokenizer


def write_family(name, lora=None, **config_overrides):
    """Write the model `tiny`, whose norms and biases are random too, and a config that fine-tunes it."""
    family = FAMILIES[name]
    tokenizer = write_family_tokenizer(family)
    token_options = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    vocab_size = len(tokenizer) + 5  # Published models pad their embeddings.
    options = _BASE_CONFIG | token_options | {"vocab_size": vocab_size} | family.config | config_overrides
    if family.model_type == "gemma4_text":
        options["vocab_size_per_layer_input"] = vocab_size
    config = transformers.AutoConfig.for_model(family.model_type, **options)
    auto_class = transformers.AutoModelForCausalLM
    if family.composite_config:
        config = transformers.AutoConfig.for_model(**family.composite_config, text_config=config, **token_options)
        auto_class = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for weight in model.state_dict().values():
        if weight.ndim == 1:
            weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained("tiny")
    write_chat_config(build_chats(), lora)
    return tokenizer
