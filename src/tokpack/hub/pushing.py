"""Publish an output folder as one config of a Hub repository.

What to add, what to remove and the merged card are all decided from one commit of the branch. If the
branch moves meanwhile they are decided again, and what was sent is not sent twice.
"""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokpack.core.errors import TokpackError, first_line, log, named, printable, shorten, warn
from tokpack.formats import FORMATS
from tokpack.formats.locating import config_prefix, repository_folder
from tokpack.formats.provenance import PROVENANCE, listed_files, read_provenance
from tokpack.hub.card_merging import merge_cards
from tokpack.hub.committing import Addition, Branch, changed_during_push
from tokpack.hub.push_checks import check_card, check_counts, stale_files
from tokpack.output.card import CARD, make_card, read_card, split_card
from tokpack.output.options import OutputOptions
from tokpack.output.verification import verify_folder
from tokpack.output.writing import write_folder
from tokpack.planning.export import resolve_export
from tokpack.recipes.export import Export
from tokpack.storage.folder import Folder
from tokpack.storage.retries import explained, status_of, with_retries
from tokpack.storage.urls import shown

_PUSHED_CARDS = ".tokpack-cards"
# How often to start again from a commit that was made meanwhile.
_ATTEMPTS = 8


def push(
    folder: Any,
    repo_id: str,
    *,
    config: str | None = None,
    private: bool = False,
    revision: str | None = None,
    token: str | None = None,
) -> str:
    """Verify an output folder, publish it on the Hub all at once, and return the commit's id.

    The repository and the branch `revision` are made if they are missing. The push replaces one
    `config`, and keeps the others and the card's edits. After a failure, call it again. A `Dataset` or a
    `DatasetDict` of rows is exported to a temporary folder, which is then pushed.

    >>> import tokpack
    >>> tokpack.push("rows", "me/rows", config="gpt2-1024", private=True)
    Traceback (most recent call last):
    tokpack.TokpackError: rows is not a local folder. Give the folder that `tokpack build` wrote.
    """
    config_prefix(config)
    if not isinstance(folder, str | os.PathLike):
        with tempfile.TemporaryDirectory() as exported:
            write_folder(resolve_export(Export(cache=folder)), OutputOptions(out=exported))
            return push(
                exported, repo_id, config=config, private=private, revision=revision, token=token
            )
    if not Path(folder).is_dir():
        raise TokpackError(
            f"{shown(folder)} is not a local folder. Give the folder that `tokpack build` wrote."
        )
    source = Folder.at(folder)
    provenance = read_provenance(source)
    if not FORMATS[kind := provenance["format"]].holds_rows:
        raise TokpackError(
            f"{source.label} has the format {shorten(kind)}, which `datasets` cannot load from the "
            f"Hub. Build it without {named('format')}, or send its files with `hf upload`."
        )
    try:
        validate_repo_id(str(repo_id))
    except HFValidationError as error:
        raise TokpackError(f"{first_line(error)}. Give USER/NAME.") from None
    if not (token or get_token()):
        raise TokpackError(
            "There is no Hub token. Run `hf auth login`, or set HF_TOKEN to one that may write."
        )
    check_counts([PROVENANCE, *listed_files(provenance)], provenance, source.label)
    provenance = verify_folder(source)
    card = read_card(source) or make_card(provenance, None, None)
    split_card(card)  # Broken YAML is refused before a repository is made.

    try:
        api = HfApi(token=token, library_name="tokpack")
        check_card(api, card, source.label)
        branch = _prepare_branch(api, repo_id, private, revision)
        return _Push(branch, config or "default", source, provenance, card).run()
    except TokpackError:
        raise
    except Exception as error:  # The client and its HTTP library share no error type.
        raise _explained(error, repo_id) from error


def _prepare_branch(api: HfApi, repo_id: str, private: bool, revision: str | None) -> Branch:
    # None leaves it to the organisation, which may allow only private repositories.
    url = with_retries(
        lambda: api.create_repo(
            repo_id, repo_type="dataset", private=private or None, exist_ok=True
        )
    )
    if private and not with_retries(lambda: api.dataset_info(url.repo_id)).private:
        raise TokpackError(
            f"{url.repo_id} exists and is public, so nothing was sent. "
            "Make it private in its settings, or push to another repository."
        )
    branch = Branch(api, url.repo_id, revision or "main")
    if revision is not None:
        try:
            branch.head()
        except RevisionNotFoundError:
            where: dict[str, Any] = {"branch": revision, "repo_type": "dataset"}
            with_retries(lambda: api.create_branch(url.repo_id, **where, exist_ok=True))
    return branch


@dataclass(frozen=True)
class _Push:
    branch: Branch
    config: str
    source: Folder
    provenance: Mapping[str, Any]
    card: str

    def run(self) -> str:
        repo_id, first = self.branch.repo_id, self.branch.head()
        for attempt in range(_ATTEMPTS):
            if commit := self._change(self.branch.head() if attempt else first):
                state = "was already at" if commit == first else "is now at"
                url = f"{self.branch.api.endpoint}/datasets/{repo_id}/commit/{commit}"
                log.info("%s %s %s", printable(self.source.label), state, url)
                return commit
        raise TokpackError(f"Others keep committing to {repo_id}. Push again when they stop.")

    def _change(self, parent: str) -> str | None:
        prefix, api, repo_id = config_prefix(self.config), self.branch.api, self.branch.repo_id
        files = self.branch.files(parent)
        root = repository_folder(repo_id, parent, "", api.token)
        base_path = f"{_PUSHED_CARDS}/{self.config}.md"
        base, on_hub = (
            read_card(root, path) if path in files else "" for path in (base_path, CARD)
        )
        try:
            metadata = split_card(on_hub)[0]
        except TokpackError as error:
            raise TokpackError(f"In {repo_id} on the Hub: {error}") from None
        stored = prefix + PROVENANCE
        before = read_provenance(root, stored) if stored in files else None
        stale = stale_files(repo_id, files, metadata, self.config, before, self.provenance)
        card = merge_cards(base, on_hub, self.card, self.provenance, self.config)
        if card not in (self.card, on_hub):
            check_card(api, card, f"{repo_id}, as merged with that of {self.source.label}")

        additions = [
            *(
                Addition(prefix + path, Path(self.source.url, path), listed["sha256"])
                for path, listed in listed_files(self.provenance).items()
            ),
            Addition.of(stored, self.source.read(PROVENANCE)),
            Addition.of(base_path, self.card.encode()),
            Addition.of(CARD, card.encode()),
        ]
        if read_provenance(self.source) != self.provenance:
            raise changed_during_push(f"{self.source.label}/{PROVENANCE}")
        after = {*files, *(addition.path for addition in additions)}.difference(stale)
        check_counts(after, self.provenance, self.source.label)
        title = f"{'Replace' if before else 'Add'} the {self.config} config with tokpack"
        commit = self.branch.change(parent, files, additions, stale, title)
        if commit and before and before["fingerprint"] != self.provenance["fingerprint"]:
            warn(
                f"That replaced other rows in the config {self.config!r}, which remain at the "
                f"revision {parent}. To keep both, push each with its own {named('config')}."
            )
        return commit


def _explained(error: Exception, repo_id: str) -> TokpackError:
    remedy = "Fix that and push again: what was sent is kept."
    if (status := status_of(error)) == 403:
        remedy = "Use a token that may write to it, and check the user or organisation."
    elif status not in (400, 401, 404, 422):
        remedy = ""
    again = "" if remedy else " A rerun sends only what is missing."
    return TokpackError(f"Cannot push to {repo_id}: {explained(error, remedy)}{again}")
