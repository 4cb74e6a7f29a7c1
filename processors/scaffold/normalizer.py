"""Pad an answer's values to their slots, and take the padding off again.

    {"item": "tea ", "price": 2.5}   <->   {"item": "tea~~~", "price": 2.5~}      ~ is the fill token

A bare value's fill tokens stand outside any string, so such an answer is JSON once they are removed.
So do those of a nullable value, whose quotes or brackets are among its slots:

    {"note": "tea"~, "tags": ["a~", "b~"]~}     {"note": null~~~, "tags": null~~~~~~~~~}
"""

import functools
import json
import math
import re
from typing import Any

from tokpack.chat.conversations import Note
from tokpack.core.errors import counted, first_line, shorten
from tokpack.processors.scaffold.outline import NUMBER, InvalidAnswer, Outliner, check_numbers
from tokpack.processors.scaffold.schema import Node, Schema, walk
from tokpack.tokenizing.token_bytes import adds_space
from tokpack.tokenizing.tokenizer import Tokenizer

_UNDECLARED: Node = {"kind": None}
_IN_NULLABLE = "is_in_nullable"  # Marks the node of a nullable value while its inside is written.
_NUMBER = re.compile(f"({NUMBER})")
_PUNCTUATION = re.compile(r"[\s\[\],]*")
_OUTLINER = Outliner(numbers={})
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class Normalizer:
    def __init__(self, schema: Schema, tokenizer: Tokenizer, block_size: int) -> None:
        self._schema, self._tokenizer, self._block_size = schema, tokenizer, block_size
        self._adds_space = adds_space(tokenizer)
        self._completes_keys = schema.has_nullable
        self._spaced_fill = f" {schema.fill_token}"
        self._spaced_end = re.compile(f' (?:{re.escape(schema.fill_token)})++(?=")')
        self._has_defaults = any("default" in node for _, node in walk(schema.root))
        # Caches by a node's id, and for blanks also by the space before them.
        self._sizes: dict[int, int] = {}
        self._blanks: dict[tuple[int, str], str] = {}

    def without_markers(self, text: str) -> str:
        for marker in (*self._schema.remove, self._schema.fill_token):
            text = text.replace(marker, "")
        return text

    def normalize(self, text: str, note: Note) -> str:
        """Pad an answer's object, and keep the text around it."""
        if self._spaced_fill in text:  # A space before old fill tokens is no part of the value.
            text = self._spaced_end.sub("", text)
        before, answer, after = parse(self.without_markers(text))
        return before + self.write(answer, self._schema.root, note) + after

    def write(self, value: Any, node: Node, note: Note, name: str = "", space: str = " ") -> str:
        """Write a value that follows `space`. One of another type than its node's is not padded."""
        if node.get("nullable"):
            # Without a space, the first item of an array would share a token with the bracket.
            return ("" if space else " ") + self._nullable(value, node, note, name)
        if isinstance(value, dict):
            fields = node.get("fields", {})
            if self._completes_keys or self._has_defaults:
                value = self._completed(value, fields, note)
            members = (
                f"{_to_json(key)}: {self.write(item, fields.get(key, _UNDECLARED), note, key)}"
                for key, item in value.items()
            )
            return "{" + ", ".join(members) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(self._items(value, node, note, name)) + "]"
        kind, is_string = node["kind"], isinstance(value, str)
        if is_string and kind == "numbers":
            return _to_json(_formatted(value.strip(), node, note, name))
        if is_string and (stripped := value.strip()) != value:
            note("stripped_values", f"has white space around {shorten(name)}, which is removed")
            value = stripped
        text = _to_json(value)
        if is_string and kind in ("text", "short"):
            length = self._length(' "', text[1:-1])
            return self._padded(text[:-1], length, node, note, name) + '"'
        if not is_string and kind in ("number", "boolean"):
            length = self._length('":' if space else " [", space + text)
            return self._padded(text, length, node, note, name)
        return text

    def _items(self, values: list[Any], node: Node, note: Note, name: str) -> list[str]:
        inner, room = node.get("items", _UNDECLARED), node.get("length", len(values))
        if len(values) > room:
            found = counted(len(values), "item")
            note("slot_overruns", f"has {found} in {shorten(name)}, which has room for {room:,}")
        items = [
            self.write(item, inner, note, name, " " if index else "")
            for index, item in enumerate(values + [blank(inner)] * (room - len(values)))
        ]
        if values and "items" in node and not node.get(_IN_NULLABLE):
            key = id(inner), " " if len(values) > 1 else ""
            if key not in self._blanks:
                self._blanks[key] = self.write(blank(inner), inner, lambda *_: None, name, key[1])
            if items[len(values) - 1] == self._blanks[key]:
                problem = f"has a blank last item in {shorten(name)}, which decode drops"
                note("stripped_values", problem)
        return items

    def _completed(self, value: dict[str, Any], fields: Node, note: Note) -> dict[str, Any]:
        """An object in the schema's order, with a default or null for each missing key."""
        known = {}
        for key, node in fields.items():
            if key in value or "default" in node:
                known[key] = value[key] if key in value else node["default"]
            elif self._completes_keys:
                known[key] = None
                if not node.get("optional"):
                    note("keys_written_as_null", "")
        return known | value

    def _nullable(self, value: Any, node: Node, note: Note, name: str) -> str:
        inner = _UNDECLARED if "slots" in node else {**node, "nullable": False, _IN_NULLABLE: True}
        if isinstance(value, list) and len(value) < inner.get("length", 0):
            inner = {**inner, "length": len(value)}  # Its bracket can close early.
        text = self.write(value, inner, note, name)
        return self._padded(text, self._length('":', " " + text), node, note, name)

    def _size(self, node: Node) -> int:
        """The slots of a nullable value that names none: its padded tokens, and a fill token."""
        if id(node) not in self._sizes:
            plain = {**node, "nullable": False}
            text = self.write(blank(plain), plain, lambda *_: None)
            self._sizes[id(node)] = self._length('":', " " + text) + 1
        return self._sizes[id(node)]

    def _padded(self, text: str, length: int, node: Node, note: Note, name: str) -> str:
        slots = size = node.get("slots") or self._size(node)
        if node["kind"] == "text" and length >= slots:
            # Free text always ends in a fill token, which is how a model says that it is done.
            size = (length // self._block_size + 1) * self._block_size
        elif length >= slots and node.get("nullable") and not text[-1].isalnum():
            # A fill token keeps its quote or bracket from sharing a token with the comma.
            text, length = text + self._schema.fill_token, length + 1
        if max(length, size) > slots:
            found, room = counted(length, "token"), counted(slots, "slot")
            note("slot_overruns", f"has {found} in {shorten(name)}, which has {room}")
        return text + self._schema.fill_token * (size - length)

    def _length(self, lead: str, text: str) -> int:
        """Count a text's tokens, after `lead` if the tokenizer would add a space to it alone."""
        count = _count_short if len(text) < 64 else _count
        if not self._adds_space:
            return count(self._tokenizer, text)
        return count(self._tokenizer, lead + text) - _count_short(self._tokenizer, lead)


def parse(text: str) -> tuple[str, dict[str, Any], str]:
    """What precedes the object in an answer without fill tokens, the object, and what follows."""
    try:
        data = text.encode()
        outline = _OUTLINER.find(data)
        answer = json.loads(data[outline.start : outline.stop])
    except ValueError as error:
        raise InvalidAnswer(f"is not valid JSON ({first_line(error)})") from None
    return data[: outline.start].decode(), answer, data[outline.stop :].decode()


def blank(node: Node) -> Any:
    """The value of an array's unused items, and of the template's slots."""
    if node.get("nullable"):
        return None
    if node["kind"] == "object":
        return {key: blank(child) for key, child in node["fields"].items()}
    if node["kind"] == "numbers":
        text = format_number("0", node["format"])
        for depth, size in enumerate(reversed(node["shape"])):
            text = "[" + (", " if depth else ",").join([text] * size) + "]"
        return text
    return {"array": [], "text": "", "short": ""}.get(node["kind"])


def unpadded(value: Any, node: Node) -> Any:
    """`value` with its strings stripped, and without the blank items and nulls that only fill slots."""
    if isinstance(value, dict):
        fields = node.get("fields", {})
        return {
            key: unpadded(item, fields.get(key, _UNDECLARED))
            for key, item in value.items()
            if item is not None or not fields.get(key, _UNDECLARED).get("optional")
        }
    if isinstance(value, list):
        items = [unpadded(item, node.get("items", _UNDECLARED)) for item in value]
        if items and "items" in node and not node.get("nullable"):
            unused = unpadded(blank(node["items"]), node["items"])
            while items and items[-1] == unused:
                items.pop()
        return items
    return value.strip() if isinstance(value, str) else value


def format_number(text: str, form: str) -> str:
    return f" {'-' if text[0] == '-' else '+'}{abs(float(text)):{form}}"


def _formatted(text: str, node: Node, note: Note, name: str) -> str:
    check_numbers(text)
    pieces = _NUMBER.split(text)
    numbers = [format_number(piece, node["format"]) for piece in pieces[1::2]]
    room, width = math.prod(node["shape"]), len(format_number("0", node["format"]))
    if len(numbers) > room:
        found = counted(len(numbers), "number")
        note("slot_overruns", f"has {found} in {shorten(name)}, which has room for {room:,}")
    elif max(map(len, numbers), default=0) > width:
        problem = f"has a number in {shorten(name)} that is too wide for {node['format']}"
        note("slot_overruns", problem)
    pieces[1::2] = numbers
    pieces[0::2] = [
        "".join(piece.split()).replace(",[", ", [")
        if _PUNCTUATION.fullmatch(piece)
        else piece.rstrip()
        for piece in pieces[0::2]
    ]
    return "".join(pieces)


def _count(tokenizer: Tokenizer, text: str) -> int:
    return len(tokenizer.encode([text], special_text=False).values)


# Short values repeat from answer to answer.
_count_short = functools.lru_cache(maxsize=2**14)(_count)
