"""Symbolic links in local folders: those to folders are followed, and a file counts once."""

import os
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem


class _FollowingLinks(LocalFileSystem):
    """A local filesystem whose `find` and `glob`, unlike fsspec's, enter linked folders."""

    cachable = False

    def __init__(self, root: str) -> None:
        super().__init__()
        self._root = root.rstrip("/")

    def ls(self, path: str, detail: bool = False, **options: Any) -> Any:
        entries = super().ls(path, detail, **options)
        for entry in entries if detail else ():
            if entry["islink"] and self._is_followed(entry["name"]):
                entry["type"] = "directory"
        return entries

    def _is_followed(self, link: str) -> bool:
        """Whether a link leads to a folder, and is neither hidden nor inside that folder."""
        if "/." in link.removeprefix(self._root) or not Path(link).is_dir():
            return False
        return Path(link).resolve() not in {parent.resolve() for parent in Path(link).parents}


def following_links(filesystem: AbstractFileSystem, root: str) -> AbstractFileSystem:
    return _FollowingLinks(root) if isinstance(filesystem, LocalFileSystem) else filesystem


def each_file_once(paths: list[str]) -> list[str]:
    """Of several paths to one file, keep the first of those with the fewest links."""
    if any("://" in path for path in paths):
        return paths
    folders = {folder: os.path.realpath(folder) for folder in {p.rpartition("/")[0] for p in paths}}
    by_target: dict[str, list[str]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        is_link = os.path.islink(path)  # noqa: PTH114 (a Path would take longer than the call)
        target = os.path.realpath(path) if is_link else f"{folders[folder]}{os.sep}{name}"
        by_target.setdefault(target, []).append(path)
    kept = {ways[0] if len(ways) == 1 else min(ways, key=_links_in) for ways in by_target.values()}
    return [path for path in paths if path in kept]


def _links_in(path: str) -> int:
    return sum(step.is_symlink() for step in (Path(path), *Path(path).parents))
