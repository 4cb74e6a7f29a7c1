"""Rows that keep documents whole: one per row, or as many as fit best.

    lengths   5 2 3 1          seq_len 4, overflow="split"
    pieces    4 1 2 3 1
    rows      4 | 3 1 | 2 1    longest first, each into the fullest row that still takes it

Best fit is a plan over lengths and then one gather. It holds one window of a few million tokens.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from tokpack.core.errors import TokpackError, named
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import cut_runs, offsets_of
from tokpack.packing.documents import Documents, Rows
from tokpack.packing.repeats import piece_hashes, spread_rows
from tokpack.packing.shuffle import permutation

# Each window leaves about half a row empty. Changing these changes the rows.
_WINDOW_TOKENS = 2**22
_WINDOW_ROWS = 256
_WINDOW_DOCUMENTS = 2**16
# Rows are gathered this many tokens at a time. Fewer would spend more on calls than on copying.
_GATHER_TOKENS = 2**20


# What becomes of a document that is longer than a row: one word, or one for each document.
Overflow = Literal["split", "truncate", "drop", "error"] | np.ndarray


def kept_lengths(lengths: np.ndarray, seq_len: int, overflow: Overflow) -> np.ndarray:
    left = np.where(overflow == "split", lengths, seq_len * (overflow == "truncate"))
    return np.where(lengths > seq_len, left, lengths)


def fit(documents: Documents, seq_len: int, overflow: Overflow, ledger: Ledger) -> Documents:
    """Split, truncate or drop documents, to give pieces of 1 to `seq_len` tokens."""
    lengths, starts, is_text = documents.lengths, documents.offsets[:-1], documents.is_text
    is_long = lengths > seq_len
    if (is_refused := is_long & (overflow == "error")).any():
        index = int(is_refused.argmax())
        raise TokpackError(
            f"{documents.place(index)} has {lengths[index]:,} tokens, and a row holds {seq_len:,}. "
            f"Raise {named('seq_len')}, or choose another {named('overflow')}."
        )
    ledger.counts["overflow_documents"] += int(is_long.sum())
    if is_text is not None:
        ledger.counts["chats"] += int((~is_text).sum())
        ledger.counts["overflow_chats"] += int((is_long & ~is_text).sum())
    kept = kept_lengths(lengths, seq_len, overflow)
    if (is_cut := kept < lengths).any():
        if documents.loss_mask is not None:
            # What is left of a sample that lost all its answers would train nothing.
            supervised = offsets_of(documents.loss_mask.values)
            kept[is_cut & (supervised[starts + kept] == supervised[starts])] = 0
        ledger.dropped["overflow"] += int((lengths - kept).sum())
        edges = np.append(np.stack([starts, starts + kept], 1), documents.tokens)
        documents = documents.cut(edges).take(2 * np.flatnonzero(kept))
    origins, firsts, _ = cut_runs(documents.lengths, seq_len)
    pieces = documents.cut(np.append(documents.offsets[origins] + firsts, documents.tokens))
    if pieces.loss_mask is not None and is_text is not None:
        pieces.loss_mask.values[pieces.offsets[:-1]] = False  # Nothing predicts a first token.
    return pieces


def one_per_row(pieces: Documents) -> Rows:
    return Rows.of(pieces, np.arange(len(pieces) + 1))


def pack_pieces(
    batches: Iterable[Documents], packing: str, seq_len: int, has_repeats: bool
) -> Iterator[Rows]:
    if packing == "none":
        return map(one_per_row, batches)
    return best_fit(batches, seq_len, has_repeats)


def best_fit(
    batches: Iterable[Documents], seq_len: int, has_repeats: bool = False
) -> Iterator[Rows]:
    """Pack pieces that each fit a row."""
    for window in _windows(batches, max(_WINDOW_TOKENS, _WINDOW_ROWS * seq_len)):
        take = Documents.taker(window)
        lengths = np.concatenate([batch.lengths for batch in window])
        rows = plan_rows(lengths, seq_len)
        count = int(rows.max()) + 1
        if has_repeats and len(np.unique(kinds := piece_hashes(window))) < len(lengths):
            rows = spread_rows(lengths, kinds, seq_len, count)
        else:  # Rows open in order of their longest piece, an order that would bias training.
            rows = permutation(count, 0)[rows]
        order = _stable_order(rows)
        firsts, step = offsets_of(np.bincount(rows)), max(1, _GATHER_TOKENS // seq_len)
        for row in range(0, len(firsts) - 1, step):
            edges = firsts[row : row + step + 1]
            yield Rows.of(take(order[edges[0] : edges[-1]]), edges - edges[0])


def plan_rows(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """The row of each piece, by best-fit decreasing."""
    order = _stable_order(seq_len - lengths)
    sizes, counts = np.unique(lengths, return_counts=True)
    # Each open row as one sorted number: its room in the high bits, and its own number in the low.
    open_rows: list[int] = []
    chosen, taken, unopened = [], [], seq_len << 32
    for need, left in zip((sizes[::-1] << 32).tolist(), counts[::-1].tolist(), strict=True):
        while left:
            index = bisect_left(open_rows, need)
            if index < len(open_rows):
                row = open_rows.pop(index)
            else:
                row, unopened = unopened, unopened + 1
            # The best row for a piece stays the best for equal ones, until it is too full.
            count = row // need
            if count > left:
                count = left
            row, left = row - count * need, left - count
            chosen.append(row)
            taken.append(count)
            if row >> 32:
                insort(open_rows, row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = np.repeat(np.array(chosen, np.int64) & 0xFFFFFFFF, taken)
    return rows


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """NumPy sorts keys of up to 16 bits in linear time."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")


def _windows(batches: Iterable[Documents], tokens: int) -> Iterator[list[Documents]]:
    """Close a window at the piece that fills it, wherever the batches end."""
    held: list[Documents] = []
    token_room, piece_room = tokens, _WINDOW_DOCUMENTS
    for batch in batches:
        while (stop := min(int(batch.offsets.searchsorted(token_room)), piece_room)) <= len(batch):
            yield [*held, batch.slice(0, stop)]
            batch, held = batch.slice(stop, len(batch)), []
            token_room, piece_room = tokens, _WINDOW_DOCUMENTS
        if len(batch):
            held.append(batch)
            token_room, piece_room = token_room - batch.tokens, piece_room - len(batch)
    if held:
        yield held
