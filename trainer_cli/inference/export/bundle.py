"""Exporting a model with its config and preprocessing as one file."""

import json
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from trainer_cli.builders.unsaved_hooks import UnsavedHookCheck
from trainer_cli.checkpoint import reader
from trainer_cli.checkpoint.attributes import serialize_attributes
from trainer_cli.checkpoint.weights import Weights, get_model_weights
from trainer_cli.config import yaml_io
from trainer_cli.errors import InputError
from trainer_cli.inference.export.result import IDENTICAL_WEIGHTS, ExportResult
from trainer_cli.inference.hook_filter import exclude_hooks
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.signature import build_example_batch
from trainer_cli.utils.capabilities import Capability


def export_bundle(model: LoadedModel, path: Path, key: bytes | None = None) -> ExportResult:
    """Write the bundle, encrypted if there is a `key`. Raise `InputError` if its config does not describe the model."""
    context = model.model_context
    if model.state is None:
        raise InputError(
            "The formats 'bundle' and 'mlflow' require a config, but this model was built from an nn.Module or was "
            "resized. Use format='pt2' or format='onnx'."
        )
    if "unsaved_forward_hooks" not in context.config.train.allow:
        spec = context.data.spec
        hook_check = UnsavedHookCheck(model.state.list_built_hooks())
        hook_check.check_before_export(context.forward_pass, lambda: build_example_batch(spec, spec.tensors, 2))
    # A tracking server's address is not part of the model, and may contain a password.
    config = exclude_hooks(context.config, Capability.USES_TRACKING_SERVER).to_dict()
    config["train"] |= {"save_dir": None, "init_model_path": None, "start_pass": 0, "device": "auto"}
    config["train"]["data_is_unseen"] = False  # It described the initial model, and does not apply to this one.
    preprocessing = replace(context.get_preprocessing(), training_row_hashes=None, row_hash_info=None)
    if preprocessing.base:
        included_base = {"is_included": True, "path": None, "directory": None}
        preprocessing.base = preprocessing.base.model_copy(update=included_base)
        config["train"]["lora"]["base"] = None
    files = {
        reader.WEIGHTS_FILE: _serialize_weights(get_model_weights(context.forward_pass.model)),
        reader.CONFIG_FILE: yaml_io.dump_yaml(config).encode(),
        reader.PREPROCESSING_FILE: json.dumps(preprocessing.to_dict()).encode(),
        **serialize_attributes(model.state.capture_state()[0]),
    }
    reference = context.forward_pass.context.reference
    if reference and (reference_weights := reference.load_weights()):
        files[reader.REFERENCE_WEIGHTS_FILE] = _serialize_weights(reference_weights)
    postprocessing = context.forward_pass.context.postprocessing
    if postprocessing:
        files[reader.POSTPROCESSING_FILE] = postprocessing.model_dump_json().encode()
    manifest = model.saved_model.manifest if model.saved_model else reader.Manifest(step=0, passes=0, ends_pass=False)
    if manifest.format_version == 1:  # Format 1 computed its code digests differently.
        manifest = manifest.model_copy(update={"code": {}})
    path.write_bytes(reader.pack_bundle(files, manifest, key))
    return IDENTICAL_WEIGHTS


def _serialize_weights(weights: Weights) -> bytes:
    tensor_copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in weights.items()}
    return safetensors.torch.save(tensor_copies)
