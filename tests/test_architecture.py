"""Rules about the source that the import contracts in pyproject.toml cannot express."""

import ast
import functools
import subprocess
import sys
from pathlib import Path

import pytest

import trainer_cli
from trainer_cli import registry

PACKAGE_ROOT = Path(trainer_cli.__file__).parent
COMPONENT_NAMES = {
    name for paths in (registry.BUILT_IN_COMPONENTS | registry.BUILT_IN_PLUGINS).values() for name in paths
}
# These modules translate or inspect stored formats, in which component and module names are data.
STORED_FORMAT_PATHS = ("checkpoint/migrations/", "config/migrations.py", "builders/resume/behavior_changes.py")


def is_type_lookup(node):
    """Return whether `node` reads a config's `type`: `x.type`, `x["type"]` or `x.get("type")`."""
    if isinstance(node, ast.Attribute):
        return node.attr == "type"
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and node.slice.value == "type"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "get" and node.args:
        return isinstance(node.args[0], ast.Constant) and node.args[0].value == "type"
    return False


def collect_strings(node, constants):
    """Return the string literals in `node`, including those of the module-level constants that it names."""
    strings = set()
    for child in ast.walk(node):
        if isinstance(child, ast.Constant) and isinstance(child.value, str):
            strings.add(child.value)
        elif isinstance(child, ast.Name) and child.id in constants:
            other_constants = {name: value for name, value in constants.items() if name != child.id}
            strings |= collect_strings(constants[child.id], other_constants)
    return strings


def collect_constants(tree):
    assignments = [node for node in tree.body if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)]
    return {node.targets[0].id: node.value for node in assignments}


def find_name_comparisons(tree):
    constants = collect_constants(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            operands = [node.subject, *(case.pattern for case in node.cases)]
        else:
            continue
        compared_values = [operand for operand in operands if not is_type_lookup(operand)]
        reads_type = len(compared_values) < len(operands)
        if reads_type and any(collect_strings(value, constants) & COMPONENT_NAMES for value in compared_values):
            yield node


def find_module_path_tests(tree):
    constants = collect_constants(tree)
    for node in ast.walk(tree):
        is_prefix_test = isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "startswith"
        if not (is_prefix_test or isinstance(node, ast.Compare)):
            continue
        strings = collect_strings(node, constants)
        attributes = {child.attr for child in ast.walk(node) if isinstance(child, ast.Attribute)}
        if "__module__" in attributes | strings and any(string.startswith("trainer_cli") for string in strings):
            yield node


def find_domain_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            module_names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        if any(name.startswith("trainer_cli.domains") for name in module_names):
            yield node


@functools.cache
def parse_file(path):
    return ast.parse(path.read_text())


def scan_core(find_violations, excluded_paths):
    violations = []
    for path in sorted(PACKAGE_ROOT.rglob("*.py")):
        relative_path = path.relative_to(PACKAGE_ROOT).as_posix()
        if not relative_path.startswith(("domains/", *excluded_paths)):
            nodes = find_violations(parse_file(path))
            violations += [f"{relative_path}:{node.lineno}: {ast.unparse(node)}" for node in nodes]
    return violations


def test_core_compares_no_component_name():
    assert scan_core(find_name_comparisons, STORED_FORMAT_PATHS) == []


def test_core_does_not_compare_module_paths():
    assert scan_core(find_module_path_tests, ()) == []


def test_core_imports_no_domain_even_for_type_checking():
    # The package's `__init__` exports public classes of the domains.
    assert scan_core(find_domain_imports, ("__init__.py",)) == []


@pytest.mark.parametrize(
    ("find_violations", "source", "expected_count"),
    [
        (find_name_comparisons, "config.model.type == 'huggingface'", 1),
        (find_name_comparisons, "NAMES = ('table', 'shards')\nentry['type'] in NAMES", 1),
        (find_name_comparisons, "entry.get('type') != 'chat'", 1),
        (find_name_comparisons, "match entry.type:\n    case 'chat': pass", 1),
        (find_name_comparisons, "device.type == 'cuda' or interval == 'step'", 0),
        (find_module_path_tests, "type(task).__module__.startswith('trainer_cli.')", 1),
        (find_module_path_tests, "ROOTS = ('trainer_cli.models.',)\nNet.__module__.startswith(ROOTS)", 1),
        (find_module_path_tests, "type(loss).__module__.startswith('torch.nn.')", 0),
        (find_domain_imports, "if TYPE_CHECKING:\n    from trainer_cli.domains.vision import layouts", 1),
        (find_domain_imports, "from trainer_cli import domains, registry", 1),
    ],
)
def test_scanner_detects_exactly_the_violations(find_violations, source, expected_count):
    assert len(list(find_violations(ast.parse(source)))) == expected_count


def test_registry_loads_manifests_without_torch():
    script = "import sys, trainer_cli.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_every_built_in_name_resolves_to_a_callable():
    for component_type, paths in (registry.BUILT_IN_COMPONENTS | registry.BUILT_IN_PLUGINS).items():
        for name in paths:
            assert callable(registry.resolve_component(component_type, name)), name
