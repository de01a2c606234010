"""A prediction interval's width scales with the residual magnitude at the predicted value."""

import pytest
import torch

from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.metrics.regression import RegressionEvaluator
from trainer_cli.tasks.target_transform import TargetTransform


def generate_rows(row_count, is_proportional, seed):
    generator = torch.Generator().manual_seed(seed)
    means = 10 * torch.randn(row_count, 1, generator=generator, dtype=torch.float64).mul(0.8).exp()
    noise = torch.randn(row_count, 1, generator=generator, dtype=torch.float64)
    targets = means * (0.3 * noise).exp() if is_proportional else (means + 3 * noise).abs()
    return Predictions(list(range(row_count)), means, targets, torch.ones(row_count, dtype=torch.float64))


def fit_and_predict_intervals(held_out_count, is_proportional):
    evaluator = RegressionEvaluator(TargetTransform(), ["mae"], ["y"], None, is_non_negative=True)
    fitted_parameters = evaluator.fit_postprocessing(generate_rows(held_out_count, is_proportional, seed=0))
    stored_parameters = PostprocessingParameters.model_validate_json(fitted_parameters.model_dump_json())
    new_rows = generate_rows(20_000, is_proportional, seed=1)
    return new_rows, *evaluator.compute_interval(new_rows.outputs, stored_parameters, 0.9)


@pytest.mark.parametrize(("held_out_count", "tolerance"), [(300, 0.08), (3000, 0.04)])
def test_coverage_is_nominal_for_small_and_large_predictions(held_out_count, tolerance):
    rows, lower_bounds, upper_bounds = fit_and_predict_intervals(held_out_count, is_proportional=True)
    is_covered = ((lower_bounds <= rows.targets) & (rows.targets <= upper_bounds)).flatten().double()
    for quartile in is_covered[rows.outputs.flatten().argsort()].chunk(4):
        assert quartile.mean().item() == pytest.approx(0.9, abs=tolerance)


def test_homoscedastic_errors_produce_constant_margin_clipped_at_zero():
    rows, lower_bounds, upper_bounds = fit_and_predict_intervals(500, is_proportional=False)
    assert (upper_bounds - rows.outputs).std() < 1e-9
    assert lower_bounds.min() == 0
