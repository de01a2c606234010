"""The lines that a run logs as it starts."""

import pytest
from helpers import load_test_config
from torch import nn

from trainer_cli.builders.run_summary import get_model_display_name


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ([], "Training mlp (75 parameters) on 40 samples for 3 steps"),
        (["model=user_code.Net"], "Training Net (66 parameters)"),
        (
            ["model=user_code.Net", "data={val_fraction: null, folds: 2}"],
            "Training Net (132 parameters) as 2 fold models",
        ),
    ],
)
def test_first_line_names_model_and_workload(cli, mlp_config, overrides, expected_text):
    result = cli("train", "--num-passes=1", *overrides)
    assert expected_text in result.out + result.err


@pytest.mark.parametrize(
    ("model_config", "expected_name"),
    [
        ("{type: huggingface, name: owner/small-model}", "owner/small-model"),
        ("{type: pretrained, name: owner/backbone}", "owner/backbone"),
        ("task_extensions.build_teacher", "task_extensions.build_teacher"),
    ],
)
def test_display_name_is_published_name_or_factory(mlp_config, model_config, expected_name):
    config = load_test_config(f"model={model_config}")
    assert get_model_display_name(config, nn.Sequential()) == expected_name


@pytest.mark.parametrize(
    ("schedule", "is_reshaped"),
    [("cosine", True), ("CosineAnnealingLR", True), ("constant", False), ("{type: StepLR, step_size: 2}", False)],
)
def test_longer_run_reports_only_length_dependent_schedules(cli, mlp_config, schedule, is_reshaped):
    cli("train", f"optimizer.schedule={schedule}", "--num-passes=1")
    result = cli("train", f"optimizer.schedule={schedule}", "--num-passes=2")
    assert ("train.num_passes changes from 1 to 2, which reshapes" in result.out + result.err) == is_reshaped
