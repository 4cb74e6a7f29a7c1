"""The tokenizer that a built dataset carries."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from tokpack.core.errors import TokpackError, first_line
from tokpack.formats.provenance import listed_files
from tokpack.storage.folder import Folder
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer


def stored_tokenizer(
    folder: Folder, provenance: Mapping[str, Any], **changes: Any
) -> Tokenizer | None:
    if not provenance.get("tokenizer"):
        return None
    # transformers reads only from a local folder.
    with tempfile.TemporaryDirectory() as name:
        try:
            for path in listed_files(provenance):
                if path.startswith("tokenizer/"):
                    Folder.at(name).write(path, folder.read(path))
        except OSError as error:
            raise TokpackError(
                f"Cannot read the tokenizer of {folder.label}: {first_line(error)}. Build the folder again."
            ) from error
        loaded = load_tokenizer(Path(name, "tokenizer"), **changes)
    return dataclasses.replace(loaded, name=provenance["tokenizer"]["name"])


def stored_reference(folder: Folder) -> tokenizers.Tokenizer:
    """Enough to tell its tokens, without the seconds that importing transformers takes."""
    path = "tokenizer/tokenizer.json"
    try:
        return tokenizers.Tokenizer.from_buffer(folder.read(path))
    except Exception as error:  # `tokenizers` raises plain exceptions.
        raise TokpackError(
            f"Cannot read {folder.label}/{path}: {first_line(error)}. Run `tokpack verify`."
        ) from error
