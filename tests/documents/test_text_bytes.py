"""Bits per byte by the guide's formula, beside a count of the text that the rows hold."""

import math
from itertools import accumulate, pairwise

import pytest

import tokpack

from support import GPT2, SMOL, auto_tokenizer, folder_rows, prose, words, write_jsonl

TEXTS = [*prose(9), "Zürich 你好 😀", "Short.", "The end."]
CHATS = [
    {"messages": [{"role": "user", "content": "Count."}, {"role": "assistant", "content": answer}]}
    for answer in ["Eins, zwölf.", "one two " * 40, "Three."]
]
WAYS = pytest.mark.parametrize("way", [{}, {"token_cache": "cache"}, {"shuffle": True}], ids=str)


def held_out(builder, records, **options):
    files = {"train": write_jsonl("a.jsonl", records), "test": "a.jsonl"}
    tokpack.build(builder, files, out="rows", workers=1, **options)
    return tokpack.ledger("rows")["test"]["text_bytes"]


def pieces():
    """The ids and the labels of each piece of the held-out rows."""
    for row in folder_rows("rows", "test"):
        ids = row["input_ids"]
        for a, b in pairwise([0, *accumulate(row.get("seq_lengths", [len(ids)]))]):
            yield ids[a:b], row.get("labels", ids)[a:b]


def spelled(tokenizer, ids):
    """Byte-level BPE spells each byte as one character."""
    special = {key for key, token in tokenizer.added_tokens_decoder.items() if token.special}
    return len("".join(tokenizer.convert_ids_to_tokens([i for i in ids if i not in special])))


@WAYS
@pytest.mark.parametrize(
    "packing",
    [
        {"short_rows": "drop"},
        {"packing": "best_fit", "overflow": "split"},
        {"packing": "best_fit", "overflow": "truncate"},
        {"packing": "none", "overflow": "drop"},
    ],
    ids=str,
)
def test_only_the_text_that_the_rows_hold_is_counted(way, packing):
    found = held_out("packed_text", TEXTS, tokenizer=GPT2, seq_len=16, **way, **packing)
    assert found == sum(spelled(auto_tokenizer(GPT2), ids) for ids, _ in pieces())
    assert (found == len("".join(TEXTS).encode())) == (packing.get("overflow") == "split")


def test_openwebtext_leaves_out_the_remainder_that_it_drops():
    found = held_out("openwebtext", TEXTS, tokenizer=GPT2, seq_len=64)
    assert found == sum(spelled(auto_tokenizer(GPT2), ids) for ids, _ in pieces())
    assert found < len("".join(TEXTS).encode())


@WAYS
@pytest.mark.parametrize("overflow", ["drop", "truncate"])
def test_a_chat_counts_its_supervised_text(way, overflow):
    found = held_out("packed_chat", CHATS, tokenizer=SMOL, seq_len=64, overflow=overflow, **way)
    answers = [[label for label in labels if label >= 0] for _, labels in pieces()]
    assert found == sum(spelled(auto_tokenizer(SMOL), ids) for ids in answers)
    assert (found == len("Eins, zwölf.Three.".encode())) == (overflow == "drop")


def test_documents_that_come_as_ids_count_what_they_spell():
    ids = auto_tokenizer(GPT2)(TEXTS[:3])["input_ids"]
    found = held_out("packed_text", [*ids, *TEXTS[3:]], tokenizer=GPT2)
    assert found == len("".join(TEXTS).encode())


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_whole_text_counts_its_own_bytes_whatever_the_tokenizer_makes_of_them(name):
    short = ["ZÜRICH   ﬁne", "你好"]
    options = {"seq_len": 12, "packing": "none", "overflow": "drop", "doc_eos": False}
    found = held_out("packed_text", [*short, "word " * 50], tokenizer=name, **options)
    assert found == len("".join(short).encode())


def test_a_cut_text_counts_its_words_and_their_spaces_where_tokens_spell_no_space(tiny):
    options = {"seq_len": 4, "packing": "none", "overflow": "truncate"}
    texts = [words([10, 2, 30, 4, 5, 60]), words([7])]
    assert held_out("packed_text", texts, tokenizer=tiny, **options) == len("10 2 30 4" + "7")


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
def test_bits_per_byte_of_text_with_chats_equal_a_direct_computation(overflow):
    torch = pytest.importorskip("torch")
    from training_support import tiny_llama

    def part(name, records):
        return {"data_files": {"train": write_jsonl(name, records), "test": name}}

    mix = {"web": part("w.jsonl", TEXTS[-5:]), "chats": part("c.jsonl", CHATS)}
    mix["chats"]["builder"] = "packed_chat"
    options = {"seq_len": 48, "packing": "best_fit", "overflow": overflow, "workers": 1}
    tokpack.build("packed_text", mix=mix, tokenizer=SMOL, out="rows", **options)
    model, tokenizer = tiny_llama(49152).requires_grad_(False), auto_tokenizer(SMOL)
    loader = tokpack.Loader("rows", "test", batch_size=2, drop_last=False)
    nats = sum(model(**batch, num_items_in_batch=1).loss.item() for batch in loader)
    found = nats / math.log(2) / tokpack.ledger("rows")["test"]["text_bytes"]

    bits = size = 0
    for ids, labels in pieces():
        scores = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        bits -= sum(scores[i, label].item() for i, label in enumerate(labels[1:]) if label >= 0)
        is_chat = ids[0] == tokenizer.bos_token_id
        size += spelled(tokenizer, [label for label in labels if label >= 0] if is_chat else ids)
    assert found == pytest.approx(bits / math.log(2) / size, rel=1e-4)
