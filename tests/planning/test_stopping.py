"""`after_state`: a run branches at any step, with no token repeated and none lost."""

import json
import math
import os
import pickle
import re
import shlex
from collections import Counter
from itertools import count, islice
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import pieces, write_part
from planning.staged import TEMPLATE, documents_in, stop_after

import tokpack
from tokpack import TokpackError

from support import (
    BOS,
    EOS,
    call_cli,
    flat,
    folder_files,
    folder_rows,
    numbers_tokenizer,
    words,
    write_jsonl,
)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A tokenizer with enough ids for each token of a corpus to have its own."""
    numbers_tokenizer(size=9000).save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    return str(folder)


class Corpus:
    """Texts and chats. A token is a file, a record and a position there, which the rows' origins give."""

    def __init__(self, random, has_bos):
        ids, self.documents = count(100), {}
        lengths = {"books": (8, 60, 200), "pages": (50, 1, 14), "notes": (30, 3, 40)}
        for name, (number, least, most) in lengths.items():
            texts = [list(islice(ids, random.randint(least, most))) for _ in range(number)]
            write_jsonl(f"{name}.jsonl", map(words, texts))
            self.documents[f"{name}.jsonl"] = [[BOS] * has_bos + text + [EOS] for text in texts]
        turns = [[list(islice(ids, random.randint(1, 5))) for _ in "qa"] for _ in range(20)]
        write_jsonl("chats.jsonl", [{"prompt": words(q), "completion": words(a)} for q, a in turns])
        self.documents["chats.jsonl"] = [[4, *q, EOS, 9, *a, EOS] for q, a in turns]

    def tokens(self, *files):
        return {
            (f, n, at)
            for f in files
            for n, ids in enumerate(self.documents[f])
            for at in range(len(ids))
        }

    def count(self, rows):
        found = Counter()
        for row in rows:
            origins = zip(row["doc_source"], row["doc_record"], row["doc_start"], strict=True)
            for ids, (file, record, start) in zip(pieces([row]), origins, strict=True):
                assert ids == self.documents[file][record][start : start + len(ids)]
                found.update((file, int(record), int(start) + at) for at in range(len(ids)))
        return found


def random_stage(random):
    names = random.sample(["books", "pages", "notes", "chats"], random.randint(1, 4))
    mix = {name: {"data_files": f"{name}.jsonl", "share": random.randint(1, 4)} for name in names}
    if "chats" in mix:
        mix["chats"] |= {"builder": "packed_chat", "chat_template": TEMPLATE}
    if "notes" in mix and random.random() < 0.4:
        mix["long"] = {"data_files": "notes.jsonl", "min_tokens": 25, "share": 1}
    packing = random.choice(["concat", "concat", "best_fit", "none"])
    if packing == "concat":
        rest = {"short_rows": random.choice(["pad", "keep", "drop"])}
    else:
        rest = {"overflow": random.choice(["split", "split", "truncate"])}
    sizes = {"seq_len": random.choice([7, 16, 33]), "unit_bytes": random.choice([600, 4000])}
    order = {"seed": random.randrange(3), "shuffle": random.random() < 0.7}
    return (
        {"mix": mix, "packing": packing, "max_repeats": random.choice([1, 1, 1.5, 2, 3])}
        | rest
        | sizes
        | order
    )


@settings(max_examples=int(os.environ.get("TOKPACK_TEST_RUNS", 25)))
@given(st.integers().map(Random))
def test_random_branches_follow_a_plain_count_of_each_token(wide, tmp_path_factory, random):
    os.chdir(tmp_path_factory.mktemp("run"))
    corpus = Corpus(random, has_bos := random.random() < 0.5)
    shared = {"origins": True, "workers": 1, "validation_fraction": 0.15}
    seen, held_out, after = Counter(), set(), {"tokenizer": wide, "doc_bos": has_bos}
    for number in range(random.randint(1, 3)):
        options = random_stage(random) | shared | after
        try:
            splits = tokpack.build("packed_text", out=f"stage{number}", **options)["splits"]
        except TokpackError as error:
            assert re.search(
                "left after the earlier stages|no tokens for train|no rows", str(error)
            )
            continue
        train = corpus.count(folder_rows(stage := f"stage{number}"))
        validation = corpus.count(folder_rows(stage, "validation"))
        if "after" in after:
            assert all(
                seen[token] + n <= math.ceil(options["max_repeats"]) for token, n in train.items()
            )
            begun = {
                token[:2] for token in +seen if token[0] == "chats.jsonl"
            }  # Those count whole.
            again = sum(n for token, n in train.items() if seen[token] or token[:2] in begun)
            ledger = splits["train"]["ledger"]
            assert (
                0
                <= ledger["tokens_seen_before"] - again
                <= ledger["dropped_by_reason"].get("short_rows", 0)
            )
        held_out |= {token[:2] for token in validation}
        assert not any(token[:2] in held_out for token in train + seen)
        assert (
            train.total()
            == splits["train"]["ledger"]["row_tokens"] - splits["train"]["ledger"]["pad_tokens"]
        )
        tokpack.verify(stage)
        batch_size, rows = random.randint(1, 3), splits["train"]["ledger"]["rows"]
        steps = random.randint(0, int(rows * random.choice([0.5, 1, 2.5])) // batch_size) * (
            rows >= batch_size
        )
        loader = {
            "batch_size": batch_size,
            "seed": random.choice([None, 0, 5]),
            "drop_last": rows >= batch_size,
        }
        taken, state = stop_after(stage, steps, **loader)
        seen += corpus.count(taken)
        after = {"after": stage, "after_state": state}
    if "after" not in after:
        return
    texts = ["books.jsonl", "pages.jsonl", "notes.jsonl"]
    left = {
        token for token in corpus.tokens(*texts) if not seen[token] and token[:2] not in held_out
    }
    if not left:
        with pytest.raises(TokpackError, match="has 0 of its"):
            tokpack.build("packed_text", texts, out="rest", **after)
        return
    ledger = tokpack.build(
        "packed_text", texts, out="rest", origins=True, seq_len=16, workers=1, **after
    )
    assert corpus.count(folder_rows("rest")) == Counter(left)
    ledger = ledger["splits"]["train"]["ledger"]
    special = sum(corpus.documents[file][record][at] in (BOS, EOS) for file, record, at in left)
    assert (ledger["text_tokens"], ledger["special_tokens"]) == (len(left) - special, special)


@pytest.fixture
def stopped(tiny):
    """A stage of long and short texts with copies among them, and the rows of 30% of it."""
    texts = [words(range(n % 7, 10 + n % 7 + n % 3 * 35)) for n in range(60)]
    options = {"tokenizer": tiny, "seq_len": 16, "unit_bytes": 3000, "workers": 1}
    provenance = tokpack.build("packed_text", write_jsonl("a.jsonl", texts), out="main", **options)
    return stop_after("main", provenance["splits"]["train"]["ledger"]["rows"] * 3 // 20)


def tokens_of(rows):
    return Counter(flat(pieces(rows)))


@pytest.mark.parametrize(
    "options", [{}, {"packing": "best_fit", "shuffle": True}, {"doc_bos": True}]
)
def test_what_is_left_is_exactly_the_rest_though_texts_have_copies(stopped, options):
    taken, state = stopped
    tokpack.build("packed_text", "a.jsonl", out="rest", after="main", after_state=state, **options)
    rest = tokens_of(folder_rows("rest"))
    assert bool(rest.pop(BOS, 0)) == ("doc_bos" in options)
    assert rest + tokens_of(taken) == tokens_of(folder_rows("main"))


def test_stretches_go_into_a_file_of_tokens_and_are_followed_from_there(stopped):
    taken, state = stopped
    options = {"after": "main", "after_state": state, "format": "megatron", "total_tokens": 900}
    ledger = tokpack.build("packed_text", "a.jsonl", out="flat", **options)["splits"]["train"][
        "ledger"
    ]
    assert ledger["stretches"] > ledger["partly_seen_documents"] > 0 and tokpack.verify("flat")
    tokpack.build("packed_text", "a.jsonl", out="rest", after="flat")
    parts = ledger["row_tokens"], tokens_of(taken).total(), tokens_of(folder_rows("rest")).total()
    assert sum(parts) == tokens_of(folder_rows("main")).total()


def test_the_state_is_in_the_fingerprint_the_recipe_file_the_card_and_the_table(stopped):
    taken, state = stopped
    Path("checkpoint").mkdir()
    Path("checkpoint/data.json").write_text(json.dumps(state))
    Path("anneal.yaml").write_text("builder: packed_text\nmix: {a: a.jsonl}\n")
    shown = call_cli(
        *shlex.split(
            "build anneal.yaml --after main --after-state checkpoint/data.json --out anneal"
        )
    )
    note = f"stopped after {len(taken)} of its {len(folder_rows('main'))} rows."
    assert (
        note in shown
        and note in Path("anneal/README.md").read_text()
        and note in call_cli("inspect", "anneal")
    )
    Path("checkpoint/data.json").unlink()
    tokpack.build("anneal/recipe.yaml", out="again")
    assert folder_files("again") == folder_files("anneal")
    assert tokpack.verify("anneal", against="anneal/recipe.yaml", sample=None)
    for streaming in (False, True):
        rows = tokpack.load_dataset(
            "anneal.yaml", after="main", after_state=state, streaming=streaming
        )
        assert list(pickle.loads(pickle.dumps(rows["train"]))) == folder_rows("anneal")
    with pytest.raises(TokpackError, match="holds another recipe: it differs in after_state"):
        tokpack.build(
            "anneal.yaml", out="anneal", after="main", after_state=stop_after("main", 1)[1]
        )


def test_ranks_build_a_branch(stopped):
    options = {
        "after": "main",
        "after_state": stopped[1],
        "unit_bytes": 900,
        "token_cache": "cache",
    }
    tokpack.build("packed_text", "a.jsonl", out="local", **options)
    for share in ({"rank": 0, "world_size": 2}, {"rank": 1, "world_size": 2}, {}):
        tokpack.build("packed_text", "a.jsonl", out="out", workers=1, **options, **share)
    assert folder_files("out") == folder_files("local")


def test_a_state_that_is_not_of_a_stage_in_after_is_refused(stopped, build):
    state = stopped[1]
    build("other", data_files=write_part(0, [4] * 30), validation_docs=5)
    build("branch", data_files="a.jsonl", after="main", after_state=state, total_tokens=99)
    Path("broken.json").write_text("{")
    for after, wrong, message in [
        ("other", state, "saved on other rows than the train split of other"),
        ("branch", state, "saved on other rows than the train split of branch"),
        ("other", stop_after("other", 1, split="validation")[1], "saved on other rows"),
        ("main", {"epoch": 0}, "not a Loader's state"),
        ("main", state | {"rows_consumed": -1}, "rows_consumed in after_state must be at least 0"),
        ("main", "broken.json", "Cannot read broken.json"),
        ("main", "missing.json", "Cannot read missing.json"),
        (None, state, "Name its folder with after"),
        (["main", "branch"], stop_after("main", 1)[1], "cannot have left main both after"),
    ]:
        with pytest.raises(TokpackError, match=message):
            build("next", data_files="a.jsonl", after=after, after_state=wrong)
    assert not Path("next").exists()


def test_rows_that_a_loop_left_out_are_not_seen(build):
    build("main", data_files=write_part(0, [4] * 11))
    taken, state = stop_after("main", 3, batch_size=4)
    build(
        "rest",
        data_files="part0.jsonl",
        after="main",
        after_state=state,
        max_repeats=2,
        total_tokens=80,
    )
    counts = documents_in("rest") + Counter(tuple(ids[:-1]) for ids in pieces(taken))
    assert list(counts.values()) == [2] * 11
    resumed = tokpack.Loader("main", batch_size=4)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state


@pytest.mark.parametrize("options", [{"packing": "concat"}, {"supervise": "each"}])
def test_a_chat_comes_back_whole_or_not_at_all_and_the_ledger_counts_what_that_leaves(
    wide, options
):
    ids = count(100)
    turns = [[words(islice(ids, 3)) for _ in range(4)] for _ in range(30)]
    roles = ["user", "assistant"] * 2
    chats = [
        {"messages": [{"role": r, "content": c} for r, c in zip(roles, own, strict=True)]}
        for own in turns
    ]
    part = {
        "builder": "packed_chat",
        "chat_template": TEMPLATE,
        "data_files": write_jsonl("a.jsonl", chats),
    }
    mix = {"chats": part | {"supervise": options.get("supervise", "answers")}}
    shared = {"mix": mix, "seq_len": 27, "origins": True, "packing": options.get("packing", "none")}
    tokpack.build("packed_text", out="main", tokenizer=wide, **shared)
    taken, state = stop_after("main", 4)
    ledger = tokpack.build("packed_text", out="rest", after="main", after_state=state, **shared)
    touched = {int(record) for row in taken for record in row["doc_record"]}
    assert {record for row in folder_rows("rest") for record in row["doc_record"]} == set(
        range(30)
    ) - touched
    whole, rest = (tokens_of(folder_rows(name)).total() for name in ("main", "rest"))
    assert (
        ledger["splits"]["train"]["ledger"]["unseen_tokens_left_out"]
        == whole - rest - tokens_of(taken).total()
        > 0
    )


def test_of_chats_that_differ_only_in_their_tools_the_trained_one_never_comes_again(tiny):
    template = "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + TEMPLATE
    chats = [{"prompt": "1", "completion": "2", "tools": [{"name": name}]} for name in ("7", "8")]
    options = {"tokenizer": tiny, "chat_template": template, "packing": "none", "workers": 1}
    tokpack.build("packed_chat", write_jsonl("a.jsonl", chats[1:]), out="main", **options)
    path = write_jsonl("b.jsonl", [*chats, {"prompt": "3", "completion": "4"}])
    tokpack.build("packed_chat", path, out="next", after="main", **options)
    assert not documents_in("main") & documents_in("next")


@pytest.mark.parametrize("overflow", ["drop", "truncate"])
def test_the_unseen_end_of_a_text_that_overflow_removes_is_counted(build, overflow):
    path = write_jsonl("a.jsonl", [words(range(10, 49)), words(range(50, 53))])
    build("main", data_files=path, packing="concat", seq_len=8)
    _, state = stop_after("main", 1, batch_size=1, seed=None)
    options = {"after_state": state, "packing": "best_fit", "seq_len": 16, "overflow": overflow}
    ledger = build("next", data_files=path, after="main", **options)["splits"]["train"]["ledger"]
    assert ledger["unseen_tokens_left_out"] == {"drop": 32, "truncate": 24}[overflow]
    assert 8 + ledger["row_tokens"] + ledger["unseen_tokens_left_out"] == 44


def test_a_lightning_checkpoint_is_the_state_of_its_step(tiny):
    lightning, torch = pytest.importorskip("lightning"), pytest.importorskip("torch")
    texts, seen = [f"{number} 1" for number in range(20)], []
    options = {"tokenizer": tiny, "seq_len": 3, "data_files": write_jsonl("a.jsonl", texts)}
    tokpack.build("packed_text", out="main", **options)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.extend(batch["input_ids"][:, 0].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=3)
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_steps=5, callbacks=[saver], **quiet)
    trainer.fit(Module(), tokpack.Loader("main", batch_size=2))

    options |= {"after": "main", "out": "branch"}
    with pytest.raises(tokpack.TokpackError, match=r"give torch\.load\(path\)"):
        tokpack.build("packed_text", after_state="step=3.ckpt", **options)
    tokpack.build("packed_text", after_state=torch.load("step=3.ckpt"), **options)
    unseen = [row["input_ids"][0] for row in folder_rows("branch")]
    assert len(seen) == 10 and sorted(seen[:6] + unseen) == list(range(20))
