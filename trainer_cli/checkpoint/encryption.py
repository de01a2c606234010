"""AES-GCM encryption of a bundle. The file consists of a header line, a nonce, the ciphertext and the tag."""

import os
from pathlib import Path
from typing import Any

from trainer_cli.errors import InputError
from trainer_cli.utils.extras import import_optional

_HEADER = b"trainer sealed bundle 1\n"
_NONCE_BYTES = 12
_TAG_BYTES = 16
_FEATURE = "An encrypted bundle"


def read_key(path: Path | None) -> bytes | None:
    """Return the key in `path`, or None without a path. Raises `InputError` if it is not 16 or 32 bytes long."""
    if path is None:
        return None
    with path.open("rb") as file:
        key = file.read(1024)
    _validate_key(key)
    return key


def is_encrypted(content: bytes) -> bool:
    return content.startswith(_HEADER)


def is_encrypted_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_encrypted(file.read(len(_HEADER)))


def encrypt_bundle(content: bytes, key: bytes) -> bytes:
    """Return `content` encrypted with `key` and a random nonce."""
    nonce = os.urandom(_NONCE_BYTES)
    encryptor = _create_cipher(key, nonce).encryptor()
    encryptor.authenticate_additional_data(_HEADER)
    return b"".join([_HEADER, nonce, encryptor.update(content), encryptor.finalize(), encryptor.tag])


def decrypt_bundle(content: bytes, key: bytes | None, name: str) -> bytes:
    """Return the plaintext of the bundle `name`. Raises `InputError` if `key` is missing or authentication fails."""
    if key is None:
        raise InputError(f"{name} is encrypted. Specify its key with --key-file.")
    error = InputError(f"Cannot decrypt {name}: the key (--key-file) is incorrect, or the file was modified.")
    body = memoryview(content)[len(_HEADER) :]
    if len(body) < _NONCE_BYTES + _TAG_BYTES:
        raise error
    decryptor = _create_cipher(key, bytes(body[:_NONCE_BYTES])).decryptor()
    decryptor.authenticate_additional_data(_HEADER)
    plaintext = decryptor.update(body[_NONCE_BYTES:-_TAG_BYTES])
    try:
        decryptor.finalize_with_tag(bytes(body[-_TAG_BYTES:]))
    except import_optional("cryptography.exceptions", _FEATURE).InvalidTag:
        raise error from None
    return plaintext


def _create_cipher(key: bytes, nonce: bytes) -> Any:
    # The simpler AESGCM class is limited to 2 GB.
    ciphers = import_optional("cryptography.hazmat.primitives.ciphers", _FEATURE)
    _validate_key(key)
    return ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.GCM(nonce))


def _validate_key(key: bytes) -> None:
    if not isinstance(key, bytes):
        raise InputError(f"`key` must be raw bytes, got {type(key).__name__}.")
    if len(key) not in (16, 32):
        raise InputError(
            f"The key (--key-file) must be 16 or 32 raw bytes, not {len(key)}. "
            "Create one with: head -c 32 /dev/urandom > model.key"
        )
