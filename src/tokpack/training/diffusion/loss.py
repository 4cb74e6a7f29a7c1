"""The loss of a `DiffusionCollator`'s batch."""

from collections.abc import Mapping
from typing import Any

from tokpack.core.errors import TokpackError, listing
from tokpack.packing.documents import IGNORED

_KEYS = ("labels", "loss_weights", "position_ids")


def diffusion_loss(logits: Any, batch: Mapping[str, Any], shift: bool = False) -> Any:
    """The weighted sum of cross entropies at the masked positions, as a torch scalar.

    With the default noise, it estimates the bound on the negative log-likelihood, in nats a token.
    `logits` cover the whole input, or only its noised half. With `shift`, those at i - 1 predict
    token i, and a document's first token has no loss.

    >>> import tokpack, torch
    >>> mask_all = tokpack.DiffusionCollator(mask_id=9, t_range=(1, 1))
    >>> batch = mask_all([{"input_ids": [5, 6, 7], "seq_lengths": [3]}])
    >>> round(tokpack.diffusion_loss(torch.zeros(1, 3, 10), batch).item(), 3)  # ln 10
    2.303
    """
    import torch

    if missing := [key for key in _KEYS if key not in batch]:
        raise TokpackError(
            f"The batch lacks {listing(missing)}. Pass the whole batch of a DiffusionCollator."
        )
    if not isinstance(logits, torch.Tensor):
        raise TokpackError(
            f"logits must be a torch tensor, not {type(logits).__name__}. Pass the output's .logits."
        )
    labels, weights, positions = (torch.as_tensor(batch[k], device=logits.device) for k in _KEYS)
    if logits.shape[:-1] not in (labels.shape, positions.shape):
        raise TokpackError(
            f"logits have the shape {list(logits.shape)}, and the batch's input_ids "
            f"{list(positions.shape)}. Pass the logits of this batch, for every position and unshifted."
        )
    has_loss = labels != IGNORED
    if shift:
        has_loss &= positions[:, : labels.shape[1]] > 0
    rows, columns = has_loss.nonzero(as_tuple=True)
    chosen = logits[rows, columns - 1 if shift else columns]
    # Half precision is too coarse for a sum over the vocabulary.
    chosen = chosen.to(torch.promote_types(chosen.dtype, torch.float32))
    losses = torch.nn.functional.cross_entropy(chosen, labels[rows, columns], reduction="none")
    return (losses * weights[rows, columns]).sum()
