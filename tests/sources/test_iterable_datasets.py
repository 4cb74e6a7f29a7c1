"""An `IterableDataset` as input gives the documents that a loop over it gives."""

from pathlib import Path

import datasets
import pytest

import tokpack
from tokpack import TokpackError

from support import EOS, flat, folder_files, folder_rows, write_jsonl


def stream(files=4):
    paths = [f"{n}.jsonl" for n in range(files)]
    for n, path in enumerate(paths):
        if not Path(path).exists():
            write_jsonl(path, [f"{n} {line}" for line in range(10)])
    return datasets.load_dataset("json", data_files=paths, split="train", streaming=True)


def tokens(rows):
    return [token for row in rows for token in row["input_ids"] if token != EOS]


def numbers(examples):
    return [int(word) for example in examples for word in example["text"].split()]


@pytest.fixture
def options(tiny):
    return {"tokenizer": tiny, "seq_len": 6, "unit_bytes": 25}


@pytest.mark.parametrize(
    "change, sources",
    [
        (lambda s: s, 4),
        (lambda s: s.filter(lambda e: "3" not in e["text"]).map(lambda e: {"n": 1}), 4),
        (lambda s: s.map(lambda b: {"text": b["text"][::3]}, batched=True), 1),
        (lambda s: s.skip(13), 1),
        (lambda s: s.take(13).filter(lambda e: True), 1),
        (lambda s: s.shuffle(seed=1, buffer_size=8), 1),
        (lambda s: s.filter(lambda e, n: n % 3 == 0, with_indices=True), 1),
        (lambda s: datasets.interleave_datasets([s, s.skip(1)]), 1),
        (lambda s: datasets.Dataset.from_list(list(s)).to_iterable_dataset(3), 3),
    ],
)
def test_a_stream_is_read_whole_and_in_its_order(options, change, sources):
    given = change(stream())
    expected = numbers(given)
    provenance = tokpack.build("packed_text", dataset=given, out="out", workers=2, **options)
    assert len(provenance["sources"]["train"]) == sources and tokens(folder_rows("out")) == expected
    assert (len(folder_files("out/data")) > 1) == (sources > 1)
    for streaming in (False, True):
        rows = tokpack.load_dataset("packed_text", dataset=given, streaming=streaming, **options)
        assert list(rows["train"]) == folder_rows("out")


def test_a_dict_of_streams_gives_splits_and_can_be_mixed(options):
    given = datasets.IterableDatasetDict(train=stream(), test=stream(1))
    rows = tokpack.load_dataset("packed_text", dataset=given, shuffle=True, **options)
    for split in given:
        assert sorted(tokens(rows[split])) == sorted(numbers(given[split]))


def test_a_dataloaders_workers_lose_no_shard(options):
    torch = pytest.importorskip("torch")
    rows = tokpack.load_dataset("packed_text", dataset=stream().skip(1), streaming=True, **options)
    loaded = torch.utils.data.DataLoader(rows["train"], batch_size=None, num_workers=2)
    assert tokens(loaded) == numbers(stream().skip(1))


def lines():
    yield from ({"text": line} for line in Path("own/a.txt").read_text().split())


def test_rows_are_reused_until_its_files_or_its_code_change(options):
    def load(given):
        return tokpack.load_dataset("packed_text", dataset=given, split="train", **options)

    def starting(word):
        return stream().filter(lambda example: example["text"].startswith(word))

    assert load(starting("1")).cache_files == load(starting("1")).cache_files
    assert tokens(load(starting("2"))) == flat([2, line] for line in range(10))
    given = stream(1)
    Path("own").mkdir()
    for word in ("5", "66"):
        write_jsonl("0.jsonl", [word])
        Path("own/a.txt").write_text(word)
        generated = datasets.IterableDataset.from_generator(lines)
        assert tokens(load(given)) == tokens(load(generated)) == [int(word)]


def test_a_filter_that_remembers_is_refused(options):
    seen = set()
    given = stream().filter(lambda e: e["text"] not in seen and not seen.add(e["text"]))
    with pytest.raises(TokpackError, match="The stream gave other documents"):
        tokpack.load_dataset("packed_text", dataset=given, **options)
