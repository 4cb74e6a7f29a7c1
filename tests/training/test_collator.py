"""Packed rows in real models and trainers."""

from itertools import accumulate, pairwise

import datasets
import numpy as np
import pytest
import transformers
from training_support import tiny_llama

import tokpack
from tokpack.processors import Blocks, Positions

from support import ROOT, SMOL, auto_tokenizer, counting_documents, run_python, write_jsonl

torch = pytest.importorskip("torch")

DOCUMENTS = [[5, 6, 7], [8, 9], *counting_documents([7, 4, 11, 2, 6])]
STEPS = {
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "use_cpu": True,
    "save_strategy": "no",
    "report_to": [],
    "bf16": False,
}


@pytest.fixture
def packed(tiny):
    options = {
        "tokenizer": tiny,
        "seq_len": 14,
        "doc_eos": False,
        "packing": "best_fit",
        "split": "train",
    }
    return lambda **more: tokpack.load_dataset(
        "packed_text", data_files=write_jsonl("in.jsonl", DOCUMENTS), **options, **more
    )


def pieces(rows):
    """Each document's row, start and stop."""
    return [
        (number, a, b)
        for number, row in enumerate(rows)
        for a, b in pairwise([0, *accumulate(row["seq_lengths"])])
    ]


@torch.no_grad()
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("way", ["stored", "collated", "collated, unpadded", "flattened"])
def test_packed_documents_get_the_logits_and_the_loss_that_they_get_alone(packed, way, attention):
    model = tiny_llama().eval()
    model.set_attn_implementation(attention)
    rows = packed(short_rows="keep" if "unpadded" in way else "pad").to_list()
    if way == "stored":
        batch = (
            packed(processors=[Positions()]).remove_columns("seq_lengths").with_format("torch")[:]
        ) | {"use_cache": False}
    else:
        batch = tokpack.Collator(flatten=way == "flattened")(rows)
    documents = [torch.tensor([rows[row]["input_ids"][a:b]]) for row, a, b in pieces(rows)]
    alone = [model(ids, labels=ids) for ids in documents]
    expected = torch.cat([output.logits[0] for output in alone])

    def real_logits(output):
        return (
            output.logits[0]
            if way == "flattened"
            else torch.cat([output.logits[row, a:b] for row, a, b in pieces(rows)])
        )

    output = model(**batch)
    assert len(rows) < len(documents) == len(DOCUMENTS)
    torch.testing.assert_close(real_logits(output), expected, atol=1e-4, rtol=1e-4)
    weights = torch.tensor([ids.shape[1] - 1.0 for ids in documents])
    torch.testing.assert_close(
        output.loss, torch.stack([o.loss for o in alone]) @ weights / weights.sum()
    )

    leaky = model(**batch, attention_mask=torch.ones_like(batch["input_ids"]))
    assert (real_logits(leaky) - expected).abs().max() > 0.1


def trained_batches(trainer):
    """What reached the model's layers, and the labels that it was given."""
    inputs, labels = [], []
    trainer.model.model.register_forward_pre_hook(
        lambda _, args, kwargs: inputs.append(kwargs), with_kwargs=True
    )
    compute_loss = trainer.compute_loss
    trainer.compute_loss = lambda model, batch, **k: (
        labels.append(batch["labels"].clone()) or compute_loss(model, batch, **k)
    )
    before = trainer.model.lm_head.weight.clone()
    assert trainer.train().global_step == 2 == len(inputs)
    assert not torch.equal(before, trainer.model.lm_head.weight)
    return zip(inputs, labels, strict=True)


@pytest.mark.parametrize("name", ["Trainer", "Trainer, flattened", "SFTTrainer"])
def test_trainers_take_steps_with_the_right_boundaries_and_labels(name):
    pytest.importorskip("trl" if name == "SFTTrainer" else "accelerate")
    path = write_jsonl(
        "chat.jsonl", [{"prompt": f"Count to {i}.", "completion": "one " * i} for i in range(1, 12)]
    )
    rows = tokpack.load_dataset(
        "packed_chat", data_files=path, tokenizer=SMOL, seq_len=150, split="train"
    )
    samples = {
        tuple(rows[row]["input_ids"][a:b]): rows[row]["labels"][a:b] for row, a, b in pieces(rows)
    }
    model = tiny_llama(49152)
    if name == "SFTTrainer":
        import trl

        config = trl.SFTConfig("run", packing=False, padding_free=True, max_length=None, **STEPS)
        trainer = trl.SFTTrainer(
            model, config, train_dataset=rows, processing_class=auto_tokenizer(SMOL)
        )
    else:
        arguments = transformers.TrainingArguments("run", remove_unused_columns=False, **STEPS)
        trainer = transformers.Trainer(
            model, arguments, tokpack.Collator(flatten="flattened" in name), rows
        )
    seen = []
    for inputs, labels in trained_batches(trainer):
        assert inputs.get("attention_mask") is None and inputs.get("past_key_values") is None
        assert not (
            model.config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]
        )
        ids, labels = inputs["input_ids"].flatten().tolist(), labels.flatten().tolist()
        starts = (inputs["position_ids"].flatten() == 0).nonzero().flatten().tolist()
        for a, b in pairwise([*starts, len(ids)]):
            is_padding = not any(ids[a:b])
            assert labels[a:b] == ([-100] * (b - a) if is_padding else samples[tuple(ids[a:b])])
            seen += [] if is_padding else [tuple(ids[a:b])]
    assert len(rows) == 4 and sorted(seen) == sorted(samples)


def test_a_flat_batch_has_flash_attentions_arguments_and_unique_blocks():
    rows = [
        {"input_ids": [5, 6, 7, 0], "seq_lengths": [2, 1]},
        {"input_ids": [8, 9, 1], "seq_lengths": [3]},
    ]
    rows = datasets.Dataset.from_list(rows).map(Blocks(2), batched=True).with_format("torch")
    batch = tokpack.Collator(flatten=True)(list(rows))
    assert {
        name: getattr(value, "tolist", lambda v=value: v)() for name, value in batch.items()
    } == {
        "input_ids": [[5, 6, 7, 8, 9, 1]],
        "position_ids": [[0, 1, 0, 0, 1, 2]],
        "labels": [[-100, 6, -100, -100, 9, 1]],
        "block_idx": [[0, 0, 1, 2, 2, 3]],
        "turn_idx": [[0, 0, 1, 3, 3, 4]],
        "seq_idx": [[0, 0, 1, 2, 2, 2]],
        "cu_seq_lens_q": [0, 2, 3, 6],
        "cu_seq_lens_k": [0, 2, 3, 6],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    assert {batch[name].dtype for name in ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")} == {
        torch.int32
    }


def test_the_collator_refuses_rows_that_lost_their_boundaries():
    with pytest.raises(tokpack.TokpackError, match="remove_unused_columns=False"):
        tokpack.Collator()([{"input_ids": [1, 2]}])


def test_numpy_batches_need_neither_torch_nor_datasets(tmp_path):
    (tmp_path / "schema.json").write_text((ROOT / "processors/scaffold/invoice.json").read_text())
    code = """
import sys, tokpack
row = {"input_ids": [1], "block_idx": [0], "block_section": ["paid"]}
settings = {"eos_id": 1, "return_tensors": "np"}
tokpack.Collator(**settings)([row])
for sections in (None, "invoice", "."):
    tokpack.DiffusionCollator(2, "block", sections=sections, **settings)([row])
print({"torch", "datasets"} & set(sys.modules))
"""
    assert run_python("-c", code).stdout == "set()\n"


@pytest.mark.parametrize("flatten", [False, True])
def test_each_blocks_section_is_passed_on_when_asked_for(flatten):
    rows = [
        {"input_ids": [5, 6, 7], "seq_lengths": [3], "block_idx": [-1, 0, 1], "block_section": ["a", "b"]},
        {"input_ids": [8, 9], "seq_lengths": [2], "block_idx": [0, 0], "block_section": ["c"]},
    ]  # fmt: skip
    assert "block_section" not in tokpack.Collator(flatten)(rows)
    batch = tokpack.Collator(flatten, block_section=True)(rows)
    pairs = zip(batch["block_idx"], batch["block_section"], strict=True)
    assert [names[i] for blocks, names in pairs for i in blocks if i >= 0] == ["a", "b", "c", "c"]
    with pytest.raises(tokpack.TokpackError, match="no block_section"):
        tokpack.Collator(block_section=True)([{"input_ids": [5], "seq_lengths": [1]}])


def test_a_dataset_serves_as_a_list_of_rows():
    rows = datasets.Dataset.from_dict({"input_ids": [[5, 6], [7]], "seq_lengths": [[2], [1]]})
    assert tokpack.Collator()(rows)["input_ids"].tolist() == [[5, 6], [7, 0]]


def as_lists(rows, **options):
    batch = tokpack.Collator(return_tensors="np", **options)(rows)
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


def test_a_short_row_is_filled_with_pad_id_as_one_more_document_in_no_block():
    columns = ("input_ids", "seq_lengths", "scaffold_mask", "block_idx", "turn_idx")
    rows = [
        ([5, 6, 7, 8], [4], [True] * 4, [0, 0, 1, 1], [0, 0, 1, 1]),
        ([9, 1], [2], [True] * 2, [0, 0], [0, 0]),
    ]
    batch = as_lists([dict(zip(columns, row, strict=True)) for row in rows], pad_id=3)
    assert batch.pop("use_cache") is False
    assert {name: values[1] for name, values in batch.items()} == {
        "input_ids": [9, 1, 3, 3],
        "position_ids": [0, 1, 0, 1],
        "labels": [-100, 1, -100, -100],
        "scaffold_mask": [True, True, False, False],
        "block_idx": [0, 0, -1, -1],
        "turn_idx": [0, 0, -1, -1],
    }


def test_eos_id_ends_the_documents_of_rows_that_lack_seq_lengths():
    batch = as_lists([{"input_ids": [5, 0, 6, 7, 0]}], eos_id=0)
    assert batch["position_ids"] == [[0, 1, 0, 1, 2]]
    assert batch["labels"] == [[-100, 0, -100, 7, 0]]


def test_a_prompt_stays_in_no_block_in_every_row_of_a_flat_batch():
    row = {"input_ids": [5, 6, 7], "seq_lengths": [3], "block_idx": [-1, 0, 1]}
    assert as_lists([row] * 3, flatten=True)["block_idx"] == [[-1, 0, 1, -1, 2, 3, -1, 4, 5]]


def test_a_flat_batchs_max_length_is_that_of_its_longest_document():
    batch = as_lists([{"input_ids": [5] * 7, "seq_lengths": [1, 4, 2]}], flatten=True)
    assert batch["max_length_q"] == batch["max_length_k"] == 4
