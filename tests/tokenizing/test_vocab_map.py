import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tokpack
from tokpack import TokpackError, VocabMap

from support import GPT2, folder_files, prose, write_jsonl


def write_edge_llm_map(folder, ids, **info):
    Path(folder).mkdir()
    safetensors.numpy.save_file({"vocab_map": np.array(ids)}, f"{folder}/vocab_map.safetensors")
    if info:
        Path(folder, "reduced_vocab.json").write_text(json.dumps(info))
    return folder


def test_the_files_hold_what_edge_llm_and_eagle_read(tiny):
    vocab = tokpack.select_vocab(write_jsonl("in.jsonl", ["2 5"]), size=5, tokenizer=tiny)
    vocab.save("out")
    ((key, ids),) = safetensors.numpy.load_file("out/vocab_map.safetensors").items()
    assert (key, ids.dtype, ids.tolist()) == ("vocab_map", np.int32, [2, 5, 97, 98, 99])
    info = json.loads(Path("out/reduced_vocab.json").read_text())
    assert (info["vocab_size"], info["reduced_vocab_size"], info["method"]) == (100, 5, "frequency")
    assert info["coverage"] == vocab.coverage and tiny not in json.dumps(info)
    eagle = safetensors.numpy.load_file("out/eagle3_vocab.safetensors")
    assert (eagle["d2t"].dtype, eagle["d2t"].tolist()) == (np.int64, [2, 4, 95, 95, 95])
    assert eagle["t2d"].dtype == bool and eagle["t2d"].tolist() == [i in ids for i in range(100)]

    for path in ("out", "out/vocab_map.safetensors", "out/eagle3_vocab.safetensors"):
        VocabMap.load(path).save("memory://vocab/copy")
        VocabMap.load("memory://vocab/copy").save("copy")
        assert folder_files("copy") == folder_files("out")


def test_edge_llms_maps_load_with_or_without_their_description():
    info = {"vocab_size": 10, "reduced_vocab_size": 3, "method": "frequency", "dataset": "/home/me"}
    vocab = VocabMap.load(write_edge_llm_map("whole", [2, 5, 9], **info))
    assert (vocab.ids.tolist(), vocab.vocab_size, vocab.coverage) == ([2, 5, 9], 10, None)
    vocab.save("copy")
    assert "/home/me" not in Path("copy/reduced_vocab.json").read_text()
    VocabMap.load(write_edge_llm_map("bare", [2, 5, 9])).save("copy")
    assert VocabMap.load("copy").vocab_size is None


def test_eagles_cache_and_a_drafts_checkpoint_load():
    torch = pytest.importorskip("torch")
    import safetensors.torch

    tensors = {
        "d2t": torch.tensor([2, 4, 7]),
        "t2d": torch.tensor([i in (2, 5, 9) for i in range(12)]),
    }
    torch.save(tensors, "cache.pt")
    Path("draft").mkdir()
    weights = {"lm_head.weight": torch.zeros(3, 4, dtype=torch.bfloat16)}
    safetensors.torch.save_file(tensors | weights, "draft/model.safetensors")
    for path in ("cache.pt", "draft"):
        vocab = VocabMap.load(path)
        assert (vocab.ids.tolist(), vocab.vocab_size) == ([2, 5, 9], 12)


@pytest.mark.parametrize(
    ("ids", "info", "message"),
    [
        ([5, 2], {}, "must rise, but 2 follows 5"),
        ([2, 2], {}, "must rise"),
        ([-1, 2], {}, "the id -1"),
        ([2, 2**40], {}, "outside 0 to"),
        ([2.0], {}, "whole numbers"),
        ([2, 10], {"vocab_size": 10}, "the id 10, outside 0 to 9"),
        ([2], {"vocab_size": 10**12}, "vocab_size must be at most"),
        ([2], {"reduced_vocab_size": 3}, "has 1 id, and reduced_vocab.json says 3"),
        ([2], {"ids_sha256": "0"}, "not those that reduced_vocab.json describes"),
        ([2], {"ids_sha256": "0", "files": ["tokenizer/../../x"]}, "is damaged"),
        ([2], {"ids_sha256": "0", "tokenizer": "gpt2"}, "is damaged"),
    ],
)
def test_an_unsound_map_is_refused_by_name(ids, info, message):
    with pytest.raises(TokpackError, match=f"^bad/.*{message}"):
        VocabMap.load(write_edge_llm_map("bad", ids, **info))


def test_a_path_with_no_map_is_refused():
    with pytest.raises(TokpackError, match="no folder that holds vocab_map.safetensors"):
        VocabMap.load("nowhere")


def test_saving_replaces_a_map_whole_and_nothing_else():
    lossless = tokpack.select_vocab(write_jsonl("out/in.jsonl", prose(5)), size=260, lossless=True)
    lossless.save("out")
    lossless.save("out")
    VocabMap([1], 5).save("out")
    assert set(folder_files("out")) == {
        "in.jsonl",
        "vocab_map.safetensors",
        "reduced_vocab.json",
        "eagle3_vocab.safetensors",
    }
    write_jsonl("out/tokenizer/tokenizer.json", ["mine"])
    tokpack.build("packed_text", "out/in.jsonl", out="rows")
    Path("rows/vocab").mkdir()
    before = folder_files(".")
    refusals = {
        "out": "no map's",
        "out/in.jsonl": "is a file",
        "rows": "built",
        "rows/vocab": "built",
    }
    for out, message in refusals.items():
        with pytest.raises(TokpackError, match=message):
            lossless.save(out)
    assert folder_files(".") == before


def test_restore_keeps_the_shape_and_refuses_what_is_no_reduced_id():
    vocab = VocabMap([2, 5, 70000])
    assert vocab.restore(np.array([[2, 0], [1, 1]], np.uint8)).tolist() == [[70000, 2], [5, 5]]
    assert vocab.restore(1) == 5 and vocab.restore([]).tolist() == []
    for ids, message in [([3], "3 is no reduced id"), ([-1], "-1 is no"), ([[0], []], "an array")]:
        with pytest.raises(TokpackError, match=message):
            vocab.restore(ids)


def test_reduce_is_the_inverse_of_restore_and_refuses_what_the_map_lacks():
    vocab, ids = VocabMap([2, 5, 70000]), [[70000, 2], [-100, 5]]
    assert vocab.reduce(ids).tolist() == [[2, 0], [-100, 1]]
    assert vocab.restore(vocab.reduce(ids)).tolist() == ids
    assert vocab.reduce(5) == 1 and vocab.reduce([]).tolist() == []
    for missing in (-1, 3, 70001):
        with pytest.raises(TokpackError, match=f"The map lacks the id {missing}"):
            vocab.reduce([2, missing])


def test_restore_gives_a_tensor_for_a_tensor():
    torch = pytest.importorskip("torch")
    restored = VocabMap([2, 5, 70000]).restore(torch.tensor([[2, 0]], dtype=torch.int16))
    assert restored.dtype == torch.int64 and restored.tolist() == [[70000, 2]]
    assert torch.equal(VocabMap([2, 5, 70000]).reduce(restored), torch.tensor([[2, 0]]))


def test_with_input_gives_a_new_map_that_is_for_the_same_tokenizer_but_not_lossless():
    vocab = tokpack.select_vocab(write_jsonl("in.jsonl", prose(5)), size=260, lossless=True)
    own = vocab.ids.tolist()
    joined = vocab.with_input([[9000, 7, 9000], [50256, 800, 0]])
    assert joined.ids.tolist() == sorted({*own, 800, 9000}) and joined.ids.dtype == np.int32
    assert vocab.ids.tolist() == vocab.with_input([]).ids.tolist() == own
    assert (joined.vocab_size, joined.coverage) == (50257, None)
    joined.save("out")
    assert not Path("out/tokenizer").exists()
    assert json.loads(Path("out/reduced_vocab.json").read_text())["tokenizer"]["name"] == GPT2
    for ids, message in [([50257], "outside 0 to 50256"), ([-100], "-100"), ("a", "whole numbers")]:
        with pytest.raises(TokpackError, match=message):
            vocab.with_input(ids)


@pytest.mark.parametrize(
    "name", ["vocab_map.safetensors", "reduced_vocab.json", "eagle3_vocab.safetensors"]
)
def test_saving_replaces_no_file_of_another_tool(name):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    with pytest.raises(TokpackError, match=f"did not write: '{name}'"):
        VocabMap([2, 5]).save("out")
    assert folder_files("out") == {name: b"{}"}
