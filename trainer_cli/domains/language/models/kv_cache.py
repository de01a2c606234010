"""A preallocated key-value cache in which each row has its own position."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class CacheGeometry:
    """The dimensions of a cache that depend on the model."""

    layer_count: int
    key_value_head_count: int
    head_size: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.layer_count * self.key_value_head_count * self.head_size * self.dtype.itemsize


class KeyValueCache:
    """The keys and values of all layers, in one tensor of shape (layers, 2, rows, heads, length, head_size)."""

    def __init__(self, geometry: CacheGeometry, device: torch.device) -> None:
        self.geometry = geometry
        self._device = device
        self.storage = self._allocate_storage(0, 0)

    @property
    def row_capacity(self) -> int:
        return self.storage.shape[2]

    @property
    def length_capacity(self) -> int:
        return self.storage.shape[4]

    def clear(self, row_count: int, length: int) -> bool:
        """Zero the cache and ensure that it has this capacity. Return whether it was reallocated."""
        if row_count <= self.row_capacity and length <= self.length_capacity:
            self.storage.zero_()  # Masking does not remove a stale NaN from the attention output.
            return False
        self.storage = self._allocate_storage(0, 0)  # Frees the old storage before the new one is allocated.
        self.storage = self._allocate_storage(row_count, length)
        return True

    def resize(self, row_count: int, length: int) -> None:
        """Reallocate the cache with this capacity, and keep the contents that fit."""
        storage = self._allocate_storage(row_count, length)
        rows = slice(min(row_count, self.row_capacity))
        positions = slice(min(length, self.length_capacity))
        storage[:, :, rows, :, positions] = self.storage[:, :, rows, :, positions]
        self.storage = storage

    def replace_row(self, row: int, source_row: int, length: int) -> None:
        """Copy the first `length` positions of another row to `row`, and zero the other positions."""
        self.storage[:, :, row, :, :length] = self.storage[:, :, source_row, :, :length]
        self.storage[:, :, row, :, length:] = 0

    def gather_rows(self, source_rows: list[int], length: int) -> None:
        """Copy the first `length` positions of row `source_rows[i]` to row `i`."""
        if not length or source_rows == list(range(len(source_rows))):
            return
        indices = torch.tensor(source_rows, device=self._device)
        for layer in self.storage[..., :length, :]:  # Layer by layer, to bound the size of the temporary copy.
            layer[:, : len(source_rows)] = layer.index_select(1, indices)

    def _allocate_storage(self, row_count: int, length: int) -> Tensor:
        geometry = self.geometry
        shape = (geometry.layer_count, 2, row_count, geometry.key_value_head_count, length, geometry.head_size)
        return torch.zeros(shape, dtype=geometry.dtype, device=self._device)


class CachedAttention:
    """Causal attention over a cache, for one forward pass. It has static shapes and reads nothing back to the host.

    `position_ids` has the shape (rows, tokens), or (1, tokens) if all rows have the same positions. The pass uses
    `row_count` rows from `first_row` on, and the first `key_count` positions of the cache.
    """

    def __init__(
        self, cache: KeyValueCache, position_ids: Tensor, row_count: int, key_count: int, first_row: int = 0
    ) -> None:
        self.position_ids = position_ids
        self._storage = cache.storage[:, :, first_row : first_row + row_count, :, :key_count]
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def compute_attention(
        self,
        layer_index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None = None,
        sliding_window: int | None = None,
    ) -> Tensor:
        """Store `key` and `value` at `position_ids`, and attend to the cached positions up to each query's.

        The arguments and the result have the shape (rows, heads, tokens, head_size).
        """
        cached_keys, cached_values = self._storage[layer_index].unbind(0)
        dtype = cached_keys.dtype
        indices = self.position_ids[:, None, :, None].expand(key.shape)
        cached_keys.scatter_(2, indices, key.to(dtype))
        cached_values.scatter_(2, indices, value.to(dtype))
        # Query heads that share a key-value head become additional query rows, so the cache is never repeated.
        row_count, key_value_head_count, _, head_size = key.shape
        grouped_query = query.to(dtype).reshape(row_count, key_value_head_count, -1, head_size)
        mask = self._get_mask(query.shape[1] // key_value_head_count, sliding_window)
        attention_output = functional.scaled_dot_product_attention(
            grouped_query, cached_keys, cached_values, mask, scale=scale
        )
        return attention_output.reshape(query.shape).to(value.dtype)

    def _get_mask(self, group_size: int, sliding_window: int | None) -> Tensor:
        """Return the additive mask, which is built once and shared by all layers."""
        if (group_size, sliding_window) not in self._masks:
            key_positions = torch.arange(self._storage.shape[4], device=self.position_ids.device)
            distances = self.position_ids.repeat(1, group_size)[:, None, :, None] - key_positions
            is_masked = distances < 0
            if sliding_window:
                is_masked |= distances >= sliding_window
            mask = self._storage.new_zeros(is_masked.shape).masked_fill_(is_masked, -math.inf)
            self._masks[group_size, sliding_window] = mask
        return self._masks[group_size, sliding_window]
