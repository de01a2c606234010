"""Read weights from a saved model, a weights file or the hub, and load them into a model."""

import json
import pickle
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file
from torch import Tensor, nn

from trainer_cli.checkpoint.base_weights import find_unchanged_base_names
from trainer_cli.checkpoint.reader import SHARD_INDEX_FILE, UNSHARDED_WEIGHTS_FILE, WEIGHTS_FILE, Checkpoint, SavedModel
from trainer_cli.checkpoint.remote.mirror import resolve_model_path
from trainer_cli.checkpoint.shards import WEIGHTS_PREFIX, create_lazy_shard_tensors, read_tensor_rows
from trainer_cli.errors import InputError, format_indented_list, format_truncated_list
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import log
from trainer_cli.utils.tensors import copy_into, create_lazy_tensor, materialize_tensor

Weights = dict[str, Tensor]
_MAX_EAGER_READ_BYTES = 2**18
_MAX_LISTED_NAMES = 12
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


def read_weights(saved_model: SavedModel, lazy: bool = False) -> Weights:
    """Return a saved model's weights. With `lazy`, large ones are lazy tensors, which only `copy_into` can read."""
    if not isinstance(saved_model, Checkpoint):
        return load(saved_model.read_file(WEIGHTS_FILE))
    if SHARD_INDEX_FILE not in saved_model.manifest.files:
        return _read_safetensors(saved_model.get_verified_path(WEIGHTS_FILE), lazy)
    lazy_weights = create_lazy_shard_tensors(saved_model.read_json(SHARD_INDEX_FILE), saved_model.get_verified_path)
    weights = {
        key.removeprefix(WEIGHTS_PREFIX): weight if lazy else materialize_tensor(weight)
        for key, weight in lazy_weights.items()
    }
    return weights | load_file(saved_model.get_verified_path(UNSHARDED_WEIGHTS_FILE))


def _read_safetensors(path: Path, lazy: bool) -> Weights:
    weights = load_file(path)  # This only maps the file into memory.
    for name, weight in weights.items():
        if lazy and weight.nbytes > _MAX_EAGER_READ_BYTES:
            weights[name] = create_lazy_tensor(weight.shape, weight.dtype, partial(read_tensor_rows, path, name))
    return weights


def read_weights_file(location: str, lazy: bool = False) -> Weights:
    """Return the weights in a safetensors file, a torch file or an `hf://` repository.

    Only tensors are unpickled. Raises `InputError` if `location` is missing or is not a state dict.
    """
    if location.startswith("hf://"):
        paths = _download_hub_weights(location.removeprefix("hf://"))
    else:
        paths = [resolve_model_path(location)]
    return {name: weight for path in paths for name, weight in _read_state_dict(path, lazy).items()}


def _read_state_dict(path: Path, lazy: bool) -> Weights:
    if not path.is_file():
        raise InputError(f"There is no saved model at {path}. Check --init-model-path.")
    try:
        if path.suffix == ".safetensors":
            contents = _read_safetensors(path, lazy)
        else:
            contents = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is corrupt or contains pickled objects, which could execute code. "
            "Save only the model's state_dict()."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"Cannot read weights from {path}: {str(error).partition('.')[0]}") from None
    for key in ("state_dict", "model_state_dict", "model"):
        nested_contents = contents.get(key) if isinstance(contents, Mapping) else None
        if isinstance(nested_contents, Mapping):
            contents = nested_contents
    if not isinstance(contents, Mapping) or not all(isinstance(value, Tensor) for value in contents.values()):
        raise InputError(f"{path} does not contain a state dict, which maps names to tensors. Save model.state_dict().")
    return dict(contents)


def _download_hub_weights(repository: str) -> list[Path]:
    hub = import_optional("huggingface_hub", "An hf:// model")
    try:
        try:
            return [Path(hub.hf_hub_download(repository, WEIGHTS_FILE))]
        except hub.errors.EntryNotFoundError:  # A large model has several files, which an index lists.
            index = json.loads(Path(hub.hf_hub_download(repository, f"{WEIGHTS_FILE}.index.json")).read_bytes())
            filenames = sorted(set(index["weight_map"].values()))
            return [Path(hub.hf_hub_download(repository, filename)) for filename in filenames]
    except Exception as error:  # The library's network errors have no common base class.
        raise InputError(f"Cannot download the weights of hf://{repository}: {str(error).splitlines()[0]}") from None


def get_model_weights(model: nn.Module) -> Weights:
    """Return the live parameters and persistent buffers of `model`."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def _get_load_targets(model: nn.Module, weights: Weights) -> Weights:
    """Return the model's weights, without the LoRA base weights that `weights` omits and the model already has."""
    model_weights = get_model_weights(model)
    base_names = find_unchanged_base_names(model, model_weights, excluded_names=weights)
    return {name: weight for name, weight in model_weights.items() if name not in base_names}


def _list_matching_names(targets: Weights, weights: Weights) -> list[str]:
    return [name for name, target in targets.items() if name in weights and weights[name].shape == target.shape]


def load_matching_weights(model: nn.Module, weights: Weights) -> bool:
    """Load the `weights` that match by name and shape. Returns whether they all did and none was missing."""
    targets = _get_load_targets(model, weights)
    matching_names = _list_matching_names(targets, weights)
    for name in matching_names:
        copy_into(targets[name], weights[name])
    return len(matching_names) == len(targets) == len(weights)


def load_weights(
    model: nn.Module,
    weights: Weights,
    origin: str,
    missing_policy: str | None = None,
    stale_names: Collection[str] = (),
    hint: str = "Check the config's `model`.",
) -> list[str]:
    """Copy `weights` into `model`, except those in `stale_names`. Return the names of the weights left unloaded.

    `missing_policy` is the value of `train.missing_parameters`, or None where that key does not apply. Unless it is
    `rand` or `zero`, any mismatch raises an `InputError` that names `origin` and ends with `hint`.
    """
    targets = _get_load_targets(model, weights)
    weights = _merge_pruned_weights(_strip_wrapper_prefixes(weights, targets), targets)
    loaded_names = [name for name in _list_matching_names(targets, weights) if name not in stale_names]
    loaded_ids = {id(targets[name]) for name in loaded_names}  # A tied weight may be stored under only one name.
    reasons_by_name = {
        name: _describe_mismatch(target, weights.get(name))
        for name, target in targets.items()
        if id(target) not in loaded_ids and not name.endswith("num_batches_tracked")
    }
    unused_names = [name for name in weights if name not in targets]
    has_mismatch = bool(reasons_by_name or unused_names)
    if (has_mismatch and missing_policy in ("fail", None)) or (targets and not loaded_names):
        if loaded_names and missing_policy:
            hint = "To load the matching weights and initialize the rest randomly, set train.missing_parameters=rand."
        raise InputError(f"{_format_mismatches(origin, reasons_by_name, unused_names)}\n{hint}")

    for name in loaded_names:
        copy_into(targets[name], weights[name])
    if missing_policy == "zero":
        for name in reasons_by_name:
            if isinstance(targets[name], nn.Parameter):
                nn.init.zeros_(targets[name])
    if has_mismatch:
        module_names = format_truncated_list(
            dict.fromkeys(name.partition(".")[0] for name in loaded_names), _MAX_LISTED_NAMES
        )
        initialization = "zero" if missing_policy == "zero" else "random"
        lines = [f"not loaded ({initialization}): {name}: {reason}" for name, reason in reasons_by_name.items()]
        if unused_names:
            lines.append(f"not used: {format_truncated_list(unused_names)}")
        heading = f"Loaded {len(loaded_names)} of {len(targets)} tensors from {origin}: {module_names}."
        log.info(format_indented_list(heading, lines))
    return list(reasons_by_name)


def _strip_wrapper_prefixes(weights: Weights, targets: Weights) -> Weights:
    for prefix in _WRAPPER_PREFIXES:
        if weights and all(name.startswith(prefix) for name in weights) and not targets.keys() & weights.keys():
            weights = {name.removeprefix(prefix): weight for name, weight in weights.items()}
    return weights


def _merge_pruned_weights(weights: Weights, targets: Weights) -> Weights:
    """Multiply the two tensors that `torch.nn.utils.prune` stores for a weight, if the model is not pruned."""
    weights = dict(weights)
    for name in targets:
        if name not in weights and {f"{name}_orig", f"{name}_mask"} <= weights.keys():
            unpruned_weight = materialize_tensor(weights.pop(f"{name}_orig"))
            weights[name] = unpruned_weight * materialize_tensor(weights.pop(f"{name}_mask"))
    return weights


def _describe_mismatch(target: Tensor, weight: Tensor | None) -> str:
    if weight is None:
        return "missing"
    if weight.shape == target.shape:
        return "trained for other classes"
    return f"has the shape {tuple(weight.shape)}, but the model expects {tuple(target.shape)}"


def _format_mismatches(origin: str, reasons_by_name: dict[str, str], unused_names: list[str]) -> str:
    lines = [f"{name}: {reason}" for name, reason in reasons_by_name.items()]
    lines += [f"{name}: not in the model" for name in unused_names]
    if len(lines) > _MAX_LISTED_NAMES:
        lines[_MAX_LISTED_NAMES:] = [f"and {len(lines) - _MAX_LISTED_NAMES} more"]
    return format_indented_list(f"The weights in {origin} do not match the model:", lines)
