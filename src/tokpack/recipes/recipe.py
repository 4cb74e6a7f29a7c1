"""A recipe holds all that changes the rows, and makes the rows of any one unit."""

import copy
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.errors import TokpackError
from tokpack.core.ledger import Ledger
from tokpack.core.options import Option, Options, option
from tokpack.core.ragged import regroup
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.formats import FORMATS
from tokpack.formats.format import Format, WriterSpec
from tokpack.identity.fingerprint import Identity, components_of
from tokpack.identity.hashing import digest
from tokpack.processors import pipeline
from tokpack.processors.pipeline import as_processors
from tokpack.processors.processor import Context, Processor, changed_schema, column_types
from tokpack.processors.reduce_vocab import input_reducer
from tokpack.sources.files import FileSource
from tokpack.sources.inputs import Sources
from tokpack.sources.named_files import files_named, version_of
from tokpack.sources.source import Source
from tokpack.storage.folder import Folder
from tokpack.tokenizing.tokenizer import Tokenizer

# A stream's checkpoint counts tables, so a change here would break the stored ones.
_TABLE_TOKENS = 2**17


def about_in(info: Any) -> dict[str, str]:
    """What a `DatasetInfo` says of the data's origin."""
    values = {
        name: getattr(info, name) for name in ("description", "license", "homepage", "citation")
    }
    return {name: str(value) for name, value in values.items() if value}


class Recipe(Options, ABC):
    """A subclass says where the rows come from. The cache, streams and folders all call `rows`."""

    BUILDER: ClassVar[str]
    IS_BUILDER: ClassVar[bool] = True  # If not, it has a command of its own, and no recipe file.
    HAS_DOCUMENTS: ClassVar[bool] = False  # Whether it can write the formats that hold them.

    processors: tuple[Processor, ...] = option(
        (), "Processors to run on the rows.", convert=as_processors, cli="none", recorded=False
    )
    format: Literal["parquet", "megatron", "nanogpt", "llmc"] = option(
        "parquet", "The files to write. All but parquet hold whole documents, unpacked."
    )
    # The name and the hash of a user's script that extends the builder, and the hash of its code.
    script: dict[str, Any] | None = None
    script_path: str | None = None
    # The script's own options that were given, with their values. Its code's hash covers them.
    script_options: tuple[tuple[str, Option, Any], ...] = ()
    script_values: Any = ()  # Those of its attributes, which may name files that it reads.
    about: dict[str, str] | None = None  # See `about_in`.
    # These change no row. See `on`.
    planning_engine: Engine | None = None
    fills_cache: bool = False
    shares_plan: bool = False  # With the ranks of a build.

    def check(self) -> None:
        if not self.file_format.holds_rows and (self.processors or not self.HAS_DOCUMENTS):
            raise TokpackError(
                f"The format {self.format} holds plain documents. "
                "Build it with packed_text, and with no processors."
            )

    @property
    @abstractmethod
    def row_length(self) -> int:
        """About how many tokens a row holds."""

    @property
    @abstractmethod
    def packed_schema(self) -> pa.Schema:
        """The columns before any processor."""

    @functools.cached_property
    @abstractmethod
    def plan(self) -> dict[str, list[Any]]:
        """By split, the units of the kind that `pack` takes."""

    @abstractmethod
    def pack(self, unit: Any, ledger: Ledger) -> Iterator[pa.Table]:
        """The unit's rows before any processor. It counts all but `rows` and `row_tokens`."""

    @property
    def inputs(self) -> Sources:
        return Sources({})

    @property
    def other_inputs(self) -> Sources:
        """Files that decide the rows, and are no part's."""
        return Sources({})

    @property
    def loaded_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that made the ids."""
        return None

    @property
    def keeps_short_rows(self) -> bool:
        return False

    @property
    def full_size(self) -> int | None:
        """The number of ids before any is reduced."""
        return self.loaded_tokenizer.size if self.loaded_tokenizer else None

    @property
    def steps(self) -> tuple[Processor, ...]:
        """The processors to run: the builder's own, then the user's."""
        return self.processors

    @property
    def stamp(self) -> str:
        """It changes when the input's content does."""
        return ""

    @property
    def file_format(self) -> Format:
        return FORMATS[self.format]

    @functools.cached_property
    def shape(self) -> WriterSpec:
        packed, steps = self.packed_schema, self.steps
        length = None if self.keeps_short_rows else self.row_length

        def first_table() -> pa.Table | None:
            return next((t for unit in self.units for t in self._after((), unit, Ledger())), None)

        context = Context(self.loaded_tokenizer, (), (), length)
        schema = pipeline.settle_columns(steps, packed, context, first_table)
        reducer = input_reducer(steps)
        id_limit = len(reducer.vocab) if reducer else self.full_size
        return WriterSpec(schema, self.row_length, id_limit)

    @property
    def splits(self) -> list[str]:
        """Those of the plan, where they can be known without making it."""
        return list(self.plan)

    @property
    def units(self) -> list[Unit]:
        return [unit for split in self.plan.values() for unit in split]

    @functools.cached_property
    def identity(self) -> Identity:
        recipe = self.fingerprinted(self.record)
        return Identity.of(recipe, self.stamp, self.doubts(), version_of(self.named_files))

    @functools.cached_property
    def named_files(self) -> list[FileSource]:
        """Those that the arguments of a user's script or processors name."""
        return files_named([self.script_values, *map(pipeline.arguments_of, self.steps)])

    @classmethod
    def fingerprinted(cls, record: Mapping[str, Any]) -> Any:
        """What the fingerprint is the hash of. `record` may be the provenance of any release."""
        return components_of(record, cls.declared())

    @property
    def stage_folders(self) -> list[Path]:
        """Those of earlier stages, which it needs and must not replace."""
        return []

    def correction_since(self, fingerprint: str) -> str | None:
        """If an earlier release gave this recipe that fingerprint, why its rows differ now."""
        return None

    @property
    def all_sources(self) -> list[Source]:
        return [*self.inputs, *self.other_inputs, *self.named_files]

    @functools.cached_property
    def places(self) -> str:
        """Unlike the stamp, it changes whenever a local file is written or copied."""
        return digest([source.local_version for source in self.all_sources])[:32]

    def input_checksum(self, unit: Unit) -> str | None:
        """A hash of all the input that decides the unit's rows, where that costs little."""
        return None

    def doubts(self) -> list[str]:
        """What could change without changing the identity."""
        of_sources = [
            source.uncacheable_reason for source in self.inputs if source.uncacheable_reason
        ]
        return pipeline.uncacheable_reasons(self.steps) + of_sources[:1]

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """What decides the rows, as the provenance holds it."""
        recipe = json.loads(json.dumps(self.recorded() | self.further_options()))
        recipe["processors"] = list(map(pipeline.describe, self.steps))
        record = {"builder": self.BUILDER, "script": self.script, "recipe": recipe}
        if self.inputs.splits:
            record["tokenizer"] = self.loaded_tokenizer and self.loaded_tokenizer.describe()
            record |= {"hub": self.inputs.hub, "sources": self.inputs.describe()}
        return record | self.further_record() | ({"about": self.about} if self.about else {})

    def further_options(self) -> dict[str, Any]:
        return {}

    def further_record(self) -> dict[str, Any]:
        return {}

    def stand_ins(self) -> dict[str, Any]:
        """Keywords that the record cannot give, by names that hold on any machine."""
        return {"tokenizer": self.loaded_tokenizer.name} if self.loaded_tokenizer else {}

    def locations(self) -> dict[str, Any]:
        """The keywords that say where its files lie, with a `Path` or a `Source` for each."""
        return {name: Path(v) for name, option, v in self.script_options if option.holds == "paths"}

    def folder_files(self) -> dict[str, bytes]:
        """What the folder holds beside the rows, by path."""
        files = self.loaded_tokenizer.folder_files() if self.loaded_tokenizer else {}
        return files | {path: d for step in self.steps for path, d in step.folder_files().items()}

    def processed_columns(self) -> list[str]:
        """The columns that the user's processors add or change."""
        schema, names = self.packed_schema, set[str]()
        for step in self.steps:
            if any(step is processor for processor in self.processors):
                names |= column_types(step, schema).keys()
            schema = changed_schema(step, schema)
        return sorted(names)

    @property
    def runs_on(self) -> Engine:
        return self.planning_engine or Engine(workers=1)

    def on(self, engine: Engine, fills_cache: bool = False, shares_plan: bool = False) -> Self:
        """The same recipe, for a run in which `engine` does the work that planning needs."""
        other = copy.copy(self)
        other.set("planning_engine", engine)
        other.set("fills_cache", fills_cache)
        other.set("shares_plan", shares_plan)
        return other

    def tokenize(self, engine: Engine) -> None:
        """Fill the token cache, or one rank's share of it."""
        raise TokpackError(f"{self.BUILDER} uses no token cache. Build it directly.")

    def for_workers(self) -> Self:
        """A copy to send to other processes, which need only their own units."""
        other = copy.copy(self)
        vars(other).pop("plan", None)
        return other

    def warm_up(self) -> None:
        """Load what every worker needs, before they are forked."""
        _ = self.plan, self.shape

    def rows(self, unit: Unit, ledger: Ledger, as_packed: bool = False) -> Iterator[pa.Table]:
        """`as_packed` spares a format of documents, which has no processors, many small tables."""
        _ = self.shape  # It settles the columns of plain functions.
        tables = self.pack(unit, ledger) if as_packed else self._after(self.steps, unit, ledger)
        for table in filter(len, tables):
            ledger.rows += len(table)
            ledger.row_tokens += pc.sum(pc.list_value_length(table["input_ids"])).as_py()
            yield table
        ledger.check_balance(f"unit {unit.index} of {unit.split}")

    def check_written(self, unit: Any, folder: Folder, path: str) -> None:
        """Raise if the unit's file must not count as finished."""

    def review(self, split: str, ledger: Ledger) -> None:
        """Warn of a finished split's losses, or refuse them."""
        self.inputs.name_lines(ledger)
        ledger.report(f"The {split} split")
        pipeline.warn_of_counts(self.steps, f"The {split} split", ledger.counts)

    def _after(self, steps: Sequence[Processor], unit: Unit, ledger: Ledger) -> Iterator[pa.Table]:
        tables = regroup(self.pack(unit, ledger), max(1, _TABLE_TOKENS // self.row_length))
        return pipeline.process(steps, tables, unit, ledger)
