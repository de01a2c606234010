"""Checksums that are computed on a tensor's device."""

import pytest
import torch
from hypothesis import given, strategies
from simulated_cuda import simulate_cuda

from trainer_cli.checkpoint import checksums
from trainer_cli.checkpoint.checksums import compute_checksum
from trainer_cli.utils.tensors import compute_bit_checksum

VALUES = torch.randn(20_001, generator=torch.Generator().manual_seed(0)).bfloat16()


@given(index=strategies.integers(0, len(VALUES) - 1), bit=strategies.integers(0, 15))
def test_flipping_any_bit_changes_checksum(index, bit, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCKS_PER_CHUNK", 2)
    modified_values = VALUES.clone()
    modified_values.view(torch.uint8)[2 * index + bit // 8] ^= 1 << bit % 8
    assert compute_checksum(modified_values) != compute_checksum(VALUES)


@pytest.mark.parametrize("modified", [-VALUES, VALUES.roll(2), torch.cat([VALUES, VALUES.new_zeros(1)])])
def test_negation_reordering_and_zero_padding_change_checksum(modified):
    assert compute_checksum(modified) != compute_checksum(VALUES)


@pytest.mark.parametrize("view", [VALUES[1:], VALUES[:20_000].view(100, 200).T, VALUES[0], VALUES[:0]])
def test_checksum_does_not_depend_on_memory_layout(view):
    assert compute_checksum(view) == compute_checksum(view.clone(memory_format=torch.contiguous_format))


def test_checksum_does_not_depend_on_device():
    with simulate_cuda():
        device_checksum = compute_checksum(VALUES.to("cuda"))
    assert device_checksum == compute_checksum(VALUES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor", [-1, 0.5, 2])
def test_bit_checksum_detects_scaling(dtype, factor):
    values = torch.randn(512, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert compute_bit_checksum(values * factor) != compute_bit_checksum(values)
