"""Files inside a table's cells, such as the `{bytes, path}` images of Hugging Face. They are stored as data URLs."""

import base64
import binascii

_PREFIX = "data:;base64,"
_STRUCT_SQL_TYPES = ("STRUCT(bytes BLOB, path ", "STRUCT(path VARCHAR, bytes BLOB)")


def build_embedded_file_sql(cell: str, sql_type: str) -> str | None:
    """Return the expression for a cell's data URL, or its path if it has no bytes. Return None for other types."""
    if sql_type == "BLOB":  # Old Parquet writers store plain strings as blobs too.
        return f"coalesce(try(decode({cell})), '{_PREFIX}' || to_base64({cell}))"
    if sql_type.replace('"', "").startswith(_STRUCT_SQL_TYPES) and sql_type.endswith(")"):
        return f"coalesce('{_PREFIX}' || to_base64(({cell}).bytes), ({cell}).path::VARCHAR)"
    return None


def format_embedded_file(content: bytes) -> str:
    """Return the data URL of `content`."""
    return _PREFIX + base64.b64encode(content).decode()


def parse_embedded_file(cell: str) -> bytes | None:
    """Return the content of a base64 data URL, or None if `cell` is not one."""
    header, _, payload = cell.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        return None
    try:
        return base64.b64decode(payload, validate=True)
    except (binascii.Error, ValueError):
        return None
