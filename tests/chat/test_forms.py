"""Random conversations give the same rows in the form of each API. Words are ids here."""

import json
from itertools import count, groupby
from random import Random

import datasets
import pytest
from agent_support import (
    ANSWER,
    CALL,
    RESULT,
    THOUGHT,
    USER,
    labels,
    needs_trl,
    result,
    said,
    stock,
    text,
    use,
)

from support import EOS


def random_conversation(random):
    """Steps of (role, [(kind, ...)]). A call is (kind, name, argument, id), and a result has its id."""
    word, ids, steps = lambda: str(random.randrange(1, 50)), map(str, count(50)), []
    for _ in range(random.randint(1, 2)):
        steps.append(("user", [("text", word())]))
        for is_last in [*[False] * random.randint(0, 2), True]:
            kinds = random.choices(
                ["thought", "text", "call"][: 3 - is_last], k=random.randint(0, 3)
            )
            kinds.insert(random.randint(0, len(kinds)), "text" if is_last else "call")
            # Only calls come twice in a row, since two texts would be two turns in some forms.
            kinds = [k for k, same in groupby(kinds) for k in (same if k == "call" else [k])]
            events = [
                (kind, str(random.randrange(1, 4)), word(), next(ids))
                if kind == "call"
                else (kind, word())
                for kind in kinds
            ]
            steps.append(("assistant", events))
            results = [("result", e[1], word(), e[3]) for e in events if e[0] == "call"]
            steps += [("tool", random.sample(results, len(results)))] if results else []
    return steps


def of_kind(events, kind):
    return [event[1:] for event in events if event[0] == kind]


def in_the_calls_order(results):
    return sorted(results, key=lambda event: int(event[-1]))


def expected_row(steps):
    ids, labels = [], []
    for role, events in steps:
        if role == "tool":
            for _, _, value, _ in in_the_calls_order(events):
                ids += [RESULT, int(value), EOS]
            continue
        thoughts, texts = (
            [n for (value,) in of_kind(events, kind) for n in (82, int(value))][1:]
            for kind in ("thought", "text")
        )
        calls = [
            n for name, value, _ in of_kind(events, "call") for n in (CALL, int(name), int(value))
        ]
        turn = [*thoughts, *[THOUGHT] * bool(thoughts), *texts, *calls, EOS]
        ids += [ANSWER if role == "assistant" else USER, *turn]
        labels += turn if role == "assistant" else []
    return ids, labels


def as_openai(steps):
    turns = []
    for role, events in steps:
        if role == "tool":
            turns += [result(value, call_id) for _, _, value, call_id in events]
            continue
        thoughts, texts = (
            "\n\n".join(v for (v,) in of_kind(events, k)) for k in ("thought", "text")
        )
        calls = [
            {
                "id": i,
                "type": "function",
                "function": {"name": n, "arguments": json.dumps({"a": v})},
            }
            for n, v, i in of_kind(events, "call")
        ]
        turns.append(
            said(role, texts or None, reasoning_content=thoughts or None, tool_calls=calls)
        )
    return {"messages": turns}


def as_anthropic(steps):
    parts = {
        "text": text,
        "thought": lambda value: {"type": "thinking", "thinking": value, "signature": "s"},
        "call": use,
        "result": lambda _, value, i: {"type": "tool_result", "tool_use_id": i, "content": value},
    }
    turns = [
        said(role.replace("tool", "user"), [parts[kind](*rest) for kind, *rest in events])
        for role, events in steps
    ]
    return {"messages": turns}


def as_gemini(steps):
    parts = {
        "text": lambda value: {"text": value},
        "thought": lambda value: {"text": value, "thought": True},
        "call": lambda name, value, i: {
            "functionCall": {"id": i, "name": name, "args": {"a": value}}
        },
        "result": lambda name, value, i: {
            "function_response": {"id": i, "name": name, "response": {"output": value}}
        },
    }
    turns = [
        {
            "role": "model" if role == "assistant" else "user",
            "parts": [parts[k](*r) for k, *r in events],
        }
        for role, events in steps
    ]
    return {"contents": turns}


def as_responses(steps):
    items = {
        "thought": lambda _, value: {
            "type": "reasoning",
            "id": "rs",
            "summary": [{"type": "summary_text", "text": value}],
        },
        "text": lambda role, value: said(
            role, [{"type": "output_text", "text": value}], type="message"
        ),
        "call": lambda _, name, value, i: {
            "type": "function_call",
            "id": "fc",
            "call_id": i,
            "name": name,
            "arguments": json.dumps({"a": value}),
        },
        "result": lambda _, name, value, i: {
            "type": "function_call_output",
            "call_id": i,
            "output": value,
        },
    }
    *earlier, last = (
        [items[kind](role, *rest) for kind, *rest in events] for role, events in steps
    )
    return {"input": [item for step in earlier for item in step], "output": last}


def as_sharegpt(steps):
    """It has no ids, so its results come in the calls' order."""
    turns = {
        "text": lambda role, value: {
            "from": "gpt" if role == "assistant" else "human",
            "value": value,
        },
        "thought": lambda _, value: {"from": "gpt", "value": "", "reasoning_content": value},
        "call": lambda _, name, value, i: {
            "from": "function_call",
            "value": json.dumps({"name": name, "arguments": {"a": value}}),
        },
        "result": lambda _, name, value, i: {"from": "observation", "value": value},
    }
    ordered = [(r, in_the_calls_order(events) if r == "tool" else events) for r, events in steps]
    return {"conversations": [turns[k](r, *rest) for r, events in ordered for k, *rest in events]}


FORMS = [as_openai, as_anthropic, as_gemini, as_responses, as_sharegpt]
CONVERSATIONS = [random_conversation(Random(seed)) for seed in range(150)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_rows_of_a_plain_loop(load, caplog, form):
    records = list(map(form, CONVERSATIONS))
    rows = load(*records)
    assert [(row["input_ids"], labels(row)) for row in rows] == list(
        map(expected_row, CONVERSATIONS)
    )
    assert "did not read" not in caplog.text
    assert load(data_files=None, dataset=datasets.Dataset.from_list(records)) == rows


@needs_trl
@pytest.mark.parametrize("name", ["qwen3", "gemma4_v5", "llama3_1", "glm5"])
def test_every_form_gives_the_same_rows_with_a_stock_template(load, name):
    first, *others = (load(*map(form, CONVERSATIONS[:25]), **stock(name)) for form in FORMS)
    assert len(first) == 25 and all(rows == first for rows in others)
