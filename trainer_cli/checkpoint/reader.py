"""Read a saved model: a checkpoint directory or a bundle. It imports no torch."""

import io
import json
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from trainer_cli.checkpoint import encryption
from trainer_cli.checkpoint.migrations.v1_preprocessing import migrate_preprocessing_v1
from trainer_cli.checkpoint.migrations.v2_fields import migrate_manifest_v2, migrate_preprocessing_v2
from trainer_cli.checkpoint.names import CHECKPOINT_NAME_PATTERN
from trainer_cli.checkpoint.names import MANIFEST_FILE as MANIFEST_FILE
from trainer_cli.checkpoint.names import RUN_RECORD_FILE as RUN_RECORD_FILE
from trainer_cli.checkpoint.remote.mirror import (
    ensure_local_file,
    is_only_remote,
)
from trainer_cli.config import yaml_io
from trainer_cli.config.migrations import add_missing_keys
from trainer_cli.errors import InputError
from trainer_cli.state.stored_keys import parse_stored_model
from trainer_cli.utils.digests import digest_bytes, digest_file, digest_values
from trainer_cli.utils.urls import replace_local_paths_with_urls

FORMAT_VERSION = 3
WEIGHTS_FILE = "model.safetensors"
REFERENCE_WEIGHTS_FILE = "reference.safetensors"
CONFIG_FILE = "config.yaml"
CONFIG_POINTER_FILE = "path.txt"
PREPROCESSING_FILE = "preprocessing.json"
ATTRIBUTES_FILE = "attributes.json"
ATTRIBUTE_TENSORS_FILE = "attributes.safetensors"
SCORES_FILE = "scores.json"
POSTPROCESSING_FILE = "decisions.json"
STATE_FILE = "state.json"
STATE_TENSORS_FILE = "state.safetensors"
SHARD_INDEX_FILE = "model.shards.json"
UNSHARDED_WEIGHTS_FILE = "model.unsharded.safetensors"

_CheckpointName = Annotated[str, Field(pattern=f"^({CHECKPOINT_NAME_PATTERN})$")]
_FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class CorruptCheckpointError(InputError):
    """A file of a saved model is missing or does not match its checksum."""


def check_format_version(name: str, version: int) -> None:
    """Raise `InputError` if the run or saved model `name` has a `version` that is too new for this release."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this release reads versions up to {FORMAT_VERSION}. "
            "Upgrade trainer."
        )


class Manifest(BaseModel):
    """The contents of manifest.json: a saved model's position in its run, and the checksum of each other file."""

    model_config = ConfigDict(extra="forbid")

    format_version: int = FORMAT_VERSION
    step: int
    passes: int  # The number of completed epochs.
    ends_pass: bool
    best: _CheckpointName | None = None
    confirmed_best: _CheckpointName | None = None  # The best checkpoint, not counting a provisional validation.
    data: dict[str, str] = {}  # Each split's fingerprint.
    code: dict[str, str] = {}  # The digests of user code.
    observers: list[str] = []  # The types of user-defined hooks and ops that set `observes_only`.
    files: dict[_FileName, str] = {}
    refit_source: str | None = None  # For a refitted model, the content digest of the validated checkpoint.

    def compute_content_digest(self) -> str:
        """Return a digest of the files, which identifies a checkpoint wherever it is stored."""
        return digest_values(sorted(self.files.items()))

    def serialize_with_checksum(self) -> bytes:
        """Return the JSON in the current format version, with a checksum of all other entries."""
        entries = self.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
        return json.dumps(entries | {"checksum": _compute_checksum(entries)}, indent=1).encode()


def _compute_checksum(entries: dict[str, Any]) -> str:
    return digest_bytes(json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode())


class SavedModel(ABC):
    """A checkpoint or bundle. Each file is verified against the manifest and converted to the current format when read.

    The constructor and all readers raise `CorruptCheckpointError` for a file that is missing or modified.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            self.manifest = self._read_manifest()
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise self._create_corruption_error(MANIFEST_FILE) from None

    def _read_manifest(self) -> Manifest:
        entries = json.loads(self._read_unverified(MANIFEST_FILE))
        check_format_version(self.name, entries["format_version"])
        if entries.pop("checksum") != _compute_checksum(entries):
            raise self._create_corruption_error(MANIFEST_FILE)
        if entries["format_version"] <= 2:
            entries = migrate_manifest_v2(entries)
        return parse_stored_model(Manifest, entries, f"{self.name}/{MANIFEST_FILE}")

    @abstractmethod
    def _read_unverified(self, filename: str) -> bytes: ...

    def read_file(self, filename: str) -> bytes:
        """Return the verified contents of a file that the manifest lists."""
        if filename not in self.manifest.files:
            raise self._create_corruption_error(filename)
        content = self._read_unverified(filename)
        if digest_bytes(content) != self.manifest.files[filename]:
            raise self._create_corruption_error(filename)
        return content

    def read_json(self, filename: str) -> Any:
        return json.loads(self.read_file(filename))

    def read_config_filename(self) -> str:
        return self.read_file(CONFIG_POINTER_FILE).decode().strip()

    def read_config_tree(self) -> dict[str, Any]:
        """Return the config in the form that is validated and built, with the keys that later releases added."""
        filename = self.read_config_filename()
        return add_missing_keys(yaml_io.parse_mapping(self.read_file(filename).decode(), f"{self.name}/{filename}"))

    def read_config_dict(self) -> dict[str, Any]:
        """Return the config in the form of `TrainerConfig.to_dict`, for comparison with another config."""
        return yaml_io.decode_dumped_tree(self.read_config_tree())

    def read_preprocessing(self) -> dict[str, Any]:
        preprocessing = self.read_json(PREPROCESSING_FILE)
        if self.manifest.format_version == 1:
            preprocessing = migrate_preprocessing_v1(preprocessing, self.read_config_dict())
        if self.manifest.format_version <= 2:
            preprocessing = migrate_preprocessing_v2(preprocessing)
        return preprocessing

    def read_metrics(self) -> dict[str, Any]:
        """Return the validation result at this checkpoint's step, or an empty dict if no validation ran there."""
        return self.read_json(SCORES_FILE) if SCORES_FILE in self.manifest.files else {}

    def _create_corruption_error(self, filename: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self.name} is corrupt: {filename} is missing or does not match its checksum. "
            "Copy it again, or use another checkpoint."
        )


class Checkpoint(SavedModel):
    """A checkpoint directory. If it is in the mirror of a remote run, its files are downloaded on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._verified_files: set[str] = set()
        super().__init__(replace_local_paths_with_urls(str(path)))

    def _read_unverified(self, filename: str) -> bytes:
        try:
            return ensure_local_file(self.path / filename).read_bytes()
        except FileNotFoundError:
            raise self._create_corruption_error(filename) from None

    def get_verified_path(self, filename: str) -> Path:
        """Verify a file without loading it into memory, and return its path."""
        if filename not in self.manifest.files:
            raise self._create_corruption_error(filename)
        path = ensure_local_file(self.path / filename)
        if not path.is_file():
            raise self._create_corruption_error(filename)
        if filename not in self._verified_files and digest_file(path) != self.manifest.files[filename]:
            raise self._create_corruption_error(filename)
        self._verified_files.add(filename)
        return path

    def verify_files(self) -> None:
        """Verify every file, except shards that are still in a bucket: the ranks that read those verify them."""
        self._verified_files.clear()
        for filename in self.manifest.files:
            if not (filename.startswith("shard-") and is_only_remote(self.path / filename)):
                self.get_verified_path(filename)


class Bundle(SavedModel):
    """A model exported as one zip archive. `key` is required if `content` is encrypted, and rejected otherwise."""

    def __init__(self, content: bytes, name: str, key: bytes | None) -> None:
        if encryption.is_encrypted(content):
            content = encryption.decrypt_bundle(content, key, name)
        elif key is not None:  # Otherwise an attacker could replace an encrypted bundle with an unencrypted one.
            raise InputError(f"A key (--key-file) was specified, but {name} is not an encrypted bundle, or is corrupt.")
        try:
            self._archive = zipfile.ZipFile(io.BytesIO(content))
            self._archive.getinfo(MANIFEST_FILE)
        except (zipfile.BadZipFile, KeyError):
            raise InputError(
                f"{name} is not a saved model. Specify a run directory, a checkpoint directory or a complete bundle."
            ) from None
        super().__init__(name)

    def _read_unverified(self, filename: str) -> bytes:
        try:
            # Bundles are written uncompressed, which rules out a decompression bomb.
            if self._archive.getinfo(filename).compress_type == zipfile.ZIP_STORED:
                return self._archive.read(filename)
        except (KeyError, zipfile.BadZipFile):
            pass
        raise self._create_corruption_error(filename)


def pack_bundle(files: dict[str, bytes], manifest: Manifest, key: bytes | None) -> bytes:
    """Return a bundle of `files`, which maps file names to contents. It is encrypted if `key` is not None."""
    files = files | {CONFIG_POINTER_FILE: f"{CONFIG_FILE}\n".encode()}
    checksums = {filename: digest_bytes(content) for filename, content in files.items()}
    manifest = manifest.model_copy(update={"files": checksums, "best": None, "confirmed_best": None})
    files[MANIFEST_FILE] = manifest.serialize_with_checksum()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for filename, content in files.items():
            archive.writestr(zipfile.ZipInfo(filename), content)
    return buffer.getvalue() if key is None else encryption.encrypt_bundle(buffer.getvalue(), key)
