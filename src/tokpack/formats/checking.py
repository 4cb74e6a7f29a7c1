"""The checks that every format makes of its files."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import file_digest
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, named
from tokpack.formats.provenance import Entry, Provenance, Shard
from tokpack.storage.folder import Folder


@dataclass(frozen=True)
class Built:
    """A finished folder, with what it says of itself."""

    folder: Folder
    provenance: Provenance

    def shards(self, split: str) -> list[Shard]:
        return self.provenance["splits"][split]["shards"]

    def failure(self, path: str, problem: str) -> TokpackError:
        remedy = f"Fetch it again, or build with {named('overwrite', True)}."
        return TokpackError(f"{self.folder.label}/{path} {problem}. {remedy}")

    def require(self, holds: object, path: str, problem: str) -> None:
        if not holds:
            raise self.failure(path, problem)

    def check_ids(self, ids: np.ndarray, path: str) -> None:
        limit = self.provenance["id_limit"] or 2**31
        is_in_range = ids.min(initial=0) >= 0 and ids.max(initial=0) < limit
        self.require(is_in_range, path, f"has ids outside 0 to {limit - 1:,}")

    @contextmanager
    def intact(self, entry: Entry) -> Iterator[Any]:
        """The open file, once its checksum holds. A remote file is downloaded only once."""
        path = entry["path"]
        try:
            with self.folder.open(path) as stored, tempfile.TemporaryFile() as copy:
                file: Any = stored if self.folder.is_local else copy
                if file is copy:
                    shutil.copyfileobj(stored, copy, 8 * limits.MIB)
                    copy.seek(0)
                is_intact = file_digest(file, "sha256").hexdigest() == entry["sha256"]
                self.require(is_intact, path, "does not have the listed checksum")
                file.seek(0)
                yield file
        except (OSError, ValueError, pa.ArrowException) as error:
            raise self.failure(path, f"cannot be read ({first_line(error)})") from error
