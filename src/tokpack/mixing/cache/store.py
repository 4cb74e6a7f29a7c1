"""The files of the token cache, whose layout is private and may change.

    body | arrays | JSON | where the arrays start, the JSON's size, and a hash of both

A file is written atomically, by a rename. The hash leaves out the body, which readers check by range.
"""

import json
import mmap
import os
import re
import struct
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import xxhash
from huggingface_hub import constants

from tokpack.core.errors import TokpackError, first_line, named
from tokpack.storage.locks import has_locks, holding
from tokpack.storage.ranges import read_ranges

_TRAILER = struct.Struct("<QQQ")
# The folder may hold a user's files too. Only names like these are listed or removed.
_FILE_NAME = re.compile(
    r"\.?(?P<prefix>tokpack-)?(?P<name>[0-9a-f]{32}\.(tokens|matches|plan|manifest|used|lock))"
    r"(?P<partial>\.[0-9a-f]{32}\.partial)?"
)
# What opening a truncated or changed file raises.
_DAMAGED = (ValueError, LookupError, TypeError, struct.error)
Write = Callable[[BinaryIO], None]


def write_tail(file: BinaryIO, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    start, checksum = file.tell(), xxhash.xxh3_64()
    sizes = {name: memoryview(array).nbytes for name, array in arrays.items()}
    text = json.dumps({**metadata, "arrays": sizes}).encode()
    for data in (*arrays.values(), text):
        file.write(data)
        checksum.update(data)
    file.write(_TRAILER.pack(start, len(text), checksum.intdigest()))


class CacheFile:
    """A memory-mapped file, which stays readable after it is removed.

    With a `checksum` that was seen before, its arrays are not hashed again.
    """

    def __init__(self, file: BinaryIO, checksum: int | None = None) -> None:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        start, size, self.checksum = _TRAILER.unpack(data[-_TRAILER.size :].data)
        self.body, tail = data[:start].data, data[start : -_TRAILER.size]
        if self.checksum != (checksum or xxhash.xxh3_64_intdigest(tail.data)):
            raise ValueError("The cache file's checksum does not match.")
        self.metadata: dict[str, Any] = json.loads(tail[-size:].tobytes())
        edges = pairwise(accumulate(self.metadata["arrays"].values(), initial=0))
        arrays = [tail[start:stop] for start, stop in edges]
        self._arrays = dict(zip(self.metadata["arrays"], arrays, strict=True))

    def array(self, name: str, kind: Any) -> np.ndarray:
        return self._arrays[name].view(kind)


@dataclass(frozen=True)
class TokenCache:
    folder: Path

    @classmethod
    def at(cls, given: str | None) -> Self:
        if given and "://" in given:
            raise TokpackError(
                f"{named('token_cache')} must be a folder of this machine, or a mounted one."
            )
        folder = given or Path(constants.HF_ASSETS_CACHE, "tokpack/tokens/default")
        return cls(Path(folder).expanduser().absolute())

    def open(self, name: str, checksum: int | None = None) -> CacheFile | None:
        """The named file, or None if it is missing or damaged."""
        with self._failing("read"):
            return _opened(_path(self.folder, name), checksum)

    def has(self, name: str) -> bool:
        return _path(self.folder, name).exists()

    def read(
        self, names: Sequence[str], files: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> list[memoryview]:
        """Unchecked ranges of the files' bodies. Mapping them would load nearby pages too."""
        prefix = str(_path(self.folder, ""))
        with self._failing("read"):
            return read_ranges([prefix + name for name in names], files, starts, sizes)

    def store(self, name: str, write: Write) -> CacheFile:
        path = _path(self.folder, name)
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
        with self._failing("write to", "with more room, or make some with `tokpack cache --clear`"):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("w+b") as file:
                    write(file)
                    file.flush()
                    stored = CacheFile(file)
                if os.name == "nt":  # Windows cannot rename an open file.
                    del stored
                    with partial.replace(path).open("rb") as file:
                        return CacheFile(file)
                with suppress(FileNotFoundError):  # The cache was cleared meanwhile.
                    partial.replace(path)
                return stored
            finally:
                partial.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            _path(self.folder, name).unlink()

    def remove_partial_files(self, stored: Collection[str]) -> None:
        """Remove the partial copies of the `stored` files, which a killed process leaves."""
        with suppress(OSError):
            for path in self.folder.glob(".tokpack-*.partial"):
                if (found := _FILE_NAME.fullmatch(path.name)) and found["name"] in stored:
                    path.unlink(missing_ok=True)

    @contextmanager
    def locking(self, name: str, on_waiting: Callable[[], None]) -> Iterator[None]:
        """Hold the named file's lock, if the folder supports locks."""
        with ExitStack() as held:
            with suppress(OSError):  # The folder may be another user's.
                if has_locks(self.folder):
                    lock = _path(self.folder, name).with_suffix(".lock")
                    held.enter_context(holding(lock, on_waiting))
            yield

    def mark_used(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):  # The folder may be another user's.
                os.utime(_path(self.folder, name))

    def survey(self) -> list[dict[str, Any]]:
        """The bytes and the last use of the entries, by their sources."""
        found: defaultdict[str, list[os.stat_result]] = defaultdict(list)
        with self._failing("read"):
            for path, status in self._own_files():
                if path.suffix not in (".used", ".lock"):
                    found[_source_of(path) or "(unfinished or damaged)"].append(status)
        return [
            {
                "source": source,
                "entries": len(files),
                "bytes": sum(file.st_size for file in files),
                "last_use": time.strftime(
                    "%Y-%m-%d %H:%M", time.localtime(max(f.st_mtime for f in files))
                ),
            }
            for source, files in sorted(found.items())
        ]

    def clear(self, unused_seconds: float = 0) -> int:
        """Remove files and return the bytes freed. A running build remakes what it needs."""
        freed, now = 0, time.time()
        with self._failing("clear"):
            for path, status in self._own_files():
                if not unused_seconds or now - status.st_mtime > unused_seconds:
                    freed += status.st_size
                    path.unlink(missing_ok=True)
        return freed

    def _own_files(self) -> Iterator[tuple[Path, os.stat_result]]:
        """The cache's files. Old ones have no prefix, and are recognized by their content."""
        for path in sorted(self.folder.iterdir()) if self.folder.exists() else []:
            with suppress(FileNotFoundError):
                if (name := _FILE_NAME.fullmatch(path.name)) and path.is_file():
                    status = path.stat()
                    is_note = path.suffix == ".used" and not status.st_size
                    if name["prefix"] or name["partial"] or is_note or _opened(path):
                        yield path, status

    @contextmanager
    def _failing(self, verb: str, remedy: str = "that you may use") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TokpackError(
                f"Cannot {verb} the token cache in {self.folder}: "
                f"{error.strerror or first_line(error)}. Set {named('token_cache')} to a folder "
                f"{remedy}."
            ) from error


def _path(folder: Path, name: str) -> Path:
    return folder / f"tokpack-{name}"


def _opened(path: Path, checksum: int | None = None) -> CacheFile | None:
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file, suppress(*_DAMAGED):
        return CacheFile(file, checksum)
    return None


def _source_of(path: Path) -> str | None:
    if path.suffix == ".manifest":
        return "(the manifests of earlier stages)"
    file = _opened(path)
    return file.metadata.get("source") if file else None
