"""Detecting common unsupported data formats, so that `init` does not misclassify them as supported ones."""

import re
from collections import Counter
from pathlib import Path

from trainer_cli.data.images import IMAGE_SUFFIXES
from trainer_cli.data.tables.raw_table import TABLE_SUFFIXES
from trainer_cli.errors import InputError
from trainer_cli.recipes.request import InitRequest

_SNIFFED_BYTE_COUNT = 2**16
_SNIFFED_FILE_COUNT = 20
_DATASET_HINT = "To train on it, write a PyTorch dataset, and set data.train={type: my_code.MyDataset}."
_EXPORT_HINT = "Export the table to train on as CSV or Parquet."
_SQLITE = ("a SQLite database", _EXPORT_HINT)
_SUFFIXES_BY_FORMAT = {
    ("audio", _DATASET_HINT): ".wav .mp3 .flac .ogg .opus .m4a .aac .aif .aiff .au .wma",
    ("video", _DATASET_HINT): ".mp4 .avi .mov .mkv .webm .mpg .mpeg .wmv",
    ("a medical image format", _DATASET_HINT): ".dcm .dicom .nii .mha .mhd .nrrd",
    ("an image format without a decoder", "Convert the images to PNG or JPEG."): ".heic .heif .svg .dng .jp2 .exr",
    ("a document format", "Extract the text to .txt files."): ".pdf .doc .docx .pptx .odt .epub .rtf",
    ("an archive", "Extract it, and specify the directory."): ".zip .7z .rar .bz2 .xz .zst",
    ("a database", _EXPORT_HINT): ".db .duckdb .mdb .accdb .dbf",
    ("a binary table format", _EXPORT_HINT): ".arrow .feather .orc .avro .sav .dta .sas7bdat .rds .rdata",
    ("a container of arrays", "Save `input` and `target` in one .npz file."): ".h5 .hdf5 .mat .nc .tfrecord .npy",
    ("pickled Python objects", "Save the data as CSV, Parquet or .npz."): ".pkl .pickle .joblib .pt .pth",
}
_FORMAT_BY_SUFFIX = {suffix: key for key, suffixes in _SUFFIXES_BY_FORMAT.items() for suffix in suffixes.split()}
_COCO_PATTERN = re.compile(
    r'(?s)\A(?=\s*\{)(?=.*"(?:images|annotations|categories)"\s*:\s*\[)(?=.*"(?:bbox|iscrowd)").*"category_id"'
)
_DETECTION_FORMATS = (
    ("YOLO", ".txt", re.compile(r"\A(?:\d+(?:[ \t]+-?[01](?:\.\d+)?(?:e-\d+)?){4}[ \t\d.e-]*(?:\r?\n|\Z))+")),
    ("YOLO", ".yaml", re.compile(r"(?ms)\A(?=.*^train:)(?=.*^val:)(?=.*^names:)")),
    ("COCO", ".json", _COCO_PATTERN),
    ("Pascal VOC", ".xml", re.compile(r"(?s)\A(?=.*<annotation\b).*<bndbox>")),
    ("LabelMe", ".json", re.compile(r'(?s)\A(?=.*"shapes"\s*:).*"shape_type"')),
)


def check_file_format(request: InitRequest) -> None:
    """Raise `InputError` if the data consists mainly of files in a known format that no source reads."""
    suffix_counts = Counter(request.suffixes)
    formats = [_FORMAT_BY_SUFFIX.get(suffix) for suffix in request.suffixes]
    if len(request.files) == 1 and _read_head_and_tail(request.files[0]).startswith("SQLite format 3\0"):
        formats = [_SQLITE]
    for file_format, file_count in Counter(filter(None, formats)).most_common(1):
        image_count = sum(suffix_counts[suffix] for suffix in IMAGE_SUFFIXES)
        table_count = sum(suffix_counts[suffix] for suffix in TABLE_SUFFIXES)
        # A directory may have a sidecar file for each image, or the original archive beside its extracted table.
        exceeds_table_count = file_count > table_count or file_count == table_count > 2
        if file_count >= len(formats) / 3 and file_count > image_count and exceeds_table_count:
            description, hint = file_format
            example_file = request.files[formats.index(file_format)]
            subject = _format_data_name(request, example_file)
            raise InputError(f"{subject} is {description}, which is not supported by `init`. {hint}")


def find_unsupported_annotations(request: InitRequest) -> str | None:
    """Return an error message if the data is labelled for object detection."""
    has_images = not IMAGE_SUFFIXES.isdisjoint(request.suffixes)
    for name, suffix, pattern in _DETECTION_FORMATS:
        if not has_images and suffix == ".txt":
            continue
        for file in _sample_files_by_suffix(request, suffix):
            if pattern.match(_read_head_and_tail(file)):
                return (
                    f"{_format_data_name(request, file)} is a {name} data set for object detection, which is not "
                    f"supported. {_DATASET_HINT} If the directories are classes, add --task classification. "
                    "If there are PNG masks, specify images=DIRECTORY masks=DIRECTORY."
                )
    return None


def _format_data_name(request: InitRequest, example_file: Path) -> str:
    if len(request.files) == 1 and request.local_path.is_file():
        return str(request.path)
    return f"{request.path}, with files such as {example_file.name},"


def _sample_files_by_suffix(request: InitRequest, suffix: str) -> list[Path]:
    files = [file for file, file_suffix in zip(request.files, request.suffixes, strict=True) if file_suffix == suffix]
    return files[:: max(1, len(files) // _SNIFFED_FILE_COUNT)]


def _read_head_and_tail(file: Path) -> str:
    """Return the start and the end of `file`, decoded leniently."""
    with file.open("rb") as stream:
        head = stream.read(_SNIFFED_BYTE_COUNT)
        stream.seek(max(len(head), file.stat().st_size - _SNIFFED_BYTE_COUNT))
        return (head + stream.read()).decode("utf-8-sig", "replace")
