"""Finding a command's config, and merging it with overrides and flags."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from trainer_cli.checkpoint import lookup, reader
from trainer_cli.checkpoint.names import format_epoch_checkpoint_name
from trainer_cli.checkpoint.remote.mirror import resolve_run_path
from trainer_cli.config import merging, yaml_io
from trainer_cli.config.diff import get_result_affecting_settings
from trainer_cli.config.merging import Overrides, Tree
from trainer_cli.config.migrations import add_missing_keys, remove_neutral_keys
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.config.trust import check_untrusted_config, find_foreign_urls
from trainer_cli.config.validation import replace_train_settings, to_absolute_path, validate_config
from trainer_cli.config.yaml_io import LocatedKey
from trainer_cli.errors import InputError
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.urls import find_urls, replace_local_paths_with_urls

ConfigSource = str | Path | Mapping[str, Any]
_NON_INHERITED_TRAIN_KEYS = ("save_dir", "start_pass", "init_model_path")


@dataclass(frozen=True)
class TrainerConfigHelper:
    """A validated config, with the merged tree that additional overrides apply to."""

    config: TrainerConfig
    config_name: str  # The file that the config came from, or the last of several.
    _tree: Tree

    @classmethod
    def from_flags(
        cls,
        config: ConfigSource | Sequence[ConfigSource] = (),
        save_dir: str | Path | None = None,
        init_model_path: str | Path | None = None,
        start_pass: int | None = None,
        num_passes: int | None = None,
        overrides: Overrides = (),
        trust_code: bool = False,
        key: bytes | None = None,
    ) -> Self:
        """Merge, in increasing precedence: defaults, `base` files, `config` in order, `overrides`, and the named flags.

        Without `config`, the stored config of `init_model_path` or `save_dir` is used. It may name user code only
        with `trust_code`, and `key` decrypts it. Raise `InputError` if the result is invalid.
        """
        flag_values = {
            "save_dir": save_dir,
            "init_model_path": init_model_path,
            "start_pass": start_pass,
            "num_passes": num_passes,
        }
        flags = {
            LocatedKey(name, f"--{name.replace('_', '-')}"): str(value) if isinstance(value, Path) else value
            for name, value in flag_values.items()
            if value is not None
        }
        overrides = overrides if isinstance(overrides, Mapping) else list(overrides)

        def apply_arguments(tree: Tree) -> Tree:
            return merging.merge_trees(merging.apply_overrides(tree, overrides), {"train": flags})

        sources = [config] if isinstance(config, str | Path | Mapping) else list(config or ())
        if sources:
            name = "config" if isinstance(sources[-1], Mapping) else str(sources[-1])
            layers = itertools.chain.from_iterable(map(_iterate_source_layers, sources))
            return cls._from_tree(apply_arguments(merging.merge_layers(layers)), name)
        train_arguments = apply_arguments({})["train"]
        stored_tree, name = _read_stored_config(train_arguments, key)
        inherited_tree = _inherit_stored_config(stored_tree, name, trust_code, for_training=True)
        helper = cls._from_tree(apply_arguments(inherited_tree), name)
        helper.config._from_run = not train_arguments.get("init_model_path")
        if not trust_code:
            helper._mark_untrusted_urls(stored_tree, overrides)
        return helper

    @classmethod
    def from_saved(cls, saved_model: reader.SavedModel, overrides: Overrides = (), trust_code: bool = False) -> Self:
        """Return the config of a saved model for inference, with `overrides` applied."""
        stored_tree, name = _read_model_config(saved_model)
        tree = _inherit_stored_config(stored_tree, name, trust_code, for_training=False)
        helper = cls._from_tree(merging.apply_overrides(tree, overrides), name)
        if not trust_code:
            helper._mark_untrusted_urls(tree, overrides)
        return helper

    def _mark_untrusted_urls(self, stored_tree: Tree, overrides: Overrides) -> None:
        """Record the foreign URLs in a stored config, except those that the user also passed in `overrides`."""
        user_strings = list(find_urls(dict(overrides))) if isinstance(overrides, Mapping) else overrides
        foreign_urls = find_foreign_urls(stored_tree, self.config_name)
        self.config._untrusted_urls = frozenset(
            url for url in foreign_urls if not any(url in user_string for user_string in user_strings)
        )

    @classmethod
    def _from_tree(cls, tree: Tree, name: str) -> Self:
        config = validate_config(tree)
        init_model_path = config.train.init_model_path
        if init_model_path and not init_model_path.startswith("hf://"):
            config = replace_train_settings(config, init_model_path=str(to_absolute_path(init_model_path)))
        if config.train.save_dir is None:
            suffix = digest_values(remove_neutral_keys(get_result_affecting_settings(config.to_dict())))[:8]
            config = replace_train_settings(config, save_dir=to_absolute_path(f"runs/{Path(name).stem}-{suffix}"))
        return cls(config, name, tree)

    def with_overrides(self, *overrides: str | Overrides, **train_keys: Any) -> Self:
        """Return a copy with `overrides` (strings such as `"optimizer.lr=0.1"`, lists or dicts) and `train_keys`."""
        tree = self._tree
        train_overrides = {f"train.{key}": value for key, value in train_keys.items()}
        for override in (*overrides, train_overrides):
            tree = merging.apply_overrides(tree, [override] if isinstance(override, str) else override)
        config = self._from_tree(tree, self.config_name).config
        config._from_run = self.config._from_run
        config._untrusted_urls = self.config._untrusted_urls
        return replace(self, config=config, _tree=tree)

    @property
    def has_data(self) -> bool:
        return self.config.data.train is not None

    @property
    def has_val_data(self) -> bool:
        return bool(self.config.data.val or (self.has_data and self.config.data.holds_out))

    @property
    def has_test_data(self) -> bool:
        return self.config.data.test is not None


def _iterate_source_layers(source: ConfigSource) -> Iterable[Any]:
    if isinstance(source, Mapping):
        return merging.iterate_layers(dict(source), Path("config"))
    return merging.iterate_layers(yaml_io.read_file(Path(source)), Path(source))


def _read_stored_config(train_arguments: Tree, key: bytes | None) -> tuple[Tree, str]:
    """Return the stored config and its name from `init_model_path`, the `start_pass` checkpoint or `save_dir`."""
    if train_arguments.get("init_model_path"):
        return _read_model_config(lookup.open_saved_model(str(train_arguments["init_model_path"]), key))
    save_dir = train_arguments.get("save_dir")
    if not save_dir:
        raise InputError(
            "Neither --config nor --save-dir is set. Pass a config with --config, or a run to resume with "
            "--save-dir. `trainer init` writes a config."
        )
    run_directory = resolve_run_path(save_dir)
    start_epoch = yaml_io.infer_scalar_types(train_arguments.get("start_pass"))
    if isinstance(start_epoch, int):
        checkpoint_directory = run_directory / format_epoch_checkpoint_name(start_epoch - 1)
        if checkpoint_directory.exists():
            return _read_model_config(lookup.open_saved_model(checkpoint_directory))
    config_file = run_directory / reader.CONFIG_FILE
    if not config_file.exists():
        raise InputError(f"--save-dir {save_dir} contains no run. To start one, pass --config.")
    return add_missing_keys(yaml_io.read_file(config_file)), replace_local_paths_with_urls(str(config_file))


def _read_model_config(saved_model: reader.SavedModel) -> tuple[Tree, str]:
    return saved_model.read_config_tree(), f"{saved_model.name}/{saved_model.read_config_filename()}"


def _inherit_stored_config(tree: Tree, name: str, trust_code: bool, for_training: bool) -> Tree:
    if not trust_code:
        check_untrusted_config(tree, name, for_training)
    tree = merging.merge_layers(merging.iterate_layers(tree, Path(name)))
    if isinstance(tree.get("train"), dict):
        tree["train"] = {key: value for key, value in tree["train"].items() if key not in _NON_INHERITED_TRAIN_KEYS}
    return tree
