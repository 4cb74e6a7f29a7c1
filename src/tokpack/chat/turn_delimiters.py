"""Learn from made-up conversations which texts open and end an answer. These are its delimiters:

    <|im_start|>assistant\\n  Hello there.<|im_end|>  \\n
    header                   answer and its end

Some templates have no header: in `[INST] Hi [/INST] Hello`, the end of the prompt opens the
answer. Some have no end token: their answers last until the next turn.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from tokpack.chat.conversations import REASONING, Message
from tokpack.chat.template import (
    CALL_ID,
    OTHER_CALL_ID,
    SAMPLE,
    TOOL_NAME,
    RenderError,
    made_up_call,
)
from tokpack.storage.urls import common_start

# Renders messages, with or without a generation prompt.
Render = Callable[[list[Message], bool], str]

_THOUGHT = "\ue000thought\ue001"
USER = {"role": "user", "content": SAMPLE}
_SYSTEM = {"role": "system", "content": _THOUGHT}  # A template may move it to the start.
_ANSWER = {"role": "assistant", "content": SAMPLE}
_REASONED = _ANSWER | dict.fromkeys(REASONING, _THOUGHT)


class Unmaskable(Exception):
    """The message says why, as a sentence about "it", the template."""


class Delimiters:
    """The constructor raises `RenderError` or `Unmaskable` if the template shows no plain turns."""

    def __init__(self, render: Render, tokens: re.Pattern[str], eos: str | None) -> None:
        self._render, self._tokens, self._eos = render, tokens, eos
        self.headers: set[str] = set()
        self.prompt_ends: set[str] = set()
        self.ends: set[str] = set()  # These are part of the answer that they end.
        self.next_turns: set[str] = set()  # These end an answer and are no part of it.
        # What closes a tool's result, where the answer follows with no header.
        self.after_result: str | None = None
        self.answer: Message = _ANSWER
        try:
            self._between([USER, _ANSWER])
        except RenderError:  # K2 Horizon insists on reasoning.
            self.answer = _REASONED
        self._learn_plain_turns()
        # Many templates know no tools.
        with suppress(RenderError, Unmaskable):
            self._learn_calls()
        with suppress(RenderError, Unmaskable):
            self._learn_results()
        kinds = {
            "header": self.headers,
            "prompt_end": self.prompt_ends,
            "end": self.ends,
            "next_turn": self.next_turns,
        }
        # Named groups could tell a delimiter's kind, but make the pattern far slower.
        self.kinds = {
            delimiter: kind
            for kind, delimiters in reversed(kinds.items())
            for delimiter in delimiters
        }
        self.pattern = any_of(self.kinds)
        self.texts = sorted({delimiter.strip() for delimiter in self.kinds} - {""})

    def _between(self, messages: list[Message], generation_prompt: bool = False) -> list[str]:
        """What the template writes after each message's content, up to any reasoning."""
        texts = self._render(messages, generation_prompt).split(SAMPLE)[1:]
        if len(texts) != sum(message["content"] == SAMPLE for message in messages):
            raise Unmaskable("it does not write each turn of a user and an assistant once")
        return [text.partition(_THOUGHT)[0] for text in texts]

    def _learn_plain_turns(self) -> None:
        before_first, after_first, before_last, after_last = self._between([USER, self.answer] * 2)
        (closing,), (prompt,) = self._between([USER]), self._between([USER], True)
        self._plain = before_first + after_first + after_last
        # What a template adds to the last answer alone, to its prompt or to reasoning is no header.
        leads = [before_first, before_last]
        # Command R+ puts instructions before its prompt, which then shows nothing of the header.
        if len(common_start([before_first, prompt])) > len(common_start([before_first, closing])):
            leads.append(prompt)
        self.shows_reasoning = False
        with suppress(RenderError, Unmaskable):
            leads += self._between([USER, _REASONED])[:1]
            self.shows_reasoning = _THOUGHT in self._render([USER, _REASONED], False)
        lead = self._shared_start(leads)
        shared = self._shared_start([lead, closing])

        # Command R7B ends every rendering with a generation prompt, asked for or not.
        first = self._tokens.match(opening := shared.lstrip())
        if first and first[0] in after_first:
            opening = opening[first.end() :].lstrip()
        if prompt == closing and opening and opening in after_last and opening not in after_first:
            self._learn_ends(after_first, after_last.partition(opening)[0])
            self.headers.add(opening)
            return
        self._learn_ends(after_first, after_last)
        if (own := lead[len(shared) :]).strip():
            self.headers.add(self._after_ends(own))
        else:
            self.prompt_ends.add(self._after_ends(lead.rstrip(" ")))
        if any(delimiter in after_first for delimiter in self.headers | self.prompt_ends):
            raise Unmaskable("it opens an answer as it opens a user's turn")

    def _learn_ends(self, after_first: str, after_last: str) -> None:
        self.is_open_ended = not after_last.strip()
        if self.is_open_ended:
            self._add_next_turn(after_first.removeprefix(after_last))
            with suppress(RenderError, Unmaskable):
                _, before_system = self._between([USER, self.answer, _SYSTEM])
                self._add_next_turn(before_system.removeprefix(after_last))
            return
        closing = after_last.strip()
        tokens = self._tokens.findall(closing)
        if tokens and after_first.lstrip().startswith(closing):
            # Command R7B closes its response and then its turn, and stops at the last token.
            self.ends.add(self._eos if self._eos and self._eos in tokens else tokens[-1])
            return
        self.ends.add(tokens[0] if tokens else closing)
        if not self._has_end(after_first):
            self.ends.add([*self._tokens.findall(after_first), after_first.strip()][0])
        self.ends.discard("")

    def _add_next_turn(self, opening: str) -> None:
        # Apriel ends all answers but the last. GLM stops by giving the next role's token.
        if token := self._tokens.search(opening):
            self.ends.add(token[0])
        elif opening.strip():
            self.next_turns.add(opening.rstrip(" "))

    def _exchange(self, call_id: str = CALL_ID, calls: int = 1) -> list[Message]:
        asking = self.answer | {"content": "", "tool_calls": [made_up_call(call_id)] * calls}
        if self.answer is _REASONED:
            asking |= dict.fromkeys(REASONING, "")
        result = {"role": "tool", "content": SAMPLE, "tool_call_id": call_id, "name": TOOL_NAME}
        return [USER, asking, result]

    def _learn_calls(self) -> None:
        before, name, alone = self._between(self._exchange()[:2])[0].partition(TOOL_NAME)
        if not name:
            if self.is_open_ended:  # The template may still show results.
                question, asking, result = self._exchange()
                texts = self._between([question, asking | {"content": SAMPLE}, result])
                self._add_next_turn(texts[1].lstrip())
            return
        lead = any_of(self.ends).split(before)[-1].lstrip()
        if self.headers and not any(header in lead for header in self.headers):
            self._add_call_header(lead)
        followed = alone
        with suppress(RenderError, Unmaskable):
            followed = self._between([*self._exchange(), self.answer])[0].partition(TOOL_NAME)[2]
        if not self._has_end(followed):
            self._add_call_end(self._shared_start([alone, followed]), followed)

    def _add_call_header(self, lead: str) -> None:
        """GigaChat gives a call a role of its own, whose header ends as an answer's does."""
        header = min(self.headers)
        last = [token.start() for token in self._tokens.finditer(header)][-1:]
        for ending in (header[last[0] :] if last else header, header[-1]):
            role, found, _ = lead.partition(ending)
            if found and role.strip() and role + found not in self._plain:
                self.headers.add(role + found)
                return

    def _add_call_end(self, call: str, followed: str) -> None:
        """Llama 3.1 ends a call with a token of its own, and GLM with that of the result's role."""
        between_calls = ""
        with suppress(RenderError, Unmaskable):
            texts = self._between(self._exchange(calls=2)[:2])[0].split(TOOL_NAME)
            between_calls = "".join(texts[1:-1])
        rest = followed[len(call) :]
        last = [t for t in self._tokens.findall(call)[-1:] if call.rstrip().endswith(t)]
        following = [t for t in self._tokens.findall(rest)[:1] if rest.lstrip().startswith(t)]
        if own := [t for t in last + following if t not in self._plain + between_calls]:
            self.ends.add(own[0])
        elif usual := [t for t in self._tokens.findall(followed) if t in self._plain]:
            self.next_turns.add(usual[0])
        elif rest.strip():
            self.next_turns.add(rest.rstrip(" "))

    def _learn_results(self) -> None:
        def after_result(call_id: str) -> str:
            exchange = self._exchange(call_id)
            endings = [[self.answer], [self.answer, USER, self.answer], [_REASONED]]
            return self._shared_start([self._between(exchange + e)[1] for e in endings])

        first = after_result(CALL_ID)
        if not any(header in first for header in self.headers):
            # Mistral writes the call's id there.
            ending = common_start([first[::-1], after_result(OTHER_CALL_ID)[::-1]])[::-1]
            self.after_result = ending.rstrip(" ")
            return
        # DiffusionGemma moves the text of the turn that calls to after the result.
        question, asking, result = self._exchange()
        text = self._render([question, asking | {"content": _THOUGHT}, result], False)
        closing, moved, _ = text.rpartition(SAMPLE)[2].partition(_THOUGHT)
        if moved and text.count(SAMPLE) == 2:
            self.after_result = closing

    def _shared_start(self, texts: list[str]) -> str:
        """The texts' common prefix, cut back so that it does not end inside a token."""
        size = len(common_start(texts))
        cut = (t.start() for t in self._tokens.finditer(texts[0]) if t.start() < size < t.end())
        return texts[0][: next(cut, size)]

    def _has_end(self, text: str) -> bool:
        return any(end in text for end in self.ends)

    def _after_ends(self, lead: str) -> str:
        if not (opening := any_of(self.ends).split(lead)[-1].lstrip()):
            raise Unmaskable("it writes nothing that opens an answer")
        return opening


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
