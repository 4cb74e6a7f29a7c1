"""`reduce_head`: compute only a map's logits, in a model that is otherwise as it was.

The head keeps its parameters, and only its `forward` is replaced. So tied embeddings, the state
dict and every saved checkpoint are those of the full model.
"""

import math
from typing import Any

import numpy as np

from tokpack.core.errors import TokpackError, listing, require_torch, warn
from tokpack.tokenizing.vocab_map import VocabMap
from tokpack.vocab.model import as_map, check_rows, checked_tokenizer, read_model, usable_head

_ATTRIBUTE = "_tokpack_reduced_head"


def reduce_head(model: Any, vocab: Any, *, tokenizer: Any = None) -> Any:
    """Make a loaded model compute only the logits of a map's ids, and give -inf for the rest.

    The model is changed in place and returned, and still uses original ids. Another call swaps
    the map, and `None` restores the head. The map is checked against `tokenizer`, which by default
    is the one that lies with the model.

    >>> import tokpack, torch, transformers
    >>> config = transformers.GPT2Config(vocab_size=6, n_embd=8, n_layer=1, n_head=1, eos_token_id=5)
    >>> model = tokpack.reduce_head(transformers.GPT2LMHeadModel(config), tokpack.VocabMap([2, 5]))
    >>> model(torch.tensor([[0]])).logits.isfinite().tolist()
    [[[False, False, True, False, False, True]]]
    """
    require_torch("reduce_head")
    head, old = usable_head(model), getattr(model, _ATTRIBUTE, None)
    if vocab is not None:
        vocab, rows = as_map(vocab), len(head.weight)
        # A map is swapped for each request, which cannot wait for a tokenizer to load.
        checked = (vocab._info.get("tokenizer"), vocab.vocab_size, rows, tokenizer)
        if old is None or old.checked != checked:
            _check(model, vocab, rows, tokenizer)
        check_rows(vocab, model.name_or_path or type(model).__name__, rows)
    if old is not None:
        old.remove()
        delattr(model, _ATTRIBUTE)
    if vocab is not None:
        setattr(model, _ATTRIBUTE, _ReducedHead(model, head, vocab.ids, checked))
    return model


def _check(model: Any, vocab: VocabMap, rows: int, tokenizer: Any) -> None:
    facts = read_model(model)._replace(vocab_size=rows)
    checked_tokenizer(vocab, facts, tokenizer)
    if lacking := np.setdiff1d([i for i in facts.eos_ids if 0 <= i < rows], vocab.ids).tolist():
        warn(
            f"The map lacks the EOS ids {listing(lacking)} of {facts.name}, which then cannot stop "
            "at them. Add them with vocab.with_input(ids)."
        )


class _ReducedHead:
    """A replacement for a head's `forward`, which `remove` undoes."""

    def __init__(self, model: Any, head: Any, ids: np.ndarray, checked: object) -> None:
        import torch

        self.checked, self._head = checked, head
        with torch.inference_mode(False):  # Tensors made in that mode could serve no gradient.
            self._ids = torch.tensor(ids, dtype=torch.int64)
            self._is_dropped = torch.ones(len(head.weight), dtype=torch.bool)
            self._is_dropped[self._ids] = False
        self._rows: list[Any] = []
        self._copied_at: object = None
        self._own_forward = vars(head).get("forward")  # accelerate sets one.
        head.forward = self
        self._hook = model.register_forward_hook(self.mask_again)

    def remove(self) -> None:
        self._hook.remove()
        del self._head.forward
        if self._own_forward:
            self._head.forward = self._own_forward

    def __call__(self, hidden: Any) -> Any:
        import torch

        rows = self._kept_rows()
        kept = torch.nn.functional.linear(hidden.to(rows[0].device), *rows)
        logits = kept.new_full((*kept.shape[:-1], len(self._is_dropped)), -math.inf)
        return logits.index_copy_(-1, self._ids, kept)

    def mask_again(self, model: Any, _: Any, output: Any) -> Any:
        """Restore -inf after a model that caps its logits, as Gemma 2 does, has made it finite."""
        if model.get_output_embeddings() is not self._head:
            raise TokpackError("The model's head was replaced after reduce_head. Call that again.")
        if isinstance(output, tuple):  # The logits come first, or after the loss.
            at = int(output[0].ndim == 0)
            return (*output[:at], self._masked(output[at]), *output[at + 1 :])
        output.logits = self._masked(output.logits)
        return output

    def _masked(self, logits: Any) -> Any:
        is_dropped = self._is_dropped[: logits.shape[-1]]  # Some models cut off their padding.
        return logits.masked_fill(is_dropped.to(logits.device), -math.inf)

    def _kept_rows(self) -> list[Any]:
        """The map's rows of the weight and any bias, cached as selecting costs more than using them."""
        import torch

        whole = [p for p in (self._head.weight, self._head.bias) if p is not None]
        # Moving, casting, loading or training the model changes one of these.
        state = [(p.data_ptr(), p.dtype, p.is_inference() or p._version) for p in whole]
        if state != self._copied_at:
            with torch.inference_mode(False), torch.no_grad():
                self._ids = self._ids.to(whole[0].device)
                self._is_dropped = self._is_dropped.to(whole[0].device)
                self._rows = [p.index_select(0, self._ids) for p in whole]
            self._copied_at = state
        if torch.is_grad_enabled() and any(p.requires_grad for p in whole):
            self._copied_at = None  # A fused optimizer changes weights but not `_version`.
            return [p.index_select(0, self._ids) for p in whole]
        return self._rows
