"""The local files that the arguments of a user's code name, so that a change in one shows."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokpack.core.hashing import digest
from tokpack.sources.discovery import names_in
from tokpack.sources.files import FileSettings, FileSource
from tokpack.sources.text_files import TextFile
from tokpack.storage.urls import locate

_UNREAD = FileSettings(None, "utf-8", None, None, True, {})
_EXTENSION = re.compile(r"\.\w+$")
_LONGEST_PATH = 4096


def files_named(value: Any, in_folders: bool = True) -> list[FileSource]:
    """The files of every path in `value`, at any depth. Text is a path if it exists."""
    files: list[FileSource] = []
    for given in sorted(set(_paths_in(value))):
        filesystem, path = locate(given)
        paths = [path] if filesystem.isfile(path) else []
        if in_folders and filesystem.isdir(path):
            paths = [f"{path}/{name}" for name in names_in(filesystem, path)]
        elif glob.has_magic(given) and ("/" in given or _EXTENSION.search(given)):
            paths += sorted(glob.glob(path, recursive=True))  # noqa: PTH207 (it may be absolute)
        for path in filter(filesystem.isfile, paths):
            files.append(TextFile(path, path.rpartition("/")[2], filesystem.info(path), _UNREAD))
    return files


def version_of(files: list[FileSource]) -> str:
    return digest([[file.name, file.version] for file in files]) if files else ""


def local_version(files: list[FileSource]) -> str:
    """A key for this machine's caches, which changes whenever a file is written or copied."""
    return digest([[file.version, file.local_version] for file in files])


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        # A stream's path into an archive ends with that of the archive.
        path = os.fspath(value).rpartition("::")[2].removeprefix("file://")
        # Text such as "/" or "." is a separator.
        is_word = isinstance(value, os.PathLike) or any(map(str.isalnum, path))
        if is_word and len(path) < _LONGEST_PATH and path.isprintable() and "://" not in path:
            yield path
    elif isinstance(value, Mapping):
        yield from _paths_in(list(value.values()))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _paths_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _paths_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])
    elif isinstance(getattr(value, "args", None), tuple):
        # A partial function, or what `iter_files` and `iter_archive` of `datasets` give.
        paths = [item for item in value.args if not dataclasses.is_dataclass(item)]
        yield from _paths_in([paths, getattr(value, "keywords", None)])
