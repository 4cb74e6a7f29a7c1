import json
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tokpack
from tokpack import TokpackError

from support import GPT2, SMOL, auto_tokenizer, flat, write_jsonl

ROBERTA = "FacebookAI/roberta-base"
TEXTS = [paragraph for text in topics.values() for paragraph in text.split("\n\n")][:600]


def reduce(tokenizer, size, texts=TEXTS, folder=".", **options):
    source = write_jsonl(f"{folder}/in.jsonl", texts)
    vocab = tokpack.select_vocab(source, size=size, tokenizer=tokenizer, lossless=True, **options)
    vocab.save(f"{folder}/out")
    return vocab, transformers.AutoTokenizer.from_pretrained(f"{folder}/out/tokenizer")


def small_bpe(merges, **settings):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = dict.fromkeys([*alphabet, *(left + right for left, right in merges)])
    model = tokenizers.models.BPE({token: i for i, token in enumerate(vocab)}, merges, **settings)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module", params=[GPT2, ROBERTA, SMOL])
def reduced(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lossless")
    return auto_tokenizer(request.param), *reduce(request.param, 1024, folder=folder)


def test_its_id_i_is_the_maps_ith_and_it_has_no_others(reduced):
    full, vocab, small = reduced
    assert len(small) == len(vocab) == 1024
    assert small.convert_ids_to_tokens(range(1024)) == full.convert_ids_to_tokens(
        vocab.ids.tolist()
    )
    assert (small.eos_token, small.chat_template) == (full.eos_token, full.chat_template)


@given(text=st.text())
def test_random_unicode_comes_back_as_from_the_full_tokenizer(reduced, text):
    full, vocab, small = reduced
    ids = small.encode(text, add_special_tokens=False)
    # SmolLM2 itself has no token for some bytes.
    expected = full.decode(full.encode(text)) if full.name_or_path == SMOL else text
    assert small.decode(ids) == full.decode(vocab.restore(ids)) == expected


def test_covered_text_keeps_its_tokens_and_the_report_has_the_cost_of_the_rest(reduced):
    full, vocab, small = reduced
    kept = set(vocab.ids.tolist())
    covered = [text for text in TEXTS if kept >= set(full.encode(text))]
    assert len(covered) > 20
    for text in covered:
        assert vocab.restore(small.encode(text)).tolist() == full.encode(text)
    before, after = (len(flat(t(TEXTS, add_special_tokens=False).input_ids)) for t in (full, small))
    assert vocab.coverage["extra_tokens"] == pytest.approx(after / before - 1) and after > before


def test_it_drives_a_builder():
    _, small = reduce(GPT2, 512)
    texts = [*TEXTS[:50], "naïve 你好 👩‍👩‍👧"]
    options = {"tokenizer": "out/tokenizer", "short_rows": "keep", "split": "train"}
    rows = tokpack.load_dataset("packed_text", data_files=write_jsonl("b.jsonl", texts), **options)
    assert flat(rows["input_ids"]) == flat([*small.encode(text), 511] for text in texts)


def test_every_size_is_met_exactly_where_a_token_can_be_merged_in_two_ways():
    # BPE makes "abc" from "a" and "bc". The other two ways would leave it out of reach.
    merges = [("b", "c"), ("a", "b"), ("a", "bc"), ("ab", "c"), ("abc", "d"), ("x", "y")]
    full = small_bpe(merges)
    full.add_tokens(["<plain>", "<rare>"])
    full.add_special_tokens({"eos_token": "<eos>"})
    # "abcd" needs three slots. While it does not fit, the lowest ids fill them.
    merged = ["", "bc", "bc ab", "bc abc abcd", "bc abc abcd ab", "bc abc abcd ab xy"]
    for size, expected in enumerate(merged, 258):
        vocab, small = reduce(full, size, ["<plain>", "<plain>", "abcd"])
        longer = {token for token in small.get_vocab() if len(token) > 1}
        assert longer == {"<eos>", "<plain>", *expected.split()}
        assert small.convert_ids_to_tokens(range(size)) == full.convert_ids_to_tokens(
            vocab.ids.tolist()
        )
        text = "abcd <rare><plain><eos> e\u0301"
        assert small.decode(small.encode(text)) == unicodedata.normalize("NFC", text)
    assert small.tokenize("abcd") == ["abcd"]


def test_a_required_token_brings_its_ancestors():
    (word,) = auto_tokenizer(GPT2).encode(" international")
    vocab, small = reduce(GPT2, 280, ["a b"], keep=[word])
    assert vocab.restore(small.encode(" international")).tolist() == [word]


def test_sizes_and_ids_that_no_tokenizer_can_have_are_refused():
    Path("config.json").write_text(json.dumps({"vocab_size": 50304}))
    for options, message in [
        ({"size": 256}, "at least 257"),
        ({"size": 50300}, "only the tokenizer's 50,257 tokens"),
        ({"size": 512, "keep": [50300]}, "has no token for it"),
    ]:
        with pytest.raises(TokpackError, match=message):
            reduce(GPT2, model="config.json", **options)


def test_bytes_that_the_full_tokenizer_lacks_get_a_warning(caplog):
    reduce(GPT2, 384, ["a"])
    assert "no token for the bytes" not in caplog.text
    reduce(SMOL, 384, ["a"])
    assert "no token for the bytes '0x4'" in caplog.text
