"""Find the positions at which a long sequence of numbers holds one of many short runs.

    sequence   . . . a b c d e f g h . . .      the shortest run has 8
    probes     |- - - - -|   |- - - - -|        5 numbers, at every fourth position
                       |- - - - -|

Every run holds one whole probe, so only probes are looked up, in a table of bits. The few that pass
have the runs around them looked up by their hashes, and what is found is compared number by number.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokpack.mixing.decontamination.words import mixed_bits

# A run's hash is the sum of its numbers, each times one of these. Only its high bits are used.
_FACTORS = mixed_bits(mixed_bits(np.arange(1, 2**11, dtype=np.uint64))) | np.uint64(1)
_STEP = 2**14  # Runs that are hashed at a time, which stay in the processor's cache.


class NgramIndex:
    """The runs of `values` at `starts`. Of equal runs, the first is found."""

    def __init__(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
        # Nearly all runs have one size. Kept apart, the others' tables stay in the processor's cache.
        self._by_size = {
            size: _RunsOfOneSize(values, starts, np.flatnonzero(lengths == size), size)
            for size in np.flatnonzero(np.bincount(lengths)).tolist()
        }
        self._stride = max(1, min(self._by_size) // 2)
        self._probe = min(self._by_size) - self._stride + 1
        is_probe = np.zeros(len(values), bool)
        for shift in range(self._stride):
            is_probe[shift:][starts] = True
        self._probes = _BloomFilter(_hashes(values, np.flatnonzero(is_probe), self._probe))

    def find(self, sequence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sorted positions of runs in `sequence`, and the number of each run."""
        if len(sequence) < min(self._by_size):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        windows = sliding_window_view(sequence, self._probe)[:: self._stride]
        probes = np.flatnonzero(self._probes.may_hold(windows @ _FACTORS[: self._probe]))
        probes *= self._stride
        positions = (probes[:, None] - np.arange(self._stride)[::-1]).ravel()
        positions = positions[positions >= 0]
        hashes, found = np.zeros(len(positions), np.uint64), []
        for size in range(1, min(max(self._by_size), len(sequence)) + 1):
            hashes += sequence[size - 1 :].take(positions, mode="clip") * _FACTORS[size - 1]
            if runs := self._by_size.get(size):
                found += runs.find(sequence, positions, hashes)
        pairs = np.concatenate([np.empty((2, 0), np.int64), *found], 1)
        positions, numbers = pairs[:, np.lexsort(pairs[::-1])]
        return positions, numbers


class _RunsOfOneSize:
    def __init__(
        self, values: np.ndarray, starts: np.ndarray, numbers: np.ndarray, size: int
    ) -> None:
        self._values, self._starts, self._size = values, starts, size
        hashes = _hashes(values, starts[numbers], size)
        self._filter = _BloomFilter(hashes)
        # With its run's number in its low bits, a hash needs only NumPy's fastest sort.
        self._low = np.uint64(2 ** len(starts).bit_length() - 1)
        self._keys = np.sort(hashes & ~self._low | numbers.view(np.uint64))

    def find(
        self, sequence: np.ndarray, positions: np.ndarray, hashes: np.ndarray
    ) -> list[np.ndarray]:
        """Those of `positions` at which a run starts, stacked on the runs' numbers."""
        likely = np.flatnonzero(self._filter.may_hold(hashes))
        likely = likely[positions[likely] <= len(sequence) - self._size]
        positions, hashes = positions[likely], hashes[likely]
        found, slots = [], self._keys.searchsorted(hashes & ~self._low)
        while len(positions):  # It goes round again only for another run whose hash starts alike.
            keys = self._keys.take(slots, mode="clip")
            is_alike = (keys ^ hashes <= self._low) & (slots < len(self._keys))
            positions, hashes, slots = positions[is_alike], hashes[is_alike], slots[is_alike]
            runs = (keys[is_alike] & self._low).view(np.int64)
            is_same, starts = np.ones(len(runs), bool), self._starts[runs]
            for shift in range(self._size) if len(runs) else ():
                is_same &= sequence[shift:].take(positions) == self._values[shift:].take(starts)
            found.append(np.stack([positions[is_same], runs[is_same]]))
            positions, hashes, slots = positions[~is_same], hashes[~is_same], slots[~is_same] + 1
        return found


class _BloomFilter:
    """A set of hashes, each as two bits of one byte. At most one in 100 of all other hashes passes too."""

    def __init__(self, hashes: np.ndarray) -> None:
        bits = max(len(hashes) * 20, 2**17).bit_length()
        self._shift, self._bytes = np.uint64(61 - bits), np.zeros(2**bits // 8, np.uint8)
        for first in range(0, len(hashes), _STEP):
            slots, masks = self._slots(hashes[first : first + _STEP])
            # Of two writes to a byte one is lost. Trying again is faster than `np.bitwise_or.at`.
            while len(slots):
                self._bytes[slots] = self._bytes.take(slots) | masks
                lost = np.flatnonzero(self._bytes.take(slots) & masks != masks)
                slots, masks = slots[lost], masks[lost]

    def may_hold(self, hashes: np.ndarray) -> np.ndarray:
        slots, masks = self._slots(hashes)
        return self._bytes.take(slots) & masks == masks

    def _slots(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions = (hashes >> self._shift).view(np.int64)
        low = positions.astype(np.uint8)
        return positions >> 6, np.uint8(1) << (low & 7) | np.uint8(1) << (low >> 3 & 7)


def count_distinct(
    values: np.ndarray, counts: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """How many distinct values each run has, of those where `counts` is True."""
    # How far back each value was last seen, as far as that matters.
    longest = int(lengths.max(initial=0))
    back = np.where(counts, longest, 0).astype(np.uint16)
    for distance in range(longest - 1, 0, -1):
        is_repeat = counts[distance:] & (values[distance:] == values[:-distance])
        np.copyto(back[distance:], distance, where=is_repeat)
    distinct = np.zeros(len(starts), np.uint16)
    for shift in range(longest):
        distinct += (back.take(starts + shift, mode="clip") > shift) & (lengths > shift)
    return distinct


def _hashes(values: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    hashes, windows = np.empty(len(starts), np.uint64), sliding_window_view(values, size)
    for first in range(0, len(starts), _STEP):
        hashes[first : first + _STEP] = windows[starts[first : first + _STEP]] @ _FACTORS[:size]
    return hashes
