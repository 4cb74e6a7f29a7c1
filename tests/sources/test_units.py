from pathlib import Path

import pytest

import tokpack
from tokpack.builders import PackedText

from support import (
    prose,
    write_jsonl,
    write_parquet,
)


def test_twenty_thousand_tiny_files_share_a_shard_and_one_padded_row():
    Path("in").mkdir()
    for number in range(20_000):
        Path(f"in/{number}.txt").write_text(f"Note {number}")
    (split,) = tokpack.build("packed_text", "in", out="out")["splits"].values()
    assert len(split["shards"]) == 1 and split["ledger"]["documents"] == 20_000
    assert split["ledger"]["pad_tokens"] < 1024


@pytest.mark.parametrize("name", ["one.jsonl", "one.parquet"])
def test_one_large_file_gives_even_units_even_as_one_row_group(name):
    texts = [f"{i} {text}" for i, text in enumerate(prose(20_000))]
    path = write_jsonl(name, texts) if name == "one.jsonl" else write_parquet(name, texts)
    weights = [
        unit.weight
        for unit in PackedText(data_files=path, unit_bytes=500_000)._planned().units["train"]
    ]
    assert len(weights) >= 6 and max(weights) <= 2.1 * min(weights)
