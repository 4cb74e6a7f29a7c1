import itertools
import math

import pytest
from training_support import MASK, chat_row, logits_of, tiny_llama

from tokpack import DiffusionCollator, TokpackError, diffusion_loss

torch = pytest.importorskip("torch")

MODES = [{}, {"mode": "block", "block_size": 3}]


@pytest.mark.parametrize("options", MODES)
def test_with_all_zero_logits_the_loss_averages_ln_v(options):
    model = tiny_llama().requires_grad_(False)
    model.lm_head.weight.zero_()
    rows = [chat_row([9, 40], [0, 7], padding=5), chat_row([20, 3, 2, 25])] * 4
    batches = [DiffusionCollator(MASK, seed=seed, **options)(rows) for seed in range(300)]
    logits = logits_of(model, batches[0])
    assert not logits.any()
    losses = torch.stack([diffusion_loss(logits, batch) for batch in batches])
    assert losses.mean() == pytest.approx(math.log(100), rel=0.02)


@torch.no_grad()
def test_the_loss_averages_the_likelihood_over_every_order_of_unmasking():
    """That mean is the bound, and it is found here with no noise levels and no weights."""
    model, row = tiny_llama(), chat_row([0, 3])
    batch = DiffusionCollator(MASK, seed=0, attention="none")([row] * 20_000)
    inputs, kinds = batch["input_ids"].unique(dim=0, return_inverse=True)
    logits = model(inputs, attention_mask=torch.ones(8, 1, 3, 3, dtype=bool)).logits
    scores = dict(zip(map(tuple, inputs.tolist()), logits.log_softmax(-1), strict=True))
    exact = 0
    for order in itertools.permutations(range(3)):
        ids = [MASK] * 3
        for position in order:
            exact -= scores[tuple(ids)][position, row["input_ids"][position]].item() / 6 / 3
            ids[position] = row["input_ids"][position]
    assert diffusion_loss(logits[kinds], batch) == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("shift", [False, True])
def test_the_loss_is_that_of_a_plain_loop(options, shift):
    rows = [chat_row([0, 5], [0, 4], padding=1), chat_row([2, 6])]
    batch = DiffusionCollator(MASK, seed=0, t_range=(0.9, 1), **options)(rows)
    assert batch["labels"][0, 0] > 0 and batch["labels"][0, 5] > 0
    logits = torch.randn(*batch["input_ids"].shape, 100, generator=torch.manual_seed(0))
    expected = sum(
        -logits[row, position - shift].log_softmax(0)[batch["labels"][row, position]]
        / batch["t"][row, position]
        / 15
        for row, position in (batch["labels"] != -100).nonzero().tolist()
        if not (shift and (row, position) in [(0, 0), (0, 5)])
    )
    torch.testing.assert_close(diffusion_loss(logits, batch, shift), expected)
    arrays = {key: value.numpy() for key, value in batch.items()}
    torch.testing.assert_close(diffusion_loss(logits[:, :10], arrays, shift), expected)
    half = logits.bfloat16()
    torch.testing.assert_close(
        diffusion_loss(half, batch, shift), diffusion_loss(half.float(), batch, shift)
    )


def test_a_batch_with_nothing_to_noise_has_a_loss_and_gradients_of_zero():
    model, batch = tiny_llama(), DiffusionCollator(MASK)([chat_row([4], padding=2)])
    loss = diffusion_loss(logits_of(model, batch), batch)
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())


def test_logits_and_batches_that_do_not_fit_are_refused():
    batch = DiffusionCollator(MASK)([chat_row([0, 4])])
    with pytest.raises(TokpackError, match="for every position and unshifted"):
        diffusion_loss(torch.zeros(1, 3, 100), batch)
    with pytest.raises(TokpackError, match="Pass the output's .logits"):
        diffusion_loss({"logits": torch.zeros(1, 4, 100)}, batch)
    del batch["loss_weights"]
    with pytest.raises(TokpackError, match="lacks 'loss_weights'"):
        diffusion_loss(torch.zeros(1, 4, 100), batch)
