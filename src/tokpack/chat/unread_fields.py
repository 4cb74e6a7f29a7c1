"""Names in a record that nothing reads. Tools spell a field in too many ways to know them all."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tokpack.chat.conversations import REASONING, RESULT_ROLES, Conversation, Message, Unread
from tokpack.core.ledger import UNREAD_COLUMNS
from tokpack.sources.records import Records, is_null

KEYS = "did not read these keys of turns"
ROLES = "took no turn of these unknown roles for an answer"

_SIZED = (str, list, dict)
# Other checks tell if the template leaves these out.
_USUAL_KEYS = {"role", "content", "tool_calls"}
_KEYS_OF_RESULTS = {"name", "tool_call_id"}


def is_blank(value: Any) -> bool:
    return not value if isinstance(value, _SIZED) else is_null(value)


def keys_beside(fields: dict[str, Any], read: Iterable[str]) -> Unread:
    return {(KEYS, key) for key in fields.keys() - read if not is_blank(fields[key])}


def own_keys(message: Message) -> Unread:
    """The keys of a message that only a template can use."""
    read = _USUAL_KEYS
    if message["role"] in RESULT_ROLES:
        read = read | _KEYS_OF_RESULTS
    elif message["role"] == "assistant" and isinstance(
        thought := message.get("reasoning_content"), str
    ):
        read = read | {name for name in REASONING if message.get(name) == thought}
    return keys_beside(message, read)


def add_unrendered_keys(
    conversation: Conversation, reads: Callable[[Conversation, str, str], bool]
) -> None:
    for message in conversation.messages:
        if len(message) > 2:
            for phrase, key in own_keys(message):
                if not reads(conversation, message["role"], key):
                    conversation.unread.add((phrase, key))


def count_unread(records: Records, found: dict[int, Unread]) -> None:
    names: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for columns, count in Counter(map(records.unread.__getitem__, found)).items():
        names[UNREAD_COLUMNS].update(dict.fromkeys(columns, count))
    for unread in found.values():
        for phrase, name in unread:
            if phrase != UNREAD_COLUMNS or name not in records.paths:
                names[phrase][name] += 1
    for phrase, counts in names.items():
        records.count_unread(phrase, counts)
