"""Exporting directories that transformers and peft can load."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.checkpoint.base_weights import find_unchanged_base_names
from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.data.encoders.tokenizer_settings import apply_tokenizer_settings
from trainer_cli.domains.language.embedding.export import write_sentence_transformer
from trainer_cli.domains.language.embedding.model import TextEmbedder
from trainer_cli.domains.language.embedding.tokens import get_embedding_tokens
from trainer_cli.domains.language.export_distance import measure_logit_distance
from trainer_cli.domains.language.export_settings import build_export_tokenizer, build_generation_config, parse_dtype
from trainer_cli.domains.language.models.families import is_transformers_model, set_cache_usage
from trainer_cli.domains.language.models.huggingface import build_huggingface_model
from trainer_cli.domains.language.ranking.task import Reranking
from trainer_cli.domains.language.tokenize_op import Tokenize
from trainer_cli.errors import InputError
from trainer_cli.inference.export.result import IDENTICAL_WEIGHTS, ExportResult
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.models import lora
from trainer_cli.models.quantization import QuantizedLinear
from trainer_cli.models.token_rows import TokenRowAdapter, find_row_adapters
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import log

_PEFT_PREFIX = "base_model.model."
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def export_huggingface(model: LoadedModel, directory: Path, dtype: str = "f32") -> ExportResult:
    """Write the full weights in `dtype`, with any adapters merged, and the tokenizer.

    Raises `RunError` if the model that transformers loads from `directory` differs from `model`.
    """
    context = model.model_context
    spec = context.data.spec
    torch_dtype = _DTYPES[parse_dtype(dtype, _DTYPES, "huggingface")]
    embedding_tokens = get_embedding_tokens(spec) if isinstance(context.forward_pass.model, TextEmbedder) else None
    if not (embedding_tokens or is_transformers_model(context.forward_pass.model)):
        raise InputError(
            "--format huggingface requires model.type=huggingface without data.folds, but the model is a "
            f"{type(context.forward_pass.model).__name__}."
        )
    is_ranking_model = embedding_tokens or isinstance(context.forward_pass.task, Reranking)
    if not (spec.classes or spec.tags or spec.vocab_size or is_ranking_model):
        raise InputError(
            f"--format huggingface cannot store the scale of regression targets, here {list(spec.targets)}. Use "
            "--format onnx."
        )
    with context.forward_pass.use_evaluation_mode():
        merged_module = lora.merge_adapters(context.forward_pass.model).to(torch_dtype)
    is_rounded = torch_dtype != torch.float32
    if embedding_tokens:
        write_sentence_transformer(merged_module, embedding_tokens, directory)
        del merged_module
        head_spec = context.forward_pass.task.get_head_spec(spec)
        embedder = build_huggingface_model(spec, None, str(directory), head_spec=head_spec)
        return ExportResult(measure_logit_distance(model, embedder, is_rounded))
    _configure_for_inference(merged_module, model)
    merged_module.save_pretrained(directory)
    if merged_module.can_generate():  # `save_pretrained` would reject settings that published models have.
        build_generation_config(model).to_json_file(directory / "generation_config.json")
    _write_tokenizer(model, directory)
    module_class = type(merged_module)
    del merged_module  # Frees its memory before the export is loaded.
    exported_module = module_class.from_pretrained(directory)
    return ExportResult(measure_logit_distance(model, exported_module, is_rounded))


def _configure_for_inference(module: Any, model: LoadedModel) -> None:
    """Store any labels in the config of `module`, and enable its cache."""
    spec = model.model_context.data.spec
    set_cache_usage(module, True)
    if module.can_generate():
        module.generation_config = type(module.generation_config)()
    if labels := spec.classes or spec.tags:
        module.config.id2label = dict(enumerate(map(str, labels)))
        module.config.label2id = {str(label): index for index, label in enumerate(labels)}
        module.config.problem_type = "multi_label_classification" if spec.tags else None


def export_adapter(model: LoadedModel, directory: Path) -> ExportResult:
    """Write the adapters and any fully trained modules in peft's format, and the tokenizer."""
    context = model.model_context
    module: Any = context.forward_pass.model
    if not context.base:
        raise InputError("--format adapter requires a model that was trained with train.lora, but train.lora=null.")
    if isinstance(module, TextEmbedder):
        raise InputError("--format adapter cannot store an embedding model's pooling. Use --format huggingface.")
    peft = import_optional("peft", "An adapter")
    weights = get_model_weights(module)
    trained_module_names = _find_fully_trained_modules(module, weights)
    peft_config = copy.deepcopy(module.peft_config["default"])
    peft_config.modules_to_save = trained_module_names or None
    peft_config.inference_mode = True
    peft_config.revision = context.base.revision
    if is_transformers_model(module):
        peft_config.task_type = _get_peft_task_type(module)
    if context.base.is_published:
        peft_config.base_model_name_or_path = context.config.model.options.get("name")
    else:
        peft_config.base_model_name_or_path = None
        # `context.base.path` may be the run's own copy of the weights, which is not a complete checkpoint.
        base = Preprocessing.from_saved_model(model.saved_model).base if model.saved_model else context.base
        log.warning(
            f"These adapters apply only to the run's initial weights, {(base or context.base).path}. Export those "
            "with --format huggingface, or export this run in that format to get the merged weights."
        )
    tensors = peft.get_peft_model_state_dict(module, save_embedding_layers=False)
    if row_adapters := find_row_adapters(module):
        tensors = {name: tensor for name, tensor in tensors.items() if ".lora_tokens" not in name}
        tensors |= _convert_row_adapters(row_adapters, peft_config)
    tensors |= {name: weight for name, weight in weights.items() if name.rpartition(".")[0] in trained_module_names}
    cpu_tensors = {
        f"{_PEFT_PREFIX}{name}": tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    save_file(cpu_tensors, directory / "adapter_model.safetensors", {"format": "pt"})
    peft_config.save_pretrained(directory)
    _write_tokenizer(model, directory)
    if any(isinstance(layer, QuantizedLinear) for layer in module.modules()):
        return ExportResult("none on a base that is quantized as in training, and unmeasured on any other")
    return IDENTICAL_WEIGHTS


def _convert_row_adapters(adapters: dict[str, TokenRowAdapter], peft_config: Any) -> dict[str, torch.Tensor]:
    """Return the rows of the special tokens as peft's trainable tokens, and list them in `peft_config`."""
    names_by_rows = {adapter.lora_tokens["default"]: name for name, adapter in reversed(adapters.items())}
    peft_config.trainable_token_indices = {name: adapters[name].token_ids.tolist() for name in names_by_rows.values()}
    return {f"{name}.token_adapter.trainable_tokens_delta": rows for rows, name in names_by_rows.items()}


def _find_fully_trained_modules(module: torch.nn.Module, weights: dict[str, torch.Tensor]) -> list[str]:
    """Return the names of the submodules that have trained parameters besides adapters."""
    untrained_names = (
        find_unchanged_base_names(module, weights) | dict(module.named_buffers(remove_duplicate=False)).keys()
    )
    module_names = []
    for name in weights:
        if name in untrained_names or lora.is_adapter_weight(name):
            continue
        module_name = name.rpartition(".")[0]
        if not module_name or module_name.endswith("base_layer"):
            raise InputError(f"--format adapter cannot store the trained values of {name}. Use --format bundle.")
        module_names.append(module_name)
    return list(dict.fromkeys(module_names))


def _get_peft_task_type(module: Any) -> str:
    if type(module).__name__.endswith("ForSequenceClassification"):
        return "SEQ_CLS"
    if type(module).__name__.endswith("ForTokenClassification"):
        return "TOKEN_CLS"
    return "SEQ_2_SEQ_LM" if module.config.is_encoder_decoder else "CAUSAL_LM"


def _write_tokenizer(model: LoadedModel, directory: Path) -> None:
    tokenizer = build_export_tokenizer(model)
    if tokenizer is None:
        return
    context = model.model_context
    for stage in context.data.pipeline.ops:
        if isinstance(stage.op, Tokenize) and not isinstance(stage.op.column, str):  # CrossEncoder reads these.
            input_names = [tensor.name for tensor in context.data.spec.tensors]
            pair_settings = {"model_max_length": stage.op.max_length, "model_input_names": input_names}
            apply_tokenizer_settings(tokenizer, pair_settings)
    tokenizer.save_pretrained(directory)
