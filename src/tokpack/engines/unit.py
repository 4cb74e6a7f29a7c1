"""The unit: the one grain of parallelism, streaming shards, resume and cluster tasks."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokpack.core.ledger import Ledger


class Extent(NamedTuple):
    source: int
    start: int
    stop: int
    first: int = 0  # The number of its first record in the source, where they were counted.


@dataclass(frozen=True)
class Unit:
    """Documents that are packed on their own."""

    split: str
    index: int
    weight: int
    origin: str = ""  # The split of the input that `extents` count in.
    extents: tuple[Extent, ...] = ()
    skip: int = 0  # Records before the unit's first, in its extents.
    records: int | None = None  # None takes all that the extents hold.
    windows: tuple[int, ...] = ()
    part: int = 0  # Which part of a mix `extents` lie in.
    # Or else its documents are drawn from the token cache, by their numbers there.
    picks: np.ndarray | range | None = field(default=None, compare=False)
    spreads_repeats: bool = False  # Whether some are repeated, and the packing keeps them apart.
    # What was counted for it before it was drawn.
    ledger: Ledger | None = field(default=None, compare=False)
