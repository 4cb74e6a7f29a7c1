"""The input options of every builder that reads, and the sources that they name."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, listing, named, shorten, suggestion
from tokpack.core.ledger import Ledger
from tokpack.core.options import Options, option, pairs
from tokpack.sources.built import is_built, with_folders_opened
from tokpack.sources.discovery import FileFinder
from tokpack.sources.files import FileSettings, FileSource, encoding_name
from tokpack.sources.filters import Filters, as_filters
from tokpack.sources.hub_datasets import (
    HubDataset,
    as_the_card_says,
    card_settings,
    find_hub_dataset,
)
from tokpack.sources.iterable_datasets import stream_sources
from tokpack.sources.source import Source
from tokpack.sources.tables import DatasetSource
from tokpack.storage.urls import locate

T = TypeVar("T")


def _patterns(data_files: Any) -> str | dict[str, list[str]]:
    """A lone path stays one, since only that may be a folder with splits of its own."""
    if data_files and isinstance(data_files, str | os.PathLike):
        return os.fspath(data_files)
    by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files}
    patterns = {}
    for split, value in by_split.items():
        is_single = isinstance(value, str) or hasattr(value, "column_names")  # As a dataset has.
        several = isinstance(value, Iterable) and not is_single
        items = sorted(value) if isinstance(value, set) else list(value) if several else [value]
        if not items or not all(item and isinstance(item, str | os.PathLike) for item in items):
            raise TokpackError(
                f"{named('data_files')} takes paths, globs or URLs, not {shorten(value)}. A dataset "
                f"object goes in {named('dataset')}."
            )
        patterns[str(split)] = [os.fspath(item) for item in items]
    if not patterns:
        raise TokpackError(f"{named('data_files')} is empty. Name at least one file.")
    return patterns


def _by_split(patterns: str | Mapping[str, Sequence[str]]) -> Mapping[str, Sequence[str]]:
    return {"train": [patterns]} if isinstance(patterns, str) else patterns


def check_split_name(name: str) -> None:
    # The rule of `datasets`, which also keeps a split's name safe in a file name.
    if not re.fullmatch(r"\w+(\.\w+)*", name) or name.lower() == "all":
        raise TokpackError(
            f"{name!r} cannot name a split. Use letters, digits and underscores, and not 'all'."
        )


@dataclass(frozen=True)
class Sources:
    """Sources by their splits. Iterating gives those of all the splits."""

    splits: Mapping[str, Sequence[Source]]
    hub: dict[str, str | None] | None = None  # The Hub dataset that they are the files of.

    def __iter__(self) -> Iterator[Source]:
        return chain.from_iterable(self.splits.values())

    def describe(self) -> dict[str, list[dict[str, Any]]]:
        return {
            split: [
                {"name": source.name, "size": source.size, "fingerprint": source.version}
                for source in sources
            ]
            for split, sources in self.splits.items()
        }

    def name_lines(self, ledger: Ledger) -> None:
        """Count the lines before each example that is about to be shown."""
        sources = {(s.name, s.version): s for s in self}
        for name, case in ledger.examples.items():
            if isinstance(case, dict) and (
                source := sources.get((case["source"], case["version"]))
            ):
                ledger.examples[name] = f"{source.line_at(case['offset'])} {case['problem']}"

    def losses(self, ledger: Ledger) -> str:
        """Those of the ledger as one phrase, with their lines named."""
        self.name_lines(ledger)
        return "; ".join(ledger.losses())

    def check_unchanged(self) -> None:
        for source in self:
            if not source.is_unchanged():
                raise TokpackError(f"{source.label} changed while it was read. Build again.")


@dataclass(frozen=True, kw_only=True)
class Input(Sources):
    """The sources that were found for some options, which also say how to read them."""

    options: "InputOptions"
    # Where a script names the splits itself, the files that it was given for that.
    given_files: Mapping[str, Sequence[Source]] | None = None

    def __post_init__(self) -> None:
        for name in self.splits:
            check_split_name(name)


class Supplier(Protocol):
    """A user's builder script."""

    names_splits: bool  # Or else it has those of its files.

    def sources(
        self, options: "InputOptions", files: Mapping[str, list[FileSource]]
    ) -> dict[str, list[Source]]: ...


class InputOptions(Options):
    data_files: Any = option(
        None,
        "Files, folders, globs or URLs.",
        convert=_patterns,
        cli="none",
        recorded=False,
        holds="paths",
    )
    dataset: Any = option(
        None,
        "A Hub dataset or a save_to_disk folder to read.",
        cli="text",
        recorded=False,
        holds="path or name",
    )
    dataset_config: str | None = option(None, "The config of the Hub dataset.", recorded=False)
    dataset_revision: str | None = option(
        None, "A branch, tag or commit of the Hub dataset.", recorded=False
    )
    splits: dict[str, str] | None = option(
        None,
        "NAME=SOURCE builds the split NAME from a split of the dataset, or from a glob.",
        convert=pairs,
        cli="repeated",
        flag="--split",
    )
    filters: Filters = option(
        (),
        "Keep only records that meet a condition, such as 'score>=0.9'.",
        convert=as_filters,
        cli="repeated",
        flag="--filter",
    )
    max_docs: int | None = option(None, "Read only the first N documents of a split.", minimum=0)
    validation_docs: int | None = option(
        None, "Make the last N records of train the validation split.", minimum=0
    )
    on_bad_record: Literal["error", "skip"] = option(
        "error", "Stop at a record that cannot be read, or skip and count it."
    )
    input_format: Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text"] | None = (
        option(None, "The format of the files, where their names do not tell.")
    )
    encoding: str = option("utf-8", "The encoding of text files.", convert=encoding_name)
    doc_separator: str | None = option(None, "Cut plain text files into documents at this text.")
    delimiter: str | None = option(None, "The character between CSV cells, if not , ; | or tab.")
    csv_quotes: bool = option(True, "Whether double quotes enclose cells in CSV and TSV.")
    unit_bytes: int = option(
        32 * limits.MIB, "The input packed into one shard. It moves row edges.", minimum=1
    )
    token: Any = option(None, "A Hub token.", cli="none", recorded=False)
    storage_options: Any = option(None, "Options for fsspec.", cli="none", recorded=False)
    supplier: Supplier | None = None

    def check(self) -> None:
        if self.data_files is not None and self.dataset is not None:
            raise TokpackError(
                f"Both {named('data_files')} and {named('dataset')} are given. Give one of them."
            )
        if self.doc_separator == "":
            raise TokpackError(
                f"{named('doc_separator')} is empty. Leave it out for one document a file."
            )
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise TokpackError(
                f"{named('delimiter')} must be one character, not {self.delimiter!r}."
            )

    @property
    def patterns(self) -> Mapping[str, Sequence[str]]:
        """`data_files` by the splits that it is given for."""
        return _by_split(self.data_files or {})

    def find(self) -> Input:
        """List the files, ask the Hub for those of a dataset, or let a script name its splits."""
        dataset = self.dataset
        is_named = isinstance(dataset, str | os.PathLike)
        if is_named and not Path(dataset).exists():
            name, config = os.fspath(dataset), self.dataset_config
            found = find_hub_dataset(name, config, self.dataset_revision, self._storage)
            hub = {"dataset": name, "config": config, "revision": found.commit}
            return self._of_files(self._find_files(found.urls, found), hub)
        if self.dataset_config or self.dataset_revision:
            raise TokpackError(
                f"{named('dataset_config')} and {named('dataset_revision')} need a Hub dataset in "
                f"{named('dataset')}."
            )
        if self.data_files is not None:
            return self._of_files(self._find_files(self.data_files))
        if is_named and is_built(*locate(dataset)):
            return self._of_files(self._find_files(os.fspath(dataset)))
        if dataset is None and self.supplier:
            return self._of_files({})
        if dataset is None:
            raise TokpackError(
                f"There is no input. Name files ({named('data_files')}) or a dataset "
                f"({named('dataset')})."
            )
        if self.supplier:
            raise TokpackError(
                f"The script makes its own documents, so it would not read this {named('dataset')}. "
                f"Give files in {named('data_files')}, or change the dataset with .map and use "
                "the stock builder."
            )
        splits = self._chosen(dataset_splits(dataset, takes_streams=True))
        sources = {
            name: [DatasetSource(rows, name)]
            if isinstance(rows, Sized)
            else stream_sources(rows, name, self.unit_bytes)
            for name, rows in splits.items()
        }
        return Input(sources, options=self)

    def _of_files(self, files: dict[str, list[FileSource]], hub: Any = None) -> Input:
        if not self.supplier:
            return Input(files, hub, options=self)
        sources = self.supplier.sources(self, files)
        if files and not self.supplier.names_splits:
            return Input(sources, hub, options=self)
        return Input(self._chosen(sources), hub, options=self, given_files=files)

    @property
    def _storage(self) -> dict[str, Any]:
        return {"hf": {"token": self.token}, **(self.storage_options or {})}

    def file_finder(self) -> FileFinder:
        text = self.encoding, self.doc_separator, self.delimiter, self.csv_quotes
        return FileFinder(
            FileSettings(self.input_format, *text, self._storage), bool(self.supplier)
        )

    def _find_files(
        self, given: str | Mapping[str, Sequence[str]], on_hub: HubDataset | None = None
    ) -> dict[str, list[FileSource]]:
        finder, patterns = self.file_finder(), _by_split(given)
        for pattern in chain(*patterns.values()):  # An old listing would hide a changed input.
            locate(pattern, self._storage)[0].invalidate_cache()
        # Where a script names the splits, `splits` chooses among those and not among the files.
        choose: Any = dict if self.supplier and self.supplier.names_splits else self._chosen
        if isinstance(given, str) and not finder.built_at(given):
            listed = choose(finder.expand_alone(given))
        else:
            listed = finder.expand(choose(with_folders_opened(patterns, finder.built_at)))
        if on_hub and not self.supplier:  # A script reads the files in its own way.
            card = card_settings(on_hub, [url for url, _ in chain(*listed.values())])
            return {
                split: [as_the_card_says(file, card) for file in files]
                for split, files in finder.sources(listed).items()
            }
        return finder.sources(listed)

    def _chosen(self, available: Mapping[str, T]) -> dict[str, T]:
        for source in (self.splits or {}).values():
            if source not in available:
                hint = suggestion(str(source), available)
                raise TokpackError(f"The input has no split {source!r}. {hint}")
        names = self.splits or {name: name for name in available}
        return {name: available[source] for name, source in names.items()}


def dataset_splits(
    dataset: Any, *, own_name: bool = False, takes_streams: bool = False
) -> dict[str, Any]:
    """The splits of a `save_to_disk` folder, a `DatasetDict`, or a `Dataset`.

    A lone `Dataset` is `train`, or with `own_name` the split that it says it is.
    """
    import datasets

    if isinstance(dataset, str | os.PathLike):
        try:
            dataset = datasets.load_from_disk(os.fspath(dataset))
        except (OSError, ValueError) as error:
            raise TokpackError(
                f"{os.fspath(dataset)} is not a whole save_to_disk folder ({first_line(error)}). To "
                f"build from plain files, give them as {named('data_files')}."
            ) from error
    splits = dataset
    if not isinstance(dataset, Mapping):
        # A slice calls itself "train[:100]".
        own = re.match(r"\w+", str(getattr(dataset, "split", None) or "train"))
        splits = {own[0] if own and own_name else "train": dataset}
    taken = (datasets.Dataset, *[datasets.IterableDataset] * takes_streams)
    if others := {type(rows).__name__ for rows in splits.values() if not isinstance(rows, taken)}:
        remedy = "IterableDataset" if takes_streams else "Dataset"
        raise TokpackError(
            f"Expected a folder, a {' or an '.join(kind.__name__ for kind in taken)}, or a dict of "
            f"those, not {listing(others)}. Make one with datasets.{remedy}.from_generator."
        )
    if any(isinstance(rows, Sized) and rows.format["type"] == "custom" for rows in splits.values()):  # type: ignore[attr-defined]
        raise TokpackError(
            "The dataset has a transform, which would not be run. Apply it with .map."
        )
    return {str(name): split for name, split in splits.items()}
