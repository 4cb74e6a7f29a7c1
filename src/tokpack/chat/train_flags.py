"""Flags that say whether a turn is trained on: in the turn, or in a column with one per turn."""

from collections.abc import Collection
from typing import Any

from tokpack.chat.conversations import Message
from tokpack.chat.events import Event
from tokpack.chat.tool_calls import parsed
from tokpack.core.errors import counted, shorten
from tokpack.sources.records import is_null
from tokpack.sources.source import BadRecord

# Each flag, and the value by which it says that a turn is trained on.
TRAIN_FLAGS = {
    **dict.fromkeys(["weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], 1),
    **dict.fromkeys(["train", "training", "trainable", "loss"], 1),
    "masked": 0,
}


def pop_flag(keys: Message, answer: Any = None) -> bool | None:
    """Take a turn's flags out of its keys. Of several, one that masks wins."""
    if name := _partial_flag(keys, answer):
        raise BadRecord(
            f"has a turn with {name}, but a turn is supervised whole or not at all. Remove it."
        )
    if TRAIN_FLAGS.keys().isdisjoint(keys):
        return None
    return all([_is_trained(name, keys.pop(name)) for name in TRAIN_FLAGS if name in keys])  # noqa: C419


def is_flag_column(name: str, value: Any) -> bool:
    is_text = isinstance(value, str) and value.lstrip().startswith("[")
    return name in TRAIN_FLAGS and (is_text or isinstance(value, list)) and parsed(value) != []


def apply_flag_columns(record: dict[str, Any], events: list[Event], kept: Collection[str]) -> None:
    """A kept column of another length is left to the trainer, for which it may flag tokens."""
    for name, value in record.items():
        if not is_flag_column(name, value):
            continue
        turns, flags = dict.fromkeys(event.turn for event in events), parsed(value)
        if not (isinstance(flags, list) and len(flags) == len(turns)):
            if name in kept:
                continue
            raise BadRecord(
                f"has {shorten(value, 40)} in {name!r}, and {counted(len(turns), 'turn')}. Give a "
                "list with one flag for each turn, or such a list as JSON. If it means something else, "
                "rename the column."
            )
        for turn, flag in zip(turns, flags, strict=True):
            if not is_null(flag):
                turn.is_trained = _is_trained(name, flag) and turn.is_trained is not False


def _is_trained(name: str, value: Any) -> bool:
    if value not in (0, 1):
        raise BadRecord(
            f"has a turn whose {name} is {shorten(value, 20)}. Labels cannot weigh a turn, "
            "so give 0 or 1, or false or true."
        )
    return bool(value == TRAIN_FLAGS[name])


def _partial_flag(keys: Message, answer: Any) -> str | None:
    """axolotl flags ranges of an answer's text, or its content items."""
    for item in answer if isinstance(answer, list) else ():
        for name in item.keys() & TRAIN_FLAGS.keys() if isinstance(item, dict) else ():
            if item[name] == 1 - TRAIN_FLAGS[name]:
                return f"{name} in a part"
    return next(filter(keys.get, ("train_detail", "training_detail")), None)
