"""A stage needs nothing of those before it but their folders."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import xxhash
from mixing.mixed import pieces, write_part
from planning.staged import WHOLE, documents_in

import tokpack
from tokpack import TokpackError
from tokpack.hf.recipes import open_recipe
from tokpack.planning.resolving import resolve

from support import EOS, SMOL, folder_rows, words, write_jsonl


def test_a_change_in_an_earlier_stage_changes_this_one(build, tiny):
    path = write_part(0, [4] * 100)
    build("main", data_files=path, total_tokens=320)
    build("anneal", data_files=path, after="main")
    tokpack.load_dataset("packed_text", data_files=path, tokenizer=tiny, after="main", **WHOLE)
    build("main", data_files=path, total_tokens=320, seed=1, overwrite=True)
    with pytest.raises(TokpackError, match="holds another recipe: it differs in after"):
        build("anneal", data_files=path, after="main")
    with pytest.raises(
        TokpackError, match="anneal. The stage 'main' before it.* has been built again"
    ):
        build("last", data_files=path, after="anneal")
    rows = tokpack.load_dataset(
        "packed_text", data_files=path, tokenizer=tiny, after="main", **WHOLE
    )
    assert not {tuple(ids[:-1]) for ids in pieces(rows["train"])} & set(documents_in("main"))


def test_the_input_the_tokenizer_and_the_cache_may_be_gone_and_the_folders_moved(tiny):
    shutil.copytree(tiny, "own")
    path, options = write_part(0, [4] * 40), WHOLE | {"total_tokens": 80, "token_cache": "cache"}
    tokpack.build("packed_text", path, tokenizer="own", out="run/main", **options)
    tokpack.build("packed_text", path, after="run/main", out="run/anneal", **options)
    before = documents_in("run/main") + documents_in("run/anneal")
    Path(path).rename("new.jsonl"), shutil.rmtree("own"), shutil.rmtree("cache")
    Path("run").rename("moved")
    tokpack.build("packed_text", "new.jsonl", after="moved/anneal", out="last", **WHOLE)
    assert list((before + documents_in("last")).values()) == [1] * 40
    Path("moved/main").rename("elsewhere")
    with pytest.raises(
        TokpackError, match="The stage 'main' before it.* is missing.* Add its folder to after"
    ):
        tokpack.build("packed_text", "new.jsonl", after="moved/anneal", out="again", **WHOLE)
    tokpack.build(
        "packed_text", "new.jsonl", after=["moved/anneal", "elsewhere"], out="again", **WHOLE
    )
    assert folder_rows("again") == folder_rows("last")
    assert "moved" not in Path("last/provenance.json").read_text()


def test_a_chat_is_known_under_another_template():
    path = write_jsonl(
        "a.jsonl", [{"prompt": f"Say {n}.", "completion": f"{n}"} for n in range(20)]
    )
    options = {"data_files": path, "origins": True, "workers": 1}
    tokpack.build("packed_chat", out="main", tokenizer=SMOL, max_docs=8, **options)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    tokpack.build("packed_chat", out="next", after="main", chat_template=template, **options)
    assert sorted(n for row in folder_rows("next") for n in row["doc_record"]) == list(range(8, 20))


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"token_cache": "cache", "doc_bos": True}]
)
def test_a_manifest_is_as_the_manual_says_and_is_no_data(build, options):
    texts = [[1, 2, 3, 4, 5, 6, 7], [8]]
    build("out", data_files=write_jsonl("a.jsonl", map(words, texts)), seq_len=4, **options)
    kind = [("content", "<u8"), ("ids", "<u8"), ("start", "<i4"), ("size", "<u4")]
    records = np.fromfile("out/_manifest/train-00000.pieces", kind).tolist()
    by_hash = {xxhash.xxh3_64_intdigest(words(ids).encode()): ids for ids in texts}
    for ids, (content, of_ids, start, size) in zip(
        pieces(folder_rows("out")), records, strict=True
    ):
        text = by_hash[content]
        assert of_ids == xxhash.xxh3_64_intdigest(np.array(text, "<i4").tobytes())
        assert ids == [98, *text, EOS][start + 1 :][: size // 8]
        assert size % 8 == 1 + 2 * (start == -options.get("doc_bos", 0)) + 4 * (ids[-1] == EOS)
    Path("out/README.md").unlink()
    assert datasets.load_dataset("parquet", data_dir="out")["train"].to_list() == folder_rows("out")


def flip(path):
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])


def unlist(path):
    provenance = json.loads(Path("main/provenance.json").read_text())
    provenance["files"] = [
        file for file in provenance["files"] if not file["path"].endswith(path.name)
    ]
    Path("main/provenance.json").write_text(json.dumps(provenance))
    path.unlink()


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: path.write_bytes(b"x"), unlist])
def test_a_damaged_or_missing_manifest_fails_verify_and_is_not_followed(build, damage):
    build("main", data_files=write_part(0, [4] * 40), unit_bytes=400)
    damage(Path("main/_manifest/train-00001.pieces"))
    for action in (
        lambda: tokpack.verify("main"),
        lambda: build("next", data_files=write_part(1, [1]), after="main"),
    ):
        with pytest.raises(
            TokpackError, match="_manifest/train-00001.pieces|lacks a manifest of train"
        ):
            action()
    assert not Path("next").exists()


@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_a_unit_whose_staged_manifest_is_damaged_is_built_again(build, damage):
    options = {"data_files": write_part(0, [4] * 40), "unit_bytes": 400}
    clean = build("clean", **options)
    build("out", rank=0, world_size=1, **options)
    damage(min(Path("out").glob(".tokpack/*/*.pieces")))
    assert build("out", **options) == clean == tokpack.verify("out")


def test_a_circle_is_an_error_and_many_paths_to_a_stage_are_not(build, tiny):
    def write(name, *after):
        keys = {"builder": "packed_text", "tokenizer": tiny, "data_files": path, "total_tokens": 4}
        keys["after"] = [f"{a}.yaml" for a in after]
        Path(f"{name}.yaml").write_text(json.dumps(keys))
        if all(a < name for a in after):
            keys["fingerprint"] = resolve(
                open_recipe(f"{name}.yaml", {}), open_recipe
            ).identity.fingerprint
            Path(f"{name}.yaml").write_text(json.dumps(keys))

    path = write_part(0, [0] * 30)
    for number in range(16):
        write(number, *range(number))
    assert tokpack.stats("15.yaml")["train"]["text_tokens"] == 3
    write(0, 2)
    with pytest.raises(
        TokpackError, match="The stages go in a circle: .*0.yaml comes before itself"
    ):
        tokpack.stats("1.yaml")
    build("main", data_files=path, total_tokens=8)
    with pytest.raises(TokpackError, match="main holds an earlier stage"):
        build("main", data_files=path, after="main", overwrite=True)
