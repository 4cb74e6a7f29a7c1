"""A part's own `repeats` and lengths, and text beside chats."""

import logging
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner
from mixing.mixed import documents_of, pieces, write_part

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.processors import Positions

from support import SMOL, auto_tokenizer, folder_rows, prose, write_jsonl


def test_repeats_goes_through_a_part_exactly_so_often(tiny):
    a, b, c = (write_part(n, [4] * 40) for n in range(3))
    mix = {"a": {"data_files": a, "repeats": 2.5}, "b": {"data_files": b, "repeats": 0.1}, "c": c}
    counts = Counter(map(tuple, documents_of(tiny, mix=mix)))
    assert Counter((ids[0], n) for ids, n in counts.items()) == {
        (0, 2): 20,
        (0, 3): 20,
        (1, 1): 4,
        (2, 1): 40,
    }
    assert len(documents_of(tiny, data_files=a, repeats=2)) == 80


def test_lengths_differ_by_part_and_tokenize_nothing(tiny, caplog):
    caplog.set_level(logging.INFO, "tokpack")
    path = write_part(0, range(20))  # 4 to 23 tokens, with EOS.
    options = {"tokenizer": tiny, "token_cache": "cache", "dedup": True}
    tokpack.stats("packed_text", path, **options)
    mix = {"short": {"max_tokens": 9}, "long": {"min_tokens": 10}}
    parts = tokpack.stats("packed_text", path, mix=mix, max_tokens=20, **options)["train"]["parts"]
    assert [(part["tokens"], part["skipped_by_reason"]) for part in parts.values()] == [
        (sum(range(4, 10)), {"length": 14}),
        (sum(range(10, 21)), {"length": 9}),
    ]
    assert "Found 540 tokens in the token cache, and tokenized 0" in caplog.text
    assert [len(ids) + 1 for ids in documents_of(tiny, data_files=path, min_tokens=22)] == [22, 23]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            "mix:\n a:\n  share: 1\n  repeats: 2",
            "line 6: repeats says how much is taken, and so does share",
        ),
        ("mix:\n a: {repeats: 2}\n b: {share: 1}", "line 4: .*so does share"),
        ("mix:\n a:\n  repeats: 2\n  max_repeats: 1", "line 5: .*so does max_repeats"),
        ("max_repeats: 3\nmix:\n a: {repeats: 2}", "line 5: .*so does max_repeats"),
        ("total_tokens: 5\nmix:\n a: {repeats: 2}", "line 5: .*so does total_tokens"),
        ("mix:\n a: {repeats: 0}", "line 4: repeats must be above 0"),
        (
            "min_tokens: 9\nmix:\n a:\n  max_tokens: 8",
            "line 6: min_tokens: 9 is above max_tokens: 8",
        ),
        ("max_tokens: 0", "line 3: max_tokens must be at least 1"),
        ("stable_sample: true", "line 3: stable_sample has no effect"),
        (
            "mix:\n a: {share: 1, min_tokens: 99}",
            "line 4: The part 'a' has no tokens .* 1 skipped as length",
        ),
        ("mix:\n a:\n  builder: openwebtext", "line 5: A part's builder is 'openwebtext'"),
        ("mix:\n a:\n  supervise: all", "line 5: .*'supervise'. It needs builder: packed_chat"),
        (
            "mix:\n a:\n  builder: packed_chat",
            "line 5: The tokenizer .* has no default chat template",
        ),
        (
            "format: megatron\nmix:\n a:\n  builder: packed_chat",
            "line 6: The format megatron cannot hold the labels",
        ),
    ],
)
def test_a_contradiction_names_its_line(tiny, options, message):
    Path("r.yaml").write_text(
        f"builder: packed_text\ndata_files: {write_part(0, [1])}\n{options}\n"
    )
    with pytest.raises(TokpackError, match=f"r.yaml, {message}"):
        tokpack.stats("r.yaml", tokenizer=tiny)


TEXTS = [*prose(12), "A long story. " * 40]
CHATS = [{"prompt": f"Count to {n}.", "completion": "and " * n} for n in (*range(1, 13), 90)]


def mixed(builder, **options):
    mix = {
        "text": {"builder": "packed_text", "data_files": write_jsonl("texts.jsonl", TEXTS)},
        "chats": {"builder": "packed_chat", "data_files": write_jsonl("chats.jsonl", CHATS)},
    }
    options = {
        "tokenizer": SMOL,
        "seq_len": 80,
        "workers": 1,
        "out": "out",
        "origins": True,
    } | options
    return tokpack.build(builder, mix=mix, **options)["splits"]["train"]["ledger"]


def labelled_documents():
    """Each on its own, by part and record."""
    tokenizer = auto_tokenizer(SMOL)
    texts = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(TEXTS)["input_ids"]]
    found = {("text", n): (ids, [-100, *ids[1:]]) for n, ids in enumerate(texts)}
    options = {"tokenizer": SMOL, "packing": "none", "seq_len": None, "split": "train"}
    chats = tokpack.load_dataset("packed_chat", data_files="chats.jsonl", **options)
    return found | {("chats", n): (row["input_ids"], row["labels"]) for n, row in enumerate(chats)}


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        ("packed_text", {"packing": "concat"}),
        ("packed_text", {"packing": "best_fit"}),
        ("packed_text", {"packing": "none", "overflow": "truncate"}),
        ("packed_chat", {}),
        ("packed_chat", {"overflow": "truncate", "short_rows": "pad"}),
    ],
)
def test_text_and_chats_keep_their_labels_under_both_builders(builder, options):
    ledger, documents = mixed(builder, **options), labelled_documents()
    is_joined, held, supervised = options.get("packing") == "concat", Counter(), Counter()
    for row in folder_rows("out"):
        labels = pieces([row | {"input_ids": row["labels"]}])
        origins = zip(row["doc_part"], row["doc_record"], row["doc_start"], strict=True)
        for ids, own, (part, record, start) in zip(pieces([row]), labels, origins, strict=True):
            whole_ids, whole_labels = (some[start:][: len(ids)] for some in documents[part, record])
            assert (ids, own) == (
                whole_ids,
                whole_labels if is_joined else [-100, *whole_labels[1:]],
            )
            assert is_joined or part == "text" or start == 0
            held[part, record] += len(ids)
            supervised[part] += len(own) - own.count(-100)
        assert set(row["labels"][sum(row["seq_lengths"]) :]) <= {-100}
    expected = {key: len(ids) for key, (ids, _) in documents.items()}
    if not is_joined:
        is_truncated = options.get("overflow") == "truncate"
        expected["chats", 12] = 80 * (is_truncated and builder == "packed_chat")
        expected |= {("text", 12): 80} if is_truncated and builder == "packed_text" else {}
    assert held == Counter(expected)
    assert {name: part["supervised_tokens"] for name, part in ledger["parts"].items()} == supervised
    assert ledger["parts"]["chats"]["supervised_share"] == round(
        supervised["chats"] / supervised.total(), 6
    )
    assert ledger["supervised_tokens"] == supervised.total()
    tokpack.verify("out", against="out/recipe.yaml", sample=None)
    assert "of the loss" in Path("out/README.md").read_text()
    assert "of the loss" in CliRunner().invoke(app, ["inspect", "out"]).stdout
    assert list(
        tokpack.load_dataset("out/recipe.yaml", streaming=True, split="train")
    ) == folder_rows("out")


@pytest.mark.parametrize("builder", ["packed_text", "packed_chat"])
def test_the_loss_of_mixed_rows_is_that_of_their_documents_one_at_a_time(builder):
    import torch
    import transformers

    mixed(builder, packing="best_fit", seq_len=256, origins=False)
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=49152, initializer_range=1.0, **sizes)
    )

    @torch.no_grad()
    def summed_loss(batch):
        return model(**batch).loss.item() * (batch["labels"][:, 1:] != -100).sum().item()

    packed = sum(summed_loss(tokpack.Collator()([row])) for row in folder_rows("out"))
    alone = sum(
        summed_loss({"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])})
        for ids, labels in labelled_documents().values()
    )
    assert packed == pytest.approx(alone, rel=1e-5)


def test_a_chat_part_of_a_text_mix_takes_a_template_and_a_folder_keeps_its_labels():
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{% endfor %}"
    )
    write_jsonl("chats.jsonl", [{"q": "Hi", "no": "Hello"}])
    Path("r.yaml").write_text(
        f"builder: packed_text\npacking: none\nshuffle: no\nmix:\n a: {write_jsonl('a.jsonl', ['So it is'])}\n"
        " b: {builder: packed_chat, data_files: chats.jsonl, chat_template: t.jinja, prompt_column: q, completion_column: no}"
    )
    tokpack.build("r.yaml", out="out", processors=[Positions()])
    tokpack.build("out/recipe.yaml", out="again")
    options = {"chat_template": "none", "packing": "none", "split": "train"}
    rows = tokpack.load_dataset("packed_chat", data_files="again", **options)
    assert [[i for i in row["labels"] if i >= 0] for row in rows] == [
        [340, 318, 50256],
        [15496, 50256],
    ]


def test_both_kinds_are_deduplicated_and_decontaminated():
    question = "Which planet of our own solar system has the longest day?"
    chats = [CHATS[0], {"prompt": question, "completion": "Venus"}, CHATS[0]]
    own = {
        "builder": "packed_text",
        "data_files": write_jsonl("texts.jsonl", ["So", question, "So"]),
    }
    mix = {"chats": write_jsonl("chats.jsonl", chats), "text": own}
    options = {
        "tokenizer": SMOL,
        "dedup": True,
        "decontaminate": write_jsonl("eval.jsonl", [question]),
    }
    parts = tokpack.stats("packed_chat", mix=mix, **options)["train"]["parts"].values()
    assert [part["skipped_by_reason"] for part in parts] == [
        {"contaminated": 1, "duplicate": 1}
    ] * 2


def test_only_chats_count_toward_too_many_long_samples():
    with pytest.raises(TokpackError, match="5 of the 13 samples of train are longer than a row"):
        mixed("packed_chat", seq_len=46)
    with pytest.raises(TokpackError, match="The part 'text' is text, which has no columns to keep"):
        mixed("packed_chat", packing="none", keep_columns="prompt")


def test_text_alone_gets_labels_under_packed_chat():
    mix = {"a": {"builder": "packed_text", "data_files": write_jsonl("a.jsonl", ["So it is"])}}
    (row,) = tokpack.load_dataset("packed_chat", mix=mix, tokenizer=SMOL, split="train")
    assert row["labels"] == [-100, *row["input_ids"][1:]]


@pytest.mark.parametrize("packing", ["best_fit", "none"])
def test_chats_alone_are_not_cut_under_packed_text(packing):
    mix = {"a": {"builder": "packed_chat", "data_files": write_jsonl("chats.jsonl", CHATS)}}
    options = {"tokenizer": SMOL, "seq_len": 80, "origins": True, "split": "train"}
    rows = tokpack.load_dataset("packed_text", mix=mix, packing=packing, **options)
    assert sorted(record for row in rows for record in row["doc_record"]) == list(range(12))
