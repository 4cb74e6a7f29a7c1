"""Megatron's files: nanoGPT's tokens, with an index. docs/formats.md gives the layout."""

import struct
from collections.abc import Iterable, Iterator
from itertools import chain, tee
from typing import Any

import numpy as np

from tokpack.formats.built_folder import Built
from tokpack.formats.flat import LENGTH, NanoGpt, read_array
from tokpack.formats.format import Joined, StagedUnit, WriterSpec
from tokpack.formats.joining import Joiner

# The magic, the version, the type's code, the sequences, and the documents plus one.
HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16_VOCABULARY = 65_500


class Megatron(NanoGpt):
    name, reader = "megatron", "Megatron"
    loading = "Give Megatron the path of a split's `.bin` and `.idx` files without the extension."

    def token_type(self, id_limit: int | None) -> np.dtype:
        return np.dtype("<i4" if (id_limit or 0) >= _UINT16_VOCABULARY else "<u2")

    def token_file(self, split: str) -> str:
        return f"{split}.bin"

    def names(self, splits: Iterable[str]) -> list[str]:
        return [split + suffix for split in splits for suffix in (".bin", ".idx")]

    def join(
        self, joiner: Joiner, split: str, units: Iterator[StagedUnit], spec: WriterSpec
    ) -> Joined:
        kind, (units, again) = self.token_type(spec.id_limit), tee(units)
        joined, done = super().join(joiner, split, units, spec), list(again)

        def lengths() -> Iterator[np.ndarray]:
            for unit in done:
                with joiner.rest(unit.path, unit.tokens * kind.itemsize) as rest:
                    yield from read_array(rest, LENGTH, unit.receipt["ledger"]["rows"])

        for shard in joined.shards:
            with joiner.folder.create(joiner.path(name := f"{split}.idx")) as file:
                file.write(_index_header(kind, shard["rows"]))
                file.write_all(chain(lengths(), _index_tail(lengths(), kind)))
            listed: Any = {"path": name, **file.describe("sha256")}
            joined.files.append(listed)
            joined.moves[joiner.path(name)] = name
        return joined

    def check_split(self, built: Built, split: str) -> None:
        super().check_split(built, split)
        ledger, path = built.provenance["splits"][split]["ledger"], f"{split}.idx"
        if not (rows := ledger["rows"]):
            return
        kind = self.token_type(built.provenance["id_limit"])
        header = _index_header(kind, rows)
        with built.folder.open(path) as file, built.folder.open(path) as again:
            has_header = file.read(len(header)) == header
            built.require(has_header, path, "has a header that does not match the ledger's rows")
            tokens = sum(int(batch.sum()) for batch in read_array(file, LENGTH, rows))
            adds_up = tokens == ledger["row_tokens"]
            built.require(adds_up, path, "has lengths that do not add up to the ledger's tokens")
            again.seek(len(header))
            tail = _index_tail(read_array(again, LENGTH, rows), kind)
            follows = all(file.read(b.nbytes) == b.tobytes() for b in tail) and not file.read(1)
            built.require(follows, path, "has offsets that do not follow from its lengths")


def _index_header(kind: np.dtype, documents: int) -> bytes:
    (code,) = (code for code, name in TYPES.items() if kind == name)
    return HEADER.pack(MAGIC, 1, code, documents, documents + 1)


def _index_tail(lengths: Iterable[np.ndarray], kind: np.dtype) -> Iterator[np.ndarray]:
    """What follows the lengths in an index: each document's byte offset, then 0 to N."""
    offset, counts = 0, [1]
    for batch in lengths:
        ends = offset + np.cumsum(batch, dtype="<i8") * kind.itemsize
        yield np.append(offset, ends[:-1]).astype("<i8")
        offset = int(ends[-1])
        counts.append(len(batch))
    start = 0
    for count in counts:
        yield np.arange(start, start + count, dtype="<i8")
        start += count
