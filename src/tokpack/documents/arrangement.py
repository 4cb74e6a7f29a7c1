"""An arrangement says which documents each unit has, and in what order. These two follow the input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.core.options import Options, option
from tokpack.documents.part import Part
from tokpack.engines.engine import Engine
from tokpack.packing.documents import Documents, in_windows
from tokpack.sources.plan import plan_units
from tokpack.sources.reading import InputUnit

# A unit's documents, in runs of batches. Each run is packed on its own.
Runs = Iterable[Iterator[Documents]]


class Plan(NamedTuple):
    units: dict[str, list[Any]]  # By split.
    read: Callable[[Any, Ledger], Runs]  # It takes one of those, and needs none of the others.
    # A hash of all the input that decides a unit's rows, where that costs little.
    checksum: Callable[[Any], str | None] | None = None


class Arrangement(ABC):
    IS_TOKENIZED_AHEAD: ClassVar[bool] = False  # Or else while each unit is read.

    @abstractmethod
    def plan(self, engine: Engine) -> Plan: ...


@dataclass(frozen=True)
class InputOrder(Arrangement):
    part: Part
    origins: bool

    def plan(self, engine: Engine) -> Plan:
        units = plan_units(self.part.input.inputs, self.part.columns, with_firsts=self.origins)
        return Plan(units, self._read, self.part.checksum)

    def _read(self, unit: InputUnit, ledger: Ledger) -> Runs:
        return [self.part.documents(unit, ledger, self.origins)]


class WindowOptions(Options):
    map_shards: int = option(
        1, "The process count of the reference run to reproduce.", minimum=1, maximum=2**16
    )
    window_docs: int = option(1000, "Documents joined before cutting.", minimum=1, maximum=2**40)


@dataclass(frozen=True)
class Windows(Arrangement):
    """The input's order in windows, which restart at each shard of the reference's processes."""

    part: Part
    options: WindowOptions

    def plan(self, engine: Engine) -> Plan:
        units = plan_units(self.part.input.inputs, self.part.columns, self._edges)
        return Plan(units, self._read, self.part.checksum)

    def _read(self, unit: InputUnit, ledger: Ledger) -> Runs:
        return in_windows(self.part.documents(unit, ledger), unit.windows)

    def _edges(self, documents: int) -> np.ndarray:
        count, step = self.options.map_shards, self.options.window_docs
        size, longer = divmod(documents, count)
        shards = [size * shard + min(shard, longer) for shard in range(count + 1)]
        starts = [np.arange(start, stop, step) for start, stop in pairwise(shards)]
        return np.concatenate([*starts, [documents]])
