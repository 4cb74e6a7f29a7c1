import bz2
import csv
import gzip
import io
import json
import lzma
import threading
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFile

from tokpack import TokpackError
from tokpack.core import limits

from support import prose, write_jsonl, write_parquet

TEXTS = [
    "plain",
    'a "quote", a comma; a\ttab | a bar',
    "two\nlines",
    "007",
    "NA",
    "2024-01-02",
    "café 你好\u2028!",
]
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def table(delimiter, column):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    writer.writerows([["id", column], *enumerate(TEXTS)])
    return buffer.getvalue()


def sample(kind, column="text"):
    records = [
        {"meta": [1, "a", {}, float("nan"), "\ud800"][i % 5], column: text}
        for i, text in enumerate(TEXTS)
    ]
    return {
        "jsonl": "".join(json.dumps(record) + "\n" for record in records),
        "json": json.dumps(records, indent=1) + "\n",
        "csv": table(",", column),
        "tsv": table("\t", column),
        "txt": "\n---\n".join(TEXTS) + "\n---\n",
    }[kind]


def as_url(name):
    """A copy that Arrow can reach only through a Python file."""
    url = f"memory://{Path(name).resolve()}"
    fsspec.filesystem("memory").pipe(url, Path(name).read_bytes())
    return url


KINDS = ["jsonl", "json", "csv", "tsv", "txt"]
FORMS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines at the end": lambda text: text + "\n\n",
}


@pytest.mark.parametrize("batch_bytes", [7, 2**20])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_ordinary_form_gives_the_same_documents(read, monkeypatch, kind, form, batch_bytes):
    monkeypatch.setattr(limits, "BATCH_BYTES", batch_bytes)
    path = Path(f"my [1] file.{kind.upper()}")
    path.write_bytes(FORMS[form](sample(kind)).encode())
    assert read(path, doc_separator="\n---\n") == TEXTS


@pytest.mark.parametrize("kind", KINDS[:4])
def test_column_case_blank_lines_and_a_missing_last_newline_do_not_matter(read, kind):
    first, rest = sample(kind, "Text ").split("\n", 1)
    Path(f"a.{kind}").write_text(f"\n{first}\n  \n\n{rest.removesuffix(chr(10))}")
    assert read(f"a.{kind}") == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("kind", KINDS)
def test_compressed_files_are_read_and_cut_off_ones_refused(read, kind, suffix):
    data = sample(kind).encode()
    packed = COMPRESSORS[suffix](data[:50]) + COMPRESSORS[suffix](data[50:])
    path = Path(f"a.{kind}{suffix}")
    path.write_bytes(packed)
    assert read(path, doc_separator="\n---\n") == TEXTS
    if suffix:
        path.write_bytes(packed[:-9])
        with pytest.raises(TokpackError, match=f"{path}.*cut off"):
            read(path, on_bad_record="skip")


@pytest.mark.parametrize("encoding", ["utf-16", "gb18030"])
@pytest.mark.parametrize("kind", KINDS)
def test_another_encoding_is_one_option(read, kind, encoding):
    Path(f"a.{kind}").write_bytes(sample(kind).encode(encoding))
    assert read(f"a.{kind}", encoding=encoding, doc_separator="\n---\n", unit_bytes=64) == TEXTS


@pytest.mark.parametrize("delimiter", ";|\t")
def test_the_header_shows_the_delimiter(read, delimiter):
    Path("a.csv").write_text(table(delimiter, "text"))
    assert read("a.csv") == TEXTS


def test_spaces_after_delimiters_are_dropped_only_where_the_header_has_them(read):
    Path("spaced.csv").write_text('id, text\n1, "a, b"\n2, c\n')
    Path("tight.csv").write_text("id,text\n1, c\n")
    assert read(["spaced.csv", "tight.csv"]) == ["a, b", "c", " c"]


@pytest.mark.parametrize("content", ["a\nb", "a\nb\n", "\na\n\n\nb\n\n"])
def test_blank_lines_part_no_documents_but_a_whole_file_is_kept_whole(read, content):
    Path("a.txt").write_text(content)
    assert read("a.txt", doc_separator="\n") == ["a", "b"]
    assert read("a.txt") == [content]


def test_quotes_that_are_text_need_an_option(read):
    Path("a.tsv").write_text('text\tid\nfine\t1\n"Go," she said\t2\n')
    with pytest.raises(TokpackError, match=r"a\.tsv, line 3 .*csv_quotes=False"):
        read("a.tsv")
    assert read("a.tsv", csv_quotes=False) == ["fine", '"Go," she said']


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a"}\n{"text": "b"}',
        '{\n"text": "a"\n}\n{\n"text": "b"}',
        '[{"text": "a"}]\n[{"text": "b"}]',
    ],
)
def test_a_json_file_may_hold_lines_or_indented_objects(read, content):
    Path("a.json").write_text(content)
    assert read("a.json", unit_bytes=16) == ["a", "b"]


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_tables_are_read_in_pieces(read, name):
    texts = prose(200)
    rows = pa.table({"other": range(200), "TEXT": texts})
    if name == "a.parquet":
        write_parquet(name, texts, 150)
    elif name == "a.feather":
        pyarrow.feather.write_feather(rows, name, chunksize=30)
    else:
        with pa.ipc.new_stream(name, rows.schema) as writer:
            writer.write_table(rows, 30)
    assert read(name, unit_bytes=3000) == texts
    Path(name).write_bytes(Path(name).read_bytes()[:-100])
    with pytest.raises(TokpackError, match=f"{name}.*cut off"):
        read(name)


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "txt"])
def test_a_document_may_be_larger_than_any_buffer(read, kind):
    text = "word " * 700_000
    content = {
        "jsonl": json.dumps({"text": text}),
        "json": json.dumps([{"text": text}]),
        "csv": f"text\n{text}",
        "txt": text,
    }
    Path(f"a.{kind}").write_text(content[kind])
    assert read(f"a.{kind}", unit_bytes=2**19) == [text]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "cut', "is not one JSON record"),
        (b'{"text": "caf\xe9"}', "is not UTF-8 text .*caf.*Set encoding"),
        (b'{"body": "a"}', "has no column 'text'. It has 'body'"),
        (b'["a"]', "not an object"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named_in_any_unit_or_skipped(read, line, problem):
    path = Path(write_jsonl("a.jsonl", prose(50)))
    path.write_bytes(path.read_bytes() + b"\n" + line + b'\n{"text": "last"}\n')
    with pytest.raises(TokpackError, match=rf"a\.jsonl, line 52 .*{problem}"):
        read(path, unit_bytes=3000)
    assert read(path, on_bad_record="skip") == [*prose(50), "last"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,a", "has no column 'text'. It has 'id', 'body'. Set text_column"),
        ("a.csv", "text\nwell, well", "line 2 has 2 cells where the header has 1"),
        ("a.csv", 'id,text\n1,"a\nb"\n2', "line 4 has 1 cell where"),
        ("a.csv", "id,text,note\n1,Hello, world,", "line 2 has 4 cells where the header has 3"),
        ("a.txt", "UTF-16 with no mark".encode("utf-16-le").decode(), "Set encoding"),
        ("a.json", '["a", "b"]', 'Write {"text": ...} for each'),
        ("a.csv", "Text,TEXT\na,b", "more than once"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 is not valid JSON"),
        ("a.json", '[{"text": "a"},\n\n{"text": b}]', "line 3 is not valid JSON"),
        ("a.jsonl", '[{"text": "a"}]', "set input_format to json"),
        ("a.jsonl", '{"text": "a"}\r{"text": "b"}', "bare CRs"),
        ("a.csv", "\nMy report\nid,text\n1,a", "\nIf line 2 is not the header"),
        ("a.docx", "", "does not tell its format"),
        ("mix.yaml", "builder: packed_text", "If it is a recipe file"),
    ],
)
def test_an_unclear_file_gets_a_message(read, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(TokpackError, match=f"{name}.*{message}"):
        read(name)


def test_a_quoted_space_is_a_document_and_a_bare_one_is_not(read):
    Path("a.csv").write_text('text\na\n" "\n \n""\nb\n')
    assert read("a.csv") == ["a", " ", "", "b"]


def test_a_separator_may_be_given_with_the_files_own_line_breaks(read):
    Path("a.txt").write_bytes(b"a\r\n\r\nb\r\n")
    assert read("a.txt", doc_separator="\r\n\r\n") == ["a", "b"]


@pytest.mark.parametrize("hint", ["sep=;", "\ufeffsep=;", '"sep=;"', "SEP=;;", "sep=^", "sep=\t"])
def test_the_first_line_of_an_excel_file_may_name_the_delimiter(read, hint):
    content = f"{hint}\n" + table(hint.partition("=")[2][0], "text")
    Path("a.csv").write_text(content, newline="\r\n")
    assert read("a.csv") == TEXTS
    Path("a.csv").write_text(content + "short\n")
    with pytest.raises(TokpackError, match="line 11 has 1 cell where"):
        read("a.csv")


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_no_thread_of_arrow_reads_an_input(read, monkeypatch, name, compression):
    """One that still holds a Python file at exit aborts the process, though only now and then."""
    readers = set()

    def spy(file, *arguments):
        readers.add(threading.current_thread())
        return io.BytesIO.read(file, *arguments)

    monkeypatch.setattr(MemoryFile, "read", spy)
    monkeypatch.setattr(limits, "BATCH_BYTES", 2000)
    texts = prose(200)
    rows = pa.table({"kind": pa.array(["a", "b"] * 100).dictionary_encode(), "text": texts})
    if name == "a.parquet":
        pq.write_table(rows, name, 30, compression=compression)
    else:
        new = pa.ipc.new_file if name == "a.feather" else pa.ipc.new_stream
        with new(name, rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
            out.write_table(rows, 30)
    for location in (name, f"file://{Path(name).resolve()}", as_url(name)):
        assert read(location, unit_bytes=3000, filters="kind=b") == texts[1::2]
    # This is what `threading` calls a thread that Python did not start.
    assert readers and not [thread for thread in readers if thread.name.startswith("Dummy")]
    Path(name).write_bytes(Path(name).read_bytes()[:-100])
    with pytest.raises(TokpackError, match=f"{name}.*cut off"):
        read(as_url(name))


@pytest.mark.parametrize("texts", [[], ["a"]])
def test_a_small_arrow_file_is_read_from_a_url(read, texts):
    pyarrow.feather.write_feather(pa.table({"text": pa.array(texts, pa.string())}), "a.feather")
    assert read(as_url("a.feather")) == texts


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("a.tsv", "{}\t1"),
        ("a.tsv", "1\t{}\t2"),
        ("a.tsv", "{}"),
        ("a.csv", "1|{}"),
        ("a.csv", "{},1"),
    ],
)
def test_two_lone_quotes_that_join_records_are_warned_of(read, caplog, name, row):
    cells = ['"one', "two", "three", 'four"', "five"]
    Path(name).write_text("".join(row.format(cell) + "\n" for cell in ["text", *cells]))
    assert len(read(name)) == 2
    (warning,) = caplog.messages
    assert f"{name}, line 2 opens a quote that line 5 closes" in warning
    assert "csv_quotes=False" in warning
    assert read(name, csv_quotes=False) == cells and caplog.messages == [warning]


def test_lone_quotes_in_different_columns_are_a_bad_record_that_names_the_option(read):
    Path("a.tsv").write_text('text\tid\n"one\t1\ntwo\t2\nthree\t3\nfour\t4"\n')
    with pytest.raises(TokpackError, match=r"line 2 has 1 cell .*csv_quotes=False"):
        read("a.tsv")


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("a.tsv", [["id", "text"], [1, "two\nlines"]]),
        ("a.tsv", [["id", "text"], [1, "if a:\n\tb"], [2, "two\nlines"]]),
        ("a.tsv", [["text"], ["two\nlines"], ['a "quote"']]),
        ("a.tsv", [["text"], ["two\n\nparagraphs"]]),
        ("a.csv", [["id", "text"], [1, "Dear Ann\nwell, hello"]]),
        ("a.csv", [["text"], ["two\nlines"]]),
    ],
)
def test_properly_quoted_line_breaks_are_not_warned_of(read, caplog, name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file, delimiter="\t" if name == "a.tsv" else ",").writerows(rows)
    assert read(name) == [row[-1] for row in rows[1:]] and not caplog.text


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_empty_row_groups_move_no_record(read, name):
    texts = prose(60)
    rows = pa.record_batch({"text": texts})
    new = {"a.parquet": pq.ParquetWriter, "a.feather": pa.ipc.new_file}.get(name, pa.ipc.new_stream)
    with new(name, rows.schema) as writer:
        for part in (rows[:0], rows[:20], rows[:0], rows[20:21], rows[21:], rows[:0]):
            writer.write_batch(part)
    for location in (name, as_url(name)):
        assert read(location, unit_bytes=1000) == texts
        assert read(location, "validation", unit_bytes=1000, validation_docs=40) == texts[20:]
