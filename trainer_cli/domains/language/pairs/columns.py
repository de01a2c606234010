"""Finding the columns of a table of pairs by their names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.errors import InputError, format_suggestion, format_truncated_list

# The conventional names of each role, in order of precedence, as `simplify_name` returns them.
QUERY_NAMES = ("query", "question", "searchquery", "searchterm")
POSITIVE_NAMES = ("positive", "positives", "pos")
PASSAGE_NAMES = ("passage", "document", "doc", "context", "paragraph", "passages", "documents", "docs")
SYMMETRIC_NAMES = (("sentence1", "sentence2"), ("question1", "question2"), ("text1", "text2"), ("texta", "textb"))
AMBIGUOUS_SCORE_NAMES = ("label", "labels", "target")  # These may be classes, which have no order.
_ANCHOR_NAMES = ("anchor", *QUERY_NAMES, *(first for first, _ in SYMMETRIC_NAMES))
_SECOND_TEXT_NAMES = (*POSITIVE_NAMES, "passage", "answer", *PASSAGE_NAMES, *(second for _, second in SYMMETRIC_NAMES))
_ORDERED_SCORE_NAMES = ("score", "similarity", "similarityscore", "relevance", "relevant", "isrelevant", "isduplicate")
SCORE_NAMES = (*_ORDERED_SCORE_NAMES, *AMBIGUOUS_SCORE_NAMES, "scores")
_NEGATIVE_PATTERN = re.compile(r"(hard)?(negatives?|neg)\d*")


@dataclass(frozen=True)
class PairColumns:
    """The column of each role. As a source's options, None and an empty list mean that it is to be detected."""

    anchor: str | None = None
    positive: str | None = None
    negatives: list[str] = field(default_factory=list)
    score: str | None = None

    @property
    def has_query(self) -> bool:
        """Whether the anchor's name is that of a query, so that the two texts have different roles."""
        return simplify_name(self.anchor or "") in QUERY_NAMES

    def list_names(self) -> list[str]:
        return [name for name in (self.anchor, self.positive, *self.negatives, self.score) if name]


def simplify_name(name: str) -> str:
    """Return `name` in lower case, without separators and without a suffix such as that of `query_text`."""
    return re.sub(r"[\W_]+text$|[\W_]+", "", normalize_name(name))


def detect_pair_columns(column_names: Sequence[str], options: PairColumns, ignored_names: Iterable[str]) -> PairColumns:
    """Return `options`, completed by the other columns that have conventional names. A role may remain None."""
    excluded_names = set(map(normalize_name, (*options.list_names(), *ignored_names)))
    names = {simplify_name(name): name for name in column_names if normalize_name(name) not in excluded_names}

    def find_column(conventional_names: Iterable[str]) -> str | None:
        return next((names[name] for name in conventional_names if name in names), None)

    negatives = [name for key, name in names.items() if _NEGATIVE_PATTERN.fullmatch(key)]
    if negatives:  # `scores` then lists the similarities by which the negatives were mined.
        names.pop("scores", None)
    return PairColumns(
        options.anchor or find_column(_ANCHOR_NAMES),
        options.positive or find_column(_SECOND_TEXT_NAMES),
        options.negatives or ([] if options.score else negatives),
        options.score or (None if options.negatives else find_column(SCORE_NAMES)),
    )


def validate_pair_columns(columns: PairColumns, column_names: Sequence[str], table_name: str) -> None:
    """Raise `InputError` unless `columns` are distinct columns of the table that form pairs, triplets or scores."""
    if not (columns.anchor and columns.positive):
        raise InputError(
            f"{table_name} has the columns {format_truncated_list(column_names, 20)}. Name the two texts of a pair in "
            "the source's `anchor` and `positive`, or for `init`, as anchor=COLUMN positive=COLUMN."
        )
    names = [normalize_name(name) for name in columns.list_names()]
    for name in columns.list_names():
        if normalize_name(name) not in map(normalize_name, column_names):
            raise InputError(f"{table_name} has no column '{name}'. {format_suggestion(name, column_names)}")
        if names.count(normalize_name(name)) > 1:
            raise InputError(f"The source's `anchor`, `positive`, `negative` and `score` name '{name}' twice.")
    if columns.negatives and columns.score:
        raise InputError(
            f"{table_name} has negatives ('{columns.negatives[0]}') and scores ('{columns.score}'), but a pair can "
            f"have only one of them. Set either `negative: {columns.negatives[0]}` or `score: {columns.score}`."
        )
