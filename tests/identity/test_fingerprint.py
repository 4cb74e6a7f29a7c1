"""No result outlives what made it: not in the cache, a half-built folder or a checkpoint."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokpack
from tokpack import TokpackError
from tokpack.builders import BY_NAME
from tokpack.processors import Blocks, Positions

from support import (
    ROOT,
    counting_documents,
    numbers_tokenizer,
    run_python,
    words,
    write_jsonl,
)

PINS = ROOT / "tests/pins/release-1"
TEMPLATE = (
    "{{ opening }}{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{% endfor %}"
)
FACTOR = [1]


def scaled(batch):
    return {"n": [FACTOR[0] * len(ids) for ids in batch["input_ids"]]}


# Other values for every option. Those that only name the input, or give access to it, have none.
OTHER_VALUES = {
    **dict.fromkeys(["data_files", "dataset", "dataset_config", "dataset_revision"], ()),
    **dict.fromkeys(["token", "storage_options"], ()),
    "add_tokens": [["row"], ["unit"]],
    "align": [2, 4],
    "block_size": [2],
    "bos_token": ["a"],
    "chat_template": [TEMPLATE, TEMPLATE.replace(":", "=")],
    "chat_template_kwargs": [{"opening": "a"}, {"opening": "b"}],
    "completion_column": ["other"],
    "csv_quotes": [False],
    "delimiter": [";"],
    "doc_bos": [True],
    "doc_eos": [False],
    "doc_separator": ["score"],
    "encoding": ["latin-1"],
    "eos_token": ["b"],
    "filters": [["score>2"], ["score>3"]],
    "format": ["megatron", "nanogpt"],
    "frame": [False],
    "input_format": ["text"],
    "keep_columns": [["score"]],
    "map_shards": [2],
    "max_docs": [5, 6],
    "max_sentence_len": [5],
    "mean_len": [4],
    "messages_column": ["other_messages"],
    "num_rows": [3],
    "on_bad_record": ["skip"],
    "on_invalid": ["blocks"],
    "overflow": ["truncate", "drop"],
    "packing": ["best_fit", "none"],
    "pad_token": ["c"],
    "processors": [[Positions()], [Blocks(2)], [Blocks(3)], [scaled]],
    "prompt_format": ["{prompt}\n\n{score}"],
    "system_column": ["other"],
    "prompt_column": ["text"],
    "schema": [
        {"mask_token": "<|turn|>", "fill_token": "<|end|>", "sections": {"a": leaf}}
        for leaf in ({"kind": "short", "slots": 4}, {"kind": "short", "slots": 5})
    ],
    "seed": [1],
    "seq_len": [96, 97],
    "short_rows": ["pad", "keep", "drop"],
    "slots": [{"a": 9}],
    "special_tokens": ["parse"],
    "splits": [{"test": "train"}],
    "std_len": [1],
    "straddle": ["value"],
    "supervise": ["last", "each", "all"],
    "text_column": ["other"],
    "tokenizer": ["other_tokenizer"],
    "unit_bytes": [700],
    "validation_docs": [2],
    "vocab_size": [50],
    "window_docs": [3],
    "decontaminate": [str(PINS.parent / "README.md")],
    "after": ["first-3", "first-6"],
    "after_state": ["step-1.json", "step-4.json"],
    "decontaminate_columns": [["text"]],
    "max_tokens": [30],
    "min_tokens": [20],
    "repeats": [2, 0.5],
    "stable_sample": [True],
    "validation_by": ["score"],
    "validation_per_part": [True],
    "decontaminate_ngram": [2],
    "dedup": [True],
    "max_repeats": [2],
    "mix": [{"a": {"share": share}, "b": {"share": 2, "max_docs": 6}} for share in (1, 3)],
    "origins": [True],
    "shard_tokens": [50],
    "share": [1],
    "shuffle": [True],
    "token_cache": ["cache"],
    "total_tokens": [60, 120],
    "validation_fraction": [0.3, 0.6],
}


def write_records(word="of"):
    def chat(text):
        answer = json.dumps({"a": text})
        return [{"role": "user", "content": "é"}, {"role": "assistant", "content": answer}]

    texts = [f"the row {word} a unit é <|end|>" * (1 + n % 4) for n in range(12)]
    records = [
        {
            "text": t,
            "other": t[1:],
            "messages": chat(t[:20]),
            "other_messages": chat("b"),
            "score": n,
        }
        for n, t in enumerate(texts)
    ]
    lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
    Path("in.jsonl").write_text("".join(lines))


def write_earlier_stages():
    write_records()
    for count in (3, 6):
        options = {"tokenizer": PINS / "tokenizer", "seq_len": 8, "max_docs": count}
        tokpack.build("packed_text", "in.jsonl", out=f"first-{count}", workers=1, **options)
    for steps in (1, 4):
        loader = tokpack.Loader("first-6", batch_size=1)
        assert len(list(islice(loader, steps))) == steps
        Path(f"step-{steps}.json").write_text(json.dumps(loader.state_dict()))


def outcome(builder, options):
    """The identity and the rows, or None for options that contradict each other."""
    try:
        made = BY_NAME[builder](**options)
        return made._resolved.identity.key, {
            split: list(rows) for split, rows in made.as_streaming_dataset().items()
        }
    except TokpackError:
        return None


@pytest.mark.parametrize("builder", BY_NAME)
def test_after_any_one_change_the_rows_are_equal_or_the_identity_differs(builder):
    shutil.copytree(PINS / "tokenizer", "other_tokenizer")
    definition = json.loads(Path("other_tokenizer/tokenizer.json").read_text())
    definition["model"]["merges"] = definition["model"]["merges"][:3]
    Path("other_tokenizer/tokenizer.json").write_text(json.dumps(definition))
    declared = BY_NAME[builder].RECIPE.declared()
    changes = [(name, value) for name in declared for value in OTHER_VALUES[name]]
    base = {"data_files": "in.jsonl", "tokenizer": PINS / "tokenizer", "seq_len": 128}
    base = {} if builder == "synthetic" else base
    moved = set()

    def check(others):
        write_records()
        options = base | dict(others)
        if (before := outcome(builder, options)) is None:
            return
        afters = {name + str(v): outcome(builder, options | {name: v}) for name, v in changes}
        FACTOR[0] += 1
        afters["code"] = outcome(builder, options)
        FACTOR[0] -= 1
        write_records("to")
        afters["file"] = outcome(builder, options)
        for change, after in afters.items():
            if after and after[1] != before[1]:
                assert after[0] != before[0], change
                moved.add(change)

    write_earlier_stages()
    check([("processors", [scaled])])
    if builder == "packed_text":
        check([("after", "first-6"), ("after_state", "step-1.json")])
        assert {"afterfirst-3", "after_statestep-4.json"} <= moved
    if builder == "packed_chat":  # These options change nothing alone.
        check([("chat_template", TEMPLATE), ("completion_column", "other")])
    settings(max_examples=4)(given(st.lists(st.sampled_from(changes), max_size=3))(check))()
    assert "code" in moved and ("file" in moved) == bool(base) and len(moved) > len(changes) / 2


@pytest.mark.parametrize("in_part", [False, True], ids=["whole", "in a part"])
@pytest.mark.parametrize("builder", ["packed_text", "packed_chat"])
def test_the_written_recipe_file_carries_every_option(builder, in_part):
    write_earlier_stages()
    base = {"data_files": "in.jsonl", "tokenizer": PINS / "tokenizer", "seq_len": 128, "workers": 1}
    carried = []
    for name in BY_NAME[builder].RECIPE.declared().keys() - {"processors", "tokenizer"}:
        for value in OTHER_VALUES[name][:1]:
            given = {"mix": {"a": {name: value}}} if in_part else {name: value}
            try:
                first = tokpack.build(builder, out=f"out/{name}", **base | given)
            except TokpackError:
                continue  # It needs another option, or all parts share it.
            again = tokpack.build(f"out/{name}/recipe.yaml", out=f"again/{name}", workers=1)
            assert again["splits"] == first["splits"], name
            carried.append(name)
    assert {"encoding", "filters", "max_docs"} <= set(carried)
    assert ("after" in carried) != in_part


def stream_of(kind, tiny, name, lengths=(5,) * 200, **changes):
    options = {"tokenizer": tiny, "seq_len": 4, "unit_bytes": 1000} | changes
    if not Path(name).exists():
        write_jsonl(name, map(words, counting_documents(lengths)))
    if kind == "streaming":
        return tokpack.load_dataset(
            "packed_text", data_files=name, split="train", streaming=True, **options
        )
    tokpack.build("packed_text", name, out="out", overwrite=True, workers=1, **options)
    return tokpack.stream("out")


def reverse(name):
    lines = Path(name).read_text().splitlines(keepends=True)
    Path(name).write_text("".join(reversed(lines)))


@pytest.mark.parametrize("kind", ["streaming", "stream"])
@pytest.mark.parametrize("stop", [3, 100])
@pytest.mark.parametrize("change", ["file", "content", "unit_bytes", "shard", "tokenizer"])
def test_a_checkpoint_of_other_rows_is_refused_by_what_differs(tiny, kind, stop, change):
    first = stream_of(kind, tiny, "a.jsonl").shard(2 if change == "shard" else 1, 0)
    assert len(list(islice(first, stop))) == stop
    state = json.loads(json.dumps(first.state_dict()))
    if change == "content":
        reverse("a.jsonl")
    numbers_tokenizer(size=101).save_pretrained("other")
    changes = {"unit_bytes": {"unit_bytes": 10**6}, "tokenizer": {"tokenizer": "other"}}
    name = "b.jsonl" if change == "file" else "a.jsonl"
    second = stream_of(kind, tiny, name, **changes.get(change, {}))
    second = second.shard(2, 1) if change == "shard" else second
    second.load_state_dict(state)
    named = {"file": "sources", "content": "modification times"}.get(change, change)
    named = named if kind == "streaming" or change == "shard" else "stored shards|other rows"
    with pytest.raises(TokpackError, match=named):
        next(iter(second))


def test_workers_of_a_stateful_loader_resume_a_builders_stream(tiny):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader():
        rows = stream_of("streaming", tiny, "a.jsonl")
        return stateful.StatefulDataLoader(rows, batch_size=None, num_workers=2)

    expected = list(loader())
    for stop in (1, 150):
        first, second = loader(), loader()
        head = list(islice(first, stop))
        second.load_state_dict(first.state_dict())
        assert head + list(second) == expected


def test_a_cache_that_a_later_datasets_wrote_is_built_again(tiny):
    if "TOKPACK_TEST_DATASETS_3_6" not in os.environ:
        pytest.skip("datasets 3.6 is not installed; `make test` installs it")
    options = {"data_files": write_jsonl("a.jsonl", ["1 2"]), "tokenizer": tiny, "split": "train"}
    row = tokpack.load_dataset("packed_text", **options)[0]
    code = f"import datasets, tokpack; print(datasets.__version__, tokpack.load_dataset('packed_text', **{options})[0])"
    path = [os.environ["TOKPACK_TEST_DATASETS_3_6"], os.environ.get("PYTHONPATH", "")]
    found = run_python("-c", code, env={"PYTHONPATH": os.pathsep.join(path)}).stdout
    assert found == f"3.6.0 {row}\n" and not datasets.__version__.startswith("3.")


@pytest.mark.parametrize("made", ["parquet", "megatron", "chat", "export"])
@pytest.mark.parametrize("edit", [{"unit_bytes": 77}, {"unheard_of": 1}, {"processors": [{}]}])
def test_a_recipe_edited_by_hand_fails_to_verify(made, edit):
    if made == "chat":
        chats, tokenizer = PINS / "input/chats.jsonl", PINS / "tokenizer"
        tokpack.build("packed_chat", chats, tokenizer=tokenizer, out="out")
    elif made == "export":
        tokpack.export(datasets.Dataset.from_dict({"input_ids": [[1]]}), out="out")
    else:
        shutil.copytree(PINS / made, "out")
    provenance = tokpack.verify("out")
    provenance["recipe"] |= edit
    Path("out/provenance.json").write_text(json.dumps(provenance))
    with pytest.raises(TokpackError, match="a recipe that is not the one that was built"):
        tokpack.verify("out")
