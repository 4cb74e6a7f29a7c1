"""Lengthen answers with their end token, so that a model on a fixed canvas learns where to stop.

    stored       Hi  ⏎   Ok  EOS  ⏎    pad  pad         with align=7
    eos_fill=4   Hi  ⏎   Ok  EOS  EOS  EOS  ⏎

Every array is flat, with a value for each token of the batch.
"""

from dataclasses import dataclass

import numpy as np

from tokpack.core.errors import TokpackError
from tokpack.core.ragged import Ragged, offsets_of, ranges
from tokpack.packing.layout import Layout


@dataclass(frozen=True)
class Filled:
    layout: Layout
    sources: np.ndarray  # Each token's position in the stored rows.
    is_added: np.ndarray


def find_answers(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Where each answer starts and stops. A text, whose first label may be hidden, has none."""
    starts, stops = layout.answers()
    runs = layout.run_starts()
    owners = runs.searchsorted(starts, "right") - 1
    is_alone = np.bincount(owners, minlength=len(runs))[owners] == 1
    is_text = is_alone & (starts - runs[owners] <= 1)
    return starts[~is_text], stops[~is_text]


def refuse_ignored_labels(layout: Layout, stops: np.ndarray, eos_id: int | None) -> None:
    """A label that `ReduceVocab` ignored splits its answer, whose first half would be filled."""
    ids = layout.ids.values
    if not len(stops) or not np.any(layout.is_supervised & (layout.labels != ids)):
        return
    # An answer that was cut short ends its document, and may end in any token.
    is_inner = ~np.isin(stops, [*layout.run_starts(), len(ids)])
    end_ids = ids[stops - 1]
    if (end_ids[is_inner] != (end_ids[-1] if eos_id is None else eos_id)).any():
        raise TokpackError(
            "These rows have reduced labels, and eos_fill cannot tell a label that ReduceVocab "
            "ignored from an answer's end. Choose a map with every token of the answers and set "
            "eos_id, or reduce input_ids too."
        )


def grid_starts(layout: Layout, stops: np.ndarray) -> np.ndarray:
    """For each answer, the last known edge of the grid: its document's start, or a filled answer's end."""
    runs = layout.run_starts()
    documents = runs[runs.searchsorted(stops - 1, "right") - 1]
    return np.maximum(documents, np.append(0, stops)[:-1])


def fill(
    layout: Layout, starts: np.ndarray, stops: np.ndarray, multiple: int, pad_id: int
) -> Filled:
    """Repeat the last token before each of `stops`, until it is a multiple away from its start."""
    copies = np.ones(len(layout.is_real), np.int64)
    copies[stops - 1] += (starts - stops) % multiple
    copies[_align_padding(layout, stops, pad_id)] = 0
    # A row's own padding is used up before the row grows.
    growth = layout.ids.with_values(copies).sums() - layout.ids.lengths
    padding = np.flatnonzero(~layout.is_real)
    rows = layout.ids.offsets.searchsorted(padding, "right") - 1
    copies[padding[layout.ids.offsets[rows + 1] - padding <= growth[rows]]] = 0

    sources = np.repeat(np.arange(len(copies)), copies)
    is_added = np.diff(sources, prepend=-1) == 0
    filled = Layout(
        Ragged(layout.ids.values[sources], offsets_of(copies)[layout.ids.offsets]),
        None if layout.labels is None else layout.labels[sources],
        layout.is_real[sources],
        layout.starts_document[sources] & ~is_added,
    )
    return Filled(filled, sources, is_added)


def _align_padding(layout: Layout, stops: np.ndarray, pad_id: int) -> np.ndarray:
    """The positions of the padding that `align` put at the ends of these answers' documents.

    Rows do not mark it. It is a last run of one id with no label: `pad_id`, the end token, which most
    tokenizers pad with, or any id that ends a document twice over, as no template's text does.
    """
    ids, runs, no_label = layout.ids.values, layout.run_starts(), ~layout.is_supervised
    ends = np.append(runs[1:], len(ids))[runs.searchsorted(stops - 1, "right") - 1]
    is_last = (np.diff(ends, append=-1) != 0) & no_label[ends - 1]
    ends, stops = ends[is_last], stops[is_last]
    opens = np.flatnonzero(np.append(True, (ids[1:] != ids[:-1]) | (no_label[1:] != no_label[:-1])))
    firsts, last_ids = opens[opens.searchsorted(ends - 1, "right") - 1], ids[ends - 1]
    pad_ids = np.append(last_ids[ends - firsts > 1], pad_id)
    sizes = (ends - firsts) * (np.isin(last_ids, pad_ids) | (last_ids == ids[stops - 1]))
    return ranges(firsts, sizes)
