import hashlib
import io
import json
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xxhash import xxh3_128_hexdigest

import tokpack
from tokpack import TokpackError
from tokpack.processors import Positions, ReduceVocab
from tokpack.storage import urls as storage

from support import ROOT, SMOL, flat, folder_rows, prose, run_cli, write_jsonl

SHARDS = [Path(f"out/data/train-0000{i}-of-00003.parquet") for i in range(3)]


@pytest.fixture
def built():
    provenance = tokpack.build(
        "packed_text",
        write_jsonl("in/a.jsonl", prose(90)),
        seq_len=32,
        unit_bytes=5000,
        out="out",
        workers=1,
    )
    assert tokpack.verify("out") == provenance


@contextmanager
def editing():
    provenance = json.loads(Path("out/provenance.json").read_text())
    yield provenance
    Path("out/provenance.json").write_text(json.dumps(provenance))


def relist(number):
    """Make the provenance vouch for a shard's new bytes."""
    data = SHARDS[number].read_bytes()
    with editing() as provenance:
        provenance["splits"]["train"]["shards"][number] |= {
            "bytes": len(data),
            "sha256": hashlib.sha256(data).hexdigest(),
        }


def unlist(key):
    with editing() as provenance:
        provenance[key].clear()


def flip(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 3] ^= 1
    Path(path).write_bytes(data)


def swap():
    first, second = SHARDS[0].read_bytes(), SHARDS[1].read_bytes()
    SHARDS[0].write_bytes(second)
    SHARDS[1].write_bytes(first)


def rewrite(row, token):
    file = pq.ParquetFile(SHARDS[1])
    rows, schema = (
        file.read().to_pylist(),
        file.schema_arrow.with_metadata({"tokpack": file.metadata.metadata[b"tokpack"]}),
    )
    rows[row]["input_ids"][3] = token
    pq.write_table(pa.Table.from_pylist(rows, schema), SHARDS[1])
    relist(1)
    lengths, ids = [len(r["input_ids"]) for r in rows], flat(r["input_ids"] for r in rows)
    with editing() as provenance:
        listed = provenance["splits"]["train"]["shards"][1]
        listed["input_ids_xxh3"] = xxh3_128_hexdigest(np.array(lengths + ids, "<i4").tobytes())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: flip(SHARDS[1]), "00001-of-00003.parquet does not have the listed checksum"),
        (
            lambda: flip("out/tokenizer/tokenizer.json"),
            "tokenizer.json does not have the listed checksum",
        ),
        (SHARDS[2].unlink, "00002-of-00003.parquet is missing"),
        (
            lambda: shutil.copy(SHARDS[0], "out/data/train-extra.parquet"),
            "train-extra.parquet is not listed",
        ),
        (swap, "00000-of-00003.parquet (has .* bytes|does not have)"),
        (lambda: (swap(), relist(0), relist(1)), "00000-of-00003.parquet belongs to another"),
        (
            lambda: SHARDS[1].write_bytes(SHARDS[1].read_bytes()[:-10]),
            "00001-of-00003.parquet has .* bytes, not",
        ),
        (lambda: rewrite(5, 50257), "00001-of-00003.parquet has ids outside 0 to 50,256"),
        (lambda: rewrite(-1, 7), "00001-of-00003.parquet has another first or last row"),
        (lambda: unlist("splits"), "00000-of-00003.parquet is not listed"),
        (lambda: unlist("files"), "tokenizer/.* is not listed"),
        (lambda: shutil.rmtree("out"), "There is no folder out"),
        (Path("out/provenance.json").unlink, "not a finished tokpack dataset"),
        (lambda: Path("out/provenance.json").write_text("[]"), "damaged"),
    ],
)
def test_damage_is_caught_and_named(built, damage, message):
    damage()
    with pytest.raises(TokpackError, match=message):
        tokpack.verify("out")


@pytest.mark.parametrize(
    "edits",
    [
        {"text_tokens": 1},
        {"text_tokens": 1, "pad_tokens": -1},
        {"documents": 1},
        {"rows": 1},
        {"dropped_tokens": 1},
        {"text_tokens": 1, "row_tokens": 1},
    ],
)
def test_an_edited_ledger_is_caught_even_if_it_balances(built, edits):
    with editing() as provenance:
        for name, change in edits.items():
            provenance["splits"]["train"]["ledger"][name] += change
    with pytest.raises(TokpackError, match="has a ledger for train"):
        tokpack.verify("out")


@pytest.mark.parametrize(
    "path",
    [
        "../in/a.jsonl",
        "/in/a.jsonl",
        "data/../../in",
        "s3://bucket/key",
        "data\\..\\..\\in",
        "data/*",
    ],
)
def test_a_path_that_leaves_the_folder_is_refused_and_never_removed(built, path):
    with editing() as provenance:
        provenance["files"][0]["path"] = path
    for job in (
        lambda: tokpack.verify("out"),
        lambda: tokpack.build("synthetic", out="out", overwrite=True),
    ):
        with pytest.raises(TokpackError, match="not a plain path inside the folder"):
            job()
    assert Path("in/a.jsonl").exists()


def test_the_card_is_ignored_and_a_later_format_is_refused(built):
    Path("out/README.md").write_text("Mine")
    tokpack.verify("out")
    with editing() as provenance:
        provenance["format_version"] = 2
    with pytest.raises(TokpackError, match="Upgrade tokpack"):
        tokpack.verify("out")


def test_only_the_input_shows_a_forged_row(built):
    assert "The rebuilt units match" in run_cli("verify", "out", "--against", "in", "--all").stdout
    rewrite(5, 7)
    tokpack.verify("out")
    result = run_cli("verify", "out", "--against", "in/*", check=False)
    assert result.returncode == 1 and "00001-of-00003.parquet differs" in result.stderr


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        ("openwebtext", {"seq_len": 16, "add_tokens": ["[PAD]"], "window_docs": 7}),
        ("packed_text", {"packing": "best_fit", "seq_len": 64, "processors": [Positions()]}),
        ("packed_text", {"format": "megatron"}),
        (
            "packed_chat",
            {
                "tokenizer": SMOL,
                "chat_template": "{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{% endfor %}",
            },
        ),
    ],
)
def test_rebuilding_uses_the_recorded_recipe_and_the_reference_tokenizer(
    builder, options, monkeypatch
):
    def write(texts):
        records = [{"text": text, "prompt": "Hi", "completion": text} for text in texts]
        return {
            "train": write_jsonl("in/x/a.jsonl", records[:60]),
            "test": write_jsonl("in/y/a.jsonl", records[60:]),
        }

    tokpack.build(builder, write(prose(80)), unit_bytes=9000, out="out", workers=1, **options)
    # The first load of the folder's tokenizer probes the fast backend, and is then cached.
    tokpack.verify("out", against="in", sample=1)
    monkeypatch.delattr("tokpack.tokenizing.backends.fastokens.encode")
    tokpack.verify("out", against="in", sample=None)
    write([text.replace("44", "45") for text in prose(80)])
    with pytest.raises(TokpackError, match="train.* differs"):
        tokpack.verify("out", against="in", sample=None)


@pytest.mark.parametrize("builder", ["packed_text", "twice.py"])
def test_a_folders_own_recipe_file_names_the_input_to_rebuild_from(builder, tiny):
    Path("twice.py").write_text(
        "import tokpack.builders\n"
        "class Twice(tokpack.builders.PackedText):\n"
        "    def documents(self, path):\n"
        "        with open(path) as file:\n"
        "            return [file.read()] * 2\n"
    )
    Path("a.txt").write_text("1 5 7")
    reduce = ReduceVocab(tokpack.VocabMap([1, 5, 7, 99]))
    tokpack.build(builder, "a.txt", tokenizer=tiny, processors=[Positions(), reduce], out="out")
    tokpack.verify("out", against="out/recipe.yaml")
    Path("a.txt").write_text("1 1 7")
    with pytest.raises(TokpackError, match="differs"):
        tokpack.verify("out", against="out/recipe.yaml")


def test_a_stored_format_1_folder_opens_and_verifies():
    folder = ROOT / "tests/fixtures/format-1"
    provenance = tokpack.verify(folder)
    rows = datasets.load_dataset(str(folder), cache_dir="cache")
    assert provenance["format_version"] == 1 and tokpack.ledger(folder)["train"]["text_tokens"] == 9
    assert rows["train"].to_list() == folder_rows(folder)
    assert rows["train"][:]["input_ids"] == [
        [1, 2, 3, 99],
        [4, 99, 99, 99],
        [5, 6, 7, 8],
        [9, 99, 99, 99],
    ]
    assert rows["validation"][:] == {"input_ids": [[10, 11, 99, 99]], "seq_lengths": [[3]]}
    tokpack.verify(folder, against=ROOT / "tests/fixtures/format-1.jsonl", sample=None)


def test_scaffolded_rows_are_rebuilt_with_the_folders_own_schema():
    schema = {
        "mask_token": "<m>",
        "fill_token": "<f>",
        "sections": {"a": {"kind": "text", "slots": 4}},
    }
    path = write_jsonl("a.jsonl", [{"prompt": "Hi", "completion": '{"a": "b"}'}])
    options = {"tokenizer": SMOL, "add_tokens": ["<m>", "<f>"], "schema": schema, "slots": {"a": 6}}
    tokpack.build("packed_chat", path, out="out", **options)
    assert tokpack.verify("out", against=path)["processed_columns"] == []


def test_reduced_ids_are_checked_against_the_map_and_the_input(tiny):
    reduce = ReduceVocab(tokpack.VocabMap([1, 5, 97, 99]), missing="unk", unk_id=97)
    path = write_jsonl("a.jsonl", ["1 5 7"])
    tokpack.build("packed_text", path, tokenizer=tiny, processors=[Positions(), reduce], out="out")
    assert tokpack.verify("out", against=path)["id_limit"] == 4
    assert "reduced ids, not the tokenizer's" in Path("out/README.md").read_text()
    with pytest.raises(TokpackError, match="differs"):
        tokpack.verify("out", against=write_jsonl("a.jsonl", ["1 1 7"]))


def test_all_units_cannot_be_rebuilt_without_an_input(built):
    assert "Name that with --against" in run_cli("verify", "out", "--all", check=False).stderr


def test_no_thread_of_arrow_reads_a_shard(tiny, monkeypatch):
    """One that still holds a Python file at exit aborts the process, though only now and then."""
    readers = set()

    class Watched(io.FileIO):
        def read(self, *arguments):
            readers.add(threading.current_thread().name)
            return super().read(*arguments)

    monkeypatch.setattr(storage, "open", Watched, raising=False)
    files = write_jsonl("a.jsonl", ["1 2", "3"])
    rows = tokpack.load_dataset("packed_text", data_files=files, tokenizer=tiny)
    tokpack.export(rows, out="out", workers=1)
    tokpack.verify("out", against=rows)
    assert len(list(tokpack.stream("out", "train"))) == 1
    # This is what `threading` calls a thread that Python did not start.
    assert readers and not [name for name in readers if name.startswith("Dummy")]
