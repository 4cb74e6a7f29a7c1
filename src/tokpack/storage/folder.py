"""A folder on any filesystem, addressed by relative paths."""

import glob
import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import xxhash
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from tokpack.core import limits
from tokpack.core.errors import TokpackError
from tokpack.storage.failures import failing
from tokpack.storage.threads import write_behind
from tokpack.storage.urls import Location, locate, shown

# S3 takes 10,000 parts of a file. One that is joined as units finish has no size to divide by, so
# each part is at least this share of what came before. From 50 MiB, that reaches 5 TiB in 9,920.
_S3_GROWTH = 2000
_S3_COPIED_PARTS = 9000
_S3_COPY_BYTES = 50 * limits.MIB


@dataclass(frozen=True)
class Folder:
    url: str
    label: str  # As messages show it.
    storage_options: Mapping[str, Any] | None = None

    @classmethod
    def at(cls, location: Location, storage_options: Mapping[str, Any] | None = None) -> Self:
        filesystem, path = locate(location, storage_options)
        filesystem.invalidate_cache()  # A branch on the Hub may have moved.
        url = path if isinstance(filesystem, LocalFileSystem) else str(location)
        return cls(url.rstrip("/"), shown(location), storage_options)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def exists(self, name: str) -> bool:
        filesystem, path = self._locate(name)
        filesystem.invalidate_cache()
        return filesystem.exists(path)

    def sizes(self, name: str = "") -> dict[str, int]:
        """The size of every file under `name`, by its path in this folder."""
        filesystem, path = self._locate(name)
        filesystem.invalidate_cache()
        root = len(self._locate("")[1].rstrip("/")) + 1
        found = filesystem.find(path, detail=True)
        return {file[root:]: info["size"] for file, info in found.items() if not file.endswith("/")}

    def is_a_file_error(self) -> TokpackError:
        return TokpackError(f"{self.label} is a file. Name a folder as the output.")

    def open(self, name: str) -> BinaryIO:
        filesystem, path = self._locate(name)
        return filesystem.open(path, "rb", block_size=8 * limits.MIB)

    def open_unbuffered(self, name: str) -> BinaryIO:
        """A file for a few small reads, of which no other bytes are downloaded."""
        filesystem, path = self._locate(name)
        return filesystem.open(path, "rb", cache_type="none")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    @contextmanager
    def writing(self, remedy: str, *others: type[Exception]) -> Iterator[None]:
        """Name the folder in a failure, which leaves no new and empty folder behind."""
        is_new = self.is_local and not self.exists("")
        try:
            with failing(f"Cannot write to {self.label}", remedy, *others):
                yield
        finally:
            if is_new:
                with suppress(OSError):
                    Path(self.url).rmdir()

    @contextmanager
    def create(self, name: str, hashed: bool = True) -> Iterator["CountedFile"]:
        """A file that appears under `name` whole or not at all."""
        parent, _, base = name.rpartition("/")
        draft = f"{parent}/.{base}.{uuid.uuid4().hex}.partial".lstrip("/")
        filesystem, path = self._locate(draft)
        self._make_parent(draft)
        try:
            with filesystem.open(path, "wb") as file:
                # Some stores need all parts alike, which their users tell s3fs by this option.
                is_fixed = getattr(filesystem, "fixed_upload_size", False)
                yield CountedFile(file, hashed, _is_s3(filesystem) and not is_fixed)
            self.move(draft, name)
        except BaseException:
            with suppress(OSError):
                filesystem.rm_file(path)
            raise

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2).encode() + b"\n")

    def move(self, name: str, new_name: str) -> None:
        (filesystem, path), (_, new_path) = self._locate(name), self._locate(new_name)
        self._make_parent(new_name)
        if self.is_local:
            Path(path).replace(new_path)
        else:
            part = filesystem.size(path) // _S3_COPIED_PARTS if _is_s3(filesystem) else 0
            filesystem.cp_file(path, new_path, **({"block": part} if part > _S3_COPY_BYTES else {}))
            filesystem.rm_file(path)

    def remove(self, name: str) -> None:
        """Remove a file or a tree, if it is there."""
        filesystem, path = self._locate(name)
        with suppress(FileNotFoundError):
            # Only the local filesystem takes this path literally.
            filesystem.rm(path if self.is_local else glob.escape(path), recursive=True)

    def abort_uploads(self, names: Iterable[str]) -> None:
        """Abort unfinished uploads under these names. S3 hides a killed writer's parts, and bills them."""
        filesystem, path = self._locate("")
        if not _is_s3(filesystem):
            return
        bucket, root, _ = filesystem.split_path(path)
        for key in (f"{root}/{name}".lstrip("/") for name in names):
            page: dict[str, Any] = {"IsTruncated": True}
            while page["IsTruncated"]:
                where = {"Prefix": key, "KeyMarker": page.get("NextKeyMarker", "")}
                page = filesystem.call_s3("list_multipart_uploads", Bucket=bucket, **where)
                for upload in page.get("Uploads", []):
                    if f"{upload['Key']}/".startswith(f"{key}/"):
                        which = {name: upload[name] for name in ("Key", "UploadId")}
                        filesystem.call_s3("abort_multipart_upload", Bucket=bucket, **which)

    def _make_parent(self, name: str) -> None:
        if self.is_local:
            Path(self._locate(name)[1]).parent.mkdir(parents=True, exist_ok=True)

    def _locate(self, name: str) -> tuple[AbstractFileSystem, str]:
        # Looked up on each use, as a filesystem's connections do not survive a fork.
        return locate(f"{self.url}/{name}".rstrip("/"), self.storage_options)


def _is_s3(filesystem: AbstractFileSystem) -> bool:
    return "s3" in filesystem.protocol


class CountedFile:
    """A file that hashes what is written, so that it need not be read back."""

    closed = False

    def __init__(self, file: BinaryIO, hashed: bool, grows_parts: bool = False) -> None:
        self._file, self._size, self._grows_parts = file, 0, grows_parts
        # The first guards a staged file, and costs next to nothing.
        self._checksums: dict[str, Any] = {"xxh3": xxhash.xxh3_128()}
        if hashed:
            self._checksums["sha256"] = hashlib.sha256()

    def write(self, data: Any) -> int:
        return self._send(self._count(data))

    def write_all(self, chunks: Iterable[Any]) -> None:
        """Fetch and hash each chunk while another thread writes the one before.

        One process joins a flat token file, so at the end the build waits for it.
        """
        write_behind(self._send, map(self._count, chunks))

    def count_existing(self, chunks: Iterable[Any]) -> None:
        for chunk in chunks:
            self._count(chunk)

    def close(self) -> None:
        """Arrow closes what it writes to, but the file is `Folder.create`'s to finish."""

    def describe(self, *checksums: str) -> dict[str, Any]:
        wanted = checksums or self._checksums
        return {"bytes": self._size, **{name: self._checksums[name].hexdigest() for name in wanted}}

    def _send(self, data: Any) -> int:
        file: Any = self._file
        if self._grows_parts:
            file.blocksize = max(file.blocksize, file.tell() // _S3_GROWTH)
        return file.write(data)

    def _count(self, data: Any) -> Any:
        self._size += memoryview(data).nbytes
        for checksum in self._checksums.values():
            checksum.update(data)
        return data
