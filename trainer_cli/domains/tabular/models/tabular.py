"""The built-in model for tables."""

import itertools
import math

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import BelowOne, Count, NonNegativeInt, Probability
from trainer_cli.data.encoders.targets import ClassLabels
from trainer_cli.data.head_spec import HeadSpec, get_output_size
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.tabular.encoders.numbers import QUANTILE_COUNT
from trainer_cli.domains.tabular.models.multimodal import MultimodalFeatures
from trainer_cli.domains.tabular.models.stacked import StackedLinear, group_rows
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.models.ensemble import BatchSlice, Ensemble
from trainer_cli.models.pretrained import Architecture
from trainer_cli.utils.capabilities import Capability, declare_capabilities

# Initial frequencies, in radians over a numeric feature's full range.
_MIN_FREQUENCY = 0.7
_MAX_FREQUENCY = 40.0
# Under Adam, multiplying a parameter by a constant multiplies its effective learning rate.
_GATE_LR_SCALE = 6.0
_PERIODIC_LR_SCALE = 0.3


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Tabular(Ensemble):
    """For tables: MLPs on an embedding of each category and of each number's quantile.

    A number's embedding is the sum of a piecewise linear encoding (`ramps`), a periodic one (`waves`) and fine `bins`.
    The output is the mean of `nets` networks, each of which trains on a separate slice of the batch.
    `gated` adds a learned scale on each input and a skip connection to the output, and needs a learning rate near 0.05.
    A text's n-grams are embedded in `text_size` features. `fine_tune` also trains the columns' pretrained encoders.
    `clip_quantiles` maps a number or date column to a training quantile, above which its values count as equal.
    """

    edges: Tensor
    starts: Tensor
    slopes: Tensor
    offsets: Tensor
    upper_bounds: Tensor | None

    def __init__(
        self,
        data_spec: DataSpec,
        saved_architecture: Architecture | None = None,
        hidden: list[Count] = [128, 128],  # noqa: B006
        embedding_size: Count = 16,
        ramps: Count = 16,
        dropout: BelowOne = 0.2,
        nets: Count = 1,
        waves: NonNegativeInt = 0,
        bins: bool = True,
        gated: bool = False,
        category_dropout: BelowOne = 0.0,
        text_size: Count = 64,
        text_dropout: BelowOne = 0.0,
        fine_tune: bool = False,
        head_spec: HeadSpec | None = None,
        clip_quantiles: dict[str, Probability] | None = None,
    ) -> None:
        super().__init__(data_spec.fold_count or 1)
        if data_spec.is_single_image_input:
            raise InputError(
                f"the only input is one image column, {data_spec.get_used_columns()}. Set model.type to `cnn` or "
                "`pretrained`."
            )
        if not data_spec.get_used_columns():
            raise InputError(
                f"model.type=tabular requires table columns, but the data has the inputs {list(data_spec.inputs)}. "
                "Set data.train.type to `table`."
            )
        self.rich = MultimodalFeatures(data_spec, saved_architecture, fine_tune, text_size, text_dropout)
        self.nets_per_member = nets
        self.has_bins = bins
        self.category_dropout = category_dropout
        self.category_sizes = data_spec.category_sizes
        self.numeric_count = len(data_spec.features)
        net_count = self.size * nets
        stack_shape = (net_count,) if net_count > 1 else ()

        upper_bounds = _build_upper_bounds(data_spec, clip_quantiles) if clip_quantiles else None
        self.register_buffer("upper_bounds", upper_bounds, persistent=False)

        # Each linear segment rises from 0 to 1 between two quantiles, so their weighted sum is continuous.
        quantiles = torch.tensor([feature.quantiles for feature in data_spec.features]).view(-1, QUANTILE_COUNT)
        knots = quantiles[:, torch.linspace(0, QUANTILE_COUNT - 1, ramps + 1).round().long()]
        segment_widths = knots.diff()
        self.register_buffer("starts", knots[:, :-1].clone())
        self.register_buffer("slopes", segment_widths.reciprocal().where(segment_widths > 0, 0.0))
        self.piecewise_scale = ramps**-0.5 * 2 if gated else 1.0
        piecewise_std = 0.5 if gated else ramps**-0.5
        self.ramp_weights = nn.Parameter(
            torch.randn(*stack_shape, self.numeric_count, ramps, embedding_size) * piecewise_std
        )
        self.waves = _PeriodicEmbedding(net_count, self.numeric_count, waves, embedding_size) if waves else None

        # Bins and categories share one embedding table. With zero initialization, a bin has no effect until trained.
        if bins:
            self.register_buffer("edges", (quantiles[:, :-1] + quantiles[:, 1:]) / 2)
        vocabulary_sizes = torch.tensor(self._get_bin_counts() + self.category_sizes, dtype=torch.int64)
        self.register_buffer("offsets", vocabulary_sizes.cumsum(0) - vocabulary_sizes)
        embedding_table = torch.zeros(net_count * int(vocabulary_sizes.sum()), embedding_size)
        self.embedding_scale = 0.3 if gated else 1.0
        if gated:
            embedding_table.normal_()
        self.bins = nn.Embedding.from_pretrained(embedding_table, freeze=False)

        embedded_width = (self.numeric_count + len(self.category_sizes)) * embedding_size
        layer_widths = [embedded_width + self.numeric_count + self.rich.feature_count, *hidden]
        self.backbone = nn.Sequential()
        for in_features, out_features in itertools.pairwise(layer_widths):
            self.backbone.append(StackedLinear(stack_shape, in_features, out_features, 1.4 if gated else None))
            self.backbone.append(nn.SiLU())
            if dropout:
                self.backbone.append(nn.Dropout(dropout))
        self.gates = nn.Parameter(torch.zeros(net_count, layer_widths[0], 1)) if gated else None
        output_size = get_output_size(data_spec, head_spec)
        self.head = StackedLinear(stack_shape, layer_widths[-1], output_size, 0.1 if gated else None)
        self.shortcut = StackedLinear(stack_shape, layer_widths[0], output_size, 0.0) if gated else None
        labels = data_spec.get_target_encoder(ClassLabels)
        if gated and labels and labels.counts and len(labels.counts) == output_size:
            # Starting at the class priors saves the steps that a rare class would otherwise need.
            priors = torch.tensor(labels.counts) / sum(labels.counts)
            self.head.bias.data += (priors + 1e-4).log() / self.head.bias_scale

    def forward(self, inputs: Tensor | None = None, **columns: Tensor) -> Tensor:
        features = []
        if inputs is not None:
            features.append(inputs.expand(self.size, -1, -1) if self.route is None else inputs)
        if columns:
            features.append(self.rich(columns, self.route))
        inputs = torch.cat(features, -1) if columns else features[0]
        if self.route is not None:
            return self.finalize_routed_outputs(self._run_routed_rows(inputs, self.route), self.route)
        member_outputs = self._run_members(inputs)
        return self.average_outputs(member_outputs) if self.size > 1 else member_outputs[0]

    def _run_routed_rows(self, inputs: Tensor, route: Tensor) -> Tensor:
        """Map (rows, features) to (rows, outputs), with each row's member in `route`."""
        row_count = len(inputs)
        if self.training and self.nets_per_member > 1:
            net_indices, max_rows = self._assign_nets(row_count, self.size, inputs.device)
            net_indices = route * self.nets_per_member + net_indices
            grouped_inputs, slot_indices = group_rows(inputs, net_indices, self.size * self.nets_per_member, max_rows)
            outputs = self._run_nets(grouped_inputs)
        else:
            grouped_inputs, slot_indices = group_rows(inputs, route, self.size, row_count)
            outputs = self._run_members(grouped_inputs)
        return outputs.flatten(0, 1).index_select(0, slot_indices)

    def _run_members(self, inputs: Tensor) -> Tensor:
        """Map (members, rows, features) to (members, rows, outputs)."""
        member_count, row_count, width = inputs.shape
        nets_per_member = self.nets_per_member
        net_count = member_count * nets_per_member
        if nets_per_member == 1:
            return self._run_nets(inputs)
        if not self.training:
            repeated_inputs = inputs[:, None].expand(-1, nets_per_member, -1, -1).reshape(net_count, row_count, width)
            return self._run_nets(repeated_inputs).view(member_count, nets_per_member, row_count, -1).mean(1)
        if self._get_batch_slice(row_count).total == row_count:  # Padding groups rows as `_assign_nets` does.
            padded_inputs = nn.functional.pad(inputs, (0, 0, 0, -row_count % nets_per_member))
            outputs = self._run_nets(padded_inputs.view(net_count, -1, width))
            return outputs.reshape(member_count, padded_inputs.shape[1], -1)[:, :row_count]
        net_indices, max_rows = self._assign_nets(row_count, 1, inputs.device)
        grouped_inputs, slot_indices = group_rows(inputs, net_indices, nets_per_member, max_rows)
        outputs = self._run_nets(grouped_inputs.flatten(0, 1))
        return outputs.reshape(member_count, -1, outputs.shape[-1]).index_select(1, slot_indices)

    def _get_batch_slice(self, row_count: int) -> BatchSlice:
        batch_slice = self.batch_slice
        if batch_slice is None or batch_slice.stop - batch_slice.start != row_count:
            return BatchSlice(0, row_count, row_count)  # A custom task may call the model on other rows.
        return batch_slice

    def _assign_nets(self, row_count: int, interleaved_members: int, device: torch.device) -> tuple[Tensor, int]:
        """Return the index of the net that trains on each row, and the maximum number of rows with one index.

        Each net has a contiguous slice of the global batch, so the result is independent of ranks and micro-batches.
        """
        start, stop, global_row_count = self._get_batch_slice(row_count)
        rows_per_net = interleaved_members * -(-global_row_count // (interleaved_members * self.nets_per_member))
        return torch.arange(start, stop, device=device) // rows_per_net, min(row_count, rows_per_net)

    def _run_nets(self, inputs: Tensor) -> Tensor:
        """Map (nets, rows, features) to (nets, rows, outputs)."""
        # With rows as the last dimension, each column is contiguous, and no copy is needed between the multiplications.
        columns = inputs.mT.contiguous()
        scalar_count = self.numeric_count + len(self.category_sizes)
        feature_blocks = self._embed_columns(columns[:, :scalar_count]) if scalar_count else []
        if self.rich.feature_count:
            feature_blocks.append(columns[:, scalar_count:])
        features = torch.cat(feature_blocks, 1)
        if self.gates is None or self.shortcut is None:
            return self.head(self.backbone(features.mT))
        features = (features * (1 + _GATE_LR_SCALE * self.gates)).mT
        return self.head(self.backbone(features)) + self.shortcut(features)

    def _embed_columns(self, columns: Tensor) -> list[Tensor]:
        numeric_features = columns[:, : self.numeric_count]
        if self.upper_bounds is not None:
            numeric_features = torch.minimum(numeric_features, self.upper_bounds)
        codes = columns[:, self.numeric_count :].long()
        if self.training and self.category_dropout:  # This trains code 0, which unknown categories get.
            codes = codes * (torch.rand(codes.shape, device=codes.device) >= self.category_dropout)
        segments = ((numeric_features[:, :, None] - self.starts[..., None]) * self.slopes[..., None]).clamp(0, 1)
        numeric_embeddings = (self.ramp_weights * self.piecewise_scale).mT @ (segments - 0.5)
        if self.waves:
            ranks = segments.sum(2) / (self.slopes > 0).sum(1, keepdim=True).clamp(min=1)
            numeric_embeddings = numeric_embeddings + self.waves(ranks)
        if self.has_bins:
            codes = torch.cat([self._find_bins(numeric_features), codes], 1)
        code_embeddings = self._embed_codes(codes)
        if self.has_bins:
            numeric_embeddings = numeric_embeddings + code_embeddings[:, : self.numeric_count]
            code_embeddings = code_embeddings[:, self.numeric_count :]
        return [numeric_embeddings.flatten(1, 2), code_embeddings.flatten(1, 2), numeric_features.asinh()]

    def _find_bins(self, numeric_features: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # ONNX has no searchsorted.
            return (numeric_features[:, :, None] > self.edges[..., None]).sum(2)
        return torch.searchsorted(
            self.edges.expand(len(numeric_features), -1, -1).contiguous(), numeric_features.contiguous()
        )

    def _embed_codes(self, codes: Tensor) -> Tensor:
        """Map (nets, columns, rows) to (nets, columns, embedding_size, rows). Each net has a slice of the table."""
        net_count = self.size * self.nets_per_member
        net_offsets = torch.arange(net_count, device=codes.device) * (self.bins.num_embeddings // net_count)
        return (self.bins(codes + (net_offsets[:, None] + self.offsets)[..., None]) * self.embedding_scale).mT

    def _get_bin_counts(self) -> list[int]:
        return [QUANTILE_COUNT] * self.numeric_count if self.has_bins else []

    def expand_category_weights(
        self, weights: dict[str, Tensor], prefix: str, previous_sizes: list[int]
    ) -> dict[str, Tensor]:
        """Return the entries of a previous model's `weights` that must be resized for new categories.

        `previous_sizes` are that model's category sizes. A new category starts with the unknown category's embedding.
        The result is empty if the embedding table does not match those sizes.
        """
        name = f"{prefix}bins.weight"
        net_count = self.size * self.nets_per_member
        old_sizes = self._get_bin_counts() + previous_sizes
        if name not in weights or len(weights[name]) != net_count * sum(old_sizes):
            return {}
        old_tables = weights[name].view(net_count, sum(old_sizes), -1).split(old_sizes, 1)
        new_tables = [
            torch.cat([table, table[:, :1].expand(-1, size - table.shape[1], -1)], 1)
            for table, size in zip(old_tables, self._get_bin_counts() + self.category_sizes, strict=True)
        ]
        return {name: torch.cat(new_tables, 1).flatten(0, 1), f"{prefix}offsets": self.offsets}


def _build_upper_bounds(data_spec: DataSpec, clip_quantiles: dict[str, float]) -> Tensor:
    """Return the maximum of each numeric feature, with the shape (features, 1). A date keeps its month and weekday."""
    features = data_spec.features
    indices = {name: span.start for name, span in data_spec.get_column_ranges().items() if span.start < len(features)}
    upper_bounds = torch.full((len(features), 1), torch.finfo(torch.float32).max)
    for name, quantile in clip_quantiles.items():
        if name not in indices:
            raise InputError(
                f"model.clip_quantiles names '{name}', but the number and date columns are "
                f"{format_truncated_list(list(indices))}. Correct or remove that entry."
            )
        upper_bounds[indices[name]] = features[indices[name]].quantiles[round(quantile * (QUANTILE_COUNT - 1))]
    return upper_bounds


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD, Capability.DETERMINISTIC_FORWARD)
class _PeriodicEmbedding(nn.Module):
    """A linear combination of cosines of each number's rank. The learned frequencies start log-uniformly spaced."""

    def __init__(self, net_count: int, numeric_count: int, frequency_count: int, embedding_size: int) -> None:
        super().__init__()
        shape = (net_count, numeric_count, frequency_count)
        exponents = (torch.arange(frequency_count) + torch.rand(shape)) / frequency_count
        frequencies = _MIN_FREQUENCY * (_MAX_FREQUENCY / _MIN_FREQUENCY) ** exponents
        self.frequencies = nn.Parameter(frequencies[..., None] / _PERIODIC_LR_SCALE)
        self.phases = nn.Parameter(torch.rand(*shape, 1) * 2 * math.pi / _PERIODIC_LR_SCALE)
        self.weight = nn.Parameter(torch.randn(net_count, numeric_count, embedding_size, frequency_count) * 0.5)

    def forward(self, ranks: Tensor) -> Tensor:
        angles = torch.addcmul(
            self.phases * _PERIODIC_LR_SCALE, self.frequencies * _PERIODIC_LR_SCALE, ranks[:, :, None] - 0.5
        )
        return (self.weight * self.weight.shape[-1] ** -0.5) @ angles.cos()
