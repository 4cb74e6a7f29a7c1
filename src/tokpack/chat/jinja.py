"""The Jinja environment of transformers, without the seconds that importing it takes."""

import datetime
import functools
import json
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokpack.core.errors import TokpackError, first_line

# Some templates print today's date, which would change the rows daily. Llama 3.1 prints this one.
_TODAY = datetime.datetime(2024, 7, 26)


@functools.lru_cache(maxsize=16)
def compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise,
        "strftime_now": lambda format: _TODAY.strftime(format),
        "dict": _DictMaker(),
        "namespace": _Namespace,
    }
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise TokpackError(
            f"The chat template has a syntax error in line {error.lineno}: {first_line(error)}."
        ) from error
    # Each rendering copies the globals, which is slow from the ChainMap that they come in.
    template.globals = dict(template.globals)
    return template


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` tags are accepted and not needed. What is set inside them stays there."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _DictMaker:
    """The class itself would let `dict.update(message, ...)` get round the sandbox."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)


class _Namespace(jinja2.utils.Namespace):
    """It takes no name that starts with an underscore, which Python's protocols would look up."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold the name {name!r}")
        super().__setitem__(name, value)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
