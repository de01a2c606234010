"""Parsing of a cell that lists labels."""

import re
from collections.abc import Sequence

from trainer_cli.data.tables.layout import normalize_name

_LIST_PATTERN = re.compile(r"""\[([^][]*|\s*['"].*)\]|\{([^{}:]*)\}|\((['"].*)?\)|set\(\)""", re.DOTALL)
_LIST_ITEM_PATTERN = re.compile(r"""'((?:\\.|[^'\\])*)'(?![^,\s])|"((?:\\.|[^"\\])*)"(?![^,\s])|([^,\s][^,]*)""")


def split_labels(text: str, separator: str) -> list[str]:
    """Split a cell into labels. A list from Parquet, JSON, Python, NumPy or PostgreSQL ignores `separator`."""
    list_match = _LIST_PATTERN.fullmatch(text.strip())
    if list_match:
        items = _LIST_ITEM_PATTERN.findall("".join(list_match.groups("")))
        labels = [re.sub(r"\\(['\"])", r"\1", "".join(groups).strip()) for groups in items]
    else:
        labels = [re.sub(r"^\[([^][]*)\]$", r"\1", item.strip()) for item in text.split(separator)]
    return [label for label in labels if normalize_name(label) not in ("", "n/a", "#n/a", "nan", "null")]


def find_list_lengths(values: Sequence[str]) -> set[int]:
    """Return the lengths of the lists in `values`, or an empty set unless each value is a list or blank."""
    texts = [text for value in values if (text := value.strip())]
    return {len(split_labels(text, ",")) for text in texts} if all(map(_LIST_PATTERN.fullmatch, texts)) else set()
