"""Rows of question-answering data sets that are not a prompt and one response."""

from contextlib import closing
from pathlib import Path

import pytest
from tiny_language import write_jsonl

from trainer_cli.data.tables.layout import ReadOptions
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.language.chat.conversations import read_conversations, resolve_chat_columns
from trainer_cli.errors import InputError


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"answer": ["Paris", "in Paris"]}, "is the list"),
        ({"answer": 1, "choices": ["Rome", "Paris"]}, "would not see"),
    ],
)
def test_alternative_answers_raise_error(fields, message):
    path = Path(write_jsonl([{"question": "Where?", **fields}], "rows.jsonl"))
    with closing(RawTable("rows", nested=True)) as table:
        table.read_files([path], ReadOptions())
        with pytest.raises(InputError, match=message):
            read_conversations(table, resolve_chat_columns(table, "question", "answer"))
