"""Reads the options and declarations of built-in components from their source code, without importing torch."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from trainer_cli import registry

_PACKAGE_DIRECTORY = Path(registry.__file__).parent


def get_built_in_option_names(component_type: str, name: str) -> list[str]:
    """Return the constructor parameters of a built-in component that a config may set."""
    excluded_names = {"self", *registry.INJECTED_ARGUMENTS.get(component_type, ())}
    parameter_names = _list_constructor_parameters(component_type, name)
    return [parameter_name for parameter_name in parameter_names if parameter_name not in excluded_names]


def read_built_in_attribute(component_type: str, name: str, attribute: str, default: Any) -> Any:
    """Return a class attribute of a built-in component, or `default` if it has none. The value must be a literal."""
    for definition in _list_component_definitions(component_type, name):
        for statement in definition.body if isinstance(definition, ast.ClassDef) else ():
            match statement:
                case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, ast.expr() as value):
                    if target == attribute:
                        return ast.literal_eval(value)
    return default


def _list_constructor_parameters(component_type: str, name: str) -> list[str]:
    definitions = _list_component_definitions(component_type, name)
    for definition in definitions:
        if isinstance(definition, ast.FunctionDef):
            return _list_parameters(definition)
        for statement in definition.body:
            if isinstance(statement, ast.FunctionDef) and statement.name == "__init__":
                return _list_parameters(statement)
        if _list_dataclass_fields(definition):
            return [field for base in reversed(definitions) for field in _list_dataclass_fields(base)]
    raise LookupError(f"The built-in {component_type} '{name}' has no constructor in this package.")


def _list_parameters(function: ast.FunctionDef) -> list[str]:
    return [argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)]


def _list_dataclass_fields(definition: ast.ClassDef | ast.FunctionDef) -> list[str]:
    """Return the fields that `definition` itself declares. It has none unless it is a dataclass."""
    if not any(ast.unparse(decorator).startswith("dataclass") for decorator in definition.decorator_list):
        return []
    return [ast.unparse(statement.target) for statement in definition.body if isinstance(statement, ast.AnnAssign)]


@cache
def _list_component_definitions(component_type: str, name: str) -> list[ast.ClassDef | ast.FunctionDef]:
    module_name, _, attribute = registry.BUILT_IN_COMPONENTS[component_type][name].partition(":")
    return list(_iterate_definitions(f"trainer_cli.{module_name}", attribute))


def _iterate_definitions(module_name: str, name: str) -> Iterator[ast.ClassDef | ast.FunctionDef]:
    """Yield the definition of `name`, followed by those of its base classes in this package, depth first."""
    for node in _parse_module(module_name):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            yield from _iterate_definitions(str(node.module), name)
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            yield node
        elif isinstance(node, ast.ClassDef) and node.name == name:
            yield node
            for base in node.bases:
                yield from _iterate_definitions(module_name, ast.unparse(base))


@cache
def _parse_module(module_name: str) -> list[ast.stmt]:
    """Return the top-level statements of a module of this package. Any other module has none."""
    package_name, *segments = module_name.split(".")
    if package_name != "trainer_cli":
        return []
    path = _PACKAGE_DIRECTORY.joinpath(*segments)
    source_path = path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")
    return ast.parse(source_path.read_bytes()).body
