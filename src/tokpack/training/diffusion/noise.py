"""Random noise levels, spread evenly over a batch."""

from collections.abc import Sequence

import numpy as np
import xxhash

from tokpack.core.ragged import Ragged

_DRAWS_PER_STRATUM = 8


def generator(seed: int | None, epoch: int, ids: Ragged) -> np.random.Generator:
    """A batch's generator. With no seed each call makes a new one, so forked workers differ."""
    if seed is None:
        return np.random.default_rng()
    content = np.concatenate([ids.offsets, ids.values]).astype("<i8")
    return np.random.default_rng([xxhash.xxh3_128_intdigest(content.data), epoch, seed])


def stratified(random: np.random.Generator, count: int, beta: Sequence[float]) -> np.ndarray:
    """One draw from each of `count` equally likely slices of a Beta distribution.

    The slices are assigned at random. In order, as MDLM assigns them to its equal rows, they would tie
    a block's level to its position, and bias the loss wherever blocks differ.
    """
    strata = random.permutation(count)
    a, b = beta
    if a == b == 1:
        return (strata + random.random(count)) / count
    # NumPy has no inverse of Beta's distribution function, so a larger sample is sorted and sliced.
    sample = np.sort(random.beta(a, b, count * _DRAWS_PER_STRATUM))
    return sample[strata * _DRAWS_PER_STRATUM + random.integers(_DRAWS_PER_STRATUM, size=count)]
