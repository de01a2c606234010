"""Reading and writing YAML. An unquoted scalar keeps its source text until the expected type is known."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml

from trainer_cli.errors import InputError

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 40
MAX_INTEGER_DIGITS = 300
MAX_VALUES = 500_000  # With aliases, a small file can expand to a very large tree.

_INTEGER_PATTERN = re.compile(r"[-+]?\d[\d_]*")
_FLOAT_PATTERN = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_STANDARD_TAG_PATTERN = re.compile(r"tag:yaml.org,2002:\w+")
_LINE_BREAK_PATTERN = re.compile("[\n\x85\u2028\u2029]")
_KEYWORD_VALUES: dict[str, Any] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    ".inf": float("inf"),
    "-.inf": -float("inf"),
}
_NULL_LITERALS = ("", "~", "null", "Null", "NULL")
# libyaml is about five times faster than PyYAML's own parser and emitter, but they disagree on these characters.
_LIBYAML_DIFFERENCE_PATTERN = re.compile(r"[^\n -~]|[!%?\\|>]|\S#")


class _ImmutableString(str):
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class UnquotedScalar(_ImmutableString):
    """The source text of a scalar whose type has not been inferred yet."""


class LocatedKey(_ImmutableString):
    """A mapping key with its `origin`: the file and line, or the override, that set it."""

    origin: str

    def __new__(cls, text: str, origin: str = "") -> Self:
        key = super().__new__(cls, text)
        key.origin = origin
        return key


def infer_scalar_types(value: Any) -> Any:
    """Return a copy of a tree with each `UnquotedScalar` converted to a number, a boolean or a `str`."""
    if isinstance(value, dict):
        return {str(key): infer_scalar_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [infer_scalar_types(item) for item in value]
    if not isinstance(value, UnquotedScalar):
        return value
    if _INTEGER_PATTERN.fullmatch(value):
        if len(value) > MAX_INTEGER_DIGITS:
            raise InputError(f"The integer {value[:20]}... is longer than the limit of {MAX_INTEGER_DIGITS} digits.")
        return int(value.replace("_", ""))
    if _FLOAT_PATTERN.fullmatch(value):
        return float(value.replace("_", ""))
    return _KEYWORD_VALUES.get(value.lower(), str(value))


def read_file(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file at `path`. Raises `InputError` if it is unreadable or invalid."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not a YAML config in UTF-8: {error.reason}.") from None
    return parse_mapping(text, str(path))


def parse_mapping(text: str, display_name: str) -> dict[str, Any]:
    """Parse YAML `text`, which must be a mapping. Errors and key origins refer to it as `display_name`."""
    tree = _parse_yaml(text, display_name)
    if tree is None:
        raise InputError(f"{display_name} is empty. `trainer init` writes an initial config.")
    if not isinstance(tree, dict):
        actual_type = "list" if isinstance(tree, list) else "scalar"
        raise InputError(
            f"{display_name} should contain a mapping with keys such as `model:` and `data:`; got a {actual_type}."
        )
    return tree


def parse_override(text: str, display_name: str) -> Any:
    """Parse a value from the command line. Only a list, a mapping or a quoted string is parsed as YAML."""
    if text.startswith(("[", "{", "'", '"')):
        return _parse_yaml(text, display_name, has_line_numbers=False)
    return None if text in _NULL_LITERALS else UnquotedScalar(text)


def _parse_yaml(text: str, display_name: str, has_line_numbers: bool = True) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{display_name} is larger than the limit of {MAX_BYTES // 2**20} MB for a config.")
    try:
        root = _compose_nodes(text)
    except RecursionError:
        raise InputError(f"{display_name} nests deeper than {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = "a tab; indent with spaces" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{display_name}:{line_number}: not valid YAML: {cause}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{display_name}: not valid YAML: {error}") from None
    return root and _NodeConverter(display_name, has_line_numbers).convert_node(root, depth=0)


@functools.lru_cache(maxsize=32)
def _compose_nodes(text: str) -> yaml.Node | None:
    """Return the root node of `text`. It is cached, since loading a run reads its config several times."""
    if yaml.__with_libyaml__ and not _LIBYAML_DIFFERENCE_PATTERN.search(text):
        with suppress(yaml.YAMLError):  # PyYAML's parser has more specific messages.
            return _LibyamlComposer(text).get_single_node()
    return yaml.compose(text, yaml.SafeLoader)


class _LibyamlComposer(yaml.composer.Composer, yaml.resolver.Resolver):
    """Composes libyaml's events in Python, since its own composer overflows the stack on a deeply nested text."""

    def __init__(self, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.Resolver.__init__(self)
        parser = yaml.CSafeLoader(text)
        self.check_event = parser.check_event
        self.peek_event = parser.peek_event
        self.get_event = parser.get_event


class _NodeConverter:
    """Converts PyYAML's nodes to a tree, within the limits on depth and size."""

    def __init__(self, display_name: str, has_line_numbers: bool) -> None:
        self._display_name = display_name
        self._has_line_numbers = has_line_numbers
        self._value_count = 0

    def convert_node(self, node: yaml.Node, depth: int) -> Any:
        self._value_count += 1
        if depth > MAX_DEPTH or self._value_count > MAX_VALUES:
            raise InputError(
                f"{self._display_name} has more than {MAX_DEPTH} levels or {MAX_VALUES:,} values: "
                f"value {self._value_count:,} is at depth {depth}."
            )
        if not _STANDARD_TAG_PATTERN.fullmatch(node.tag):
            raise InputError(f"{self._format_origin(node)}: YAML tags such as {node.tag} are not supported.")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode) and node.style:
            return node.value
        return None if node.value in _NULL_LITERALS else UnquotedScalar(node.value)

    def _convert_mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        explicit_entries: dict[str, Any] = {}
        merged_entries: dict[str, Any] = {}
        for key_node, value_node in node.value:
            value = self.convert_node(value_node, depth + 1)
            origin = self._format_origin(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{origin}: a key must be a scalar; got a {key_node.id}.")
            if key_node.value in explicit_entries:
                raise InputError(f"{origin}: the key '{key_node.value}' is duplicated.")
            if key_node.value != "<<":
                explicit_entries[LocatedKey(key_node.value, origin)] = value
                continue
            mappings = value if isinstance(value, list) else [value]
            for mapping in mappings:
                if not isinstance(mapping, dict):
                    raise InputError(f"{origin}: `<<` requires a mapping, not {mapping!r}.")
                merged_entries = mapping | merged_entries
        return merged_entries | explicit_entries

    def _format_origin(self, node: yaml.Node) -> str:
        return f"{self._display_name}:{node.start_mark.line + 1}" if self._has_line_numbers else self._display_name


class _ConfigRepresenter(yaml.representer.SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_escaped_string(self, text: str) -> yaml.Node:
        return self.represent_string(re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if "${" in text else text)

    def represent_mapping_with_literal_keys(self, mapping: dict[Any, Any]) -> yaml.Node:
        """Represent `mapping` without escaping its keys, since only values are interpolated."""
        entries = [
            (
                self.represent_string(key) if isinstance(key, str) else self.represent_data(key),
                self.represent_data(item),
            )
            for key, item in mapping.items()
        ]
        return yaml.MappingNode("tag:yaml.org,2002:map", entries, flow_style=self.default_flow_style)

    def represent_string(self, text: str) -> yaml.Node:
        is_number = _INTEGER_PATTERN.fullmatch(text) or _FLOAT_PATTERN.fullmatch(text)
        needs_quotes = is_number or text.lower() in _KEYWORD_VALUES
        style = "'" if needs_quotes else None
        # Only double quotes escape a line break, which keeps the scalar on one line.
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if _LINE_BREAK_PATTERN.search(text) else style)

    def represent_compact_list(self, items: list[Any]) -> yaml.Node:
        has_mappings = any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=not has_mappings)


_ConfigRepresenter.add_representer(str, _ConfigRepresenter.represent_escaped_string)
_ConfigRepresenter.add_representer(dict, _ConfigRepresenter.represent_mapping_with_literal_keys)
_ConfigRepresenter.add_representer(list, _ConfigRepresenter.represent_compact_list)


def dump_yaml(tree: Any, inline: bool = False) -> str:
    """Return YAML that loads as exactly `tree`, with `${` escaped. With `inline` it uses flow style."""
    root = _ConfigRepresenter(default_flow_style=inline, sort_keys=False).represent_data(tree)
    serialize_root: Callable[..., Any] = functools.partial(yaml.serialize, root, allow_unicode=True, width=1000)
    if yaml.__with_libyaml__ and not inline:
        with suppress(UnicodeEncodeError):
            text = serialize_root(Dumper=yaml.CSafeDumper)
            if not _LIBYAML_DIFFERENCE_PATTERN.search(text):
                return text
    text = serialize_root(Dumper=yaml.SafeDumper)
    return text.removesuffix("...\n").strip() if inline else text


def decode_dumped_tree(tree: Any) -> Any:
    """Return the tree that was passed to `dump_yaml`, given its parsed output. No interpolation is resolved."""
    if isinstance(tree, dict):
        return {str(key): decode_dumped_tree(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [decode_dumped_tree(item) for item in tree]
    value = infer_scalar_types(tree)
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", value) if isinstance(value, str) and "${" in value else value


def format_inline_key(key: str) -> str:
    """Return the YAML for `key` as it is written before a colon."""
    return dump_yaml({key: 0}, inline=True).removeprefix("{").removeprefix("? ").removesuffix(": 0}").rstrip()


def format_inline_value(value: Any) -> str:
    """Return the YAML for `value` as it is written after a key, on one line."""
    return dump_yaml({"key": value}, inline=True).removeprefix("{key: ").removesuffix("}")
