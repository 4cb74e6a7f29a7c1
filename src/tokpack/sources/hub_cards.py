"""Obey the settings with which a Hub dataset's card has `datasets` read its files, or refuse them."""

import csv
import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from tokpack.core import limits
from tokpack.core.errors import TokpackError, listing, named, shorten
from tokpack.identity.hashing import digest
from tokpack.sources.files import FileSource, encoding_name, read_more, too_long
from tokpack.sources.hub import HubDataset
from tokpack.sources.text_files import CsvFile, TextFile

# They choose files, tune speed, or forgive faults, which tokpack reports by its own options.
_HARMLESS = {
    *("name", "version", "data_dir", "data_files", "description"),
    *("batch_size", "block_size", "chunksize", "engine", "memory_map", "use_threads", "verbose"),
    *("encoding_errors", "error_bad_lines", "on_bad_files", "on_bad_lines", "warn_bad_lines"),
    *("keep_default_na", "na_filter", "newlines_in_values", "on_mixed_types"),
    *("column_names", "delimiter"),  # `datasets` copies them to `names` and `sep`.
}
_OBEYED: dict[str, Any] = {
    "encoding": lambda value: True,
    "header": lambda value: value == 0,
    "keep_linebreaks": lambda value: True,
    "quoting": lambda value: value in (csv.QUOTE_ALL, csv.QUOTE_NONE),
    "sample_by": lambda value: value in ("paragraph", "document"),
    "sep": lambda value: isinstance(value, str) and len(value) == 1,
}


class TextSamples(TextFile):
    """A record is a line, even an empty one, or a paragraph that is not empty."""

    by_line, keeps_line_breaks = True, False

    def _documents(self, text: TextIO) -> Iterator[tuple[str, int, int]]:
        separator = "\n" if self.by_line else "\n\n"
        ending = "\n" if self.by_line and self.keeps_line_breaks else ""
        held, line = "", 1
        while more := read_more(text, len(held)):
            *samples, held = (held + more).split(separator)
            for sample in samples:
                if sample or self.by_line:
                    yield sample + ending, len(sample), line
                line += sample.count("\n") + len(separator)
            if len(held) >= limits.DOCUMENT_BYTES:
                raise too_long(
                    f"{self.label}, line {line}", "this document", f"Set {named('doc_separator')}."
                )
        if held:
            yield held, len(held), line


def card_settings(dataset: HubDataset, urls: list[str]) -> dict[str, Any]:
    """The settings that are not the defaults, if tokpack can obey them all for these files."""
    if archives := [url.rpartition("/")[2] for url in urls if url.lower().endswith(".zip")]:
        _refuse(dataset, f"holds zip archives, such as {listing(archives[:1])}")
    config, defaults = dataset.config, type(dataset.config)()
    changed = {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(config)
        if field.name not in _HARMLESS
        and getattr(config, field.name) != getattr(defaults, field.name)
    }
    # They give columns their types, but for plain text they name the column.
    if not hasattr(config, "sample_by") or list(changed.get("features", [])) == ["text"]:
        changed.pop("features", None)
    for name, value in changed.items():
        if not (name in _OBEYED and _OBEYED[name](value)):
            _refuse(dataset, f"has the setting {name}: {shorten(value)} in its card")
    return changed


def as_the_card_says(source: FileSource, card: dict[str, Any]) -> FileSource:
    """An option that the user has set wins over the card."""
    given, changes = source.settings, dict[str, Any]()
    if "encoding" in card and given.encoding == "utf-8" != encoding_name(card["encoding"]):
        changes["encoding"] = encoding_name(card["encoding"])
    if card.get("quoting") == csv.QUOTE_NONE and given.csv_quotes:
        changes["csv_quotes"] = False
    delimiter = given.delimiter or (card.get("sep") if isinstance(source, CsvFile) else None)
    source.settings = dataclasses.replace(given, delimiter=delimiter, **changes)
    sample_by = card.get("sample_by", "line")
    is_told = given.doc_separator or given.input_format
    if isinstance(source, TextFile) and not is_told and sample_by != "document":
        source = TextSamples(source.url, source.name, source.info, source.settings)
        source.by_line, source.keeps_line_breaks = sample_by == "line", "keep_linebreaks" in card
        changes["samples"] = [sample_by, source.keeps_line_breaks]
    if changes:  # The same bytes now give other records, so no earlier rows may be reused.
        source.stamp += digest(changes)[:8]
    return source


def _refuse(dataset: HubDataset, problem: str) -> NoReturn:
    raise TokpackError(
        f"The Hub dataset {dataset.name!r} {problem}, which tokpack cannot follow. Load it with "
        f"datasets.load_dataset and give the result as {named('dataset')}, or try "
        f"{named('dataset_revision', 'refs/convert/parquet')}, the Hub's own copy of its rows."
    )
