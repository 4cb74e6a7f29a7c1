"""Paths and URLs as fsspec sees them, and as they may be shown."""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tokpack.core.errors import TokpackError, first_line

Location = str | os.PathLike[str]


class _LocalFiles(LocalFileSystem):
    """The local filesystem, without fsspec's steps that take longer than reading a tiny file."""

    @classmethod
    def _strip_protocol(cls, path: Any) -> str:
        is_plain = os.sep == "/" and isinstance(path, str) and path[:1] == "/" != path[-1]
        return path if is_plain else super()._strip_protocol(path)

    def open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        return open(self._strip_protocol(path), mode)  # noqa: PTH123


_LOCAL = _LocalFiles()


def locate(
    location: Location, storage_options: Mapping[str, Any] | None = None
) -> tuple[fsspec.AbstractFileSystem, str]:
    url = os.fspath(location)
    if "://" not in url:
        return _LOCAL, _LOCAL._strip_protocol(url)
    protocol = url.partition("://")[0]
    options = dict(storage_options or {})
    # `datasets` also takes options keyed by protocol.
    by_protocol = {key: options.pop(key) for key in fsspec.available_protocols() if key in options}
    if is_in_repository(url):
        from tokpack.storage.hub_files import HubFiles

        return HubFiles(**options | by_protocol.get(protocol, {})), HubFiles._strip_protocol(url)
    try:
        return fsspec.url_to_fs(url, **options, **by_protocol.get(protocol, {}))
    except (ImportError, ValueError) as error:
        remedy = "Install tokpack's s3 extra." if protocol == "s3" else "Check the URL."
        raise TokpackError(f"Cannot open {shown(url)}: {first_line(error)}. {remedy}") from error


def is_in_repository(location: Location) -> bool:
    """Whether a location is in a Hub repository. A bucket there is an object store like any other."""
    return re.match("hf://(?!buckets/)", os.fspath(location)) is not None


def shown(location: Location) -> str:
    """A location without the credentials that a URL's user and query can hold."""
    url = os.fspath(location)
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url) if "://" in url else url


def files_under(folder: Location, data_files: Any) -> Any:
    """`data_files`, in any of its shapes, with relative paths taken from `folder`."""
    if isinstance(data_files, Mapping):
        return {split: files_under(folder, files) for split, files in data_files.items()}
    if isinstance(data_files, list | tuple):
        return [files_under(folder, file) for file in data_files]
    return data_files if data_files is None else join_location(folder, data_files)


def join_location(folder: Location, path: Location) -> str:
    """`path` under `folder`, unless it is absolute. Local paths follow this system's rules."""
    return os.fspath(path) if "://" in os.fspath(path) else _rules(folder).join(folder, path)


def split_location(location: str) -> tuple[str, str]:
    return _rules(location).split(location)


def _rules(location: Location) -> Any:
    return posixpath if "://" in os.fspath(location) else os.path


def common_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071 (characters are meant, not folders)


def as_path(name: str) -> str:
    """A relative path that is taken for no flag, home folder, protocol or split."""
    return name if re.match(r"\w[^:]*$", name) and name != "train" else f"./{name}"
