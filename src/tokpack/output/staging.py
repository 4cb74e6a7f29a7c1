"""The hidden folder where a build collects finished units, and the move that publishes them.

    .tokpack/<job>/train-00007          a unit's rows
    .tokpack/<job>/train-00007.pieces   its manifest
    .tokpack/<job>/train-00007.json     its receipt, written next: the unit is finished
    .tokpack/<job>/joined/              files of tokens, as formats/joining.py tells
    .tokpack/<job>/whole/               the card, the tokenizer and the provenance
    .tokpack/moving/                    an empty file named for each path that is being replaced
    .tokpack/moving.json                the files under those paths that are tokpack's
    .tokpack/moves.json                 where the units and the joined files go

Nothing appears under its final name before all is there, because `datasets` opens half a `data/`
silently. No staged byte is trusted after a stop: a rerun rolls back what was half published, keeps
the units that still have their hash, and writes the rest again.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from hashlib import file_digest
from itertools import filterfalse
from pathlib import Path
from typing import Any

import xxhash

from tokpack.core.errors import TokpackError, first_line, listing, log
from tokpack.core.hashing import digest
from tokpack.engines.unit import Unit
from tokpack.formats.joining import JOINED, take_apart
from tokpack.formats.manifest import MANIFEST, MIGRATED_FOLDER
from tokpack.formats.provenance import PROVENANCE, listed_files, read_provenance
from tokpack.identity.fingerprint import Identity
from tokpack.output.card import CARD
from tokpack.recipes.files import RECIPE_FILE
from tokpack.storage.folder import Folder

STAGING = ".tokpack"
_MOVING = f"{STAGING}/moving"
_MOVING_FILES = f"{STAGING}/moving.json"
_PIECES = ".pieces"
_MOVES = f"{STAGING}/moves.json"
# All that any release keeps there, with the drafts of its files.
_STAGED = re.compile(rf"{STAGING}/(([0-9a-f]{{8,}}|moving)/.+|\.?(moves|moving|replaced)\.json.*)")

Receipt = dict[str, Any]


@dataclass(frozen=True)
class Staging:
    folder: Folder
    identity: Identity

    @property
    def root(self) -> str:
        return f"{STAGING}/{self.identity.job}"

    def path(self, unit: Unit) -> str:
        return f"{self.root}/{unit.split}-{unit.index:05d}"

    def manifest(self, unit: Unit) -> str:
        return self.path(unit) + _PIECES

    def waiting(self, name: str) -> str:
        return f"{self.root}/whole/{name}"

    def mark_done(self, unit: Unit, receipt: Receipt) -> None:
        self.folder.write_json(f"{self.path(unit)}.json", [self._seal(unit, receipt), receipt])

    def receipts(self, units: list[Unit]) -> dict[Unit, Receipt]:
        """The receipts of the units that this release finished, and that are still intact."""
        names = self.folder.sizes(self.root)
        begun = [unit for unit in units if self.path(unit) in names]
        with ThreadPoolExecutor(8) as pool:
            found = zip(begun, pool.map(self._checked_receipt, begun), strict=True)
            return {unit: receipt for unit, receipt in found if receipt}

    def _checked_receipt(self, unit: Unit) -> Receipt | None:
        try:
            seal, receipt = json.loads(self.folder.read(f"{self.path(unit)}.json"))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        if seal != self._seal(unit, receipt):
            return None
        files = self._files(unit, receipt).items()
        return receipt if all(self._xxh3(path) == own["xxh3"] for path, own in files) else None

    def _files(self, unit: Unit, receipt: Receipt) -> dict[str, Receipt]:
        manifest = {self.manifest(unit): receipt[MANIFEST]} if MANIFEST in receipt else {}
        return {self.path(unit): receipt} | manifest

    def _xxh3(self, path: str) -> str | None:
        with suppress(FileNotFoundError), self.folder.open(path) as file:
            return file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]
        return None

    def _seal(self, unit: Unit, receipt: Receipt) -> str:
        return digest([self.identity.key, unit.split, unit.index, receipt])

    def check_present(self, unit: Unit, receipt: Receipt) -> None:
        files = self._files(unit, receipt).items()
        if any(self.folder.sizes(path) != {path: own["bytes"]} for path, own in files):
            raise TokpackError(
                f"Unit {unit.index} of {unit.split} was built, but is not in {self.folder.label}. "
                "Every worker must see the same output folder, and only one build may finish it."
            )

    def other_builds(self) -> set[str]:
        """The staging folders of other recipes or inputs that hold a finished unit."""
        names = self.folder.sizes(STAGING)
        roots = {posixpath.dirname(name) for name in names if name.endswith(".json")}
        return {root for root in roots if root.count("/") == 1} - {self.root, _MOVING}

    def discard_if_idle(self) -> None:
        """After a failure, leave nothing behind unless there is work worth keeping."""
        if self.folder.is_local:
            for name in (self.root, STAGING):
                with suppress(OSError):
                    Path(self.folder.url, name).rmdir()

    def publish(self, units: Mapping[str, str]) -> None:
        """Replace the folder's dataset with what is waiting and with `units`, by their new names."""
        folder, prefix = self.folder, self.waiting("")
        moves = {name: name.removeprefix(prefix) for name in folder.sizes(prefix)} | dict(units)
        before = read_provenance(folder) if folder.exists(PROVENANCE) else None
        old = [*listed_files(before), *[RECIPE_FILE] * ("recipe_file" in before)] if before else []
        own = sorted({*old, *moves.values()})
        try:  # Only now is no rank writing.
            folder.abort_uploads([STAGING, *_tops(own)])
        except OSError as error:  # The credentials may allow no such listing.
            log.info("Unfinished uploads were not looked for: %s.", first_line(error))
        folder.write_json(_MOVING_FILES, [digest(own), own])
        for top in _tops(own) - {CARD, PROVENANCE}:
            folder.write(f"{_MOVING}/{top}", b"")
        for name in (PROVENANCE, MIGRATED_FOLDER, *_tops(old)):
            folder.remove(name)
        folder.write_json(_MOVES, units)
        if folder.is_local:
            # Gathered first, a folder such as data/ then appears in one step.
            for unit, name in units.items():
                folder.move(unit, prefix + name)
            moves = {prefix + top: top for top in _tops(moves.values())}
        # Once the card is there, `datasets` insists on the rows that it lists.
        for staged, name in sorted(moves.items(), key=lambda m: (m[1] != CARD, m[1] == PROVENANCE)):
            folder.move(staged, name)
        folder.remove(STAGING)

    def rollback(self) -> None:
        """Undo a joining or a publishing that was interrupted."""
        folder = self.folder
        refuse_foreign(folder, filterfalse(_STAGED.fullmatch, folder.sizes(STAGING)))
        if not folder.exists(PROVENANCE):
            sizes, tops = folder.sizes(), list(map(posixpath.basename, folder.sizes(_MOVING)))
            with suppress(FileNotFoundError, ValueError, TypeError):
                seal, own = json.loads(folder.read(_MOVING_FILES))
                if seal == digest(own):
                    others = sizes.keys() - set(own)
                    refuse_foreign(folder, (n for n in others if n.partition("/")[0] in tops))
            # This only saves work: a unit that is not found is built again.
            with suppress(FileNotFoundError, ValueError, AttributeError):
                for unit, name in json.loads(folder.read(_MOVES)).items():
                    for found in sizes.keys() & {name, self.waiting(name)}:
                        is_joined = posixpath.dirname(unit) == f"{self.root}/{JOINED}"
                        if is_joined or (
                            unit.startswith(self.root)
                            and unit.removesuffix(_PIECES) + ".json" in sizes
                        ):
                            folder.move(found, unit)
            for top in tops:
                folder.remove(top)
        for name in (_MOVES, _MOVING, _MOVING_FILES, self.waiting("")):
            folder.remove(name)
        take_apart(folder, self.root)


def refuse_foreign(folder: Folder, names: Iterable[str]) -> None:
    if foreign := sorted(name for name in names if posixpath.basename(name) != ".DS_Store"):
        raise TokpackError(
            f"{folder.label} holds files that tokpack did not write: {listing(foreign, 3)}. "
            "Move them, or choose an empty folder."
        )


def _tops(paths: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths}
