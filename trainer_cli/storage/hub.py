"""Data sets on the Hugging Face hub, at URLs of the form hf://datasets/OWNER/NAME[@REVISION][/PATH]."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from trainer_cli.errors import InputError
from trainer_cli.storage.errors import format_error_cause
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import log
from trainer_cli.utils.urls import find_urls

_DATASET_PREFIX = "hf://datasets/"
_URL_PATTERN = re.compile(
    rf"{_DATASET_PREFIX}(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/(convert|pr)/\w+|[^/]+))?(?P<path>/.*)?"
)
_COMMIT_PATTERN = re.compile(r"[0-9a-f]{40}")
_SPLIT_FILE_PATTERN = re.compile(
    r"(.*?[-_./])??(?P<split>train|validation|valid|val|dev|test)([-_./].*)?\.(parquet|jsonl?|csv|tsv)(\.gz)?"
)
_CARD_FILE_PATTERN = re.compile(r"(readme|license|licence|citation)(\.\w+)?|dataset_infos\.json", re.IGNORECASE)


def is_dataset_url(location: object) -> bool:
    return isinstance(location, str) and location.startswith(_DATASET_PREFIX)


def is_dataset_card(url: str) -> bool:
    """Return whether `url` is a file in the root of a hub data set that describes it, such as its README.md."""
    match = _URL_PATTERN.fullmatch(url)
    return bool(match and _CARD_FILE_PATTERN.fullmatch((match["path"] or "/")[1:]))


def check_single_split(url: str, file_names: Iterable[str]) -> None:
    """Raise `InputError` if the directory of a data set at `url` has the tables of several of the hub's splits."""
    matches = [match for match in map(_SPLIT_FILE_PATTERN.fullmatch, file_names) if match]
    split_names = sorted({match["split"] for match in matches})
    if is_dataset_url(url) and len(split_names) > 1:
        match = next((match for match in matches if match["split"] == "train"), matches[0])
        pattern = match.string[: match.end("split")] + ("/*" if match.string[match.end("split")] == "/" else "*")
        raise InputError(
            f"{url} has the splits {', '.join(split_names)}, which would be read as one table. Select one, such as "
            f"'{url}/{pattern}'."
        )


def pin_revisions(tree: Any, previous_tree: object = None) -> Any:
    """Return `tree` with a commit hash in each data set URL among its nested values.

    A URL without a revision gets the commit that its repository has in `previous_tree`, or else the latest one.
    Raises `InputError` if the hub has no such data set or revision.
    """
    if isinstance(tree, Mapping):
        return {key: pin_revisions(value, previous_tree) for key, value in tree.items()}
    if isinstance(tree, list):
        return [pin_revisions(value, previous_tree) for value in tree]
    if not is_dataset_url(tree):
        return tree
    match = _URL_PATTERN.fullmatch(tree)
    if match is None:
        raise InputError(f"{tree} must have the form {_DATASET_PREFIX}OWNER/NAME/PATH.")
    repository = match["repository"]
    commit = match["revision"]
    if commit is None and (commit := _find_commit(repository, previous_tree)):
        log.info(f"Reading {_DATASET_PREFIX}{repository} at the commit that the run started with, {commit}.")
    if not _COMMIT_PATTERN.fullmatch(commit or ""):
        commit = _fetch_commit(repository, commit and unquote(commit))
    return f"{_DATASET_PREFIX}{repository}@{commit}{match['path'] or ''}"


def _find_commit(repository: str, tree: object) -> str | None:
    matches = (_URL_PATTERN.fullmatch(url) for url in find_urls(tree))
    return next((match["revision"] for match in matches if match and match["repository"] == repository), None)


def _fetch_commit(repository: str, revision: str | None) -> str:
    hub = import_optional("huggingface_hub", f"{_DATASET_PREFIX}{repository}")
    try:
        return hub.HfApi().dataset_info(repository, revision=revision, expand=["sha"]).sha
    except hub.errors.RevisionNotFoundError:
        raise InputError(f"{_DATASET_PREFIX}{repository} has no revision '{revision}'.") from None
    except hub.errors.RepositoryNotFoundError:
        raise InputError(
            f"{_DATASET_PREFIX}{repository} does not exist, or requires access. For a private or gated data set, set "
            "HF_TOKEN."
        ) from None
    except Exception as error:  # The library's network errors have no common base class.
        raise InputError(f"Cannot access {_DATASET_PREFIX}{repository}: {format_error_cause(error)}.") from None
