"""Config errors, and the options of components."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import load_test_config, write_config

from trainer_cli import registry
from trainer_cli.config.built_in_options import get_built_in_option_names, read_built_in_attribute
from trainer_cli.config.options import get_signature

ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(30)
)
TORCH_IMPORT_PROBE = """
import json, sys
from trainer_cli.cli.main import run_cli
from trainer_cli.config.diff import diff_configs

results = []
for arguments in (["--help"], ["train", "--help"], ["train", "optimizer.lrr=1"], ["train", "train.sead=1"]):
    sys.argv = ["trainer", *arguments]
    results.append([run_cli(), "torch" in sys.modules])
config = json.load(open("config.json"))
results.append([diff_configs(config, config), "torch" in sys.modules])
print(json.dumps(results))
"""
REGISTERED_MODEL_CODE = """
from torch import nn
from trainer_cli import register

@register("model")
def wide_net(data_spec, bias: bool = True):
    return nn.Linear(data_spec.input_shape[0], data_spec.num_outputs, bias)
"""


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("train:\n  seed: 1\n  seed: 2", "trainer.yaml:3: the key 'seed' is duplicated"),
        ("optimizer:\n  lr: 0,001", "Write decimals with a point"),
        ("data: {batch_size: 0}", "data.batch_size: should be greater than or equal to 1"),
        ("data: {batch_size: yes}", "data.batch_size: should be a number"),
        ("train: {num_passes: -1}", "train.num_passes"),
        ("train:\n\tseed: 1", "trainer.yaml:2: not valid YAML: a tab"),
        ("# nothing\n", "is empty"),
        ("- a", "should contain a mapping"),
        ("base: [trainer.yaml]", "cycle"),
        ("base: [missing.yaml]", "missing.yaml"),
        ("imports: [missing.py]", "missing.py does not exist"),
        ("model: {type: missing.Net}", "no module 'missing'"),
        ("model: {hidden: [a]}", "model.hidden.0"),
        ("train: {seed: '${undefined}'}", "undefined"),
        ("train: {epochs: 3}", "train.num_passes"),
        ("batch_size: 3", "data.batch_size"),
        ("target: y", "data.train.target"),
        ("data: {train: {type: table, path: a.csv}}", "data.train.target: is required"),
        ("hooks: {logger: {priority: SOON}}", "VERY_HIGH"),
        ("optimizer: {groups: [{match: a, rate: 1}]}", "optimizer.groups.0.rate"),
        ("model: !!python/object/apply:os.getcwd []", "tags"),
        ("a: " + "[" * 3000 + "]" * 3000, "levels"),
        (ALIAS_BOMB, "values"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_config_fails_before_creating_run_directory(cli, text, expected_message):
    Path("trainer.yaml").write_text(text)
    assert expected_message in cli("train", code=2).err
    assert not Path("runs").exists()


def test_all_violations_are_reported_with_origin_and_suggestion(cli):
    write_config("base.yaml", optimiser={}, hooks={"logger": {"every_step": 1}})
    write_config(base=["base.yaml"], optimizer={"lrr": 1}, model={"type": "mpl"})
    lines = cli("train", code=2).err.splitlines()
    for file_name, misspelling, suggestion in [
        ("base.yaml", "optimiser", "optimizer"),
        ("base.yaml", "every_step", "every_steps"),
        ("trainer.yaml", "lrr", "lr"),
        ("trainer.yaml", "mpl", "mlp"),
    ]:
        assert any(file_name in line and misspelling in line and f"'{suggestion}'" in line for line in lines)


def test_help_misspelled_keys_and_config_diff_do_not_import_torch(mlp_config):
    Path("config.json").write_text(json.dumps(load_test_config().to_dict()))
    process = subprocess.run([sys.executable, "-c", TORCH_IMPORT_PROBE], capture_output=True, text=True, check=True)
    assert json.loads(process.stdout.splitlines()[-1]) == [[0, False], [0, False], [2, False], [2, False], [[], False]]


@pytest.mark.parametrize("component_type", registry.BUILT_IN_COMPONENTS)
def test_statically_read_option_names_match_constructors(component_type):
    for name in registry.BUILT_IN_COMPONENTS[component_type]:
        signature = get_signature(component_type, registry.resolve_component(component_type, name))
        assert get_built_in_option_names(component_type, name) == list(signature.options)


@pytest.mark.parametrize(
    ("component_type", "attribute"),
    [("source", "path_options"), ("hook", "observes_only"), ("hook", "uploads_run_data"), ("op", "observes_only")],
)
def test_statically_read_attributes_match_classes(component_type, attribute):
    for name in registry.BUILT_IN_COMPONENTS[component_type]:
        expected = getattr(registry.resolve_component(component_type, name), attribute, None)
        assert read_built_in_attribute(component_type, name, attribute, None) == expected


def test_registered_component_is_built_validated_and_listed(cli, mlp_config):
    Path("sub").mkdir()
    Path("sub/my_code.py").write_text(REGISTERED_MODEL_CODE)
    model = {"type": "wide_net", "bias": False}
    write_config("sub/x.yaml", base=["../trainer.yaml"], imports=["my_code.py"], model=model)
    assert "(15 parameters)" in cli("train", "--config", "sub/x.yaml").err
    assert "Did you mean 'bias'" in cli("train", "--config", "sub/x.yaml", "model.bais=1", code=2).err
    assert "wide_net" in cli("list", "model", "--config", "sub/x.yaml").out


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--save_dir="], "--save-dir is empty"),
        (["--init-model-path", ""], "--init-model-path is empty"),
        (["--lr", "0.3"], "optimizer.lr=0.3"),
    ],
)
def test_invalid_flag_is_rejected_with_hint(cli, mlp_config, arguments, expected_message):
    assert expected_message in cli("train", *arguments, code=2).err
