"""All use of the private names of `datasets`, behind names of our own.

`datasets` may rename any of them, and an override would then silently not be called. So each is
looked for when this module is imported, and a missing one is an error that names it. The hooks of a
loading script, such as `_generate_examples`, are documented, and are used elsewhere too.
"""

import copy
import functools
import importlib
import posixpath
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import datasets
import pyarrow as pa
from datasets import ReadInstruction
from huggingface_hub import cached_assets_path

from tokpack.core.errors import TokpackError, first_line
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.engines.local import exit_if_rerunning_script
from tokpack.engines.unit import Unit
from tokpack.storage.failures import failing
from tokpack.storage.threads import write_behind

UNRESOLVED = "unresolved"  # Stands for the key of a builder's cache until `move_cache`.
Tables = Callable[[Any, Ledger], Iterable[pa.Table]]  # Gives a unit's rows, and counts them.
_TABLES_IN_FLIGHT = 8
# The steps of a stream that give the same examples shard by shard as in one pass. `take`, `skip`,
# `shuffle` and `interleave_datasets` do not, so a stream with any other step is read as one shard.
_BY_SHARD = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable"),
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable"),
    "SelectColumnsIterable",
}


def _private(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise TokpackError(
            f"datasets {datasets.__version__} has no {name}, which tokpack needs. This tokpack works "
            "with datasets 3.6 to 5.2. Upgrade tokpack, or run `pip install 'datasets>=3.6,<5.3'`."
        )
    return getattr(owner, name)


def _require(owner: object, *names: str) -> None:
    for name in names:
        _private(owner, name)


def _imported(module: str, name: str) -> Any:
    found = None
    with suppress(ImportError):
        found = importlib.import_module(f"datasets.{module}")
    return _private(found, name)


ArrowWriter = _imported("arrow_writer", "ArrowWriter")
_ParquetWriter = _imported("arrow_writer", "ParquetWriter")
_filenames_for_split = _imported("naming", "filenames_for_dataset_split")
_LazyBatch = _imported("formatting.formatting", "LazyBatch")
ArrowExamplesIterable: Any = _imported("iterable_dataset", "ArrowExamplesIterable")
_require(
    datasets.GeneratorBasedBuilder,
    *("_as_dataset", "_build_cache_dir", "_download_and_prepare"),
    *("_get_examples_iterable_for_split", "_prepare_split"),
)
_require(
    ArrowExamplesIterable,
    *("_init_state_dict", "_iter_arrow", "load_state_dict"),
    *("shard_data_sources", "shuffle_data_sources"),
)


def fingerprint_of(dataset: datasets.Dataset) -> str:
    return str(_private(dataset, "_fingerprint"))


def untouched_table(batch: Any) -> pa.Table | None:
    """The table behind a batch of `.map`, if no function has read or set any of its columns."""
    is_untouched = isinstance(batch, _LazyBatch) and _private(batch, "keys_to_format") == set(batch)
    return _private(batch, "pa_table") if is_untouched else None


def unpatched(value: Any) -> Any:
    """The module that a proxy stands for. `datasets` puts those for `os` and others into a script."""
    return getattr(value, "_original_module", value)


class StreamSteps:
    """The iterables behind an `IterableDataset`, from the last one back to its source."""

    def __init__(self, stream: datasets.IterableDataset) -> None:
        self._stream, self._node_split = stream, _private(stream, "_distributed")
        self._steps = list(_steps_from(_private(stream, "_ex_iterable")))
        self.start_from_arrow = bool(self._steps[-1].iter_arrow)
        # Indices and batches run on across the edges of shards.
        spans_shards = any(self._values("with_indices", "batched", "drop_last_batch"))
        is_whole = spans_shards or self._node_split or stream.epoch
        self.go_by_shard = not is_whole and {type(s).__name__ for s in self._steps} <= _BY_SHARD

    def settings(self) -> list[Any]:
        """All that defines the stream, but not where its last pass stopped."""
        steps = [
            {name: v for name, v in vars(step).items() if name != "_state_dict" and not _inner(v)}
            for step in self._steps
        ]
        kinds = [type(step) for step in self._steps]
        return [kinds, steps, self._stream.features, self._node_split, self._stream.epoch]

    def arguments(self) -> list[Any]:
        return self._values("kwargs", "fn_kwargs")

    def functions(self) -> list[Any]:
        """The functions of `from_generator`, `map` and `filter`."""
        builders = [getattr(f, "__self__", None) for f in self._values("generate_examples_fn")]
        generators = [getattr(getattr(b, "config", None), "generator", None) for b in builders]
        return [*generators, *self._values("function")]

    def _values(self, *names: str) -> list[Any]:
        return [getattr(step, name, None) for step in self._steps for name in names]


def _steps_from(step: Any) -> Iterator[Any]:
    yield step
    for value in vars(step).values():
        for inner in _inner(value):
            yield from _steps_from(inner)


def _inner(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if hasattr(item, "shard_data_sources")]


def downloads_folder(builder: datasets.DatasetBuilder) -> str:
    return _private(builder, "_cache_downloaded_dir")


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


def move_cache(builder: datasets.DatasetBuilder, *key: Any) -> None:
    """Give a builder the cache of a key, which `datasets` would want before the builder is made."""
    _require(builder, "_build_cache_dir", "_cache_dir", "_output_dir")
    # One version of `datasets` cannot read the cache of a later one.
    builder.hash = digest([*key, datasets.__version__.split(".")[:2]])[:32]
    builder._cache_dir = builder._output_dir = builder._build_cache_dir()
    if Path(builder._cache_dir, datasets.config.DATASET_INFO_FILENAME).exists():
        builder.info = datasets.DatasetInfo.from_directory(builder._cache_dir)


class TableBuilder(datasets.GeneratorBasedBuilder):
    """A `GeneratorBasedBuilder` whose rows reach `datasets` as Arrow tables, 15 times as fast.

    A subclass streams a split in `_stream_split`, and fills its cache itself in `_store_split`. The
    stock way to fill it hides errors, waits forever for a killed worker and returns no ledger.
    """

    def __init__(self, **arguments: Any) -> None:
        with as_if_in_a_file(type(self)):
            super().__init__(hash=UNRESOLVED, **arguments)
        _require(self, "_fs")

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

    @abstractmethod
    def _stream_split(self, split: datasets.SplitGenerator) -> Any: ...

    @abstractmethod
    def _store_split(
        self, split: datasets.SplitGenerator, files: "CacheFiles", workers: int
    ) -> None: ...

    def _for_splits(self, workers: int) -> Self:
        """The builder whose `_split_generators` names the splits that are stored."""
        return self

    def _download_and_prepare(self, dl_manager: Any, verification_mode: Any, **kwargs: Any) -> None:
        self.info.splits = None  # Those of a cache that is being replaced would have to match.
        own = self._for_splits(kwargs.get("num_proc") or 1)
        datasets.DatasetBuilder._download_and_prepare(own, dl_manager, verification_mode, **kwargs)

    def _prepare_split(
        self, split_generator: Any, file_format: str = "arrow", num_proc: Any = None, **_: Any
    ) -> None:
        where = self._fs, self._output_dir, self.dataset_name
        files = CacheFiles(*where, file_format, self.info.features)
        self._store_split(split_generator, files, num_proc or 1)

    def _get_examples_iterable_for_split(self, split: datasets.SplitGenerator) -> Any:
        return self._stream_split(split)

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


@dataclass(frozen=True)
class CacheFiles:
    """Writes the shards of a builder's cache. Unlike the builder, it is small enough for a worker."""

    filesystem: Any
    folder: str
    dataset_name: str
    file_format: str
    features: datasets.Features

    def store(
        self, split: datasets.SplitGenerator, units: Sequence[Unit], tables: Tables, workers: int
    ) -> Ledger:
        """Write a shard for each unit, and return the sum of the units' ledgers."""
        work, title = functools.partial(self._write, tables), f"Generating {split.name}"
        with Engine(workers=workers).run(work, units, title, lambda _, r: r[2].row_tokens) as done:
            written = dict(done)
        self._gather(split, {unit: written[unit][:2] for unit in units})
        return Ledger.total(written[unit][2] for unit in units)

    def _write(self, tables: Tables, unit: Unit) -> tuple[int, int, Ledger]:
        """Write a unit under a working name, and return its rows, its bytes and its ledger."""
        writer_class = {"arrow": ArrowWriter, "parquet": _ParquetWriter}[self.file_format]
        path, ledger = self._working_path(unit), Ledger()
        # Arrow writes to its own kind of file without the interpreter's lock, so one table is
        # written while the next is made.
        with (
            failing("Cannot write the datasets cache", "Fix that, or set cache_dir."),
            self.filesystem.open(path, "wb") if "://" in path else pa.OSFile(path, "wb") as file,
            writer_class(features=self.features, stream=file) as writer,
        ):
            write_behind(writer.write_table, tables(unit, ledger), _TABLES_IN_FLIGHT)
            rows, size = writer.finalize(close_stream=False)
        return rows, size, ledger

    def _gather(
        self, split: datasets.SplitGenerator, shards: Mapping[Any, tuple[int, int]]
    ) -> None:
        """Give written shards, in order, the names under which `datasets` looks for a split."""
        info, filled = split.split_info, {unit: rows for unit, (rows, _) in shards.items() if rows}
        info.num_examples = sum(filled.values())
        info.num_bytes = sum(size for _, size in shards.values())
        info.shard_lengths = list(filled.values()) if len(filled) > 1 else None
        paths = _filenames_for_split(
            self.folder, self.dataset_name, split.name, self.file_format, info.shard_lengths
        )
        targets = dict(zip(filled, paths, strict=False))
        for unit in shards:
            if unit in targets:
                self.filesystem.mv(self._working_path(unit), targets[unit])
            else:
                self.filesystem.rm(self._working_path(unit))

    def _working_path(self, unit: Unit) -> str:
        return posixpath.join(self.folder, f"{unit.split}-{unit.index}.partial")


class ResumableTables(ArrowExamplesIterable):
    """The tables of a stream, with hooks around the position that a checkpoint holds."""

    def __init__(self, tables: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        super().__init__(tables, kwargs)
        _require(self, "_state_dict", "kwargs")

    @property
    def position(self) -> dict[str, Any] | None:
        """Its part of a checkpoint, with `shard_idx` and `shard_example_idx`, once a pass has begun."""
        return self._state_dict

    @abstractmethod
    def begin_pass(self) -> dict[str, Any]:
        """Return the further keys of `position`. A checkpoint may hold no others."""

    @abstractmethod
    def before_tables(self) -> None:
        """Check or move `position`, over which any checkpoint has been laid by now."""

    def with_shards_of(self, stock: Any) -> Self:
        other = copy.copy(self)
        other.kwargs, other._state_dict = stock.kwargs, None
        return other

    def _init_state_dict(self) -> dict[str, Any]:
        super()._init_state_dict().update(self.begin_pass())
        return self._state_dict

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        self.before_tables()
        yield from super()._iter_arrow()


class OpenStream(datasets.IterableDataset):
    """A stream that lets a subclass reach its loaded checkpoint, its epoch and its iterables."""

    _starting_state_dict: Any

    @classmethod
    def _adopt(cls, rows: datasets.IterableDataset) -> Self:
        """Change the class of `rows` in place, since `datasets` makes only its own."""
        _require(rows, "_starting_state_dict", "_epoch", "_ex_iterable")
        rows.__class__ = cls
        return cast(Self, rows)

    @property
    def _checkpoint(self) -> Any:
        return self._starting_state_dict

    @property
    def _saves_too_far_on(self) -> bool:
        """Whether a step takes whole tables and gives rows, as older versions' `map` and `filter` do.

        A checkpoint then lies at the end of the table, past rows that were not yet given.
        """
        steps = _steps_from(self._ex_iterable)
        return any(
            type(inner := step.ex_iterable).__name__ == "FormattedExamplesIterable"
            and inner.ex_iterable.iter_arrow
            and type(inner.ex_iterable).__name__ != "RebatchedArrowExamplesIterable"
            for step in steps
            if type(step).__name__ in ("MappedExamplesIterable", "FilteredExamplesIterable")
        )

    def _drop_checkpoint(self) -> None:
        self._starting_state_dict = None

    def _restore_epoch(self, epoch: int) -> None:
        if isinstance(self._epoch, int):
            self.set_epoch(epoch)
        else:  # A DataLoader's workers share this tensor, and each `set_epoch` would add to it.
            self._epoch.fill_(epoch)

    def _with_first_step(self, **attributes: Any) -> Self:
        """A copy of the stream and of its chain of iterables, whose innermost gets these attributes."""
        other = copy.copy(self)  # The stock class's copy shares this one's attributes.
        other.__dict__ = vars(self) | {"_ex_iterable": (step := copy.copy(self._ex_iterable))}
        while hasattr(step, "ex_iterable"):
            step.ex_iterable = copy.copy(step.ex_iterable)
            step = step.ex_iterable
        vars(step).update(attributes)
        return other
