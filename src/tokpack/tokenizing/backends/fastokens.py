"""The fast backend for byte-level BPE."""

import functools
from collections.abc import Sequence

import numpy as np

from tokpack.core.ragged import Ragged
from tokpack.tokenizing.preloading import load_fastokens

_load = functools.lru_cache(maxsize=4)(load_fastokens)


def encode(definition: str, texts: Sequence[str], special_text: bool) -> Ragged:
    """A lone surrogate is a `ValueError`, as is a byte that the vocabulary lacks and the reference drops."""
    ids, offsets = _load(definition).encode_batch_flat(list(texts), False, special_text)
    return Ragged(np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64))
