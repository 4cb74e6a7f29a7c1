"""A column of one flag a turn. Words are ids here."""

import json

import datasets
import pytest

import tokpack
from tokpack import TokpackError

from support import EOS, PLAIN_TEMPLATE, write_jsonl

TURNS = [{"role": role, "content": str(n)} for n, role in enumerate(["user", "assistant"] * 2, 1)]
NAMES = ["weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"]
NAMES += ["train", "training", "trainable", "loss"]


@pytest.fixture
def labels(tiny):
    def labels(*records, **options):
        source = {"data_files": write_jsonl("a.jsonl", records)} if records else {}
        options |= {
            "tokenizer": tiny,
            "chat_template": PLAIN_TEMPLATE,
            "packing": "none",
            "streaming": True,
        }
        rows = tokpack.load_dataset("packed_chat", split="train", **source, **options)
        return [[label for label in row["labels"] if label != -100] for row in rows]

    return labels


def test_a_column_is_obeyed_under_each_name_of_a_flag(labels, caplog):
    records = [{"messages": TURNS, name: [0, 0, 0, 1]} for name in NAMES]
    records += [
        {"messages": TURNS, "masked": [True, True, True, False]},
        {"messages": TURNS, "loss_mask": "[0, 0, null, null]", "system": "5"},
        {"messages": [*TURNS[:1], TURNS[1] | {"weight": 0}, *TURNS[2:]], "loss_mask": [0, 1, 0, 1]},
        {"prompt": TURNS[:1], "completion": json.dumps(TURNS[1:]), "loss_mask": [0, 0, 0, 1]},
    ]
    assert labels(*records) == [[4, EOS]] * len(records) and not caplog.text
    assert labels(dataset=datasets.Dataset.from_list(records[:1])) == [[4, EOS]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([0, 1], r"\[0, 1\] in 'loss_mask', and 4 turns"),
        ("[0 0 0 1]", "or such a list as JSON"),
        ([0, 0.5, 0, 1], "loss_mask is 0.5"),
    ],
)
def test_a_column_that_does_not_fit_is_refused(labels, flags, message):
    with pytest.raises(TokpackError, match=f"line 1 .*{message}"):
        labels({"messages": TURNS, "loss_mask": flags})


def test_a_kept_column_of_another_length_is_the_trainers(labels):
    record = {"messages": TURNS, "loss_mask": [1] * 12}
    assert labels(record, keep_columns="loss_mask") == [[2, EOS, 4, EOS]]
