"""Near duplicates stay in one split, and the methods of released formats keep their groups."""

from pathlib import Path

import numpy as np
import pytest
from helpers import get_validation_ids, load_test_config, write_table

from trainer_cli.data.near_duplicates import compute_near_duplicate_keys
from trainer_cli.domains.vision.image_folder import build_file_population

EDITS = [
    "RT @bob: {}",
    "{}!!! https://t.co/x1",
    "{} -- sent by Alice",
    "Dear team, {}.",
]


def generate_texts(text_count, word_count, seed=0):
    generator = np.random.default_rng(seed)
    words = ["".join(generator.choice(list("abcdefgh"), 5)) for _ in range(300)]
    return [" ".join(generator.choice(words, word_count)) for _ in range(text_count)]


@pytest.mark.parametrize("word_count", [20, 200])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_texts_share_a_key_and_other_texts_do_not(edit, word_count):
    texts = generate_texts(50, word_count)
    keys = compute_near_duplicate_keys(texts + [edit.format(text) for text in texts])
    assert (keys[:50] == keys[50:]).all()
    assert len(set(keys)) == 50


def test_short_texts_share_a_key_despite_different_signatures():
    signatures = ["", " -- Alice", " - Bob", ". Best regards, Carol", "\nSent from my phone"]
    texts = [text + signature for text in generate_texts(20, 6) for signature in signatures]
    assert compute_near_duplicate_keys(texts).tolist() == np.arange(20).repeat(5).tolist()


def test_short_texts_and_templates_are_not_grouped():
    template = generate_texts(1, 30)[0]
    texts = ["how do I top up my card", "how do I top up my card abroad", "?", "!", ""]
    texts += [f"{template} {number}" for number in range(40)]
    assert len(set(compute_near_duplicate_keys(texts))) == len(texts)


def test_init_keeps_near_duplicates_in_one_split(cli):
    texts = [edit.format(text) for text in generate_texts(60, 20) for edit in EDITS]
    write_table(text=texts, label=np.random.default_rng(0).choice(["p", "q"], 60).repeat(4))
    cli("init", "t.csv")
    assert load_test_config().data.split == "near_duplicates"
    validation_ids = get_validation_ids("data.folds=null", "data.val_fraction=0.2")
    assert set(np.bincount(validation_ids // 4)) == {0, 4}


def test_copies_groups_only_identical_files():
    contents = {"1.png": "a", "1_flip.png": "bb", "2.rf.a.png": "ccc", "2.rf.b.png": "dddd", "3.png": "a"}
    for name, content in contents.items():
        Path(name).write_text(content)
    population = build_file_population(list(map(Path, contents)))
    assert np.unique(population.duplicate_keys(), return_counts=True)[1].tolist().count(1) == 3
    assert len(set(population.near_duplicate_keys())) == 2
