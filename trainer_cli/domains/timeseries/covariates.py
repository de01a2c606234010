"""The layers that read covariates. In their inputs, a column is a raw number or a category code, or NaN if missing."""

import itertools

import torch
from torch import Tensor, nn

from trainer_cli.domains.timeseries.encoder import SeriesEncoder
from trainer_cli.domains.timeseries.schema import Role
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_MAX_Z_SCORE = 10.0
_EMBEDDING_GAIN = 4.0  # A category occurs in few samples, so it needs larger updates than a dense weight.
_EFFECT_WIDTH = 16
_REGRESSOR_COUNT = 2
_RIDGE_PENALTY = 4.0


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class CovariateEmbedding(nn.Module):
    """Maps the columns of one role, on the last axis, to `size` features. An untrained category adds nothing."""

    number_columns: Tensor
    means: Tensor
    deviations: Tensor
    code_columns: Tensor
    code_counts: Tensor
    code_offsets: Tensor

    def __init__(self, encoder: SeriesEncoder, role: Role, size: int) -> None:
        super().__init__()
        category_counts = encoder.list_category_counts(role)
        code_counts = [count for count in category_counts if count is not None]
        covariates = encoder.table_schema.get_covariates(role)
        scaling = [encoder.scaling[covariate.name] for covariate in covariates if covariate.categories is None]
        self.has_time_axis = role != "static"
        self.context_length = encoder.context_length
        self.linear = nn.Linear((2 + self.has_time_axis) * len(scaling), size) if scaling else None
        self.embedding = nn.Embedding(sum(code_counts), size) if code_counts else None
        if self.linear:
            number_columns = [index for index, count in enumerate(category_counts) if count is None]
            self.register_buffer("number_columns", torch.tensor(number_columns))
            self.register_buffer("means", torch.tensor([mean for mean, _ in scaling]))
            self.register_buffer("deviations", torch.tensor([deviation for _, deviation in scaling]))
        if self.embedding:
            nn.init.zeros_(self.embedding.weight)
            code_columns = [index for index, count in enumerate(category_counts) if count is not None]
            self.register_buffer("code_columns", torch.tensor(code_columns))
            self.register_buffer("code_counts", torch.tensor(code_counts))
            self.register_buffer("code_offsets", torch.tensor([0, *itertools.accumulate(code_counts[:-1])]))

    def forward(self, columns: Tensor) -> Tensor:
        terms = []
        if self.linear:
            terms.append(self.linear(self._expand_numbers(columns.index_select(-1, self.number_columns))))
        if self.embedding:
            codes = columns.index_select(-1, self.code_columns)
            codes = torch.where((codes >= 0) & (codes < self.code_counts), codes, 0).long()
            terms += [_EMBEDDING_GAIN * self.embedding(codes + self.code_offsets).sum(-2)]
        return sum(terms[1:], terms[0])

    def _expand_numbers(self, numbers: Tensor) -> Tensor:
        """Return the z-scores, the missing flags, and for a sequence, the z-scores minus their mean in the context."""
        is_missing = numbers.isnan()
        z_scores = torch.where(is_missing, 0, (numbers - self.means) / self.deviations)
        z_scores = z_scores.clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        mask = 1 - is_missing.to(z_scores.dtype)
        features = [z_scores, 1 - mask]
        if self.has_time_axis:
            context = slice(self.context_length)
            means = z_scores[:, context].sum(1, keepdim=True) / mask[:, context].sum(1, keepdim=True).clamp_min(1)
            features.append((z_scores - means) * mask)
        return torch.cat(features, -1)


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class KnownEffects(nn.Module):
    """Estimates what the known covariates and the calendar add to each step of a window.

    The effect sums a term that all series share, and a ridge regression of the window's own context on learned
    features, so that series may respond differently to a promotion.
    """

    def __init__(self, encoder: SeriesEncoder) -> None:
        super().__init__()
        self.context_length = encoder.context_length
        self.embedding = CovariateEmbedding(encoder, "known", _EFFECT_WIDTH)
        self.hidden = nn.Sequential(nn.Linear(_EFFECT_WIDTH, _EFFECT_WIDTH), nn.ReLU())
        self.output = nn.Linear(_EFFECT_WIDTH, 2 + _REGRESSOR_COUNT, bias=False)  # Its outputs are centered.

    def forward(self, known: Tensor, residuals: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the effects in the context and in the horizon, and the log of a factor for the intervals' width."""
        features = self.embedding(known)
        channels = self.output(features + self.hidden(features)).to(residuals.dtype).transpose(1, 2)
        length = self.context_length
        weights = mask[:, None]
        means = (channels[..., :length] * weights).sum(2, keepdim=True) / weights.sum(2, keepdim=True).clamp_min(1)
        shared_effects, log_widths, regressors = (channels - means).split([1, 1, _REGRESSOR_COUNT], 1)
        context_regressors = regressors[..., :length] * weights
        covariances = (context_regressors * (residuals[:, None] - shared_effects[..., :length])).sum(2, keepdim=True)
        coefficients = covariances / (context_regressors.square().sum(2, keepdim=True) + _RIDGE_PENALTY)
        effects = shared_effects[:, 0] + (coefficients * regressors).sum(1)
        return effects[:, :length] * mask, effects[:, length:], 2 * (log_widths[:, 0, length:] / 2).tanh()
