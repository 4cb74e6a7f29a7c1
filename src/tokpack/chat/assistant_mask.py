"""Find the answers in rendered chat, with templates that need no `{% generation %}` tags.

A conversation is rendered and searched for the template's delimiters. So it does not matter what the
template makes of an answer: it may trim it, add tool calls, or remove its reasoning.

That suffices for plain turns of a user and an assistant. Any other conversation is rendered again,
with tags, and with any delimiter inside a message escaped. The tags tell whose turn each span is and
what was left out. They also check the result: all that the assistant says must lie in an answer,
and nothing else may.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import orjson

from tokpack.chat.conversations import Conversation, Message
from tokpack.chat.tags import Fragment, Tagged
from tokpack.chat.template import TOOLS, ChatTemplate, RenderError
from tokpack.chat.turn_delimiters import USER, Delimiters, Unmaskable, any_of
from tokpack.chat.turn_spans import Answer, Tags, answers_in, turn_spans_in
from tokpack.core.errors import TokpackError, named
from tokpack.sources.source import BadRecord

# A template may react to a tag, as to `/no_think` in a system turn. Then fewer fragments get one.
_TAGGINGS: list[Callable[[Fragment, str], bool]] = [
    lambda f, text: True,
    lambda f, text: bool(text.strip()) and f.role not in ("system", "developer"),
    lambda f, text: bool(text.strip()) and f.role in ("assistant", "tool"),
    lambda f, text: bool(text.strip()) and f.role == "assistant" and f.kind != "call",
]
_MAX_STYLES = 64
_MAX_KEYS = 4096


@dataclass(slots=True)
class Rendering:
    text: str
    answers: list[Answer]
    left_out: Sequence[Fragment] = ()
    shows_reasoning: bool = False  # Whether the template shows a last answer's reasoning.
    tags: Tags = ()
    has_tagged_calls: bool = False


@dataclass(frozen=True)
class _Style:
    """How a template writes, given some arguments and with or without tools."""

    delimiters: Delimiters
    # The first roles with which a plain conversation needs no tags.
    plain_openers: frozenset[str]
    setting: Conversation  # The arguments and tools, with no turns.
    reads: dict[tuple[str, str], bool] = field(default_factory=dict)


class AnswerFinder:
    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str], name: str = "") -> None:
        self.template = template
        self._name = f"the chat template{name and ' of '}{name}"
        self._tokens = any_of(token for token in added_tokens if token.strip())
        self._styles: dict[tuple[bool, str], _Style] = {}

    def check(self, arguments: dict[str, Any], with_tools: bool) -> None:
        """Refuse a template that cannot be masked, before any record is read."""
        try:
            self._style(Conversation([], TOOLS if with_tools else None, arguments=arguments))
        except RenderError as error:
            raise self._unmaskable(f"it fails on a plain conversation ({error.cause})") from error

    def find(self, conversation: Conversation) -> Rendering:
        text = self.template.render(conversation)
        style = self._style(conversation)
        if _is_plain(conversation, style) and (
            answers := _plain_answers(conversation, text, style.delimiters)
        ):
            return Rendering(text, answers)
        return self._find_by_tags(conversation, text, style.delimiters)

    def reads(self, conversation: Conversation, role: str, key: str) -> bool:
        """Whether this key of a turn of this role can change the text."""
        style = self._style(conversation)
        if (role, key) not in style.reads:
            if len(style.reads) >= _MAX_KEYS:
                style.reads.clear()
            style.reads[role, key] = self.template.reads(style.setting, role, key)
        return style.reads[role, key]

    def shows(self, conversation: Conversation, keys: Message) -> bool:
        """Whether these keys add text to an answer that has no content."""

        def answer(keys: Message) -> str:
            turns = [USER, {"role": "assistant", "content": ""} | keys]
            rendering = self.find(replace(self._style(conversation).setting, messages=turns))
            return "".join(rendering.text[each.start : each.stop] for each in rendering.answers)

        try:
            return len(answer(keys)) > len(answer({}))
        except BadRecord:
            return False

    def _find_by_tags(
        self, conversation: Conversation, text: str, delimiters: Delimiters
    ) -> Rendering:
        given = {name: getattr(conversation, name) for name in ("messages", "tools", "documents")}
        held = _delimiters_in(given, delimiters.texts)
        escaped = replace(conversation, **_escaped(given, held)) if held else conversation
        for wanted in _TAGGINGS:
            tagged = Tagged(escaped, text, wanted)
            with suppress(RenderError):
                searched, tags = tagged.read(self.template.render(tagged.conversation))
                if searched == text or (len(searched) == len(text) and escaped != conversation):
                    break
        else:
            raise BadRecord(
                "has an answer whose text changes what the chat template writes around it, so it "
                "cannot be located. Remove the template's own markup from it, or set "
                f"{named('chat_template')}."
            )
        shown = {fragment for _, fragment in tags}
        left_out = [f for f in tagged.fragments if f not in shown]
        answers = answers_in(searched, tags, conversation.messages, left_out, delimiters)
        has_calls = any(fragment.kind == "call" for fragment in tagged.fragments)
        return Rendering(text, answers, left_out, delimiters.shows_reasoning, tags, has_calls)

    def _style(self, conversation: Conversation) -> _Style:
        arguments = conversation.arguments
        key = bool(conversation.tools), json.dumps(arguments, default=str) if arguments else ""
        if key not in self._styles:
            if len(self._styles) >= _MAX_STYLES:
                self._styles.clear()
            try:
                self._styles[key] = self._learn(
                    Conversation([], conversation.tools and TOOLS, arguments=arguments)
                )
            except Unmaskable as error:
                raise self._unmaskable(str(error)) from None
        return self._styles[key]

    def _learn(self, setting: Conversation) -> _Style:
        def render(messages: list[Message], generation_prompt: bool) -> str:
            # Copies, since a template may tell turns apart with `sameas`.
            conversation = replace(setting, messages=list(map(dict, messages)))
            return self.template.render(conversation, generation_prompt=generation_prompt)

        def delimiters_suffice(messages: list[Message]) -> bool:
            conversation, text = replace(setting, messages=messages), render(messages, False)
            found = self._find_by_tags(conversation, text, delimiters)
            return not found.left_out and found.answers == _plain_answers(
                conversation, text, delimiters
            )

        delimiters = Delimiters(render, self._tokens, self.template.special_tokens.get("eos_token"))
        turns, openers = [USER, delimiters.answer] * 2, set()
        try:
            if delimiters_suffice(turns):
                openers.add("user")
        except BadRecord as error:
            raise Unmaskable("it does not open and end its answers with fixed texts") from error
        with suppress(BadRecord):
            if delimiters_suffice([USER | {"role": "system"}, *turns]):
                openers.add("system")
        return _Style(delimiters, frozenset(openers), setting)

    def _unmaskable(self, cause: str) -> TokpackError:
        return TokpackError(
            f"The answers cannot be located in {self._name}: {cause}. Set {named('chat_template')} "
            "to one that renders user and assistant turns, with a fixed text before each answer."
        )


def _is_plain(conversation: Conversation, style: _Style) -> bool:
    messages = conversation.messages
    opener = messages[0]["role"]
    if conversation.tools or conversation.documents or opener not in style.plain_openers:
        return False
    roles = cycle(("assistant", "user") if opener == "system" else ("user", "assistant"))
    delimiters = (*style.delimiters.texts, "</think>")
    for turn, (message, role) in enumerate(zip(messages, roles, strict=False)):
        content = message["content"]
        if len(message) != 2 or type(content) is not str or (turn and message["role"] != role):
            return False
        for delimiter in delimiters:
            if delimiter in content:
                return False
    return True


def _plain_answers(
    conversation: Conversation, text: str, delimiters: Delimiters
) -> list[Answer] | None:
    """The answers, if the delimiters show one for each of the assistant's turns."""
    turns = [i for i, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    found = [s for s in turn_spans_in(text, (), delimiters) if s.has_end or s.start < s.stop]
    if len(found) != len(turns):
        return None
    return [Answer(s.start, s.stop, (t,), s.has_end) for s, t in zip(found, turns, strict=True)]


def _delimiters_in(value: Any, delimiters: Sequence[str]) -> Sequence[str]:
    """Few conversations hold a delimiter, and one search of their JSON spares a walk through them."""
    try:
        whole = orjson.dumps(value)
    except TypeError:
        return delimiters
    return [each for each in delimiters if orjson.dumps(each)[1:-1] in whole]


def _escaped(value: Any, delimiters: Sequence[str]) -> Any:
    """Change one character of each delimiter in the strings of `value`."""
    if isinstance(value, dict):
        return {
            k: v if k in ("role", "type") else _escaped(v, delimiters) for k, v in value.items()
        }
    if isinstance(value, list):
        return [_escaped(item, delimiters) for item in value]
    if isinstance(value, str):
        for delimiter in delimiters:
            if delimiter in value:
                # The last letter, since JSON would escape a quote and so change the length.
                value = value.replace(
                    delimiter, re.sub(r"\w(?=\W*$)|^\W(?=\W*$)", _other_letter, delimiter)
                )
    return value


def _other_letter(letter: re.Match[str]) -> str:
    return "y" if letter[0] == "x" else "x"
