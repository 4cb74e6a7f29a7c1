"""The arrangement of a mix, a sample or a shuffle: steps that each take a value and give one."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokpack.documents.arrangement import Arrangement
from tokpack.engines.engine import Engine
from tokpack.mixing.cache.fill import fill
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.contaminated import find_matches, skip_contaminated
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.decontamination.token_rule import TokenRuns, find_quotes, skip_by_token_rule
from tokpack.mixing.dedup import skip_duplicates
from tokpack.mixing.earlier_stages import skip_across_stages
from tokpack.mixing.fetch import LocatedUnit, fetch_unit, locate
from tokpack.mixing.figures import Sizes
from tokpack.mixing.history import Drawn, History
from tokpack.mixing.index import Index
from tokpack.mixing.lengths import skip_by_length
from tokpack.mixing.options import MixOptions
from tokpack.mixing.parts import MixPart
from tokpack.mixing.sampling import SampledUnit, sample
from tokpack.mixing.selection import Selection
from tokpack.mixing.splits import assign_splits
from tokpack.packing.packing import Packing


@dataclass(frozen=True)
class Mix:
    parts: list[MixPart]
    options: MixOptions
    packing: Packing
    cache: TokenCache
    unit_bytes: int
    evaluation: Evaluation | TokenRuns | None
    history: History | None

    def arrange(self, engine: Engine) -> Arrangement:
        index, units = self.located(engine)
        return Arrangement(units, functools.partial(fetch_unit, index, self.packing.has_labels))

    def located(self, engine: Engine) -> tuple[Index, dict[str, list[LocatedUnit]]]:
        index, units = self._draw(engine)
        return index, locate(index, units, self.options.origins)

    def fill_cache(self, engine: Engine) -> None:
        """Put into the token cache all that planning needs, or one rank's share of it."""
        alone = dataclasses.replace(engine, rank=None, world_size=None)
        entries = fill(self.parts, self.cache, alone, engine.share)
        if isinstance(self.evaluation, Evaluation):
            find_matches(entries, self.evaluation, alone)
        elif self.evaluation:
            find_quotes(entries, self.evaluation, alone)

    def _draw(self, engine: Engine) -> tuple[Index, dict[str, list[SampledUnit]]]:
        index = Index(self.parts, fill(self.parts, self.cache, engine))
        selection = self._select(index, engine)
        return index, sample(selection, self.options, self.history, self.packing, self.unit_bytes)

    def _select(self, index: Index, engine: Engine) -> Selection:
        """Give each document its split. It is skipped for the first reason that it meets here."""
        selection = skip_by_length(assign_splits(index))
        if self.history:
            selection = skip_across_stages(selection, self.history, self.evaluation)
        if self.options.dedup:
            selection = skip_duplicates(selection, self.options.is_stable)
        if isinstance(self.evaluation, Evaluation):
            selection = skip_contaminated(selection, self.evaluation, engine)
        elif self.evaluation:
            selection = skip_by_token_rule(selection, self.evaluation, engine)
        return selection

    def drawn(self, engine: Engine) -> tuple[Drawn, dict[str, dict[str, Any]]]:
        """What the mix puts into rows, for later stages, and the figures that its ledgers must show."""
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
