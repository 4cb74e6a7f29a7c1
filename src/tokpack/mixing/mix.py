"""The arrangement of a mix, a sample or a shuffle: steps that each take a value and give one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokpack.core.ledger import Ledger
from tokpack.documents.arrangement import Arrangement
from tokpack.engines.engine import Engine
from tokpack.mixing.cache.fill import fill
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.contaminated import find_matches, skip_contaminated
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.dedup import skip_duplicates
from tokpack.mixing.earlier_stages import skip_other_side
from tokpack.mixing.fetch import LocatedUnit, fetch_unit, locate
from tokpack.mixing.figures import Sizes
from tokpack.mixing.groups import all_groups, scan_groups
from tokpack.mixing.history import History
from tokpack.mixing.index import Index
from tokpack.mixing.lengths import skip_by_length
from tokpack.mixing.options import MixOptions
from tokpack.mixing.parts import MixPart
from tokpack.mixing.sampling import sample
from tokpack.mixing.seen import Seen
from tokpack.mixing.selection import Selection
from tokpack.mixing.splits import assign_splits
from tokpack.packing.packing import Packing


class EarlierStages(NamedTuple):
    read: Callable[[Index], History]
    group_columns: Sequence[str]  # Their values of `validation_by`.
    ledger: Ledger  # What the ledger of train is to say of them.


@dataclass(frozen=True)
class Mix:
    parts: list[MixPart]
    options: MixOptions
    packing: Packing
    cache: TokenCache
    unit_bytes: int
    evaluation: Evaluation | None
    earlier: EarlierStages | None

    def arrange(self, engine: Engine) -> Arrangement:
        index, units = self.located(engine)
        return Arrangement(units, functools.partial(fetch_unit, index, self.packing.has_labels))

    def located(self, engine: Engine) -> tuple[Index, dict[str, list[LocatedUnit]]]:
        index = Index(self.parts, fill(self.parts, self.cache, engine))
        selection, sizes, seen = self._select(index, engine)
        units = sample(selection, sizes, seen, self.options, self.packing, self.unit_bytes)
        del selection, sizes  # Locating needs the room.
        groups = all_groups(index, self.earlier.group_columns if self.earlier else (), engine)
        return index, locate(index, units, seen, groups, self.options.origins)

    def fill_cache(self, engine: Engine) -> None:
        """Put into the token cache all that planning needs, or one rank's share of it."""
        alone = engine.without_rank()
        entries = fill(self.parts, self.cache, alone, engine.share)
        if self.evaluation:
            find_matches(entries, self.evaluation, alone)
        for column in self.earlier.group_columns if self.earlier else ():
            scan_groups(entries, column, alone)

    def _select(self, index: Index, engine: Engine) -> tuple[Selection, Sizes, Seen | None]:
        """Give each document its split. It is skipped for the first reason that it meets here."""
        selection = skip_by_length(assign_splits(index))
        if history := self.earlier and self.earlier.read(index):
            selection = skip_other_side(history.keep_groups(selection, engine), history.sides)
        if self.options.dedup:
            selection = skip_duplicates(selection, self.options.is_stable)
        if self.evaluation:
            selection = skip_contaminated(selection, self.evaluation, engine)
        sizes = Sizes.of(index, self.packing)
        if not (self.earlier and history):
            return selection, sizes, None
        selection = history.skip_in_other_parts(selection)
        seen = history.seen(selection.is_used_in("train"), sizes.tokens)
        selection = selection.with_finding(
            "train", Ledger.total([self.earlier.ledger, seen.ledger])
        )
        return selection, sizes.with_items(seen, self.packing), seen
