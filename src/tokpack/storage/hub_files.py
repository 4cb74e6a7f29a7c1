"""The files of Hub repositories, as a filesystem that spends few API calls.

The client's own filesystem lists again in each process and after each `invalidate_cache`, and takes
a 429 for a missing file. Here a revision is resolved to a commit, and a folder of a commit is listed
once. What `info` returns is enough to read the file in any process, with no API call.
Writing is left to the client.
"""

import functools
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile
from huggingface_hub import constants

from tokpack.core.errors import TokpackError
from tokpack.storage.retries import ShortAnswer, explaining, request, status_of, with_retries

Info = dict[str, Any]
_PATH = re.compile(
    r"(?P<root>(?:(?P<kind>datasets|spaces|models)/)?(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+))?)(?:/(?P<inner>.*))?",
    re.DOTALL,
)


class Snapshot(NamedTuple):
    """One commit of a repository, as one token sees it."""

    endpoint: str
    token: Any
    kind: str
    repo: str
    commit: str

    def tree(self, folder: str = "", recursive: bool = True) -> list[Info]:
        """Files and folders, as the Hub describes them. Each page is tried again on its own."""
        url: str | None = (
            f"{self.endpoint}/api/{self.kind}/{self.repo}/tree/{self.commit}/{quote(folder, '')}"
        ).rstrip("/") + f"?recursive={str(recursive).lower()}"
        items: list[Info] = []
        while url:
            page = with_retries(functools.partial(request, "GET", url, self.token))
            items += page.json()
            url = page.links.get("next", {}).get("url")
        return items

    def url(self, path: str) -> str:
        kind = "" if self.kind == "models" else f"{self.kind}/"
        return f"{self.endpoint}/{kind}{self.repo}/resolve/{self.commit}/{quote(path)}"


# They outlive a filesystem object, which is made anew for each use.
_commits: dict[Snapshot, str] = {}


@functools.lru_cache(maxsize=16)
def _folders(snapshot: Snapshot) -> dict[str, dict[str, Info]]:
    """What is in each folder that has been listed so far, by path."""
    return {}


class HubFiles(AbstractFileSystem):
    protocol = "hf"
    cachable = False

    def __init__(self, token: Any = None, endpoint: str | None = None, **_: Any) -> None:
        super().__init__()
        self.token, self.endpoint = token, (endpoint or constants.ENDPOINT).rstrip("/")

    def invalidate_cache(self, path: str | None = None) -> None:
        _commits.clear()

    def snapshot(self, path: str) -> tuple[Snapshot, str, str]:
        """The commit that `path` lies in, the prefix that names it, and the rest."""
        if not (match := _PATH.fullmatch(self._strip_protocol(path))):
            raise TokpackError(f"hf://{path} is not like hf://datasets/USER/NAME/PATH. Check it.")
        revision = unquote(match["revision"] or "main")
        kind, repo = match["kind"] or "models", match["repo"]
        named = Snapshot(self.endpoint, self.token, kind, repo, revision)
        commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else _commits.get(named)
        if commit is None:
            url = f"{self.endpoint}/api/{kind}/{repo}/revision/{quote(revision, '')}"
            ask = functools.partial(request, "GET", url, self.token, params={"expand": "sha"})
            with explaining(f"Cannot read hf://{match['root']}"):
                answer = with_retries(ask, is_first=True)
            commit = _commits[named] = answer.json()["sha"]
        return named._replace(commit=commit), match["root"], match["inner"] or ""

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        snapshot, root, folder = self.snapshot(path)
        items = _listed(snapshot, root, folder, recursive=False).values()
        infos = [_described(snapshot, root, item) for item in items]
        return infos if detail else [info["name"] for info in infos]

    def find(self, path: str, maxdepth: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if maxdepth != 1 and self.isdir(path):
            _listed(*self.snapshot(path), recursive=True)  # One listing, and not one a folder.
        return super().find(path, maxdepth, *args, **kwargs)

    def info(self, path: str, **_: Any) -> Info:
        snapshot, root, inner = self.snapshot(path)
        if not inner:
            return {"name": root, "size": 0, "type": "directory"}
        item = _listed(snapshot, root, posixpath.dirname(inner), recursive=False).get(inner)
        if item is None:
            raise FileNotFoundError(f"hf://{root}/{inner}")
        return _described(snapshot, root, item)

    # fsspec's own versions of these three take any failure for a missing file.
    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def _type(self, path: str) -> str | None:
        try:
            return self.info(path)["type"]
        except FileNotFoundError:
            return None

    def _open(self, path: str, mode: str = "rb", **options: Any) -> AbstractBufferedFile:
        if mode != "rb":
            return self._for_writing().open(path, mode)
        info = self.info(path)
        return RangedFile(functools.partial(self.fetch, info), info["size"], **options)

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        self._for_writing().cp_file(path1, path2, **options)

    def rm_file(self, path: str) -> None:
        self._for_writing().rm_file(path)

    def rm(self, path: str, *arguments: Any, **options: Any) -> None:
        self._for_writing().rm(path, *arguments, **options)

    def _for_writing(self) -> Any:
        from huggingface_hub import HfFileSystem

        self.invalidate_cache()
        return HfFileSystem(endpoint=self.endpoint, token=self.token, skip_instance_cache=True)

    def fetch(self, info: Mapping[str, Any], start: int, stop: int) -> bytes:
        def once() -> bytes:
            headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            data = request("GET", info["hub_url"], self.token, headers).content
            if len(data) == info["size"]:  # A mirror may ignore the range.
                return data[start:stop]
            if len(data) != stop - start:
                raise ShortAnswer(f"{len(data):,} bytes came of {stop - start:,}")
            return data

        with explaining(f"Cannot read hf://{info['name']}"):
            return with_retries(once)


class RangedFile(AbstractBufferedFile):
    def __init__(self, fetch: Callable[[int, int], bytes], size: int, **options: Any) -> None:
        self._fetch = fetch
        super().__init__(None, "", "rb", size=size, **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        return self._fetch(start, end) if start < end else b""

    # fsspec compares files by asking their filesystem.
    __hash__, __eq__ = object.__hash__, object.__eq__


def _listed(snapshot: Snapshot, root: str, folder: str, recursive: bool) -> dict[str, Info]:
    folders = _folders(snapshot)

    def is_known(name: str) -> bool:
        inner = (path for path, item in folders.get(name, {}).items() if item["type"] != "file")
        return name in folders and (not recursive or all(map(is_known, inner)))

    def tree() -> list[Info]:
        try:
            return snapshot.tree(folder, recursive)
        except Exception as error:
            if status_of(error) == 404 and type(error).__name__.endswith("EntryNotFoundError"):
                return []
            raise

    if not is_known(folder):
        found: dict[str, dict[str, Info]] = {folder: {}}
        with explaining(f"Cannot read hf://{root}"):
            for item in tree():
                found.setdefault(posixpath.dirname(item["path"]), {})[item["path"]] = item
        folders |= found
    return folders[folder]


def _described(snapshot: Snapshot, root: str, item: Info) -> Info:
    info = {"name": f"{root}/{item['path']}", "size": item.get("size", 0), "type": item["type"]}
    if item["type"] != "file":
        return info
    hashes = {"blob_id": item["oid"], "sha256": (item.get("lfs") or {}).get("oid")}
    return info | hashes | {"hub_url": snapshot.url(item["path"])}
