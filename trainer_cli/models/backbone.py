"""Pretrained networks that map each text or image to one feature vector."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.data.batch import PADDING_ID
from trainer_cli.data.pretrained import load_image_settings, resolve_hub_name
from trainer_cli.errors import InputError
from trainer_cli.models import pretrained
from trainer_cli.models.image_inputs import convert_to_images
from trainer_cli.models.pretrained import Architecture
from trainer_cli.utils.capabilities import Capability, declare_capabilities, has_capability

# The limits for one call of a text network.
_MAX_PADDING_TOKENS = 96
_MAX_TOKENS = 2048


class Backbone(nn.Module):
    """A transformers model without its head. Unless `fine_tune` is set, it is frozen and stays in evaluation mode.

    It is built from `saved_architecture` if that contains `name`, and otherwise downloaded. Of a joint model such as
    CLIP, only the submodule `tower_name` is kept.
    """

    def __init__(self, name: str, saved_architecture: Architecture | None, fine_tune: bool, tower_name: str) -> None:
        super().__init__()
        self.name = name
        self.fine_tune = fine_tune
        saved_entry = (saved_architecture or {}).get("backbones", {}).get(name)
        if saved_entry:
            full_model = pretrained.load_headless_model(name, saved_entry["config"])
        else:
            full_model = pretrained.load_headless_model(resolve_hub_name(name), None)
        self.architecture = {**(saved_entry or {}), "config": pretrained.serialize_architecture(full_model)}
        is_joint_model = hasattr(full_model, "vision_model") and hasattr(full_model, "text_model")
        network = getattr(full_model, tower_name) if is_joint_model else full_model
        self.network = network.get_encoder() if full_model.config.is_encoder_decoder else network
        self.network.requires_grad_(fine_tune)

    def infer_feature_count(self, example: Tensor, input_description: str) -> None:
        """Set `feature_count` by running `example`. Raise `InputError` if that fails or draws random numbers."""
        self.eval()
        rng_state = torch.get_rng_state()
        try:
            with torch.no_grad():
                self.feature_count: int = self(example).shape[1]
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"The model '{self.name}' does not accept {input_description}: {cause}") from None
        if not torch.equal(rng_state, torch.get_rng_state()):
            raise InputError(
                f"The model '{self.name}' draws random numbers in evaluation mode, so it cannot be a backbone. "
                "Choose another model."
            )
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.train(mode and self.fine_tune)
        return self

    def split_unpadded_rows(self, inputs: Tensor) -> list[Tensor]:
        """Return each sample of `inputs` without the padding of its batch."""
        return list(inputs)

    def has_only_library_modules(self) -> bool:
        """Return whether this is a built-in backbone whose network has only torch, transformers and timm modules."""
        library_prefixes = ("torch.nn.modules.", "transformers.", "timm.")
        return has_capability(type(self), Capability.BUILT_IN) and all(
            type(module).__module__.startswith(library_prefixes) for module in self.modules() if module is not self
        )


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class TextBackbone(Backbone):
    """Maps rows of token ids, padded with PADDING_ID, to the mean of each row's last hidden states."""

    def __init__(self, name: str, saved_architecture: Architecture | None, fine_tune: bool, max_length: int) -> None:
        super().__init__(name, saved_architecture, fine_tune, "text_model")
        self.infer_feature_count(torch.full((1, 4), 5), "text")
        position_count = getattr(self.network.config, "max_position_embeddings", max_length)
        if max_length > position_count > 0:
            raise InputError(
                f"The model '{name}' accepts up to {position_count} tokens, but the column has "
                f"max_length={max_length}. Set it to {position_count} or less."
            )

    def forward(self, ids: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._compute_features(ids)
        # Texts of similar length share a call, which minimizes padding.
        lengths, order = (ids != PADDING_ID).sum(1).clamp(min=1).sort(stable=True)
        group_features = [
            self._compute_features(ids[order[group], :max_length])
            for group, max_length in group_by_length(lengths.tolist())
        ]
        return torch.cat(group_features)[order.argsort()]

    def split_unpadded_rows(self, inputs: Tensor) -> list[Tensor]:
        is_token = inputs != PADDING_ID
        return list(inputs[is_token].split(is_token.sum(1).tolist()))

    def _compute_features(self, ids: Tensor) -> Tensor:
        is_token = ids != PADDING_ID
        states = self.network(input_ids=ids.clamp(min=0), attention_mask=is_token.long())[0]
        return _standardize_features((states * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True).clamp(min=1))


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class ImageBackbone(Backbone):
    """Maps images of `shape` with pixels in [0, 1] to features. It normalizes them as the network was trained."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, saved_architecture: Architecture | None, fine_tune: bool, shape: tuple[int, ...]
    ) -> None:
        super().__init__(name, saved_architecture, fine_tune, "vision_model")
        if "images" not in self.architecture:
            self.architecture["images"] = list(load_image_settings(name))
        if self.network.config.model_type == "vit_mae":
            self.network.config.mask_ratio = 0.0
        size, mean, std = self.architecture["images"]
        for buffer_name, values in (("mean", mean), ("std", std)):
            self.register_buffer(buffer_name, torch.tensor(values).float().view(-1, 1, 1), persistent=False)
        self.infer_feature_count(torch.zeros(1, *shape), f"images of shape {shape}; it was trained at size={size}")

    def forward(self, images: Tensor) -> Tensor:
        pixels = (convert_to_images(images) - self.mean) / self.std
        outputs: Any = self.network(pixel_values=pixels, **self._get_patch_order_arguments(pixels))
        states = outputs.last_hidden_state
        if states.ndim == 3:  # Concatenate the class token and the mean of the patch tokens.
            return torch.cat([_standardize_features(states[:, 0]), _standardize_features(states[:, 1:].mean(1))], 1)
        pooled_states = getattr(outputs, "pooler_output", None)
        return _standardize_features(states.mean((2, 3)) if pooled_states is None else pooled_states.flatten(1))

    def _get_patch_order_arguments(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the arguments that stop a masked autoencoder from shuffling the patches."""
        if self.network.config.model_type != "vit_mae":
            return {}
        patch_count = self.network.embeddings.patch_embeddings.num_patches
        return {"noise": torch.arange(patch_count, device=pixels.device).expand(pixels.shape[0], -1)}


def collect_backbone_architectures(model: nn.Module) -> Architecture | None:
    """Return the architectures that rebuild the backbones of `model` offline, or None if it has no backbone."""
    architectures = {module.name: module.architecture for module in model.modules() if isinstance(module, Backbone)}
    return {"backbones": architectures} if architectures else None


def group_by_length(
    sorted_lengths: list[int], max_padding_count: int = _MAX_PADDING_TOKENS, max_token_count: float = _MAX_TOKENS
) -> Iterator[tuple[slice, int]]:
    """Yield the slice and the maximum length of each group of texts that share a call."""
    start = 0
    token_count = 0
    for index, length in enumerate(sorted_lengths):
        padding_count = length * (index - start) - token_count
        if index > start and (padding_count > max_padding_count or token_count + length > max_token_count):
            yield slice(start, index), sorted_lengths[index - 1]
            start = index
            token_count = 0
        token_count += length
    yield slice(start, None), sorted_lengths[-1]


def _standardize_features(features: Tensor) -> Tensor:
    """Return `features` with each row normalized, so that the head's learning rate is independent of the network."""
    return functional.layer_norm(features, features.shape[1:])
