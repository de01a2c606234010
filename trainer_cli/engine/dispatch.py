"""Calling hooks and data callbacks. The list of methods for each stage is built once."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

from trainer_cli.config.schema import parse_priority
from trainer_cli.data.callbacks import DataCallback, DataContext
from trainer_cli.engine.hook import Hook, overrides_method
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import fork_global_rngs

StageMethod = Callable[..., None]


class HookDispatcher:
    """Calls hooks in order of priority. The constructor raises `InputError` for an invalid hook."""

    def __init__(self, hooks: Mapping[str, Hook], validate: bool = True) -> None:
        if validate:
            for name, hook in hooks.items():
                _validate_plugin(name, hook, Hook, Hook.stages)
        self.by_name = dict(sorted(hooks.items(), key=lambda item: parse_priority(item[1].priority)))
        self.by_stage: dict[str, list[StageMethod]] = {stage: [] for stage in Hook.stages}
        for hook in self.by_name.values():
            for stage in hook.get_triggered_stages():
                method = _adapt_to_positional_arguments(hook, stage)
                if hook.observes_only and not is_built_in_hook(hook):
                    method = _isolate_global_rngs(method)
                self.by_stage[stage].append(method)

    def select_provisional_hooks(self) -> "HookDispatcher":
        """Return a dispatcher for the hooks that run in a provisional validation."""
        hooks = {name: hook for name, hook in self.by_name.items() if hook.runs_in_provisional_validation}
        return HookDispatcher(hooks, validate=False)

    def replay_stage(self, stage: str, runner: Any) -> None:
        """Call `stage` again on resume, to repeat side effects that are not saved.

        A hook may fail if its effect is already applied, as when it removes a layer. The error is logged, since the
        saved state is restored afterwards.
        """
        for method in self.by_stage[stage]:
            try:
                method(runner)
            except Exception as error:
                log.info(f"Ignored an error from repeating {getattr(method, '__qualname__', stage)} on resume: {error}")

    def call_stage(self, stage: str, *arguments: Any) -> None:
        """Call every hook that implements `stage`."""
        for method in self.by_stage[stage]:
            method(*arguments)


class CallbackDispatcher:
    """Calls data callbacks in config order. The constructor raises `InputError` for an invalid callback."""

    def __init__(self, callbacks: Mapping[str, DataCallback]) -> None:
        for name, callback in callbacks.items():
            _validate_plugin(name, callback, DataCallback, DataCallback.events)
        self.by_name = dict(callbacks)
        self._by_event = {
            event: [callback for callback in callbacks.values() if overrides_method(callback, DataCallback, event)]
            for event in DataCallback.events
        }

    def call_event(self, event: str, context: DataContext) -> None:
        """Call every callback that implements `event`. A step event fires once in each `step_size` steps."""
        for callback in self._by_event[event]:
            if "step" not in event or (context.cur_step_num_in_epoch - 1) % callback.step_size == 0:
                getattr(callback, event)(context)


def is_built_in_hook(hook: Hook) -> bool:
    return has_capability(type(hook), Capability.BUILT_IN)


def _validate_plugin(name: str, plugin: object, base_class: type, stage_names: tuple[str, ...]) -> None:
    class_name = type(plugin).__name__
    if not isinstance(plugin, base_class):
        raise InputError(f"'{name}' is a {class_name}, which does not derive from trainer_cli.{base_class.__name__}.")
    if hasattr(plugin, "state_dict") != hasattr(plugin, "load_state_dict"):
        raise InputError(
            f"'{name}' ({class_name}) needs both state_dict and load_state_dict to restore its state on resume."
        )
    inherited_names = set(dir(base_class))
    for attribute in vars(type(plugin)):
        if attribute not in inherited_names and (suggestion := _find_similar_stage(attribute, stage_names)):
            log.warning(f"{class_name}.{attribute} is never called by the runner. Did you mean {suggestion}?")


@cache
def _find_similar_stage(attribute: str, stage_names: tuple[str, ...]) -> str | None:
    return next(iter(difflib.get_close_matches(attribute, stage_names, n=1, cutoff=0.8)), None)


def _isolate_global_rngs(method: StageMethod) -> StageMethod:
    """Return `method` wrapped to run with forked global random generators.

    An observer may be added on resume, so it must not advance the generators that training uses.
    """

    @wraps(method)
    def call_with_forked_rngs(runner: Any, *arguments: Any) -> None:
        with fork_global_rngs(None, runner.group.device):
            method(runner, *arguments)

    return call_with_forked_rngs


def _adapt_to_positional_arguments(hook: Hook, stage: str) -> StageMethod:
    """Return the `stage` method of `hook` as a function of positional arguments, or raise `InputError`.

    mmengine passes every argument after the runner by keyword, so a ported hook may accept only `**kwargs`.
    """
    method = getattr(hook, stage)
    argument_names = _list_stage_arguments(stage)
    if _accepts_arguments(method, None, *argument_names):
        return method
    if _accepts_arguments(method, None, **dict.fromkeys(argument_names)):
        return lambda runner, *arguments: method(runner, **dict(zip(argument_names, arguments, strict=True)))
    expected_signature = ", ".join(["self", "runner", *argument_names])
    raise InputError(
        f"{type(hook).__name__}.{stage} has the wrong signature {inspect.signature(method)}. "
        f"It should take ({expected_signature})."
    )


@cache
def _list_stage_arguments(stage: str) -> list[str]:
    """Return the names of the arguments that `stage` receives after the runner."""
    return list(inspect.signature(getattr(Hook, stage)).parameters)[2:]


def _accepts_arguments(method: StageMethod, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(method).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
