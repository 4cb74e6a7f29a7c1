"""The bytes of text that each token of a held-out document stands for, for bits per byte.

They go through the packing with the tokens, so that what it drops or cuts off is not counted.
"""

from dataclasses import replace

import numpy as np

from tokpack.core.ragged import offsets_of
from tokpack.packing.documents import Documents
from tokpack.tokenizing.token_bytes import token_sizes
from tokpack.tokenizing.tokenizer import Tokenizer


def with_text_bytes(documents: Documents, sizes: np.ndarray, tokenizer: Tokenizer) -> Documents:
    """Give each token its share of its document's bytes.

    `sizes` are the UTF-8 bytes of each text, which its tokens share by what they spell, whatever a
    normaliser made of it. Chats and ids have size 0, and count what their supervised tokens spell.
    """
    ids, lengths = documents.ids, documents.lengths
    is_text = (sizes > 0) & (lengths > 0)
    weights = token_sizes(tokenizer)[ids.values]
    if documents.loss_mask is not None:
        weights *= documents.loss_mask.values | np.repeat(is_text, lengths)
    totals = ids.with_values(weights).sums()
    if (is_text & (totals != sizes)).any():
        weights[ids.offsets[:-1][is_text & (totals == 0)]] = 1
        ends = offsets_of(weights)
        totals = np.diff(ends[ids.offsets])
        sizes = np.where(is_text, sizes, totals).astype(np.int64)
        spelled = ends[1:] - np.repeat(ends[ids.offsets[:-1]], lengths)
        shares = spelled * np.repeat(sizes, lengths) // np.repeat(totals.clip(1), lengths)
        shares += np.repeat(offsets_of(sizes)[:-1], lengths)
        weights = np.diff(shares, prepend=0).astype(weights.dtype)
    return replace(documents, text_bytes=ids.with_values(weights))
