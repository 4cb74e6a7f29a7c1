"""Find the token files among an input's files, and the built folders that list them."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fsspec import AbstractFileSystem

from tokpack.core.errors import TokpackError, listing
from tokpack.formats.built_folder import Built
from tokpack.formats.provenance import PROVENANCE, listed_files, read_provenance
from tokpack.sources.files import FileSettings
from tokpack.sources.source import Source
from tokpack.sources.token_files import BuiltShard, MegatronIndex, TokenFile, TokenStream
from tokpack.storage.folder import Folder
from tokpack.storage.urls import locate, shown

SUFFIXES = (".bin", ".idx")
_SHARD = re.compile(r"(.*)/(data/[\w.]+-\d+-of-\d+\.parquet)")
FindBuilt = Callable[[str], Built | None]


def is_built(filesystem: AbstractFileSystem, folder: str) -> bool:
    path = posixpath.join(folder, PROVENANCE)
    start = filesystem.cat_file(path, 0, 4096) if filesystem.isfile(path) else b""
    return b'"sources_fingerprint"' in start


def find_built(url: str, storage_options: Mapping[str, Any]) -> Built | None:
    if not is_built(*locate(url, storage_options)):
        return None
    folder = Folder.at(url, storage_options)
    return Built(folder, read_provenance(folder))


def files_by_split(built: Built) -> dict[str, list[str]]:
    return {
        split: [f"{built.folder.url}/{shard['path']}" for shard in built.shards(split)]
        for split in built.provenance["splits"]
        if built.shards(split)
    }


def with_folders_opened(
    patterns: Mapping[str, Sequence[str]], built_at: FindBuilt
) -> dict[str, list[str]]:
    """Replace a built folder by all of its splits, unless the input names its own."""
    opened: dict[str, list[str]] = {}
    for split, split_patterns in patterns.items():
        for pattern in split_patterns:
            files = files_by_split(built) if (built := built_at(pattern)) else {split: [pattern]}
            if built and list(patterns) != ["train"]:
                if split not in files and len(files) > 1:
                    raise TokpackError(
                        f"{shown(pattern)} has the splits {listing(files)}, and is given for "
                        f"{split!r}. Name the files of one of them."
                    )
                files = {split: files.get(split) or next(iter(files.values()))}
            for name, urls in files.items():
                opened.setdefault(name, []).extend(urls)
    return opened


def token_file(
    url: str, name: str, info: Mapping[str, Any], settings: FileSettings, built_at: FindBuilt
) -> TokenFile | None:
    shard = _SHARD.fullmatch(url)
    if not (shard or url.endswith(SUFFIXES)):
        return None
    folder, path = shard.groups() if shard else posixpath.split(url)
    built = built_at(folder)
    listed = listed_files(built.provenance).get(path) if built else None
    if built and listed:
        built.require(listed["bytes"] == info["size"], path, "does not have the listed size")
    elif shard or settings.input_format:
        return None
    kind = BuiltShard if shard else MegatronIndex if url.endswith(".idx") else TokenStream
    return kind(url, name, info, settings, built if listed else None)


def built_folders(sources: Iterable[Source]) -> list[Built]:
    """The built folders whose files are among the sources, each once."""
    files = (source for source in sources if isinstance(source, TokenFile))
    return list({file.built.folder.url: file.built for file in files if file.built}.values())
