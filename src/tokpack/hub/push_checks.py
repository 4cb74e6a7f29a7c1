"""Checks before a push sends anything: the Hub's limits, and which files it may remove."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from huggingface_hub import HfApi

from tokpack.core.errors import TokpackError, listing, named
from tokpack.formats.locating import OWN_FOLDERS, config_prefix
from tokpack.formats.manifest import MANIFEST
from tokpack.formats.provenance import listed_files
from tokpack.output.card import CARD, by_config
from tokpack.storage.retries import request, status_of, with_retries

MAX_IN_FOLDER = 10_000
MAX_IN_REPOSITORY = 100_000
_TEXT_BYTES_PER_TOKEN = 5
# The shard names of tokpack and of `push_to_hub`, whose old versions add a hash.
_SHARD = re.compile(r"(.+/)?[\w.]+-\d{5,}-of-\d{5,}(-\w+)?\.parquet")
_ROWS = re.compile(r"[^.].*\.(parquet|arrow|jsonl|csv|tsv|json\.\w+)(\.\w+)?")


def check_card(api: HfApi, card: str, label: str) -> None:
    """Have the Hub validate a card now. Its client would do so only after the upload."""
    url, asked = f"{api.endpoint}/api/validate-yaml", {"content": card, "repoType": "dataset"}
    try:
        with_retries(lambda: request("POST", url, api.token, json=asked), is_first=True)
    except Exception as error:
        if status_of(error) != 400:
            raise
        reason = " ".join(str(getattr(error, "server_message", None) or error).split())
        raise TokpackError(
            f"The Hub refuses the {CARD} of {label}: {reason[:300].rstrip('.')}. "
            "Fix that and push again: nothing was sent."
        ) from error


def check_counts(paths: Iterable[str], provenance: Mapping[str, Any], label: str) -> None:
    """Refuse a push after which the repository's `paths` would exceed the Hub's limits."""
    folders = Counter(map(posixpath.dirname, paths))
    (folder, most), total = folders.most_common(1)[0], folders.total()
    shards = sum(len(split["shards"]) for split in provenance["splits"].values())
    if most > MAX_IN_FOLDER:
        problem = f"{most:,} files in {folder}/, and the Hub allows {MAX_IN_FOLDER:,} in a folder"
    elif total > MAX_IN_REPOSITORY:
        problem = f"{total:,} files in the repository, and the Hub advises {MAX_IN_REPOSITORY:,}"
    else:
        return
    # Aim for half the limit, since each split is cut on its own and units are not all alike.
    files_a_shard = 1 + (MANIFEST in provenance)
    room = MAX_IN_REPOSITORY - (total - shards * files_a_shard)
    wanted = min(MAX_IN_FOLDER, room // files_a_shard) // 2
    unit_bytes = provenance["recipe"].get("unit_bytes")
    if wanted < 1 or shards <= wanted:
        remedy = "Push to another repository."
    elif unit_bytes is None:
        remedy = "Build it with fewer rows, or in several configs."
    else:
        # Units are larger than `unit_bytes` where the input cannot be cut that finely.
        tokens = sum(split["ledger"]["row_tokens"] for split in provenance["splits"].values())
        sources = [source for found in provenance.get("sources", {}).values() for source in found]
        sizes = unit_bytes * shards, sum(s["size"] for s in sources), tokens * _TEXT_BYTES_PER_TOKEN
        enough = 2 ** (max(sizes) // wanted).bit_length()
        remedy = f"Build it with {named('unit_bytes', enough)}."
    raise TokpackError(f"Pushing {label} would put {problem}. Nothing was sent. {remedy}")


def stale_files(
    repo_id: str,
    paths: Collection[str],
    metadata: Mapping[str, Any],
    config: str,
    before: Mapping[str, Any] | None,
    after: Mapping[str, Any],
) -> list[str]:
    """The repository's `paths` to remove as the config's provenance goes from `before` to `after`."""
    prefix, configs = config_prefix(config), by_config(metadata, "configs")
    own_patterns = _patterns(configs.pop(config, {}))
    other_patterns = [pattern for other in configs.values() for pattern in _patterns(other)]
    listed = listed_files(before) if before else {}
    # Whatever a provenance lists, the card and other configs' folders are not this config's.
    own = {
        prefix + path
        for path in listed
        if path != CARD and ("/" not in path or path.partition("/")[0] in OWN_FOLDERS)
    }.intersection(paths)
    # Shards with no provenance, from `push_to_hub`, are this config's unless another reads them.
    own |= {
        path
        for path in paths
        if _SHARD.fullmatch(path)
        and (path.startswith(f"{prefix}data/") or _matches(path, own_patterns))
        and path.startswith(prefix or "data/")
        and not _matches(path, other_patterns)
    }
    new = {prefix + path for path in listed_files(after)}
    foreign = sorted({*paths} - own)
    # Beside the config's files, these would be read as its rows or make `verify` fail.
    folders = tuple({f"{prefix}{path.partition('/')[0]}/" for path in listed_files(after)})
    if conflicts := [p for p in foreign if p in new or (p.startswith(folders) and "/." not in p)]:
        raise TokpackError(
            f"{repo_id} holds files that are not this config's where its own would go: "
            f"{listing(conflicts, 3)}. Move them, or push under another name with "
            f"{named('config')}."
        )

    rows = [path for path in foreign if _ROWS.fullmatch(path)]
    if rows and prefix and not metadata.get("configs"):
        raise TokpackError(
            f"{repo_id} holds rows, such as {listing(rows[:1])}, that a first named config would "
            f"hide. List them under `configs` in its {CARD}, or push to another repository."
        )
    read = [path for path in foreign if _matches(path, other_patterns)]
    if read and not any(path.endswith(".parquet") for path in read):
        raise TokpackError(
            f"The other configs of {repo_id} are not Parquet ({listing(read, 1)}), and `datasets` "
            "reads a whole repository in one format. Push to another repository."
        )
    return sorted(own - new)


def _patterns(config: Mapping[str, Any]) -> list[str]:
    folder = f"{str(config['data_dir']).rstrip('/')}/" if config.get("data_dir") else ""
    return [folder + pattern for pattern in _flat(config.get("data_files", "*" if folder else []))]


def _flat(files: Any) -> list[str]:
    """A config's `data_files` may be a pattern, a list of them, or a list of splits with either."""
    if isinstance(files, Mapping):
        return _flat(files.get("path", []))
    return [p for file in files for p in _flat(file)] if isinstance(files, list) else [str(files)]


def _matches(path: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)
