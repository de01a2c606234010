"""The text and the spans of a row, which Label Studio and spaCy nest, and which Prodigy may mark as rejected."""

from collections.abc import Mapping
from typing import Any

from trainer_cli.domains.language.entities.columns import ARRAY_COLUMN, TEXT_NAMES, EntityColumns
from trainer_cli.domains.language.entities.documents import AnnotationError, AnnotationParser, Document
from trainer_cli.domains.language.list_cells import parse_json_cell, parse_list_cell

ANSWER_COLUMN = "answer"  # Prodigy's column for the annotator's decision.
_UNACCEPTED_ANSWERS = ("reject", "ignore")


def read_text(row: Mapping[str, str], columns: EntityColumns) -> str:
    """Return the text of `row`. Raise `AnnotationError` if it is a Label Studio task without exactly one text."""
    cell = row[str(columns.text)]
    if columns.text == ARRAY_COLUMN and (example := parse_spacy_example(cell)):
        return example[0]
    is_task = columns.text == "data" and columns.spans in (None, "annotations")
    if not (is_task and isinstance(data := parse_json_cell(cell), dict)):
        return cell
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    keys = [key for key in TEXT_NAMES if key in texts] or list(texts)
    if len(keys) != 1:
        raise AnnotationError(
            f"'data' must have one text; got {cell!r:.80}. "
            "Export the project as JSON-MIN, and set `text` to the column of texts."
        )
    return texts[keys[0]]


def parse_span_row(
    row: Mapping[str, str], columns: EntityColumns, parser: AnnotationParser, location: str
) -> Document | None:
    """Return the document of `row`, or None if it has no accepted annotation. Raise `AnnotationError` if invalid."""
    cell = row[str(columns.spans)]
    if row.get(ANSWER_COLUMN) in _UNACCEPTED_ANSWERS or (columns.spans == ARRAY_COLUMN and not cell):
        return None
    if columns.spans == ARRAY_COLUMN and (example := parse_spacy_example(cell)):
        return parser.parse_spans(*example, location)
    values = parse_list_cell(cell)
    if values is None:
        raise AnnotationError(f"'{columns.spans}' must be a list of spans; got {cell!r:.80}.")
    text = read_text(row, columns)
    is_task = text != row[str(columns.text)]
    if not (is_task and all(isinstance(value, dict) and isinstance(value.get("result"), list) for value in values)):
        return parser.parse_spans(text, values, location)
    documents = [
        parser.parse_spans(text, _select_spans(annotation["result"], parser), location)
        for annotation in values
        if not annotation.get("was_cancelled")
    ]
    if any(document.spans != documents[0].spans for document in documents):
        raise AnnotationError(f"its {len(documents)} annotations have different spans. Keep one of them.")
    return documents[0] if documents else None


def parse_spacy_example(cell: str) -> tuple[str, list[Any]] | None:
    """Return the text and the spans of `[text, {"entities": spans}]`, or None if `cell` has another structure."""
    match parse_json_cell(cell):
        case [str(text), {"entities": list(spans)}]:
            return text, spans
    return None


def _select_spans(results: list[Any], parser: AnnotationParser) -> list[Any]:
    """Return the spans among the `results` of a Label Studio annotation, which may also be relations or choices."""
    spans = []
    for result in results:
        match result:
            case {"value": {"start": _, "labels": _} as span}:
                spans.append(span)
            case {"type": str(result_type)} if not result_type.endswith("labels"):
                parser.unused_result_types.add(result_type)
            case _:
                raise AnnotationError(f"a result must have a `value` with start, end and labels; got {result!r:.120}.")
    return spans
