"""`decontaminate` against a plain loop of its rule, and what it tells."""

import gzip
import json
import runpy
import unicodedata
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from planning.staged import without_manifests

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.mixing.decontamination.ngram_index import NgramIndex
from tokpack.mixing.decontamination.rule import RULE
from tokpack.mixing.decontamination.words import Words
from tokpack.planning.glued_rule import GLUED_RULE

from pins import pinned_2
from support import GPT2, ROOT, SMOL, auto_tokenizer, folder_rows, prose, write_jsonl

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/check_decontamination.py")))
QUESTION = (
    "Which planet of our own solar system has the longest day, and how many hours does it last?"
)
OTHER = "A train leaves Oslo at noon and travels ninety miles an hour toward a bridge that nobody built."
WORDS = "a Straße naïve ﬁve İş ΟΔΟΣ isn't 3.5 ٤٢ x² e=mc नमस्ते supercalifragilistic supercalixragilistic --".split()  # noqa: SIM905
UNSPACED = [
    "".join(map(chr, range(start, start + 14))) for start in (0x4E00, 0x3042, 0x0E01, 0x1780)
]
DISGUISES = [
    str,
    str.upper,
    lambda text: text.replace(" ", ",\r\n\u00a0"),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text),
    lambda text: "\u200b".join(f"*{word}* " for word in text.split()),
]


def test_every_character_is_composed_from_its_parts():
    whole = [c for c in map(chr, range(0x20000)) if not unicodedata.is_normalized("NFKD", c)]
    text = "я".join(unicodedata.normalize("NFKD", c) + c for c in whole)
    assert "".join(Words.of([text]).spelled()) == "".join(script.words_of(text)) + "|"


@given(
    st.lists(
        st.text(
            st.characters(max_codepoint=0x3100)
            | st.sampled_from("'’´ʼ`,.1٤ıİI\u00ad<e ́̈\u0338ﷺ😀𠀀\0")
        )
    )
)
def test_words_equal_a_plain_loop(texts):
    expected = [w for text in texts for w in [*script.words_of(text), "|"]]
    found = Words.of(texts)
    spelled = found.spelled()
    # Whether a few marks of Han count as Han is no part of the rule.
    assert "".join(spelled) == "".join(expected)
    assert spelled == expected or any("\u3005" <= c <= "\u309f" for c in "".join(expected))
    assert len(set(zip(spelled, found.hashes().tolist(), strict=True))) == len(set(spelled))
    assert len(set(found.hashes().tolist())) == len(set(spelled))


@settings(max_examples=200)
@given(
    st.lists(st.integers(0, 3), min_size=12, max_size=30), st.lists(st.integers(0, 3)), st.data()
)
def test_the_index_equals_a_plain_loop(values, sequence, data):
    run = st.tuples(st.integers(0, len(values) - 9), st.integers(1, 9))
    runs = data.draw(st.lists(run, min_size=1, max_size=6))
    sequence = [*sequence, *values[runs[0][0] :][: runs[0][1]]]
    firsts = {tuple(values[a : a + n]): number for number, (a, n) in list(enumerate(runs))[::-1]}
    expected = [
        (place, number)
        for place in range(len(sequence))
        for held, number in firsts.items()
        if tuple(sequence[place : place + len(held)]) == held
    ]
    index = NgramIndex(np.array(values, np.uint64), *np.array(runs).T)
    assert list(zip(*index.find(np.array(sequence, np.uint64)), strict=True)) == sorted(expected)


def listed(builder, records, **options):
    options = {"decontaminate": "eval.jsonl", "workers": 1, "token_cache": "cache"} | options
    path = records if isinstance(records, str) else write_jsonl("a.jsonl", records)
    train = tokpack.stats(builder, path, **options)["train"]
    assert train["skipped_by_reason"].get("contaminated", 0) == len(train.get("contaminated", []))
    return [place["record"] for place in train.get("contaminated", [])]


@pytest.mark.parametrize("kind", ["text", "chats", "ids", "a built folder"])
@settings(max_examples=12)
@given(st.integers().map(Random), st.sampled_from([13, 13, 9, 5]))
def test_the_documents_that_are_skipped_are_those_of_a_plain_loop(kind, random, ngram):
    def string():
        pool = random.choice([WORDS, WORDS, WORDS[:4], [*WORDS, *UNSPACED], UNSPACED])
        return " ".join(random.choices(pool, k=random.randrange(17)))

    def quotation():
        record = random.choice(records)
        text = random.choice([*record, " ".join(record)])
        text = text[random.choice([0, 0, 9, 30]) :][: random.choice([50, 90, 999, 999])]
        return f"{string()} so {random.choice(DISGUISES)(text)} ."

    records = [[QUESTION], *([string() for _ in range(random.randint(1, 3))] for _ in range(6))]
    write_jsonl("eval.jsonl", [{"z": first, "a": {"more": rest}} for first, *rest in records])
    documents = [[quotation() for _ in range(1 + (kind == "chats"))] for _ in range(25)]
    half = len(QUESTION) // 2
    documents += (
        [[QUESTION[:half], QUESTION[half:]]]
        if kind == "chats"
        else [[QUESTION[:half]], [QUESTION[half:]]]
    )
    texts, options = [texts[0] for texts in documents], {"decontaminate_ngram": ngram}
    if kind == "chats":
        chats = [{"prompt": asked, "completion": answer} for asked, answer in documents]
        found = listed("packed_chat", chats, tokenizer=SMOL, seq_len=2**14, **options)
    elif kind == "a built folder":
        built = {
            "out": "built",
            "overwrite": True,
            "packing": "none",
            "seq_len": 2**12,
            "workers": 1,
        }
        tokpack.build("packed_text", write_jsonl("a.jsonl", texts), **built)
        found = listed("packed_text", "built", **options)
    else:
        found = listed(
            "packed_text",
            auto_tokenizer(GPT2)(texts)["input_ids"] if kind == "ids" else texts,
            **options,
        )
    assert found == script.contaminated(records, documents, ngram)


def test_the_tokenizer_does_not_matter(tiny):
    write_jsonl("eval.jsonl", [QUESTION])
    texts = [*prose(3), QUESTION.upper(), "Unknown words, " * 9]
    for tokenizer in (GPT2, "google-t5/t5-small", tiny):
        assert listed("packed_text", texts, tokenizer=tokenizer) == [3]
    ids = auto_tokenizer("google-t5/t5-small")(texts)["input_ids"]
    assert listed("packed_text", ids, tokenizer="google-t5/t5-small") == [3]


def test_reasoning_and_arguments_count_and_every_sample_of_a_record_is_skipped():
    write_jsonl("eval.jsonl", [QUESTION])
    call = {"type": "function", "function": {"name": "ask", "arguments": {"query": QUESTION}}}
    answers = [{}, {"reasoning_content": QUESTION}, {"tool_calls": [call]}]
    asked, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}
    chats = [{"messages": [asked, answer, asked, answer | more]} for more in answers]
    assert listed("packed_chat", chats, tokenizer=SMOL, supervise="each") == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<p>f(a+b)</p>", "p f a b p"),
        ("isn't isn’t isn´t isnʼt isn`t 'tis 5'2", "isnt isnt isnt isnt isnt tis 5 2"),
        ("1,000.5 ٤,٢ a.b 1, 2.", "10005 ٤٢ a b 1 2"),
        ("hy\u00adphen zero\u200bwidth ❤\ufe0f snake_case", "hyphen zerowidth snake case"),
        ("DİYARBAKIR Diyarbakır", "diyarbakir diyarbakir"),
        ("ሰላም፡ዓለም።", "ሰላም ዓለም"),
    ],
)
def test_what_parts_words_and_what_does_not(text, words):
    assert Words.of([text]).spelled() == [*words.split(), "|"]


def test_all_that_reaches_the_rows_is_searched_and_escapes_hide_nothing():
    code = "def mean(values):\n\ttotal = 0\n\tfor v in values:\n\t\ttotal += v\n\treturn total / n"
    chinese = "广茂铁路是中国一条起自广州市西站的铁路线路名称"
    write_jsonl("eval.jsonl", [code, chinese])
    asked, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}

    def places(text):
        as_json = json.dumps({"file": text})
        for arguments in ({"a": [{"b": text}]}, as_json, {"a": as_json}, {"a": text.splitlines()}):
            yield {
                "messages": [
                    asked,
                    answer | {"tool_calls": [{"name": "f", "arguments": arguments}]},
                ]
            }
        for result in ({"file": text}, as_json, f"Read: {json.dumps(as_json)[:-3]}"):
            yield {"messages": [asked, {"role": "tool", "content": result}, answer]}
        yield {"messages": [asked, answer | {"function_calls": f"write(text={text!r})"}]}
        yield {"messages": [asked, answer], "documents": [{"text": text}]}
        yield {"messages": [asked, answer], "tools": [{"name": "f", "description": text}]}
        yield {"messages": [asked, answer], "chat_template_kwargs": {"persona": text}}

    chats = [*places(code), *places(chinese), *places("Nothing\nof\tnote.")]
    assert listed("packed_chat", chats, tokenizer=SMOL) == list(range(22))
    first, second = code.split("\tfor")
    parts = asked | {"content": [{"type": "text", "text": text} for text in ("A", code, "B")]}
    assert listed("packed_chat", [{"messages": [parts, answer]}], tokenizer=SMOL) == [0]
    halves = [{"prompt": first, "completion": f"for{second}"}]
    assert listed("packed_chat", halves, tokenizer=GPT2, chat_template="none") == [0]
    assert listed("packed_text", [json.dumps(text) for text in (code, "No.", chinese)]) == [0, 2]


def test_planted_questions_are_removed_from_train_and_nothing_else_is(caplog):
    write_jsonl("eval.jsonl", [{"q": OTHER, "a": "B"}, {"q": "0 " * 40}, {"q": QUESTION}])
    clean = [*prose(50), "0 " * 60, " ".join(QUESTION.split()[:12])]
    planted = [f"Quiz time! {text}, they asked." for text in (OTHER, QUESTION, OTHER)]
    own = {"train": write_jsonl("b.jsonl", [planted[2], *clean[9:]]), "test": "a.jsonl"}
    mix = {"a": write_jsonl("a.jsonl", [*clean[:9], *planted[:2]]), "b": {"data_files": own}}
    options = {"mix": mix, "decontaminate": "eval.jsonl", "packing": "none", "short_rows": "keep"}
    provenance = tokpack.build("packed_text", out="out", doc_eos=False, **options)
    texts = [auto_tokenizer(GPT2).decode(row["input_ids"]) for row in folder_rows("out")]
    assert sorted(texts) == sorted(clean) and len(folder_rows("out", "test")) == 11
    ledger = provenance["splits"]["train"]["ledger"]
    assert (ledger["short_evaluation_strings"], ledger["unchecked_evaluation_records"]) == (1, 1)
    assert ledger["most_matched"] == [
        {"source": "eval.jsonl", "record": 0, "documents": 2},
        {"source": "eval.jsonl", "record": 2, "documents": 1},
    ]
    assert (
        "The train split: decontamination skipped 18.2% of the part 'a', so check that these shared "
        "words are no boilerplate: 'a train leaves oslo at noon and travels ninety miles an hour toward' (1)"
    ) in caplog.text and "% of the part 'b'" not in caplog.text
    assert "oslo" not in (json.dumps(provenance) + Path("out/README.md").read_text()).lower()
    assert "13 consecutive words" in Path("out/README.md").read_text()
    words = ["stats", "out/recipe.yaml", "--json"]
    assert json.loads(CliRunner().invoke(app, words).stdout)["train"]["contaminated"] == [
        {
            "part": part,
            "source": f"{part}.jsonl",
            "record": record,
            "matched": {"source": "eval.jsonl", "record": matched},
        }
        for part, record, matched in [("a", 9, 0), ("a", 10, 2), ("b", 0, 0)]
    ]


def test_stats_lists_a_thousand_documents_at_most():
    options = {"decontaminate": write_jsonl("eval.jsonl", [QUESTION])}
    train = tokpack.stats("packed_text", write_jsonl("a.jsonl", [QUESTION] * 1001), **options)[
        "train"
    ]
    assert (len(train["contaminated"]), train["skipped_documents"]) == (1000, 1001)


def test_matches_are_used_again_for_the_same_runs_only(monkeypatch):
    write_jsonl("eval.jsonl", [QUESTION])
    path = write_jsonl("a.jsonl", [*prose(3), " ".join(QUESTION.split()[:10]), OTHER])
    assert [listed("packed_text", path, decontaminate_ngram=n) for n in (13, 9)] == [[], [3]]
    with monkeypatch.context() as patch:
        patch.delattr(NgramIndex, "find")
        again = {"decontaminate_ngram": 9, "seed": 2, "total_tokens": 9, "seq_len": 8}
        assert listed("packed_text", path, **again) == [3]
    write_jsonl("eval.jsonl", [OTHER])
    assert listed("packed_text", path) == [4]


def test_a_match_far_into_an_entry_of_several_files_is_that_of_its_document():
    write_jsonl("eval.jsonl", [QUESTION])
    Path("in").mkdir()
    for name in "abc":
        write_jsonl(
            f"in/{name}.jsonl",
            [None, *["All work, no play. " * 900] * 50, QUESTION * (name != "a"), "End."],
        )
    assert listed("packed_text", "in") == [51, 51]


def test_validation_is_not_decontaminated():
    path = write_jsonl("a.jsonl", [f"{QUESTION} {n}" for n in range(20)])
    options = {"decontaminate": write_jsonl("eval.jsonl", [QUESTION]), "validation_fraction": 0.5}
    train, validation = tokpack.stats("packed_text", path, **options).values()
    assert train["skipped_documents"] == train["documents"] == 20 - validation["documents"]
    assert validation["documents"] > 3 and validation["skipped_documents"] == 0


def test_ranks_match_their_shares_first(tiny):
    write_jsonl("eval.jsonl", [QUESTION])
    mix = json.dumps({name: write_jsonl(f"{name}.jsonl", ["1 2", QUESTION]) for name in "ab"})
    flags = ["packed_text", "--mix", mix, "--tokenizer", tiny, "--token-cache", "cache"]
    ranks = [
        ["--decontaminate", "eval.jsonl", "--world-size", "2", "--rank", rank] for rank in "01"
    ]
    assert CliRunner().invoke(app, ["tokenize", *flags]).exit_code == 0
    assert "tokpack tokenize" in str(
        CliRunner().invoke(app, ["build", *flags, *ranks[0], "--out", "o"]).exception
    )
    for command in (["tokenize"], ["build", "--out", "o"]):
        for rank in ranks:
            assert CliRunner().invoke(app, [command[0], *flags, *rank, *command[1:]]).exit_code == 0
    assert CliRunner().invoke(app, ["build", *flags, *ranks[0][:2], "--out", "o"]).exit_code == 0
    assert tokpack.ledger("o")["train"]["skipped_by_reason"] == {"contaminated": 2}


def test_a_folder_of_the_old_rule_says_that_the_rule_was_corrected():
    pinned_2.copy_pins()
    folder, file = "release-2/decontaminated", "release-2/decontaminated/recipe.yaml"
    for call in (
        lambda: tokpack.build(file, out="again"),
        lambda: tokpack.build(file, out=folder, fingerprint=None),
        lambda: tokpack.verify(folder, against=file),
    ):
        with pytest.raises(TokpackError, match="went by tokens then. That rule was corrected"):
            call()
    assert (
        tokpack.verify(folder)["fingerprint"]
        != tokpack.build(file, out="again", fingerprint=None)["fingerprint"]
    )
    tokpack.verify("again", against="again/recipe.yaml", sample=None)


def test_a_stage_follows_a_folder_that_was_decontaminated_by_the_glued_rule(monkeypatch):
    write_jsonl("eval.jsonl", [QUESTION])
    path = write_jsonl("a.jsonl", [QUESTION.replace(" ", "/"), QUESTION, OTHER])
    options = {"decontaminate": "eval.jsonl", "short_rows": "keep"}
    with monkeypatch.context() as patch:
        for name, value in vars(GLUED_RULE).items():
            patch.setitem(vars(RULE), name, value)
        tokpack.build("packed_text", path, out="old", workers=1, **options)
    without_manifests("old")
    assert tokpack.ledger("old")["train"]["skipped_by_reason"] == {"contaminated": 1}
    with pytest.raises(TokpackError, match="missed quotations in markup and JSON then"):
        tokpack.build("old/recipe.yaml", out="again")
    tokpack.build("packed_text", path, out="next", after="old", decontaminate=[], short_rows="keep")
    (row,) = folder_rows("next")
    assert auto_tokenizer(GPT2).decode(row["input_ids"][:-1]) == QUESTION


@pytest.mark.parametrize("is_blind", [False, True])
def test_the_check_on_benchmarks_counts_what_tokpack_misses(monkeypatch, capsys, is_blind):
    records = [{"task_id": "0", "prompt": text} for text in (QUESTION, "Too short.")]
    Path("code.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    monkeypatch.setitem(script.main.__globals__, "python_library", dict)  # It takes seconds.
    if is_blind:
        monkeypatch.setattr(NgramIndex, "find", lambda *_: np.empty((2, 0), np.int64))
    assert script.main(["--humaneval", "code.jsonl.gz", "--tokenizers", GPT2]) == is_blind
    assert capsys.readouterr().out.endswith(
        "2 | 0 | 0 | 1 |\n" if is_blind else "2 | 1 | 0 | 0 |\n"
    )


def test_the_warning_quotes_a_script_without_spaces_as_it_is_written(caplog):
    text = "广茂铁路 K9 号是中国一条起自广州市西站的线"
    tokpack.stats(
        "packed_text", write_jsonl("a.jsonl", [text]), decontaminate=write_jsonl("e.jsonl", [text])
    )
    assert "'广茂铁路 k9 号是中国一条起自广州市西站的'" in caplog.text
