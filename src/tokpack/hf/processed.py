"""Any builder of `datasets`, with processors that run on its rows while it generates them."""

import functools
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.errors import TokpackError
from tokpack.core.ledger import Ledger
from tokpack.datasets_internals import (
    ArrowExamplesIterable,
    ArrowWriter,
    CacheFiles,
    TableBuilder,
    move_cache,
)
from tokpack.engines.unit import RowRange, Unit
from tokpack.hf.examples import of_shards, shard_count
from tokpack.identity.fingerprint import Identity
from tokpack.processors import pipeline
from tokpack.processors.processor import Context, Processor, Tally
from tokpack.sources.named_files import files_named, local_version
from tokpack.storage.failures import failing

_BATCH_ROWS = 1000  # As under `.map`.


class ProcessedBuilder(TableBuilder):
    def __init__(
        self, plain: datasets.DatasetBuilder, steps: Sequence[Processor], cache_dir: Any
    ) -> None:
        self._plain, self._steps = plain, steps
        access = {"token": plain.token, "storage_options": plain.storage_options}
        super().__init__(
            cache_dir=cache_dir,
            dataset_name=plain.dataset_name,
            base_path=plain.base_path,
            **access,
        )
        self.config = plain.config
        self.info.config_name, self.info.version = plain.info.config_name, plain.info.version
        identity = Identity.of(
            list(map(pipeline.describe, steps)),
            plain.cache_dir,
            pipeline.uncacheable_reasons(steps),
        )
        files = files_named(list(map(pipeline.arguments_of, steps)))
        move_cache(self, identity.key, local_version(files))

    def _info(self) -> datasets.DatasetInfo:
        info = self._plain.info.copy()
        info.features = info.splits = None  # They are known once the input is there.
        return info

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        plain = self._plain
        plain.dl_manager = dl_manager
        # The first table is made from gen_kwargs of its own, as those may serve for one pass only.
        splits = plain._split_generators(dl_manager)

        @functools.cache
        def first_table() -> pa.Table | None:
            again = plain._split_generators(dl_manager)
            return next((t for split in again for t in self._plain_tables(split.gen_kwargs)), None)

        if plain.info.features is None:
            if (sample := first_table()) is None:
                raise TokpackError(
                    f"{type(plain).__name__} gives no rows, and no features in _info()."
                )
            plain.info.features = datasets.Features.from_arrow_schema(sample.schema)
        before = plain.info.features
        # No one length is promised, so a processor that needs one checks the rows as they come.
        schema = pipeline.schema_after(
            self._steps, before.arrow_schema, Context(None, (), (), 0), first_table
        )
        kept = {f.name: before[f.name] for f in before.arrow_schema if schema.field(f.name) == f}
        self.info.features = datasets.Features(datasets.Features.from_arrow_schema(schema) | kept)
        return splits

    def _generate_examples(self, **gen_kwargs: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        for key, table in self._keyed_tables("the rows", **gen_kwargs):
            yield from ((f"{key}_{index}", row) for index, row in enumerate(table.to_pylist()))

    def _stream_split(self, split: datasets.SplitGenerator) -> Any:
        return ArrowExamplesIterable(
            functools.partial(self._keyed_tables, split.name), split.gen_kwargs
        )

    def _store_split(self, split: datasets.SplitGenerator, files: CacheFiles, workers: int) -> None:
        name, shards = split.name, shard_count(split.gen_kwargs)
        count = min(workers, shards)
        edges = pairwise(shards * number // count for number in range(count + 1))
        units = [RowRange(name, index, b - a, a, b) for index, (a, b) in enumerate(edges)]

        def tables(unit: RowRange, ledger: Ledger) -> Iterator[pa.Table]:
            own = of_shards(split.gen_kwargs, range(unit.start, unit.stop))
            return self._tables(own, unit, ledger)

        total = files.store(split, units, tables, count)
        pipeline.warn_of_counts(self._steps, f"The {name} split", total.counts)

    def _keyed_tables(self, split: str, /, **gen_kwargs: Any) -> Iterator[tuple[int, pa.Table]]:
        ledger, tallies = Ledger(), [Tally() for _ in self._steps]
        for number, table in enumerate(self._tables(gen_kwargs, Unit(split, 0, 0), ledger)):
            for step, tally in zip(self._steps, tallies, strict=True):
                tally.add(step, ledger.counts)
            ledger.counts.clear()
            yield number, table

    def _tables(self, gen_kwargs: Any, unit: Unit, ledger: Ledger) -> Iterator[pa.Table]:
        schema = self.info.features.arrow_schema
        for table in pipeline.process(self._steps, self._plain_tables(gen_kwargs), unit, ledger):
            if "input_ids" in table.column_names:
                ledger.row_tokens += len(pc.list_flatten(table["input_ids"]))
            yield table.cast(schema)

    def _plain_tables(self, gen_kwargs: Any) -> Iterator[pa.Table]:
        """The plain builder's rows, as `datasets` would store them."""
        plain, features = self._plain, self._plain.info.features
        gives_tables = isinstance(plain, datasets.ArrowBasedBuilder)
        generate = plain._generate_tables if gives_tables else plain._generate_examples

        def generated() -> Iterator[Any]:
            with failing(f"Cannot read the input of {type(plain).__name__}"):
                yield from (item for _, item in generate(**gen_kwargs))

        items = generated()
        for first in items:
            sink = pa.BufferOutputStream()
            with ArrowWriter(features=features, stream=sink) as writer:
                if gives_tables:
                    writer.write_table(first)
                else:
                    for example in chain([first], islice(items, _BATCH_ROWS - 1)):
                        writer.write(features.encode_example(example) if features else example)
                writer.finalize(close_stream=False)
            table = pa.ipc.open_stream(sink.getvalue()).read_all().combine_chunks()
            yield from (table.slice(row, _BATCH_ROWS) for row in range(0, len(table), _BATCH_ROWS))
