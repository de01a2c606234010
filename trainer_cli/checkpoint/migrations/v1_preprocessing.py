"""Convert preprocessing.json from format 1, which has one flat record, to format 2, which has a record per encoder."""

from trainer_cli.config.merging import Tree

# The fields that the encoder of each column type takes from format 1's column record.
_COLUMN_FIELDS = {"number": ("spelling", "unit"), "date": ("spelling",), "category": ("categories",)}


def migrate_preprocessing_v1(stored_preprocessing: Tree, config: Tree) -> Tree:
    """Convert the preprocessing of a model whose stored config is `config`."""
    spec = stored_preprocessing["spec"]
    targets = _migrate_targets(spec)
    return {
        "spec": {"inputs": _migrate_inputs(spec, config, targets), "targets": targets, "tensors": spec["inputs"]},
        "ops": stored_preprocessing["ops"],
        "split": "random",
        "architecture": spec["architectures"].get(config["model"].get("name")),
    }


def _migrate_targets(spec: Tree) -> Tree:
    name = spec["target_name"] or "target"
    if spec["vocab_size"]:
        encoder = {
            "type": "tokens",
            "vocab_size": spec["vocab_size"],
            "is_text": spec["source"] == "text",
            "definition": spec["tokenizer"],
        }
    elif spec["classes"]:
        encoder = {"type": "class_labels", "classes": spec["classes"], "has_ignored": spec["has_ignored_targets"]}
    elif spec["target_size"]:
        encoder = {
            "type": "number_target",
            "size": spec["target_size"],
            "mean": spec["target_mean"],
            "std": spec["target_std"],
        }
    else:
        return {}
    return {name: encoder}


def _migrate_inputs(spec: Tree, config: Tree, targets: Tree) -> Tree:
    if spec["source"] == "arrays":
        return {"input": {"type": "array"}}
    if spec["source"] == "text":
        return {"input": targets["target"]}
    if spec["source"] == "image_folder":
        source_config = config["data"]["train"] or {}
        size = source_config.get("size")
        if isinstance(size, int):
            size = [size, size]
        return {"input": {"type": "image", "size": size, "fit": source_config.get("fit", "crop")}}
    return _migrate_columns(spec)


def _migrate_columns(spec: Tree) -> Tree:
    features_by_column: dict[str, list[Tree]] = {}
    for feature in spec["features"]:
        features_by_column.setdefault(feature.pop("column"), []).append(feature)
    encoders = {}
    for column in spec["columns"]:
        name = column["name"]
        column_type = column["kind"]
        if column_type not in _COLUMN_FIELDS:
            continue
        encoders[name] = {"type": column_type}
        encoders[name] |= {field: column[field] for field in _COLUMN_FIELDS[column_type] if field in column}
        if name in features_by_column:
            encoders[name]["features"] = features_by_column[name]
    return encoders
