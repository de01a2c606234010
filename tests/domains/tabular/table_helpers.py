"""Data and settings that the tests of the tabular domain share."""

import datetime

from helpers import generate_customer_rows

CUSTOMER_ROWS = generate_customer_rows()
# Overrides that make the config from `trainer init` train faster.
SMALL_MODEL = ("model.nets=1", "model.hidden=[16]", "model.waves=0", "data.batch_size=64")


def map_column(column, transform, rows=CUSTOMER_ROWS):
    """Return `rows`, including the header row, with `transform` applied to the values of `column`."""
    header, *body = rows
    index = header.index(column)
    return [header, *([*row[:index], transform(row[index]), *row[index + 1 :]] for row in body)]


def format_dates(date_format):
    """Return `CUSTOMER_ROWS` with the column `joined` in a strftime format."""
    return map_column("joined", lambda text: datetime.date.fromisoformat(text).strftime(date_format))
