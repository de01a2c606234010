"""The options of a table source that assign roles and types to its columns."""

from dataclasses import dataclass, field

from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.domains.tabular.multimodal_columns import MultimodalColumn
from trainer_cli.errors import InputError

UNUSED_COLUMN_TYPES = ("text", "id", "ignore")


@dataclass
class ColumnRoles:
    """The columns' roles and types, as they are configured. Names need not have the table's letter case."""

    targets: list[str]
    features: list[str] | None
    columns: dict[str, str]
    keep: list[str]
    weight: str | None
    label_separator: str | None
    keep_case: bool | None
    multimodal: dict[str, MultimodalColumn] = field(default_factory=dict)

    def add_multimodal_columns(self, columns: dict[str, MultimodalColumn]) -> None:
        """Use `columns` as features. A text column gets the type `words`, since the type `text` excludes a column."""
        self.multimodal |= columns
        self.columns |= {name: "words" if options.kind == "text" else "image" for name, options in columns.items()}

    def get_column_types(self, profile: TableProfile) -> dict[str, str]:
        """Return the configured or inferred type of each candidate feature column, by its name in the table.

        Raises InputError if a configured column does not exist, or a target is listed in `features`.
        """
        resolve_name = profile.table.resolve_column_name
        configured_types = {resolve_name(name): column_type for name, column_type in self.columns.items()}
        names = [resolve_name(name) for name in self.features or profile.table.column_names]
        reserved_names = [resolve_name(name) for name in self.targets]
        for name in reserved_names:
            if self.features and name in names:
                raise InputError(
                    f"The target '{name}' is listed in `features`, which would leak it. Remove it from `features`."
                )
        if self.weight and not self.features:
            reserved_names.append(resolve_name(self.weight))
        return {
            name: configured_types.get(name) or self._infer_column_type(profile, name)
            for name in names
            if name not in reserved_names
        }

    def _infer_column_type(self, profile: TableProfile, name: str) -> str:
        column_type = profile.infer_column_type(name)
        if column_type == "id" and self.features:  # A column that `features` lists is used even if it resembles an id.
            return "number" if profile.is_numeric(name) else "category"
        return column_type
