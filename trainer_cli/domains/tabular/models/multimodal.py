"""The submodules of the table model that extract features from text and image columns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.data.batch import PADDING_ID
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.tabular.encoders.text import TextEncoder
from trainer_cli.models.backbone import ImageBackbone, TextBackbone
from trainer_cli.models.ensemble import map_routed_rows
from trainer_cli.models.grid_pool import GridPool
from trainer_cli.models.pretrained import Architecture
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_CNN_CHANNELS = (16, 32, 64)


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class NgramBag(nn.Module):
    """The IDF-weighted sum of a text's n-gram embeddings. Word and character n-grams are normalized separately."""

    rarity: Tensor  # The inverse document frequency of each n-gram.

    def __init__(self, encoder: TextEncoder, feature_count: int, dropout: float) -> None:
        super().__init__()
        self.word_count = len(encoder.words)
        self.feature_count = feature_count
        self.dropout = dropout
        self.register_buffer("rarity", 1 - torch.tensor(encoder.document_frequencies).log())
        self.weight = nn.Parameter(torch.randn(len(encoder.document_frequencies), feature_count) * 0.1)

    def forward(self, ids: Tensor) -> Tensor:
        is_used = ids != PADDING_ID
        is_word = ids < self.word_count
        clamped_ids = ids.clamp(min=0)
        weights = self.rarity[clamped_ids] * is_used
        weights = functional.normalize(weights * is_word) + functional.normalize(weights * ~is_word)
        if torch.compiler.is_exporting():
            return (weights[:, None] @ self.weight[clamped_ids])[:, 0]
        if self.training and self.dropout:
            is_used = is_used & (torch.rand(ids.shape, device=ids.device) >= self.dropout)
            weights = weights / (1 - self.dropout)
        weights = weights.to(self.weight.dtype)  # FSDP gathers the table in 16 bits, and autocast does not apply.
        if not ids.is_cpu:  # Mask indexing would synchronize with the device, so unused ids get the weight 0 instead.
            return functional.embedding_bag(clamped_ids, self.weight, mode="sum", per_sample_weights=weights * is_used)
        lengths = is_used.sum(1)
        offsets = lengths.cumsum(0) - lengths
        return functional.embedding_bag(
            ids[is_used], self.weight, offsets, mode="sum", per_sample_weights=weights[is_used]
        )


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD, Capability.DETERMINISTIC_FORWARD)
class SmallCnn(nn.Sequential):
    """The feature extractor for an image column without a pretrained encoder."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        for in_channels, out_channels in zip((channels, *_CNN_CHANNELS), _CNN_CHANNELS, strict=False):
            self.append(nn.Conv2d(in_channels, out_channels, 3, padding=1))
            self.append(nn.MaxPool2d(2, ceil_mode=True))
            self.append(nn.GroupNorm(4, out_channels))
            self.append(nn.ReLU())
        self.extend([GridPool((2, 2)), nn.Flatten()])
        self.feature_count = 4 * _CNN_CHANNELS[-1]


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class MultimodalFeatures(nn.ModuleDict):
    """The feature extractors for a table's text and image tensors, by tensor name.

    Each ensemble member has a copy of a trainable extractor, since it must learn from that member's rows only.
    A frozen extractor is shared.
    """

    def __init__(
        self, spec: DataSpec, saved_architecture: Architecture | None, fine_tune: bool, text_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.member_count = spec.fold_count or 1
        self.dropout = dropout
        self.feature_count = 0
        for tensor_name, (column_name, tensor_type) in spec.get_extra_inputs().items():
            build_extractor = _select_extractor_factory(
                spec.inputs[column_name], tensor_type, saved_architecture, fine_tune, text_size, dropout
            )
            extractors = [build_extractor()]
            if any(parameter.requires_grad for parameter in extractors[0].parameters()):
                extractors += [build_extractor() for _ in range(self.member_count - 1)]
            self[tensor_name] = nn.ModuleList(extractors)
            self.feature_count += extractors[0].feature_count

    def forward(self, columns: dict[str, Tensor], route: Tensor | None) -> Tensor:
        """Return (rows, features) from each row's member in `route`, or (members, rows, features) if that is None."""
        feature_blocks = []
        for tensor_name, extractor_list in self.items():
            extractors = list(extractor_list.children())
            features = self._extract_features(extractors, columns[tensor_name], route)
            if not isinstance(extractors[0], NgramBag):
                # A dense feature carries much more information than one n-gram, so the dropout rate is lower.
                features = functional.dropout(features, self.dropout / 3, self.training)
            feature_blocks.append(features)
        return torch.cat(feature_blocks, -1)

    def _extract_features(self, extractors: list[nn.Module], values: Tensor, route: Tensor | None) -> Tensor:
        if route is None:
            return torch.stack([extractor(values) for extractor in extractors]).expand(self.member_count, -1, -1)
        if len(extractors) == 1:
            return extractors[0](values)
        if isinstance(extractors[0], NgramBag) and not values.is_cpu:
            # Running every member on every row costs less than reading `route` back from the device.
            member_features = torch.stack([extractor(values) for extractor in extractors], 1)
            return member_features.take_along_dim(route[:, None, None], 1)[:, 0]
        return map_routed_rows(lambda member_index, row_mask: extractors[member_index](values[row_mask]), route)


def _select_extractor_factory(
    encoder: Any,
    tensor_type: str,
    saved_architecture: Architecture | None,
    fine_tune: bool,
    text_size: int,
    dropout: float,
) -> Callable[[], Any]:
    if tensor_type == "ngrams":
        return partial(NgramBag, encoder, text_size, dropout)
    if tensor_type == "tokens":
        return partial(TextBackbone, encoder.pretrained, saved_architecture, fine_tune, encoder.max_length)
    if encoder.pretrained:
        image_shape = (encoder.channels, *encoder.size)
        return partial(ImageBackbone, encoder.pretrained, saved_architecture, fine_tune, image_shape)
    return partial(SmallCnn, encoder.channels)
