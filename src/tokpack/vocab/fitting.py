"""Whether a model can be reduced, and whether a map is one for it."""

import importlib
import os
from typing import Any

from tokpack.core.errors import TokpackError, named, warn
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer, is_padding, tokens_fingerprint
from tokpack.tokenizing.vocab_map import VocabMap
from tokpack.vocab.model import Model


def require_torch(function: str) -> None:
    try:
        importlib.import_module("torch")
    except ImportError:
        raise TokpackError(
            f"{function} needs torch. Install it with: pip install 'tokpack[torch]'"
        ) from None


def as_map(vocab: Any) -> VocabMap:
    if not isinstance(vocab, VocabMap | str | os.PathLike):
        raise TokpackError(
            f"vocab must be a VocabMap or its path, not {type(vocab).__name__}. "
            "VocabMap(ids) makes a map of your own ids."
        )
    return vocab if isinstance(vocab, VocabMap) else VocabMap.load(vocab)


def usable_head(model: Any) -> Any:
    """The layer that gives the logits, if its rows can be taken."""
    import torch
    import transformers

    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise TokpackError(
            f"model must be a transformers model, not {name}. Load it with AutoModelForCausalLM, "
            "and merge any adapter into it."
        )
    head = model.get_output_embeddings()
    if head is None:
        raise TokpackError(
            f"{name} has no usable head: no layer of it gives a logit for each token. "
            "Load a language model, with AutoModelForCausalLM."
        )
    if (
        type(head).forward is not torch.nn.Linear.forward
        or type(head.weight) is not torch.nn.Parameter
        or not head.weight.is_floating_point()
        or head.weight.is_meta
    ):
        raise TokpackError(
            f"{name} has no usable head: its {type(head).__name__} is no plain linear layer with "
            "its weights in memory. Load it with no quantization, adapter or offloading."
        )
    return head


def checked_tokenizer(
    vocab: VocabMap, model: Model, tokenizer: Any, token: Any = None
) -> Tokenizer | None:
    """The model's tokenizer, if it is known. Refuse a map that was made for another."""
    source = model.tokenizer if tokenizer is None else tokenizer
    made_for = vocab._info.get("tokenizer")
    try:
        own = load_tokenizer(source, token) if made_for and source is not None else None
    except TokpackError as error:
        raise TokpackError(
            f"{error} The map is checked against the model's tokenizer: set {named('tokenizer')} to "
            "that."
        ) from error
    full, rows = vocab.vocab_size, model.vocab_size
    if made_for and own:
        if tokens_fingerprint(own, made_for["size"]) != made_for["tokens_sha256"]:
            raise TokpackError(
                f"The map was made for another tokenizer ({made_for['name']}, with "
                f"{made_for['size']:,} tokens) than that of {model.name} ({own.name}, with "
                f"{own.size:,}). Choose a map for this one: `tokpack vocab --model MODEL`."
            )
    elif full and full != rows:  # With either tokenizer unknown, the sizes are all to go by.
        sizes = f"The map is of {full:,} ids, and the head of {model.name} has {rows:,}"
        if not is_padding(*sorted((full, rows))):
            origin = f" ({made_for['name']})" if made_for else ""
            raise TokpackError(
                f"{sizes}, so it was made for another tokenizer{origin}. Choose a map for this "
                "model: `tokpack vocab --model MODEL`."
            )
        warn(f"{sizes}. Check that they belong together.")
    check_rows(vocab, model.name, rows)
    return own


def check_rows(vocab: VocabMap, name: str, rows: int) -> None:
    if vocab.ids[-1] >= rows:
        raise TokpackError(
            f"The map has the id {vocab.ids[-1]}, but the head of {name} has only {rows:,} rows. It "
            "may be for another tokenizer. Choose a map for this model: `tokpack vocab --model "
            "MODEL`."
        )
