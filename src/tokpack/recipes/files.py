"""Recipe files: a builder's name and keywords, as YAML or JSON."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, refuse, shorten
from tokpack.core.options import Option
from tokpack.recipes.by_name import RECIPES
from tokpack.recipes.file_values import WRITTEN_HEAD, FileValues

RECIPE_FILE = "recipe.yaml"
SUFFIXES = (".yaml", ".yml", ".json")
_BUILDER = Option(
    "A name or a script.", holds="path or name", presets=tuple(RECIPES), annotation=str
)
_SOURCE = {"data_files", "dataset", "mix"}
_JSON_STRING_OR_TAB = re.compile(r'"(?:[^"\\]++|\\.)*+"?|\t')
_MISREAD = re.compile("[\t\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_QUOTES = "put quotes around a value that starts with * or holds `: ` or braces"
# Aliases can make a small file stand for a huge value.
_MOST_VALUES = 2_000_000


def is_recipe_file(builder: str | os.PathLike[str]) -> bool:
    return os.fspath(builder).lower().endswith(SUFFIXES)


class RecipeFile:
    """Its values are read only once the builder is loaded, whose options know their types."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name, path = os.fspath(path), Path(path).expanduser()
        self._lines: dict[tuple[str, ...], int] = {}
        with self._reading():
            root, is_written = self._load(path)
            self._values = FileValues(self._name, path.absolute().parent, is_written)
            self._entries = self._values.entries(root)
        entry = {k: self._entries.pop(k) for k in ["builder"] if k in self._entries}
        with self.naming_lines(), self._reading():
            builder = self._values.keywords(entry, {"builder": _BUILDER}).get("builder")
            if not isinstance(builder, str) or is_recipe_file(builder):
                refuse(
                    f"{self._name} must name a builder, as in `builder: {next(iter(RECIPES))}`.",
                    "builder",
                )
        self.builder: str = builder

    @property
    def names(self) -> Collection[str]:
        """The options that it sets."""
        return self._entries.keys()

    def overridden(
        self,
        overrides: Mapping[str, Any],
        declared: Mapping[str, Option],
        of_rows: Collection[str],
        idle: Collection[str],
    ) -> dict[str, Any]:
        """The file's keywords under `overrides`, where None takes an option out of the file.

        `of_rows` are the names that change rows, and `idle` those that are not read at all.
        """
        replaced = {*overrides, *idle}
        if any(overrides.get(name) is not None for name in _SOURCE):
            replaced |= {"dataset_config", "dataset_revision", *_SOURCE - {"mix"}}
        if any(name in of_rows for name in overrides):
            replaced.add("fingerprint")  # It vouches for the file's own rows.
        self._lines = {keys: line for keys, line in self._lines.items() if keys[0] not in replaced}
        with self._reading():
            own = {name: node for name, node in self._entries.items() if name not in replaced}
            keywords = self._values.keywords(own, declared)
        return keywords | {
            name: value
            for name, value in overrides.items()
            if value is not None or name not in declared or declared[name].allows_none
        }

    @contextmanager
    def naming_lines(self) -> Iterator[None]:
        """Put the file's line before an error that is about one of its keys."""
        try:
            yield
        except TokpackError as error:
            keys = error._keys
            while keys and keys not in self._lines:
                keys = keys[:-1]
            if not keys:
                raise
            raise TokpackError(f"{self._name}, line {self._lines[keys]}: {error}") from None

    def _load(self, path: Path) -> tuple[yaml.MappingNode, bool]:
        """Its nodes, and whether a build wrote it."""
        if path.stat().st_size > limits.RECIPE_FILE_BYTES:
            raise TokpackError(
                f"{self._name} is too large for a recipe. Name the builder first, then the data."
            )
        data = path.read_bytes()
        # YAML tells UTF-16 by its mark.
        text = _json_as_yaml(data) if path.suffix.lower() == ".json" else data
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise TokpackError(
                f"{self._name} must hold keys and values, such as `builder: packed_text`."
            )
        self._note_lines(root)
        return root, data.startswith(WRITTEN_HEAD.strip().encode())

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise TokpackError(
                f"{self._name}, line {line}: {error.problem}. Indent with spaces, and {_QUOTES}."
            ) from None
        except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
            raise TokpackError(
                f"Cannot read the recipe file {self._name}: {first_line(error)}. "
                "Check the path, and that it is saved as UTF-8."
            ) from None

    def _note_lines(self, root: yaml.Node) -> None:
        waiting: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
        for _ in range(_MOST_VALUES):
            if not waiting:
                return
            keys, node = waiting.pop()
            if len(keys) > 32 or len(waiting) > _MOST_VALUES:
                break
            if isinstance(node, yaml.SequenceNode):
                waiting += [((*keys, str(n)), item) for n, item in enumerate(node.value)]
            for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise TokpackError(
                        f"{self._name}, line {line}: a key is no name, so {_QUOTES}."
                    )
                inner = (*keys, key.value)
                if inner in self._lines:
                    raise TokpackError(
                        f"{self._name}, line {line}: {shorten(key.value)} is given twice, first on "
                        f"line {self._lines[inner]}. Keep one."
                    )
                self._lines[inner] = line
                waiting.append((inner, value))
        raise TokpackError(
            f"{self._name} is nested or repeated too much for a recipe. Simplify it."
        )


def _json_as_yaml(data: bytes) -> str:
    """YAML gives the lines that errors name, but reads tabs and a few characters in its own way."""

    def readable(found: re.Match[str]) -> str:
        text = " " if found[0] == "\t" else found[0]
        return _MISREAD.sub(lambda each: f"\\u{ord(each[0]):04x}", text)

    return _JSON_STRING_OR_TAB.sub(readable, data.decode(json.detect_encoding(data)))
