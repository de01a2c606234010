"""Deriving a component's options from its constructor's signature, validating them, and building the component."""

import inspect
import typing
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, PydanticUserError, TypeAdapter

from trainer_cli import registry
from trainer_cli.config.merging import KeyPath, format_key_path
from trainer_cli.config.schema import Component, ComponentMarker
from trainer_cli.config.values import ConfigViolation, validate_value
from trainer_cli.config.yaml_io import infer_scalar_types
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.storage.paths import to_path
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.urls import is_url

REQUIRED = inspect.Parameter.empty
# A user's function of these types takes this many arguments at each call, such as an op's sample, before its options.
_CALL_ARGUMENT_COUNTS = {"op": 1, "loss": 2, "collate": 1, "function": 1}
_KEYWORD_CALL_TYPES = ("reward",)  # Such a function's options are only the parameters that have defaults.


@dataclass(frozen=True)
class Option:
    """A constructor parameter that a config may set. `default` is `REQUIRED` if it has none."""

    annotation: Any
    default: Any

    @cached_property
    def component_type(self) -> str | None:
        """The component type of the option's value, or None if the value is not a component."""
        return self.marker.component_type if self.marker else None

    @cached_property
    def marker(self) -> ComponentMarker | None:
        return _find_marker(self.annotation)

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        """The validator for the option's annotation."""
        # A pydantic model has its own config and rejects any other, so the second attempt passes none.
        for config in (ConfigDict(arbitrary_types_allowed=True), None):
            try:
                return TypeAdapter(self.annotation, config=config)
            except PydanticUserError:
                continue
        return TypeAdapter(Any)


@dataclass(frozen=True)
class Signature:
    """A constructor's config options, and the arguments that the builders pass to it."""

    options: dict[str, Option]
    injected_arguments: frozenset[str]
    accepts_any_option: bool


def _find_marker(annotation: Any) -> ComponentMarker | None:
    if isinstance(annotation, ComponentMarker):
        return annotation
    return next(filter(None, map(_find_marker, typing.get_args(annotation))), None)


def _is_called_repeatedly(component_type: str, factory: registry.Factory) -> bool:
    """Return whether `factory` is a user's function that is the component itself, and does not construct one."""
    if inspect.isclass(factory) or has_capability(factory, Capability.BUILT_IN):
        return False
    return component_type in (*_CALL_ARGUMENT_COUNTS, *_KEYWORD_CALL_TYPES)


def _drop_call_parameters(component_type: str, parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    if component_type in _KEYWORD_CALL_TYPES:
        return [parameter for parameter in parameters if parameter.default is not REQUIRED]
    return parameters[_CALL_ARGUMENT_COUNTS[component_type] :]


def is_torch_scheduler(factory: registry.Factory) -> bool:
    """Return whether `factory` is a subclass of torch's `LRScheduler`, without importing torch."""
    return any(base.__name__ == "LRScheduler" for base in getattr(factory, "__mro__", ()))


def _adapt_scheduler_options(options: dict[str, Option], annotations: dict[str, str]) -> dict[str, Option]:
    """Add the trainer's options to a torch scheduler's, and treat its callables and schedulers as components."""
    adapted_options = {"interval": Option(Literal["step", "pass"] | None, None), "monitor": Option(str | None, None)}
    for name, option in options.items():
        annotation = option.annotation
        if "Callable" in annotations[name] or "LRScheduler" in annotations[name]:
            nested_type = "function" if "Callable" in annotations[name] else "schedule"
            nested_annotation: Any = Annotated[Component, ComponentMarker(nested_type)]
            annotation = nested_annotation | list[nested_annotation]
        # The builder defaults these two options to the length of the run.
        adapted_options[name] = Option(annotation, None if name in ("T_max", "total_steps") else option.default)
    return adapted_options


@lru_cache(maxsize=256)
def get_signature(component_type: str, factory: registry.Factory) -> Signature:
    """Return the options and injected arguments of `factory` when it is used as a `component_type`."""
    is_class = inspect.isclass(factory)
    # The constructor that a class inherits from nn.Module appears to accept any keyword.
    has_no_constructor = is_class and factory.__init__.__qualname__ in ("object.__init__", "Module.__init__")
    if has_no_constructor and component_type != "metric":
        return Signature({}, frozenset(), accepts_any_option=False)
    parameters = list(inspect.signature(factory).parameters.values())
    parameter_names = {parameter.name for parameter in parameters}
    injected_arguments = registry.INJECTED_ARGUMENTS.get(component_type, set()) & parameter_names
    if is_torch_scheduler(factory):
        injected_arguments &= {"optimizer"}
    if _is_called_repeatedly(component_type, factory):
        parameters = _drop_call_parameters(component_type, parameters)
    try:
        type_hints = typing.get_type_hints(factory.__init__ if is_class else factory, include_extras=True)
    except (NameError, TypeError):  # A hint refers to a name that is imported only for type checkers.
        type_hints = {}
    options = {}
    for parameter in parameters:
        is_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_keyword and parameter.name not in injected_arguments:
            fallback_annotation = str if isinstance(parameter.default, str) else Any
            options[parameter.name] = Option(type_hints.get(parameter.name, fallback_annotation), parameter.default)
    if is_torch_scheduler(factory):
        annotations = {parameter.name: str(parameter.annotation) for parameter in parameters}
        options = _adapt_scheduler_options(options, annotations)
    accepts_any_option = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return Signature(options, frozenset(injected_arguments), accepts_any_option)


def check_options(
    signature: Signature, raw_options: dict[str, Any], key_path: KeyPath
) -> tuple[dict[str, Any], list[ConfigViolation]]:
    """Validate the options of the component at `key_path`. Return its constructor arguments and all violations."""
    arguments: dict[str, Any] = {}
    violations = []
    if not signature.accepts_any_option:
        violations += find_unknown_options(raw_options, list(signature.options), key_path)
    for name, raw_value in raw_options.items():
        option = signature.options.get(name, Option(Any, None))
        arguments[str(name)], option_violations = _validate_option(option, raw_value, (*key_path, name))
        violations += option_violations
    for name, option in signature.options.items():
        if option.default is REQUIRED and name not in raw_options:
            violations.append(ConfigViolation((*key_path, name), "is required."))
    return arguments, violations


def _validate_option(option: Option, raw_value: Any, key_path: KeyPath) -> tuple[Any, list[ConfigViolation]]:
    if raw_value is None and option.default is None:
        return None, []
    value, violations = validate_value(option.adapter.validate_python, raw_value, key_path)
    if violations and "Tensor" in str(option.annotation):  # YAML has no tensors.
        elements = infer_scalar_types(raw_value)
        if type(elements) in (list, int, float):
            torch = import_module("torch")
            return torch.tensor(elements, dtype=torch.float32), []
    if isinstance(value, Path) and is_url(raw_value):  # `Path` collapses the two slashes after the protocol.
        value = to_path(raw_value)
    return value, violations


def find_unknown_options(
    raw_options: dict[str, Any], valid_names: list[str], key_path: KeyPath
) -> list[ConfigViolation]:
    """Return a violation, with a suggestion, for each key of `raw_options` that is not in `valid_names`."""
    return [
        ConfigViolation((*key_path, name), f"unknown option. {format_suggestion(name, valid_names)}")
        for name in raw_options
        if name not in valid_names
    ]


def resolve_constructor(
    component_type: str, config: Component, config_path: str, **injected_values: Any
) -> tuple[registry.Factory, dict[str, Any]]:
    """Return a component's constructor, and its validated arguments with the `injected_values` that it declares.

    Raises `InputError`, naming the dotted `config_path`, for the first invalid option.
    """
    factory = registry.resolve_component(component_type, config.type)
    signature = get_signature(component_type, factory)
    arguments, violations = check_options(signature, config.options, (config_path,))
    if violations:
        raise InputError(f"{format_key_path(violations[0].key_path)}: {violations[0].message}")
    return factory, arguments | {name: injected_values[name] for name in signature.injected_arguments}


def build_component(component_type: str, config: Component, config_path: str, **injected_values: Any) -> Any:
    """Construct a component, or bind the options of a user function. See `resolve_constructor` for the arguments."""
    factory, arguments = resolve_constructor(component_type, config, config_path, **injected_values)
    if _is_called_repeatedly(component_type, factory):
        return partial(factory, **arguments)
    try:
        return factory(**arguments)
    except ValueError as error:  # torch raises ValueError for an invalid option.
        if isinstance(error, InputError) or config.type.startswith("torch."):
            raise InputError(f"{config_path} ({config.type}): {error}") from None
        raise
