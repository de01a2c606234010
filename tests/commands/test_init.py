"""`trainer init`: the demo, the output file and the run directory."""

import pytest
from helpers import generate_customer_rows, load_test_config, read_directory, write_rows


@pytest.mark.slow
def test_demo_reaches_97_percent_accuracy(cli):
    cli("init", "--demo")
    cli("train")
    metrics = cli("eval", "--json").json
    assert metrics["split"] == "test"
    assert metrics["samples"] == 360
    assert metrics["accuracy"] >= 0.97


def test_init_does_not_overwrite_config(cli, mlp_config):
    files_before = read_directory(".")
    assert "already exists" in cli("init", "--demo", code=2).err
    assert read_directory(".") == files_before


def test_second_config_for_same_data_uses_new_run_directory(cli):
    cli("init", write_rows("t.csv", generate_customer_rows()))
    cli("train", "train.max_steps=1")
    cli("init", "t.csv", "--target=city", "--output=t.yaml")
    assert load_test_config(file="t.yaml").train.save_dir.name == "t-2"
