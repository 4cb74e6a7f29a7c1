"""Tokenizers, answers and rows that the scaffold tests share."""

import functools
import json
from collections import Counter
from itertools import groupby

import pyarrow as pa
import tokenizers
import transformers

from tokpack.processors import Scaffold

from support import SMOL, vectors

MASK, FILL = ADDED = ["|<MASK>|", "<|NULL|>"]
DRIVING = json.loads(vectors("scaffold_normalize")[0]["raw"])
INVOICE = {
    "vendor": {"name": "Fjord Paper", "address": {"city": "Bergen", "country": "NO"}},
    "lines": [
        {"item": "ink", "quantity": 12, "price": 2.5},
        {"item": "refund", "quantity": None, "price": -3},
    ],
    "total": 27.0,
    "paid": False,
    "notes": 'Say "hi"\nat the door.',
}


@functools.cache
def tokenizer(name=SMOL):
    made = MADE_HERE.get(name)
    loaded = made() if made else transformers.AutoTokenizer.from_pretrained(name)
    loaded.add_tokens(ADDED, special_tokens=True)
    return loaded


def llama_like():
    """BPE over "▁" with byte fallback and single digits, as Llama 2 and Mistral have."""
    vocab = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    vocab += map(chr, range(33, 127))
    merges = []
    for word in ['▁"', '":', '",', '"}', "▁{", "▁[", "▁+", "▁-", "yes", "no", "▁null", "▁true", "▁false"]:  # fmt: skip
        merges += [(word[:end], word[end]) for end in range(1, len(word))]
    vocab += [first + second for first, second in merges]
    ids = {piece: index for index, piece in enumerate(vocab)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def unigram():
    """It puts a space before all text that follows an added token, as XLM-RoBERTa does."""
    pieces = ["<unk>", "▁", '▁"', '▁",', '":', "▁null", "▁is", *map(chr, range(33, 127)), *"前方"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="always")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


MADE_HERE = {"llama_like": llama_like, "unigram": unigram}


@functools.cache
def scaffold_of(schema=None, name=SMOL, **settings):
    if name in MADE_HERE:
        return Scaffold(tokenizer(name), schema, **settings)
    return Scaffold(name, schema, add_tokens=ADDED, **settings)


def encode(text, name=SMOL):
    return tokenizer(name).encode(text, add_special_tokens=False)


def run(scaffold, rows):
    """The rows with their new columns, and the counts."""
    counts = Counter()
    columns = pa.table(scaffold.process(pa.Table.from_pylist(rows), counts))
    return [row | new for row, new in zip(rows, columns.to_pylist(), strict=True)], +counts


def run_answer(scaffold, text, name=SMOL):
    ids = encode(text, name)
    (row,), counts = run(scaffold, [{"input_ids": ids, "labels": ids}])
    return row, counts


def values_of(row, name=SMOL):
    """The text of each run of value tokens."""
    tokens = zip(row["input_ids"], row["scaffold_mask"], row["block_idx"], strict=True)
    runs = groupby(tokens, key=lambda token: token[2] >= 0 and not token[1])
    return [tokenizer(name).decode([t[0] for t in run]) for is_value, run in runs if is_value]


def waypoints(count):
    return "[" + ", ".join(f"[+{i}.25,-0{i}.50]" for i in range(count)) + "]"
