"""A file as a source, and its bytes as UTF-8 whatever its compression and encoding."""

import codecs
import copy
import functools
import io
import lzma
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Self, TextIO

import numpy as np
import pyarrow as pa
import xxhash

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, named, shorten
from tokpack.core.hashing import digest
from tokpack.sources.columns import Columns
from tokpack.sources.source import BadRecord, Source
from tokpack.storage.urls import locate, shown

# As in git, a NUL shows binary data. It is also the only sign of UTF-16 that is valid UTF-8.
_NUL_NEAR_START, _NUL_IN_HEADER = rb"[^\0]{0,4095}+\0", rb"[^\0\n]*+\0"
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
# Where filesystems report a version, the most telling first.
_VERSION_KEYS = (
    *("blob_id", "ETag", "etag", "md5Hash", "mtime", "LastModified", "created", "Last-Modified"),
    *("Content-MD5", "Digest", "last_modified", "modify", "modificationTime", "CRC"),
)
# With these, any process reads a file on the Hub at the commit where it was found.
_KEPT_KEYS = ("name", "size", "hub_url", *_VERSION_KEYS)
# A larger buffer is mapped afresh for each read, which costs more than reading a tiny file.
_READ_BYTES = 2**16


@dataclass(frozen=True)
class FileSettings:
    """The input options that say how files are read."""

    input_format: str | None
    encoding: str
    doc_separator: str | None
    delimiter: str | None
    csv_quotes: bool
    storage_options: Mapping[str, Any] = field(repr=False)


class NotText(BadRecord):
    """Bytes that cannot be read as text. Its arguments are the problem and the remedy."""

    def __str__(self) -> str:
        return ". ".join(self.args)


def binary_data() -> NotText:
    return NotText(
        "is binary data or UTF-16 text, as it has a NUL byte",
        f"Set {named('encoding')} for such text: to utf-16, or with no byte-order mark to utf-16-le. "
        "If it is compressed, give it that extension. If it is plain text, remove the NULs.",
    )


def undecodable(error: UnicodeError, encoding: str = "utf-8", end: int = 0) -> NotText:
    """`end` is the file offset after the bytes that the decoder was given."""
    cause = first_line(error)
    if isinstance(error, UnicodeDecodeError):
        cause = shorten(error.object[max(error.start - 20, 0) : error.end + 10], 80)
        cause += f", at byte {end - len(error.object) + error.start:,}" if end else ""
    remedy = f"Set {named('encoding')}, for example to cp1252, utf-16 or utf-16-le."
    return NotText(f"is not {encoding.upper()} text ({cause})", remedy)


def _version_of(info: Mapping[str, Any]) -> str | None:
    version = next(filter(None, map(info.get, _VERSION_KEYS)), None)
    return version and str(version)


def split_compression(name: str) -> tuple[str, str | None]:
    """`a.JSONL.gz` gives `a.jsonl` and `gzip`."""
    stem, dot, suffix = name.lower().rpartition(".")
    compression = COMPRESSIONS.get(dot + suffix)
    return (stem if compression else name.lower()), compression


def read_more(text: TextIO, held: int) -> str:
    """Double what is `held`, up to the limit, so that a long document takes linear time."""
    return text.read(min(max(held, _READ_BYTES), limits.DOCUMENT_BYTES - held))


def too_long(place: str, what: str, remedy: str) -> TokpackError:
    limit = limits.DOCUMENT_BYTES // limits.MIB
    return TokpackError(f"{place}: {what} is longer than the limit of {limit} MiB. {remedy}")


class FileSource(Source):
    def __init__(
        self, url: str, name: str, info: Mapping[str, Any], settings: FileSettings
    ) -> None:
        self.url, self.name, self.label, self.settings = url, name, shown(url), settings
        if info["size"] is None:
            raise TokpackError(f"The server does not tell the size of {self.label}. Download it.")
        self._state = [info["size"], version := _version_of(info)]
        if version is None:
            self.uncacheable_reason = f"{self.label} has no modification time or ETag. Download it."
        self.info = {key: info[key] for key in _KEPT_KEYS if key in info}
        self.size, self.version = info["size"], digest(self._state)[:16]
        # For a local file, `created` is when its inode last changed, which no copy or edit keeps.
        self.local_version = f"{self.label} {info.get('created')}"
        self.changed_at = 0.0 if "://" in url else info.get("created", 0.0)
        self.compression = split_compression(name)[1]
        self.is_slow_to_read = self.size > limits.BATCH_BYTES or "://" in url

    @property
    def is_plain_utf8(self) -> bool:
        """Whether offsets in the file are offsets in its text."""
        return not self.compression and self.settings.encoding == "utf-8"

    def with_settings(self, settings: FileSettings, changes: Mapping[str, Any]) -> Self:
        """A copy whose version shows any `changes`, so that no earlier rows are reused."""
        other = copy.copy(self)
        other.settings = settings
        other.version += digest(changes)[:8] if changes else ""
        return other

    def is_unchanged(self) -> bool:
        if "hub_url" in self.info:
            return True
        filesystem, path = locate(self.url, self.settings.storage_options)
        filesystem.invalidate_cache(path)
        try:
            info = filesystem.info(path)
        except OSError:
            return False
        is_untouched = not self.changed_at or info["created"] == self.changed_at
        return is_untouched and [info["size"], _version_of(info)] == self._state

    def checksum(self, start: int, stop: int, columns: Columns) -> str | None:
        if "://" in self.url:  # A store gives each upload its own version.
            return self.version
        checksum = xxhash.xxh3_128()
        with self.open_stored() as stored:
            if (ranges := self.byte_ranges(stored, start, stop, columns)) is None:
                return None
            for first, last in ranges:
                stored.seek(first)
                for position in range(first, last, _READ_BYTES):
                    checksum.update(stored.read(min(_READ_BYTES, last - position)))
        return checksum.hexdigest()

    def byte_ranges(
        self, stored: BinaryIO, start: int, stop: int, columns: Columns
    ) -> Iterable[tuple[int, int]] | None:
        """The byte ranges on which the records of these segments depend, if they are known."""
        return [(0, self.size)] if (start, stop) == (0, self.size) else None

    def open_stored(self, read_ahead: bool = True) -> BinaryIO:
        filesystem, path = locate(self.url, self.settings.storage_options)
        if "hub_url" not in self.info:
            caching = {"block_size": 8 * limits.MIB} if read_ahead else {"cache_type": "none"}
            return filesystem.open(path, "rb", **caching)
        from tokpack.storage.download_cache import Blocks
        from tokpack.storage.hub_files import RangedFile

        fetch: Callable[[int, int], bytes] = functools.partial(filesystem.fetch, self.info)
        if read_ahead:
            fetch = Blocks(self.info["hub_url"], self.size, fetch).read
        return RangedFile(fetch, self.size, cache_type="none")

    @contextmanager
    def open_text(self, has_header: bool = False) -> Iterator[TextIO]:
        with self.open_bytes(0, _NUL_IN_HEADER if has_header else _NUL_NEAR_START) as stream:
            yield io.TextIOWrapper(stream, "utf-8-sig")

    @contextmanager
    def open_bytes(self, offset: int = 0, binary: bytes = b"") -> Iterator[io.BufferedReader]:
        """The content, decompressed and in UTF-8. A start that matches `binary` is refused."""
        with self.open_stored() as stored:
            if offset:
                stored.seek(offset)
            stream: Any = stored
            if self.compression == "xz":
                stream = lzma.LZMAFile(stored)  # noqa: SIM115 (it closes with `stored`)
            elif self.compression:
                # Unlike fsspec's, these raise on an archive that is cut off.
                stream = pa.input_stream(pa.PythonFile(stored, "r"), compression=self.compression)
            raw = _Raw(stream, stored if self.compression else None, self.label)
            stream, encoding = io.BufferedReader(raw, _READ_BYTES), self.settings.encoding
            is_wide = encoding.startswith(("utf-16", "utf-32"))
            if binary and not is_wide and re.match(binary, stream.peek()):
                raise binary_data()
            utf8 = stream
            if encoding != "utf-8":
                recoded = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
                utf8 = io.BufferedReader(recoded, _READ_BYTES)
            try:
                yield utf8
            except UnicodeError as error:
                raise undecodable(error, encoding, stream.tell()) from error


class _Raw(io.RawIOBase):
    """Any library's stream in a form that Python can buffer, with a limit on expansion."""

    def __init__(self, stream: Any, archive: BinaryIO | None, label: str) -> None:
        self._stream, self._archive, self._label = stream, archive, label
        self._produced = self._lines = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._produced

    def readinto(self, buffer: Any) -> int:
        self._produced += (count := self._stream.readinto(buffer))
        if self._archive is not None:
            self._check_expansion(np.frombuffer(buffer, np.uint8, count), self._archive.tell())
        return count

    def _check_expansion(self, data: np.ndarray, stored: int) -> None:
        self._lines += int(np.count_nonzero(data == ord("\n")))
        # Lines cost more time than bytes do, so they are allowed less.
        has_too_many_lines = self._lines > limits.FREE_LINES + limits.LINES_A_BYTE * stored
        if has_too_many_lines or self._produced > limits.DOCUMENT_BYTES + limits.EXPANSION * stored:
            raise TokpackError(
                f"{self._label} expands far more than text does. "
                "If it is what you want, decompress it first."
            )


def encoding_name(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise TokpackError(
            f"Unknown encoding {encoding!r}. Use a Python codec name, such as cp1252 or utf-16."
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")
