"""Arrangements say which documents each unit has, and in what order."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.core.options import Options, option
from tokpack.documents.part import Part
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.fill import TokenCache
from tokpack.packing.documents import Documents, in_windows
from tokpack.packing.packing import Packing
from tokpack.sources.inputs import Inputs
from tokpack.sources.plan import plan_units


class Arrangement(Options, ABC):
    """Its `cache` holds the corpora, and is filled only if the arrangement draws from it."""

    @abstractmethod
    def plan(self, cache: TokenCache, packing: Packing) -> dict[str, list[Unit]]: ...

    @abstractmethod
    def runs(self, cache: TokenCache, unit: Unit, ledger: Ledger) -> Iterable[Iterator[Documents]]:
        """The unit's documents, in runs that are each packed on their own."""

    def parts(self, whole: Part) -> list[Part]:
        return [whole]

    def cache(self, corpora: list[Part], made_by: Any) -> TokenCache:
        return TokenCache(corpora, made_by, is_allowed=False)

    def splits(self, parts: list[Part]) -> list[str]:
        """Those that `plan` will have."""
        names = [name for part in parts for name in part.input.inputs.splits]
        held_out = any(part.input.validation_docs for part in parts)
        return list(dict.fromkeys([*names, *(["validation"] if held_out else [])]))

    def warn_of_idle(self, keywords: Mapping[str, Any]) -> None:
        """Of those that were given, and that change nothing."""

    def record(self, parts: list[Part]) -> dict[str, Any]:
        """Its entries in the provenance's recipe that are no plain options."""
        return {}

    @property
    def other_inputs(self) -> Inputs:
        """Files that it reads beside the corpora."""
        return Inputs({})

    @property
    def added_columns(self) -> list[pa.Field]:
        return []


class Windows(Arrangement):
    """The input's order in windows, which restart at each shard of the reference's processes."""

    map_shards: int = option(
        1, "The process count of the reference run to reproduce.", minimum=1, maximum=2**16
    )
    window_docs: int = option(1000, "Documents joined before cutting.", minimum=1, maximum=2**40)

    def plan(self, cache: TokenCache, packing: Packing) -> dict[str, list[Unit]]:
        (corpus,) = cache.corpora
        return plan_units(corpus.input, corpus.columns, self._edges)

    def runs(self, cache: TokenCache, unit: Unit, ledger: Ledger) -> Iterable[Iterator[Documents]]:
        return in_windows(cache.corpora[0].documents(unit, ledger), unit.windows)

    def _edges(self, documents: int) -> np.ndarray:
        size, longer = divmod(documents, self.map_shards)
        shards = [size * shard + min(shard, longer) for shard in range(self.map_shards + 1)]
        starts = [np.arange(start, stop, self.window_docs) for start, stop in pairwise(shards)]
        return np.concatenate([*starts, [documents]])
