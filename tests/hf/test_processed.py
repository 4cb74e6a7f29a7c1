"""A builder that does not extend tokpack's takes processors too."""

from pathlib import Path

import datasets
import pytest

import tokpack
from tokpack import TokpackError
from tokpack.processors import Blocks, Positions, ReduceVocab

from support import counting_documents, write_jsonl

VOCAB = tokpack.VocabMap([0, *range(1, 100, 2)])
STEPS = [Positions(), Blocks(2), ReduceVocab(VOCAB, missing="unk", unk_id=0)]
IDS = datasets.Sequence(datasets.Value("int32"))


class Rows(datasets.GeneratorBasedBuilder):
    def _info(self):
        kinds = {
            "input_ids": IDS,
            "seq_lengths": IDS,
            "kind": datasets.ClassLabel(names=["a", "b"]),
        }
        return datasets.DatasetInfo("Plain rows.", features=datasets.Features(kinds))

    def _split_generators(self, dl_manager):
        counts = {"train": [1100, 3, 0, 7], "test": [2]}
        return [datasets.SplitGenerator(name, {"counts": counts[name]}) for name in counts]

    def _generate_examples(self, counts):
        row = {}  # One object for all rows, as scripts have it.
        for count in counts:
            for n, ids in enumerate(counting_documents([6] * count)):
                row.update(input_ids=ids, seq_lengths=[1 + n % 3, 2], kind="ab"[n % 2])
                yield f"{count}_{n}", row


class Untyped(Rows):
    def _info(self):
        return datasets.DatasetInfo("Plain rows.")

    def _generate_examples(self, counts):
        yield from ((key, dict(row)) for key, row in super()._generate_examples(counts))


def lengths(batch):
    return {"length": [len(labels) for labels in batch["labels"]]}


def mapped(splits, steps):
    for step in steps:
        splits = splits.map(step, batched=True)
    return splits


@pytest.mark.parametrize("builder, steps", [(Rows, STEPS), (Untyped, [*STEPS, lengths])])
@pytest.mark.parametrize("way", [{}, {"streaming": True}, {"num_proc": 2}])
def test_the_rows_are_those_of_map(builder, steps, way):
    expected = mapped(tokpack.load_dataset(builder), steps)
    found = tokpack.load_dataset(builder, processors=steps, cache_dir="own", **way)
    assert list(found) == ["train", "test"] and len(expected["train"]) == 1110
    for split, rows in found.items():
        assert list(rows) == expected[split].to_list()
        assert rows.features["kind"] == expected[split].features["kind"]
        assert rows.features["block_idx"] == IDS and rows.info.description == "Plain rows."
    # They ran while it generated, so no rows without them are stored.
    assert len({path.parent for path in Path("own").rglob("*.arrow")}) == ("streaming" not in way)


def test_a_stream_resumes():
    first, second = (
        tokpack.load_dataset(Rows, processors=STEPS, split="train", streaming=True)
        for _ in range(2)
    )
    rows = iter(first)
    for _ in range(1003):
        next(rows)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(rows)


def test_the_cache_goes_by_the_processors_and_the_builders_code():
    def load(builder, size):
        return tokpack.load_dataset(builder, processors=[Blocks(size)], split="test")

    assert load(Rows, 1).cache_files == load(Rows, 1).cache_files
    assert load(Rows, 1)[0]["block_idx"] != load(Rows, 2)[0]["block_idx"]
    for count in (1, 2):

        class Edited(Rows):
            def _generate_examples(self, counts, count=count):
                yield from super()._generate_examples([count])

        assert len(load(Edited, 1)) == len(tokpack.load_dataset(Edited, split="test")) == count


@pytest.mark.parametrize("streaming", [False, True])
def test_the_builders_of_datasets_take_them_too(streaming):
    path = write_jsonl("a.jsonl", [{"input_ids": [1, 2, 3], "seq_lengths": [1, 2]}])
    options = {"data_files": path, "split": "train", "streaming": streaming}
    (row,) = tokpack.load_dataset("json", processors=[Positions()], **options)
    assert row["position_ids"] == [0, 0, 1]


@pytest.mark.parametrize(
    "steps, message",
    [
        ([ReduceVocab(VOCAB)], "which the map lacks"),
        ([STEPS[2], Positions(eos_id=1)], "Put ReduceVocab last"),
        ([lambda row: {"labels": [0] * len(row["input_ids"])}], "Write it for a batch"),
    ],
)
def test_a_processors_refusal_reaches_the_caller(steps, message):
    with pytest.raises(TokpackError, match=message):
        tokpack.load_dataset(Rows, processors=steps, num_proc=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: {"text": [int(text) for text in batch["text"]]},
        lambda batch: {"text": [text.split() for text in batch["text"]]},
        lambda batch: {"n": [n / 2 for n in batch["n"]]},
    ],
)
def test_a_function_may_change_a_columns_type(function):
    options = {"data_files": write_jsonl("a.jsonl", [{"text": "7", "n": 1}]), "split": "train"}
    expected = tokpack.load_dataset("json", **options).map(function, batched=True)
    assert (
        tokpack.load_dataset("json", processors=[function], **options).to_list()
        == expected.to_list()
    )


@pytest.mark.parametrize(
    "function", [lambda row: {"text": row["text"][::-1]}, lambda row: {"text": row["text"].upper()}]
)
def test_a_function_for_one_text_is_refused(function):
    with pytest.raises(TokpackError, match="Write it for a batch"):
        tokpack.load_dataset(
            "json", data_files=write_jsonl("a.jsonl", ["ab", "cd"]), processors=[function]
        )


def test_input_that_is_missing_is_not_blamed_on_the_cache():
    class Missing(Rows):
        def _generate_examples(self, counts):
            yield from enumerate(Path("missing.txt").read_text())

    with pytest.raises(TokpackError, match="Cannot read the input of Missing.*missing.txt"):
        tokpack.load_dataset(Missing, processors=[Positions()])
