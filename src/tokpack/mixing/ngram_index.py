"""Find the documents that share N consecutive tokens with one of many strings.

    document   . . . . a b c d e f g . . .      N = 7
    probes     |- - - -|   |- - - -|   |- -     runs of 5 tokens, at every third place
                     |- - - -|   |- - - -|

Every run of N holds one whole probe, so only probes are looked up, in a table of bits. The few that
pass have the runs of N around them looked up in an index, and what is found there is compared token
by token. So hashes save time, and never decide a match.
"""

import numpy as np

from tokpack.core.ragged import Ragged
from tokpack.packing.shuffle import scrambled

MATCH = np.dtype([("document", "<i8"), ("string", "<i8")])
_STEP = 2**15  # Runs that are hashed at a time, which stay in the processor's cache.
_HALF, _FREE = np.uint64(32), np.uint64(2**64 - 1)
_FACTORS = scrambled(64, "n-grams") | np.uint64(1)


class Matcher:
    def __init__(self, strings: Ragged, ngram: int) -> None:
        self._strings, self._ngram = strings, ngram
        self._stride = max(1, ngram // 2)
        self._probe = ngram - self._stride + 1
        ids, is_run = strings.values.astype(np.uint16), _are_evidence(strings, ngram)
        is_probe = np.zeros(len(ids) - self._probe + 1, bool)
        for shift in range(self._stride):
            is_probe[shift : shift + len(is_run)] |= is_run
        self._probes = _Sieve(int(np.count_nonzero(is_probe)))
        self._index = _Index(strings.values, ngram, int(np.count_nonzero(is_run)))
        for first in range(0, len(is_probe), _STEP):
            some = slice(first, first + _STEP)
            self._probes.add(_hashes(_runs(ids, self._probe)[some])[is_probe[some]])
            places = np.flatnonzero(is_run[some])
            self._index.add(first + places, _hashes(_runs(ids, ngram)[some])[places])

    def find(self, documents: Ragged) -> np.ndarray:
        """Each document with each string that it matches."""
        ids, ngram = documents.values.astype(np.uint16, copy=False), self._ngram
        probes = _hashes(_runs(ids, self._probe)[:: self._stride])
        places = np.flatnonzero(self._probes.may_hold(probes)) * self._stride
        starts = (places[:, None] - np.arange(self._stride)).ravel()
        starts = starts[(starts >= 0) & (starts + ngram <= len(ids))]
        hashes = _hashes(_runs(ids, ngram)[starts])
        theirs = self._index.find(_runs(documents.values, ngram), starts, hashes)
        starts, theirs = starts[theirs >= 0], theirs[theirs >= 0]
        owners = documents.offsets.searchsorted(starts, "right") - 1
        strings = self._strings.offsets.searchsorted(theirs, "right") - 1
        is_inside = starts + ngram <= documents.offsets[owners + 1]
        pairs = np.unique((owners << 32 | strings)[is_inside])
        return np.stack([pairs >> 32, pairs & 0xFFFFFFFF], 1).view(MATCH).ravel()


class _Index:
    """Where each run first stands: a hash table with open addressing, worked a batch at a time.

    A key is a run's hash with its place in the low bits. It lies in the first free slot from its own.
    """

    def __init__(self, ids: np.ndarray, ngram: int, count: int) -> None:
        self._ids, self._ngram = ids, ngram
        self._place_bits = np.uint64(2 ** len(ids).bit_length() - 1)
        self._keys = np.full(5 * count // 2 + 1, _FREE)

    def add(self, places: np.ndarray, hashes: np.ndarray) -> None:
        """Places must come in order. Equal runs move together, and the first of them stays."""
        runs, slots = _runs(self._ids, self._ngram), self._slots(hashes)
        keys = hashes & ~self._place_bits | places.view(np.uint64)
        while len(keys):
            slots[slots == len(self._keys)] = 0
            is_free = self._keys.take(slots) == _FREE
            np.minimum.at(self._keys, slots, np.where(is_free, keys, _FREE))
            held = self._keys.take(slots)
            is_left = held != keys
            alike = np.flatnonzero(is_left & (held ^ keys <= self._place_bits))
            is_left[alike] = ~self._are_same(held[alike], runs[keys[alike] & self._place_bits])
            left = np.flatnonzero(is_left)
            keys, slots = keys[left], slots[left] + 1

    def find(self, runs: np.ndarray, starts: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """The place of each of `runs[starts]`, or -1."""
        found, left, slots = np.full(len(starts), -1), np.arange(len(starts)), self._slots(hashes)
        while len(left):
            held = self._keys.take(slots, mode="wrap")
            is_left = held != _FREE
            alike = np.flatnonzero(is_left & (held ^ hashes[left] <= self._place_bits))
            same = alike[self._are_same(held[alike], runs[starts[left[alike]]])]
            found[left[same]], is_left[same] = held[same] & self._place_bits, False
            going = np.flatnonzero(is_left)
            left, slots = left[going], slots[going] + 1
        return found

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return ((hashes >> _HALF) * np.uint64(len(self._keys)) >> _HALF).view(np.int64)

    def _are_same(self, keys: np.ndarray, runs: np.ndarray) -> np.ndarray:
        return (_runs(self._ids, self._ngram)[keys & self._place_bits] == runs).all(1)


class _Sieve:
    """A set of hashes as a table of bits. About one in 30 of all other hashes passes too."""

    def __init__(self, count: int) -> None:
        bits = max(count * 20, 64).bit_length()
        self._shift, self._bytes = np.uint64(64 - bits), np.zeros(2**bits // 8, np.uint8)

    def add(self, hashes: np.ndarray) -> None:
        slots, bits = self._slots(hashes)
        # Of two writes to a byte one is lost. Trying again is faster than `np.bitwise_or.at`.
        while len(slots):
            self._bytes[slots] = self._bytes.take(slots) | bits
            lost = np.flatnonzero(self._bytes.take(slots) & bits == 0)
            slots, bits = slots[lost], bits[lost]

    def may_hold(self, hashes: np.ndarray) -> np.ndarray:
        slots, bits = self._slots(hashes)
        return self._bytes.take(slots) & bits != 0

    def _slots(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = (hashes >> self._shift).view(np.int64)
        return places >> 3, np.uint8(1) << (places.astype(np.uint8) & 7)


def _runs(ids: np.ndarray, width: int) -> np.ndarray:
    """The run that starts at each place. Nothing is copied."""
    shape = max(0, len(ids) - width + 1), width
    return np.ndarray(shape, ids.dtype, np.ascontiguousarray(ids), strides=(ids.itemsize,) * 2)


def _hashes(runs: np.ndarray) -> np.ndarray:
    """It takes ids as 16 bits each, and reads up to four of them as one number."""
    width = runs.shape[1]
    size = 4 if width >= 4 else 1
    hashes = np.zeros(len(runs), np.uint64)
    for start, factor in zip(range(0, width, size), _FACTORS, strict=False):
        numbers = runs[:, min(start, width - size) :][:, :size].view(f"u{2 * size}")
        hashes ^= hashes >> _HALF
        hashes += numbers[:, 0]
        hashes *= factor
    return hashes


def _are_evidence(strings: Ragged, ngram: int) -> np.ndarray:
    """Whether the run at each place lies in one string, and has N/2 distinct tokens."""
    are = np.empty(len(strings.values) - ngram + 1, bool)
    for first in range(0, len(are), 4 * _STEP):
        ids = strings.values[first : first + 4 * _STEP + ngram - 1]
        runs = len(ids) - ngram + 1
        is_new, distinct = np.ones(len(ids), bool), np.ones(runs, np.min_scalar_type(ngram))
        for distance in range(1, ngram):
            is_new[distance:] &= ids[distance:] != ids[:-distance]
            distinct += is_new[distance : distance + runs].view(np.uint8)
        are[first : first + runs] = distinct >= -(-ngram // 2)
    for distance in range(1, ngram):
        starts = strings.offsets - distance
        are[starts[(starts >= 0) & (starts < len(are))]] = False
    return are
