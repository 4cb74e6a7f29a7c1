"""Expand paths, folders, globs and URLs to files, in an order that no machine changes."""

import functools
import glob
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from fsspec import AbstractFileSystem

from tokpack.core.errors import TokpackError, listing, named, warn
from tokpack.formats.built_folder import Built
from tokpack.formats.provenance import PROVENANCE
from tokpack.sources.built import SUFFIXES, FindBuilt, find_built, is_built, token_file
from tokpack.sources.files import FileSettings, FileSource, split_compression
from tokpack.sources.folder_splits import named_as_held_out, splits_by_name
from tokpack.sources.json_files import JsonFile, JsonLinesFile
from tokpack.sources.tables import ArrowFile, ParquetFile
from tokpack.sources.text_files import CsvFile, TextFile, TsvFile
from tokpack.storage.failures import failing
from tokpack.storage.links import each_file_once, following_links
from tokpack.storage.urls import common_start, locate, shown, split_location

FORMATS: dict[str, type[FileSource]] = {
    "parquet": ParquetFile,
    "arrow": ArrowFile,
    "jsonl": JsonLinesFile,
    "json": JsonFile,
    "csv": CsvFile,
    "tsv": TsvFile,
    "text": TextFile,
}
_EXTENSIONS = {
    **{name: name for name in FORMATS},
    **{"pq": "parquet", "feather": "arrow", "ndjson": "jsonl", "tab": "tsv"},
    **dict.fromkeys(["txt", "md", "rst"], "text"),
}
_METADATA_FILE = re.compile(r"(readme|licen[cs]e|dataset_infos?|provenance)(\.\w+)?", re.IGNORECASE)
# A file's URL, and what its filesystem says of it.
Found = tuple[str, Mapping[str, Any]]


def _listing(pattern: str) -> AbstractContextManager[None]:
    """Catch any error, since each filesystem has types of its own."""
    remedy = "Check the path, the connection and the credentials."
    return failing(f"Cannot list {shown(pattern)}", remedy, Exception)


def _format_by_name(url: str) -> str | None:
    name = split_compression(posixpath.basename(shown(url)))[0]
    return _EXTENSIONS.get(posixpath.splitext(name)[1][1:])


def _common_folder(urls: list[str]) -> int:
    """The length of the URLs' common folder, as messages show it."""
    return common_start(list(map(shown, urls))).rfind("/") + 1


def _warn_of_other_formats(urls: list[str], patterns: Iterable[str]) -> None:
    root = _common_folder(urls)
    others = [shown(url)[root:] for url in urls if _format_by_name(url) not in (None, "text")]
    given = [split_location(shown(pattern))[1] for pattern in patterns]
    # Where only such files are given, each by its name, that is what the option is for.
    if others and [*map(posixpath.basename, others)] != given:
        warn(
            f"{named('input_format', 'text')} reads {listing(others, 5)} as plain text, though "
            "named like another format. To read the records in such files, build from them without "
            f"{named('input_format')}."
        )


def _distinct(found: list[Found]) -> list[Found]:
    infos = dict(found)
    return [(url, infos[url]) for url in each_file_once(list(infos))]


def names_in(filesystem: AbstractFileSystem, folder: str) -> list[str]:
    """A folder's files as sorted relative paths, without hidden files and inner output folders."""
    folder = folder.rstrip("/") + "/"
    found = following_links(filesystem, folder).find(folder, detail=True)
    files = (
        path for path, info in found.items() if info["type"] == "file" or not filesystem.isdir(path)
    )
    names = [name for path in files if "/." not in f"/{(name := path.removeprefix(folder))}"]
    inner = [name.removesuffix(PROVENANCE) for name in names if name.endswith(f"/{PROVENANCE}")]
    outputs = tuple(name for name in inner if is_built(filesystem, folder + name))
    return sorted(name for name in names if not name.startswith(outputs))


@dataclass(frozen=True)
class FileFinder:
    settings: FileSettings
    for_script: bool  # A script's own reader takes files of any name and kind.

    @functools.cached_property
    def built_at(self) -> FindBuilt:
        @functools.cache
        def built_at(url: str) -> Built | None:
            if self.for_script or "?" in url or _format_by_name(url) or url.endswith(SUFFIXES):
                return None
            with _listing(url):
                return find_built(url, self.settings.storage_options)

        return built_at

    def expand(self, patterns: Mapping[str, Sequence[str]]) -> dict[str, list[Found]]:
        found = {
            split: [file for pattern in split_patterns for file in _distinct(self._expand(pattern))]
            for split, split_patterns in patterns.items()
        }
        if self.settings.input_format == "text" and not self.for_script:
            _warn_of_other_formats(
                [url for url, _ in chain(*found.values())], chain(*patterns.values())
            )
        return found

    def expand_alone(self, pattern: str) -> dict[str, list[Found]]:
        """Expand the input's only pattern. A folder's file names may give splits."""
        if self.settings.input_format == "text":
            return self.expand({"train": [pattern]})
        found = self._expand(pattern)
        folder = locate(pattern, self.settings.storage_options)[1].rstrip("/") + "/"
        # A file or a glob is the start of no path. The names of links count too.
        files = {name: file for file in found if (name := file[0].partition(folder)[2])}
        if splits := splits_by_name(list(files)):
            return {
                split: _distinct([files[name] for name in names]) for split, names in splits.items()
            }
        if held_out := named_as_held_out(list(files)):
            warn(
                f"{shown(pattern)}: train holds {listing(held_out)}, since the names do not give every "
                "file one split, with train among them. To hold files out, name the files of each "
                f"split with {named('splits', python='a dict as data_files')}."
            )
        return {"train": _distinct(found)}

    def sources(self, found: Mapping[str, list[Found]]) -> dict[str, list[FileSource]]:
        """Sources, named from the deepest folder that holds them all."""
        root = _common_folder([url for url, _ in chain(*found.values())])
        return {
            split: [self._source(url, shown(url)[root:], info) for url, info in files]
            for split, files in found.items()
        }

    def _source(self, url: str, name: str, info: Mapping[str, Any]) -> FileSource:
        # Sources from several hosts or top-level folders share no root worth the name.
        if "://" in name or name == url.removeprefix("/"):
            name = posixpath.basename(name)
        tokens = not self.for_script and token_file(url, name, info, self.settings, self.built_at)
        if tokens:
            return tokens
        input_format = self._format_of(url)
        if input_format is None:
            problem = (
                f"The name of {shown(url)} does not tell its format. Leave it out, or set "
                f"{named('input_format')} to one of {listing(FORMATS)}."
            )
            if url.lower().endswith((".yaml", ".yml")):
                problem += (
                    " If it is a recipe file, give it instead of a builder's name. To use its "
                    "rows as input, build it and give the output folder."
                )
            raise TokpackError(problem)
        return FORMATS[input_format](url, name, info, self.settings)

    def _format_of(self, url: str) -> str | None:
        return "text" if self.for_script else self.settings.input_format or _format_by_name(url)

    def _expand(self, pattern: str) -> list[Found]:
        filesystem, path = locate(pattern, self.settings.storage_options)
        with _listing(pattern):
            paths = self._matches(filesystem, path)
            if not paths:
                raise TokpackError(f"No file matches {shown(pattern)!r}. Check the path.")
            if not self.for_script:
                paths = self._with_indices(filesystem, paths)
            # A listing describes a link, where `info` describes the file behind it.
            infos = [filesystem.info(path) for path in paths]
        if "://" in pattern and not pattern.startswith("file://"):
            # Keep the pattern's own start: a filesystem's paths may leave out the host and the user.
            url = pattern.removesuffix("/")
            scheme = url.removesuffix(path.removesuffix("/"))
            paths = [filesystem.unstrip_protocol(p) if scheme == url else scheme + p for p in paths]
        return list(zip(paths, infos, strict=True))

    def _with_indices(self, filesystem: AbstractFileSystem, paths: list[str]) -> list[str]:
        """Replace each `.bin` file of Megatron's by its index, which names the pair."""
        for folder in (posixpath.dirname(p) for p in paths if p.endswith(f"/{PROVENANCE}")):
            if is_built(filesystem, folder):
                raise TokpackError(f"{shown(folder)} is a built folder. Give it with no wildcard.")

        def source_of(path: str) -> str:
            index = path.removesuffix(".bin") + ".idx"
            is_tokens = path.endswith(".bin") and not self.settings.input_format
            return index if is_tokens and filesystem.isfile(index) else path

        return list(dict.fromkeys(map(source_of, paths)))

    def _matches(self, filesystem: AbstractFileSystem, path: str) -> list[str]:
        # A path that exists is taken literally, whatever brackets it holds.
        if filesystem.isfile(path):
            return [path]
        if filesystem.isdir(path):
            return self._in_folder(filesystem, path)
        root, rest = path, ""
        while glob.has_magic(root) and not filesystem.isdir(root):
            root, name = posixpath.split(root)
            rest = f"/{name}{rest}"
        if not rest:
            return []
        matches = following_links(filesystem, root).glob(
            glob.escape(root).rstrip("/") + rest, detail=True
        )
        paths: list[str] = []
        for match in sorted(matches):
            if "/." in match[len(root) :] and "/." not in rest:
                continue  # As in a shell, a wildcard passes over hidden files.
            if matches[match]["type"] == "file" or not filesystem.isdir(match):
                paths.append(match)
            elif "**" not in rest:
                paths += self._in_folder(filesystem, match)
        return paths

    def _in_folder(self, filesystem: AbstractFileSystem, folder: str) -> list[str]:
        folder = folder.rstrip("/") + "/"
        names = names_in(filesystem, folder)
        if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names):
            raise TokpackError(
                f"{shown(folder)} is a save_to_disk folder. Give it as {named('dataset')}."
            )
        if PROVENANCE in names and not self.for_script and is_built(filesystem, folder):
            raise TokpackError(f"{shown(folder)} is a built folder. Give it with no wildcard.")
        readable = filter(self._format_of, names)
        kept = [name for name in readable if not _METADATA_FILE.fullmatch(posixpath.basename(name))]
        if not kept:  # Beside text, a .bin file is more likely a model than tokens.
            kept = [name for name in names if name.endswith(SUFFIXES)]
        if left_out := sorted(set(names) - set(kept)):
            has_formats = all(map(self._format_of, left_out))
            also = "" if has_formats else f", and set {named('input_format')}"
            warn(
                f"{shown(folder)}: left out {listing(left_out, 3)}, which are not named like data. "
                f"To read such files too, give their paths beside the folder's{also}."
            )
        return [folder + name for name in kept]
