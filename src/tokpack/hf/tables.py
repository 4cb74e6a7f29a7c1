"""A builder of Arrow tables, on the private names of `datasets` from 3.6 to the newest."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import ReadInstruction

from tokpack.core.errors import TokpackError, first_line
from tokpack.engines.local import exit_if_rerunning_script
from tokpack.identity.fingerprint import import_private, require_private
from tokpack.storage.threads import write_behind

ArrowWriter = import_private("arrow_writer", "ArrowWriter")
ParquetWriter = import_private("arrow_writer", "ParquetWriter")
filenames_for_dataset_split = import_private("naming", "filenames_for_dataset_split")

_TABLES_IN_FLIGHT = 8
# The methods that it and its subclasses call or override.
_STOCK_METHODS = (
    *("_as_dataset", "_build_cache_dir", "_download_and_prepare", "_generate_tables"),
    *("_get_examples_iterable_for_split", "_info", "_prepare_split", "_split_generators"),
    "_as_streaming_dataset_single",
)


class TableBuilder(datasets.ArrowBasedBuilder, datasets.GeneratorBasedBuilder):
    """A `GeneratorBasedBuilder` whose rows reach `datasets` as Arrow tables, 15 times as fast.

    A subclass fills its cache itself, in `_prepare_split`, with `write_shard` and `gather_shards`.
    The stock way hides errors, waits forever for a killed worker and returns no ledger.
    """

    def __init__(self, **arguments: Any) -> None:
        require_private(datasets.ArrowBasedBuilder, *_STOCK_METHODS)
        super().__init__(**arguments)
        require_private(self, "_cache_dir", "_fs", "_output_dir")

    def __init_subclass__(cls) -> None:
        if "_generate_examples" in vars(cls):
            raise TokpackError(
                f"{cls.__name__} overrides _generate_examples, which a tokpack builder does not "
                "call. Override documents(self, path) and yield the documents instead."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The stock method imports the builder's script, which another machine does not have.
        self.__dict__ = state

    def move_cache(self, key: str) -> None:
        self.hash = key
        self._cache_dir = self._output_dir = self._build_cache_dir()
        is_built = Path(self._cache_dir, datasets.config.DATASET_INFO_FILENAME).exists()
        if is_built:
            self.info = datasets.DatasetInfo.from_directory(self._cache_dir)
        else:
            self.info.features, self.info.splits = self._info().features, None

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        reuses = kwargs.get("download_mode") in (
            None,
            datasets.DownloadMode.REUSE_DATASET_IF_EXISTS,
        )
        if not (reuses and self._fs.exists(self.cache_dir)):
            exit_if_rerunning_script()  # The stock method starts by locking the cache.
        super().download_and_prepare(*args, **kwargs)

    def _download_and_prepare(self, dl_manager: Any, verification_mode: Any, **kwargs: Any) -> None:
        datasets.DatasetBuilder._download_and_prepare(self, dl_manager, verification_mode, **kwargs)

    def _generate_examples(self, **gen_kwargs: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        for key, table in self._generate_tables(**gen_kwargs):
            for index, row in enumerate(table.to_pylist()):
                yield f"{key}_{index}", row

    def _as_dataset(self, split: Any = "train", in_memory: bool = False) -> datasets.Dataset:
        sizes = {name: info.num_examples for name, info in self.info.splits.items()}
        try:
            is_parsed = isinstance(split, ReadInstruction)
            slices = (split if is_parsed else ReadInstruction.from_spec(str(split))).to_absolute(
                sizes
            )
        except ValueError as error:
            raise TokpackError(f"Cannot select {str(split)!r}: {first_line(error)}.") from None
        if any(chosen.to > chosen.from_ for chosen in slices):
            return super()._as_dataset(split=split, in_memory=in_memory)
        # `datasets` raises where it finds no file to read.
        empty = self.info.features.arrow_schema.empty_table()
        return datasets.Dataset(empty, info=self.info, split=split)

    def write_shard(
        self, name: str, tables: Iterable[pa.Table], file_format: str
    ) -> tuple[int, int]:
        """Write tables into the cache under a working name. Return their rows and bytes."""
        writer_class = {"arrow": ArrowWriter, "parquet": ParquetWriter}[file_format]
        path = posixpath.join(self._output_dir, name)
        # Arrow writes to its own kind of file without the interpreter's lock, so one table is
        # written while the next is made.
        with (
            self._fs.open(path, "wb") if "://" in path else pa.OSFile(path, "wb") as file,
            writer_class(features=self.info.features, stream=file) as writer,
        ):
            write_behind(writer.write_table, tables, _TABLES_IN_FLIGHT)
            return writer.finalize(close_stream=False)

    def gather_shards(
        self,
        split: datasets.SplitGenerator,
        shards: Mapping[str, tuple[int, int]],
        file_format: str,
    ) -> None:
        """Give written shards, in order, the names under which `datasets` looks for a split."""
        info, filled = split.split_info, {name: rows for name, (rows, _) in shards.items() if rows}
        info.num_examples = sum(filled.values())
        info.num_bytes = sum(size for _, size in shards.values())
        info.shard_lengths = list(filled.values()) if len(filled) > 1 else None
        paths = filenames_for_dataset_split(
            self._output_dir, self.dataset_name, split.name, file_format, info.shard_lengths
        )
        targets = dict(zip(filled, paths, strict=False))
        for name in shards:
            path = posixpath.join(self._output_dir, name)
            if name in targets:
                self._fs.mv(path, targets[name])
            else:
                self._fs.rm(path)
