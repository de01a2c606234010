"""Tiny language models, tokenizers and chat templates, generated locally."""

import json
from functools import cache
from pathlib import Path

import torch
from helpers import write_config

SPECIAL_TOKENS = ["<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|eot|>", "<turn>", "</turn>"]
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "rose": "red", "lemon": "yellow"}
_MESSAGE_LOOP = "{% for m in messages %}"
_CHATML = (
    _MESSAGE_LOOP + "<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}OPENING{% endif %}"
)
_CONTENT_WITH_LAST_REASONING_ONLY = "(m.content if loop.last else m.content.split('</think>')[-1])"

# Each entry imitates a family of published templates, and has the text that ends a response.
TEMPLATES = {
    "chatml": (_CHATML.replace("CONTENT", "m.content").replace("OPENING", ""), "<|im_end|>"),
    "headers": (
        "{{ bos_token }}" + _MESSAGE_LOOP + "<|head|>{{ m.role }}<|head|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|head|>{{ '\\n\\n' }}{% endif %}",
        "<|eot|>",
    ),
    "inst": (
        _MESSAGE_LOOP + "{% if m.role == 'assistant' %} {{ m.content }} {{ eos_token }}{% else %}"
        "{{ bos_token }}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
        "</s>",
    ),
    "renames_roles": (
        "{{ bos_token }}" + _MESSAGE_LOOP + "<turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content }}"
        "</turn>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<turn>model{{ '\\n' }}{% endif %}",
        "</turn>",
    ),
    "system_in_last_prompt": (
        "{{ bos_token }}" + _MESSAGE_LOOP + "{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
        "{% elif m.role == 'user' %}[INST] {% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]{% endif %}{% endfor %}",
        "</s>",
    ),
    "drops_previous_reasoning": (
        _CHATML.replace("CONTENT", _CONTENT_WITH_LAST_REASONING_ONLY).replace("OPENING", ""),
        "<|im_end|>",
    ),
    "opens_response": (_CHATML.replace("CONTENT", "m.content").replace("OPENING", "<think>"), "<|im_end|>"),
    "no_end_token": (
        _MESSAGE_LOOP + "### {{ m.role }}:\n{{ m.content }}{{ '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}### assistant:{{ '\\n' }}{% endif %}",
        "</s>",
    ),
    "ends_in_a_space": (
        _MESSAGE_LOOP + "{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}",
        "</s>",
    ),
    "none": (None, "</s>"),
}

_SMALL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_GROUPED_QUERY_CONFIG = _SMALL_CONFIG | {"num_key_value_heads": 2, "head_dim": 8}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FAMILIES = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "gemma", "smollm3", "cohere", "mistral"), _GROUPED_QUERY_CONFIG),
    **dict.fromkeys(("gpt_neox", "phi", "phi3", "olmo2"), _SMALL_CONFIG),
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, **_NO_DROPOUT},
    "granite": _SMALL_CONFIG | {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "gemma3_text": _GROUPED_QUERY_CONFIG | {"final_logit_softcapping": 2.0},
    "gemma2": _GROUPED_QUERY_CONFIG | {"final_logit_softcapping": 2.0, "sliding_window": 6},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": _GROUPED_QUERY_CONFIG | {"layer_types": ["conv", "full_attention"]},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0, "decoder_ffn_dim": 48},
}


@cache
def _train_tokenizer(style):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if style == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # Like SentencePiece, it prepends a space to the first word of a text.
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(10, 127))]
    texts = [f"user: what colour is {noun}?\n\nassistant: it is {colour}." for noun, colour in COLOURS.items()]
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts * 2, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend.to_str()


def write_tokenizer(template="chatml", style="bytes", directory="tiny"):
    """Write a tokenizer that adds a BOS token and pads with its EOS token."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer.from_str(_train_tokenizer(style))
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)
    tokenizer.chat_template = TEMPLATES[template][0] if template in TEMPLATES else template
    tokenizer.save_pretrained(directory)
    return tokenizer


def build_model(family="llama", seed=0, **config_overrides):
    """Return a transformers model of `family` with random weights."""
    import transformers

    is_seq2seq = family in ("t5", "bart")
    options = FAMILIES[family] | {"vocab_size": 330, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    options |= {"decoder_start_token_id": 2} if is_seq2seq else {"initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **options | config_overrides)
    torch.manual_seed(seed)
    auto_class = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    return auto_class.from_config(config)


def write_model(family="llama", template="chatml", directory="tiny", seed=0, **config_overrides):
    """Write a model and its tokenizer to `directory`, and return the tokenizer."""
    tokenizer = write_tokenizer(template, directory=directory)
    build_model(family, seed, **{"vocab_size": len(tokenizer)} | config_overrides).save_pretrained(directory)
    return tokenizer


def build_messages(*texts, system=None):
    """Return `texts` as alternating user and assistant messages."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def build_colour_chats():
    """Return conversations of different lengths, some of which share a prefix."""
    pairs = [(f"what colour is {noun}?", f"it is {colour}.") for noun, colour in COLOURS.items()]
    chats = []
    for index, pair in enumerate(pairs):
        chats.append(build_messages(*pair))
        chats.append(build_messages(*pair, *pairs[index - 1], system="be brief" if index % 2 else None))
    return chats


def write_jsonl(rows, path="chats.jsonl"):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_chat_config(chats=None, lora=None, **source_options):
    write_jsonl({"messages": messages} for messages in chats or build_colour_chats())
    source = {"type": "chat", "path": "chats.jsonl", **source_options}
    return write_config(
        train={"save_dir": "run", "num_passes": 2, "device": "cpu", "lora": lora},
        model={"type": "huggingface", "name": "tiny"},
        task="language_model",
        optimizer={"lr": 0.01},
        data={"train": source, "val": dict(source), "batch_size": 4},
        hooks={"sample_answers": None},
    )
