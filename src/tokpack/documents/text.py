"""The encodings of records that hold a text, or a list of ids."""

import functools
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.errors import TokpackError, named, shorten
from tokpack.core.ledger import Ledger
from tokpack.core.options import option
from tokpack.core.ragged import Ragged, as_numpy, is_list
from tokpack.documents.encoding import Encoding
from tokpack.documents.keys import slices_of
from tokpack.documents.pretokenized import are_below, decoded, id_bytes, id_lists
from tokpack.packing.documents import Documents, delimit
from tokpack.sources.columns import LAYOUT, NOT_DOCUMENTS, Columns
from tokpack.sources.filters import Condition
from tokpack.sources.records import Records
from tokpack.sources.text_files import TextFile

# Corpora such as TinyStories part their documents with it, whatever the tokenizer.
_END_OF_TEXT = "<|endoftext|>"
_SPECIAL_TOKENS = "Whether a special token's text stays text, or is parsed as that token."


class TextEncoding(Encoding):
    """MDLM's encoding: by default a special token's text is parsed, and an empty text gets its EOS."""

    text_column: str = option("text", "The column of texts, or of lists of ids.")
    doc_eos: bool = option(True, "End each document with EOS.")
    special_tokens: Literal["text", "parse"] = option("parse", _SPECIAL_TOKENS)

    @property
    def columns(self) -> Columns:
        return Columns((self.text_column,), named("text_column"))

    @property
    def eos_id(self) -> int | None:
        return self.role_id("eos", f"set {named('doc_eos', False)}") if self.doc_eos else None

    @property
    def pad_id(self) -> int:
        # Where both are lacking, ask for EOS, which pads too.
        eos_id = None if "pad" in self.loaded_tokenizer.role_ids else self.eos_id
        return super().pad_id if eos_id is None else eos_id

    def encode(self, records: Records, ledger: Ledger) -> Documents:
        self._refuse_rows(records)
        documents = self.tokenize(records, ledger, special_text=self.special_tokens == "text")
        return delimit(documents, records.live, None, self.eos_id, ledger)

    def encode_with_contents(
        self, records: Records, ledger: Ledger
    ) -> tuple[Documents, Iterable[Any]]:
        return self.encode(records, ledger), self._contents(records)

    def _contents(self, records: Records) -> Iterable[Any]:
        column = records.columns.get(self.text_column)
        if isinstance(column, pa.StringArray | pa.LargeStringArray):
            _, offsets, data = (column := column.cast(pa.large_binary())).buffers()
            edges = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
            return slices_of(data or b"", edges[:-1], edges[1:])
        if (lists := id_lists(column)) is not None:
            return id_bytes(lists)
        return map(_as_bytes, records.values(self.text_column))

    def texts(self, records: Records) -> list[list[str]]:
        def texts_of(value: Any) -> list[str]:
            if isinstance(value, str | bytes):
                return [value if isinstance(value, str) else value.decode(errors="ignore")]
            if (ids := _as_ids(value)) is None:
                return []
            return decoded(self.loaded_tokenizer, Ragged.from_lengths(ids, len(ids)))[0]

        if (lists := id_lists(records.columns.get(self.text_column))) is not None:
            return decoded(self.loaded_tokenizer, Ragged.from_arrow(lists))
        values = zip(records.values(self.text_column), records.live, strict=True)
        return [texts_of(value) if is_live else [] for value, is_live in values]

    def text_bytes(self, records: Records) -> np.ndarray:
        column = records.columns.get(self.text_column)
        if isinstance(column, pa.StringArray | pa.LargeStringArray):
            sizes = pc.binary_length(column)
            return as_numpy(sizes.fill_null(0) if sizes.null_count else sizes)
        if column is None or (isinstance(column, pa.Array) and is_list(column.type)):
            return super().text_bytes(records)
        return np.array(list(map(_text_bytes, records.values(self.text_column))), np.int64)

    def _refuse_rows(self, records: Records) -> None:
        """Ids with `seq_lengths`, or a zero in their mask, are a row and not a document."""
        for name in LAYOUT:
            if name not in records.columns or self.text_column in LAYOUT:
                continue
            layout, is_mask = records.columns[name], name == "attention_mask"
            ids = records.columns[self.text_column]
            is_row = records.live & _are_lists(layout) & _are_lists(ids)
            if is_mask and isinstance(layout, list):
                is_row[is_row] = [0 in layout[index] for index in np.flatnonzero(is_row)]
            elif is_mask and is_row.any():
                masks = Ragged.from_arrow(layout)
                is_row &= masks.with_values(masks.values == 0).sums() > 0
            if is_row.any():
                raise TokpackError(
                    f"{records.place(int(is_row.argmax()))} is one of a set of "
                    f"{'padded' if is_mask else 'packed'} rows, as its {name!r} shows. {NOT_DOCUMENTS}"
                )

    def tokenize(self, records: Records, ledger: Ledger, *, special_text: bool) -> Documents:
        """A document for each record, which is empty where the record is not live."""
        if (column := id_lists(records.columns.get(self.text_column))) is not None:
            records.skip(column.is_null().to_numpy(zero_copy_only=False), "null")
            ids = self._checked_ids(column, records)
        else:
            ids = self._encoded(records.values(self.text_column), records, special_text)
        documents = Documents(ids).only(records.live)
        ledger.text_tokens += documents.tokens
        ledger.count_lengths(documents.lengths)
        return documents

    def _encoded(self, values: list[Any], records: Records, special_text: bool) -> Ragged:
        kinds = set(map(type, values))
        if kinds == {str} and records.live.all():
            return self._ids_of(values, records, special_text)
        records.skip(np.array([value is None for value in values]), "null")
        texts = [""] * len(values)
        lists = [np.empty(0, np.int64)] * len(values)
        for index in np.flatnonzero(records.live).tolist():
            value = values[index]
            if isinstance(value, str):
                texts[index] = value
            elif isinstance(value, bytes):
                try:
                    texts[index] = value.decode()
                except UnicodeError:
                    records.reject(index, "holds bytes that are not UTF-8. Fix them.")
            elif (ids := _as_ids(value)) is not None:
                lists[index] = ids
            else:
                records.reject(
                    index,
                    f"has {shorten(value, 40)} in {self.text_column!r}, which is neither text nor a "
                    f"list of ids. Fix it, or set {named('text_column')}.",
                )
        encoded = self._ids_of(texts, records, special_text)
        given = self._checked_ids(pa.array(lists, pa.large_list(pa.int64())), records)
        # Each record has its ids in one of the two.
        return Ragged.concat([encoded, given]).take(
            np.arange(len(values)) + len(values) * (given.lengths > 0)
        )

    def _ids_of(self, texts: list[str], records: Records, special_text: bool) -> Ragged:
        if not special_text:
            ids = self.loaded_tokenizer.encode(texts, special_text=False, reject=records.reject)
            self._count_added_tokens(ids, records)
            return ids
        if self.loaded_tokenizer.is_fast:
            ids, likely = self._parsed_first(texts, records)
        else:
            ids = self.loaded_tokenizer.encode(texts, special_text=True, reject=records.reject)
            likely = list(range(len(texts)))
        for index in likely:
            if records.live[index] and (found := self._special_pattern.search(texts[index])):
                problem = (
                    f"holds {found[0]!r}, which stays text. To make it that token, set "
                    f"{named('special_tokens', 'parse')}."
                )
                records.count("documents_with_special_text", index, problem)
        return ids

    def _count_added_tokens(self, ids: Ragged, records: Records) -> None:
        """Count texts with a mask token, which would stop training or be learnt as text."""
        tokenizer = self.loaded_tokenizer
        texts = [*self.add_tokens, tokenizer.special_tokens.get("mask_token")]
        if not (added := {tokenizer.added_ids[t]: t for t in texts if t in tokenizer.added_ids}):
            return
        positions = np.flatnonzero(ids.values >= min(added))
        positions = positions[np.isin(ids.values[positions], list(added))]
        owners, firsts = np.unique(
            ids.offsets.searchsorted(positions, "right") - 1, return_index=True
        )
        for index, token_id in zip(owners.tolist(), ids.values[positions[firsts]], strict=True):
            problem = (
                f"holds {shorten(added[token_id])}, which becomes that token. To keep it as text, set "
                f"{named('special_tokens', 'text')}."
            )
            if records.live[index]:
                records.count("documents_with_added_tokens", index, problem)

    def _parsed_first(self, texts: list[str], records: Records) -> tuple[Ragged, list[int]]:
        """Ids in which special tokens stay text, and the texts that may hold one.

        Beside this backend, a search of every text would take up to 5% of a build. But a text
        whose parsed ids hold no special id is the same either way, so only the others are redone.
        """
        ids = self.loaded_tokenizer.encode(texts, special_text=False, reject=records.reject)
        low, high = self._plain_ids
        if not len(ids.values) or (low <= ids.values.min() and ids.values.max() <= high):
            return ids, []
        positions = np.flatnonzero((ids.values < low) | (ids.values > high))
        positions = positions[np.isin(ids.values[positions], self.loaded_tokenizer.special_ids)]
        likely = np.unique(ids.offsets.searchsorted(positions, "right") - 1).tolist()
        if not likely:
            return ids, []
        again = self.loaded_tokenizer.encode(
            [texts[index] for index in likely],
            special_text=True,
            reject=lambda number, problem: records.reject(likely[number], problem),
        )
        order = np.arange(len(ids))
        order[likely] = len(ids) + np.arange(len(likely))
        return Ragged.concat([ids, again]).take(order), likely

    @functools.cached_property
    def _plain_ids(self) -> tuple[int, int]:
        """The ends of the longest run of ids with no special one. It is nearly all of them."""
        edges = np.array([-1, *self.loaded_tokenizer.special_ids, self.loaded_tokenizer.size])
        widest = np.diff(edges).argmax()
        return int(edges[widest]) + 1, int(edges[widest + 1]) - 1

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        tokens = self.loaded_tokenizer.special_texts
        # `re` tests a group's common start once, where it would try hundreds of tokens in turn.
        groups = ("|".join(map(re.escape, group)) for _, group in groupby(tokens, lambda t: t[:2]))
        return re.compile("|".join(f"(?:{group})" for group in groups) or "(?!)")

    def _checked_ids(self, column: pa.Array, records: Records) -> Ragged:
        ids, size = Ragged.from_arrow(column), self.loaded_tokenizer.size
        if not are_below(ids.values, size):
            flat = pc.list_flatten(column)
            is_known = (ids.values >= 0) & (ids.values < size)
            for index in np.flatnonzero(ids.with_values(~is_known).sums()).tolist():
                start = int(ids.offsets[index])
                found = flat[start + int(is_known[start:].argmin())].as_py()
                records.reject(
                    index,
                    f"has the id {found}, but {self.loaded_tokenizer.name} has ids 0 to {size - 1:,}. Set "
                    f"{named('tokenizer')} to the one that made these ids.",
                )
            ids = ids.with_values(np.where(is_known, ids.values, 0))
        return ids.with_values(ids.values.astype(np.int32, copy=False))


class PlainEncoding(TextEncoding):
    """The encoding for web text: special tokens stay text, and empty documents are skipped."""

    doc_bos: bool | None = option(
        None, "Start each document with BOS. Default: as the tokenizer does."
    )
    special_tokens: Literal["text", "parse"] = option("text", _SPECIAL_TOKENS)

    def encode(self, records: Records, ledger: Ledger) -> Documents:
        with_bos = self.loaded_tokenizer.adds_bos if self.doc_bos is None else self.doc_bos
        bos_id = self.role_id("bos", f"set {named('doc_bos', False)}") if with_bos else None
        self._refuse_rows(records)
        blank = self._check_text_files(records)
        documents = self.tokenize(records, ledger, special_text=self.special_tokens == "text")
        records.skip(documents.lengths == 0, "empty")
        if blank := [index for index in blank if records.live[index]]:
            text = records.values(self.text_column)[blank[0]][:80]
            skipping = named("filters", str(Condition(self.text_column, "!=", text)))
            problem = f"is only white space. To skip those like it, set {skipping}"
            records.add("blank_documents", blank, problem)
        return delimit(documents, records.live, bos_id, self.eos_id, ledger, unless_present=True)

    def _check_text_files(self, records: Records) -> list[int]:
        """Count text files that need cutting further, and return the blank documents."""
        files = [n for n in np.unique(records.sources) if isinstance(records.split[n], TextFile)]
        indices = np.flatnonzero(np.isin(records.sources, files) & records.live).tolist()
        texts = records.values(self.text_column) if indices else []
        for end in self._document_ends:
            for index in (index for index in indices if end in texts[index]):
                problem = (
                    f"holds {end!r}, which stays text. To cut the file into documents there, set "
                    f"{named('doc_separator', end)}."
                )
                records.count("documents_with_special_text", index, problem)
        return [index for index in indices if texts[index].isspace()]

    @functools.cached_property
    def _document_ends(self) -> list[str]:
        """The texts that would end a document if they were tokens, and that are not parsed."""
        eos = self.loaded_tokenizer.special_tokens.get("eos_token", _END_OF_TEXT)
        parsed = self.loaded_tokenizer.special_texts if self.special_tokens == "parse" else []
        return [end for end in dict.fromkeys([_END_OF_TEXT, eos]) if end not in parsed]


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return value
    ids = _as_ids(value)
    return b"" if ids is None else ids.astype("<i4").tobytes()


def _text_bytes(value: Any) -> int:
    if isinstance(value, str) and value.isascii():
        return len(value)
    return len(_as_bytes(value)) if isinstance(value, str | bytes) else 0


def _are_lists(column: list[Any] | pa.Array) -> np.ndarray:
    if isinstance(column, list):
        return np.array([isinstance(value, list | tuple | np.ndarray) for value in column])
    return column.is_valid().to_numpy(zero_copy_only=False) & is_list(column.type)


def _as_ids(value: Any) -> np.ndarray | None:
    if not isinstance(value, list | tuple | np.ndarray):
        return None
    try:
        ids = pa.array(value)
    except (pa.ArrowException, OverflowError):
        return None
    is_whole = not len(ids) or (pa.types.is_integer(ids.type) and not ids.null_count)
    return ids.to_numpy(zero_copy_only=False).astype(np.int64) if is_whole else None
