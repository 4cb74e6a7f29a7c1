"""However a file was saved, it gives the clean file's result, or an error that names the cause."""

import json
from pathlib import Path

import pytest

import tokpack
from tokpack import TokpackError

from support import SMOL, write_jsonl

TEXTS = [
    "Is the café on the corner of the square open every day",
    "Name the largest planet that goes round our own sun",
]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def chat(text):
    return {"messages": [{"role": role, "content": text} for role in ("user", "assistant")]}


JSONL = lines({"text": text} for text in TEXTS)
CSV = "id,text\n" + "".join(f"{number},{text}\n" for number, text in enumerate(TEXTS))
CONTENTS = {
    "corpus.jsonl": JSONL,
    "corpus.json": json.dumps([{"text": text} for text in TEXTS], ensure_ascii=False, indent=1),
    "corpus.csv": CSV,
    "corpus.txt": "\n".join(TEXTS),
    "chat.jsonl": lines(map(chat, TEXTS)),
    "evaluation.jsonl": JSONL,
    "evaluation.csv": CSV,
    "evaluation.txt": "\n".join(TEXTS),
}


def result(name, encoding="utf-8", newline="\n", read_as="utf-8", **options):
    Path(name).write_text(CONTENTS[name], encoding, newline=newline)
    options = {"tokenizer": SMOL, "workers": 1, "encoding": read_as} | options
    if name.startswith("evaluation"):
        Path("train.jsonl").write_text(JSONL, read_as)
        stats = tokpack.stats("packed_text", "train.jsonl", decontaminate=name, **options)
        return stats["train"]["skipped_by_reason"]["contaminated"]
    builder = "packed_chat" if name.startswith("chat") else "packed_text"
    options |= {"doc_separator": "\n", "packing": "none", "overwrite": True}
    built = tokpack.build(builder, name, out="out", **options)
    return [shard["input_ids_xxh3"] for shard in built["splits"]["train"]["shards"]]


@pytest.mark.parametrize("name", CONTENTS)
def test_a_byte_order_mark_and_crlf_change_nothing(name):
    assert result(name, "utf-8-sig") == result(name, newline="\r\n") == result(name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", CONTENTS)
def test_another_encoding_is_an_error_whose_remedy_works(name, encoding):
    cause = "is not UTF-8 text .*caf" if encoding == "cp1252" else "UTF-16"
    with pytest.raises(TokpackError, match=f"{name}.*{cause}.*encoding"):
        result(name, encoding)
    if not name.startswith("evaluation"):
        assert result(name, encoding, read_as=encoding) == result(name)
        return
    with pytest.raises(TokpackError, match=f"{name}.*Save it as UTF-8"):
        result(name, encoding, read_as=encoding, on_bad_record="skip")
    assert result(name, read_as=encoding) == len(TEXTS)


def test_utf_16_that_is_valid_utf_8_with_few_nuls_is_refused(read):
    Path("a.txt").write_text("Здравствуйте, уважаемые господа", "utf-16-le")
    with pytest.raises(TokpackError, match="a.txt is binary data or UTF-16"):
        read("a.txt")


def test_a_nul_in_a_cell_is_text(read):
    Path("a.csv").write_text("text\na\0b")
    assert read("a.csv") == ["a\0b"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_file_of_many_records_is_not_skipped_for_one_byte(read, name, encoding):
    Path(name).write_bytes(b"text\n" * 30_000 + b"\x81\nlast")
    with pytest.raises(TokpackError, match=f"{name} is not {encoding.upper()} .* byte 150,000"):
        read(name, encoding=encoding, doc_separator="\n", on_bad_record="skip")


def test_a_text_file_that_is_one_document_is_one_bad_record(read):
    Path("a.txt").write_text("café", "cp1252")
    assert read(["a.txt", write_jsonl("b.jsonl", ["b"])], on_bad_record="skip") == ["b"]
