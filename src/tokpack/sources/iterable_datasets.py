"""An `IterableDataset` as input, with a source for each of its shards."""

from collections.abc import Iterator
from typing import Any

from tokpack.identity.user_code import CodeHash, hash_code, references_of
from tokpack.sources.generated import GeneratedSource, Generator
from tokpack.sources.named_files import files_named
from tokpack.sources.source import Source

_ARROW_BATCH = 256


def stream_sources(stream: Any, split: str, unit_bytes: int) -> list[Source]:
    generator = _Stream(stream, unit_bytes)
    whole = GeneratedSource(generator, range(generator.shards), [], split, "")
    steps = generator.steps
    code = hash_code(None, steps.settings())
    whole.depend_on(code, files_named([steps.arguments(), references_of(steps.functions()).texts]))
    sources: list[Source] = []
    for shard in range(generator.shards):
        label = f"shard {shard} of the stream's {split} split"
        name = f"{split}-{shard}@{whole.version}"
        source = GeneratedSource(generator, range(shard, shard + 1), [], name, label)
        source.version, source.local_version = whole.version, whole.local_version
        source.uncacheable_reason, source.changed_at = whole.uncacheable_reason, whole.changed_at
        sources.append(source)
    return sources


class _Stream(Generator):
    def __init__(self, stream: Any, unit_bytes: int) -> None:
        # A build from files needs no `datasets`.
        from tokpack.datasets_internals import StreamSteps

        self._stream, self.steps = stream, StreamSteps(stream)
        super().__init__(
            "The stream", stream.num_shards if self.steps.go_by_shard else 1, unit_bytes
        )

    def examples(self, shards: range) -> Iterator[dict[str, Any]]:
        is_all = len(shards) == self.shards
        own = self._stream if is_all else self._stream.shard(self.shards, shards.start)
        own = own.with_format(None)
        own.set_epoch(self._stream.epoch)
        # In a DataLoader's worker, a plain loop would divide the stream among the workers again.
        for batch in own.iter(_ARROW_BATCH if self.steps.start_from_arrow else 1):
            for row in zip(*batch.values(), strict=True):
                yield dict(zip(batch, row, strict=True))

    def state(self) -> CodeHash:
        return hash_code(None, self.steps.functions())
