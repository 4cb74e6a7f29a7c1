"""Documents that a user's builder script supplies."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tokpack.sources.columns import Columns
from tokpack.sources.files import FileSource
from tokpack.sources.source import Block, Source, in_blocks

Supplier = Callable[[str | None], Iterable[Any]]


class SuppliedSource(Source):
    def __init__(self, supplier: Supplier, file: FileSource | None) -> None:
        self._supplier, self._file = supplier, file
        self.name, self.label = (file.name, file.label) if file else ("documents", "the script")
        self.size, self.stamp = (file.size, file.stamp) if file else (1, "")

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        def parse(document: Any) -> dict[str, Any]:
            return (
                dict(document) if isinstance(document, Mapping) else {columns.content[0]: document}
            )

        documents = self._supplier(self._file.url if self._file else None)
        entries = (
            (document, len(document) if isinstance(document, str) else 4096, number)
            for number, document in enumerate(documents, 1)
        )
        return in_blocks(entries, f"{self.label}, document", parse)

    def is_unchanged(self) -> bool:
        return self._file is None or self._file.is_unchanged()
