"""Give each document its split: that of its input, or validation by a hash of its content."""

import numpy as np

from tokpack.mixing.index import Index, check_count
from tokpack.mixing.options import MixOptions
from tokpack.mixing.selection import Selection

_BYTES_A_DOCUMENT = 20  # The least that selecting and sampling hold.


def assign_splits(index: Index, options: MixOptions) -> Selection:
    check_count(len(index), _BYTES_A_DOCUMENT)
    names, fraction = options.splits(index.parts), options.validation_fraction
    splits = np.empty(len(index), np.min_scalar_type(len(names)))
    for number, entry in enumerate(index.entries):
        own = splits[index.in_entry(number)]
        own[:] = names.index(entry.unit.split)
        if fraction and entry.unit.split == "train":
            is_held_out = entry.rows()["content_hash"] < np.uint64(fraction * 2**64)
            own[is_held_out] = names.index("validation")
    return Selection(index, names, splits, np.zeros(len(index), np.uint8))
