import json
import os
from pathlib import Path

import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

import tokpack
from tokpack.output.card import split_card

from support import ROOT, folder_rows, prose, run_python, write_jsonl

OPEN_IT = """
import datasets, json, os, sys
print(datasets.__version__)
for out in sys.argv[1:]:
    rows = datasets.load_dataset(out)
    stream = datasets.load_dataset(out, split="validation", streaming=True)
    print(json.dumps([rows["train"].to_list(), list(stream)]), flush=True)
# The scanner behind a stock stream can abort Python's shutdown: apache/arrow#45214.
os._exit(0)
"""


@pytest.mark.parametrize("version", ["installed", "2.18"])
def test_stock_datasets_opens_the_folder(version):
    # Online, 2.18 first looks for prepared rows in Google's storage.
    env = {"HF_DATASETS_CACHE": "cache", "HF_DATASETS_OFFLINE": "1"}
    env["USE_TORCH"] = "0"  # A stream would import it, only to be ready for a DataLoader.
    if version == "2.18":
        if "TOKPACK_TEST_DATASETS_2_18" not in os.environ:
            pytest.skip("datasets 2.18 is not installed; `make test` installs it")
        env |= {"PYTHONPATH": os.environ["TOKPACK_TEST_DATASETS_2_18"]}
    path, builders = write_jsonl("a.jsonl", prose(300)), ["openwebtext", "packed_text"]
    folders = [f"out/{builder}" for builder in builders]
    for builder, out in zip(builders, folders, strict=True):
        tokpack.build(builder, path, seq_len=64, validation_docs=50, unit_bytes=9000, out=out)
    found, *lines = run_python("-c", OPEN_IT, *folders, env=env).stdout.splitlines()
    assert found.startswith("2.18") == (version == "2.18")
    for out, (train, validation) in zip(folders, map(json.loads, lines), strict=True):
        assert train == folder_rows(out) and validation == folder_rows(out, "validation")
        assert len(train) > len(validation) > 0


def test_users_words_stay_text():
    hostile = "<script>x</script> [a](http://b) `c` | d\n---\n# e {{ 7*7 }} \x1b[31m"
    path = write_jsonl("```<img>.jsonl", [{hostile: "a"}])
    tokpack.build(
        "packed_text",
        path,
        text_column=hostile,
        description=hostile,
        license="a: b\n---\nc",
        out="out",
    )
    card = DatasetCard.load("out/README.md")
    assert card.data["license"] == "a: b\n---\nc"
    page = MarkdownIt("commonmark").enable("table").render(card.text)
    assert "&lt;script&gt;x&lt;/script&gt; [a](http://b) `c` | d --- # e {{ 7*7 }}" in page
    assert not any(markup in page for markup in ("<script", "<img", "<a ", "<hr", "\x1b"))


def test_edits_survive_a_rerun_and_an_overwrite(caplog):
    path, card = write_jsonl("a.jsonl", prose(50)), Path("out/README.md")
    tokpack.build("packed_text", path, out="out")
    card.write_text(card.read_text().replace("---\n", "---\nlanguage: en\n", 1) + "\nMy notes.\n")
    edited = card.read_text()
    tokpack.build("packed_text", path, out="out")
    assert card.read_text() == edited
    tokpack.build("packed_text", path, out="out", seq_len=77, overwrite=True)
    assert all(
        part in card.read_text() for part in ("language: en", "My notes.", "rows of 77 tokens")
    )

    card.write_text(card.read_text().replace("## Recipe", "## My recipe"))
    provenance = tokpack.build("packed_text", path, out="out", seq_len=9, overwrite=True)
    assert "## My recipe" in card.read_text() and "was edited" in caplog.text
    assert f"num_examples: {provenance['splits']['train']['ledger']['rows']}" in card.read_text()


def test_a_flat_format_lists_no_files_for_datasets():
    path = write_jsonl("a.jsonl", prose(5))
    tokpack.build("packed_text", path, out="out")
    tokpack.build("packed_text", path, out="out", format="nanogpt", overwrite=True)
    assert set(split_card(Path("out/README.md").read_text())[0]) == {"task_categories", "tags"}


def test_the_lines_for_mdlm_save_the_rows_with_its_datasets_2_18():
    if "TOKPACK_TEST_DATASETS_2_18" not in os.environ:
        pytest.skip("datasets 2.18 is not installed; `make test` installs it")
    env = {"PYTHONPATH": os.environ["TOKPACK_TEST_DATASETS_2_18"], "USE_TORCH": "0"}
    env |= {"HF_DATASETS_CACHE": "own", "HF_DATASETS_OFFLINE": "1"}
    tokpack.build("openwebtext", write_jsonl("a.jsonl", prose(200)), validation_docs=80, out="owt")
    lines = (
        (ROOT / "docs/openwebtext.md").read_text().split('title="for_mdlm.py"')[1].split("```")[0]
    )
    loaded = "datasets.load_from_disk('cache/openwebtext-valid_validation_bs1024_wrapped.dat')"
    printed = run_python("-c", f"{lines}print({loaded}.to_list())", env=env).stdout
    assert json.loads(printed.replace("'", '"')) == folder_rows("owt", "validation") != []
