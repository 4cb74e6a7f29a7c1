"""Parse a command's arguments by the declarations of its options, run it, and print its result."""

import json
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import click
from click.core import ParameterSource

from tokpack.core.errors import OptionSyntax, listing, using_syntax
from tokpack.core.options import Option

JSON = {
    "json": Option(
        "Print the result as JSON, and nothing else, on standard output.",
        flag="--json",
        default=False,
        annotation=bool,
    )
}
_METAVARS = {int: "N", float: "X", Path: "PATH"}
# What messages call the keywords that no flag stands for.
_NO_FLAGS = {"data_files": "INPUT", "processors": "processors"}


class Result(NamedTuple):
    value: Any  # What `--json` prints.
    show: Callable[[], object]  # Prints it for people.


class Command(click.Command):
    """A command whose flags are made from options, which `panels` groups for `--help`.

    `action` gets the positional arguments, and only the options that are given. `positional` maps
    names to help: all are required, or one name in brackets takes any number of arguments.
    `in_file` are the options that a recipe file or a class sets, which `none` and `--no-` flags unset.
    """

    allow_extra_args = True

    def __init__(
        self,
        panels: Mapping[str, Mapping[str, Option]],
        action: Callable[[list[str], dict[str, Any]], Result | None],
        positional: Mapping[str, str] | None = None,
        summary: str | None = None,
        in_file: Collection[str] | None = None,
    ) -> None:
        self.panels, self._action, self._positional = panels, action, positional or {}
        self._options = {k: option for panel in panels.values() for k, option in panel.items()}
        flags = [_flag(k, o, in_file) for k, o in self._options.items() if o.cli != "none"]
        super().__init__(None, params=[*flags], help=summary, short_help=summary)

    def invoke(self, ctx: click.Context) -> None:
        takes_any = any("[" in word for word in self._positional)
        if len(ctx.args) != len(self._positional) and not takes_any:
            wanted = " and ".join(self._positional) or "only flags"
            ctx.fail(f"Give {wanted}. Found: {listing(ctx.args)}.")
        given = {
            key: _listed(value, self._options[key]) if isinstance(value, tuple) else value
            for key, value in ctx.params.items()
            if ctx.get_parameter_source(key) is ParameterSource.COMMANDLINE
        }
        as_json = given.pop("json", False)
        flags = {key: str(option.flag) for key, option in self._options.items()}
        # A user's script or a library may print, which must not corrupt the JSON.
        with (
            using_syntax(OptionSyntax(flags | _NO_FLAGS)),
            redirect_stdout(sys.stderr if as_json else sys.stdout),
        ):
            result = self._action(ctx.args, given)
        if result and as_json:
            click.echo(json.dumps(result.value, indent=2))
        elif result:
            result.show()

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*self._positional, "[OPTIONS]"]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {"Arguments": list(self._positional.items())} | {
            title: [(spelling(o), _described(o)) for o in options.values() if o.cli != "none"]
            for title, options in self.panels.items()
        }
        for title, lines in sections.items():
            if lines:
                with formatter.section(title):
                    formatter.write_dl(lines, col_max=24)


def _listed(values: tuple[Any, ...], option: Option) -> list[Any] | None:
    given = [value for value in values if value is not None]
    return given if given or option.is_inherited else None


def spelling(option: Option) -> str:
    """The flag as `--help` shows it, with what it takes."""
    kind = option.flag_type
    if kind is bool:
        return ", ".join(_switches(option))
    kind = int if option.kinds[0] is int else kind  # A count such as 500M is parsed as text.
    takes = get_args(kind) if get_origin(kind) is Literal else [_METAVARS.get(kind, "TEXT")]
    # Where None is the default, the word would only look like one more choice.
    shows_none = option.takes_none and option.default is not None
    return f"{option.flag} {'|'.join([*map(str, takes), *['none'] * shows_none])}"


def _described(option: Option) -> str:
    sentences = [option.help, "Repeatable." * (option.cli == "repeated")]
    if option.default is not False and option.default not in (None, (), [], ""):
        sentences.append(f"Default: {option.default}.")
    return " ".join(filter(None, sentences))


def _switches(option: Option, has_file: bool = False) -> list[str]:
    is_off = option.default is False and not (has_file or option.is_inherited)
    return [*option.words(True), *([] if is_off else option.words(False))]


def _flag(name: str, option: Option, in_file: Collection[str] | None) -> click.Option:
    kind = option.flag_type
    if kind is bool:
        return click.Option(["/".join(_switches(option, in_file is not None)), name], is_flag=True)
    is_choice = get_origin(kind) is Literal
    # "none" stays a string where it is a choice or a preset's name, or there is nothing to unset.
    unsets = in_file is not None and (name in in_file or kind in (int, float) or is_choice)
    unsets = (unsets or option.is_inherited) and "none" not in (*get_args(kind), *option.presets)
    unsets = unsets and (object not in option.kinds or option.default is None)
    value = _Value(name, option, click.Choice(get_args(kind)) if is_choice else kind, unsets)
    return click.Option([str(option.flag), name], type=value, multiple=option.cli == "repeated")


class _Value(click.ParamType):  # type: ignore[type-arg]
    """A value of the option's type, or the word for None."""

    name = "value"

    def __init__(self, keyword: str, option: Option, kind: Any, unsets: bool) -> None:
        self._keyword, self._option, self._unsets = keyword, option, unsets
        self._type = click.types.convert_type(kind)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if self._unsets and value.lower() == "none":
            return None
        try:
            return self._option.parse(self._keyword, value)
        except ValueError:
            return self._type.convert(value, param, ctx)  # click raises its usual error.
