"""The recipe of `packed_chat`. A `schema` adds normalised answers, and `Scaffold` on the rows."""

import dataclasses
import functools
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from tokpack.chat.conversations import Note
from tokpack.chat.encoding import ChatEncoding, Rewrite
from tokpack.chat.kept_columns import kept_schema
from tokpack.core.errors import TokpackError, named, refuse, shorten
from tokpack.core.ledger import Ledger
from tokpack.documents.encoding import Encoding
from tokpack.documents.part import Part
from tokpack.packing.chat import ChatPacking
from tokpack.packing.documents import ORIGINS
from tokpack.processors.processor import Processor
from tokpack.processors.scaffold import Scaffold
from tokpack.processors.scaffold.options import ScaffoldOptions
from tokpack.processors.scaffold.outline import InvalidAnswer
from tokpack.processors.scaffold.processor import INVALID_REMEDY
from tokpack.processors.scaffold.schema import SCHEMA_FILE
from tokpack.recipes.mixable import MixableRecipe
from tokpack.sources.plan import plan_units
from tokpack.sources.records import Records
from tokpack.sources.source import BadRecord

_BATCHES_FOR_TYPES = 32


class PackedChatRecipe(MixableRecipe):
    """Conversations with loss masks that are right on stock chat templates."""

    BUILDER = "packed_chat"

    encoding: ChatEncoding
    packing: ChatPacking
    scaffold: ScaffoldOptions

    def check(self) -> None:
        super().check()
        scaffold, packing, kept = self.scaffold, self.packing, self.encoding.keep_columns
        if not scaffold.schema and (idle := scaffold.changed()):
            raise TokpackError(
                f"{named(min(idle))} has no effect without a schema. Set {named('schema')}, or for "
                f"plain blocks use {named('blocks', python='Blocks')}."
            )
        if scaffold.schema and packing.align is None:
            self.set("packing", dataclasses.replace(packing, align=scaffold.block_size))
        if scaffold.schema and packing.overflow == "truncate" and scaffold.on_invalid == "error":
            raise TokpackError(
                f"{named('overflow', 'truncate')} cuts answers off, which leaves no JSON for the "
                f"schema. Set {named('overflow', 'drop')}, or {named('on_invalid', 'blocks')} to "
                "give those plain blocks."
            )
        part = next((part for part in self.given_parts if part.builder), None)
        if part and (kept or scaffold.schema):
            refuse(
                f"The part {part.name!r} is text, which has no {'columns to keep' if kept else 'answers'}. "
                f"Leave out the part or {named('keep_columns' if kept else 'schema')}.",
                *part.keys("builder"),
            )
        if kept and packing.packing != "none":
            raise TokpackError(
                f"{named('keep_columns')} needs a sample a row. Set {named('packing', 'none')}."
            )
        if taken := {*packing.schema.names, *ORIGINS.names} & set(kept):
            raise TokpackError(
                f"{named('keep_columns')} names {min(taken)!r}, which the rows have themselves."
            )

    def settled_encoding(self, encoding: Encoding) -> Encoding:
        if not encoding.HAS_LABELS:
            return super().settled_encoding(encoding)
        rewrite = None
        if schema := self.scaffold.schema:
            change = functools.partial(_normalized, self._scaffold)
            rewrite = Rewrite(
                change, self._scaffold.settings(), (schema.fill_token, *schema.remove)
            )
        fields: dict[str, Any] = {"rewrite": rewrite, "kept": self._kept}
        return dataclasses.replace(super().settled_encoding(encoding), **fields)

    @property
    def extra_columns(self) -> list[pa.Field]:
        return [*(self._kept or []), *super().extra_columns]

    @property
    def steps(self) -> tuple[Processor, ...]:
        return (self._scaffold, *self.processors) if self.scaffold.schema else self.processors

    def stand_ins(self) -> dict[str, Any]:
        values = super().stand_ins()
        # The output folder holds copies of these two.
        if schema := self.scaffold.schema:
            values["schema"] = schema.name if schema.is_preset else SCHEMA_FILE
        if template := self.encoding.chat_template:
            copy = "tokenizer/chat_template.jinja"
            values["chat_template"] = copy if self.encoding.has_template else template
        return values

    @functools.cached_property
    def _kept(self) -> pa.Schema | None:
        if not self.encoding.keep_columns:
            return None

        def first_batches(part: Part) -> Iterator[Records]:
            encoding = dataclasses.replace(part.encoding, tokenizer=self.loaded_tokenizer)
            part = dataclasses.replace(part, encoding=encoding)
            units = chain.from_iterable(plan_units(part.input.inputs, part.columns).values())
            batches = (records for unit in units for records in part.records(unit, Ledger()))
            return islice(batches, _BATCHES_FOR_TYPES)

        batches = chain.from_iterable(map(first_batches, self.given_parts))
        return kept_schema(self.encoding.keep_columns, batches)

    @functools.cached_property
    def _scaffold(self) -> Scaffold:
        options = {name: getattr(self.scaffold, name) for name in ScaffoldOptions.declared()}
        return Scaffold(self.loaded_tokenizer, **options)


def _normalized(scaffold: Scaffold, answer: str, note: Note) -> str:
    try:
        return scaffold._normalize(answer, note)
    except InvalidAnswer as error:
        raise BadRecord(
            f"has the answer {shorten(answer, 40)}, which {error}. {INVALID_REMEDY}"
        ) from None
