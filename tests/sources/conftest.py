import pytest

from tokpack.core.errors import warn
from tokpack.core.ledger import Ledger
from tokpack.sources.columns import Columns
from tokpack.sources.inputs import InputOptions
from tokpack.sources.reading import read_unit
from tokpack.sources.units import plan_units

IDS = "{s: [r['input_ids'] for r in rows] for s, rows in tokpack.load_dataset('packed_text', **options).items()}"


@pytest.fixture
def read():
    """The documents that the builders would be given for one split. Counts are warned of."""

    def read(data_files=None, split="train", **keywords):
        input, columns = (
            InputOptions(data_files=data_files, **keywords).find(),
            Columns(("text",), "text_column"),
        )
        ledger = Ledger()
        texts = [
            text
            for unit in plan_units(input, columns)[split]
            for records in read_unit(input, unit, columns, ledger)
            for text, is_live in zip(records.values("text"), records.live, strict=True)
            if is_live
        ]
        input.name_lines(ledger)
        for loss in Ledger(counts=ledger.counts, examples=ledger.examples).losses():
            warn(loss)
        return texts

    return read


@pytest.fixture
def ids(client, tiny):
    """Each split's documents, as the Hub's client loads them."""
    shared = {"tokenizer": tiny, "packing": "none", "short_rows": "keep"}
    return lambda **options: client(IDS, options=shared | options)


@pytest.fixture
def build(client, tiny):
    """A build in the Hub's client."""

    def build(**options):
        options = {"tokenizer": tiny, "seq_len": 8, "out": "out", "workers": 1} | options
        return client("tokpack.build('packed_text', **options)", options=options)

    return build
