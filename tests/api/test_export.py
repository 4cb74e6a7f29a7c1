import datasets
import pyarrow.parquet as pq
import pytest

import tokpack
from tokpack import TokpackError

from support import call_cli, folder_rows


def mdlm_cache(rows, start=0):
    ids, mask = (datasets.Sequence(datasets.Value(kind)) for kind in ("int32", "float32"))
    columns = {
        "input_ids": [[50256, start + i, 50256] for i in range(rows)],
        "attention_mask": [[1.0, 1.0, float(i % 2)] for i in range(rows)],
    }
    return datasets.Dataset.from_dict(
        columns, datasets.Features(input_ids=ids, attention_mask=mask)
    )


def test_a_saved_cache_exports_unchanged():
    cache = datasets.DatasetDict(train=mdlm_cache(50), validation=mdlm_cache(7, 100))
    cache.save_to_disk("cache.dat", num_shards={"train": 3, "validation": 1})
    call_cli("export", "cache.dat", "--out", "out", "--unit-bytes", 500)
    opened = datasets.load_dataset("out", cache_dir="opened")
    assert list(opened) == ["train", "validation"]
    for name, rows in cache.items():
        assert opened[name].to_list() == rows.to_list() and opened[name].features == rows.features
    provenance = tokpack.verify("out", against="cache.dat", sample=None)
    shards = provenance["splits"]["train"]["shards"]
    assert len(shards) > 2 and provenance["splits"]["train"]["ledger"]["pad_tokens"] == 25
    assert (
        provenance["sources"]["train"][0]["fingerprint"]
        == datasets.load_from_disk("cache.dat")["train"]._fingerprint
    )
    assert not pq.read_schema(f"out/{shards[0]['path']}").metadata
    with pytest.raises(TokpackError, match="differs"):
        tokpack.verify(
            "out", against={"train": mdlm_cache(50, 1), "validation": mdlm_cache(7, 100)}
        )


def test_selections_other_columns_and_separate_caches(tiny):
    rows = datasets.Dataset.from_dict(
        {"input_ids": [[1], [2, 3], []], "id": ["a", "b", "c"], "score": [0.5, float("nan"), 1.0]}
    )
    rows.save_to_disk("saved")
    tokpack.export(
        {"train": rows.select([2, 0]), "test": "saved"}, tokenizer=tiny, unit_bytes=1, out="out"
    )
    assert folder_rows("out") == rows.select([2, 0]).to_list()
    assert [row["id"] for row in datasets.load_dataset("out", cache_dir="opened")["test"]] == [
        "a",
        "b",
        "c",
    ]
    assert tokpack.verify("out")["tokenizer"]["size"] == 100


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a"]}, "no column input_ids.*It has 'text'"),
        ({"input_ids": [[1], None]}, "null ids"),
        ({"input_ids": [[100]]}, "outside 0 to 99"),
        ({"input_ids": []}, "no rows"),
    ],
)
def test_what_is_not_rows_is_refused(tiny, columns, message):
    with pytest.raises(TokpackError, match=message):
        tokpack.export(datasets.Dataset.from_dict(columns), tokenizer=tiny, out="out")


def test_class_names_and_fixed_lengths_are_kept():
    features = datasets.Features(
        input_ids=datasets.Sequence(datasets.Value("uint16"), length=2),
        label=datasets.ClassLabel(names=["no", "yes"]),
    )
    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2]], "label": [1]}, features)
    tokpack.export(rows, out="out")
    tokpack.verify("out", against=rows)
    assert datasets.load_dataset("out", cache_dir="opened")["train"].features == features


def test_a_type_that_parquet_lacks_is_refused_by_its_column():
    rows = mdlm_cache(1).add_column("at", [0]).cast_column("at", datasets.Value("timestamp[s]"))
    with pytest.raises(TokpackError, match=r"column 'at' as timestamp\[ms\]"):
        tokpack.export(rows, out="out")
