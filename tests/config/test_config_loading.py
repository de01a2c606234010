"""Parsing, merging, locating and saving configs."""

import random
from pathlib import Path
from unittest import mock

import pydantic
import pytest
import yaml
from helpers import load_test_config, write_config
from hypothesis import given
from hypothesis import strategies as st

from trainer_cli import InputError, TrainerConfigHelper
from trainer_cli.config import yaml_io
from trainer_cli.config.diff import diff_configs

STRINGS = st.text(st.characters(codec="utf-8")) | st.sampled_from(["1e-3", "no", "007", "null", "${a}", "\\${a}", ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | STRINGS


def parse_config(text, *overrides):
    Path("trainer.yaml").write_text(text)
    return load_test_config(*overrides)


def test_exponent_without_decimal_point_is_float():
    assert parse_config("optimizer: {lr: 1e-3}").optimizer.lr == 0.001
    assert load_test_config("optimizer.lr=2e-3").optimizer.lr == 0.002
    assert load_test_config("optimizer.eps=1e-6").optimizer.eps == 1e-6


@pytest.mark.parametrize("text", ["no", "0042", "10:30", "1.10", "1e3", "True", "2024-01-02"])
def test_string_fields_keep_source_text(text):
    config = parse_config(
        f"train:\n  save_dir: {text}\n"
        f"data:\n  train:\n    type: table\n    path: a.csv\n    target: {text}\n    features:\n    - {text}"
    )
    assert config.train.save_dir.name == text
    assert config.data.train.target == text
    assert config.data.train.features == [text]


def test_override_value_keeps_yaml_special_characters():
    config = parse_config("model: mlp", "train.init_model_path=runs/epoch=9,a #b")
    assert config.train.init_model_path == str(Path.cwd() / "runs/epoch=9,a #b")


def test_mappings_merge_and_lists_replace():
    hooks = {"ema": {"decay": 0.5}, "early_stopping": {}, "checkpoint": {"every_steps": 7}}
    write_config("base.yaml", model={"hidden": [1, 2]}, hooks=hooks)
    config = parse_config(
        "base: [base.yaml]\nmodel: {hidden: [3]}", "hooks.checkpoint.keep_last=2", "hooks.progress=null"
    )
    assert config.model.hidden == [3]
    assert config.hooks["checkpoint"].keep_last == 2
    assert config.hooks["checkpoint"].every_steps == 7
    assert config.hooks["ema"].decay == 0.5
    assert [name for name, hook in config.hooks.items() if hook] == ["logger", "checkpoint", "ema", "early_stopping"]


def test_precedence_is_base_then_files_then_overrides_then_flags():
    keys = ["seed", "max_steps", "val_every_steps", "threads", "num_passes"]
    write_config("base.yaml", train=dict.fromkeys(keys, 1))
    write_config("a.yaml", base=["base.yaml"], train=dict.fromkeys(keys[1:], 2))
    write_config("b.yaml", train=dict.fromkeys(keys[2:], 3))
    config = load_test_config("train.threads=4", "train.num_passes=4", file=["a.yaml", "b.yaml"], num_passes=5)
    assert [getattr(config.train, key) for key in keys] == [1, 2, 3, 4, 5]


def test_new_type_drops_previous_type_options():
    config = parse_config(
        "model: {type: mlp, hidden: [4]}\noptimizer: {type: sgd, momentum: 0.9, lr: 0.3}",
        "model.channels=[2]",
        "model.type=cnn",
        "optimizer.type=adam",
    )
    assert "hidden" not in config.model.options
    assert config.model.channels == [2]
    assert "momentum" not in config.optimizer.options
    assert config.optimizer.lr == 0.3


def test_new_optimizer_type_drops_only_groups_specific_to_previous_type():
    groups = "[{match: head, muon: false}, {match: bias, lr: 0.1}]"
    config = parse_config(f"optimizer: {{type: muon, groups: {groups}}}", "optimizer.type=adamw")
    assert len(config.optimizer.groups) == 1
    assert config.optimizer.groups[0].lr == 0.1


@pytest.mark.parametrize("previous_type", ["muon", "torch.optim.Muon"])
def test_muon_learning_rate_is_not_kept_for_another_optimizer(previous_type):
    text = f"optimizer: {{type: {previous_type}, lr: 0.02, clip_norm: 2}}"
    optimizer = parse_config(text, "optimizer.type=adamw").optimizer
    assert optimizer.lr in (None, 0.001)
    assert optimizer.clip_norm == 2
    assert parse_config(text, "optimizer.lr=0.004", "optimizer.type=adamw").optimizer.lr == 0.004


@pytest.mark.parametrize("reference", ["${model.k%d}", "${.k%d}"])
def test_doubling_interpolations_are_rejected(reference):
    lines = [f"  k{level}: '{reference % (level - 1) * 2}'" for level in range(1, 50)]
    with pytest.raises(InputError, match="limit of 10,000 references"):
        parse_config("\n".join(["model:", "  type: mlp", "  k0: a", *lines]))


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model" + ".a" * 2000 + "=1", "40 levels"),
        ("train.seed=" + "9" * 5000, "train.seed|300 digits"),
        ("train.save_dir=" + "${" * 600 + "a" + "}" * 600, "resolve"),
    ],
    ids=["key", "integer", "interpolation"],
)
def test_override_beyond_limit_is_rejected(override, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_config("model: mlp", override)


@pytest.mark.parametrize("value", [{"y": [1]}, [{"a": None}], "a, b}", "007", [], None])
def test_inline_value_round_trips(value):
    tree = yaml_io.parse_mapping(f"key: {yaml_io.format_inline_value(value)}", "text")
    assert yaml_io.decode_dumped_tree(tree) == {"key": value}


def test_interpolations_resolve_environment_defaults_and_list_overrides(monkeypatch):
    monkeypatch.setenv("WIDTH", "12")
    config = parse_config(
        "model: {hidden: ['${oc.env:WIDTH}', '${data.batch_size}']}\ndata: {ops: [{type: resize, size: 3}]}",
        "data.ops.0.size=${train.num_passes}",
    )
    assert config.model.hidden == [12, 128]
    assert config.data.ops[0].size == 10


def test_byte_order_mark_and_crlf_are_ignored():
    expected = parse_config("train:\n  seed: 3\nmodel:\n  hidden: [4]\n")
    Path("trainer.yaml").write_bytes(b"\xef\xbb\xbftrain:\r\n  seed: 3\r\nmodel:\r\n  hidden: [4]\r\n")
    assert load_test_config() == expected


def test_helper_reports_configured_splits(mlp_config):
    helper = TrainerConfigHelper.from_flags(config=[mlp_config])
    assert helper.config_name == mlp_config
    assert helper.has_data
    assert helper.has_val_data
    assert helper.has_test_data


def test_helper_overrides_return_copy_of_immutable_config(mlp_config):
    helper = TrainerConfigHelper.from_flags(config=[mlp_config])
    changed_helper = helper.with_overrides("data.test=null", save_dir="other")
    assert not changed_helper.has_test_data
    assert changed_helper.config.train.save_dir == Path.cwd() / "other"
    assert helper.has_test_data
    with pytest.raises(pydantic.ValidationError):
        helper.config.train.seed = 1


def test_config_is_loaded_from_checkpoint_epoch_or_run(cli, mlp_config):
    cli("train", "train.seed=5")
    cli("train", "--start_pass=2", "train.seed=6")
    train_config = TrainerConfigHelper.from_flags(init_model_path="run/pass-00002").config.train
    assert train_config.seed == 6
    assert train_config.start_pass == 0
    assert train_config.save_dir.name != "run"
    assert TrainerConfigHelper.from_flags(save_dir="run", start_pass=1).config.train.seed == 5
    assert TrainerConfigHelper.from_flags(save_dir="run").config.train.seed == 6
    with pytest.raises(InputError, match="--config"):
        TrainerConfigHelper.from_flags()


def test_default_save_dir_depends_only_on_result_affecting_keys():
    save_dir = parse_config("model: mlp").train.save_dir
    assert save_dir.parent.name == "runs"
    assert save_dir.name.startswith("trainer-")
    neutral_overrides = ["train.num_passes=3", "data.workers=2", "hooks.logger.every_steps=1"]
    assert load_test_config(*neutral_overrides).train.save_dir == save_dir
    assert load_test_config("optimizer.lr=0.5").train.save_dir != save_dir


@pytest.mark.parametrize(
    "source",
    [
        "type: arrays, input: DIRECTORY/x.npy, target: DIRECTORY/y.npy",
        "type: table, path: DIRECTORY/t.csv, target: y, columns: {photo: {kind: image, root: DIRECTORY}}",
        "type: shards, path: DIRECTORY, target: y, columns: {photo: {kind: image, root: DIRECTORY}}",
        "type: image_folder, path: DIRECTORY",
        "type: masks, images: DIRECTORY/images, masks: DIRECTORY/masks",
        "type: text, path: DIRECTORY",
        "type: chat, path: DIRECTORY",
    ],
    ids=lambda source: source.split()[1],
)
def test_diff_ignores_moved_data_paths(source):
    old_config = parse_config(f"data: {{train: {{{source.replace('DIRECTORY', 'old')}}}}}").to_dict()
    new_config = parse_config(f"data: {{train: {{{source.replace('DIRECTORY', 'new')}}}}}").to_dict()
    assert old_config["data"] != new_config["data"]
    assert diff_configs(old_config, new_config) == []


def test_diff_reports_changed_target_column():
    old_config = parse_config("data: {train: {type: table, path: t.csv, target: y}}").to_dict()
    new_config = load_test_config("data.train.target=z").to_dict()
    assert diff_configs(old_config, new_config) == ['data.train.target: "y" -> "z"']


@given(st.dictionaries(st.text("abc", min_size=1), st.recursive(SCALARS, st.lists, max_leaves=6), min_size=1))
def test_dumped_yaml_round_trips(tree):
    assert yaml_io.decode_dumped_tree(yaml_io.parse_mapping(yaml_io.dump_yaml(tree), "dumped")) == tree


def parse_and_dump(text):
    """Assert that `text` round-trips, and return its values and the origins of its keys, or the error message."""
    yaml_io._compose_nodes.cache_clear()
    try:
        tree = yaml_io.parse_mapping(text, "config")
    except InputError as error:
        return str(error)
    values = yaml_io.infer_scalar_types(tree)
    assert yaml_io.decode_dumped_tree(yaml_io.parse_mapping(yaml_io.dump_yaml(values), "dumped")) == values
    return values, [key.origin for key in tree]


def test_results_are_equal_with_and_without_libyaml():
    tokens = [*"ab1:,'\"[]{}-?!|%#\\\t\n é\U0001f600", ": ", "- ", "\n  ", "\nc: ", " #", "&a ", "*a"]
    generator = random.Random(0)
    for _ in range(300):
        value = "".join(generator.choices(tokens, k=generator.randint(1, 4)))
        text = generator.choice(["k: %s", "k: [%s]", "k: {%s: 1}", "k: '%s'"]) % value
        with mock.patch.object(yaml, "__with_libyaml__", False):
            expected = parse_and_dump(text)
        assert parse_and_dump(text) == expected, text


def test_saved_config_loads_as_equal_config():
    config = parse_config("data: {train: {type: table, path: 'a\\${b}.csv', target: '1e3'}}\nhooks: {logger: null}")
    Path("saved.yaml").write_text(yaml_io.dump_yaml(config.to_dict()))
    assert config.data.train.path.endswith("a${b}.csv")
    assert load_test_config(file="saved.yaml") == config
