"""A later stage under every command, and on ranks."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from mixing.mixed import write_part

import tokpack
from tokpack import TokpackError
from tokpack.cli import app

from support import SMOL, folder_files, folder_rows, write_jsonl


def test_ranks_tokenize_the_earlier_stages_too(build, tiny):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=80)
    options = {
        "data_files": [write_part(1, [4] * 30), "part0.jsonl"],
        "after": "main",
        "unit_bytes": 400,
    }
    build("alone", **options)
    with pytest.raises(TokpackError, match="tokpack tokenize"):
        build("out", rank=0, world_size=2, token_cache="shared", **options)
    for rank in "01":
        flags = [
            "alone/recipe.yaml",
            "--token-cache",
            "shared",
            "--world-size",
            "2",
            "--rank",
            rank,
        ]
        CliRunner().invoke(app, ["tokenize", *flags], catch_exceptions=False)
    for rank in (0, 1, None):
        build(
            "out",
            rank=rank,
            world_size=None if rank is None else 2,
            token_cache="shared",
            **options,
        )
    assert folder_rows("out") == folder_rows("alone")


ANNEAL = """
builder: packed_text
after: main
stable_sample: true
seq_len: 128
packing: best_fit
unit_bytes: 2000
validation_fraction: 0.1
mix:
  web: {data_files: web.jsonl, min_tokens: 12, max_tokens: 40, repeats: 0.3}
  chats: {builder: packed_chat, data_files: chats.jsonl, repeats: 1.5}
"""


@pytest.fixture
def anneal():
    """The provenance of a stage that has all the options of stages at once."""
    write_jsonl("web.jsonl", [f"Page {n}." + " So it is." * (n % 12) for n in range(150)])
    write_jsonl("chats.jsonl", [{"prompt": f"Say {n}.", "completion": f"{n}"} for n in range(30)])
    options = {"tokenizer": SMOL, "workers": 1, "validation_fraction": 0.2}
    tokpack.build("packed_text", "web.jsonl", total_tokens=1000, out="main", **options)
    Path("anneal.yaml").write_text(f"{ANNEAL}tokenizer: {SMOL}\n")
    return tokpack.build("anneal.yaml", out="anneal", workers=1)


def test_an_anneal_with_chats_is_foreseen_shown_verified_streamed_and_rebuilt(anneal):
    ledgers, foreseen = tokpack.ledger("anneal"), tokpack.stats("anneal.yaml")
    web, chats = ledgers["train"]["parts"].values()
    assert set(web["skipped_by_reason"]) == {"length", "held_out_earlier", "not_sampled"}
    assert web["available_tokens_seen_before"] > web["tokens_seen_before"] == 0
    assert round(chats["repeats"], 1) == 1.5 and chats["supervised_share"] < chats["share"]
    for split, ledger in ledgers.items():
        del foreseen[split]["length_percentiles"]
        assert foreseen[split] == ledger
        streamed = tokpack.load_dataset("anneal.yaml", streaming=True, split=split)
        assert list(streamed) == folder_rows("anneal", split)
    printed = [
        CliRunner().invoke(app, words, env={"COLUMNS": "200"}).stdout
        for words in (["stats", "anneal.yaml"], ["inspect", "anneal"])
    ]
    for text in (*printed, Path("anneal/README.md").read_text()):
        assert "seen before" in text and f"{chats['supervised_share']:.2%}" in text
    assert tokpack.verify("anneal", against="anneal/recipe.yaml", sample=None) == anneal
    tokpack.build("anneal/recipe.yaml", out="again", workers=1)
    assert folder_files("again") == folder_files("anneal")


def test_ranks_build_an_anneal_with_chats(anneal):
    for rank in "01":
        flags = ["--token-cache", "shared", "--world-size", "2", "--rank", rank]
        assert CliRunner().invoke(app, ["tokenize", "anneal.yaml", *flags]).exit_code == 0
    for share in ({"rank": 0, "world_size": 2}, {"rank": 1, "world_size": 2}, {}):
        tokpack.build("anneal.yaml", out="out", token_cache="shared", workers=1, **share)
    assert folder_files("out") == folder_files("anneal")


def test_a_chat_build_whose_parts_are_all_text_gets_its_card():
    mix = {"a": {"builder": "packed_text", "data_files": write_jsonl("a.jsonl", ["Some text."])}}
    tokpack.build("packed_chat", mix=mix, tokenizer=SMOL, out="out")
    assert (
        len(folder_rows("out")) == 1 and "Every part is text" in Path("out/README.md").read_text()
    )


@pytest.mark.parametrize("url", ["https://me:secret@127.0.0.1/main", "s3://bucket/main?key=secret"])
def test_no_message_holds_the_credentials_of_a_stages_url(tiny, url):
    Path("a.yaml").write_text(f"builder: packed_text\nafter: {url}\n")
    options = {"data_files": write_jsonl("a.jsonl", ["1"]), "tokenizer": tiny, "out": "out"}
    for builder, after in (("packed_text", {"after": url}), ("a.yaml", {})):
        with pytest.raises(
            TokpackError, match=r"Cannot follow the stage \w+://[\w.]+/main\. "
        ) as error:
            tokpack.build(builder, **options, **after)
        assert "secret" not in str(error.value)
