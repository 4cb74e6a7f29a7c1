"""The text of each token of a row, by the folder's own tokenizer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from tokpack.formats.built_folder import read_stored, stored_reference
from tokpack.formats.provenance import reduced_columns
from tokpack.storage.folder import Folder
from tokpack.tokenizing.vocab_map import MAP_FILE

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# This many tokens in a row that end inside a character are not text. The limit keeps time linear.
_MOST_PENDING = 64


class Decoder:
    def __init__(self, folder: Folder, provenance: Mapping[str, Any]) -> None:
        self.has_tokenizer = bool(provenance.get("tokenizer"))
        self._tokenizer = tokenizer = stored_reference(folder) if self.has_tokenizer else None
        self.special_ids: set[int] = set(tokenizer.get_added_tokens_decoder() if tokenizer else ())
        self._reduced = reduced_columns(provenance)
        self._map = _stored_map(folder) if self._reduced else np.empty(0, np.int32)

    def original(self, column: str, ids: np.ndarray) -> np.ndarray:
        """A column's ids before any reduction. Ids outside the map, such as -100, stay."""
        if column not in self._reduced:
            return ids
        is_mapped = (ids >= 0) & (ids < len(self._map))
        return np.where(is_mapped, self._map[np.where(is_mapped, ids, 0)], ids)

    def texts(self, ids: list[int]) -> list[str]:
        """Each token's text. A character split over tokens goes to the one that completes it."""
        tokenizer = self._tokenizer
        if tokenizer is None:
            return [f"{token} " for token in ids]
        texts: list[str] = []
        # Decoders treat a first token specially, so each is decoded after the last whole characters.
        context: list[int] = []
        pending: list[int] = []
        text, shown = "", 0
        is_known = [0 <= id_ < 2**32 and tokenizer.id_to_token(id_) is not None for id_ in ids]
        is_plain = [k and id_ not in self.special_ids for k, id_ in zip(is_known, ids, strict=True)]
        for index, token in enumerate(ids):
            if not is_plain[index]:
                texts.append(tokenizer.id_to_token(token) if is_known[index] else f"<id {token}>")
                continue
            pending.append(token)
            before, text = text, tokenizer.decode(context + pending)
            # Where loose bytes have just joined, a replacement character is the text's own.
            is_whole = not text.endswith(_REPLACEMENT) or len(text) < len(before)
            may_go_on = is_plain[index + 1 : index + 2] == [True] and len(pending) < _MOST_PENDING
            if may_go_on and not is_whole:
                texts.append(text.rstrip(_REPLACEMENT)[shown:])
                shown += len(texts[-1])
            else:
                texts.append(text[shown:])
                context, pending = pending if is_whole else [], []
                text = tokenizer.decode(context)
                shown = len(text)
        return texts


def _stored_map(folder: Folder) -> np.ndarray:
    """The folder's map, unchecked, since a folder is often inspected because it is faulty."""
    path = f"vocab/{MAP_FILE}"
    return read_stored(folder, path, lambda data: safetensors.numpy.load(data)["vocab_map"])
