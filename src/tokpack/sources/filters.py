"""Keep records by their other columns, with conditions in the tuple form of `datasets` and pyarrow."""

import datetime
import json
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from tokpack.core.errors import TokpackError, listing, shorten
from tokpack.sources.source import BadRecord

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "in": lambda value, choices: value in choices,
    "not in": lambda value, choices: value not in choices,
}
_QUOTE = r""""(?:\\.|[^"\\])*"|"[^"]*"|'.*?'"""
_AS_TEXT = re.compile(
    rf"\s*({_QUOTE}|.+?)\s*(==|!=|<=|>=|<|>|=|\snot in\s|\sin\s)\s*(.+?)\s*", re.DOTALL
)
# Quotes count only around a whole value, so that an apostrophe opens nothing.
_QUOTED = re.compile(rf"(?<![^\s,\[(])(?:{_QUOTE})(?![^\s,\])])", re.DOTALL)
_ITEM = re.compile(rf"\s*({_QUOTE}|[^,]*?)\s*,", re.DOTALL)
_UNCLEAR_COLUMN = re.compile(r"""[<>=!]|^(["'\s]|$)|\s(in|not)?$|\sin\s""")
_MORE_CONDITIONS = re.compile(r"[<>=]|\s(and|or)\s|&&|\|\|", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")
_WORDS = {"": None, "true": True, "false": False}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Condition(NamedTuple):
    column: str
    operator: str
    operand: Any

    def __str__(self) -> str:
        column = json.dumps(self.column) if _UNCLEAR_COLUMN.search(self.column) else self.column
        return f"{column} {self.operator} {json.dumps(self.operand, ensure_ascii=False)}"

    def holds(self, value: Any) -> bool:
        """As in pyarrow, a null fails every comparison, and is in no list that lacks it."""
        is_list = self.operator.endswith("in")
        choices = self.operand if is_list else [self.operand]
        value = self._like(value, next((c for c in choices if c is not None), None))
        return (is_list or value is not None) and _OPERATORS[self.operator](value, self.operand)

    def _like(self, value: Any, operand: Any) -> Any:
        """Convert `value` to the operand's type. CSV has only text, and an empty cell for null."""
        if value is None or operand is None:
            return value
        like = as_moment(value)
        if like == "" and isinstance(operand, str) and _ISO_DATE.match(operand):
            return None
        if isinstance(like, str) and not isinstance(operand, str):
            with suppress(ValueError):
                text = like.strip().lower()
                like = _WORDS[text] if text in _WORDS else _number(text)
        wanted = str if isinstance(operand, str) else int | float
        if like is not None and not isinstance(like, wanted):
            raise BadRecord(
                f"has {shorten(value, 40)} in {self.column!r}, which cannot be compared with "
                f"{shorten(operand)}. Fix the record or the filter."
            )
        return like


# A record is kept if it meets every condition of some group.
Filters = tuple[tuple[Condition, ...], ...]


def as_filters(value: Any) -> Filters:
    value = () if value is None else value
    if is_condition(value):
        value = [value]
    if not isinstance(value, list | tuple):
        raise _unreadable(value)
    groups = [value] if all(map(is_condition, value)) else value
    for group in groups:
        if not isinstance(group, list | tuple) or not all(map(is_condition, group)):
            raise _unreadable(group)
    return tuple(tuple(map(_condition, group)) for group in groups if group)


def is_condition(value: Any) -> bool:
    is_triple = isinstance(value, list | tuple) and len(value) == 3
    is_named = is_triple and isinstance(value[0], str) and isinstance(value[1], str)
    return isinstance(value, str) or (is_named and value[1] in (*_OPERATORS, "="))


def _condition(given: Any) -> Condition:
    if isinstance(given, str):
        if not (match := _AS_TEXT.fullmatch(given)):
            raise _unreadable(given)
        column = _literal(match[1]) if _QUOTED.fullmatch(match[1]) else match[1]
        symbol = match[2].strip()
        if _MORE_CONDITIONS.search(_QUOTED.sub("", match[3])):
            raise TokpackError(
                f"The filter {shorten(given)} holds more than one condition. Give each as a filter "
                "of its own, or put quotes around a value that is meant as text."
            )
        if not symbol.endswith("in") and _DECIMAL_COMMA.fullmatch(match[3]):
            raise TokpackError(f"The filter {shorten(given)} has a comma. Write 0.9 or 1000.")
        operand = _listed(match[3]) if symbol.endswith("in") else _literal(match[3])
    else:
        column, symbol, operand = given
    if not symbol.endswith("in"):
        if operand is None:
            raise TokpackError(
                f"No value of {column!r} compares with null. Use `in [null]` for that."
            )
        return Condition(column, "==" if symbol == "=" else symbol, _plain(operand))
    if not isinstance(operand, list | tuple | set | frozenset):
        raise _unreadable(given)
    return Condition(column, symbol, tuple(sorted(map(_plain, operand), key=repr)))


def _plain(operand: Any) -> Any:
    operand = as_moment(operand.item() if hasattr(operand, "item") else operand)
    if not isinstance(operand, str | int | float | None):
        raise _unreadable(operand)
    return operand


def as_moment(value: Any) -> Any:
    """A date or a time, or ISO text of one, as text in one form that sorts. Zones become UTC."""
    if isinstance(value, datetime.date):
        value = value.isoformat()
    if isinstance(value, str) and _ISO_DATE.match(value):
        with suppress(ValueError, OverflowError):
            moment = datetime.datetime.fromisoformat(value)
            moment -= moment.utcoffset() or datetime.timedelta()
            return moment.replace(tzinfo=None).isoformat()
    return value


def _number(text: str) -> float:
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _literal(text: str) -> Any:
    """A number, true, false, null, a quoted string, or else the text as it stands."""
    with suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    with suppress(ValueError):
        if "." in text:
            return _number(text)
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def _listed(text: str) -> Any:
    parsed = _literal(text)
    if isinstance(parsed, list):
        return parsed
    # The outer brackets of "[a],[b]" belong to its values.
    if re.fullmatch(r"(?s)\[(?![^\[]*\].).*\]|\((?![^(]*\).).*\)", _QUOTED.sub("", text)):
        text = text[1:-1].strip().removesuffix(",")
    items = _ITEM.findall(f"{text},") if text else []
    if any(item.startswith('"') and not _QUOTED.fullmatch(item) for item in items):
        raise TokpackError(
            f"The list {shorten(text)} of a filter has a quote that does not enclose a whole value. "
            "Close it, and put a comma between values."
        )
    return [_literal(item) for item in items]


def _unreadable(value: Any) -> TokpackError:
    return TokpackError(
        f"Cannot read the filter {shorten(value)}. Write (column, operator, value) or "
        f"'score>=0.9', with one of {listing(_OPERATORS)}."
    )
