"""Distinguishing URLs from paths, and mapping local copies back to their URLs in messages."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

_URL_PATTERN = re.compile(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*://")
_HUB_MODEL_PATTERN = re.compile(r"hf://(?!datasets/|buckets/)")
_urls_by_local_path: dict[str, str] = {}


def is_url(location: object) -> bool:
    """Return whether `location` is a URL. A Hugging Face model name such as hf://owner/name is not one."""
    text = str(location) if isinstance(location, str | Path) else ""
    return bool(_URL_PATTERN.match(text)) and not _HUB_MODEL_PATTERN.match(text)


def find_urls(tree: object) -> Iterator[str]:
    """Yield the URLs among the leaves of nested mappings and lists."""
    if isinstance(tree, Mapping | list):
        children = tree.values() if isinstance(tree, Mapping) else tree
        for child in children:
            yield from find_urls(child)
    elif is_url(tree):
        yield str(tree)


def is_same_bucket(first_location: object, second_location: object) -> bool:
    """Return whether both arguments are URLs with the same protocol and bucket."""
    return (
        is_url(first_location)
        and is_url(second_location)
        and str(first_location).split("/")[:3] == str(second_location).split("/")[:3]
    )


def record_origin_url(local_path: Path, url: str) -> None:
    """Record that `local_path` is a copy of `url`, for `replace_local_paths_with_urls`."""
    _urls_by_local_path[str(local_path)] = url


def replace_local_paths_with_urls(text: str) -> str:
    """Return `text` with the path of each local copy replaced by the URL that the user specified."""
    for local_path, url in list(_urls_by_local_path.items()):
        text = text.replace(local_path, url)
    return text
