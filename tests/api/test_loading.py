from pathlib import Path

import datasets
import pytest

import tokpack

from support import EOS, ROOT, folder_rows, prose, write_jsonl

PLAIN_SCRIPT = """
import datasets

from .neighbour import STEP


class Squares(datasets.GeneratorBasedBuilder):
    BUILDER_CONFIGS = [datasets.BuilderConfig("small"), datasets.BuilderConfig("large")]

    def _info(self):
        return datasets.DatasetInfo(features=datasets.Features({"n": datasets.Value("int32")}))

    def _split_generators(self, dl_manager):
        count = 2 if self.config.name == "small" else 3
        return [datasets.SplitGenerator("train", {"starts": list(range(count))})]

    def _generate_examples(self, starts):
        for start in starts:
            yield start, {"n": start**2 * STEP}
"""

SUPPLYING_SCRIPT = """
from pathlib import Path

from tokpack.builders import PackedText


class Stanzas(PackedText):
    def documents(self, path):
        yield from Path(path).read_text().split("/") if path else ["7", [8], {"text": "9"}]
"""


@pytest.fixture(params=["openwebtext", "packed_text"])
def script(request):
    options = {
        "data_files": write_jsonl("in.jsonl", prose(300)),
        "seq_len": 64,
        "unit_bytes": 9000,
        "split": "train",
    }
    expected = tokpack.load_dataset(request.param, **options).to_list()
    assert expected
    return str(ROOT / "builders" / f"{request.param}.py"), options | {"cache_dir": "own"}, expected


def test_a_builder_runs_by_its_script_path(script):
    path, options, expected = script
    assert tokpack.load_dataset(path, num_proc=2, **options).to_list() == expected


@pytest.mark.datasets3
def test_stock_load_dataset_runs_the_scripts(script):
    path, options, expected = script
    rows = datasets.load_dataset(path, trust_remote_code=True, num_proc=2, **options)
    assert rows.to_list() == expected and tokpack.ledger(rows)["rows"] == len(expected)
    assert (
        list(datasets.load_dataset(path, trust_remote_code=True, streaming=True, **options))
        == expected
    )


def test_a_plain_generator_script_runs_and_an_edit_is_seen():
    Path("squares.py").write_text(PLAIN_SCRIPT)
    Path("neighbour.py").write_text("STEP = 10")
    assert tokpack.load_dataset("squares.py", "small")["train"][:] == {"n": [0, 10]}
    assert tokpack.load_dataset("squares.py", name="large", split="train", num_proc=2)[:] == {
        "n": [0, 10, 40]
    }
    assert list(tokpack.load_dataset("squares.py", "small", split="train", streaming=True)) == [
        {"n": 0},
        {"n": 10},
    ]
    Path("squares.py").write_text(PLAIN_SCRIPT.replace("**2", "**3"))
    assert tokpack.load_dataset("squares.py", "large", split="train")[:] == {"n": [0, 10, 80]}


def test_a_script_supplies_its_own_documents(tiny):
    Path("stanzas.py").write_text(SUPPLYING_SCRIPT)
    Path("a.poem").write_text("1 2/3")
    Path("b.poem").write_text("4")
    options = {"tokenizer": tiny, "seq_len": 8, "short_rows": "keep"}
    tokpack.build("stanzas.py", "*.poem", out="out", workers=2, unit_bytes=3, **options)
    assert [row["input_ids"] for row in folder_rows("out")] == [[1, 2, EOS, 3, EOS], [4, EOS]]
    assert tokpack.load_dataset("stanzas.py", **options)["train"][0]["input_ids"] == [
        7,
        EOS,
        8,
        EOS,
        9,
        EOS,
    ]
    Path("stanzas.py").write_text(SUPPLYING_SCRIPT.replace('"7"', '"6"'))
    assert tokpack.load_dataset("stanzas.py", **options)["train"][0]["input_ids"][0] == 6


def test_a_script_that_supplies_documents_refuses_a_dataset_that_it_would_not_see(tiny):
    Path("stanzas.py").write_text(SUPPLYING_SCRIPT)
    Path("a.poem").write_text("1 2/3")
    dataset = datasets.Dataset.from_dict({"text": ["5"]})
    dataset.save_to_disk("saved")
    options = {"tokenizer": tiny, "seq_len": 8, "short_rows": "keep", "split": "train"}
    mix = {"a": "a.poem", "b": {"dataset": dataset}}
    for source in ({"dataset": dataset}, {"dataset": "saved"}, {"mix": mix}):
        with pytest.raises(tokpack.TokpackError, match="makes its own documents"):
            tokpack.load_dataset("stanzas.py", **source, **options)
    rows = tokpack.load_dataset("stanzas.py", mix={"a": "a.poem"}, shuffle=False, **options)
    assert rows[0]["input_ids"] == [1, 2, EOS, 3, EOS]


def test_any_other_path_goes_to_datasets():
    rows = tokpack.load_dataset("json", data_files=write_jsonl("in.jsonl", ["a"]), split="train")
    assert rows.to_list() == [{"text": "a"}]


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("someone/corpus", {"seq_len": 8}, "dataset='someone/corpus'"),
        ("packed_txt", {"seq_len": 8}, "Did you mean 'packed_text'"),
        ("missing.py", {}, "no script missing.py"),
        ("packed_text", {"seqlen": 8}, "Unknown option 'seqlen'. Did you mean 'seq_len'"),
        ("packed_text", {"seq_len": "8"}, "seq_len must be a whole number"),
        ("packed_text", {"doc_eos": "no"}, "doc_eos must be True or False"),
        ("packed_text", {"short_rows": "trim"}, "Choose from 'pad', 'keep', 'drop'"),
        ("packed_text", {}, "There is no input"),
        ("packed_text", {"data_files": "a", "dataset": "b"}, "Give one of them"),
    ],
)
def test_mistakes_are_named(path, options, message):
    with pytest.raises(tokpack.TokpackError, match=message):
        tokpack.load_dataset(path, **options)
