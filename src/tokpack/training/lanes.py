"""A run's one order of rows, in which a rank of many needs few row groups.

    stored rows  |0 1 2|3 4 5|6 7 8|9 a b|   row groups
    lanes        |0 1 2 3|4 5 6 7|8 9 a b|   equal stretches of them
    shuffled     |3 1 2 0|7 6 4 5|a 9 b 8|   a lane's groups, and then each group's rows
    order         a 3 7  9 1 6  b 2 4  8 0 5   a row from each lane in turn

Each round is thus a sample from the whole split, however that is sorted. A rank takes every
`world_size`-th row, so if that divides the number of lanes, no other rank reads its lanes.
"""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from tokpack.core.ragged import offsets_of
from tokpack.packing.shuffle import permutation

# Changing this changes the order, and breaks stored states. More lanes would serve more ranks, but
# a single rank holds a row group for each.
LANES = 64


@dataclass(frozen=True)
class _Epoch:
    """The shuffled lanes, end to end, as slices: the rows that one lane has of one row group."""

    lane_starts: np.ndarray
    slice_starts: np.ndarray
    first_rows: np.ndarray


class RunOrder:
    def __init__(self, group_edges: np.ndarray, seed: int | None) -> None:
        self._group_edges, self._rows, self._seed = group_edges, int(group_edges[-1]), seed
        self._epoch = functools.lru_cache(2)(self._plan)
        self._permutation = functools.lru_cache(2 * LANES)(permutation)

    def __reduce__(self) -> tuple[type[Self], tuple[np.ndarray, int | None]]:
        return type(self), (self._group_edges, self._seed)

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        """The stored number of the row at each position. Positions run on through all epochs."""
        epochs, rows = np.divmod(positions, self._rows)
        if self._seed is not None:
            for epoch in np.unique(epochs).tolist():
                rows[epochs == epoch] = self._shuffled(rows[epochs == epoch], epoch, self._seed)
        return rows

    def _shuffled(self, positions: np.ndarray, epoch: int, seed: int) -> np.ndarray:
        plan = self._epoch(epoch, seed)
        in_lanes = plan.lane_starts[positions % LANES] + positions // LANES
        slices = plan.slice_starts.searchsorted(in_lanes, "right") - 1
        in_slice = in_lanes - plan.slice_starts[slices]
        for index in np.unique(slices).tolist():
            size, is_in = plan.slice_starts[index + 1] - plan.slice_starts[index], slices == index
            in_slice[is_in] = self._permutation(size, 2, index, epoch, seed)[in_slice[is_in]]
        return plan.first_rows[slices] + in_slice

    def _plan(self, epoch: int, seed: int) -> _Epoch:
        # The last round may be short, so the lanes whose turns come first have one more row.
        turns = permutation(LANES, 0, epoch, seed)
        lane_edges = offsets_of((self._rows - turns + LANES - 1) // LANES)
        edges = np.union1d(lane_edges, self._group_edges)
        lanes = lane_edges.searchsorted(edges[:-1], "right")
        order = permutation(len(lanes), 1, epoch, seed)
        order = order[np.argsort(lanes[order], kind="stable")]
        lane_starts = lane_edges[np.argsort(turns)]
        return _Epoch(lane_starts, offsets_of(np.diff(edges)[order]), edges[order])
