"""Tagged sentences, and a tiny encoder whose tokenizer splits words into subwords."""

import random
import string
from pathlib import Path

import torch
from helpers import write_config
from tiny_encoders import build_encoder_config

NAMES = {"PER": ["Ada", "Bo Li"], "LOC": ["Rome", "New Ys"]}
OTHER_WORDS = ["in", "met", "a", "of", ",", "saw"]


def build_tokenizer(family="bert"):
    """Return a tokenizer of single characters and a few longer tokens, of which `.)` spans two words."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    if family == "roberta":
        merges = [(".", ")"), ("Ġ", "A"), ("Ġ", "i"), ("Ġi", "n")]
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet()), *map("".join, merges)]
        return transformers.RobertaTokenizer({token: index for index, token in enumerate(tokens)}, merges)
    characters = string.ascii_letters + string.digits
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "in", "met", "##mg", *characters, *string.punctuation]
    tokens += [f"##{character}" for character in characters]
    return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}, do_lower_case=False)


def write_tagger(family="bert", directory="tiny", classes=None, **options):
    """Write an encoder with random weights. With `classes`, it has a token classification head."""
    import transformers

    tokenizer = build_tokenizer(family)
    tokenizer.save_pretrained(directory)
    config = build_encoder_config(family, vocab_size=len(tokenizer), max_position_embeddings=130, **options)
    if classes:
        config.id2label = dict(enumerate(classes))
    torch.manual_seed(0)
    auto_class = transformers.AutoModelForTokenClassification if classes else transformers.AutoModel
    auto_class.from_config(config).save_pretrained(directory)


def generate_sentences(count=24, seed=0, max_phrase_count=8):
    """Return pairs of tokens and IOB2 tags."""
    rng = random.Random(seed)
    sentences = []
    for _ in range(count):
        tokens = []
        tags = []
        for label in rng.choices([*NAMES, None, None], k=rng.randint(3, max_phrase_count)):
            words = rng.choice(NAMES.get(label, OTHER_WORDS)).split()
            tokens += words
            tags += [f"B-{label}", *[f"I-{label}"] * (len(words) - 1)] if label else ["O"]
        sentences.append((tokens, tags))
    return sentences


def write_conll(sentences, path="train.conll"):
    Path(path).write_text("\n".join("".join(map("{}\t{}\n".format, *sentence)) for sentence in sentences))
    return path


def write_tagger_config(source=None, **data):
    """Write a config whose windows are shorter than most sentences."""
    write_config(
        train={"save_dir": "run", "num_passes": 1, "device": "cpu"},
        task="token_classification",
        model={"type": "huggingface", "name": "tiny"},
        optimizer={"type": "sgd", "lr": 0.05},
        data={
            "train": {"type": "tagged_text", "path": "train.conll", "max_length": 14, **(source or {})},
            "val_fraction": 0.25,
            "batch_size": 8,
        }
        | data,
    )


def write_tagger_project(sentence_count=12, family="bert", **options):
    write_tagger(family, **options)
    write_conll(generate_sentences(sentence_count))
    write_tagger_config()
