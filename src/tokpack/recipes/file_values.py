"""Convert the nodes of a recipe file to the values of options.

YAML would guess the values' types, but each option knows its own.

    typed               YAML's guess    here
    share: 020          16              20.0, as the flag reads it
    text_column: no     False           "no"
    dedup: no           False           False

Only a value with no declared type, such as a template's argument, is still guessed.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from tokpack.core.errors import (
    TokpackError,
    named,
    option_context,
    shorten,
    warn,
)
from tokpack.core.options import SWITCH_WORDS, Option, from_text, kinds_of
from tokpack.recipes.parts import ENCODINGS
from tokpack.sources.filters import Filters, is_condition
from tokpack.storage.urls import join_location

# YAML 1.1 takes 1e-3 for text, though JSON and its writers mean a number.
JSON_EXPONENT = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?[eE][-+]?\d+$")
_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map"}
# Names that YAML would read as numbers: 020, 1:30 and 2024_10.
_NOT_A_NUMBER = re.compile(r"^[-+]?0\d|:|_(?!\d{3}(?!\d))")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([^{}]*)\})")
_ESCAPE = re.compile(r"\\[nrt](?![a-z])")
# A comment where the value should be, and one that looks like the value's end, as in `vol #2`.
_COMMENT = re.compile(r" +(#[^\r\n\0]*)")
_TRAILING_COMMENT = re.compile(r" (#(?![^\W\d])[^\s\0][^\r\n\0]*)")


class FileValues:
    def __init__(self, name: str, folder: Path, is_generated: bool) -> None:
        self._name, self._folder, self._is_generated = name, folder, is_generated
        self._yaml = yaml.constructor.SafeConstructor()

    def by_key(self, node: yaml.MappingNode) -> dict[str, yaml.Node]:
        """A mapping's values by their keys as typed, including those that `<<` merges in."""
        self._yaml.flatten_mapping(node)
        return {key.value: value for key, value in node.value}

    def keywords(
        self, nodes: Mapping[str, yaml.Node], declared: Mapping[str, Option]
    ) -> dict[str, Any]:
        keywords = {}
        for name, node in nodes.items():
            with option_context(name):
                try:
                    keywords[name] = self._value(name, node, declared)
                except ValueError as wanted:
                    found = f", not {shorten(node.value)}" if isinstance(node.value, str) else ""
                    raise TokpackError(f"{named(name)} must be {wanted}{found}.") from None
        return keywords

    def _value(self, name: str, node: yaml.Node, declared: Mapping[str, Option]) -> Any:
        option = declared.get(name)
        if option is None or _tag(node) not in _PLAIN_TAGS:
            return self._typed(node, Any)
        if option.holds == "parts" and isinstance(node, yaml.MappingNode):
            return {key: self._part(key, part, declared) for key, part in self.by_key(node).items()}
        value = self._converted(name, node, option)
        if option.holds == "paths":
            return self._located(value)
        return (
            self._path_or_name(name, value, option.presets)
            if option.holds == "path or name"
            else value
        )

    def _part(self, name: str, node: yaml.Node, declared: Mapping[str, Option]) -> dict[str, Any]:
        nodes = self.by_key(node) if isinstance(node, yaml.MappingNode) else {"data_files": node}
        # A part may name another builder, and take that one's options.
        others = {k: v for kind in ENCODINGS.values() for k, v in kind.declared().items()}
        with option_context(name):
            return self.keywords(nodes, others | dict(declared))

    def _converted(self, name: str, node: yaml.Node, option: Option) -> Any:
        kind, is_scalar = option.annotation, isinstance(node, yaml.ScalarNode)
        if kind == Filters:
            return self._filters(node)
        if kind is Any and option.holds != "values" and (option.holds == "paths" or is_scalar):
            kind = str
        if not is_scalar:
            return self._typed(node, kind)
        if _tag(node) == "null":
            if option.flag_type is str:
                self._warn_of_comment(node)
            # If the option cannot be None, YAML's bare word is a name, such as a column's.
            is_name = kind is str and option.default and node.value.isalpha()
            return node.value if is_name and not is_json(self._name) else None
        if option.means_none(node.value):
            return None
        if option.cli == "repeated" and not option.convert and not _is_loose(kind):
            return [self._typed(node, option.flag_type)]
        if str in option.kinds and option.holds == "values":
            self._warn_of_escape(node)
        if option.kinds[0] in (int, float) and not _is_loose(kind):
            return option.parse(name, node.value)
        # A script's option with no type is text if its default is.
        is_text = isinstance(option.default, str) and object in option.kinds
        return self._typed(node, str if is_text else kind)

    def _typed(self, node: yaml.Node, annotation: Any) -> Any:
        """Convert a node. For a list or a mapping, `annotation` may be the type of one item."""
        kind, is_loose = kinds_of(annotation)[0], _is_loose(annotation)
        inner = [item for item in get_args(kind) if item is not ...]
        if _tag(node) not in _PLAIN_TAGS:
            return self._yaml.construct_object(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            item = inner[0] if len(set(inner)) == 1 else str if kind is str else Any
            item = Any if is_loose and item is str else item
            return [self._typed(each, item) for each in node.value]
        if isinstance(node, yaml.MappingNode):
            key, item = inner if len(inner) == 2 else (str, str) if kind is str else (Any, Any)
            return {_key(k, key): self._typed(v, item) for k, v in self.by_key(node).items()}
        if _is_bare(node) and node.value.startswith(("“", "‘", "„", "\xa0")):
            problem = "starts with a curly quote or a no-break space, which is read as part of it"
            self._warn(node, f"{shorten(node.value)} {problem}.")
        if kind is str and not is_loose:
            self._warn_of_comment(node)
        elif _tag(node) == "null":
            return None
        elif kind is Path:
            return Path(self._located(node.value))
        elif kind in (int, float, bool) or get_origin(kind) is Literal:
            try:
                return from_text(node.value, kind)
            except ValueError:
                if not is_loose:
                    raise
                return self._inferred(node)
        elif _tag(node) == "timestamp" and getattr(kind, "__module__", "") == "datetime":
            return self._yaml.construct_object(node)
        elif is_loose or not inner:
            return self._inferred(node)
        return node.value

    def _inferred(self, node: yaml.Node) -> Any:
        tag, text = _tag(node), node.value
        if tag == "bool":
            value = SWITCH_WORDS.get(text.lower(), text)
            if (word := str(value).lower()) != text.lower():
                self._warn(
                    node, f'{text} is read as {word}. Type {word}, or "{text}" for the text.'
                )
            return value
        if tag in ("int", "float") and not _NOT_A_NUMBER.search(text):
            return self._yaml.construct_object(node)
        # A stored recipe.yaml may hold the string "1e3" without quotes.
        if _is_bare(node) and JSON_EXPONENT.match(text) and not self._is_generated:
            return float(text)
        return text

    def _filters(self, node: yaml.Node) -> Any:
        """Read filters as strings, except for the value in a (column, operator, value)."""
        if not isinstance(node, yaml.SequenceNode):
            return None if _tag(node) == "null" else self._typed(node, str)
        if is_condition([item.value for item in node.value]):
            column, operator, operand = node.value
            return [column.value, operator.value, self._operand(operand)]
        return list(map(self._filters, node.value))

    def _operand(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return list(map(self._operand, node.value))
        # As in the text of a filter, `no` is a language and not false.
        is_word = _tag(node) == "bool" and node.value.lower() not in ("true", "false")
        return node.value if is_word else self._typed(node, Any)

    def _located(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {split: self._located(paths) for split, paths in value.items()}
        if isinstance(value, list):
            return list(map(self._located, value))
        if not isinstance(value, str) or not value:
            return value
        path = _expanded(value)
        if "://" in path:
            return path
        # The system follows `..` from where a linked folder really lies.
        path = os.path.normpath(join_location(self._folder.resolve(), path))
        is_set = any((found[1] or found[2]) in os.environ for found in _VARIABLE.finditer(value))
        if is_set and not _VARIABLE.match(value) and not _exists(path):
            warn(f"{self._name}: {shorten(value)} is not expanded, as no variable starts it.")
        return path

    def _path_or_name(self, name: str, value: Any, presets: Iterable[str]) -> Any:
        if isinstance(value, list):
            return [self._path_or_name(name, item, presets) for item in value]
        if not isinstance(value, str):
            return value
        beside = self._folder / value
        if value in presets:
            return self._located(value) if beside.is_file() else value
        if _exists(beside) or value.endswith(".py") or _expanded(value) != value:
            return self._located(value)
        if _exists(value):  # Its loader would prefer this local path to the name.
            raise TokpackError(
                f"{named(name)} is {shorten(value)}, which lies in the current folder and not beside "
                "the recipe file. Give its path from that file. For a name on the Hub, run from "
                "another folder."
            )
        return value

    def _warn_of_comment(self, node: yaml.Node) -> None:
        pattern, end = _TRAILING_COMMENT if node.value else _COMMENT, node.end_mark
        if _is_bare(node) and (found := pattern.match(end.buffer or "", end.index)):
            whole = f"{node.value} {found[1]}".strip().replace("'", "''")
            self._warn(
                node,
                f"# starts a comment, so the value is {shorten(node.value) if node.value else 'empty'}. "
                f"If that is part of it, put quotes around it: '{whole}'.",
            )

    def _warn_of_escape(self, node: Any) -> None:
        is_literal = node.style in (None, "'") and not self._is_generated
        if is_literal and (found := _ESCAPE.search(node.value)):
            self._warn(
                node,
                f"{found[0]} is a backslash and a letter. For a line break or a tab, put double "
                f'quotes around the value, as in "{found[0]}".',
            )

    def _warn(self, node: yaml.Node, message: str) -> None:
        warn(f"{self._name}, line {node.start_mark.line + 1}: {message}")


def _expanded(path: str) -> str:
    """Expand `~`, and variables if the path starts with one. A file named `$a` is `./$a`."""

    def setting(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1] or found[2])):
            raise TokpackError(
                f"The variable {shorten(found[0])} is not set. Set it, or for a file of that name "
                "start the path with ./"
            )
        return value

    path = _VARIABLE.sub(setting, path) if _VARIABLE.match(path) else path
    return os.path.expanduser(path)  # noqa: PTH111 (Path would fold the // of a URL)


def _exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path raises for a template, which is too long)


def _is_loose(annotation: Any) -> bool:
    """Whether the annotation allows values of several types."""
    kinds = [kind for kind in kinds_of(annotation) if kind is not type(None)]
    return len(kinds) != 1 or kinds[0] in (Any, object)


def _key(text: str, kind: Any) -> Any:
    if kind is Any:
        return int(text) if re.fullmatch(r"0|-?[1-9]\d{0,30}", text) else text
    return from_text(text, kind)


def _tag(node: yaml.Node) -> str:
    return node.tag.removeprefix("tag:yaml.org,2002:")


def _is_bare(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None


def is_json(path: str | Path) -> bool:
    return os.fspath(path).lower().endswith(".json")
