"""Tokens as input: the shards of a built folder, Megatron's files, and llm.c's.

A record is one document, or one piece of a document that was cut. Its columns are `IDS`, and `MASK`
where it has labels.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from tokpack.core import limits
from tokpack.core.errors import TokpackError, counted
from tokpack.core.ragged import Ragged, batch_edges, offsets_of
from tokpack.formats import FORMATS, llmc, megatron
from tokpack.formats.built_folder import Built
from tokpack.formats.flat import NanoGpt
from tokpack.formats.provenance import Provenance, reduced_columns
from tokpack.packing.documents import Documents
from tokpack.packing.layout import LAYOUT_COLUMNS, read_layout
from tokpack.sources.columns import Columns
from tokpack.sources.files import FileSettings, FileSource, too_long
from tokpack.sources.source import Block, Segment
from tokpack.sources.tables import ParquetFile
from tokpack.storage.urls import locate

IDS, MASK = "tokpack.ids", "tokpack.mask"
_BATCH_TOKENS = 2**18
# A token weighs as much as the text that it stands for, so that units come out alike.
_TOKEN_WEIGHT = 4
_Batches = Iterator[tuple[Documents, str]]  # Each with its place in the file.


class TokenFile(FileSource):
    def __init__(
        self, url: str, name: str, info: Any, settings: FileSettings, built: Built | None = None
    ) -> None:
        super().__init__(url, name, info, settings)
        self.built = built  # The folder that lists it.

    def eos_id(self, otherwise: int | None) -> int | None:
        """The EOS id of the tokenizer that made the file, where its folder records one."""
        made_with = (self.built and self.built.provenance.get("tokenizer")) or {}
        return made_with.get("eos_id", otherwise)

    @abstractmethod
    def documents(self, start: int, stop: int, eos_id: int | None) -> _Batches: ...

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        if not columns.takes_tokens or columns.extra:
            wanted = (columns.extra or columns.content)[0]
            raise TokpackError(f"{self.label} holds tokens alone, and no column {wanted!r}.")
        for batch, place in self.documents(start, stop, self.eos_id(columns.eos_id)):
            arrays = {IDS: batch.ids.to_arrow()}
            arrays |= {} if batch.loss_mask is None else {MASK: batch.loss_mask.to_arrow()}
            name = functools.partial("{}, from {}, document {}".format, self.label, place)
            yield Block(pa.record_batch(arrays), batch.tokens * _TOKEN_WEIGHT, name)

    def byte_ranges(self, stored: BinaryIO, start: int, stop: int, columns: Columns) -> None:
        """No ranges are known, as tokens are no `columns` and may lie in a second file."""

    def _array(self, kind: str | np.dtype, offset: int, count: int) -> np.ndarray:
        with self.open_stored(read_ahead=False) as file:
            file.seek(offset)
            data = file.read(count * np.dtype(kind).itemsize)
        if len(data) < count * np.dtype(kind).itemsize:
            raise EOFError("it ends early")
        return np.frombuffer(data, kind)


class BuiltShard(TokenFile, ParquetFile):
    """A built shard, whose documents are found by `seq_lengths`, or else by EOS."""

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        return (ParquetFile if columns.takes_rows else TokenFile).read(self, start, stop, columns)

    def segments(self, weight: int) -> list[Segment]:
        return [segment._replace(records=None) for segment in super().segments(weight)]

    def documents(self, start: int, stop: int, eos_id: int | None) -> _Batches:
        assert self.built
        provenance, recipe = self.built.provenance, self.built.provenance["recipe"]
        if reduced_columns(provenance):
            raise TokpackError(f"The ids of {self.label} are reduced. Build from their source.")
        # Synthetic rows have no input, so neither real labels nor a tokenizer's EOS.
        has_input = "sources" in provenance
        has_labels = has_input and not _labels_repeat_ids(provenance)
        names = tuple(name for name in LAYOUT_COLUMNS if has_labels or name != "labels")
        wanted = Columns(("input_ids",), "the input", optional=names, takes_rows=True)
        for block in ParquetFile.read(self, start, stop, wanted):
            rows = pa.table(block.items)
            layout = read_layout(rows, eos_id if has_input else None)
            is_kept, starts = layout.is_real.copy(), layout.starts_document.copy()
            if recipe.get("frame"):
                firsts = layout.row_starts()
                is_kept[firsts + layout.ids.with_values(is_kept).sums() - 1] = False
                is_kept[firsts], starts[firsts + 1] = False, True
            ids = layout.ids.values
            edges = np.unique([*offsets_of(is_kept)[np.flatnonzero(starts)], is_kept.sum()])
            mask = None if layout.labels is None else Ragged(layout.is_supervised[is_kept], edges)
            found = Documents(Ragged(ids[is_kept], edges), mask)
            if recipe.get("align"):
                roles = provenance["tokenizer"] or {}
                found = _unaligned(found, roles.get("pad_id", eos_id), recipe["align"])
            yield found, str(block.place(0)).rpartition(", ")[2]


def _labels_repeat_ids(provenance: Provenance) -> bool:
    """Whether any labels are those that a processor added to rows of plain text."""
    is_text = "doc_eos" in provenance["recipe"] and "chat_template_sha256" not in provenance
    return is_text and "labels" in provenance.get("processed_columns", ["labels"])


def _unaligned(samples: Documents, pad_id: int | None, align: int) -> Documents:
    """Remove the padding of `align`, which `seq_lengths` counts with each sample."""
    assert samples.loss_mask is not None
    is_padding = (samples.ids.values == pad_id) & ~samples.loss_mask.values
    positions = np.where(is_padding, 0, np.arange(1, samples.tokens + 1))
    starts, stops = samples.offsets[:-1], samples.offsets[1:]
    ends = np.maximum(np.maximum.reduceat(positions, starts), stops - align + 1)
    cut = samples.cut(np.append(np.stack([starts, ends], 1), samples.tokens))
    return cut.take(2 * np.arange(len(samples)))


class MegatronIndex(TokenFile):
    """An `.idx` file, with the `.bin` beside it."""

    def __init__(
        self, url: str, name: str, info: Any, settings: FileSettings, built: Built | None
    ) -> None:
        super().__init__(url, name, info, settings, built)
        beside = url.removesuffix(".idx") + ".bin"
        filesystem, path = locate(beside, settings.storage_options)
        if not filesystem.isfile(path):
            raise TokpackError(f"{self.label} has no .bin file of tokens beside it. Fetch that.")
        self.tokens = TokenStream(beside, name, filesystem.info(path), settings)
        self.local_version += self.tokens.local_version
        self.version += self.tokens.version

    @functools.cached_property
    def _header(self) -> tuple[np.dtype, int, int]:
        size = megatron.HEADER.size
        magic, version, code, sequences, edges = megatron.HEADER.unpack(
            self._array("u1", 0, size).data
        )
        if (magic, version) != (megatron.MAGIC, 1) or code not in megatron.TYPES:
            raise TokpackError(f"{self.label} is not a Megatron index of token ids. Leave it out.")
        if self.size < size + 12 * sequences + 8 * edges:
            raise EOFError("it ends early")
        return np.dtype(megatron.TYPES[code]), sequences, edges - 1

    def is_unchanged(self) -> bool:
        return super().is_unchanged() and self.tokens.is_unchanged()

    def segments(self, weight: int) -> list[Segment]:
        kind, _, documents = self._header
        total = self.tokens.size // kind.itemsize * _TOKEN_WEIGHT
        pieces = min(documents, -(-total // weight))
        edges = pairwise(documents * piece // max(pieces, 1) for piece in range(pieces + 1))
        return [Segment(a, b, total // pieces, b - a) for a, b in edges]

    def documents(self, start: int, stop: int, eos_id: int | None) -> _Batches:
        (kind, sequences, _), at = self._header, megatron.HEADER.size
        # A document may be several sequences, such as its sentences.
        firsts = self._array("<i8", at + 12 * sequences + 8 * start, stop - start + 1)
        first, count = int(firsts[0]), int(firsts[-1] - firsts[0])
        if first < 0 or firsts[-1] > sequences or (np.diff(firsts) < 0).any():
            raise EOFError("its documents are out of order")
        lengths = self._array("<i4", at + 4 * first, count)
        pointers = self._array("<i8", at + 4 * sequences + 8 * first, count)
        ends, base = offsets_of(lengths), int(pointers[0]) if count else 0
        if (lengths < 0).any() or (pointers != base + ends[:-1] * kind.itemsize).any():
            raise EOFError("its offsets do not follow from its lengths")
        ends = ends[firsts - first]
        if np.diff(ends).max(initial=0) > limits.DOCUMENT_BYTES:
            raise too_long(self.label, "a document", "Split it.")
        for a, b in pairwise(batch_edges(np.diff(ends), _BATCH_TOKENS)):
            ids = self.tokens._array(kind, base + ends[a] * kind.itemsize, ends[b] - ends[a])
            yield Documents(Ragged(ids, ends[a : b + 1] - ends[a])), f"document {start + a}"


class TokenStream(TokenFile):
    """A `.bin` file. A document ends with EOS, and belongs to the segment in which it starts."""

    @functools.cached_property
    def _header(self) -> tuple[np.dtype, int, int]:
        """The tokens' type, their offset in the file, and their number."""
        format = FORMATS[self.built.provenance["format"]] if self.built else None
        if isinstance(format, NanoGpt) and not format.header_bytes:
            return np.dtype("<u2"), 0, self.size // 2
        start = self._array("<i4", 0, 3).tolist() if self.size >= llmc.HEADER_BYTES else []
        for kind, magic in llmc.MAGIC.items():
            if tuple(start[:2]) == magic:
                if self.size != llmc.HEADER_BYTES + start[2] * np.dtype(kind).itemsize:
                    raise EOFError(
                        f"its size does not match the {counted(start[2], 'token')} of its header"
                    )
                return np.dtype(kind), llmc.HEADER_BYTES, start[2]
        raise TokpackError(
            f"{self.label} has no llm.c header, and no Megatron .idx beside it, so its tokens' type "
            "is unknown. If tokpack built it, keep it in its folder."
        )

    def segments(self, weight: int) -> list[Segment]:
        tokens = self._header[2]
        edges = pairwise([*range(0, tokens, -(-weight // _TOKEN_WEIGHT)), tokens])
        return [Segment(a, b, (b - a) * _TOKEN_WEIGHT) for a, b in edges]

    def documents(self, start: int, stop: int, eos_id: int | None) -> _Batches:
        kind, offset, tokens = self._header
        # From the token before the segment, whose document is passed over.
        position, skips_first, size = max(start - 1, 0), start > 0, _BATCH_TOKENS
        while position < stop:
            ids = self._array(kind, offset + position * kind.itemsize, min(size, tokens - position))
            is_end = ids == eos_id
            is_end[-1] |= position + len(ids) == tokens
            edges = np.append(0, np.flatnonzero(is_end) + 1)
            if len(edges) == 1:
                if (size := 2 * size) > limits.DOCUMENT_BYTES:
                    raise too_long(
                        f"{self.label}, token {position}", "a document", "Check its EOS."
                    )
                continue
            own = edges[int(skips_first) : edges.searchsorted(stop - position) + 1]
            if len(own) > 1:
                yield Documents(Ragged(ids, edges).cut(own)), f"token {position + own[0]}"
            position, skips_first, size = position + int(edges[-1]), False, _BATCH_TOKENS
