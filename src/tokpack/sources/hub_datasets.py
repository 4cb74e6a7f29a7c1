"""A Hub dataset as the files of one commit, and the settings with which its card has them read."""

import csv
import dataclasses
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO
from urllib.parse import quote

from tokpack.core.errors import TokpackError, first_line, listing, named, shorten
from tokpack.sources.files import FileSource, encoding_name
from tokpack.sources.text_files import CsvFile, TextFile
from tokpack.storage.urls import locate

# What `datasets` reads of a repository to find its configs.
_DESCRIPTIONS = ("README.md", ".huggingface.yaml", "dataset_infos.json")
# Settings of a card that choose files, tune speed, or forgive faults which tokpack reports itself.
_IGNORED = {
    *("name", "version", "data_dir", "data_files", "description"),
    *("batch_size", "block_size", "chunksize", "engine", "memory_map", "use_threads", "verbose"),
    *("encoding_errors", "error_bad_lines", "on_bad_files", "on_bad_lines", "warn_bad_lines"),
    *("keep_default_na", "na_filter", "newlines_in_values", "on_mixed_types"),
    *("column_names", "delimiter"),  # `datasets` copies them to `names` and `sep`.
}
_SUPPORTED: dict[str, Any] = {
    "encoding": lambda value: True,
    "header": lambda value: value == 0,
    "keep_linebreaks": lambda value: True,
    "quoting": lambda value: value in (csv.QUOTE_ALL, csv.QUOTE_NONE),
    "sample_by": lambda value: value in ("paragraph", "document"),
    "sep": lambda value: isinstance(value, str) and len(value) == 1,
}


@dataclass(frozen=True)
class HubDataset:
    name: str
    commit: str
    urls: dict[str, list[str]]  # The URLs of each split's files.
    config: Any  # The `BuilderConfig` that `datasets` would read them with.


def no_hub_scripts() -> dict[str, bool]:
    """The keywords that keep `datasets` from running a repository's code. Version 4 runs none."""
    import datasets

    return {"trust_remote_code": False} if datasets.__version__.startswith("3.") else {}


def find_hub_dataset(
    repo_id: str, config: str | None, revision: str | None, storage_options: Any
) -> HubDataset:
    """Ask `datasets`, which knows how a card and file names define configs and splits.

    It is shown empty files of the same names. On the Hub it would list them again, and where a
    listing failed it would pass over that pattern or fall back on its cache, with no error.
    """
    import datasets
    from huggingface_hub import utils

    try:
        utils.validate_repo_id(repo_id)  # type: ignore[attr-defined]
    except ValueError:
        raise TokpackError(
            f"The dataset {repo_id!r} is no folder, and no name on the Hub such as USER/NAME. Check "
            f"it, or give files as {named('data_files')}."
        ) from None
    address = f"hf://datasets/{repo_id}" + (f"@{quote(revision, '')}" if revision else "")
    filesystem, path = locate(address, storage_options)
    filesystem.invalidate_cache()
    commit = filesystem.snapshot(path)[0].commit
    root = f"datasets/{repo_id}@{commit}/"
    paths = [path.removeprefix(root) for path in filesystem.find(root)]
    if f"{repo_id.rpartition('/')[2]}.py" in paths:
        raise TokpackError(
            f"The Hub dataset {repo_id!r} is a loading script, and tokpack runs none from the Hub. "
            f"Try {named('dataset_revision', 'refs/convert/parquet')}, the Hub's own copy of its "
            "rows."
        )
    described = {path: filesystem.cat_file(root + path) for path in _DESCRIPTIONS if path in paths}
    with tempfile.TemporaryDirectory() as scratch:
        mirror = Path(scratch, "repository").resolve()
        try:
            _create_empty_files(mirror, paths, described)
            found = datasets.load_dataset_builder(
                str(mirror), config, cache_dir=f"{scratch}/cache", **no_hub_scripts()
            ).config
        except Exception as error:  # `datasets` raises whatever a card makes it.
            said = " ".join(str(error).splitlines()[:2]).replace(mirror.as_posix(), repo_id)
            raise TokpackError(
                f"Cannot open the Hub dataset {repo_id!r}: {first_line(Exception(said))}. Check "
                f"{named('dataset')}, {named('dataset_config')} and {named('dataset_revision')}."
            ) from error

    def url(file: str) -> str:
        if "://" in file:
            return file
        if not (path := Path(file).resolve()).is_relative_to(mirror):
            raise TokpackError(
                f"The card of {repo_id!r} names {shorten(file)}, which is on this machine and not "
                "in the repository. Do not trust this dataset."
            )
        return f"hf://{root}{path.relative_to(mirror).as_posix()}"

    urls = {str(split): [*map(url, files)] for split, files in found.data_files.items()}
    return HubDataset(repo_id, commit, urls, found)


def _create_empty_files(folder: Path, paths: list[str], contents: dict[str, bytes]) -> None:
    folder.mkdir()
    if outside := [path for path in paths if ".." in Path(path).parts or Path(path).anchor]:
        raise ValueError(f"it lists {listing(outside, 1)}, which is no path inside it")
    for path in paths:
        if path.endswith(".py"):  # Old versions of `datasets` would take it for a script.
            continue
        file = folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        # Where the disk ignores case, two names for one file must fail rather than hide a file.
        with file.open("xb") as new:
            new.write(contents.get(path, b""))
        if path.endswith(".zip"):  # `datasets` looks inside, and gives up on an empty one.
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("a.txt", "")


class TextSamples(TextFile):
    """A file of lines, even empty ones, or of paragraphs that are not empty."""

    def __init__(self, file: FileSource, by_line: bool, keeps_line_breaks: bool) -> None:
        super().__init__(file.url, file.name, file.info, file.settings)
        self.by_line, self.keeps_line_breaks = by_line, keeps_line_breaks

    @property
    def separator(self) -> str:
        return "\n" if self.by_line else "\n\n"

    def _documents(self, text: TextIO) -> Iterator[tuple[str, int, int]]:
        ending = "\n" if self.by_line and self.keeps_line_breaks else ""
        for sample, line, is_last in self._cut(text, self.separator):
            if sample or (self.by_line and not is_last):
                yield sample if is_last else sample + ending, len(sample), line


def card_settings(dataset: HubDataset, urls: list[str]) -> dict[str, Any]:
    """The settings that are not the defaults, if tokpack can obey them all for these files."""
    if archives := [url.rpartition("/")[2] for url in urls if url.lower().endswith(".zip")]:
        _refuse(dataset, f"holds zip archives, such as {listing(archives[:1])}")
    config, defaults = dataset.config, type(dataset.config)()
    changed = {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(config)
        if field.name not in _IGNORED
        and getattr(config, field.name) != getattr(defaults, field.name)
    }
    # They give columns their types, but for plain text they name the column.
    if not hasattr(config, "sample_by") or list(changed.get("features", [])) == ["text"]:
        changed.pop("features", None)
    for name, value in changed.items():
        if not (name in _SUPPORTED and _SUPPORTED[name](value)):
            _refuse(dataset, f"has the setting {name}: {shorten(value)} in its card")
    return changed


def as_the_card_says(source: FileSource, card: dict[str, Any]) -> FileSource:
    """Apply a card's settings, but for options that the user has set."""
    given, changes = source.settings, dict[str, Any]()
    if "encoding" in card and given.encoding == "utf-8" != encoding_name(card["encoding"]):
        changes["encoding"] = encoding_name(card["encoding"])
    if card.get("quoting") == csv.QUOTE_NONE and given.csv_quotes:
        changes["csv_quotes"] = False
    delimiter = given.delimiter or (card.get("sep") if isinstance(source, CsvFile) else None)
    settings = dataclasses.replace(given, delimiter=delimiter, **changes)
    sample_by = card.get("sample_by", "line")
    is_overridden = given.doc_separator or given.input_format
    if isinstance(source, TextFile) and not is_overridden and sample_by != "document":
        source = TextSamples(source, sample_by == "line", "keep_linebreaks" in card)
        changes["samples"] = [sample_by, source.keeps_line_breaks]
    return source.with_settings(settings, changes)


def _refuse(dataset: HubDataset, problem: str) -> NoReturn:
    raise TokpackError(
        f"The Hub dataset {dataset.name!r} {problem}, which tokpack cannot follow. Load it with "
        f"datasets.load_dataset and give the result as {named('dataset')}, or try "
        f"{named('dataset_revision', 'refs/convert/parquet')}, the Hub's own copy of its rows."
    )
