"""Blocks of `position // block_size`, as dllm, LLaDA 2 and SDAR have them."""

from itertools import accumulate, groupby, pairwise

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training_support import MASK, chat_row, chat_rows, tiny_llama

import tokpack
from tokpack import DiffusionCollator, TokpackError
from tokpack.processors import Blocks

from support import vectors

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")


def on_grid(block_size, **options):
    options = {"grid": "position", "eos_fill": 1, "seed": 0} | options
    return DiffusionCollator(MASK, "block", block_size=block_size, **options)


def plain_blocks(row, length, block_size):
    """The document and the block of each position. Each token of padding is a document."""
    edges = pairwise([0, *accumulate(row["seq_lengths"])])
    positions = [(start, n // block_size) for start, stop in edges for n in range(stop - start)]
    return positions + [(position, 0) for position in range(len(positions), length)]


def plain_mask(row, length, block_size):
    positions = plain_blocks(row, length, block_size)

    def sees(query, key):
        (document, block), (other_document, other) = (
            positions[query % length],
            positions[key % length],
        )
        if query < length:
            return document == other_document and (
                other == block if key < length else other < block
            )
        return document == other_document and key >= length and other <= block

    return [[sees(query, key) for key in range(2 * length)] for query in range(2 * length)]


def with_blocks(rows, *blocks, **options):
    return datasets.Dataset.from_list(rows).map(Blocks(*blocks, **options), batched=True).to_list()


@settings(max_examples=40)
@given(chat_rows(), st.integers(1, 5))
def test_masks_and_stored_blocks_are_those_of_a_plain_loop(rows, size):
    length = max(len(row["input_ids"]) for row in rows)
    expected = [[plain_mask(row, length, size)] for row in rows]
    batch = on_grid(size, t_range=(1, 1))(rows)
    assert batch["attention_mask"].tolist() == expected
    sees = on_grid(size, attention="flex")(rows)["attention_mask"].mask_mod
    assert flex.create_mask(sees, len(rows), 1, 2 * length, 2 * length, "cpu").tolist() == expected
    stored = with_blocks(rows, size, grid="position")
    for collate in (on_grid(size), on_grid(None)):
        assert collate(stored)["attention_mask"].tolist() == expected
    for number, row in enumerate(stored):
        real = sum(row["seq_lengths"])
        blocks = [n for n, (_, run) in enumerate(groupby(plain_blocks(row, 0, size))) for _ in run]
        assert row["block_idx"] == blocks + [-1] * (len(row["input_ids"]) - real)
        is_answer = [label != -100 for label in row["labels"][:real]]
        assert (batch["input_ids"][number, :real] == MASK).tolist() == is_answer
        assert (batch["loss_weights"][number, :real] > 0).tolist() == is_answer


@pytest.mark.parametrize("line", vectors("dllm_masks"))
def test_one_documents_mask_is_that_of_dllm(line):
    (mask,) = on_grid(line["block_size"])([chat_row([2, line["length"] - 2])])["attention_mask"][0]
    assert ["".join(map(str, keys)) for keys in mask.int().tolist()] == line["mask"]


def test_every_answer_is_filled_to_the_grid_of_its_document():
    row = {
        "input_ids": [1, 2, 3, 4, 9, 5, 6, 7, 9, 1, 2, 9],
        "labels": [-100, -100, -100, 4, 9, -100, -100, 7, 9, -100, -100, 9],
        "seq_lengths": [9, 3],
    }
    batch = on_grid(4, eos_fill=4)([row])
    assert batch["input_ids"][0, 16:].tolist() == [1, 2, 3, 4, 9, 9, 9, 9, 5, 6, 7, 9, 1, 2, 9, 9]
    assert batch["attention_mask"].tolist() == [[plain_mask({"seq_lengths": [12, 4]}, 16, 4)]]
    stored = with_blocks([row], 4, grid="position")
    assert torch.equal(on_grid(4, eos_fill=4)(stored)["attention_mask"], batch["attention_mask"])
    for collate in (on_grid(None, eos_fill=4), on_grid(4, eos_fill=4, grid="answer")):
        with pytest.raises(TokpackError, match="that grid and their block_size"):
            collate(stored)


def test_other_stored_blocks_and_a_scaffold_are_refused():
    rows = [chat_row([3, 6])]
    for stored in (with_blocks(rows, 4), with_blocks(rows, 2, grid="position")):
        with pytest.raises(TokpackError, match="not those of position // block_size"):
            on_grid(4)(stored)
    with pytest.raises(TokpackError, match="A scaffold has blocks of its own"):
        on_grid(4)([rows[0] | {"scaffold_mask": [False] * 9}])
    with pytest.raises(TokpackError, match="Choose from 'answer', 'position'"):
        Blocks(4, grid="positions")


def test_a_sound_model_passes_the_check():
    assert tokpack.check_model(tiny_llama(), on_grid(4)) is None


def test_a_folder_records_the_grid_and_offers_no_flag_that_would_lose_it(tiny):
    dataset = datasets.Dataset.from_dict({"text": ["1 2 3"]})
    options = {"dataset": dataset, "tokenizer": tiny, "short_rows": "keep", "out": "out"}
    provenance = tokpack.build("packed_text", processors=[Blocks(2, grid="position")], **options)
    assert provenance["recipe"]["processors"][0]["settings"] == {
        "block_size": 2,
        "grid": "position",
    }
    assert "--blocks" not in provenance["command"] and "Blocks" in provenance["python_only"]
