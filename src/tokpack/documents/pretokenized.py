"""Documents that are tokens already, and the tokenizer that goes with them."""

import re
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, named
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged, holds_integer_lists, offsets_of
from tokpack.documents.encoding import Encoding
from tokpack.formats.built_folder import stored_tokenizer
from tokpack.packing.documents import Documents, with_labels
from tokpack.sources.built import built_folders
from tokpack.sources.inputs import Sources
from tokpack.sources.records import Records
from tokpack.sources.token_files import IDS, MASK, TokenFile, TokenStream
from tokpack.tokenizing.options import TokenizerOptions
from tokpack.tokenizing.token_bytes import byte_level_table
from tokpack.tokenizing.tokenizer import Tokenizer


def choose_tokenizer(options: TokenizerOptions, is_named: bool, inputs: Sources) -> Tokenizer:
    """Load the tokenizer that the options name, or else the one that a built input folder holds."""
    files = [source for source in inputs if isinstance(source, TokenFile)]
    changes = options.tokenizer_changes()
    loaded = {
        built.folder.label: stored_tokenizer(built.folder, built.provenance, **changes)
        for built in built_folders(files)
    }
    owns = {label: own for label, own in loaded.items() if own}
    if files and not (owns or is_named):
        raise TokpackError(
            f"{files[0].label} holds bare tokens. Set {named('tokenizer')} to the one that made "
            "them."
        )
    if options.tokenizer is None and not owns:
        raise TokpackError(
            f"packed_chat needs the model's own tokenizer. Set {named('tokenizer')}."
        )
    tokenizer = options.load_tokenizer() if is_named or not owns else next(iter(owns.values()))
    for label, own in owns.items():
        if own.reference().get_vocab() != tokenizer.reference().get_vocab():
            raise TokpackError(
                f"{label} was built with another tokenizer ({own.name}) than {tokenizer.name}. "
                f"Leave out {named('tokenizer')} and {named('add_tokens')}, or build from its text."
            )
    for file in files:
        if isinstance(file, TokenStream) and file.eos_id(tokenizer.role_ids.get("eos")) is None:
            tokenizer.role_id("eos", "give files that have an index")
    _refuse_joined_splits(inputs)
    return tokenizer


def _refuse_joined_splits(inputs: Sources) -> None:
    """Refuse a split whose files, as their names show, are from several splits of a built folder."""
    for split, sources in inputs.splits.items():
        stored_splits: dict[str, str] = {}
        for file in sources:
            if isinstance(file, TokenFile) and file.built:
                own = re.sub(r".*/|(-\d+-of-\d+|_\d{6})?\.\w+$", "", file.url)
                other = stored_splits.setdefault(file.built.folder.url, own)
                if other != own:
                    raise TokpackError(
                        f"{split} is given the files of both {other!r} and {own!r} of a built folder. "
                        f"Give the folder {file.built.folder.label} itself, which keeps them apart."
                    )


def id_lists(column: list[Any] | pa.Array | None) -> pa.Array | None:
    """The whole column at once, if it holds nothing but lists of integers and nulls."""
    if not isinstance(column, list):
        return column if column is not None and holds_integer_lists(column.type) else None
    lists = [value for value in column if value is not None]
    # The types are checked here, since Arrow would take some booleans for integers.
    if set(map(type, lists)) == {list} and set(map(type, chain.from_iterable(lists))) == {int}:
        with suppress(OverflowError):
            return pa.array(column, pa.large_list(pa.int64()))
    return None


def id_bytes(column: pa.Array) -> list[bytes]:
    """Each list of ids as little-endian int32."""
    ids = Ragged.from_arrow(column)
    with np.errstate(invalid="ignore"):  # A null id comes as NaN, and its record is never used.
        data = ids.values.astype("<i4", copy=False).tobytes()
    return [data[start:stop] for start, stop in pairwise((4 * ids.offsets).tolist())]


def decoded(tokenizer: Tokenizer, ids: Ragged) -> list[list[str]]:
    """The texts that lie between each sequence's special tokens, such as a chat's turns."""
    is_text = (ids.values >= 0) & (ids.values < tokenizer.size)
    is_text &= ~np.isin(ids.values, tokenizer.special_ids)
    edges = np.union1d(ids.offsets, np.flatnonzero(~is_text))
    runs = Ragged(ids.values[is_text].astype(np.int64), offsets_of(is_text)[edges])
    if (table := byte_level_table(tokenizer)) is not None:
        spelled = table.take(runs.values)
        texts = [
            str(run.data, "utf-8", "ignore") for run in spelled.cut(spelled.offsets[runs.offsets])
        ]
    else:
        texts = tokenizer.reference().decode_batch(runs.to_arrow().to_pylist())
    return [texts[start:stop] for start, stop in pairwise(edges.searchsorted(ids.offsets).tolist())]


def are_below(ids: np.ndarray, size: int) -> bool:
    """Whether all ids are from 0 to `size` - 1. A null id comes as NaN, and is not."""
    if ids.dtype in (np.int32, np.int64):
        # Without its sign a negative id is huge, so one pass does.
        return bool(ids.view(f"u{ids.itemsize}").max(initial=0) < size)
    return bool(ids.min(initial=0) >= 0 and ids.max(initial=0) < size)


def token_documents(records: Records, encoding: Encoding, ledger: Ledger) -> Documents:
    """Stored tokens as documents, with no BOS or EOS added. Those with no mask are all supervised."""
    tokenizer, has_labels = encoding.loaded_tokenizer, encoding.HAS_LABELS
    ids = Ragged.from_arrow(records.columns[IDS])
    if not are_below(ids.values, tokenizer.size):
        is_unknown = ids.with_values((ids.values < 0) | (ids.values >= tokenizer.size))
        raise TokpackError(
            f"{records.place(int(is_unknown.sums().argmax()))} has ids that {tokenizer.name} lacks. "
            f"Set {named('tokenizer')} to the one that made them."
        )
    records.skip(ids.lengths == 0, "empty")
    filled, mask = np.flatnonzero(ids.lengths), None
    if MASK in records.columns:
        if not has_labels:
            raise TokpackError(
                f"{records.place(0)} has labels, which these rows would lose. Use packed_chat."
            )
        mask = Ragged.from_arrow(records.columns[MASK])
    else:
        is_cut = ids.values[ids.offsets[filled + 1] - 1] != tokenizer.role_ids.get("eos")
        records.add(
            "cut_documents", filled[is_cut].tolist(), "does not end with EOS, and gets none"
        )
        if getattr(encoding, "doc_bos", False):
            bare = filled[ids.values[ids.offsets[filled]] != tokenizer.role_ids.get("bos")].tolist()
            records.add("documents_without_bos", bare, "does not start with BOS, and gets none")
    ledger.text_tokens += len(ids.values)
    ledger.count_lengths(ids.lengths)
    found = Documents(ids.with_values(ids.values.astype(np.int32, copy=False)), mask)
    return with_labels(found) if has_labels else found
