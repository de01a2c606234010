"""Probability calibration by temperature scaling, and reliability curves."""

import torch
from torch import Tensor

_MAX_LOGIT_GAP = 1e4  # Logits further below the row's maximum are clamped, because a mask may make them infinite.
_MAX_ITERATIONS = 25
_STEP_TOLERANCE = 1e-4
_BIN_COUNT = 10
# An L2 penalty regularizes (scale, shift) toward the identity, so that the scale stays finite on separable rows.
_PENALTY_WEIGHTS = torch.tensor([4.0, 0.1], dtype=torch.float64)
_IDENTITY_PARAMETERS = torch.tensor([1.0, 0.0], dtype=torch.float64)
_MIN_SCALE = 0.01  # A positive scale preserves the order of samples and of classes.


def fit_temperature_scaling(
    logits: Tensor, targets: Tensor, weights: Tensor, direction: Tensor | None
) -> tuple[float, float]:
    """Return the `scale` and `shift` that minimize the weighted log loss of `scale * logits + shift * direction`."""
    logits = (logits - logits.amax(1, keepdim=True)).clamp(min=-_MAX_LOGIT_GAP).double()
    features = torch.stack([logits] if direction is None else [logits, direction.double().expand_as(logits)])
    parameter_count = len(features)
    weights = (weights / weights.mean()).nan_to_num()
    target_feature_sums = features.gather(2, targets.expand(parameter_count, -1)[..., None])[..., 0] @ weights
    penalty_weights = _PENALTY_WEIGHTS[:parameter_count]
    identity = _IDENTITY_PARAMETERS[:parameter_count]

    def compute_loss_and_probabilities(parameters: Tensor) -> tuple[Tensor, Tensor]:
        scaled_logits = torch.tensordot(parameters, features, 1)
        log_normalizers = scaled_logits.logsumexp(1)
        penalty = penalty_weights @ (parameters - identity).square() / 2
        loss = log_normalizers @ weights - parameters @ target_feature_sums + penalty
        return loss, (scaled_logits - log_normalizers[:, None]).exp_()

    parameters = identity
    loss, probabilities = compute_loss_and_probabilities(parameters)
    for _ in range(_MAX_ITERATIONS):  # Newton's method with a backtracking line search.
        weighted_features = features * probabilities
        feature_means = weighted_features.sum(2)
        gradient = feature_means @ weights - target_feature_sums + penalty_weights * (parameters - identity)
        second_moments = (weighted_features * weights[:, None]).flatten(1) @ features.flatten(1).T
        hessian = second_moments - (feature_means * weights) @ feature_means.T
        step = torch.linalg.solve(hessian + penalty_weights.diag(), gradient)
        while step.abs().max() > _STEP_TOLERANCE:
            next_loss, next_probabilities = compute_loss_and_probabilities(parameters - step)
            if not next_loss > loss:
                break
            step = step / 2
        else:
            break
        parameters = parameters - step
        loss = next_loss
        probabilities = next_probabilities
    return max(parameters[0].item(), _MIN_SCALE), parameters[1:].sum().item()


def compute_reliability_curve(probabilities: Tensor, outcomes: Tensor, weights: Tensor) -> list[list[float]]:
    """Return, for each non-empty probability bin, the mean probability, the observed frequency and the row count."""
    bin_indices = (probabilities * _BIN_COUNT).long().clamp(max=_BIN_COUNT - 1)
    bin_weights = bin_indices.bincount(weights, _BIN_COUNT)
    mean_probabilities = bin_indices.bincount(weights * probabilities, _BIN_COUNT) / bin_weights
    observed_frequencies = bin_indices.bincount(weights * outcomes, _BIN_COUNT) / bin_weights
    points = torch.stack([mean_probabilities, observed_frequencies, bin_indices.bincount(minlength=_BIN_COUNT)], 1)
    return points[bin_weights > 0].round(decimals=4).tolist()
