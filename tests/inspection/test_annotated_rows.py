"""How a row's documents, masks and blocks are shown."""

import json
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from inspection.helpers import Page, export, inspect, rows_of

import tokpack
from tokpack.processors import Blocks, Positions

from support import SMOL, folder_rows, write_jsonl


def test_masks_are_marked_without_colour(build):
    build([3, 2], seq_len=12, processors=[Positions()])
    output = inspect("out")
    assert "Legend:  ^^^ supervised  (no mark) not supervised  ... padding\n" in output
    assert rows_of(output) == [
        "Row 0 of train: 12 tokens, 2 documents, 5 supervised, 2 not supervised, 5 padding",
        "-- document 1, tokens 0-3",
        "|  1 2 3</s>",
        "    ^^^^^^^^",
        "-- document 2, tokens 4-6",
        "|   4 5</s>",
        "     ^^^^^^",
        "-- padding, tokens 7-11",
        "|  </s> ×5 ",
        "   ........",
    ]


def test_colour_replaces_the_marks_unless_it_is_turned_off(build):
    build([3, 2], seq_len=12, processors=[Positions()])
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm-256color"}
    coloured = inspect("out", **terminal)
    supervised = re.search(r"(\x1b\[[\d;]+m) supervised ", coloured)[1]
    assert re.findall(re.escape(supervised) + r" (\d)", coloured) == ["2", "3", "5"]
    assert "^" not in coloured and " ^^^^^^^^" in inspect("out", NO_COLOR="1", **terminal)


def test_scaffold_and_blocks_are_marked(build):
    def scaffold(batch):
        return {
            "scaffold_mask": [[False, True, False, False, True, False, False]],
            "block_idx": [[-1, 0, 0, 1, 2, 2, -1]],
            "block_section": [["why", "why", "<b>\x1b"]],
        }

    build([6], seq_len=7, processors=[Positions(), scaffold])
    assert rows_of(inspect("out"))[2:] == [
        r"|  1[0 why] 2 3[1] 4[2 <b>\x1b] 5 6[no block]</s>",
        r"    bbbbbbb==^^bbb^^bbbbbbbbbbb==^^bbbbbbbbbb^^^^",
    ]
    page = Page("out")
    assert page.spans[-12:-1] == [
        ["ignored", "1"],
        ["block", "0 why"],
        ["scaffold", " 2"],
        ["supervised", " 3"],
        ["block", "1"],
        ["supervised odd", " 4"],
        ["block", r"2 <b>\x1b"],
        ["scaffold", " 5"],
        ["supervised", " 6"],
        ["block", "no block"],
        ["supervised special", "</s>"],
    ]


def test_the_marks_of_a_chat_lie_under_its_answer_at_any_width():
    answer = "日本語 is wide, and this answer is long enough to wrap.\n\nTwice."
    path = write_jsonl("a.jsonl", [{"prompt": "A question?", "completion": answer}])
    tokpack.build("packed_chat", path, tokenizer=SMOL, out="out")
    for width in (20, 47, 200):
        lines = [
            re.sub("[日本語]", r"\g<0>\0", line)
            for line in rows_of(inspect("out", COLUMNS=str(width)))
        ]
        pairs = [(a, b) for a, b in pairwise(lines) if b.strip().startswith("^")]
        marked = "".join(c for a, b in pairs for c, mark in zip(a, b, strict=False) if mark == "^")
        assert marked.replace("\0", "") == answer.replace("\n", "↵") + "<|im_end|>"
        assert max(map(len, lines)) <= width


def test_framed_rows_are_cut_at_their_eos(build):
    build([2, 5], "openwebtext", seq_len=7, short_rows="pad")
    texts = [line for line in rows_of(inspect("out")) if line.startswith(("|", "--"))]
    assert texts == [
        *("-- document 1, tokens 0-3", "|  <s>1 2</s>", "-- document 2, tokens 4-6", "|   3 4</s>"),
        *("-- document 1, tokens 0-5", "|  <s>5 6 7</s></s>", "-- padding, tokens 6-6", "|  </s>"),
    ]


def test_without_a_tokenizer_ids_are_shown():
    tokpack.build("synthetic", seq_len=32, out="out", processors=[Blocks(4)])
    output, row = inspect("out", "--rows", "3"), folder_rows("out")[3]
    texts = re.sub(r"\[\d+\]", "", " ".join(line[1:] for line in rows_of(output) if line[0] == "|"))
    assert list(map(int, texts.split())) == row["input_ids"] and "ids are shown" in output
    assert output.count("-- document") == row["position_ids"].count(0)


@pytest.mark.parametrize("columns", [["input_ids", "labels"], ["labels"]])
def test_reduced_ids_are_mapped_back(build, columns):
    def reduce(batch):
        return {
            c: [[{1: 0, 2: 1, 99: 2}.get(i, i) for i in row] for row in batch[c]] for c in columns
        }

    provenance = build([2], seq_len=3, processors=[Positions(), reduce])
    provenance["recipe"]["processors"][1] = {
        "name": "ReduceVocab",
        "settings": {"columns": columns},
    }
    Path("out/provenance.json").write_text(json.dumps(provenance))
    Path("out/vocab").mkdir()
    vocab_map = {"vocab_map": np.array([1, 2, 99], np.int32)}
    safetensors.numpy.save_file(vocab_map, "out/vocab/vocab_map.safetensors")
    assert rows_of(inspect("out"))[1:] == ["-- document 1, tokens 0-2", "|  1 2</s>", "    ^^^^^^"]


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        (
            {"labels": [5, 6, 0], "attention_mask": [1.0, 1.0, 0.0]},
            "The loss falls on 1 token of padding.",
        ),
        ({"labels": [-100] * 3}, "No token is supervised."),
        ({"labels": [6, 0, -100]}, "labels differs from input_ids at 2 tokens."),
        (
            {"seq_lengths": [1, 2], "position_ids": [0, 1, 2]},
            "position_ids does not start at 0 in 1 document.",
        ),
        ({"labels": 1}, "labels does not hold a number for each token, so it is not shown."),
        (
            {"block_idx": [0]},
            "block_idx does not hold a number for each token, so it is not shown.",
        ),
    ],
)
def test_a_doubtful_mask_gets_a_warning(columns, warning):
    export(input_ids=[5, 6, 0], **columns)
    output = inspect("out")
    assert re.findall("Warning: (.*)", output) == [warning] and warning in Page("out").text
    assert ("   !!" in output) == ("padding" in warning)
