"""Turns and templates that the tests of agents' logs share. Words are ids here."""

import copy
import functools
import importlib.util
import re
from pathlib import Path

import pytest

from support import SMOL, auto_tokenizer

USER, ANSWER, RESULT, THOUGHT, CALL = 90, 91, 92, 80, 81
# It shows no ids. A blank line in a text becomes 82.
TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "{{ {'assistant': 91, 'tool': 92}.get(m.role, 90) }} "
    "{% if m.thinking %}{{ m.thinking | replace('\\n\\n', ' 82 ') }} 80 {% endif %}"
    "{{ m.content | replace('\\n\\n', ' 82 ') }} {{ m.function_calls }} "
    "{% for c in m.tool_calls %}81 {{ c.function.name }} {{ c.function.arguments.a }} {% endfor %}"
    "</s> {% endfor %}"
)
WITH_IDS = TEMPLATE.replace("81 ", "81 {{ c.id }} ").replace("</s>", "{{ m.tool_call_id }} </s>")
TRL = importlib.util.find_spec("trl")
needs_trl = pytest.mark.skipif(not TRL, reason="TRL is not installed.")


def stock(name):
    """The options for one of TRL's templates, with its markup as tokens."""
    source = (Path(TRL.origin).parent / f"chat_templates/{name}.jinja").read_text("utf-8")
    markup = sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>", source)))
    return {"tokenizer": SMOL, "chat_template": source, "add_tokens": markup}


@functools.cache
def tokenizer_of(name):
    tokenizer = copy.deepcopy(auto_tokenizer(SMOL))
    tokenizer.add_tokens(stock(name)["add_tokens"], special_tokens=True)
    return tokenizer


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def call(name, argument, call_id=None):
    function = {"name": str(name), "arguments": {"a": argument}}
    return {"type": "function", "function": function} | ({"id": call_id} if call_id else {})


def calling(*calls, content="", **keys):
    return said("assistant", content, tool_calls=list(calls), **keys)


def result(content, call_id):
    return said("tool", str(content), tool_call_id=call_id)


def text(words):
    return {"type": "text", "text": str(words)}


def use(name, argument, call_id):
    return {"type": "tool_use", "id": call_id, "name": str(name), "input": {"a": argument}}


ASK, REPLY = said("user", "1"), said("assistant", "9")
A, B = call(2, 3, "60"), call(4, 5, "61")


def labels(row):
    return [label for label in row["labels"] if label != -100]


def decoded(row):
    return auto_tokenizer(SMOL).decode(row["input_ids"])
