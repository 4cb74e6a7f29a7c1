"""The records of evaluation files, as benchmarks ship them, each as its strings in order."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, count
from typing import Any

from tokpack.core import limits
from tokpack.core.errors import TokpackError, listing, named
from tokpack.core.hashing import sha256
from tokpack.core.ledger import Ledger
from tokpack.mixing.decontamination.built_folders import decoded_texts, held_out_files
from tokpack.sources.columns import ALL_COLUMNS, spellings
from tokpack.sources.files import FileSource, NotText
from tokpack.sources.inputs import Input, InputOptions
from tokpack.sources.json_files import JsonFile
from tokpack.sources.reading import reading
from tokpack.sources.records import Records, bad_record
from tokpack.sources.source import BadRecord, Block, in_blocks
from tokpack.sources.text_files import CsvFile, TextFile
from tokpack.sources.token_files import TokenFile

# The corpus's options that apply to a file which cannot be read without them. Its `encoding` never
# does: a wrong one may raise no error, and then nothing would match.
READING = ("input_format", "delimiter", "csv_quotes", "on_bad_record")
_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass
class EvaluationFile:
    source: FileSource
    records: list[list[str]]
    fields: list[str]  # For each string of all the records, its key, or "" if it has none.
    is_one_text: bool  # Whether all its records joined are one more.

    @property
    def size(self) -> int:
        return sum(len(text) for record in self.records for text in record)


def find_files(patterns: tuple[str, ...], given: InputOptions) -> Input:
    """The corpus's `input_format` applies only where the files' names fail."""
    access = {"token": given.token, "storage_options": given.storage_options}
    patterns = tuple(url for pattern in patterns for url in held_out_files(pattern, given))
    with suppress(TokpackError):
        return InputOptions(data_files=patterns, **access).find()
    return InputOptions(data_files=patterns, input_format=given.input_format, **access).find()


def content_hashes(files: Input) -> list[str]:
    """The SHA-256 of each file, by which a later stage knows it under any name."""
    sources, hashes = [source for source in files if isinstance(source, FileSource)], []
    _check_size(sum(source.size for source in sources))
    for source in sources:
        with reading(source), source.open_stored() as stored:
            hashes.append(sha256(stored.read()))
    return hashes


def read_files(files: Input, given: InputOptions, columns: Collection[str]) -> list[EvaluationFile]:
    sources = [source for source in files if isinstance(source, FileSource)]
    advised = {name: value for name, value in given.changed().items() if name in READING}
    found, room, seen = [], limits.EVALUATION_BYTES, set[str]()
    for source in sources:
        try:
            file = _read(source, columns, seen, room, skips_bad=False)
        except TokpackError:
            if not advised:
                raise
            again = dataclasses.replace(files.options, data_files=source.url, **advised)
            (other,) = again.find()
            file = _read(other, columns, seen, room, again.on_bad_record == "skip")
        found.append(dataclasses.replace(file, source=source))
        room -= file.size
    if unseen := [name for name in columns if name not in seen]:
        raise TokpackError(
            f"No evaluation file has the field {listing(unseen)}. Check "
            f"{named('decontaminate_columns')}."
        )
    return found


def _read(
    source: Any, columns: Collection[str], seen: set[str], room: int, skips_bad: bool
) -> EvaluationFile:
    records: list[list[str]] = []
    fields: list[str] = []
    for record in _records(source, columns, skips_bad):
        records.append(_strings_in(record, columns, seen, fields))
        room -= sum(map(len, records[-1])) + 16  # Empty records take room too.
        _check_size(limits.EVALUATION_BYTES - room)
    if isinstance(source, JsonFile) and len(records) == 1:
        fields = []
        inner = (_strings_in(each, columns, seen, fields) for each in _records_in(record))
        return EvaluationFile(source, list(filter(None, inner)), fields, is_one_text=True)
    return EvaluationFile(source, records, fields, isinstance(source, TextFile))


def _records(source: FileSource, columns: Collection[str], skips_bad: bool) -> Iterator[Any]:
    """The file's records, with None for a bad one that is skipped."""
    with reading(source):
        if isinstance(source, TokenFile) and source.built:
            yield from decoded_texts(source, source.built)
            return
        with source.open_stored() as stored:
            if stored.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise TokpackError(
                    f"{source.label} is a Git LFS pointer, and not the file itself. Run `git lfs "
                    "pull`, or download the file."
                )
        try:
            for block in _blocks(source, columns):
                yield from (_parsed(block, i, skips_bad) for i in range(len(block.items)))
        except NotText as error:
            raise TokpackError(
                f"{source.label} {error.args[0]}. Save it as UTF-8 with no NULs, since "
                f"{named('encoding')} does not apply to evaluation files."
            ) from error


def _parsed(block: Block, index: int, skips_bad: bool) -> Any:
    try:
        return block.parse(block.items[index])
    except NotText:
        raise
    except BadRecord as error:
        if not skips_bad:
            raise bad_record(block.place(index), str(error)) from None
        return None


def _records_in(value: Any) -> list[Any]:
    """The records in a JSON object, which holds them in a list or by their ids. Each keeps its keys."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return value if len(value) > 1 else _records_in(value[0])
    if not isinstance(value, dict):
        return [value]
    if len(value) > 1 and all(isinstance(item, dict) for item in value.values()):
        return [{key: item} for key, item in value.items()]
    inner = [{key: record} for key, item in value.items() for record in _records_in(item)]
    return inner if len(inner) > len(value) else [value]


def _blocks(source: FileSource, columns: Collection[str]) -> Iterator[Block]:
    """A file's blocks. A record may be any JSON value, a line of text or a CSV file's first line."""
    if isinstance(source, TextFile):
        yield from in_blocks(source.lines(), f"{source.label}, line")
    elif isinstance(source, CsvFile):
        header = [cell.strip() for cell in next(source.rows(), ([], 0, 0))[0]]
        if not (columns or all(re.fullmatch(r"([^\W\d]\w*)?", cell) for cell in header)):
            header = []

        def parse(cells: list[str]) -> Any:
            others = (f"column {number}" for number in count(len(header) + 1))
            names = header if columns else chain(header, others)
            return [{name: cell} for name, cell in zip(names, cells, strict=False)]

        yield from in_blocks(source.rows(), f"{source.label}, line", parse)
    else:
        for segment in source.segments(source.size + 1):
            for block in source.read(segment.start, segment.stop, ALL_COLUMNS):
                if not isinstance(block.items, list):
                    table = Records([block], ALL_COLUMNS, Ledger(), skip_bad=False)
                    rows = zip(*map(table.values, table.columns), strict=True)
                    items = [dict(zip(table.columns, row, strict=True)) for row in rows]
                    block = dataclasses.replace(block, items=items)
                yield block


def _strings_in(
    record: Any, columns: Collection[str], seen: set[str], fields: list[str]
) -> list[str]:
    """A record's strings under a key in `columns`, at any depth. A line of text counts whole.

    The key of each is added to `fields`.
    """
    strings = []
    waiting: list[tuple[Any, tuple[str, ...], bool]] = [
        (record, (), not columns or isinstance(record, str))
    ]
    while waiting:
        value, path, is_wanted = waiting.pop()
        if isinstance(value, bytes):
            with suppress(UnicodeError):  # Or else it is an image, or the like.
                value = value.decode()
        if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, str):
            if value and is_wanted:
                strings.append(value)
                fields.append(path[-1] if path else "")
        elif isinstance(value, list | tuple):
            waiting += [(item, path, is_wanted) for item in reversed(value)]
        elif isinstance(value, dict):
            keys = _keys_named(columns, path, value, seen) if columns else ()
            for key, item in reversed(value.items()):
                waiting.append((item, (*path, key), is_wanted or key in keys))
    return strings


def _keys_named(
    columns: Collection[str], path: tuple[str, ...], fields: dict[str, Any], seen: set[str]
) -> list[str]:
    """The keys of `fields`, which lie at `path`, that `columns` name. A dotted name may end a path."""
    keys, here = [], "".join(f".{key}" for key in path).casefold()
    for name in columns:
        parent, _, last = name.rpartition(".")
        is_inside = parent and here.endswith(f".{parent.casefold()}")
        if found := spellings(last if is_inside else name, list(fields)):
            keys += found
            seen.add(name)
    return keys


def _check_size(size: int) -> None:
    if size > limits.EVALUATION_BYTES:
        raise TokpackError(
            f"The files of {named('decontaminate')} hold over "
            f"{limits.EVALUATION_BYTES // limits.MIB} MiB. Give only their test splits."
        )
