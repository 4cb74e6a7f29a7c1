"""Change any number of a branch's files, so that its readers see all of the changes or none.

A few changes are one commit. The Hub may time out on a commit of more than 100 files, so more go to a
pull request, 100 at a time, and reach the branch when that is merged. The request's title holds a
hash of the changes and of their parent, by which a rerun finds it and adds what it lacks.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from tokpack.core.errors import TokpackError, counted, listing, log
from tokpack.core.hashing import digest, sha256
from tokpack.storage.hub_files import Info, Snapshot
from tokpack.storage.retries import status_of, with_retries

FILES_PER_COMMIT = 100
_PRECONDITION_FAILED = 412
_NOTICE = "`tokpack push` merges this when it is complete. If the push was stopped, run it again."


@dataclass(frozen=True)
class Addition:
    path: str
    content: Path | bytes
    sha256: str

    @classmethod
    def of(cls, path: str, content: bytes) -> "Addition":
        return cls(path, content, sha256(content))

    def is_in(self, files: Mapping[str, Info]) -> bool:
        if (file := files.get(self.path)) is None:
            return False
        if file.get("lfs"):
            return file["lfs"]["oid"] == self.sha256
        data = self.content if isinstance(self.content, bytes) else self.content.read_bytes()
        return file["oid"] == hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


# A string is a path to remove, which ends in a slash if it is a folder.
Change = Addition | str


def changes_to(
    files: Mapping[str, Info], additions: Sequence[Addition], stale: Sequence[str]
) -> list[Change]:
    """The changes that `files` still need. Removals come first, so no folder exceeds its limit."""
    removed = {path for path in stale if path in files}
    if len(removed) > FILES_PER_COMMIT:  # A whole folder is one change.
        for folder in {path.rpartition("/")[0] + "/" for path in removed}:
            inside = {path for path in files if path.startswith(folder)}
            if inside and inside <= removed:
                removed = (removed - inside) | {folder}
    return [*sorted(removed), *(addition for addition in additions if not addition.is_in(files))]


@dataclass(frozen=True)
class Branch:
    api: HfApi
    repo_id: str
    name: str

    def head(self, revision: str | None = None) -> str:
        where: dict[str, Any] = {"revision": revision or self.name, "expand": ["sha"]}
        return str(with_retries(lambda: self.api.dataset_info(self.repo_id, **where)).sha)

    def files(self, commit: str) -> dict[str, Info]:
        snapshot = Snapshot(self.api.endpoint, self.api.token, "datasets", self.repo_id, commit)
        return {item["path"]: item for item in snapshot.tree() if item["type"] == "file"}

    def change(
        self,
        parent: str,
        files: Mapping[str, Info],
        additions: Sequence[Addition],
        stale: Sequence[str],
        title: str,
    ) -> str | None:
        """Commit and return the new head, or None if the branch has moved and must be read again."""
        changes = changes_to(files, additions, stale)
        try:
            # A revision that is itself a pull request cannot be the target of another.
            if len(changes) > FILES_PER_COMMIT and not self.name.startswith("refs/pr/"):
                push_id = digest([parent, [(a.path, a.sha256) for a in additions], stale])[:16]
                request = _PullRequest(self, f"{title} on {self.name}, push ", push_id)
                request.fill(parent, changes, additions, stale)
                request.merge(parent)
                return None
            for start in range(0, len(changes), FILES_PER_COMMIT):
                batch = changes[start : start + FILES_PER_COMMIT]
                parent = self.add(batch, title, self.name, parent)
            return parent
        except Exception as error:
            # A retried commit whose first response was lost gets this status too.
            if status_of(error) != _PRECONDITION_FAILED:
                raise
            return None

    def add(self, changes: Sequence[Change], title: str, revision: str, parent: str) -> str:
        operations = self.upload(changes, revision)
        return with_retries(lambda: self.commit(operations, title, revision, parent)).oid

    def upload(self, changes: Sequence[Change], revision: str) -> list[Any]:
        """Send large files to the Hub's store, where no reader sees them and none is sent twice."""
        additions = [change for change in changes if isinstance(change, Addition)]
        sent = [CommitOperationAdd(addition.path, addition.content) for addition in additions]
        with_retries(
            lambda: self.api.preupload_lfs_files(
                self.repo_id, sent, repo_type="dataset", revision=revision, free_memory=False
            )
        )
        # The client would leave these out of the commit silently.
        if ignored := [add.path_in_repo for add in sent if getattr(add, "_should_ignore", False)]:
            raise TokpackError(
                f"The .gitignore of {self.repo_id} excludes {listing(ignored, 3)}. "
                "Edit it on the Hub, and push again."
            )
        for addition, operation in zip(additions, sent, strict=True):
            if operation.upload_info.sha256.hex() != addition.sha256:
                raise changed_during_push(str(addition.content))
        return [*(CommitOperationDelete(path) for path in changes if isinstance(path, str)), *sent]

    def commit(
        self, operations: list[Any], title: str, revision: str, parent: str, **options: Any
    ) -> Any:
        return self.api.create_commit(
            self.repo_id,
            operations,
            commit_message=title,
            repo_type="dataset",
            revision=revision,
            parent_commit=parent,
            **options,
        )


class _PullRequest:
    def __init__(self, branch: Branch, title_prefix: str, push_id: str) -> None:
        self._branch, self._api, self._repo_id = branch, branch.api, branch.repo_id
        self._title_prefix, self._title = title_prefix, title_prefix + push_id
        # Anyone may open a request with this title, so only the user's own are looked at.
        self._user = with_retries(self._api.whoami)["name"]
        self._number = with_retries(self._find)

    def fill(
        self,
        parent: str,
        changes: list[Change],
        additions: Sequence[Addition],
        stale: Sequence[str],
    ) -> None:
        branch, total, head = self._branch, len(changes), parent
        if self._number is not None:
            head = branch.head(self._revision)
            changes = changes_to(branch.files(head), additions, stale)
            missing = counted(len(changes), "file")
            log.info("Resuming pull request %d, which lacks %s.", self._number, missing)
        for start in range(0, len(changes), FILES_PER_COMMIT):
            batch = changes[start : start + FILES_PER_COMMIT]
            done = max(total - len(changes), 0) + start
            log.info("Sending files %d to %d of %d.", done + 1, done + len(batch), total)
            head = self._add(batch, head)

    def merge(self, parent: str) -> None:
        """Merge unless the branch has moved, as it has after a merge whose response was lost."""
        number, branch = self._number, self._branch
        assert number is not None

        def once() -> None:
            if branch.head() == parent:
                self._api.merge_pull_request(self._repo_id, number, repo_type="dataset")

        try:
            with_retries(once)
        except Exception:
            if branch.head() == parent:
                raise

    @property
    def _revision(self) -> str:
        return f"refs/pr/{self._number}"

    def _add(self, batch: list[Change], head: str) -> str:
        branch = self._branch
        if self._number is not None:
            return branch.add(batch, f"Change {counted(len(batch), 'file')}", self._revision, head)
        operations = branch.upload(batch, branch.name)

        def open_once() -> str:
            self._number = self._find()  # An earlier try may have lost only its response.
            if self._number is not None:
                return branch.head(self._revision)
            options = {"create_pr": True, "commit_description": _NOTICE}
            commit = branch.commit(operations, self._title, branch.name, head, **options)
            self._number = commit.pr_num
            return commit.oid

        return with_retries(open_once)

    def _find(self) -> int | None:
        """Return this pull request's number, and close any that earlier pushes of the config left."""
        requests = self._api.get_repo_discussions(
            self._repo_id,
            author=self._user,
            discussion_type="pull_request",
            discussion_status="open",
            repo_type="dataset",
        )
        number = None
        for request in list(requests):
            if request.author != self._user or not request.title.startswith(self._title_prefix):
                continue
            if number is None and request.title == self._title:
                number = request.num
            else:
                self._api.change_discussion_status(
                    self._repo_id, request.num, "closed", repo_type="dataset"
                )
        return number


def changed_during_push(label: str) -> TokpackError:
    return TokpackError(f"{label} changed during the push, so nothing was published. Push again.")
