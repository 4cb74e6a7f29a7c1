"""Rows that already exist, as a recipe that changes nothing."""

import functools
import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core import limits
from tokpack.core.errors import TokpackError, listing, named
from tokpack.core.ledger import Ledger
from tokpack.core.options import option
from tokpack.core.ragged import holds_integer_lists, same_rows
from tokpack.engines.unit import RowRange
from tokpack.formats.parquet import ShardFile
from tokpack.identity.hashing import digest
from tokpack.recipes.recipe import Recipe, about_in
from tokpack.sources.inputs import Sources, check_split_name, dataset_splits
from tokpack.sources.tables import DatasetSource
from tokpack.storage.folder import Folder
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer

if TYPE_CHECKING:
    from datasets import Dataset


class Export(Recipe):
    BUILDER = "export"
    IS_BUILDER = False

    cache: Any = option(
        None, "A save_to_disk folder or a dataset that holds the rows.", cli="none", recorded=False
    )
    tokenizer: Any = option(
        None, "The tokenizer that made the rows, to store with them.", cli="text", recorded=False
    )
    unit_bytes: int = option(
        256 * limits.MIB, "Bytes of the cache that go into one shard.", minimum=1
    )
    # As plain fields, these two are no options of an export.
    format: Any = "parquet"
    processors: Any = ()

    @functools.cached_property
    def datasets(self) -> dict[str, "Dataset"]:
        if isinstance(self.cache, Mapping):
            splits = {str(name): _only_split(name, rows) for name, rows in self.cache.items()}
        else:
            splits = dataset_splits(self.cache, own_name=True)
        for name in splits:
            check_split_name(name)
        return splits

    @functools.cached_property
    def packed_schema(self) -> pa.Schema:
        filled = [rows for rows in self.datasets.values() if len(rows)]
        if not filled:
            raise TokpackError("The cache has no rows to export.")
        schema, *others = (rows.data.schema.remove_metadata() for rows in filled)
        if any(other != schema for other in others):
            raise TokpackError("The cache's splits differ in their columns. Cast them alike first.")
        if "input_ids" not in schema.names or not holds_integer_lists(
            schema.field("input_ids").type
        ):
            raise TokpackError(
                "The cache has no column input_ids of integer lists. It has "
                f"{listing(schema.names)}. To tokenize text, build with {named('dataset')}."
            )
        for field in schema:
            if isinstance(field.type, pa.ExtensionType):
                raise TokpackError(
                    f"The column {field.name!r} is not plain Arrow. Cast or remove it."
                )
        return schema

    @functools.cached_property
    def plan(self) -> dict[str, list[RowRange]]:
        plan = {}
        for split, (source,) in self.inputs.splits.items():
            rows = len(self.datasets[split])
            count = min(rows, -(-source.size // self.unit_bytes))
            edges = pairwise(rows * number // max(count, 1) for number in range(count + 1))
            plan[split] = [
                RowRange(split, index, source.size // count, start, stop)
                for index, (start, stop) in enumerate(edges)
            ]
        return plan

    @functools.cached_property
    def inputs(self) -> Sources:
        return Sources({name: [DatasetSource(rows, name)] for name, rows in self.datasets.items()})

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer | None:
        return None if self.tokenizer is None else load_tokenizer(self.tokenizer)

    @property
    def stamp(self) -> str:
        files = [Path(f["filename"]).stat() for s in self.datasets.values() for f in s.cache_files]
        return digest([[file.st_size, file.st_mtime_ns] for file in files])

    @functools.cached_property
    def row_length(self) -> int:
        sample = next(rows for rows in self._tables.values() if len(rows))[:1000]
        return max(1, len(pc.list_flatten(sample["input_ids"])) // len(sample))

    def pack(self, unit: RowRange, ledger: Ledger) -> Iterator[pa.Table]:
        stop, step = unit.stop, self.shape.group_rows
        for start in range(unit.start, stop, step):
            table = self._tables[unit.split][start : min(start + step, stop)]
            self._count(
                table, f"Rows {start:,} to {start + len(table) - 1:,} of {unit.split}", ledger
            )
            yield table.replace_schema_metadata()

    def check_written(self, unit: RowRange, folder: Folder, path: str) -> None:
        with folder.open(path) as written:
            file, rows, count = ShardFile(written), self._tables[unit.split], unit.stop - unit.start
            first, last = (file.group(group) for group in (0, file.num_row_groups - 1))
        for field, stored in zip(self.packed_schema, first.schema, strict=True):
            if field.type != stored.type:
                raise TokpackError(
                    f"Parquet stores the column {field.name!r} as {stored.type}, not {field.type}. "
                    "Cast it to that first."
                )
        if not (
            same_rows(first.slice(0, 1), rows[unit.start])
            and same_rows(last.slice(len(last) - 1), rows[unit.stop - 1])
            and file.metadata.num_rows == count
        ):
            raise TokpackError(
                f"Unit {unit.index} of {unit.split} does not read back as it is in the cache. "
                "Check the disk, and export again."
            )

    def further_record(self) -> dict[str, Any]:
        first = next(iter(self.datasets.values()))
        names = {k: f.names for k, f in first.features.items() if hasattr(f, "names")}
        return {"class_names": names} | (
            {"about": about} if (about := about_in(first.info)) else {}
        )

    @classmethod
    def fingerprinted(cls, record: Mapping[str, Any]) -> Any:
        """The first release hashed this list, and fingerprints never change."""
        full = super().fingerprinted(record)
        short = [full["builder"], full["options"], full.get("tokenizer"), full.get("sources", {})]
        return full if full["processors"] else short

    @functools.cached_property
    def _tables(self) -> dict[str, "Dataset"]:
        """A format changes a dataset's fingerprint, so `datasets` keeps the cache's own."""
        return {name: rows.with_format("arrow") for name, rows in self.datasets.items()}

    def _count(self, table: pa.Table, place: str, ledger: Ledger) -> None:
        """A row counts as a document, and only padding is told from text."""
        ids, limit = pc.list_flatten(table["input_ids"]), self.full_size or 2**31
        lowest, highest = pc.min_max(ids).as_py().values()
        if (
            table["input_ids"].null_count
            or ids.null_count
            or (len(ids) and not 0 <= lowest <= highest < limit)
        ):
            raise TokpackError(
                f"{place} hold null ids, or ids outside 0 to {limit - 1:,}. "
                "Fix the cache, or give the tokenizer that made it."
            )
        real, padding = len(ids), 0
        if "attention_mask" in table.column_names:
            is_real = pc.list_flatten(table["attention_mask"]).to_numpy() != 0
            real, padding = int(is_real.sum()), int((~is_real).sum())
        elif "seq_lengths" in table.column_names:
            real = pc.sum(pc.list_flatten(table["seq_lengths"]), min_count=0).as_py()
            padding = len(ids) - real
        ledger.documents += len(table)
        ledger.text_tokens += real
        ledger.pad_tokens += padding


def _only_split(name: str, cache: Any) -> "Dataset":
    rows, *others = (found := dataset_splits(cache)).values()
    if others:
        place = os.fspath(cache) if isinstance(cache, str | os.PathLike) else "that cache"
        raise TokpackError(
            f"The split {name!r} needs one set of rows, and {place} has {listing(found)}."
        )
    return rows
