"""Name every stateful object of a run, and capture and restore their state on all ranks."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from torch import Tensor

from trainer_cli.checkpoint.migrations.v1_training_state import restore_state_v1
from trainer_cli.checkpoint.weights import Weights, get_model_weights, load_weights
from trainer_cli.data.dataset_edits import DatasetEdits
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.dispatch import is_built_in_hook
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.reference_model import REFERENCE_ENTRY
from trainer_cli.optim.optimizer_wrapper import TorchSchedule
from trainer_cli.state.code_names import import_required_modules
from trainer_cli.state.saved_state import SavedState
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.state.state_map import StateEntry, StateMap
from trainer_cli.state.state_methods import find_state_methods
from trainer_cli.state.tree import decode_tree, encode_tree
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.digests import digest_bytes, digest_values
from trainer_cli.utils.randomness import get_global_rng_state, set_global_rng_state
from trainer_cli.utils.tensors import is_sharded, view_as_bytes

if TYPE_CHECKING:
    from trainer_cli.engine.runner import Runner

# The entries in which a rank differs from rank zero, by `(SavedState field, name)`. None marks a missing entry.
RankOverrides = dict[tuple[str, str], Any]
_EncodedEntry = tuple[Any, dict[str, Tensor]]


@dataclass
class ResumeState:
    """The state of the checkpoint that a run resumes from."""

    name: str
    weights: Weights
    saved_state: SavedState
    position: dict[str, int]
    stopped_early: bool
    hook_entries: dict[str, Any]
    generators: list[dict[str, Any]]  # The global RNG state of each rank.
    config_has_changed: bool = False
    format_1: dict[str, Any] = field(default_factory=dict)  # For format 1, the state of the model and the optimizer.


def get_inference_entries(forward_pass: ForwardPass) -> dict[str, StateEntry]:
    """Return the entries whose state evaluation and prediction need."""
    return {
        "model": StateEntry(forward_pass.model, for_inference=True),
        "task": StateEntry(forward_pass.task, for_inference=True),
    }


def get_state_entries(runner: Runner) -> dict[str, StateEntry]:
    """Return all entries of a run. Their names are stored keys."""
    entries = get_inference_entries(runner.forward_pass)
    for name, wrapper in runner.step.optimizer_wrappers.items():
        entries[f"optimizers.{name}"] = StateEntry(wrapper.optimizer)
        entries[f"rates.{name}"] = StateEntry(wrapper, by_attributes=False)
        schedule = wrapper.schedule
        if schedule:
            scheduler = schedule.scheduler if isinstance(schedule, TorchSchedule) else schedule
            entries[f"schedules.{name}"] = StateEntry(scheduler)
    if reference := runner.forward_pass.context.reference:
        entries[REFERENCE_ENTRY] = StateEntry(reference, by_attributes=False)
    entries["step"] = StateEntry(runner.step, by_attributes=not has_capability(type(runner.step), Capability.BUILT_IN))

    loader = runner.train_dataloader
    plugins_by_prefix: dict[str, Any] = {
        "hooks": runner.hooks.by_name,
        "data.callbacks": runner.callbacks.by_name,
        "data": loader.get_user_components(),
    }
    for prefix, plugins in plugins_by_prefix.items():
        entries |= {f"{prefix}.{name}": _create_plugin_entry(plugin) for name, plugin in plugins.items()}

    entries |= {name: StateEntry(edits) for name, edits in _get_dataset_edits(runner).items()}

    # User objects may refer to any of these. Only those with a state_dict are saved.
    shared_objects = {
        "journal": runner.journal,
        "metrics": runner.metrics,
        "loader": loader,
        "ops": loader.pipeline,
        "runner": runner,
        "config": runner.config,
        "group": runner.group,
        "dataset": loader.source_dataset,
    }
    shared_objects |= {f"config.{name}": section for name, section in runner.config if isinstance(section, BaseModel)}
    return entries | {name: StateEntry(obj, by_attributes=False) for name, obj in shared_objects.items()}


def _get_dataset_edits(runner: Runner) -> dict[str, DatasetEdits]:
    """Return the hooks' edits of each dataset by entry name, except for a training set that has a state_dict."""
    return {
        f"dataset_edits.{split}": edits
        for split, loader in runner.loaders.items()
        if isinstance(loader, IndexedLoader) and (edits := loader.source.edits)
        if edits.dataset is not runner.train_dataloader.source_dataset or not find_state_methods(edits.dataset)
    }


def _create_plugin_entry(plugin: object) -> StateEntry:
    """Return the entry of `plugin`, which uses reflection only if it has no state_dict and can affect results."""
    is_explicit = hasattr(plugin, "state_dict") or getattr(plugin, "observes_only", False)
    return StateEntry(plugin, by_attributes=not is_explicit)


class RunState:
    """The state of a runner's objects, relative to their state when it was constructed."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.group = runner.group
        self.state_map = StateMap(get_state_entries(runner), lambda: get_model_weights(runner.model), self.group.device)

    def capture_state(self) -> tuple[SavedState, dict[str, Any]]:
        """Return the state that inference needs, and the tree for state.json. It is a collective operation."""
        runner = self.runner
        for edits in _get_dataset_edits(runner).values():
            edits.collect_changes()
        inference_state, training_state = self.state_map.capture_state()
        training_state.unserializable = self._merge_across_ranks(training_state.unserializable)
        return inference_state, {
            "position": {"pass": runner.epoch, "step": runner.iter},
            "stopped_early": runner.stopped_early,
            "plan": asdict(runner.plan),
            "generators": self.group.all_gather_object(get_global_rng_state(self.group.device)),
            "saved": vars(training_state),
            "by_process": _gather_rank_overrides(inference_state.merge(training_state), self.group),
        }

    def find_unserializable(self) -> dict[str, str]:
        """Describe the values that cannot be saved on any rank, by name. It is a collective operation."""
        _, training_state = self.state_map.capture_state()
        return self._merge_across_ranks(training_state.unserializable)

    def _merge_across_ranks(self, local_entries: dict[str, str]) -> dict[str, str]:
        merged_entries: dict[str, str] = {}
        for rank_entries in self.group.all_gather_object(local_entries):
            merged_entries |= rank_entries
        return merged_entries

    def load_state_dicts(self, resume_state: ResumeState) -> None:
        """Load the state_dicts that the hooks' startup stages may read. Call `restore_state` after those stages."""
        names = [name for name, entry in self.state_map.entries.items() if not entry.by_attributes]
        self.state_map.load_state_dicts(resume_state.saved_state, names)

    def restore_state(self, resume_state: ResumeState) -> None:
        """Restore all objects, the weights and the global RNG state."""
        runner = self.runner
        saved_state = resume_state.saved_state
        if resume_state.format_1:
            self.state_map.load_state_dicts(saved_state, saved_state.state_dicts)
            restore_state_v1(resume_state.format_1, runner.model, runner.optimizer)
        else:
            import_required_modules(saved_state.get_code_names())
            self.state_map.restore_state(saved_state, resume_state.config_has_changed)
        for edits in _get_dataset_edits(runner).values():
            edits.apply_changes()
        load_weights(runner.model, resume_state.weights, resume_state.name)
        for wrapper in runner.step.optimizer_wrappers.values():
            wrapper.align_state_with_parameters()
            if resume_state.config_has_changed:
                wrapper.apply_configured_learning_rates()
        if resume_state.config_has_changed:
            runner.forward_pass.train()  # Other layers may be frozen now.
        if len(resume_state.generators) == self.group.size:
            set_global_rng_state(resume_state.generators[self.group.rank], self.group.device)

    def rollback_hook_changes(self) -> AbstractContextManager[None]:
        """Return a context manager that undoes the changes to custom hooks, whose forward hooks may record values."""
        hooks = {
            f"hooks.{name}": hook for name, hook in self.runner.hooks.by_name.items() if not is_built_in_hook(hook)
        }
        other_objects = {name: entry.obj for name, entry in self.state_map.entries.items() if name not in hooks}
        return rollback_changes(hooks, other_objects, keep_parameters=True)

    @contextmanager
    def use_checkpoint_state(self, weights: Weights, attributes: SavedState | None, name: str) -> Iterator[None]:
        """Load the `weights` and `attributes` of the checkpoint `name` into the model and task during the block."""
        with self.state_map.rollback_changes(only_inference=True):
            if attributes:
                self.state_map.restore_state(attributes, config_has_changed=False, only_inference=True)
            load_weights(self.runner.model, weights, name)
            yield


def _gather_rank_overrides(saved_state: SavedState, group: ProcessGroup) -> list[RankOverrides]:
    if group.size == 1:
        return []
    local_entries = _encode_rank_specific_entries(saved_state)
    local_digests = {key: _digest_entry(entry) for key, entry in local_entries.items()}
    rank_zero_digests = group.all_gather_object(local_digests)[0]
    differing_entries: dict[tuple[str, str], _EncodedEntry | None] = {}
    for key in rank_zero_digests | local_digests:
        if key not in local_entries:
            differing_entries[key] = None
        elif rank_zero_digests.get(key) != local_digests[key]:
            encoded_tree, tensors = local_entries[key]
            differing_entries[key] = (
                encoded_tree,
                {tensor_key: tensor.cpu() for tensor_key, tensor in tensors.items()},
            )
    return [
        {key: entry and decode_tree(entry[0], entry[1], group.device) for key, entry in rank_entries.items()}
        for rank_entries in group.all_gather_object(differing_entries)
    ]


def _encode_rank_specific_entries(saved_state: SavedState) -> dict[tuple[str, str], _EncodedEntry]:
    entries = {}
    for section in ("objects", "state_dicts", "initial_values"):
        for name, entry in vars(saved_state)[section].items():
            if name.startswith("optimizers."):  # All ranks apply the same gradients.
                continue
            tensors: dict[str, Tensor] = {}
            encoded_tree = encode_tree(entry, tensors)
            if not any(map(is_sharded, tensors.values())):  # Each rank writes its own shards.
                entries[section, name] = (encoded_tree, {key: tensor.detach() for key, tensor in tensors.items()})
    return entries


def _digest_entry(entry: _EncodedEntry) -> str:
    encoded_tree, tensors = entry
    return digest_values(json.dumps(encoded_tree), [digest_bytes(view_as_bytes(tensor)) for tensor in tensors.values()])


def apply_rank_overrides(saved_state: SavedState, overrides_by_rank: list[RankOverrides], group: ProcessGroup) -> None:
    """Apply this rank's overrides to `saved_state`. If the process count has changed, all ranks use rank 0's state."""
    if len(overrides_by_rank) != group.size:
        return
    for (section, name), entry in overrides_by_rank[group.rank].items():
        vars(saved_state)[section].pop(name, None)
        if entry is not None:
            vars(saved_state)[section][name] = entry
