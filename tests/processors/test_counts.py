"""The ledger describes the rows as they are stored, and what a processor replaces is warned of."""

import datasets
import pytest

import tokpack
from tokpack import VocabMap
from tokpack.processors import Blocks, ForTrainer, Positions, ReduceVocab

from support import EOS, PLAIN_TEMPLATE, folder_rows, write_jsonl

VOCAB = VocabMap([1, 2, 90, 91, 97, EOS], 100)
IGNORING = ReduceVocab(VOCAB, columns=["labels"], missing="ignore")
CHATS = [{"prompt": "1", "completion": "2 3 4"}] * 3


@pytest.fixture
def options(tiny):
    return {"tokenizer": tiny, "chat_template": PLAIN_TEMPLATE, "seq_len": 16, "short_rows": "pad"}


def first_is_context(batch):
    return {"labels": [[-100 if label == 2 else label for label in row] for row in batch["labels"]]}


@pytest.mark.parametrize(
    ("steps", "supervised"),
    [
        ([Positions(), Blocks(2)], 12),
        ([ForTrainer("nemo")], 12),
        ([ReduceVocab(VOCAB, missing="unk", unk_id=97)], 12),
        ([IGNORING], 6),
        ([ForTrainer("nemo"), IGNORING], 6),
        ([first_is_context], 9),
    ],
)
def test_the_ledgers_tokens_are_those_of_the_stored_rows(options, steps, supervised):
    mix = {
        name: write_jsonl(f"{name}.jsonl", some)
        for name, some in (("a", CHATS[:1]), ("b", CHATS[1:]))
    }
    tokpack.build(
        "packed_chat", mix=mix, processors=steps, out="out", unit_bytes=20, workers=1, **options
    )
    ledger, rows = tokpack.ledger("out")["train"], folder_rows("out")
    labels = [label for row in rows for label in row["labels"]]
    assert ledger["supervised_tokens"] == len(labels) - labels.count(-100) == supervised
    assert ledger["row_tokens"] == len(labels)
    assert ledger["pad_tokens"] == len(labels) - sum(sum(row["seq_lengths"]) for row in rows)
    of_parts = [part.get("supervised_tokens") for part in ledger["parts"].values()]
    assert of_parts == ([4, 8] if supervised == 12 else [None, None])
    assert not any(name.startswith("_") for name in ledger)
    assert (
        tokpack.ledger(
            tokpack.load_dataset("packed_chat", mix=mix, processors=steps, unit_bytes=20, **options)
        )["train"]
        == ledger
    )


def test_replaced_ids_are_warned_of_with_their_share_in_every_way(options, caplog):
    path, warning = (
        write_jsonl("a.jsonl", CHATS),
        "6 of its 12 labels (50.0%) outside the vocabulary map",
    )
    rows = tokpack.load_dataset("packed_chat", data_files=path, split="train", **options)
    given = options | {"data_files": path, "processors": [IGNORING]}

    class Plain(datasets.GeneratorBasedBuilder):
        def _info(self):
            return datasets.DatasetInfo()

        def _split_generators(self, dl_manager):
            return [datasets.SplitGenerator("train")]

        def _generate_examples(self):
            yield from ((n, {"labels": [2, 3, 4, 99]}) for n in range(3))

    for run in (
        lambda: tokpack.build("packed_chat", out="out", workers=1, **given),
        lambda: tokpack.load_dataset("packed_chat", **given),
        lambda: list(tokpack.load_dataset("packed_chat", split="train", streaming=True, **given)),
        lambda: rows.map(ReduceVocab(VOCAB, ["labels"], "ignore"), batched=True),
        lambda: tokpack.load_dataset(Plain, processors=[IGNORING]),
        lambda: list(
            tokpack.load_dataset(Plain, processors=[IGNORING], split="train", streaming=True)
        ),
    ):
        caplog.clear()
        run()
        assert caplog.text.count(warning) == 1


def test_an_endless_stream_warns_before_its_end(options, caplog):
    given = {"data_files": write_jsonl("a.jsonl", CHATS * 9), "unit_bytes": 50, "streaming": True}
    steps = [ReduceVocab(VOCAB, missing="unk", unk_id=97)]
    rows = iter(
        tokpack.load_dataset("packed_chat", split="train", processors=steps, **given, **options)
    )
    [next(rows) for _ in range(4)]
    assert "The train stream so far has" in caplog.text and "which become the id 97" in caplog.text
