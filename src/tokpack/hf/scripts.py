"""A local builder script: its class, and its own options, which are the keywords of `__init__`."""

import importlib
import inspect
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import datasets
from huggingface_hub import cached_assets_path

from tokpack.core.errors import TokpackError, listing, plain_flag
from tokpack.core.options import Option
from tokpack.hf.builder import STOCK_ARGUMENTS, RowBuilder
from tokpack.identity.hashing import digest, sha256

_PLAIN = (int, float, str, Path)


def find_script(path: str | os.PathLike[str]) -> type[datasets.DatasetBuilder] | None:
    """None where `path` is no local script."""
    script = Path(path).expanduser()
    if script.is_dir():
        script /= f"{script.resolve().name}.py"
    elif script.suffix == ".py" and not script.is_file():
        raise TokpackError(f"There is no script {script}. Check the path.")
    return _builder_in(script.resolve()) if script.suffix == ".py" and script.is_file() else None


def _builder_in(script: Path) -> type[datasets.DatasetBuilder]:
    name = f"{_package_for(script)}.{script.stem}"
    # Bytecode is checked by the second, so it could hide a quick edit.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = importlib.import_module(name)
    finally:
        sys.dont_write_bytecode = wrote_bytecode
    defined = [
        value
        for value in vars(module).values()
        if inspect.isclass(value)
        and issubclass(value, datasets.DatasetBuilder)
        and value.__module__ == name
        and not inspect.isabstract(value)
    ]
    leaves = [cls for cls in defined if not any(cls in other.__mro__[1:] for other in defined)]
    if len(leaves) != 1:
        names = listing(cls.__name__ for cls in leaves)
        raise TokpackError(f"{script} must define one builder class. It defines {names}.")
    return leaves[0]


def _package_for(script: Path) -> str:
    """An importable package whose path is the script's folder.

    With it the script can import its neighbours, a worker that is spawned rather than forked can
    import the script, and an edited script is a new module.
    """
    package = f"tokpack_script_{digest([str(script), sha256(script.read_bytes())])[:16]}"
    home = cached_assets_path("tokpack", "scripts")
    stub = home / package / "__init__.py"
    if not stub.exists():
        stub.parent.mkdir(exist_ok=True)
        draft = stub.with_suffix(f".{os.getpid()}")
        draft.write_text(f"__path__ = [{str(script.parent)!a}]\n")
        draft.replace(stub)
    if str(home) not in sys.path:
        sys.path.append(str(home))
    importlib.invalidate_caches()
    return package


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
