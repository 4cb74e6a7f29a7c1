"""A manifest says which tokens of which documents a unit's rows hold. docs/output.md gives the format.

file    a record for each piece, in the order of the rows | the distinct groups of `validation_by`
piece   content hash, ids hash, start, and 8 times its length plus three flags
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tokpack.core.errors import TokpackError, named
from tokpack.formats.built_folder import Built
from tokpack.formats.provenance import PROVENANCE
from tokpack.packing.documents import Rows
from tokpack.storage.failures import failing
from tokpack.storage.folder import CountedFile, Folder

MANIFEST = "manifest"  # The key of a provenance that says that the folder has manifests.
MANIFEST_FOLDER = "_manifest"  # No config of a Hub repository can have this name.
MIGRATED_FOLDER = ".tokpack-manifest"  # For those that were made after the folder was.
PIECE = np.dtype([("content", "<u8"), ("ids", "<u8"), ("start", "<i4"), ("size", "<u4")])
_OPENS_ROW, _OPENS_DOCUMENT, _ENDS_DOCUMENT = 1, 2, 4
_PIECES_AT_A_TIME = 2**14


def manifest_path(split: str, unit: int) -> str:
    return f"{MANIFEST_FOLDER}/{split}-{unit:05d}.pieces"


class ManifestWriter:
    def __init__(self, file: CountedFile) -> None:
        self._file, self._pieces, self._rows = file, 0, 0
        self._groups = [np.empty(0, np.uint64)]

    def add(self, rows: Rows) -> None:
        keys = rows.keys
        assert keys is not None
        pieces, left = np.empty(len(keys), PIECE), keys["length"] - keys["start"]
        pieces["content"], pieces["ids"] = keys["content"], keys["ids"]
        pieces["start"] = keys["start"].astype(np.int32) - keys["has_bos"]
        lengths = np.minimum(rows.seq_lengths.values, left)  # Without the padding of `align`.
        flags = _OPENS_DOCUMENT * (keys["start"] == 0) + _ENDS_DOCUMENT * (lengths == left)
        flags[rows.seq_lengths.offsets[:-1]] += _OPENS_ROW
        pieces["size"] = 8 * lengths + flags
        self._file.write(pieces.view(np.uint8))
        self._pieces, self._rows = self._pieces + len(pieces), self._rows + len(rows.content)
        if keys["groups"].size:
            self._groups.append(np.unique(keys["groups"]))

    def finish(self) -> dict[str, Any]:
        """Write the groups, and return the file's figures and checksums."""
        groups = np.unique(np.concatenate(self._groups))
        self._file.write(groups[groups > 0].astype("<u8").view(np.uint8))
        return self._file.describe() | {"rows": self._rows, "pieces": self._pieces}


class Pieces(NamedTuple):
    """Stretches of documents. A start counts from the token after any BOS, so that of BOS is -1."""

    starts: np.ndarray
    lengths: np.ndarray
    are_first: np.ndarray
    are_last: np.ndarray

    @classmethod
    def of(cls, records: np.ndarray) -> Self:
        size = records["size"]
        flags = (size & _OPENS_DOCUMENT > 0, size & _ENDS_DOCUMENT > 0)
        return cls(records["start"].astype(np.int64), (size >> 3).astype(np.int64), *flags)


class Manifest(NamedTuple):
    """A chunk of a manifest."""

    split: str
    records: np.ndarray  # A `PIECE` for each piece.
    rows: np.ndarray  # The row of each, counted from the split's first.
    groups: np.ndarray


@dataclass(frozen=True)
class Manifests:
    """The manifests of all of a stage's units, each split's in order."""

    folder: Folder
    files: list[Any]

    @classmethod
    def of(cls, built: Built) -> Self:
        return cls(built.folder, [file for file in built.provenance["files"] if "pieces" in file])

    def __iter__(self) -> Iterator[Manifest]:
        """Give each file in chunks. A damaged one raises, though maybe only after its last."""
        rows: Counter[str] = Counter()
        for file in self.files:
            where = f"The manifest {self.folder.label}/{file['path']}"
            remedy = f"Fetch it again, or build that folder with {named('overwrite', True)}."
            split, checksum, left = file["split"], hashlib.sha256(), file["pieces"]
            end = rows[split] + file["rows"]
            with (
                failing(f"{where} cannot be read", remedy),
                self.folder.open(file["path"]) as stored,
            ):
                while count := min(left, _PIECES_AT_A_TIME):
                    checksum.update(data := stored.read(count * PIECE.itemsize))
                    records = np.frombuffer(data, PIECE, len(data) // PIECE.itemsize)
                    opened = (records["size"] & _OPENS_ROW).cumsum(dtype=np.int64) + rows[split]
                    if len(records) < count or opened[-1] > end:
                        break
                    yield Manifest(split, records, opened - 1, np.empty(0, np.uint64))
                    rows[split], left = int(opened[-1]), left - count
                checksum.update(data := stored.read())
            if left or rows[split] != end or checksum.hexdigest() != file["sha256"]:
                raise TokpackError(f"{where} is damaged. {remedy}")
            yield Manifest(
                split, np.empty(0, PIECE), np.empty(0, np.int64), np.frombuffer(data, "<u8")
            )


def check_listed(built: Built) -> None:
    """Refuse a provenance whose manifests do not cover all of its rows."""
    files = Manifests.of(built).files
    for name, split in built.provenance["splits"].items():
        rows = sum(file["rows"] for file in files if file["split"] == name)
        built.require(rows == split["ledger"]["rows"], PROVENANCE, f"lacks a manifest of {name}")
