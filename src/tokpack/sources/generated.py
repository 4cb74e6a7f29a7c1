"""Records that a user's code makes: the examples of a builder script, or those of a stream.

Code tells no sizes, and its files have other sizes streamed than downloaded. So the examples of the
first shards are measured, up to one unit's worth, and every shard is taken to be like those.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from tokpack.core.errors import TokpackError, first_line, log
from tokpack.core.hashing import digest
from tokpack.identity.user_code import CodeHash, hash_code
from tokpack.sources.columns import Columns
from tokpack.sources.files import FileSource
from tokpack.sources.source import SEGMENTS_A_UNIT, Block, Segment, Source, in_blocks

# A look at the code's state hashes all that it holds, so it is taken for the first shards only.
_CHECKED_SHARDS = 16
_HEAD_EXAMPLES = 256
_OBJECT_BYTES = 4096  # What an image or the like is taken to weigh.


class _Sample(NamedTuple):
    examples: int
    size: int
    digest: str


class Generator(ABC):
    """The examples of one split, in shards that can be made apart."""

    def __init__(self, name: str, shards: int, unit_bytes: int) -> None:
        self.name = name  # As messages call the code.
        self.shards, self._unit_bytes = shards, unit_bytes
        self.changes_state = False
        self._head_hashes: dict[range, str] = {}

    @abstractmethod
    def examples(self, shards: range) -> Iterable[Any]:
        """The shards' records, or only their texts, ids or conversations."""

    @abstractmethod
    def state(self) -> CodeHash:
        """The hash of the code, and of all that it can read, as they are now."""

    def encoder(self, column: str) -> Callable[[Any], Any] | None:
        """What `datasets` would do to a value before it stored it."""
        return None

    def sized_examples(self, shards: range, label: str) -> Iterator[tuple[Any, int]]:
        """Each example with its size. Code whose examples depend on earlier calls is refused."""
        before = self.state() if shards.start < _CHECKED_SHARDS else None
        yield from chain(*self._head_and_rest(shards, label))
        self._check_state(before, shards, label)

    @functools.cached_property
    def shard_bytes(self) -> int:
        """A shard's likely size, or 0 if all examples fit a unit or cannot be made apart."""
        before, everything, label = self.state(), range(self.shards), "its first shards"
        together = self._sample(chain(*self._head_and_rest(everything, label)))
        self._check_state(before, everything, label)
        if together.size <= self._unit_bytes:
            return 0
        begun = []

        def one_by_one() -> Iterator[tuple[Any, int]]:
            for shard in everything:
                begun.append(shard)
                yield from chain(*self._head_and_rest(range(shard, shard + 1), label))

        # A list may be no list of shards, but a pair of files, or labels of which any gives the same.
        # Only errors that come every time may decide the units, so none of a network does.
        with suppress(LookupError, ValueError, TypeError, AssertionError):
            is_same = self._sample(one_by_one(), together.examples).digest == together.digest
            second, _ = self._head_and_rest(range(1, 2), label)
            repeats = second and self._head_hashes[range(1)] == self._head_hashes[range(1, 2)]
            if is_same and not repeats:
                return -(-together.size // len(begun))
        log.info("%s gives other examples shard by shard, so one worker reads them all.", self.name)
        return 0

    def _sample(self, examples: Iterator[tuple[Any, int]], count: int | None = None) -> _Sample:
        """Hash `count` examples, or else up to the one that fills a unit."""
        taken, total, so_far, batch = 0, 0, "", []
        for example, size in islice(examples, count):
            taken, total = taken + 1, total + size
            batch.append(example)
            if len(batch) == _HEAD_EXAMPLES:
                so_far, batch = digest([so_far, _digest_of(batch)]), []
            if count is None and total > self._unit_bytes:
                break
        return _Sample(taken, total, digest([so_far, _digest_of(batch)]))

    def run_length(self) -> int:
        """How many shards are made by one call. Up to a unit, all are, as `datasets` makes them."""
        if self.shards == 1 or not self.shard_bytes:
            return self.shards
        return max(1, self._unit_bytes // SEGMENTS_A_UNIT // self.shard_bytes)

    def _check_state(self, before: CodeHash | None, shards: range, label: str) -> None:
        """Refuse state that shows in the examples, since each worker has its own copy."""
        if before and self.state() != before:
            self._head_and_rest(shards, label)
            self.changes_state = True

    def _head_and_rest(self, shards: range, label: str) -> tuple[list[Any], Iterator[Any]]:
        """The first examples, which must be those of any earlier call, and the rest."""
        examples = self._copies(shards, label)
        head = list(islice(examples, _HEAD_EXAMPLES))
        found = _digest_of([example for example, _ in head])
        if shards.start < _CHECKED_SHARDS and self._head_hashes.setdefault(shards, found) != found:
            raise TokpackError(
                f"{self.name} gave other documents when it read {label} again, so the rows would "
                "depend on the workers. It must keep no state between calls, such as a set of texts "
                "seen: remove copies and draw samples before the build."
            )
        return head, examples

    def _copies(self, shards: range, label: str) -> Iterator[tuple[Any, int]]:
        try:
            yield from map(_copied, self.examples(shards))
        except UnicodeError as error:
            raise TokpackError(
                f"{self.name} cannot decode {label} ({first_line(error)}). Give the file's encoding "
                "where it is opened."
            ) from error


class GeneratedSource(Source):
    """Some shards of a generator. `files` are those that they are known to read."""

    def __init__(
        self,
        generator: Generator,
        shards: range,
        files: Sequence[FileSource],
        name: str,
        label: str,
    ) -> None:
        self._generator, self._shards, self._files = generator, shards, files
        self.name, self.label = name, label
        self.size = sum(file.size for file in files) if files else 1
        self.version = "".join(file.version for file in files)
        self.local_version = "".join(file.local_version for file in files)
        self.uncacheable_reason = next(filter(None, (f.uncacheable_reason for f in files)), "")
        self.changed_at = max((file.changed_at for file in files), default=0.0)

    def depend_on(self, code: CodeHash, files: Sequence[FileSource] = ()) -> None:
        """Make the version change with this code, and with files that it may read."""
        self.version = digest([self.version, code.digest, [file.version for file in files]])[:16]
        self.local_version = digest([self.local_version, [file.local_version for file in files]])
        self.changed_at = max([self.changed_at, *(file.changed_at for file in files)])
        if code.unhashable and not self.uncacheable_reason:
            self.uncacheable_reason = code.uncacheable_reason(self._generator.name)

    @property
    def stateful_code(self) -> str | None:
        return self._generator.name if self._generator.changes_state else None

    def segments(self, weight: int) -> list[Segment]:
        each = self._generator.shard_bytes if self._generator.shards > 1 else self.size
        return [Segment(run.start, run.stop, each * len(run)) for run in self._runs(self._shards)]

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        encoders = [(name, e) for name in columns.names if (e := self._generator.encoder(name))]

        def parse(example: Any) -> dict[str, Any]:
            record = example if isinstance(example, dict) else {columns.content[0]: example}
            for name, encode in encoders:
                if name in record:
                    record[name] = encode(record[name])
            return record

        for run in self._runs(range(start, stop)):
            is_all = run == self._shards
            label = self.label if is_all else f"{self.label}, from shard {run.start}"
            examples = enumerate(self._generator.sized_examples(run, label), 1)
            numbered = ((example, size, number) for number, (example, size) in examples)
            yield from in_blocks(numbered, f"{label}, document", parse)

    def content_key(self, start: int, stop: int, columns: Columns) -> Any:
        """The hashes of the documents themselves, since code may read any file or server."""
        return [hash_code(block.items).digest for block in self.read(start, stop, columns)]

    def is_unchanged(self) -> bool:
        return all(file.is_unchanged() for file in self._files)

    def _runs(self, shards: range) -> list[range]:
        length = self._generator.run_length() if len(self._shards) > 1 else 1
        return [shards[first : first + length] for first in range(0, len(shards), length)]


class FileOfScript(GeneratedSource):
    """The shard that a script makes of one of `data_files`. It goes by that file's name and size."""

    def __init__(self, generator: Generator, shard: int, file: FileSource) -> None:
        super().__init__(generator, range(shard, shard + 1), [file], file.name, file.label)

    def segments(self, weight: int) -> list[Segment]:
        return [Segment(self._shards.start, self._shards.stop, self.size)]

    def checksum(self, start: int, stop: int, columns: Columns) -> str | None:
        # A script may read any of the file, whatever its format.
        return self._files[0].checksum(0, self.size, columns)


def _copied(value: Any) -> tuple[Any, int]:
    """A plain copy and its size. Code may change a list or dict that it has yielded."""
    # It runs for every value, and a union of types takes longer to make than to test.
    if isinstance(value, (str, bytes)):
        return value, len(value)
    if value is None or isinstance(value, (int, float)):
        return value, 8
    if isinstance(value, (dict, Mapping)):
        copy, total = {}, 0
        for key, item in value.items():
            copy[key], size = _copied(item)
            total += size
        return copy, total
    if hasattr(value, "tolist"):
        return _copied(value.tolist())
    if not isinstance(value, (list, tuple)):
        return value, _OBJECT_BYTES
    if not value or isinstance(value[0], (int, float)):
        return list(value), 4 * len(value)
    items, sizes = zip(*map(_copied, value), strict=True)
    return list(items), sum(sizes)


def _digest_of(examples: list[Any]) -> str:
    """A hash of each record's longest value. A running number beside that may differ harmlessly."""

    def length(value: Any) -> int:
        return _copied(value)[1] if isinstance(value, str | bytes | list | dict) else 0

    longest = [
        max(e.values(), key=length, default=None) if isinstance(e, dict) else e for e in examples
    ]
    return hash_code(longest).digest
