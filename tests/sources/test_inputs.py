import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokpack
from tokpack import TokpackError
from tokpack.builders import PackedText
from tokpack.sources import files

from support import run_python, write_jsonl, write_parquet


@pytest.fixture
def corpus():
    for name in ("b", "a", "sub/c", ".hidden/d", ".e"):
        write_jsonl(f"in [v1]/{name}.jsonl", [name])
    Path("in [v1]/README.md").write_text("About")


def test_folders_and_globs_expand_in_sorted_order(read, corpus, caplog):
    assert read("in [v1]") == ["a", "b", "sub/c"]
    assert "left out 'README.md'" in caplog.text
    assert read("in [v1]/*.jsonl") == ["a", "b"]
    assert read("in [v1]/**/*.jsonl") == ["a", "b", "sub/c"]
    assert read([Path("in [v1]/b.jsonl"), "in [v1]/s*"]) == ["b", "sub/c"]


def test_links_are_followed(read, corpus):
    Path("links").mkdir()
    Path("links/a.jsonl").symlink_to("../in [v1]/a.jsonl")
    Path("links/more").symlink_to("../in [v1]/sub")
    assert read("links") == read("links/*") == ["a", "sub/c"]


def test_an_output_folder_inside_the_input_is_no_input(read):
    write_jsonl("a.jsonl", ["a"])
    tokpack.build("packed_text", ".", out="out")
    assert read(".") == ["a"]


def test_a_url_is_read_and_its_query_is_never_published(tmp_path):
    write_jsonl("a.jsonl", ["Hello"])
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:secret@127.0.0.1:{server.server_port}/a.jsonl?key=secret"
        provenance = tokpack.build("packed_text", url, out="out")
        server.shutdown()
    assert provenance["sources"]["train"][0]["name"] == "a.jsonl"
    assert provenance["splits"]["train"]["ledger"]["text_tokens"] == 1
    assert (
        "secret" not in Path("out/provenance.json").read_text() + Path("out/README.md").read_text()
    )


def test_dataset_objects_and_folders_are_sources(read):
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train_sft", "test")}
    )
    splits.save_to_disk("saved")
    for dataset in (splits, "saved"):
        assert read(dataset=dataset, split="test") == ["test"]
        assert read(dataset=dataset, splits={"train": "train_sft"}) == ["train_sft"]
    with pytest.raises(TokpackError, match="no split 'train_stf'. Did you mean 'train_sft'"):
        read(dataset=splits, splits={"train": "train_stf"})
    with pytest.raises(TokpackError, match="not 'list'. Make one with"):
        read(dataset=["a"])


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 15), min_size=1, max_size=4),
    st.integers(1, 300),
    st.integers(0, 20),
    st.none() | st.integers(0, 30),
)
def test_units_cover_each_split_exactly(read, counts, unit_bytes, held_out, most):
    files, texts = [], []
    for number, count in enumerate(counts):
        part = [f"{number}.{i}" + "x" * (i * 7 % 40) for i in range(count)]
        files.append(
            write_parquet(f"{number}.parquet", part, 4)
            if number % 2
            else write_jsonl(f"{number}.jsonl", part)
        )
        texts += part
    options = {"unit_bytes": unit_bytes, "validation_docs": held_out, "max_docs": most}
    if held_out and held_out >= len(texts):
        with pytest.raises(TokpackError, match="leaves none"):
            read(files, **options)
        return
    assert read(files, **options) == texts[: len(texts) - held_out][:most]
    if held_out:
        assert read(files, "validation", **options) == texts[-held_out:][:most]


def test_counting_and_reading_agree_on_a_file_of_several_batches(read):
    texts = [f"{number} {'x' * 999}" for number in range(5000)]
    # Only some runs of lines hold a blank one, and the others are counted without being cut.
    lines = [f'{{"text": "{text}"}}\r\n' + "\n" * text.startswith("20") for text in texts]
    Path("a.jsonl").write_text("".join(lines))
    assert read("a.jsonl", validation_docs=7) == texts[:-7]
    assert read("a.jsonl", "validation", validation_docs=7) == texts[-7:]


def test_skipped_records_count_towards_validation_docs(read):
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\nbroken\n')
    assert read("a.jsonl", "validation", validation_docs=2, on_bad_record="skip") == ["b"]


def test_max_docs_does_not_open_later_files(read):
    Path("b.parquet").write_text("broken")
    assert read([write_jsonl("a.jsonl", ["a", "b"]), "b.parquet"], max_docs=1) == ["a"]


def test_validation_docs_never_replaces_a_validation_split(read):
    path = write_jsonl("a.jsonl", ["a", "b"])
    with pytest.raises(TokpackError, match="no validation split"):
        read({"train": path, "validation": path}, validation_docs=1)


@pytest.mark.parametrize("name", ["../up", "a-b", "all"])
def test_a_split_name_must_suit_datasets(read, name):
    with pytest.raises(TokpackError, match="cannot name a split"):
        read({name: write_jsonl("a.jsonl", ["a"])})


def test_paperwork_in_a_subfolder_is_left_out_and_hides_no_data(read, caplog):
    write_jsonl("in/a/x.jsonl", ["kept"])
    Path("in/a/provenance.json").write_text("{}")
    Path("in/a/README.md").write_text("About this corpus.")
    assert read("in") == ["kept"]
    assert "'a/README.md', 'a/provenance.json'" in caplog.text


def test_a_dataset_that_would_be_misread_is_refused(read):
    rows = datasets.Dataset.from_dict({"text": ["a"]})
    rows.save_to_disk("saved")
    with pytest.raises(tokpack.TokpackError, match="save_to_disk folder. Give it as dataset"):
        read("saved")
    with pytest.raises(tokpack.TokpackError, match="has a transform"):
        read(dataset=rows.with_transform(lambda batch: {"text": ["b"]}))


def write_bad_lines(first):
    """2,000 lines, of which every tenth from line `first` on is bad."""
    good = '{"text": "1 2 3 4 5 6 7 8 9", "keep": 1}\n'
    lines = ["{bad\n" if n >= first and n % 10 == first % 10 else good for n in range(3, 2001)]
    Path("a.jsonl").write_text("\ufeff\n\n" + "".join(lines))
    return {"data_files": "a.jsonl", "on_bad_record": "skip", "unit_bytes": 2000}


def test_bad_lines_in_every_unit_do_not_multiply_the_reading(tiny, monkeypatch):
    sizes, readinto = [], files._Raw.readinto
    monkeypatch.setattr(
        files._Raw, "readinto", lambda *given: sizes.append(readinto(*given)) or sizes[-1]
    )
    options = write_bad_lines(3) | {"unit_bytes": 2**17}
    Path("a.jsonl").write_text(Path("a.jsonl").read_text() * 40)
    tokpack.load_dataset("packed_text", tokenizer=tiny, **options)
    assert sum(sizes) < 2 * Path("a.jsonl").stat().st_size


@pytest.mark.parametrize("first", [3, 1207])
def test_every_way_to_run_names_the_line_of_the_first_bad_record(tiny, caplog, first):
    options = write_bad_lines(first) | {"tokenizer": tiny}
    for run in (
        lambda: tokpack.build("packed_text", out="out", workers=2, **options),
        lambda: tokpack.load_dataset("packed_text", num_proc=2, **options),
        lambda: list(tokpack.load_dataset("packed_text", streaming=True, **options)["train"]),
        lambda: tokpack.select_vocab(size=8, workers=2, **options),
    ):
        caplog.clear()
        run()
        told = [message for message in caplog.messages if "bad_record" in message]
        assert told and all(f"a.jsonl, line {first} is not one JSON" in m for m in told)
    with pytest.raises(TokpackError, match=f"no rows.*a.jsonl, line {first} is not one JSON"):
        tokpack.build("packed_text", out="none", filters="keep=0", **options)


def test_files_of_another_format_that_are_read_as_text_are_named(read, caplog):
    write_jsonl("code/notes.jsonl", ["a"])
    Path("code/a.py").write_text("pass")
    Path("code/b.md").write_text("About")
    for source in ("code", "code/*", ["code/a.py", "code/notes.jsonl"]):
        caplog.clear()
        assert read(source, input_format="text")[-1] == '{"text": "a"}\n'
        (warning,) = caplog.messages
        assert "'notes.jsonl'" in warning and "a.py" not in warning and "b.md" not in warning
    caplog.clear()
    read("code/notes.jsonl", input_format="text")
    script = type("Paths", (PackedText,), {"documents": lambda self, path: [path]})
    assert script(data_files="code").make_recipe().input.find().splits["train"]
    assert not caplog.text


def test_reading_files_imports_no_library_that_only_the_hub_needs():
    paths = [write_jsonl("a.jsonl", ["a"]), write_parquet("b.parquet", ["b"])]
    code = f"""
import sys
from tokpack.core.ledger import Ledger
from tokpack.engines import local, progress, ray
from tokpack.sources import columns, inputs, reading, units

options, wanted = inputs.InputOptions(data_files={paths}), columns.Columns(("text",), "")
(unit,) = units.plan_units(options.find(), wanted)["train"]
print([records.values("text") for records in reading.read_unit(options.find(), unit, wanted, Ledger())])
print(sys.modules.keys() & {{"datasets", "transformers", "huggingface_hub.hf_api", "tokpack.hf"}})
"""
    assert run_python("-c", code).stdout == "[['a'], ['b']]\nset()\n"


def test_a_dataset_object_is_no_list_of_files(read):
    with pytest.raises(TokpackError, match="(?s)data_files takes paths.*goes in dataset."):
        read(datasets.Dataset.from_dict({"text": ["a"]}))
