"""Which files of a repository a push removes, and when it must not go ahead."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from tokpack.core.errors import TokpackError, listing, named
from tokpack.formats.provenance import listed_files
from tokpack.hub.locating import OWN_FOLDERS, config_prefix
from tokpack.output.card import CARD, by_config

# As tokpack and `push_to_hub` name them. Old versions of the latter add a hash.
_SHARD = re.compile(r"(.+/)?[\w.]+-\d{5,}-of-\d{5,}(-\w+)?\.parquet")
_ROWS = re.compile(r"[^.].*\.(parquet|arrow|jsonl|csv|tsv|json\.\w+)(\.\w+)?")


def stale_files(
    repo_id: str,
    paths: Collection[str],
    metadata: Mapping[str, Any],
    config: str,
    before: Mapping[str, Any] | None,
    after: Mapping[str, Any],
) -> list[str]:
    """`paths` and `metadata` are the repository's. The config's provenance is `before` the push."""
    prefix, configs = config_prefix(config), by_config(metadata, "configs")
    own_patterns = _patterns(configs.pop(config, {}))
    other_patterns = [pattern for entry in configs.values() for pattern in _patterns(entry)]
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
    if in_the_way := [p for p in foreign if p in new or (p.startswith(folders) and "/." not in p)]:
        raise TokpackError(
            f"{repo_id} holds files that are not this config's where its own would go: "
            f"{listing(in_the_way, 3)}. Move them, or push under another name with "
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


def _patterns(entry: Mapping[str, Any]) -> list[str]:
    folder = f"{str(entry['data_dir']).rstrip('/')}/" if entry.get("data_dir") else ""
    return [folder + pattern for pattern in _flat(entry.get("data_files", "*" if folder else []))]


def _flat(files: Any) -> list[str]:
    """A config's `data_files` may be a pattern, a list of them, or a list of splits with either."""
    if isinstance(files, Mapping):
        return _flat(files.get("path", []))
    return [p for file in files for p in _flat(file)] if isinstance(files, list) else [str(files)]


def _matches(path: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)
