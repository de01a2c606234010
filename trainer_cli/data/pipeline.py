"""The ops of a config, in order. The first ones run on single samples, and the remaining ones on full batches."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, Sample, extract_sample
from trainer_cli.data.collate import RAW_ITEM_KEY, stack_samples
from trainer_cli.data.fields import FieldSpecs
from trainer_cli.data.ops.base import BatchOp, KeyedOp
from trainer_cli.data.ops.debug import DebugOp
from trainer_cli.data.rows import Rows
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.state.settings import SettingChanges, apply_changes, find_changes, get_scalar_settings
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.randomness import SampleRng, derive_seed, find_generators, seed_sample_rngs

# A sampler may draw a row several times in an epoch. Each repeat adds this to the row index, to get a distinct seed.
REPEAT_OFFSET = 2**40


@dataclass(eq=False)
class NamedOp:
    """An op with its name in the pipeline, such as `resize` or `resize#2`.

    Its random values are seeded by that name, so adding another op does not change them.
    """

    name: str
    op: Any
    training_only: bool
    configured_options: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.configured_options = get_scalar_settings(vars(self.op))
        self.generators = find_generators(self.op)

    @property
    def is_user_defined(self) -> bool:
        return not has_capability(type(self.op), Capability.BUILT_IN)

    @property
    def mixes_samples(self) -> bool:
        return bool(getattr(self.op, "mixes_samples", False))

    def apply_to_batch(self, batch: Batch, occurrence_ids: Tensor, seed: int) -> Batch:
        """Apply a `BatchOp`. A sample's random values are determined by `seed` and its entry in `occurrence_ids`."""
        try:
            if self.op.random:
                return self.op(batch, SampleRng(derive_seed(seed, self.name), occurrence_ids))
            return self.op(batch)
        except Exception as error:
            sample_ids = batch["id"].tolist() if isinstance(batch["id"], Tensor) else batch["id"]
            location = f"op {self.name}, sample {format_truncated_list(sample_ids, 3)}"
            raise add_error_location(error, location) from error.__cause__

    def apply_to_sample(self, sample: Sample, occurrence_id: int, seed: int) -> Sample:
        """Apply any op to one sample. Its random values are determined by `seed` and `occurrence_id`."""
        if isinstance(self.op, BatchOp):
            raw_item = {RAW_ITEM_KEY: sample.pop(RAW_ITEM_KEY)} if RAW_ITEM_KEY in sample else {}
            batch = self.apply_to_batch(stack_samples([sample]), torch.tensor([occurrence_id]), seed)
            return extract_sample(batch, 0) | raw_item
        sample_id = sample["id"]
        seed_sample_rngs(derive_seed(seed, self.name, occurrence_id), self.generators)
        try:
            result = self.op(sample)
            if not isinstance(result, dict):
                raise InputError(f"it returned {type(result).__name__}. An op must return the sample as a dict.")
        except Exception as error:
            raise add_error_location(error, f"op {self.name}, sample {sample_id}") from error.__cause__
        return {"id": sample_id} | result


def add_error_location(error: Exception, location: str) -> Exception:
    """Return `error` with `location` as a prefix of its message if it is an `InputError`, and otherwise as a note."""
    if isinstance(error, InputError):
        return InputError(f"In {location}: {error}")
    error.add_note(f"In {location}.")
    return error


class Pipeline:
    """A sequence of ops. Derived pipelines share the same op objects."""

    def __init__(self, ops: Iterable[NamedOp] = ()) -> None:
        self.ops = list(ops)

    @classmethod
    def from_ops(cls, ops: Iterable[tuple[str, Any, bool]]) -> "Pipeline":
        """Build a pipeline from `(name, op, training_only)` triples. Random ops are always for training only."""
        name_counts = Counter[str]()
        named_ops = []
        for name, op, training_only in ops:
            name_counts[name] += 1
            unique_name = name if name_counts[name] == 1 else f"{name}#{name_counts[name]}"
            named_ops.append(NamedOp(unique_name, op, training_only or getattr(op, "random", False)))
        return cls(named_ops)

    def get_ops_by_name(self) -> dict[str, Any]:
        return {named_op.name: named_op.op for named_op in self.ops}

    def set_field_specs(self, field_specs: FieldSpecs) -> None:
        """Assign the source's `field_specs`, which identify its masks, to each `KeyedOp`."""
        for named_op in self.ops:
            if isinstance(named_op.op, KeyedOp):
                named_op.op.field_specs = dict(field_specs)

    def drop_training_ops(self) -> "Pipeline":
        """Return a pipeline without the ops that are for training only."""
        return Pipeline(named_op for named_op in self.ops if not named_op.training_only)

    def drop_debug_ops(self) -> "Pipeline":
        """Return a pipeline without the debug ops."""
        return Pipeline(named_op for named_op in self.ops if not isinstance(named_op.op, DebugOp))

    def split_ops(self, rows: Rows, all_by_sample: bool = False) -> tuple[list[NamedOp], list[NamedOp]]:
        """Return the ops that run on each sample of `rows`, and those that then run on full batches.

        With `all_by_sample`, only ops that mix samples run on batches. Raises `InputError` if such an op precedes one
        that needs single samples.
        """
        split_index = 0
        shapes_may_differ = rows.reads_per_sample
        for index, named_op in enumerate(self.ops):
            if not isinstance(named_op.op, BatchOp) or (all_by_sample and not named_op.mixes_samples):
                split_index = index + 1
            if shapes_may_differ and getattr(named_op.op, "sets_size", False):
                split_index = index + 1
                shapes_may_differ = False
        sample_ops = self.ops[:split_index]
        for named_op in sample_ops:
            if named_op.mixes_samples:
                raise InputError(
                    f"data.ops: {named_op.name} requires full batches, but {sample_ops[-1].name} runs on single "
                    f"samples. Move {named_op.name} after {sample_ops[-1].name}."
                )
        return sample_ops, self.ops[split_index:]

    def fit(self, read_batches: Callable[["Pipeline"], Iterable[Batch]]) -> None:
        """Fit each unfitted op on `read_batches(preceding_ops)`, which yields training batches after those ops."""
        for index, named_op in enumerate(self.ops):
            op = named_op.op
            if isinstance(op, BatchOp) and any(getattr(op, name) is None for name in op.fitted):
                try:
                    op.fit(read_batches(Pipeline(self.ops[:index]).drop_training_ops().drop_debug_ops()))
                except Exception as error:
                    raise add_error_location(error, f"op {named_op.name}") from error.__cause__

    def state_dict(self) -> dict[str, Any]:
        """Return the fitted values, and the options that callbacks have changed."""
        state = {}
        for named_op in self.drop_debug_ops().ops:
            changes = find_changes(named_op.configured_options, vars(named_op.op))
            if changes:
                state[named_op.name] = {"options": digest_values(named_op.configured_options), "edits": changes}
        return state

    def load_state_dict(self, state: dict[str, Any], fitted_only: bool = False) -> None:
        """Restore the result of `state_dict`. With `fitted_only`, skip the options that callbacks changed."""
        for named_op in self.drop_debug_ops().ops:
            options = named_op.configured_options
            fitted_names = getattr(named_op.op, "fitted", ())
            changes: SettingChanges = {name: [options.get(name), getattr(named_op.op, name)] for name in fitted_names}
            op_state = state.get(named_op.name, {})
            if op_state.get("options") == digest_values(options):  # Otherwise it is another op with the same name.
                for name, change in op_state["edits"].items():
                    if name in fitted_names or not fitted_only:
                        changes[name] = change
            apply_changes(changes, options, vars(named_op.op))
