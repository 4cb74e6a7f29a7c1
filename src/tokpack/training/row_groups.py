"""A built split as numbered row groups, the smallest parts of it that can be read."""

import functools
import io
import json
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokpack.core.errors import TokpackError, suggestion
from tokpack.core.hashing import digest
from tokpack.core.ragged import cut_runs, offsets_of
from tokpack.formats import FORMATS
from tokpack.formats.built_folder import Built
from tokpack.formats.locating import open_dataset
from tokpack.formats.parquet import FOOTER_KEY, IDS_HASH, ShardFile, chunk_range
from tokpack.formats.provenance import read_provenance
from tokpack.storage.hub_files import RangedFile
from tokpack.storage.urls import Location

_CACHED_FOOTERS = 1024


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    stored: bytes


def is_loader_state(value: Any) -> bool:
    return isinstance(value, Mapping) and {"rows_consumed", "seed", "rows"} <= value.keys()


class RowGroups:
    """A reader that fetches only a row group's own bytes, and caches the last `cache_size` groups."""

    def __init__(self, built: Built, split: str, cache_size: int = 0) -> None:
        self.built, self.split, self._cache_size = built, split, cache_size
        self.shards, self.most_rows = built.shards(split), built.provenance["row_group_rows"]
        rows = np.array([shard["rows"] for shard in self.shards], np.int64)
        self.shard_of, firsts, self.sizes = cut_runs(rows, self.most_rows)
        self.number_in_shard = firsts // self.most_rows
        self.edges = offsets_of(self.sizes)
        self.rows = int(rows.sum())
        self._footer = functools.lru_cache(_CACHED_FOOTERS)(self._read_footer)
        self._bytes = functools.lru_cache(cache_size)(self._read_bytes)

    def __reduce__(self) -> tuple[type[Self], tuple[Built, str, int]]:
        return type(self), (self.built, self.split, self._cache_size)

    @functools.cached_property
    def checksum(self) -> str:
        return digest([shard["sha256"] for shard in self.shards])

    @functools.cached_property
    def ids_checksum(self) -> str | None:
        """A hash that is equal for all builds with the same ids in the same row groups."""
        hashes = [shard.get(IDS_HASH) for shard in self.shards]
        return digest([self.most_rows, hashes]) if all(hashes) else None

    def has_state(self, state: Mapping[str, Any]) -> bool:
        """Whether a `Loader`'s state was saved on these rows."""
        return state["rows"] == self.checksum or state.get("ids", "") == self.ids_checksum

    def schema(self) -> pa.Schema:
        return self._footer(0).metadata.schema.to_arrow_schema().remove_metadata()

    def read(self, group: int) -> pa.Table:
        shard, number = int(self.shard_of[group]), int(self.number_in_shard[group])
        listed, footer = self.shards[shard], self._footer(shard).metadata
        with self.built.reading(listed["path"]):
            start, data = self._bytes(shard, number)
            file = RangedFile(
                lambda a, b: data[a - start : b - start], start + len(data), cache_type="none"
            )
            return ShardFile(cast(BinaryIO, file), check_pages=True, footer=footer).group(number)

    def _read_footer(self, shard: int) -> _Footer:
        listed = self.shards[shard]
        path = listed["path"]
        with self.built.reading(path), self.built.folder.open_unbuffered(path) as file:
            stored = _footer_bytes(file)
            footer = pq.read_metadata(io.BytesIO(stored))
            own = json.loads((footer.metadata or {}).get(FOOTER_KEY.encode(), "{}"))
        self._require_listed(
            own.get("fingerprint") == self.built.provenance["fingerprint"]
            and own.get(IDS_HASH) == listed.get(IDS_HASH),
            path,
        )
        sizes = [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]
        first, stop = self.shard_of.searchsorted([shard, shard + 1])
        is_whole = sizes == self.sizes[first:stop].tolist()
        self.built.require(is_whole, path, "does not have the listed rows")
        return _Footer(footer, stored)

    def _read_bytes(self, shard: int, number: int) -> tuple[int, bytes]:
        """Where a group starts in its file, and all its columns from one request."""
        listed, footer, folder = self.shards[shard], self._footer(shard), self.built.folder
        group = footer.metadata.row_group(number)
        (start, _), (_, stop) = (chunk_range(group.column(i)) for i in (0, group.num_columns - 1))
        with folder.open_unbuffered(listed["path"]) as file:
            # Of a remote file only the size is known without another request.
            self._require_listed(
                file.seek(0, os.SEEK_END) == listed["bytes"]
                and (not folder.is_local or _footer_bytes(file) == footer.stored),
                listed["path"],
            )
            file.seek(start)
            return start, file.read(stop - start)

    def _require_listed(self, is_listed: bool, path: str) -> None:
        if not is_listed:
            raise TokpackError(
                f"{self.built.folder.label}/{path} is not the file that was listed when the folder was "
                "opened, so it may hold other rows. If the folder was overwritten, open it again, and "
                "build into another while it is read. If not, run `tokpack verify`."
            )


def _footer_bytes(file: BinaryIO) -> bytes:
    # Left to itself, Arrow reads 64 KiB to find a footer. A file ends with the footer's size.
    file.seek(-8, os.SEEK_END)
    file.seek(-8 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
    return file.read()


def open_split(
    location: Location,
    split: str,
    config: str | None,
    revision: str | None,
    token: str | bool | None,
    storage_options: Mapping[str, Any] | None,
) -> RowGroups:
    folder = open_dataset(location, config, revision, token, storage_options)
    provenance = read_provenance(folder)
    if not FORMATS[provenance["format"]].holds_rows:
        raise TokpackError(
            f"{folder.label} holds {provenance['format']} files. Only rows in Parquet stream."
        )
    if split not in provenance["splits"]:
        raise TokpackError(
            f"{folder.label} has no split {split!r}. {suggestion(str(split), provenance['splits'])}"
        )
    return RowGroups(Built(folder, provenance), split)
