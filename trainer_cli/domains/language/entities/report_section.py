"""The report's metrics for each label, and its texts with the annotated and the predicted entities in colour."""

import html
import logging
from collections.abc import Sequence

from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.domains.language.entities.documents import Document, Span
from trainer_cli.domains.language.entities.prediction import EntityPredictor
from trainer_cli.domains.language.entities.rows import WindowRows
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.domains.language.entities.task import TASK_NAME
from trainer_cli.errors import InputError
from trainer_cli.inference.held_out import build_split_loaders
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.reports.page import render_table
from trainer_cli.reports.runs import RunData
from trainer_cli.reports.sections import ReportContent, ReportContext
from trainer_cli.utils.log import log, set_terminal_log_level
from trainer_cli.utils.terminal_format import format_cell

_MAX_PREDICTED_WINDOWS = 256
_MAX_DISPLAYED_DOCUMENTS = 12
_MAX_DISPLAYED_CHARACTERS = 600
_GOLDEN_ANGLE = 137.5  # Hues that are this many degrees apart stay distinct for any number of labels.


def build_entity_section(run: RunData, context: ReportContext) -> ReportContent | None:
    """Return the table of labels and the texts with the most errors, for a run of a token classifier."""
    records = run.final_metrics.get("classes")
    if run.record.config["task"]["type"] != TASK_NAME or not records:
        return None
    table = render_table(list(records[0]), [list(map(format_cell, record.values())) for record in records])
    figures = [_render_figure(f"{run.name} on {run.final_split}", table)]
    try:
        with set_terminal_log_level(logging.ERROR):
            figures += _render_worst_documents(context.load_model(), run.final_split, context.title_prefix)
    except InputError as error:
        log.info(f"The report shows no texts for {run.name}. {error}")
    return ReportContent(charts={"Entities": figures})


def _render_worst_documents(model: LoadedModel, split: str, title_prefix: str) -> list[str]:
    """Return figures of the documents with the most errors, among the first ones of `split`."""
    loader = next(iter(build_split_loaders(model, split).values()))
    assert isinstance(loader, IndexedLoader) and isinstance(loader.source, WindowRows)
    rows = loader.source.select_documents(loader.get_row_indices()[:_MAX_PREDICTED_WINDOWS])
    predictions = [
        [Span(entity["start"], entity["end"], entity["label"]) for entity in entities]
        for entities in EntityPredictor(model).predict_entities(rows)
    ]
    results = sorted(
        zip(rows.documents, predictions, strict=True),
        key=lambda result: (-len(set(result[0].spans) ^ set(result[1])), -len(result[1])),
    )
    labels = TagSet.from_spec(model.model_context.data.spec).labels
    return [
        _render_figure(title_prefix + document.location, _render_comparison(document, predicted_spans, labels))
        for document, predicted_spans in results[:_MAX_DISPLAYED_DOCUMENTS]
    ]


def _render_figure(caption: str, markup: str) -> str:
    return f"<figure><figcaption><small>{html.escape(caption)}</small></figcaption>{markup}</figure>"


def _render_comparison(document: Document, predicted_spans: list[Span], labels: Sequence[str]) -> str:
    """Return the text twice. A long one is shortened to an excerpt around its first error."""
    first_error = min((span.start for span in set(document.spans) ^ set(predicted_spans)), default=0)
    start = max(0, min(first_error - _MAX_DISPLAYED_CHARACTERS // 4, len(document.text) - _MAX_DISPLAYED_CHARACTERS))
    excerpt = range(start, min(start + _MAX_DISPLAYED_CHARACTERS, len(document.text)))
    return "".join(
        f"<p><b>{title}:</b> {_render_excerpt(document.text, spans, excerpt, labels)}</p>"
        for title, spans in (("Annotated", document.spans), ("Predicted", predicted_spans))
    )


def _render_excerpt(text: str, spans: list[Span], excerpt: range, labels: Sequence[str]) -> str:
    fragments = ["…"] if excerpt.start else []
    offset = excerpt.start
    for span in spans:
        if span.end > excerpt.start and span.start < excerpt.stop:
            hue = labels.index(span.label) * _GOLDEN_ANGLE % 360
            content = html.escape(text[max(offset, span.start) : min(span.end, excerpt.stop)])
            label = f"<small><b>{html.escape(span.label)}</b></small>"
            fragments.append(html.escape(text[offset : span.start]))
            fragments.append(f'<mark style="background: hsl({hue:g} 80% 85%)">{content} {label}</mark>')
            offset = span.end
    return "".join([*fragments, html.escape(text[offset : excerpt.stop]), "…" * (excerpt.stop < len(text))])
