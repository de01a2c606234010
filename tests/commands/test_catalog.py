"""`trainer list` and `trainer schema`."""

from pathlib import Path

import jsonschema
import pytest
import yaml
from helpers import REPOSITORY_ROOT, load_test_config

from trainer_cli.commands.catalog import build_config_schema


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(build_config_schema())


def test_list_shows_option_types_and_defaults(cli):
    assert "    depth: 18 or 34 or 50 = 18" in cli("list", "models").out


def test_list_without_type_shows_all_types(cli):
    assert "random_crop" in cli("list").out


def test_list_suggests_correction_for_misspelt_type(cli):
    assert "Did you mean 'hook'" in cli("list", "hok", code=2).err


def test_printed_schema_accepts_shipped_and_resolved_configs(cli, stochastic_cnn_config):
    printed_validator = jsonschema.Draft202012Validator(cli("schema").json)
    for path in [Path(stochastic_cnn_config), *REPOSITORY_ROOT.glob("configs/*.yaml")]:
        printed_validator.validate(yaml.safe_load(path.read_text()))
    printed_validator.validate(load_test_config().to_dict())


@pytest.mark.parametrize(
    "config",
    [
        {"optimiser": {}},
        {"model": {"type": "mlp", "hiden": [1]}},
        {"hooks": {"ema": {"decay": "x"}}},
        {"train": {"num_passes": 0}},
    ],
)
def test_schema_rejects_invalid_config(validator, config):
    assert not validator.is_valid(config)
