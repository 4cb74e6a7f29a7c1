"""The values of a recipe file. YAML would guess their types, but each option knows its own.

    typed               YAML's guess    here
    share: 020          16              20.0, as the flag reads it
    text_column: no     False           "no"
    dedup: no           False           False

Only a value with no declared type, such as a template's argument, is still guessed.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from tokpack.core.errors import TokpackError, blaming, named, shorten, warn
from tokpack.core.options import SWITCH_WORDS, Option, from_text, kinds_of
from tokpack.sources.filters import Filters, is_condition

# The first line of the recipe file that a build leaves in its folder.
WRITTEN_HEAD = "# Build these rows again with: tokpack build recipe.yaml --out OUT\n"
# YAML 1.1 takes 1e-3 for text, though JSON and its writers mean a number.
JSON_EXPONENT = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?[eE][-+]?\d+$")
_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map"}
# What YAML takes for a number, and a reader for a name: 020, 1:30 and 2024_10.
_NO_NUMBER = re.compile(r"^[-+]?0\d|:|_(?!\d{3}(?!\d))")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([^{}]*)\})")
_ESCAPE = re.compile(r"\\[nrt](?![a-z])")
# A comment where the value should be, and one that looks like the value's end, as in `vol #2`.
_COMMENT = re.compile(r" +(#[^\r\n\0]*)")
_CUT_END = re.compile(r" (#(?![^\W\d])[^\s\0][^\r\n\0]*)")


class FileValues:
    def __init__(self, name: str, home: Path, is_written: bool) -> None:
        self._name, self._home, self._is_written = name, home, is_written
        self._yaml = yaml.constructor.SafeConstructor()

    def entries(self, node: yaml.MappingNode) -> dict[str, yaml.Node]:
        """By their keys as typed, with those that `<<` merges in."""
        self._yaml.flatten_mapping(node)
        return {_text(key): value for key, value in node.value}

    def keywords(
        self, entries: Mapping[str, yaml.Node], declared: Mapping[str, Option]
    ) -> dict[str, Any]:
        keywords = {}
        for name, node in entries.items():
            with blaming(name):
                try:
                    keywords[name] = self._value(name, node, declared)
                except ValueError as wanted:
                    found = f", not {shorten(node.value)}" if _is_scalar(node) else ""
                    raise TokpackError(f"{named(name)} must be {wanted}{found}.") from None
        return keywords

    def _value(self, name: str, node: yaml.Node, declared: Mapping[str, Option]) -> Any:
        option = declared.get(name)
        if option is None or _tag(node) not in _PLAIN_TAGS:
            return self._typed(node, Any)
        if option.holds == "parts" and isinstance(node, yaml.MappingNode):
            return {
                key: self._part(key, part, declared) for key, part in self.entries(node).items()
            }
        value = self._unlocated(name, node, option)
        if option.holds == "paths":
            return self._located(value)
        if option.holds == "path or name" and isinstance(value, str):
            return self._path_or_name(name, value, option.presets)
        return value

    def _part(self, name: str, node: yaml.Node, declared: Mapping[str, Option]) -> dict[str, Any]:
        entries = self.entries(node) if isinstance(node, yaml.MappingNode) else {"data_files": node}
        with blaming(name):
            return self.keywords(entries, declared)

    def _unlocated(self, name: str, node: yaml.Node, option: Option) -> Any:
        kind = option.annotation
        if kind == Filters:
            return self._filters(node)
        if (
            kind is Any
            and option.holds != "values"
            and (option.holds == "paths" or _is_scalar(node))
        ):
            kind = str
        if not isinstance(node, yaml.ScalarNode):
            return self._typed(node, kind)
        if _tag(node) == "null":
            if option.flag_type is str:
                self._warn_of_comment(node)
            # Where None is no value, the word can only be a name, as of a column.
            return node.value if kind is str and option.default and node.value.isalpha() else None
        if option.means_none(node.value):
            return None
        if option.cli == "repeated" and not option.convert and not _is_loose(kind):
            return [self._typed(node, option.flag_type)]
        if str in option.kinds and option.holds == "values":
            self._warn_of_escape(node)
        if option.kinds[0] in (int, float) and not _is_loose(kind):
            return option.parse(name, node.value)
        # A script's option with no type is text if its default is.
        return self._typed(
            node, str if isinstance(option.default, str) and object in option.kinds else kind
        )

    def _typed(self, node: yaml.Node, annotation: Any) -> Any:
        """`annotation` may be that of one item, where a list or a mapping holds several."""
        kind, is_loose = kinds_of(annotation)[0], _is_loose(annotation)
        inner = [item for item in get_args(kind) if item is not ...]
        if _tag(node) not in _PLAIN_TAGS:
            return self._yaml.construct_object(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            item = inner[0] if len(set(inner)) == 1 else str if kind is str else Any
            return [
                self._typed(each, Any if is_loose and item is str else item) for each in node.value
            ]
        if isinstance(node, yaml.MappingNode):
            key, item = inner if len(inner) == 2 else (str, str) if kind is str else (Any, Any)
            return {_key(k, key): self._typed(v, item) for k, v in self.entries(node).items()}
        if kind is str and not is_loose:
            self._warn_of_comment(node)
        elif _tag(node) == "null":
            return None
        elif kind is Path:
            return Path(self._located(_text(node)))
        elif kind in (int, float, bool) or get_origin(kind) is Literal:
            try:
                return from_text(_text(node), kind)
            except ValueError:
                if not is_loose:
                    raise
                return self._guessed(node)
        elif _tag(node) == "timestamp" and getattr(kind, "__module__", "") == "datetime":
            return self._yaml.construct_object(node)
        elif is_loose or not inner:
            return self._guessed(node)
        return _text(node)

    def _guessed(self, node: yaml.Node) -> Any:
        tag, text = _tag(node), _text(node)
        if tag == "bool":
            value = SWITCH_WORDS.get(text.lower(), text)
            if text.lower() not in ("true", "false"):
                word = str(value).lower()
                self._warn(
                    node, f'{text} is read as {word}. Type {word}, or "{text}" for the text.'
                )
            return value
        if tag in ("int", "float") and not _NO_NUMBER.search(text):
            return self._yaml.construct_object(node)
        # Earlier builds wrote the text "1e3" without quotes.
        if _is_bare(node) and JSON_EXPONENT.match(text) and not self._is_written:
            return float(text)
        return text

    def _filters(self, node: yaml.Node) -> Any:
        """All is text, but for the value of a (column, operator, value)."""
        if not isinstance(node, yaml.SequenceNode):
            return None if _tag(node) == "null" else self._typed(node, str)
        if is_condition([item.value for item in node.value]):
            column, operator, operand = node.value
            return [_text(column), _text(operator), self._operand(operand)]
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
        path = posixpath.normpath(posixpath.join(self._home.resolve().as_posix(), path))
        is_set = any((found[1] or found[2]) in os.environ for found in _VARIABLE.finditer(value))
        if is_set and not _VARIABLE.match(value) and not _exists(path):
            warn(f"{self._name}: {shorten(value)} is taken as it stands, as no variable opens it.")
        return path

    def _path_or_name(self, name: str, value: str, presets: Iterable[str]) -> str:
        beside = self._home / value
        if value in presets:
            return self._located(value) if beside.is_file() else value
        if _exists(beside) or value.endswith(".py") or _expanded(value) != value:
            return self._located(value)
        if _exists(value):  # Whatever opens it would take that one.
            raise TokpackError(
                f"{named(name)} is {shorten(value)}, which lies in the current folder and not beside "
                "the recipe file. Give its path from that file. For a name on the Hub, run from "
                "another folder."
            )
        return value

    def _warn_of_comment(self, node: yaml.Node) -> None:
        pattern, end = _CUT_END if node.value else _COMMENT, node.end_mark
        if _is_bare(node) and (found := pattern.match(end.buffer or "", end.pointer)):
            whole = f"{node.value} {found[1]}".strip().replace("'", "''")
            self._warn(
                node,
                f"# starts a comment, so the value is {shorten(node.value) if node.value else 'empty'}. "
                f"If that is part of it, put quotes around it: '{whole}'.",
            )

    def _warn_of_escape(self, node: yaml.ScalarNode) -> None:
        is_literal = node.style in (None, "'") and not self._is_written
        if is_literal and (found := _ESCAPE.search(node.value)):
            self._warn(
                node,
                f"{found[0]} is a backslash and a letter. For a line break or a tab, put double "
                f'quotes around the value, as in "{found[0]}".',
            )

    def _warn(self, node: yaml.Node, message: str) -> None:
        warn(f"{self._name}, line {node.start_mark.line + 1}: {message}")


def _expanded(path: str) -> str:
    """With its variables, if it opens with one. A build writes a file named `$a` as `./$a`."""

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
    """Whether it allows values of several types."""
    kinds = [kind for kind in kinds_of(annotation) if kind is not type(None)]
    return len(kinds) != 1 or kinds[0] in (Any, object)


def _key(text: str, kind: Any) -> Any:
    if kind is Any:
        return int(text) if re.fullmatch(r"0|-?[1-9]\d{0,30}", text) else text
    return from_text(text, kind)


def _tag(node: yaml.Node) -> str:
    return node.tag.removeprefix("tag:yaml.org,2002:")


def _is_scalar(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode)


def _is_bare(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None


def _text(node: yaml.Node) -> str:
    """JSON escapes an emoji as two halves, which YAML leaves apart."""
    return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
