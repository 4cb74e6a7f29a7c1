"""What the test Hub answers, and the dataset repositories that it holds in memory.

It was written from the clients' source: creation, branches, pull requests, pre-upload, LFS, commits,
paged trees and ranged reads. It has no multipart upload. It accepts Xet's uploads, but cannot put a
file together from them.
"""

import base64
import functools
import hashlib
import json
import math
import posixpath
import re
import uuid
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

USER = "me"
WRITE_TOKEN, READ_TOKEN = "dummy-write", "dummy-read"
_DATE = "2025-01-01T00:00:00.000Z"
_REPO = r"(?P<name>[\w.-]+/[\w.-]+)"
_API = rf"/api/datasets/{_REPO}"
_ROUTES = {
    "create": r"POST /api/repos/create",
    "validate": r"POST /api/validate-yaml",
    "whoami": r"GET /api/whoami-v2",
    "discussions": rf"GET {_API}/discussions",
    "merge": rf"POST {_API}/discussions/(?P<number>\d+)/merge",
    "status": rf"POST {_API}/discussions/(?P<number>\d+)/status",
    "info": rf"GET {_API}(/revision/(?P<revision>[^/]+))?",
    "tree": rf"GET {_API}/tree/(?P<revision>[^/]+)(/(?P<path>.*))?",
    "paths_info": rf"POST {_API}/paths-info/(?P<revision>[^/]+)",
    "commits": rf"GET {_API}/commits/(?P<revision>[^/]+)",
    "branch": rf"POST {_API}/branch/(?P<branch>[^/]+)",
    "preupload": rf"POST {_API}/preupload/(?P<revision>[^/]+)",
    "commit": rf"POST {_API}/commit/(?P<revision>[^/]+)",
    "batch": rf"POST /datasets/{_REPO}\.git/info/lfs/objects/batch",
    "store": r"PUT /store/(?P<oid>\w+)",
    "xet_token": rf"GET {_API}/xet-write-token/(?P<revision>[^/]+)",
    "xet_upload": r"POST /v1/(xorbs/.+|shards)",
    "resolve": rf"(GET|HEAD) /datasets/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
}


@functools.lru_cache(2**14)
def sha256(data):
    return hashlib.sha256(data).hexdigest()


def _is_lfs(path):
    return path.endswith((".parquet", ".safetensors", ".gz"))


@functools.lru_cache(2**14)
def _blob_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def _etag(path, data):
    return sha256(data) if _is_lfs(path) else _blob_id(data)


@dataclass
class PullRequest:
    title: str
    target: str
    base: str
    author: str = USER
    status: str = "open"


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    pulls: dict = field(default_factory=dict)
    gated: bool = False
    # Every commit that a reader of main could have seen.
    history: list = field(default_factory=list)

    def files(self, revision="main"):
        return self.commits[self.branches.get(revision, revision)]

    def commit(self, changes, branch="main", commit=None):
        """`changes` gives each path its new bytes, or None to remove it."""
        files = (self.files(branch) if branch in self.branches else {}) | changes
        commit = commit or _blob_id(uuid.uuid4().bytes)
        self.commits[commit] = {path: data for path, data in files.items() if data is not None}
        self.branches[branch] = commit
        self.history += [commit] if branch == "main" else []
        return commit

    def open_pull(self, title, target="main", base=None, author=USER):
        number = len(self.pulls) + 1
        self.pulls[number] = PullRequest(title, target, base or self.branches[target], author)
        self.branches[f"refs/pr/{number}"] = self.pulls[number].base
        return number


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.answer = status, {"error": message}, headers


class Routes(BaseHTTPRequestHandler):
    def route(self, request):
        try:
            if self.token not in ("", WRITE_TOKEN, READ_TOKEN):
                raise Refusal(401, "Invalid credentials in Authorization header")
            for name, pattern in _ROUTES.items():
                if match := re.fullmatch(pattern, request):
                    parts = {key: unquote(part) for key, part in match.groupdict().items() if part}
                    answer = getattr(self, name)(**parts)
                    return answer if isinstance(answer, tuple) else (200, answer, {})
            raise Refusal(404, "Repository not found", "RepoNotFound")
        except Refusal as refusal:
            return refusal.answer

    def find(self, name, revision="main", write=False):
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and not self.token):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        if write:
            self.require_write(name)
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return repository, commit, repository.commits[commit]

    def require_write(self, name):
        if self.token != WRITE_TOKEN or not name.startswith(f"{USER}/"):
            raise Refusal(403 if self.token else 401, "You may not write here")

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        self.require_write(name)
        answer = {"url": f"{self.server.url}/datasets/{name}"}
        if name in self.server.repositories:
            return 409, answer | {"error": "You already created this dataset repo"}, {}
        self.server.create(
            name, private=asked.get("private") or asked.get("visibility") == "private"
        )
        return answer

    def validate(self):
        header = re.match(r"---\n(.*?)\n---", json.loads(self.body)["content"], re.DOTALL)
        if " " in str(yaml.safe_load(header[1]).get("license")):
            return 400, {"errors": [{"message": '"license" must be a known id'}]}, {}
        return {}

    def whoami(self):
        return {"name": USER, "type": "user"}

    def discussions(self, name):
        found = [
            {
                "num": number,
                "title": pull.title,
                "author": {"name": pull.author},
                "status": pull.status,
                "createdAt": _DATE,
                "repo": {"name": name, "type": "dataset"},
                "isPullRequest": True,
            }
            for number, pull in self.find(name)[0].pulls.items()
            if self.query.get("status", [pull.status]) == [pull.status]
            and self.query.get("author", [pull.author]) == [pull.author]
        ]
        return {"count": len(found), "start": 0, "discussions": found}

    def open_pull(self, name, number):
        repository = self.find(name, write=True)[0]
        if (pull := repository.pulls[int(number)]).status != "open":
            raise Refusal(400, "The pull request is not open")
        return repository, pull

    def status(self, name, number):
        status = self.open_pull(name, number)[1].status = json.loads(self.body)["status"]
        event = {"id": "1", "type": "status-change", "createdAt": _DATE}
        return {"newStatus": event | {"data": {"status": status}}}

    def merge(self, name, number):
        repository, pull = self.open_pull(name, number)
        base, theirs, ours = map(repository.files, (pull.base, pull.target, f"refs/pr/{number}"))
        changes = {p: ours.get(p) for p in base | ours if base.get(p) != ours.get(p)}
        if any(theirs.get(path) not in (base.get(path), data) for path, data in changes.items()):
            raise Refusal(409, "The pull request has conflicts")
        repository.commit(changes, pull.target)
        pull.status = "merged"
        return {}

    def info(self, name, revision="main"):
        repository, commit, files = self.find(name, revision)
        siblings = [{"rfilename": path} for path in sorted(files)]
        return {"id": name, "sha": commit, "private": repository.private, "siblings": siblings}

    def commits(self, name, revision):
        commit = {"id": self.find(name, revision)[1], "authors": [], "title": "", "message": ""}
        return [commit | {"date": _DATE}]

    def entries(self, name, revision):
        entries = {}
        for path, data in sorted(self.find(name, revision)[2].items()):
            for slash in re.finditer("/", path):
                folder = path[: slash.start()]
                entries[folder] = {"type": "directory", "path": folder, "oid": "0" * 40}
            entries[path] = {"type": "file", "path": path, "size": len(data), "oid": _blob_id(data)}
            if _is_lfs(path):
                entries[path]["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": 130}
        return entries

    def tree(self, name, revision, path=""):
        entries, prefix = self.entries(name, revision), f"{path}/".lstrip("/")
        if path and entries.get(path, {}).get("type") != "directory":
            raise Refusal(404, "No such folder", "EntryNotFound")
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        found = [
            entry
            for inner, entry in entries.items()
            if inner.startswith(prefix) and (recursive or "/" not in inner[len(prefix) :])
        ]
        start = int(self.query.get("cursor", [0])[0])
        stop = start + self.server.limits.page
        url = f"{self.server.url}{urlsplit(self.path).path}?recursive={recursive}&cursor={stop}"
        link = {"Link": f'<{url}>; rel="next"'} if stop < len(found) else {}
        return 200, found[start:stop], link

    def paths_info(self, name, revision):
        entries = self.entries(name, revision)
        return [entries[p] for p in parse_qs(self.body.decode())["paths"] if p in entries]

    def branch(self, name, branch):
        repository, commit, _ = self.find(name, write=True)
        if branch in repository.branches:
            raise Refusal(409, "Reference already exists")
        repository.branches[branch] = commit
        return {}

    def preupload(self, name, revision):
        files = self.find(name, revision, write=True)[2]
        ignored = files.get(".gitignore", b"").decode().split()
        answers = [
            {
                "path": path,
                "uploadMode": "lfs" if _is_lfs(path) else "regular",
                "shouldIgnore": any(fnmatch(path, pattern) for pattern in ignored),
                "oid": _etag(path, files[path]) if path in files else None,
            }
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        return {"files": answers}

    def batch(self, name):
        self.find(name, write=True)
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.server.store:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/store/{entry['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, oid):
        if sha256(self.body) != oid:
            raise Refusal(400, "The content does not have this hash")
        self.server.store[oid] = self.body
        self.server.stored.append(oid)
        self.server.bytes_in += len(self.body)
        return {}

    def xet_token(self, name, revision):
        self.find(name, revision, write=True)
        return {"casUrl": self.server.url, "accessToken": WRITE_TOKEN, "exp": 2**33}

    def xet_upload(self):
        self.server.bytes_in += len(self.body)
        return {"was_inserted": True, "result": 1}

    def commit(self, name, revision):
        repository, parent, files = self.find(name, revision, write=True)
        if revision not in repository.branches:
            raise Refusal(400, "Only a branch takes commits")
        header, *lines = map(json.loads, self.body.splitlines())
        limits, opens_pull = self.server.limits, "create_pr" in self.query
        asked_parent = header["value"].get("parentCommit", parent)
        if opens_pull:
            files = repository.files(asked_parent)
        elif asked_parent != parent:
            raise Refusal(412, "A commit has happened since")
        elif revision.startswith("refs/pr/"):
            self.open_pull(name, revision.rpartition("/")[2])
        left, seconds = self.server.spend(name, limits.commits, limits.commit_window)
        if left < 0:
            when = f"{seconds} seconds" if seconds < 60 else f"{math.ceil(seconds / 60)} minutes"
            raise Refusal(429, f"Too many commits. You can retry this action in {when}.")
        if len(lines) > limits.files_a_commit:
            raise Refusal(413, f"A commit of {len(lines)} files is too large")
        changes = {}
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file":
                changes[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile" and value["oid"] in self.server.store:
                changes[value["path"]] = self.server.store[value["oid"]]
            elif kind == "deletedFile" and value["path"] in files:
                changes[value["path"]] = None
            elif kind == "deletedFolder":
                changes |= {path: None for path in files if path.startswith(value["path"])}
            else:
                raise Refusal(422, f"Cannot apply {kind} to {value['path']}")
        kept = [path for path, data in (files | changes).items() if data is not None]
        fullest = max(Counter(map(posixpath.dirname, kept)).values())
        if fullest > limits.files_a_folder or len(kept) > limits.files_a_repository:
            raise Refusal(400, "Too many files")
        page, pull = f"{self.server.url}/datasets/{name}", {}
        if opens_pull:
            number = repository.open_pull(header["value"]["summary"], revision, asked_parent)
            revision, pull = f"refs/pr/{number}", {"pullRequestUrl": f"{page}/discussions/{number}"}
        commit = repository.commit(changes, revision)
        self.server.commit_sizes.append(len(lines))
        return {"commitOid": commit, "commitUrl": f"{page}/commit/{commit}"} | pull

    def resolve(self, name, revision, path):
        repository, commit, files = self.find(name, revision)
        if repository.gated and path != "README.md" and self.token != WRITE_TOKEN:
            said = f"Access to dataset {name} is restricted to those who accept its terms"
            raise Refusal(403 if self.token else 401, said, "GatedRepo")
        if path not in files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        status, data = 200, files[path]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_etag(path, data)}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            status, data = 206, data[start : last + 1]
        if self.command == "GET":
            self.server.served.append((path, len(data)))
        return status, data, headers
