"""The id that a token, such as an added mask token, has in a dataset's rows."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from tokpack.core.errors import TokpackError, shorten
from tokpack.core.options import strings
from tokpack.formats.built_folder import stored_reference
from tokpack.formats.locating import open_dataset
from tokpack.formats.provenance import read_provenance, reduced_columns
from tokpack.storage.folder import Folder
from tokpack.storage.urls import Location
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.vocab_map import VocabMap


def token_id(
    text: str,
    location: Location | None = None,
    *,
    tokenizer: Any = None,
    add_tokens: str | Sequence[str] = (),
    vocab: VocabMap | Location | None = None,
    config: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """The id of the token `text` in the `input_ids` of an output folder or a Hub dataset.

    For rows from `load_dataset` or a stream, give the builder's `tokenizer` and `add_tokens` instead
    of a `location`, and the `vocab` of a `ReduceVocab` that changed their `input_ids`.

    >>> import tokpack
    >>> tokpack.token_id("<mask>", tokenizer="openai-community/gpt2", add_tokens=["<mask>"])
    50257
    """
    if not isinstance(text, str):
        raise TokpackError(f"token_id takes a token's text first, not {shorten(text)}.")
    has_options = tokenizer is not None or vocab is not None or add_tokens
    if location is None and tokenizer is not None:
        loaded = load_tokenizer(tokenizer, token, add_tokens=strings(add_tokens))
        name, found = loaded.name, loaded.reference().token_to_id(text)
        if vocab is not None and not isinstance(vocab, VocabMap):
            vocab = VocabMap.load(vocab, storage_options)
    elif isinstance(location, str | os.PathLike) and not has_options:
        folder = open_dataset(location, config, revision, token, storage_options)
        stored, vocab = _stored(folder)
        name, found = f"of {folder.label}", stored.token_to_id(text)
    else:
        raise TokpackError(
            "Give token_id either the path of a built dataset, which knows its own tokenizer and map, "
            "or tokenizer=... with the add_tokens and vocab that made the rows."
        )
    if found is None:
        raise TokpackError(
            f"The tokenizer {name} has no token {shorten(text)}. Check its spelling, or add it with "
            f"add_tokens=[{shorten(text)}]."
        )
    if vocab is None:
        return found
    if found not in vocab.ids:
        raise TokpackError(
            f"The reduced vocabulary lacks {shorten(text)} (id {found}). Choose a map that keeps it, "
            f"or for a mask use the first id past the map, {len(vocab)}."
        )
    return int(vocab.ids.searchsorted(found))


def _stored(folder: Folder) -> tuple[tokenizers.Tokenizer, VocabMap | None]:
    """A dataset's tokenizer, and the map that its `input_ids` went through."""
    provenance = read_provenance(folder)
    if not provenance.get("tokenizer"):
        raise TokpackError(
            f"{folder.label} was built with no tokenizer. For a mask, use an id above all of its own."
        )
    is_reduced = "input_ids" in reduced_columns(provenance)
    vocab = VocabMap.load(folder.url, folder.storage_options) if is_reduced else None
    return stored_reference(folder), vocab
