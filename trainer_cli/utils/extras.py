"""Lazy imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from trainer_cli.errors import InputError

_recorded_names: ContextVar[set[str] | None] = ContextVar("recorded_names", default=None)


def import_optional(module_name: str, feature: str, requirement: str | None = None) -> Any:
    """Import and return an optional module.

    If it is missing, raise an `InputError` that names `feature` and the pip `requirement`, which defaults to the
    module's top-level package. Do not cache a call, since an MLflow export lists the requirements from these calls.
    """
    if (recorded_names := _recorded_names.get()) is not None:
        recorded_names.add(module_name)
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        requirement = requirement or module_name.partition(".")[0]
        raise InputError(f"{feature} needs a package that is not installed: pip install {requirement}") from error


@contextmanager
def record_optional_imports() -> Iterator[set[str]]:
    """Yield a set that receives the name of each module that is passed to `import_optional` during the block."""
    module_names: set[str] = set()
    token = _recorded_names.set(module_names)
    try:
        yield module_names
    finally:
        _recorded_names.reset(token)
