"""Removing hooks from a config by their declared capabilities."""

from trainer_cli import registry
from trainer_cli.config.schema import Component, TrainerConfig
from trainer_cli.utils.capabilities import Capability, has_capability


def exclude_hooks(config: TrainerConfig, *capabilities: Capability) -> TrainerConfig:
    """Return `config` without the built-in hooks that declare any of `capabilities`. No user code is imported."""

    def is_excluded(hook: Component | None) -> bool:
        if hook is None or not registry.is_built_in("hook", hook.type):
            return False
        hook_class = registry.resolve_component("hook", hook.type)
        return any(has_capability(hook_class, capability) for capability in capabilities)

    hooks = {name: hook for name, hook in config.hooks.items() if not is_excluded(hook)}
    return config.model_copy(update={"hooks": hooks})
