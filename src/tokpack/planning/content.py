"""What a recipe's rows are made of: documents, synthetic sentences, or rows that already exist."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.packing.documents import Rows
from tokpack.processors import pipeline
from tokpack.processors.processor import Context, Processor
from tokpack.sources.inputs import Sources
from tokpack.sources.source import Source
from tokpack.storage.folder import Folder
from tokpack.tokenizing.tokenizer import Tokenizer

Units = dict[str, list[Any]]  # The units of each split.
OnRows = Callable[[Rows], None] | None  # Is shown the rows that are packed of documents.


class Sharing(NamedTuple):
    """What a run leaves for later ones. It changes no row."""

    tokens: bool  # Its documents in the token cache, even if it could do without.
    plan_key: str | None  # The plan of a mix under this key, for the other ranks of a build.
    manifests: bool  # Which documents its rows hold, for later stages.


class UnitReader(ABC):
    @abstractmethod
    def tables(self, unit: Any, ledger: Ledger, on_rows: OnRows = None) -> Iterator[pa.Table]:
        """Give the unit's rows before any processor, and count all but `rows` and `row_tokens`."""

    def checksum(self, unit: Any) -> str | None:
        """A hash of all the input that decides the unit's rows, where that costs little."""
        return None

    def check_written(self, unit: Any, folder: Folder, path: str) -> None:  # noqa: B027
        """Raise if the unit's file must not count as finished."""


@dataclass(frozen=True, kw_only=True)
class Content(ABC):
    """All that a recipe names, found and loaded."""

    schema: pa.Schema  # The columns before any processor.
    row_length: int  # About how many tokens a row holds.
    keeps_short_rows: bool = False
    splits: list[str]
    sources: Sources = field(default_factory=lambda: Sources({}))
    other_sources: Sequence[Source] = ()  # Files that decide the rows, but give no documents.
    input_version: str = ""  # It changes when the content of either kind does.
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None  # The number of ids before any is reduced.
    steps: tuple[Processor, ...] = ()  # The builder's own processors, which run before the user's.
    # What the provenance is to hold among the recipe's options, and beside them.
    options: Mapping[str, Any] = field(default_factory=dict)
    record: Mapping[str, Any] = field(default_factory=dict)
    stage_folders: Sequence[str] = ()  # The URLs of earlier stages, which a build must not replace.
    stage_versions: Sequence[str] = ()  # They change if one of those is built again.

    @abstractmethod
    def divide(self, engine: Engine, sharing: Sharing) -> tuple[Units, UnitReader]:
        """Divide the work into units. This may take as long as tokenizing the whole input."""

    def schema_after(self, steps: Sequence[Processor], sample: pa.Table | None) -> pa.Schema:
        """Check the processors, and give the columns after them. Only plain functions need `sample`."""
        context = Context(
            self.tokenizer, (), (), None if self.keeps_short_rows else self.row_length
        )
        return pipeline.schema_after(steps, self.schema, context, lambda: sample)

    def check_split(self, split: str, ledger: Ledger) -> None:  # noqa: B027
        """Refuse a finished split that lost too much."""
