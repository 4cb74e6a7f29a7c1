import functools

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from tokpack.inspection.decoding import Decoder
from tokpack.storage.folder import Folder

from support import GPT2, auto_tokenizer


def byte_fallback():
    """As Llama 2's: spaces become a mark that the first token loses, and the rest falls to bytes."""
    vocab = {token: i for i, token in enumerate([*(f"<0x{b:02X}>" for b in range(256)), "▁", "a"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    steps = tokenizers.decoders
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return tokenizer


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def pair(name):
        tokenizer = auto_tokenizer(name).backend_tokenizer if name == GPT2 else byte_fallback()
        folder = Folder.at(tmp_path_factory.mktemp("decoder"))
        folder.write("tokenizer/tokenizer.json", tokenizer.to_str().encode())
        return tokenizer, Decoder(folder, {"tokenizer": {"name": name}})

    return pair


@pytest.mark.parametrize("name", [GPT2, "byte fallback"])
@given(text=st.text("a é日本語한🙂𝔘\n\ufffd", max_size=40))
@example(text="\ufffd" * 200 + " a")
def test_the_tokens_texts_join_to_the_document(pair, name, text):
    tokenizer, decoder = pair(name)
    ids = tokenizer.encode(text).ids
    texts = decoder.texts(ids)
    assert len(texts) == len(ids) and "".join(texts) == text


def test_a_character_goes_to_its_last_token_and_a_cut_one_is_marked(pair):
    tokenizer, decoder = pair(GPT2)
    ids = tokenizer.encode("a🙂b").ids
    assert decoder.texts(ids) == ["a", "", "🙂", "b"]
    assert decoder.texts([*ids[:2], 50256, 10**6]) == [
        "a",
        "\ufffd",
        "<|endoftext|>",
        "<id 1000000>",
    ]
    assert "".join(decoder.texts(ids[2:])) == "\ufffd\ufffdb"
