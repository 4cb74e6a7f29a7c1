"""The sandbox's shortcuts, beside Jinja's own sandbox as transformers sets it up."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import _compile_jinja_template

from tokpack.chat.sandbox import compile_template

MESSAGES = [
    {"role": "user", "content": " a,b ", "items": "own", "first": 1, "strip": "x", "_o": "key"},
    {"role": "assistant", "content": "{0.__class__}", "tool_calls": [{"function": {"name": "f"}}]},
]
IN_LOOP = (
    "{%% set ns = namespace(role='r', strip=messages[0].content.upper, last=messages) %%}"
    "{%% set _o = 1 %%}{%% set type = 2 %%}"
    "{%% for message in messages %%}%s{%% endfor %%}"
)


def outcome(compile, body):
    messages = copy.deepcopy(MESSAGES)
    try:
        text = compile(IN_LOOP % body).render(messages=messages)
    except Exception:
        text = None
    return text, messages


@pytest.mark.parametrize(
    "expression",
    [
        "message.__class__.__name__",
        "message['__class__']['__name__']",
        "message.content.__class__.__name__",
        "message.content.strip.__self__.upper()",
        "message.get.__call__('role')",
        "loop.__init__.__globals__.keys()",
        "loop._undefined.x",
        "ns.__dict__.keys()",
        "ns['__dict__'].keys()",
        "(ns | attr('__class__')).__name__",
        "namespace.__init__.__globals__.keys()",
        "namespace.mro()",
        "namespace(__html__=1)",
        "raise_exception.__globals__.keys()",
        "'{0.__class__.__name__}'.format(message)",
        "'{m.__class__.__name__}'.format_map({'m': message})",
        "namespace(strip='{0.__class__.__name__}'.format).strip(message)",
    ],
)
def test_a_template_cannot_reach_python(expression):
    assert outcome(compile_template, "{{ message.role }}")[0] == "userassistant"
    assert outcome(compile_template, "{{ " + expression + " }}")[0] is None


@pytest.mark.parametrize(
    "body",
    [
        "{{ message.update(role='x') }}",
        "{{ message['update'](role='x') }}",
        "{{ message.pop('role') }}",
        "{{ message.setdefault('new', 1) }}",
        "{{ message.clear() }}",
        "{{ message.__setitem__('role', 'x') }}",
        "{{ messages.append(1) }}",
        "{{ messages[1].get('tool_calls').pop() }}",
        "{{ ns.last.reverse() }}",
        "{{ namespace(get=message.pop).get('role') }}",
        "{{ dict.update(message, role='x') }}",
        "{% set message.role = 'x' %}",
        "{% set message.role %}x{% endset %}",
        "{% set ns.role, message.role %}xy{% endset %}",
    ],
)
def test_a_template_cannot_change_its_input(body):
    assert outcome(compile_template, body) == (None, MESSAGES)


def test_a_key_is_never_run_as_code():
    key = "'] if print(1) else _o['"
    assert compile_template('{{ m["' + key + '"] }}').render(m={key: "text"}) == "text"


OWNERS = ["message", "messages", "messages[-1]", "loop", "ns", "nothing", "' a '", "_o", "type"]
STEPS = [
    *(".role", ".content", ".tool_calls", ".function", ".first", ".last", ".index0", ".absent"),
    *("['role']", "['items']", "['_o']", "._o", "['absent']", "[0]", "[1:]"),
    *(".strip()", ".upper()", ".split(',')", ".split(sep=',')", ".startswith(message.content)"),
    *(".get('content')", ".get('absent', message.role)", ".keys()", ".items()"),
    ".replace(message.content.strip(), ns.role)",
]


@settings(max_examples=400)
@given(st.sampled_from(OWNERS), st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_shortcuts_give_what_jinja_gives(owner, steps):
    value = owner + "".join(steps)
    body = f"{{% set v = {value} %}}{{{{ [v is string, v is defined, v is callable or v] }}}}"
    assert outcome(compile_template, body) == outcome(_compile_jinja_template, body)


@pytest.mark.parametrize(
    "body",
    [
        "{{ message.content" + ".replace('a', 'b')" * 40 + " }}",
        "{% macro f(a=message.role) %}{{ a.upper() }}{% endmacro %}{{ namespace(get=f).get('b') }}",
        "{% for m in messages if m.role.startswith('u') %}{{ loop.last }}{% endfor %}",
        "{% set ns.role = namespace(a=message.role) %}{{ ns.role }}",
        "{% set ns.role %}{{ message.role }}!{% endset %}{{ ns.role }}",
        "{{ message | tojson(indent=1, separators=[';', '='], sort_keys=true) }}",
    ],
)
def test_shortcuts_work_in_every_kind_of_scope(body):
    text, _ = outcome(compile_template, body)
    assert text
    assert text == outcome(_compile_jinja_template, body)[0]
