"""What a token may see: against a plain loop, and in a real model."""

import pickle
import tracemalloc
from itertools import accumulate, groupby, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training_support import MASK, chat_row, chat_rows, logits_of, tiny_llama

from tokpack import DiffusionCollator

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")

FULL = {}
BLOCK = {"mode": "block", "block_size": 3}
CAUSAL = BLOCK | {"clean_attention": "causal"}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
# Prompts of 2 and 1 tokens, and answers of 7 and 4, in blocks of 3.
ROW, EDGES = chat_row([2, 7, 1, 4]), [0, 2, 5, 8, 9, 10, 13, 14]


@pytest.fixture(scope="module")
def model():
    return tiny_llama().eval().requires_grad_(False)


def plain_blocks(row, length, block_size):
    """The document and the block of each position. Each token of padding is a document."""
    positions = []
    for start, stop in pairwise([0, *accumulate(row["seq_lengths"])]):
        for is_answer, turn in groupby(row["labels"][start:stop], lambda label: label != -100):
            first = len(positions)
            for i, _ in enumerate(turn):
                positions.append((start, first + (i // block_size if is_answer else 0)))
    return positions + [(position, position) for position in range(len(positions), length)]


def plain_mask(row, length, mode="full", block_size=1, clean_attention="block"):
    positions = plain_blocks(row, length, block_size)

    def sees(query, key):
        (document, block), (other_document, other) = (
            positions[query % length],
            positions[key % length],
        )
        if mode == "full" or document != other_document:
            return document == other_document
        if query < length:
            return other == block if key < length else other < block
        return key >= length and (key <= query if clean_attention == "causal" else other <= block)

    size = length if mode == "full" else 2 * length
    return [[sees(query, key) for key in range(size)] for query in range(size)]


@settings(max_examples=60)
@given(chat_rows(), st.sampled_from([FULL, BLOCK, CAUSAL, BLOCK | {"block_size": 1}]))
def test_the_mask_is_that_of_a_plain_loop(rows, options):
    length = max(len(row["input_ids"]) for row in rows)
    mask = DiffusionCollator(MASK, **options)(rows)["attention_mask"]
    assert mask.dtype == torch.bool
    assert mask.tolist() == [[plain_mask(row, length, **options)] for row in rows]


@pytest.mark.parametrize("options", [BLOCK, CAUSAL])
@pytest.mark.parametrize("kernel, attention", [("sdpa", "dense"), ("eager", "additive")])
def test_a_masked_tokens_value_reaches_no_noised_logit_of_its_own_or_an_earlier_block(
    options, kernel, attention
):
    model = tiny_llama().eval().requires_grad_(False)
    model.set_attn_implementation(kernel)
    collate = DiffusionCollator(MASK, seed=0, t_range=(0.6, 0.6), attention=attention, **options)
    batch, length = collate([ROW]), EDGES[-1]
    before = logits_of(model, batch)[0, :length]
    masked = (batch["labels"][0] != -100).nonzero().flatten().tolist()
    assert len(masked) > 3
    for position in masked:
        ids = batch["input_ids"].clone()
        ids[0, length + position] = 50
        moved = (logits_of(model, batch | {"input_ids": ids})[0, :length] - before).abs().amax(1)
        stop = min(edge for edge in EDGES if edge > position)
        assert (moved[:stop] == 0).all() and (moved[stop:] > 0).all()


@pytest.mark.parametrize("options", [BLOCK, CAUSAL])
def test_one_pass_gives_the_logits_of_a_pass_for_each_block_on_its_clean_prefix(model, options):
    batch = DiffusionCollator(MASK, seed=0, t_range=(0.6, 0.6), **options)([ROW])
    together, (noised, clean) = logits_of(model, batch)[0], batch["input_ids"][0].chunk(2)
    for start, stop in pairwise(EDGES):
        ids, positions = torch.cat([clean[:start], noised[start:stop]]), torch.arange(stop)
        blocks = torch.bucketize(positions, torch.tensor(EDGES), right=True)
        order = positions.clamp(max=start) if options is CAUSAL else blocks
        alone = model(ids[None], attention_mask=(order[:, None] >= order)[None, None]).logits[0]
        torch.testing.assert_close(together[start:stop], alone[start:], **CLOSE)


@pytest.mark.parametrize("options", [FULL, BLOCK, CAUSAL])
def test_a_packed_document_gets_the_logits_that_it_gets_alone(model, options):
    collate = DiffusionCollator(MASK, seed=0, t_range=(0.5, 0.5), **options)
    rows = [chat_row([2, 5], [0, 4], [1, 2, 2, 4], padding=2), chat_row([0, 5], [0, 7])]
    batch = collate(rows)
    packed, length = logits_of(model, batch), batch["labels"].shape[1]
    for number, row in enumerate(rows):
        for start, stop in pairwise([0, *accumulate(row["seq_lengths"])]):
            document = {name: row[name][start:stop] for name in ("input_ids", "labels")}
            alone = collate([document | {"seq_lengths": [stop - start]}])
            positions = [p for p in range(packed.shape[1]) if start <= p % length < stop]
            alone["input_ids"] = batch["input_ids"][[number]][:, positions]
            assert (
                alone["position_ids"][0].tolist()
                == batch["position_ids"][number, positions].tolist()
            )
            torch.testing.assert_close(
                packed[number, positions], logits_of(model, alone)[0], **CLOSE
            )


def made_dense(mask):
    """As a kernel reads it: whole tiles are seen, and in partial ones `mask_mod` decides."""
    rows, _, size, _ = mask.shape
    positions, tile = torch.arange(size), mask.BLOCK_SIZE[0]

    def spread(counts, indices):
        is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
        tiles = torch.zeros_like(is_listed).scatter(-1, indices.long(), is_listed)
        return tiles[:, :, positions // tile][..., positions // tile]

    decided = mask.mask_mod(torch.arange(rows).view(-1, 1, 1, 1), 0, positions[:, None], positions)
    whole = spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    partial = spread(mask.kv_num_blocks, mask.kv_indices)
    assert not (whole & partial).any()
    return whole | (partial & decided)


@settings(max_examples=20)
@given(chat_rows(longest_turn=90), st.sampled_from([FULL, BLOCK, CAUSAL]))
def test_the_flex_mask_made_dense_equals_the_dense_one(rows, options):
    mask = DiffusionCollator(MASK, attention="flex", **options)(rows)["attention_mask"]
    dense = DiffusionCollator(MASK, **options)(rows)["attention_mask"]
    assert torch.equal(made_dense(pickle.loads(pickle.dumps(mask))), dense)


@pytest.mark.parametrize("options", [FULL, BLOCK, CAUSAL])
def test_the_flex_mask_lists_the_tiles_that_torch_finds(options):
    rows = [chat_row([130, 270], [0, 112], padding=128), chat_row([0, 520])]
    mask = DiffusionCollator(MASK, attention="flex", **options)(rows)["attention_mask"]
    dense = DiffusionCollator(MASK, **options)(rows)["attention_mask"]
    size = dense.shape[-1]
    found = flex.create_block_mask(lambda b, h, q, k: dense[b, 0, q, k], 2, 1, size, size, "cpu")
    assert found.full_kv_num_blocks.any()
    for name in ("kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"):
        assert getattr(mask, name).is_contiguous() and getattr(mask, name).dtype == torch.int32
        assert torch.equal(getattr(mask, name), getattr(found, name))
        assert torch.equal(getattr(mask, f"full_{name}"), getattr(found, f"full_{name}"))
    assert torch.equal(made_dense(mask), dense)


def test_larger_tiles_give_the_same_mask(monkeypatch):
    monkeypatch.setattr("tokpack.training.diffusion.flex._MOST_TILES", 4)
    rows = [chat_row([0, 700], [20, 50])]
    mask = DiffusionCollator(MASK, attention="flex", **BLOCK)(rows)["attention_mask"]
    assert mask.BLOCK_SIZE == (512, 512)
    assert torch.equal(made_dense(mask), DiffusionCollator(MASK, **BLOCK)(rows)["attention_mask"])


def test_a_flex_mask_moves_to_another_device_whole():
    mask = DiffusionCollator(MASK, attention="flex", **BLOCK)([ROW])["attention_mask"]
    moved, index = mask.to("cpu").to("meta"), torch.zeros(1, dtype=int, device="meta")
    assert moved.kv_indices.is_meta and moved.mask_mod(index, index, index, index).is_meta
    assert all(end.is_meta for end in moved.mask_mod.args)
    assert made_dense(mask).any()


def test_a_flex_masks_memory_is_linear_in_the_length():
    def peak(length):
        row = {"input_ids": np.ones(length, np.int32), "seq_lengths": [length]}
        tracemalloc.start()
        mask = DiffusionCollator(MASK, attention="flex", **BLOCK)([row])["attention_mask"]
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert mask.shape == (1, 1, 2 * length, 2 * length)
        # torch's memory is not traced. Its largest tensors are the four lists of tiles.
        return most + 4 * mask.kv_indices.nbytes

    peak(8)
    assert peak(32_768) < 1000 * 32_768  # The dense mask has 131,072 bytes a token.
    assert peak(4 * 32_768) < 4 * peak(32_768)


def test_no_mask_is_made_when_none_is_asked_for():
    assert "attention_mask" not in DiffusionCollator(MASK, attention="none")([ROW])
