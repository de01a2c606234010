"""Reading batches sample by sample: in this process, or in workers where that produces identical batches."""

import functools
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, cast_batch_inputs, extract_sample
from trainer_cli.data.collate import Collator, FunctionCollator
from trainer_cli.data.dataset_watcher import DatasetWatcher
from trainer_cli.data.loaders.workers import WorkerResult, choose_worker_count, read_in_workers
from trainer_cli.data.ops.debug import DebugOp
from trainer_cli.data.pipeline import REPEAT_OFFSET, NamedOp, add_error_location
from trainer_cli.data.rows import Rows
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.state.settings import get_scalar_settings
from trainer_cli.state.snapshot import ChangeDetector
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs, seed_sample_rngs

_TIMED_BATCH_COUNT = 2  # `workers: auto` decides after this many batches.


@dataclass
class SampleReader:
    """Applies `ops` to each sample of `source`, and collates the results. `seed` is specific to the epoch."""

    source: Rows
    ops: list[NamedOp]
    collator: Collator
    seed: int

    def read_batch(self, occurrence_ids: Tensor) -> Batch:
        """Read one batch. Each of `occurrence_ids` is a row index plus REPEAT_OFFSET per previous occurrence."""
        source = self.source
        source_batch = None if source.reads_per_sample else source.read_batch(occurrence_ids % REPEAT_OFFSET)
        samples = []
        with fork_global_rngs(), _use_single_thread():
            for index, occurrence_id in enumerate(occurrence_ids.tolist()):
                if source_batch is None:
                    seed_sample_rngs(derive_seed(self.seed, occurrence_id), source.generators)
                    sample = source.read_sample(occurrence_id % REPEAT_OFFSET)
                else:
                    sample = extract_sample(source_batch, index)
                for named_op in self.ops:
                    sample = named_op.apply_to_sample(sample, occurrence_id, self.seed)
                samples.append(sample)
            if self.collator.needs_raw_items:
                seed_sample_rngs(derive_seed(self.seed, "collate", int(occurrence_ids[0])), [])
            try:
                batch = self.collator(samples)
            except InputError as error:
                sample_ids = format_truncated_list((sample["id"] for sample in samples), 16)
                raise add_error_location(error, f"the batch of samples {sample_ids}") from None
        return batch if self.collator.needs_raw_items else cast_batch_inputs(batch, source.float_dtype)

    def read_batches(
        self,
        get_occurrence_ids: Callable[[int], Tensor],
        batch_indices: range,
        workers: int | Literal["auto"],
        device: torch.device,
    ) -> Generator[Batch, None, None]:
        """Yield the batch for each of `batch_indices`. The number of `workers` does not affect the results."""
        worker_count = 0 if workers == "auto" else workers
        min_seconds = math.inf
        timed_count = 0
        index = batch_indices.start
        while index < batch_indices.stop:
            if worker_count == 0 or self._has_active_debug_op():
                start_time = time.perf_counter()
                batch = self.read_batch(get_occurrence_ids(index))
                min_seconds = min(min_seconds, time.perf_counter() - start_time)
                timed_count += 1
                index += 1
                if workers == "auto" and timed_count == _TIMED_BATCH_COUNT:
                    worker_count = choose_worker_count(min_seconds, batch_indices.stop - index, device)
                yield batch
                continue
            edits = self.source.edits
            access_count = edits and edits.access_count
            remaining_ids = map(get_occurrence_ids, range(index, batch_indices.stop))
            with closing(self._read_in_workers(remaining_ids, worker_count)) as worker_batches:
                for worker_batch in worker_batches:
                    if worker_batch is None:  # An op has state, which persists across batches only in this process.
                        worker_count = 0
                        workers = 0
                        break
                    has_dataset_state = False
                    if isinstance(worker_batch, str):  # The change may be specific to a worker, as a file handle is.
                        worker_batch, has_dataset_state = self._read_watched_batch(get_occurrence_ids(index))
                    index += 1
                    yield worker_batch
                    # After an access, a hook may have changed the dataset.
                    if has_dataset_state or (edits and edits.access_count != access_count):
                        worker_count = 0
                        workers = 0
                        break

    def _has_active_debug_op(self) -> bool:
        """Return whether a debug op will print more samples. It counts them, so it must run in this process."""
        return any(isinstance(named_op.op, DebugOp) and not named_op.op.is_done for named_op in self.ops)

    def _watch_dataset(self) -> DatasetWatcher:
        return DatasetWatcher(self.source.edits.dataset if self.source.edits else None)

    def _read_watched_batch(self, occurrence_ids: Tensor) -> tuple[Batch, bool]:
        """Read one batch in this process, and return whether that has changed the dataset."""
        watcher = self._watch_dataset()
        batch = self.read_batch(occurrence_ids)
        if attribute_name := watcher.find_change():
            _log_dataset_state(attribute_name)
        return batch, bool(attribute_name)

    def _read_in_workers(self, id_batches: Iterator[Tensor], worker_count: int) -> Generator[WorkerResult, None, None]:
        """Yield batches until a callback changes an op.

        If reading a batch has changed an op, yield None instead, and if the dataset, the attribute's name.
        """
        user_components = {named_op.name: named_op.op for named_op in self.ops if named_op.is_user_defined}
        if isinstance(self.collator, FunctionCollator):
            user_components["collate"] = self.collator.function
        detector = ChangeDetector(user_components)
        initial_settings = self._get_op_settings()
        watcher = self._watch_dataset()

        def read_stateless_batch(occurrence_ids: Tensor) -> WorkerResult:
            watcher.reset_baseline()
            batch = self.read_batch(occurrence_ids)
            return None if detector.find_first_change() else watcher.find_change() or batch

        with closing(read_in_workers(read_stateless_batch, id_batches, worker_count)) as batches:
            for batch in batches:
                yield batch
                if self._get_op_settings() != initial_settings or detector.find_first_change():
                    return

    def _get_op_settings(self) -> list[dict[str, Any]]:
        return [get_scalar_settings(vars(named_op.op)) for named_op in self.ops]


@functools.cache  # Each attribute is logged once.
def _log_dataset_state(attribute_name: str) -> None:
    log.info(
        f"Reading without workers while each read changes {attribute_name}. If that attribute cannot affect the "
        "samples, list it in the class's `not_saved`."
    )


@contextmanager
def _use_single_thread() -> Iterator[None]:
    """Limit torch to one thread, as in a worker, since a multi-threaded reduction would round differently."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
