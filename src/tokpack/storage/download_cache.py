"""Blocks of Hub files, kept on disk for a while so that a machine downloads each only once.

Units overlap in what they read: a row group is decoded from its start by each of its units, and a
file may be counted before it is read. The workers share one folder, in which a lock lets one of them
fetch a block while the others wait. The blocks that were used longest ago make room for new ones.
"""

import itertools
import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import xxhash
from filelock import FileLock
from huggingface_hub import cached_assets_path

from tokpack.core import limits
from tokpack.core.hashing import digest
from tokpack.storage.locks import has_locks

KEPT_BYTES = 4096 * limits.MIB
_BLOCK = 8 * limits.MIB
# A file ends in short blocks, since planning reads the footer of every Parquet file.
_TAILS = (limits.MIB // 2, limits.MIB // 16)
# A small block counts as this much, which bounds the number of files.
_LEAST_BYTES = limits.MIB
_BLOCKS_BETWEEN_TRIMS = 8
_CHECKSUM_BYTES = 16
_stored_blocks = itertools.count()


class Blocks:
    """A file that is read through the cache. `content` names bytes that never change."""

    def __init__(self, content: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._content, self._fetch = content, fetch
        tails = [size - tail for tail in _TAILS] if size > limits.MIB else []
        self._edges = [*range(0, min([size, *tails]), _BLOCK), *tails, size]
        self._held = -1, b""

    def read(self, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop:
            index = bisect_right(self._edges, start) - 1
            first, last = self._edges[index : index + 2]
            if self._held[0] != index:
                self._held = index, self._block(first, last)
            pieces.append(self._held[1][start - first : stop - first])
            start = last
        return b"".join(pieces)

    def _block(self, start: int, stop: int) -> bytes:
        name = digest([self._content, start, stop])[:32]
        with ExitStack() as held:
            try:
                path = cached_assets_path("tokpack", "downloads", "blocks") / name
                locks = cached_assets_path("tokpack", "downloads", "locks")
                if has_locks(locks):  # If not, two workers may fetch the same block.
                    held.enter_context(FileLock(locks / name[:3]))
            except OSError:  # A full or read-only disk costs downloads, and no more.
                return self._fetch(start, stop)
            with suppress(OSError):
                stored = path.read_bytes()
                data = stored[_CHECKSUM_BYTES:]
                if xxhash.xxh3_128_digest(data) == stored[:_CHECKSUM_BYTES]:
                    os.utime(path)
                    return data
            data = self._fetch(start, stop)
            with suppress(OSError):
                if next(_stored_blocks) % _BLOCKS_BETWEEN_TRIMS == 0:
                    _trim(path.parent)
                path.write_bytes(xxhash.xxh3_128_digest(data) + data)
            return data


def _trim(folder: Path) -> None:
    blocks = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another worker is trimming too.
            status = path.stat()
            blocks.append((status.st_mtime_ns, max(status.st_size, _LEAST_BYTES), path))
    total = 0
    for _, size, path in sorted(blocks, reverse=True):
        total += size
        if total > KEPT_BYTES:
            path.unlink(missing_ok=True)
