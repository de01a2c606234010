"""Keyed randomness: every random value is derived from a seed and its position, so no generator state is saved."""

import inspect
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_MAX_SEARCH_DEPTH = 4
_MAX_SEARCHED_LIST_LENGTH = 50


def derive_seed(*key: int | str) -> int:
    """Return a 64-bit seed that is a hash of the components of `key`."""
    return xxhash.xxh3_64_intdigest(repr(key).encode())


def create_stable_rng(*key: int | str) -> np.random.RandomState:
    """Return a generator seeded by `key`. It is numpy's legacy one, whose output is the same in every version."""
    return np.random.RandomState(divmod(derive_seed(*key), 2**32))


def generate_permutation(size: int, *key: int | str) -> torch.Tensor:
    """Return a permutation of `range(size)` that depends only on `key`."""
    return torch.from_numpy(create_stable_rng(*key).permutation(size))


def mix_bits(bits: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finalizer, which maps consecutive integers to uncorrelated ones."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class SampleRng:
    """A counter-based generator for a batch. A sample's values depend on `seed` and its index, not on its batch."""

    def __init__(self, seed: int, sample_indices: torch.Tensor) -> None:
        self._sample_seeds = mix_bits(sample_indices.numpy().astype(np.uint64) * _GOLDEN_RATIO + np.uint64(seed))
        self._counter = 0

    def reset_counter(self) -> None:
        """Restart the sequence, so that an image and its mask get the same transform."""
        self._counter = 0

    def draw_uniform(self, count: int) -> torch.Tensor:
        """Return the next `count` values in [0, 1) for each sample, with shape (count, samples)."""
        counters = np.arange(self._counter + 1, self._counter + count + 1, dtype=np.uint64)
        self._counter += count
        bits = mix_bits(counters[:, None] * _GOLDEN_RATIO + self._sample_seeds)
        return torch.from_numpy((bits >> np.uint64(40)).astype(np.float32) / np.float32(2**24))

    def create_generators(self) -> Iterator[np.random.Generator]:
        """Yield a numpy generator for each sample, for other distributions."""
        return (np.random.default_rng(seed) for seed in self._sample_seeds)


def seed_global_rngs(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, numpy and `random`, and CUDA's if `device` is a GPU."""
    torch.default_generator.manual_seed(seed)
    np.random.seed((seed ^ seed >> 32) % 2**32)
    random.seed(seed)
    if device and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def get_global_rng_state(device: torch.device | None = None) -> dict[str, Any]:
    """Return the states of the generators that `seed_global_rngs` seeds."""
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    if device and device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_global_rng_state(state: dict[str, Any], device: torch.device | None = None) -> None:
    """Restore a result of `get_global_rng_state`."""
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device and device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextmanager
def fork_global_rngs(seed: int | None = None, device: torch.device | None = None) -> Iterator[None]:
    """Restore the global generators after the block. If `seed` is not None, seed them for the block."""
    state = get_global_rng_state(device)
    try:
        if seed is not None:
            seed_global_rngs(seed, device)
        yield
    finally:
        set_global_rng_state(state, device)


def find_generators(container: object, depth: int = 0) -> list[Any]:
    """Return the random generators in the attributes and short lists of `container`, recursively."""
    if isinstance(container, GENERATOR_TYPES):
        return [container]
    if depth == _MAX_SEARCH_DEPTH or inspect.ismodule(container):
        return []
    if isinstance(container, list | tuple) and len(container) <= _MAX_SEARCHED_LIST_LENGTH:
        children: Iterable[object] = container
    else:
        children = getattr(container, "__dict__", {}).values()
    return [generator for child in children for generator in find_generators(child, depth + 1)]


def get_generator_state(generator: Any) -> Any:
    """Return the state of an instance of any of `GENERATOR_TYPES`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Restore a result of `get_generator_state`."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, torch.Tensor) else state)


def seed_sample_rngs(seed: int, generators: Sequence[Any]) -> None:
    """Seed the global generators with `seed`, and each of `generators` with a seed derived from it."""
    seed_global_rngs(seed)
    for index, generator in enumerate(generators):
        generator_seed = derive_seed(seed, index)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(generator_seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(generator_seed)
        else:
            generator.seed(generator_seed % 2**32)
