"""JSON means the same in `.json` and in `.jsonl`, however it is laid out."""

import json
from pathlib import Path

import fsspec
import pytest

import tokpack
from tokpack import TokpackError

from support import SMOL, auto_tokenizer

HUGE = 15511210043330985984000001


@pytest.mark.parametrize("number", [HUGE, -HUGE, 2**64])
def test_a_huge_integer_is_trained_as_it_was_written(number):
    call = {"type": "function", "function": {"name": "f", "arguments": {"n": number}}}
    turns = [{"role": "user", "content": "25!"}, {"role": "assistant", "tool_calls": [call]}]
    Path("a.jsonl").write_text(json.dumps({"messages": turns}))
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    options = {"tokenizer": SMOL, "chat_template": template, "split": "train"}
    (row,) = tokpack.load_dataset("packed_chat", data_files="a.jsonl", **options)
    assert f'"n": {number}}}' in auto_tokenizer(SMOL).decode(row["input_ids"])


@pytest.mark.parametrize(
    "other",
    ["NaN", "-Infinity", r'"cut \ud83d"', r'["\uDC00", {"\ud800": "\ud83d\ud83d\ude00"}]'],
)
def test_what_another_column_holds_does_no_harm(read, other):
    Path("a.jsonl").write_text(rf'{{"text": "\ud83d\ude00 \\ud83d", "other": {other}}}')
    assert read("a.jsonl") == ["😀 \\ud83d"]


def test_half_of_a_pair_in_the_text_is_read_as_json_reads_it(read):
    Path("a.jsonl").write_text(line := r'{"text": "a \ud83d b \\\udc00 \ud83d\ude00"}')
    assert read("a.jsonl") == [json.loads(line)["text"]]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("options", [{}, {"unit_bytes": 8}, {"max_docs": 3}])
@pytest.mark.parametrize(
    "layout", ["[%s\n,%s\n,%s\n]", "\ufeff[ %s\r\n, %s\r\n, %s\r\n]\r\n", "[\n%s,\n%s,\n%s\n]"]
)
def test_an_array_is_read_wherever_its_commas_stand(read, name, options, layout):
    Path(name).write_text(layout % tuple(json.dumps({"text": t}) for t in "abc"), newline="")
    assert read(name, **options) == ["a", "b", "c"]


@pytest.mark.parametrize("text", ["a", "a" * 70_000])
def test_so_is_an_object(read, text):
    Path("a.json").write_text(f'{{"text": "{text}", "meta": [{{"n": 1}}\n,{{"n": 2}}\n]}}')
    assert read("a.json") == [text]


def test_a_remote_array_that_was_taken_for_lines_is_refused(read):
    fsspec.filesystem("memory").pipe("/array.jsonl", b'[{"text": "a"}\n,{"text": "b"}\n]')
    assert read("memory://array.jsonl") == ["a", "b"]
    with pytest.raises(TokpackError, match='holds one array.*input_format="json"'):
        read("memory://array.jsonl", unit_bytes=8, on_bad_record="skip")


def test_a_bad_first_line_is_still_one_bad_record(read):
    Path("a.jsonl").write_text('[1, 2\n{"text": "a"}\n')
    with pytest.raises(TokpackError, match="line 1 is not one JSON record"):
        read("a.jsonl")
    assert read("a.jsonl", on_bad_record="skip") == ["a"]
