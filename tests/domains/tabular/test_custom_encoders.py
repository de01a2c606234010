"""Column encoders in user code."""

import numpy as np
import pytest
from helpers import write_table, write_table_config

from trainer_cli import Model, ScaledEncoder, register
from trainer_cli.errors import InputError


@pytest.fixture
def build_model():
    generator = np.random.default_rng(0)
    write_table(spend=generator.integers(1, 30, 200), y=generator.choice(["a", "b"], 200))

    def build_with_encoder(encoder_class):
        register("encoder", "custom")(encoder_class)
        write_table_config(source={"columns": {"spend": "custom"}})
        return Model.from_config("trainer.yaml")

    return build_with_encoder


class Ranks(ScaledEncoder):
    def parts(self, column):
        yield "rank", column.numbers().argsort().argsort()


class Differences(ScaledEncoder):
    def parts(self, column):
        yield "difference", np.diff(column.numbers(), prepend=np.nan)


class Ratio(ScaledEncoder):
    maximum: float

    @classmethod
    def fit(cls, column, training_rows):
        return cls(maximum=column.numbers()[training_rows].max()).fit_scaling(column, training_rows)

    def parts(self, column):
        yield "ratio", np.sqrt(column.numbers() / self.maximum)


@pytest.mark.parametrize("encoder_class", [Ranks, Differences])
def test_encoder_that_reads_other_rows_is_rejected(build_model, encoder_class):
    with pytest.raises(InputError, match=f"column 'spend': {encoder_class.__name__} computes a row's features from"):
        build_model(encoder_class)


def test_encoder_with_fitted_statistics_encodes_each_row_alone(build_model):
    model = build_model(Ratio)
    assert model.preprocess([{"spend": 4}])[0] == model.preprocess([{"spend": 25}, {"spend": 4}])[1]
