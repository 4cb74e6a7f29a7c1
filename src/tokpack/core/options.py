"""Options, each defined once: a dataclass field gives the keyword, the flag and the record."""

import dataclasses
import json
import math
import numbers
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, Union, dataclass_transform, get_args, get_origin

from tokpack.core.errors import (
    TokpackError,
    flag_words,
    listing,
    named,
    option_context,
    plain_flag,
    refuse,
    shorten,
    suggestion,
    warn,
)

_COUNT = re.compile(r"([\d_]{0,30}\d(?:\.\d{1,30})?(?:e\+?\d\d?)?) ?([kmbgt]?)", re.IGNORECASE)
_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Option:
    help: str
    minimum: float | None = None
    maximum: float | None = None
    # Checks a value, and normalizes the several forms that a user may pass.
    convert: Callable[[Any], Any] | None = None
    # What the flag takes: the annotated type, one string, repeated strings, or there is no flag.
    cli: Literal["typed", "text", "repeated", "none"] = "typed"
    flag: str | None = None
    # False for paths, credentials and objects, whose content is recorded instead.
    recorded: bool = True
    # A recipe file resolves "paths" from its own folder, and a "path or name" if it exists there.
    # "parts" maps names to options of their own.
    holds: Literal["values", "paths", "path or name", "parts"] = "values"
    presets: tuple[str, ...] = ()  # The names that are never taken for a path.
    is_length: bool = False  # True for a row's length, where people mean 4,096 by 4K.
    is_inherited: bool = False  # From an earlier stage, so a flag must be able to turn it off.
    default: Any = None
    annotation: Any = None

    @property
    def kinds(self) -> tuple[Any, ...]:
        return kinds_of(self.annotation)

    @property
    def flag_type(self) -> Any:
        """The type of the flag's argument. A `convert` gets repeated arguments as strings."""
        if self.cli == "repeated" and not self.convert:
            return next(iter(get_args(self.kinds[0])), str)
        return self.kinds[0] if self.cli == "typed" else str

    def parse(self, name: str, text: str) -> Any:
        """Convert a flag's argument, or a scalar of a recipe file, to the option's type."""
        if self.means_none(text):
            return None
        value = from_text(text, self.flag_type)
        if self.is_length and (count := _COUNT.fullmatch(text)) and count[2]:
            binary = round(value * (1.024 ** math.log(_FACTORS[count[2].upper()], 1000)))
            warn(f"{named(name)} is {text}, which is {value:,}. For {binary:,}, type {binary}.")
        return value

    def can_spell(self, value: Any) -> bool:
        """Whether both a flag and a recipe file can give exactly this value."""
        if self.cli == "none" or value is None:
            return self.takes_none
        kind = self.flag_type
        kinds = {*map(type, get_args(kind))} or {kind} & {bool, int, float, str}
        if self.cli == "repeated":
            return type(value) is list and bool(value) and {*map(type, value)} <= kinds
        return type(value) in kinds and not self.means_none(value)

    def means_none(self, value: Any) -> bool:
        return self.takes_none and isinstance(value, str) and value.lower() == "none"

    @property
    def allows_none(self) -> bool:
        """Whether None is a valid value. A script's untyped option has the type `object`."""
        return type(None) in self.kinds or object in self.kinds

    @property
    def takes_none(self) -> bool:
        """Whether "none" means None. For a string option, only if the default is not None."""
        kind = self.kinds[0]
        is_choice = get_origin(kind) is Literal and "none" not in get_args(kind)
        is_needed = kind in (str, Path) and self.default is not None
        return type(None) in self.kinds and (kind in (int, float) or is_choice or is_needed)

    def words(self, value: Any) -> list[str]:
        """The command-line words that give this option that value."""
        if isinstance(value, Mapping) and Any in get_args(self.kinds[0]):
            # Where a value may have any type, only JSON tells 50 from "50".
            value = {name: json.dumps(item) for name, item in value.items()}
        return flag_words(str(self.flag), value)


def kinds_of(annotation: Any) -> tuple[Any, ...]:
    is_union = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation) if is_union else (annotation,)


def from_text(text: str, kind: Any) -> Any:
    """Convert text to this type, or raise a ValueError that says what was expected."""
    if get_origin(kind) is Literal:
        choices = {str(choice): choice for choice in get_args(kind)}
        choices |= {w: v for w, v in SWITCH_WORDS.items() if str(v) in choices and w not in choices}
        if text not in choices:
            raise ValueError(f"one of {listing(get_args(kind))}")
        return choices[text]
    if kind is bool:
        if text.lower() not in SWITCH_WORDS:
            raise ValueError("true or false")
        return SWITCH_WORDS[text.lower()]
    if kind in (int, float):
        # A leading zero changes nothing. Only a prefix, as in 0x200, names another base.
        for read in (kind, lambda text: kind(int(text, 0))):
            with suppress(ValueError, OverflowError):
                return read(text)
        if kind is int and isinstance(count := _parse_count(text), int):
            return count
        raise ValueError("a whole number" if kind is int else "a finite number")
    return Path(text) if kind is Path else text


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a field of an `Options` class. `details` are the fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


@dataclass_transform(kw_only_default=True, eq_default=False, frozen_default=True)
class Options:
    """Frozen options that are checked once, when made. Every subclass is a dataclass.

    A field whose type is itself such a class is a group. Users see the options of all the groups as
    flat keywords, and `from_keywords` gives each group its own.
    """

    _own: ClassVar[dict[str, Option]] = {}
    _groups: ClassVar[dict[str, type["Options"]]] = {}

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        cls._own, cls._groups = {}, {}
        for field in dataclasses.fields(cls):  # type: ignore[arg-type]
            if declared := field.metadata.get("option"):
                flag = declared.flag or plain_flag(field.name)
                cls._own[field.name] = dataclasses.replace(
                    declared, default=field.default, annotation=field.type, flag=flag
                )
            elif isinstance(field.type, type) and issubclass(field.type, Options):
                cls._groups[field.name] = field.type

    def __post_init__(self) -> None:
        for name, declared in self._own.items():
            with option_context(name):
                self.set(name, _checked(name, getattr(self, name), declared))
        self.check()

    def check(self) -> None:
        """Refuse options that contradict each other, and fill in defaults that depend on others."""

    def set(self, name: str, value: Any) -> None:
        """Set a frozen field, which is allowed only during construction."""
        object.__setattr__(self, name, value)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {k: v for g in cls._groups.values() for k, v in g.declared().items()} | cls._own

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        """Give each group its keywords, and any of `fields`, which are not options."""
        for name in keywords:
            if name not in cls.declared():
                hint = suggestion(name, [*cls.declared(), *also_known])
                refuse(f"Unknown option {name!r}. {hint}", name)
        groups = {k: g.from_keywords(g.among(keywords), **fields) for k, g in cls._groups.items()}
        own = {name: keywords[name] for name in cls._own if name in keywords}
        return cls(**groups, **own, **{k: v for k, v in fields.items() if hasattr(cls, k)})

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords that this class declares."""
        return {name: keywords[name] for name in cls.declared() if name in keywords}

    def recorded(self) -> dict[str, Any]:
        own = {k: getattr(self, k) for k, o in self._own.items() if o.recorded}
        return {k: v for g in self._groups for k, v in getattr(self, g).recorded().items()} | own

    def changed(self) -> dict[str, Any]:
        """The recorded options that differ from their defaults."""
        declared = self.declared()
        return {name: v for name, v in self.recorded().items() if v != declared[name].default}


def non_defaults(values: Mapping[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    """The values that differ from their defaults, given as JSON, where a tuple is a list."""
    return {
        name: value
        for name, value in values.items()
        if name not in declared or value != json.loads(json.dumps(declared[name].default))
    }


def _checked(name: str, value: Any, declared: Option) -> Any:
    is_optional = type(None) in declared.kinds or declared.default is None
    if (value is None and is_optional) or declared.means_none(value):
        return None
    if declared.convert:
        with value_of(name):
            return declared.convert(value)
    kind = declared.kinds[0]
    if get_origin(kind) is Literal:
        check_choice(named(name), value, kind)
    elif kind in (int, float):
        return number(named(name), value, kind, declared.minimum, declared.maximum)
    elif kind in (bool, str) and not isinstance(value, kind):
        wanted = "True or False" if kind is bool else "a string"
        raise TokpackError(f"{named(name)} must be {wanted}, not {shorten(value)}.")
    return value


def check_choice(name: str, value: Any, choices: Any) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        raise TokpackError(f"{name} is {shorten(value)}. Choose from {listing(get_args(choices))}.")


def number(
    name: str, value: Any, kind: type = int, minimum: float | None = 1, maximum: float | None = None
) -> Any:
    """Return `value` as a plain int or float within the bounds, or say what is wrong with it."""
    family, wanted = (numbers.Integral, "a whole") if kind is int else (numbers.Real, "a finite")
    is_number: bool = isinstance(value, family) and not isinstance(value, bool)
    if not (is_number and -math.inf < value < math.inf):
        raise TokpackError(f"{name} must be {wanted} number, not {shorten(value)}.")
    plain = kind(value)
    if minimum is not None and plain < minimum:
        raise TokpackError(f"{name} must be at least {minimum:,}, not {plain:,}.")
    if maximum is not None and plain > maximum:
        raise TokpackError(f"{name} must be at most {maximum:,}, not {plain:,}.")
    return plain


def _parse_count(value: Any) -> Any:
    """Convert a count such as "500M", "1.5B" or 1e9 to an int. Return anything else as it is."""
    match = _COUNT.fullmatch(str(value).strip()) if isinstance(value, str | float) else None
    if not match:
        return value
    exact = Fraction(match[1].replace("_", "")) * _FACTORS[match[2].upper()]
    return int(exact) if exact.denominator == 1 else value


def count_of(name: str, maximum: int) -> Callable[[Any], int]:
    """An option's `convert` for a count of tokens."""

    def convert(value: Any) -> int:
        with suppress(ValueError):
            value = from_text(value, int) if isinstance(value, str) else _parse_count(value)
        return number(named(name), value, int, 1, maximum)

    return convert


class _MalformedValue(TokpackError):
    """An error of a shared converter, which does not know the option's name."""


@contextmanager
def value_of(name: str) -> Iterator[None]:
    """Name this option in the errors of `strings` and `pairs`."""
    try:
        yield
    except _MalformedValue as error:
        raise TokpackError(f"Cannot read {named(name)}. {error}") from None


def strings(value: Any) -> tuple[str, ...]:
    """One string or several, as a tuple."""
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) and item for item in items):
        raise _MalformedValue(f"Expected a list of strings, none empty, not {shorten(value)}.")
    return tuple(items)


def pairs(value: Any) -> dict[str, Any]:
    """A mapping, or the command line's NAME=VALUE texts, as a dict."""
    if isinstance(value, Mapping):
        return {str(name): item for name, item in value.items()}
    given = [text.partition("=") for text in strings(value)]
    if not all(name and item for name, _, item in given):
        raise _MalformedValue(f"Expected NAME=VALUE pairs or a dict, not {shorten(value)}.")
    if len({name for name, _, _ in given}) < len(given):
        raise _MalformedValue(
            f"A name is given twice in {listing(strings(value))}. Give each once."
        )
    return {name: item for name, _, item in given}
