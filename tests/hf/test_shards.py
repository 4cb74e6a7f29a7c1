"""Workers share out a script's shards, but only where that changes no example."""

import os
from pathlib import Path

import datasets
import pytest
from hf.scripted import builder_of

import tokpack
from tokpack import TokpackError
from tokpack.builders import PackedText

from support import (
    EOS,
    folder_files,
    folder_rows,
)


class Shards(PackedText):
    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"shards": list(range(8)), "count": 20})]

    def _generate_examples(self, shards, count):
        with Path("workers").joinpath(str(os.getpid())).open("a"):
            yield from ((n, {"text": f"{shard} {n}"}) for shard in shards for n in range(count))


def test_lists_in_gen_kwargs_are_shared_out_among_workers(tiny, monkeypatch):
    Path("workers").mkdir()
    options = {"tokenizer": tiny, "seq_len": 9, "unit_bytes": 100}
    shards = tokpack.build(Shards, out="out", workers=2, **options)["splits"]["train"]["shards"]
    assert len(shards) > 4 and len(list(Path("workers").iterdir())) > 1
    tokens = [token for row in folder_rows("out") for token in row["input_ids"] if token != EOS]
    assert tokens == [token for shard in range(8) for n in range(20) for token in (shard, n)]
    tokpack.build(Shards, out="alone", workers=1, **options)
    assert folder_files("alone/data") == folder_files("out/data")
    stream = tokpack.load_dataset(Shards, split="train", streaming=True, **options)
    assert stream.num_shards == len(shards) and list(stream) == folder_rows("out")


@pytest.mark.parametrize("unit_bytes", [10, 2**20])
@pytest.mark.parametrize(
    "gen_kwargs, generate",
    [
        ({"pair": [1, 2]}, lambda self, pair: enumerate([f"{pair[0]} {pair[1]}"] * 30)),
        ({"labels": ["a", "b"]}, lambda self, labels: enumerate(["1 2"] * 30)),
        (
            {"out": [3, 4]},
            lambda self, out: enumerate(t for t in ["1 2", "3", "4"] * 30 if int(t[0]) not in out),
        ),
        ({"a": [1], "b": [2, 0]}, lambda self, a, b: enumerate([f"{a[0]} {b[0]}"] * 30)),
    ],
)
def test_a_list_that_is_no_list_of_shards_is_given_whole(ids, gen_kwargs, generate, unit_bytes):
    assert ids(builder_of(gen_kwargs, generate), unit_bytes=unit_bytes) == [[1, 2]] * 30


def test_a_passing_failure_does_not_change_the_units(ids):
    def generate(self, shards):
        if shards == [0]:
            raise ConnectionError("The server is busy")
        yield from enumerate(f"{shard} 1" for shard in shards for _ in range(9))

    with pytest.raises(TokpackError, match="The server is busy"):
        ids(builder_of({"shards": [0, 1]}, generate), unit_bytes=10)


def test_copies_that_one_call_removes_across_its_shards_stay_removed(ids):
    def generate(self, shards):
        yield from enumerate(
            dict.fromkeys(str(n) for shard in shards for n in range(shard, shard + 9))
        )

    assert ids(builder_of({"shards": [0, 5, 10]}, generate), unit_bytes=20) == [
        [n] for n in range(19)
    ]


def test_a_set_that_one_split_fills_for_another_is_refused(tiny):
    class Held(PackedText):
        def _split_generators(self, dl_manager):
            self.held = set()
            return [datasets.SplitGenerator(name, {"name": name}) for name in ("test", "train")]

        def _generate_examples(self, name):
            self.held.update("1" * (name == "test"))
            yield from enumerate("1" if name == "test" else sorted({"1", "2"} - self.held))

    with pytest.raises(TokpackError, match="fills a set that outlives the call"):
        tokpack.build(Held, tokenizer=tiny, out="out", workers=2)


def test_a_set_of_texts_seen_that_outlives_a_call_is_refused(ids):
    seen = set()

    def generate(self, shards):
        for text in (text for text in "123" if text not in seen):
            seen.add(text)
            yield text, {"text": text}

    with pytest.raises(TokpackError, match=r"_generate_examples\(\) gave other documents"):
        ids(builder_of({"shards": [0, 1]}, generate))
