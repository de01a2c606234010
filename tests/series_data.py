"""Small tables of time series, and configs for them."""

import numpy as np
from helpers import write_config, write_rows

HORIZON = 4
STORES = ("north", "south", "east")


def generate_sales_rows(day_count=70, stores=STORES, seed=0):
    """Return a header and daily rows. A promotion doubles the units, and `visitors` reveals the same day's units."""
    rows = [["store", "date", "units", "promo", "visitors", "region"]]
    for index, store in enumerate(stores):
        generator = np.random.default_rng([seed, index])
        for day in range(day_count):
            promo = int(generator.random() < 0.25)
            units = round((index + 2) * (10 + day % 7) * (1 + promo) + generator.normal(), 2)
            rows.append(
                [store, str(np.datetime64("2024-01-01") + day), units, promo, round(3 * units), "ab"[index % 2]]
            )
    return rows


def write_sales_config(rows=None, **source_options):
    """Write sales.csv, and trainer.yaml for a tiny forecaster with covariates of each role."""
    write_rows("sales.csv", rows or generate_sales_rows())
    source = {"type": "time_series", "path": "sales.csv", "target": "units", "time": "date", "series": "store"}
    columns = {"promo": "known", "visitors": "past", "region": "static"}
    return write_config(
        train={"save_dir": "run", "num_passes": 2, "device": "cpu"},
        data={
            "train": source | {"horizon": HORIZON, "columns": columns} | source_options,
            "val_fraction": 0.2,
            "batch_size": 32,
        },
        task="forecasting",
        model={"type": "forecaster", "nets": 2, "width": 8, "depth": 1},
        optimizer={"lr": 0.02},
    )
