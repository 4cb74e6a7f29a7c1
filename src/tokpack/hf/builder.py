"""A recipe as a `datasets` builder: its options, its cache, its stream and its ledger."""

import copy
import dataclasses
import functools
import inspect
import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import datasets
import pyarrow as pa

from tokpack.core.errors import TokpackError, suggestion, warn
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import regroup
from tokpack.datasets_internals import CacheFiles, TableBuilder, move_cache
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.hf.attributes import (
    HOOKS,
    STOCK_ARGUMENTS,
    attribute_options,
    check_config_name,
    config_fields,
    options_of,
    own_classes,
    own_hooks,
)
from tokpack.hf.checkpoints import MarkedShards, Stream
from tokpack.hf.downloads import Downloads
from tokpack.hf.examples import script_fields
from tokpack.hf.recipes import open_recipe
from tokpack.planning.plan import Plan, RowMaker, make_plan
from tokpack.planning.resolved import Resolved
from tokpack.planning.resolving import resolve
from tokpack.processors.pipeline import warn_of_counts
from tokpack.recipes.recipe import Recipe, about_in
from tokpack.sources.inputs import InputOptions
from tokpack.sources.whole_records import records_in
from tokpack.storage.urls import join_location

# Of the fields that `datasets` carries along with a dataset, only the version's description is free.
_LEDGERS_PREFIX = "Built with tokpack. Ledgers: "


def stored_ledgers(info: datasets.DatasetInfo) -> dict[str, Any]:
    text = (info.version and info.version.description) or ""
    return (
        json.loads(text.removeprefix(_LEDGERS_PREFIX)) if text.startswith(_LEDGERS_PREFIX) else {}
    )


class RowBuilder(TableBuilder):
    """A builder that packs the examples of a loading script's hooks into rows."""

    RECIPE: ClassVar[type[Recipe]]
    _resolved: Resolved | None = None
    _plan: Plan | None = None
    config: datasets.BuilderConfig
    info: datasets.DatasetInfo

    def __init_subclass__(cls) -> None:
        behind = cls.__mro__[cls.__mro__.index(RowBuilder) :]
        for hidden in (c for c in own_classes(cls) if c in behind and vars(c).keys() & set(HOOKS)):
            raise TokpackError(
                f"In the bases of {cls.__name__}, put {hidden.__name__} before the tokpack builder, "
                "whose methods would hide its own."
            )

    def __init__(self, **arguments: Any) -> None:
        self._configure(arguments)
        if self._is_only_options():
            self._resolve()

    @classmethod
    def unresolved(cls, **arguments: Any) -> Self:
        """A builder that has not looked for its input, for a caller that wants only its recipe."""
        if not cls._is_only_options():
            return cls(**arguments)
        made = cls.__new__(cls)
        made._configure(arguments)
        return made

    @classmethod
    def _is_only_options(cls) -> bool:
        """Whether the class has neither hooks, which may download, nor an `__init__` of its own."""
        return not own_hooks(cls) and cls.__init__ is RowBuilder.__init__

    def _configure(self, arguments: dict[str, Any]) -> None:
        set_earlier, cls, declared = set(vars(self)), type(self), self.RECIPE.declared()
        # `datasets.load_dataset` passes all of its own arguments, most of them as None.
        stock = {name: arguments.pop(name, None) for name in STOCK_ARGUMENTS}
        if stock["features"] is not None:
            raise TokpackError(
                "A builder's columns are fixed. Cast the result instead of features."
            )
        if own_hooks(cls) and "data_files" not in declared:
            raise TokpackError(f"{self.RECIPE.BUILDER} reads no documents. Extend PackedText.")
        of_config = {name: arguments[name] for name in config_fields(cls) if name in arguments}
        options = {name: v for name, v in of_config.items() if name in declared}
        # An option must not make `datasets` pass over the named configs for a new one.
        passed = {k: v for k, v in of_config.items() if not (cls.BUILDER_CONFIGS and k in options)}
        check_config_name(cls, stock["config_name"], bool(passed))
        kept = ("config_name", "cache_dir", "base_path", "token", "storage_options")
        super().__init__(dataset_name=self.RECIPE.BUILDER, **{k: stock[k] for k in kept}, **passed)
        self.config = copy.copy(self.config)  # The class holds it too.
        vars(self.config).update({k: v for k, v in options.items() if k not in passed})
        if stock["data_dir"] is not None:
            # It is the caller's, where `dl_manager` would take it from the script's folder.
            self.config.data_dir = join_location(Path.cwd(), os.path.expanduser(stock["data_dir"]))  # noqa: PTH111

        self._given_options = {k: v for k, v in arguments.items() if k not in of_config} | options
        for name in ("data_files", "token", "storage_options"):
            # A builder that reads nothing has no use for credentials, but files are a mistake.
            if stock[name] is not None and (name == "data_files" or name in declared):
                self._given_options[name] = stock[name]
        self._examples_info, self._input_options = self.info, InputOptions()
        self.info = self._rows_info(None)
        self._streamed: dict[str, tuple[set[int], Ledger]] = {}
        self._stock = {name: value for name, value in vars(self).items() if name not in set_earlier}

    def documents(self, path: str | None) -> Iterable[Any]:
        """Override this to read files in your own way. By default it gives a file's records.

        It is called for each of `data_files`, or once with None if there are none. It yields texts,
        lists of ids, conversations or whole records, the same ones every time.
        """
        return records_in(path, self._input_options)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        by_split = self.config.data_files or {}
        splits = [
            datasets.SplitGenerator(name, {"files": list(by_split[name])}) for name in by_split
        ]
        return splits or [datasets.SplitGenerator("train")]

    def _generate_examples(self, files: Any = (None,)) -> Iterator[tuple[int, Any]]:
        paths = [os.fspath(files)] if isinstance(files, str | os.PathLike) else files
        return enumerate(chain.from_iterable(map(self.documents, paths)))

    def make_recipe(self, streaming: bool = False, **preparing: Any) -> Recipe:
        """The recipe of the attributes as they are now. `preparing` is what `download_and_prepare` got."""
        options = options_of(self, self._given_options)
        fields: dict[str, Any] = {"about": about_in(self._examples_info)}
        if own_hooks(type(self)):
            fields |= script_fields(self, options, Downloads.of(self, **preparing), streaming)
        also_known = ["split", "streaming", "num_proc", "cache_dir", *config_fields(type(self))]
        try:
            return self.RECIPE.from_keywords(options, also_known, **fields)
        except TokpackError as error:
            key = next(iter(error._keys), None)
            if key in self._given_options or key not in attribute_options(self):
                raise
            raise TokpackError(
                f"{error}\nThat is from the attribute {key!r} of {type(self).__name__} or of its "
                "config. If it is not meant as this option, rename it."
            ) from None

    def _resolve(self, streaming: bool = False, **preparing: Any) -> Resolved:
        """Find what the recipe names, and point the builder at the cache of that."""
        if self._resolved and self._is_only_options():
            return self._resolved
        resolved = resolve(self.make_recipe(streaming, **preparing), open_recipe)
        self._resolved, self._plan = resolved, None
        schema = resolved.schema or self._planned().maker.spec.schema
        self.info = self._rows_info(datasets.Features.from_arrow_schema(schema))
        move_cache(self, resolved.identity.key, resolved.local_version, resolved.recipe.about)
        return resolved

    def _planned(self, workers: int = 1) -> Plan:
        """The plan, which is made only once no finished cache has been found."""
        assert self._resolved
        self._plan = self._plan or make_plan(self._resolved, Engine(workers=workers))
        return self._plan

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        stock = inspect.signature(datasets.DatasetBuilder.download_and_prepare)
        given = stock.bind(self, *args, **kwargs).arguments
        self._resolve(False, **{k: given.get(k) for k in ("download_config", "download_mode")})
        super().download_and_prepare(*args, **kwargs)

    def as_dataset(self, *args: Any, **kwargs: Any) -> Any:
        if not self._resolved:
            self._resolve()
        return super().as_dataset(*args, **kwargs)

    def as_streaming_dataset(self, split: Any = None, base_path: str | None = None) -> Any:
        resolved = self._resolve(streaming=True)
        units = self._planned().units
        for name in units:
            if not units[name] and split in (None, name):
                resolved.review(name, Ledger())
        try:
            rows = datasets.DatasetBuilder.as_streaming_dataset(
                self._for_splits(1), split, base_path
            )
        except ValueError:
            is_slice = "[" in str(split)
            hint = "Slice it with .take and .skip." if is_slice else suggestion(str(split), units)
            raise TokpackError(f"A stream has no split {str(split)!r}. {hint}") from None
        for stream in rows.values() if isinstance(rows, dict) else [rows]:
            Stream.of(stream)
        return rows

    def _for_splits(self, workers: int) -> Self:
        """A copy whose `_split_generators` describes the rows, since `datasets` stores what that names."""
        self._planned(workers)
        other = copy.copy(self)
        other._split_generators = self._row_splits  # type: ignore[method-assign]
        return other

    def _rows_info(self, features: Any) -> datasets.DatasetInfo:
        about = self._examples_info.copy()
        return dataclasses.replace(about, features=features, splits=None, supervised_keys=None)

    def _row_splits(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        # `datasets` hands out the items of a list in gen_kwargs as shards.
        return [
            datasets.SplitGenerator(name, {"split": name, "shards": list(range(len(units)))})
            for name, units in self._planned().units.items()
        ]

    def _stream_split(self, split: datasets.SplitGenerator) -> MarkedShards:
        digests = self._planned().resolved.identity.digests | {"split": str(split.name)}
        return MarkedShards(self._row_tables, split.gen_kwargs, digests)

    def _row_tables(self, split: str, shards: list[int]) -> Iterator[tuple[str, pa.Table]]:
        plan = self._planned()
        for unit in (plan.units[split][number] for number in shards):
            ledger = Ledger()
            for index, table in enumerate(plan.maker.rows(unit, ledger)):
                yield f"{unit.index}_{index}", table.combine_chunks()
            self._report_streamed(plan, unit, ledger)

    def _report_streamed(self, plan: Plan, unit: Unit, ledger: Ledger) -> None:
        """Log a stream's first loss, then its losses ever more rarely, then its total."""
        seen, before = self._streamed.get(unit.split, (set(), Ledger()))
        if unit.index in seen:
            seen, before = set(), Ledger()  # The stream was started again.
        total = Ledger.total([before, ledger])
        seen.add(unit.index)
        self._streamed[unit.split] = seen, total
        if len(seen) == len(plan.units[unit.split]):
            del self._streamed[unit.split]
            plan.resolved.review(unit.split, total)
            return
        subject, is_due = f"The {unit.split} stream so far", str(len(seen)).strip("0") == "1"
        if total.losses() and (is_due or not before.losses()):
            warn(f"{subject}: {plan.resolved.content.sources.losses(total)}.")
        steps = [step for step in plan.maker.steps if is_due or not step._warning(before.counts)]
        warn_of_counts(steps, subject, total.counts)

    def _store_split(self, split: datasets.SplitGenerator, files: CacheFiles, workers: int) -> None:
        name, plan = str(split.name), self._planned()
        total = files.store(
            split, plan.units[name], functools.partial(_groups, plan.maker), workers
        )
        plan.resolved.content.sources.check_unchanged()
        plan.resolved.review(name, total)
        ledgers = json.dumps(stored_ledgers(self.info) | {name: total.as_dict()})
        self.info.version = datasets.Version(str(self.info.version), _LEDGERS_PREFIX + ledgers)


def _groups(maker: RowMaker, unit: Unit, ledger: Ledger) -> Iterator[pa.Table]:
    return regroup(maker.rows(unit, ledger), maker.spec.group_rows)
