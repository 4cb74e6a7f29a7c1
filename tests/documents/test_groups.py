"""A group of `validation_by` lies on one side, however each file spells it."""

import datetime
import unicodedata
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import xxhash

import tokpack

from support import write_jsonl, write_parquet

NUMBERS = range(1, 41)
START = datetime.datetime(2024, 1, 1, 10, 30)
MOMENTS = [START + datetime.timedelta(days=n) for n in NUMBERS]
DAYS = [moment.date() for moment in MOMENTS]
NAMES = [f"Zoë {n}" for n in NUMBERS]
PARIS = datetime.timezone(datetime.timedelta(hours=1))


def held_out(tiny, path):
    options = {"validation_fraction": 0.5, "validation_by": "group", "origins": True}
    rows = tokpack.load_dataset("packed_text", data_files=path, tokenizer=tiny, **options)
    return sorted(record for row in rows["validation"] for record in row["doc_record"])


@pytest.mark.parametrize(
    "groups, in_csv, in_parquet",
    [
        (NUMBERS, [f"{n}.0" for n in NUMBERS], [Decimal(f"{n}.00") for n in NUMBERS]),
        (
            [n + 0.5 for n in NUMBERS],
            [f"{n}.50" for n in NUMBERS],
            [Decimal(f"{n}.500") for n in NUMBERS],
        ),
        ([m.isoformat() for m in MOMENTS], [f"{m}Z" for m in MOMENTS], MOMENTS),
        (
            [m.isoformat() for m in MOMENTS],
            [f"{m}.000" for m in MOMENTS],
            [m.replace(tzinfo=datetime.UTC).astimezone(PARIS) for m in MOMENTS],
        ),
        (NUMBERS, [f" {n}" for n in NUMBERS], NUMBERS),
        (
            [n + 0.1 for n in NUMBERS],
            [f"{n}.1" for n in NUMBERS],
            [np.float32(n + 0.1) for n in NUMBERS],
        ),
        (list(map(str, DAYS)), [f"{day} 00:00:00" for day in DAYS], DAYS),
        (NAMES, [unicodedata.normalize("NFD", name) for name in NAMES], NAMES),
    ],
)
def test_a_group_has_the_side_of_its_plain_spelling_in_every_format(
    tiny, groups, in_csv, in_parquet
):
    expected = [
        n for n, g in enumerate(groups) if xxhash.xxh3_64_intdigest(str(g).encode()) < 2**63
    ]
    Path("a.csv").write_text("text,group\n" + "".join(f"1,{group}\n" for group in in_csv))
    write_jsonl("a.jsonl", [{"text": "1", "group": group} for group in groups])
    write_parquet("a.parquet", ["1"] * len(groups), group=in_parquet)
    assert [held_out(tiny, f"a.{end}") for end in ("jsonl", "csv", "parquet")] == [expected] * 3
