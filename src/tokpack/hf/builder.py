"""A recipe as a `datasets` builder: its cache, its stream and its ledger."""

import functools
import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import datasets
import pyarrow as pa

from tokpack.core.errors import TokpackError, suggestion, warn
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import regroup
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.hf.checkpoints import MarkedShards, Stream
from tokpack.hf.recipes import open_recipe
from tokpack.hf.tables import TableBuilder
from tokpack.identity.hashing import digest, sha256
from tokpack.identity.user_code import CodeHash, hash_code
from tokpack.recipes.recipe import Recipe
from tokpack.sources.script_documents import Supplier
from tokpack.storage.failures import failing
from tokpack.storage.urls import files_under

STOCK_ARGUMENTS = {*inspect.signature(datasets.DatasetBuilder.__init__).parameters} - {"self"}
# The description is the one free field that `datasets` carries along with a dataset.
_LEDGERS_PREFIX = "Built with tokpack. Ledgers: "
_WORKING_ATTRIBUTES = ("recipe", "_streamed", "info", "hash", "dl_manager")


def stored_ledgers(info: datasets.DatasetInfo) -> dict[str, Any]:
    # Datasets that were concatenated have their descriptions joined.
    if not info.description.startswith(_LEDGERS_PREFIX) or "\n" in info.description:
        return {}
    return json.loads(info.description.removeprefix(_LEDGERS_PREFIX))


class RowBuilder(TableBuilder):
    RECIPE: ClassVar[type[Recipe]]

    def __init__(self, **arguments: Any) -> None:
        subclasses = set(vars(self))
        # `datasets.load_dataset` passes all of its own arguments, most of them as None.
        stock = {name: arguments.pop(name, None) for name in STOCK_ARGUMENTS}
        if stock["features"] is not None:
            raise TokpackError(
                "A builder's columns are fixed. Cast the result instead of features."
            )
        if stock["config_name"] not in (None, "default"):
            raise TokpackError(
                "A builder has no named configs. For its input's, set dataset_config."
            )
        if stock["data_dir"] is not None:
            stock["data_files"] = files_under(stock["data_dir"], stock["data_files"] or "")
        for name in ("data_files", "token", "storage_options"):
            # A builder that reads nothing has no use for credentials, but files are a mistake.
            if stock[name] is not None and (name == "data_files" or name in self.RECIPE.declared()):
                arguments[name] = stock[name]
        also_known = ["split", "streaming", "num_proc", "cache_dir"]
        self.recipe = self.RECIPE.from_keywords(
            arguments, also_known, open_recipe=open_recipe, **self._extensions()
        )
        self._streamed: dict[str, tuple[set[int], Ledger]] = {}
        super().__init__(
            cache_dir=stock["cache_dir"], dataset_name=self.RECIPE.BUILDER, hash=self._key
        )
        self._stock = {name: value for name, value in vars(self).items() if name not in subclasses}

    def settle(self) -> Recipe:
        """The recipe as it is now. A subclass may have set attributes since it was first made."""
        if extensions := self._extensions():
            self.recipe = self.recipe.with_script(extensions["script"])
            self.move_cache(self._key)
        return self.recipe

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        self.recipe = self.settle().on(Engine(workers=kwargs.get("num_proc") or 1))
        super().download_and_prepare(*args, **kwargs)

    @property
    def _key(self) -> str:
        # One version of `datasets` cannot read the cache of a later one.
        library = datasets.__version__.split(".")[:2]
        return digest([self.recipe.identity.key, self.recipe.places, library])[:32]

    def documents(self, path: str | None) -> Iterable[Any]:
        """Override this to supply the documents yourself.

        It is called for each of `data_files`, or once with None if there are none. It yields texts,
        lists of ids, conversations or whole records, the same ones every time.
        """
        return ()

    def _extensions(self) -> dict[str, Any]:
        """What a user's subclass adds to the recipe."""
        if type(self).documents is RowBuilder.documents:
            return {}
        if "data_files" not in self.RECIPE.declared():
            raise TokpackError(f"{self.RECIPE.BUILDER} reads no documents. Extend PackedText.")
        script = Path(inspect.getfile(self.documents))
        # Code in a notebook has no file of its own.
        content = sha256(script.read_bytes()) if script.is_file() else None
        return {
            "supplier": Supplier(self.documents, self._code),
            "script_path": str(script),
            "script": {"name": script.name, "sha256": content, "code": self._code().digest},
        }

    def _code(self) -> CodeHash:
        """The subclass, with the attributes that it set itself."""
        stock = vars(self).get("_stock", dict.fromkeys(_WORKING_ATTRIBUTES)) | {"_stock": None}
        own = {
            name: value
            for name, value in vars(self).items()
            if name not in stock
            or not (value is stock[name] or name[0] == "_" or name in _WORKING_ATTRIBUTES)
        }
        return hash_code(type(self), own)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(
            features=datasets.Features.from_arrow_schema(self.recipe.shape.schema)
        )

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        # `datasets` hands out the items of a list in gen_kwargs as shards.
        return [
            datasets.SplitGenerator(name, {"split": name, "shards": list(range(len(units)))})
            for name, units in self.recipe.plan.items()
        ]

    def as_streaming_dataset(self, split: Any = None, base_path: str | None = None) -> Any:
        for name, units in self.settle().plan.items():
            if not units and split in (None, name):
                self.recipe.review(name, Ledger())
        try:
            return super().as_streaming_dataset(split, base_path)
        except ValueError:
            hint = (
                "Slice it with .take and .skip."
                if "[" in str(split)
                else suggestion(str(split), self.recipe.plan)
            )
            raise TokpackError(f"A stream has no split {str(split)!r}. {hint}") from None

    def _as_streaming_dataset_single(self, *args: Any, **kwargs: Any) -> Stream:
        return Stream.of(super()._as_streaming_dataset_single(*args, **kwargs))

    def _get_examples_iterable_for_split(self, split: datasets.SplitGenerator) -> MarkedShards:
        digests = self.recipe.identity.digests | {"split": str(split.name)}
        return MarkedShards(self._generate_tables, split.gen_kwargs, digests)

    def _generate_tables(self, split: str, shards: list[int]) -> Iterator[tuple[str, pa.Table]]:
        for unit in (self.recipe.plan[split][number] for number in shards):
            ledger = Ledger()
            for index, table in enumerate(self.recipe.rows(unit, ledger)):
                yield f"{unit.index}_{index}", table.combine_chunks()
            self._report_streamed(unit, ledger)

    def _report_streamed(self, unit: Unit, ledger: Ledger) -> None:
        """Log a stream's first loss, then its losses ever more rarely, then its total."""
        seen, before = self._streamed.get(unit.split, (set(), Ledger()))
        if unit.index in seen:
            seen, before = set(), Ledger()  # The stream was started again.
        total = Ledger.total([before, ledger])
        seen.add(unit.index)
        self._streamed[unit.split] = seen, total
        if len(seen) == len(self.recipe.plan[unit.split]):
            del self._streamed[unit.split]
            self.recipe.review(unit.split, total)
        elif total.losses() and (not before.losses() or str(len(seen)).strip("0") == "1"):
            warn(f"The {unit.split} stream so far: {self.recipe.inputs.losses(total)}.")

    def _prepare_split(
        self, split_generator: Any, file_format: str = "arrow", num_proc: Any = None, **_: Any
    ) -> None:
        split = str(split_generator.name)
        units = self.recipe.plan[split]
        self.recipe.warm_up()
        work = functools.partial(self._cache_unit, file_format)
        engine, title = Engine(workers=num_proc or 1), f"Generating {split}"
        with engine.run(work, units, title, lambda _, done: done[1].document_tokens) as finished:
            results = dict(finished)
        self.recipe.inputs.check_unchanged()
        total = Ledger.total(results[unit][1] for unit in units)
        self.recipe.review(split, total)
        shards = {_working_name(unit): results[unit][0] for unit in units}
        self.gather_shards(split_generator, shards, file_format)
        ledgers = stored_ledgers(self.info) | {split: total.as_dict()}
        self.info.description = _LEDGERS_PREFIX + json.dumps(ledgers)

    def _cache_unit(self, file_format: str, unit: Unit) -> tuple[tuple[int, int], Ledger]:
        ledger = Ledger()
        with failing("Cannot write the datasets cache", "Mend that, or set cache_dir."):
            tables = regroup(self.recipe.rows(unit, ledger), self.recipe.shape.group_rows)
            return self.write_shard(_working_name(unit), tables, file_format), ledger


def _working_name(unit: Unit) -> str:
    return f"{unit.split}-{unit.index}.partial"
