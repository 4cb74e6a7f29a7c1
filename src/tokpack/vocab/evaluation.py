"""Bits per byte: a model's loss on a text, in a unit that does not depend on its tokenizer.

text   <s> The wal rus           Each document is scored alone, and a text follows BOS or else EOS.
chat   <u> Hi <a> Hel lo </s>    Of a chat, only the answers are scored.
                  ^^^ ^^         Special tokens are read, but have no score and no bytes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tokpack.core.errors import TokpackError, named, warn
from tokpack.core.ledger import Ledger
from tokpack.documents.text import TextEncoding
from tokpack.sources.reading import read_unit
from tokpack.sources.records import Records
from tokpack.tokenizing.token_bytes import token_table
from tokpack.tokenizing.tokenizer import Tokenizer
from tokpack.training.model_check import inference
from tokpack.vocab.corpus import plan
from tokpack.vocab.options import VocabOptions

# The float32 logits of this many tokens take 1.2 GB with Qwen's vocabulary.
_LONGEST_WINDOW = 2048


class Scored(NamedTuple):
    """A document, and which of its tokens count."""

    ids: np.ndarray
    is_scored: np.ndarray
    bytes: int


def read_scored(files: Any, tokenizers: Sequence[Tokenizer], token: Any) -> list[list[Scored]]:
    """The documents of these files, as each tokenizer gives them."""
    ledgers = [Ledger() for _ in tokenizers]
    found: list[list[Scored]] = [[] for _ in tokenizers]
    keywords = {"data_files": {"train": files}, "tokenizer": tokenizers[0], "token": token}
    try:
        options = VocabOptions.from_keywords(keywords | {"size": 1})  # No map is chosen.
        input = options.find()
        units, columns = plan(options, input)
        text_column = columns.content[0] if columns else None
        # Each tokenizer reads anew, since records count in their ledger whenever they are encoded.
        for documents, tokenizer, ledger in zip(found, tokenizers, ledgers, strict=True):
            for unit in units:
                for records in read_unit(input, unit, columns or options.chat.columns, ledger):
                    documents += _scored(records, text_column, options, tokenizer)
        if not all(found):
            raise TokpackError("These hold no text and no answer.")
    except TokpackError as error:
        raise TokpackError(
            f"{named('evaluate')} takes files of chats, or of texts in the column 'text'. {error}"
        ) from error
    for losses in dict.fromkeys(filter(None, map(input.losses, ledgers))):
        warn(f"{named('evaluate')}: {losses}.")
    return found


def _scored(
    records: Records, text_column: str | None, options: VocabOptions, tokenizer: Tokenizer
) -> Iterator[Scored]:
    start = []
    if text_column is None:
        documents = replace(options.chat, tokenizer=tokenizer).encode(records, Ledger())
    elif any(isinstance(value, list) for value in records.values(text_column)):
        raise TokpackError("These hold ids, which only one of the two models could read.")
    else:
        encoding = TextEncoding(tokenizer=tokenizer, text_column=text_column)
        documents = encoding.tokenize(records, Ledger(), special_text=True)
        start = [tokenizer.role_ids[r] for r in ("bos", "eos") if r in tokenizer.role_ids][:1]
    sizes = token_table(tokenizer).lengths
    is_wanted = ~np.isin(documents.ids.values, tokenizer.special_ids)
    if documents.loss_mask is not None:
        is_wanted &= documents.loss_mask.values
    for own, wanted in zip(documents.ids, documents.ids.with_values(is_wanted), strict=True):
        ids = np.append(np.array(start, np.int64), own)
        is_scored = np.append(np.zeros(len(start), bool), wanted)
        is_scored[:1] = False  # Nothing predicts it.
        if is_scored.any():
            yield Scored(ids, is_scored, int(sizes[ids[is_scored]].sum()))


def score(model: Any, documents: Sequence[Scored]) -> dict[str, float]:
    """Bits per byte and scored tokens. A long document is cut into windows that share one token."""
    import torch

    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    window, nats = min(context, _LONGEST_WINDOW) if context > 1 else _LONGEST_WINDOW, 0.0
    with inference(model):
        for document in documents:
            for start in range(0, len(document.ids) - 1, window - 1):
                ids = torch.tensor(document.ids[start : start + window], device=model.device)
                is_scored = torch.tensor(document.is_scored[start + 1 : start + window])
                if is_scored.any():
                    logits = model(ids[None], use_cache=False, return_dict=True).logits[0, :-1]
                    labels = ids[1:][is_scored].to(logits.device)
                    nats += torch.nn.functional.cross_entropy(
                        logits[is_scored].float(), labels, reduction="sum"
                    ).item()
    if not math.isfinite(nats):
        raise TokpackError(
            f"The model's loss on the files of {named('evaluate')} is {nats}. If its head is "
            "reduced, restore it with reduce_head(model, None). If it is float16, load it as float32."
        )
    return {
        "bits_per_byte": nats / math.log(2) / sum(document.bytes for document in documents),
        "tokens": sum(int(document.is_scored.sum()) for document in documents),
    }
