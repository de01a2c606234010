"""The `huggingface` model."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import nn

from trainer_cli.config.trust import list_code_options
from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.head_spec import NEXT_TOKEN_HEAD, PER_SAMPLE_HEAD, HeadSpec, get_output_size, infer_head_spec
from trainer_cli.data.pretrained import load_model_config
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.embedding.model import EMBEDDING_HEAD, build_text_embedder, select_encoder_class
from trainer_cli.domains.language.entities.head import PER_TOKEN_HEAD, reset_stale_head
from trainer_cli.domains.language.models.families import set_cache_usage
from trainer_cli.domains.language.models.loading_options import IMPLEMENTATION_OPTIONS, parse_loading_options
from trainer_cli.domains.language.models.router_loss import has_router_loss, install_router_hooks
from trainer_cli.errors import InputError
from trainer_cli.models import pretrained
from trainer_cli.models.pretrained import Architecture
from trainer_cli.models.quantization import Quantization
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import log

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SHORT_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def _normalize_dtype_name(name: object) -> object:
    return _SHORT_DTYPE_NAMES.get(name, name) if isinstance(name, str) else name


def _check_unique(tokens: list[str]) -> list[str]:
    if len(set(tokens)) < len(tokens):
        raise ValueError(f"Each token must be listed once, but special_tokens={tokens}")
    return tokens


@declare_capabilities(Capability.BUILT_IN, Capability.TRANSFORMERS_MODEL)
def build_huggingface_model(
    data_spec: DataSpec,
    saved_architecture: Architecture | None,
    name: str,
    revision: str | None = None,
    dtype: Annotated[Literal["fp32", "bf16", "fp16", "auto"], BeforeValidator(_normalize_dtype_name)] = "fp32",
    trust_remote_code: bool = False,
    quantization: Quantization | None = None,
    special_tokens: Annotated[list[Annotated[str, Field(min_length=1)]], AfterValidator(_check_unique)] | None = None,
    options: dict[str, Any] | None = None,
    head_spec: HeadSpec | None = None,
) -> nn.Module:
    """A pretrained model by hub name or directory: a language model, an embedding model, or a head on texts or tokens.

    `dtype` and `quantization` apply to the frozen weights under `train.lora`. `dtype: auto` is the pretrained weights'
    dtype on a GPU that supports it, and fp32 otherwise. `special_tokens` are added to the tokenizer, and their
    embeddings train. `options` are keywords for `from_pretrained`, including keys of the model's config.
    """
    # The builders apply `quantization` and `special_tokens`, once the weights of a previous run are loaded.
    head_spec = head_spec or infer_head_spec(data_spec)
    code_options = list_code_options(options or {})
    trust_remote_code = trust_remote_code or "trust_remote_code" in code_options
    is_restored = saved_architecture and not trust_remote_code  # The weights come from a checkpoint, without the hub.
    config = pretrained.deserialize_architecture(saved_architecture or {}) if is_restored else None
    original_config = config or load_model_config(name, revision)
    if quantization and getattr(original_config, "quantization_config", None):
        raise InputError(f"quantization={quantization}, but '{name}' is already quantized. Use its original weights.")
    keywords, config_values = parse_loading_options(options or {}, original_config, trust_remote_code)
    auto_class, config_overrides = _select_auto_class(data_spec, head_spec, original_config)
    with nullcontext() if trust_remote_code or code_options else pretrained.disable_hub_kernels():
        if config:
            config = pretrained.deserialize_architecture((saved_architecture or {}) | config_values)
            config.update(config_overrides)
            keywords = {key: keywords[key] for key in IMPLEMENTATION_OPTIONS if key in keywords}
            keywords["dtype"] = _DTYPES.get(dtype, config.dtype)
            model = auto_class.from_config(config, trust_remote_code=False, **keywords)
            pretrained.restore_generation_config(model, saved_architecture or {})
        else:
            keywords |= {"trust_remote_code": trust_remote_code, "dtype": _DTYPES.get(dtype, "auto")}
            model = _load_pretrained_model(auto_class, name, revision, config_values | config_overrides | keywords)
    if head_spec.type == EMBEDDING_HEAD:
        return build_text_embedder(model, name, revision, is_restored=config is not None)
    if head_spec.type == PER_TOKEN_HEAD and config is None:
        reset_stale_head(model, original_config)
    if head_spec.type == PER_SAMPLE_HEAD and (encoder := data_spec.get_target_encoder(ChatTokens)):
        _prepare_reward_model(model, encoder)
    if head_spec.type == NEXT_TOKEN_HEAD:
        set_cache_usage(model, False)
        if has_router_loss(model):
            _prepare_router_loss(model, name)
    return model


def _prepare_reward_model(model: Any, encoder: ChatTokens) -> None:
    """Disable the cache, and set `pad_token_id` if the head is new or it is unset. The head pools by that ID."""
    set_cache_usage(model, False)
    has_new_head = bool(pretrained.get_load_report(model).new_parameter_names)
    if has_new_head or getattr(model.config.get_text_config(), "pad_token_id", None) is None:
        tokenizer = encoder.build_tokenizer()
        token_ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        pretrained.set_pad_token_id(model, next(token_id for token_id in token_ids if token_id is not None))


def _prepare_router_loss(model: Any, name: str) -> None:
    if model.config.is_encoder_decoder:
        raise InputError(
            f"'{name}' is an encoder-decoder model with output_router_logits=true, whose router loss is not "
            "supported. To train without that loss, set it to false in the model's config.json."
        )
    install_router_hooks(model)


def _select_auto_class(data_spec: DataSpec, head_spec: HeadSpec, config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the transformers auto class that has this head, and the config values that it needs.

    `config` is the model's config, or None if it cannot be loaded without remote code.
    """
    transformers = pretrained.import_transformers()
    if head_spec.type == PER_SAMPLE_HEAD:
        return transformers.AutoModelForSequenceClassification, {"num_labels": get_output_size(data_spec, head_spec)}
    if head_spec.type == EMBEDDING_HEAD:
        return select_encoder_class(config), {}
    if head_spec.type == PER_TOKEN_HEAD:
        id2label = dict(enumerate(map(str, data_spec.classes or range(get_output_size(data_spec, head_spec)))))
        label2id = {label: index for index, label in id2label.items()}
        return transformers.AutoModelForTokenClassification, {"id2label": id2label, "label2id": label2id}
    if head_spec.type != NEXT_TOKEN_HEAD:
        raise InputError(
            f"the task requires a '{head_spec.type}' head, but model.type=huggingface supports only "
            f"'{PER_SAMPLE_HEAD}', '{PER_TOKEN_HEAD}', '{EMBEDDING_HEAD}' and '{NEXT_TOKEN_HEAD}'."
        )
    encoder = data_spec.get_target_encoder(Tokens)
    if encoder and encoder.is_text and not encoder.definition:
        raise InputError(
            "a pretrained model needs its own tokenizer, but data.train.tokenizer=bytes. Set it to model.name."
        )
    if isinstance(encoder, ChatTokens) and encoder.decoder_start is not None:
        return transformers.AutoModelForSeq2SeqLM, {}
    is_causal = config is None or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if (
        not (is_causal or config.is_encoder_decoder)
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText, {}  # Without images, it is a causal language model.
    return transformers.AutoModelForCausalLM, {}


def _load_pretrained_model(auto_class: Any, name: str, revision: str | None, options: dict[str, Any]) -> nn.Module:
    """Return the pretrained model `name` in training mode. Raises `InputError` if it cannot be loaded.

    transformers builds the model on the meta device and maps the weights from their files, without a copy.
    """
    try:
        model, loading_info = auto_class.from_pretrained(
            name,
            revision=revision,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **{"use_kernels": False} | options,
        )
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"cannot load '{name}': {str(error).splitlines()[0]}") from None
    mismatched_names = [mismatch[0] for mismatch in loading_info["mismatched_keys"]]
    new_names = sorted({*loading_info["missing_keys"], *mismatched_names})
    pretrained.check_body_is_loaded(model, new_names, name)
    if new_names:
        log.info(f"Loaded {name}. Randomly initialized: {', '.join(new_names)}.")
    pretrained.set_load_report(model, pretrained.LoadReport(new_names, _find_hub_commit(name, revision)))
    return model.train()


def _find_hub_commit(name: str, revision: str | None) -> str | None:
    """Return the commit hash of `name` at `revision`, or None if it is a local directory or is not cached.

    The hub's cache stores the files of each commit in a directory that is named after it.
    """
    if Path(name).is_dir():
        return None
    config_path = import_optional("huggingface_hub", name).try_to_load_from_cache(name, "config.json", None, revision)
    return Path(config_path).parent.name if isinstance(config_path, str) else None
