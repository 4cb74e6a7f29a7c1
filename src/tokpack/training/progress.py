"""Where a `Loader` is in its run, and what its next `for` loop gives.

    positions   0 . . . . . . . 8 . . . . . . . 16      in the run's one order of rows
    loops       |---- first ----|---- second ---|       each is `epochs` times the split

On `train`, a loop goes on where the last one stopped, or has the next epochs if that gave all its steps.
On another split, each loop starts again. A saved state tells a loop's last batch from its end, as
torchdata's do: the first resumes with an empty loop, and the second with the next.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokpack.core.errors import TokpackError
from tokpack.core.options import number


@dataclass
class Progress:
    loop_rows: int
    step_rows: int
    start_row: int
    drop_last: bool
    is_train: bool

    def __post_init__(self) -> None:
        # The positions of the current loop, from where it began or a state was loaded.
        self.loop = range(self.start_row, self.loop_rows)
        self._consumed = self.start_row  # The position after the last batch that was handed over.
        self._ended_at: int | None = None  # Between two loops, the position of their boundary.
        # The ranges of positions that `drop_last` passed over.
        self._left_out: list[list[int]] = []
        self._trainer_counts_steps = False
        self._loaded_step_rows = self.step_rows  # The size of the steps that a trainer counted.

    def steps_in(self, rows: int) -> int:
        steps, leftover = divmod(rows, self.step_rows)
        return steps + bool(leftover and not self.drop_last)

    @property
    def whole_loop_steps(self) -> int:
        is_first = self.loop.stop == self.loop_rows
        return self.steps_in(self.loop_rows - self.start_row * is_first)

    @property
    def position(self) -> int:
        return max(self._consumed, self.loop.start)

    def begin_loop(self) -> None:
        has_given_all = self._consumed > self.loop.start and not self._steps_left
        if not self.is_train:
            self._consumed, self._ended_at = self.loop.start, None
        elif has_given_all or self._ended_at == self.loop.stop:
            self._go_to_loop(self.loop.stop)

    def take_step(self, loop: range, position: int) -> int:
        """Record a step that starts at `position`, and return the position after it."""
        if self.is_train and 0 < self._consumed < position:
            self._left_out.append([self._consumed, position])
        self.loop, self._ended_at = loop, None
        self._consumed = min(position + self.step_rows, loop.stop)
        return self._consumed

    def end_loop(self, loop: range, position: int) -> None:
        """Record the end of `loop`, which is passed in because another may have run inside it."""
        self.loop, self._consumed, self._ended_at = loop, position, loop.stop
        if not self.is_train:
            self.loop = range(self.start_row, self.loop_rows)

    def set_epoch(self, index: int) -> None:
        """Go to the loop that a trainer names, but never skip the rest of one that has begun."""
        if self.is_train and (start := index * self.loop_rows) >= self.loop.stop:
            if not self._steps_left:
                self._go_to_loop(self.loop.stop)
            elif not self._consumed:
                self._go_to_loop(start)

    def set_lightning_epoch(self, index: int) -> None:
        """`set_epoch` for Lightning, which ends a resumed epoch when its own count of steps is full."""
        if self.is_train and self._loaded_step_rows < self.step_rows and self._steps_left:
            raise TokpackError(
                f"This checkpoint has steps of {self._loaded_step_rows:,} rows, and the Loader's have "
                f"{self.step_rows:,}. Lightning counts an epoch in steps, so it would leave rows out. "
                f"Keep batch_size times world_size at {self._loaded_step_rows:,}, or resume from the "
                "end of an epoch."
            )
        self._trainer_counts_steps, self._loaded_step_rows = True, self.step_rows
        self.set_epoch(index)

    def state(self) -> dict[str, Any]:
        ended = {} if self._ended_at is None else {"loop_ended_at": self._ended_at}
        counted = {"step_rows": self.step_rows} if self._trainer_counts_steps else {}
        left_out = {"left_out": list(self._left_out)} if self._left_out else {}
        return {"rows_consumed": self._consumed, **ended, **counted, **left_out}

    def load(self, consumed: int, state: Mapping[str, Any]) -> None:
        ended_at = number("loop_ended_at", state.get("loop_ended_at", 0), int, 0)
        self._loaded_step_rows = number("step_rows", state.get("step_rows", self.step_rows))
        self._left_out = list(state.get("left_out", []))
        loops = max(1, -(-consumed // self.loop_rows))
        self.loop = range(consumed, loops * self.loop_rows)
        self._consumed, self._ended_at = consumed, None
        # With more `epochs` than the state was saved with, its loop is not over.
        if ended_at and ended_at % self.loop_rows == 0:
            self.end_loop(self.loop, consumed)
            if self.is_train:
                self._go_to_loop(ended_at)

    @property
    def _steps_left(self) -> int:
        return self.steps_in(self.loop.stop - self.position)

    def _go_to_loop(self, start: int) -> None:
        self.loop, self._ended_at = range(start, start + self.loop_rows), start
