"""The reference model of a task such as DPO: the trained model, with the weights that the run started from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainer_cli.checkpoint.base_weights import find_frozen_base_names
from trainer_cli.checkpoint.reader import REFERENCE_WEIGHTS_FILE, Checkpoint, SavedModel
from trainer_cli.checkpoint.training_state import read_training_state
from trainer_cli.checkpoint.weights import Weights
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.tensors import copy_into, get_local_shard, is_sharded

REFERENCE_ENTRY = "reference"  # Its name in a checkpoint's training state.


@declare_capabilities(Capability.BUILT_IN)
class ReferenceModel:
    """Stores the initial value of each parameter that checkpoints contain, which excludes a frozen LoRA base.

    Until the first training step, the reference is the model itself.
    """

    state_keys = ("weights", "cache_keys", "cache_values")

    def __init__(self, model: nn.Module, group: ProcessGroup) -> None:
        self._model = model
        self._group = group
        self._weights: Weights = {}
        self._saved_model: SavedModel | None = None
        self._cache_indices: dict[int, int] = {}  # For each key, the index of its value in `_cache_values`.
        self._cache_values = torch.empty(0)
        self._is_cache_frozen = False

    def attach_saved_model(self, saved_model: SavedModel) -> None:
        """Use the reference of the run that wrote `saved_model`. It is loaded lazily, so prediction skips it."""
        self._saved_model = saved_model

    def get_copied_parameters(self) -> Weights:
        """Return the model's parameters of which the reference needs a copy: all except a frozen LoRA base."""
        parameters = dict(self._model.named_parameters())
        base_names = find_frozen_base_names(self._model, parameters)
        return {name: parameter for name, parameter in parameters.items() if name not in base_names}

    def capture_weights(self) -> None:
        """Make the model's current weights the reference, unless this run already has one."""
        if self._weights and self._saved_model is None:
            return
        self._set_weights(self.get_copied_parameters())
        self._saved_model = None
        self._cache_indices = {}

    def load_weights(self) -> Weights:
        """Return the reference's weights, which are empty while it is the model itself."""
        if self._saved_model and not self._weights:
            self._set_weights(_read_reference_weights(self._saved_model))
        return self._weights

    @contextmanager
    def activate_weights(self) -> Iterator[None]:
        """Swap the reference's weights into the model, and disable gradients, during the block."""
        self.load_weights()
        with torch.no_grad():
            self._swap_weights()
            try:
                yield
            finally:
                self._swap_weights()

    def compute_cached_values(self, keys: Sequence[int], compute_values: Callable[[], Tensor]) -> Tensor:
        """Return one scalar for each of `keys`, which are int64 hashes of the inputs. All ranks must call it together.

        If any rank has a new key, all ranks run `compute_values` on the reference. A key keeps its first value for the
        whole run, on every rank and after a resume, because rounding depends on the rest of the batch.
        """
        has_new_keys = any(key not in self._cache_indices for key in keys)
        if self._group.all_reduce_max([int(has_new_keys)])[0]:
            with self.activate_weights():
                values = compute_values()
            if self._is_cache_frozen or not self._weights:
                return values
            all_keys = [key for rank_keys in self._group.all_gather_object(list(keys)) for key in rank_keys]
            self._add_cache_entries(all_keys, self._group.all_gather_rows(values))
        return self._select_values(self._cache_values, [self._cache_indices[key] for key in keys])

    @contextmanager
    def freeze_cache(self) -> Iterator[None]:
        """Store no new values during the block, so that a trial step does not affect the run."""
        was_frozen = self._is_cache_frozen
        self._is_cache_frozen = True
        try:
            yield
        finally:
            self._is_cache_frozen = was_frozen

    def state_dict(self) -> dict[str, Any]:
        keys = sorted(self._cache_indices)
        return {
            "weights": self._weights,
            "cache_keys": torch.tensor(keys, dtype=torch.int64, device="cpu"),
            "cache_values": self._select_values(self._cache_values, [self._cache_indices[key] for key in keys]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_weights(state["weights"])
        self._cache_indices = {key: index for index, key in enumerate(state["cache_keys"].tolist())}
        self._cache_values = state["cache_values"].to(self._group.device)

    def _set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Store copies of `weights`, each with the device, dtype and sharding of its parameter."""
        self._weights = {
            name: copy_into(torch.empty_like(self._model.get_parameter(name).detach()), weight)
            for name, weight in weights.items()
        }

    def _swap_weights(self) -> None:
        """Exchange the values of the parameters and the stored weights, without changing a tensor's version."""
        for name, weight in self._weights.items():
            parameter = self._model.get_parameter(name)
            if is_sharded(parameter):  # FSDP gathers from its own view of the shard, so the values are copied in place.
                live_shard = get_local_shard(parameter).data
                stored_shard = get_local_shard(weight).data
                backup = live_shard.clone()
                live_shard.copy_(stored_shard)
                stored_shard.copy_(backup)
            else:
                backup = parameter.data
                parameter.data = weight.data
                weight.data = backup
        torch.clear_autocast_cache()  # It is keyed by the parameter objects.

    def _add_cache_entries(self, keys: list[int], values: Tensor) -> None:
        start = len(self._cache_indices)
        new_indices = []
        for index, key in enumerate(keys):
            if key not in self._cache_indices:
                self._cache_indices[key] = len(self._cache_indices)
                new_indices.append(index)
        end = len(self._cache_indices)
        if end > len(self._cache_values):
            previous_values = self._cache_values[:start].to(values)
            self._cache_values = torch.cat([previous_values, values.new_zeros(2 * end - start)])
        self._cache_values[start:end] = self._select_values(values, new_indices)

    @staticmethod
    def _select_values(values: Tensor, indices: list[int]) -> Tensor:
        return values.index_select(0, copy_to_device(torch.tensor(indices, dtype=torch.int64), values.device))


def _read_reference_weights(saved_model: SavedModel) -> Weights:
    if not isinstance(saved_model, Checkpoint):
        has_reference = REFERENCE_WEIGHTS_FILE in saved_model.manifest.files
        return safetensors.torch.load(saved_model.read_file(REFERENCE_WEIGHTS_FILE)) if has_reference else {}
    state_dicts = read_training_state(saved_model, torch.device("cpu"))["saved"]["state_dicts"]
    return state_dicts.get(REFERENCE_ENTRY, {}).get("weights", {})  # A run of another task has none.
