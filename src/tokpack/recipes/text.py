"""The recipes of `packed_text` and `openwebtext`."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from tokpack.core.errors import TokpackError, named, refuse, unsetting
from tokpack.core.options import count_of, option
from tokpack.documents.arrangement import WindowOptions
from tokpack.documents.text import PlainEncoding, TextEncoding
from tokpack.mixing.options import MixOptions
from tokpack.packing.text import FramedPacking, TextPacking
from tokpack.processors.flags import flag_values
from tokpack.recipes.documents import DocumentRecipe
from tokpack.sources.inputs import InputOptions


class PackedTextRecipe(DocumentRecipe):
    """Any corpus with any tokenizer, packed without silent loss."""

    BUILDER = "packed_text"
    HAS_DOCUMENTS = True

    encoding: PlainEncoding
    ordering: MixOptions
    packing: TextPacking
    shard_tokens: int = option(
        100_000_000,
        "Tokens a file, in the format llmc.",
        convert=count_of("shard_tokens", 2**31 - 1),
        cli="text",
    )

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        """A mix with chats packs by best fit by default, since joining would cut answers off."""
        mixing = MixOptions.from_keywords({"mix": keywords.get("mix")})
        if _chat_parts(mixing) and not keywords.get("packing"):
            keywords = {**keywords, "packing": "best_fit"}
        return super().from_keywords(keywords, also_known, **fields)

    def check(self) -> None:
        if not self.file_format.holds_rows:
            self._check_unpacked()
        elif self.packing.seq_len is None:
            refuse(
                f"{named('seq_len', None)} is for a format that is not packed, such as "
                f"{named('format', 'megatron')}. Set that, or give a length.",
                "seq_len",
            )
        super().check()
        if "shard_tokens" in self.changed() and not self.file_format.cuts_shards:
            refuse(
                f"{named('shard_tokens')} is for the format llmc. Set that, or use "
                f"{named('unit_bytes')}.{unsetting({'shard_tokens': None})}",
                "shard_tokens",
            )

    def _check_unpacked(self) -> None:
        """Refuse what is only for rows, and say at once how to unset all of it."""
        for name in _chat_parts(self.mixing):
            refuse(
                f"The format {self.format} cannot hold the labels of the part {name!r}. Set "
                f"{named('format', 'parquet')}.",
                *("mix", name, "builder"),
            )
        # No length and no packing are just what the format means.
        unused = {k: v for k, v in self.packing.changed().items() if v not in (None, "none")}
        self.set("packing", TextPacking())
        columns = flag_values(self.processors) or {}
        columns |= {"origins": True} if self.ordering.origins else {}
        remedy = unsetting({k: False if v is True else None for k, v in (unused | columns).items()})
        if self.processors:
            raise TokpackError(
                f"The format {self.format} holds plain documents. Build it with no processors.{remedy}"
            )
        if unused:
            names = " and ".join(map(named, sorted(unused)))
            raise TokpackError(
                f"The format {self.format} is not packed, so leave out {names}.{remedy}"
            )
        if columns:
            refuse(
                f"The format {self.format} has no columns for {named('origins')}. Use parquet.{remedy}",
                "origins",
            )


def _chat_parts(mixing: MixOptions) -> list[str]:
    parts = (mixing.mix or {}).items()
    return [name for name, part in parts if part.get("builder") == "packed_chat"]


class OpenWebTextInput(InputOptions):
    def check(self) -> None:
        if self.data_files is None and self.dataset is None and self.supplier is None:
            self.set("dataset", "Skylion007/openwebtext")
            if not self.dataset_revision:
                self.set("dataset_revision", "b4325f019c648b1641a1784748667e8b74e5e064")
            if self.validation_docs is None:
                self.set("validation_docs", 100_000)
        super().check()


class OpenWebTextRecipe(DocumentRecipe):
    """MDLM's OpenWebText recipe: framed 1024-token rows, from any text.

    documents  a a E | b E | c c c E | ...        each followed by EOS
    window     a a E b E c c c E ...              `window_docs` documents, joined
    rows       B a a E b E | B E c c c E | E      payloads of seq_len - 2 in a frame; a remainder
    """

    BUILDER = "openwebtext"

    input: OpenWebTextInput
    encoding: TextEncoding
    ordering: WindowOptions
    packing: FramedPacking
