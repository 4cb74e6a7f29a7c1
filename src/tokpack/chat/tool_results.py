"""Match each result to its call, in a way that the template shows.

stored                      call a  call b | result b | result a
a template that shows ids   call a  call b | result b | result a
one that shows none         call a  call b | result a | result b
one call at a time          call a | result a | call b | result b
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby, pairwise

from tokpack.chat.conversations import Note, ToolStyle
from tokpack.chat.events import Event
from tokpack.core.errors import named, shorten
from tokpack.sources.source import BadRecord

Turn = list[Event]


def match_results(turns: list[Turn], style: ToolStyle, note: Note) -> list[Turn]:
    """Reorder the turns for this style, and give their events the ids and names that it needs."""
    calls, arranged, is_split = _Calls(turns), list[Turn](), False
    for are_results, some in groupby(turns, lambda turn: turn[0].kind == "result"):
        if not are_results:
            for turn in some:
                calls.add(turn)
                arranged.append(turn)
            continue
        results = [turn[0] for turn in some]
        has_ids = all(result.call_id is not None for result in results)
        calls.answer(results)
        if not (has_ids and style.links_by_id and style.takes_parallel_calls):
            results = calls.in_order(results)
        if style.takes_parallel_calls or len(calls.latest) < 2:
            arranged += [[result] for result in results]
        else:
            arranged += _one_at_a_time(arranged.pop(), results, calls)
            is_split = True
    if is_split:
        problem = (
            "makes several calls at once. The template takes one at a time, so each follows the "
            "result before it"
        )
        note("conversations_with_calls_split", problem)
    _write_links(calls, style)
    return arranged


class _Calls:
    def __init__(self, turns: list[Turn]) -> None:
        self.all = [event for turn in turns for event in turn if event.kind == "call"]
        self.latest: list[Event] = []  # The calls of the last turn that had any.
        self.of_result: dict[Event, Event] = {}
        self._ids = {_id(call) for call in self.all}
        self._answered: set[Event] = set()
        self._shown = 0  # How many results of `latest` have been put in order.
        self._expects_ids = False
        self._last_named: dict[str, Event] = {}
        self._by_id: dict[str | None, deque[Event]] = {}
        # Under each name, and all under None: first the calls of the latest turn, then earlier ones.
        self._by_name: defaultdict[str | None, deque[Event]] = defaultdict(deque)

    def add(self, turn: Turn) -> None:
        calls = [event for event in turn if event.kind == "call"]
        if calls or turn[0].turn.role == "assistant":
            self._expects_ids = any(_id(call) is not None for call in calls)
        if not calls:
            return
        self.latest, self._shown = calls, 0
        # Some logs number each turn's calls anew, or give them all one id.
        self._by_id |= {_id(call): deque() for call in calls}
        for call in calls:
            self._by_id[_id(call)].append(call)
            self._last_named[_name(call)] = call
        for call in reversed(calls):
            self._by_name[None].appendleft(call)
            self._by_name[_name(call)].appendleft(call)

    def answer(self, results: list[Event]) -> None:
        """Match each result by its id, or else by its function's name, or else by its position."""
        for find in (self._of_id, self._of_name, lambda _: self._waiting(self._by_name.get(None))):
            for result in results:
                if result not in self.of_result and (call := find(result)):
                    self.of_result[result] = call
                    self._answered.add(call)

    def in_order(self, results: list[Event]) -> list[Event]:
        """Sort results into the order of their calls, for a template that shows no ids."""
        numbers: dict[Event | None, int] = {call: n for n, call in enumerate(self.latest)}
        results = sorted(results, key=lambda r: numbers.get(self.of_result.get(r), len(numbers)))
        for call in filter(None, map(self.of_result.get, results)):
            expected = self.latest[min(self._shown, len(self.latest) - 1)]
            if call is not expected:
                raise BadRecord(
                    f"has a result of {shorten(_name(call))} where that of another call, to "
                    f"{shorten(_name(expected))}, is due, and the chat template shows no ids to tell "
                    "them apart. Give each call one result, before the next call is made."
                )
            self._shown += 1
        return results

    def _of_id(self, result: Event) -> Event | None:
        own = result.turn.keys.get("id")  # This may be the message's own id.
        given = own if result.call_id is None else result.call_id
        if given is not None and (calls := self._by_id.get(str(given))):
            return self._waiting(calls) or calls[-1]
        if result.call_id is not None and (self._expects_ids or str(given) in self._ids):
            raise BadRecord(
                f"has a result for the call {shorten(given, 40)}, but no call before it has that id. "
                "Put the result after its call, and give both the same id."
            )
        return None

    def _of_name(self, result: Event) -> Event | None:
        if not (result.name and (calls := self._by_name.get(str(result.name)))):
            return None
        # With none waiting, it is a further result of the last call to that function.
        return self._waiting(calls) or self._last_named[str(result.name)]

    def _waiting(self, calls: deque[Event] | None) -> Event | None:
        while calls and len(calls) > 1 and calls[0] in self._answered:
            calls.popleft()
        return calls[0] if calls and calls[0] not in self._answered else None


def _one_at_a_time(turn: Turn, results: list[Event], calls: _Calls) -> Iterator[Turn]:
    if calls.latest[0] not in turn or len(results) < len(calls.latest):
        raise BadRecord(
            "makes several calls at once, but the chat template takes one at a time, and not each has "
            f"a result of its own right after it. Give each one, or set {named('chat_template')}."
        )
    *stops, _ = (number + 1 for number, event in enumerate(turn) if event.kind == "call")
    for (start, stop), result in zip(pairwise([0, *stops, len(turn)]), results, strict=False):
        yield from (turn[start:stop], [result])
    yield from ([result] for result in results[len(calls.latest) :])


def _write_links(calls: _Calls, style: ToolStyle) -> None:
    """A template may find a result's call by an id that it never prints, so such ids are made unique."""
    for number, call in enumerate(calls.all, 1):
        if not style.prints_ids or (style.needs_ids and _id(call) is None):
            others = {key: value for key, value in call.value.items() if key != "id"}
            call.value = {"id": f"call{number:05}"} | others
    for result, call in calls.of_result.items():
        result.call_id = call.value.get("id", result.call_id)
        result.name = result.name or _name(call)


def _id(call: Event) -> str | None:
    call_id = call.value.get("id")
    return None if call_id in (None, "") else str(call_id)


def _name(call: Event) -> str:
    return call.value["function"]["name"]
