"""The table of formats, from which the package, `tfinputs.open` and configs learn of a source.

To add a format, give it a folder and a line in `FORMATS`. Its module defines the class and:

- `recognises(path)`, which says whether a file, or a folder, is of this format;
- `from_folder(path)`, if a folder is not simply the first argument: the class's arguments for it;
- `from_name(text)`, if datasets also have names: the arguments for one, or None for other text.
"""

from __future__ import annotations

import dataclasses
import importlib
import types
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Format:
    """Where a format's code lies. It is imported on first use, so that commands start quickly.

    Attributes:
        module_name: The module that defines the class.
        reads: Whether one source reads many "files", one "file" or a "folder".
        title: What messages call its files.
        suffixes: If it is known by these, and so is tried only where no other format is found.
    """

    module_name: str
    reads: Literal["files", "file", "folder"]
    title: str
    suffixes: tuple[str, ...] = ()

    @property
    def module(self) -> types.ModuleType:
        return importlib.import_module(self.module_name)

    def from_name(self, text: str) -> dict[str, Any] | None:
        """Returns the source's arguments, if `text` could be the name of one of its datasets."""
        from_name = self.reads == "folder" and getattr(self.module, "from_name", None)
        return from_name(text) if from_name else None


# By class name. Formats are tried in this order, so those with a signature come first: a TFRecord
# file is known only by its first checksum. Names are tried in reverse, so that a later format can
# claim some of an earlier one's.
FORMATS = {
    "HDF5": Format("tfinputs.sources.hdf5.source", "files", "HDF5"),
    "Arrays": Format("tfinputs.sources.arrays", "file", "NumPy"),
    "TFRecords": Format("tfinputs.sources.tfrecord.source", "files", "TFRecord"),
    "TFDS": Format("tfinputs.sources.tfds.source", "folder", "TFDS"),
    "T2T": Format("tfinputs.sources.t2t.source", "folder", "Tensor2Tensor"),
    "Table": Format(
        "tfinputs.sources.tabular.source",
        "files",
        "Parquet, CSV",
        (".parquet", ".pq", ".csv", ".tsv"),
    ),
    "JSONLines": Format(
        "tfinputs.sources.json_lines.source", "files", "JSON lines", (".jsonl", ".ndjson", ".json")
    ),
    "Lines": Format("tfinputs.sources.text.source", "files", "text", (".txt", ".text")),
    "Tokens": Format("tfinputs.sources.tokens.source", "files", "tokens", (".bin",)),
    "ImageFolder": Format("tfinputs.sources.images.source", "folder", "image"),
}


def source_class(name: str) -> Any:
    return getattr(FORMATS[name].module, name)
