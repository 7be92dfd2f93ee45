"""Open a bundle directory, and verify its files."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from latechunk.bundle.manifest import MANIFEST_FILE, TOKENIZER_FILE, Manifest
from latechunk.errors import LatechunkError
from latechunk.text.tokenizer import Tokenizer
from latechunk.utils.system import count_usable_cores


class Bundle:
    """The bundle in `directory`: a graph with its weights, a tokenizer, a manifest and a canary."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = Manifest.read(directory)

    def load_tokenizer(self) -> Tokenizer:
        return self.create_tokenizer_loader()()

    def create_tokenizer_loader(self) -> Callable[[], Tokenizer]:
        """Read the tokenizer now, in case the bundle is replaced, and defer the cost of parsing."""
        tokenizer_json = (self.directory / TOKENIZER_FILE).read_text(encoding="utf-8")
        return partial(Tokenizer, tokenizer_json, self.manifest.text_format)

    def count_weight_bytes(self) -> int:
        """Return the memory that an engine needs for the weights."""
        sizes = {name: (self.directory / name).stat().st_size for name in self.manifest.checksums}
        layer_bytes = sum(size for name, size in sizes.items() if name.startswith("weights/layer-"))
        return sum(sizes.values()) + layer_bytes * (self.manifest.layer_repeats - 1)

    def verify_checksums(self) -> None:
        """Raise `LatechunkError` if a file is missing or differs from the manifest's checksum.

        The canary cannot replace this check: it reads few rows of the embedding table.
        """
        expected = self.manifest.checksums
        if missing_names := [name for name in expected if not (self.directory / name).is_file()]:
            raise LatechunkError(
                f"the bundle {self.directory} is missing the file {missing_names[0]}"
            )
        for name, checksum in compute_checksums(self.directory, list(expected)).items():
            if checksum != expected[name]:
                raise LatechunkError(
                    f"{self.directory / name} is truncated or damaged: its SHA-256 does not match "
                    "the manifest. Copy or export the bundle again."
                )


def compute_checksums(directory: Path, names: list[str]) -> dict[str, str]:
    """Return the SHA-256 digest of each of the files `names` in `directory`."""

    def compute_sha256(name: str) -> str:
        with (directory / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(count_usable_cores()) as executor:
        return dict(zip(names, executor.map(compute_sha256, names), strict=True))


def list_bundle_files(directory: Path) -> set[str]:
    """Return the file names of the bundle in `directory`, or an empty set if it has none."""
    return (
        {MANIFEST_FILE, *Manifest.read(directory).checksums}
        if (directory / MANIFEST_FILE).exists()
        else set()
    )
