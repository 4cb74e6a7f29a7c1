"""What a recipe's rows are made of: documents, synthetic sentences, or rows that already exist."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.processors import pipeline
from tokpack.processors.processor import Context, Processor
from tokpack.sources.inputs import Sources
from tokpack.sources.source import Source
from tokpack.storage.folder import Folder
from tokpack.tokenizing.tokenizer import Tokenizer

Units = dict[str, list[Any]]  # The units of each split.


class Sharing(NamedTuple):
    """What planning leaves in the token cache for other runs. It changes no row."""

    tokens: bool  # The documents, even if this run could do without the cache.
    plan_key: str | None  # The plan of a mix under this key, for the other ranks of a build.


class UnitReader(ABC):
    @abstractmethod
    def tables(self, unit: Any, ledger: Ledger) -> Iterator[pa.Table]:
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
    stage_folders: Sequence[Path] = ()  # Earlier stages, which a build must not replace.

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
