"""Which tokens may be noised, and the blocks that share a noise level.

    token          Hi  ⏎   Ok  {"  a   ":  ␣7  }   EOS  pad
    stored block   -1  -1  -1  0   0   0   0   0   -1   -1
    may be noised  .   .   x   .   .   .   x   .   x    .
    block          0   0   1   2   2   2   2   2   3    4

Every array is flat, with a value for each token of the batch.
"""

import numpy as np

from tokpack.core.errors import TokpackError
from tokpack.packing.documents import IGNORED
from tokpack.packing.layout import Layout, positions_in_runs


def find_targets(layout: Layout, has_positions: bool) -> np.ndarray:
    """What the model must give for each token once it is masked, or -100 if it is not supervised.

    Labels are preferred to ids, because `ReduceVocab` may have put them in the ids of a smaller head.
    """
    ids = layout.ids.values.astype(np.int64)
    if layout.labels is None:
        return np.where(layout.is_real, ids, IGNORED)
    is_supervised = layout.is_supervised
    targets = np.where(is_supervised, layout.labels.astype(np.int64, copy=False), IGNORED)
    # `Positions` hides the first label of a text, which only a causal model cannot learn. Its id can
    # replace it where labels are plain copies of ids.
    if has_positions and is_supervised.any() and ((targets == ids) | ~is_supervised).all():
        starts = layout.run_starts()
        firsts = starts[np.logical_and.reduceat(is_supervised | layout.starts_document, starts)]
        targets[firsts] = ids[firsts]
    return targets


def find_blocks(
    layout: Layout,
    is_supervised: np.ndarray,
    stored: np.ndarray | None,
    block_size: int | None,
    is_added: np.ndarray | bool,
) -> np.ndarray:
    """The first token of each block. A prompt is one block, and so is a run of padding.

    Stored blocks are kept. Supervised tokens that are in none are cut into runs of `block_size`,
    and so are the end tokens that were added to a stored block.
    """
    is_outside = is_supervised if stored is None else is_supervised & (stored < 0)
    opens = _changes(is_outside) if stored is None else _changes(is_outside) | _changes(stored)
    opens[layout.run_starts()] = True
    if block_size is not None:
        positions = positions_in_runs(np.flatnonzero(opens), len(opens))
        opens |= (is_outside | is_added) & (positions % block_size == 0)
    return np.flatnonzero(opens)


def grid_blocks(layout: Layout, stored: np.ndarray | None, block_size: int | None) -> np.ndarray:
    """The first token of each block of `position // block_size`, or else of each stored one."""
    if block_size is None:
        assert stored is not None
        opens = _changes(stored)
    else:
        opens = layout.opens_grid_block(block_size)
    opens[layout.run_starts()] = True
    return np.flatnonzero(opens)


def is_on_grid(layout: Layout, stored: np.ndarray, block_size: int | None) -> bool:
    """Whether the stored blocks are those of `position // block_size`, for this size or for any."""
    if (stored[layout.is_real] < 0).any():
        return False
    starts = grid_blocks(layout, stored, None)
    sizes = np.diff(starts, append=len(stored))[layout.is_real[starts]]
    return np.array_equal(
        starts, grid_blocks(layout, None, block_size or int(sizes.max(initial=1)))
    )


def check_block_size(
    layout: Layout, stored: np.ndarray, is_frozen: np.ndarray | None, block_size: int
) -> None:
    """Refuse a `block_size` that differs from the size of the stored blocks."""
    opens = _changes(stored)
    opens[layout.row_starts()] = True
    starts = np.flatnonzero(opens)
    is_counted = stored >= 0 if is_frozen is None else (stored >= 0) & ~is_frozen
    sizes = np.add.reduceat(is_counted, starts, dtype=np.int64)
    # A block that another follows at once is full, unless it ends a section of a scaffold.
    is_followed = (sizes[:-1] > 0) & (sizes[1:] > 0) & ~layout.starts_document[starts[1:]]
    largest = int(sizes.max())
    if largest > block_size or (largest < block_size and is_frozen is None and is_followed.any()):
        raise TokpackError(
            f"block_size is {block_size:,}, but these rows have stored blocks of {largest:,} tokens. "
            "Leave block_size out to use those, or remove the column block_idx to cut new ones."
        )


def _changes(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[True], values[1:] != values[:-1]])
