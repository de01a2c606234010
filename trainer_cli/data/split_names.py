"""Recognizing a split from the name of a file or directory."""

import re

_SPLIT_PATTERNS = {
    "train": r"train(ing)?|tr|learn",
    "val": r"val(id|idation|idate)?|dev|eval(uation)?",
    "test": r"test(ing)?|holdout",
    "": r"pred(ict|iction)?s?|unlabell?ed",
}


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as `Valid`, `seg_train` or `test1` denotes.

    The result is "train", "val", "test", "" for unlabelled data, or None if `name` denotes no split or several.
    """
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = [
        split
        for split, pattern in _SPLIT_PATTERNS.items()
        if any(re.fullmatch(f"({pattern})(set|data)?", word) for word in words)
    ]
    return splits[0] if len(splits) == 1 else None
