"""The names that built-in classes write into checkpoints are pinned in stored_keys.json.

If a test here fails, stored runs may no longer load. Add a migration to `trainer_cli/checkpoint/migrations`, and then
update the pinned names with `PYTHONPATH=tests python tests/checkpoint/test_stored_keys.py`.
"""

import dataclasses
import dis
import functools
import importlib
import inspect
import itertools
import json
import pkgutil
from pathlib import Path

from helpers import run_training
from pydantic import BaseModel
from torch import nn

import trainer_cli
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.checkpoint.migrations import v2_fields, v2_objects
from trainer_cli.config.schema import Section
from trainer_cli.data.ops.base import BatchOp
from trainer_cli.engine.plan import Plan
from trainer_cli.registry import load_attribute, resolve_component
from trainer_cli.serving.routes import RequestBody
from trainer_cli.state.saved_state import SavedState
from trainer_cli.utils.capabilities import Capability, has_capability

PINNED_KEYS_PATH = Path(__file__).with_name("stored_keys.json")
# The keys of these classes' state_dicts are op names, file names, or nested inside the step's.
CLASSES_WITHOUT_STATE_KEYS = {"Pipeline", "TensorBoard", "LossScaler"}


@functools.cache
def list_package_classes():
    classes = []
    for module_info in pkgutil.walk_packages(trainer_cli.__path__, "trainer_cli."):
        if not module_info.name.endswith("__main__"):
            members = inspect.getmembers(importlib.import_module(module_info.name), inspect.isclass)
            classes += [cls for _, cls in members if cls.__module__ == module_info.name]
    return classes


def list_stored_models():
    models = [cls for cls in list_package_classes() if issubclass(cls, BaseModel)]
    return [cls for cls in models if not issubclass(cls, Section | RequestBody)]


def list_assigned_attributes(cls):
    """Return the attributes of `self` that the methods of `cls` and its bases in the package assign."""
    attributes = set()
    for base in set(cls.__mro__) & set(list_package_classes()):
        for method in filter(inspect.isfunction, vars(base).values()):
            for previous_instruction, instruction in itertools.pairwise(dis.get_instructions(method)):
                names = previous_instruction.argval  # From Python 3.13 on, one instruction may load two variables.
                if instruction.opname == "STORE_ATTR" and "self" in (names[-1:] if type(names) is tuple else [names]):
                    attributes.add(instruction.argval)
    return sorted(attributes.difference(getattr(cls, "not_saved", ())))


def collect_stored_keys():
    keys = {f"fields of {cls.__name__}": sorted(cls.model_fields) for cls in list_stored_models()}
    for cls in (Plan, Preprocessing, SavedState):
        keys[f"fields of {cls.__name__}"] = sorted(field.name for field in dataclasses.fields(cls))
    for cls in list_package_classes():
        if "state_keys" in vars(cls):
            keys[f"state_dict of {cls.__name__}"] = sorted(cls.state_keys)
        if issubclass(cls, nn.Module) and has_capability(cls, Capability.BUILT_IN):
            keys[f"attributes of {cls.__module__}:{cls.__name__}"] = list_assigned_attributes(cls)
        if issubclass(cls, BatchOp) and has_capability(cls, Capability.BUILT_IN):
            keys[f"settings of {cls.__name__}"] = [name for name in list_assigned_attributes(cls) if name[0] != "_"]
    return dict(sorted(keys.items()))


def test_stored_keys_match_pinned_keys():
    assert collect_stored_keys() == json.loads(PINNED_KEYS_PATH.read_text())


def test_stored_models_forbid_unknown_fields():
    assert [cls.__name__ for cls in list_stored_models() if cls.model_config.get("extra") != "forbid"] == []


def test_classes_with_state_dict_declare_state_keys():
    classes = [cls for cls in list_package_classes() if {"state_dict", "get_extra_state"} & vars(cls).keys()]
    assert {cls.__name__ for cls in classes if "state_keys" not in vars(cls)} == CLASSES_WITHOUT_STATE_KEYS


def test_migrations_rename_to_existing_names():
    for old_path in v2_objects._CLASS_PATHS | v2_objects._ATTRIBUTE_NAMES:
        cls = load_attribute(v2_objects._CLASS_PATHS.get(old_path, old_path))
        assert set(v2_objects._ATTRIBUTE_NAMES.get(old_path, {}).values()) <= set(list_assigned_attributes(cls))
    for encoder_name, new_names in v2_fields._ENCODER_FIELDS.items():
        assert set(new_names.values()) <= resolve_component("encoder", encoder_name).model_fields.keys()


def test_built_in_objects_store_only_declared_keys_and_no_attributes(stochastic_cnn_config):
    runner = run_training(
        "train.num_passes=1", "hooks.ema={}", "hooks.early_stopping={}", "hooks.time_limit={hours: 1}"
    )
    inference_state, training_state = runner.state.state_map.capture_state()
    assert not inference_state.objects
    torch_state_prefixes = ("optimizers.main.state", "optimizers.main.param_groups")
    assert [name for name in training_state.objects if not name.startswith(torch_state_prefixes)] == []
    for name, state_dict in training_state.state_dicts.items():
        if name != "ops":
            assert set(state_dict) <= set(runner.state.state_map.entries[name].obj.state_keys)


if __name__ == "__main__":
    lines = [f"  {json.dumps(name)}: {json.dumps(keys)}" for name, keys in collect_stored_keys().items()]
    PINNED_KEYS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
