"""`Loader`: a built split as one rank's batches, from any position and on any number of ranks."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.errors import TokpackError, counted, shorten, warn
from tokpack.core.options import number
from tokpack.core.ragged import Ragged
from tokpack.packing.documents import IGNORED
from tokpack.storage.threads import read_ahead
from tokpack.storage.urls import Location
from tokpack.training.collator import Collator
from tokpack.training.lanes import LANES, RunOrder
from tokpack.training.row_groups import open_split
from tokpack.training.trainers import (
    NOT_A_DATASET,
    check_loader_holder,
    refuse_second_division,
    warn_of_undivided_loader,
)

Row = dict[str, Any]


class Loader:
    """One rank's batches of a built split, for a training loop.

    The run has one order of rows, which depends on the folder and `seed` alone. A step takes its next
    `batch_size * world_size` rows, so a position is one number, and resumes on any number of ranks.
    `collate` gets a list of rows, whose lists of numbers are NumPy arrays. It is `Collator()` by default.

    >>> import tokpack
    >>> _ = tokpack.build("synthetic", num_rows=12, out="rows")
    >>> loader = tokpack.Loader("rows", batch_size=2, rank=1, world_size=2, seed=None, collate=len)
    >>> len(loader), loader.row_numbers(0), next(iter(loader))
    (3, [1, 3], 2)
    >>> alone = tokpack.Loader("rows", batch_size=4, seed=None)
    >>> alone.load_state_dict(loader.state_dict())
    >>> len(alone), alone.row_numbers(0)
    (2, [4, 5, 6, 7])
    """

    def __init__(
        self,
        location: Location,
        split: str = "train",
        *,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        seed: int | None = 0,
        epochs: int = 1,
        start_row: int = 0,
        drop_last: bool = True,
        collate: Callable[[list[Row]], Any] | None = None,
        config: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._batch_size = number("batch_size", batch_size)
        self._world_size = number("world_size", world_size)
        self._rank = number("rank", rank, int, 0, self._world_size - 1)
        self._step_rows = self._batch_size * self._world_size
        self._seed = None if seed is None else number("seed", seed, int, 0)
        self._epochs = number("epochs", epochs, int, 1, 2**31)
        if not isinstance(drop_last, bool):
            raise TokpackError(f"drop_last is {shorten(drop_last)}. Give True or False.")
        is_collator_class = isinstance(collate, type) and "__call__" in dir(collate)
        if not (collate is None or callable(collate)) or is_collator_class:
            raise TokpackError(
                f"collate is {shorten(collate)}. Give a function of a list of rows, such as "
                "tokpack.Collator()."
            )
        self._drop_last, self._collate = drop_last, Collator() if collate is None else collate

        self._groups = open_split(location, split, config, revision, token, storage_options)
        self._order = RunOrder(self._groups.edges, self._seed)
        self._run_rows = self._groups.rows * self._epochs
        if not self._run_rows:
            raise TokpackError(f"The {split} split has no rows. Build some.")
        if drop_last and self._run_rows < self._step_rows:
            raise TokpackError(
                f"The {split} split has {counted(self._groups.rows, 'row')}, too few for a step of "
                f"{self._step_rows:,}. Build more rows, lower batch_size, or set drop_last=False."
            )
        self._start_row, self._jumps = number("start_row", start_row, int, 0), 0
        self._go_to(self._start_row)

    def __len__(self) -> int:
        check_loader_holder(self, self._world_size)
        steps, leftover = divmod(self._run_rows - self._start, self._step_rows)
        return steps + bool(leftover and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        self._go_to(self._start)
        return self._batches()

    def __getitem__(self, index: object) -> NoReturn:
        raise TokpackError(NOT_A_DATASET)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # All that TRL and `Accelerator.prepare` do with a Loader is `isinstance`, which reads this.
        check_loader_holder(self, self._world_size)
        return type(self)

    def row_numbers(self, step: int) -> list[int]:
        """The stored numbers of this rank's rows in a step, counted from `start_row` or a loaded state."""
        step = number("step", step, int, 0, len(self) - 1)
        return self._order.rows_at(self._places(self._start + step * self._step_rows, 1)).tolist()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over. It is the same on every rank."""
        return {"rows_consumed": self._consumed, "seed": self._seed, "rows": self._groups.checksum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, whatever `world_size` and `batch_size` it was reached with."""
        own, label = self.state_dict(), self._groups.built.folder.label
        if not (isinstance(state, Mapping) and own.keys() <= state.keys()):
            raise TokpackError(
                f"{shorten(state)} is not a Loader's state. Give what its state_dict() returned."
            )
        if state["rows"] != own["rows"]:
            raise TokpackError(
                f"This state was saved on other rows than the {self._groups.split} split of {label}. "
                "Open the rows that it was saved on, or leave it out to start on these."
            )
        if state["seed"] != own["seed"]:
            raise TokpackError(
                f"This state was saved with seed={shorten(state['seed'])}, and the Loader has "
                f"seed={own['seed']}, which gives another order. Use the seed of the state."
            )
        self._go_to(number("rows_consumed", state["rows_consumed"], int, 0))
        self._jumps += 1

    def _go_to(self, position: int) -> None:
        if position > self._run_rows:
            raise TokpackError(
                f"The run ends after {counted(self._run_rows, 'row')}, so it cannot start at "
                f"{position:,}. Set epochs to {-(-position // self._groups.rows):,} or more."
            )
        self._start = self._consumed = position

    def _batches(self) -> Iterator[Any]:
        refuse_second_division("Loader", self._world_size)
        warn_of_undivided_loader(self._world_size)
        jumps = None
        while jumps != self._jumps:  # A state may be loaded in the middle of the caller's loop.
            jumps, position = self._jumps, self._start
            self._warn_of_leftover()
            with closing(read_ahead(self._read(position, len(self)))) as blocks:
                for rows in (rows for block in blocks for rows in block):
                    # On the caller's thread, since a collator may draw from its random state.
                    batch = self._collate(rows)
                    self._consumed = position = min(position + self._step_rows, self._run_rows)
                    yield batch
                    if jumps != self._jumps:
                        break
        # A loaded state holds until its pass is finished, so a later pass is not just its remainder.
        self._start = self._start_row

    def _warn_of_leftover(self) -> None:
        leftover = (self._run_rows - self._start) % self._step_rows
        if leftover and self._drop_last and self._rank == 0:
            warn(
                f"The run leaves out its last {counted(leftover, 'row')}, too few for a step of "
                f"{self._step_rows:,}. Set drop_last=False to get every row."
            )

    def _places(self, position: int, steps: int) -> np.ndarray:
        """This rank's places in the order, for that many steps from `position`."""
        stop = min(position + steps * self._step_rows, self._run_rows)
        return np.arange(position + self._rank, stop, self._world_size, dtype=np.int64)

    def _read(self, position: int, steps: int) -> Iterator[list[list[Row]]]:
        """The rows of each step, in blocks that start small and grow to about a row group."""
        groups, size = self._groups, self._batch_size
        # The lanes take turns, so the group that was used longest ago is one that its lane has left.
        lanes = 1 if self._seed is None else LANES // math.gcd(LANES, self._world_size)
        columns = functools.lru_cache(lanes)(lambda group: _columns(groups.read(group)))

        def rows_at(places: np.ndarray) -> list[Row]:
            numbers = self._order.rows_at(places)
            owners = groups.edges.searchsorted(numbers, "right") - 1
            pairs = zip(owners.tolist(), (numbers - groups.edges[owners]).tolist(), strict=True)
            return [{name: at(i) for name, at in columns(group).items()} for group, i in pairs]

        count = 1
        while count := min(count, steps):
            rows = rows_at(self._places(position, count))
            yield [
                rows[first : first + size] or [_idle(*rows_at(np.array([self._run_rows - 1])))]
                for first in range(0, count * size, size)
            ]
            position, steps = position + count * self._step_rows, steps - count
            count = min(2 * count, -(-groups.most_rows // size))


def _columns(table: pa.Table) -> dict[str, Callable[[int], Any]]:
    return {name: _value_getter(table[name]) for name in table.column_names}


def _value_getter(column: pa.ChunkedArray) -> Callable[[int], Any]:
    """A function from a row's number to its value, which is the caller's to keep or change."""
    inner = getattr(column.type, "value_type", pa.null())
    is_numbers = pa.types.is_integer(inner) or pa.types.is_floating(inner) or inner == pa.bool_()
    is_list = pa.types.is_nested(column.type)
    if not (is_list and is_numbers) or column.null_count or pc.list_flatten(column).null_count:
        return lambda row: column[row].as_py()
    ragged = Ragged.from_arrow(column)
    values, offsets = ragged.values, ragged.offsets.tolist()
    return lambda row: values[offsets[row] : offsets[row + 1]].copy()


def _idle(row: Row) -> Row:
    """A row of the same shape with no loss, for a rank that must take a step and has no row left."""
    ids = np.zeros_like(row["input_ids"])
    return row | {"input_ids": ids, "labels": np.full(len(ids), IGNORED)}
