"""Built rows as a corpus: an output folder, and the documents that lie in its rows."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, first_line, named
from tokpack.core.ragged import Ragged, offsets_of
from tokpack.formats import FORMATS
from tokpack.formats.built_folder import Built, stored_tokenizer
from tokpack.formats.provenance import reduced_columns
from tokpack.packing.layout import read_layout
from tokpack.sources.built import files_by_split
from tokpack.sources.records import Records
from tokpack.tokenizing.tokenizer import Tokenizer, tokens_of
from tokpack.vocab.options import VocabOptions


def built_folder(options: VocabOptions) -> Built | None:
    """The output folder that is the whole input, if it is one."""
    patterns = [path for paths in (options.data_files or {}).values() for path in paths]
    paths = [path for path in patterns or [options.dataset] if isinstance(path, str | os.PathLike)]
    built_at = options.file_finder().built_at
    built = next(filter(None, (built_at(os.fspath(path)) for path in paths)), None)
    if built and len(patterns) > 1:
        raise TokpackError(
            f"{built.folder.label} is a built dataset, which must be the only input. To count it "
            f"with others, name its data/train-* files and set {named('tokenizer')}."
        )
    return built


def with_rows_of(built: Built, options: VocabOptions) -> VocabOptions:
    """The same options, with the folder's shards as the input, and its tokenizer as the default."""
    folder, provenance = built.folder, built.provenance
    if not FORMATS[provenance["format"]].holds_rows:
        raise TokpackError(f"{folder.label} holds no Parquet rows. Count its source instead.")
    if reduced_columns(provenance):
        raise TokpackError(
            f"The rows of {folder.label} are reduced already. Count their source instead."
        )
    own = stored_tokenizer(folder, provenance, **options.tokenizer_changes())
    tokenizer = own if options.tokenizer is None else options.loaded_tokenizer
    if own and tokenizer and tokens_of(tokenizer)[: own.size] != tokens_of(own):
        raise TokpackError(
            f"The rows of {folder.label} were made with another tokenizer ({own.name}) than "
            f"{tokenizer.name}. Leave out {named('tokenizer')}."
        )
    return replace(options, tokenizer=tokenizer, data_files=files_by_split(built), dataset=None)


def documents_in_rows(
    ids: Ragged, records: Records, names: Sequence[str], tokenizer: Tokenizer
) -> Ragged:
    """The supervised tokens of each document or piece. With no labels, all but the padding.

    `names` are the columns of the layout to heed, where the records have them.
    """
    columns = {"input_ids": ids.to_arrow()}
    try:
        for name in (records.columns.keys() & names) - columns.keys():
            given = records.columns[name]
            column = given if isinstance(given, pa.Array) else pa.array(given)
            columns[name] = column.cast(pa.list_(pa.int64()))
        layout = read_layout(pa.table(columns).filter(records.live))
        is_counted = layout.is_supervised
        values = (layout.ids.values if layout.labels is None else layout.labels)[is_counted]
        if (is_unknown := ~((values >= 0) & (values < tokenizer.size))).any():
            raise TokpackError(f"The label {values[is_unknown][0]} is no id of {tokenizer.name}")
    except (TokpackError, pa.ArrowException, OverflowError) as error:
        raise TokpackError(
            f"The rows from {records.place(0)} are not built rows: {first_line(error)}. Mend them, "
            f"or set {named('text_column', 'input_ids')} to pass over the labels."
        ) from error
    edges = np.append(np.flatnonzero(layout.starts_document), len(is_counted))
    return Ragged(values, offsets_of(is_counted)[edges])
