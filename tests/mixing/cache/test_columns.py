"""Labels, kept columns and origins come through the cache with their documents."""

import pytest
from click.testing import CliRunner
from mixing.mixed import pieces

import tokpack
from tokpack.cli import app

from support import (
    EOS,
    SMOL,
    folder_rows,
    write_jsonl,
    write_parquet,
)


def test_chat_keeps_its_labels_and_kept_columns(build):
    def chat(n):
        turns = [
            {"role": "user", "content": "Count " * n},
            {"role": "assistant", "content": f"{n}"},
        ]
        return {"messages": turns, "n": n}

    options = {"data_files": write_jsonl("a.jsonl", map(chat, range(30))), "tokenizer": SMOL}
    options |= {"packing": "none", "keep_columns": "n", "split": "train", "origins": True}
    plain = tokpack.load_dataset("packed_chat", **options).to_list()
    mixed = tokpack.load_dataset("packed_chat", shuffle=True, **options).to_list()
    assert mixed != plain and sorted(mixed, key=lambda row: row["n"]) == plain
    assert [row["doc_record"] for row in plain] == [[n] for n in range(30)]


@pytest.mark.parametrize("packing", ["concat", "best_fit", "none"])
@pytest.mark.parametrize(
    "order", [{"token_cache": None}, {"shuffle": True}, {"validation_docs": 7}]
)
def test_origins_lead_from_every_piece_to_its_record(build, packing, order):
    texts = {
        name: [" ".join(str((n + k) % 90) for k in range(n % 23)) for n in range(start, start + 50)]
        for name, start in [("a.jsonl", 0), ("b.parquet", 30)]
    }
    files = [
        write_jsonl("a.jsonl", texts["a.jsonl"]),
        write_parquet("b.parquet", texts["b.parquet"], 8),
    ]
    options = {"data_files": files, "seq_len": 8, "packing": packing, "unit_bytes": 500} | order
    build("plain", **options)
    build(origins=True, **options)
    for split in tokpack.ledger("out"):
        rows = folder_rows("out", split)
        assert [{k: row[k] for k in ("input_ids", "seq_lengths")} for row in rows] == folder_rows(
            "plain", split
        )
        for row in rows:
            places = zip(row["doc_source"], row["doc_record"], row["doc_start"], strict=True)
            for ids, (source, record, start) in zip(pieces([row]), places, strict=True):
                assert (
                    ids == [*map(int, texts[source][record].split()), EOS][start : start + len(ids)]
                )
    row = folder_rows("out")[0]
    shown = CliRunner().invoke(app, ["inspect", "out", "--rows", "0"]).stdout
    assert f"({row['doc_source'][0]}, record {row['doc_record'][0]}, from token" in shown
