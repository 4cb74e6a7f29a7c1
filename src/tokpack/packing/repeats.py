"""Best fit for pieces that repeat. Copies have equal lengths, so plain best fit puts them together.

    pieces   a a a b b b c c c d           seq_len 7; a has 4 tokens, b 3, c 2 and d 1
    rounds   0      | 1      | 2           as many as the most copies of one piece
    rows     ab  cd | ab  c  | ab  c

The rows that plain best fit needs are dealt to rounds, and so are each piece's copies. Longest first,
a copy goes into the fullest row of its round that has the room and lacks that piece. Failing that, it
goes into such a row of any round, into a spare row, or where swaps can make room for it. Copies share
a row only where the alternative is a worse fill. It costs a few microseconds a piece.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from itertools import product

import numpy as np
import xxhash

from tokpack.packing.documents import Documents
from tokpack.packing.shuffle import permutation

# Changing any of these changes the rows.
_ROWS_PER_SPARE = 200
_SWAPPING_ROWS = 128
_MAX_SWAPS = 2_000_000
# Multiples of the golden ratio spread evenly, so every round gets pieces of every length.
_GOLDEN = 0x9E3779B9
_NOTHING = -1


def piece_hashes(batches: list[Documents]) -> np.ndarray:
    pieces = (ids.astype("<i4", copy=False).data for batch in batches for ids in batch.ids)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64)


def spread_rows(lengths: np.ndarray, kinds: np.ndarray, seq_len: int, count: int) -> np.ndarray:
    """The row of each piece, with the rows numbered in the order of their rounds.

    Pieces of equal `kinds` are copies. `count` is the number of rows that plain best fit needs.
    """
    _, firsts, kinds, copies = np.unique(
        kinds, return_index=True, return_inverse=True, return_counts=True
    )
    # A piece that must be in a quarter of the rows comes first, while they all have room for it.
    ranked = np.lexsort((firsts, -lengths[firsts], 4 * copies <= count))
    rounds = min(int(copies.max()), count)
    plan = _Plan(lengths[firsts][ranked].tolist(), seq_len, count, rounds)
    for kind, number in enumerate(copies[ranked].tolist()):
        offset = kind * _GOLDEN % 2**32
        plan.add(kind, [((copy << 32) + offset) * rounds // number >> 32 for copy in range(number)])
    order = np.lexsort((permutation(len(plan.rows), 0), np.array(plan.rounds))).tolist()
    filled = [plan.rows[row] for row in order if plan.rows[row]]
    row_numbers = np.repeat(np.arange(len(filled)), list(map(len, filled)))
    rows = np.empty(len(lengths), np.int64)
    rows[np.argsort(np.argsort(ranked)[kinds], kind="stable")] = row_numbers[
        np.argsort(np.concatenate(filled), kind="stable")
    ]
    return rows


class _Plan:
    def __init__(self, lengths: list[int], seq_len: int, count: int, rounds: int) -> None:
        self.rows: list[list[int]] = []  # The kinds in each row.
        self.rounds: list[int] = []
        self._lengths, self._seq_len = [*lengths, 0], seq_len  # The last is that of _NOTHING.
        self._max_rows, self._swaps_left = count + count // _ROWS_PER_SPARE, _MAX_SWAPS
        self._rooms: list[int] = []
        # The rows that may take the next copy, by their room: all, and those of each round.
        self._open: list[tuple[int, int]] = []
        self._open_in: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._closed = {self._new_row(row * rounds // count) for row in range(count)}

    def add(self, kind: int, rounds: list[int]) -> None:
        """Add a copy of a piece for each of `rounds`."""
        length = self._lengths[kind]
        self._reopen()
        for round in rounds:
            row = _fullest(self._open_in[round], length)
            if row is None:
                row = _fullest(self._open, length)
            if row is None and len(self.rows) >= self._max_rows:
                row = self._make_room(kind)
                if row is None:
                    self._reopen()
                    row = _fullest(self._open, length)
            row = self._new_row(round) if row is None else row
            self._close(row)
            self._exchange(row, _NOTHING, kind)

    def _make_room(self, kind: int) -> int | None:
        """Make room for a copy in an open row, by swapping its pieces for shorter ones."""
        rooms, lengths, length = self._rooms, self._lengths, self._lengths[kind]
        if not (self._open and self._swaps_left > 0):
            return None
        closed = set(self._closed)
        *others, row = [row for _, row in self._open[-_SWAPPING_ROWS:]]
        others = [
            *sorted(closed, key=lambda row: (-rooms[row], row))[:_SWAPPING_ROWS],
            *others[::-1],
        ]
        self._close(row)
        for other in others:
            ours, theirs = self.rows[row], self.rows[other]
            self._swaps_left -= len(ours) * (len(theirs) + 1)
            swaps = [
                (gain, given, taken)
                for given, taken in product(ours, [*theirs, _NOTHING])
                if 0 < (gain := lengths[given] - lengths[taken]) <= rooms[other]
                and given not in theirs
                and taken not in ours
                and taken != kind
            ]
            if swaps:
                _, given, taken = max(swaps)
                self._close(other)
                self._exchange(row, given, taken)
                self._exchange(other, taken, given)
            if rooms[row] >= length:
                break
        self._reopen(self._closed - closed)
        return row if rooms[row] >= length else None

    def _exchange(self, row: int, given: int, taken: int) -> None:
        self._rooms[row] += self._lengths[given] - self._lengths[taken]
        if given != _NOTHING:
            self.rows[row].remove(given)
        if taken != _NOTHING:
            self.rows[row].append(taken)

    def _new_row(self, round: int) -> int:
        self.rows.append([])
        self.rounds.append(round)
        self._rooms.append(self._seq_len)
        return len(self.rows) - 1

    def _close(self, row: int) -> None:
        """A row takes no further copy of a piece until it is reopened."""
        for rows in (self._open, self._open_in[self.rounds[row]]):
            index = bisect_left(rows, key := (self._rooms[row], row))
            if rows[index : index + 1] == [key]:
                del rows[index]
        self._closed.add(row)

    def _reopen(self, rows: set[int] | None = None) -> None:
        for row in list(self._closed if rows is None else rows):
            self._closed.remove(row)
            insort(self._open, (self._rooms[row], row))
            insort(self._open_in[self.rounds[row]], (self._rooms[row], row))


def _fullest(rows: list[tuple[int, int]], length: int) -> int | None:
    index = bisect_left(rows, (length, 0))
    return rows[index][1] if index < len(rows) else None
