"""The share of tokens and documents that a map is reported to cover."""

import numpy as np
from vocab.helpers import plain_choice, texts, zipf_documents
from xxhash import xxh3_64_intdigest

from tokpack import select_vocab
from tokpack.core.ragged import Ragged
from tokpack.vocab import coverage as coverage_module
from tokpack.vocab.counts import Pairs

from support import flat


def test_coverage_equals_a_plain_loop_at_every_size_in_its_table(tiny):
    corpus = zipf_documents(400)
    coverage = select_vocab(texts(corpus), size=20, tokenizer=tiny).coverage
    held = [ids for ids in corpus if xxh3_64_intdigest(np.array(ids, "<i4")) % 10 == 0]
    others = [ids for ids in corpus if ids not in held]

    def shares(chosen_from, judged_on, size):
        kept = set(plain_choice(chosen_from, [], size))
        by_token = [i in kept for i in flat(judged_on)]
        return np.mean(by_token), np.mean([kept >= set(ids) for ids in judged_on])

    assert [line["size"] for line in coverage["by_size"]] == [4, 8, 16, 20, 32, 64]
    for line in [*coverage["by_size"], coverage | {"size": 20}]:
        assert (line["tokens"], line["documents"]) == shares(corpus, corpus, line["size"])
        unseen = line["held_out_tokens"], line["held_out_documents"]
        assert unseen == shares(others, held, line["size"])
    assert coverage["counted"] == {
        "tokens": len(flat(corpus)),
        "documents": 400,
        "held_out_tokens": len(flat(held)),
        "held_out_documents": len(held),
    }


def test_tokens_that_only_held_out_documents_have_are_in_the_map_but_not_its_held_out_share(tiny):
    coverage = select_vocab(texts([[i] for i in range(40, 90)]), size=53, tokenizer=tiny).coverage
    assert (coverage["tokens"], coverage["held_out_tokens"]) == (1, 0)
    assert select_vocab(texts([[1]]), size=4, tokenizer=tiny).coverage["held_out_tokens"] is None


def test_the_sample_stays_bounded_however_much_is_added(monkeypatch):
    monkeypatch.setattr(coverage_module, "SAMPLE_TOKENS", 1000)
    tally, rng = coverage_module.Tally(100), np.random.default_rng(0)
    copies = np.ones(500, np.int32)
    for batch in range(400):
        ids = rng.integers(0, 100, 500, np.int32) if batch > 200 else copies
        documents = Ragged.from_lengths(ids, [10] * 50)
        tally.add(np.array([xxh3_64_intdigest(d) for d in documents], np.uint64), Pairs(documents))
        assert sum(len(part.values) for part in tally._sample) <= 2000
    assert tally.counts.outputs.sum() == 200_000
