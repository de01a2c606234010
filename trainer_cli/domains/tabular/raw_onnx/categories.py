"""Lookup of category codes inside an ONNX graph, ignoring letter case and spacing."""

import re
import unicodedata
from collections import defaultdict

from trainer_cli.data.tables.column import BLANK_CATEGORIES
from trainer_cli.data.tables.layout import INVISIBLE_CHARACTERS
from trainer_cli.domains.tabular.encoders.categories import CategoryEncoder
from trainer_cli.domains.tabular.raw_onnx.node_builder import NodeBuilder

_WHITESPACE = r"[\s\v\x{1c}-\x{1f}\x{85}\p{Z}]"  # The characters that Python's `str.split` treats as whitespace.
_PADDING = f"(?:{_WHITESPACE}|[{INVISIBLE_CHARACTERS}])*"
_CATEGORIES_PER_PATTERN = 512  # A much larger regular expression would exceed a runtime's size limit.


def build_category_codes(builder: NodeBuilder, strings: str, encoder: CategoryEncoder) -> str:
    """Add nodes that compute `encoder`'s int64 codes for the tensor `strings`, and return the result's name."""
    patterns_by_code: dict[int, list[str]] = defaultdict(list)
    for category, code in encoder.build_code_map().items():
        variants = BLANK_CATEGORIES if category == "" else [category]
        patterns_by_code[code] += [_build_category_pattern(variant) for variant in variants]

    def build_pattern(codes: list[int]) -> str:
        alternatives = "|".join(pattern for code in codes for pattern in patterns_by_code[code])
        return f"(?i){_PADDING}(?:{alternatives}){_PADDING}"

    all_codes = sorted(patterns_by_code)
    chunk_results = [
        builder.match_number(strings, build_pattern, all_codes[start : start + _CATEGORIES_PER_PATTERN])
        for start in range(0, max(1, len(all_codes)), _CATEGORIES_PER_PATTERN)
    ]
    return builder.Max(*chunk_results)


def _build_category_pattern(category: str) -> str:
    if re.fullmatch(r"[-+]?\d+", category):  # A spreadsheet program may turn 1 into 1.0, and 1.5 into 1,5.
        return rf"{escape_pattern(category)}(?:[.,]0+)?"
    if re.fullmatch(r"[-+]?\d+\.\d+", category):
        return "[.,]".join(map(escape_pattern, category.split(".")))
    word_patterns = [
        "".join(map(_build_letter_pattern, re.findall("ss|.", word.replace("i\u0307", "\u0130"))))
        for word in category.split(" ")
    ]
    return f"{_WHITESPACE}+".join(word_patterns)


def _build_letter_pattern(letter: str) -> str:
    """Return a pattern for `letter` in Unicode NFC or NFD. "ss" also matches ß, which case folding expands."""
    variants = dict.fromkeys([letter, unicodedata.normalize("NFD", letter)])
    if letter == "ss":
        variants["ß"] = None
    return escape_pattern(letter) if len(variants) == 1 else f"(?:{'|'.join(map(escape_pattern, variants))})"


def escape_pattern(text: str) -> str:
    """Return an RE2 pattern that matches `text` literally."""
    return "".join(
        character if character.isascii() and character.isalnum() else rf"\x{{{ord(character):x}}}" for character in text
    )
