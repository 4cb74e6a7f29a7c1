"""Read a corpus of texts, built rows, pairs of columns or chats, and count its tokens."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, first_line, listing, log, named, warn
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged, offsets_of
from tokpack.documents.text import TextEncoding
from tokpack.engines.engine import Engine
from tokpack.formats import FORMATS
from tokpack.formats.built_folder import Built, stored_tokenizer
from tokpack.formats.provenance import reduced_columns
from tokpack.packing.layout import LAYOUT_COLUMNS, read_layout
from tokpack.sources.built import files_by_split
from tokpack.sources.columns import Columns, spellings
from tokpack.sources.inputs import Input
from tokpack.sources.reading import InputUnit, read_unit
from tokpack.sources.records import Records
from tokpack.sources.units import plan_units
from tokpack.tokenizing.tokenizer import Tokenizer, tokens_of
from tokpack.vocab.counts import Pairs, pairs_of_chats, pairs_of_columns
from tokpack.vocab.coverage import Tally, tally_up
from tokpack.vocab.options import VocabOptions

_TEXT_OR_IDS = ("text", "input_ids")


def count(options: VocabOptions, width: int) -> tuple[Tally, Tally]:
    """The tallies of all documents, and of the held-out ones."""
    input = options.find()
    if "train" not in input.splits:
        raise TokpackError(
            f"Only train is counted, and the input has {listing(input.splits)}. Choose one "
            f"with {named('splits', {'train': 'NAME'})}."
        )
    units, columns = plan(options, input)
    options.loaded_tokenizer.suggest_extra(units)
    options.loaded_tokenizer.load_backend()
    whole, held, ledgers = Tally(width), Tally(width), {}
    work = functools.partial(_count_unit, options, input, columns, width)
    engine = Engine(workers=options.workers)
    with engine.run(
        work, units, "Counting", lambda _, done: int(done[0].counts.outputs.sum())
    ) as finished:
        for unit, (tally, held_tally, unit_ledger) in finished:
            whole.merge(tally)
            held.merge(held_tally)
            ledgers[unit] = unit_ledger
    input.check_unchanged()
    # In the input's order, so that a warning's first case is the first.
    ledger = Ledger.total(ledgers[unit] for unit in units)
    losses = input.losses(ledger)
    if not whole.counts.documents:
        why = losses or ("no label is supervised" if ledger.documents else "it holds no documents")
        raise TokpackError(f"The input gave no tokens to count: {why}. Check it and its column.")
    if options.input_column and not whole.counts.inputs.any():
        raise TokpackError(
            f"No record has text in {options.input_column!r}. Set {named('input_column')}."
        )
    if losses:
        warn(f"The input: {losses}.")
    return whole, held


def plan(options: VocabOptions, input: Input) -> tuple[list[InputUnit], Columns | None]:
    """The units, and the columns of text or ids to count, which are None for chats."""
    if options.output_column and options.input_column:
        pair = Columns((options.output_column,), named("output_column"), (options.input_column,))
        return plan_units(input, pair)["train"], pair
    if options.method != "frequency" and not (options.chat_option or _holds_chats(options, input)):
        raise TokpackError(
            f"{named('method', options.method)} needs pairs, and the input has no column of chats. "
            f"Set {named('input_column')} and {named('output_column')}."
        )
    if options.method == "frequency" and not options.chat_option:
        try:
            if plain := _plan_text(options, input):
                return plain
        except TokpackError:
            if options.text_column or not _holds_chats(options, input):
                raise
    counted = "prompts and answers" if _counts_prompts(options) else "answers"
    log.info(
        "Counting the %s of chats, with the template of %r.", counted, options.loaded_tokenizer.name
    )
    return plan_units(input, options.chat.columns)["train"], None


def _plan_text(options: VocabOptions, input: Input) -> tuple[list[InputUnit], Columns] | None:
    """The units and columns of plain text or ids, or None if the input holds chats."""
    name = options.text_column
    option = named("text_column")
    hint = option if name else f"{option}, or for chats {options.chat.columns.option}"
    either = Columns((name,) if name else _TEXT_OR_IDS, hint, takes_rows=True)
    units = plan_units(input, either)["train"]
    if name is None:
        first = _first_columns(input, units, either)
        if not any(name in first for name in either.content) and _holds_chats(options, input):
            return None
        name = "input_ids" if "input_ids" in first else "text"
    if name != "input_ids":
        return units, Columns((name,), option)
    log.info("Counting built rows, as ids of %r.", options.loaded_tokenizer.name)
    counts_all = options.text_column or _counts_prompts(options)
    layout = [column for column in LAYOUT_COLUMNS if column != "labels" or not counts_all]
    return units, Columns((name,), option, optional=tuple(layout), takes_rows=True)


def _holds_chats(options: VocabOptions, input: Input) -> bool:
    every = Columns(_TEXT_OR_IDS, named("text_column"), takes_rows=True, takes_all=True)
    found = list(_first_columns(input, plan_units(input, every)["train"], every))
    return any(spellings(name, found) for name in options.chat.columns.content)


def _first_columns(input: Input, units: list[InputUnit], columns: Columns) -> Collection[str]:
    """The columns of the first records, which decide how every batch is read."""
    batches = (batch for unit in units for batch in read_unit(input, unit, columns, Ledger()))
    return next((batch.columns for batch in batches if batch.columns), {})


def _counts_prompts(options: VocabOptions) -> bool:
    """Whether prompts count too, as a model cut down to a lossless map also reads with it."""
    return options.lossless and options.method == "frequency"


def _count_unit(
    options: VocabOptions, input: Input, columns: Columns | None, width: int, unit: InputUnit
) -> tuple[Tally, Tally, Ledger]:
    ledger = Ledger()
    batches = read_unit(input, unit, columns or options.chat.columns, ledger)
    if columns:
        return *tally_up(_text_pairs(options, columns, batches, ledger), width), ledger
    return *tally_up(_chat_pairs(options, batches, ledger), width), ledger


def _chat_pairs(
    options: VocabOptions, batches: Iterable[Records], ledger: Ledger
) -> Iterator[Pairs]:
    encoding = replace(options.chat, tokenizer=options.loaded_tokenizer)
    for records in batches:
        samples = encoding.encode(records, ledger)
        if _counts_prompts(options) or samples.loss_mask is None:
            yield Pairs(samples.ids)
        else:
            is_output = samples.loss_mask.values.astype(bool, copy=False)
            yield pairs_of_chats(samples.ids, is_output, options.method == "vocab_tailor")


def _text_pairs(
    options: VocabOptions, columns: Columns, batches: Iterable[Records], ledger: Ledger
) -> Iterator[Pairs]:
    tokenizer, special_text = options.loaded_tokenizer, options.special_tokens == "text"
    names = (*columns.content, *columns.extra)
    encodings = [TextEncoding(tokenizer=tokenizer, text_column=name) for name in names]
    for records in batches:
        for name in columns.names if columns.extra else ():
            # Either half of a record counts without the other.
            column = records.columns.get(name, [])
            if isinstance(column, list) or column.null_count:
                records.columns[name] = ["" if v is None else v for v in records.values(name)]
        halves = [each.tokenize(records, ledger, special_text=special_text) for each in encodings]
        records.skip(~np.any([half.lengths for half in halves], axis=0), "empty")
        if layout := columns.optional:
            yield Pairs(_documents_in_rows(halves[0].ids, records, layout, tokenizer))
        elif columns.extra:
            outputs, inputs = (half.only(records.live).ids for half in halves)
            yield pairs_of_columns(outputs, inputs, options.method == "vocab_tailor")
        else:
            yield Pairs(halves[0].only(records.live).ids)


def built_folder(options: VocabOptions) -> Built | None:
    """The output folder that is the whole input, if it is one."""
    patterns = [path for paths in options.patterns.values() for path in paths]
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


def _documents_in_rows(
    ids: Ragged, records: Records, names: Sequence[str], tokenizer: Tokenizer
) -> Ragged:
    """The supervised tokens of each document or piece. With no labels, all but the padding.

    `names` are the columns of the layout to use, where the records have them.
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
            f"The rows from {records.place(0)} are not built rows: {first_line(error)}. Fix them, "
            f"or set {named('text_column', 'input_ids')} to pass over the labels."
        ) from error
    edges = np.append(np.flatnonzero(layout.starts_document), len(is_counted))
    return Ragged(values, offsets_of(is_counted)[edges])
