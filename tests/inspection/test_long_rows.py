"""A long row shows its head and its tail."""

import re

import pytest
from inspection.helpers import Page, export, inspect, rows_of

import tokpack

from support import write_jsonl


def shown_ids(*arguments):
    """In the terminal, and on the page."""
    lines = [line for line in rows_of(inspect("out", *arguments)) if line[0] == "|"]
    spans = [text for kind, text in Page("out", *arguments).spans if kind]
    return [[*map(int, re.findall(r"\d+", " ".join(texts)))] for texts in (lines, spans)]


@pytest.mark.parametrize(
    ("lengths", "headings"),
    [
        ([131_072], ["1, tokens 0-131071"] * 2),
        ([1024, 5, 129_019, 1024], ["1, tokens 0-1023", "4, tokens 130048-131071"]),
    ],
)
def test_a_long_row_shows_its_head_and_tail_and_is_judged_whole(lengths, headings):
    ids = list(range(131_072))
    export(input_ids=ids, labels=[*ids[:70_000], 0, *ids[70_001:]], seq_lengths=lengths)
    assert shown_ids() == [ids[:1024] + ids[-1024:]] * 2
    output, gap = inspect("out"), "129,024 tokens left out (--full shows them)"
    assert re.findall("^-- (.*)", output, re.M) == [
        f"document {headings[0]}",
        f"{gap}, tokens 1024-130047",
        f"document {headings[1]}",
    ]
    for text in (output, Page("out").text):
        assert re.search(rf"131,072 tokens, {len(lengths)} documents?, 131,072 supervised", text)
        assert gap in text and "labels differs from input_ids at 1 token." in text


@pytest.mark.parametrize(("size", "flags"), [(2048, []), (5000, ["--full"])])
def test_a_row_is_shown_whole_if_it_is_short_or_on_request(size, flags):
    export(input_ids=list(range(size)))
    assert shown_ids(*flags) == [list(range(size))] * 2
    assert "left out" not in inspect("out", *flags)


def test_padding_does_not_hide_a_rows_tail():
    export(input_ids=[*range(1, 3001), *[0] * 5000], seq_lengths=[3000])
    output = inspect("out")
    assert "952 tokens left out" in output and "2999 3000" in output and "0 ×5,000" in output


def test_no_character_is_broken_where_a_row_is_cut():
    tokpack.build("packed_text", write_jsonl("a.jsonl", ["龘" * 2000]), seq_len=4096, out="out")
    output = inspect("out", "--rows", "0")
    assert "left out" in output and "\N{REPLACEMENT CHARACTER}" not in output
