"""scikit-learn estimators that train the model which `trainer init` configures for a table."""

import contextlib
import io
import logging
import numbers
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from trainer_cli.api.model import Model
from trainer_cli.data.database import Database
from trainer_cli.data.tables.frames import is_frame, normalize_column_types
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.selection import select_recipe
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import log, set_terminal_log_level

import_optional("sklearn", "trainer_cli.sklearn", "scikit-learn pandas")
import_optional("pandas", "trainer_cli.sklearn")

import pandas as pd  # noqa: E402
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import multiclass, validation  # noqa: E402


class _TrainerEstimator(BaseEstimator):
    """Trains on a DataFrame, whose columns may be numbers, categories, dates, text or image paths, or on an array.

    Attributes:
        model_: The trained `Model`.
        column_types_: The type of each column. A column of type `id`, `text` or `ignore` is not used.
    """

    _task_name: ClassVar[str]

    def __init__(
        self,
        *,
        columns: Mapping[str, Any] | None = None,
        pretrained: bool = False,
        num_passes: int | None = None,
        learning_rate: float | None = None,
        overrides: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        device: str = "auto",
        verbose: bool = False,
    ) -> None:
        """Store the parameters, which `fit` validates.

        Args:
            columns: Column types by name, as in `data.train.columns`. The others are inferred.
            pretrained: Whether text and image columns use a pretrained encoder, as with `init --pretrained`.
            num_passes: The number of epochs. By default, the recipe selects it.
            learning_rate: By default, the recipe selects it.
            overrides: Any other config values, by dotted key, such as `{"model.hidden": [64]}`.
            random_state: The value of `train.seed`, or a `RandomState` (None for numpy's global one) to draw it from.
            device: The value of `train.device`.
            verbose: Whether to print the inferred columns and the progress of training.
        """
        self.columns = columns
        self.pretrained = pretrained
        self.num_passes = num_passes
        self.learning_rate = learning_rate
        self.overrides = overrides
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "model_" in state:
            state["model_"] = _serialize_model(self.model_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            self._load_model(state["model_"])

    def _load_model(self, bundle: bytes) -> None:
        # The bundle comes from `fit`, or from a pickle, which can already run code.
        self.model_: Model = Model.load(bundle, device=self.device, trust_code=True)

    def _convert_features(self, X: Any, reset: bool) -> pd.DataFrame:
        """Validate `X`, and return it as a DataFrame whose columns have the names that the model uses."""
        if is_frame(X):
            validation.validate_data(self, X, reset=reset, skip_check_array=True)
            frame = X if isinstance(X, pd.DataFrame) else X.to_pandas()
        else:
            if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
                X = np.array(X, object)  # numpy would convert a NaN beside strings to "nan".
            array = validation.validate_data(
                self, X, reset=reset, dtype=None, accept_sparse="csr", ensure_all_finite="allow-nan"
            )
            frame = pd.DataFrame(array.toarray() if hasattr(array, "toarray") else array).infer_objects()
        if reset:
            self.__dict__.pop("model_", None)  # If this fit fails, the previous model would not match the attributes.
            names = list(getattr(self, "feature_names_in_", ()))
            has_distinct_names = len(set(map(normalize_name, names)) - {""}) == frame.shape[1]
            self._column_names = names if has_distinct_names else [f"x{index}" for index in range(frame.shape[1])]
        frame = frame.set_axis(self._column_names, axis=1).reset_index(drop=True)
        for name in frame.select_dtypes("category"):  # DuckDB cannot read some types of categories, such as intervals.
            frame[name] = frame[name].cat.rename_categories(str)
        return frame

    def _fit_model(self, features: pd.DataFrame, targets: np.ndarray, sample_weight: Any) -> None:
        """Train on `features` and the 2D array `targets`."""
        validation.check_consistent_length(features, targets)
        if len(features) < 2:
            raise InputError(f"X has n_samples={len(features)}, but training and validation need at least 2.")
        target_names = [self._find_unused_name(f"y{index}") for index in range(targets.shape[1])]
        frame = pd.concat([features, pd.DataFrame(targets, columns=target_names)], axis=1)
        source_options: dict[str, Any] = {
            "columns": self._select_column_types(features),
            "missing_values": {name: [] for name in target_names},  # A target such as -999 is a real value.
        }
        if sample_weight is not None:
            source_options["weight"] = self._find_unused_name("sample_weight")
            frame[source_options["weight"]] = validation._check_sample_weight(
                sample_weight, features, ensure_non_negative=True
            )
        with tempfile.TemporaryDirectory() as directory, self._limit_logging():
            table_path = Path(directory, "X.parquet")
            with contextlib.closing(Database(Path(directory))) as database:
                database.connection.from_df(normalize_column_types(frame)).write_parquet(str(table_path))
            request = InitRequest(
                table_path, directory, target_names, self._task_name, self.pretrained, source_options=source_options
            )
            config_path = Path(directory, "trainer.yaml")
            with contextlib.ExitStack() as stack:
                if not self.verbose:  # Training repeats the recipe's warnings.
                    stack.enter_context(set_terminal_log_level(logging.ERROR))
                    stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
                config_path.write_text(select_recipe(request).build_config(request), encoding="utf-8")
            model = Model.from_config(config_path, self._build_overrides())
            model.train()
            self._load_model(_serialize_model(model))  # It keeps no training rows, and equals an unpickled one.
        self._record_column_types()

    def _select_column_types(self, features: pd.DataFrame) -> dict[str, Any]:
        """Return the types that are not inferred. Without feature names, no numeric column is treated as an id."""
        is_unnamed = not hasattr(self, "feature_names_in_")
        column_types = dict.fromkeys(features.select_dtypes("number") if is_unnamed else (), "number")
        return column_types | dict.fromkeys(features.select_dtypes("category"), "category") | dict(self.columns or {})

    def _record_column_types(self) -> None:
        source_config = self.model_.config.data.train
        assert source_config
        self.column_types_ = dict(source_config.options["columns"])
        unused_names = [
            name
            for name, column_type in self.column_types_.items()
            if column_type in ("id", "text", "ignore") and name not in (self.columns or {})
        ]
        if unused_names:
            log.warning(
                f"{type(self).__name__} does not use the columns {format_truncated_list(unused_names)}. "
                "`verbose=True` shows why, and `columns` sets a column's type."
            )

    def _find_unused_name(self, name: str) -> str:
        used_names = set(map(normalize_name, self._column_names))
        while normalize_name(name) in used_names:
            name = f"{name}0"
        return name

    def _build_overrides(self) -> dict[str, Any]:
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = validation.check_random_state(seed).randint(2**31)
        values = {
            "train.seed": seed,
            "train.device": self.device,
            "train.num_passes": self.num_passes,
            "optimizer.lr": self.learning_rate,
        }
        overrides = {key: value for key, value in values.items() if value is not None} | dict(self.overrides or {})
        return {key: value.item() if isinstance(value, np.generic) else value for key, value in overrides.items()}

    def _limit_logging(self) -> contextlib.AbstractContextManager[None]:
        return set_terminal_log_level(logging.INFO if self.verbose else logging.WARNING)

    def _predict_columns(self, X: Any, **options: Any) -> dict[str, Any]:
        validation.check_is_fitted(self, "model_")
        features = self._convert_features(X, reset=False)
        with self._limit_logging():
            return self.model_._loaded_model.predictor.predict_items(features, **options)


class TrainerClassifier(ClassifierMixin, _TrainerEstimator):
    """A classifier with calibrated probabilities. Its `Model` is `model_`."""

    _task_name = "classification"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model. Raises `ValueError` for invalid data or parameters."""
        labels = validation.validate_data(self, y=y)
        features = self._convert_features(X, reset=True)
        multiclass.check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError(f"y has only one class, {self.classes_[0]!r}, but classification needs at least 2.")
        # The table's reader would interpret some labels, such as "NA" and "a;b", so the model learns their indices.
        self._fit_model(features, class_indices[:, None], sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's class."""
        class_indices = self._predict_columns(X)["prediction"]
        return self.classes_[np.array(class_indices, int)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, with one column for each of `classes_`."""
        columns = self._predict_columns(X, probabilities=True)
        zeros = np.zeros(len(columns["prediction"]))  # A class with a total sample weight of 0 has no column.
        probabilities = np.stack([columns.get(f"probability_{index}", zeros) for index in range(len(self.classes_))], 1)
        return probabilities / probabilities.sum(1, keepdims=True)


class TrainerRegressor(RegressorMixin, _TrainerEstimator):
    """A regressor of one or several targets. Its `Model` is `model_`."""

    _task_name = "regression"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model. Raises `ValueError` for invalid data or parameters."""
        targets = np.asarray(validation.validate_data(self, y=y, multi_output=True, y_numeric=True), float)
        features = self._convert_features(X, reset=True)
        self._target_shape = targets.shape[1:]
        self._fit_model(features, targets.reshape(len(targets), -1), sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's predictions, in the shape of `y`."""
        return self._reshape_targets(self._predict_columns(X)["prediction"])

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds of intervals that contain the fraction `coverage` of new targets."""
        columns = self._predict_columns(X, interval=coverage)
        return self._reshape_targets(columns["lower"]), self._reshape_targets(columns["upper"])

    def _reshape_targets(self, values: Any) -> np.ndarray:
        return np.array(values, float).reshape(-1, *self._target_shape)


def _serialize_model(model: Model) -> bytes:
    with tempfile.TemporaryDirectory() as directory, set_terminal_log_level():
        path = Path(directory, "model.bundle")
        model.export(path)
        return path.read_bytes()
