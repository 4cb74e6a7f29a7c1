import csv
import json
from pathlib import Path

import datasets
import pytest

import tokpack
from tokpack import TokpackError

from support import EOS, GPT2, PLAIN_TEMPLATE, SMOL, folder_rows, words, write_jsonl

# With PLAIN_TEMPLATE, a sample is "90 <prompt> 99 91 <answer> 99".
MESSAGES = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
ROW = {"input_ids": [90, 1, EOS, 91, 2, EOS], "labels": [-100] * 4 + [2, EOS], "seq_lengths": [6]}


def sample(tokens, prompt=1):
    return {"prompt": words([1] * prompt), "completion": words([2] * (tokens - prompt - 4))}


@pytest.fixture
def load(tiny):
    def load(records=None, **options):
        source = {} if records is None else {"data_files": write_jsonl("chat.jsonl", records)}
        return tokpack.load_dataset(
            "packed_chat",
            tokenizer=tiny,
            chat_template=PLAIN_TEMPLATE,
            split="train",
            **source,
            **options,
        )

    return load


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"Messages": json.dumps(MESSAGES), "prompt": "7", "conversations": []},
        {"conversations": [{"from": "human", "value": "1"}, {"from": "gpt", "value": "2"}]},
        {"prompt": "1", "completion": "2"},
        {"messages": "", "prompt": "1", "completion": "2"},
        {"prompt": json.dumps(MESSAGES[:1]), "completion": json.dumps(MESSAGES[1:])},
        {
            "messages": [
                m | {"content": [{"type": "input_text", "text": m["content"]}]} for m in MESSAGES
            ]
        },
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
        {
            "messages": [
                {"role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}]}
                for m in MESSAGES
            ]
        },
    ],
)
def test_every_shape_of_record_gives_the_same_row(load, record):
    assert load([record]).to_list() == [ROW]
    assert load(dataset=datasets.Dataset.from_list([record])).to_list() == [ROW]


@pytest.mark.parametrize("given", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_under_any_of_its_names(tiny, given, read):
    path = write_jsonl("chat.jsonl", [{"messages": [MESSAGES[0], MESSAGES[1] | {given: "7"}]}])
    template = PLAIN_TEMPLATE.replace("{{ m.content }}", f"{{{{ m.{read} }}}} {{{{ m.content }}}}")
    rows = tokpack.load_dataset(
        "packed_chat", data_files=path, tokenizer=tiny, chat_template=template
    )
    assert rows["train"][0]["labels"] == [-100] * 4 + [7, 2, EOS]


def test_an_empty_object_is_kept_once_another_record_shows_its_fields(load):
    options = {"packing": "none", "keep_columns": ["m"]}
    records = [sample(6) | {"m": value} for value in ({}, {"a": 1})]
    assert load(records, **options)[:]["m"] == [{"a": None}, {"a": 1}]
    with pytest.raises(TokpackError, match="'m' holds an object that is empty"):
        load(records[:1], **options)


def test_another_column_and_a_csv_file(load):
    with Path("chat.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Dialog", "prompt"], [json.dumps(MESSAGES), "7"]]
        )
    rows = load(data_files="chat.csv", messages_column="dialog")
    assert rows.to_list() == [ROW]
    assert [str(kind.value_type) for kind in rows.data.schema.types] == ["int32", "int64", "int32"]


def test_a_system_column_opens_the_conversation(load):
    assert load([{"system": "5", "messages": MESSAGES}])[0]["input_ids"] == [
        90,
        5,
        EOS,
        *ROW["input_ids"],
    ]


def test_a_sample_is_never_split(load, caplog):
    rows = load([sample(13), sample(11), sample(7)], seq_len=10, overflow="drop")
    ledger = tokpack.ledger(rows)
    assert rows[:]["seq_lengths"] == [[7]]
    assert (
        ledger["dropped_tokens"],
        ledger["overflow_documents"],
        ledger["supervised_tokens"],
    ) == (24, 2, 3)
    assert "dropped 24 tokens" in caplog.text
    with pytest.raises(TokpackError, match="line 2 has 11 tokens, and a row holds 10"):
        load([sample(7), sample(11)], seq_len=10, overflow="error")


def test_truncation_keeps_only_samples_with_some_answer_left(load):
    rows = load([sample(13), sample(13, prompt=8)], seq_len=10, overflow="truncate")
    assert rows[:]["labels"] == [[-100] * 4 + [2] * 6]
    assert tokpack.ledger(rows)["dropped_tokens"] == 3 + 13


@pytest.mark.parametrize("streaming", [False, True])
def test_with_no_policy_over_a_tenth_too_long_fails_and_suggests_a_length(load, streaming):
    assert len(list(load([sample(10)] * 9 + [sample(30)], seq_len=10, streaming=streaming))) == 9
    with pytest.raises(TokpackError, match="2 of the 11 samples.*seq_len=32"):
        list(load([sample(10)] * 9 + [sample(30)] * 2, seq_len=10, streaming=streaming))


def test_aligned_samples_share_no_block(tiny):
    template = "{% for m in messages %}{{ ('91 ' + m.content + ' </s> ') if m.role == 'assistant' else m.content + ' ' }}{% endfor %}"
    path = write_jsonl(
        "chat.jsonl", [{"prompt": "1 1", "completion": "2"}, {"prompt": "", "completion": "3"}]
    )
    options = {
        "tokenizer": tiny,
        "chat_template": template,
        "align": 4,
        "seq_len": 12,
        "pad_token": "0",
    }
    rows = tokpack.load_dataset("packed_chat", data_files=path, split="train", **options)
    assert rows.to_list() == [
        {
            "input_ids": [1, 1, 91, 2, EOS, 0, 0, 0, 91, 3, EOS, 0],
            "labels": [-100, -100, -100, 2, EOS, -100, -100, -100, -100, 3, EOS, -100],
            "seq_lengths": [8, 4],
        }
    ]
    assert tokpack.ledger(rows)["pad_tokens"] == 4


def test_padding_has_no_labels(load):
    (row,) = load([{"messages": MESSAGES}], seq_len=8, short_rows="pad")
    assert row == {
        "input_ids": ROW["input_ids"] + [EOS] * 2,
        "labels": ROW["labels"] + [-100] * 2,
        "seq_lengths": [6],
    }


def test_unusable_samples_and_special_text_are_counted(load, caplog):
    records = [
        {"messages": MESSAGES[:1]},
        {"messages": None},
        {"messages": []},
        {"prompt": "1 </s>", "completion": "2"},
    ]
    ledger = tokpack.ledger(load(records))
    assert ledger["skipped_by_reason"] == {"no_supervised_token": 2, "null": 1}
    assert ledger["messages_with_special_text"] == 1 and "line 4 holds '</s>'" in caplog.text


def test_kept_columns_follow_their_rows_into_a_folder(tiny):
    records = [
        sample(6 + i) | {"id": i, "image": [f"{i}.png"] if i > 1 else None, "meta": [{"a": 0.5}]}
        for i in range(5)
    ]
    records[1] |= {"prompt": None}
    options = {
        "packing": "none",
        "seq_len": None,
        "keep_columns": ["id", "image", "meta"],
        "unit_bytes": 150,
    }
    tokpack.build(
        "packed_chat",
        write_jsonl("chat.jsonl", records),
        tokenizer=tiny,
        chat_template=PLAIN_TEMPLATE,
        out="out",
        **options,
    )
    rows = datasets.load_dataset("out", split="train", cache_dir="cache").to_list()
    assert rows == folder_rows("out")
    assert [(len(row["input_ids"]), row["id"], row["image"]) for row in rows] == [
        (6, 0, None),
        (8, 2, ["2.png"]),
        (9, 3, ["3.png"]),
        (10, 4, ["4.png"]),
    ]


def test_a_kept_value_of_another_type_is_never_bent(load):
    records = [sample(6) | {"meta": {"a": 1}}] * 3 + [sample(6) | {"meta": {"a": 1, "b": 2}}]
    with pytest.raises(TokpackError, match="line 4 has .* in 'meta'"):
        load(records, packing="none", keep_columns="meta", unit_bytes=60)


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (
            {"messages": MESSAGES, "image": "a.png"},
            {},
            r'line 1 has images.*keep_columns=\["image"\]',
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}, MESSAGES[1]]},
            {},
            "line 1 has images",
        ),
        ({"messages": "Hello"}, {}, "line 1 has 'Hello' in 'messages'"),
        ({"messages": [{"role": "user", "text": "1"}]}, {}, "Give each a role and content"),
        ({"prompt": "1", "completion": {"town": "Lyon"}}, {}, "store it as JSON text"),
        ({"prompt": "1", "completion": [{"town": "Lyon"}]}, {}, "store it as JSON text"),
        ({"prompt": "1"}, {}, "no completion"),
        ({"chat": MESSAGES}, {}, "It has 'chat'. Set messages_column"),
        ({"messages": MESSAGES}, {"keep_columns": ["id"]}, 'Set packing="none"'),
        ({"messages": MESSAGES}, {"keep_columns": ["id"], "packing": "none"}, "names 'id'"),
        ({"messages": MESSAGES}, {"align": 16, "seq_len": 8}, "align=16 is more than"),
        ({"messages": MESSAGES}, {"overflow": "split"}, "Choose from 'drop'"),
    ],
)
def test_mistakes_are_named(load, record, options, message):
    with pytest.raises(TokpackError, match=message):
        load([record], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "Set tokenizer"), ({"tokenizer": GPT2}, "no default chat template")],
)
def test_a_chat_tokenizer_is_required(options, message):
    with pytest.raises(TokpackError, match=message):
        tokpack.load_dataset(
            "packed_chat", data_files=write_jsonl("chat.jsonl", [sample(6)]), **options
        )


def test_rows_are_the_same_every_way_and_follow_the_template():
    path = write_jsonl("chat.jsonl", [sample(6 + i % 40) for i in range(300)])
    options = {"data_files": path, "tokenizer": SMOL, "seq_len": 256, "unit_bytes": 6000}
    stream = list(tokpack.load_dataset("packed_chat", split="train", streaming=True, **options))
    tokpack.build("packed_chat", out="out", workers=2, **options)
    assert (
        tokpack.load_dataset("packed_chat", split="train", num_proc=3, **options).to_list()
        == stream
        == folder_rows("out")
    )
    assert "padding_free=True" in Path("out/README.md").read_text()
    assert (
        tokpack.load_dataset(
            "packed_chat", split="train", chat_template=PLAIN_TEMPLATE, **options
        ).to_list()
        != stream
    )
