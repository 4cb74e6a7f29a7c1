"""Each shape of record gives the rows of the same conversation written as `messages`."""

import csv
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokpack
from tokpack import TokpackError
from tokpack.chat.encoding import ChatEncoding
from tokpack.core.ledger import Ledger
from tokpack.sources.records import Records
from tokpack.sources.source import Block

from support import SMOL, auto_tokenizer, write_jsonl

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def shared(role, value):
    return {"from": role, "value": value}


def calling(functions, content=""):
    return said("assistant", content, tool_calls=[{"function": f} for f in functions])


ASK, REPLY = said("user", "Add.\n1 2"), said("assistant", "3")
EARLIER = [said("user", "Hi"), said("assistant", "Hello")]
A, B = {"name": "sum", "arguments": {"a": "é"}}, {"name": "max", "arguments": {"b": 1}}
RESULTS = [said("tool", "7"), said("tool", "8")]
TOOL_USE = [ASK, calling([A, B], "Wait."), *RESULTS, REPLY]
COLUMNS = {"prompt_column": "q", "completion_column": "a"}
CHOSEN = {"completion_column": "chosen"}
# A record, the options that read it, and its messages.
SHAPES = {
    "alpaca": ({"instruction": "Add.", "input": "1 2", "output": "3"}, {}, [ASK, REPLY]),
    "alpaca, no input": ({"instruction": "Hi", "input": "", "output": "Hello"}, {}, EARLIER),
    "alpaca, history": (
        {"instruction": "Add.\n1 2", "output": "3", "system": "S", "history": [["Hi", "Hello"]]},
        {},
        [said("system", "S"), *EARLIER, ASK, REPLY],
    ),
    "alpaca, named": (
        {"Instruction": "Add.", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]]},
        {"prompt_column": "Instruction"},
        [*EARLIER, ASK, REPLY],
    ),
    "alpaca, both named": (
        {"instruction": "Add.", "input": "1 2", "a": "3"},
        {"prompt_column": "instruction", "completion_column": "a"},
        [ASK, REPLY],
    ),
    "alpaca, the instruction as the system turn": (
        {"instruction": "S", "input": "Hi", "output": "Hello"},
        {"system_column": "instruction", "prompt_column": "input", "completion_column": "output"},
        [said("system", "S"), *EARLIER],
    ),
    "history of pairs": (
        {"q": ASK["content"], "a": "3", "history": [["Hi", "Hello"]]},
        COLUMNS,
        [*EARLIER, ASK, REPLY],
    ),
    "history of messages": (
        {"q": ASK["content"], "a": "3", "history": [EARLIER[0], EARLIER[1] | {"weight": 0}]},
        COLUMNS,
        [EARLIER[0], EARLIER[1] | {"weight": 0}, ASK, REPLY],
    ),
    "a prompt of several columns": (
        {"task": "Add.", "x": 1, "input": "2", "a": "3", "role": "S"},
        {"prompt_format": "{task}\n{x} {input}", "completion_column": "a", "system_column": "role"},
        [said("system", "S"), ASK, REPLY],
    ),
    "a blank in such a prompt": (
        {"instruction": "{a}", "context": "", "output": "3"},
        {"prompt_format": "{{{instruction}}}{context}"},
        [said("user", "{{a}}"), REPLY],
    ),
    "an empty system turn": (
        {"messages": [said("system", ""), *EARLIER], "system": "S"},
        {},
        [said("system", "S"), *EARLIER],
    ),
    "a refusal": (
        {"messages": [*EARLIER, ASK, said("assistant", None, refusal="3")]},
        {},
        [*EARLIER, ASK, REPLY],
    ),
    "a refusal as a part": (
        {
            "messages": [
                said("user", [{"text": ASK["content"]}]),
                said("assistant", [{"type": "refusal", "refusal": "3"}]),
            ]
        },
        {},
        [ASK, REPLY],
    ),
    "reasoning beside a blank name for it": (
        {"messages": [ASK, REPLY | {"reasoning_content": "", "reasoning": "Hm."}]},
        {},
        [ASK, REPLY | {"reasoning_content": "Hm."}],
    ),
    "llama-factory's parts": (
        {
            "messages": [
                said("user", [{"type": "text", "value": ASK["content"]}]),
                said(
                    "assistant",
                    [
                        *({"type": "reasoning", "value": text} for text in ("H", "m.")),
                        {"type": "text", "value": "Wait."},
                        *({"type": "tool_call", "value": json.dumps(f)} for f in (A, B)),
                    ],
                ),
                said("tool", [{"type": "tool_result", "value": r["content"]} for r in RESULTS]),
                said("assistant", [{"type": "text", "value": "3"}]),
            ]
        },
        {},
        [ASK, TOOL_USE[1] | {"reasoning_content": "Hm."}, *RESULTS, REPLY],
    ),
    "two columns": ({"q": ASK["content"], "a": 3}, COLUMNS, [ASK, REPLY]),
    "two messages": ({"q": ASK, "a": REPLY}, COLUMNS, [ASK, REPLY]),
    "an answer in the prompt": (
        {"prompt": [*EARLIER, ASK], "completion": [REPLY], "system": "S"},
        {},
        [said("system", "S"), EARLIER[0], EARLIER[1] | {"weight": 0}, ASK, REPLY],
    ),
    "chosen": ({"prompt": "Hi", "chosen": "Hello", "rejected": "No"}, CHOSEN, EARLIER),
    "chosen repeats the prompt": ({"prompt": "Hi", "chosen": EARLIER}, CHOSEN, EARLIER),
    "chosen after turns": (
        {"conversations": [shared("human", "Hi")], "chosen": shared("gpt", "Hello")},
        CHOSEN,
        EARLIER,
    ),
    "sharegpt": (
        {
            "conversations": [
                shared("human", ASK["content"]),
                shared("function_call", json.dumps([A, B])),
                *(shared("observation", result["content"]) for result in RESULTS),
                shared("gpt", "3"),
            ]
        },
        {},
        [ASK, calling([A, B]), *RESULTS, REPLY],
    ),
    "ms-swift": (
        {
            "messages": [
                ASK,
                said("assistant", "Wait."),
                *(said("tool_call", json.dumps(call)) for call in (A, B)),
                *(result | {"role": "tool_response"} for result in RESULTS),
                REPLY,
            ]
        },
        {},
        TOOL_USE,
    ),
    "openai": (
        {
            "messages": [
                ASK,
                calling([f | {"arguments": json.dumps(f["arguments"])} for f in (A, B)], "Wait."),
                *RESULTS,
                REPLY,
            ]
        },
        {},
        TOOL_USE,
    ),
    "objects as arguments": ({"messages": TOOL_USE}, {}, TOOL_USE),
    "a completion of messages": ({"prompt": "Hi", "completion": EARLIER[1:]}, {}, EARLIER),
    "a completion of one message": ({"prompt": "Hi", "completion": EARLIER[1]}, {}, EARLIER),
    "openai's preference": (
        {"input": {"messages": [ASK]}, "preferred_output": [REPLY]},
        {"prompt_column": "input.messages", "completion_column": "preferred_output"},
        [ASK, REPLY],
    ),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "contents": [
                {"parts": [{"text": ASK["content"]}]},
                {"role": "model", "parts": [{"text": "3"}]},
            ],
        },
        {},
        [said("system", "S"), ASK, REPLY],
    ),
    "responses": (
        {"instructions": "S", "input": ASK["content"], "output": [REPLY | {"type": "message"}]},
        {},
        [said("system", "S"), ASK, REPLY],
    ),
    "parts": (
        {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in EARLIER]},
        {},
        EARLIER,
    ),
    "anthropic": (
        {
            "messages": [
                said("user", [{"type": "text", "text": ASK["content"]}]),
                said(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "Hm."},
                        {"type": "text", "text": "Wait."},
                        *(
                            {
                                "type": "tool_use",
                                "id": "i",
                                "name": f["name"],
                                "input": f["arguments"],
                            }
                            for f in (A, B)
                        ),
                    ],
                ),
                said("user", [{"type": "tool_result", "content": r["content"]} for r in RESULTS]),
                said("assistant", [{"type": "text", "text": "3"}]),
            ]
        },
        {},
        [ASK, TOOL_USE[1] | {"reasoning_content": "Hm."}, *RESULTS, REPLY],
    ),
}


def load(source, **options):
    key = "dataset" if isinstance(source, datasets.Dataset) else "data_files"
    options |= {key: source, "tokenizer": SMOL, "split": "train", "streaming": True}
    return list(tokpack.load_dataset("packed_chat", **{"chat_template": TEMPLATE} | options))


def stored(record):
    """The record in each kind of source."""
    Path("a.json").write_text(json.dumps([record]))
    pq.write_table(table := pa.Table.from_pylist([record]), "a.parquet")
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([record, cells])
    return [
        write_jsonl("a.jsonl", [record]),
        "a.json",
        "a.parquet",
        "a.csv",
        datasets.Dataset(table),
    ]


def contents(record, **options):
    encoding = ChatEncoding(**options)
    records = Records([Block([record], 0, str)], encoding.columns, Ledger(), False)
    return encoding.split_contents(records)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_gives_the_rows_of_its_messages_from_every_source(shape):
    record, options, messages = SHAPES[shape]
    expected = load(write_jsonl("messages.jsonl", [{"messages": messages}]))
    reference = auto_tokenizer(SMOL).apply_chat_template(messages, chat_template=TEMPLATE)
    assert expected[0]["input_ids"] == reference["input_ids"]
    for source in stored(record):
        assert load(source, **options) == expected, source
    assert contents(record, **options) == contents({"messages": messages}, supervise="last")
    assert contents(record, **options) != contents({"messages": messages[1:]})


def test_what_lies_beside_nested_turns_is_read_or_named(caplog):
    tools = [{"type": "function", "function": {"name": "sum"}}]
    request = {"messages": [ASK], "tools": tools, "parallel_tool_calls": True}
    record = {"input": request, "preferred_output": [REPLY], "non_preferred_output": EARLIER[1:]}
    expected = load(write_jsonl("messages.jsonl", [{"messages": [ASK, REPLY], "tools": tools}]))
    for source in stored(record):
        with pytest.raises(TokpackError, match='prompt_column="input.messages" and completion_col'):
            load(source)
        assert load(source, **SHAPES["openai's preference"][1]) == expected
        assert caplog.messages[-1].endswith(
            ": 'non_preferred_output' (1 record), 'parallel_tool_calls' (1 record)."
        )


def test_a_verdict_beside_nested_turns_is_obeyed():
    records = [{"d": {"q": "Hi", "a": text, "label": text == "Hello"}} for text in ("Hello", "No")]
    rows = load(write_jsonl("a.jsonl", records), prompt_column="d.q", completion_column="d.a")
    assert rows == load(write_jsonl("b.jsonl", [{"messages": EARLIER}]))


@pytest.mark.parametrize("shape", ["gemini", "responses"])
def test_a_request_gives_no_warning_from_any_source(caplog, shape):
    assert all(map(load, stored(SHAPES[shape][0]))) and not caplog.text


def test_a_prompt_that_is_other_json_stays_text():
    for prompt in ('{"type": "system", "value": "hot"}', '{"name": "bike", "parts": ["wheel"]}'):
        (row,) = load(write_jsonl("a.jsonl", [{"prompt": prompt, "completion": "So."}]))
        assert f"user\n{prompt}<|im_end|>" in auto_tokenizer(SMOL).decode(row["input_ids"])


def test_a_list_as_to_csv_writes_it_is_refused():
    for column in ("prompt", "completion"):
        record = {"prompt": "Hi", "completion": "Hello"} | {column: EARLIER}
        datasets.Dataset.from_list([record]).to_csv("a.csv")
        with pytest.raises(TokpackError, match=f"in '{column}', which looks like .* to_json"):
            load("a.csv")


def test_an_answer_that_is_other_json_stays_text():
    answers = [
        '[{"role": "admin", "content": "All."}]',
        '[{"role": "user", "content": "A guest."}]',
        '[{"role": "assistant", "salary": 3}]',
        '[{"type": "function_call", "name": "sum", "arguments": {}}]',
        "[{'role': 'admin', 'name': 'Ann'}]",
        '{"content": "Hi"}',
        '{"role": "model", "value": "Ann"}',
        '{"type": "reasoning", "summary": "So."}',
        json.dumps([ASK, REPLY]),
    ]
    path = write_jsonl("a.jsonl", [{"prompt": "Hi", "completion": text} for text in answers])
    for row, answer in zip(load(path, packing="none"), answers, strict=True):
        assert auto_tokenizer(SMOL).decode(row["input_ids"]).endswith(f"\n{answer}<|im_end|>")


def test_nan_is_blank():
    nan = float("nan")
    blanks = dict.fromkeys(["input", "system", "history", "tools", "weight"], nan)
    record = {"instruction": "Hi", "output": "Hello"} | blanks
    expected = load(write_jsonl("messages.jsonl", [{"messages": EARLIER}]))
    Path("nan.jsonl").write_text(json.dumps(record))
    assert load("nan.jsonl") == load(datasets.Dataset.from_list([record])) == expected
    turns = [turn | {"weight": nan, "reasoning": nan} for turn in EARLIER]
    assert load(datasets.Dataset.from_list([{"messages": turns}])) == expected


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="This datasets has no Json feature.")
def test_json_features_give_the_values_that_they_hold():
    messages = [ASK, calling([A, {"name": "max", "arguments": {"b": None}}]), *RESULTS, REPLY]
    call = {"function": {"name": datasets.Value("string"), "arguments": datasets.Json()}}
    turn = {"role": datasets.Json(), "content": datasets.Json(), "tool_calls": datasets.List(call)}
    expected = load(write_jsonl("a.jsonl", [{"messages": messages}]))
    for feature in (datasets.Json(), datasets.List(datasets.Json()), datasets.List(turn)):
        features = datasets.Features({"messages": feature})
        dataset = datasets.Dataset.from_dict({"messages": [messages]}, features)
        dataset.to_parquet("a.parquet")
        assert load(dataset) == load("a.parquet") == expected


def test_tools_in_other_spellings_reach_the_template_as_functions():
    function = {"name": "sum", "description": "Adds.", "parameters": {"type": "object"}}
    spellings = [
        {"tools": [{"type": "function", "function": function}]},
        {"functions": json.dumps([function])},
        {"tools": [{"name": "sum", "description": "Adds.", "input_schema": {"type": "object"}}]},
        {"tools": [{"type": "function"} | function]},
        {"tools": [{"functionDeclarations": [function | {"parameters": {"type": "OBJECT"}}]}]},
        {"toolConfig": {"tools": [{"toolSpec": function}]}},
    ]
    path = write_jsonl("a.jsonl", [{"messages": EARLIER} | tools for tools in spellings])
    first, *others = load(path, packing="none")
    assert others == [first] * 5
    assert json.dumps(function) in auto_tokenizer(SMOL).decode(first["input_ids"])


@pytest.mark.parametrize(
    ("writing", "is_wrapped"),
    [
        ("tools | map(attribute='function') | list | tojson", True),
        ("tools | selectattr('type', 'eq', 'function') | list | tojson", True),
        ("tools | tojson", False),
    ],
)
def test_bare_functions_are_wrapped_only_for_a_template_that_needs_it(writing, is_wrapped):
    function = {"name": "sum", "description": "Adds.", "parameters": {"type": "object"}}
    template = TEMPLATE.replace("tools | tojson", writing)
    path = write_jsonl("a.jsonl", [{"messages": EARLIER, "tools": json.dumps([function])}])
    (row,) = load(path, chat_template=template)
    tool = {"type": "function", "function": function} if is_wrapped else function
    expected = auto_tokenizer(SMOL).apply_chat_template(EARLIER, [tool], chat_template=template)
    assert row["input_ids"] == expected["input_ids"]


def test_calls_get_ids_where_the_template_insists_on_them():
    template = (Path(__file__).parent / "templates/mistral.jinja").read_text()
    (row,) = load(write_jsonl("a.jsonl", [SHAPES["sharegpt"][0]]), chat_template=template)
    assert '8, "call_id": "call00002"' in auto_tokenizer(SMOL).decode(row["input_ids"])


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"q": "1", "a": "2"}, {}, "It has 'q', 'a'. Set messages_column, or prompt_column and"),
        ({"input": "1", "output": "2"}, {}, "no turns. Set messages_column, or prompt_column"),
        ({"message_tree_id": "1", "prompt": {"text": "2"}}, {}, "tree of .* builder script"),
        ({"parent_id": "1", "text": "2", "role": "prompter"}, {}, "tree of .* builder script"),
        (
            {"contents": [{"parts": [{"inlineData": {"mimeType": "image/png"}}]}, REPLY]},
            {},
            "media",
        ),
        ({"q": "1", "b": "2"}, COLUMNS, "no column 'a'. It has 'q', 'b'. Set completion_column"),
        ({"instruction": "1", "response": "2"}, {}, "'response'. Set completion_column"),
        ({"prompt": "1", "chosen": "2", "rejected": "3"}, {}, 'completion_column="chosen"'),
        ({"chosen": EARLIER, "rejected": EARLIER}, {}, 'completion_column="chosen"'),
        ({"messages": EARLIER, "chosen": "2", "rejected": "3"}, {}, 'completion_column="chosen"'),
        ({"messages": EARLIER}, COLUMNS | {"messages_column": "m"}, "Set the one or the others"),
        ({"instruction": "1", "output": "2", "history": ["3"]}, {}, "'3' in 'history'"),
        ({"messages": [ASK, said("tool_call", "sum(1)")]}, {}, r"the tool call 'sum\(1\)'"),
        ({"messages": [ASK, calling([A | {"arguments": '{"a":'}])]}, {}, "Fix their JSON"),
        ({"messages": EARLIER, "audios": ["a.wav"]}, {}, r'keep_columns=\["audios"\]'),
        ({"messages": [said("user", [{"type": "video"}]), REPLY]}, {}, "other media"),
        (
            {"messages": [said("assistant", [{"type": "plan", "value": "1"}])]},
            {"keep_columns": "messages", "packing": "none"},
            "a part of the unknown type 'plan'",
        ),
        ({"instruction": [{"type": "image"}], "output": "2"}, {}, "has media in 'instruction'"),
        ({"q": "1", "completion": "2"}, {"prompt_format": "{q}{x}"}, "no column 'x'"),
        ({"q": ["1"], "completion": "2"}, {"prompt_format": "{q}"}, "only text and numbers"),
        ({"q": "1", "a": "2"}, COLUMNS | {"prompt_format": "{q}"}, "both give the prompt"),
        *(
            ({"q": "1", "completion": "2"}, {"prompt_format": text}, "a plain column name")
            for text in ("{q.__class__}", "{q[0]}", "{q!r}", "{q:>9}", "{}", "{q", "q", "")
        ),
    ],
)
def test_a_record_that_cannot_be_read_is_refused_with_a_remedy(record, options, message):
    with pytest.raises(TokpackError, match=message):
        load(write_jsonl("a.jsonl", [record]), **options)
