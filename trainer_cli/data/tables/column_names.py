"""Column names, and heuristics that infer a column's content from them."""

import re
from collections import Counter

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^(index|rownames|unnamed.*)$)|[a-z]I[dD]$")
_SERIAL_NUMBER_NAME = re.compile(r"(?i)((^|[\W_])(no|nr|key)\.?|number|nummer|#)$")
_ENTITIES = (
    "subject|subj|patient|participant|respondent|person|individual|customer|client|"
    "user|username|member|account|household|family|student|pupil|employee|animal"
)
_ENTITY_NAME = re.compile(
    rf"(id)?({_ENTITIES})|({_ENTITIES}|cust|pat|emp|acct|hh)(id|no|nr|num|number|name|code|key)|[pus]id|"
    "mrn|ssn|npi|vin|imei|ptid|u?subjid"
)
_POSTCODE_WORDS = {"zip", "zipcode", "postcode", "postal", "postalcode", "plz", "pincode", "fips"}


def complete_column_names(header: list[str]) -> list[str]:
    """Return a name for each header cell, with blank and repeated names numbered.

    No column keeps a repeated name, so a config that refers to it gets an error instead of an arbitrary column.
    """
    names = [name.strip() or f"unnamed_{index}" for index, name in enumerate(header)]
    counts = Counter(names)
    return [
        f"{name}_{names[: index + 1].count(name)}" if counts[name] > 1 else name for index, name in enumerate(names)
    ]


def split_name_into_words(name: str) -> list[str]:
    """Split a name such as `customerNo` or `Zip code` into lower-case words."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_id_name(name: str) -> bool:
    """Return whether `name` denotes an identifier, as `order_id` and `index` do."""
    return bool(_ID_NAME.search(name))


def is_pandas_index_name(name: str) -> bool:
    """Return whether `name` is the one that pandas assigns to an unnamed index in a Parquet file."""
    return bool(re.fullmatch(r"__index_level_\d+__", name))


def is_serial_number_name(name: str) -> bool:
    """Return whether `name` denotes a serial number, as `invoice no` does."""
    return bool(_SERIAL_NUMBER_NAME.search(name))


def is_entity_name(name: str) -> bool:
    """Return whether `name` denotes an entity that can have several rows, as `patient` and `custNo` do."""
    words = split_name_into_words(name)
    return bool(_ENTITY_NAME.fullmatch("".join(words))) or words[:1] == ["id"]


def is_postcode_name(name: str) -> bool:
    """Return whether `name` ends in a term for a postal code."""
    words = split_name_into_words(name)
    return "".join(words[-1:]) in _POSTCODE_WORDS or "".join(words[-2:]) in _POSTCODE_WORDS
