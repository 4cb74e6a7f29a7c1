"""A tokenizer that has no token to pad with."""

from pathlib import Path

import pytest

import tokpack
from tokpack import TokpackError

from support import folder_rows, numbers_tokenizer, write_jsonl

TEXT = {"doc_eos": False}
CHAT = {
    "chat_template": "{% for m in messages %}{{ 7 if m.role == 'user' else 8 }} {{ m.content }} 9 {% endfor %}{% if add_generation_prompt %}8 {% endif %}"
}


@pytest.fixture(autouse=True)
def bare(in_own_folder):
    Path("bare.json").write_text(numbers_tokenizer().backend_tokenizer.to_str())


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        ("packed_text", TEXT),
        ("packed_text", TEXT | {"packing": "best_fit", "dedup": True}),
        ("packed_chat", CHAT | {"short_rows": "pad"}),
        ("packed_chat", CHAT | {"align": 4, "shuffle": True}),
    ],
)
def test_a_recipe_that_pads_is_refused_before_any_record_is_read(builder, options):
    Path("a.jsonl").write_text("{not JSON\n")
    options = options | {"data_files": "a.jsonl", "tokenizer": "bare.json", "token_cache": "cache"}
    for run, more in [
        (tokpack.build, {"out": "out"}),
        (tokpack.stats, {}),
        (tokpack.load_dataset, {}),
        (tokpack.load_dataset, {"streaming": True}),
    ]:
        with pytest.raises(TokpackError, match="no PAD token. Name one with pad_token"):
            run(builder, **options, **more)
    assert not Path("out").exists() and not Path("cache").exists()


@pytest.mark.parametrize("options", [{"short_rows": "keep"}, {"format": "megatron"}])
def test_a_recipe_that_pads_nothing_needs_no_such_token(options):
    path = write_jsonl("a.jsonl", ["1 2"])
    built = tokpack.build("packed_text", path, tokenizer="bare.json", out="out", **TEXT, **options)
    assert built["splits"]["train"]["ledger"]["row_tokens"] == 2


def test_windows_that_may_need_no_padding_are_built_after_a_warning(caplog):
    options = {"tokenizer": "bare.json", "seq_len": 3, "frame": False, "short_rows": "pad"}
    tokpack.build("openwebtext", write_jsonl("a.jsonl", ["1 2 3"]), out="out", **TEXT, **options)
    assert folder_rows("out")[0]["input_ids"] == [1, 2, 3] and "no PAD token" in caplog.text
