"""An `IterableDataset` as input, with a source for each of its shards."""

from collections.abc import Iterator
from typing import Any

from tokpack.identity.fingerprint import require_private
from tokpack.identity.user_code import CodeHash, hash_code, mentioned_by
from tokpack.sources.generated import GeneratedSource, Generator
from tokpack.sources.named_files import files_named
from tokpack.sources.source import Source

# The steps of a stream that give the same examples shard by shard as in one pass. `take`, `skip`,
# `shuffle` and `interleave_datasets` do not, so a stream with any other step is read as one shard.
_BY_SHARD = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable"),
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable"),
    "SelectColumnsIterable",
}
_ARROW_BATCH = 256


def stream_sources(stream: Any, split: str, unit_bytes: int) -> list[Source]:
    generator = _Stream(stream, unit_bytes)
    whole = GeneratedSource(generator, range(generator.shards), [], split, "")
    whole.depend_on(hash_code(None, generator.settings()), generator.files())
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
        require_private(stream, "_ex_iterable", "_distributed")
        self._stream, self._steps = stream, list(_steps(stream._ex_iterable))
        is_whole = stream._distributed or stream.epoch or not all(map(_goes_by_shard, self._steps))
        super().__init__("The stream", 1 if is_whole else stream.num_shards, unit_bytes)

    def examples(self, shards: range) -> Iterator[dict[str, Any]]:
        is_all = len(shards) == self.shards
        own = self._stream if is_all else self._stream.shard(self.shards, shards.start)
        own = own.with_format(None)
        own.set_epoch(self._stream.epoch)
        # In a DataLoader's worker, a plain loop would divide the stream among the workers again.
        for batch in own.iter(_ARROW_BATCH if self._steps[-1].iter_arrow else 1):
            for row in zip(*batch.values(), strict=True):
                yield dict(zip(batch, row, strict=True))

    def state(self) -> CodeHash:
        return hash_code(None, self._functions())

    def settings(self) -> list[Any]:
        """All that defines the stream, but not where its last pass stopped."""
        steps = [
            {name: v for name, v in vars(step).items() if name != "_state_dict" and not _inner(v)}
            for step in self._steps
        ]
        kinds = [type(step) for step in self._steps]
        return [kinds, steps, self._stream.features, self._stream._distributed, self._stream.epoch]

    def files(self) -> Any:
        arguments = [
            getattr(s, name, None) for s in self._steps for name in ("kwargs", "fn_kwargs")
        ]
        return files_named([arguments, mentioned_by(self._functions()).texts])

    def _functions(self) -> list[Any]:
        """The functions of `from_generator`, `map` and `filter`."""
        builders = [
            getattr(getattr(s, "generate_examples_fn", None), "__self__", None) for s in self._steps
        ]
        generators = [getattr(getattr(b, "config", None), "generator", None) for b in builders]
        return [*generators, *(getattr(step, "function", None) for step in self._steps)]


def _steps(step: Any) -> Iterator[Any]:
    """A step and all the steps that it reads, ending with the source."""
    yield step
    for value in vars(step).values():
        for inner in _inner(value):
            yield from _steps(inner)


def _inner(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if hasattr(item, "shard_data_sources")]


def _goes_by_shard(step: Any) -> bool:
    """Whether a step keeps to one shard, which indices and batches do not."""
    spans = any(
        getattr(step, name, False) for name in ("with_indices", "batched", "drop_last_batch")
    )
    return type(step).__name__ in _BY_SHARD and not spans
