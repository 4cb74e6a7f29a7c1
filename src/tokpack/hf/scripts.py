"""A local builder script: its class, and its own options: those of `__init__` and of its configs."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import datasets
from huggingface_hub import cached_assets_path

from tokpack.core.errors import TokpackError, listing, plain_flag, shorten
from tokpack.core.hashing import digest, sha256
from tokpack.core.options import Option
from tokpack.datasets_internals import UNRESOLVED, as_if_in_a_file, move_cache
from tokpack.hf.attributes import (
    STOCK_ARGUMENTS,
    attribute_options,
    class_attributes,
    config_annotations,
    config_fields,
    names_splits,
    own_classes,
    preset_names,
)
from tokpack.identity.fingerprint import Identity
from tokpack.identity.user_code import hash_code
from tokpack.processors.flags import ProcessorFlags
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.registry import RECIPES
from tokpack.sources.named_files import files_named, local_version
from tokpack.storage.urls import files_under

_CONFIG_HELP = "The name of the config."
_PLAIN = (int, float, str, Path)


def find_script(path: object) -> type[datasets.DatasetBuilder] | None:
    """The builder class of a local script, or None if `path` is none. A class stands for itself."""
    if isinstance(path, type) and issubclass(path, datasets.DatasetBuilder):
        return path
    if not isinstance(path, str | os.PathLike):
        is_made = isinstance(path, datasets.DatasetBuilder)
        hint = "Give its class, with the keywords beside it." if is_made else "Give one of those."
        raise TokpackError(f"{shorten(path)} is no builder's name, script or class. {hint}")
    script = Path(path).expanduser()
    if script.is_dir():
        script /= f"{script.resolve().name}.py"
    elif script.suffix == ".py" and not script.is_file():
        raise TokpackError(f"There is no script {script}. Check the path.")
    return _builder_in(script.resolve()) if script.suffix == ".py" and script.is_file() else None


def script_file(builder: type) -> Path | None:
    """The file that gives this class when it is loaded as a script, if there is one."""
    module = sys.modules.get(builder.__module__)
    file = getattr(module, "__file__", None)
    is_script = file and builder.__module__ != "__main__" and _leaves(module) == [builder]
    return Path(str(file)) if is_script else None


def _builder_in(script: Path) -> type[datasets.DatasetBuilder]:
    name = f"{_package_for(script)}.{script.stem}"
    # Bytecode is checked by the second, so it could hide a quick edit.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = importlib.import_module(name)
    finally:
        sys.dont_write_bytecode = wrote_bytecode
    leaves = _leaves(module)
    if len(leaves) != 1:
        names = listing(cls.__name__ for cls in leaves)
        raise TokpackError(f"{script} must define one builder class. It defines {names}.")
    return leaves[0]


def _leaves(module: Any) -> list[type[datasets.DatasetBuilder]]:
    """The builders that a module defines, but for those that are another's base."""
    defined = {
        value: None
        for value in vars(module).values()
        if inspect.isclass(value)
        and issubclass(value, datasets.DatasetBuilder)
        and value.__module__ == module.__name__
        and not inspect.isabstract(value)
    }
    return [cls for cls in defined if not any(cls in other.__mro__[1:] for other in defined)]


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


def plain_builder(builder: Any, keywords: dict[str, Any]) -> datasets.DatasetBuilder:
    """Make a builder that is not tokpack's. Its cache goes by its code, its keywords and their files."""
    own = {name: value for name, value in keywords.items() if name not in STOCK_ARGUMENTS}
    if (given := keywords.get("data_files")) is not None:  # They are from the working folder.
        keywords = keywords | {"data_files": files_under(Path.cwd(), given)}
    try:
        with as_if_in_a_file(builder):
            made = builder(**{"hash": UNRESOLVED} | keywords)
    except (TypeError, ValueError) as error:
        ours = {name for recipe in RECIPES.values() for name in recipe.declared()}
        if not (
            name := next((name for name in own if name in ours and repr(name) in str(error)), None)
        ):
            raise
        raise TokpackError(
            f"{name} is an option of tokpack's builders, and {builder.__name__} extends none. To pack "
            "its examples, change its base class to tokpack.builders.PackedText."
        ) from error
    code = hash_code(builder, own)
    files = files_named(
        [own, keywords.get("data_dir"), class_attributes(builder), vars(made.config)]
    )
    identity = Identity.of(
        code.digest, "", [code.uncacheable_reason(builder.__name__)] if code.unhashable else []
    )
    move_cache(made, identity.key, local_version(files))
    return made


def recipe_of(
    builder: Any,
    own: Mapping[str, Option],
    keywords: Mapping[str, Any],
    is_loaded: bool,
) -> Recipe:
    """The recipe of a script with `own` options. One that `is_loaded` from a path finds its files there."""
    file, arguments = script_file(builder), dict(keywords)
    if "name" in arguments and own["name"].help == _CONFIG_HELP:
        arguments["config_name"] = arguments.pop("name")
    made = builder.unresolved(**arguments)
    if is_loaded and file:
        made.base_path = made._stock["base_path"] = str(file.parent)
    recipe = made.make_recipe()
    if not recipe.script:  # It only chose the builder's options, which are all recorded.
        return recipe
    given = [(k, own[k], v) for k, v in keywords.items() if k in own and v is not own[k].default]
    # The record leaves out an option at its default, where an attribute would then win.
    declared = recipe.declared() | ProcessorFlags.declared()
    preset = attribute_options(made).keys() | preset_names(builder)
    at_default = recipe.recorded().keys() - recipe.changed().keys()
    at_default |= {
        k for k, v in ProcessorFlags.among(keywords).items() if v in (None, declared[k].default)
    }
    given += [(k, declared[k], declared[k].default) for k in keywords if k in preset & at_default]
    script = replace(recipe.script, options=tuple(given))
    return replace(
        recipe, script=replace(script, name=file.name, path=str(file)) if file else script
    )


def script_options(builder: Any) -> tuple[dict[str, Option], list[str]]:
    """The options by name, and the names of those that have no default."""
    options: dict[str, Option] = {}
    required = []
    for cls in takewhile(own_classes(builder).__contains__, builder.__mro__):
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
    return _config_options(builder) | options, required


def _config_options(builder: Any) -> dict[str, Option]:
    options, hints = {}, config_annotations(builder)
    if names := tuple(config.name for config in builder.BUILDER_CONFIGS):
        options["name"] = _option("name", Annotated[Literal[names], _CONFIG_HELP], None)
    if names_splits(builder):
        data_dir = _option("data_dir", Annotated[str, "The folder of the script's data."], None)
        options["data_dir"] = replace(data_dir, holds="paths")
    for name, value in config_fields(builder).items():
        shown = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
        options[name] = _option(name, hints.get(name) or _type_of(shown), None)
        options[name] = replace(options[name], help=options[name].help or "A field of the config.")
    return options


def _type_of(parameter: inspect.Parameter) -> Any:
    """The type that a parameter's default shows. Beside an unreadable annotation, it is any."""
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
