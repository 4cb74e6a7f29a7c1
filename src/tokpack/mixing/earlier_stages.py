"""What an earlier stage held out is never trained on, and what it trained on is never held out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tokpack.engines.engine import Engine
from tokpack.mixing.groups import all_groups
from tokpack.mixing.order import is_among
from tokpack.mixing.selection import Selection

# The two sides, as bits.
TRAINED, HELD_OUT = 1, 2


def skip_other_side(selection: Selection, sides: np.ndarray) -> Selection:
    is_train = selection.is_in("train")
    selection = selection.skipping(is_train & (sides & HELD_OUT > 0), "held_out_earlier")
    return selection.skipping(~is_train & (sides & TRAINED > 0), "trained_on_earlier")


def keep_groups(
    selection: Selection,
    columns: Sequence[str],
    known: Mapping[int, np.ndarray],
    of_documents: np.ndarray,
    engine: Engine,
) -> Selection:
    """Give each document the side that its group of `validation_by` has had, whatever its hash says.

    A group that no manifest lists is on the side of those of its documents that one does.
    """
    index, sides = selection.index, np.zeros(len(selection.index), np.uint8)
    for groups in all_groups(index, columns, engine):
        own = sum(np.uint8(side) * is_among(known[side], groups) for side in (TRAINED, HELD_OUT))
        for side in (TRAINED, HELD_OUT):
            listed = np.unique(groups[(of_documents & side > 0) & (groups > 0)])
            own = np.where(own == 0, np.uint8(side) * is_among(listed, groups), own)
        # Two parts may have put one value on both sides. Each part's own hash then still decides.
        sides |= own * (own != TRAINED | HELD_OUT)
    splits, names = selection.splits.copy(), selection.split_names
    for number, entry in enumerate(index.entries):
        part, own = index.parts[entry.unit.part], index.in_entry(number)
        if entry.unit.split == "train" and part.options.validation_fraction:
            splits[own][sides[own] == TRAINED] = names.index("train")
            splits[own][sides[own] == HELD_OUT] = names.index(part.split_name("validation"))
    return skip_other_side(replace(selection, splits=splits), sides)


def skip_in_other_parts(
    selection: Selection, ids_slots: np.ndarray, content_slots: np.ndarray
) -> Selection:
    """Leave a document that several parts have to the smallest, so that `max_repeats` holds for it.

    A part with `repeats` says exactly how much it gives, so it keeps all of its own.
    """
    index, is_used = selection.index, selection.is_used_in("train")
    if len(index.parts) == 1:
        return selection
    is_skipped, is_taken = np.zeros(len(index), bool), np.zeros((2, len(index)), bool)

    def rank(number: int) -> tuple[bool, int, int, float]:
        options, own = index.parts[number].options, index.in_part(number)
        lowest = ids_slots[own][is_used[own]].min(initial=len(index))
        return not options.repeats, int(is_used[own].sum()), int(lowest), options.share or 0

    for number in sorted(range(len(index.parts)), key=rank):
        part, own = index.parts[number], index.in_part(number)
        slots = (content_slots if part.encoding.HAS_LABELS else ids_slots)[own]
        taken = is_taken[int(part.encoding.HAS_LABELS)]
        is_skipped[own] = taken[slots] & is_used[own] & (not part.options.repeats)
        taken[slots[is_used[own]]] = True
    return selection.skipping(is_skipped, "in_another_part")
