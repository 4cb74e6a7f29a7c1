"""Skip documents that are shorter than `min_tokens` or longer than `max_tokens`."""

import numpy as np

from tokpack.mixing.selection import Selection


def skip_by_length(selection: Selection) -> Selection:
    index = selection.index
    if not any(part.options.min_tokens or part.options.max_tokens for part in index.parts):
        return selection
    lengths, is_outside = index.column("length"), np.zeros(len(index), bool)
    for number, part in enumerate(index.parts):
        own, least, most = index.in_part(number), part.options.min_tokens, part.options.max_tokens
        is_outside[own] = (lengths[own] < (least or 0)) | (lengths[own] > (most or np.inf))
    return selection.skipping(is_outside, "length")
