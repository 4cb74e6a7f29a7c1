"""Find a built dataset: a folder, a URL, or one config of a Hub repository."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokpack.core.errors import TokpackError, listing, named
from tokpack.formats.manifest import MANIFEST_FOLDER
from tokpack.formats.provenance import PROVENANCE
from tokpack.storage.folder import Folder
from tokpack.storage.retries import explaining, with_retries
from tokpack.storage.urls import Location

OWN_FOLDERS = ("data", "tokenizer", "vocab", MANIFEST_FOLDER)


def config_prefix(config: str | None) -> str:
    """Where a config's files lie in a repository. The default one has the root."""
    if config in (None, "default"):
        return ""
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", str(config)) or config in OWN_FOLDERS:
        raise TokpackError(
            f"{config!r} cannot name a config. Use letters, digits, - and _, and none of the "
            "folder names data, tokenizer and vocab."
        )
    return f"{config}/"


def open_dataset(
    location: Location,
    config: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Folder:
    """A repository is pinned to one commit, so that no push changes it under a reader."""
    name, prefix = os.fspath(location), config_prefix(config)
    if "://" in name or Path(name).exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        if revision is not None:
            raise TokpackError(f"{name} is not a Hub repository, so it has no revision.")
        return Folder.at(
            f"{name.rstrip('/')}/{prefix}".rstrip("/") if prefix else name, storage_options
        )
    from huggingface_hub import HfApi  # Its import would add a twentieth to a small build.

    with explaining(f"{name} is no folder, and the Hub did not give it"):
        api = HfApi(token=token)
        info = with_retries(lambda: api.dataset_info(name, revision=revision), is_first=True)
    paths = [file.rfilename.rpartition("/") for file in info.siblings or []]
    configs = [parent or "default" for parent, _, base in paths if base == PROVENANCE]
    if configs and (config or "default") not in configs:
        raise TokpackError(
            f"{name} has no tokpack config {config or 'default'!r}. Name one with "
            f"{named('config')}: {listing(configs)}."
        )
    return repository_folder(name, str(info.sha), prefix, token)


def repository_folder(repo_id: str, commit: str, prefix: str, token: str | bool | None) -> Folder:
    url = f"hf://datasets/{repo_id}@{commit}/{prefix}".rstrip("/")
    return Folder(url, f"{repo_id}/{prefix}".rstrip("/"), {"token": token})
