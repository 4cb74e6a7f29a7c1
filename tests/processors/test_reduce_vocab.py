import json
import pickle
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokpack
from tokpack import TokpackError, VocabMap
from tokpack.processors import Positions, ReduceVocab

from support import GPT2, SMOL, flat, folder_files, folder_rows, prose, run_cli, write_jsonl

LABELS = {"columns": ["labels"], "missing": "ignore"}


@pytest.fixture
def vocab(tiny):
    """The ids 2, 5 and 9, then the unknown token, BOS and EOS."""
    return tokpack.select_vocab(write_jsonl("seen.jsonl", ["2 5 9"]), size=6, tokenizer=tiny)


def load(tokenizer, *processors, texts=("2 9 7", "5 8"), **options):
    source = write_jsonl("in.jsonl", texts)
    options |= {"tokenizer": tokenizer, "seq_len": 8, "split": "train"}
    return tokpack.load_dataset("packed_text", data_files=source, processors=processors, **options)


@given(
    ids=st.sets(st.integers(0, 30), min_size=1).map(sorted),
    rows=st.lists(
        st.lists(st.integers(-3, 33) | st.sampled_from([-100, -101, -99, 2**63 - 1, -(2**63)]))
    ),
    is_unk=st.booleans(),
    cut=st.integers(0, 4),
)
def test_the_table_equals_a_plain_loop_on_sliced_and_chunked_rows(ids, rows, is_unk, cut):
    policy = {"missing": "unk", "unk_id": ids[-1]} if is_unk else {"missing": "ignore"}
    stand_in = len(ids) - 1 if is_unk else -100
    whole = pa.array([[1], *rows], pa.list_(pa.int64()))
    table = pa.table({"labels": pa.chunked_array([whole[1 : cut + 1], whole[cut + 1 :]])})
    counts = Counter()
    reduced = ReduceVocab(VocabMap(ids), **policy).process(table, counts)["labels"]
    known = {-100: -100} | {old: new for new, old in enumerate(ids)}
    assert reduced.to_pylist() == [[known.get(i, stand_in) for i in row] for row in rows]
    assert counts == {"replaced_labels": sum(i not in known for i in flat(rows))}


@pytest.mark.parametrize(
    ("options", "input_ids", "labels", "counts"),
    [
        ({"missing": "unk"}, [0, 2, 3, 5, 1, 3, 5, 5], [-100, 2, 3, 5, -100, 3, 5, -100], (2, 2)),
        (
            {"missing": "unk", "unk_id": 5},
            [0, 2, 1, 5, 1, 1, 5, 5],
            [-100, 2, 1, 5, -100, 1, 5, -100],
            (2, 2),
        ),
        (LABELS, [2, 9, 7, 99, 5, 8, 99, 99], [-100, 2, -100, 5, -100, -100, 5, -100], (None, 2)),
    ],
)
def test_a_policy_gives_the_same_rows_built_streamed_and_mapped(
    tiny, vocab, options, input_ids, labels, counts
):
    reduce = pickle.loads(pickle.dumps(ReduceVocab(vocab, **options)))
    built, plain = load(tiny, Positions(), reduce), load(tiny, Positions())
    mapped = plain.map(reduce, batched=True)
    streams = (
        load(tiny, Positions(), reduce, streaming=True),
        load(tiny, Positions(), streaming=True).map(reduce, batched=True),
    )
    for (row,) in (built, mapped, *streams):
        assert (row["input_ids"], row["labels"]) == (input_ids, labels)
    assert built.features == mapped.features == plain.features
    ledger = tokpack.ledger(built)
    assert (ledger.get("replaced_input_ids"), ledger["replaced_labels"]) == counts


def test_a_missing_token_is_named_with_the_remedies(tiny):
    message = r"the token 'Ġworld' \(id 995\) in 'input_ids'.*keep.*missing=\"unk\".*\"ignore\""
    tokpack.select_vocab(write_jsonl("seen.jsonl", ["Hello"]), size=2).save("map")
    for vocab in ("map", VocabMap([15496, 50256])):
        with pytest.raises(TokpackError, match=message):
            load(GPT2, ReduceVocab(vocab), texts=["Hello world"])
    rows = datasets.Dataset.from_dict({"input_ids": [[15496], [], [995]]})
    with pytest.raises(TokpackError, match=f"Row 2 .*{message}"):
        rows.map(ReduceVocab("map"), batched=True)


def test_the_other_builders_take_it():
    options = {"tokenizer": SMOL, "split": "train"}
    chats = datasets.Dataset.from_dict({"prompt": ["Hi", "Why?"], "completion": ["Hello", "So."]})
    texts = datasets.Dataset.from_dict({"text": prose(20)})
    for builder, arguments, column in [
        ("packed_chat", {"dataset": chats, **options}, "labels"),
        ("openwebtext", {"dataset": texts, "seq_len": 16, **options}, "input_ids"),
        ("synthetic", {"split": "train"}, "input_ids"),
    ]:
        plain = tokpack.load_dataset(builder, **arguments)
        size = len(set(flat(plain[column]))) + 20
        vocab = tokpack.select_vocab(plain, size=size, tokenizer=arguments.get("tokenizer"))
        rows = tokpack.load_dataset(builder, processors=[ReduceVocab(vocab, [column])], **arguments)
        assert max(flat(rows[column])) < size
        assert vocab.restore(flat(rows[column])).tolist() == flat(plain[column])


def test_a_map_for_another_tokenizer_is_refused_even_at_the_same_size(tiny, vocab):
    swapped = Path(shutil.copytree(tiny, "swapped"), "tokenizer.json")
    settings = json.loads(swapped.read_text())
    settings["model"]["vocab"] |= {"2": 3, "3": 2}
    swapped.write_text(json.dumps(settings))
    foreign = [(tiny, VocabMap([2], 50257)), (GPT2, VocabMap([2], 100)), (tiny, VocabMap([2, 999]))]
    for tokenizer, other in [("swapped", vocab), (GPT2, vocab), *foreign]:
        with pytest.raises(TokpackError, match="made for another tokenizer"):
            load(tokenizer, ReduceVocab(other), streaming=True)


def test_added_tokens_another_pad_token_and_a_padded_head_are_the_same_tokenizer(tiny, vocab):
    for same in (vocab, VocabMap(vocab.ids, 128)):
        rows = load(tiny, ReduceVocab(same), texts=["9"], add_tokens=["<new>"], pad_token="<s>")
        assert rows[0]["input_ids"] == [2, 5, 4, 4, 4, 4, 4, 4]


def test_another_map_misses_the_cache(tiny):
    first, second = (VocabMap(ids, 100) for ids in ([2, 9, 99], [9, 10, 99]))
    options = {"data_files": write_jsonl("in.jsonl", ["9"]), "tokenizer": tiny, "split": "train"}
    rows = [
        tokpack.load_dataset("packed_text", processors=[ReduceVocab(v)], **options)
        for v in (first, second)
    ]
    assert [found[0]["input_ids"][0] for found in rows] == [1, 0]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda v: [ReduceVocab(v), ReduceVocab(v)], "given twice"),
        (lambda v: [ReduceVocab(v, **LABELS), Positions()], r"Add Positions\(\) before it"),
        (lambda v: [ReduceVocab(v, missing="ignore")], "for labels alone"),
        (lambda v: [ReduceVocab(v, missing="drop")], "Choose from 'error', 'unk', 'ignore'"),
        (lambda v: [ReduceVocab(v, missing="unk", unk_id=7)], "unk_id 7 is not in the map"),
        (lambda v: [ReduceVocab(v, unk_id=5)], "would not be used"),
        (lambda v: [ReduceVocab(VocabMap(v.ids), missing="unk")], "Set unk_id"),
        (lambda v: [ReduceVocab(v, columns=[])], "columns is empty"),
        (lambda v: [ReduceVocab([2, 5])], "must be a VocabMap"),
    ],
)
def test_settings_and_orders_that_cannot_be_right_are_refused(tiny, vocab, steps, message):
    with pytest.raises(TokpackError, match=message):
        load(tiny, *steps(vocab), streaming=True)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([1], "a list of ids a row"), ([[0.5]], "a list of ids a row"), ([[2, None]], "holds a null")],
)
def test_a_column_of_anything_but_ids_is_refused(vocab, labels, message):
    with pytest.raises(TokpackError, match=message):
        datasets.Dataset.from_dict({"labels": labels}).map(ReduceVocab(vocab), batched=True)


def test_an_unknown_token_that_is_also_eos_gets_a_warning(caplog):
    ReduceVocab(tokpack.select_vocab(write_jsonl("in.jsonl", ["a"]), size=2), missing="unk")
    assert "is also its EOS" in caplog.text


def test_the_commands_choose_a_map_and_build_a_folder_that_carries_it(tiny):
    write_jsonl("in.jsonl", ["2 9 9 7", "5 5 9"])
    chosen = run_cli(
        "vocab", "in.jsonl", "--size", 7, "--keep", "1,3", "--tokenizer", tiny, "--out", "map"
    )
    assert (
        re.search(r"\* 7 +71\.43% +50\.00%", chosen.stdout) and "multiple of 128" in chosen.stderr
    )
    flags = [
        "--reduce-vocab",
        Path("map").absolute(),
        "--reduce-column",
        "labels",
        "--reduce-missing",
        "ignore",
    ]
    built = run_cli(
        "build",
        "packed_text",
        "in.jsonl",
        "--tokenizer",
        tiny,
        "--positions",
        *flags,
        "--out",
        "rows",
    )
    assert re.search(r"replaced_labels +1", built.stdout)
    assert folder_files("rows/vocab") == folder_files("map")
    labels = VocabMap.load("rows").restore(folder_rows("rows")[0]["labels"])
    assert labels[:9].tolist() == [-100, 9, 9, -100, 99, -100, 5, 9, 99]

    provenance = Path("rows/provenance.json").read_text()
    entry = json.loads(provenance)["recipe"]["processors"][1]
    assert entry["name"] == "ReduceVocab" and entry["settings"].items() >= LABELS.items()
    assert str(Path.cwd()) not in provenance
    Path("tiny").symlink_to(tiny)
    Path("vocab").symlink_to("rows/vocab")
    command = re.search(r"```sh\n(.*)\n```", Path("rows/README.md").read_text())[1]
    subprocess.run(["bash", "-c", f"{sys.executable} -m {command}"], check=True)
    assert folder_files("OUT/data") == folder_files("rows/data")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vocab", "in.jsonl", "--size", 128], "with --out."),
        (["vocab", "none.jsonl", "--size", 128, "--out", "in.jsonl"], "in.jsonl is a file"),
        (
            ["build", "packed_text", "in.jsonl", "--reduce-missing", "unk", "--out", "x"],
            "with --reduce-vocab.",
        ),
    ],
)
def test_a_mistake_on_the_command_line_is_one_line(arguments, message):
    write_jsonl("in.jsonl", ["a"])
    result = run_cli(*arguments, check=False)
    assert result.returncode and message in result.stderr and result.stderr.count("\n") == 1


def test_a_named_column_that_is_missing_gets_a_warning(vocab, caplog):
    rows = datasets.Dataset.from_dict({"input_ids": [[2]], "labels": [[2]]})
    assert rows.map(ReduceVocab(vocab, ["input_ids", "label"]), batched=True)[0]["labels"] == [2]
    assert "finds only 'input_ids' of 'input_ids', 'label'" in caplog.text
