"""Detection of layouts that the table recipe does not support: preferences, text pairs, token labels and splits."""

import re
from collections.abc import Collection

from trainer_cli.config.yaml_io import dump_yaml
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.data.tables.column import Column
from trainer_cli.data.tables.column_names import split_name_into_words
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.errors import InputError

_QUERY_WORDS = {"query", "question", "anchor", "premise", "claim"}
_PASSAGE_WORDS = {"passage", "document", "doc", "context", "paragraph", "positive", "hypothesis", "evidence"}
_SAMPLE_ROWS = 500
_MAX_SPLIT_COUNT = 4
_MIN_ALIGNED_FRACTION = 0.9
_MIN_DISTINCT_LENGTHS = 3


def check_no_text_pairs(profile: TableProfile, names: Collection[str]) -> None:
    """Raise InputError if the columns `names`, which are neither targets nor configured, include a pair of texts."""
    text_names = {" ".join(split_name_into_words(name)): name for name in names if profile.has_sentences(name)}
    pairs = [
        ({"chosen"}, {"rejected"}, "preference pairs, which --task dpo trains on without --target"),
        (_QUERY_WORDS, _PASSAGE_WORDS, "pairs of texts, which --task reranking or --task embedding compares"),
    ]
    for first_words, second_words, description in pairs:
        first_column, second_column = (
            next((name for words, name in text_names.items() if words.removesuffix(" text") in candidates), None)
            for candidates in (first_words, second_words)
        )
        if first_column and second_column:
            raise InputError(
                f"{profile.table.name}: the columns '{first_column}' and '{second_column}' are {description}. To "
                f"encode each as a separate feature, specify 'columns.{first_column}={{kind: text}}' "
                f"'columns.{second_column}={{kind: text}}'."
            )


def check_no_token_labels(profile: TableProfile, target_name: str) -> None:
    """Raise InputError if the target has as many items in each row as another column, and that number varies."""
    table = profile.table
    if profile.is_numeric(target_name):
        return
    target_length = _build_length_sql(table, target_name)
    sample = f"(FROM cells LIMIT {_SAMPLE_ROWS})"
    if table.query_row(f"SELECT count(DISTINCT {target_length}) FROM {sample}")[0] < _MIN_DISTINCT_LENGTHS:
        return
    for name in table.column_names:
        if name == target_name or not profile.has_sentences(name):
            continue
        alignment_condition = f"{_build_length_sql(table, name)} = {target_length}"
        aligned_fraction = table.query_row(f"SELECT avg(({alignment_condition})::INT) FROM {sample}")[0] or 0
        if aligned_fraction >= _MIN_ALIGNED_FRACTION:
            raise InputError(
                f"{table.name}: the target '{target_name}' has one label for each token of '{name}'. For token "
                f"classification, specify 'tokens={name}'. To predict each row's set of labels, specify "
                "label_separator."
            )


def _build_length_sql(table: RawTable, name: str) -> str:
    """Return an expression for the number of items in a list, or of words in a string."""
    value_sql = f"{table.get_sql_name(name)}::VARCHAR"
    return rf"coalesce(len(TRY_CAST({value_sql} AS VARCHAR[])), len(regexp_extract_all({value_sql}, '\S+')))"


def check_no_split_column(column: Column) -> None:
    """Raise InputError if the values of `column` assign the rows to splits, such as `train` and `test`."""
    values = sorted(set(filter(None, column.read_categories()[0])))
    if len(values) > _MAX_SPLIT_COUNT:
        return
    splits = {parse_split_name(re.sub("public|private", "", value)) for value in values}
    if "train" in splits and len(splits) > 1 and None not in splits:
        raise InputError(
            f"{column.location} assigns the rows to the splits {', '.join(values)}, but all rows would be trained on. "
            "Save each split as a file, for data.train, data.val and data.test. To train on all rows, set the source's "
            f"`columns: {dump_yaml({column.name: 'ignore'}, inline=True)}`."
        )
