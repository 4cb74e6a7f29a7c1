"""What a model's config adds to the choice of ids."""

import datasets
import pytest
import transformers
from vocab.helpers import texts, write_config

from tokpack import select_vocab


@pytest.mark.parametrize(
    "config",
    [
        {"vocab_size": 128, "eos_token_id": [40, 41]},
        {
            "model_type": "new",
            "text_config": {"vocab_size": 128, "eos_token_id": 40},
            "eos_token_id": 41,
        },
    ],
)
def test_the_model_gives_the_full_size_and_eos_ids(tiny, config):
    model = write_config("model", config, eos_token_id=[42, 120])
    vocab = select_vocab(texts([[1]]), size=7, tokenizer=tiny, model=model)
    assert (vocab.ids.tolist(), vocab.vocab_size) == ([40, 41, 42, 97, 98, 99, 120], 128)
    assert len(select_vocab(texts([[1]]), size=127, tokenizer=tiny, model=model)) == 127


def test_a_vision_language_config_is_read_as_an_object_or_with_its_defaults(tiny):
    config = transformers.LlavaConfig(text_config={"vocab_size": 112, "eos_token_id": 40})
    vocab = select_vocab(texts([[1]]), size=4, tokenizer=tiny, model=config)
    assert (vocab.ids.tolist(), vocab.vocab_size) == ([40, 97, 98, 99], 112)
    terse = write_config("terse", {"model_type": "llava", "text_config": {"model_type": "llama"}})
    assert select_vocab(texts([[1]]), size=4, tokenizer=tiny, model=terse).vocab_size == 32000


def test_an_added_token_past_the_models_head_is_left_out_and_counts_as_missing(tiny, caplog):
    model = write_config("model", {"vocab_size": 99})
    corpus = datasets.Dataset.from_dict({"text": [[1, 99]]})
    vocab = select_vocab(corpus, size=3, tokenizer=tiny, model=model)
    assert (vocab.ids.tolist(), vocab.coverage["tokens"]) == ([1, 97, 98], 0.5)
    assert "no row for the special ids 99" in caplog.text
