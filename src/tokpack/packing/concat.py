"""Join documents and cut them into rows.

    documents  a a a | b b | c c c c c      width 4
    rows       a a a b | b c c c | c c
    pieces     3 1     | 1 3     | 2

The tokens past the last full row wait for the next batch, so rows do not depend on batches. The
cost is one copy of each batch.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.packing.documents import Documents, Rows


def concatenate(
    batches: Iterable[Documents], width: int, ledger: Ledger, *, drop_short_row: bool
) -> Iterator[Rows]:
    """Yield full rows, and then the remainder as one short row unless it is to be dropped."""
    waiting: list[Documents] = []
    tokens = 0
    for batch in batches:
        if batch.tokens:
            waiting.append(batch)
            tokens += batch.tokens
        if tokens >= width:
            joined = Documents.concat(waiting)
            full = tokens - tokens % width
            yield _cut_rows(joined, np.arange(0, full + 1, width))
            waiting = [joined.cut(np.append(full, joined.offsets[joined.offsets > full]))]
            tokens -= full
    if drop_short_row:
        ledger.dropped["short_rows"] += tokens
    elif tokens:
        yield _cut_rows(Documents.concat(waiting), np.array([0, tokens]))


def _cut_rows(documents: Documents, row_edges: np.ndarray) -> Rows:
    # Both arrays are sorted, which a stable sort makes use of and `np.union1d` does not.
    starts = documents.offsets[documents.offsets < row_edges[-1]]
    edges = np.sort(np.concatenate([row_edges, starts]), kind="stable")
    piece_edges = edges[np.append(True, edges[1:] != edges[:-1])]
    return Rows.of(documents.cut(piece_edges), piece_edges.searchsorted(row_edges))
