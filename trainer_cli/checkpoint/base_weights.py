"""The frozen weights under LoRA adapters. Checkpoints omit them, because they can be loaded from their source."""

from collections.abc import Collection, Iterable, Mapping
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from trainer_cli.checkpoint.checksums import compute_checksum
from trainer_cli.utils.digests import digest_bytes, digest_values
from trainer_cli.utils.tensors import get_local_shard, view_as_bytes

_CHECKSUM_PREFIX = "sum:"
_base_digests: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()


class BaseWeights(BaseModel):
    """The source and the digest of a run's frozen weights."""

    model_config = ConfigDict(extra="forbid")

    digest: str
    revision: str | None = None  # The commit of a model from the hub.
    path: str | None = None  # The run's `init_model_path`, if the weights were read from there.
    directory: str | None = None  # The absolute path of the model's `name`, if that is a directory.
    is_published: bool = True  # Whether the model's `name` alone determines these weights.
    is_included: bool = False  # Whether the saved model contains them, as a bundle does.
    new_parameters: list[str] = []  # The parameters that are missing from the base, such as a new head.

    @property
    def is_from_constructor(self) -> bool:
        """Whether the model's constructor loads these weights."""
        return not (self.path or self.is_included)


def digest_weights(weights: Mapping[str, Tensor], reference_digest: str | None = None) -> str:
    """Return a digest of the names and values of `weights`, by the same algorithm as any `reference_digest`."""
    uses_checksum = _should_use_checksum(weights.values(), reference_digest)
    digest = digest_values({name: _digest_tensor(weight, uses_checksum) for name, weight in weights.items()})
    return _CHECKSUM_PREFIX + digest if uses_checksum else digest


def _should_use_checksum(weights: Iterable[Tensor], reference_digest: str | None) -> bool:
    """Return whether to digest `weights` with a checksum instead of a hash.

    Hashing is faster on a CPU. On a GPU it would copy all weights to the host, which a checksum avoids.
    """
    if reference_digest is not None:
        return reference_digest.startswith(_CHECKSUM_PREFIX)
    return any(weight.is_cuda for weight in weights)


def _digest_tensor(tensor: Tensor, uses_checksum: bool) -> str:
    shard = get_local_shard(tensor)
    return compute_checksum(shard) if uses_checksum else digest_bytes(view_as_bytes(shard))


def record_base_weights(model: nn.Module, excluded_names: Collection[str] = ()) -> None:
    """Record the currently frozen parameters of `model`, other than `excluded_names`, as its base weights."""
    _base_digests[model] = {
        name: digest_weights({name: parameter})
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad and name not in excluded_names
    }


def find_frozen_base_names(model: nn.Module, weights: Mapping[str, Tensor]) -> set[str]:
    """Return the names of the base weights that are still frozen."""
    return {name for name in _base_digests.get(model, ()) if name in weights and not weights[name].requires_grad}


def find_unchanged_base_names(
    model: nn.Module, weights: Mapping[str, Tensor], excluded_names: Collection[str] = ()
) -> set[str]:
    """Return the names of the base weights that have their recorded digest. User code may modify a frozen weight."""
    digests = _base_digests.get(model, {})
    candidate_names = (name for name in digests if name in weights and name not in excluded_names)
    return {name for name in candidate_names if digest_weights({name: weights[name]}, digests[name]) == digests[name]}
