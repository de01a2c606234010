"""The language recipes of `trainer init` match only the layouts that they recognize."""

from pathlib import Path

import pytest
from helpers import load_test_config
from hypothesis import given, settings, strategies
from tiny_language import write_jsonl, write_model

from trainer_cli.domains.language.recipes.chat import ChatRecipe
from trainer_cli.domains.language.recipes.text import TextRecipe
from trainer_cli.errors import InputError
from trainer_cli.recipes.base import Match
from trainer_cli.recipes.request import InitRequest

CORPUS_ROWS = [{"id": row, "text": f"document number {row}", "url": f"page/{row}"} for row in range(20)]


@pytest.mark.parametrize("arguments", [["--task=language_model"], ["--model=tiny", "--target=rejected"]])
def test_preference_data_is_not_read_as_conversations(cli, arguments):
    write_model()
    path = write_jsonl({"chosen": f"good {row}", "rejected": f"bad {row}"} for row in range(20))
    assert "preference data" in cli("init", path, *arguments, code=2).err


def test_corpus_records_select_text_source(cli):
    cli("init", write_jsonl(CORPUS_ROWS))
    assert load_test_config().data.train.type == "text"


def test_corpus_records_are_not_read_as_conversations(cli):
    write_model()
    assert "tokens of text in 20 documents" in cli("init", write_jsonl(CORPUS_ROWS), "--model=tiny").out


def test_chat_recipe_never_guesses_columns():
    write_model()
    column_names = strategies.sampled_from(["id", "text", "url", "chosen", "rejected", "query", "passage", "tokens"])

    @settings(max_examples=12, derandomize=True, deadline=None)
    @given(strategies.lists(column_names, min_size=2, max_size=3, unique=True))
    def assert_layout_is_rejected(names):
        path = Path(write_jsonl([dict.fromkeys(names, "some words")]))
        with pytest.raises(InputError, match="prompt=COLUMN"):
            ChatRecipe().build_config(InitRequest(path, "run", model="tiny"))

    assert_layout_is_rejected()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.txt", '{"text": "some words"}\n'),
        ("train.txt", "__label__good some words\n"),
        ("train.txt", "good\tsome words\n"),
        ("train.txt", "1 0.5 0.25\n"),
        ("train.arff", "@attribute size numeric\n"),
    ],
)
def test_structured_text_file_needs_explicit_task(cli, name, text):
    Path(name).write_text(text * 20)
    cli("init", name, code=2)
    cli("init", name, "--task=language_model")
    assert load_test_config().data.train.type == "text"


def test_directory_with_one_binary_file_is_not_text():
    Path("data").mkdir()
    Path("data/a.txt").write_text("some words")
    assert TextRecipe().match_data(InitRequest(Path("data"), "run")) == Match.FORMAT
    Path("data/b").write_bytes(b"\0\1")
    assert TextRecipe().match_data(InitRequest(Path("data"), "run")) == Match.NONE
