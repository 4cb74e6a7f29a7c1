"""`select_vocab`: count a corpus on the builders' path, and choose a vocabulary map from it."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from tokpack.core.errors import TokpackError, named, warn
from tokpack.tokenizing.loading import DEFAULT_TOKENIZER
from tokpack.tokenizing.tokenizer import tokens_fingerprint, tokens_of
from tokpack.tokenizing.vocab_map import TOKENS_FILE, VocabMap
from tokpack.vocab.choosing import Chooser
from tokpack.vocab.corpus import count
from tokpack.vocab.coverage import measure_coverage
from tokpack.vocab.lossless_tokenizer import reduced_files
from tokpack.vocab.model import Model, read_model
from tokpack.vocab.options import VocabOptions
from tokpack.vocab.rows import built_folder, with_rows_of


def select_vocab(source: Any = None, **options: Any) -> VocabMap:
    """Choose the `size` ids that serve a corpus best, and measure how much of it they cover.

    `source` is files or a dataset object, of texts, chats or built rows. It takes the builders' input,
    tokenizer and chat options, and those of `tokpack vocab`.

    >>> import datasets, tokpack
    >>> texts = datasets.Dataset.from_dict({"text": ["a b b", "a b c"]})
    >>> vocab = tokpack.select_vocab(texts, size=3, tokenizer="openai-community/gpt2")
    >>> vocab.ids.tolist(), vocab.coverage["documents"]
    ([64, 275, 50256], 0.5)
    """
    given = VocabOptions.from_keywords(_with_source(source, options))
    model = None if given.model is None else read_model(given.model, given.token)
    chosen = _resolved(given, model)
    tokenizer, chooser = chosen.loaded_tokenizer, Chooser(chosen, model)
    if chosen.size:
        chooser.check_size(chosen.size)

    whole, held = count(chosen, max(chooser.full, tokenizer.size))
    size = chosen.size or chooser.size_at(chosen.miss_rate or 0, whole.counts)
    ((kept, filled),) = chooser.choose([size], whole.counts)
    if filled:
        warn(
            f"{chosen.method} found no token for {filled:,} of the {size:,} slots. They were "
            "filled by output frequency, input frequency and lowest id. More text would use them better."
        )
    vocab = VocabMap(np.flatnonzero(kept), chooser.full)
    vocab.coverage = measure_coverage(chooser, whole, held, size)
    made_for = {
        "name": tokenizer.name,
        "size": tokenizer.size,
        "tokens_sha256": tokens_fingerprint(tokenizer, tokenizer.size),
        **{f"{role}_id": token_id for role, token_id in tokenizer.role_ids.items()},
    }
    vocab._info = {"method": chosen.method, "tokenizer": made_for}
    vocab._companions = {TOKENS_FILE: orjson.dumps(tokens_of(tokenizer))}
    if merges := chooser.merges:
        vocab.coverage["extra_tokens"] = merges.extra_tokens(vocab.ids, whole.sample())
        files = reduced_files(tokenizer, vocab.ids)
        vocab._companions |= {f"tokenizer/{k}": v for k, v in files.items()}
    return vocab


def _with_source(source: Any, options: dict[str, Any]) -> dict[str, Any]:
    if source is None:
        return options
    if options.get("data_files") is not None or options.get("dataset") is not None:
        raise TokpackError(
            f"The source is given twice. Leave out {named('data_files')} and {named('dataset')}."
        )
    parts = source.values() if isinstance(source, Mapping) else [source]
    datasets = sys.modules.get("datasets")  # Whoever holds one of its objects has imported it.
    kinds = (datasets.Dataset, datasets.IterableDataset) if datasets else ()
    is_object = any(isinstance(part, kinds) for part in parts)
    return options | {"dataset" if is_object else "data_files": source}


def _resolved(options: VocabOptions, model: Model | None) -> VocabOptions:
    """The same options, with an output folder as its shards, and the tokenizer settled."""
    if built := built_folder(options):
        options = with_rows_of(built, options)
    if options.tokenizer is None:
        if model and model.tokenizer is None:
            raise TokpackError(f"The model comes with no tokenizer. Set {named('tokenizer')}.")
        options = replace(options, tokenizer=model.tokenizer if model else DEFAULT_TOKENIZER)
    added_ids = options.loaded_tokenizer.added_ids
    if model and any(added_ids.get(token, 0) >= model.vocab_size for token in options.add_tokens):
        raise TokpackError(
            f"{named('add_tokens')} makes ids past the {model.vocab_size:,} of {model.name}. Resize "
            f"the model first, or leave out {named('model')}."
        )
    return replace(options, tokenizer=options.loaded_tokenizer)
