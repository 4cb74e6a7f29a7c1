"""Refuse a push that the Hub would refuse, before anything is uploaded."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from huggingface_hub import HfApi

from tokpack.core.errors import TokpackError, named
from tokpack.output.card import CARD
from tokpack.storage.retries import request, status_of, with_retries

FILES_A_FOLDER = 10_000
FILES_A_REPOSITORY = 100_000
_TEXT_BYTES_A_TOKEN = 5


def check_card(api: HfApi, card: str, label: str) -> None:
    """The client asks this only as it commits the card, which is after the upload."""
    url, asked = f"{api.endpoint}/api/validate-yaml", {"content": card, "repoType": "dataset"}
    try:
        with_retries(lambda: request("POST", url, api.token, json=asked), is_first=True)
    except Exception as error:
        if status_of(error) != 400:
            raise
        said = " ".join(str(getattr(error, "server_message", None) or error).split())
        raise TokpackError(
            f"The Hub refuses the {CARD} of {label}: {said[:300].rstrip('.')}. "
            "Mend that and push again: nothing was sent."
        ) from error


def check_counts(paths: Iterable[str], provenance: Mapping[str, Any], label: str) -> None:
    """`paths` are all that the repository would hold."""
    folders = Counter(map(posixpath.dirname, paths))
    (folder, most), total = folders.most_common(1)[0], folders.total()
    shards = sum(len(split["shards"]) for split in provenance["splits"].values())
    if most > FILES_A_FOLDER:
        problem = f"{most:,} files in {folder}/, and the Hub allows {FILES_A_FOLDER:,} in a folder"
    elif total > FILES_A_REPOSITORY:
        problem = f"{total:,} files in the repository, and the Hub advises {FILES_A_REPOSITORY:,}"
    else:
        return
    # Half the room, since each split is cut on its own and units are not all alike.
    wanted = min(FILES_A_FOLDER, FILES_A_REPOSITORY - (total - shards)) // 2
    unit_bytes = provenance["recipe"].get("unit_bytes")
    if wanted < 1 or shards <= wanted:
        remedy = "Push to another repository."
    elif unit_bytes is None:
        remedy = "Build it with fewer rows, or in several configs."
    else:
        # Units are larger than `unit_bytes` where the input cannot be cut that finely.
        tokens = sum(split["ledger"]["row_tokens"] for split in provenance["splits"].values())
        sources = [source for found in provenance.get("sources", {}).values() for source in found]
        sizes = unit_bytes * shards, sum(s["size"] for s in sources), tokens * _TEXT_BYTES_A_TOKEN
        enough = 2 ** (max(sizes) // wanted).bit_length()
        remedy = f"Build it with {named('unit_bytes', enough)}."
    raise TokpackError(f"Pushing {label} would put {problem}. Nothing was sent. {remedy}")
