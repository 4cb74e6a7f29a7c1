"""A later `datasets` may rename what it never made public."""

import ast
import functools
import runpy
from pathlib import Path

import datasets
import pytest
from datasets.iterable_dataset import ArrowExamplesIterable

import tokpack
from tokpack import TokpackError, datasets_internals

ADVICE = "has no .*{}, which tokpack needs. .* 3.6 to 5.2"
HOOKS = {"_info", "_split_generators", "_generate_examples", "_generate_tables"}


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (datasets.DatasetBuilder, "_build_cache_dir"),
        (datasets.GeneratorBasedBuilder, "_download_and_prepare"),
        (datasets.GeneratorBasedBuilder, "_prepare_split"),
        (datasets.DatasetBuilder, "_as_dataset"),
        # Its override would no longer be called, and a checkpoint no longer checked.
        (datasets.GeneratorBasedBuilder, "_get_examples_iterable_for_split"),
        (ArrowExamplesIterable, "_init_state_dict"),
        (ArrowExamplesIterable, "_iter_arrow"),
        (datasets.naming, "filenames_for_dataset_split"),
        (datasets.iterable_dataset, "ArrowExamplesIterable"),
    ],
)
def test_a_missing_name_is_given_with_the_versions_that_work(monkeypatch, owner, name):
    for kind in getattr(owner, "__mro__", [owner]):
        if name in vars(kind):
            monkeypatch.delattr(kind, name)
    with pytest.raises(TokpackError, match=ADVICE.format(name)):
        runpy.run_path(datasets_internals.__file__)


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


@functools.cache
def underscored(path):
    """The attributes and methods that a file names, which start with one underscore."""
    nodes = ast.walk(ast.parse(path.read_text()))
    names = (n.attr if isinstance(n, ast.Attribute) else getattr(n, "name", "") for n in nodes)
    return {name for name in names if name and name[0] == "_" and not name.endswith("__")}


def test_no_other_module_that_handles_its_objects_uses_a_private_name():
    inner = Path(datasets.__file__).parent
    files = [
        "builder.py",
        "iterable_dataset.py",
        "arrow_dataset.py",
        "download/download_manager.py",
    ]
    private = set().union(*(underscored(inner / name) for name in files)) - HOOKS
    package = Path(tokpack.__file__).parent
    ours = [*package.glob("hf/*.py"), *package.glob("api/*.py"), *package.glob("builders/*.py")]
    ours += [package / "sources" / name for name in ("tables.py", "iterable_datasets.py")]
    assert len(underscored(Path(datasets_internals.__file__)) & private) > 10
    assert {path.name: found for path in ours if (found := underscored(path) & private)} == {}
