"""Train flags, reasoning and arguments stay with their own turns while records become messages."""

import json

import pytest

import tokpack

from support import EOS, write_jsonl

# Words are ids here. A turn is "90 <text> 99", or for an answer "91 <text> <calls> 99".
TEMPLATE = (
    "{% for m in messages %}{{ 91 if m.role == 'assistant' else 90 }} "
    "{{ m.content | replace('<think>', '80 ') | replace('</think>', ' 81') }} "
    "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments.a }} {% endfor %}"
    "</s> {% endfor %}"
)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


ASK, REPLY, ASK_AGAIN, LAST = (said(r, str(n)) for n, r in enumerate(["user", "assistant"] * 2, 1))
OFF = {"weight": 0}
CALL = json.dumps({"name": "6", "arguments": {"a": 7}})


@pytest.fixture
def labels(tiny):
    def labels(record, **options):
        options |= {"tokenizer": tiny, "chat_template": TEMPLATE, "streaming": True}
        path = write_jsonl("a.jsonl", [record])
        rows = tokpack.load_dataset("packed_chat", data_files=path, split="train", **options)
        return [label for row in rows for label in row["labels"] if label != -100]

    return labels


def test_a_completion_that_repeats_its_prompt_keeps_its_marks(labels):
    assert labels({"prompt": [ASK], "completion": [ASK, REPLY | OFF, ASK_AGAIN, LAST]}) == [4, EOS]


@pytest.mark.parametrize("opening", [[], [said("system", "5")]])
def test_an_answer_in_a_repeated_prompt_is_not_supervised(labels, opening):
    prompt = [ASK, REPLY, ASK_AGAIN]
    assert labels({"prompt": prompt, "completion": [*opening, *prompt, LAST]}) == [4, EOS]


def test_a_mark_stays_on_its_turn_after_a_history(labels):
    record = {"prompt": "3", "completion": LAST | OFF, "history": [["1", "2"]]}
    assert labels(record) == [2, EOS]


def test_a_system_column_alone_is_no_conversation(labels):
    assert labels({"messages": [], "system": "5"}, supervise="all") == []


def test_of_two_marks_that_disagree_the_one_that_masks_wins(labels):
    turns = [ASK, REPLY | {"weight": 1, "train": False}, ASK_AGAIN, LAST]
    assert labels({"messages": turns}) == [4, EOS]


def test_a_call_does_not_take_the_mark_of_the_text_before_it(labels):
    assert labels({"messages": [ASK, REPLY, said("tool_call", CALL) | OFF]}) == [2]
    assert labels({"messages": [ASK, REPLY | OFF, said("tool_call", CALL)]}) == [6, 7, EOS]


def test_a_mark_covers_an_answer_that_shares_its_turn_with_a_result(labels):
    parts = [{"type": "tool_result", "content": "8"}, {"type": "text", "text": "2"}]
    turns = [ASK, said("tool_call", CALL), said("assistant", parts) | OFF]
    assert labels({"messages": turns}) == [6, 7, EOS]


def test_reasoning_before_the_json_of_a_call_is_kept(labels):
    turns = [ASK, said("function_call", f"<think>5</think>{CALL}")]
    assert labels({"messages": turns}) == [80, 5, 81, 6, 7, EOS]


def test_last_does_not_fall_back_on_an_earlier_answer(labels):
    assert labels({"messages": [ASK, REPLY, ASK_AGAIN, LAST | OFF]}, supervise="last") == []


@pytest.mark.parametrize("key", ["arguments", "parameters", "input", "args"])
def test_arguments_are_read_under_each_name(labels, key):
    calling = said("assistant", "", tool_calls=[{"name": "6", key: {"a": 7}}])
    assert labels({"messages": [ASK, calling]}) == [6, 7, EOS]


def test_a_prompts_last_answer_is_not_supervised_after_a_system_column(labels):
    record = {"system": "5", "prompt": [ASK, REPLY], "completion": [ASK_AGAIN, LAST]}
    assert labels(record) == [4, EOS]


def test_arguments_are_found_beside_an_empty_cell_of_another_name(labels):
    call = {"name": "6", "arguments": "", "input": {"a": 7}}
    assert labels({"messages": [ASK, said("assistant", "", tool_calls=[call])]}) == [6, 7, EOS]
