"""The scikit-learn estimators."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import generate_customer_rows, generate_uniform_columns
from sklearn.base import clone, is_regressor
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from trainer_cli.sklearn import TrainerClassifier, TrainerRegressor

SMALL_MODEL = {"model.hidden": [16], "model.nets": 1, "data.folds": None, "data.val_fraction": 0.2, "hooks.ema": None}
FAST_OPTIONS = {"num_passes": 2, "overrides": SMALL_MODEL}
EXPECTED_FAILURES = dict.fromkeys(
    ("check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"),
    "Repeating a row changes the batches and the validation split, unlike a weight.",
)
EXPECTED_REGRESSOR_FAILURES = EXPECTED_FAILURES | {
    "check_methods_subset_invariance": "It has a float64 tolerance, and float32 rounding depends on the batch size."
}


def build_customers(row_count=90, labels=("NA", "a;b", "10")):
    header, *rows = generate_customer_rows(row_count, labels)
    frame = pd.DataFrame(rows, columns=header).astype({"city": "category", "joined": "datetime64[s]"})
    frame.loc[::7, "age"] = np.nan
    return frame.drop(columns="label"), frame["label"]


@pytest.fixture(scope="module")
def classifier():
    return TrainerClassifier(**FAST_OPTIONS).fit(*build_customers())


def test_classifier_learns_labels_that_resemble_nulls_lists_or_numbers(classifier):
    assert classifier.score(*build_customers(120)) > 0.9


def test_probability_columns_are_in_order_of_classes(classifier):
    features, _ = build_customers()
    assert (classifier.classes_[classifier.predict_proba(features).argmax(1)] == classifier.predict(features)).all()


def test_column_types_match_trainer_init(classifier):
    expected = {"customer_id": "id", "age": "number", "spend": "number", "city": "category", "joined": "date"}
    assert classifier.column_types_ == expected


def test_unpickled_estimator_returns_identical_probabilities(classifier):
    features, _ = build_customers()
    assert (pickle.loads(pickle.dumps(classifier)).predict_proba(features) == classifier.predict_proba(features)).all()


def test_clone_trains_identical_model_and_writes_no_file(classifier):
    features, labels = build_customers()
    assert (clone(classifier).fit(features, labels).predict_proba(features) == classifier.predict_proba(features)).all()
    assert not list(Path().iterdir())


def test_frame_with_different_columns_is_rejected(classifier):
    with pytest.raises(ValueError, match="feature names"):
        classifier.predict(build_customers()[0].drop(columns="age"))


def test_regressor_works_in_pipeline_under_cross_validation():
    features = generate_uniform_columns(200).T
    pipeline = make_pipeline(StandardScaler(), TrainerRegressor(**FAST_OPTIONS))
    assert cross_val_score(pipeline, features, features @ [3, -2], cv=2).min() > 0.9


@pytest.mark.slow
def test_grid_search_applies_parameters_on_sparse_input():
    codes = np.arange(120)[:, None] % 4
    pipeline = make_pipeline(OneHotEncoder(), TrainerRegressor(**FAST_OPTIONS))
    grid = {"trainerregressor__learning_rate": np.array([1e-7, 0.05])}
    search = GridSearchCV(pipeline, grid, cv=[(np.arange(80), np.arange(80, 120))], refit=False)
    untrained_score, trained_score = search.fit(codes, codes[:, 0] * 2.5).cv_results_["mean_test_score"]
    assert untrained_score < 0.5 < trained_score


def test_regressor_predicts_several_targets_with_intervals():
    features = pd.DataFrame(generate_uniform_columns(200).T, columns=["y0", "y1"])
    targets = np.stack([100 + features["y0"], -5 * features["y1"]], 1)
    regressor = TrainerRegressor(**FAST_OPTIONS).fit(features, targets)
    lower_bounds, upper_bounds = regressor.predict_interval(features, 0.9)
    assert r2_score(targets, regressor.predict(features)) > 0.9
    assert 0.75 < ((lower_bounds <= targets) & (targets <= upper_bounds)).mean() < 1


@pytest.mark.slow
def test_rows_with_zero_weight_are_ignored():
    features = generate_uniform_columns(200).T
    is_outlier = np.arange(200) % 2 == 0
    targets = np.where(is_outlier, 50, features[:, 0])
    regressor = TrainerRegressor(**FAST_OPTIONS).fit(features, targets, sample_weight=~is_outlier)
    assert r2_score(features[:, 0], regressor.predict(features)) > 0.8


@pytest.mark.slow
def test_categorical_dtype_is_a_category_regardless_of_values():
    values = generate_uniform_columns(120)[0]
    features = pd.DataFrame({"bin": pd.cut(values, 4), "code": pd.Categorical(np.arange(120) % 40)})
    targets = np.where(np.arange(120) == 5, -999, features["bin"].cat.codes)  # It resembles a missing value.
    regressor = TrainerRegressor(**FAST_OPTIONS).fit(features, targets)
    assert regressor.column_types_ == {"bin": "category", "code": "category"}
    assert np.isfinite(regressor.predict(features)).all()


@pytest.mark.slow
@parametrize_with_checks(
    [TrainerClassifier(**FAST_OPTIONS), TrainerRegressor(**FAST_OPTIONS)],
    expected_failed_checks=lambda estimator: (
        EXPECTED_REGRESSOR_FAILURES if is_regressor(estimator) else EXPECTED_FAILURES
    ),
)
def test_estimator_passes_check_of_scikit_learn(estimator, check):
    check(estimator)


def test_regressor_predicts_single_rows_as_in_a_batch():
    features = 3 * np.random.default_rng(0).uniform(size=(20, 3))
    regressor = TrainerRegressor(**FAST_OPTIONS).fit(features, features[:, 0])
    single_predictions = [regressor.predict(row[None])[0] for row in features]
    np.testing.assert_allclose(single_predictions, regressor.predict(features), rtol=0, atol=2e-6)
