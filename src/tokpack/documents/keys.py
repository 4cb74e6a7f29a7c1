"""The two hashes by which the stages of a run know a document.

One is of what its record says, so it survives another chat template. The other is of its ids without
BOS and EOS, so it survives a change from text to a file of tokens.
"""

from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any

import numpy as np
import xxhash

from tokpack.core.ragged import Ragged
from tokpack.packing.documents import key_type
from tokpack.tokenizing.tokenizer import Tokenizer


def hashes_of(contents: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64)


def slices_of(data: Any, starts: np.ndarray, stops: np.ndarray) -> Iterator[Any]:
    """Ranges of a buffer, with no copy."""
    ranges = zip(starts.tolist(), stops.tolist(), strict=True)
    return map(memoryview(data).__getitem__, starmap(slice, ranges))


def document_keys(ids: Ragged, content_hashes: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    keys, filled = np.zeros(len(ids), key_type()), np.flatnonzero(ids.lengths)
    keys["content"], keys["length"] = content_hashes, ids.lengths
    values = np.ascontiguousarray(ids.values, "<i4")
    starts, stops = ids.offsets[filled], ids.offsets[filled + 1]
    keys["has_bos"][filled] = has_bos = values[starts] == tokenizer.role_ids.get("bos")
    has_eos = values[stops - 1] == tokenizer.role_ids.get("eos")
    keys["ids"][filled] = hashes_of(slices_of(values, starts + has_bos, stops - has_eos))
    return keys
