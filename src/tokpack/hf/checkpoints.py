"""A stream of `datasets` whose checkpoints say what they are a place in."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa

from tokpack.core.errors import TokpackError, listing
from tokpack.identity.fingerprint import TIMES, import_private, require_private
from tokpack.identity.hashing import digest

ArrowExamplesIterable: Any = import_private("iterable_dataset", "ArrowExamplesIterable")

_SHARDS = "the shards that it reads"


class MarkedShards(ArrowExamplesIterable):
    """`tables(shards=[...])` gives keyed tables. A checkpoint with other `digests` is refused.

    `datasets` lays a checkpoint over the initial state, so one that has none still loads. Those
    of `tokpack.stream` hold its `order`. `sizes` are the shards' rows, where they are known.
    Checkpoints hold this class's name, and the digests under the key "marks", so both names stay.
    """

    def __init__(
        self,
        tables: Callable[..., Iterator[tuple[str, pa.Table]]],
        kwargs: dict[str, Any],
        digests: Mapping[str, str],
        order: str = "",
        sizes: Sequence[int] = (),
    ) -> None:
        require_private(
            ArrowExamplesIterable,
            *("_init_state_dict", "_iter_arrow", "load_state_dict"),
            *("shard_data_sources", "shuffle_data_sources"),
        )
        super().__init__(tables, kwargs)
        require_private(self, "_state_dict", "kwargs")
        self._digests, self._order, self._sizes = digests, order, sizes

    def _init_state_dict(self) -> dict[str, Any]:
        # As text, since a checkpoint may hold no key that the initial state lacks.
        super()._init_state_dict().update(order=self._order, marks=json.dumps(self._all_digests))
        return self._state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._check()  # `datasets` is going back from the checkpoint to the start of its table.
        return super().load_state_dict(state_dict)

    def __iter__(self) -> Iterator[Any]:
        self._check()
        yield from super().__iter__()

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        self._check()
        # The stock class reads a shard again only to find that a checkpoint lies at its end.
        if (state := self._state_dict) and self._sizes:
            current = self.kwargs["shards"][state["shard_idx"] :][:1]
            if current and state["shard_example_idx"] == self._sizes[current[0]]:
                state |= {"shard_idx": state["shard_idx"] + 1, "shard_example_idx": 0}
        yield from super()._iter_arrow()

    @property
    def _all_digests(self) -> dict[str, str]:
        return {**self._digests, _SHARDS: digest(self.kwargs)[:12]}

    def _check(self) -> None:
        if not (state := self._state_dict):
            return
        theirs, ours = json.loads(state["marks"]), self._all_digests
        if not (state["shard_idx"] or state["shard_example_idx"]):
            # A DataLoader's worker that has read nothing yet does not know its shards.
            theirs[_SHARDS] = ours[_SHARDS]
        differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        if state["order"] != self._order:
            cause = "with other rows, or another world_size, seed or epoch"
        elif differing:
            cause = f"that differs in {listing(differing)}"
        else:
            state["marks"] = json.dumps(ours)
            return
        hint = " A copy of the input must keep its times, as with cp -p." * (differing == [TIMES])
        raise TokpackError(
            f"This checkpoint is from a stream {cause}, so rows would be lost or repeated. "
            f"Use the same, or start without it.{hint}"
        )

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> Self:
        return self._like(super().shard_data_sources(*args, **kwargs))

    def shuffle_data_sources(self, generator: Any) -> Self:
        return self._like(super().shuffle_data_sources(generator))

    def reshard_data_sources(self) -> Self:
        return self._like(self)

    def _like(self, stock: Any) -> Self:
        other = copy.copy(self)
        other.kwargs, other._state_dict = stock.kwargs, None
        return other
