"""Rewrite rows in the ids of a reduced vocabulary."""

import functools
import json
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.errors import TokpackError, listing, named, shorten, warn
from tokpack.core.ledger import PRIVATE
from tokpack.core.options import check_choice, number, strings
from tokpack.core.ragged import Ragged, is_list
from tokpack.packing.documents import IGNORED
from tokpack.processors.blocks import Blocks
from tokpack.processors.positions import Positions
from tokpack.processors.processor import Context, Processor, name_of
from tokpack.storage.urls import Location
from tokpack.tokenizing.tokenizer import (
    Tokenizer,
    is_padding,
    overflows,
    tokens_fingerprint,
    tokens_of,
)
from tokpack.tokenizing.vocab_map import VocabMap

Missing = Literal["error", "unk", "ignore"]
COLUMNS = ("input_ids", "labels")
# The table starts just below -100 and ends just past the last kept id. So with indices clipped to
# it, any id can be looked up.
_TABLE_START = IGNORED - 1
_ABSENT = -1
_warn_once = functools.cache(warn)


class ReduceVocab(Processor):
    """Turns the ids of those `columns` that exist into reduced ids, and leaves -100 alone.

    `vocab` is a `VocabMap` or its path. An id outside it is an error. With `missing="unk"` it
    becomes the unknown token, or the original id `unk_id`, and with `missing="ignore"`, which is
    for labels alone, -100. The ledger counts these as `replaced_<column>`.

    >>> import datasets, tokpack
    >>> from tokpack.processors import ReduceVocab
    >>> rows = datasets.Dataset.from_dict({"input_ids": [[2, 9, 7]], "labels": [[-100, 9, 7]]})
    >>> head_only = ReduceVocab(tokpack.VocabMap([2, 5, 9]), columns=["labels"], missing="ignore")
    >>> rows.map(head_only, batched=True)[0]
    {'input_ids': [2, 9, 7], 'labels': [-100, 2, -100]}
    """

    def __init__(
        self,
        vocab: VocabMap | Location,
        columns: Sequence[str] = COLUMNS,
        missing: Missing = "error",
        unk_id: int | None = None,
    ) -> None:
        if not isinstance(vocab, VocabMap | str | os.PathLike):
            raise TokpackError(f"vocab must be a VocabMap or its folder, not {shorten(vocab)}.")
        check_choice("missing", missing, Missing)
        if unk_id is not None and missing != "unk":
            raise TokpackError(
                f"{_option('unk_id')} is given but would not be used. Set {_option('missing', 'unk')}."
            )
        self.vocab = vocab if isinstance(vocab, VocabMap) else VocabMap.load(vocab)
        self.columns = self.reads = tuple(dict.fromkeys(strings(columns)))
        if not self.columns:
            raise TokpackError('columns is empty. Name at least one, such as "labels".')
        self.missing = missing
        self._tokenizer: Tokenizer | None = None
        self._table = np.full(int(self.vocab.ids[-1]) - _TABLE_START + 2, _ABSENT, np.int32)
        self._table[self.vocab.ids - _TABLE_START] = np.arange(len(self.vocab))
        self._table[IGNORED - _TABLE_START] = IGNORED
        self.unk_id = self._checked_unk_id(unk_id) if missing == "unk" else None

    def settings(self) -> dict[str, Any]:
        return {
            "size": len(self.vocab),
            "ids_sha256": self.vocab._sha256,
            "columns": list(self.columns),
            "missing": self.missing,
            **({} if self.unk_id is None else {"unk_id": self.unk_id}),
        }

    def features(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        names = [name for name in self.columns if name in schema.names]
        if not names:
            hint = (
                f"Add {named('positions', python='Positions() before it')}"
                if "labels" in self.columns
                else "Check the names"
            )
            raise TokpackError(
                f"ReduceVocab finds none of the columns {listing(self.columns)} in these rows. "
                f"{hint}, or set {_option('columns')}."
            )
        if self.columns != COLUMNS and len(names) < len(self.columns):
            _warn_once(f"ReduceVocab finds only {listing(names)} of {listing(self.columns)}.")
        if self.missing == "ignore" and names != ["labels"]:
            raise TokpackError(
                f"{_option('missing', 'ignore')} is for labels alone, as -100 is no input. Set "
                f"{_option('columns', ['labels'])}, or {_option('missing', 'unk')}."
            )
        return {name: _reduced_type(name, schema.field(name).type) for name in names}

    def process(self, rows: pa.Table, counts: Counter[str]) -> dict[str, pa.Array]:
        names = self.features(rows.schema)
        return {name: self._reduce(name, rows[name], counts) for name in names}

    def _check_rows(self, rows: pa.Table, counts: Counter[str]) -> None:
        for name in self.features(rows.schema) if self.missing != "error" else ():
            ids = Ragged.from_arrow(rows[name]).values
            counts[f"{PRIVATE}read_{name}"] += int(np.count_nonzero(ids != IGNORED))

    def _warning(self, counts: Counter[str]) -> str | None:
        shares = [
            f"{replaced:,} of its {read:,} {name} ({replaced / read:.1%})"
            for name in self.columns
            for replaced, read in [(counts[f"replaced_{name}"], counts[f"{PRIVATE}read_{name}"])]
            if replaced and read
        ]
        become = "are ignored" if self.unk_id is None else f"become the id {self.unk_id}"
        remedy = f"To keep more, choose a map of a larger {named('size')}"
        found = f"has {' and '.join(shares)} outside the vocabulary map, which {become}. {remedy}"
        return found if shares else None

    def _reduce(self, name: str, column: pa.ChunkedArray, counts: Counter[str]) -> pa.Array:
        if column.null_count or pc.list_flatten(column).null_count:
            raise TokpackError(f"{name!r} holds a null where ids belong. Filter out such rows.")
        ids = Ragged.from_arrow(column)
        reduced = self._table.take(ids.values.astype(np.int64) - _TABLE_START, mode="clip")
        absent = np.flatnonzero(reduced == _ABSENT)
        if self.missing != "error":
            counts[f"replaced_{name}"] += len(absent)
            unk_id = self.unk_id
            reduced[absent] = IGNORED if unk_id is None else self._table[unk_id - _TABLE_START]
        elif len(absent):
            row = int(ids.offsets.searchsorted(absent[0], "right")) - 1
            raise TokpackError(
                f"Row {row} of the batch has {self._describe_id(int(ids.values[absent[0]]))} in {name!r}, "
                f"which the map lacks. Choose a map with it ({named('keep')}, or a larger "
                f'{named("size")}), or set {_option("missing", "unk")}, or "ignore" for labels.'
            )
        return ids.with_values(reduced).to_arrow()

    def _describe_id(self, token_id: int) -> str:
        token = self.vocab._token(token_id)
        if self._tokenizer and 0 <= token_id < self._tokenizer.size:
            token = tokens_of(self._tokenizer)[token_id]
        return f"the id {token_id}" if token is None else f"the token {token!r} (id {token_id})"

    def _checked_unk_id(self, given: int | None) -> int:
        made_for, option = self.vocab._info.get("tokenizer", {}), _option("unk_id")
        found = made_for.get("unk_id") if given is None else given
        if found is None:
            raise TokpackError(
                f"{_option('missing', 'unk')} needs an unknown token, and this map records none. Set "
                f"{option} to the original id of a token that it keeps."
            )
        unk_id = number(option, found, int, 0, int(self.vocab.ids[-1]))
        if self._table[unk_id - _TABLE_START] == _ABSENT:
            raise TokpackError(f"{option} {unk_id} is not in the map. Give an original id that is.")
        if given is None and unk_id == made_for.get("eos_id"):
            warn(
                f"The unknown token of {made_for['name']} is also its EOS, so every missing token "
                f"will look like the end of a document. Set {option} to avoid that."
            )
        return unk_id

    def check_context(self, context: Context) -> None:
        if any(isinstance(step, ReduceVocab) for step in context.earlier):
            raise TokpackError(
                "ReduceVocab is given twice, and rows can have only one map. Give it once, with "
                "all of its columns."
            )
        self._check_later(context.later)
        if (tokenizer := context.tokenizer) is None:
            return
        made_for, full = self.vocab._info.get("tokenizer"), self.vocab.vocab_size
        if made_for:
            fits = tokens_fingerprint(tokenizer, made_for["size"]) == made_for["tokens_sha256"]
            origin = f"{made_for['name']}, with {made_for['size']:,} tokens"
        else:  # Other tools record no tokenizer, which leaves the sizes to go by.
            least = full or int(self.vocab.ids[-1]) + 1
            fits = is_padding(tokenizer.size, least) and not (full and overflows(tokenizer, full))
            origin = f"with {'' if full else 'at least '}{least:,} ids"
        if not fits:
            raise TokpackError(
                f"The map was made for another tokenizer ({origin}) than {tokenizer.name}, with "
                f"{tokenizer.size:,}. Build with that one, or choose a map for this one."
            )
        self._tokenizer = tokenizer

    def _check_later(self, later: Sequence[Processor]) -> None:
        for step in later:
            seeks_eos = isinstance(step, Positions | Blocks) and step.eos_id is not None
            if "input_ids" in self.columns and seeks_eos:
                problem = "would look for its eos_id among reduced ids"
            elif self.missing == "ignore" and _follows_answers(step):
                problem = "would take each ignored label for the end of an answer"
            else:
                continue
            raise TokpackError(
                f"After ReduceVocab, {name_of(step)} {problem}. Put ReduceVocab last."
            )

    def folder_files(self) -> dict[str, bytes]:
        return {f"vocab/{name}": data for name, data in self.vocab._files().items()}


def input_reducer(processors: Sequence[Processor]) -> ReduceVocab | None:
    """The processor that replaces the tokenizer's ids in `input_ids`, if any."""
    reducers = (step for step in processors if isinstance(step, ReduceVocab))
    return next((step for step in reducers if "input_ids" in step.columns), None)


def _option(name: str, *value: Any) -> str:
    """An argument of `ReduceVocab` for a message. Its flag has a prefix."""
    return named(f"reduce_{name}", *value, python="=".join([name, *map(json.dumps, value)]))


def _follows_answers(step: Processor) -> bool:
    return step.grid == "answer" if isinstance(step, Blocks) else name_of(step) == "Scaffold"


def _reduced_type(name: str, kind: pa.DataType) -> pa.DataType:
    item = kind.value_type if is_list(kind) else None
    if item is None or not (pa.types.is_integer(item) or pa.types.is_null(item)):
        raise TokpackError(
            f"ReduceVocab needs a list of ids a row in {name!r}, which has {kind}. Leave it out of "
            f"{_option('columns')}, and under .map pass batched=True."
        )
    # A reduced id is never above its original, so it fits the same type. -100 needs a sign.
    needs_sign = name == "labels" and pa.types.is_unsigned_integer(item)
    return pa.list_(pa.int64()) if needs_sign or pa.types.is_null(item) else kind
