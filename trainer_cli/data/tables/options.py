"""The types of options that the table and shard sources share. Importing them does not load DuckDB."""

MissingValuesOption = list[str | int | float] | dict[str, list[str | int | float]]
