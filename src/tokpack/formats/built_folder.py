"""A finished folder: the checks that every format makes of its files, and the tokenizer it carries."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, named
from tokpack.formats.provenance import ListedFile, Provenance, Shard, listed_files
from tokpack.storage.failures import failing
from tokpack.storage.folder import Folder
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer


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
    def reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, pa.ArrowException) as error:
            raise self.failure(path, f"cannot be read ({first_line(error)})") from error

    @contextmanager
    def intact(self, listed: ListedFile) -> Iterator[Any]:
        """The open file, once its checksum holds. A remote file is downloaded only once."""
        path = listed["path"]
        with self.reading(path), self.folder.open(path) as stored, tempfile.TemporaryFile() as copy:
            file: Any = stored if self.folder.is_local else copy
            if file is copy:
                shutil.copyfileobj(stored, copy, 8 * limits.MIB)
                copy.seek(0)
            is_intact = file_digest(file, "sha256").hexdigest() == listed["sha256"]
            self.require(is_intact, path, "does not have the listed checksum")
            file.seek(0)
            yield file


def stored_tokenizer(
    folder: Folder, provenance: Mapping[str, Any], **changes: Any
) -> Tokenizer | None:
    if not provenance.get("tokenizer"):
        return None
    # transformers reads only from a local folder.
    with tempfile.TemporaryDirectory() as name:
        with failing(f"Cannot read the tokenizer of {folder.label}", "Build the folder again."):
            for path in listed_files(provenance):
                if path.startswith("tokenizer/"):
                    Folder.at(name).write(path, folder.read(path))
        loaded = load_tokenizer(Path(name, "tokenizer"), **changes)
    return dataclasses.replace(loaded, name=provenance["tokenizer"]["name"])


def stored_reference(folder: Folder) -> tokenizers.Tokenizer:
    """A folder's tokenizer, loaded without the seconds that importing transformers takes."""
    return read_stored(folder, "tokenizer/tokenizer.json", tokenizers.Tokenizer.from_buffer)


def read_stored(folder: Folder, path: str, parse: Callable[[bytes], Any]) -> Any:
    # `tokenizers` and `safetensors` raise plain exceptions.
    with failing(f"Cannot read {folder.label}/{path}", "Run `tokpack verify`.", Exception):
        return parse(folder.read(path))
