"""A stream of `datasets` whose checkpoints say which rows they belong to."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import datasets
import pyarrow as pa

from tokpack.core.errors import TokpackError, listing, warn
from tokpack.core.hashing import digest
from tokpack.datasets_internals import OpenStream, ResumableTables
from tokpack.identity.fingerprint import NAMED_FILES, TIMES
from tokpack.training.trainers import StreamGuard

_SHARDS = "the shards that it reads"
_UNREAD = json.dumps({"its shuffle buffer": "empty"})
_BUFFER_IS_LOST = (
    "A checkpoint does not hold the rows in the buffer of .shuffle(), so it cannot be resumed without "
    "losing them. Leave .shuffle() out, and shuffle with the seed of tokpack.stream or tokpack.Loader, "
    "or with shuffle=True in packed_text and packed_chat."
)
_TABLE_IS_LOST = (
    f"After this .map or .filter, a checkpoint of datasets {datasets.__version__} lies past rows that "
    "were not yet given. Upgrade datasets, or use a builder's processors and filters instead."
)


class MarkedShards(ResumableTables):
    """`tables(shards=[...])` gives keyed tables. A checkpoint with other `digests` is refused.

    `datasets` lays a checkpoint over the initial state, so one that has none still loads. Those
    of `tokpack.stream` hold its `order`. `sizes` are the shards' rows, where they are known.
    `guard` is asked before the shards are divided or read, and may refuse that.
    Checkpoints hold this class's name, and the digests under the key "marks", so both names stay.
    """

    def __init__(
        self,
        tables: Callable[..., Iterator[tuple[str, pa.Table]]],
        kwargs: dict[str, Any],
        digests: Mapping[str, str],
        order: str = "",
        sizes: Sequence[int] = (),
        guard: StreamGuard | None = None,
    ) -> None:
        super().__init__(tables, kwargs)
        self._digests, self._order, self._sizes = digests, order, sizes
        self.guard = guard
        self.feeds_buffer = False  # Whether a `.shuffle()` reads it, through any further steps.
        self._has_begun = False

    def begin_pass(self) -> dict[str, Any]:
        self._has_begun = False
        if self.guard:
            self.guard.begin_pass()
        # As text, since a checkpoint may hold no key that the initial state lacks.
        marks = _UNREAD if self.feeds_buffer else json.dumps(self._all_digests)
        return {"order": self._order, "marks": marks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._check()  # `datasets` is going back from the checkpoint to the start of its table.
        return super().load_state_dict(state_dict)

    def __iter__(self) -> Iterator[Any]:
        self._check()
        yield from super().__iter__()

    def before_tables(self) -> None:
        self._check()
        # The stock class reads a shard again only to find that a checkpoint lies at its end.
        if (state := self.position) and self._sizes:
            current = self.kwargs["shards"][state["shard_idx"] :][:1]
            if current and state["shard_example_idx"] == self._sizes[current[0]]:
                state |= {"shard_idx": state["shard_idx"] + 1, "shard_example_idx": 0}

    @property
    def _all_digests(self) -> dict[str, str]:
        return {**self._digests, _SHARDS: digest(self.kwargs)[:12]}

    def _check(self) -> None:
        if self.guard:
            self.guard.check(is_reading=True)
        if not (state := self.position):
            return
        if self.feeds_buffer and not self._has_begun:
            if state["marks"] != _UNREAD:  # A checkpoint was laid over it.
                raise TokpackError(_BUFFER_IS_LOST)
            state["marks"], self._has_begun = json.dumps(self._all_digests), True
        theirs, ours = json.loads(state["marks"]), self._all_digests
        if NAMED_FILES in ours:  # Checkpoints from before 0.4.0 do not record those.
            theirs.setdefault(NAMED_FILES, ours[NAMED_FILES])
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
        if state["order"] != self._order:
            hint = " A run that reads through tokpack.Loader resumes on any number of ranks."
        raise TokpackError(
            f"This checkpoint is from a stream {cause}, so rows would be lost or repeated. "
            f"Use the same, or start without it.{hint}"
        )

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> Self:
        if self.guard:
            self.guard.check(is_reading=False)
        return self.with_shards_of(super().shard_data_sources(*args, **kwargs))

    def shuffle_data_sources(self, generator: Any) -> Self:
        return self.with_shards_of(super().shuffle_data_sources(generator))

    def reshard_data_sources(self) -> Self:
        return self.with_shards_of(self)


class Stream(OpenStream):
    """A checkpoint brings its epoch with it, knows its batch size, and serves for one pass.

    The stock class ignores a checkpoint of another epoch, and starts every pass of the same epoch
    from it. What `map`, `with_format` and the like make of a `Stream` is a `Stream` too.
    """

    _guard: StreamGuard | None = None
    _has_buffer = _has_warned_of_loss = False
    _dropped_by = ""  # The method that made this stream from one with a loaded checkpoint.
    _has_resumed = False
    _batch_size = 1

    @classmethod
    def of(cls, rows: datasets.IterableDataset, guard: StreamGuard | None = None) -> Self:
        """Make `rows` a stream in place. `guard` is asked as each epoch is set."""
        stream = cls._adopt(rows)
        stream._guard = guard
        return stream

    def set_epoch(self, epoch: int) -> None:
        # accelerate calls this on every rank before it reads, even where only one rank reads.
        if self._guard:
            self._guard.check(is_reading=False)
        super().set_epoch(epoch)

    @property
    def _loss_on_resuming(self) -> str:
        if self._has_buffer:
            return _BUFFER_IS_LOST
        return _TABLE_IS_LOST if self._saves_too_far_on else ""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if loss := self._loss_on_resuming:
            raise TokpackError(loss)
        super().load_state_dict(state_dict)
        self._has_resumed, self._dropped_by = False, ""
        if state_dict and (epoch := state_dict["epoch"]) > self.epoch:
            self._restore_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        # It is no error, since a StatefulDataLoader asks even if nothing is saved.
        if not self._has_warned_of_loss and (loss := self._loss_on_resuming):
            warn(loss)
            self._has_warned_of_loss = True
        state = self._checkpoint
        if state and not self._has_resumed and state["epoch"] == self.epoch:
            return copy.deepcopy(state)
        return super().state_dict() | {"batch_size": self._batch_size}

    def __iter__(self) -> Iterator[Any]:
        return self._one_pass(super().__iter__(), 1)

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        return self._one_pass(super().iter(batch_size, drop_last_batch), batch_size)

    def _one_pass(self, rows: Iterator[Any], batch_size: int) -> Iterator[Any]:
        if self._dropped_by:
            raise TokpackError(
                f"`{self._dropped_by}` left the loaded checkpoint behind, so this stream would start "
                "again from its first row. Call load_state_dict after it."
            )
        if state := self._checkpoint:
            if state["epoch"] == self.epoch:
                _check_batch_size(state, batch_size)
            self._check_epoch(state["epoch"])
        self._batch_size = batch_size
        yield from rows
        # Only now, so that a look at the first rows, such as TRL takes, does not use it up.
        if self._checkpoint is state:
            self._drop_checkpoint()

    def _check_epoch(self, epoch: int) -> None:
        if epoch > self.epoch:
            raise TokpackError(
                f"The stream has loaded a checkpoint of epoch {epoch}, but was then set to epoch "
                f"{self.epoch}, so rows would be repeated. Go on from set_epoch({epoch})."
            )
        if epoch < self.epoch and not self._has_resumed:
            warn(
                f"The stream starts epoch {self.epoch} from its first row, since the checkpoint "
                f"is of epoch {epoch}. To finish that one, call set_epoch({epoch})."
            )
        elif epoch == self.epoch and self._has_resumed:
            warn("The stream starts from its checkpoint again, since the last pass did not end.")
        self._has_resumed = True


def _check_batch_size(state: Mapping[str, Any], batch_size: int) -> None:
    """`datasets` counts its position in a table in batches. Stored checkpoints may lack their size."""
    saved = state.get("batch_size", batch_size)
    if saved != batch_size and state["examples_iterable"].get("num_chunks_since_previous_state"):
        remedy = "row by row, or with .iter(1)" if saved == 1 else f"with .iter({saved})"
        raise TokpackError(
            f"This checkpoint was saved in batches of {saved}, so in batches of {batch_size} rows "
            f"would be lost or repeated. Read the rest of this pass {remedy}, or start without it. "
            "A run that reads through tokpack.Loader resumes with any batch size."
        )


def _keeping_stream(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def derive(self: Stream, *args: Any, **kwargs: Any) -> Stream:
        shuffles = method.__name__ == "shuffle"
        source = self._with_first_step(feeds_buffer=True) if shuffles else self
        derived = method(source, *args, **kwargs)
        stream = Stream.of(derived, self._guard)
        if stream is not self:
            is_pending = self._checkpoint and self._checkpoint["epoch"] == self.epoch
            stream._dropped_by = method.__name__ if is_pending else self._dropped_by
        stream._has_buffer = self._has_buffer or shuffles
        return stream

    return derive


# Each of these names the stock class when it makes its result.
for _name, _method in vars(datasets.IterableDataset).items():
    if inspect.isfunction(_method) and _method.__annotations__.get("return") == "IterableDataset":
        setattr(Stream, _name, _keeping_stream(_method))
