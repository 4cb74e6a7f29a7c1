"""An input is replaced by one of the same size and time, as `tar` and container images make them."""

import gzip
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokpack
from tokpack import TokpackError
from tokpack.output.staging import Staging

from support import GPT2, auto_tokenizer, folder_rows, write_jsonl

OLD = [f"{i} 11" for i in range(10, 50)]


def write(name, texts):
    """In place, and with the same time whatever it holds."""
    table = pa.table({"text": texts, "score": [1] * len(texts)})
    if name.endswith(".parquet"):
        pq.write_table(table, name, row_group_size=5, compression="none", write_statistics=False)
    elif name.endswith(".arrow"):
        with pa.ipc.new_file(name, table.schema) as file:
            file.write_table(table, max_chunksize=5)
    else:
        lines = Path(write_jsonl(name, texts)).read_bytes()
        Path(name).write_bytes(gzip.compress(lines, 0, mtime=0) if ".gz" in name else lines)
    os.utime(name, (1000, 1000))
    return name


def changed(index):
    return [text.replace(" 11", " 22") if i == index else text for i, text in enumerate(OLD)]


@pytest.fixture
def build(tiny):
    def build(files, out="out", **options):
        options = {"tokenizer": tiny, "unit_bytes": 190, "seq_len": 8, "workers": 1} | options
        tokpack.build("packed_text", files, out=out, **options)
        return folder_rows(out)

    return build


@pytest.fixture
def stop(build, monkeypatch):
    """Stop a build when all of its units are finished."""

    def interrupt(*_):
        raise KeyboardInterrupt

    def stop(*arguments, **options):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Staging, "publish", interrupt)
            build(*arguments, **options)

    return stop


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow")),
        ("a.jsonl", {"shuffle": True}),
        ("a.jsonl", {"max_docs": 30}),
    ],
)
def test_no_unit_of_the_old_input_is_kept(build, stop, name, options):
    stop(write(name, OLD), **options)
    write(name, changed(12))
    assert build(name, **options) == build(name, "clean", **options)


def test_a_change_in_any_line_is_noticed_wherever_units_end(build, stop):
    for index in range(8, 13):
        stop(write("a.jsonl", [*OLD, "1"]), f"{index}")
        write("a.jsonl", [*changed(index), "1"])
        assert build("a.jsonl", f"{index}") == build("a.jsonl", f"clean{index}")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow"])
def test_units_from_another_machines_copy_are_kept(build, name, monkeypatch):
    Path("here").mkdir()
    for rank in range(2):
        build(write(f"here/{name}", OLD), rank=rank, world_size=2)
    shutil.copytree("here", "there")
    expected = build(f"there/{name}", "clean")
    monkeypatch.setattr(Staging, "mark_done", lambda *_: pytest.fail("A unit was built again."))
    assert build(f"there/{name}") == expected


def test_replaced_evaluation_files_count_as_input(build, stop):
    texts = ["one two three four", "five six seven ten"]
    options = {"tokenizer": GPT2, "decontaminate": "test.jsonl", "decontaminate_ngram": 4}

    def loaded():
        loading = {"seq_len": 8, "split": "train"} | options
        return tokpack.load_dataset("packed_text", data_files="a.jsonl", **loading).to_list()

    write("a.jsonl", texts), write("test.jsonl", texts[:1])
    stop("a.jsonl", **options), loaded()
    write("test.jsonl", texts[1:])
    for rows in (build("a.jsonl", **options), loaded()):
        assert rows[0]["input_ids"][:4] == auto_tokenizer(GPT2).encode(texts[0])


def test_a_replacement_during_a_build_stops_it(build, monkeypatch):
    mark_done = Staging.mark_done

    def replacing(staging, unit, receipt):
        mark_done(staging, unit, receipt)
        write("a.jsonl", changed(0))

    with monkeypatch.context() as patch, pytest.raises(TokpackError, match="changed while it was"):
        patch.setattr(Staging, "mark_done", replacing)
        build(write("a.jsonl", OLD))
    assert build("a.jsonl") == build("a.jsonl", "clean")


def test_a_finished_folder_is_kept_with_a_warning(build, caplog):
    rows = build(write("a.jsonl", OLD))
    assert build("a.jsonl") == rows and not caplog.messages
    write("a.jsonl", changed(0))
    assert build("a.jsonl") == rows
    assert "a.jsonl was written or copied after out was built" in caplog.text
