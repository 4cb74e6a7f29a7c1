"""Cut rendered chat at the template's delimiters, and tell by the tags whose turn each span is."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from tokpack.chat.conversations import Message
from tokpack.chat.tags import Fragment
from tokpack.chat.turn_delimiters import Delimiters
from tokpack.core.errors import named
from tokpack.sources.source import BadRecord

Tags = Sequence[tuple[int, Fragment]]


class Answer(NamedTuple):
    start: int
    stop: int
    turns: tuple[int, ...]  # Several only where the template runs turns together.
    has_end: bool


@dataclass(slots=True)
class TurnSpan:
    """The text from a delimiter that opens an answer to the next that ends one."""

    opener: str  # "header", "prompt_end" or "result".
    opening: int  # The offset of the opening delimiter.
    start: int
    stop: int = -1
    has_end: bool = False
    turns: list[int] = field(default_factory=list)


def turn_spans_in(text: str, tags: Tags, delimiters: Delimiters) -> Iterator[TurnSpan]:
    events: list[tuple[int, Any]] = [(m.start(), m[0]) for m in delimiters.pattern.finditer(text)]
    if tags:  # A tag ends its fragment, so it comes before a delimiter at the same offset.
        events = sorted([*tags, *events], key=itemgetter(0))
    current: TurnSpan | None = None
    for offset, event in events:
        if type(event) is Fragment:
            current = _after_fragment(text, offset, event, current, delimiters)
            continue
        kind, end = delimiters.kinds[event], offset + len(event)
        if current and offset < current.start:
            continue
        opens = kind in ("header", "prompt_end")
        if current and (not opens or current.turns or current.opener == "header"):
            current.stop = end if kind == "end" else offset
            current.has_end = not opens
            yield current
        current = TurnSpan(kind, offset, end) if opens else None
    if current and (current.turns or delimiters.is_open_ended):
        current.stop = len(text)
        yield current


def _after_fragment(
    text: str, offset: int, fragment: Fragment, current: TurnSpan | None, delimiters: Delimiters
) -> TurnSpan | None:
    if fragment.role == "assistant":
        if current is None or offset <= current.start:
            raise _unlocated(fragment.turn, "the chat template writes nothing that opens it")
        current.turns.append(fragment.turn)
        return current
    if current and current.turns:
        raise _unlocated(current.turns[-1], "the chat template writes nothing that ends it")
    # An opening that no answer follows was only quoted, as in a template's own system prompt.
    if fragment.kind == "result" and delimiters.after_result is not None:
        start = text.find(delimiters.after_result, offset)
        if start >= 0:
            return TurnSpan("result", start, start + len(delimiters.after_result))
    return None


def answers_in(
    text: str,
    tags: Tags,
    messages: list[Message],
    left_out: Sequence[Fragment],
    delimiters: Delimiters,
) -> list[Answer]:
    tags = _without_repeated_calls(text, tags, delimiters)
    spans = list(turn_spans_in(text, tags, delimiters))
    turns = {turn for turn, message in enumerate(messages) if message["role"] == "assistant"}
    _assign_blank_turns(spans, tags, sorted(turns - {fragment.turn for _, fragment in tags}))
    answers = _joined(text, spans)
    missing = turns - {turn for answer in answers for turn in answer.turns}
    if missing := missing - {fragment.turn for fragment in left_out}:
        raise _unlocated(min(missing), "the chat template writes nothing that opens it")
    return answers


def _without_repeated_calls(text: str, tags: Tags, delimiters: Delimiters) -> Tags:
    """Some templates repeat a call's name in the header of a result that has its id."""
    calls: dict[Fragment, int] = {}
    result = None  # Where the next result's tag is, if no delimiter comes before it.
    for at, fragment in reversed(tags):
        if fragment.kind != "call":
            result = at if fragment.kind == "result" else None
        elif result is None or delimiters.pattern.search(text, at, result):
            calls[fragment], result = at, None
    return [(at, fragment) for at, fragment in tags if calls.get(fragment, at) == at]


def _assign_blank_turns(spans: list[TurnSpan], tags: Tags, blank: list[int]) -> None:
    """Give a turn that shows no tag the first untagged span between its neighbours."""
    # System turns and tools are moved about.
    ordered = [(at, f.turn) for at, f in tags if f.role not in ("", "system", "developer")]
    taken = -1
    for span in spans:
        if span.turns:
            continue
        after = bisect_right(ordered, span.start, key=itemgetter(0))
        earlier = max(taken, ordered[after - 1][1] if after else -1)
        candidates = blank[(first := bisect_left(blank, earlier + 1)) : first + 1]
        if candidates and (after == len(ordered) or candidates[0] < ordered[after][1]):
            span.turns, taken = candidates, candidates[0]


def _joined(text: str, spans: list[TurnSpan]) -> list[Answer]:
    """A header inside a turn, as between gpt-oss's channels, is part of the answer."""

    def touch(first: TurnSpan, second: TurnSpan) -> bool:
        is_headed = "result" not in (first.opener, second.opener)
        return is_headed and not text[first.stop : second.opening].strip()

    answers: list[Answer] = []
    for before, span, after in zip([None, *spans], spans, [*spans[1:], None], strict=False):
        follows = before and before.turns and touch(before, span)
        # A turn that only calls a tool may still show an empty text before the call.
        if not span.turns and after and touch(span, after):
            span.turns = after.turns[:1]
        if not span.turns:
            continue
        turns, start = tuple(dict.fromkeys(span.turns)), span.start
        if follows and answers[-1].turns == turns:
            start = answers.pop().start
        answers.append(Answer(start, span.stop, turns, span.has_end))
    return answers


def _unlocated(turn: int, cause: str) -> BadRecord:
    return BadRecord(
        f"has an answer, in turn {turn + 1}, that cannot be located: {cause} there. Change the "
        f"turns around it, or set {named('chat_template')}."
    )
