"""Convert the saved objects of format 2 to format 3.

Format 2 stored the built-in optimizers' update count as an attribute. Where user code has copied a built-in
module, its class is stored by module path and its attributes by name, both of which have changed.
"""

from typing import Any

from trainer_cli.checkpoint.migrations.v2_fields import migrate_plan_v2, rename_keys
from trainer_cli.config.merging import Tree
from trainer_cli.config.schema import DEFAULT_OPTIMIZER_NAME

_PACKAGE_PREFIX = "trainer_cli."
_BUILT_IN_OPTIMIZERS = ("sgd", "adam", "adamw", "muon")
_TRANSIENT_OPTIMIZER_ATTRIBUTES = ("edits", "is_fused")
# Keys and values are `module:class` paths below the package. Classes that kept their path are not listed.
_CLASS_PATHS = {
    "models.backbone:Pretrained": "domains.vision.models.pretrained:Pretrained",
    "models.cnn:Cnn": "domains.vision.models.cnn:Cnn",
    "models.cnn:GridPool": "models.grid_pool:GridPool",
    "models.ensemble:Members": "models.ensemble:ModuleEnsemble",
    "models.gpt:Gpt": "domains.language.models.gpt:Gpt",
    "models.gpt:_Block": "domains.language.models.gpt:GptBlock",
    "models.resnet:Block": "domains.vision.models.resnet:Block",
    "models.resnet:ResNet": "domains.vision.models.resnet:ResNet",
    "models.rich_columns:NgramBag": "domains.tabular.models.multimodal:NgramBag",
    "models.rich_columns:RichColumns": "domains.tabular.models.multimodal:MultimodalFeatures",
    "models.rich_columns:SmallCnn": "domains.tabular.models.multimodal:SmallCnn",
    "models.stacked:StackedLinear": "domains.tabular.models.stacked:StackedLinear",
    "models.tabular:Tabular": "domains.tabular.models.tabular:Tabular",
    "models.tabular:_Waves": "domains.tabular.models.tabular:_PeriodicEmbedding",
    "models.unet:UNet": "domains.vision.models.unet:UNet",
    "optim.fused:Adam": "optim.adam:Adam",
    "optim.fused:AdamW": "optim.adam:AdamW",
    "optim.fused:Sgd": "optim.sgd:Sgd",
}
_BACKBONE_ATTRIBUTES = {"stored": "architecture", "width": "feature_count"}
# The renamed attributes, by the class's path in format 2.
_ATTRIBUTE_NAMES = {
    "models.backbone:ImageBackbone": _BACKBONE_ATTRIBUTES,
    "models.backbone:TextBackbone": _BACKBONE_ATTRIBUTES,
    "models.rich_columns:NgramBag": {"words": "word_count", "width": "feature_count"},
    "models.rich_columns:RichColumns": {"members": "member_count", "width": "feature_count"},
    "models.rich_columns:SmallCnn": {"width": "feature_count"},
    "models.stacked:StackedLinear": {"factor": "weight_scale", "bias_factor": "bias_scale"},
    "models.tabular:Tabular": {
        "nets": "nets_per_member",
        "numbers": "numeric_count",
        "ramp_factor": "piecewise_scale",
        "bin_factor": "embedding_scale",
    },
}
# The attributes that a class has gained since format 2, with the values that keep its behaviour.
_ADDED_ATTRIBUTES: dict[str, Tree] = {"models.tabular:Tabular": {"upper_bounds": None}}


def migrate_training_state_v2(state: Tree, config: Tree) -> Tree:
    """Convert the decoded contents of state.json of a run whose stored config is `config`."""
    saved_state = rename_keys(state["saved"], {"lost": "unserializable"})
    saved_state["objects"] = migrate_objects_v2(saved_state["objects"])
    _move_update_counts(saved_state, config)
    return state | {
        "plan": migrate_plan_v2(state["plan"], config),
        "saved": saved_state,
        "by_process": [_migrate_rank_overrides(overrides) for overrides in state["by_process"]],
    }


def migrate_objects_v2(objects: Tree) -> Tree:
    """Return `objects` with the current class paths and attribute names of built-in modules."""
    return {name: _migrate_object(saved_object) for name, saved_object in objects.items()}


def _migrate_rank_overrides(overrides: dict[tuple[str, str], Any]) -> dict[tuple[str, str], Any]:
    migrated_overrides = dict(overrides)
    for (section, name), entry in overrides.items():
        if section == "objects" and entry is not None:
            migrated_overrides[section, name] = _migrate_object(entry)
    return migrated_overrides


def _migrate_object(saved_object: Tree) -> Tree:
    class_name = saved_object.get("recipe", {}).get("class") or ""
    if not class_name.startswith(_PACKAGE_PREFIX):
        return saved_object
    class_path = class_name.removeprefix(_PACKAGE_PREFIX)
    slots = rename_keys(saved_object["slots"], _ATTRIBUTE_NAMES.get(class_path, {}))
    return saved_object | {
        "recipe": saved_object["recipe"] | {"class": _PACKAGE_PREFIX + _CLASS_PATHS.get(class_path, class_path)},
        "slots": _ADDED_ATTRIBUTES.get(class_path, {}) | slots,
    }


def _move_update_counts(saved_state: Tree, config: Tree) -> None:
    optimizer_configs = config.get("optimizers") or {DEFAULT_OPTIMIZER_NAME: config["optimizer"]}
    for optimizer_name, optimizer_config in optimizer_configs.items():
        entry_name = f"optimizers.{optimizer_name}"
        changes = saved_state["objects"].get(entry_name)
        if not changes or not optimizer_config or optimizer_config["type"] not in _BUILT_IN_OPTIMIZERS:
            continue
        saved_state["state_dicts"][entry_name] = {"update_count": changes["slots"].pop("updates", 0)}
        for attribute in _TRANSIENT_OPTIMIZER_ATTRIBUTES:
            changes["slots"].pop(attribute, None)
            changes["was"].pop(attribute, None)
