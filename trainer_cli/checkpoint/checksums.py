"""Checksums of tensors that are computed on the tensor's device, so its values are not copied to the host."""

import functools

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional

_WORDS_PER_BLOCK = 4096
_BLOCKS_PER_CHUNK = 2048  # Bounds the temporary memory at 128 MiB.
_BYTES_PER_WORD = 4


@functools.cache
def _get_multipliers() -> np.ndarray:
    """Return a fixed odd 64-bit multiplier for each word of a block. Stored checksums depend on these values."""
    hashes = [xxhash.xxh3_64_intdigest(str(index).encode()) | 1 for index in range(_WORDS_PER_BLOCK)]
    return np.array(hashes, np.uint64).view(np.int64)


def compute_checksum(tensor: Tensor) -> str:
    """Return a checksum of the tensor's bytes, which is the same on every device.

    Each block of 32-bit words is reduced to a weighted sum modulo 2**64, and only those sums are hashed on the host.
    It detects accidental changes, and is not cryptographic.
    """
    content = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    multipliers = torch.from_numpy(_get_multipliers()).to(tensor.device)
    block_bytes = _WORDS_PER_BLOCK * _BYTES_PER_WORD
    block_sums = []
    for chunk in content.split(_BLOCKS_PER_CHUNK * block_bytes):
        padded_chunk = functional.pad(chunk, (0, block_bytes - len(chunk) % block_bytes))  # The copy is aligned.
        words = padded_chunk.view(torch.int32).view(-1, _WORDS_PER_BLOCK)
        block_sums.append((words * multipliers).sum(1))
    return xxhash.xxh3_128_hexdigest(torch.cat(block_sums).cpu().numpy().tobytes(), seed=len(content))
