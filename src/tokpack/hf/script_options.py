"""A builder script's own options, which are the keywords of its `__init__`."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from tokpack.core.errors import plain_flag
from tokpack.core.options import Option
from tokpack.hf.builder import STOCK_ARGUMENTS, RowBuilder

_PLAIN = (int, float, str, Path)


def script_options(builder: type[RowBuilder]) -> tuple[dict[str, Option], list[str]]:
    """The options by name, and the names of those that have no default."""
    options: dict[str, Option] = {}
    required = []
    for cls in builder.__mro__[: builder.__mro__.index(RowBuilder)]:
        if not (init := vars(cls).get("__init__")):
            continue
        hints = {}
        with suppress(NameError):  # A type may be imported only for type checkers.
            hints = get_type_hints(init, include_extras=True)
        _, *parameters = inspect.signature(init).parameters.values()
        is_outermost = init is builder.__init__
        for given in parameters:
            is_keyword = given.kind in (given.POSITIONAL_OR_KEYWORD, given.KEYWORD_ONLY)
            if is_keyword and given.name not in {*options, *STOCK_ARGUMENTS}:
                default = None if given.default is given.empty else given.default
                annotation = hints.get(given.name) or _type_of(given)
                options[given.name] = _option(given.name, annotation, default)
                # A subclass may supply what its parent requires.
                required += [given.name] * (is_outermost and given.default is given.empty)
    return options, required


def _type_of(parameter: inspect.Parameter) -> Any:
    """What its default shows. Where an annotation could not be read, text would be a guess."""
    default = parameter.default
    unknown = str if parameter.annotation is parameter.empty else object
    kind: Any = unknown
    if isinstance(default, list | tuple):
        kind = GenericAlias(list, type(default[0]) if default else unknown)
    elif default is not None and default is not parameter.empty:
        kind = Path if isinstance(default, Path) else type(default)
    return kind | object  # A flag takes the first, but a recipe file may give any value.


def _option(name: str, annotation: Any, default: Any) -> Option:
    help = ""
    if get_origin(annotation) is Annotated:
        annotation, *notes = get_args(annotation)
        help = " ".join(note for note in notes if isinstance(note, str))
    option = Option(help, flag=plain_flag(name), default=default, annotation=annotation)
    kind = option.kinds[0]
    if kind in (bool, *_PLAIN) or get_origin(kind) is Literal:
        return option
    is_list = (get_origin(kind) or kind) in (list, tuple, Sequence)
    holds_plain = all(item in (*_PLAIN, ...) for item in get_args(kind))
    return replace(option, cli="repeated" if is_list and holds_plain else "none")
