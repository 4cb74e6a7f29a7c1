"""The hidden folder where a build collects finished units, and the move that publishes them.

    .tokpack/<key>/train-00007          a unit's rows
    .tokpack/<key>/train-00007.json     its receipt, written next: the unit is finished
    .tokpack/<key>/whole/               joined files, the card, the tokenizer and the provenance
    .tokpack/<key>/moves.json           from here on, any rerun completes the publishing

The key covers the recipe and the inputs' versions, so units of two builds never meet. Nothing
appears under its final name before all is there, because `datasets` opens half a `data/` silently.
"""

import json
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokpack._errors import TokpackError
from tokpack.output.card import CARD
from tokpack.output.folder import DRAFT_SUFFIX, Folder
from tokpack.output.provenance import PROVENANCE, listed_files, read_provenance
from tokpack.sources.unit import Unit

STAGING = ".tokpack"
_REPLACED = f"{STAGING}/replaced.json"
_MOVES = "moves.json"

Receipt = Mapping[str, Any]
Receipts = Mapping[Unit, Receipt]


@dataclass(frozen=True)
class Staging:
    folder: Folder
    key: str

    @property
    def root(self) -> str:
        return f"{STAGING}/{self.key}"

    def part(self, unit: Unit) -> str:
        return f"{self.root}/{unit.split}-{unit.index:05d}"

    def waiting(self, name: str) -> str:
        return f"{self.root}/whole/{name}"

    def sign_off(self, unit: Unit, receipt: Receipt) -> None:
        self.folder.write_json(f"{self.part(unit)}.json", receipt)

    def receipts(self, units: list[Unit]) -> Receipts:
        """The receipts of the units that are finished."""
        sizes, receipts = self.folder.sizes(self.root), {}
        for unit in units:
            # After a power cut, a file can have its name and lack its bytes.
            if sizes.get(f"{self.part(unit)}.json"):
                receipt = json.loads(self.folder.read(f"{self.part(unit)}.json"))
                if sizes.get(self.part(unit)) == receipt["bytes"]:
                    receipts[unit] = receipt
        return receipts

    def check_part(self, unit: Unit, receipt: Receipt, sizes: Mapping[str, int]) -> None:
        if sizes.get(self.part(unit)) != receipt["bytes"]:
            raise TokpackError(
                f"Unit {unit.index} of {unit.split} was built, but is not in {self.folder.label}. "
                "Every worker must see the same output folder, and only one build may finish it."
            )

    def remove_waiting_drafts(self) -> None:
        """A killed build leaves half a joined file, which can be as large as the dataset."""
        for name in self.folder.sizes(self.waiting("")):
            if name.endswith(DRAFT_SUFFIX):
                self.folder.remove(name)

    def other_builds(self) -> set[str]:
        """The staging folders of other recipes or inputs that hold a finished unit."""
        names = self.folder.sizes(STAGING)
        roots = {posixpath.dirname(name) for name in names if name.endswith(".json")}
        return {root for root in roots if root.count("/") == 1} - {self.root}

    def discard_if_idle(self, made_folder: bool = False) -> None:
        """After a failure, leave nothing behind unless there is work worth keeping."""
        if self.folder.is_local:
            for name in (self.root, STAGING, *([""] if made_folder else [])):
                with suppress(OSError):
                    Path(self.folder.url, name).rmdir()

    def publish(self, parts: Mapping[str, str]) -> None:
        """Replace the folder's dataset with what is waiting and with `parts`, by their new names."""
        if self.folder.exists(PROVENANCE):
            self.folder.move(PROVENANCE, _REPLACED)
        _remove_replaced(self.folder)
        self.folder.write_json(f"{self.root}/{_MOVES}", parts)
        self._move_into_place()

    def _move_into_place(self) -> None:
        folder, prefix = self.folder, self.waiting("")
        staged = folder.sizes(self.root)
        moves = {name: name.removeprefix(prefix) for name in staged if name.startswith(prefix)}
        parts = json.loads(folder.read(f"{self.root}/{_MOVES}"))
        moves |= {part: name for part, name in parts.items() if part in staged}
        moves = {old: new for old, new in moves.items() if not new.endswith(DRAFT_SUFFIX)}
        if folder.is_local:
            # Gathered first, a folder such as data/ then appears in one step.
            for old, new in moves.items():
                folder.move(old, prefix + new)
            tops = {new.partition("/")[0] for new in moves.values()}
            moves = {prefix + top: top for top in tops}
        # Once the card is there, `datasets` insists on the rows that it lists.
        for old, new in sorted(moves.items(), key=lambda m: (m[1] != CARD, m[1] == PROVENANCE)):
            folder.move(old, new)
        folder.remove(STAGING)


def finish_publishing(folder: Folder) -> None:
    """Complete a move into place that was interrupted."""
    _remove_replaced(folder)
    for name in folder.sizes(STAGING):
        if posixpath.basename(name) == _MOVES:
            Staging(folder, name.split("/")[1])._move_into_place()


def _remove_replaced(folder: Folder) -> None:
    if folder.exists(_REPLACED):
        paths = listed_files(read_provenance(folder, _REPLACED))
        for top in {path.partition("/")[0] for path in paths}:
            folder.remove(top)
        folder.remove(_REPLACED)
