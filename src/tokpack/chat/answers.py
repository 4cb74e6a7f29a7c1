"""Find the answers in rendered chat, with templates that do not mark them.

A few made-up conversations show which text opens an answer and which ends one:

    <|im_start|>assistant\\n  Hello there.<|im_end|>  \\n
    header                   answer and its end

A real conversation is then rendered once and searched for the two. So it does not matter what the
template makes of an answer: it may trim it, add tool calls, or remove its reasoning. Where a message
itself holds a header or an end, a second rendering with those defaced is searched instead.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any

from tokpack._errors import TokpackError
from tokpack._storage import common_start
from tokpack.chat.conversations import Conversation, Message
from tokpack.chat.template import ChatTemplate
from tokpack.sources.source import BadRecord

_CONTENT = "\ue000content\ue001"
_USER = {"role": "user", "content": _CONTENT}
_ASSISTANT = {"role": "assistant", "content": _CONTENT}


class AnswerFinder:
    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self._template = template
        self._added = [token for token in added_tokens if token.strip()]
        self._headers: set[str] = set()
        self._ends: set[str] = set()  # Each is part of its answer.
        self._has_own_header = True
        self._next_turn = ""  # With no end token, an answer lasts until this, or the text's end.
        try:
            self._learn_plain_turns()
            with suppress(BadRecord, ValueError, IndexError):  # Many templates know no tools.
                self._learn_tool_turns()
            self._marks = self._pattern()
            text, spans = self.find(Conversation([_USER, _ASSISTANT] * 2))
            is_right = [text.count(_CONTENT, *span) for span in spans] == [1, 1]
        except (BadRecord, ValueError):  # A ValueError is content that the template leaves out.
            is_right = False
        if not is_right:
            raise TokpackError(
                "The answers cannot be located in this chat template. Set chat_template to one that "
                "renders user and assistant turns, with a fixed text before each answer."
            )

    def find(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The rendered text, and the span of each answer with its end token."""
        text = searched = self._template.render(conversation)
        defaced = Conversation(
            self._defaced(conversation.messages), self._defaced(conversation.tools)
        )
        if defaced != conversation:
            searched = self._template.render(defaced)
        spans: list[tuple[int, int]] = []
        header, runs = None, 0
        for mark in self._marks.finditer(searched):
            if mark.lastgroup == "header":
                header = mark
            elif header:
                # An answer that follows another at once belongs to the same run of turns.
                runs += not spans or bool(searched[spans[-1][1] : header.start()].strip())
                spans.append(
                    (header.end(), mark.end() if mark.lastgroup == "end" else mark.start())
                )
                header = None
        answers = [message["role"] == "assistant" for message in conversation.messages]
        expected_runs = sum(is_answer for is_answer, _ in groupby(answers))
        if len(searched) != len(text) or len(spans) < sum(answers) or runs != expected_runs:
            raise BadRecord(
                f"has {sum(answers)} assistant turns, but the chat template shows {len(spans)} that "
                "can be located. Mend the order of its turns, or set chat_template."
            )
        return text, spans

    def _between(self, messages: list[Message], generation_prompt: bool = False) -> list[str]:
        """What the template writes after each message's content."""
        text = self._template.render(Conversation(messages), generation_prompt=generation_prompt)
        return text.split(_CONTENT)[1:]

    def _learn_plain_turns(self) -> None:
        before_first, after_first, before_last, after_last = self._between([_USER, _ASSISTANT] * 2)
        (closing,), (prompt,) = self._between([_USER]), self._between([_USER], True)
        if after_last.strip():
            self._ends = {self._end_in(after_last)}
            if not any(end in after_first for end in self._ends):
                self._ends.add(self._end_in(after_first))
        else:
            self._next_turn = after_first.removeprefix(after_last).rstrip(" ")
        # Reasoning that a template adds to the last answer alone, or to its prompt, is no header.
        lead = common_start([before_first, before_last, *([prompt] if prompt != closing else [])])
        own = lead[len(common_start([lead, closing])) :]
        self._has_own_header = bool(own.strip())
        self._add_header(own if self._has_own_header else lead.rstrip(" "))

    def _learn_tool_turns(self) -> None:
        def exchange(call_id: str) -> list[str]:
            function = {"name": call_id, "arguments": {"a": 1}}
            call = {"id": call_id, "type": "function", "function": function}
            asking = {"role": "assistant", "content": "", "tool_calls": [call]}
            result = {"role": "tool", "content": _CONTENT, "tool_call_id": call_id, "name": call_id}
            return [
                *self._between([_USER, asking]),
                self._between([_USER, asking, result, _ASSISTANT])[1],
            ]

        (call, after_result), (_, after_other) = exchange("a" * 9), exchange("b" * 9)
        turn = call.rpartition(next(iter(self._headers)))[2].strip()
        if self._ends and not any(end in turn for end in self._ends):
            # Llama 3.1 ends a call with a token of its own.
            self._ends |= {token for token in self._added if turn.endswith(token)}
        if not self._has_own_header:
            # As with [INST], what closes the message before is all that opens an answer.
            self._add_header(
                common_start([after_result[::-1], after_other[::-1]])[::-1].rstrip(" ")
            )

    def _end_in(self, closing: str) -> str:
        found = [(closing.index(t), -len(t), t) for t in self._added if t in closing]
        return min(found)[2] if found else closing.strip()

    def _add_header(self, header: str) -> None:
        for end in self._ends:
            header = header.rpartition(end)[2]
        if not header.strip():
            raise ValueError("a blank header")
        self._headers.add(header.lstrip())

    def _pattern(self) -> re.Pattern[str]:
        def any_of(texts: set[str]) -> str:
            return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text))))

        end = (
            f"(?P<end>{any_of(self._ends)})" if self._ends else rf"{re.escape(self._next_turn)}|\Z"
        )
        return re.compile(f"(?P<header>{any_of(self._headers)})|{end}")

    def _defaced(self, value: Any) -> Any:
        """`value` with each header and end in its strings changed by one character."""
        if isinstance(value, dict):
            return {k: v if k == "role" else self._defaced(v) for k, v in value.items()}
        if isinstance(value, list):
            return [self._defaced(item) for item in value]
        if isinstance(value, str):
            for mark in (*self._headers, *self._ends, self._next_turn):
                if (mark := mark.strip()) and mark in value:
                    # The last letter, since JSON would escape a quote and so change the length.
                    value = value.replace(mark, re.sub(r"\w(?=\W*$)|^\W(?=\W*$)", "\ue002", mark))
        return value
