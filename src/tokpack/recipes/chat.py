"""The recipe of `packed_chat`."""

import dataclasses

from tokpack.chat.encoding import ChatEncoding
from tokpack.core.errors import TokpackError, named, refuse
from tokpack.mixing.options import MixOptions
from tokpack.packing.chat import ChatPacking
from tokpack.packing.documents import ORIGINS
from tokpack.processors.scaffold.options import ScaffoldOptions
from tokpack.recipes.documents import DocumentRecipe


class PackedChatRecipe(DocumentRecipe):
    """Conversations with loss masks that are right on stock chat templates."""

    BUILDER = "packed_chat"

    encoding: ChatEncoding
    ordering: MixOptions
    packing: ChatPacking
    scaffold: ScaffoldOptions

    def check(self) -> None:
        super().check()
        scaffold, packing, kept = self.scaffold, self.packing, self.encoding.keep_columns
        if not scaffold.schema and (unused := scaffold.changed()):
            raise TokpackError(
                f"{named(min(unused))} has no effect without a schema. Set {named('schema')}, or for "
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
        part = next((part for part in self.parts if part.builder), None)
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
