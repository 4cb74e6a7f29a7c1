import re
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import tokpack
from tokpack.cli import app
from tokpack.processors import Blocks, ForTrainer, Positions

from support import SMOL, folder_rows, prose, write_jsonl

TRAINERS = ["axolotl", "llamafactory", "nemo"]
WIDTH = 24
# A row is its documents, each a list of whether a token is supervised.
packed_rows = st.lists(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=8), min_size=1, max_size=3),
    min_size=1,
    max_size=4,
)
FULL = [[True] * 8] * 3


def stored(documents):
    marks = [mark for document in documents for mark in document]
    return {
        "input_ids": list(range(1, WIDTH + 1)),
        "labels": [n if mark else -100 for n, mark in enumerate(marks, 1)]
        + [-100] * (WIDTH - len(marks)),
        "seq_lengths": [len(document) for document in documents],
    }


def by_plain_loop(name, row):
    labels, positions, numbers, start = [], [], [], 0
    for number, length in enumerate(row["seq_lengths"], 1):
        targets = row.get("labels", row["input_ids"])[start + 1 : start + length]
        labels += [*targets, -100] if name == "nemo" else [-100, *targets]
        positions += range(length)
        numbers += [number] * length
        start += length
    padding, lengths = len(row["input_ids"]) - start, row["seq_lengths"]
    own = {
        "axolotl": {},
        "llamafactory": {"attention_mask": numbers + [0] * padding},
        "nemo": {"seq_lens": lengths, "seq_lens_padded": [*lengths[:-1], lengths[-1] + padding]},
    }[name]
    padded = {"labels": labels + [-100] * padding, "position_ids": [*positions, *range(padding)]}
    return row | padded | own


def made_for(name, rows):
    """Through a table that is both sliced and chunked."""
    table = pa.Table.from_pylist(rows)
    return ForTrainer(name)(pa.concat_tables([table, table]).slice(len(rows) - 1)).to_pylist()[1:]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def chats():
    turns = [[("user", "Why " * (n % 5 + 1)), ("assistant", f"Because of {n}.")] for n in range(9)]
    records = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns]
    write_jsonl(Path("chats.jsonl"), records)
    return {"tokenizer": SMOL, "seq_len": 128, "short_rows": "pad"}


@pytest.fixture
def text(tiny):
    write_jsonl(Path("a.jsonl"), [{"text": line} for line in prose(12)])
    return {"tokenizer": tiny, "seq_len": 64}


@pytest.mark.parametrize("name", TRAINERS)
@settings(max_examples=30)
@given(packed_rows, st.booleans())
def test_the_columns_equal_a_plain_loop(name, rows, has_labels):
    rows = [{k: v for k, v in stored(r).items() if has_labels or k != "labels"} for r in rows]
    assert made_for(name, rows) == [by_plain_loop(name, row) for row in rows]


@pytest.mark.parametrize("name", TRAINERS)
def test_a_flag_a_recipe_file_and_map_give_the_same_rows(name, text):
    tokpack.build("packed_text", "a.jsonl", out="plain", **text)
    plain = folder_rows("plain")
    flags = ["--tokenizer", text["tokenizer"], "--seq-len", 64, "--for-trainer", name]
    run("build", "packed_text", "a.jsonl", *flags, "--out", "flag")
    assert f"for_trainer: {name}" in Path("flag/recipe.yaml").read_text()
    run("build", "flag/recipe.yaml", "--out", "again")
    run("verify", "again")
    mapped = datasets.Dataset.from_list(plain).map(ForTrainer(name), batched=True).to_list()
    assert folder_rows("flag") == folder_rows("again") == mapped
    assert mapped == [by_plain_loop(name, row) for row in plain]


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("flatten", [False, True])
def test_the_collator_gives_the_batch_of_the_plain_rows(name, flatten):
    rows = [stored(FULL), stored([[False, True, True], [True], [False, False, True, False]])]
    collator = tokpack.Collator(flatten=flatten, return_tensors="np")
    np.testing.assert_equal(collator(made_for(name, rows)), collator(rows))


def test_the_collator_refuses_shifted_labels_that_lost_their_mark():
    (row,) = made_for("nemo", [stored(FULL)])
    kept_by_trainer = {name: row[name] for name in ("input_ids", "labels", "position_ids")}
    with pytest.raises(tokpack.TokpackError, match=r"shift them again.*remove_unused_columns"):
        tokpack.Collator(return_tensors="np")([kept_by_trainer])


def test_blocks_follow_the_tokens_that_shifted_labels_predict():
    rows = [stored([[False, False, True, True, True], [False, True]])]
    plain, shifted = (Blocks(2)(pa.Table.from_pylist(r)) for r in (rows, made_for("nemo", rows)))
    assert shifted["block_idx"].equals(plain["block_idx"])


@pytest.mark.parametrize("later", [Positions(), *map(ForTrainer, TRAINERS)])
def test_shifted_labels_are_not_written_again(later):
    with pytest.raises(tokpack.TokpackError, match="already made for nemo"):
        later(pa.Table.from_pylist(made_for("nemo", [stored(FULL)])))


def test_shifted_chats_are_inspected_and_repacked_like_plain_ones(chats):
    tokpack.build("packed_chat", "chats.jsonl", out="plain", **chats)
    tokpack.build("packed_chat", "chats.jsonl", out="nemo", processors=ForTrainer("nemo"), **chats)
    assert "**shifted**" in Path("nemo/README.md").read_text()
    assert "unshifted" in Path("plain/README.md").read_text()
    shown = [re.split("(?i)row 0", run("inspect", f), maxsplit=1)[1] for f in ("plain", "nemo")]
    assert shown[0] == shown[1]
    for folder in ("plain", "nemo"):
        tokpack.build("packed_chat", folder, out=f"{folder}-256", seq_len=256)
    assert folder_rows("nemo-256") == folder_rows("plain-256")


@pytest.mark.parametrize("name", ["llamafactory", "nemo"])
def test_uneven_rows_are_refused_where_the_trainer_cannot_pad_them(name, text):
    options = {"short_rows": "keep", "processors": [ForTrainer(name)], **text}
    with pytest.raises(tokpack.TokpackError, match=r"different lengths.*short_rows=.pad.\.$"):
        tokpack.build("packed_text", "a.jsonl", out="rows", **options)
    uneven = [{"input_ids": [1] * n, "seq_lengths": [n]} for n in (8, 16)]
    with pytest.raises(tokpack.TokpackError, match="different lengths"):
        made_for(name, uneven)
    assert made_for("axolotl", uneven) == [by_plain_loop("axolotl", row) for row in uneven]


@pytest.mark.parametrize(
    ("name", "row", "problem"),
    [
        ("llamafactory", {"input_ids": [1] * 12, "seq_lengths": [12]}, "multiple of 8"),
        ("axolotl", stored(FULL) | {"attention_mask": [1] * WIDTH}, "see each other"),
        ("nemo", {"input_ids": [1, 2]}, r"Positions\(eos_id"),
        ("megatron", stored(FULL), "no trainer 'megatron'.*axolotl"),
    ],
)
def test_what_a_trainer_would_get_wrong_is_refused(name, row, problem):
    with pytest.raises(tokpack.TokpackError, match=problem):
        made_for(name, [row])
