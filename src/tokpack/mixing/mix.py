"""The arrangement of a mix, a sample or a shuffle: steps that each take a value and give one."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokpack.documents.arrangement import Arrangement, Plan
from tokpack.engines.engine import Engine
from tokpack.mixing.cache.fill import fill
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.contaminated import find_matches, skip_contaminated
from tokpack.mixing.decontamination.token_rule import find_quotes, skip_by_token_rule
from tokpack.mixing.dedup import skip_duplicates
from tokpack.mixing.earlier_stages import skip_across_stages
from tokpack.mixing.fetch import LocatedUnit, fetch_unit, locate
from tokpack.mixing.figures import Sizes
from tokpack.mixing.history import Drawn
from tokpack.mixing.index import Index
from tokpack.mixing.lengths import skip_by_length
from tokpack.mixing.options import MixOptions
from tokpack.mixing.parts import MixPart
from tokpack.mixing.sampling import SampledUnit, sample
from tokpack.mixing.selection import Selection
from tokpack.mixing.splits import assign_splits
from tokpack.packing.packing import Packing

# In this order. A document is skipped for the first reason that it meets.
_SKIPS = (
    skip_by_length,
    skip_across_stages,
    skip_duplicates,
    skip_contaminated,
    skip_by_token_rule,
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
        index, units = self.located(engine)
        return Plan(units, functools.partial(fetch_unit, index, self.packing.has_labels))

    def located(self, engine: Engine) -> tuple[Index, dict[str, list[LocatedUnit]]]:
        index, units = self._draw(engine)
        return index, locate(index, units, self.options.origins)

    def _draw(self, engine: Engine) -> tuple[Index, dict[str, list[SampledUnit]]]:
        entries = fill(self.parts, self.cache, engine)
        index = Index(self.parts, entries)
        selection = select(index, self.options, engine)
        return index, sample(selection, self.options, self.packing, self.unit_bytes)

    def history(self, engine: Engine) -> tuple[Drawn, dict[str, dict[str, Any]]]:
        """What it puts into rows, for later stages, and the figures that its ledgers must show."""
        index, plan = self._draw(engine)
        trained, held_out = np.zeros((2, len(index)), np.uint32)
        text_tokens, ledgers = index.column("length") - index.column("added"), {}
        for split, units in plan.items():
            for unit in units:
                np.add.at(trained if split == "train" else held_out, unit.documents, np.uint32(1))
            stored = units[0].ledger.as_dict()
            ledgers[split] = {name: stored[name] for name in ("documents", "skipped_by_reason")}
            tokens = sum(int(text_tokens[u.documents].sum(dtype=np.int64)) for u in units)
            ledgers[split]["text_tokens"] = tokens
        is_kept = Sizes.of(index, self.packing).tokens > 0
        counts = (
            (n * is_kept).astype(np.min_scalar_type(n.max(initial=0))) for n in (trained, held_out)
        )
        return Drawn(index, *counts), ledgers


def prepare(parts: list[MixPart], options: MixOptions, cache: TokenCache, engine: Engine) -> None:
    """Put into the cache all that a plan needs, or one rank's share of it."""
    alone = dataclasses.replace(engine, rank=None, world_size=None)
    entries = fill(parts, cache, alone, engine.share)
    find_matches(entries, options, alone)
    find_quotes(entries, options, alone)


def select(index: Index, options: MixOptions, engine: Engine) -> Selection:
    selection = assign_splits(index)
    for skip in _SKIPS:
        selection = skip(selection, options, engine)
    return selection
