"""Draft a schema from answers: first each value's kind, and then the slots that it needs."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tokpack.chat.conversations import Note
from tokpack.core.errors import TokpackError, shorten
from tokpack.processors.scaffold.normalizer import Normalizer, blank
from tokpack.processors.scaffold.schema import MAX_BYTES, MAX_SLOTS, Node, walk

CONTAINERS = frozenset({"object", "array"})
_KINDS = {
    dict: "object",
    list: "array",
    str: "short",
    bool: "boolean",
    int: "number",
    float: "number",
}
_SAMPLE_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "number": [0]}
_HEAD_BYTES = 1024  # For what a schema has beside its sections.
_MAX_KEYS = 1024
_SHORT_CHARACTERS = 64  # A longer string is free text.


@dataclass
class Draft:
    """What is known of one value. Answers add no kind and no key to a declared value."""

    path: str = ""
    kinds: Counter[str] = field(default_factory=Counter)
    fields: dict[str, "Draft"] = field(default_factory=dict)
    items: "Draft | None" = None
    choices: list[Any] = field(default_factory=list)
    length: int = 1
    nullable: bool = False
    is_declared: bool = False
    is_required: bool = False
    # The JSON Schema allows null. `nullable` may be set only to make room.
    takes_null: bool = False
    is_optional: bool = False  # The key may be absent, and no null or default stands for that.
    default: Any = None
    is_text: bool = False
    is_shuffled: bool = False  # Some answer has the keys in another order than `fields`.
    seen: int = 0
    objects: int = 0  # How often the value was an object, to tell which keys were left out.

    def observe(self, value: Any) -> None:
        """A value that frozen quotes or brackets would spoil is made nullable, which unfreezes them."""
        self.seen += 1
        if value is None:
            self.nullable |= not self.is_declared
            self.is_optional &= not self.takes_null  # `decode` must keep a null that answers have.
            return
        if not self.is_declared:
            self.kinds[kind_of(value)] += 1
        elif kind_of(value) not in self.kinds:
            return
        if isinstance(value, dict):
            self._observe_object(value)
        elif isinstance(value, list):
            self._observe_array(value)
        elif isinstance(value, str) and (text := value.strip()):
            self.is_text |= len(text) > _SHORT_CHARACTERS
            self.nullable |= not text[0].isalnum()  # As in the token ` "(`.

    def sections(self) -> dict[str, Any]:
        """The sections of a schema in which each leaf has one slot."""
        sections = self._fields()
        nodes: list[Any] = [node for _, node in walk({"fields": sections})]
        if self._is_any_shuffled() and not any("nullable" in node for node in nodes):
            # Only a schema with a nullable value puts keys in order. It costs a bare value nothing.
            leaves = (node for node in nodes if "slots" in node)
            min(leaves, key=lambda node: node["kind"] in ("short", "text"))["nullable"] = True
        return sections

    def path_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def _is_any_shuffled(self) -> bool:
        children = [*self.fields.values(), *([self.items] if self.items else [])]
        return self.is_shuffled or any(child._is_any_shuffled() for child in children)

    def _observe_object(self, value: dict[str, Any]) -> None:
        self.objects += 1
        if not self.is_declared and not value.keys() <= self.fields.keys():
            self._add_keys(list(value))
        known = [key for key in value if key in self.fields]
        self.is_shuffled |= known != [key for key in self.fields if key in value]
        for key, child in self.fields.items():
            if key in value or child.default is not None:
                child.observe(value.get(key, child.default))

    def _add_keys(self, keys: list[str]) -> None:
        """Each new key goes after the key that it follows in this answer."""
        if len(self.fields.keys() | keys) > _MAX_KEYS:
            raise TokpackError(
                f"The answers have over {_MAX_KEYS:,} different keys in {shown(self.path)}, and a "
                "template has fixed keys. Write such pairs as an array of objects."
            )
        order = list(self.fields)
        for index, key in enumerate(keys):
            if key not in self.fields:
                order.insert(order.index(keys[index - 1]) + 1 if index else 0, key)
        self.fields = {key: self.fields.get(key) or Draft(self.path_of(key)) for key in order}

    def _observe_array(self, value: list[Any]) -> None:
        self.items = self.items or Draft(f"{self.path}[]")
        self.length = max(self.length, len(value))
        for item in value:
            self.items.observe(item)
        if value:
            self.nullable |= _is_empty(value[-1])  # `decode` would take it for padding.
            if kind_of(value[0]) == "number":
                self.items.nullable |= str(value[0]).startswith("-")  # As in the token ` [-`.

    def _fields(self) -> dict[str, Any]:
        for child in self.fields.values():
            child.nullable |= child.seen < self.objects and not child.is_required
        return {key: child._node() for key, child in self.fields.items()}

    def _node(self) -> dict[str, Any]:
        commonest = max(self.kinds, key=self.kinds.__getitem__, default=None)
        node: dict[str, Any]
        if commonest == "object" and self.fields:
            node = {"kind": "object", "fields": self._fields()}
        elif commonest == "array" and self.items:
            node = {"kind": "array", "length": self.length, "items": self.items._node()}
        else:
            scalars = self.kinds.keys() - CONTAINERS
            kind = next(iter(scalars)) if len(scalars) == 1 else "short"
            # Slots that hold their own quotes take any value.
            self.nullable |= bool(self.kinds) and len(scalars) != 1
            node = {"kind": "text" if kind == "short" and self.is_text else kind, "slots": 1}
        if self.nullable:
            node["nullable"] = True
        if self.is_optional:
            node["optional"] = True
        if self.default is not None:
            node["default"] = self.default
        return node


class SlotMeter(Normalizer):
    """A normalizer that writes no padding, but raises each leaf's slots to what its value needs."""

    def measure(self, value: Any, node: Node, space: str = " ") -> None:
        self.write(value, node, lambda *_: None, space=space)

    def measure_unseen(self, draft: Draft, node: Node, spaces: tuple[str, ...] = (" ",)) -> None:
        """Make room for the template's blanks, and for choices that no answer may have made."""
        for key, child in node.get("fields", {}).items():
            self.measure_unseen(draft.fields[key], child)
        if "items" in node and draft.items:
            self.measure_unseen(draft.items, node["items"], (" ", ""))
        if draft.default is not None:
            self.measure(draft.default, node)
        if "slots" in node:
            for value in [blank(node), *_SAMPLE_VALUES.get(node["kind"], [""]), *draft.choices]:
                for space in spaces:
                    self.measure(value, node, space)

    def _padded(self, text: str, length: int, node: Any, note: Note, name: str) -> str:
        if "slots" in node:
            # Punctuation at its end would share a token with what follows.
            needs_fill = node["kind"] == "text" or not text[-1].isalnum()
            node["slots"] = max(node["slots"], length + needs_fill)
        return text


def slots_by_path(node: Node, path: str = "") -> Counter[str]:
    """Each leaf's slots, over all the items of the arrays around it. Too many are refused."""
    slots = Counter({path: node["slots"]} if "slots" in node else {})
    for key, child in node.get("fields", {}).items():
        slots.update(slots_by_path(child, f"{path}.{key}" if path else key))
    if "items" in node:
        each = slots_by_path(node["items"], f"{path}[]")
        slots.update({leaf: count * node["length"] for leaf, count in each.items()})
    if slots.total() > MAX_SLOTS:
        raise TokpackError(
            f"A template would need over {MAX_SLOTS:,} slots for {shown(path)}, which is past the "
            "limit. Shorten its arrays or strings."
        )
    return slots


def check_size(sections: dict[str, Any]) -> None:
    """Refuse, with a path, the sections that `load_schema` would find too large."""
    slots_by_path({"fields": sections})
    sizes = {key: len(json.dumps([{key: node}], indent=2)) for key, node in sections.items()}
    if sum(sizes.values()) > MAX_BYTES - _HEAD_BYTES:
        raise TokpackError(
            "The schema would be over the limit of 1 MiB. Its largest section is "
            f"{shown(max(sizes, key=sizes.__getitem__))}. Give the answers fewer values."
        )


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "")


def shown(path: str) -> str:
    return shorten(path, 200) if path else "the top level"


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and not value.strip())
