"""nanoGPT's flat files of tokens, which Megatron's and llm.c's formats build on.

A staged unit holds its tokens, and then its documents' lengths. Units are joined in order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, tee
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, named
from tokpack.core.ragged import Ragged
from tokpack.formats.built_folder import Built
from tokpack.formats.format import Format, Joined, StagedUnit, WriterSpec, hash_end_rows
from tokpack.formats.joining import Joiner, Piece, chunks
from tokpack.formats.provenance import PROVENANCE, Shard
from tokpack.storage.folder import CountedFile

LENGTH = np.dtype("<i4")
_SHOWN_TOKENS = 1024


class NanoGpt(Format):
    header_bytes = 0
    name, reader = "nanogpt", "nanoGPT"
    loading = 'Each `.bin` file is one split\'s tokens, which `numpy.memmap(path, numpy.uint16, "r")` opens.'

    def token_type(self, id_limit: int | None) -> np.dtype:
        return np.dtype("<u2")

    def token_file(self, split: str) -> str:
        return "val.bin" if split == "validation" else f"{split}.bin"

    def names(self, splits: Iterable[str]) -> list[str]:
        names = list(map(self.token_file, splits))
        if len(set(names)) < len(names):
            raise TokpackError("The splits val and validation would both be val.bin. Rename one.")
        return names

    def owns(self, path: str) -> bool:
        return "/" not in path and path.endswith((".bin", ".idx"))

    def write_unit(
        self,
        tables: Iterable[pa.Table],
        spec: WriterSpec,
        footer: Callable[[], Any],
        file: CountedFile,
    ) -> dict[str, str]:
        kind = self.token_type(spec.id_limit)
        hashes: dict[str, str] = {}
        lengths = []
        for table in tables:
            ids = Ragged.from_arrow(table["input_ids"])
            if (highest := ids.values.max()) > np.iinfo(kind).max:
                raise TokpackError(
                    f"The id {highest:,} does not fit the 16 bits of nanoGPT's format. Use a "
                    f"smaller tokenizer, or set {named('format')} to megatron or parquet."
                )
            file.write(ids.values.astype(kind, copy=False))
            lengths.append(ids.lengths.astype(LENGTH))
            hash_end_rows(hashes, table)
        for batch in lengths:
            file.write(batch)
        return hashes

    def join(
        self, joiner: Joiner, split: str, units: Iterator[StagedUnit], spec: WriterSpec
    ) -> Joined:
        if (first := next(units, None)) is None:
            return Joined()
        name, size = self.token_file(split), self.token_type(spec.id_limit).itemsize
        units, done = tee(chain([first], units))
        file = joiner.join(
            name, b"", (Piece(u.path, 0, u.tokens * size, u.tokens * size) for u in units)
        )
        return Joined([listed_shard(name, file, 0, list(done))], moves={joiner.path(name): name})

    def check_split(self, built: Built, split: str) -> None:
        listed = built.provenance["splits"][split]
        kind = self.token_type(built.provenance["id_limit"])
        stored = listed["ledger"]
        documents = stored["documents"] - stored["skipped_documents"]
        documents += stored.get("repeated_documents", 0)
        documents += stored.get("stretches", 0) - stored.get("partly_seen_documents", 0)
        sizes = [shard["bytes"] - self.header_bytes for shard in listed["shards"]]
        built.require(
            stored["rows"] == documents == sum(stored["documents_by_length"].values())
            and sum(sizes) == stored["row_tokens"] * kind.itemsize,
            PROVENANCE,
            f"has a ledger for {split} that does not match its rows",
        )
        for shard, size in zip(listed["shards"], sizes, strict=True):
            with built.intact(shard) as file:
                header, path = self.header(kind, size // kind.itemsize), shard["path"]
                has_header = file.read(self.header_bytes) == header
                built.require(has_header, path, "has a header that does not match its size")
                for ids in read_array(file, kind, size // kind.itemsize):
                    built.check_ids(ids, path)

    def header(self, kind: np.dtype, tokens: int) -> bytes:
        return b""

    def units_in(self, shard: Shard) -> list[int]:
        return [unit for unit, _ in shard["unit_tokens"]]

    def has_rows(self, built: Built, split: str, unit: int, rows: Iterator[pa.Table]) -> bool:
        tokens = [pair for shard in built.shards(split) for pair in shard["unit_tokens"]]
        start = sum(count for index, count in tokens if index < unit)
        for table in rows:
            ids = Ragged.from_arrow(table["input_ids"]).values
            if not np.array_equal(ids, self._read(built, split, start, len(ids))):
                return False
            start += len(ids)
        return start == sum(count for index, count in tokens if index <= unit)

    def count_rows(self, built: Built, split: str) -> int:
        return -(-built.provenance["splits"][split]["ledger"]["row_tokens"] // _SHOWN_TOKENS)

    def read_rows(
        self, built: Built, split: str, numbers: list[int], columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        for number in numbers:
            with built.reading(split):
                ids = self._read(built, split, number * _SHOWN_TOKENS, _SHOWN_TOKENS)
            yield pa.table({"input_ids": [ids.astype(np.int64)]})

    def _read(self, built: Built, split: str, start: int, count: int) -> np.ndarray:
        """Read tokens by their offset in the split, which may lie in several files."""
        kind, found = self.token_type(built.provenance["id_limit"]), b""
        start, count = start * kind.itemsize, count * kind.itemsize
        for shard in built.shards(split):
            size = shard["bytes"] - self.header_bytes
            if start < size and len(found) < count:
                with built.folder.open(shard["path"]) as file:
                    file.seek(self.header_bytes + max(start, 0))
                    found += file.read(count - len(found))
            start -= size
        return np.frombuffer(found, kind)


def listed_shard(path: str, file: CountedFile, first_row: int, units: list[StagedUnit]) -> Shard:
    """The provenance of a file, in which `units` start."""
    listed: Any = {
        "path": path,
        **file.describe("sha256"),
        "first_row": first_row,
        "rows": sum(unit.receipt["ledger"]["rows"] for unit in units),
        "first_row_sha256": units[0].receipt["first_row_sha256"] if units else "",
        "last_row_sha256": units[-1].receipt["last_row_sha256"] if units else "",
        "unit_tokens": [[unit.number, unit.tokens] for unit in units],
    }
    return listed


def read_array(file: BinaryIO, kind: np.dtype, count: int) -> Iterator[np.ndarray]:
    """The next `count` values of a file, a few megabytes at a time."""
    return (np.frombuffer(data, kind) for data in chunks(file, count * kind.itemsize))
