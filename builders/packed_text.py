"""Any corpus with any tokenizer, packed into rows that record where their documents end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from tokpack._ledger import Ledger
from tokpack._options import option
from tokpack.builders._builder import RowBuilder
from tokpack.builders._text_recipe import TextRecipe
from tokpack.packing.concat import concatenate
from tokpack.packing.documents import Documents, delimit
from tokpack.sources.unit import Unit


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _Recipe(TextRecipe):
    BUILDER = "packed_text"

    packing: Literal["concat"] = option("concat", "How documents share rows.")
    short_rows: Literal["pad", "keep", "drop"] = option(
        "pad", "What becomes of a row that is not full."
    )
    doc_bos: bool | None = option(
        None, "Start each document with BOS. Default: as the tokenizer does."
    )
    doc_eos: bool = option(True, "End each document with EOS.")

    @property
    def packed_schema(self) -> pa.Schema:
        return pa.schema({"input_ids": pa.list_(pa.int32()), "seq_lengths": pa.list_(pa.int32())})

    def pack(self, unit: Unit, ledger: Ledger) -> Iterator[pa.Table]:
        documents = self.documents(unit, ledger)
        for rows in concatenate(
            documents, self.seq_len, ledger, drop_short_row=self.short_rows == "drop"
        ):
            if self.short_rows == "pad":
                rows = rows.padded(self.seq_len, self.pad_id, ledger)
            columns = [rows.content.ids.to_arrow(), rows.seq_lengths.to_arrow()]
            yield pa.table(columns, schema=self.packed_schema)

    def documents(self, unit: Unit, ledger: Ledger) -> Iterator[Documents]:
        with_bos = self.encoder.adds_bos if self.doc_bos is None else self.doc_bos
        bos_id = self.encoder.role_id("bos", "set doc_bos=False") if with_bos else None
        eos_id = self.encoder.role_id("eos", "set doc_eos=False") if self.doc_eos else None
        for records in self.records(unit, ledger):
            documents = self.tokenize(records, ledger, special_text=True)
            records.skip(documents.lengths == 0, "empty")
            yield delimit(documents, records.live, bos_id, eos_id, ledger, unless_present=True)


class PackedText(RowBuilder):
    """Any corpus with any tokenizer, packed without silent loss.

    >>> import datasets, tokpack
    >>> ids = datasets.Dataset.from_dict({"text": [[1, 2], [3, 4, 5]]})
    >>> tokpack.load_dataset("packed_text", dataset=ids, seq_len=4, doc_eos=False)["train"].to_dict()
    {'input_ids': [[1, 2, 3, 4], [5, 50256, 50256, 50256]], 'seq_lengths': [[2, 2], [1]]}
    """

    RECIPE = _Recipe
