"""An agent's conversation keeps its order and its links. Words are ids here."""

import json

import pytest
from agent_support import (
    ANSWER,
    ASK,
    CALL,
    REPLY,
    RESULT,
    TEMPLATE,
    THOUGHT,
    USER,
    WITH_IDS,
    A,
    B,
    call,
    calling,
    decoded,
    labels,
    needs_trl,
    result,
    said,
    stock,
    text,
    tokenizer_of,
    use,
)

from tokpack import TokpackError

from support import EOS, SMOL, auto_tokenizer


def test_results_stay_in_their_order_where_the_template_shows_ids(load):
    (row,) = load([ASK, calling(A, B), result(7, "61"), result(6, "60")], chat_template=WITH_IDS)
    assert row["input_ids"][-8:] == [RESULT, 7, 61, EOS, RESULT, 6, 60, EOS]


@pytest.mark.parametrize("template", [TEMPLATE, WITH_IDS])
def test_results_with_no_ids_go_by_their_functions_names(load, template):
    results = [said("function", "7", name="4"), said("function", "6", name="2")]
    (row,) = load([ASK, calling(call(2, 3), call(4, 5)), *results], chat_template=template)
    assert row["input_ids"][-6:] == [RESULT, 6, EOS, RESULT, 7, EOS]


@pytest.mark.parametrize(
    "results",
    [
        [said("tool", "7", call_id="61"), said("tool", "6", toolCallId="60")],
        [said("tool", "7", tool_name="4", tool_calls="[]"), said("tool", "6", tool_calls=[A])],
        [said("tool", "7", id="61"), said("toolResult", "6", tool_call_ids=["60"])],
        [{"type": "tool", "content": "7", "tool_call_id": "61"}, said("tool", "6")],
        [
            said(
                "tool",
                [
                    {
                        "type": "tool-result",
                        "toolCallId": "61",
                        "output": {"type": "text", "value": "7"},
                    },
                    {"type": "tool-result", "toolCallId": "60", "result": 6},
                ],
            )
        ],
        [
            said(
                "user",
                [
                    {"toolResult": {"toolUseId": "61", "content": [{"text": "7"}]}},
                    {"toolResult": {"toolUseId": "60", "content": [{"json": 6}]}},
                ],
            )
        ],
    ],
)
def test_other_vendors_results_find_their_calls(load, results):
    (row,) = load([ASK, calling(A, B), *results])
    assert row["input_ids"][-6:] == [RESULT, 6, EOS, RESULT, 7, EOS]


def test_ids_that_recur_belong_to_the_latest_calls(load):
    exchange = [calling(A, B), result(7, "61"), result(6, "60")]
    (row,) = load([ASK, *exchange, *exchange])
    assert row["input_ids"][3:17] == row["input_ids"][17:]


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([result(6, "60"), calling(A)], "no call before it has that id"),
        ([calling(A), result(6, "77")], "no call before it has that id"),
        ([calling(A, B), result(7, "61")], "a result of '4' where that of another call, to '2'"),
        ([calling(A, B), result(6, "60"), result(6, "60"), result(7, "61")], "shows no ids"),
        ([calling(A), ASK, calling(B), result(6, "60"), result(7, "61")], "shows no ids"),
        ([calling(A), ASK, calling(B), said("tool", "6", name="2")], "shows no ids"),
        ([calling(A), ASK, calling(B), said("tool", "6"), said("tool", "7")], "shows no ids"),
        ([calling(A, B), *[said("tool", "6", name="2")] * 2], "shows no ids"),
    ],
)
def test_a_result_that_would_stand_for_another_is_refused(load, turns, message):
    with pytest.raises(TokpackError, match=f"line 1 .*{message}"):
        load([ASK, *turns, REPLY])


@needs_trl
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("gptoss", 'functions.{} to=assistant<|channel|>commentary<|message|>"{}"'),
        ("gemma4", 'response:{}{{value:<|"|>{}<|"|>'),
    ],
)
@pytest.mark.parametrize("ids", [("a", "b"), (None, None)])
def test_each_result_is_named_for_its_own_call(load, name, form, ids):
    calls = [calling(call("weather", "Oslo", ids[0])), calling(call("clock", "Rome", ids[1]))]
    turns = [ASK, *calls, result("rain", ids[0]), result("noon", ids[1]), REPLY]
    (row,) = load(turns, **stock(name))
    shown = tokenizer_of(name).decode(row["input_ids"])
    assert form.format("weather", "rain") in shown and form.format("clock", "noon") in shown


def test_a_template_of_one_call_at_a_time_gets_each_after_the_last_result(load, caplog):
    template = TEMPLATE.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
    turns = [
        ASK,
        calling(A, content="8"),
        calling(B, thinking="5"),
        result(7, "61"),
        result(6, "60"),
    ]
    (row,) = load(turns, chat_template=template)
    assert row["input_ids"][3:] == [
        *(ANSWER, 8, CALL, 2, 3, EOS, RESULT, 6, EOS),
        *(ANSWER, 5, THOUGHT, CALL, 4, 5, EOS, RESULT, 7, EOS),
    ]
    assert "counted 1 conversations_with_calls_split" in caplog.text
    with pytest.raises(TokpackError, match="not each has a result of its own"):
        load([ASK, calling(A, B), result(6, "60"), REPLY], chat_template=template)


def test_a_result_inside_an_answer_parts_it(load):
    inner = {"type": "tool_result", "tool_use_id": "60", "content": "6"}
    (row,) = load([ASK, said("assistant", [text(7), use(2, 3, "60"), inner, text(8)])])
    assert row["input_ids"][3:] == [ANSWER, 7, CALL, 2, 3, EOS, RESULT, 6, EOS, ANSWER, 8, EOS]


def test_an_order_that_no_template_keeps_is_counted(load, caplog):
    thought = {"type": "thinking", "thinking": "6"}
    answers = [
        [text(7), use(2, 3, "60"), text(8), use(4, 5, "61")],
        [thought, text(7), thought | {"thinking": "5"}, text(8)],
        [thought, text(7), use(2, 3, "60"), text("\n")],
    ]
    rows = load(*([ASK, said("assistant", parts)] for parts in answers))
    assert labels(rows[0]) == [7, 82, 8, CALL, 2, 3, CALL, 4, 5, EOS]
    assert labels(rows[1]) == [6, 82, 5, THOUGHT, 7, 82, 8, EOS]
    assert "counted 2 conversations_reordered" in caplog.text


@pytest.mark.parametrize(
    "turns",
    [
        [said("assistant", "", thinking="6"), said("assistant", "7"), calling(A)],
        [said("reasoning", "6"), said("assistant", "7"), said("function-call", json.dumps(A))],
        [
            said("assistant", "6", channel="analysis"),
            said("assistant", [text(7)], channel="commentary"),
            said("assistant", '{"a": 3}', channel="commentary", recipient="functions.2"),
        ],
        [
            said(
                "assistant", [{"reasoningContent": {"reasoningText": {"text": "6"}}}, {"text": "7"}]
            ),
            said("assistant", [{"toolUse": {"toolUseId": "60", "name": "2", "input": {"a": 3}}}]),
        ],
        [
            said("assistant", [{"type": "thinking", "thinking": [text(6)]}, text(7)]),
            said("assistant", [{"type": "tool-call", "toolName": "2", "args": {"a": 3}}]),
        ],
        [
            {
                "type": "ai",
                "content": [text(7), use(2, 3, "60")],
                "tool_calls": [A],
                "reasoning": "6",
            }
        ],
    ],
)
def test_one_answer_in_several_messages_is_one_turn(load, caplog, turns):
    (row,) = load([ASK, *turns])
    assert row["input_ids"][3:] == [ANSWER, 6, THOUGHT, 7, CALL, 2, 3, EOS] and not caplog.text


def test_only_two_texts_in_a_row_or_two_speakers_are_two_turns(load):
    rows = load(
        [ASK, said("assistant", "7"), REPLY],
        [ASK, said("assistant", "7", name="ann"), calling(A, name="bob")],
        [ASK, said("assistant", "7", channel="analysis"), REPLY | {"channel": "final"}],
        [ASK, said("assistant", "7", phase="commentary"), REPLY | {"phase": "final_answer"}],
    )
    assert list(map(labels, rows)) == [
        [7, EOS, 9, EOS],
        [7, EOS, CALL, 2, 3, EOS],
        [7, THOUGHT, 9, EOS],
        [7, 82, 9, EOS],
    ]


def test_reasoning_inside_texts_is_joined_into_one_block(load):
    turns = [ASK, calling(A, content="<think>6</think>7"), calling(B, content="<think>5</think>8")]
    (row,) = load(turns, tokenizer=SMOL, chat_template=None)
    assert decoded(row).endswith("\n<think>6\n\n5</think>\n\n7\n\n8<|im_end|>\n")


@pytest.mark.parametrize(
    ("off", "expected"),
    [
        ("t", [THOUGHT, 7, CALL, 2, 3, CALL, 4, 5, EOS]),
        ("x", [6, CALL, 2, 3, CALL, 4, 5, EOS]),
        ("ab", [6, THOUGHT, 7]),
        ("b", [6, THOUGHT, 7, CALL, 2, 3]),
        ("txa", [CALL, 4, 5, EOS]),
    ],
)
def test_the_pieces_of_one_answer_keep_their_own_flags(load, off, expected):
    pieces = {
        "t": said("assistant", "", thinking="6"),
        "x": said("assistant", "7"),
        "a": said("tool_call", json.dumps(A)),
        "b": said("tool_call", json.dumps(B)),
    }
    (row,) = load([ASK, *(turn | {"loss": key not in off} for key, turn in pieces.items())])
    assert row["input_ids"][3:] == [ANSWER, 6, THOUGHT, 7, CALL, 2, 3, CALL, 4, 5, EOS]
    assert labels(row) == expected


def test_no_stop_is_trained_before_a_flagged_call_that_the_template_leaves_out(load):
    turns = [ASK, said("assistant", "<b>7</b>"), said("tool_call", json.dumps(A), loss=False)]
    (row,) = load(turns, tokenizer=SMOL, chat_template=None)
    assert auto_tokenizer(SMOL).decode(labels(row)) == "<b>7</b>"


def test_texts_that_are_joined_must_have_one_flag(load):
    with pytest.raises(TokpackError, match="Give those turns the same flag"):
        load([ASK, calling(A, content="7"), calling(B, content="8", weight=0)])


def test_an_answer_is_empty_only_if_the_template_shows_nothing_of_it(load, caplog):
    calls = [said("assistant", None, function_calls=words) for words in ("2 3", "4 5")]
    turns = [ASK, *calls, said("tool", "6"), said("assistant", None, mood="7"), ASK, REPLY]
    (row,) = load(turns)
    assert labels(row) == [2, 3, 4, 5, EOS, 9, EOS] and "counted 1 empty_answers" in caplog.text


@needs_trl
def test_olmos_calls_are_supervised(load):
    calls = {"role": "assistant", "function_calls": 'find(city="Oslo")'}
    turns = [ASK, calls, said("environment", "rain"), REPLY]
    (row,) = load(turns, **stock("olmo3_instruct"))
    assert auto_tokenizer(SMOL).decode(labels(row)) == (
        '<function_calls>find(city="Oslo")</function_calls><|im_end|>9<|im_end|>'
    )


def test_roles_with_hyphens_are_read(load):
    turns = [said("function-call", json.dumps(A["function"])), said("function-response", "6")]
    (row,) = load([ASK, *turns, REPLY])
    assert row["input_ids"][3:] == [ANSWER, CALL, 2, 3, EOS, RESULT, 6, EOS, ANSWER, 9, EOS]


@pytest.mark.parametrize("role", ["environment", "developer"])
def test_an_answer_after_a_turn_that_is_left_out_is_refused(load, role):
    with pytest.raises(TokpackError, match=f"role '{role}', which the chat template leaves out"):
        load([ASK, said(role, "6"), REPLY])


def test_an_opening_developer_turn_is_the_system_turn_of_a_template_that_lacks_that_role(load):
    assert load([said("developer", "6"), ASK, REPLY]) == load([said("system", "6"), ASK, REPLY])
    both = load([said("system", "5"), said("developer", "6"), ASK, REPLY])
    assert both[0]["input_ids"][:5] == [USER, 5, 82, 6, EOS]


def test_a_list_of_strings_that_a_tool_returns_is_json(load):
    (row,) = load([ASK, REPLY, said("tool", ["a", "b"])], tokenizer=SMOL, chat_template=None)
    assert '["a", "b"]' in decoded(row)


def test_a_role_for_calls_may_have_the_id_beside_its_content(load):
    calls = [said("tool_call", json.dumps(c["function"]), tool_call_id=c["id"]) for c in (A, B)]
    (row,) = load([ASK, *calls, result(7, "61"), result(6, "60")])
    assert row["input_ids"][-6:] == [RESULT, 6, EOS, RESULT, 7, EOS]


def test_what_lies_beside_the_parts_belongs_before_a_result_among_them(load):
    parts = [text(7), {"type": "tool_result", "content": "6"}, text(8)]
    (row,) = load([ASK, calling(A, content=parts, thinking="5")])
    assert row["input_ids"][3:] == [
        ANSWER,
        5,
        THOUGHT,
        7,
        CALL,
        2,
        3,
        EOS,
        RESULT,
        6,
        EOS,
        ANSWER,
        8,
        EOS,
    ]


def test_what_only_looks_like_one_answer_is_not_joined(load):
    first, second = (said("assistant", n, thinking=n, weight=w) for n, w in (("6", 0), ("7", 1)))
    rows = load(
        [ASK, calling(A), REPLY],
        [ASK, first, second],
        [ASK, said("assistant", "", id="m", weight=0), REPLY],
        [ASK, REPLY | {"recipient": "Bob"}],
    )
    assert list(map(labels, rows)) == [
        [CALL, 2, 3, EOS, 9, EOS],
        [7, THOUGHT, 7, EOS],
        [9, EOS],
        [9, EOS],
    ]


@needs_trl
def test_gpt_oss_gets_reasoning_and_text_before_a_call_as_one_analysis(load):
    (row,) = load([ASK, calling(A, content="Wait.", thinking="Hm.")], **stock("gptoss"))
    supervised = tokenizer_of("gptoss").decode(labels(row))
    assert supervised.startswith("<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>")


@pytest.mark.parametrize("caption", [{}, {"text": ""}, {"text": "7"}])
@pytest.mark.parametrize("is_a_channel", [True, False])
def test_media_in_reasoning_is_refused_though_it_has_a_text(load, is_a_channel, caption):
    parts = [text(6), {"type": "image", "image": "a.png"} | caption]
    thought = said("assistant", [{"type": "thinking", "thinking": parts}])
    if is_a_channel:
        thought = said("assistant", parts, channel="analysis")
    with pytest.raises(TokpackError, match=r"line 1 .*reasoning.*Give text"):
        load([ASK, thought, REPLY])
