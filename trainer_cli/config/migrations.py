"""The config keys added since format 1, each with its neutral value: the one that keeps the previous behavior."""

from collections.abc import Iterator
from typing import Any

from trainer_cli.config.components import list_components
from trainer_cli.config.merging import Tree, copy_tree, get_node

_ADDED_KEYS: dict[tuple[str, ...], Any] = {
    ("optimizers",): None,
    ("train", "num_steps"): None,
    ("train", "lora"): None,
    ("train", "lora", "options"): {},
    ("train", "data_is_unseen"): False,
    ("train", "allow"): [],
    ("train", "refit"): False,
    ("train", "speedups"): True,
    ("data", "split"): "auto",  # The resolved split is stored in preprocessing.json.
    ("data", "folds"): None,
    ("data", "repeat"): 1,
    ("data", "split_seed"): None,
    ("data", "sampler"): None,
    ("data", "collate"): None,
    ("sweep", "seeds"): None,
}
# The options added to built-in components, by component type and name. "*" matches any name.
_ADDED_OPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("op", "*"): {"keys": None},
    ("hook", "early_stopping"): {"max_degradation": None},
    ("hook", "mlflow"): {"log_model": False},
    ("task", "classification"): {"class_axis": None, "positive": None, "threshold": None, "calibrate": True},
    ("task", "language_model"): {"generation_metrics": None, "max_new_tokens": None},
    ("task", "regression"): {"target_transform": None},
    ("model", "tabular"): {
        "nets": 1,
        "waves": 0,
        "bins": True,
        "gated": False,
        "category_dropout": 0.0,
        "text_size": 64,
        "text_dropout": 0.0,
        "fine_tune": False,
        "clip_quantiles": None,
    },
    ("model", "gpt"): {"rotary": False},
    ("model", "huggingface"): {
        "dtype": "fp32",
        "revision": None,
        "quantization": None,
        "special_tokens": None,
        "options": None,
    },
    ("source", "image_folder"): {"channels": 3},
    ("source", "table"): {
        "header": None,
        "sheet": None,
        "weight": None,
        "label_separator": None,
        "quote": None,
        "skip_lines": None,
        "missing_values": None,
        "allow_empty": None,
        "allow_shift": None,
    },
    ("source", "arrays"): {"subset": None, "allow_shift": False},
    ("source", "shards"): {"missing_values": None},
    ("source", "masks"): {"values": None, "mask_orientation": None},
    ("source", "chat"): {"ignore": None},
    ("source", "text"): {"column": None},
}


def add_missing_keys(stored_config: Tree) -> Tree:
    """Return a stored config with the added keys, so that it keeps its meaning where a new key has another default."""
    tree = copy_tree(stored_config)
    for section, key, neutral_value in _iter_added_keys(tree):
        if neutral_value is not None:
            section.setdefault(key, copy_tree(neutral_value))
    return tree


def remove_neutral_keys(config_dict: Tree) -> Tree:
    """Return a config without the added keys that have no effect, so that its default run directory keeps its name."""
    tree = copy_tree(config_dict)
    for section, key, neutral_value in _iter_added_keys(tree):
        if section.get(key) == neutral_value:
            section.pop(key, None)
    return tree


def _iter_added_keys(tree: Tree) -> Iterator[tuple[Tree, str, Any]]:
    """Yield `(section, key, neutral value)` for each added key whose section is in `tree`."""
    for key_path, neutral_value in _ADDED_KEYS.items():
        section = get_node(tree, key_path[:-1])
        if isinstance(section, dict):
            yield section, key_path[-1], neutral_value
    for component in list_components(tree):
        if not component.is_built_in:
            continue
        for name in ("*", component.type):
            for key, neutral_value in _ADDED_OPTIONS.get((component.component_type, name), {}).items():
                yield component.node, key, neutral_value
