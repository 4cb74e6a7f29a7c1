"""Evaluation files as benchmarks ship them."""

import gzip
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokpack
from tokpack import TokpackError

from support import SMOL, write_jsonl

FIRST = "Is |a| + |b| + |c| the longest side of our café's new table, in feet"
SECOND, CHOICES = "Name the largest planet", ["hot Venus", "red Mars", "old Jupiter"]
TEXTS = ["Nothing to see.", FIRST, f"{SECOND}: {', '.join(CHOICES)}?", f"{CHOICES[0]} {SECOND}"]
RECORDS = [
    {"question": FIRST, "choices": [], "id": 1},
    {"question": SECOND, "choices": CHOICES, "id": 2},
]
ROWS = f'"{FIRST}",,,\n{SECOND},{",".join(CHOICES)}\n'
FILES = {
    "a.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "lists.jsonl": f"{json.dumps(FIRST)}\n{json.dumps([SECOND, CHOICES])}\n",
    "escaped.jsonl": "".join(json.dumps({"item": json.dumps(record)}) + "\n" for record in RECORDS),
    "array.json": json.dumps(RECORDS),
    "nested.json": json.dumps({"version": 1, "data": [{"qas": RECORDS}]}, indent=1),
    "by_id.json": json.dumps({"b": RECORDS[0], "a": RECORDS[1]}),
    "header.csv": f"question,choices,choices,choices\n{ROWS}",
    "bare.csv": ROWS,
    "bars.csv": f"{FIRST.replace(',', '')},,,\n" + ROWS,
    "excel.csv": "\ufeff" + f"{FIRST};;;\r\n{SECOND};{';'.join(CHOICES)}\r\n",
    "bare.tsv": f"{FIRST}\n" + "\t".join([SECOND, *CHOICES]),
    "lines.txt": f"{FIRST}\r\n\r\n{SECOND} {' '.join(CHOICES)}\r\n",
}


def skipped(files, texts=TEXTS, **options):
    options = {"data_files": write_jsonl("corpus.jsonl", texts), "workers": 1} | options
    train = tokpack.stats("packed_text", decontaminate=files, **options)["train"]
    return [place["record"] for place in train.get("contaminated", [])]


@pytest.mark.parametrize("name", [*FILES, "a.jsonl.gz", "a.parquet"])
def test_a_file_works_as_it_is_with_its_strings_joined_in_their_order(name):
    if name in FILES:
        Path(name).write_bytes(FILES[name].encode())
    Path("a.jsonl.gz").write_bytes(gzip.compress(FILES["a.jsonl"].encode()))
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    assert skipped(name) == [1, 2]


def test_a_wrapped_text_file_counts_whole_too():
    Path("a.txt").write_text(re.sub(r"((?:\S+ ){3})", "\\1\n", FIRST))
    assert skipped("a.txt") == [1]


@pytest.mark.parametrize("name", ["a.jsonl", "escaped.jsonl", "nested.json", "header.csv"])
def test_only_the_named_fields_are_used(name):
    Path(name).write_text(FILES[name])
    assert 2 not in (found := skipped(name, decontaminate_columns="question")) and 1 in found
    with pytest.raises(TokpackError, match="No evaluation file has the field 'questoin'"):
        skipped(name, decontaminate_columns=["question", "questoin"])


def test_what_cannot_be_checked_is_told_file_by_file(caplog):
    write_jsonl("evals/a.jsonl", [FIRST, "Too short", "la " * 30])
    write_jsonl("evals/b.jsonl", [FIRST])
    Path("evals/c.txt").write_text(f"Why?\n{FIRST}\n")
    skipped("evals")
    assert "cannot check 2 of 3 records in a.jsonl, 1 of 2 records in c.txt, which" in caplog.text
    for empty in ("", '{"text": "Too short"}'):
        Path("evals/d.jsonl").write_text(empty)
        with pytest.raises(TokpackError, match="d.jsonl has no text of 8 words"):
            skipped("evals")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "a.txt", "a.jsonl.gz"])
def test_a_git_lfs_pointer_is_named(name):
    Path(name).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n"
    )
    with pytest.raises(TokpackError, match=f"{name} is a Git LFS pointer"):
        skipped(name)


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.tsv", f'"Oh" no\t{FIRST}\n'.encode(), {"csv_quotes": False}),
        ("a.jsonl", b"{oops\n" + FILES["a.jsonl"].encode(), {"on_bad_record": "skip"}),
        ("a.data", FILES["a.jsonl"].encode(), {"input_format": "jsonl"}),
    ],
)
def test_the_option_that_an_error_advises_reaches_the_file(caplog, name, data, options):
    Path(name).write_bytes(data)
    own = {"data_files": "corpus.jsonl"}
    mix = {"data_files": None, "mix": {"a": own}}
    with pytest.raises(TokpackError, match=f"(?s){name}.*{min(options)}"):
        skipped(name, **mix)
    assert 1 in skipped(name, **mix, **options) and "changed nothing" not in caplog.text


def test_the_options_of_the_corpus_do_not_spoil_a_sound_file():
    Path("a.jsonl").write_text(json.dumps(RECORDS[0], ensure_ascii=False))
    Path("corpus.py").write_bytes(FIRST.encode("cp1252"))
    assert skipped("a.jsonl", data_files="corpus.py", encoding="cp1252", input_format="text") == [0]


def test_too_much_evaluation_data_is_refused_before_it_is_read_whole(monkeypatch):
    with Path("huge.jsonl").open("wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(TokpackError, match="hold over 512 MiB"):
        skipped("huge.jsonl")
    monkeypatch.setattr("tokpack.core.limits.EVALUATION_BYTES", 2**20)
    Path("a.jsonl.gz").write_bytes(gzip.compress(FILES["a.jsonl"].encode() * 40_000 + b"{oops"))
    with pytest.raises(TokpackError, match="hold over 1 MiB"):
        skipped("a.jsonl.gz")


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", f'Question ,Answer\n"{FIRST}",x\n'),
        ("a.jsonl", json.dumps({"item": {"QUESTION": FIRST}})),
    ],
)
def test_a_columns_letter_case_is_ignored_as_in_a_corpus(name, content):
    Path(name).write_text(content)
    assert skipped(name, decontaminate_columns="question") == [1]


def test_texts_that_are_too_short_to_find_are_counted_by_field(caplog):
    questions = ["What is two plus two?", "Define entropy.", FIRST, "这个问题太短了吗"]
    records = [
        {"id": f"set-a-b/{n}", "question": text, "answer": "B", "solution": f"{n}: {FIRST}"}
        for n, text in enumerate(questions)
    ]
    skipped(write_jsonl("a.jsonl", records))
    assert "too short or repetitive: 3 of 4 in 'question' (see" in caplog.text
    Path("a.csv").write_text(FILES["header.csv"])
    skipped("a.csv")
    assert "repetitive: 1 of 3 in 'question' (see" in caplog.messages[-1]


def test_a_field_may_be_named_by_its_path():
    path = write_jsonl("a.jsonl", [{"a": {"q": FIRST}, "b": {"q": TEXTS[2]}}])
    assert skipped(path, decontaminate_columns="a.q") == [1]


@pytest.mark.parametrize(
    "options", [{"seq_len": 5, "short_rows": "pad"}, {"format": "megatron"}, {"format": "nanogpt"}]
)
def test_a_built_folder_gives_its_splits_other_than_train(options):
    files = {
        "train": write_jsonl("a.jsonl", TEXTS[2:]),
        "validation": write_jsonl("b.jsonl", TEXTS[:2]),
    }
    tokpack.build("packed_text", data_files=files, out="built", workers=1, **options)
    assert skipped("built", tokenizer=SMOL) == [1]


def test_a_recipe_file_leads_to_a_built_folders_held_out_chats():
    def chat(question, answer):
        return {"system": TEXTS[2], "prompt": question, "completion": answer}

    # As Gemma's does, it puts the system turn into the user's.
    template = (
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
        "{{ messages[0].content ~ '\n\n' if loop.first and messages[0].role == 'system' }}"
        "{{ m.content }}<|im_end|>{% endfor %}"
    )
    held_out = [chat("Which of the planets has the longest day?", "Venus."), chat("Hi", FIRST)]
    files = {
        "train": write_jsonl("a.jsonl", [chat("A", "B")]),
        "test": write_jsonl("b.jsonl", held_out),
    }
    tokpack.build(
        "packed_chat",
        data_files=files,
        tokenizer=SMOL,
        chat_template=template,
        out="built",
        workers=1,
    )
    corpus = write_jsonl("c.jsonl", [*TEXTS, held_out[0]["prompt"]])
    tokpack.build(
        "packed_text", corpus, decontaminate="built", short_rows="pad", out="out", workers=1
    )
    found = tokpack.stats("out/recipe.yaml")["train"]["contaminated"]
    assert [place["record"] for place in found] == [1, 4]
    with pytest.raises(TokpackError, match="out has no split other than train"):
        skipped("out")
