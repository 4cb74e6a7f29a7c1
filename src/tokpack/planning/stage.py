"""An earlier stage of a run, and which of its rows the run took."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokpack.core.errors import TokpackError, option_context
from tokpack.core.hashing import digest
from tokpack.engines.engine import Engine
from tokpack.formats.built_folder import Built
from tokpack.formats.manifest import MANIFEST, Manifest, Manifests
from tokpack.planning.resolved import Resolved
from tokpack.storage.urls import shown

EARLIER_STAGES = "earlier_stages"  # The key of a provenance that lists those before its own stage.
Stop = Mapping[str, Any]  # The keys of a `Loader`'s state that say which rows it has given.
_POSITIONS_AT_A_TIME = 2**16


@dataclass(frozen=True, eq=False)
class Stage:
    label: str  # Its location as messages show it.
    name: str  # The last name of that location.
    # Its provenance. A pinned recipe file has all but the files and splits.
    record: Mapping[str, Any]
    origin: Built | Resolved
    find_manifests: Callable[[Engine], Manifests]  # It may have to plan the stage again.
    stop: Stop | None = None  # None if the run took each of its rows once.

    @property
    def fingerprint(self) -> str:
        return self.record["fingerprint"]

    @property
    def built(self) -> Built | None:
        return self.origin if isinstance(self.origin, Built) else None

    @property
    def checksum(self) -> str | None:
        """A hash of what a folder's rows hold. Only that of its manifests holds under any pyarrow."""
        if not self.built:
            return None
        shards = [shard for split in self.record["splits"] for shard in self.built.shards(split)]
        files = Manifests.of(self.built).files if MANIFEST in self.record else shards
        return digest([file["sha256"] for file in files])[:32]

    @property
    def earlier(self) -> list[Mapping[str, Any]]:
        """What it says of each stage before it. A folder with no manifests has only the fingerprints."""
        fingerprints = self.record["recipe"].get("after", [])
        return self.record.get(EARLIER_STAGES, [{"fingerprint": each} for each in fingerprints])

    @property
    def group_columns(self) -> list[str]:
        if MANIFEST in self.record:
            return self.record[MANIFEST]["groups"]
        whole = self.record["recipe"]
        parts = [whole | part["options"] for part in whole.get("mix", [])] or [whole]
        return [
            p["validation_by"]
            for p in parts
            if p.get("validation_fraction") and p.get("validation_by")
        ]

    def describe(self) -> dict[str, Any]:
        """As the provenance of a later stage lists it."""
        own = {"name": self.name, "fingerprint": self.fingerprint, "checksum": self.checksum}
        return own | {"stop": self.stop}

    def is_listed_as(self, listed: Mapping[str, Any]) -> bool:
        checksums = {self.checksum, listed.get("checksum")} - {None}
        return self.fingerprint == listed["fingerprint"] and len(checksums) < 2

    def manifests(self, engine: Engine) -> Manifests:
        with about_stage(self.label):
            return self.find_manifests(engine)

    def taken(self, manifests: Manifests) -> Iterator[tuple[Manifest, np.ndarray]]:
        """Each manifest, with how often the run took the row of each of its pieces."""
        times = _times_taken(self.built, self.stop) if self.built and self.stop else None
        with about_stage(self.label):
            for manifest in manifests:
                if times is None or manifest.split != "train":
                    yield manifest, np.ones(len(manifest.rows), np.uint32)
                else:
                    yield manifest, times[manifest.rows].astype(np.uint32)


def _times_taken(built: Built, stop: Stop) -> np.ndarray:
    """How often a `Loader` gave each row of train."""
    from tokpack.training.lanes import RunOrder  # These import the Hub's client.
    from tokpack.training.row_groups import RowGroups

    groups = RowGroups(built, "train")
    order, epochs = RunOrder(groups.edges, stop["seed"]), stop["rows_consumed"] // groups.rows
    times = np.full(groups.rows, epochs, np.min_scalar_type(epochs + 1))
    begun = (epochs * groups.rows, stop["rows_consumed"])
    for change, (start, end) in [
        (np.add, begun),
        *((np.subtract, r) for r in stop.get("left_out", [])),
    ]:
        for first in range(start, end, _POSITIONS_AT_A_TIME):
            positions = np.arange(first, min(first + _POSITIONS_AT_A_TIME, end))
            change.at(times, order.rows_at(positions), times.dtype.type(1))
    return times


@contextmanager
def about_stage(label: str) -> Iterator[None]:
    """Name an earlier stage in the errors that come from it."""
    with option_context("after"):
        try:
            yield
        except TokpackError as error:
            raise TokpackError(f"Cannot follow the stage {shown(label)}. {error}") from None
