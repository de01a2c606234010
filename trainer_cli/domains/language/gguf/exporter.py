"""Writing a language model, its tokenizer and its chat template as one GGUF file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.domains.language.export_distance import measure_logit_distance
from trainer_cli.domains.language.export_settings import build_export_tokenizer, parse_dtype
from trainer_cli.domains.language.generation.text_generator import TextGenerator
from trainer_cli.domains.language.gguf.architecture import EMBEDDING_NAME, HEAD_NAME, Architecture, Metadata
from trainer_cli.domains.language.gguf.families import build_architecture
from trainer_cli.domains.language.gguf.prompt_format import PromptFormat
from trainer_cli.domains.language.gguf.vocabulary import Vocabulary
from trainer_cli.errors import InputError
from trainer_cli.inference.export.result import ExportResult
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.models import lora
from trainer_cli.utils.extras import import_optional

_FILE_TYPES = {"f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0", "f32": "ALL_F32"}
# llama.cpp requires convolutions in 32 bits, and rounding a router would select other experts.
_F32_NAME_SUFFIXES = ("conv1d.weight", "gate_inp.weight")
_VOCABULARY_NAMES = (EMBEDDING_NAME, HEAD_NAME, "model.embed_tokens_per_layer.weight")


def export_gguf(model: LoadedModel, path: Path, dtype: str = "f16") -> ExportResult:
    """Write the model with any adapters merged, and with its matrices in `dtype`.

    Raises `InputError` if llama.cpp cannot reproduce the model or its tokenizer, and `RunError` if the stored weights
    produce outputs that differ from the model's.
    """
    dtype = parse_dtype(dtype, _FILE_TYPES, "gguf")
    gguf = _import_gguf()
    forward_pass = model.model_context.forward_pass
    spec = model.model_context.data.spec
    architecture = build_architecture(forward_pass.model)
    generator = TextGenerator(forward_pass, spec)
    encoder = spec.get_target_encoder(Tokens)
    assert encoder
    # Generation never selects the rows that pad an embedding beyond the tokenizer's size, so those are omitted.
    vocab_size = min(encoder.vocab_size, architecture.config.vocab_size)
    tokenizer = build_export_tokenizer(model)
    prompt_format = PromptFormat(tokenizer, Vocabulary(tokenizer, vocab_size), generator)

    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_name(architecture.config.model_type)  # llama.cpp changes its tokenizer for some names, such as phi3.
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_sampling_temp(0.0)  # Like `trainer predict`, decode greedily unless the caller sets a temperature.
    _add_metadata(writer, architecture.name, architecture.metadata | {"vocab_size": vocab_size})
    _add_metadata(writer, "tokenizer.ggml", prompt_format.build_token_metadata())
    writer.add_chat_template(
        [{"name": name, "template": text} for name, text in prompt_format.build_templates().items()]
    )
    with forward_pass.use_evaluation_mode():
        merged_module = lora.merge_adapters(forward_pass.model)
    try:
        _TensorWriter(writer, architecture, dtype).write_file(_collect_weights(merged_module, architecture, vocab_size))
    finally:
        writer.close()
    return ExportResult(measure_logit_distance(model, merged_module, is_rounded=dtype != "f32"))


def _import_gguf() -> Any:
    return import_optional("gguf", "GGUF export")


def _add_metadata(writer: Any, prefix: str, metadata: Metadata) -> None:
    add_functions = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        add_functions[type(value)](f"{prefix}.{key}", value)


def _collect_weights(module: Any, architecture: Architecture, vocab_size: int) -> dict[str, Tensor]:
    """Return views of the weights of the decoder and an untied head, under the names of a text-only model."""
    weights = {f"model.{name}": weight for name, weight in module.get_decoder().state_dict().items()}
    head = module.get_output_embeddings()
    if torch.equal(head.weight, weights[EMBEDDING_NAME]):
        head.weight = module.get_input_embeddings().weight  # Rounding one must round the other.
    elif architecture.supports_untied_head:
        weights[HEAD_NAME] = head.weight.detach()
    else:
        raise InputError(
            f"--format gguf cannot store this model: llama.cpp's {architecture.name} architecture has only a tied "
            "head, but lm_head differs from embed_tokens. Keep them tied, and list neither in train.lora.targets."
        )
    return {name: weight[:vocab_size] if name in _VOCABULARY_NAMES else weight for name, weight in weights.items()}


class _TensorWriter:
    """Writes the file one tensor at a time, so that no second copy of the weights is in memory."""

    def __init__(self, writer: Any, architecture: Architecture, dtype: str) -> None:
        self._gguf = gguf = _import_gguf()
        self._writer = writer
        self._architecture = architecture
        self._dtype = dtype
        architecture_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
        self._name_map = gguf.get_tensor_name_map(architecture_id, architecture.config.num_hidden_layers)

    def write_file(self, weights: dict[str, Tensor]) -> None:
        """Write the metadata and the converted `weights`, and round `weights` in place as the file does."""
        divisors = self._architecture.compute_frequency_divisors()
        for name, weight in weights.items():
            for tensor_name, tensor in self._convert_weight(name, weight.to("meta")):
                self._add_tensor_info(tensor_name, tensor)
        if divisors is not None:
            self._add_tensor_info("rope_freqs.weight", divisors)
        self._writer.write_header_to_file()
        self._writer.write_kv_data_to_file()
        self._writer.write_ti_data_to_file()
        for name, weight in weights.items():
            self._write_weight(name, weight)
        if divisors is not None:
            self._writer.write_tensor_data(divisors.numpy())

    def _convert_weight(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        for converted_name, tensor in self._architecture.convert_weight(name, weight):
            tensor_name = self._name_map.get_name(converted_name, try_suffixes=(".weight", ".bias", ".scale"))
            if tensor_name is None:
                raise InputError(
                    f"--format gguf cannot store the weight {name}, which llama.cpp's {self._architecture.name} "
                    "architecture does not define. Use --format huggingface."
                )
            yield tensor_name, tensor

    def _select_storage_type(self, tensor_name: str, tensor: Tensor) -> Any:
        types = self._gguf.GGMLQuantizationType
        if tensor.ndim == 1 or tensor_name.endswith(_F32_NAME_SUFFIXES):
            return types.F32
        storage_type = types[self._dtype.upper()]
        block_size = self._gguf.GGML_QUANT_SIZES[storage_type][0]
        return types.F16 if tensor.shape[-1] % block_size else storage_type

    def _add_tensor_info(self, tensor_name: str, tensor: Tensor) -> None:
        storage_type = self._select_storage_type(tensor_name, tensor)
        byte_shape = self._gguf.quant_shape_to_byte_shape(tensor.shape, storage_type)
        self._writer.add_tensor_info(tensor_name, byte_shape, np.dtype("uint8"), int(np.prod(byte_shape)), storage_type)

    def _write_weight(self, name: str, weight: Tensor) -> None:
        for tensor_name, tensor in self._convert_weight(name, weight):
            storage_type = self._select_storage_type(tensor_name, tensor)
            data = self._quantize_tensor(tensor, storage_type)
            self._writer.write_tensor_data(data)
        if storage_type.name == "F32":
            return
        if tensor is not weight:
            data = self._quantize_tensor(weight, storage_type)
        weight.copy_(torch.from_numpy(self._gguf.dequantize(data, storage_type)))
        if not weight.isfinite().all():
            raise InputError(f"The weight {name} has values that overflow in --dtype {self._dtype}. Use --dtype bf16.")

    def _quantize_tensor(self, tensor: Tensor, storage_type: Any) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return self._gguf.quantize(tensor.contiguous().numpy(), storage_type)
