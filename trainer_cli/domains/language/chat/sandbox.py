"""Rendering an untrusted chat template, with transformers' dialect of Jinja and with limits on time and size."""

import datetime
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from trainer_cli.errors import InputError

MAX_RENDER_SECONDS = 3.0  # Of CPU time, for one conversation. Published templates need about a millisecond.
MAX_VALUE_LENGTH = 16_000_000  # In characters or list items.
_MAX_TOTAL_LENGTH = 64 * MAX_VALUE_LENGTH  # Of all intermediate values.
_MAX_INTEGER_BITS = 4096
_STEPS_PER_CLOCK_READ = 64
_PADDING_FUNCTIONS = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"})
_FORMAT_WIDTH_PATTERN = re.compile(r"(?:%[-+ #.]*|\{[^{}:]*:[^{}\d]*)(\d{1,18})")
_SIZED_TYPES = (str, list, tuple)


class _RenderBudget:
    """The time and memory that one rendering has used. Its methods raise `InputError` above a limit."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_RENDER_SECONDS
        self._step_count = 0
        self._total_length = 0

    def record_step(self, result: Any = None) -> Any:
        """Count one operation, and return its `result`."""
        self._step_count += 1
        if self._step_count % _STEPS_PER_CLOCK_READ == 0 and time.thread_time() > self._deadline:
            raise InputError(f"the chat template exceeded the limit of {MAX_RENDER_SECONDS:g} CPU seconds.")
        if isinstance(result, _SIZED_TYPES):
            _check_length(len(result))
            self._total_length += len(result)
            if self._total_length > _MAX_TOTAL_LENGTH:
                raise InputError(f"the chat template exceeded the limit of {_MAX_TOTAL_LENGTH:,} characters in total.")
        return result


_budget: ContextVar[_RenderBudget] = ContextVar("render_budget")


def _check_length(length: int) -> None:
    if length > MAX_VALUE_LENGTH:
        raise InputError(f"the chat template exceeded the limit of {MAX_VALUE_LENGTH:,} characters for one value.")


def _check_expansion(function_name: str, operand: Any, arguments: list[Any]) -> None:
    """Raise `InputError` if a string method or filter would allocate a result above the limit."""
    if function_name in _PADDING_FUNCTIONS:
        width = max((argument for argument in arguments if isinstance(argument, int)), default=0)
        _check_length(width * (1 + len(re.findall("[\n\t]", operand)) if isinstance(operand, str) else 1))
    elif function_name == "replace" and isinstance(operand, str) and len(arguments) >= 2:
        _check_length(operand.count(str(arguments[0])) * len(str(arguments[1])))
    elif function_name == "join" and arguments and isinstance(operand, _SIZED_TYPES):
        separator, items = (operand, arguments[0]) if isinstance(operand, str) else (arguments[0], operand)
        if isinstance(items, _SIZED_TYPES):
            _check_length(sum(len(str(separator)) + (len(item) if isinstance(item, str) else 1) for item in items))
    elif function_name == "format" and isinstance(operand, str):
        _check_length(sum(map(int, _FORMAT_WIDTH_PATTERN.findall(operand))))


def _wrap_filter_with_limits(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_index = int(hasattr(function, "jinja_pass_arg"))  # Some filters receive a context first.

    @wraps(function)
    def call_filter(*arguments: Any, **options: Any) -> Any:
        _check_expansion(name, arguments[subject_index], [*arguments[subject_index + 1 :], *options.values()])
        return _budget.get().record_step(function(*arguments, **options))

    return call_filter


def _record_iterations(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.record_step()
        yield item


def _format_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Return `value` as JSON. Unlike Jinja's `tojson`, this does not escape HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}`, which marks responses for other libraries."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number)


class _BudgetInstrumenter(NodeTransformer):
    """Routes loops and `~`, for which the sandbox has no hook, through filters that use the budget."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node, *arguments, **options)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "record_iterations", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Concat):
            return nodes.Filter(node, "string", [], [], None, None, lineno=node.lineno)
        return node


class _LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        filters: dict[str, Any] = self.filters | {"tojson": _format_json, "record_iterations": _record_iterations}
        self.filters = {name: _wrap_filter_with_limits(name, function) for name, function in filters.items()}
        self.globals["raise_exception"] = _raise_template_error

    def concat(self, fragments: Iterable[str]) -> str:
        """Join the output of a template, macro or block."""
        collected_texts = []
        length = 0
        for fragment in fragments:
            length += len(fragment)
            _check_length(length)
            collected_texts.append(fragment)
        return "".join(collected_texts)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        if isinstance(operand := getattr(method, "__self__", None), str):
            _check_expansion(method.__name__, operand, [*arguments, *options.values()])
        return _budget.get().record_step(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_expansion("format", left, [])
        elif operator != "+" and isinstance(left, int) and isinstance(right, int):
            bit_count = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bit_count > _MAX_INTEGER_BITS:
                raise InputError(f"the chat template exceeded the limit of {_MAX_INTEGER_BITS:,} bits for an integer.")
        elif operator == "*":
            sequence, repeat_count = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(sequence, _SIZED_TYPES) and isinstance(repeat_count, int):
                _check_length(len(sequence) * repeat_count)
        return _budget.get().record_step(super().call_binop(context, operator, left, right))


@lru_cache(maxsize=16)
def _compile_template(source: str) -> jinja2.Template:
    environment = _LimitedEnvironment()
    syntax_tree = _BudgetInstrumenter().visit(environment.parse(source))
    return environment.from_string(syntax_tree.set_environment(environment))


def render_template(source: str, variables: Mapping[str, Any], date: datetime.date | None = None) -> str:
    """Render the Jinja `source`, in which `strftime_now` formats `date`, or else today's date.

    Raises `InputError` if the template raises an exception or exceeds a limit.
    """
    context_token = _budget.set(_RenderBudget())  # Compiling needs it too, since it evaluates constant expressions.
    try:
        template = _compile_template(source)
        _budget.set(_RenderBudget())
        return template.render(variables, strftime_now=(date or datetime.date.today()).strftime)
    except InputError:
        raise
    except Exception as error:  # A template is a program, which can raise any exception.
        raise InputError(f"the chat template raised an error: {error}") from None
    finally:
        _budget.reset(context_token)
