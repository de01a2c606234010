"""Reading a text file that has one prompt for each line."""

from pathlib import Path

from trainer_cli.domains.language.text_records import read_text_chunks
from trainer_cli.errors import InputError


def read_prompt_lines(path: Path, encoding: str = "utf-8") -> list[str]:
    """Return the lines that are not blank. Raises `InputError` if there are none, or if the file cannot be decoded."""
    chunks = read_text_chunks(path, "utf-8-sig" if encoding == "utf-8" else encoding)
    lines = [line for chunk in chunks for line in chunk.split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{path} contains no prompt.")
    return lines
