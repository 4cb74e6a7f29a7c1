"""Join staged units into files of tokens, in little more room than those take, and undo that after a stop.

A unit's tokens are moved: once they are in a joined file, the unit's own file gives way to a small one.

    train-00007         tokens | lengths
    train-00007.rest    where its tokens went, as a line of JSON | lengths
    joined/train.bin    ... | tokens | ...

Units are moved while later ones are built, so most are gone before the system would write them to the
disk. An object store keeps nothing of a file that is not finished, so there the units stay.
"""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tokpack.core import limits
from tokpack.storage.folder import CountedFile, Folder

JOINED = "joined"
_REST = ".rest"
_CHUNK = 2 * limits.MIB


class Piece(NamedTuple):
    """Some of a staged unit's tokens, in bytes."""

    unit: str
    start: int
    size: int
    total: int  # The size of all the unit's tokens.


class Joiner:
    def __init__(self, folder: Folder, root: str) -> None:
        self.folder, self._root = folder, root
        self._locations: defaultdict[str, list[tuple[str, int, int]]] = defaultdict(list)

    def path(self, name: str) -> str:
        return f"{self._root}/{JOINED}/{name}"

    def join(self, name: str, header: bytes, pieces: Iterable[Piece]) -> CountedFile:
        """Write the file `name` from at least one piece. A unit's pieces come in order."""
        if not self.folder.is_local:
            with self.folder.create(self.path(name)) as file:
                file.write(header)
                file.write_all(chain.from_iterable(map(self._read, pieces)))
            return file
        path, pieces = Path(self.folder.url, self.path(name)), iter(pieces)
        path.parent.mkdir(exist_ok=True)
        first = next(pieces)
        # A file that cannot be cut may be the only unit, and a copy of it would double the room.
        if header or first.size < first.total:
            pieces = chain([first], pieces)
            path.write_bytes(header)
        else:
            self._leave_rest(first, name, 0)
            self.folder.move(first.unit, self.path(name))
            os.truncate(path, first.size)
        with path.open("r+b") as stored:
            file = CountedFile(stored, hashed=True)
            file.count_existing(chunks(stored, path.stat().st_size))
            for piece in pieces:
                start = stored.tell()
                file.write_all(self._read(piece))
                stored.flush()
                if self._leave_rest(piece, name, start):
                    self.folder.remove(piece.unit)
        return file

    @contextmanager
    def rest(self, unit: str, tokens_end: int) -> Iterator[BinaryIO]:
        """What a joined unit holds after its tokens."""
        with self.folder.open(unit + _REST if self.folder.is_local else unit) as file:
            file.seek(len(file.readline()) if self.folder.is_local else tokens_end)
            yield file

    def _read(self, piece: Piece) -> Iterator[bytes]:
        with self.folder.open(piece.unit) as staged:
            staged.seek(piece.start)
            yield from chunks(staged, piece.size)

    def _leave_rest(self, piece: Piece, name: str, start: int) -> bool:
        """Note where a piece went, and return whether it was its unit's last."""
        self._locations[piece.unit].append((name, start, piece.size))
        if piece.start + piece.size < piece.total:
            return False
        with self.folder.open(piece.unit) as staged, self.folder.create(piece.unit + _REST) as rest:
            rest.write(json.dumps(self._locations.pop(piece.unit)).encode() + b"\n")
            staged.seek(piece.total)
            shutil.copyfileobj(staged, rest)
        return True


def take_apart(folder: Folder, root: str) -> None:
    """Give the units their tokens back, last first, so that the joined files shrink meanwhile.

    This only saves work. A unit that does not come back with its hash is built again.
    """
    locations, staged = {}, folder.sizes(root)
    for rest in (name for name in staged if name.endswith(_REST)):
        with folder.open(rest) as file, suppress(ValueError, TypeError):
            listed = json.loads(file.readline())
            found = [(f"{root}/{JOINED}/{name}", int(a), int(n)) for name, a, n in listed]
            if found and all(path in staged and min(a, n) >= 0 for path, a, n in found):
                locations[rest] = found
    for rest in sorted(locations, key=locations.__getitem__, reverse=True):
        if (unit := rest.removesuffix(_REST)) not in staged:
            with suppress(FileNotFoundError):
                _restore(folder, unit, locations[rest])
        for path, start, _ in locations[rest]:
            if start < staged[path] and folder.exists(path):
                os.truncate(Path(folder.url, path), start)
        folder.remove(rest)
    for name in (f"{root}/{JOINED}", *(name for name in staged if name.endswith(_REST))):
        folder.remove(name)


def _restore(folder: Folder, unit: str, locations: list[tuple[str, int, int]]) -> None:
    (path, start, size), *_ = locations
    with folder.open(unit + _REST) as rest:
        rest.readline()
        if start == 0:  # It became that file.
            with Path(folder.url, path).open("r+b") as joined:
                joined.truncate(joined.seek(min(size, joined.seek(0, os.SEEK_END))))
                shutil.copyfileobj(rest, joined)
            folder.move(path, unit)
            return
        with folder.create(unit, hashed=False) as file:
            for path, start, size in locations:
                with folder.open(path) as joined:
                    joined.seek(start)
                    file.write_all(chunks(joined, size))
            shutil.copyfileobj(rest, file)


def chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The next `size` bytes of a file, or as many as it has, a few megabytes at a time."""
    while size > 0 and (data := file.read(min(_CHUNK, size))):
        size -= len(data)
        yield data
