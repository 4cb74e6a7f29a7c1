"""A part: an input, and the encoding that turns its records into documents."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, named, printable
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged
from tokpack.documents.encoding import Encoding
from tokpack.documents.groups import group_key
from tokpack.documents.keys import document_keys, hashes_of
from tokpack.documents.pretokenized import decoded, id_bytes, token_documents
from tokpack.documents.text_bytes import with_text_bytes
from tokpack.identity.user_code import state_warning
from tokpack.packing.documents import Documents, origin_columns
from tokpack.sources.columns import Columns
from tokpack.sources.inputs import Input
from tokpack.sources.reading import InputUnit, checksum_unit, read_unit
from tokpack.sources.records import Records, is_null
from tokpack.sources.source import Source
from tokpack.sources.token_files import IDS


@contextmanager
def in_part(name: str | None) -> Iterator[None]:
    """Name a part of a mix in the errors that come from it."""
    try:
        yield
    except TokpackError as error:
        if name and (words := printable(f"part {name!r}")) not in str(error):
            error.args = (f"{error}\nThat is in the {words}.",)
        raise


@dataclasses.dataclass(frozen=True)
class Part:
    input: Input
    encoding: Encoding
    name: str | None = None  # Only the parts of a mix have names.
    split_by: str | None = None  # The value of `validation_by`, where it is in effect.
    optional_column: str | None = None  # One more to read, where the records have it.

    @functools.cached_property
    def columns(self) -> Columns:
        eos_id = self.encoding.loaded_tokenizer.role_ids.get("eos")
        columns = dataclasses.replace(self.encoding.columns, takes_tokens=True, eos_id=eos_id)
        if (name := self.optional_column) and name != self.encoding.PROMPT:
            optional = (*columns.optional, name, name.partition(".")[0])
            columns = dataclasses.replace(columns, optional=optional)
        is_column = self.split_by and self.split_by != self.encoding.PROMPT
        return columns.with_paths([str(self.split_by)]) if is_column else columns

    @property
    def splits(self) -> list[str]:
        held_out = {"train": ["validation"]} if self.input.options.validation_docs else {}
        return [n for name in self.input.splits for n in (name, *held_out.get(name, []))]

    def sources(self, unit: InputUnit) -> list[Source]:
        """The source of each of the unit's extents."""
        sources = self.input.splits[unit.origin]
        return [sources[extent.source] for extent in unit.extents]

    def checksum(self, unit: InputUnit) -> str | None:
        return checksum_unit(self.input, unit, self.columns)

    def in_errors(self) -> AbstractContextManager[None]:
        return in_part(self.name)

    def records(
        self, unit: InputUnit, ledger: Ledger, checks_filters: bool = True
    ) -> Iterator[Records]:
        yield from read_unit(self.input, unit, self.columns, ledger, checks_filters)
        for code in {source.stateful_code for source in self.sources(unit)} - {None}:
            ledger.examples["the script's state"] = state_warning(str(code))

    def encode(self, records: Records, ledger: Ledger, with_keys: bool) -> Documents:
        encoding = self.encoding
        contents: Iterable[Any] = ()
        if IDS in records.columns:
            found = token_documents(records, encoding, ledger)
            contents = id_bytes(records.columns[IDS]) if with_keys else ()
        elif with_keys:
            found, contents = encoding.encode_with_contents(records, ledger)
        else:
            found = encoding.encode(records, ledger)
        owners = np.arange(len(found)) if found.of_records is None else found.of_records
        keys = None
        if with_keys:
            keys = document_keys(found.ids, hashes_of(contents)[owners], encoding.loaded_tokenizer)
        return dataclasses.replace(
            found, keys=keys, of_records=owners, place=lambda i: records.place(owners[i])
        )

    def split_contents(self, records: Records) -> list[bytes] | None:
        return None if IDS in records.columns else self.encoding.split_contents(records)

    def texts(self, records: Records) -> list[list[str]]:
        """What each live record says, as one text or as a text for each turn."""
        if IDS in records.columns:
            return decoded(self.encoding.loaded_tokenizer, Ragged.from_arrow(records.columns[IDS]))
        return self.encoding.texts(records)

    def group_values(self, records: Records, column: str) -> list[Any]:
        """Each record's value in a column that `validation_by` names, or None."""
        is_prompt = column == self.encoding.PROMPT and IDS not in records.columns
        values = self.encoding.prompts(records) if is_prompt else records.nested(column)
        return [None if is_null(value) or value == "" else value for value in values]

    def groups(self, records: Records) -> list[bytes]:
        """Each record's value of `split_by`, which is the same in every format."""
        values = self.group_values(records, str(self.split_by))
        lacking = np.flatnonzero([value is None for value in values] & records.live)
        if len(lacking):
            raise TokpackError(
                f"{records.place(int(lacking[0]))} has no {self.split_by!r}, so its split cannot be "
                f"told. Check {named('validation_by')}, or skip such records with {named('filters')}."
            )
        return list(map(group_key, values))

    def documents(
        self, unit: InputUnit, ledger: Ledger, origins: bool = False, with_keys: bool = False
    ) -> Iterator[Documents]:
        sources = self.input.splits[unit.origin]
        names = pa.array([source.name for source in sources]) if origins else pa.nulls(0)
        for records in self.records(unit, ledger):
            found = self.encode(records, ledger, with_keys)
            if unit.split != "train":
                sizes = self.encoding.text_bytes(records)[found.of_records]
                found = with_text_bytes(found, sizes, self.encoding.loaded_tokenizer)
            if origins:
                owners = found.of_records
                found = found.with_columns(
                    origin_columns(names.take(records.sources[owners]), records.numbers[owners])
                )
            yield found
