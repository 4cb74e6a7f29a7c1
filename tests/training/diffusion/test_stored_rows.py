"""The rows of every builder go through both modes as they are stored."""

import json
from pathlib import Path

import numpy as np
import pytest
from scaffold_support import ADDED, INVOICE, scaffold_of

import tokpack
from tokpack import DiffusionCollator
from tokpack.processors import Blocks, Positions, ReduceVocab, Scaffold

from support import ROOT, SMOL, flat, folder_rows, prose, write_jsonl

TOKENIZER = {"tokenizer": SMOL, "add_tokens": ADDED}
BUILDERS = {
    "openwebtext": {"seq_len": 40, "short_rows": "pad", **TOKENIZER},
    "packed_text": {"seq_len": 40, "packing": "best_fit", **TOKENIZER},
    "packed_chat": {"seq_len": 150, "align": 4, **TOKENIZER},
    "synthetic": {"seq_len": 40, "num_rows": 4},
}
EOS, MASK = 2, 49152
STEPS = ["", "Blocks", "Positions Blocks", "Reduce", "Blocks Reduce", "Positions Scaffold", "Positions Scaffold Reduce"]  # fmt: skip


def load(builder, processors=()):
    options = BUILDERS[builder] | {"processors": list(processors), "split": "train"}
    if builder == "packed_chat":
        records = [{"prompt": "Go.", "completion": f'So {{"a": "{text}"}}'} for text in prose(4)]
        options["data_files"] = write_jsonl("chat.jsonl", records)
    elif builder != "synthetic":
        options["data_files"] = write_jsonl("text.jsonl", ['Hi {"a": 1}', *prose(5)])
    return tokpack.load_dataset(builder, **options)


def supervised(row):
    if "labels" in row:
        return np.array(row["labels"]) != -100
    real = sum(row["seq_lengths"]) if "seq_lengths" in row else sum(row["attention_mask"])
    return np.arange(len(row["input_ids"])) < real


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize("steps", STEPS)
def test_every_supervised_token_but_the_scaffold_is_noised(builder, steps):
    plain = load(builder).to_list()
    vocab = tokpack.VocabMap(
        sorted({*flat(row["input_ids"] for row in plain), EOS, 0, MASK, MASK + 1})
    )
    eos_id = EOS if builder == "openwebtext" else None
    made = {
        "Blocks": Blocks(4),
        "Positions": Positions(eos_id),
        "Scaffold": scaffold_of(block_size=4, on_invalid="blocks"),
        "Reduce": ReduceVocab(vocab),
    }
    stored = load(builder, [made[step] for step in steps.split()])
    mask_id = tokpack.token_id(ADDED[0], vocab=vocab if "Reduce" in steps else None, **TOKENIZER)
    has_blocks = "block_idx" in stored.column_names
    for options in ({}, {"mode": "block", "block_size": None if has_blocks else 4}):
        collate = DiffusionCollator(mask_id, t_range=(1, 1), return_tensors="np", **options)
        batch = collate(stored.to_list())
        assert batch["loss_weights"].sum() == pytest.approx(1)
        for number, (row, before) in enumerate(zip(stored, plain, strict=True)):
            ids = np.array(row["input_ids"])
            may = supervised(before) & ~np.array(row.get("scaffold_mask", False))
            assert (
                batch["input_ids"][number, : len(ids)].tolist()
                == np.where(may, mask_id, ids).tolist()
            )
            assert batch["labels"][number, : len(ids)].tolist() == np.where(may, ids, -100).tolist()
        from_arrays = collate(list(stored.with_format("numpy")))
        assert all(np.array_equal(batch[key], from_arrays[key]) for key in batch)


@pytest.mark.parametrize("builder", BUILDERS)
def test_block_size_cuts_the_blocks_that_the_processor_stores(builder):
    eos_id = EOS if builder == "openwebtext" else None
    collate = DiffusionCollator(
        MASK, "block", block_size=4, eos_id=eos_id, seed=0, return_tensors="np"
    )
    cut, stored = (
        collate(load(builder).to_list()),
        collate(load(builder, [Blocks(4, eos_id)]).to_list()),
    )
    assert all(np.array_equal(cut[key], stored[key]) for key in cut)


def test_sections_come_from_a_scaffold_a_schema_or_the_output_folder():
    path = write_jsonl("chat.jsonl", [{"prompt": "Go.", "completion": json.dumps(INVOICE)}])
    tokpack.build("packed_chat", path, schema="invoice", out="out", workers=1, **TOKENIZER)
    (row,), scaffold = folder_rows("out"), scaffold_of("invoice")
    file = ROOT / "processors/scaffold/invoice.json"
    expected = [
        0 if is_frozen or label == -100 else 1 if block < 0 else scaffold.sections[row["block_section"][block]]["loss_weight"]
        for is_frozen, label, block in zip(row["scaffold_mask"], row["labels"], row["block_idx"], strict=True)
    ]  # fmt: skip
    assert set(expected) == {0, 0.5, 1, 2, 3}
    url = Path("out").absolute().as_uri()
    for sections in (
        scaffold,
        scaffold.sections,
        "invoice",
        file,
        json.loads(file.read_text()),
        "out",
        url,
    ):
        collate = DiffusionCollator(
            scaffold.mask_id,
            "block",
            block_size=32,
            sections=sections,
            t_range=(1, 1),
            return_tensors="np",
        )
        assert np.allclose(collate([row])["loss_weights"][0] * np.count_nonzero(expected), expected)
    with pytest.raises(tokpack.TokpackError, match="Give Scaffold a schema"):
        DiffusionCollator(MASK, "block", sections=Scaffold(SMOL, add_tokens=ADDED))


def test_short_blocks_of_neighbouring_documents_do_not_contradict_block_size():
    row = {"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2], "block_idx": [0, 0, 1, 1]}
    collate = DiffusionCollator(MASK, "block", block_size=4, t_range=(1, 1), return_tensors="np")
    assert collate([row])["labels"].tolist() == [[5, 6, 7, 8]]
