"""Serialization of `DataSpec`, and the interface of sources."""

import pydantic
import pytest
from helpers import build_test_runner, load_test_config, write_config

from trainer_cli import ClassLabels, DataSpec, NumberTarget, registry
from trainer_cli.config.merging import get_node
from trainer_cli.data.encoders.targets import LogScale
from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.schema import TensorSpec
from trainer_cli.data.sources.arrays import ArraySource

SPEC = DataSpec(
    targets={
        "label": ClassLabels(classes=["a", "b"]),
        "price": NumberTarget(log_scale=LogScale(shift=0, mean=1, std=2)),
    },
    tensors=[TensorSpec(name="input", shape=(None, 3), dtype="float32")],
    field_specs={"ids": FieldSpec(role="tokens", padding_value=-1, dynamic_axes=(1,))},
)


class MaskedArraySource(ArraySource):
    def get_field_specs(self, spec):
        return {"regions": FieldSpec(role="mask")}


def test_spec_round_trips_through_json():
    assert DataSpec.model_validate_json(SPEC.model_dump_json()) == SPEC


@pytest.mark.parametrize(
    "key_path",
    [(), ("targets", "label"), ("targets", "price", "log_scale"), ("tensors", 0), ("field_specs", "ids")],
    ids=str,
)
def test_unknown_stored_key_is_rejected(key_path):
    stored_spec = SPEC.model_dump()
    get_node(stored_spec, key_path)["renamed_field"] = 1
    with pytest.raises(pydantic.ValidationError, match="renamed_field"):
        DataSpec.model_validate(stored_spec)


def test_replace_rejects_unknown_field():
    with pytest.raises(TypeError, match="'samples'"):
        SPEC.replace(samples=3)


def test_source_field_specs_propagate_to_spec_and_collator(mlp_config):
    runner = build_test_runner(f"data.train={{type: {__name__}.MaskedArraySource, path: train.npz}}")
    assert runner.task.spec.get_field_spec("regions").role == "mask"
    assert runner.train_dataloader.collator.field_specs["regions"].role == "mask"


@pytest.mark.parametrize(("source_type", "expected_path"), [("table", "local/data"), ("shards", "s3://bucket/data")])
def test_resolve_options_downloads_only_path_options(monkeypatch, source_type, expected_path):
    monkeypatch.setattr(
        "trainer_cli.data.sources.base.download_if_remote", lambda url: url.replace("s3://bucket", "local")
    )
    write_config(model="mlp")
    columns = {"photo": {"kind": "image", "root": "s3://bucket/photos"}}
    options = {"path": "s3://bucket/data", "target": "s3://bucket/name", "columns": columns}
    resolved_options = registry.resolve_component("source", source_type).resolve_options(options, load_test_config())
    assert resolved_options["path"] == expected_path
    assert resolved_options["columns"]["photo"]["root"] == "local/photos"
    assert resolved_options["target"] == "s3://bucket/name"
    assert columns["photo"]["root"] == "s3://bucket/photos"
