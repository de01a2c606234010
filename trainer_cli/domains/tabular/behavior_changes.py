"""Bug fixes in this domain that change how a run stored in an earlier format version resumes."""

from contextlib import closing

from trainer_cli.config.options import build_component
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.utils.log import set_terminal_log_level

_MISREAD_TIME = r"(?i)^ *\d{4}[-/].*(12:[\d:.]+ ?a|[ T](0?[1-9]|1[01]):[\d:.]+ ?p)\.?m"


def list_behavior_changes(format_version: int, config: TrainerConfig, process_count: int) -> list[str]:
    """Return the fixes since `format_version` that affect a run with `config` on `process_count` processes."""
    changes = []
    if format_version <= 2:
        changes += _list_parser_changes(config)
    net_count = config.model.options.get("nets", 1) if config.model.type == "tabular" else 1
    is_batch_split = process_count > 1 or config.train.micro_batch_size is not None
    if format_version <= 2 and net_count > 1 and is_batch_split:
        changes.append(
            f"model.nets={net_count}: rows were assigned to networks by their index in a process's or micro-batch's "
            "slice of the batch, and now are by their index in the full batch"
        )
    return changes


def _list_parser_changes(config: TrainerConfig) -> list[str]:
    source_config = config.data.train
    if source_config is None or source_config.type != "table":
        return []
    with set_terminal_log_level():
        source = build_component("source", source_config, "data.train")
        column_types = source.get_column_types()
    changes = []
    with closing(source.profile.table) as table:
        for name, column_type in column_types.items():
            query = f"SELECT bool_or(regexp_matches({table.get_sql_name(name)}::VARCHAR, '{_MISREAD_TIME}')) FROM cells"
            if column_type == "date" and table.query_row(query)[0]:
                changes.append(f"data.train: AM and PM were ignored in the column '{name}', and now are read")
    return changes
