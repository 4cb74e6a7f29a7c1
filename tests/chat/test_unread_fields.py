"""A key or a column that nothing reads is named in the split's warning."""

import copy
import json
import logging
import random
import re
import runpy
from collections import Counter
from pathlib import Path

import datasets
import pyarrow.csv
import pytest

import tokpack

from support import PLAIN_TEMPLATE, SMOL, auto_tokenizer, write_jsonl

SHAPED = runpy.run_path(str(Path(__file__).with_name("test_shapes.py")))
SHAPES, said = SHAPED["SHAPES"], SHAPED["said"]
TEMPLATE = SHAPED["TEMPLATE"].replace("{{ m.content }}", "{{ m.content }}{{ m.shown_key }}")
ASK, REPLY = said("user", "1"), said("assistant", "2")


def named_in(caplog):
    """Each name of the last warning, with its count."""
    warnings = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    found = re.findall(r"'([^']*)' \((\d+) records?\)", warnings[-1]) if warnings else []
    return Counter(name for name, count in found for _ in range(int(count)))


@pytest.fixture
def load(tiny, caplog):
    def load(*records, **options):
        caplog.clear()
        source = {"data_files": write_jsonl("a.jsonl", records)} if records else {}
        defaults = {
            "tokenizer": tiny,
            "chat_template": PLAIN_TEMPLATE,
            "split": "train",
            "streaming": True,
        }
        return list(tokpack.load_dataset("packed_chat", **source | defaults | options))

    return load


def objects_in(value):
    """A record, its turns, their parts and their calls. A call's arguments are data."""
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if key not in ("arguments", "input")]
    for item in value if isinstance(value, list) else ():
        yield from objects_in(item)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_made_up_name_is_in_the_rows_or_in_the_warning(load, caplog, shape):
    record, options, _ = SHAPES[shape]
    rng, records, names = random.Random(shape), [], []
    for place in range(len(list(objects_in(record)))):
        for name in ("x" + "".join(rng.choices("abcdefgh_ .é", k=8)), "shown_key"):
            records.append(copy.deepcopy(record))
            list(objects_in(records[-1]))[place][name] = rng.choice(["mark", ["mark"], {"mark": 0}])
            names.append(name)
    rows = load(*records, tokenizer=SMOL, chat_template=TEMPLATE, packing="none", **options)
    texts = [auto_tokenizer(SMOL).decode(row["input_ids"]) for row in rows]
    lost = Counter(name for name, text in zip(names, texts, strict=True) if "mark" not in text)
    assert lost and lost <= named_in(caplog)


@pytest.mark.parametrize("shape", sorted(SHAPES.keys() - {"chosen"}))
def test_a_clean_record_gives_no_warning(load, caplog, shape):
    record, options, _ = SHAPES[shape]
    assert load(record, tokenizer=SMOL, chat_template=TEMPLATE, **options) and not caplog.text


def test_the_usual_keys_give_no_warning_though_the_template_passes_ids_over(load, caplog):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        said("system", "S"),
        ASK,
        said("assistant", None, tool_calls=[call], refusal=None, annotations=[]),
        said("tool", "7", tool_call_id="a", name="f"),
        said("assistant", "2", reasoning_content="Hm.", weight=1),
    ]
    record = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    assert load(record, tokenizer=SMOL, chat_template=TEMPLATE) and not caplog.text


def test_a_key_counts_as_read_only_in_the_roles_for_which_the_template_reads_it(load, caplog):
    template = PLAIN_TEMPLATE.replace(
        "</s>", "{{ m.name if m.role == 'user' }}{{ 8 if m.last is false }} </s>"
    )
    load({"messages": [ASK | {"name": "7", "last": True}, REPLY]}, chat_template=template)
    assert not caplog.text
    load({"messages": [ASK, REPLY | {"name": "7"}]}, chat_template=template)
    assert named_in(caplog) == {"name": 1}


CHAT = {"messages": [ASK, REPLY]}
PAIR = {"prompt": "1 ", "completion": "2"}


@pytest.mark.parametrize(
    ("record", "options", "names"),
    [
        (CHAT | PAIR | {"history": [["3", "4"]]}, {}, {"prompt", "completion", "history"}),
        (PAIR | {"input": "3", "history": "ill", "label": "x"}, {}, {"input", "history", "label"}),
        ({"messages": [said("system", "3"), ASK, REPLY], "system": "4"}, {}, {"system"}),
        ({"messages": [said("system", "3"), ASK, REPLY], "system": "3"}, {}, set()),
        (PAIR | {"system": "3", "s": "4"}, {"system_column": "s"}, {"system"}),
        (
            PAIR | {"id": 1, "input": "3"},
            {"keep_columns": ["id", "input"], "packing": "none"},
            set(),
        ),
        (PAIR | {"id": 1, "m": {"n": 1}, "input": "3"}, {"filters": ["m.n>0", "input==3"]}, {"id"}),
        ({"messages": [ASK | {"thinking": "3", "value": "4"}, REPLY]}, {}, {"thinking", "value"}),
        ({"messages": [ASK, REPLY | {"refusal": "3", "mask": 0}]}, {}, {"refusal", "mask"}),
        (
            {"messages": [ASK, REPLY, said("AI", "3"), said("asistant", "4")]},
            {},
            {"AI", "asistant"},
        ),
        ({"messages": [ASK, said("AI", "3")]}, {}, {"AI"}),
        ({"messages": [said("user", "1 ", x=1), REPLY]}, {"chat_template": "none"}, {"x"}),
    ],
)
def test_what_a_shape_leaves_over_is_named(load, caplog, record, options, names):
    load(record, **options)
    assert named_in(caplog) == dict.fromkeys(names, 1)


def test_every_source_and_every_way_to_build_gives_one_warning(load, tiny, caplog):
    turn = json.dumps([REPLY | {"mood": "3"}])
    records = [{"prompt": json.dumps([ASK]), "completion": turn, "id": n} for n in range(30)]
    path, dataset = write_jsonl("a.jsonl", records), datasets.Dataset.from_list(records)
    dataset.to_parquet("a.parquet")
    pyarrow.csv.write_csv(dataset.data.table, "a.csv")
    dataset.save_to_disk("saved")
    ways = [
        *({"data_files": name} for name in (path, "a.parquet", "a.csv", "saved/*.arrow")),
        {"dataset": dataset},
        {"data_files": path, "streaming": False},
        *[{"data_files": path, "token_cache": "cache"}] * 2,
        {"mix": {name: {"data_files": name, "max_docs": 15} for name in (path, "a.csv")}},
    ]
    for way in ways:
        load(**way, unit_bytes=1000)
        assert named_in(caplog) == {"id": 30, "mood": 30}, way
    caplog.clear()
    options = {"tokenizer": tiny, "chat_template": PLAIN_TEMPLATE, "unit_bytes": 1000, "workers": 2}
    tokpack.build("packed_chat", path, out="out", **options)
    assert named_in(caplog) == {"id": 30, "mood": 30} and caplog.text.count("mood") == 1
    assert not any(b"mood" in f.read_bytes() for f in Path("out").rglob("*") if f.is_file())


def test_names_stay_text_and_are_bounded_however_the_input_is_cut(load, caplog):
    records = [PAIR | {f"k{n % 100:02}": 1, "\x1b[2J" + "a" * 999: 1} for n in range(200, 0, -1)]
    warnings = set()
    for unit_bytes in (20_000, 10**6):
        load(*records, unit_bytes=unit_bytes)
        warnings.add(caplog.messages[-1])
    (warning,) = warnings
    assert "\x1b" not in warning and len(warning) < 1200 and warning.endswith("and more.")
    assert named_in(caplog) == {f"k{n:02}": 2 for n in range(39)}
