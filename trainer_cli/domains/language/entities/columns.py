"""The roles of a table's columns in token classification."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from trainer_cli.domains.language.pairs.columns import simplify_name

# In the order of precedence, and as `simplify_name` returns them.
TOKEN_NAMES = ("tokens", "words", "token", "word")
TAG_NAMES = ("nertags", "tags", "nertag", "ner", "tag", "labels", "label")
TEXT_NAMES = ("text", "sentence", "content", "document", "data")
_SPAN_NAMES = ("spans", "entities", "ents", "annotations", "labels", "label")
_SENTENCE_NAMES = ("sentence", "sentenceid", "sentenceidx", "sentid")

ARRAY_COLUMN = "json"  # The only column of a JSON file whose records are arrays, as spaCy's examples are.
NER_ANNOTATOR_COLUMNS = {"classes", "annotations"}  # That tool's export is one object, with a list of such examples.


@dataclass(frozen=True)
class EntityColumns:
    """Either `text` with `spans`, or `tokens` with `tags`. With `sentence`, each row has one token and its tag."""

    text: str | None = None
    spans: str | None = None
    tokens: str | None = None
    tags: str | None = None
    sentence: str | None = None

    def to_options(self) -> dict[str, str]:
        """Return the column names by role, excluding unset roles."""
        return {role: name for role, name in asdict(self).items() if name}


def detect_columns(
    column_names: Sequence[str], configured_columns: EntityColumns, is_labelled: bool
) -> EntityColumns | None:
    """Return the columns to read, or None if there are none. A configured name that the table has takes precedence."""
    if set(column_names) in ({ARRAY_COLUMN}, NER_ANNOTATOR_COLUMNS):
        return EntityColumns(text=ARRAY_COLUMN, spans=ARRAY_COLUMN if is_labelled else None)
    names = {simplify_name(name): name for name in column_names}

    def find_column(configured_name: str | None, conventional_names: Sequence[str]) -> str | None:
        if configured_name and configured_name in column_names:
            return configured_name
        candidates = [simplify_name(configured_name)] if configured_name else []
        if not (candidates and is_labelled):  # Another column of annotations would have other labels.
            candidates += conventional_names
        return next((names[name] for name in candidates if name in names), None)

    text = find_column(configured_columns.text, TEXT_NAMES)
    spans = find_column(configured_columns.spans, _SPAN_NAMES)
    tokens = find_column(configured_columns.tokens, TOKEN_NAMES)
    tags = find_column(configured_columns.tags, TAG_NAMES)
    has_row_per_token = configured_columns.sentence or simplify_name(tokens or "") in ("token", "word")
    sentence = find_column(configured_columns.sentence, _SENTENCE_NAMES) if tokens and has_row_per_token else None
    if not is_labelled:
        # Beside a column of tokens, a column such as `document` or `sentence` usually has identifiers.
        has_text = text and (text == configured_columns.text or simplify_name(text) in ("text", "content"))
        if tokens and (sentence or not has_text):
            return EntityColumns(tokens=tokens, sentence=sentence)
        text = text or (column_names[0] if len(column_names) == 1 else None)
        return EntityColumns(text=text) if text else None
    has_spans = text and spans and (configured_columns.spans or not (tokens and tags))
    if has_spans:
        return EntityColumns(text=text, spans=spans)
    return EntityColumns(tokens=tokens, tags=tags, sentence=sentence) if tokens and tags else None
