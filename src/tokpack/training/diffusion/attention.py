"""Which keys a query may see. They always lie in at most two spans, so a mask is four numbers a query.

                  noised   clean            a a b b: one document of two blocks
                  a a b b  a a b b
    noised  a     x x . .  . . . .
            b     . . x x  x x . .
    clean   a     . . . .  x x . .
            b     . . . .  x x x x

Spans have the shape [4, B, S]: the start and stop of the first span, then those of the second. The four
never decrease. Padding sees only itself.
"""

from typing import Any

import numpy as np

from tokpack.packing.layout import Layout
from tokpack.training.batches import padded


def full_spans(layout: Layout, width: int) -> np.ndarray:
    start, stop = _bounds(layout, width, layout.run_starts())
    return np.stack([start, stop, stop, stop])


def block_spans(
    layout: Layout, width: int, block_starts: np.ndarray, is_causal: bool
) -> np.ndarray:
    document, _ = _bounds(layout, width, layout.run_starts())
    start, stop = _bounds(layout, width, block_starts)
    causal_stop = np.broadcast_to(np.arange(1, width + 1, dtype=np.int32), stop.shape)
    last = causal_stop if is_causal else stop
    noised = np.stack([start, stop, width + document, width + start])
    clean = width + np.stack([document, last, last, last])
    return np.concatenate([noised, clean], axis=-1)


def dense_mask(spans: np.ndarray, hidden: Any, seen: Any) -> np.ndarray:
    """A [B, 1, S, S] mask, written as five runs a query so that no temporary is as large."""
    _, rows, size = spans.shape
    runs = np.diff(spans, axis=0, prepend=0, append=size).transpose(1, 2, 0)
    values = np.tile(np.array([hidden, seen, hidden, seen, hidden]), rows * size)
    return np.repeat(values, runs.ravel()).reshape(rows, 1, size, size)


def _bounds(layout: Layout, width: int, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each token of the padded batch, where its run starts and stops in the row."""
    opens = ~layout.is_real
    opens[starts] = True
    opens = padded(opens, layout.ids.lengths, width, True)
    firsts = np.flatnonzero(opens)
    sizes = np.diff(firsts, append=opens.size)
    firsts %= opens.shape[1]
    start, stop = (np.repeat(edge.astype(np.int32), sizes) for edge in (firsts, firsts + sizes))
    return start.reshape(opens.shape), stop.reshape(opens.shape)
