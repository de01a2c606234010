"""The report's table of the worst errors."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import predict_columns, run_training, write_config, write_image_directory, write_table, write_table_config
from PIL import Image


def read_worst_errors(cli):
    """Return the table's rows, each as a dict of its cells' markup."""
    cli("report", "run")
    table = Path("report.html").read_text().partition("The worst errors")[2].partition("</table>")[0]
    header, *rows = (re.findall(r"<t[hd]>(.*?)</t[hd]>", line) for line in table.strip().splitlines()[1:])
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_table_rows_show_their_id_column_and_confidence(cli):
    generator = np.random.default_rng(0)
    write_table(
        order_id=[f"<o{index}>" for index in range(80)], x=generator.random(80), y=generator.choice(["a", "b"], 80)
    )
    write_table_config(source={"columns": {"order_id": "id"}})
    run_training("train.num_passes=1")
    confidences = predict_columns(cli, "t.csv")["confidence"]
    errors = read_worst_errors(cli)
    assert [error["order_id"] for error in errors] == [f"&lt;o{error['id']}&gt;" for error in errors]
    expected = [confidences[int(error["id"])] for error in errors]
    assert [float(error["confidence"]) for error in errors] == pytest.approx(expected, abs=1e-3)


def test_thumbnails_show_the_misclassified_images(cli):
    write_image_directory("images")
    write_config(
        train={"save_dir": "run", "num_passes": 1},
        model={"type": "cnn", "channels": [2]},
        optimizer={"lr": 0},
        data={
            "train": {"type": "image_folder", "path": "images", "size": 16},
            "val_fraction": 0.5,
            "ops": ["normalize"],
        },
    )
    run_training()
    errors = read_worst_errors(cli)
    assert errors
    for error in errors:
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', error["input"])[1]))))
        assert ["red", "green", "blue"][pixels.mean((0, 1)).argmax()] == error["actual"] == error["id"].split("/")[0]
