"""Shuffles that are the same on every machine."""

import numpy as np

from tokpack.core.hashing import digest

_STEP = 2**16


def permutation(count: int, *seed: int) -> np.ndarray:
    # NumPy promises that a seed keeps its raw bits in later versions, but not its shuffles.
    return np.argsort(np.random.PCG64([*seed, len(seed)]).random_raw(count), kind="stable")


def scrambled(count: int, *seed: object) -> np.ndarray:
    """`count` distinct random numbers, so that their order does not depend on how NumPy sorts."""
    return scramble(np.arange(count, dtype=np.uint64), *seed)


def scramble(numbers: np.ndarray, *seed: object) -> np.ndarray:
    """Replace each number by SplitMix64's output at that step, from a hash of `seed`."""
    state = np.uint64(int(digest(seed)[:16], 16))
    for start in range(0, len(numbers), _STEP):  # So no second array of this size is made.
        z = numbers[start : start + _STEP] * np.uint64(0x9E3779B97F4A7C15) + state
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        numbers[start : start + _STEP] = z ^ (z >> np.uint64(31))
    return numbers
