"""`check_model`: change some tokens of a row, and see which logits move.

A row has three documents, and the logits of the middle one are watched. Each row x has a copy y that
differs only at the positions to change, and the model runs on two batches:

    first     x1 x2 x3 y1 y2 y3
    second    y1 y2 y3 x1 x2 x3

The effect is how far the watched logits differ between them. Both hold the same tokens, so each expert
of a mixture gets as many in both, and most models that do not leak give equal bits. Rounding is measured,
not assumed: it is how far a row's logits move when it moves in the batch. A fixed tolerance
wide enough for bfloat16 would hide the leaks of a model that is not yet trained.
"""

import inspect
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tokpack.core.errors import TokpackError, first_line, listing, require_torch
from tokpack.training.collator import Collator
from tokpack.training.diffusion.collator import DiffusionCollator
from tokpack.training.model_inputs import BOUNDARY_KEYS

_BLOCK_SIZE = 3
_PAIRS = 3
# An effect counts if it is this share of the logits' size, and this many times the rounding.
_LEAST_EFFECT, _MARGIN = 1e-6, 3
_LOSS_KEYS = ("labels", "t", "loss_weights")

_IGNORES_INPUT = "a token's logits ignore the rest of its document, so a leak would not show"
_DOCUMENTS_LEAK = "the documents of a row see each other"

_AnyCollator = Collator | DiffusionCollator


class _Probe(NamedTuple):
    changed: np.ndarray
    watched: np.ndarray
    should_see: bool
    fault: str


def check_model(model: Any, collator: Collator | DiffusionCollator | None = None) -> None:
    """Raise `TokpackError` if the model sees what the collator's batches should hide from it.

    That is another document of the row, or a noised block's answer. With a `DiffusionCollator`, it must
    also see what it should. The default is `Collator()`. A few tiny batches go through the model with all
    the keys that its `forward` takes, and the model, its mode and the random state are left as they were.

    >>> import tokpack, transformers
    >>> config = transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    >>> tokpack.check_model(transformers.BloomForCausalLM(config))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    tokpack.TokpackError: With BloomForCausalLM and this Collator, the documents of a row see each other...
    """
    require_torch("check_model")
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TokpackError(f"model must be a loaded torch model, not {type(model).__name__}.")
    collator = Collator() if collator is None else collator
    if not isinstance(collator, _AnyCollator):
        raise TokpackError(
            f"collator must be a Collator(...) or a DiffusionCollator(...), not {type(collator).__name__}."
        )
    model = _unwrapped(model)
    with _preserving_state(model), inference(model):
        cause = None
        try:
            fault = _Check(model, collator).fault()
        except _CannotRun as error:
            fault, cause = str(error), error.__cause__
        if fault:
            raise TokpackError(
                f"With {type(model).__name__} and this {type(collator).__name__}, {fault}. "
                + _remedy(model, collator, fault)
            ) from cause


def _remedy(model: Any, collator: _AnyCollator, fault: str) -> str:
    """Advice for a fault, which names another collator setting only if that passes the check."""
    others: dict[str, _AnyCollator]
    if isinstance(collator, Collator):
        flatten = not collator.flatten
        others = {f"flatten={flatten}": replace(collator, flatten=flatten)}
    else:
        others = {
            f'attention="{kind}"': replace(collator, attention=kind, return_tensors="pt")
            for kind in ("flex", "dense", "additive")
            if kind != collator.attention
        }
    faults: set[str | None] = {fault}
    failure = ""
    for setting, other in others.items():
        try:
            if (remaining := _Check(model, other).fault()) is None:
                return f"Give the collator {setting}, with which this check passes."
            faults.add(remaining)
        except _CannotRun as error:
            if setting == "flatten=True":  # The model's error may name a kernel that it lacks.
                failure = f" With {setting}, {error}."
    if isinstance(collator, Collator):
        with suppress(_CannotRun):  # A model may refuse boundaries that it cannot obey.
            faults.add(_Check(model, replace(collator, flatten=False), BOUNDARY_KEYS).fault())
    if None in faults:
        return f"Leave {listing(BOUNDARY_KEYS)} out of the batch, with which this check passes."
    if _DOCUMENTS_LEAK in faults:
        return (
            'Build the rows with packing="none", and give the collator no flatten or pad_to. Each '
            f"document is then alone in its row, and you can leave this check out.{failure}"
        )
    if fault == _IGNORES_INPUT:
        return "If some of its layers start at zero, check it after a few steps of training."
    if isinstance(collator, Collator):
        return "It must take input_ids and position_ids, and give logits for each token."
    return (
        "No other attention of the collator helps. Load the model with "
        'attn_implementation="sdpa" or "eager", or choose one whose layers all obey an attention mask.'
    )


class _CannotRun(Exception):
    """The model gives no logits to compare."""


class _Check:
    def __init__(self, model: Any, collator: _AnyCollator, left_out: Sequence[str] = ()) -> None:
        self._model, self._collator, self._left_out = model, collator, (*_LOSS_KEYS, *left_out)
        embedding = _embedding(model)
        self._ids, self._device = np.arange(embedding.num_embeddings), embedding.weight.device
        if self._device.type == "meta":  # accelerate moves the inputs of offloaded weights itself.
            self._device = "cpu"
        self._block_size, collator = _BLOCK_SIZE, replace(collator, pad_to=None)
        if isinstance(collator, Collator):
            collator = replace(collator, return_tensors="pt", block_section=False)
            self._batch = self._inputs(collator)
            self._unflattened = self._inputs(replace(collator, flatten=False))
        else:
            if collator.mask_id >= len(self._ids):
                raise TokpackError(
                    f"mask_id is {collator.mask_id}, and the model has embeddings only for ids below "
                    f"{len(self._ids)}. Call model.resize_token_embeddings({collator.mask_id + 1})."
                )
            self._ids = np.delete(self._ids, collator.mask_id)
            if collator.attention == "none":  # The model's own mask has blocks of that size.
                self._block_size = collator.block_size or _BLOCK_SIZE
            size = self._block_size if collator.mode == "block" else None
            collator = replace(collator, return_tensors="pt", sections=None, block_size=size)
            self._batch = self._unflattened = self._inputs(collator)
        if len(self._ids) < 2:
            raise TokpackError("check_model needs a model with two or more ids that text may have.")

    def fault(self) -> str | None:
        for probe in _probes(self._collator, self._block_size):
            if self._sees(probe) != probe.should_see:
                return probe.fault
        return None

    def _inputs(self, collator: _AnyCollator) -> dict[str, Any]:
        """The model's arguments for all the rows. Each run puts in `input_ids` of its own."""
        lengths = [self._block_size * blocks for blocks in (1, 3, 1)]
        row = {"input_ids": self._ids[:1].repeat(sum(lengths)), "seq_lengths": lengths}
        batch = collator([row] * 2 * _PAIRS)
        taken = inspect.signature(self._model.forward).parameters
        takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in taken.values())
        return {
            name: value.to(self._device) if hasattr(value, "to") else value
            for name, value in batch.items()
            if name == "input_ids" or (name not in self._left_out and (takes_any or name in taken))
        }

    def _sees(self, probe: _Probe) -> bool:
        generator, count = np.random.default_rng(0), len(self._ids)
        x = generator.integers(count, size=(_PAIRS, len(probe.changed)))
        y = (x + probe.changed * generator.integers(1, count, size=x.shape)) % count
        orders = self._ids[np.vstack([x, y])], self._ids[np.vstack([y, x])]
        first, second = (self._logits(self._batch, rows) for rows in orders)
        watched = np.flatnonzero(probe.watched)
        effect = np.median(_distances(first[:_PAIRS, watched], second[:_PAIRS, watched]))
        if effect <= _LEAST_EFFECT:
            return False
        rounding = 0.0
        with suppress(_CannotRun):  # A model may take nothing but flat batches.
            if len(self._batch["input_ids"]) == 1:  # There a leak would pass for rounding.
                first, second = (self._logits(self._unflattened, rows) for rows in orders)
            rounding = _distances(first, second.roll(_PAIRS, 0)).max()
        return bool(effect > _MARGIN * rounding)

    def _logits(self, batch: dict[str, Any], rows: np.ndarray) -> Any:
        """Logits of shape [B, L, V]. In `block` mode they cover only the noised half, as a loss does."""
        inputs = dict(batch)
        ids = inputs.pop("input_ids")
        try:
            output = self._model(input_ids=ids.new_tensor(rows).view_as(ids), **inputs)
            if isinstance(output, dict):
                output = output["logits"]
            logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
            positions = np.arange(5 * self._block_size)  # Unlike a slice, these must all exist.
            logits = logits.reshape(len(rows), -1, logits.shape[-1])[:, positions]
        except Exception as error:
            raise _CannotRun(
                f"a batch gives no logits ({type(error).__name__}: {first_line(error)})"
            ) from error
        if logits.isnan().any():
            raise _CannotRun("the logits are NaN")
        # `reduce_head` gives -inf for the ids that it leaves out.
        return logits.float().nan_to_num(posinf=0, neginf=0)


def _probes(collator: _AnyCollator, block_size: int) -> Iterator[_Probe]:
    """Blocks 0 and 4 are documents of their own, and blocks 1 to 3 are the watched one."""
    mode = collator.mode if isinstance(collator, DiffusionCollator) else "causal"
    length = 5 * block_size
    position = np.arange(2 * length if mode == "block" else length)
    block, is_clean = position % length // block_size, position >= length
    document, own = (block >= 1) & (block <= 3), (block == 2) & ~is_clean
    first, last = position == 2 * block_size, position == 3 * block_size - 1

    yield _Probe(document & ~last, last, True, _IGNORES_INPUT)
    if mode == "block":
        answer, earlier = is_clean & document & (block >= 2), is_clean & (block == 1)
        yield _Probe(answer, own, False, "a noised block sees its answer or the text after it")
        yield _Probe(earlier, own, True, "a noised block cannot see the clean blocks before it")
        yield _Probe(document & ~is_clean & ~own, own, False, "noised blocks see each other")
    if mode != "causal" and block_size > 1:
        yield _Probe(own & ~first, first, True, "a token cannot see the noised tokens after it")
    # This comes last because its remedy, one document to a row, fixes none of the others.
    yield _Probe(~document, document & ~is_clean, False, _DOCUMENTS_LEAK)


def _distances(logits: Any, others: Any) -> np.ndarray:
    """For each row, how far a position's logits differ on average, as a share of their size."""
    shares = (logits - others).norm(dim=-1) / logits.norm(dim=-1).clamp(min=1e-20)
    return np.array(shares.mean(dim=1).tolist())


def _embedding(model: Any) -> Any:
    """The table of input ids, which an adapter may have wrapped."""
    owner = next((m for m in model.modules() if hasattr(m, "get_input_embeddings")), None)
    for module in (model if owner is None else owner.get_input_embeddings()).modules():
        if hasattr(module, "num_embeddings"):
            return module
    raise TokpackError(
        f"{type(model).__name__} has no torch.nn.Embedding to tell which ids it takes. "
        "Give check_model the whole language model."
    )


def _unwrapped(model: Any) -> Any:
    """The model inside any wrapper, which would hide its arguments or wait for other ranks."""
    import torch

    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


@contextmanager
def inference(model: Any) -> Iterator[None]:
    """Turn off dropout and gradients, and restore each module's mode afterwards."""
    import torch

    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():  # Parents come first, as `train` also sets children.
            if module.training != mode:
                module.train(mode)


@contextmanager
def _preserving_state(model: Any) -> Iterator[None]:
    """Turn off compilation, and restore every random state afterwards."""
    import torch

    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {weight.device for weight in model.parameters()}:
            if device.type not in ("cpu", "meta"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        # Compiling for these shapes would be slow, and make the run's own shapes dynamic.
        if hasattr(torch.compiler, "set_stance"):  # New in torch 2.6.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        yield
