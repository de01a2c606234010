"""Finding and copying the user's code and files that a model needs."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from trainer_cli import registry
from trainer_cli.config.components import ComponentNode, list_components_recursively
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.sources.paths import iterate_path_options, may_be_output_option
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.utils import user_code

_TRAINING_COMPONENT_TYPES = ("source", "hook", "callback")  # Their files are data and outputs.


def _list_custom_components(config: TrainerConfig) -> list[ComponentNode]:
    return [component for component in list_components_recursively(config.to_dict()) if not component.is_built_in]


def list_user_modules(model: LoadedModel) -> list[str]:
    """Return the modules in `imports`, and those that define custom components.

    Raises `InputError` if a component is defined in the running script, which cannot be imported.
    """
    config = model.model_context.config
    module_names = [Path(entry).stem if entry.endswith(".py") else entry for entry in config.imports]
    for component in _list_custom_components(config):
        with suppress(InputError):  # A task resolves the names of its own metrics.
            module_names.append(registry.resolve_component(component.component_type, component.type).__module__)
        if "__main__" in module_names:
            raise InputError(
                f"--format mlflow cannot include {component.type}, which is defined in the running script or notebook. "
                "Move it to a .py file, and list that in `imports`."
            )
    return list(dict.fromkeys(module_names))


def copy_user_code(module_names: list[str], code_directory: Path) -> list[str]:
    """Copy the user files that the modules can import, and return their paths relative to `code_directory`."""
    paths = set()
    roots = {Path(entry).absolute() for entry in sys.path}
    for module_name in module_names:
        segments = module_name.split(".")
        for end in range(1, len(segments) + 1):
            paths |= user_code.find_reachable_user_files(".".join(segments[:end]))
        for path in user_code.get_user_module_files([module_name]):
            roots.add(path.parents[len(segments) - (path.name != "__init__.py")])
    loaded_paths = {path: name for name in list(sys.modules) for path in user_code.get_user_module_files([name])}
    relative_paths = []
    for path in sorted(paths):
        if path in loaded_paths and loaded_paths[path] != "__main__":
            depth = loaded_paths[path].count(".") + (path.name == "__init__.py")
            root = path.parents[depth]
        else:  # It is imported inside a function that has not run.
            root = next((parent for parent in path.parents if parent in roots), path.parent)
        relative_path = path.relative_to(root)
        (code_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, code_directory / relative_path)
        relative_paths.append(relative_path.as_posix())
    return relative_paths


def copy_option_files(config: TrainerConfig, data_directory: Path) -> dict[str, str]:
    """Copy the files and directories that custom components' options name, and return their new paths by config key."""
    relative_paths: dict[str, str] = {}
    for component in _list_custom_components(config):
        if component.component_type in _TRAINING_COMPONENT_TYPES:
            continue
        for option, path in iterate_path_options(component.options):
            if may_be_output_option(option) or data_directory.resolve().is_relative_to(path.resolve()):
                continue
            relative_path = Path("files", str(len(relative_paths)), path.resolve().name)
            (data_directory / relative_path).parent.mkdir(parents=True)
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, data_directory / relative_path)
            relative_paths[".".join([*map(str, component.key_path), option])] = relative_path.as_posix()
    return relative_paths
