"""What a user's builder class says by its attributes and its configs."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, get_type_hints

import datasets

from tokpack.core.errors import TokpackError, listing, named, suggestion
from tokpack.core.options import Option
from tokpack.identity.user_code import CodeHash, hash_code
from tokpack.processors.flags import ProcessorFlags, with_processors
from tokpack.processors.pipeline import as_processors
from tokpack.recipes.files import replaced_by_input
from tokpack.recipes.recipe import Recipe
from tokpack.storage.urls import files_under

HOOKS = ("documents", "_generate_examples", "_generate_tables", "_split_generators")
STOCK_ARGUMENTS = {*inspect.signature(datasets.DatasetBuilder.__init__).parameters} - {"self"}

_STOCK_CONFIG = vars(datasets.BuilderConfig())
_WORKING_ATTRIBUTES = ("_resolved", "_plan", "config", "info", "hash", "dl_manager", "_stock")


def has_recipe(builder: type) -> bool:
    """Whether the class extends one of tokpack's builders."""
    return Recipe in getattr(getattr(builder, "RECIPE", None), "__mro__", ())


def own_classes(builder: type) -> list[type]:
    """The builder's classes that are the user's, the most derived first."""
    libraries = ("tokpack", "datasets", "builtins")
    return [cls for cls in builder.__mro__ if cls.__module__.partition(".")[0] not in libraries]


def own_hooks(builder: type) -> list[str]:
    return [hook for hook in HOOKS if any(hook in vars(cls) for cls in own_classes(builder))]


def names_splits(builder: type) -> bool:
    return "_split_generators" in own_hooks(builder)


def class_attributes(builder: type) -> dict[str, Any]:
    """The values and properties of the user's classes, without their methods."""
    members = {k: v for cls in own_classes(builder)[::-1] for k, v in vars(cls).items()}
    return {
        name: value
        for name, value in members.items()
        if not (
            name.startswith("__") or isinstance(value, classmethod) or inspect.isfunction(value)
        )
    }


def config_fields(builder: Any) -> dict[str, Any]:
    """The fields that a builder's configs add to the stock ones, each with a value that shows its type."""
    fields = {p.name: p.default for p in _parameters(builder.BUILDER_CONFIG_CLASS)}
    for config in builder.BUILDER_CONFIGS:
        fields |= {k: v for k, v in vars(config).items() if v is not None or k not in fields}
    return {
        name: None if value is inspect.Parameter.empty else value
        for name, value in fields.items()
        if name not in _STOCK_CONFIG and not name.startswith("_")
    }


def preset_names(builder: Any) -> frozenset[str]:
    """The options that the class or its configs have attributes for."""
    return frozenset({*class_attributes(builder), *config_fields(builder)} & {*_declared(builder)})


def own_attributes(builder: Any) -> dict[str, Any]:
    """The attributes that the user's code has set on the object."""
    stock = builder._stock
    return {
        name: value
        for name, value in vars(builder).items()
        if name not in _WORKING_ATTRIBUTES
        and (name not in stock or not (value is stock[name] or name[0] == "_"))
    }


def config_values(builder: Any) -> dict[str, Any]:
    """The values of a builder's config that the recipe does not hold as options or as files."""
    skipped = {*builder.RECIPE.declared(), "data_dir"}
    return {
        name: value
        for name, value in vars(builder.config).items()
        if name not in skipped
        and not (name in _STOCK_CONFIG and str(value) == str(_STOCK_CONFIG[name]))
    }


def code_of(builder: Any) -> CodeHash:
    config = {"config": values} if (values := config_values(builder)) else {}
    return hash_code(type(builder), own_attributes(builder) | config)


def attribute_options(builder: Any) -> dict[str, Any]:
    """The options that a builder's config sets, over those of its own attributes and of its class."""
    declared, own = _declared(builder), own_attributes(builder)
    names = declared.keys()
    options = {
        name: value.__get__(builder) if hasattr(value, "__get__") else value
        for name, value in class_attributes(type(builder)).items()
        if name in names and name not in own
    }
    options |= {name: value for name, value in own.items() if name in names}
    of_config = {name: getattr(builder.config, name, None) for name in sorted(names)}
    options |= {k: v for k, v in of_config.items() if v is not None and not inspect.ismethod(v)}
    # A class has None for what it leaves open, unless None is a value of that option.
    is_value = {name for name, option in declared.items() if option.allows_none}
    return {name: value for name, value in options.items() if value is not None or name in is_value}


def options_of(builder: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options in force: a keyword beats the config, which beats the class."""
    options, data_dir = attribute_options(builder), builder.config.data_dir
    replaced = replaced_by_input(keywords)
    options = {name: value for name, value in options.items() if name not in replaced}
    for name, value in keywords.items():
        if value is None and name in options and not _declared(builder)[name].allows_none:
            del options[name]
        else:
            options[name] = value
    # A script that names its splits finds its own files in `data_dir`.
    if data_dir is not None and ("data_files" in options or not names_splits(type(builder))):
        options["data_files"] = files_under(data_dir, options.get("data_files") or "")
    if "processors" not in keywords:  # A flag replaces the class's processor of its kind.
        kinds = set(map(type, ProcessorFlags(**ProcessorFlags.among(options)).processors()))
        own = as_processors(options.get("processors"))
        options["processors"] = [step for step in own if type(step) not in kinds]
    return with_processors(options)


def check_config_name(builder: Any, name: str | None, has_fields: bool) -> None:
    """Refuse a wrong or missing name. With `has_fields`, `datasets` makes a new config of keywords."""
    names, title = [config.name for config in builder.BUILDER_CONFIGS], builder.__name__
    if names and name not in (None, *names):
        raise TokpackError(f"{title} has no config {name!r}. {suggestion(str(name), names)}")
    if len(names) > 1 and not (name or builder.DEFAULT_CONFIG_NAME or has_fields):
        raise TokpackError(
            f"{title} has the configs {listing(names)}. Choose one with {named('name')}."
        )
    if name not in (None, "default") and not (
        names or own_hooks(builder) or config_fields(builder)
    ):
        raise TokpackError(f"{title} has no named configs. For its input's, set dataset_config.")


def config_annotations(builder: Any) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    classes = [builder.BUILDER_CONFIG_CLASS, *map(type, builder.BUILDER_CONFIGS)]
    for cls in (cls for each in classes for cls in own_classes(each)[::-1]):
        with suppress(NameError):  # A type may be imported only for type checkers.
            hints |= get_type_hints(cls.__init__, include_extras=True)  # type: ignore[misc]
    return hints


def _declared(builder: Any) -> dict[str, Option]:
    return builder.RECIPE.declared() | ProcessorFlags.declared()


def _parameters(config_class: type) -> Iterator[inspect.Parameter]:
    for cls in own_classes(config_class):
        _, *given = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
        yield from (p for p in given if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
