"""Documents, and the rows that are made of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged

# The label of a token that is not trained on.
IGNORED = -100
# The extra columns that say where a piece comes from. In rows, each is a list beside `seq_lengths`.
ORIGINS = pa.schema(
    {
        "doc_source": pa.string(),
        "doc_record": pa.int64(),
        "doc_start": pa.int64(),
        "doc_part": pa.string(),
    }
)


def key_type(groups: int = 0) -> np.dtype:
    """What a manifest needs of a sequence: which document it is from, and where in that it starts."""
    fields = [("content", "<u8"), ("ids", "<u8"), ("has_bos", "u1"), ("length", "<u4")]
    return np.dtype([*fields, ("start", "<u4"), ("groups", "<u8", (groups,))])


def origin_columns(sources: pa.Array, records: np.ndarray) -> pa.Table:
    """The origins of whole documents, without `doc_part`."""
    return pa.table([sources, records, np.zeros(len(records), np.int64)], ORIGINS.names[:3])


@dataclass(frozen=True)
class Documents:
    """Token sequences. Every method moves the ids and all that goes with them alike.

    A skipped record stays as a document of no tokens, so that documents keep their numbers.
    """

    ids: Ragged
    loss_mask: Ragged | None = None
    # Columns with a value for each document, which its pieces take into the rows.
    extra_columns: pa.Table | None = None
    text_bytes: Ragged | None = None  # Each token's bytes of text, outside `train`.
    keys: np.ndarray | None = None  # A `key_type` for each document, where a manifest is written.
    # Cutting, taking or joining documents resets the fields below.
    place: Callable[[int], object] = lambda index: "A document"  # For messages.
    added: np.ndarray | int = 0  # Each document's number of added BOS and EOS tokens.
    of_records: np.ndarray | None = None  # Each document's record, unless they are one to one.
    is_text: np.ndarray | None = None  # Set only in a mix of text and chats.

    @staticmethod
    def concat(batches: Sequence["Documents"]) -> "Documents":
        if len(batches) == 1:
            return batches[0]
        masks, extra_columns, sizes, keys = _beside_ids(batches)
        mask, size = (Ragged.concat(columns) if columns else None for columns in (masks, sizes))
        ids = Ragged.concat([batch.ids for batch in batches])
        return Documents(ids, mask, extra_columns, size, keys)

    @staticmethod
    def taker(batches: Sequence["Documents"]) -> Callable[[np.ndarray], "Documents"]:
        """`concat(batches).take`, with one copy of the tokens instead of two."""
        masks, extra_columns, sizes, keys = _beside_ids(batches)
        takers: list[Any] = [
            Ragged.taker([batch.ids for batch in batches]),
            Ragged.taker(masks) if masks else None,
            None if extra_columns is None else extra_columns.take,
            Ragged.taker(sizes) if sizes else None,
            None if keys is None else keys.take,
        ]
        return lambda order: Documents(*(take and take(order) for take in takers))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def offsets(self) -> np.ndarray:
        return self.ids.offsets

    @property
    def lengths(self) -> np.ndarray:
        return self.ids.lengths

    @property
    def tokens(self) -> int:
        return len(self.ids.values)

    def slice(self, start: int, stop: int) -> "Documents":
        return self.cut(self.offsets[start : stop + 1])

    def cut(self, edges: np.ndarray) -> "Documents":
        """The tokens between consecutive `edges`, each with the extra columns of its first token."""
        extra_columns, keys = self.extra_columns, self.keys
        if extra_columns is not None or keys is not None:
            owners = self.offsets[:-1].searchsorted(edges[:-1], "right") - 1
            shifts = edges[:-1] - self.offsets[owners]
        if keys is not None:
            keys = keys.take(owners)
            keys["start"] += shifts.astype(np.uint32)
        if extra_columns is not None:
            extra_columns = extra_columns.take(owners)
            if (column := extra_columns.schema.get_field_index("doc_start")) >= 0:
                starts = extra_columns[column].to_numpy() + shifts
                extra_columns = extra_columns.set_column(column, "doc_start", [starts])
        return self._moved(lambda column: column.cut(edges), extra_columns, keys)

    def take(self, order: np.ndarray) -> "Documents":
        beside = (
            None if own is None else own.take(order) for own in (self.extra_columns, self.keys)
        )
        return self._moved(lambda column: column.take(order), *beside)

    def with_columns(self, columns: pa.Table) -> "Documents":
        if (own := self.extra_columns) is not None:
            names = own.column_names + columns.column_names
            columns = pa.table(own.columns + columns.columns, names)
        return replace(self, extra_columns=columns)

    def only(self, wanted: np.ndarray) -> "Documents":
        """The same documents, with no tokens in those that are not `wanted`."""
        if not self.lengths[~wanted].any():
            return self
        kept, lengths = np.flatnonzero(wanted), self.lengths * wanted
        return self._moved(
            lambda c: Ragged.from_lengths(c.take(kept).values, lengths),
            self.extra_columns,
            self.keys,
        )

    def extend(self, before: ArrayLike, first: int, after: ArrayLike, last: int) -> "Documents":
        """Add tokens around each document. None of them is supervised."""
        mask, sizes = (
            None if column is None else column.extend(before, 0, after, 0)
            for column in (self.loss_mask, self.text_bytes)
        )
        ids = self.ids.extend(before, first, after, last)
        return Documents(ids, mask, self.extra_columns, sizes, self.keys)

    def _moved(
        self, move: Callable[[Ragged], Ragged], extra_columns: Any, keys: Any
    ) -> "Documents":
        mask, sizes = (
            None if column is None else move(column) for column in (self.loss_mask, self.text_bytes)
        )
        return Documents(move(self.ids), mask, extra_columns, sizes, keys)


def _beside_ids(batches: Sequence[Documents]) -> tuple[list[Ragged], Any, list[Ragged], Any]:
    """The batches' masks, their joined extra columns, their text bytes, and their joined keys."""
    masks = [batch.loss_mask for batch in batches if batch.loss_mask is not None]
    tables = [batch.extra_columns for batch in batches if batch.extra_columns is not None]
    sizes = [batch.text_bytes for batch in batches if batch.text_bytes is not None]
    keys = [batch.keys for batch in batches if batch.keys is not None]
    joined = np.concatenate(keys, dtype=keys[0].dtype) if keys else None
    return masks, pa.concat_tables(tables) if tables else None, sizes, joined


@dataclass(frozen=True)
class Rows:
    content: Documents  # One sequence per row.
    seq_lengths: Ragged  # The lengths of each row's pieces. Padding lies past their sum.
    extra_columns: pa.Table | None = None  # One value per piece.
    keys: np.ndarray | None = None  # One per piece too.

    @staticmethod
    def of(pieces: Documents, firsts: np.ndarray) -> "Rows":
        """Group pieces into rows. `firsts` has each row's first piece, and then the number of pieces."""
        content = replace(pieces, extra_columns=None, keys=None).cut(pieces.offsets[firsts])
        lengths = Ragged(pieces.lengths.astype(np.int32), firsts)
        return Rows(content, lengths, pieces.extra_columns, pieces.keys)

    def further_columns(self) -> list[pa.Array]:
        """The extra columns by row. Origins become lists, and others need rows of one piece."""
        if (table := self.extra_columns) is None:
            return []
        firsts = pa.array(self.seq_lengths.offsets, pa.int32())
        return [
            pa.ListArray.from_arrays(firsts, column.combine_chunks())
            if name in ORIGINS.names
            else column
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]

    def padded(self, seq_len: int, pad_id: int, ledger: Ledger) -> "Rows":
        padding = seq_len - self.content.lengths
        ledger.pad_tokens += int(padding.sum())
        return replace(self, content=self.content.extend(0, 0, padding, pad_id))


def with_labels(documents: Documents) -> Documents:
    """Text is supervised but for its first token, which nothing predicts."""
    if documents.loss_mask is not None:
        return documents
    mask = np.ones(documents.tokens, bool)
    mask[documents.offsets[:-1][documents.lengths > 0]] = False
    return replace(documents, loss_mask=documents.ids.with_values(mask))


def delimit(
    documents: Documents,
    wanted: np.ndarray,
    bos_id: int | None,
    eos_id: int | None,
    ledger: Ledger,
    *,
    unless_present: bool = False,
) -> Documents:
    """Put BOS before and EOS after the `wanted` documents, where those ids are given."""
    before, after = wanted & (bos_id is not None), wanted & (eos_id is not None)
    if unless_present and (before.any() or after.any()):
        filled = np.flatnonzero(documents.lengths)
        before[filled] &= documents.ids.values[documents.offsets[filled]] != bos_id
        after[filled] &= documents.ids.values[documents.offsets[filled + 1] - 1] != eos_id
    added = before.astype(np.uint8) + after
    ledger.special_tokens += int(added.sum())
    return replace(documents.extend(before, bos_id or 0, after, eos_id or 0), added=added)


def in_windows(batches: Iterable[Documents], sizes: Iterable[int]) -> Iterator[Iterator[Documents]]:
    """Group batches into consecutive windows of `sizes` documents, holding one batch at a time."""

    def numbered() -> Iterator[tuple[int, Documents]]:
        windows, window, room = enumerate(sizes), 0, 0
        for batch in batches:
            start = 0
            while start < len(batch):
                if room == 0:
                    window, room = next(windows)
                stop = min(len(batch), start + room)
                yield window, batch.slice(start, stop)
                room -= stop - start
                start = stop

    return (map(itemgetter(1), batches) for _, batches in groupby(numbered(), itemgetter(0)))
