import pytest

import tokpack


@pytest.fixture
def ids(tiny):
    """The documents of a builder's train split."""

    def ids(builder, **options):
        options = {"tokenizer": tiny, "packing": "none", "short_rows": "keep"} | options
        return [row["input_ids"][:-1] for row in tokpack.load_dataset(builder, **options)["train"]]

    return ids
