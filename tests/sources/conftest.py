import pytest

from tokpack._ledger import Ledger
from tokpack.sources.columns import Columns
from tokpack.sources.inputs import InputOptions
from tokpack.sources.plan import plan_units
from tokpack.sources.reading import read_unit


@pytest.fixture
def read():
    """The documents that the builders would be given for one split."""

    def read(data_files=None, split="train", **keywords):
        options, columns = (
            InputOptions(data_files=data_files, **keywords),
            Columns(("text",), "text_column"),
        )
        return [
            text
            for unit in plan_units(options, columns)[split]
            for records in read_unit(options, unit, columns, Ledger())
            for text, is_live in zip(records.values("text"), records.live, strict=True)
            if is_live
        ]

    return read
