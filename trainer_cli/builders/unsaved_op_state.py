"""Detecting state that custom ops acquire during training. A loaded model constructs them again, and lacks it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer_cli.data.pipeline import Pipeline
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.state.snapshot import ChangeDetector, StateBackup, digest_contents, rollback_changes

_COMPARED_ROW_COUNT = 16


class UnsavedOpStateCheck:
    """Compares a batch from the live ops and collate function with one from their state at construction.

    Scalar attributes of ops are saved with the model, so they keep their live values. A cache changes no batch.
    """

    def __init__(self, runner: Runner) -> None:
        loader = runner.train_dataloader
        self._pipeline = loader.pipeline.drop_training_ops().drop_debug_ops()
        self._custom_pipeline = Pipeline(named_op for named_op in self._pipeline.ops if named_op.is_user_defined)
        self.components = {f"ops.{named_op.name}": named_op.op for named_op in self._custom_pipeline.ops}
        self.components |= {name: value for name, value in loader.get_user_components().items() if name == "collate"}
        self._unvisited_objects = {
            "runner": runner,
            "model": runner.model,
            "task": runner.task,
            "dataset": loader.source_dataset,
        }
        self._constructed_state = StateBackup(self.components, self._unvisited_objects)
        self._change_detector = ChangeDetector(self.components)

    def check_after_first_epoch(self, runner: Runner) -> None:
        if runner.epoch == 1 and runner.batch_idx == 0:
            self.check_batches(runner)

    def check_batches(self, runner: Runner) -> None:
        """Raise `InputError` on all ranks if the batches differ on any rank."""
        may_have_changed = self._change_detector.has_opaque_state() or self._change_detector.find_first_change()
        if runner.group.all_reduce_max([int(bool(may_have_changed) and self._has_different_batches(runner))])[0]:
            names = format_truncated_list(f"data.{name}" for name in self.components)
            raise InputError(
                f"The state of {names} has changed during training in a way that changes the batches. A loaded model "
                "restores only an op's numbers, strings and flat lists of them, so its inputs would differ. Compute "
                "other state in the constructor, keep it in the model, or set `training_only: true`. If the saved "
                "model should lack it, set train.allow: [unsaved_data_state]."
            )

    def _has_different_batches(self, runner: Runner) -> bool:
        roots = self.components | {f"constructed {name}": obj for name, obj in self._constructed_state.objects.items()}
        # The remaining ops may depend on those for training, as on a crop to one size.
        with rollback_changes(roots, self._unvisited_objects), suppress(Exception):
            live_digests = self._digest_batch(runner)
            if live_digests == self._digest_batch(runner):  # Otherwise an op depends on something such as the time.
                scalar_state = self._custom_pipeline.state_dict()
                self._constructed_state.restore_objects()
                self._custom_pipeline.load_state_dict(scalar_state)
                return live_digests != self._digest_batch(runner)
        return False

    def _digest_batch(self, runner: Runner) -> list[str]:
        training_loader: Any = runner.train_dataloader
        loader = replace(training_loader, pipeline=self._pipeline)
        batch = loader.read_random_batch(_COMPARED_ROW_COUNT, seed=0) or loader.get_first_batch(_COMPARED_ROW_COUNT)
        return [digest_contents(leaf.cpu()) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
