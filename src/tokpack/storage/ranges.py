"""Read many small ranges of many files, at a cost for each that does not depend on how many there are.

Ranges that touch are read as one. A batch of them is announced to the kernel before any is read, so
that a disk serves them together. Where that still waits, as on a network, batches run side by side.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import numpy as np

from tokpack.core import limits

_LONGEST_READ = 64 * limits.MIB
_BATCH_READS, _BATCH_FILES = 128, 4
_THREADS = 32  # With those, at most 128 files are open. macOS allows 256.
# A local disk is faster than this, and there threads would only fight over the GIL.
_SLOW_SECONDS, _SLOW_BATCHES = 0.0003, 3


def read_ranges(
    paths: Sequence[str], files: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> list[memoryview]:
    """Read ranges of `files`, which are sorted indices of `paths`. What is missing comes back short."""
    starts, ends = starts.astype(np.int64), starts.astype(np.int64) + sizes
    is_first = _changes(files) | _changes(starts // _LONGEST_READ)
    is_first[1:] |= starts[1:] != ends[:-1]
    firsts, owners = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    files, bases = files[firsts], starts[firsts]
    lengths = np.maximum.reduceat(ends, firsts) - bases
    reads = list(zip([paths[n] for n in files.tolist()], lengths.tolist(), bases.tolist()))  # noqa: B905
    is_edge = _changes(np.cumsum(_changes(files)) // _BATCH_FILES)
    is_edge[::_BATCH_READS] = True
    edges = pairwise([*np.flatnonzero(is_edge).tolist(), len(reads)])
    data = _read_batches([reads[start:stop] for start, stop in edges])
    cuts = (values.tolist() for values in (owners, starts - bases[owners], ends - bases[owners]))
    return [data[owner][start:stop] for owner, start, stop in zip(*cuts, strict=True)]


def _changes(values: np.ndarray) -> np.ndarray:
    return np.diff(values.astype(np.int64), prepend=-1) != 0


def _read_batches(batches: list[list[tuple[str, int, int]]]) -> list[memoryview]:
    done, slow = list[list[bytes]](), 0
    for batch in batches:
        if slow == _SLOW_BATCHES:
            with ThreadPoolExecutor(_THREADS) as pool:
                done += pool.map(_read_batch, batches[len(done) :])
            break
        start = time.perf_counter()
        done.append(_read_batch(batch))
        slow = slow + 1 if time.perf_counter() - start > _SLOW_SECONDS * len(batch) else 0
    return [memoryview(data) for batch in done for data in batch]


def _read_batch(reads: list[tuple[str, int, int]]) -> list[bytes]:
    opened: dict[str, int] = {}
    try:
        for path in {path for path, _, _ in reads}:
            with suppress(FileNotFoundError):
                opened[path] = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        for path, size, start in reads if hasattr(os, "posix_fadvise") else ():
            if path in opened:
                os.posix_fadvise(opened[path], start, size, os.POSIX_FADV_WILLNEED)
        return [
            _read_at(opened[p], size, start) if p in opened else b"" for p, size, start in reads
        ]
    finally:
        for descriptor in opened.values():
            os.close(descriptor)


def _read_at(descriptor: int, size: int, start: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, start)
    os.lseek(descriptor, start, os.SEEK_SET)  # Windows
    return os.read(descriptor, size)
