"""Token sampling on the device, with static shapes and no generator state.

Sampling uses the Gumbel-max trick. The noise is a hash of the sequence's seed, the step and the token, so it does not
depend on the batch, the device or earlier calls, and a CUDA graph can replay it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer_cli.errors import InputError

# Odd multipliers of a multiply-xorshift hash, as signed 32-bit values.
_HASH_MULTIPLIERS = tuple(np.array([0xED5AD4BB, 0xAC4C1B51, 0x31848BAB], np.uint32).view(np.int32).tolist())
_HASH_SHIFT = 15
_UNIFORM_SCALE = (1 - 2**-23) / 2**31  # Maps 31 bits to values that stay below 1 in float32.
_FIXED_POINT_ONE = 2**40


@dataclass(frozen=True)
class SamplingOptions:
    """How the next token is chosen.

    A `temperature` of 0 selects the most likely token. Otherwise the candidates are restricted to the `top_k` most
    likely tokens, and then to the smallest set of those whose probability reaches `top_p`. Ties are kept.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature={self.temperature} must be a finite number that is at least 0.")
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise InputError(f"top_k={self.top_k} must be an integer that is at least 1.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p={self.top_p} must be greater than 0 and at most 1.")


def split_seeds(seeds: Sequence[int]) -> Tensor:
    """Return 64-bit seeds as an int32 tensor of shape (rows, 2), on the CPU."""
    unsigned_seeds = np.array([seed % 2**64 for seed in seeds], "<u8")
    return torch.from_numpy(unsigned_seeds.view("<i4").reshape(-1, 2))


class TokenSampler:
    """Samples among the first `vocab_size` logits. A model may have more outputs than its tokenizer has tokens."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.vocab_size = vocab_size
        self._token_hashes = _hash_in_place(torch.arange(vocab_size, dtype=torch.int32, device=device))

    def sample_tokens(
        self, logits: Tensor, options: SamplingOptions, seeds: Tensor, steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a token for each row of `logits`, and its log-probability.

        `seeds` comes from `split_seeds`, and `steps` counts the tokens that each row has generated. Log-probabilities
        include the temperature, unless it is 0, but not the truncation by `top_k` and `top_p`.
        """
        logits = logits[:, : self.vocab_size].float()
        if options.temperature:
            log_probabilities = (logits / options.temperature).log_softmax(-1)
            scores = _truncate_distribution(log_probabilities, options) + self._generate_gumbel_noise(seeds, steps)
        else:
            log_probabilities = logits.log_softmax(-1)
            scores = logits
        tokens = scores.argmax(-1)
        return tokens, log_probabilities.gather(1, tokens[:, None]).squeeze(1)

    def _generate_gumbel_noise(self, seeds: Tensor, steps: Tensor) -> Tensor:
        step_keys = _hash_in_place(_hash_in_place(steps.int() + seeds[:, 0]) ^ seeds[:, 1])
        random_bits = _hash_in_place(self._token_hashes ^ step_keys[:, None]).bitwise_and_(2**31 - 1)
        uniform = random_bits.float().add_(0.5).mul_(_UNIFORM_SCALE)
        # Values of `uniform` near 0 have the finest resolution, so they are mapped to the upper tail.
        return uniform.neg_().log1p_().neg_().log_().neg_()


def _hash_in_place(values: Tensor) -> Tensor:
    """Mix the bits of int32 `values`. Multiplication wraps around, and the mask makes the right shift logical."""
    values.mul_(_HASH_MULTIPLIERS[0])
    for multiplier in _HASH_MULTIPLIERS[1:]:
        high_bits = (values >> _HASH_SHIFT).bitwise_and_(2 ** (32 - _HASH_SHIFT) - 1)
        values.bitwise_xor_(high_bits).mul_(multiplier)
    return values


def _truncate_distribution(log_probabilities: Tensor, options: SamplingOptions) -> Tensor:
    """Set the entries that `top_k` and `top_p` exclude to minus infinity."""
    if options.top_k and options.top_k < log_probabilities.shape[1]:
        candidates = log_probabilities.topk(options.top_k).values
    elif options.top_p < 1:
        candidates = log_probabilities.sort(descending=True).values
    else:
        return log_probabilities
    if options.top_p < 1:
        # A fixed-point cumulative sum is exact, and therefore deterministic on every device.
        probability_masses = (candidates.softmax(-1) * _FIXED_POINT_ONE).long()
        preceding_masses = probability_masses.cumsum(-1) - probability_masses
        candidates = candidates.masked_fill(preceding_masses >= math.ceil(options.top_p * _FIXED_POINT_ONE), math.inf)
    return log_probabilities.masked_fill(log_probabilities < candidates.amin(-1, keepdim=True), -math.inf)
