"""What is supervised, and what is counted on the way. Words are ids here."""

import json
import shlex
from pathlib import Path

import datasets
import pytest
from click.testing import CliRunner

import tokpack
from tokpack import TokpackError
from tokpack.cli import app

from support import BOS, EOS, GPT2, folder_rows, numbers_tokenizer, write_jsonl

# A turn is "90 <text> 99", or for an answer "91 <reasoning, if it is the last> <text> 99".
TEMPLATE = (
    "{{ first }} {% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "{{ 91 if m.role == 'assistant' else 90 }} {{ m.thinking if loop.last and think is not false }} "
    "{{ m.content }} </s> {% endfor %}"
)


def chat(first=None, second=None):
    roles, fields = ["user", "assistant"] * 2, [None, first, None, second]
    turns = enumerate(zip(roles, fields, strict=True), 1)
    return {"messages": [{"role": r, "content": str(n)} | (more or {}) for n, (r, more) in turns]}


@pytest.fixture
def load(tiny):
    def load(*records, **options):
        source = {"data_files": write_jsonl("chat.jsonl", records)} if records else {}
        defaults = {"tokenizer": tiny, "chat_template": TEMPLATE, "packing": "none"}
        return tokpack.load_dataset("packed_chat", split="train", **source, **defaults | options)

    return load


def labels(rows):
    return [[label for label in row["labels"] if label != -100] for row in rows]


@pytest.mark.parametrize(
    ("supervise", "unmarked", "marked"),
    [
        ("answers", [[2, EOS, 4, EOS]], [[4, EOS]]),
        ("last", [[4, EOS]], [[4, EOS]]),
        ("each", [[2, EOS], [4, EOS]], [[4, EOS]]),
        (
            "all",
            [[1, EOS, 91, 2, EOS, 90, 3, EOS, 91, 4, EOS]],
            [[1, EOS, 91, 90, 3, EOS, 91, 4, EOS]],
        ),
    ],
)
def test_supervise_chooses_the_labels_and_a_mark_holds_under_each(
    load, supervise, unmarked, marked
):
    assert labels(load(chat(), chat({"weight": 0}), supervise=supervise)) == unmarked + marked


def test_each_gives_every_sample_its_context_its_kept_columns_and_a_place_in_the_ledger(load):
    records = [chat({"thinking": "7"}, {"thinking": "8"}) | {"id": 5}, {"messages": None}]
    rows = load(*records, chat() | {"id": 6}, supervise="each", keep_columns="id")
    assert rows[:2]["input_ids"] == [
        [90, 1, EOS, 91, 7, 2, EOS],
        [90, 1, EOS, 91, 2, EOS, 90, 3, EOS, 91, 8, 4, EOS],
    ]
    ledger = tokpack.ledger(rows)
    assert rows[:]["id"] == [5, 5, 6, 6] and (ledger["documents"], ledger["rows"]) == (5, 4)
    assert "reasoning_left_out" not in ledger


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        *((name, 0, 1.0) for name in ("weight", "loss_mask", "loss_scale")),
        *((name, 0.0, 1) for name in ("loss_weight", "step_loss_mask")),
        *((name, False, True) for name in ("train", "training", "trainable", "loss")),
        ("masked", True, False),
    ],
)
def test_a_mark_is_obeyed_and_a_null_one_is_none(load, caplog, name, off, on):
    records = [chat({name: off}), chat({name: on}, {name: off})]
    rows = load(dataset=datasets.Dataset.from_list(records))
    assert labels(rows) == [[4, EOS], [2, EOS]]
    assert tokpack.ledger(rows)["answers_marked_off"] == 2 and not caplog.text


def test_a_mark_stays_on_its_turn_after_a_system_column_or_a_prompt(load):
    messages = chat({"weight": 0})["messages"]
    records = [
        {"messages": messages, "system": "5"},
        {"prompt": messages[:1], "completion": messages[1:]},
    ]
    assert labels(load(*records)) == [[4, EOS]] * 2


def test_records_with_nothing_to_learn_are_skipped_by_reason(load):
    records = [
        chat({"content": None}, {"content": " "}),
        {"prompt": "1", "completion": None},
        {"prompt": "1", "completion": "2", "label": False},
        chat() | {"kto_tag": "False"},
        chat({"weight": 0}, {"weight": 0}),
        {"prompt": "1", "completion": "5", "label": True},
    ]
    rows = load(*records)
    assert labels(rows) == [[5, EOS]]
    skipped = {"empty": 2, "undesirable": 2, "no_supervised_token": 1}
    assert tokpack.ledger(rows)["skipped_by_reason"] == skipped


@pytest.mark.parametrize("blank", [None, "", " ", [], float("nan")])
@pytest.mark.parametrize(
    ("supervise", "expected"),
    [
        ("answers", [[2, EOS]]),
        ("each", [[2, EOS]]),
        ("all", [[1, EOS, 91, 2, EOS, 90, 3, EOS, 91]]),
    ],
)
def test_an_empty_answer_among_others_is_not_supervised(load, supervise, expected, blank):
    rows = load(chat(None, {"content": blank}), supervise=supervise)
    assert labels(rows) == expected and tokpack.ledger(rows)["empty_answers"] == 1


@pytest.mark.parametrize("supervise", ["answers", "each"])
def test_an_answer_that_the_template_empties_is_not_supervised(load, supervise):
    calling = chat({"content": "", "tool_calls": [{"name": "f"}]})
    assert labels(load(calling, supervise=supervise)) == [[4, EOS]]
    thinking = chat({"content": "", "thinking": "7"})
    rows = load(thinking, supervise=supervise, chat_template_kwargs={"think": False})
    assert labels(rows) == [[4, EOS]]


LOSSES = {
    "reasoning_left_out": (chat({"thinking": "7"}), 'supervise="each"'),
    "turns_left_out": (chat(None, {"role": "developer"}), "the role 'developer'"),
    "tool_calls_left_out": (chat({"tool_calls": [{"name": "f"}]}), "calls 'f'"),
    "tool_results_left_out": (chat(None, {"role": "tool"}), "a tool's result"),
    "tool_definitions_left_out": (chat() | {"tools": [{"name": "f"}]}, "defines tools"),
    "documents_left_out": (chat() | {"documents": [{"text": "7"}]}, "has documents"),
    "template_arguments_ignored": (chat() | {"chat_template_kwargs": {"thnik": 1}}, "'thnik'"),
    "training_fields_ignored": (chat() | {"weight": 0.5}, "0.5 in 'weight'"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_what_is_left_out_is_counted_and_warned_about_once(load, caplog, name):
    record, words = LOSSES[name]
    ledger = tokpack.ledger(load(chat(), record, record, unit_bytes=100))
    assert {count: ledger[count] for count in LOSSES if count in ledger} == {name: 2}
    (warning,) = caplog.messages
    assert f"counted 2 {name}" in warning and "line 2" in warning and words in warning
    caplog.clear()
    list(load(chat(), record, record, unit_bytes=100, streaming=True))
    assert caplog.messages[-1] == warning


def test_a_wish_to_train_on_a_question_is_warned_about(load, caplog):
    load(chat({"role": "user", "train": True}))
    assert "marks a turn of the role 'user'" in caplog.text


def test_a_last_answer_that_the_template_leaves_open_is_warned_about(load):
    rows = load(chat(), chat_template=TEMPLATE.replace("</s>", "{{ '</s>' if not loop.last }}"))
    assert labels(rows) == [[2, EOS, 4]] and tokpack.ledger(rows)["answers_without_end"] == 1


def test_a_records_arguments_win_over_the_options_name_by_name(load):
    record = chat(None, {"thinking": "8"})
    own = record | {"chat_template_kwargs": {"think": True, "first": None}}
    rows = load(record, own, chat_template_kwargs={"think": False, "first": 50})
    assert [row["input_ids"][0] for row in rows] == [50, 50]
    assert labels(rows) == [[2, EOS, 4, EOS], [2, EOS, 8, 4, EOS]]


@pytest.mark.parametrize(("frame", "start"), [(None, []), ("<s> $A", [BOS])])
def test_with_no_template_a_sample_is_the_prompt_the_completion_and_eos(load, frame, start):
    records = [{"prompt": "1 2 ", "completion": end} for end in ("3", "3 </s>")]
    options = {"tokenizer": numbers_tokenizer(frame), "chat_template": "none"}
    rows = load(*records, **options)
    assert rows[:]["input_ids"] == [[*start, 1, 2, 3, EOS]] * 2 and labels(rows) == [[3, EOS]] * 2
    assert labels(load(records[0], supervise="all", **options)) == [[*start, 1, 2, 3, EOS][1:]]


def test_a_tokenizer_that_sanitizes_control_tokens_refuses_their_text(load):
    tokenizer = numbers_tokenizer()
    tokenizer.save_pretrained("strict")
    config = Path("strict/tokenizer_config.json")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"sanitize_control_tokens": True})
    )
    with pytest.raises(TokpackError, match="line 2 holds '</s>'.*sanitize_control_tokens"):
        load(chat(), chat({"content": "2 </s>"}), tokenizer="strict")


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (chat({"weight": 0.5}), {}, "line 1 has a turn whose weight is 0.5"),
        (chat({"train_detail": [{"train": False}]}), {}, "train_detail"),
        (chat({"training_detail": [{"train": False}]}), {}, "training_detail"),
        (chat({"content": [{"text": "2", "train": False}]}), {}, "train in a part"),
        (chat(), {"chat_template": "none"}, "more than a prompt and its completion"),
        (chat(), {"chat_template": None, "tokenizer": GPT2}, 'chat_template="none"'),
        (chat(), {"chat_template": "none", "chat_template_kwargs": "a=1"}, "has no effect"),
        (chat(), {"chat_template_kwargs": {"tools": []}}, "no template's own"),
        (chat() | {"chat_template_kwargs": {"messages": []}}, {}, "line 1 .* no template's own"),
        (chat(), {"chat_template": "{{ dict.update(messages[0], a=1) }}"}, "fails on a plain"),
        (chat(), {"chat_template": "{{ namespace(_a=1) }}"}, "may not hold the name '_a'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(load, record, options, message):
    with pytest.raises(TokpackError, match=message):
        load(record, **options)


def run(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


@pytest.mark.parametrize(
    "options",
    [
        {"chat_template": "none", "supervise": "all"},
        {"chat_template": TEMPLATE, "chat_template_kwargs": {"think": False, "first": "50"}},
    ],
)
def test_the_cards_command_gives_the_options_back(tiny, options, monkeypatch):
    write_jsonl("chat.jsonl", [{"q": "1 ", "a": {"role": "assistant", "content": "2"}}])
    options = options | {"prompt_column": "q", "completion_column": "a"}
    tokpack.build("packed_chat", "chat.jsonl", tokenizer=tiny, out="out", **options)
    card = Path("out/README.md").read_text()
    assert ("with no chat template" in card) == (options["chat_template"] == "none")
    command = card[card.index("tokpack build") :].partition("```")[0].replace("\\\n", "")
    moved = {"tiny": tiny, "tokenizer/chat_template.jinja": "out/tokenizer/chat_template.jinja"}
    run(*(moved.get(word, word) for word in shlex.split(command)[1:]))  # It checks the fingerprint.
    assert folder_rows("OUT") == folder_rows("out")
    run("verify", "out", "--against", "chat.jsonl")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("chat_template: none", [2, EOS]),
        ("chat_template: none\nsupervise: all", [1, 2, EOS]),
        ("chat_template: chat.jinja", [7, 2, EOS]),
        ("chat_template: chat.jinja\nchat_template_kwargs: {think: false}", [2, EOS]),
        ("chat_template: chat.jinja\nsupervise: all", [3, 1, EOS, 91, 7, 2, EOS]),
    ],
)
def test_a_recipe_file_takes_the_chat_options(tiny, keys, expected):
    answer = {"role": "assistant", "content": "2"} | ({} if "none" in keys else {"thinking": "7"})
    write_jsonl("in/chat.jsonl", [{"messages": [{"role": "user", "content": "3 1 "}, answer]}])
    Path("in/chat.jinja").write_text(TEMPLATE)
    head = f"builder: packed_chat\ndata_files: chat.jsonl\ntokenizer: {tiny}\n"
    Path("in/chat.yaml").write_text(head + keys)
    run("build", "in/chat.yaml", "--out", "out")
    run("build", "out/recipe.yaml", "--out", "again")
    loaded = tokpack.load_dataset("in/chat.yaml", split="train")
    assert (
        labels(folder_rows("out")) == labels(folder_rows("again")) == labels(loaded) == [expected]
    )


def test_the_flag_of_prompt_format_takes_escapes_and_parts_have_their_own(load, tiny):
    path = write_jsonl("a.jsonl", [{"x": "1", "y": "2", "completion": "3"}])
    flags = ["--tokenizer", tiny, "--chat-template", TEMPLATE, "--prompt-format", r"{y}\n{x}"]
    run("build", "packed_chat", path, *flags, "--out", "out")
    assert folder_rows("out")[0]["input_ids"] == [90, 2, 1, EOS, 91, 3, EOS]
    mix = {"a": {"prompt_format": "{x} {y}"}, "b": {"prompt_format": "{x}", "system_column": "y"}}
    rows = load(data_files=path, mix=mix, shuffle=False)
    assert [row["input_ids"][:-4] for row in rows] == [[90, 1, 2], [90, 2, EOS, 90, 1]]


def test_the_summary_gives_the_supervised_share_and_inspect_says_why(tiny):
    path = write_jsonl("chat.jsonl", [chat({"weight": 0})])
    flags = ["--tokenizer", tiny, "--chat-template", TEMPLATE, "--supervise", "last"]
    assert "share of row_tokens 16.67%" in run("build", "packed_chat", path, *flags, "--out", "out")
    shown = run("inspect", "out")
    assert "since supervise is last" in shown and "1 answer marked in the input" in shown
