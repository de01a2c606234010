"""Importing user code, and tracking the source files that it depends on."""

import ast
import csv
import functools
import importlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from trainer_cli.errors import InputError

T = TypeVar("T")

_LIBRARY_PATH_PREFIXES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parent.parent}/")
_loaded_sources: dict[str, tuple[Path, bytes]] = {}
_loaded_files_by_module: dict[str, set[Path]] = {}


@functools.cache
def is_user_file(path: str) -> bool:
    """Return whether `path` is outside the standard library, this package and installed packages."""
    if path.startswith((*_LIBRARY_PATH_PREFIXES, "<")) or "site-packages" in path or "dist-packages" in path:
        return False
    file = Path(path)
    return not any(file.relative_to(parent).as_posix() in _list_installed_files(parent) for parent in file.parents)


@functools.cache
def _list_installed_files(directory: Path) -> set[str]:
    """Return the relative paths of the files that an installer has put in `directory`, as `pip --target` does."""
    paths: set[str] = set()
    with suppress(OSError):
        for record_path in directory.glob("*.dist-info/RECORD"):
            paths.update(row[0] for row in csv.reader(record_path.read_text(errors="replace").splitlines()) if row)
    return paths


def is_user_module(module_name: str | None) -> bool:
    """Return whether `module_name` is `__main__` or a loaded module whose file is a user file."""
    return module_name == "__main__" or bool(get_user_module_files([module_name or ""]))


def is_standard_library(module_name: str) -> bool:
    """Return whether `module_name` belongs to Python's standard library."""
    return module_name.partition(".")[0] in sys.stdlib_module_names


def get_user_module_files(module_names: Iterable[str]) -> set[Path]:
    """Return the files of those of `module_names` that are loaded from user files."""
    # Reading `__dict__` avoids the `__getattr__` of lazy modules.
    paths = (getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in module_names)
    return {Path(path) for path in paths if isinstance(path, str) and is_user_file(path) and Path(path).is_absolute()}


def get_imported_user_modules() -> dict[str, ModuleType]:
    """Return the user modules that a config has named, other than `__main__`."""
    names = filter(is_user_module, sorted(_loaded_files_by_module.keys() - {"__main__"}))
    return {name: sys.modules[name] for name in names}


def import_entry(entry: str) -> ModuleType:
    """Import one entry of the config's `imports`, which is the path of a .py file or a module name."""
    return _import_file(Path(entry)) if entry.endswith(".py") else import_module(entry)


def import_module(module_name: str) -> ModuleType:
    """Import a module, also from the working directory. Raises `InputError` if it does not exist."""
    if "" not in sys.path:
        sys.path.append("")  # `python -m` does the same, so both entry points find the same modules.
    if module_name in sys.modules and module_name in _loaded_files_by_module:
        return importlib.import_module(module_name)
    try:
        return _track_loaded_files(module_name, lambda: importlib.import_module(module_name))
    except ModuleNotFoundError as error:
        if error.name and f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module '{error.name}'. Install it, or list its file in `imports`.") from None
        raise


def get_loaded_files(module_name: str) -> set[Path]:
    """Return the module's file and the user files that were loaded while it was imported."""
    paths = _loaded_files_by_module.get(module_name, set()) | get_user_module_files([module_name])
    return {path for path in paths if path.exists()}


def find_reachable_user_files(module_name: str) -> set[Path]:
    """Return the user files that a module can import transitively, including imports inside functions.

    The analysis is static, so the result does not depend on the entry point or on which code has run.
    """
    pending_paths = list(get_user_module_files([module_name]))
    if not pending_paths:
        return set()
    search_path = [Path(entry).absolute() for entry in sys.path if is_user_file(f"{entry}/")]
    list_stems = functools.cache(_list_stems)
    reachable_paths = set()
    while pending_paths:
        path = pending_paths.pop()
        if path not in reachable_paths and path.suffix == ".py" and path.exists():
            reachable_paths.add(path)
            pending_paths += _find_imported_files(path, [path.parent, *search_path], list_stems)
    return reachable_paths


def find_user_imported_packages() -> set[str]:
    """Return the top-level packages that the config's modules, and the user files reachable from them, import."""
    paths = {path for module_name in _loaded_files_by_module for path in find_reachable_user_files(module_name)}
    module_names = {name for path in paths for level, name in _parse_imports(path.read_bytes()) if level == 0}
    module_names.update(filter(is_user_module, _loaded_files_by_module))
    return {name.partition(".")[0] for name in module_names}


def _list_stems(directory: Path) -> set[str]:
    """Return the names in `directory`, without the suffix .py. It is faster than testing for each imported name."""
    try:
        return {name.removesuffix(".py") for name in os.listdir(directory)}  # noqa: PTH208
    except OSError:
        return set()


def _find_imported_files(path: Path, search_path: list[Path], list_stems: Callable[[Path], set[str]]) -> Iterator[Path]:
    for level, module_name in _parse_imports(path.read_bytes()):
        directories = [path.parents[min(level, len(path.parents)) - 1]] if level else search_path
        package_name = module_name.partition(".")[0]
        candidates = [directory for directory in directories if package_name in list_stems(directory)]
        module_path = _find_module_file(module_name, candidates if package_name else directories)
        if module_path and is_user_file(str(module_path)):
            yield module_path


def _find_module_file(module_name: str, directories: list[Path]) -> Path | None:
    relative_stem = module_name.replace(".", "/")
    for directory in directories:
        for candidate in (f"{directory}/{relative_stem}/__init__.py", f"{directory}/{relative_stem}.py"):
            if os.path.isfile(candidate):  # noqa: PTH113  Constructing a Path takes longer than the system call.
                return Path(candidate)
    return None


@functools.lru_cache(maxsize=512)
def _parse_imports(source: bytes) -> list[tuple[int, str]]:
    """Return `(relative import level, name)` for each imported module and each of its parent packages."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []
    imports = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            first_argument = getattr(node.args[0], "value", None) if node.args else None
            if isinstance(first_argument, str):
                imports.append((0, first_argument))
    imports_with_parents = []
    for level, module_name in imports:
        segments = module_name.split(".")
        imports_with_parents += [(level, ".".join(segments[:end])) for end in range(1, len(segments) + 1)]
    return list(dict.fromkeys(imports_with_parents))


def parse_without_docstrings(source: bytes) -> ast.Module | None:
    """Return the syntax tree of `source` without its docstrings, or None if it is invalid."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


@functools.lru_cache(maxsize=512)
def normalize_source(source: bytes) -> bytes:
    """Return a canonical form of `source`, independent of comments, docstrings, formatting and Python's version.

    Invalid source is returned unchanged.
    """
    tree = parse_without_docstrings(source)
    return source if tree is None else _format_node(tree).encode()


def _format_node(node: object) -> str:
    """Format a syntax tree without its empty fields, since each version of Python adds optional ones."""
    if isinstance(node, list):
        return f"[{','.join(map(_format_node, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.JoinedStr):  # Versions split an f-string's literal text differently.
        segments = (
            item.value if isinstance(item, ast.Constant) else f"\0{_format_node(item)}\0" for item in node.values
        )
        return f"JoinedStr({''.join(map(str, segments))!a})"
    fields = [
        f"{name}={_format_node(value)}"
        for name, value in sorted(ast.iter_fields(node))
        if name not in ("ctx", "kind") and value is not None and value != []
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    module_name = path.stem
    source = path.read_bytes()
    if module_name in sys.modules:
        if module_name not in _loaded_sources and getattr(sys.modules[module_name], "__file__", None) != str(path):
            raise InputError(f"{path} conflicts with the loaded module '{module_name}'. Rename the file.")
        if _loaded_sources.get(module_name, (path, source)) == (path, source):
            return sys.modules[module_name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = ModuleType(module_name)
    module.__file__ = str(path)
    sys.modules[module_name] = module
    _loaded_sources[module_name] = (path, source)
    previous_files = _loaded_files_by_module.get(module_name, set())
    _loaded_files_by_module[module_name] = {file for file in previous_files if file.is_relative_to(path.parent)}
    try:
        # The bytecode cache is bypassed, because it misses an edit that keeps the size and happens within a second.
        _track_loaded_files(module_name, lambda: exec(compile(source, path, "exec"), vars(module)))
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def _track_loaded_files(module_name: str, load_module: Callable[[], T]) -> T:
    previous_modules = set(sys.modules)
    module = load_module()
    new_files = get_user_module_files(set(sys.modules) - previous_modules)
    _loaded_files_by_module.setdefault(module_name, set()).update(new_files)
    return module
