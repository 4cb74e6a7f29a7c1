import json
from collections import Counter

import datasets
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import tokpack
from tokpack import VocabMap, select_vocab
from tokpack.chat.encoding import ChatEncoding
from tokpack.cli import app

from support import SMOL, auto_tokenizer, flat, folder_rows, numbers_tokenizer, words, write_jsonl

TEMPLATE = (
    "{% for m in messages %}{{ '<s> 91 ' if m.role == 'assistant' else '<s> 90 ' }}"
    "{{ m.content }} </s>{% endfor %}{% if add_generation_prompt %}<s> 91 {% endif %}"
)
turns = st.lists(st.integers(1, 12), min_size=1, max_size=5)


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


@settings(max_examples=40)
@given(st.lists(st.lists(st.tuples(turns, turns), min_size=1, max_size=3), min_size=1, max_size=6))
def test_an_answer_can_copy_what_stands_before_it_and_nothing_later(tiny, chats):
    needs, answers = Counter(), []
    for exchanges in chats:
        before, lacking = set(), set()
        for prompt, answer in exchanges:
            before |= set(prompt)
            lacking |= set(answer) - before
            answers.append(([*answer, 99], set(before)))
            before |= set(answer)
        needs.update(lacking)
    file = write_jsonl("in.jsonl", [{"messages": chat(*map(words, flat(c)))} for c in chats])
    options = {"method": "vocab_tailor", "tokenizer": tiny, "chat_template": TEMPLATE}
    assert select_vocab(file, miss_rate=0, **options).ids.tolist() == [*sorted(needs), 97, 98, 99]
    vocab = select_vocab(file, size=4, **options)
    assert not needs or vocab.ids[0] == min(needs, key=lambda i: (-needs[i], i))
    hits = [i in vocab.ids or i in before for answer, before in answers for i in answer]
    assert vocab.coverage["tokens"] == np.mean(hits)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "object"])
@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"messages": chat("5 5 5 6", "7 7 6")}, {}),
        (
            {
                "conversations": [
                    {"from": "human", "value": "5 5 5 6"},
                    {"from": "gpt", "value": "7 7 6"},
                ]
            },
            {},
        ),
        ({"prompt": "5 5 5 6", "completion": "7 7 6"}, {}),
        ({"prompt": "5 5 5 6", "completion": "7 7 6"}, {"on_bad_record": "skip", "max_docs": 1}),
        ({"turns": chat("5 5 5 6", "7 7 6"), "text": "8"}, {"messages_column": "turns"}),
    ],
)
def test_prompts_are_the_input_and_answers_the_output_in_every_shape(record, options, kind):
    source = datasets.Dataset.from_list([record])
    if kind != "object":
        (source.to_json if kind == "jsonl" else source.to_parquet)(f"in.{kind}")
        source = f"in.{kind}"
    # The template lies with the tokenizer, so that no option tells that these are chats.
    own = numbers_tokenizer()
    own.chat_template = TEMPLATE
    for method, best in {"frequency": 7, "input_aware": 6, "vocab_tailor": 7}.items():
        vocab = select_vocab(source, size=4, tokenizer=own, method=method, **options)
        assert (vocab.ids[0], vocab.coverage["counted"]["tokens"]) == (best, 4)


def test_a_text_column_is_counted_even_beside_chats_or_after_them(tiny):
    record = {"messages": chat("5", "7")}
    both = write_jsonl("both.jsonl", [record | {"text": "8"}])
    assert select_vocab(both, size=4, tokenizer=tiny).ids[0] == 8
    files = [write_jsonl("a.jsonl", [record]), write_jsonl("b.jsonl", ["8"])]
    assert (
        select_vocab(files, size=4, tokenizer=tiny, on_bad_record="skip", unit_bytes=1).ids[0] == 8
    )


def test_the_counted_tokens_are_the_labels_of_packed_chat_and_with_lossless_all(caplog):
    chats = [
        chat(f"Name {i} planets.", "Mercury and Venus.", "Thanks", "Gladly.") for i in range(9)
    ]
    file = write_jsonl("in.jsonl", [{"messages": m} for m in [*chats, chat("No answer")]])
    tokpack.build("packed_chat", file, tokenizer=SMOL, packing="none", out="rows")
    labels = [i for row in folder_rows("rows") for i in row["labels"] if i != -100]
    caplog.clear()
    vocab = select_vocab(file, size=32, tokenizer=SMOL, workers=2, unit_bytes=500)
    assert vocab.coverage["counted"]["tokens"] == len(labels) and set(labels) <= set(vocab.ids)
    assert "skipped 1 of 10 documents: no_supervised_token" in caplog.text
    everything = flat(auto_tokenizer(SMOL).apply_chat_template(chats)["input_ids"])
    vocab = select_vocab(file, size=512, tokenizer=SMOL, lossless=True)
    assert vocab.coverage["counted"]["tokens"] == len(everything)
    assert set(everything) <= set(vocab.ids)


def test_the_command_has_every_chat_flag_and_prints_only_json_when_asked(tiny):
    shown = CliRunner().invoke(app, ["vocab", "--help"]).stdout
    assert all(o.flag in shown for o in ChatEncoding.declared().values() if o.cli != "none")
    file = write_jsonl("in.jsonl", [{"turns": chat("5 6", "7 6")}])
    flags = "--messages-column turns --method vocab_tailor --miss-rate 0 --script Latin --out map --json"
    arguments = ["vocab", file, "--tokenizer", tiny, "--chat-template", TEMPLATE, *flags.split()]
    printed = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    vocab = VocabMap.load("map")
    assert vocab.ids.tolist() == [7, 97, 98, 99]
    assert printed == {
        "size": 4,
        "vocab_size": 100,
        "method": "vocab_tailor",
        "coverage": vocab.coverage,
    }


@pytest.mark.parametrize("packing", ["none", "best_fit"])
def test_a_lossless_map_of_built_chats_is_that_of_the_chats_themselves(packing):
    chats = [{"messages": chat(f"Name {i} planets.", "Mercury and Venus.")} for i in range(9)]
    file = write_jsonl("in.jsonl", chats)
    tokpack.build("packed_chat", file, tokenizer=SMOL, packing=packing, seq_len=128, out="rows")
    raw, built = (select_vocab(s, size=300, tokenizer=SMOL, lossless=True) for s in (file, "rows"))
    assert (built.ids.tolist(), built.coverage) == (raw.ids.tolist(), raw.coverage)
