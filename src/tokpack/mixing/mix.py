"""The arrangement of a mix, a sample or a shuffle: steps that each take a value and give one."""

import dataclasses
import functools
from dataclasses import dataclass

from tokpack.documents.arrangement import Arrangement, Plan
from tokpack.engines.engine import Engine
from tokpack.mixing.cache.fill import fill
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.contaminated import find_matches, skip_contaminated
from tokpack.mixing.dedup import skip_duplicates
from tokpack.mixing.fetch import fetch_unit
from tokpack.mixing.index import Index
from tokpack.mixing.options import MixOptions, MixPart
from tokpack.mixing.sampling import sample
from tokpack.mixing.selection import Selection
from tokpack.mixing.splits import assign_splits
from tokpack.packing.packing import Packing

# In this order. A document is skipped for the first reason that it meets.
_SKIPS = (
    skip_duplicates,
    skip_contaminated,
)


@dataclass(frozen=True)
class Mix(Arrangement):
    IS_TOKENIZED_AHEAD = True

    parts: list[MixPart]
    options: MixOptions
    packing: Packing
    cache: TokenCache
    unit_bytes: int

    def plan(self, engine: Engine) -> Plan:
        entries = fill(self.parts, self.cache, engine)
        index = Index(self.parts, entries)
        selection = select(index, self.options, engine)
        units = sample(selection, self.options, self.packing, self.unit_bytes)
        return Plan(units, functools.partial(fetch_unit, index, self.options.origins))


def prepare(parts: list[MixPart], options: MixOptions, cache: TokenCache, engine: Engine) -> None:
    """Put into the cache all that a plan needs, or one rank's share of it."""
    alone = dataclasses.replace(engine, rank=None, world_size=None)
    find_matches(fill(parts, cache, alone, engine.share), options, alone)


def select(index: Index, options: MixOptions, engine: Engine) -> Selection:
    selection = assign_splits(index, options)
    for skip in _SKIPS:
        selection = skip(selection, options, engine)
    return selection
