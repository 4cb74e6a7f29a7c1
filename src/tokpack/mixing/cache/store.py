"""The token cache only stores files and reads them. Their layout is no promise to later releases.

    body | arrays | JSON | where the arrays start, the JSON's size, and a hash of both

A file appears whole, by a rename. The body is not under that hash, as it is checked piecewise.
"""

import json
import mmap
import os
import re
import struct
import tempfile
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import xxhash

from tokpack.core.errors import TokpackError, first_line, named

_TRAILER = struct.Struct("<QQQ")
# The folder may hold a user's files too. Only these are ever listed or removed.
_OURS = re.compile(
    r"(?P<signed>\.?tokpack-|\.)?[0-9a-f]{32}\.(tokens|matches|used)(?P<draft>\.[0-9a-f]{32}\.partial)?"
)
_UNFINISHED = "(unfinished or damaged)"
Write = Callable[[BinaryIO], None]


class Damaged(Exception):
    """A file is missing, cut off or changed, and must be made again."""


def write_tail(file: BinaryIO, arrays: Mapping[str, Any], about: Mapping[str, Any]) -> None:
    start, checksum = file.tell(), xxhash.xxh3_64()
    sizes = {name: memoryview(array).nbytes for name, array in arrays.items()}
    text = json.dumps({**about, "arrays": sizes}).encode()
    for data in (*arrays.values(), text):
        file.write(data)
        checksum.update(data)
    file.write(_TRAILER.pack(start, len(text), checksum.intdigest()))


def _seek_and_read(descriptor: int, size: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)


_read_at = getattr(os, "pread", _seek_and_read)  # Windows lacks it.


class CacheFile:
    """It is held open, so it can be read even once it is removed. Its arrays are mapped.

    With a `checksum` that was seen before, they are not hashed again.
    """

    def __init__(self, file: BinaryIO, checksum: int | None = None) -> None:
        try:
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            self._body, size, self.checksum = _TRAILER.unpack(data[-_TRAILER.size :].data)
            self._tail = data[self._body : -_TRAILER.size]
            if not (self.is_intact() if checksum is None else self.checksum == checksum):
                raise Damaged
            self.about: dict[str, Any] = json.loads(self._tail[-size:].tobytes())
            ends = np.cumsum(list(self.about["arrays"].values()))
        except (ValueError, LookupError, TypeError, struct.error) as error:
            raise Damaged from error
        self._arrays = dict(zip(self.about["arrays"], np.split(self._tail, ends), strict=False))
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def is_intact(self) -> bool:
        """Whether all but the body has its hash."""
        return self.checksum == xxhash.xxh3_64_intdigest(self._tail.data)

    def array(self, name: str, kind: Any) -> np.ndarray:
        return self._arrays[name].view(kind)

    def read(self, starts: np.ndarray, sizes: np.ndarray) -> list[bytes]:
        """Runs of the body. A map would swell each worker by the pages around them."""
        if len(starts) and (starts.min() < 0 or (sizes > self._body - starts).any()):
            raise Damaged
        return list(map(_read_at, repeat(self._descriptor), sizes.tolist(), starts.tolist()))


@dataclass(frozen=True)
class TokenCache:
    """It stores files by name and reads them. If it is read-only, what it stores is not kept."""

    folder: Path
    is_read_only: bool = False

    @classmethod
    def at(cls, given: str | None, is_read_only: bool = False) -> Self:
        return cls(cache_folder(given), is_read_only)

    def open(self, name: str, checksum: int | None = None) -> CacheFile | None:
        """None if it is missing or damaged."""
        with self._naming("read"):
            return _opened(_path(self.folder, name), checksum)

    def store(self, name: str, write: Write) -> CacheFile:
        path = _path(self.folder, name)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
        with self._naming("write to", "with more room, or make some with `tokpack cache --clear`"):
            if self.is_read_only:
                with tempfile.TemporaryFile() as file:
                    return _written(file, write)
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("w+b") as file:
                    stored = _written(file, write)
                if os.name == "nt":  # It renames no file that is open.
                    del stored
                    with draft.replace(path).open("rb") as file:
                        return CacheFile(file)
                with suppress(FileNotFoundError):  # The cache was cleared meanwhile.
                    draft.replace(path)
                return stored
            finally:
                draft.unlink(missing_ok=True)

    def mark_used(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):  # The folder may be another user's.
                os.utime(_path(self.folder, name))

    def leave_note(self, name: str) -> None:
        """An empty file, for `has_note`."""
        with suppress(OSError):
            _path(self.folder, name).touch()

    def survey(self) -> list[dict[str, Any]]:
        """The bytes and the last use of the entries, by their sources."""
        found: defaultdict[str, list[os.stat_result]] = defaultdict(list)
        with self._naming("read"):
            for path, status in self._own_files():
                if path.suffix != ".used":
                    found[_source_of(path) or _UNFINISHED].append(status)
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
        """Return the bytes freed. A build that runs meanwhile makes what it needs again."""
        freed, now = 0, time.time()
        with self._naming("clear"):
            for path, status in self._own_files():
                if not unused_seconds or now - status.st_mtime > unused_seconds:
                    freed += status.st_size
                    path.unlink(missing_ok=True)
        return freed

    def _own_files(self) -> Iterator[tuple[Path, os.stat_result]]:
        """Earlier releases did not sign their files' names, so those are known by their content."""
        for path in sorted(self.folder.iterdir()) if self.folder.exists() else []:
            with suppress(FileNotFoundError):
                if (name := _OURS.fullmatch(path.name)) and path.is_file():
                    status = path.stat()
                    is_note = path.suffix == ".used" and not status.st_size
                    if (
                        name["signed"] not in (None, ".")
                        or name["draft"]
                        or is_note
                        or _source_of(path)
                    ):
                        yield path, status

    @contextmanager
    def _naming(self, verb: str, remedy: str = "that you may use") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TokpackError(
                f"Cannot {verb} the token cache in {self.folder}: "
                f"{error.strerror or first_line(error)}. Set {named('token_cache')} to a folder "
                f"{remedy}."
            ) from error


def cache_folder(given: str | None) -> Path:
    if given is None:
        from huggingface_hub import constants

        return Path(constants.HF_ASSETS_CACHE, "tokpack/tokens/default").expanduser().absolute()
    if "://" in given:
        raise TokpackError(
            f"{named('token_cache')} must be a folder of this machine, or a mounted one."
        )
    return Path(given).expanduser().absolute()


def has_note(name: str) -> bool:
    """Whether the default folder has it. One that cannot be read does not."""
    return os.path.exists(_path(cache_folder(None), name))  # noqa: PTH110


def _path(folder: Path, name: str) -> Path:
    return folder / f"tokpack-{name}"


def _written(file: BinaryIO, write: Write) -> CacheFile:
    write(file)
    file.flush()
    return CacheFile(file)


def _opened(path: Path, checksum: int | None = None) -> CacheFile | None:
    with suppress(FileNotFoundError, Damaged), path.open("rb", buffering=0) as file:
        return CacheFile(file, checksum)
    return None


def _source_of(path: Path) -> str | None:
    file = _opened(path)
    return file.about.get("source") if file else None
