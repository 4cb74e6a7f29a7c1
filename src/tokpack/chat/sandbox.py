"""transformers' Jinja sandbox, in which a template can neither reach Python nor change its input.

Jinja checks each attribute and each call in Python, which is most of the time of rendering. Here the
compiled template first tests for the few cases whose check always passes:

    message.role        a key of a plain dict
    loop.last           a counter of a loop
    text.strip()        a method of a plain string or dict that only reads

Everything else goes through Jinja's own checks, so this allows nothing that they refuse.
"""

import datetime
import functools
import json
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokpack.core.errors import TokpackError, first_line

# Some templates print today's date, which would change the rows daily. Llama 3.1 prints this one.
_TODAY = datetime.datetime(2024, 7, 26)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = ("first", "last", "index", "index0")
# Not `format`, whose fields read attributes.
_READING_METHODS = {
    **dict.fromkeys(["startswith", "endswith", "strip", "lstrip", "rstrip"], "str"),
    **dict.fromkeys(["split", "replace", "lower", "upper"], "str"),
    **dict.fromkeys(["get", "items", "keys", "values"], "dict"),
}


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    """Compile in a copy of transformers' Jinja environment, since importing that takes seconds."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.tests["string"] = type.__instancecheck__.__get__(str)  # Jinja's own, but in C.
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


class _Compiler(CodeGenerator):
    """Writes `(shortcut if type(_o := owner) is kind else checked)` for the cases above.

    A template's own names get a prefix, so none can hide `_o`, `type` or `kind`. Its text enters a
    shortcut only through `repr`, or as one of the names listed here.
    """

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        checked = f"environment.getattr(_o, {name!r})"
        if name in _LOOP_COUNTERS and isinstance(node.node, nodes.Name):
            self._either(f"_o.{name}", node.node, frame, "LoopContext", checked)
        elif name not in _DICT_ATTRIBUTES:
            self._either(f"_o[{name!r}]", node.node, frame, f"dict and {name!r} in _o", checked)
        else:
            super().visit_Getattr(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(key := node.arg.value) is str:
            checked = f"environment.getitem(_o, {key!r})"
            self._either(f"_o[{key!r}]", node.node, frame, f"dict and {key!r} in _o", checked)
        else:
            super().visit_Getitem(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        is_plain = not (node.kwargs or node.dyn_args or node.dyn_kwargs or forward_caller)
        if not (is_plain and isinstance(method, nodes.Getattr) and method.attr in _READING_METHODS):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        name = method.attr
        checked = f"environment.checked_method(context, _o, {name!r})"
        self._either(f"_o.{name}", method.node, frame, _READING_METHODS[name], checked)
        self.write("(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        """Jinja 3.1.6 lets the block form of `{% set message.role %}` write into a dict."""
        self.writeline(f"environment.namespace({frame.symbols.ref(node.name)})[{node.attr!r}]")

    def _either(
        self, shortcut: str, owner: nodes.Node, frame: Frame, kind: str, checked: str
    ) -> None:
        self.write(f"({shortcut} if type(_o := ")
        self.visit(owner, frame)
        self.write(f") is {kind} else {checked})")


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Compiler
    _is_safe: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The answer depends only on the object's type and the name."""
        if (is_safe := self._is_safe.get((type(obj), attr))) is None:
            is_safe = self._is_safe[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return is_safe

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds a key missing only after it has raised and caught two errors."""
        if type(obj) is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute not in obj:
            return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if obj is _Namespace and "_loop_vars" not in kwargs and "_block_vars" not in kwargs:
            return _Namespace(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)

    def namespace(self, obj: Any) -> "_Namespace":
        if type(obj) is not _Namespace:
            raise SecurityError("cannot assign attribute on non-namespace object")
        return obj

    def checked_method(self, context: Context, obj: Any, name: str) -> Callable[..., Any]:
        return functools.partial(self.call, context, self.getattr(obj, name))


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` tags are accepted and not needed. What is set inside them stays there."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _DictMaker:
    """A substitute for `dict`, through which `dict.update(message, ...)` would escape the sandbox."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)


class _Namespace(jinja2.utils.Namespace):
    """A namespace that refuses names with a leading underscore, which Python's protocols look up."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *items: Any, **named: Any) -> None:
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name)[:1] == "_":
            raise SecurityError(f"a namespace may not hold the name {name!r}")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return _encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys).encode(value)


@functools.lru_cache(maxsize=16, typed=True)
def _encoder(ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool) -> json.JSONEncoder:
    return json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
