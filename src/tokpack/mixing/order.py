"""The random numbers that put a split's documents in order: by their positions, or by their content."""

from dataclasses import dataclass

import numpy as np

from tokpack.mixing.parts import MixPart
from tokpack.packing.shuffle import scramble, scrambled

# Parts, each with the numbers of some of its documents.
Pools = list[tuple[MixPart, np.ndarray]]


@dataclass(frozen=True)
class ByPosition:
    seed: int
    split: str

    def for_pass(self, documents: np.ndarray, part: int, number: int) -> np.ndarray:
        return scrambled(len(documents), self.seed, self.split, part, number)

    def for_unit(self, documents: np.ndarray, number: int) -> np.ndarray:
        return scrambled(len(documents), self.seed, self.split, "unit", number)


@dataclass(frozen=True)
class ByContent:
    """The order of `stable_sample`, in which only its own copies matter to a document's position."""

    seed: int
    split: str
    keys: np.ndarray  # For each document a hash of its content, and of how many copies came before.

    @classmethod
    def of(cls, seed: int, split: str, keys: np.ndarray, pools: Pools) -> "ByContent":
        """`keys` are the hashes of all documents' content. Those of the split's copies are changed."""
        documents = np.concatenate([pools[n][1] for n in smallest_first(pools, keys)])
        # Only copies are put in a stable order, which takes more time and memory than a plain sort.
        documents = documents[is_among(repeats_in(keys[documents]), keys[documents])]
        later, before = later_copies(keys[documents])
        keys[documents[later]] += scramble(before.astype(np.uint64), "copy")
        return cls(seed, split, keys)

    def for_pass(self, documents: np.ndarray, part: int, number: int) -> np.ndarray:
        return scramble(self.keys[documents], self.seed, self.split, number)

    def for_unit(self, documents: np.ndarray, number: int) -> np.ndarray:
        keys, (later, before) = self.keys[documents], later_copies(documents)
        keys[later] += scramble(before.astype(np.uint64), "repeat")
        return scramble(keys, self.seed, self.split, "unit", number)


Order = ByPosition | ByContent


def smallest_first(pools: Pools, hashes: np.ndarray) -> list[int]:
    """The parts' numbers, in an order that is not the recipe's. It says which copy is the first."""
    traits = [
        (len(pool), hashes[pool].min(initial=2**64 - 1), p.options.share or p.options.repeats or 0)
        for p, pool in pools
    ]
    return sorted(range(len(pools)), key=traits.__getitem__)


def later_copies(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the values that came before, and how often each did."""
    order = np.argsort(values, kind="stable")
    values = values[order]
    later = np.flatnonzero(values[1:] == values[:-1]) + 1
    return order[later], later - values.searchsorted(values[later])


def is_among(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`np.isin` for sorted candidates, in a fraction of its memory."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


def repeats_in(hashes: np.ndarray) -> np.ndarray:
    """Each value once for every time that it comes again, in order. It sorts `hashes` in place."""
    hashes.sort()
    return hashes[1:][hashes[1:] == hashes[:-1]]
