"""How often each token of many documents was trained on, kept as the steps of that count.

    pieces    |-------|      |----|            of one document
                   |-----|
    counts    1    2  1  0   1    0
    steps          +1 -1 -1  +1   -1           beside the count of its first token

Where one piece ends and the next starts, two steps cancel. So a document that was trained whole
costs one number, however it was cut.
"""

import numpy as np

from tokpack.formats.manifest import Pieces

_FEWEST_JOINED = 2**16


class Coverage:
    def __init__(self, documents: int) -> None:
        self.first_counts = np.zeros(documents, np.uint32)
        self._steps, self._pending = [np.empty((2, 0), np.int64)], 0

    def add(self, documents: np.ndarray, pieces: Pieces, times: np.ndarray) -> None:
        opens, goes_on = pieces.are_first, ~pieces.are_last
        np.add.at(self.first_counts, documents[opens], times[opens])
        starts, times = (documents.astype(np.int64) << 32) + pieces.starts, times.astype(np.int64)
        keys = np.concatenate([starts[~opens], (starts + pieces.lengths)[goes_on]])
        self._steps.append(_summed(keys, np.concatenate([times[~opens], -times[goes_on]])))
        self._pending += self._steps[-1].shape[1]
        if self._pending > max(self._steps[0].shape[1], _FEWEST_JOINED):
            self._join()

    def _join(self) -> None:
        """Cancel the steps of pieces that were added apart. Doubling keeps the time about linear."""
        self._steps, self._pending = [_summed(*np.concatenate(self._steps, 1))], 0

    def steps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """In order, each step's document, its position there, and the count from there on."""
        if len(self._steps) > 1:
            self._join()
        keys, changes = self._steps[0]
        documents, sums = keys >> 32, changes.cumsum()
        before = (sums - changes)[documents.searchsorted(documents)]
        return documents, keys & 0xFFFFFFFF, self.first_counts[documents] + sums - before

    def highest(self) -> np.ndarray:
        """The count of each document's most trained token."""
        (documents, _, counts), highest = self.steps(), self.first_counts.copy()
        np.maximum.at(highest, documents, counts.astype(np.uint32))
        return highest


def _summed(keys: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The distinct keys with the sums of their changes, without those that sum to 0."""
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    firsts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
    sums = np.add.reduceat(changes[order], firsts)
    return np.stack([keys[firsts], sums])[:, sums != 0]
