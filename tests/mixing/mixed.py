"""What the tests of mixes share. Every document is distinct, and says whose it is."""

from collections import Counter

import tokpack

from support import EOS, flat, words, write_jsonl


def document(part, number, length):
    return [part, number // 90, number % 90, *[7] * length]


def write_part(part, lengths):
    texts = [words(document(part, number, n)) for number, n in enumerate(lengths)]
    return write_jsonl(f"part{part}.jsonl", texts)


def pieces(rows):
    """The ids of each piece of the rows."""
    found = []
    for row in rows:
        ids = iter(row["input_ids"])
        found += [[next(ids) for _ in range(length)] for length in row["seq_lengths"]]
    return found


def units_of(tiny, builder="packed_text", split="train", **options):
    """Each unit's whole documents, as they are packed."""
    options = {"packing": "none", "short_rows": "keep", "seq_len": 64} | options
    stream = tokpack.load_dataset(builder, tokenizer=tiny, streaming=True, split=split, **options)
    return [pieces(stream.shard(stream.num_shards, n)) for n in range(stream.num_shards)]


def documents_of(tiny, **options):
    return [ids[:-1] if ids[-1] == EOS else ids for ids in flat(units_of(tiny, **options))]


def tokens_by_part(documents):
    return sum((Counter({ids[0]: len(ids)}) for ids in documents), Counter())
