"""Small files that expand or nest beyond the readers' limits. Each function writes one and returns its path."""

import gzip
import io
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
from helpers import write_table
from PIL import Image
from pyarrow import parquet
from workbook_files import encode_record, encode_xlsb_cell, write_archive, write_ods, write_xlsb


def write_workbook(edit_sheet):
    workbook = openpyxl.Workbook()
    workbook.active.append(["x", "label"])
    for row in range(60):
        workbook.active.append([row * 0.37, "ab"[row % 2]])
    edit_sheet(workbook.active)
    workbook.save("data.xlsx")
    return Path("data.xlsx")


def write_stray_cell():
    return write_workbook(lambda sheet: sheet.cell(1_048_576, 60, "note"))


def write_last_cell():
    return write_workbook(lambda sheet: sheet.cell(1_048_576, 16_384, "note"))


def write_repeated_shared_string():
    path = write_workbook(lambda sheet: None)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    rows = ("<row>" + '<c t="s"><v>0</v></c>' * 3 + "</row>") * 60_000
    sheet_name = "xl/worksheets/sheet1.xml"
    members[sheet_name] = members[sheet_name].replace("</sheetData>", f"{rows}</sheetData>")
    members["xl/sharedStrings.xml"] = f"<sst><si><t>{'a ' * 16_000}</t></si></sst>"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_parquet_dictionary():
    text = pyarrow.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["word " * 200_000])
    table = pyarrow.table({"text": text, "label": np.arange(20_000) % 2})
    parquet.write_table(table, "data.parquet", compression="zstd", store_schema=False)
    return Path("data.parquet")


def write_nested_json_lines():
    path = Path("data.jsonl")
    path.write_text(f'{{"x": {"[" * 100_000}{"]" * 100_000}, "label": "a"}}\n' + '{"x": 1, "label": "b"}\n' * 50)
    return path


def write_gzip_of_newlines(member_count=96):
    path = Path("data.jsonl.gz")
    path.write_bytes(gzip.compress(b"\n" * 2**22) * member_count)
    return path


def write_tar(members, path="data.tar"):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return Path(path)


def encode_npy_header(shape):
    content = io.BytesIO()
    np.lib.format.write_array_header_1_0(content, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return content.getvalue()


def write_tar_with_nested_json():
    contents = {"npy": encode_npy_header((4,)) + bytes(16), "json": b'{"label": ' + b"[" * 5000 + b"]" * 5000 + b"}"}
    return write_tar({f"{index}.{suffix}": contents[suffix] for index in range(20) for suffix in contents})


def write_tar_with_oversized_npy():
    members = {f"{index}.npy": encode_npy_header((10**11,)) for index in range(20)}
    return write_tar(members | {f"{index}.cls": b"%d" % (index % 2) for index in range(20)})


def write_npz_with_oversized_array():
    with zipfile.ZipFile("data.npz", "w") as archive:
        archive.writestr("input.npy", encode_npy_header((10**11,)))
    return Path("data.npz")


def encode_one_bit_png(side_length):
    def encode_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    row = b"\0" + b"\xff" * (side_length // 16) + bytes(side_length // 8 - side_length // 16)
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", side_length, side_length, 1, 0, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + encode_chunk(b"IDAT", zlib.compress(row * side_length))
        + encode_chunk(b"IEND", b"")
    )


def write_directories_with_large_png(directory_names, side_length):
    for name in directory_names:
        Path("data", name).mkdir(parents=True)
        for index in range(4):
            Path("data", name, f"{index}.png").write_bytes(encode_one_bit_png(32))
    Path("data", directory_names[-1], "0.png").write_bytes(encode_one_bit_png(side_length))
    return Path("data")


def write_oversized_image():
    return write_directories_with_large_png(("a", "b"), 14_400)


def write_oversized_mask():
    return write_directories_with_large_png(("images", "masks"), 12_800)


def write_repeated_ods_row():
    with zipfile.ZipFile(write_ods([["x", "label"], [1, "a"]])) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    content = members["content.xml"].replace("<table:table-row", '<table:table-row table:number-rows-repeated="500000"')
    content = content.replace("<table:table-cell", '<table:table-cell table:number-columns-repeated="45"')
    return write_archive("data.ods", members | {"content.xml": content})


def write_stray_xlsb_cell():
    with zipfile.ZipFile(write_xlsb([["x", "label"], [1, "a"]])) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    stray_row = encode_record(0, (1_048_575).to_bytes(4, "little") + bytes(13)) + encode_xlsb_cell(89, 1)
    member = "xl/worksheets/sheet1.bin"
    members[member] = members[member].replace(encode_record(146), stray_row + encode_record(146))
    return write_archive("data.xlsb", members)


def write_archive_with_declared_size(path, member_name):
    """Write an archive whose central directory declares a member of 3 GB."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member_name, b"")
        archive.getinfo(member_name).file_size = 3 * 2**30
    return Path(path)


def write_expanding_workbook():
    return write_archive_with_declared_size("data.xlsx", "xl/workbook.xml")


def write_expanding_npz():
    return write_archive_with_declared_size("data.npz", "input.npy")


def write_wide_table():
    return write_table(**{f"x{index}": [1, 2] for index in range(5000)}, label=["a", "b"])


def write_long_line():
    Path("t.csv").write_text(f"x,label\n{'a' * 2**21},a\nb,b\n")
    return Path("t.csv")


def write_long_vectors():
    vectors = np.random.default_rng(0).integers(0, 9, (8, 5001)).tolist()
    parquet.write_table(pyarrow.table({"x": vectors, "label": ["a", "b"] * 4}), "data.parquet")
    return Path("data.parquet")


def write_many_labels():
    labels = [[f"label{row}_{index}" for index in range(1251)] for row in range(8)]
    parquet.write_table(pyarrow.table({"x": np.arange(8) / 3, "label": labels}), "data.parquet")
    return Path("data.parquet")


def write_many_entity_labels():
    Path("train.conll").write_text("".join(f"word\tB-L{index}\n" + "\n" * (index % 50 == 0) for index in range(5001)))
    return Path("train.conll")


def write_mask_with_values(value_count):
    path = write_directories_with_large_png(("images", "masks"), 32)
    values = np.arange(value_count, dtype=np.uint16)
    mask = np.resize(values, (130, 130))
    Image.fromarray(mask).save(path / "masks/0.png")
    Image.new("L", mask.shape).save(path / "images/0.png")
    return path


def write_mask_with_many_values():
    return write_mask_with_values(16_385)


def write_mask_with_many_classes():
    return write_mask_with_values(300)


def write_sparse_series():
    return write_table(time=[1, 2, 3, 10**9], y=[1, 2, 3, 4])


def write_series_with_large_value():
    return write_table(time=range(20), y=[*range(19), 1e19])
