"""Download Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence) to data/fashion-mnist."""

import argparse
import gzip
import hashlib
import sys
import urllib.request
from pathlib import Path

URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.
# The checksums are of the decompressed bytes, since Debian recompresses the same data.
SHA256 = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def download_files(directory: Path, source: str | None = None) -> None:
    """Download the files missing in `directory` from the URL `source`. Exit on an error or a checksum mismatch."""
    source = source or (DEBIAN_DIRECTORY.as_uri() if DEBIAN_DIRECTORY.is_dir() else URL)
    directory.mkdir(parents=True, exist_ok=True)
    for name, expected_checksum in SHA256.items():
        path = directory / name
        if path.exists():
            continue
        try:
            with urllib.request.urlopen(f"{source}/{name}", timeout=60) as response:
                content = response.read()
            actual_checksum = hashlib.sha256(gzip.decompress(content)).hexdigest()
        except (OSError, EOFError) as error:
            sys.exit(f"Cannot download {source}/{name}: {error}")
        if actual_checksum != expected_checksum:
            sys.exit(f"{source}/{name} has the SHA-256 {actual_checksum}, not {expected_checksum}.")
        path.with_suffix(".partial").write_bytes(content)
        path.with_suffix(".partial").rename(path)
        print(f"Wrote {path}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path("data/fashion-mnist"))
    parser.add_argument("--source", help="A mirror's URL. By default Debian's copy if it is installed, else GitHub.")
    download_files(**vars(parser.parse_args()))
