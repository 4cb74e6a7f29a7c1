"""What every format offers. Building, verifying and inspecting all go through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from tokpack.core.hashing import sha256
from tokpack.core.ragged import as_numpy
from tokpack.formats.built_folder import Built
from tokpack.formats.joining import Joiner
from tokpack.formats.provenance import ListedFile, Shard
from tokpack.storage.folder import CountedFile

_ROW_GROUP_TOKENS = 2**20


class WriterSpec(NamedTuple):
    """What a writer must know of rows before it sees any."""

    schema: pa.Schema
    row_length: int
    id_limit: int | None  # Every id in `input_ids` is below it, where it is known.
    shard_tokens: int = 0  # For a format that cuts its files by tokens.

    @property
    def group_rows(self) -> int:
        return max(1, _ROW_GROUP_TOKENS // self.row_length)


class StagedUnit(NamedTuple):
    """The file of a finished unit that has rows."""

    number: int
    path: str
    receipt: dict[str, Any]

    @property
    def tokens(self) -> int:
        return self.receipt["ledger"]["row_tokens"]


@dataclass
class Joined:
    shards: list[Shard] = field(default_factory=list)
    # Files that are no shards, such as an index.
    files: list[ListedFile] = field(default_factory=list)
    moves: dict[str, str] = field(default_factory=dict)  # From each staged file to its name.


class Format(ABC):
    name: ClassVar[str]
    # Packed rows, which `datasets` can load, or else whole documents.
    holds_rows: ClassVar[bool] = False
    cuts_shards: ClassVar[bool] = False  # Whether it takes `shard_tokens`.
    # For the card of a format of documents: the program that it is for, and how to open it.
    reader: ClassVar[str] = ""
    loading: ClassVar[str] = ""

    def advice(self, id_limit: int | None) -> str:
        """How to open files whose ids are below the limit."""
        return self.loading

    def review(self, shards: list[Shard], spec: WriterSpec) -> None:  # noqa: B027
        """Warn of a split's files that its reader would refuse."""

    @abstractmethod
    def names(self, splits: Iterable[str]) -> list[str]:
        """The files and folders that the format writes at the folder's top, as names or globs."""

    @abstractmethod
    def owns(self, path: str) -> bool:
        """Whether a reader would take this file for data."""

    @abstractmethod
    def write_unit(
        self,
        tables: Iterable[pa.Table],
        spec: WriterSpec,
        footer: Callable[[], Any],
        file: CountedFile,
    ) -> dict[str, str]:
        """Stage a unit, and return the hashes of its first and last rows. `footer()` describes the unit."""

    @abstractmethod
    def join(
        self, joiner: Joiner, split: str, units: Iterator[StagedUnit], spec: WriterSpec
    ) -> Joined:
        """Make a split of staged units, which arrive in order."""

    @abstractmethod
    def check_split(self, built: Built, split: str) -> None:
        """Raise for the first file that is not as the provenance says."""

    @abstractmethod
    def units_in(self, shard: Shard) -> list[int]: ...

    @abstractmethod
    def has_rows(self, built: Built, split: str, unit: int, rows: Iterator[pa.Table]) -> bool:
        """Whether the split holds exactly these rows for the unit."""

    @abstractmethod
    def count_rows(self, built: Built, split: str) -> int:
        """How many rows `read_rows` can give."""

    @abstractmethod
    def read_rows(
        self, built: Built, split: str, numbers: list[int], columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        """A table of one row for each of the sorted `numbers`, with those of `columns` that exist."""


def hash_end_rows(hashes: dict[str, Any], table: pa.Table) -> None:
    """Keep the hashes of the first and the last row of all the tables that are passed."""
    ids = table["input_ids"]
    first, last = (sha256(as_numpy(ids[row].values).astype("<i4").tobytes()) for row in (0, -1))
    hashes.setdefault("first_row_sha256", first)
    hashes["last_row_sha256"] = last
