import numpy as np
import pytest
from hypothesis import given, settings
from training_support import MASK, chat_row, chat_rows, tiny_llama

from tokpack import Collator, DiffusionCollator, TokpackError, check_model

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")

ROWS = [chat_row([2, 3], [3, 4]), chat_row([2, 2], padding=1)]


@pytest.mark.parametrize("flatten", [False, True])
def test_the_padding_changes_no_loss(flatten):
    plain, wide = (Collator(flatten, pad_to=width)(ROWS) for width in (None, 20))
    assert {wide[key].shape[1] for key in ("input_ids", "position_ids", "labels")} == {20}
    model = tiny_llama()
    losses = [model(**batch).loss.item() for batch in (plain, wide)]
    assert losses[0] == pytest.approx(losses[1])


def test_flash_attention_gets_the_padding_as_one_more_document():
    batch = Collator(flatten=True, pad_to=24, return_tensors="np")(ROWS)
    assert batch["cu_seq_lens_q"].tolist() == [0, 5, 12, 16, 24] and batch["max_length_q"] == 8
    assert batch["seq_idx"][0, 15:].tolist() == [2] + [3] * 8


@settings(max_examples=30)
@given(rows=chat_rows())
@pytest.mark.parametrize("options", [{}, {"mode": "block", "block_size": 3}])
def test_the_padding_changes_no_noise_and_is_not_seen(rows, options):
    plain, wide = (
        DiffusionCollator(MASK, seed=0, pad_to=width, return_tensors="np", **options)(rows)
        for width in (None, 80)
    )
    length = plain["labels"].shape[1]
    old = np.flatnonzero(np.arange(wide["input_ids"].shape[1]) % 80 < length)
    assert wide["labels"].shape[1] == 80 and not wide["loss_weights"][:, length:].any()
    assert (wide["input_ids"][:, old] == plain["input_ids"]).all()
    assert (wide["loss_weights"][:, :length] == plain["loss_weights"]).all()
    seen = wide["attention_mask"][:, :, old]
    assert (seen[..., old] == plain["attention_mask"]).all()
    assert seen.sum() == plain["attention_mask"].sum()


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (Collator(pad_to=11), "Row 0 of the batch has 12 tokens, and pad_to is 11"),
        (Collator(flatten=True, pad_to=12), "The flattened batch has 16 tokens"),
        (DiffusionCollator(MASK, pad_to=11), "Row 0 of the batch has 12 tokens"),
    ],
)
def test_a_longer_row_is_an_error(collate, message):
    with pytest.raises(TokpackError, match=message):
        collate(ROWS)


def test_one_compiled_flex_kernel_serves_uneven_batches_with_the_dense_masks_result():
    options = {"mode": "block", "block_size": 4, "eos_fill": 4, "pad_to": 192}
    kernel = torch.compile(flex.flex_attention, dynamic=False)
    query, key, value = torch.randn(3, 2, 2, 384, 16, generator=torch.Generator().manual_seed(0))
    batches = [ROWS, [chat_row([9, 150]), chat_row([40, 7], [30, 61])], [chat_row([2, 1])] * 2]
    for number, rows in enumerate(batches):
        mask, dense = (
            DiffusionCollator(MASK, attention=form, **options)(rows)["attention_mask"]
            for form in ("flex", "dense")
        )
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            result = kernel(query, key, value, block_mask=mask)
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, dense)
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "collate", [Collator(pad_to=8), DiffusionCollator(MASK, pad_to=64, eos_fill=4)]
)
def test_check_model_takes_a_collator_that_pads(collate):
    assert check_model(tiny_llama(), collate) is None


@pytest.mark.parametrize("collate", [Collator(pad_to=12), DiffusionCollator(MASK, pad_to=12)])
def test_a_row_may_be_exactly_as_long(collate):
    assert collate(ROWS)["labels"].shape == (2, 12)
