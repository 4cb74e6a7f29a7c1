"""`Loader`: a built split as one rank's batches, from any position and on any number of ranks."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from tokpack.core.errors import TokpackError, counted, shorten, warn
from tokpack.core.options import number
from tokpack.packing.documents import IGNORED
from tokpack.storage.threads import read_ahead
from tokpack.storage.urls import Location
from tokpack.training.collator import Collator
from tokpack.training.lanes import LANES, RunOrder
from tokpack.training.progress import Progress
from tokpack.training.ranks import Ranks
from tokpack.training.row_groups import is_loader_state, open_split
from tokpack.training.row_reader import Row, RowReader
from tokpack.training.trainers import REMEDY, refuse_prepared_loader


class _NoDataset(TokpackError, AttributeError):
    """An error that also makes `hasattr(loader, "dataset")` false."""


class Loader:
    """One rank's batches of a built split, for a training loop.

    The run has one order of rows, which depends on the folder and `seed` alone. A step takes its next
    `batch_size * world_size` rows, so a position is one number, and resumes on any number of ranks.
    On `train`, a loop that was cut short goes on, and each further loop has the next `epochs`.
    In a job of several processes, give the data-parallel `rank` and `world_size`.
    `collate` gets a list of rows, whose lists of numbers are NumPy arrays. It is `Collator()` by default.

    >>> import tokpack
    >>> _ = tokpack.build("synthetic", num_rows=12, out="rows")
    >>> loader = tokpack.Loader("rows", batch_size=2, rank=1, world_size=2, seed=None, collate=len)
    >>> len(loader), loader.row_numbers(0), next(iter(loader))
    (3, [1, 3], 2)
    >>> alone = tokpack.Loader("rows", batch_size=4, seed=None)
    >>> alone.load_state_dict(loader.state_dict())
    >>> alone.row_numbers(0)
    [4, 5, 6, 7]
    """

    def __init__(
        self,
        location: Location,
        split: str = "train",
        *,
        batch_size: int,
        rank: int | None = None,
        world_size: int | None = None,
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
        self._ranks = Ranks.of(rank, world_size)
        self._ranks.check_job("Loader")
        self._seed = None if seed is None else number("seed", seed, int, 0)
        epochs = number("epochs", epochs, int, 1, 2**31)
        if not isinstance(drop_last, bool):
            raise TokpackError(f"drop_last is {shorten(drop_last)}. Give True or False.")
        is_collator_class = isinstance(collate, type) and "__call__" in dir(collate)
        if not (collate is None or callable(collate)) or is_collator_class:
            raise TokpackError(
                f"collate is {shorten(collate)}. Give a function of a list of rows, such as "
                "tokpack.Collator()."
            )
        self._collate = Collator() if collate is None else collate

        self._groups = open_split(location, split, config, revision, token, storage_options)
        self._order = RunOrder(self._groups.edges, self._seed)
        world_size = self._ranks.world_size
        lanes = 1 if self._seed is None else LANES // math.gcd(LANES, world_size)
        self._rows = RowReader(self._groups, lanes)
        loop_rows, step_rows = self._groups.rows * epochs, self._batch_size * world_size
        if not loop_rows:
            raise TokpackError(f"The {split} split has no rows. Build some.")
        if drop_last and loop_rows < step_rows:
            raise TokpackError(
                f"The {split} split has {counted(self._groups.rows, 'row')}, too few for a step of "
                f"{step_rows:,}. Build more rows, lower batch_size, or set drop_last=False."
            )
        start_row = number("start_row", start_row, int, 0)
        self._progress = Progress(loop_rows, step_rows, start_row, drop_last, split == "train")
        self._check_start(start_row)
        self._states_loaded = 0

    def __len__(self) -> int:
        """The steps of a whole loop, including those already taken."""
        return self._progress.whole_loop_steps

    def __iter__(self) -> Iterator[Any]:
        self._ranks.check_job("Loader")
        _refuse_workers(self._progress.is_train)
        if self._progress.is_train:  # An evaluation may well run inside accelerate's loop.
            refuse_prepared_loader(self._ranks.world_size)
        progress, process, states_loaded = self._progress, os.getpid(), None
        progress.begin_loop()
        while states_loaded != self._states_loaded:  # A state may be loaded in the caller's loop.
            states_loaded, loop, position = self._states_loaded, progress.loop, progress.position
            if position == loop.start:
                self._warn_of_leftover(len(loop))
            with closing(read_ahead(self._read(position, loop.stop))) as blocks:
                for rows in (rows for block in blocks for rows in block):
                    # On the caller's thread, since a collator may draw from its random state.
                    batch = self._collate(rows)
                    position = progress.take_step(loop, position)
                    yield batch
                    if os.getpid() != process:  # The thread that reads ahead was not forked.
                        raise TokpackError(
                            "This loop over a Loader began before the process was forked. Make a "
                            "Loader in each process, with its own rank."
                        )
                    if states_loaded != self._states_loaded:
                        break
        progress.end_loop(loop, position)
        self._rows.clear()

    def __getitem__(self, index: object) -> NoReturn:
        raise TokpackError(
            f"A Loader gives batches, and is no dataset for a trainer or a DataLoader. {REMEDY}"
        )

    @property
    def dataset(self) -> NoReturn:
        """accelerate's `skip_first_batches` and a resuming `Trainer` read this attribute."""
        raise _NoDataset(
            "A Loader has no dataset, and its batches cannot be skipped. It resumes from its "
            "state_dict(): call accelerator.register_for_checkpointing(loader) before save_state and "
            f"load_state, and leave out skip_first_batches. {REMEDY}"
        )

    @property
    def batch_sampler(self) -> Any:
        """Lightning announces each epoch by calling `batch_sampler.sampler.set_epoch`."""
        return SimpleNamespace(
            sampler=SimpleNamespace(set_epoch=self._progress.set_lightning_epoch)
        )

    def set_epoch(self, epoch: int) -> None:
        """Say which loop comes next. Only a trainer that resumes between two loops has to."""
        self._progress.set_epoch(number("epoch", epoch, int, 0))

    def row_numbers(self, step: int) -> list[int]:
        """The stored numbers of this rank's rows in a step, from the loop's start or a loaded state."""
        loop, step_rows = self._progress.loop, self._progress.step_rows
        step = number("step", step, int, 0, self._progress.steps_in(len(loop)) - 1)
        positions = self._positions(loop.start + step * step_rows, 1, loop.stop)
        return self._order.rows_at(positions).tolist()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over. It is the same on every rank."""
        state = self._progress.state() | {"seed": self._seed, "rows": self._groups.checksum}
        return state | ({"ids": self._groups.ids_checksum} if self._groups.ids_checksum else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, whatever `world_size` and `batch_size` it was reached with."""
        if not is_loader_state(state):
            raise TokpackError(
                f"{shorten(state)} is not a Loader's state. Give what its state_dict() returned."
            )
        groups = self._groups
        position = number("rows_consumed", state["rows_consumed"], int, 0)
        if not groups.has_state(state):
            # Folders of releases before 0.4.0 list no hash of their ids.
            may_be_rebuilt = not ("ids" in state and groups.ids_checksum)
            hint = f" If only their other columns differ, give start_row={position}."
            raise TokpackError(
                f"This state was saved on other rows than the {groups.split} split of "
                f"{groups.built.folder.label}. To change rows under Lightning, load the checkpoint's "
                "weights and optimizer state yourself, with no ckpt_path. Open the rows that the state "
                f"was saved on, or leave it out to start on these.{hint if may_be_rebuilt else ''}"
            )
        if state["seed"] != self._seed:
            raise TokpackError(
                f"This state was saved with seed={shorten(state['seed'])}, and the Loader has "
                f"seed={self._seed}, which gives another order. Use the seed of the state."
            )
        if not self._progress.is_train:
            self._check_start(position)
        self._progress.load(position, state)
        self._states_loaded += 1

    def _check_start(self, position: int) -> None:
        if position > (loop_rows := self._progress.loop_rows):
            raise TokpackError(
                f"The run ends after {counted(loop_rows, 'row')}, so it cannot start at "
                f"{position:,}. Set epochs to {-(-position // self._groups.rows):,} or more."
            )

    def _warn_of_leftover(self, rows: int) -> None:
        step_rows = self._progress.step_rows
        if (leftover := rows % step_rows) and self._progress.drop_last and self._ranks.rank == 0:
            warn(
                f"The run leaves out its last {counted(leftover, 'row')}, too few for a step of "
                f"{step_rows:,}. Set drop_last=False to get every row."
            )

    def _positions(self, position: int, steps: int, end: int) -> np.ndarray:
        """This rank's positions in the order, for that many steps from `position`."""
        stop = min(position + steps * self._progress.step_rows, end)
        return np.arange(position + self._ranks.rank, stop, self._ranks.world_size, dtype=np.int64)

    def _read(self, position: int, end: int) -> Iterator[list[list[Row]]]:
        """The rows of each step, in blocks that start small and grow to about a row group."""

        def rows_at(positions: np.ndarray) -> list[Row]:
            return self._rows.read(self._order.rows_at(positions))

        size, count, steps = self._batch_size, 1, self._progress.steps_in(end - position)
        while count := min(count, steps):
            rows = rows_at(self._positions(position, count, end))
            yield [
                rows[first : first + size] or [_padding_row(*rows_at(np.array([end - 1])))]
                for first in range(0, count * size, size)
            ]
            position, steps = position + count * self._progress.step_rows, steps - count
            count = min(2 * count, -(-self._groups.most_rows // size))


def _refuse_workers(is_train: bool) -> None:
    data = sys.modules.get("torch.utils.data")
    if (worker := data and data.get_worker_info()) and (worker.num_workers > 1 or is_train):
        raise TokpackError(
            "Each worker of a DataLoader would give every row of this Loader, from the same start in "
            "each epoch. Loop over the Loader itself, which reads ahead on a thread, or use "
            "tokpack.stream."
        )


def _padding_row(row: Row) -> Row:
    """A row of the same shape with no loss, for a rank that must take a step and has no row left."""
    ids = np.zeros_like(row["input_ids"])
    return row | {"input_ids": ids, "labels": np.full(len(ids), IGNORED)}
