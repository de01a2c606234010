"""Isolating the runs of one command from each other's changes to the global variables of user code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.utils.user_code import get_imported_user_modules, is_user_module


@contextmanager
def isolate_user_globals() -> Iterator[None]:
    """On exit, undo all changes to the variables of the config's modules, their classes and their functions.

    User modules that the block has imported are unloaded, so that the next run imports them again.
    """
    loaded_names = set(sys.modules)
    try:
        with rollback_changes(get_imported_user_modules()):
            yield
    finally:
        for name in filter(is_user_module, sys.modules.keys() - loaded_names):
            del sys.modules[name]
