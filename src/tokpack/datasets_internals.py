"""A builder of Arrow tables, on the private names of `datasets` from 3.6 to the newest."""

import posixpath
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import datasets
import pyarrow as pa
from datasets import ReadInstruction
from huggingface_hub import cached_assets_path

from tokpack.core.errors import TokpackError, first_line
from tokpack.engines.local import exit_if_rerunning_script
from tokpack.engines.unit import Unit
from tokpack.identity.fingerprint import Identity, import_private, require_private
from tokpack.identity.hashing import digest
from tokpack.storage.failures import failing
from tokpack.storage.threads import write_behind

ArrowWriter = import_private("arrow_writer", "ArrowWriter")
ParquetWriter = import_private("arrow_writer", "ParquetWriter")
filenames_for_dataset_split = import_private("naming", "filenames_for_dataset_split")

UNRESOLVED = "unresolved"  # Stands for the key of a builder's cache until `move_cache`.
_TABLES_IN_FLIGHT = 8
# The methods that it and its subclasses call or override.
_STOCK_METHODS = (
    *("_as_dataset", "_build_cache_dir", "_download_and_prepare", "_generate_examples"),
    *("_get_examples_iterable_for_split", "_info", "_prepare_split", "_split_generators"),
    "_as_streaming_dataset_single",
)


@contextmanager
def as_if_in_a_file(builder: type) -> Iterator[None]:
    """`datasets` 3 reads the file of a builder's class while it makes one, and a notebook has none."""
    module = sys.modules[builder.__module__]
    if hasattr(module, "__file__"):
        yield
        return
    (empty := cached_assets_path("tokpack", "notebook", "class") / "empty.py").touch()
    module.__file__ = str(empty)
    try:
        yield
    finally:
        del module.__file__


def move_cache(builder: datasets.DatasetBuilder, key: str) -> None:
    """`datasets` wants the key before a builder is made, but it depends on the finished object."""
    require_private(builder, "_build_cache_dir", "_cache_dir", "_output_dir")
    builder.hash = key
    builder._cache_dir = builder._output_dir = builder._build_cache_dir()
    if Path(builder._cache_dir, datasets.config.DATASET_INFO_FILENAME).exists():
        builder.info = datasets.DatasetInfo.from_directory(builder._cache_dir)


def cache_key(identity: Identity, *others: Any) -> str:
    # One version of `datasets` cannot read the cache of a later one.
    return digest([identity.key, *others, datasets.__version__.split(".")[:2]])[:32]


class TableBuilder(datasets.GeneratorBasedBuilder):
    """A `GeneratorBasedBuilder` whose rows reach `datasets` as Arrow tables, 15 times as fast.

    A subclass fills its cache itself, in `_prepare_split`, with `write_shard` and `gather_shards`.
    The stock way hides errors, waits forever for a killed worker and returns no ledger.
    """

    def __init__(self, **arguments: Any) -> None:
        require_private(datasets.GeneratorBasedBuilder, *_STOCK_METHODS)
        with as_if_in_a_file(type(self)):
            super().__init__(hash=UNRESOLVED, **arguments)
        require_private(self, "_cache_downloaded_dir", "_fs")

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__ = dict(vars(self))
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The stock method prepares the script for streams, but another machine may not have that.
        with suppress(ImportError, OSError):
            super().__setstate__(state)

    @classmethod
    def get_all_exported_dataset_infos(cls) -> dict[str, Any]:
        """`datasets` 3 would take the splits' sizes from a card beside the script, which counts examples."""
        return {}

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        reuses = kwargs.get("download_mode") in (
            None,
            datasets.DownloadMode.REUSE_DATASET_IF_EXISTS,
        )
        if not (reuses and self._fs.exists(self.cache_dir)):
            exit_if_rerunning_script()  # The stock method starts by locking the cache.
        super().download_and_prepare(*args, **kwargs)

    def _download_and_prepare(self, dl_manager: Any, verification_mode: Any, **kwargs: Any) -> None:
        self.info.splits = None  # Those of a cache that is being replaced would have to match.
        datasets.DatasetBuilder._download_and_prepare(self, dl_manager, verification_mode, **kwargs)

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
        self, unit: Unit, tables: Iterable[pa.Table], file_format: str
    ) -> tuple[int, int]:
        """Write a unit's tables into the cache under a working name. Return their rows and bytes."""
        writer_class = {"arrow": ArrowWriter, "parquet": ParquetWriter}[file_format]
        path = self._working_path(unit)
        # Arrow writes to its own kind of file without the interpreter's lock, so one table is
        # written while the next is made.
        with (
            failing("Cannot write the datasets cache", "Fix that, or set cache_dir."),
            self._fs.open(path, "wb") if "://" in path else pa.OSFile(path, "wb") as file,
            writer_class(features=self.info.features, stream=file) as writer,
        ):
            write_behind(writer.write_table, tables, _TABLES_IN_FLIGHT)
            return writer.finalize(close_stream=False)

    def gather_shards(
        self,
        split: datasets.SplitGenerator,
        shards: Mapping[Any, tuple[int, int]],
        file_format: str,
    ) -> None:
        """Give written shards, in order, the names under which `datasets` looks for a split."""
        info, filled = split.split_info, {unit: rows for unit, (rows, _) in shards.items() if rows}
        info.num_examples = sum(filled.values())
        info.num_bytes = sum(size for _, size in shards.values())
        info.shard_lengths = list(filled.values()) if len(filled) > 1 else None
        paths = filenames_for_dataset_split(
            self._output_dir, self.dataset_name, split.name, file_format, info.shard_lengths
        )
        targets = dict(zip(filled, paths, strict=False))
        for unit in shards:
            if unit in targets:
                self._fs.mv(self._working_path(unit), targets[unit])
            else:
                self._fs.rm(self._working_path(unit))

    def _working_path(self, unit: Unit) -> str:
        return posixpath.join(self._output_dir, f"{unit.split}-{unit.index}.partial")
