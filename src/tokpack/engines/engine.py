"""How work is run: on how many processes, of which machines. None of this changes a row."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Literal

from tokpack.core.errors import OptionSyntax, TokpackError, current_syntax, named, using_syntax
from tokpack.core.options import Options, option
from tokpack.engines.local import Result, available_cores, run_locally
from tokpack.engines.progress import with_progress
from tokpack.engines.ray import run_on_ray
from tokpack.engines.unit import AnyUnit


class Engine(Options):
    workers: int | None = option(None, "Processes to use. Default: all cores.", minimum=1)
    engine: Literal["local", "ray"] = option("local", "Run on this machine, or on a Ray cluster.")
    rank: int | None = option(None, "Build only this rank's share of the units.", minimum=0)
    world_size: int | None = option(None, "The number of ranks.", minimum=1)

    def check(self) -> None:
        is_in_range = (self.rank or 0) < (self.world_size or 1)
        if (self.rank is None) != (self.world_size is None) or not is_in_range:
            raise TokpackError(
                f"Give both {named('rank')} and {named('world_size')}, with a rank from 0 to one "
                "below the world size."
            )

    @property
    def share(self) -> slice:
        """The slice of a list of units that this rank builds."""
        return slice(self.rank, None, self.world_size)

    def without_rank(self) -> "Engine":
        return dataclasses.replace(self, rank=None, world_size=None)

    @contextmanager
    def run(
        self,
        work: Callable[[AnyUnit], Result],
        units: Sequence[AnyUnit],
        title: str,
        tokens: Callable[[AnyUnit, Result], int],
    ) -> Iterator[Iterator[tuple[AnyUnit, Result]]]:
        """Yield each unit with its result as it finishes. `tokens` counts them for the progress."""
        work = functools.partial(_with_syntax, current_syntax(), work)
        running = (
            run_on_ray(work, units, self.workers)
            if self.engine == "ray" and units
            else run_locally(work, units, self.workers or available_cores())
        )
        with running as finished, closing(with_progress(finished, units, title, tokens)) as shown:
            yield shown


def _with_syntax(syntax: OptionSyntax, work: Callable[[AnyUnit], Result], unit: AnyUnit) -> Result:
    """Run `work` with the parent's option syntax, which only a forked worker inherits."""
    with using_syntax(syntax):
        return work(unit)
