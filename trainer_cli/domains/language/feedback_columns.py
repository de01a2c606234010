"""Detection of an unused column of feedback, whose negative examples would be trained on as positive ones."""

import re
from collections.abc import Iterable

from trainer_cli.data.tables.column_names import split_name_into_words
from trainer_cli.data.tables.raw_table import RawTable

_FEEDBACK_NAME = re.compile(
    r"((is|was|user|human) )?(feedback|rating|vote|thumbs( up)?|liked?|good|correct(ness)?|helpful|approved|accepted"
    r"|relevant|positive|preferred|desirable|clicked)"
)
_SIMILARITY_NAME = re.compile(r"((is|was|user|human) )?(related|match(es)?|similar|duplicate|paraphrase)")
# The columns of a search log, in which 0 means no interaction, and those of relevance judgments, on any scale.
_INTERACTION_NAME = re.compile(
    r"((is|was|has|user|n|num|total) )?(click(s|ed)?|ctr|purchased?|purchases|converted|conversions?|selected)"
    r"( (count|rate|flag))?"
)
_JUDGMENT_NAME = re.compile(
    r"((is|user|human|expert|llm|gold) )?(relevance|relevancy|rel|qrel|grade|rating|judge?ment|esci)"
    r"( (score|label|grade|level|rating|judge?ment))?"
)
_TRUE_FLAGS = {"true", "yes", "1", "1.0"}
_NEGATIVE_FLAGS = {"false", "no", "0", "0.0", "-1", "-1.0", "down", "negative"}
_NEGATIVE_FEEDBACK = re.compile(
    r"thumbs?.?down|👎|bad|disliked?|downvoted?|incorrect|wrong|rejected|irrelevant|not.?(relevant|helpful)|unhelpful"
)
_MAX_FEEDBACK_COUNT = 3  # A positive, a negative, and a neutral one.


def find_negative_feedback(
    table: RawTable, unused_names: Iterable[str], has_pairs: bool = False
) -> tuple[str, str] | None:
    """Return the name of such a column among `unused_names`, and its negative value.

    `has_pairs` is whether the rows are matching texts. For those, `duplicate: false`, `clicks: 0` and the lowest of
    several relevance grades are also negative feedback.
    """
    for name in unused_names:
        if has_pairs and (value := _find_lowest_relevance(table, name)):
            return name, value
        cell = _build_cell_sql(table, name)
        query = f"SELECT DISTINCT left({cell}, 40) FROM cells WHERE {cell} <> '' LIMIT {_MAX_FEEDBACK_COUNT + 1}"
        values = sorted(value for (value,) in table.connection.execute(query).fetchall())
        if not 1 < len(values) <= _MAX_FEEDBACK_COUNT:
            continue
        words = " ".join(split_name_into_words(name))
        negative_flags: set[str] = set()
        if _FEEDBACK_NAME.fullmatch(words) or (has_pairs and _SIMILARITY_NAME.fullmatch(words)):
            negative_flags = _NEGATIVE_FLAGS
        elif _NEGATIVE_FEEDBACK.fullmatch(re.sub("^(is|was) ", "", words)):
            negative_flags = _TRUE_FLAGS
        for value in values:
            if _NEGATIVE_FEEDBACK.fullmatch(value) or value in negative_flags:
                return name, value
    return None


def is_relevance_name(name: str) -> bool:
    """Return whether `name` is that of a column of clicks or of relevance judgments."""
    words = " ".join(split_name_into_words(name))
    return bool(_INTERACTION_NAME.fullmatch(words) or _JUDGMENT_NAME.fullmatch(words))


def _find_lowest_relevance(table: RawTable, name: str) -> str | None:
    """Return the value that marks irrelevant pairs if `name` is a column of clicks or judgments that has one."""
    if not is_relevance_name(name):
        return None
    cell = _build_cell_sql(table, name)
    is_negative = f"list_contains(?, {cell}) OR try_cast({cell} AS DOUBLE) = 0 OR regexp_full_match({cell}, ?)"
    query = (
        f"SELECT left({cell}, 40), coalesce({is_negative}, false) AS is_negative FROM cells WHERE {cell} <> '' "
        f"GROUP BY {cell} ORDER BY is_negative DESC, try_cast({cell} AS DOUBLE), {cell} LIMIT 2"
    )
    rows = table.connection.execute(query, [sorted(_NEGATIVE_FLAGS), _NEGATIVE_FEEDBACK.pattern]).fetchall()
    is_judgment = _JUDGMENT_NAME.fullmatch(" ".join(split_name_into_words(name)))
    return rows[0][0] if len(rows) > 1 and (is_judgment or rows[0][1]) else None


def _build_cell_sql(table: RawTable, name: str) -> str:
    return f"lower(trim({table.get_sql_name(name)}::VARCHAR))"
