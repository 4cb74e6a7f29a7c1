"""Text files that were likely meant to be cut otherwise."""

from pathlib import Path

import pytest

import tokpack

from support import GPT2, folder_rows

WIKI = " \n = Title = \n \n Some words . \n \n"


def built(out, **options):
    provenance = tokpack.build("packed_text", "a.txt", out=out, seq_len=64, **options)
    return provenance["splits"]["train"]["ledger"]


def test_blank_lines_stay_documents_and_are_counted_with_or_without_the_cache(caplog):
    Path("a.txt").write_text(WIKI)
    ledger = built("plain", doc_separator="\n")
    assert ledger == built("cached", doc_separator="\n", token_cache="cache")
    assert (ledger["documents"], ledger["blank_documents"]) == (5, 3)
    assert folder_rows("plain")[0]["seq_lengths"] == [2, 5, 2, 5, 2]
    first, second = caplog.messages
    assert first == second and "a.txt, line 1 is only white space" in first
    assert r'set filters="text != \" \""' in first
    assert "blank_documents" not in built("mended", doc_separator="\n", filters='text != " "')


@pytest.mark.parametrize("token_cache", [None, "cache"])
@pytest.mark.parametrize(
    ("kind", "end"), [(GPT2, "<|endoftext|>"), ("", "<|endoftext|>"), ("", "</s>")]
)
def test_stories_in_one_text_file_get_the_advice_to_cut_it(tiny, kind, end, token_cache, caplog):
    Path("a.txt").write_text(f"1 2\n{end}\n3 4\n{end}\n")
    options = {"tokenizer": kind or tiny, "token_cache": token_cache}
    assert built("whole", **options)["documents_with_special_text"] == 1
    assert f'doc_separator="{end}"' in caplog.text and "special_tokens" not in caplog.text
    caplog.clear()
    assert built("cut", doc_separator=end, **options)["documents"] == 2 and not caplog.text


def test_an_end_that_is_parsed_gets_no_advice(caplog):
    Path("a.txt").write_text("One.<|endoftext|>Two.")
    assert built("out", special_tokens="parse")["text_tokens"] == 5 and not caplog.text
