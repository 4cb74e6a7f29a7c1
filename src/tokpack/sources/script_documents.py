"""Documents that a user's builder script supplies."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokpack.core.errors import TokpackError
from tokpack.identity.user_code import CodeHash, hash_code
from tokpack.sources.columns import Columns
from tokpack.sources.files import FileSource
from tokpack.sources.source import Block, Source, in_blocks


@dataclass(frozen=True)
class Supplier:
    documents: Callable[[str | None], Iterable[Any]]
    # The hash of that function, and of all that it can read, as they are now.
    state: Callable[[], CodeHash]


class SuppliedSource(Source):
    def __init__(self, supplier: Supplier, file: FileSource | None) -> None:
        self._supplier, self._file = supplier, file
        self.name, self.label = (file.name, file.label) if file else ("documents", "the script")
        self.size, self.stamp = (file.size, file.stamp) if file else (1, "")
        self.doubt, self.place = (file.doubt, file.place) if file else ("", "")
        self.changed_at = file.changed_at if file else 0.0
        self._opening: str | None = None

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        before, blocks = self._supplier.state(), self._blocks(columns)
        if first := self._checked(next(blocks, None)):
            yield first
        yield from blocks
        # Each worker has its own copy of any state, which is harmless only if no document shows it.
        if self._supplier.state() != before:
            self._checked(next(self._blocks(columns), None))
            self.changes_state = True

    def content_key(self, columns: Columns) -> Any:
        """A script may read any file or server, so only its documents can tell."""
        blocks = self.read(0, self.size, columns)
        return [hash_code(block.items).digest for block in blocks]

    def _blocks(self, columns: Columns) -> Iterator[Block]:
        def parse(document: Any) -> dict[str, Any]:
            return (
                dict(document) if isinstance(document, Mapping) else {columns.content[0]: document}
            )

        documents = self._supplier.documents(self._file.url if self._file else None)
        numbered = (
            (document, len(document) if isinstance(document, str) else 4096, number)
            for number, document in enumerate(documents, 1)
        )
        return in_blocks(numbered, f"{self.label}, document", parse)

    def _checked(self, first: Block | None) -> Block | None:
        opening = hash_code(first.items if first else []).digest
        if self._opening not in (None, opening):
            raise TokpackError(
                f"documents() gave other documents when it read {self.label} again, so the rows "
                "would depend on the workers. It must keep no state between calls, such as a set "
                "of texts seen: remove copies and draw samples before the build."
            )
        self._opening = opening
        return first

    def checksum(self, start: int, stop: int, columns: Columns) -> str | None:
        # A script may read any of the file, whatever its format.
        return self._file.checksum(0, self.size, columns) if self._file else ""

    def is_unchanged(self) -> bool:
        return self._file is None or self._file.is_unchanged()
