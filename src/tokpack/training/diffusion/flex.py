"""FlexAttention's `BlockMask`, straight from the spans of keys that each query sees.

A `BlockMask` lists the tiles of the square that are wholly or partly seen. torch's `create_block_mask`
finds them by making the whole square. Here they follow from the extremes of the spans in each tile.
That may call a tile partly seen when it is not, which costs time but changes no result.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

_SMALLEST_TILE = 128
# The lists have an entry for every tile. Past this many a side, tiles grow and the lists do not.
_MOST_TILES = 512


class SpanMask(BlockMask):
    def to(self, device: Any) -> BlockMask:
        """Move the spans too, which `BlockMask.to` would leave where a GPU cannot read them."""
        moved = super().to(device)
        moved.mask_mod = functools.partial(_sees, *(end.to(device) for end in self.mask_mod.args))
        moved.__class__ = SpanMask
        return moved


def flex_mask(spans: np.ndarray) -> BlockMask:
    _, rows, size = spans.shape
    tile = _SMALLEST_TILE
    while size > tile * _MOST_TILES:
        tile *= 2
    spans = np.pad(spans, [(0, 0), (0, 0), (0, -size % tile)])
    # The axes are the span, the row, the head, the tile of queries and the query in it.
    starts, stops = (ends.reshape(2, rows, 1, -1, tile) for ends in (spans[0::2], spans[1::2]))
    is_empty, keys = starts == stops, np.arange(0, size, tile)
    first = np.where(is_empty, spans.shape[-1], starts).min(axis=-1, keepdims=True)
    last = np.where(is_empty, 0, stops).max(axis=-1, keepdims=True)
    touched = ((first < keys + tile) & (keys < last)).any(axis=0)
    first, last = starts.max(axis=-1, keepdims=True), stops.min(axis=-1, keepdims=True)
    whole = ((first <= keys) & (keys + tile <= last)).any(axis=0)
    lists = {}
    # `from_kv_blocks` would find the transposed lists itself, in a fifth of the collator's time.
    for prefix, tiles in (("", touched & ~whole), ("full_", whole)):
        for side, lines in (("kv", tiles), ("q", tiles.swapaxes(-1, -2))):
            lists[f"{prefix}{side}_num_blocks"], lists[f"{prefix}{side}_indices"] = _listed(lines)
    return SpanMask(
        **lists,
        BLOCK_SIZE=(tile, tile),
        # Unlike a closure, this can be pickled, as a DataLoader's workers must.
        mask_mod=functools.partial(_sees, *map(torch.from_numpy, spans)),
        seq_lengths=(size, size),
    )


def _sees(
    start: Any, stop: Any, start_2: Any, stop_2: Any, row: Any, head: Any, query: Any, key: Any
) -> Any:
    in_first = (key >= start[row, query]) & (key < stop[row, query])
    return in_first | ((key >= start_2[row, query]) & (key < stop_2[row, query]))


def _listed(is_marked: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """The number of true tiles in each line, and the line's tiles with those first."""
    counts = is_marked.sum(axis=-1).astype(np.int32, "C")
    order = np.argsort(~is_marked, axis=-1, kind="stable").astype(np.int32, "C")
    return torch.from_numpy(counts), torch.from_numpy(order)
