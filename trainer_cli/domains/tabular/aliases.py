"""Alternative formats in which other programs write the same categories or labels."""

from collections.abc import Collection

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.value_formats import BOOLEAN_SPELLINGS


def build_aliases(values: Collection[str]) -> dict[str, str]:
    """Return a map from each alias to the entry of the normalized `values` that it denotes.

    The aliases are the other formats of a boolean, and a code with its leading zeros removed or restored.
    """
    codes = [value for value in values if value.isdecimal() and value.strip("0")]
    width = max(map(len, codes), default=0)
    aliases = {alias: code for code in codes for alias in (code.lstrip("0"), code.zfill(width))}
    aliases |= {normalize_name(value): value for value in values}  # Earlier releases kept invisible characters.
    for boolean_pair in BOOLEAN_SPELLINGS:
        if set(values) - {""} == set(boolean_pair):
            aliases |= {word: boolean_pair[value] for words in BOOLEAN_SPELLINGS for value, word in enumerate(words)}
    return aliases
