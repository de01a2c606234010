"""The readers that `readers.py` fuzzes, each with a valid file to mutate."""

import gzip
import io
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import tiny_language
import torch
from entity_data import generate_sentences, write_conll, write_tagger
from expanding_files import write_tar
from helpers import load_test_config
from image_data import encode_jpeg, write_jpeg_directory, write_segmentation_directory
from PIL import Image
from pyarrow import parquet
from workbook_files import DIVISION_ERROR, write_ods, write_xls, write_xlsb

from trainer_cli.commands.init import write_config
from trainer_cli.recipes.sources import build_source

CONFIG_TEXT = b"""train: {num_passes: 2, seed: 1_000}
model: &model {type: mlp, hidden: [4, "${train.num_passes}"]}
optimizer:
  <<: {lr: 1e-3}
  groups:
    - {match: 'head.*', lr: 0.1}
data:
  train: {type: arrays, path: data.npz}
  ops: [normalize]
"""
ROWS = [
    {
        "price": f"{1000 + 37 * index:,}.5",
        "count": index * 7 % 11,
        "date": f"2023-03-{index + 1:02} 03:15 PM",
        "duration": f"{index}:07:00",
        "city": ("Oslo", 'Rome "old"', "")[index % 3],
        "label": "ab"[index % 2],
    }
    for index in range(12)
]


@dataclass(frozen=True)
class Target:
    """`prepare` writes any other files that `read` needs, and returns the valid content of the file at `path`."""

    path: str
    prepare: Callable[[], bytes]
    read: Callable[[str], object]


def read_source(source_type, path, target_kind="classes", **options):
    source, _ = build_source(source_type, {"path": path, **options}, {})
    spec = source.fit(np.arange(source.population(target_kind).count), target_kind)
    rows = source.load(spec)
    return rows.read_batch(torch.arange(len(rows)))


def read_shards(path, **options):
    source, _ = build_source("shards", {"path": path, **options}, {})
    sample, _ = source.fitting_sample
    rows = sample.load(source.fit(np.arange(source.population("classes").count), "classes"))
    return rows.read_batch(torch.arange(len(rows)))


def read_overrides(path):
    Path("trainer.yaml").write_bytes(CONFIG_TEXT)
    return load_test_config(*Path(path).read_text(errors="replace").split("\n"))


def run_init(path):
    Path("init.yaml").unlink(missing_ok=True)
    write_config(Path(path), Path("init.yaml"), [], None, False, None, [])


def encode_with(write_file):
    content = io.BytesIO()
    write_file(content)
    return content.getvalue()


def encode_delimited(separator=","):
    rows = [list(ROWS[0]), *(row.values() for row in ROWS)]
    quoted_rows = [[json.dumps(cell).replace('\\"', '""') for cell in row] for row in rows]
    return "".join(f"{separator.join(row)}\n" for row in quoted_rows).encode()


def encode_json_lines(rows=ROWS):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def encode_workbook():
    workbook = openpyxl.Workbook()
    for row in [ROWS[0], *(row.values() for row in ROWS)]:
        workbook.active.append(list(row))
    return encode_with(workbook.save)


def encode_other_workbook(write_workbook):
    rows = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    rows[3][1] = DIVISION_ERROR
    return Path(write_workbook(rows)).read_bytes()


def encode_parquet():
    return encode_with(partial(parquet.write_table, pyarrow.Table.from_pylist(ROWS), compression="none"))


def encode_npz():
    return encode_with(partial(np.savez, input=np.eye(6, 2, dtype=np.float32), target=np.arange(6) % 2))


def prepare_array_inputs(content):
    np.save("target.npy", np.arange(6) % 2)
    return content


def read_array_inputs(path):
    return read_source("arrays", None, input=path, target="target.npy")


def prepare_tar():
    members = {f"{index}.npy": encode_with(partial(np.save, arr=np.eye(2) * index)) for index in range(4)}
    members |= {f"{index}.json": b'{"label": %d}' % (index % 2) for index in range(4)}
    return write_tar(members).read_bytes()


def prepare_image(image_format):
    write_jpeg_directory("photos", 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.open(io.BytesIO(encode_jpeg(0, (8, 6))))
    return encode_with(partial(image.save, format=image_format, exif=exif))


def prepare_mask():
    write_segmentation_directory("cells", 2, side_length=9)
    mask = Image.open("cells/masks/0.png")
    return encode_with(partial(mask.save, format="BMP"))  # The checksums of a PNG would reject nearly every mutation.


def prepare_conversations():
    tiny_language.write_tokenizer()
    return encode_json_lines([{"messages": tiny_language.build_messages("red?", "yes", system="Be brief.")}] * 3)


read_table = partial(read_source, "table", target="label")


def prepare_conll():
    write_tagger(directory="tagger")
    return Path(write_conll(generate_sentences(4))).read_bytes()


def prepare_spans():
    write_tagger(directory="tagger")
    return encode_json_lines(
        [{"text": "Bo Li met Zoë.", "spans": [[0, 5, "PER"], {"start": 10, "end": 13, "label": "X"}]}]
    )


read_tagged_text = partial(read_source, "tagged_text", target_kind="raw", tokenizer="tagger", max_length=8)
TARGETS = {
    "config": Target("data.yaml", lambda: CONFIG_TEXT, lambda path: load_test_config(file=path)),
    "overrides": Target("data.txt", lambda: b"model.hidden[0]=3\noptimizer={type: sgd, lr: 1e-2}", read_overrides),
    "csv": Target("data.csv", encode_delimited, read_table),
    "tsv": Target("data.tsv", partial(encode_delimited, "\t"), read_table),
    "gzip": Target("data.csv.gz", lambda: gzip.compress(encode_delimited(), mtime=0), read_table),
    "jsonl": Target("data.jsonl", encode_json_lines, read_table),
    "xlsx": Target("data.xlsx", encode_workbook, read_table),
    "xls": Target("data.xls", partial(encode_other_workbook, write_xls), read_table),
    "xlsb": Target("data.xlsb", partial(encode_other_workbook, write_xlsb), read_table),
    "ods": Target("data.ods", partial(encode_other_workbook, write_ods), read_table),
    "parquet": Target("data.parquet", encode_parquet, read_table),
    "jsonl_shard": Target("data.jsonl", encode_json_lines, partial(read_shards, target="label")),
    "tar_shard": Target("data.tar", prepare_tar, read_shards),
    "npz": Target("data.npz", encode_npz, partial(read_source, "arrays")),
    "npy": Target(
        "data.npy", lambda: prepare_array_inputs(encode_with(partial(np.save, arr=np.eye(6)))), read_array_inputs
    ),
    "idx": Target(
        "data-idx", lambda: prepare_array_inputs(struct.pack(">HBBII", 0, 8, 2, 6, 2) + bytes(12)), read_array_inputs
    ),
    "jpeg": Target(
        "photos/class0/0.jpg", partial(prepare_image, "JPEG"), lambda _: read_source("image_folder", "photos", size=4)
    ),
    "tiff": Target(
        "photos/class0/0.tif", partial(prepare_image, "TIFF"), lambda _: read_source("image_folder", "photos", size=4)
    ),
    "mask": Target("cells/masks/0.png", prepare_mask, lambda _: read_source("masks", "cells", size=4)),
    "chat": Target(
        "data.jsonl", prepare_conversations, partial(read_source, "chat", target_kind="tokens", tokenizer="tiny")
    ),
    "text": Target(
        "data.txt", lambda: "Søme wörds.\n".encode() * 9, partial(read_source, "text", target_kind="tokens")
    ),
    "conll": Target("data.conll", prepare_conll, read_tagged_text),
    "spans": Target("data.jsonl", prepare_spans, read_tagged_text),
    "init": Target("data.csv", encode_delimited, run_init),
}
