"""A stage does not forget: its options, its groups, and which documents are the same."""

import json
import os
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest
from mixing.mixed import document, pieces, write_part
from planning.staged import TEMPLATE, WHOLE, documents_in

import tokpack
from tokpack import TokpackError

from support import (
    BOS,
    call_cli,
    flat,
    folder_files,
    folder_rows,
    numbers_tokenizer,
    words,
    write_jsonl,
    write_parquet,
)

QUESTION = "How far has the noon train gone after two whole hours?"


def follow(out, data_files="a.jsonl", after="main", **options):
    return tokpack.build("packed_text", data_files, out=out, after=after, **WHOLE | options)


@pytest.fixture
def main(build):
    texts = [words(document(0, n, 4)) for n in range(20)]
    write_jsonl("a.jsonl", [*texts, *texts, f"1 2 3 {QUESTION}"])
    write_jsonl(
        "eval.jsonl", [{"question": QUESTION, "answer": "It has gone a long way, at that speed."}]
    )
    options = {
        "decontaminate": "eval.jsonl",
        "dedup": True,
        "doc_bos": True,
        "add_tokens": "<mask>",
    }
    return build("main", data_files="a.jsonl", total_tokens=45, **options)


def test_a_stage_inherits_its_tokenizer_bos_dedup_and_decontamination_and_says_so(main):
    shown = call_cli(
        *shlex.split("build packed_text a.jsonl --after main --packing none --out next")
    )
    later = json.loads(Path("next/provenance.json").read_text())
    assert later["tokenizer"] == main["tokenizer"] and later["recipe"]["add_tokens"] == ["<mask>"]
    assert sorted(documents_in("main") + documents_in("next")) == [
        (BOS, *document(0, n, 4)) for n in range(20)
    ]
    assert documents_in("next").total() == 15
    assert "takes --tokenizer, --add-tokens '<mask>', --doc-bos, --dedup, --decontaminate." in shown
    tokpack.build("next/recipe.yaml", out="again")
    assert folder_files("again") == folder_files("next")


def test_its_own_values_win_and_are_handed_on(main):
    call_cli(
        *shlex.split(
            "build packed_text a.jsonl --after main --no-dedup --no-doc-bos --decontaminate none --total-tokens 8 --out next"
        )
    )
    tokpack.build("next/recipe.yaml", out="again")
    assert folder_files("again") == folder_files("next")
    own = follow("own", dedup=False, doc_bos=False, decontaminate=[], total_tokens=8)
    for provenance in (own, follow("last", after="next")):
        assert not any(
            provenance["recipe"].get(name) for name in ("dedup", "doc_bos", "decontaminate")
        )
    assert (1, 2, 3) in {ids[:3] for ids in documents_in("last")}


def test_text_among_chats_inherits_bos(main):
    chats = write_jsonl("chats.jsonl", [{"prompt": "1", "completion": "2"}])
    mix = {"chats": chats, "text": {"builder": "packed_text", "data_files": "a.jsonl"}}
    tokpack.build("packed_chat", mix=mix, chat_template=TEMPLATE, after="main", out="next", **WHOLE)
    assert Counter(ids[0] for ids in documents_in("next")) == {BOS: 15, 4: 1}


def with_bos(folder):
    """For each part's number, whether its documents start with BOS."""
    return {(ids[ids[0] == BOS], ids[0] == BOS) for ids in documents_in(folder)}


def test_parts_that_differ_in_bos_hand_it_on_by_their_names(build):
    a, b = write_part(0, [4] * 20), write_part(1, [4] * 20)
    build("main", mix={"a": {"data_files": a, "doc_bos": True}, "b": b}, total_tokens=60)
    build("next", mix={"b": b, "a": a}, after="main", total_tokens=60)
    assert with_bos("next") == with_bos("main") == {(0, True), (1, False)}
    tokpack.build("next/recipe.yaml", out="again")
    assert folder_files("again") == folder_files("next")
    for input in ({"mix": {"a": a, "c": b}}, {"data_files": a}):
        with pytest.raises(TokpackError, match="parts of next differ in doc_bos.*Set it"):
            build("last", after="next", **input)
    build("last", mix={"a": a, "c": {"data_files": b, "doc_bos": True}}, after="next")
    assert with_bos("last") == {(0, True), (1, True)}
    chats = write_jsonl("chats.jsonl", [{"prompt": "1", "completion": "2"}])
    assert tokpack.build("packed_chat", chats, chat_template=TEMPLATE, after="next", out="chat")


@pytest.mark.parametrize("sets_it", ["main", "chats"])
def test_bos_is_handed_on_through_a_stage_that_has_only_chats(build, sets_it):
    chats = write_jsonl("chats.jsonl", [{"prompt": "1", "completion": "2"}])
    part = {"builder": "packed_chat", "data_files": chats, "chat_template": TEMPLATE}
    bos = {"main": {}, "chats": {}} | {sets_it: {"doc_bos": True}}
    build("main", data_files=write_part(1, [4]), **bos["main"])
    build("chats", mix={"chats": part}, after="main", **bos["chats"])
    build("next", data_files=write_part(0, [4]), after="chats")
    assert with_bos("next") == {(0, True)}


@pytest.mark.parametrize("had_bos", [True, False])
def test_bos_stays_as_it_was_under_a_tokenizer_that_adds_it_otherwise(build, had_bos):
    tokenizers = {True: numbers_tokenizer("<s> $A"), False: numbers_tokenizer()}
    path = write_part(0, [4] * 20)
    build("main", data_files=path, tokenizer=tokenizers[had_bos], total_tokens=30)
    build("next", data_files=path, tokenizer=tokenizers[not had_bos], after="main")
    assert with_bos("next") == with_bos("main") == {(0, had_bos)}


def test_tokens_that_lack_the_inherited_bos_are_counted(main, tiny, caplog):
    tokpack.build(
        "packed_text",
        write_part(1, [4] * 7),
        tokenizer=tiny,
        add_tokens="<mask>",
        format="megatron",
        out="tokens",
    )
    assert follow("next", "tokens")["splits"]["train"]["ledger"]["documents_without_bos"] == 7
    assert "does not start with BOS, and gets none" in caplog.text


def test_a_token_that_a_stage_added_keeps_its_id(main, tiny):
    with pytest.raises(TokpackError, match="added '<mask>' with the id 100, which is '<tool>'"):
        follow("next", tokenizer=tiny, add_tokens="<tool>")
    assert follow("next", add_tokens="<tool>")["tokenizer"]["size"] == 102
    assert follow("other", tokenizer=tiny, add_tokens=["<mask>", "<tool>"])


def test_a_stage_with_no_template_hands_that_on_with_its_tokenizer():
    tokenizer = numbers_tokenizer()
    tokenizer.chat_template = TEMPLATE
    chats = write_jsonl("a.jsonl", [{"prompt": f"{n} ", "completion": "1"} for n in range(10, 30)])
    options = {"tokenizer": tokenizer, "chat_template": "none", "total_tokens": 15} | WHOLE
    tokpack.build("packed_chat", chats, out="main", **options)
    tokpack.build("packed_chat", chats, out="next", after="main", **WHOLE)
    assert sorted(documents_in("main") + documents_in("next")) == [(n, 1) for n in range(10, 30)]


def test_stages_that_disagree_and_a_file_that_is_gone_or_changed_are_errors(main, build):
    build("other", data_files=write_part(1, [4] * 9), add_tokens="<mask>", doc_bos=True, dedup=True)
    with pytest.raises(
        TokpackError, match="differ in decontaminate, so this one cannot inherit it"
    ):
        follow("next", after=["main", "other"])
    text = Path("eval.jsonl").read_text()
    for change in (
        lambda: Path("eval.jsonl").write_text(text.replace("two", "ten")),
        Path("eval.jsonl").unlink,
    ):
        change()
        with pytest.raises(
            TokpackError,
            match=r"against eval.jsonl, which is gone or has changed.*decontaminate=\[\]",
        ):
            follow("next")
    Path("moved.jsonl").write_text(text)
    assert follow("next", after=["main", "other"], decontaminate="moved.jsonl")


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"decontaminate": "same.jsonl"}, None),
        ({"decontaminate": "other.jsonl"}, "is not decontaminated against eval.jsonl"),
        (
            {"decontaminate": "eval.jsonl", "decontaminate_columns": "answer"},
            "has fewer decontaminate_columns",
        ),
        (
            {"decontaminate": "eval.jsonl", "decontaminate_ngram": 20},
            "has a longer decontaminate_ngram",
        ),
    ],
)
def test_less_decontamination_is_told_by_content_and_options(main, tiny, caplog, options, warning):
    shutil.copy("eval.jsonl", "same.jsonl")
    Path("other.jsonl").write_text(Path("eval.jsonl").read_text().replace("two", "ten"))
    follow("next", tokenizer=tiny, **options)
    found = [message for message in caplog.messages if "earlier stage main" in message]
    assert [warning in message for message in found] == [True] * bool(warning)


@pytest.mark.parametrize("names_out", [True, False])
def test_a_recipe_file_stands_for_its_folder_though_its_glob_matches_more(build, tiny, names_out):
    write_part(0, [4] * 60)
    keys = {"builder": "packed_text", "data_files": "part*.jsonl", "tokenizer": tiny} | WHOLE
    keys |= {"total_tokens": 200, "validation_fraction": 0.2} | (
        {"out": "main"} if names_out else {}
    )
    Path("main.yaml").write_text(json.dumps(keys))
    pin = tokpack.build("main.yaml", out="main")["fingerprint"][:16]
    if not names_out:
        with pytest.raises(TokpackError, match=f"add this line to it: fingerprint: {pin}$"):
            build("next", data_files="part*.jsonl", after="main.yaml")
        Path("main.yaml").write_text(json.dumps(keys | {"fingerprint": pin}))
        build("pinned", data_files="part*.jsonl", after="main.yaml")
        build("folder", data_files="part*.jsonl", after="main")
        assert folder_rows("pinned") == folder_rows("folder")
    write_part(1, [4] * 60)
    if not names_out:
        with pytest.raises(TokpackError, match=f"no longer has the fingerprint {pin}"):
            build("next", data_files="part*.jsonl", after="main.yaml")
        return
    build("next", data_files="part*.jsonl", after="main.yaml")
    every = documents_in("main") + documents_in("main", "validation") + documents_in("next")
    assert list(every.values()) == [1] * 120


def write_chunks(name, chunks):
    pairs = [(book, chunk) for book in range(30) for chunk in chunks]
    texts, books = [f"{book} {chunk}" for book, chunk in pairs], [book for book, _ in pairs]
    if name.endswith(".parquet"):
        return write_parquet(name, texts, book=books)
    return write_jsonl(name, [{"text": t, "book": b} for t, b in zip(texts, books, strict=True)])


def books_in(folder, split="train"):
    return {ids[0] for ids in documents_in(folder, split)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validation_fraction": 0.3},
        {"validation_by": "book", "validation_fraction": 0.02},
        {"validation_by": "book", "validation_fraction": 0.6},
    ],
)
def test_groups_keep_their_sides_with_more_chunks_and_any_fraction(build, options):
    build(
        "main",
        data_files=write_chunks("a.jsonl", [0, 1]),
        validation_by="book",
        validation_fraction=0.2,
    )
    held_out, trained = books_in("main", "validation"), books_in("main")
    more = [write_chunks("b.parquet", [2, 3]), write_parquet("plain.parquet", ["50"])]
    build(
        "next", data_files=more[: 1 if "validation_by" in options else 2], after="main", **options
    )
    assert held_out and books_in("next") - {50} == trained
    assert books_in("next", "validation") - {50} == (held_out if options else set())


def test_a_group_that_a_stage_trained_on_without_naming_its_column_is_never_held_out(build):
    first = write_jsonl("first.jsonl", [{"text": f"9{n}", "book": 90 + n} for n in range(6)])
    build("main", data_files=first, validation_by="book", validation_fraction=0.3)
    build("middle", data_files=write_chunks("a.jsonl", [0]), after="main")
    build("plain", data_files="a.jsonl")
    by_book = {"validation_by": "book", "validation_fraction": 0.5}
    build("last", data_files=write_chunks("b.jsonl", [1]), after="middle", **by_book)
    build("both", data_files=write_chunks("c.jsonl", [0, 1]), after="plain", **by_book)
    assert books_in("last") == books_in("both") == set(range(30))


def test_text_is_the_same_document_in_a_megatron_file_with_no_bos(build, tiny):
    path = write_part(0, [4] * 40)
    tokpack.build("packed_text", path, tokenizer=tiny, format="megatron", out="tokens")
    build("main", data_files=path, doc_bos=True, total_tokens=135, validation_fraction=0.2)
    build("next", data_files="tokens/train.idx", after="main")
    before = {ids[1:] for split in ("train", "validation") for ids in documents_in("main", split)}
    assert sorted([*before, *documents_in("next").elements()]) == [
        tuple(document(0, n, 4)) for n in range(40)
    ]


def test_two_parts_of_one_file_repeat_nothing_after_a_stage_and_are_counted_without_one(build):
    path = write_part(0, [4] * 40 + [20] * 14)
    mix = {"long": {"data_files": path, "min_tokens": 20}, "web": path}
    ledger = build("alone", mix=mix)["splits"]["train"]["ledger"]
    assert (
        Counter(documents_in("alone").values())[2]
        == ledger["documents_repeated_across_parts"]
        == 14
    )
    build("main", data_files=path, total_tokens=80)
    ledger = build("next", mix=mix, after="main")["splits"]["train"]["ledger"]
    assert list((documents_in("main") + documents_in("next")).values()) == [1] * 54
    assert ledger["parts"]["web"]["skipped_by_reason"]["in_another_part"] == 14


def test_a_part_that_another_leaves_too_little_says_so(build):
    path = write_part(0, [4] * 4 + [20] * 14)
    long = {"data_files": path, "min_tokens": 20, "share": 30}
    mix = {"long": long, "web": {"data_files": path, "share": 70}}
    build("main", data_files=write_part(1, [4]))
    with pytest.raises(TokpackError, match="'web' has 32 of .* 14 of its documents are left to"):
        build("next", mix=mix, after="main", total_tokens=100)


def test_a_text_mix_with_chats_keeps_them_whole_unless_packing_is_given(tiny):
    chats = write_jsonl(
        "chats.jsonl", [{"prompt": f"{n} 1 1", "completion": "2 2"} for n in range(30)]
    )
    part = {"builder": "packed_chat", "data_files": chats, "chat_template": TEMPLATE}
    options = {
        "mix": {"text": write_part(0, [5] * 30), "chats": part},
        "tokenizer": tiny,
        "seq_len": 16,
    }

    def cut_chats(out, **more):
        tokpack.build("packed_text", out=out, origins=True, **options, **more)
        tokpack.build(f"{out}/recipe.yaml", out=f"{out}2")
        assert folder_files(f"{out}2") == folder_files(out)
        origins = (zip(row["doc_part"], row["doc_start"], strict=True) for row in folder_rows(out))
        return sum(part == "chats" and start > 0 for part, start in flat(origins))

    assert cut_chats("default") == 0 < cut_chats("joined", packing="concat")


def test_a_stage_with_a_reduced_vocabulary_is_followed_though_its_input_was_touched(build, tiny):
    path = write_part(0, [4] * 30)
    tokpack.select_vocab(path, size=50, tokenizer=tiny).save("vocab")
    build("main", data_files=path, total_tokens=80, reduce_vocab="vocab")
    build("unreduced", data_files=path, total_tokens=80)
    os.utime(path, (5, 5))
    build("next", data_files=path, after="main")
    assert list((documents_in("unreduced") + documents_in("next")).values()) == [1] * 30
    assert pieces(folder_rows("main")) != pieces(folder_rows("unreduced"))
