"""Progress over units, on standard error: a bar in a terminal, and elsewhere a line now and then."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from time import monotonic

from tokpack.core.errors import counted, printable
from tokpack.engines.local import Result
from tokpack.engines.unit import AnyUnit, Unit
from tokpack.storage.retries import current_wait, drawing_waits

_SECONDS_BETWEEN_LINES = 30


class _Meter:
    def __init__(self, title: str, units: Sequence[Unit]) -> None:
        self.title, self.total = printable(title), sum(map(_weight, units))
        self.done = self._tokens = 0
        self._start = self._latest = monotonic()

    def add(self, unit: Unit, tokens: int) -> None:
        self.done, self._tokens = self.done + _weight(unit), self._tokens + tokens
        self._latest = monotonic()

    def figures(self) -> str:
        """The percentage with the rate and the time left, or with a worker's wait for the Hub."""
        share, taken = f"{100 * self.done // self.total}%", self._latest - self._start
        if self.done < self.total and (waiting := current_wait()):
            return f"{share}, {waiting}"
        if not self.done:
            return f"{share}, {_clock(monotonic() - self._start)} so far"
        rate = f"{_rounded(self._tokens / max(taken, 1e-3))} tokens/s"
        if self.done == self.total:
            return f"{share}, {rate}, {counted(self._tokens, 'token')} in {_clock(taken)}"
        left = self._start + taken * self.total / self.done - monotonic()
        return f"{share}, {rate}, {_clock(max(left, 1))} left"


def with_progress(
    finished: Iterable[tuple[AnyUnit, Result]],
    units: Sequence[Unit],
    title: str,
    tokens: Callable[[AnyUnit, Result], int],
) -> Generator[tuple[AnyUnit, Result], None, None]:
    """Yield the finished units and show progress. `tokens` counts the tokens of one unit."""
    if not units or _is_turned_off():
        yield from finished
        return
    meter, shown_at = _Meter(title, units), monotonic()
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    with _bar(meter) if is_terminal else nullcontext():
        for unit, result in finished:
            meter.add(unit, tokens(unit, result))
            is_due = meter.done == meter.total or monotonic() - shown_at >= _SECONDS_BETWEEN_LINES
            if is_due and not is_terminal:
                shown_at = monotonic()
                print(f"{meter.title}: {meter.figures()}", file=sys.stderr, flush=True)
            yield unit, result


@contextmanager
def _bar(meter: _Meter) -> Iterator[None]:
    """A thread redraws the bar, so workers must be forked before this is entered."""
    from rich.console import Console  # A build that writes to a log does not import rich.
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    def line() -> Table:
        grid = Table.grid(*(Column(no_wrap=True) for _ in range(3)), padding=(0, 1))
        figures = Text(meter.figures(), "yellow" if current_wait() else "")
        grid.add_row(Text(meter.title), ProgressBar(meter.total, meter.done, width=16), figures)
        return grid

    # A user's own writes to standard error pass through this console too.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    live = Live(console=console, get_renderable=line, redirect_stdout=False)
    with live, drawing_waits(console.is_interactive):
        yield


def _weight(unit: Unit) -> int:
    return max(unit.weight, 1)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _rounded(count: float) -> str:
    for letter, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:,.1f}{letter}"
    return f"{count:.0f}"


def _is_turned_off() -> bool:
    """Whether the progress bars of `datasets` are disabled, found without importing it."""
    if datasets := sys.modules.get("datasets"):
        return datasets.utils.are_progress_bars_disabled()
    setting = os.environ.get("HF_DATASETS_DISABLE_PROGRESS_BARS", "")
    return setting.upper() in ("1", "ON", "YES", "TRUE")
