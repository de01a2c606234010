"""Reading a pretrained model's input settings from its configuration files, without loading its weights."""

from pathlib import Path
from typing import Any, NamedTuple

from trainer_cli.errors import InputError
from trainer_cli.utils.extras import import_optional

_GENERATIVE_CLASS_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
_TIMM_NAME_PREFIXES = ("resn", "vgg", "densenet")
_DEFAULT_IMAGE_SIZE = 224


class ImageSettings(NamedTuple):
    """The input size of a pretrained image model, and its normalization for pixels in [0, 1]."""

    size: int
    mean: list[float]
    std: list[float]


def resolve_hub_name(name: str) -> str:
    """Return the hub id for a timm name such as `resnet18.a1_in1k`. Other names and directories are unchanged."""
    resembles_timm_name = "_" in name or "." in name or name.startswith(_TIMM_NAME_PREFIXES)
    if "/" in name or Path(name).is_dir() or not resembles_timm_name:
        return name
    timm = import_optional("timm", f"The model {name}")
    hub_id = timm.models.get_pretrained_cfg(name).hf_hub_id if timm.is_model(name) else None
    if not hub_id:
        raise InputError(f"timm has no pretrained model named '{name}'. Specify a timm name, a hub id or a directory.")
    return hub_id


def load_image_settings(name: str) -> ImageSettings:
    """Return the preprocessing of the model `name`. Raise `InputError` if it has none, or an unsupported one."""
    transformers = import_optional("transformers", "A pretrained model")
    name = resolve_hub_name(name)
    try:
        timm_config = transformers.PretrainedConfig.get_config_dict(name)[0].get("pretrained_cfg")
        if timm_config:
            return ImageSettings(timm_config["input_size"][-1], timm_config["mean"], timm_config["std"])
        processor: dict[str, Any] = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load '{name}' as an image model: {str(error).splitlines()[0]}") from None
    is_normalized = processor.get("do_normalize", True)
    mean = processor.get("image_mean") if is_normalized else 0.0
    std = processor.get("image_std") if is_normalized else 1.0
    if mean is None or std is None or processor.get("do_flip_channel_order") or processor.get("include_top"):
        raise InputError(f"The image preprocessing of the model '{name}' is not supported. Choose another model.")
    # A few models take pixels in [0, 255] or [-1, 1].
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    offset = 1 if processor.get("rescale_offset") else 0
    return ImageSettings(
        _get_input_size(processor),
        [(channel_mean + offset) / scale for channel_mean in _expand_to_channels(mean)],
        [channel_std / scale for channel_std in _expand_to_channels(std)],
    )


def load_model_config(name: str, revision: str | None = None) -> Any:
    """Return the transformers config of `name`, or None if it has none, as in a directory with only a tokenizer."""
    transformers = import_optional("transformers", "A pretrained model")
    try:
        return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def is_generative_model(name: str) -> bool:
    """Return whether the model `name` was published as one that generates text."""
    class_names = getattr(load_model_config(name), "architectures", None) or ()
    return any(class_name.endswith(_GENERATIVE_CLASS_SUFFIXES) for class_name in class_names)


def _get_input_size(processor: dict[str, Any]) -> int:
    crop_size = processor.get("crop_size") if processor.get("do_center_crop") is not False else None
    size = crop_size or processor.get("size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    return size or _DEFAULT_IMAGE_SIZE


def _expand_to_channels(value: float | list[float]) -> list[float]:
    return value if isinstance(value, list) else [value] * 3
