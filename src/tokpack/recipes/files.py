"""Read recipe files: a builder's name and keywords, as YAML or JSON, with the line of each key."""

import codecs
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from tokpack.core import limits
from tokpack.core.errors import (
    TokpackError,
    first_line,
    refuse,
    shorten,
)
from tokpack.core.options import Option
from tokpack.recipes.file_values import FileValues, is_json
from tokpack.recipes.registry import RECIPES

RECIPE_FILE = "recipe.yaml"
SUFFIXES = (".yaml", ".yml", ".json")
_BUILDER = Option(
    "A name or a script.", holds="path or name", presets=tuple(RECIPES), annotation=str
)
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


def replaced_by_input(keywords: Mapping[str, Any]) -> set[str]:
    """The options of a recipe file or a class that give way if these keywords name an input."""
    inputs = {"data_files", "dataset", "mix"}
    is_named = any(keywords.get(name) is not None for name in inputs)
    return {*inputs, "dataset_config", "dataset_revision"} if is_named else set()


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
        replaced = {*overrides, *unused, *replaced_by_input(overrides) - {"mix"}}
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
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)  # PyYAML takes a second one.
        root = yaml.compose(data, _JsonLoader if is_json(path) else _YamlLoader)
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
        start, mark, token = self.pointer, self.get_mark(), super().scan_flow_scalar(style)
        if _SURROGATE_PAIR.search(token.value):
            try:
                token.value = json.loads(self.buffer[start : self.pointer])
            except ValueError:
                problem = "only a JSON string can hold an emoji as two escapes, so type the emoji"
                raise yaml.MarkedYAMLError(None, None, problem, mark) from None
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


def _file_text(mark: Any) -> str:
    return mark.buffer.removeprefix("\ufeff")
