"""A mix's plan in the token cache, so that the ranks of a build make it once.

The first rank to come makes it while the others wait. Its body holds each unit's documents, and only
the worker that builds a unit reads them. A build without ranks uses a stored plan, and stores none.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import xxhash

from tokpack.core.errors import TokpackError, log, warn
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.documents.arrangement import Arrangement, Runs
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.entries import Entry, Summary
from tokpack.mixing.cache.fill import entry_units
from tokpack.mixing.cache.store import TokenCache, write_tail
from tokpack.mixing.fetch import LocatedUnit, fetch, fetch_unit
from tokpack.mixing.index import Index
from tokpack.mixing.mix import Mix
from tokpack.mixing.parts import MixPart


@dataclass(frozen=True)
class StoredUnit(Unit):
    start: int
    size: int
    check: int
    # The ledger that a split's first unit carries.
    receipt: dict[str, Any] | None = field(compare=False)


@dataclass(frozen=True)
class SharedMix:
    mix: Callable[[], Mix]  # Making it reads the evaluation data.
    key: str
    parts: list[MixPart]
    has_labels: bool
    cache: TokenCache

    @property
    def name(self) -> str:
        return f"{self.key}.plan"

    def arrange(self, engine: Engine) -> Arrangement:
        if stored := self._stored():
            return stored
        if engine.rank is None:
            return self.mix().arrange(engine)
        with self.cache.locking(self.name, lambda: log.info("Another rank is planning the mix.")):
            return self._stored() or self._made(engine)

    def _made(self, engine: Engine) -> Arrangement:
        index, units = self.mix().located(engine)
        # The key does not show what a script reads by itself, as the entries' names do.
        inputs = digest([entry.unit.name for entry in index.entries])
        try:
            self.cache.store(self.name, functools.partial(_write, index, units, inputs))
        except TokpackError as error:
            warn(f"Each rank plans the mix itself. {error}")
        self.cache.remove_partial_files([self.name])
        return self._stored() or Arrangement(
            units, functools.partial(fetch_unit, index, self.has_labels)
        )

    def _stored(self) -> Arrangement | None:
        if not (file := self.cache.open(self.name)):
            return None
        wanted = entry_units(self.parts)
        names = [unit.name for unit in wanted]
        if file.metadata["inputs"] != digest(names) or not all(map(self.cache.has, names)):
            return None
        self.cache.mark_used([self.name, *names])
        entries = [
            Entry(self.cache, self.parts[unit.part], unit, Summary(*summary))
            for unit, summary in zip(wanted, file.metadata["entries"], strict=True)
        ]
        units = {
            split: [StoredUnit(**unit) for unit in own]
            for split, own in file.metadata["units"].items()
        }
        kinds = {s: np.dtype(list(map(tuple, k))) for s, k in file.metadata["columns"].items()}
        log.info("Found the plan of the mix in the token cache.")
        index = Index(self.parts, entries)
        read = functools.partial(_read, self.cache, index, self.name, kinds, self.has_labels)
        return Arrangement(units, read)


def _write(index: Index, units: dict[str, list[LocatedUnit]], inputs: str, file: BinaryIO) -> None:
    listed, columns = {split: list[dict[str, Any]]() for split in units}, {}
    for unit in (unit for own in units.values() for unit in own):
        kinds = columns[unit.split] = [(n, some.dtype.str) for n, some in unit.documents.items()]
        data = np.rec.fromarrays(list(unit.documents.values()), kinds).tobytes()
        listed[unit.split].append(
            {name: getattr(unit, name) for name in ("split", "index", "weight", "has_repeats")}
            | {"start": file.tell(), "size": len(data), "check": xxhash.xxh3_64_intdigest(data)}
            | {"receipt": None if unit.index else unit.ledger.as_receipt()}
        )
        file.write(data)
    metadata = {
        "source": "(the plans of ranks)",
        "inputs": inputs,
        "units": listed,
        "columns": columns,
    }
    write_tail(file, {}, metadata | {"entries": [entry.summary for entry in index.entries]})


def _read(
    cache: TokenCache,
    index: Index,
    name: str,
    kinds: dict[str, np.dtype],
    has_labels: bool,
    unit: StoredUnit,
    ledger: Ledger,
) -> Runs:
    (data,) = cache.read([name], *np.array([[0], [unit.start], [unit.size]]))
    if xxhash.xxh3_64_intdigest(data) != unit.check:
        cache.remove(name)
        raise TokpackError(
            f"The plan of the mix in {cache.folder} is gone or damaged. Run the same command again: "
            "finished units are kept."
        )
    if unit.receipt:
        ledger.add(Ledger.from_receipt(unit.receipt))
    rows = np.frombuffer(data, kinds[unit.split])
    return [fetch(index, has_labels, {name: rows[name] for name in rows.dtype.names or ()}, ledger)]
