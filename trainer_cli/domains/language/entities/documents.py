"""A text with its entities, built from tagged tokens or from character spans."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeGuard

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import format_count, log

OUTSIDE_TAG = "O"
_PREFIX_TAG_PATTERN = re.compile(r"([BIESLUM])(?:[-_](\S.*))?")
_SUFFIX_TAG_PATTERN = re.compile(r"(.*\S)[-_]([BIESLUM])")
TAG_PATTERN = re.compile(f"{OUTSIDE_TAG}|{_PREFIX_TAG_PATTERN.pattern}|{_SUFFIX_TAG_PATTERN.pattern}")
TagScheme = Literal["iob", "suffix", "io", "word"]

_UNTYPED_LABEL = "ENTITY"  # The label of a tag that is only a prefix.
_SPAN_KEY_NAMES = {
    "start": ("start", "start_offset", "start_char", "begin"),
    "end": ("end", "end_offset", "end_char"),
    "label": ("label", "labels", "type", "entity_group", "entity", "tag"),
}


class Span(NamedTuple):
    """An entity. `start` and `end` count code points, and `end` is exclusive."""

    start: int
    end: int
    label: str


@dataclass
class Document:
    """A sentence or a longer text. Its `spans` are sorted and disjoint."""

    text: str
    location: str  # The file and the row or line, for messages.
    spans: list[Span] = field(default_factory=list)
    token_offsets: list[tuple[int, int]] | None = None  # Set if the data is a list of tokens, which `text` joins.
    columns: dict[str, str] = field(default_factory=dict)  # The raw values of the table columns that are kept.
    group: str | None = None  # Equal for the sentences of one CoNLL document.


class AnnotationError(InputError):
    """A row's tokens, tags or spans are invalid. The reader adds the row's location to the message."""


def join_tokens(tokens: Sequence[str], location: str) -> Document:
    """Return a document without entities, whose text is `tokens` with a space between each two."""
    starts = itertools.accumulate((len(token) + 1 for token in tokens), initial=0)
    offsets = [(start, start + len(token)) for start, token in zip(starts, tokens, strict=False)]
    return Document(" ".join(tokens), location, token_offsets=offsets)


@dataclass
class AnnotationParser:
    """Converts tags and spans to entities. Its methods raise `AnnotationError`, and count what `log_notes` reports."""

    scheme: TagScheme = "iob"
    tag_names: Sequence[str] | None = None
    ignored_labels: Sequence[str] = ()
    skipped_locations: list[str] = field(default_factory=list)  # Of the rows without an accepted annotation.
    unused_result_types: set[str] = field(default_factory=set)  # Of Label Studio.
    _labels_by_key: dict[str, str] = field(default_factory=dict)
    _opening_prefixes: Counter[str] = field(default_factory=Counter)
    _trimmed_locations: list[str] = field(default_factory=list)
    _unused_keys: set[str] = field(default_factory=set)

    def parse_tagged_tokens(self, tokens: Sequence[str], tags: Sequence[Any], location: str) -> Document:
        """Return the document of `tokens`. Its entities are those that conlleval and seqeval find in `tags`."""
        if len(tokens) != len(tags):
            raise AnnotationError(f"it has {format_count(len(tokens), 'token')} but {format_count(len(tags), 'tag')}.")
        document = join_tokens(tokens, location)
        spans: list[Span] = []
        open_label = None
        for (start, end), tag in zip(document.token_offsets or (), tags, strict=True):
            prefix, label = self.parse_tag(tag)
            if label is not None and label == open_label and prefix not in "BSU":
                spans[-1] = spans[-1]._replace(end=end)
            elif label is not None:
                spans.append(Span(start, end, label))
                self._opening_prefixes[prefix] += 1
            open_label = None if prefix in "ELSU" else label
        document.spans = [span for span in spans if span.label not in self.ignored_labels]
        return document

    def parse_tag(self, tag: Any) -> tuple[str, str | None]:
        """Return the prefix of `tag`, and its label, which is None outside entities."""
        if type(tag) is int or (isinstance(tag, str) and re.fullmatch(r"[0-9]{1,9}", tag)):
            if not 0 <= int(tag) < len(self.tag_names or ()):
                raise AnnotationError(
                    f"the tag {tag} is an index, but tag_names={self.tag_names} has no such entry. List the tags in "
                    "the order of their indices, as in `tag_names: [O, B-PER, I-PER]`."
                )
            tag = (self.tag_names or ())[int(tag)]
        if not (isinstance(tag, str) and tag.strip()):
            raise AnnotationError(f"a tag must be a non-empty string or an index; got {tag!r:.80}.")
        tag = tag.strip()
        if tag == OUTSIDE_TAG:
            return tag, None
        if self.scheme == "word":  # Morphological tags may differ only in letter case.
            return "S", tag
        if self.scheme == "io":
            return "I", self._register_label(tag)
        suffix_match = _SUFFIX_TAG_PATTERN.fullmatch(tag)
        if self.scheme == "suffix":
            if not suffix_match:
                raise AnnotationError(f"scheme=suffix requires O or a tag such as PER-B; got {tag!r:.80}.")
            return suffix_match[2], self._register_label(suffix_match[1])
        if match := _PREFIX_TAG_PATTERN.fullmatch(tag):
            return match[1], self._register_label(match[2] or _UNTYPED_LABEL)
        if suffix_match:
            raise AnnotationError(
                f"the tag {tag!r:.80} has no prefix such as B- or I-. If its last letter has that role, "
                "set `scheme: suffix`. If it is part of the label, set `scheme: io`."
            )
        raise AnnotationError(
            f"the tag {tag!r:.80} is neither O nor has a prefix such as B- or I-. For tags without prefixes, set "
            "`scheme: io` if equal adjacent tags form one entity, or `scheme: word` if each word has its own."
        )

    def parse_spans(self, text: str, raw_spans: Sequence[Any], location: str) -> Document:
        """Return the document of `text`. Each of `raw_spans` is `[start, end, label]`, or a mapping of those."""
        parsed_spans = (self._parse_span(text, raw_span) for raw_span in raw_spans)
        spans = {span for span in parsed_spans if span.label not in self.ignored_labels}
        trimmed_spans = {_trim_span(text, span) for span in spans}
        if trimmed_spans != spans:
            self._trimmed_locations.append(location)
        sorted_spans = sorted(trimmed_spans)
        for first_span, second_span in itertools.pairwise(sorted_spans):
            if second_span.start < first_span.end:
                hint = (
                    f", or set `ignore_labels: [{second_span.label}]`" if first_span.label != second_span.label else ""
                )
                raise AnnotationError(
                    f"the spans {format_span(text, first_span)} and {format_span(text, second_span)} overlap. "
                    f"Remove one of them{hint}."
                )
        return Document(text, location, sorted_spans)

    def _parse_span(self, text: str, raw_span: Any) -> Span:
        values = raw_span
        expected_text = None
        if isinstance(raw_span, Mapping):
            fields = {key: value for key, value in raw_span.items() if value is not None}
            keys = [next((name for name in names if name in fields), None) for names in _SPAN_KEY_NAMES.values()]
            values = [fields.get(key) for key in keys]
            expected_text = fields.get("text")
            self._unused_keys |= fields.keys() - {*keys, "text"}
        start, end, label = values if isinstance(values, list | tuple) and len(values) == 3 else (None, None, None)
        if isinstance(label, list) and len(label) == 1:
            label = label[0]
        if not (_is_integer(start) and _is_integer(end) and isinstance(label, str) and label.strip()):
            raise AnnotationError(
                f"a span must have an integer start and end, and one label that is a string; got {raw_span!r:.120}."
            )
        span = Span(int(start), int(end), self._register_label(label.strip()))
        if not (0 <= span.start < span.end <= len(text) and text[span.start : span.end].strip()):
            raise AnnotationError(
                f"the span {format_span(text, span)} is blank, or outside the {len(text):,} characters of the text."
            )
        if expected_text not in (None, text[span.start : span.end]):
            raise AnnotationError(f"the span {format_span(text, span)} has text={expected_text!r:.80}.")
        return span

    def _register_label(self, label: str) -> str:
        """Return `label` in NFC. Raise `AnnotationError` if an earlier label differs only in case, width or spacing."""
        if label in self.ignored_labels:
            return label
        label = unicodedata.normalize("NFC", label)
        first_label = self._labels_by_key.setdefault(normalize_name(unicodedata.normalize("NFKC", label)), label)
        if label != first_label:
            raise AnnotationError(f"the label {label!r:.80} is also spelled {first_label!r:.80}. Use one spelling.")
        return label

    def log_notes(self, name: str) -> None:
        """Log what was adjusted or left unused in the data `name`."""
        if self._unused_keys:
            log.info(f"{name}: unused keys of spans: {format_truncated_list(sorted(map(str, self._unused_keys)))}.")
        if self.unused_result_types:
            log.info(f"{name}: unused types of results: {format_truncated_list(sorted(self.unused_result_types))}.")
        if self.skipped_locations:
            log.warning(
                f"Skipped {format_count(len(self.skipped_locations), 'row')} without an accepted annotation "
                f"(rejected, ignored, cancelled or not annotated), first {self.skipped_locations[0]}."
            )
        if self._trimmed_locations:
            log.warning(
                f"Removed the whitespace at the ends of spans in "
                f"{format_count(len(self._trimmed_locations), 'row')}, first in {self._trimmed_locations[0]}."
            )
        if 0 < self._opening_prefixes["I"] < self._opening_prefixes["B"]:  # In IOB1, most entities start with I-.
            log.warning(
                f"{name} has {format_count(self._opening_prefixes['I'], 'I- tag')} with no preceding tag of "
                "the same label. Each starts an entity, as in seqeval."
            )


def _is_integer(value: object) -> TypeGuard[float]:
    return type(value) is int or (type(value) is float and value.is_integer())


def _trim_span(text: str, span: Span) -> Span:
    content = text[span.start : span.end]
    return Span(span.end - len(content.lstrip()), span.start + len(content.rstrip()), span.label)


def format_span(text: str, span: Span) -> str:
    """Return the offsets, the label and the text of `span`, for a message."""
    return f"[{span.start}, {span.end}, {span.label!r}] ({text[max(0, span.start) : span.end][:60]!r})"
