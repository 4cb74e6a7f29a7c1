import pytest

import tokpack
from tokpack import TokpackError, VocabMap, token_id
from tokpack.processors import Positions, ReduceVocab

from support import EOS, folder_rows, write_jsonl

pytest_plugins = ["hub.client"]

ADDED = ["<a>", "<mask>"]


@pytest.fixture
def options(tiny):
    path = write_jsonl("in.jsonl", ["7 <mask> 5"])
    return {
        "data_files": path,
        "tokenizer": tiny,
        "add_tokens": ADDED,
        "special_tokens": "parse",
        "seq_len": 4,
    }


@pytest.mark.parametrize("columns", [None, ["input_ids", "labels"], ["labels"]])
def test_an_added_token_has_the_id_that_the_rows_hold(options, tiny, columns):
    vocab = VocabMap([5, 7, EOS, 101])
    options["processors"] = [Positions(), ReduceVocab(vocab, columns)] if columns else []
    tokpack.build("packed_text", out="out", workers=1, **options)
    streamed = next(
        iter(tokpack.load_dataset("packed_text", streaming=True, split="train", **options))
    )
    is_reduced = "input_ids" in (columns or [])
    expected = 3 if is_reduced else 101
    assert folder_rows("out")[0]["input_ids"][1] == streamed["input_ids"][1] == expected
    assert token_id("<mask>", "out") == expected
    for given in [vocab, "out"] if is_reduced else [None]:
        assert token_id("<mask>", tokenizer=tiny, add_tokens=ADDED, vocab=given) == expected


def test_tokens_are_added_in_the_order_given_as_in_a_build(options, tiny):
    added = ADDED[::-1]
    tokpack.build("packed_text", out="out", workers=1, **options | {"add_tokens": added})
    found = token_id("<mask>", tokenizer=tiny, add_tokens=added)
    assert found == folder_rows("out")[0]["input_ids"][1] == 100


def test_a_hub_dataset_gives_its_reduced_id(options, client):
    reduce = ReduceVocab(VocabMap([5, 7, EOS, 101]))
    tokpack.build("packed_text", out="out", workers=1, processors=[reduce], **options)
    client("tokpack.push('out', 'me/masked', config='small')")
    assert client("tokpack.token_id('<mask>', 'me/masked', config='small')") == 3


def test_a_token_that_cannot_be_found_is_an_error_with_a_remedy(tiny):
    with pytest.raises(TokpackError, match="has no token '<mask>'.*add_tokens"):
        token_id("<mask>", tokenizer=tiny)
    with pytest.raises(TokpackError, match="lacks '<mask>'.*first id past the map, 2"):
        token_id("<mask>", tokenizer=tiny, add_tokens="<mask>", vocab=VocabMap([5, 7]))
    tokpack.build("synthetic", out="out", workers=1)
    with pytest.raises(TokpackError, match="no tokenizer.*an id above"):
        token_id("<mask>", "out")
    for arguments in (
        {},
        {"location": "out", "add_tokens": ADDED},
        {"location": [{"input_ids": [1]}]},
    ):
        with pytest.raises(TokpackError, match="either the path of a built dataset"):
            token_id("<mask>", **arguments)
