"""An arrangement says which documents each unit has, and in what order. These two follow the input."""

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.core.options import Options, option
from tokpack.documents.part import Part
from tokpack.packing.documents import Documents, in_windows
from tokpack.sources.reading import InputUnit
from tokpack.sources.units import plan_units

# A unit's documents, in runs of batches. Each run is packed on its own.
Runs = Iterable[Iterator[Documents]]


class Arrangement(NamedTuple):
    units: dict[str, list[Any]]  # The units of each split.
    read: Callable[[Any, Ledger], Runs]  # Reads one unit, and needs none of the others.
    # Hashes all the input that decides a unit's rows, where that costs little.
    checksum: Callable[[Any], str | None] | None = None


class WindowOptions(Options):
    map_shards: int = option(
        1, "The process count of the reference run to reproduce.", minimum=1, maximum=2**16
    )
    window_docs: int = option(1000, "Documents joined before cutting.", minimum=1, maximum=2**40)


def arrange_in_order(part: Part, origins: bool, with_keys: bool) -> Arrangement:
    units = plan_units(part.input, part.columns, with_firsts=origins)
    _load_backend(part, units)
    read = functools.partial(_read_in_order, part, origins, with_keys)
    return Arrangement(units, read, part.checksum)


def arrange_in_windows(part: Part, options: WindowOptions) -> Arrangement:
    """Cut the input into windows, which restart at each shard of the reference's processes."""
    units = plan_units(part.input, part.columns, functools.partial(_window_edges, options))
    _load_backend(part, units)
    return Arrangement(units, functools.partial(_read_windows, part), part.checksum)


def _load_backend(part: Part, units: dict[str, list[InputUnit]]) -> None:
    """Load the tokenizer's backend once, before any worker is forked.

    A thread must not do this while the units are planned. A backend reads the environment without the
    GIL, and can crash if a download by `datasets` rewrites it meanwhile.
    """
    part.encoding.loaded_tokenizer.load_backend()
    part.encoding.loaded_tokenizer.suggest_extra(list(chain(*units.values())))


def _read_in_order(
    part: Part, origins: bool, with_keys: bool, unit: InputUnit, ledger: Ledger
) -> Runs:
    return [part.documents(unit, ledger, origins, with_keys)]


def _read_windows(part: Part, unit: InputUnit, ledger: Ledger) -> Runs:
    return in_windows(part.documents(unit, ledger), unit.windows)


def _window_edges(options: WindowOptions, documents: int) -> np.ndarray:
    count, step = options.map_shards, options.window_docs
    size, longer = divmod(documents, count)
    shards = [size * shard + min(shard, longer) for shard in range(count + 1)]
    starts = [np.arange(start, stop, step) for start, stop in pairwise(shards)]
    return np.concatenate([*starts, [documents]])
