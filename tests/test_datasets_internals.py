"""A later `datasets` may rename what it never made public."""

import importlib
import sys

import datasets
import pytest
from datasets.iterable_dataset import ArrowExamplesIterable

import tokpack
from tokpack import TokpackError

ADVICE = "has no .*{}, which tokpack needs. .* 3.6 to 5.2"


@pytest.mark.parametrize(
    ("owner", "name", "streaming"),
    [
        (datasets.DatasetBuilder, "_build_cache_dir", False),
        (datasets.GeneratorBasedBuilder, "_download_and_prepare", False),
        (datasets.DatasetBuilder, "_as_dataset", False),
        # Its override would no longer be called, and a checkpoint no longer checked.
        (datasets.GeneratorBasedBuilder, "_get_examples_iterable_for_split", True),
        (ArrowExamplesIterable, "_init_state_dict", True),
        (ArrowExamplesIterable, "_iter_arrow", True),
    ],
)
def test_a_missing_method_is_named_with_the_versions_that_work(monkeypatch, owner, name, streaming):
    for kind in owner.__mro__[:-1]:
        if name in vars(kind):
            monkeypatch.delattr(kind, name)
    with pytest.raises(TokpackError, match=ADVICE.format(name)):
        list(tokpack.load_dataset("synthetic", split="train", streaming=streaming))


def test_so_is_a_missing_attribute(monkeypatch):
    init = datasets.DatasetBuilder.__init__

    def renaming(self, **arguments):
        init(self, **arguments)
        self._filesystem = vars(self).pop("_fs")

    monkeypatch.setattr(datasets.DatasetBuilder, "__init__", renaming)
    with pytest.raises(TokpackError, match=ADVICE.format("_fs")):
        tokpack.load_dataset("synthetic")


def test_so_is_the_fingerprint_of_a_dataset(tiny):
    texts = datasets.Dataset.from_dict({"text": ["1"]})
    del texts._fingerprint
    with pytest.raises(TokpackError, match=ADVICE.format("_fingerprint")):
        tokpack.build("packed_text", dataset=texts, tokenizer=tiny, out="out")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("tables", "naming.filenames_for_dataset_split"),
        ("checkpoints", "iterable_dataset.ArrowExamplesIterable"),
    ],
)
def test_so_is_a_missing_import(monkeypatch, ours, theirs):
    importlib.import_module(module := f"tokpack.hf.{ours}")
    monkeypatch.delitem(sys.modules, module)
    monkeypatch.delattr(f"datasets.{theirs}")
    with pytest.raises(TokpackError, match=ADVICE.format(theirs.partition(".")[2])):
        importlib.import_module(module)
