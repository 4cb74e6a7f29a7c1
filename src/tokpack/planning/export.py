"""Rows that already exist, which `export` writes to a folder unchanged."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.errors import TokpackError, listing, named
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import holds_integer_lists, same_rows
from tokpack.engines.engine import Engine
from tokpack.engines.unit import RowRange
from tokpack.formats.format import WriterSpec
from tokpack.formats.parquet import ShardFile
from tokpack.planning.content import Content, OnRows, Sharing, UnitReader, Units
from tokpack.planning.resolved import Resolved
from tokpack.recipes.export import Export
from tokpack.recipes.recipe import about_in
from tokpack.sources.inputs import Sources, check_split_name, dataset_splits
from tokpack.sources.tables import DatasetSource
from tokpack.storage.folder import Folder
from tokpack.tokenizing.loading import load_tokenizer

if TYPE_CHECKING:
    from datasets import Dataset


def resolve_export(recipe: Export) -> Resolved:
    if isinstance(recipe.cache, Mapping):
        splits = {str(name): _only_split(name, rows) for name, rows in recipe.cache.items()}
    else:
        splits = dataset_splits(recipe.cache, own_name=True)
    for name in splits:
        check_split_name(name)
    schema = _schema_of(splits)
    # A format changes a dataset's fingerprint, so the sources are the cache's own splits.
    formatted = {name: rows.with_format("arrow") for name, rows in splits.items()}
    sample = next(rows for rows in formatted.values() if len(rows))[:1000]
    tokenizer = None if recipe.tokenizer is None else load_tokenizer(recipe.tokenizer)
    files = [Path(file["filename"]).stat() for rows in splits.values() for file in rows.cache_files]
    first = next(iter(splits.values()))
    record = {"class_names": {k: f.names for k, f in first.features.items() if hasattr(f, "names")}}
    content = _ExistingRows(
        schema=schema,
        row_length=max(1, len(pc.list_flatten(sample["input_ids"])) // len(sample)),
        splits=list(splits),
        sources=Sources({name: [DatasetSource(rows, name)] for name, rows in splits.items()}),
        input_version=digest([[file.st_size, file.st_mtime_ns] for file in files]),
        tokenizer=tokenizer,
        vocab_size=tokenizer.size if tokenizer else None,
        record=record | ({"about": about} if (about := about_in(first.info)) else {}),
        datasets=formatted,
        unit_bytes=recipe.unit_bytes,
    )
    return Resolved.of(recipe, content)


@dataclass(frozen=True, kw_only=True)
class _ExistingRows(Content, UnitReader):
    datasets: dict[str, "Dataset"]
    unit_bytes: int

    def divide(self, engine: Engine, sharing: Sharing) -> tuple[Units, UnitReader]:
        units = {}
        for split, (source,) in self.sources.splits.items():
            rows = len(self.datasets[split])
            count = min(rows, -(-source.size // self.unit_bytes))
            edges = pairwise(rows * number // max(count, 1) for number in range(count + 1))
            units[split] = [
                RowRange(split, index, source.size // count, start, stop)
                for index, (start, stop) in enumerate(edges)
            ]
        return units, self

    def tables(self, unit: RowRange, ledger: Ledger, on_rows: OnRows = None) -> Iterator[pa.Table]:
        stop, step = unit.stop, WriterSpec(self.schema, self.row_length, None).group_rows
        for start in range(unit.start, stop, step):
            table = self.datasets[unit.split][start : min(start + step, stop)]
            self._count(
                table, f"Rows {start:,} to {start + len(table) - 1:,} of {unit.split}", ledger
            )
            yield table.replace_schema_metadata()

    def check_written(self, unit: RowRange, folder: Folder, path: str) -> None:
        with folder.open(path) as written:
            file, rows, count = (
                ShardFile(written),
                self.datasets[unit.split],
                unit.stop - unit.start,
            )
            first, last = (file.group(group) for group in (0, file.num_row_groups - 1))
        for field, stored in zip(self.schema, first.schema, strict=True):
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

    def _count(self, table: pa.Table, label: str, ledger: Ledger) -> None:
        """Count each row as a document, and tell only padding from text."""
        ids, limit = pc.list_flatten(table["input_ids"]), self.vocab_size or 2**31
        lowest, highest = pc.min_max(ids).as_py().values()
        if (
            table["input_ids"].null_count
            or ids.null_count
            or (len(ids) and not 0 <= lowest <= highest < limit)
        ):
            raise TokpackError(
                f"{label} hold null ids, or ids outside 0 to {limit - 1:,}. "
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


def _schema_of(splits: Mapping[str, "Dataset"]) -> pa.Schema:
    filled = [rows for rows in splits.values() if len(rows)]
    if not filled:
        raise TokpackError("The cache has no rows to export.")
    schema, *others = (rows.data.schema.remove_metadata() for rows in filled)
    if any(other != schema for other in others):
        raise TokpackError("The cache's splits differ in their columns. Cast them alike first.")
    if "input_ids" not in schema.names or not holds_integer_lists(schema.field("input_ids").type):
        raise TokpackError(
            "The cache has no column input_ids of integer lists. It has "
            f"{listing(schema.names)}. To tokenize text, build with {named('dataset')}."
        )
    for field in schema:
        if isinstance(field.type, pa.ExtensionType):
            raise TokpackError(f"The column {field.name!r} is not plain Arrow. Cast or remove it.")
    return schema


def _only_split(name: str, cache: Any) -> "Dataset":
    rows, *others = (found := dataset_splits(cache)).values()
    if others:
        label = os.fspath(cache) if isinstance(cache, str | os.PathLike) else "that cache"
        raise TokpackError(
            f"The split {name!r} needs one set of rows, and {label} has {listing(found)}."
        )
    return rows
