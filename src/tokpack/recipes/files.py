"""Read recipe files: a builder's name and keywords, as YAML or JSON.

YAML would guess the values' types, but each option knows its own.

    typed               YAML's guess    here
    share: 020          16              20.0, as the flag reads it
    text_column: no     False           "no"
    dedup: no           False           False

Only a value with no declared type, such as a template's argument, is still guessed.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from tokpack.core import limits
from tokpack.core.errors import (
    TokpackError,
    first_line,
    named,
    option_context,
    refuse,
    shorten,
    warn,
)
from tokpack.core.options import SWITCH_WORDS, Option, from_text, kinds_of
from tokpack.recipes.parts import ENCODINGS
from tokpack.recipes.registry import RECIPES
from tokpack.sources.filters import Filters, is_condition
from tokpack.storage.urls import join_location

RECIPE_FILE = "recipe.yaml"
SUFFIXES = (".yaml", ".yml", ".json")
_BUILDER = Option(
    "A name or a script.", holds="path or name", presets=tuple(RECIPES), annotation=str
)
_SOURCE = {"data_files", "dataset", "mix"}
_JSON_STRING_OR_SPACE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\t\xa0]')
# JSON allows these in a string, where YAML refuses them or reads a line break.
_MISREAD = re.compile("[\t\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_QUOTES = "put quotes around a value that starts with * or holds `: ` or braces"
# Causes of syntax errors that PyYAML's own message does not name.
_SYNTAX_HINTS = {
    r"^```": "is a code fence: remove it",
    r"\xa0": "has a no-break space: type a plain one",
    r"(^|[\s,])(//|/\* )": "has a comment that does not start with #: remove it",
    r'"[A-Z]:\\\w': "has a path with backslashes in double quotes: use / instead",
}
# Aliases can make a small file stand for a huge value.
_MAX_VALUES = 2_000_000
# The first line of the recipe file that a build leaves in its folder.
GENERATED_HEADER = "# Build these rows again with: tokpack build recipe.yaml --out OUT\n"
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


def is_recipe_file(builder: str | os.PathLike[str]) -> bool:
    return os.fspath(builder).lower().endswith(SUFFIXES)


class RecipeFile:
    """A parsed recipe file. Its values are converted later, when the builder gives their types."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name, path = os.fspath(path), Path(path).expanduser()
        self._lines: dict[tuple[str, ...], int] = {}
        with self._reading():
            root = self._load(path)
            is_generated = _file_text(root.start_mark).startswith(GENERATED_HEADER.strip())
            self._values = FileValues(self._name, path.absolute().parent, is_generated)
            self._nodes = self._values.by_key(root)
        own = {k: self._nodes.pop(k) for k in ["builder"] if k in self._nodes}
        with self.with_line_numbers(), self._reading():
            builder = self._values.keywords(own, {"builder": _BUILDER}).get("builder")
            if not isinstance(builder, str) or is_recipe_file(builder):
                example = f"`builder: {next(iter(RECIPES))}`"
                refuse(f"{self._name} must name a builder, as in {example}.", "builder")
        self.builder: str = builder
        self.names = self._nodes.keys()  # The options that the file sets.

    def output_option(self, name: str) -> str | None:
        """The file's `out` or `fingerprint`, which need no builder to be read."""
        nodes = {name: self._nodes[name]} if name in self._nodes else {}
        option = Option("", holds="paths" if name == "out" else "values", annotation=str | None)
        with self.with_line_numbers(), self._reading():
            return self._values.keywords(nodes, {name: option}).get(name)

    def overridden(
        self,
        overrides: Mapping[str, Any],
        declared: Mapping[str, Option],
        row_options: Collection[str],
        unused: Collection[str],
    ) -> dict[str, Any]:
        """Merge the file's keywords with `overrides`, in which None unsets an option.

        `row_options` are the names that change rows, and `unused` are not read from the file.
        """
        replaced = {*overrides, *unused}
        if any(overrides.get(name) is not None for name in _SOURCE):
            replaced |= {"dataset_config", "dataset_revision", *_SOURCE - {"mix"}}
        if any(name in row_options for name in overrides):
            replaced.add("fingerprint")  # It holds only for the file's own rows.
        self._lines = {keys: line for keys, line in self._lines.items() if keys[0] not in replaced}
        with self._reading():
            own = {name: node for name, node in self._nodes.items() if name not in replaced}
            keywords = self._values.keywords(own, declared)
        return keywords | {
            name: value
            for name, value in overrides.items()
            if value is not None or name not in declared or declared[name].allows_none
        }

    @contextmanager
    def with_line_numbers(self) -> Iterator[None]:
        """Put the file's line before an error that is about one of its keys."""
        try:
            yield
        except TokpackError as error:
            keys = error._keys
            while keys and keys not in self._lines:
                keys = keys[:-1]
            if not keys:
                raise
            raise self._error(self._lines[keys], str(error)) from None

    def _error(self, line: int, message: str) -> TokpackError:
        return TokpackError(f"{self._name}, line {line}: {message}")

    def _load(self, path: Path) -> yaml.MappingNode:
        if path.stat().st_size > limits.RECIPE_FILE_BYTES:
            raise TokpackError(
                f"{self._name} is too large for a recipe. Name the builder first, then the data."
            )
        root = yaml.compose(path.read_bytes(), _JsonLoader if _is_json(path) else _YamlLoader)
        if not isinstance(root, yaml.MappingNode):
            raise TokpackError(
                f"{self._name} must hold keys and values, such as `builder: packed_text`."
            )
        self._record_lines(root)
        return root

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except yaml.MarkedYAMLError as error:
            mark: Any = error.problem_mark
            problem = ", ".join(filter(None, [error.context, error.problem]))
            advice = f"{_syntax_hint(mark)}Check the commas, indent with spaces, and {_QUOTES}."
            raise self._error(mark.line + 1, f"{problem}. {advice}") from None
        except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
            raise TokpackError(
                f"Cannot read the recipe file {self._name}: {first_line(error)}. "
                "Check the path, and that it is saved as UTF-8."
            ) from None

    def _record_lines(self, root: yaml.Node) -> None:
        waiting: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
        for _ in range(_MAX_VALUES):
            if not waiting:
                return
            keys, node = waiting.pop()
            if len(keys) > 32 or len(waiting) > _MAX_VALUES:
                break
            if isinstance(node, yaml.SequenceNode):
                waiting += [((*keys, str(n)), item) for n, item in enumerate(node.value)]
            for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise self._error(line, f"a key must be plain text, so {_QUOTES}.")
                inner = (*keys, key.value)
                if first := self._lines.get(inner):
                    problem = f"{shorten(key.value)} is given twice, first on line {first}"
                    raise self._error(line, f"{problem}. Keep one.")
                self._lines[inner] = line
                waiting.append((inner, value))
        raise TokpackError(
            f"{self._name} is nested or repeated too much for a recipe. Simplify it."
        )


def _syntax_hint(mark: Any) -> str:
    for number, line in enumerate(_file_text(mark).splitlines()[: mark.line + 1], 1):
        for pattern, hint in _SYNTAX_HINTS.items():
            if re.search(pattern, line):
                return f"Line {number} {hint}. "
    return ""


class _YamlLoader(yaml.SafeLoader):
    def scan_flow_scalar(self, style: str) -> Any:
        """PyYAML keeps the two escapes of an emoji apart, so `json` reads a string that has them."""
        start, token = self.pointer, super().scan_flow_scalar(style)
        if _SURROGATE_PAIR.search(token.value):
            try:
                token.value = json.loads(self.buffer[start : self.pointer])
            except ValueError:
                problem = "only a JSON string can hold an emoji as two escapes, so type the emoji"
                raise yaml.MarkedYAMLError(None, None, problem, token.start_mark) from None
        return token


class _JsonLoader(_YamlLoader):
    """JSON is read as YAML, whose nodes have the line numbers that errors need."""

    def __init__(self, data: bytes) -> None:
        def escaped(found: re.Match[str]) -> str:
            text = " " if found[0].isspace() else found[0]
            return _MISREAD.sub(lambda each: f"\\u{ord(each[0]):04x}", text)

        super().__init__(data)
        self.buffer: str = _JSON_STRING_OR_SPACE.sub(escaped, self.buffer)

    def check_printable(self, data: str) -> None:
        super().check_printable(_MISREAD.sub(" ", data))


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
            return node.value if is_name and not _is_json(self._name) else None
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


def _file_text(mark: Any) -> str:
    return mark.buffer.removeprefix("\ufeff")


def _is_json(path: str | Path) -> bool:
    return os.fspath(path).lower().endswith(".json")
