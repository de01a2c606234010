"""Tiny text encoders and tables of pairs, generated locally."""

import json
import random
from pathlib import Path

import torch
from helpers import write_config

WORDS = [f"w{index}" for index in range(60)]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_FAMILY_OPTIONS = {
    "albert": {"embedding_size": 16},
    "deberta-v2": {"relative_attention": True, "pooler_hidden_size": 32},
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"local_attention": 4},
    "t5": {"d_kv": 8, "d_ff": 48},
    **{
        family: {"num_key_value_heads": 2, "head_dim": 8}
        for family in ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")
    },
}


def build_encoder_config(family="bert", dropout=0.0, **options):
    import transformers

    options = _SIZES | {"vocab_size": 70, "pad_token_id": 1, "initializer_range": 0.2} | options
    config = transformers.AutoConfig.for_model(family, **options | _FAMILY_OPTIONS.get(family, {}))
    config.update({name: dropout for name, value in vars(config).items() if "dropout" in name and value})
    return config


def write_encoder(family="bert", directory="tiny", auto_class="AutoModel", **options):
    """Write a model with random weights, and a tokenizer that marks the second text of a pair as BERT's does."""
    import tokenizers
    import transformers

    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "query", "passage", ":", *WORDS]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(tokens, range(70), strict=False)), "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=24,
        model_input_names=["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])],
        **{f"{name.lower()}_token": f"[{name}]" for name in ("CLS", "PAD", "SEP", "UNK")},
    ).save_pretrained(directory)
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(build_encoder_config(family, **options)).save_pretrained(directory)


def generate_text(rng, max_length=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(3, max_length)))


def generate_pairs(row_count=40, seed=0):
    """Return rows whose positive repeats the words of the anchor, among others."""
    rng = random.Random(seed)
    anchors = [generate_text(rng, 5) for _ in range(row_count)]
    return [{"anchor": anchor, "positive": f"{generate_text(rng)} {anchor}"} for anchor in anchors]


def generate_triplets(row_count=40, seed=0):
    """Return rows with 0 to 2 negatives. Every fifth has the anchor of the preceding row."""
    rng = random.Random(seed + 100)
    rows = generate_pairs(row_count, seed)
    for index, row in enumerate(rows):
        row["anchor"] = rows[index - (index % 5 == 4)]["anchor"]
        row["negative"] = [generate_text(rng) for _ in range(index % 3)]
    return rows


def generate_candidates(query_count=8, candidate_count=12, seed=0):
    """Return rows of a query, a passage and a label. Each query has one to three relevant passages."""
    rng = random.Random(seed)
    queries = [generate_text(rng, 5) for _ in range(query_count)]
    return [
        {"query": query, "passage": generate_text(rng, 30), "label": int(index <= query_index % 3)}
        for query_index, query in enumerate(queries)
        for index in range(candidate_count)
    ]


def write_records(rows, path="pairs.jsonl"):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_pairs_config(rows, task="embedding", source=None, path="trainer.yaml", **data):
    """Write `rows`, and a config that trains the model in `tiny` on them."""
    write_records(rows)
    if task == "reranking":
        data["ops"] = [{"type": "tokenize", "column": ["query", "passage"], "tokenizer": "tiny", "max_length": 20}]
    write_config(
        path,
        train={"save_dir": "run", "num_passes": 1, "device": "cpu"},
        task=task,
        model={"type": "huggingface", "name": "tiny"},
        optimizer={"type": "sgd", "lr": 0.02},
        data={
            "train": {"type": "pairs", "path": "pairs.jsonl", **(source or {})},
            "val_fraction": 0.25,
            "batch_size": 10,
        }
        | data,
    )


def write_distributed_embedding_project():
    """Write 9 rows in batches of 8, so that the last batch is empty on some ranks."""
    write_encoder()
    validation_source = {"type": "pairs", "path": "pairs.jsonl"}
    write_pairs_config(generate_triplets(9), val_fraction=None, val=validation_source, batch_size=8)


def write_distributed_reranker_project():
    write_encoder(auto_class="AutoModelForSequenceClassification", num_labels=1)
    write_pairs_config(generate_candidates(4, 4), "reranking", batch_size=8)
