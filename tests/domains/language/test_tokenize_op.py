"""The `tokenize` op on pairs of texts."""

import itertools

import torch
from helpers import run_training, write_config, write_rows

from trainer_cli import Model

WORDS = ["sky", "grass", "snow", "coal", "rose", "lemon"]


def write_bert_model():
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "passage", ":", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(vocabulary)})
    tokenizer.save_pretrained("tiny")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained("tiny")
    return tokenizer


def test_query_and_passage_are_encoded_with_token_types():
    tokenizer = write_bert_model()
    texts = [" ".join(words) for words in itertools.islice(itertools.permutations(WORDS), 60)]
    rows = [(query, passage, "ab"[index % 2]) for index, (query, passage) in enumerate(itertools.pairwise(texts))]
    write_rows("pairs.csv", [("query", "passage", "y"), *rows])
    write_config(
        train={"save_dir": "run", "num_passes": 1},
        data={
            "train": {"type": "table", "path": "pairs.csv", "target": "y", "columns": {"passage": {"kind": "text"}}},
            "ops": [{"type": "tokenize", "column": "query", "tokenizer": "tiny"}],
        },
        model={"type": "huggingface", "name": "tiny"},
    )
    run_training()
    inputs = Model.load("run").preprocess([{"query": "sky", "passage": "snow coal"}])
    torch.testing.assert_close(inputs, dict(tokenizer(["sky"], ["passage: snow coal"], return_tensors="pt")))
